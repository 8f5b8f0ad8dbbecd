"""Whisper features, compared with transformers' encoder. The first run downloads whisper-base."""

import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file

import emocnn
from emocnn.config import RuntimeConfig
from emocnn.features.cache import get_cache_directory
from emocnn.features.log_mel import compute_log_mel
from emocnn.features.registry import open_feature_set
from emocnn.features.whisper import WhisperFeatureSet, append_silence
from emocnn.features.whisper_encoder import WhisperEncoder, build_layers
from emocnn.features.whisper_weights import WHISPER_VARIANTS, EncoderWeights
from tests.helpers import (
    SAMPLE_PATH,
    SAMPLE_RATE,
    read_audio,
    run_cli,
    stack_probabilities,
    synthesize_voice,
)

VARIANT = WHISPER_VARIANTS["whisper-base"]
BASE_MODEL = VARIANT.model


@cache
def get_weights_path():
    return Path(
        hf_hub_download(BASE_MODEL.repository, "model.safetensors", revision=BASE_MODEL.revision)
    )


def build_float_encoder(variant):
    variant = replace(variant, is_quantized=False)
    layers = build_layers(variant, EncoderWeights(variant, get_weights_path()).load_layer)
    return WhisperEncoder(variant, layers)


@torch.no_grad()
def run_reference_encoder(mel):
    """Return blocks 2 to 4 of transformers' encoder, concatenated, for a (1, 3000, 80) input."""
    encoder = transformers.WhisperModel.from_pretrained(
        BASE_MODEL.repository, revision=BASE_MODEL.revision
    )
    states = encoder.encoder.to(mel.dtype)(mel.mT, output_hidden_states=True).hidden_states
    return torch.cat(states[2:5], dim=2)[0]


