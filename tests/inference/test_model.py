"""Loading a model, its options, its export, and sharing it between threads and processes."""

import json
import multiprocessing
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import emocnn
from emocnn.callbacks import NULL_OBSERVER, CollectingObserver
from emocnn.checkpoint.discovery import BUILT_IN_MODELS, find_checkpoint
from emocnn.config import PredictionConfig, RuntimeConfig
from emocnn.data.types import Clip
from emocnn.errors import EncoderUnavailableError, OfflineError
from emocnn.features.scheduling import prefer_cpu_for_small_job, resolve_device
from emocnn.features.whisper import WhisperFeatureSet
from emocnn.nets.predictor import Predictor
from emocnn.reports.explanation_plot import plot_explanation
from tests.helpers import (
    SAMPLE_PATH,
    SAMPLE_RATE,
    read_audio,
    run_cli,
    stack_probabilities,
    synthesize_voice,
)


@pytest.mark.parametrize("name", BUILT_IN_MODELS)
def test_built_in_model_is_small_and_has_six_classes(name):
    assert find_checkpoint(name).stat().st_size < (10_000_000 if name == "large" else 5_000_000)
    assert " ".join(emocnn.load(name).classes) == "anger disgust fear happiness neutral sadness"


def test_built_in_probabilities_on_the_sample_are_pinned(built_in_model):
    # The rounding of Whisper's int8 kernels differs between processors.
    expected, absolute_tolerance, relative_tolerance = {
        "built-in whisper": ([0.037, 0.084, 0.010, 0.041, 0.650, 0.178], 0.03, 0.2),
        "built-in is09": ([0.0945, 0.0344, 0.0067, 0.3181, 0.5225, 0.0237], 0.005, 0.03),
    }[built_in_model.name]
    (actual,) = stack_probabilities(built_in_model.predict(SAMPLE_PATH, prior="balanced"))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=absolute_tolerance)
    np.testing.assert_allclose(actual, expected, rtol=relative_tolerance)
    assert built_in_model.predict(SAMPLE_PATH)[0].label == "neutral"


def test_prior_and_classes_follow_bayes_rule(whisper_model):
    model, signal = whisper_model, synthesize_voice(1.3, 0)
    everyday, balanced = (
        stack_probabilities(model.predict(signal, SAMPLE_RATE, prior=prior))[0]
        for prior in (None, "balanced")
    )
    ratios = dict(zip(model.classes, everyday / balanced, strict=True))
    assert ratios["neutral"] > 2 * ratios["anger"]
    prior_odds = np.exp(model.checkpoint.head.everyday_logits)
    np.testing.assert_allclose(everyday / balanced, prior_odds / (balanced @ prior_odds), rtol=1e-3)
    (restricted,) = model.predict(signal, SAMPLE_RATE, classes=["Sad", "angry"])
    pair = everyday[[model.classes.index(name) for name in ("anger", "sadness")]]
    expected = dict(zip(("anger", "sadness"), pair / pair.sum(), strict=True))
    assert restricted.probabilities == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": ["high", "smug"]}, "has no class smug"),
        ({"classes": ["high"]}, "at least two"),
        ({"prior": "everyday"}, "called neutral"),
        ({"prior": "flat"}, "choose from everyday, balanced"),
    ],
)
def test_invalid_prior_or_classes_are_rejected(options, message, get_toy_model):
    with pytest.raises(emocnn.UsageError, match=message):
        get_toy_model("basic").predict(SAMPLE_PATH, **options)


def test_stream_intercepts_unranked_results_and_reports_all_audio(is09_model):
    statuses, durations = [], {}

    def record_statuses(results):
        for result in results:
            statuses.append(result.status)
            yield result

    inputs = [SAMPLE_PATH, np.zeros(SAMPLE_RATE), synthesize_voice(1.3, 0)]
    predictions = is09_model.stream(
        is09_model.load_clips(inputs, PredictionConfig(), SAMPLE_RATE),
        on_audio=lambda file, block, seconds: durations.update({file: seconds}),
        intercept=record_statuses,
        top=1,
        by="anger",
    )
    assert list(predictions) == is09_model.predict(inputs, SAMPLE_RATE, top=1, by="anger")
    assert statuses == ["ok", "no_speech", "ok"]
    assert durations[str(SAMPLE_PATH)] == len(read_audio()) / SAMPLE_RATE


def test_api_prints_nothing(capfd, toy_corpus, whisper_model):
    emocnn.extract([toy_corpus, "missing.wav"])
    whisper_model.predict([toy_corpus, "missing.wav"])
    assert capfd.readouterr() == ("", "")


def test_model_is_shared_between_threads_and_processes(whisper_model, toy_corpus):
    files = sorted(toy_corpus.glob("*.wav"))[:8]
    expected = [whisper_model.predict(file) for file in files]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(whisper_model.predict, files)) == expected
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as processes:
        assert list(processes.map(whisper_model.predict, files, chunksize=4)) == expected


def test_repeated_calls_start_no_threads(built_in_model):
    inputs = [SAMPLE_PATH.read_bytes()] * 2
    expected = built_in_model.predict(inputs)
    threads = set(threading.enumerate())
    for _ in range(3):
        assert built_in_model.predict(inputs) == expected
    assert len(set(threading.enumerate()) - threads) <= 1  # The pool starts its threads lazily.


