"""``--learning-rate``, ``--weight-decay`` and ``--dropout`` reach training, and are recorded."""

import json
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import emocnn
from emocnn.cli.app import app
from emocnn.training.gradient_descent import Muon
from tests.evaluation.synthetic_data import LABELS, SPEAKERS, generate_rows

OPTIONS = {"labels": LABELS, "speakers": SPEAKERS, "epochs": 1, "jobs": 1}
OVERRIDES = {"learning_rate": 0.01, "weight_decay": 0, "dropout": 0.5}


def train_checkpoint(**options):
    """Return the checkpoint as it is read from its file."""
    return emocnn.load(emocnn.train(generate_rows(), **OPTIONS, **options).path).checkpoint


def test_each_override_changes_the_weights_and_is_stored():
    options = {"arch": "basic", "recipe": "paper"}
    default = train_checkpoint(**options)
    for name, value in (OVERRIDES | {"weight_decay": 0.1}).items():
        checkpoint = train_checkpoint(**options, **{name: value})
        expected = default.provenance.hyperparameters | {name: value}
        assert checkpoint.provenance.hyperparameters == expected
        key = "network.output.2.weight"
        assert not np.array_equal(checkpoint.weights[key], default.weights[key]), name
    output = " ".join(CliRunner().invoke(app, ["info"]).stdout.split())
    assert "learning rate 0.002, weight decay 0.0, dropout 0.5" in output


def test_recorded_learning_rate_is_the_peak_rate_of_fine_tuning(get_toy_model, monkeypatch):
    base_path, rates = get_toy_model("basic").path, []
    monkeypatch.setattr(Muon, "step", lambda self: rates.append(self.param_groups[0]["lr"]))
    for learning_rate, expected in ((None, 0.0018), (0.01, 0.01)):
        rates.clear()
        checkpoint = train_checkpoint(init=base_path, learning_rate=learning_rate)
        assert checkpoint.provenance.hyperparameters["learning_rate"] == expected
        assert max(rates) == pytest.approx(expected)


def test_reports_record_the_hyperparameters_of_networks_only():
    options = {"arch": ["basic", "attention", "linear"], "recipe": "paper", "folds": 2}
    options |= OPTIONS | OVERRIDES
    emocnn.evaluate(generate_rows(), json="e.json", report="r.html", table="t.tex", **options)
    network, _, *others = json.loads(Path("e.json").read_text())["systems"]
    assert network["hyperparameters"] == {"optimizer": "adam", "batch_size": 100, **OVERRIDES}
    assert [system["hyperparameters"] for system in others] == [None] * 3
    for name in ("r.html", "t.tex"):
        settings = "optimizer adam, learning rate 0.01, weight decay 0.0, dropout 0.5"
        assert f"basic, attention: {settings}" in Path(name).read_text("utf-8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_rate": 0}, "--learning-rate must be above 0"),
        ({"learning_rate": float("nan")}, "--learning-rate must be"),
        ({"weight_decay": -1}, "--weight-decay must be"),
        ({"weight_decay": "0.1"}, "--weight-decay must be"),
        ({"dropout": 1}, "--dropout must be at least 0 and below 1, not 1"),
        ({"dropout": 0, "arch": "svm"}, "does not train svm; omit --dropout"),
    ],
)
@pytest.mark.parametrize("function", ["train", "evaluate"])
def test_invalid_override_is_rejected_before_data_is_read(function, options, message):
    with pytest.raises(emocnn.UsageError, match=message):
        getattr(emocnn, function)("missing.npy", **options)


def test_override_is_rejected_with_a_pretrained_model():
    with pytest.raises(emocnn.UsageError, match="omit --weight-decay"):
        emocnn.evaluate("missing.npy", model="is09", weight_decay=0)
