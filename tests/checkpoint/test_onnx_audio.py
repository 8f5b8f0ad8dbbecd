"""``export --input audio``, compared with the numpy implementation and run without emocnn."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import soxr
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper

import emocnn
from emocnn.audio.chunking import SpeechChunker, WholeClipChunker
from emocnn.audio.decode import AudioReader
from emocnn.audio.source import AudioSource, Segment
from emocnn.callbacks import NULL_OBSERVER
from emocnn.checkpoint.migrations import TrimChunker
from emocnn.checkpoint.onnx_audio import compute_features
from emocnn.checkpoint.onnx_chunking import split_signal
from emocnn.cli.app import app
from emocnn.config import RuntimeConfig
from emocnn.features.whisper import WhisperFeatureSet
from emocnn.features.whisper_weights import WHISPER_VARIANTS
from emocnn.utils.onnx_builder import GraphBuilder, Symbol, create_model
from emocnn.utils.onnx_graph import open_session
from tests.helpers import (
    CORPORA,
    EVERYDAY,
    ROOT,
    SAMPLE_PATH,
    SAMPLE_RATE,
    parse_json_lines,
    read_audio,
    requires_corpora,
    stack_probabilities,
    write_audio,
)

SPEECH = read_audio()
TONE = np.sin(np.arange(2 * SAMPLE_RATE, dtype=np.float32) * 0.08)
INT8_TOLERANCE = 0.05  # Rounding in the encoder amplifies float32 differences in its input.


def open_function(function):
    """Return a function of a signal that runs the nodes which ``function`` adds."""
    audio = helper.make_tensor_value_info("audio", TensorProto.FLOAT, ["samples"])
    model = create_model(helper.make_graph([], "test", [audio], []))
    outputs = function(Symbol(GraphBuilder(model.graph), "audio"))
    model.graph.output.extend(onnx.ValueInfoProto(name=output.name) for output in outputs)
    session = open_session(model.SerializeToString())
    return lambda signal: session.run(None, {"audio": signal})


def open_chunker(chunker, max_samples=30 * SAMPLE_RATE):
    """Return a function that gives each speech chunk's length, any VAD logit, and its samples."""

    def concatenate_chunks(audio):
        chunk_count, get_chunk = split_signal(audio, chunker, max_samples)

        def append_chunk(index, state):
            chunk = get_chunk(index)
            logit = np.zeros(1) if chunk.vad_logit is None else chunk.vad_logit
            row = chunk.signal.length.to_float().concat(logit, chunk.signal)
            return state.concat(row[: row.length * chunk.is_speech.to_int()])

        loop = append_chunk, lambda index, _: index < chunk_count, audio[:0], TensorProto.FLOAT
        return [audio.builder.add_loop(*loop)]

    run = open_function(concatenate_chunks)
    return lambda signal: run(signal)[0]


def decode_file(path, end=None):
    return AudioReader(AudioSource(str(path))).read_signal(Segment(end=end))


def flatten_chunks(chunks):
    return [value for c in chunks for value in (len(c.signal), c.vad_logit or 0, *c.signal)]


