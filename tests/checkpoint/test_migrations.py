"""Checkpoints and feature files from released versions load, and reproduce their outputs."""

import csv
import json
import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import emocnn
from emocnn.checkpoint.format import read_checkpoint, write_checkpoint
from emocnn.checkpoint.migrations import TrimChunker, add_logits_output, migrate_settings
from emocnn.nets.predictor import Predictor
from emocnn.utils.onnx_graph import LOGITS_OUTPUT, open_session
from tests.helpers import EMODB, ROOT, SAMPLE_PATH, requires_corpora, stack_probabilities

FIXTURES = Path(__file__).with_name("fixtures")
RELEASED = ROOT.parent / "shared" / "released"
FIXTURE_CHECKPOINTS = [
    FIXTURES / f"{name}.safetensors"
    for name in ("format_1/basic", "format_2/classes", "format_2/ratings")
]

each_checkpoint = pytest.mark.parametrize("path", FIXTURE_CHECKPOINTS, ids=lambda path: path.stem)


def restore_predictor(checkpoint):
    return Predictor.restore(checkpoint.network_config, checkpoint.head, checkpoint.weights)


@each_checkpoint
def test_fixture_reproduces_its_outputs_before_and_after_rewriting(path):
    expected = json.loads(path.with_name("expected.json").read_text())[path.stem]
    write_checkpoint(read_checkpoint(path), Path("rewritten.safetensors"))
    for model in (path, "rewritten.safetensors"):
        (result,) = emocnn.load(model).predict(SAMPLE_PATH)
        assert result.outputs == pytest.approx(expected, rel=0.01)


@each_checkpoint
def test_stored_graph_gains_a_logits_output_that_matches_torch(path):
    checkpoint = read_checkpoint(path)
    assert add_logits_output(checkpoint.graph) == checkpoint.graph
    batch = {"values": emocnn.load(path).inputs(SAMPLE_PATH)["values"]}
    (logits,) = open_session(checkpoint.graph).run([LOGITS_OUTPUT], batch)
    expected = restore_predictor(checkpoint).compute_logits(batch)
    np.testing.assert_allclose(logits, expected, atol=1e-4)


@each_checkpoint
def test_exported_fixture_is_valid_onnx_and_matches_predict(path):
    (model := emocnn.load(path)).export("model.onnx")
    onnx.checker.check_model("model.onnx", full_check=True)
    session = onnxruntime.InferenceSession("model.onnx")
    names = [output.name for output in session.get_outputs()]
    assert names == (["ratings"] if path.stem == "ratings" else ["probabilities", "label"])
    expected = list(model.predict(SAMPLE_PATH)[0].outputs.values())
    outputs = session.run(None, model.inputs(SAMPLE_PATH))
    np.testing.assert_allclose(outputs[0], [expected], atol=1e-5)


def test_format_2_neutral_odds_become_everyday_logits():
    head = {"names": ["anger", "neutral"], "neutral_odds": 1.5}
    settings = migrate_settings({"format_version": 2, "head": head, "provenance": {}})
    assert settings["head"] == {"names": ["anger", "neutral"], "everyday_logits": [0, 1.5]}


def test_format_1_whisper_features_train_a_model_that_reads_audio(whisper_model):
    model = emocnn.train(FIXTURES / "format_1" / "whisper.npy", arch="linear").model
    assert model.checkpoint.feature_set_name == "whisper-base@1"
    assert model.checkpoint.chunker == TrimChunker()
    assert emocnn.load(model.path).predict(SAMPLE_PATH)[0].status == "ok"


