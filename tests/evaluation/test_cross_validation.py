"""Cross-validation: protocols, baselines, and the isolation of test clips."""

import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
from scipy import stats
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import emocnn
from emocnn.config import ArchitectureName, RecipeName
from emocnn.features.normalization import SpeakerNormalizer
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
from tests.helpers import COMMAND, SAMPLE_PATH, synthesize_voice, write_audio, write_unseen_corpus

CNN_OPTIONS = {"arch": "basic", "speakers": SPEAKERS, "jobs": 1}


def test_raw_svm_equals_scikit_learn_on_the_same_folds():
    rows, labels = generate_rows(0.1), np.where(np.arange(240) % 12 == 2, 0, LABELS)
    evaluation = emocnn.evaluate(rows, labels=labels, speakers=SPEAKERS, **LINEAR_OPTIONS)
    svm = make_pipeline(StandardScaler(), SVC(C=3, class_weight="balanced", break_ties=True))
    expected = cross_val_predict(svm, rows, labels, groups=SPEAKERS, cv=LeaveOneGroupOut())
    assert np.array_equal(evaluation["raw svm"].predicted, expected)


def test_requested_baseline_runs_with_every_seed():
    options = {"labels": LABELS, "speakers": SPEAKERS, "seeds": 2, "jobs": 1}
    evaluation = emocnn.evaluate(generate_rows(0.1), arch=["svm", "linear"], **options)
    assert [(s.name, s.is_baseline, len(s.seed_scores)) for s in evaluation.systems] == [
        ("svm", False, 2),
        ("linear", False, 2),
        ("raw svm", True, 2),
    ]
    assert all(np.allclose(s.probabilities.sum(axis=1), 1) for s in evaluation.systems)
    difference = evaluation["linear"].scores.uar - evaluation.uar
    assert evaluation["linear"].scores.over_svm[0] == pytest.approx(difference)


def test_shuffled_labels_give_chance_uar():
    def compute_uar(labels):
        options = {"labels": labels, "folds": 2, "epochs": 12, **CNN_OPTIONS}
        return emocnn.evaluate(generate_rows(), **options).uar

    shuffled = np.random.default_rng(1).permutation(LABELS)
    assert compute_uar(LABELS) > 0.8
    assert compute_uar(shuffled) == pytest.approx(1 / 3, abs=0.1)