def find_documented_code(language):
    page = (ROOT / "docs/deployment.md").read_text("utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.M | re.S)


@pytest.fixture(scope="module")
def graph_path(whisper_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "emotion.onnx"
    app(
        ["export", "--model", "whisper", "--input", "audio", "-o", str(path)], standalone_mode=False
    )
    return path


@pytest.fixture(scope="module")
def session(graph_path):
    return open_session(graph_path.read_bytes())


@pytest.fixture(scope="module")
def split_speech():
    return open_chunker(SpeechChunker())


@pytest.fixture(scope="module")
def acted_signals():
    files = sorted((CORPORA / "ravdess").rglob("03-*"))[::71]
    return list(map(decode_file, files))


@given(
    st.lists(st.sampled_from(["speech", "speech", "zeros", "noise", "tone"]), max_size=6),
    st.integers(0),
)
def test_speech_chunks_equal_those_of_numpy(split_speech, kinds, seed):
    random = np.random.default_rng(seed)
    noise = random.normal(0, 10 ** random.uniform(-4, -1.5), 4 * SAMPLE_RATE).astype(np.float32)
    sources = {"speech": SPEECH, "zeros": 0 * SPEECH, "noise": noise, "tone": 0.05 * TONE}
    pieces = [sources[kind][random.integers(len(sources[kind])) :] for kind in kinds]
    signal = np.concatenate([SPEECH[:0], *pieces]) * 10 ** random.uniform(-2, 4)
    expected = flatten_chunks(SpeechChunker().split_signal(signal))
    np.testing.assert_allclose(split_speech(signal), expected, atol=2e-3)


@pytest.mark.parametrize("chunker", [WholeClipChunker(), TrimChunker()], ids=repr)
def test_single_chunk_equals_that_of_numpy(chunker):
    split = open_chunker(chunker)
    for signal in (SPEECH, np.pad(SPEECH[9000:30000], 8000), SPEECH[:1], 0 * SPEECH, TONE):
        expected = flatten_chunks(chunker.split_signal(signal))
        np.testing.assert_allclose(split(signal), expected, atol=1e-5)


def test_clip_beyond_the_encoder_limit_is_split_equally():
    output = open_chunker(WholeClipChunker(), max_samples=20_000)(SPEECH[:48_000])
    np.testing.assert_array_equal(output.reshape(3, -1)[:, 2:].ravel(), SPEECH[:48_000])


def test_features_with_the_padding_and_normalization_of_large(whisper_model, tmp_path, monkeypatch):
    """One float32 block of whisper-base replaces large, whose export takes minutes."""
    base, large = WHISPER_VARIANTS["whisper-base"], WHISPER_VARIANTS["whisper-large"]
    model = replace(base.model, needs_padding=True)
    variant = replace(large, model=model, output_blocks=(1,), is_quantized=False)
    weights_path = whisper_model.get_backend().feature_set.weights.path
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    feature_set = WhisperFeatureSet("test", RuntimeConfig("cpu", encoder=weights_path), variant)
    run = open_function(lambda audio: compute_features(audio, feature_set, NULL_OBSERVER))
    for signal in (SPEECH[8000:9600], SPEECH[8000:24_321]):
        (expected,) = feature_set.compute_features([signal], with_frames=True)
        values, frames = run(signal)
        np.testing.assert_allclose(values, expected.values, atol=1e-3)
        np.testing.assert_allclose(frames, expected.frames, atol=1e-3, rtol=1e-3)


def test_graph_is_small_standard_and_credited(graph_path, whisper_model):
    model = onnx.load(graph_path)
    onnx.checker.check_model(model, full_check=True)
    assert graph_path.stat().st_size < 25e6
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 17)]
    names = [port.name for port in (*model.graph.input, *model.graph.output)]
    assert names == ["audio", "probabilities", "label"]
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    expected_keys = "architecture classes conditioning credits features sample_rate terms"
    assert sorted(metadata) == expected_keys.split()
    assert json.loads(metadata["classes"]) == list(whisper_model.classes)
    assert all(name in metadata["terms"] for name in ("CC BY 4.0", "Apache-2.0", "MIT"))
    for name in (
        "OpenAI",
        "Silero Team",
        "Burkhardt",
        "Cao",
        "Das",
        "Mozilla",
        "Zhang",
        "dobroide",
    ):
        assert name in metadata["credits"]
    assert not re.search("RAVDESS|openSMILE|Sampling", metadata["terms"] + metadata["credits"])


@requires_corpora
def test_graph_agrees_with_predict_on_real_speech(session, whisper_model, acted_signals):
    call = decode_file(EVERYDAY / "calls/SNG0072.opus", end=15)
    signals = [*acted_signals, call, SPEECH[:12_000]]
    expected = whisper_model.predict(signals, SAMPLE_RATE)
    probabilities, labels = zip(*(session.run(None, {"audio": s}) for s in signals), strict=True)
    assert len({result.label for result in expected}) >= 4
    assert np.mean(np.concatenate(labels) == [result.label for result in expected]) >= 0.95
    differences = np.abs(np.vstack(probabilities) - stack_probabilities(expected)).max(axis=1)
    assert np.median(differences) < 0.01 and differences.max() < 2 * INT8_TOLERANCE


@pytest.mark.parametrize("signal", [SPEECH[:0], SPEECH[:1], 0 * SPEECH, TONE, SPEECH * np.nan])
def test_input_without_speech_gives_the_prior(signal, session, whisper_model):
    probabilities, labels = session.run(None, {"audio": signal})
    odds = np.exp(whisper_model.checkpoint.head.everyday_logits)
    assert list(labels) == ["no_speech"]
    np.testing.assert_allclose(probabilities[0], odds / odds.sum(), atol=1e-6)