@pytest.mark.parametrize(
    "directory",
    [FIXTURES / "format_1", pytest.param(RELEASED / "0.1.0", marks=requires_corpora)],
    ids=lambda directory: directory.name,
)
@pytest.mark.parametrize(
    ("suffix", "architecture"),
    [("npy", "basic"), ("csv", "multiscale"), ("parquet", "attention"), ("arff", "basic")],
)
def test_format_1_feature_file_keeps_its_labels_and_speakers(directory, suffix, architecture):
    model = emocnn.train(directory / f"feats.{suffix}", arch=architecture, epochs=1).model
    rows = list(csv.DictReader((directory / "feats.index.csv").read_text().splitlines()))
    assert model.checkpoint.provenance.clip_counts == Counter(row["label"] for row in rows)
    assert model.checkpoint.provenance.speakers == sorted({row["speaker"] for row in rows})


def test_checkpoints_without_a_timestamp_are_not_chosen_by_modification_time(get_toy_model):
    (directory := Path("models")).mkdir()
    shutil.copy(FIXTURE_CHECKPOINTS[0], directory / "a.safetensors")
    assert emocnn.load().path.name == "a.safetensors"
    shutil.copy(FIXTURE_CHECKPOINTS[1], directory / "b.safetensors")
    with pytest.raises(emocnn.UsageError, match=r"have no training timestamp.*--model"):
        emocnn.load()
    shutil.copy(get_toy_model("linear").path, directory / "c.safetensors")
    os.utime(directory / "c.safetensors", (0, 0))
    assert emocnn.load().path.name == "c.safetensors"


@requires_corpora
@pytest.mark.parametrize(
    "name", ["basic", "multiscale-speaker-norm", "attention-plain", "dcnn", "dcnn-whisper"]
)
def test_released_format_1_checkpoint_reproduces_its_outputs(name, request):
    if "whisper" in name:
        request.getfixturevalue("whisper_model")
    path = RELEASED / "0.1.0" / f"{name}.safetensors"
    expected = json.loads(path.with_name("probabilities.json").read_text())[path.name]
    model, files = emocnn.load(path), [EMODB / "audio" / file for file in expected]
    results = model.predict(files, speakers=["03"] * len(files))
    for result, probabilities in zip(results, expected.values(), strict=True):
        assert result.probabilities == pytest.approx(probabilities, abs=0.001)
    checkpoint = model.checkpoint
    assert ("openSMILE" in checkpoint.licence_text) == ("whisper" not in name)
    if not checkpoint.speaker_normalizer:
        logits = restore_predictor(checkpoint).compute_logits(model.inputs(files[0]))
        outputs = checkpoint.head.activate(logits)
        np.testing.assert_allclose(outputs, stack_probabilities(results[:1]), atol=1e-4)


@requires_corpora
@pytest.mark.parametrize(
    "name", ["attention", "dcnn", "svm-egemaps", "adapted-whisper", "ratings-whisper"]
)
def test_released_format_2_checkpoint_reproduces_its_outputs(name, request):
    if "whisper" in name:
        request.getfixturevalue("whisper_model")
    path = RELEASED / "0.2.0" / f"{name}.safetensors"
    expected = json.loads(path.with_name("probabilities.json").read_text())[path.name]
    results = emocnn.load(path).predict([EMODB / "audio" / file for file in expected])
    for result, outputs in zip(results, expected.values(), strict=True):
        assert result.outputs == pytest.approx(outputs, abs=0.02)


@requires_corpora
@pytest.mark.parametrize("name", ["feats.npy", "feats.parquet", "whisper.npy"])
def test_released_format_2_feature_file_keeps_its_labels(name):
    model = emocnn.train(RELEASED / "0.2.0" / name, arch="linear").model
    rows = csv.DictReader((RELEASED / "0.2.0" / "feats.index.csv").read_text().splitlines())
    assert model.checkpoint.provenance.clip_counts == Counter(row["label"] for row in rows)


@requires_corpora
def test_released_format_1_checkpoint_can_be_fine_tuned():
    files = sorted((EMODB / "audio").glob("1[56]a0[12]*"))
    base_model = RELEASED / "0.1.0" / "dcnn.safetensors"
    model = emocnn.train(files, init=base_model, epochs=1, jobs=1).model
    assert emocnn.load(model.path).predict(files[0])[0].status == "ok"
