"""The outputs of ``evaluate``: JSON, CSV, HTML and the terminal."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics
from typer.testing import CliRunner

import emocnn
from emocnn.cli.app import app
from emocnn.cli.console import print_confusion_matrix
from emocnn.data.output_paths import detect_output_kind
from tests.evaluation.synthetic_data import (
    LABELS,
    LINEAR_OPTIONS,
    SPEAKERS,
    capture_output,
    generate_rows,
    read_csv,
    write_feature_file,
)

OUTPUT_FILES = {"json": "e.json", "predictions": "p.csv", "report": "r.html"}


def test_outputs_of_several_architectures_and_seeds(toy_corpus):
    shutil.copytree(toy_corpus, "audio")
    manifest = Path("audio/labels.csv")
    # One wrong label ensures that the report embeds a misclassified clip.
    mislabeled = manifest.read_text().replace("_47_low.wav,low,", "_47_low.wav,high,")
    manifest.write_text(mislabeled.replace(",high,", ",=<script>x</script>,"))
    options = {"arch": ["basic", "dcnn"], "seeds": 2, "epochs": 1, "folds": 2, "plain": True}
    evaluation = emocnn.evaluate("audio", jobs=2, **options, **OUTPUT_FILES)
    systems = json.loads(Path("e.json").read_text())["systems"]
    assert [(system["name"], len(system["seed_uars"])) for system in systems] == [
        ("basic", 2),
        ("dcnn", 2),
        ("svm", 2),
        ("raw svm", 2),
    ]
    rows = read_csv("p.csv")[:96]
    assert rows[0]["label"] == "'=<script>x</script>"
    columns = [[row[name] for row in rows] for name in ("label", "predicted")]
    assert metrics.balanced_accuracy_score(*columns) == pytest.approx(evaluation.uar)
    page = Path("r.html").read_text()
    assert "<script" not in page and "&lt;script" in page
    assert "contains audio" in page and "<audio" in page
    assert not re.search(r'(src|href)="(?!data:)', page)
    kinds = [detect_output_kind(Path(name)) for name in OUTPUT_FILES.values()]
    assert kinds == ["evaluation", "predictions", "page"]
    with pytest.raises(emocnn.UsageError, match="contains an evaluation's predictions"):
        emocnn.evaluate("audio", json="p.csv")


def test_regression_outputs_of_the_command(monkeypatch):
    arousal = LABELS + np.random.default_rng(0).normal(0, 0.2, 240).round(2)
    valence = ["" if index % 5 == 0 else -10 * (label == 1) for index, label in enumerate(LABELS)]
    columns = {"arousal": arousal, "valence": valence, "speaker": SPEAKERS}
    path = write_feature_file("set", generate_rows(), **columns)
    options = ["--arch=multiscale", "--epochs=4", "--folds=2", "--seed=7", "--jobs", "1"]
    options += ["--target=arousal", "--target=valence"]
    options += [token for name, file in OUTPUT_FILES.items() for token in (f"--{name}", file)]
    monkeypatch.setattr("sys.argv", ["emocnn", "evaluate", path, *options])
    result = CliRunner().invoke(app, ["evaluate", path, *options])
    assert result.exit_code == 0, result.output
    assert max(map(len, result.stdout.splitlines())) <= 80 and "MAE" in result.stdout
    content = json.loads(Path("e.json").read_text(), parse_constant=pytest.fail)
    assert [s["name"] for s in content["systems"]] == ["multiscale", "linear", "svm", "raw svm"]
    assert content["systems"][1]["ccc"] > 0.8
    for name, clip_count in (("arousal", 240), ("valence", 192)):
        rows = [row for row in read_csv("p.csv") if row[name]]
        pairs = [[float(row[key]) for row in rows] for key in (name, f"predicted_{name}")]
        actual = content["systems"][0]["by_target"][name]
        assert actual["clips"] == clip_count
        assert actual["mean_error"] == pytest.approx(metrics.mean_absolute_error(*pairs), rel=1e-4)
    assert content["command"] == " ".join(["emocnn evaluate", path, *options])
    assert (content["seed"], content["systems"][0]["epochs"]) == (7, {"1": 4, "2": 4})
    page = Path("r.html").read_text()
    metadata = [content["command"], content["data_digest"], content["versions"]["torch"]]
    assert all(text in page for text in [*metadata, "Predicted against rated valence"])
    assert detect_output_kind(Path("p.csv")) == "predictions"


def test_vote_metrics_are_reported_with_rater_agreement(capsys):
    """The fourth class has a few votes, all for one speaker, and never the majority."""
    votes = np.c_[np.eye(3)[LABELS] * 3 + np.eye(3)[(LABELS + 1) % 3], np.arange(240) < 5]
    options = {"labels": votes, "votes": list("abcd"), "speakers": SPEAKERS, **LINEAR_OPTIONS}
    evaluation = emocnn.evaluate(generate_rows(), **options, **OUTPUT_FILES)
    assert evaluation.uar > 0.9 and list(evaluation.classes) == list("abcd")
    assert evaluation.raters.matched == pytest.approx((235 * 3 / 4 + 5 * 3 / 5) / 240)
    assert evaluation["linear"].scores.votes.matched == pytest.approx(0.75, abs=0.05)
    assert "raters (leave-one-out)" in capture_output(evaluation, capsys)
    assert json.loads(Path("e.json").read_text())["raters"]["clips"] == 240


def test_data_digest_depends_on_content_and_not_on_file_names():
    def compute_digest(stem, rows, labels):
        path = write_feature_file(stem, rows[:120], label=labels[:120], speaker=SPEAKERS[:120])
        return emocnn.evaluate(path, **LINEAR_OPTIONS).run.data_digest

    digest = compute_digest("a", generate_rows(), LABELS)
    assert compute_digest("b", generate_rows(), LABELS) == digest
    assert compute_digest("c", generate_rows(0.2), LABELS) != digest
    assert compute_digest("d", generate_rows(), np.roll(LABELS, 1)) != digest


@pytest.mark.parametrize("class_count", [7, 8, 30])
@pytest.mark.parametrize("suffix", ["", "-and-then-some-more-words"])
def test_confusion_matrix_never_truncates_a_class_name(class_count, suffix, capsys):
    stems = ["anger", "boredom", "calm", "disgust", "fear", "happiness", "[bold]", "surprise"]
    names = [stem + suffix for stem in [*stems, *map("class{}".format, range(22))][:class_count]]
    print_confusion_matrix(names, (100 * np.eye(class_count, dtype=int) + 1).tolist())
    text = capsys.readouterr().out
    assert max(map(len, text.splitlines())) <= 80
    assert {word for word in text.split() if not word[0].isdigit()} == {*names, "true", "recall"}
