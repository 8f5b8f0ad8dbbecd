"""Seeds, groups, exclusions and the Markdown and LaTeX tables of ``evaluate``."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from scipy import stats
from sklearn import metrics

import emocnn
from emocnn.data.output_paths import detect_output_kind
from emocnn.data.types import Clip
from emocnn.evaluation.results import Evaluation, RunMetadata, SystemOutputs
from emocnn.evaluation.scoring import score_evaluation
from emocnn.reports.evaluation_markup import is_unedited_table, write_evaluation_tables
from tests.evaluation.synthetic_data import (
    LABELS,
    LINEAR_OPTIONS,
    SPEAKERS,
    capture_output,
    generate_rows,
    read_csv,
    write_csv,
    write_feature_file,
)
from tests.helpers import write_audio

REFERENCE_METRICS = {
    "uar": metrics.balanced_accuracy_score,
    "accuracy": metrics.accuracy_score,
    "macro_f1": lambda *labels: metrics.f1_score(*labels, average="macro"),
    "weighted_f1": lambda *labels: metrics.f1_score(*labels, average="weighted"),
}
IMBALANCED_LABELS = np.where(np.arange(240) % 6 == 2, 0, LABELS)


def score_predictions(truth, speakers, predicted_by_seed, groups=None, name="net"):
    clips = [
        Clip.from_file(f"{index}.wav", label="abc"[label], speaker=str(speaker))
        for index, (label, speaker) in enumerate(zip(truth, speakers, strict=True))
    ]
    by_seed = [np.eye(3)[predicted] for predicted in predicted_by_seed]
    system = SystemOutputs(name=name, architecture="net", by_seed=by_seed)
    evaluation = Evaluation("", "is09", "abc", clips, [], RunMetadata("", {}, "cpu", 0, "", {}))
    return score_evaluation(evaluation, [system], groups or {})


def parse_markdown(text):
    """Return the rendered text of each table row, and fail on any inline markup in a cell."""
    rows, tokens = [], MarkdownIt().enable(["table", "strikethrough"]).parse(text)
    for previous, token in zip([None, *tokens], tokens, strict=False):
        if token.type == "tr_open":
            rows.append([])
        elif previous and previous.type in ("th_open", "td_open"):
            assert {child.type for child in token.children} <= {"text"}
            rows[-1].append("".join(child.content for child in token.children))
    return rows


def test_metrics_are_the_mean_and_deviation_of_the_written_predictions(capsys):
    options = {"labels": IMBALANCED_LABELS, "speakers": SPEAKERS, "folds": 2, "jobs": 1}
    options |= {"json": "e.json", "predictions": "p.csv", "table": "t.md"}
    evaluation = emocnn.evaluate(
        generate_rows(0.15), arch="basic", recipe="paper", seed=5, seeds=3, **options
    )
    rows, systems = read_csv("p.csv"), json.loads(Path("e.json").read_text())["systems"]
    assert len(rows) == 240 * 3 * 3 and detect_output_kind(Path("p.csv")) == "predictions"
    assert [system["name"] for system in systems] == ["basic", "svm", "raw svm"]
    header, *table_rows = parse_markdown(Path("t.md").read_text("utf-8"))
    text = capture_output(evaluation, capsys)
    for system, table_row in zip(systems, table_rows, strict=True):
        runs = [
            [
                [row[key] for row in rows if (row["system"], row["seed"]) == (system["name"], seed)]
                for key in ("label", "predicted")
            ]
            for seed in "567"
        ]
        for name, compute_metric in REFERENCE_METRICS.items():
            values = [compute_metric(*run) for run in runs]
            mean, deviation = np.mean(values), np.std(values, ddof=1)
            assert (system[name], system["deviations"][name]) == pytest.approx((mean, deviation))
            column = [cell.lower().replace(" ", "_") for cell in header].index(name)
            assert table_row[column] == f"{100 * mean:.1f} ± {100 * deviation:.1f}"
            assert table_row[column] in text
        matrices = [metrics.confusion_matrix(*run) for run in runs]
        assert np.allclose(system["confusion"], np.mean(matrices, axis=0))
        recalls = [metrics.recall_score(*run, average=None)[1] for run in runs]
        actual = system["deviations"]["by_class"]["1"]["recall"]
        assert actual == pytest.approx(np.std(recalls, ddof=1))
    differences = np.subtract(systems[0]["seed_uars"], systems[1]["seed_uars"])
    assert systems[0]["over_svm"][0] == pytest.approx(differences.mean())
    assert systems[0]["deviations"]["over_svm"] == pytest.approx(differences.std(ddof=1))
    assert systems[0]["deviations"]["calibration_error"] > 0


def test_interval_is_that_of_the_mean_over_seeds():
    """The two seeds fail on opposite speakers, so their mean is 0.5 in every resample."""
    truth, speakers = np.arange(200) % 2, np.arange(200) // 20
    predicted = np.where(speakers < 5, truth, 1 - truth)
    (system,) = score_predictions(truth, speakers, [predicted, 1 - predicted]).systems
    assert system.scores.uar_interval == pytest.approx((0.5, 0.5))
    assert np.ptp(system.scores_by_seed[0].uar_interval) > 0.5


def test_group_intervals_match_a_scipy_bootstrap_of_the_speakers_in_the_group():
    rng = np.random.default_rng(0)
    truth, speakers = rng.choice(3, 1200, p=[0.6, 0.3, 0.1]), np.arange(1200) // 30
    is_correct = rng.random(1200) < rng.uniform(0.2, 0.9, 40)[speakers]
    predicted = np.where(is_correct, truth, rng.integers(3, size=1200))
    groups = {"gender": np.where(speakers < 20, "f", "m").tolist()}
    evaluation = score_predictions(truth, speakers, [predicted], groups)
    scores = evaluation.groups["gender"]["f"]["net"].scores

    def compute_reference(sample):
        counts = np.zeros((3, 3))
        np.add.at(counts, tuple(v.reshape(40, 30)[sample] for v in (truth, predicted)), 1)
        correct, support = counts.diagonal(), counts.sum(axis=1)
        f1 = 2 * correct / (support + counts.sum(axis=0))
        return np.array(
            [np.mean(correct / support), sum(correct) / 600, f1.mean(), f1 @ support / 600]
        )

    options = {"method": "percentile", "n_resamples": 2000, "vectorized": False, "rng": rng}
    intervals = stats.bootstrap([np.arange(20)], compute_reference, **options).confidence_interval
    for index, (name, compute_metric) in enumerate(REFERENCE_METRICS.items()):
        assert getattr(scores, name) == pytest.approx(compute_metric(truth[:600], predicted[:600]))
        expected = intervals.low[index], intervals.high[index]
        assert getattr(scores, f"{name}_interval") == pytest.approx(expected, abs=0.012)


def test_group_by_merges_spellings_and_keeps_empty_cells(capsys):
    genders = np.repeat(["F", " f", "M", ""], 60)
    columns = {"label": LABELS, "Actor": SPEAKERS, "Gender": genders, "<b>": LABELS > 0}
    path = write_feature_file("set", generate_rows(0.1), **columns)
    options = {"group_by": ["gender", "actor", "<b>"], "json": "e.json", "report": "r.html"}
    evaluation = emocnn.evaluate(path, **options, **LINEAR_OPTIONS)
    groups = json.loads(Path("e.json").read_text(), parse_constant=pytest.fail)["groups"]
    clip_counts = {name: group["clips"] for name, group in groups["gender"].items()}
    assert clip_counts == {"F": 120, "M": 60, "(missing)": 60}
    expected = metrics.balanced_accuracy_score(LABELS[:120], evaluation["svm"].predicted[:120])
    assert groups["gender"]["F"]["systems"][1]["uar"] == pytest.approx(expected)
    assert list(groups["actor"]) == ["0", "1", "2", "3"]
    text, page = capture_output(evaluation, capsys), Path("r.html").read_text("utf-8")
    assert f"F 120 2 {100 * expected:.1f}" in text and "<b> clips speakers classes UAR" in text
    assert "linear by gender (an interval from fewer than 5 speakers" in page
    assert "linear by &lt;b&gt;" in page


def test_group_without_one_of_the_ratings_omits_that_target(capsys):
    valence = [label if speaker else "" for label, speaker in zip(LABELS, SPEAKERS, strict=True)]
    columns = {"arousal": LABELS + 0.5, "valence": valence, "speaker": SPEAKERS}
    path = write_feature_file("set", generate_rows(), **columns)
    options = {"targets": ["arousal", "valence"], "group_by": "speaker", "folds": 2, "seeds": 2}
    evaluation = emocnn.evaluate(path, json="e.json", **options, **LINEAR_OPTIONS)
    groups = json.loads(Path("e.json").read_text(), parse_constant=pytest.fail)["groups"]["speaker"]
    first, second = (groups[name]["systems"][0] for name in "01")
    assert [list(s["by_target"]) for s in (first, second)] == [["arousal"], ["arousal", "valence"]]
    assert first["ccc"] == pytest.approx(first["by_target"]["arousal"]["ccc"])
    errors = [np.abs(o[:60, 0] - LABELS[:60] - 0.5).mean() for o in evaluation["linear"].by_seed]
    assert first["by_target"]["arousal"]["mean_error"] == pytest.approx(np.mean(errors))
    assert "linear by speaker" in capture_output(evaluation, capsys)


def test_each_test_set_has_its_own_groups_and_exclusions(capsys):
    rows, splits = generate_rows(), np.repeat(["train", "test1", "test2"], [120, 60, 60])
    rows[[0, 1, 200]] = np.nan
    columns = {"label": LABELS, "speaker": SPEAKERS, "split": splits, "room": np.arange(240) % 2}
    path = write_feature_file("set", rows, **columns)
    evaluation = emocnn.evaluate(path, group_by="room", **LINEAR_OPTIONS)
    assert [(clip.file, reason) for clip, reason in evaluation.excluded] == [
        ("set200.wav", "error")
    ]
    assert [len(subset.excluded) for subset in evaluation.test_sets.values()] == [0, 1]
    rooms = evaluation.test_sets["test2"].groups["room"].values()
    assert [(len(room.clips), len(room.excluded)) for room in rooms] == [(29, 1), (30, 0)]
    text = capture_output(evaluation, capsys)
    assert "1 clip that could not be read, 2 unusable clips outside the evaluated split" in text
    assert re.search(r"test2, 59 clips UAR excluded [^|]*? linear [\d.]+ 1 ", text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_by": "age"}, "--group-by age: .* choose from id, speaker"),
        ({"group_by": "id"}, "gives 1,200 groups"),
        ({"table": "results.csv"}, r"must end in \.md"),
        ({"table": ["t.md", "t.md"]}, "given for two outputs"),
        ({"table": "paper.tex"}, "did not write"),
    ],
)
def test_invalid_report_options_are_rejected_before_training(options, message, monkeypatch):
    monkeypatch.setattr("emocnn.api.evaluate.open_dataset", pytest.fail)
    Path("paper.tex").write_text(r"\documentclass{article}")
    columns = {"label": np.tile(LABELS, 5), "speaker": np.tile(SPEAKERS, 5), "id": range(1200)}
    path = write_feature_file("set", np.zeros((1200, 384), np.float32), **columns)
    with pytest.raises(emocnn.UsageError, match=message):
        emocnn.evaluate(path, **options)


@given(st.lists(st.sampled_from([*"|\\`*_[]()<>&~$#!a ", "&lt;", "<i>", "**"]), max_size=8))
def test_markdown_renders_any_name_as_text(tmp_path_factory, parts):
    name, path = f"x{''.join(parts)}x", tmp_path_factory.getbasetemp() / "names.md"
    write_evaluation_tables(score_predictions([0, 1], "ab", [[0, 0]], name=name), path)
    header, row = parse_markdown(path.read_text("utf-8"))
    assert (header[:2], row[:2]) == (["system", "UAR"], [name, "50.0"])


def test_latex_escapes_names_and_has_one_cell_for_each_column():
    name = r"[a_b] 5% & \input{x}--~"
    evaluation = score_predictions(LABELS, SPEAKERS, [LABELS, IMBALANCED_LABELS], name=name)
    write_evaluation_tables(evaluation, Path("t.tex"))
    text = Path("t.tex").read_text("utf-8")
    header, row = (line.split(" & ") for line in text.splitlines() if line.endswith(r"\\"))
    assert rf"\begin{{tabular}}{{l{'r' * (len(row) - 1)}}}" in text and len(header) == len(row)
    assert row[0] == r"{[}a\_b{]} 5\% \& \textbackslash{}input\{x\}-{}-\textasciitilde{}"
    assert (header[2], row[1], row[2]) == (r"95\% CI", r"91.7 $\pm$ 11.8", "91.7--91.7")


@pytest.mark.parametrize("name", ["t.md", "t.TEX"])
def test_only_an_unedited_table_is_replaceable(name):
    write_evaluation_tables(score_predictions(LABELS, SPEAKERS, [LABELS]), path := Path(name))
    assert is_unedited_table(path)
    path.write_text(path.read_text("utf-8").replace("net", "ours"), "utf-8")
    assert not is_unedited_table(path)


@pytest.fixture
def manifest_with_silence(toy_corpus):
    """12 training and 6 test clips. One training clip and two test clips have no speech."""
    files = sorted(toy_corpus.glob("*.wav"))
    records = [
        (file, "sad" if index % 2 else "ang", file.name[:2], "train" if index < 24 else "test")
        for index, file in enumerate(files)
        if index < 6 or 12 <= index < 18 or 24 <= index < 28
    ]
    noise = np.random.default_rng(0).normal(0, 0.01, (2, 16_000))
    for name, signal, speaker, split in (
        ("noise", noise[0], "s0", "train"),
        ("short", noise[1, :320], "s2", "test"),
        ("silence", np.zeros(16_000), "s2", "test"),
    ):
        records.append((write_audio(Path(f"{name}.wav"), signal), "sad", speaker, split))
    write_csv("labels.csv", ["file", "label", "speaker", "split"], records)
    return "labels.csv"


@pytest.mark.parametrize("options", [{"model": "is09"}, {"arch": "svm", "recipe": "paper"}])
def test_clips_without_speech_are_counted_or_scored(manifest_with_silence, options, capsys):
    default = emocnn.evaluate(manifest_with_silence, jobs=1, table="t.md", **options)
    assert [(Path(c.file).stem, reason) for c, reason in default.excluded] == [
        ("short", "no_speech"),
        ("silence", "no_speech"),
    ]
    header, row, *_ = parse_markdown(Path("t.md").read_text("utf-8"))
    assert (header[1:3], row[1:3]) == (["UAR", "excluded"], [f"{100 * default.uar:.1f}", "2"])
    whole = emocnn.evaluate(manifest_with_silence, jobs=1, keep_no_speech=True, **options)
    assert (len(default.clips), len(whole.clips), whole.excluded, whole.skipped) == (4, 6, [], [])
    assert np.allclose(whole.systems[0].probabilities.sum(axis=1), 1)
    assert "excluded" not in capture_output(whole, capsys).lower()
    if "model" in options:
        assert np.allclose(whole.systems[0].outputs[:4], default.systems[0].outputs, atol=1e-5)


def test_single_matching_class_is_reported_with_its_remedy(toy_corpus, is09_model):
    files, options = sorted(toy_corpus.glob("*.wav"))[:4], {"model": is09_model, "jobs": 1}
    evaluation = emocnn.evaluate(files, labels=["sad", "cross"] * 2, **options)
    assert [reason for _, reason in evaluation.excluded] == ["unknown_class"] * 2
    assert any(re.match("Warning: only sadness .*--map-label", note) for note in evaluation.notes)
    mapped = emocnn.evaluate(
        files, labels=["sad", "cross"] * 2, map_label={"cross": "ang"}, **options
    )
    assert [clip.label for clip in mapped.clips] == ["sadness", "anger"] * 2
