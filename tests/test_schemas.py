"""The keys of every stored format. Users' files and scripts depend on them, so only add to them."""

import csv
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors import safe_open

from tests.helpers import SAMPLE_PATH, SAMPLE_RATE, read_audio, run_cli, write_audio

EXPECTED_KEYS = json.loads(Path(__file__).with_suffix(".json").read_text())


def assert_keys(name, keys):
    assert " ".join(keys) == EXPECTED_KEYS[name]


def list_key_paths(value, prefix=""):
    """Return the sorted, dotted paths of all leaves in a JSON value. Lists add no component."""
    if isinstance(value, list) and value:
        return sorted({path for item in value for path in list_key_paths(item, prefix)})
    if isinstance(value, dict) and value:
        return sorted(p for key in value for p in list_key_paths(value[key], f"{prefix}.{key}"))
    return [prefix[1:]]


def read_csv_header(path):
    return next(csv.reader(Path(path).read_text("utf-8-sig").splitlines()))


@pytest.mark.parametrize("arch", ["attention", "dcnn"])
def test_checkpoint_and_onnx_keys(arch, get_toy_model):
    get_toy_model(arch).export("model.onnx")
    with safe_open(get_toy_model(arch).path, "np") as file:
        assert_keys(f"{arch} tensors", sorted(file.keys()))
        assert_keys(f"{arch} metadata", list_key_paths(json.loads(file.metadata()["emocnn"])))
    model = onnx.load("model.onnx")
    assert_keys(f"{arch} onnx", [port.name for port in (*model.graph.input, *model.graph.output)])
    assert_keys("onnx metadata", sorted(entry.key for entry in model.metadata_props))


def test_feature_index_keys(toy_features):
    assert_keys("feature index", read_csv_header(toy_features.with_suffix(".index.csv")))


@pytest.mark.parametrize("mode", ["clip", "long", "timeline"])
def test_prediction_keys(mode):
    long_path = write_audio(Path("long.wav"), np.tile(np.pad(read_audio(), SAMPLE_RATE), 7))
    arguments = {"clip": [SAMPLE_PATH], "long": [long_path], "timeline": [long_path, "--timeline"]}
    for output in ("out.csv", "out.json"):
        assert run_cli("predict", *arguments[mode], "--model", "is09", "-o", output).returncode == 0
    assert_keys(f"{mode} csv", read_csv_header("out.csv"))
    assert_keys(f"{mode} json", list_key_paths(json.loads(Path("out.json").read_text())))


def test_evaluation_keys(toy_features):
    options = ["--arch", "linear", "--plain", "--json", "out.json", "--predictions", "out.csv"]
    assert run_cli("evaluate", toy_features, *options, "--jobs", 1).returncode == 0
    assert_keys("evaluation csv", read_csv_header("out.csv"))
    assert_keys("evaluation json", list_key_paths(json.loads(Path("out.json").read_text())))