@pytest.fixture
def temp_cache(whisper_model, tmp_path, monkeypatch):
    """A temporary cache directory with only a copy of whisper-base's converted graphs."""
    whisper_model.predict(SAMPLE_PATH)
    graph_paths = list((get_cache_directory() / "encoders").glob(f"*{VARIANT.digest}*"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (directory := get_cache_directory() / "encoders").mkdir(parents=True)
    for path in graph_paths:
        shutil.copy(path, directory)
    return directory.parent


@pytest.mark.parametrize("band_count", [80, 128])
def test_log_mel_matches_transformers(band_count):
    extractor = transformers.WhisperFeatureExtractor(feature_size=band_count)
    expected = extractor(read_audio(), sampling_rate=SAMPLE_RATE, padding=False).input_features[0]
    np.testing.assert_allclose(compute_log_mel(read_audio(), band_count).T, expected, atol=2e-3)


def test_embeddings_match_the_reference_encoder(whisper_model):
    signal = np.resize(read_audio(), 30 * SAMPLE_RATE)
    # In float64, so that the order of summation has no effect.
    mel = torch.tensor(compute_log_mel(signal, 80)[None]).double()
    blocks = run_reference_encoder(mel)
    states = build_float_encoder(VARIANT).double()(mel, torch.tensor([3000]))
    np.testing.assert_allclose(states[0].flatten(1), blocks, atol=1e-6)
    (quantized,) = open_feature_set("whisper-base").compute_features([signal], with_frames=False)
    expected = torch.cat([blocks.mean(0), blocks.std(0, False)])
    assert np.corrcoef(quantized.values, expected)[0, 1] > 0.998


def test_padding_context_approximates_a_clip_padded_to_30_seconds(whisper_model):
    signal = read_audio()[: 2 * SAMPLE_RATE] * 0.05 / read_audio().std()
    padded_mel = compute_log_mel(np.pad(signal, (0, 28 * SAMPLE_RATE)), 80)
    expected = run_reference_encoder(torch.tensor(padded_mel[None]))[:100]
    errors = {}
    for needs_padding in (False, True):
        variant = replace(VARIANT, model=replace(BASE_MODEL, needs_padding=needs_padding))
        mel = torch.tensor(append_silence(compute_log_mel(signal, 80), variant)[None])
        states = build_float_encoder(variant)(mel, torch.tensor([mel.shape[1]]))
        errors[needs_padding] = (states[0, :100].flatten(1) - expected).norm()
    assert errors[True] < errors[False] / 2


@pytest.fixture(scope="module")
def torch_features(whisper_model):
    """whisper-base through the padded batches that a GPU runs, and on a GPU if there is one."""
    features = WhisperFeatureSet("whisper-base", RuntimeConfig())
    features._encode = features.load_torch_encoder()
    return features


def test_padded_batch_matches_unbatched_clips(torch_features):
    signals = [read_audio()[:size] for size in (16_000, 16_160, 17_000, 19_000)]
    for signal, batched in zip(
        signals, torch_features.compute_features(signals, with_frames=True), strict=True
    ):
        (unbatched,) = torch_features.compute_features([signal], with_frames=True)
        # A GPU computes in half precision.
        np.testing.assert_allclose(batched.frames, unbatched.frames, atol=0.02, rtol=0.01)


def test_torch_encoder_agrees_with_the_int8_graphs(torch_features):
    signals = [synthesize_voice(1, seed) for seed in range(6)]
    actual, expected = (
        np.array([item.values for item in features.compute_features(signals, with_frames=False)])
        for features in (torch_features, open_feature_set("whisper-base", RuntimeConfig("cpu")))
    )
    assert np.linalg.norm(actual - expected) < 0.15 * np.linalg.norm(expected - expected.mean(0))


def test_model_supports_batches_silence_timelines_and_explanations(whisper_model):
    clips = [synthesize_voice(1, seed) for seed in range(5)]
    unbatched = [whisper_model.predict(clip, SAMPLE_RATE)[0] for clip in clips]
    batched = whisper_model.predict(clips, SAMPLE_RATE)
    np.testing.assert_allclose(
        stack_probabilities(batched), stack_probabilities(unbatched), atol=1e-4
    )
    assert whisper_model.predict(np.zeros(SAMPLE_RATE), SAMPLE_RATE)[0].status == "no_speech"
    assert (
        len(
            whisper_model.predict(
                np.tile(np.pad(read_audio(), SAMPLE_RATE), 3), SAMPLE_RATE, timeline=True
            )
        )
        == 3
    )
    assert whisper_model.explain(SAMPLE_PATH).segments[0].effect > 0


def test_cpu_prediction_imports_neither_opensmile_nor_torch(whisper_model):
    arguments = ["predict", SAMPLE_PATH, "--model", "whisper", "--device", "cpu"]
    log = run_cli(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1", "LD_DEBUG": "files"}).stderr
    assert "emocnn.features.whisper" in log
    assert "SMILEapi" not in log and " torch\n" not in log and "huggingface_hub" not in log


def test_training_fine_tuning_and_evaluation(whisper_model, toy_corpus, temp_cache, monkeypatch):
    monkeypatch.setenv("EMOCNN_CACHE_GB", "1")  # The three runs share their features.
    files = sorted(toy_corpus.glob("*.wav"))[::3]
    emocnn.extract(files, "feats.npy", features="whisper-base", pattern="{speaker}_*_{label}")
    assert np.load("feats.npy").shape == (16, 3072)
    unseen = [synthesize_voice(1.45, 100), synthesize_voice(0.9, 100)]
    for base_model in (None, "whisper"):
        model = emocnn.train(init=base_model, epochs=4, jobs=1).model
        assert model.checkpoint.encoder_digest == whisper_model.checkpoint.encoder_digest
        assert [result.label for result in model.predict(unseen, SAMPLE_RATE)] == ["high", "low"]
        assert model.checkpoint.licence_terms == (
            whisper_model.checkpoint.licence_terms if base_model else ()
        )
    evaluation = emocnn.evaluate(folds=2, epochs=2, jobs=1)
    assert [system.name for system in evaluation.systems] == ["dcnn", "linear", "svm", "raw svm"]
    assert evaluation.uar > 0.8


def test_encoder_directory_with_different_weights_is_rejected(whisper_model):
    local_model = emocnn.load("whisper", encoder=get_weights_path().parent)
    assert local_model.predict(SAMPLE_PATH) == whisper_model.predict(SAMPLE_PATH)
    weights = load_file(get_weights_path())
    weights["model.encoder.conv1.bias"] += 1
    save_file({key: x for key, x in weights.items() if ".encoder." in key}, "model.safetensors")
    with pytest.raises(emocnn.CheckpointError, match="needs the whisper-base weights with digest"):
        emocnn.load("whisper", encoder=".").predict(SAMPLE_PATH)


def test_corrupt_cached_graph_is_rebuilt(whisper_model, temp_cache):
    expected = whisper_model.predict(SAMPLE_PATH)
    for graph in (temp_cache / "encoders").glob("*-2.graph"):
        with graph.open("r+b") as file:
            file.seek(1_000_000)
            file.write(np.full(1000, np.nan, np.float32).tobytes())
    assert emocnn.load("whisper").predict(SAMPLE_PATH) == expected


def test_frame_scaled_graphs_with_a_padding_context_match_torch(
    whisper_model, tmp_path, monkeypatch
):
    """Every option of whisper-large, on the first two blocks of whisper-base's weights."""
    model = replace(BASE_MODEL, needs_padding=True)
    variant = replace(WHISPER_VARIANTS["whisper-large"], model=model, output_blocks=(1, 2))
    runtime = RuntimeConfig("cpu", encoder=get_weights_path())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    int8_set, float_set = (
        WhisperFeatureSet("whisper-large", runtime, variant),
        WhisperFeatureSet("whisper-large", runtime, variant),
    )
    float_set._encode = float_set.load_torch_encoder()
    signals = [read_audio()[:size] for size in (400, 16_000, 16_160, 19_000)]
    actual, expected = (
        feature_set.compute_features(signals, with_frames=True)
        for feature_set in (int8_set, float_set)
    )
    assert [len(features.frames) for features in actual] == [1, 13, 13, 15]
    for quantized, exact in zip(actual, expected, strict=True):
        error = np.linalg.norm(quantized.frames.astype(float) - exact.frames)
        assert error < 0.05 * np.linalg.norm(exact.frames.astype(float))