@requires_corpora
def test_post_filter_rejects_sounds_that_the_vad_accepts(session, whisper_model):
    files = sorted((EVERYDAY / "sounds/baby-cry").iterdir())
    accepted = list(islice(filter(SpeechChunker().split_signal, map(decode_file, files)), 3))
    assert [r.status for r in whisper_model.predict(accepted, SAMPLE_RATE)] == ["no_speech"] * 3
    assert [session.run(["label"], {"audio": s})[0][0] for s in accepted] == ["no_speech"] * 3


@requires_corpora
def test_regression_model_of_a_user_gives_ratings(whisper_model):
    model = emocnn.load(CORPORA.parent / "released/0.2.0/ratings-whisper.safetensors")
    model.export("ratings.onnx", input="audio")
    session = open_session(Path("ratings.onnx").read_bytes())
    expected = list(model.predict(SPEECH, SAMPLE_RATE)[0].ratings.values())
    (ratings,) = session.run(["ratings"], {"audio": SPEECH})
    np.testing.assert_allclose(ratings, [expected], atol=INT8_TOLERANCE)
    assert np.isnan(session.run(None, {"audio": TONE})[0]).all()


@pytest.mark.parametrize(
    ("input", "message"), [("audio", "Whisper features, not is09"), ("wav", "unknown input 'wav'")]
)
def test_unsupported_input_is_rejected_and_writes_nothing(input, message, is09_model):
    with pytest.raises(emocnn.UsageError, match=message):
        is09_model.export("model.onnx", input=input)
    assert not list(Path().iterdir())


def test_graph_runs_with_onnxruntime_alone(graph_path, whisper_model):
    for package in (onnxruntime, np):
        directory = Path(package.__file__).parent
        for path in (directory, directory.with_suffix(".libs")):
            Path(path.name).symlink_to(path)
    np.save("audio.npy", SPEECH)
    script = (
        "import sys, numpy, onnxruntime; session = onnxruntime.InferenceSession(sys.argv[1]); "
        "print(session.run(None, {'audio': numpy.load('audio.npy')})[0].tolist())"
    )
    # -E and -S leave only the standard library and the working directory importable.
    output = subprocess.check_output([sys.executable, "-E", "-S", "-c", script, graph_path])
    expected = stack_probabilities(whisper_model.predict(SAMPLE_PATH))
    np.testing.assert_allclose(json.loads(output), expected, atol=INT8_TOLERANCE)


def test_documented_python_examples_run(graph_path, capsys):
    Path("emotion.onnx").symlink_to(graph_path)
    stereo = np.stack([soxr.resample(SPEECH, SAMPLE_RATE, 44_100)] * 2, axis=1)
    write_audio(Path("clip.wav"), stereo, 44_100)
    for code in find_documented_code("python"):
        exec(code, {})
    assert capsys.readouterr().out.startswith("neutral {'anger': 0.0")


@requires_corpora
@pytest.mark.skipif(not shutil.which("npm"), reason="Node.js is not installed")
def test_documented_node_example_agrees_with_predict(graph_path, whisper_model, acted_signals):
    if not (modules := ROOT / "tests/node/node_modules").is_dir():
        command = ["npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund"]
        subprocess.run(command, cwd=modules.parent, check=True)
    Path("node_modules").symlink_to(modules)
    Path("emotion.onnx").symlink_to(graph_path)
    Path("predict.mjs").write_text(find_documented_code("js")[0])
    signals = [np.tile(SPEECH, 2), *acted_signals[8::5], TONE, 0 * SPEECH]
    files = [f"{index}.f32" for index in range(len(signals))]
    for file, signal in zip(files, signals, strict=True):
        signal.tofile(file)
    # V8's optimizing compiler would take longer than these few clips.
    command = ["node", "--liftoff-only", "predict.mjs", *files]
    rows = parse_json_lines(subprocess.check_output(command, text=True))
    expected = whisper_model.predict(signals, SAMPLE_RATE)
    assert [row["label"] for row in rows] == [result.label or result.status for result in expected]
    actual = [row["probabilities"] for row in rows[:-2]]
    np.testing.assert_allclose(actual, stack_probabilities(expected[:-2]), atol=INT8_TOLERANCE)