@pytest.mark.parametrize("recipe", get_args(RecipeName))
def test_test_speaker_does_not_influence_the_model_of_its_fold(recipe, tmp_path, monkeypatch):
    """Cover every architecture and baseline, from audio. Clips 0 to 7 are the first speaker's."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("EMOCNN_CACHE_GB", "1")  # The second run extracts only the changed clips.
    labels = [index % 2 for index in range(32)]

    def write_clip(index, pitch, seed):
        # Two segments make the clip unique; a duplicate of a test clip would not be trained on.
        segments = [synthesize_voice(pitch, offset + seed)[:9000] for offset in (0, 500)]
        write_audio(Path(f"{index}.wav"), np.concatenate(segments))

    def compute_probabilities():
        records = [(f"{i}.wav", label, i // 8, i // 16) for i, label in enumerate(labels)]
        write_csv("manifest.csv", ["file", "label", "speaker", "fold"], records)
        options = {"arch": get_args(ArchitectureName), "recipe": recipe, "jobs": 1}
        evaluation = emocnn.evaluate("manifest.csv", epochs=4, batch_size=8, **options)
        assert len(evaluation.clips) == 32
        assert not any("Duplicate" in note for note in evaluation.notes)
        return {system.name: system.probabilities for system in evaluation.systems}

    for index, label in enumerate(labels):
        write_clip(index, (0.9, 1.2)[label], index)
    before = compute_probabilities()
    for index in range(4):
        write_clip(index, 1.5, 100 + index)
    labels[:8] = [1] * 7 + [0]
    after = compute_probabilities()
    assert set(after) == {*get_args(ArchitectureName), "raw svm"}
    for name in after:
        assert np.array_equal(before[name][4:16], after[name][4:16]), name
        assert not np.array_equal(before[name][16:], after[name][16:]), name


def test_scale_of_test_ratings_does_not_influence_predictions():
    rows, ratings = generate_rows(), LABELS + 0.5
    options = {"targets": ["arousal"], "speakers": SPEAKERS, **LINEAR_OPTIONS}
    before = emocnn.evaluate(rows, labels=ratings, **options)
    after = emocnn.evaluate(rows, labels=np.where(SPEAKERS, ratings, 50 * ratings), **options)
    for expected, actual in zip(before.systems, after.systems, strict=True):
        assert np.array_equal(actual.predicted[:60], expected.predicted[:60])


def test_speaker_normalization_is_reported_separately_and_removes_speaker_offsets():
    rows = generate_rows() + 3 * np.random.default_rng(2).normal(size=(4, 384))[SPEAKERS]
    options = {"labels": LABELS, "speaker_norm": "standard", "epochs": 1, **CNN_OPTIONS}
    evaluation = emocnn.evaluate(rows, **options)
    assert [system.title for system in evaluation.systems] == [
        "basic + standard",
        "svm + standard",
        "raw svm + standard",
        "svm",
        "raw svm",
    ]
    assert evaluation["svm + standard"].scores.uar > evaluation["svm"].scores.uar + 0.2


@pytest.mark.parametrize("method", ["standard", "histogram"])
def test_normalized_speaker_has_the_pooled_distribution(method):
    rng = np.random.default_rng(0)
    pooled, speaker_rows = rng.normal(5, 2, (4000, 1)), rng.normal(-3, 0.1, (500, 1))
    normalized = SpeakerNormalizer.fit(method, pooled).fit_speaker(speaker_rows)(speaker_rows)
    assert stats.ks_2samp(normalized[:, 0], pooled[:, 0]).pvalue > 0.05
    assert np.array_equal(normalized[:, 0].argsort(), speaker_rows[:, 0].argsort())


def test_leave_one_corpus_out_uses_common_classes_and_equal_corpus_weights(capsys):
    inputs = []
    for name, indices, separation in (("one", slice(60), 0), ("two", slice(60, None), 0.3)):
        labels = [f"{name} only" if label == 2 else str(label) for label in LABELS[indices]]
        speakers = [f"{name}{index // 30}" for index in range(len(labels))]
        rows = generate_rows(separation)[indices]
        inputs.append(write_feature_file(name, rows, label=labels, speaker=speakers))
    evaluation = emocnn.evaluate(inputs, **LINEAR_OPTIONS)
    assert list(evaluation.classes) == ["0", "1"]
    folds = evaluation["linear"].scores.by_fold
    assert list(folds) == ["one", "two"]
    assert evaluation.uar == pytest.approx((folds["one"].uar + folds["two"].uar) / 2)
    assert "the unweighted mean over 2 corpora" in capture_output(evaluation, capsys)


def test_fixed_split_scores_test_rows_and_reports_speaker_overlap():
    splits = np.repeat(["train", "dev", "test"], [120, 45, 75])
    path = write_feature_file("set", generate_rows(), label=LABELS, speaker=SPEAKERS, split=splits)
    evaluation = emocnn.evaluate(path, predictions="p.csv", **LINEAR_OPTIONS)
    assert [row["file"] for row in read_csv("p.csv")] == [f"set{i}.wav" for i in range(165, 240)]
    assert "scored on test, which shares 1 speaker (2)" in evaluation.protocol
    pretrained = emocnn.evaluate(path, model=emocnn.train(path, **LINEAR_OPTIONS).model)
    expected = evaluation["linear"].probabilities
    assert np.allclose(pretrained.systems[0].probabilities, expected, atol=1e-4)
    assert "on the test split, which shares 1 speaker (2)" in pretrained.protocol
    cross_validated = emocnn.evaluate(path, folds=2, **LINEAR_OPTIONS)
    assert {clip.split for clip in cross_validated.clips} == {"train", "dev"}


def test_single_class_speakers_are_reported_as_a_confound():
    options = {"labels": LABELS, "speakers": np.arange(240) % 12, "folds": 2, **LINEAR_OPTIONS}
    evaluation = emocnn.evaluate(generate_rows(), **options)
    assert any("12 have one class only" in note for note in evaluation.notes)


def test_fine_tuning_is_compared_with_a_new_model_and_the_base_model(
    toy_corpus, get_toy_model, capsys
):
    model, corpus = get_toy_model("dcnn"), write_unseen_corpus(Path("audio"))
    shutil.copy(toy_corpus / "s0_00_high.wav", corpus / "seen.wav")
    with (corpus / "labels.csv").open("a") as manifest:
        manifest.write("\nseen.wav,high,s0")
    evaluation = emocnn.evaluate(corpus, init=model.path, folds=2, epochs=1, jobs=1)
    names = [system.name for system in evaluation.requested_systems]
    assert names == ["adapted", "from scratch", "unadapted"]
    expected = emocnn.evaluate(corpus, model=model).systems[0].probabilities
    assert np.allclose(evaluation["unadapted"].probabilities, expected, atol=1e-3)
    assert not np.allclose(evaluation["adapted"].outputs, evaluation["from scratch"].outputs)
    assert (evaluation.seen_clip_count, len(evaluation.clips)) == (1, 16)
    assert "adapted over from scratch" in capture_output(evaluation, capsys)


def test_base_model_without_the_classes_is_not_scored(get_toy_model):
    options = {"labels": LABELS, "speakers": SPEAKERS, "folds": 2, "epochs": 1, "jobs": 1}
    evaluation = emocnn.evaluate(generate_rows(), init=get_toy_model("basic").path, **options)
    assert [system.name for system in evaluation.requested_systems] == ["adapted", "from scratch"]


def test_class_with_only_test_votes_has_zero_probability_in_that_fold(toy_corpus):
    files = sorted(toy_corpus.glob("*.wav"))
    records = [(file, file.name[:2], rater, file.stem[6:]) for file in files for rater in "ab"]
    records += [(SAMPLE_PATH, "s0", *vote) for vote in (("a", "low"), ("b", "low"), ("c", "bored"))]
    write_csv("raters.csv", ["file", "speaker", "rater", "label"], records)
    evaluation = emocnn.evaluate("raters.csv", plain=True, **LINEAR_OPTIONS)
    assert list(evaluation.classes) == ["bored", "high", "low"] and evaluation.uar > 0.8
    probabilities = evaluation["linear"].probabilities[:, 0]
    assert np.array_equal(probabilities > 0, [clip.speaker != "s0" for clip in evaluation.clips])


@pytest.mark.skipif(not Path("/proc/self/task").is_dir(), reason="needs Linux's /proc")
def test_workers_exit_when_their_parent_is_killed():
    def find_workers():
        for children in Path(f"/proc/{parent.pid}/task").glob("*/children"):
            with suppress(OSError):
                for pid in children.read_text().split():
                    if b"LokyProcess" in Path(f"/proc/{pid}/cmdline").read_bytes():
                        yield Path(f"/proc/{pid}")

    def is_running(process):
        with suppress(OSError):
            return "zombie" not in (process / "status").read_text()
        return False

    def wait_until(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.1)

    path = write_feature_file("set", generate_rows(), label=LABELS, speaker=SPEAKERS)
    command = [*COMMAND, "evaluate", path, "--epochs", "5000", "--jobs", "2", "--device", "cpu"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as parent:
        try:
            wait_until(lambda: len(list(find_workers())) == 2)
            workers = list(find_workers())
            wait_until(lambda: all("libtorch" in (path / "maps").read_text() for path in workers))
        finally:
            parent.kill()
    wait_until(lambda: not any(map(is_running, workers)))