def test_torch_runs_on_one_thread_for_all_callers(get_toy_model, monkeypatch):
    # Without a graph, a model takes the same code path as on a GPU.
    model = emocnn.Model(replace(get_toy_model("dcnn").checkpoint, graph=b""), Path("no-graph"))
    compute_logits, thread_ids = Predictor.compute_logits, set()

    def record_thread(*arguments):
        thread_ids.add(threading.get_ident())
        return compute_logits(*arguments)

    monkeypatch.setattr(Predictor, "compute_logits", record_thread)
    with ThreadPoolExecutor(4) as callers:
        batches = list(callers.map(model.predict, [[SAMPLE_PATH] * 3] * 4))
    assert len(thread_ids) == 1
    assert {prediction.status for batch in batches for prediction in batch} == {"ok"}


@pytest.mark.parametrize(
    ("feature_set_name", "clip_count", "expected"),
    [
        ("whisper-base", 2000, "cpu"),
        ("whisper-base", 6000, "cuda"),
        ("whisper-small", 20, "cpu"),
        ("whisper-small", 2000, "cuda"),
        ("hf:facebook/wav2vec2-base-960h", 2000, "cuda"),
    ],
)
def test_auto_device_is_cpu_for_a_small_job(feature_set_name, clip_count, expected, monkeypatch):
    monkeypatch.setattr("emocnn.utils.device._has_gpu_driver", lambda: True)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("emocnn.utils.device._probe_device", lambda device: None)
    clips = [Clip.from_file(SAMPLE_PATH)] * clip_count
    runtime = prefer_cpu_for_small_job(RuntimeConfig(jobs=16), clips, feature_set_name)
    assert resolve_device(runtime).device == expected


@pytest.mark.parametrize("arch", ["basic", "multiscale", "attention", "dcnn", "linear", "svm"])
def test_every_architecture_explains_and_exports(arch, get_toy_model):
    model = get_toy_model(arch)
    prediction, explanation = model.predict(SAMPLE_PATH)[0], model.explain(SAMPLE_PATH)
    assert explanation.prediction == prediction
    assert explanation.strongest(1)[0].effect == pytest.approx(np.nanmax(explanation.grid))
    assert (explanation.attention_mask is not None) == (arch == "attention")
    assert bool(explanation.segments) == (arch == "dcnn")
    plot_explanation(explanation, Path("explanation.svg"))
    assert explanation.factors[0].words in Path("explanation.svg").read_text()

    model.export("model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    probabilities, labels = session.run(["probabilities", "label"], model.inputs(SAMPLE_PATH))
    np.testing.assert_allclose(probabilities, stack_probabilities([prediction]), atol=1e-6)
    assert list(labels) == [prediction.label]
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["high", "low"]


@pytest.mark.parametrize("prior", [None, "balanced"])
def test_export_pools_chunks_and_includes_prior_and_licence(prior, built_in_model):
    built_in_model.export("model.onnx", prior=prior)
    session = onnxruntime.InferenceSession("model.onnx")
    for signal in (np.tile(read_audio(), 3), read_audio()[: SAMPLE_RATE * 3 // 4]):
        expected = built_in_model.predict(signal, SAMPLE_RATE, prior=prior)
        probabilities, labels = session.run(None, built_in_model.inputs(signal, SAMPLE_RATE))
        np.testing.assert_allclose(probabilities, stack_probabilities(expected), atol=1e-5)
        assert list(labels) == [expected[0].label]
    licences = {"built-in whisper": "commercial use is allowed", "built-in is09": "non-commercial"}
    assert licences[built_in_model.name] in session.get_modelmeta().custom_metadata_map["terms"]


def make_encoder_raise(monkeypatch, error):
    def load_encoder(self):
        raise error

    monkeypatch.setattr(WhisperFeatureSet, "load_encoder", load_encoder)


def test_offline_fallback_names_the_licence(monkeypatch):
    make_encoder_raise(monkeypatch, OfflineError("there is no network"))
    model = emocnn.load("default", observer=(observer := CollectingObserver(NULL_OBSERVER)))
    (message,) = observer.messages
    assert model.name == "built-in is09"
    assert "there is no network" in message and "no commercial use" in message
    with pytest.warns(RuntimeWarning, match="no commercial use"):
        emocnn.load("default")


def test_other_download_failures_do_not_fall_back(monkeypatch):
    make_encoder_raise(monkeypatch, EncoderUnavailableError("status 429"))
    with pytest.raises(emocnn.CheckpointError, match="429"):
        emocnn.load("default")


def test_fallback_model_is_not_exported(monkeypatch):
    make_encoder_raise(monkeypatch, OfflineError("there is no network"))
    model = emocnn.load("default", observer=CollectingObserver(NULL_OBSERVER))
    with pytest.raises(emocnn.UsageError, match="fell back to is09"):
        pickle.loads(pickle.dumps(model)).export("model.onnx")


def test_export_of_default_needs_no_encoder(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    assert run_cli("export", "-o", "model.onnx", env=offline).returncode == 0
    metadata = {entry.key: entry.value for entry in onnx.load("model.onnx").metadata_props}
    assert metadata["features"].startswith("whisper")
