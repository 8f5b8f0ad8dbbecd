"""``evaluate --model``: pretrained models give the same outputs as in ``predict``."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import emocnn
from emocnn.audio.decode import AudioReader
from emocnn.evaluation.results import compute_data_digest
from emocnn.training.leakage import compute_hashes
from tests.evaluation.synthetic_data import read_csv, write_csv
from tests.helpers import (
    SAMPLE_PATH,
    SAMPLE_RATE,
    run_cli,
    stack_probabilities,
    write_audio,
    write_unseen_corpus,
)

EMOTIONS = ["anger", "neutral", "sadness"] * 2


@pytest.fixture
def audio_files(toy_corpus):
    return sorted(toy_corpus.glob("*.wav"))[:6]


@pytest.fixture(scope="module")
def unseen_corpus(tmp_path_factory):
    return write_unseen_corpus(tmp_path_factory.mktemp("unseen"))


def test_outputs_equal_predictions_and_speaker_overlap_is_reported(unseen_corpus, get_toy_model):
    model, options = get_toy_model("dcnn"), {"report": "r.html", "report_audio": False}
    evaluation = emocnn.evaluate(unseen_corpus, model=model.path, **options)
    expected = stack_probabilities(model.predict(unseen_corpus))
    assert np.array_equal(evaluation.systems[0].probabilities, expected)
    assert any("was trained on the speaker IDs s0" in note for note in evaluation.notes)
    assert "<audio" not in Path("r.html").read_text()


def test_hashing_and_inference_share_one_decoding_pass(audio_files, is09_model, monkeypatch):
    def open_reader(source, **options):
        opened.append(source.name)
        return AudioReader(source, **options)

    opened = []
    monkeypatch.setattr("emocnn.features.recording.AudioReader", open_reader)
    evaluation = emocnn.evaluate(audio_files, labels=EMOTIONS, model=is09_model)
    # The first clip is also checked in advance, to detect the model's training set.
    assert Counter(opened) == Counter(map(str, [audio_files[0], *audio_files]))
    expected = compute_data_digest(evaluation.clips, compute_hashes(evaluation.clips, 1))
    assert evaluation.run.data_digest == expected


def test_single_class_of_clips_is_reported(audio_files, is09_model):
    evaluation = emocnn.evaluate(audio_files[:2], labels=["sad"] * 2, model=is09_model)
    assert any(note.startswith("Warning: only sadness is scored") for note in evaluation.notes)


def test_classes_unknown_to_the_model_are_excluded(audio_files, is09_model):
    evaluation = emocnn.evaluate(audio_files, labels=["Angry", "sad", "smug"] * 2, model=is09_model)
    assert [clip.label for clip in evaluation.clips] == ["anger", "sadness"] * 2
    assert any("model lacks: smug" in note for note in evaluation.notes)
    assert not any("Warning" in note for note in evaluation.notes)


@pytest.mark.parametrize("classes", [None, ["anger", "neutral"]])
def test_both_priors_are_reported_with_the_default_first(audio_files, is09_model, classes):
    evaluation = emocnn.evaluate(audio_files, labels=EMOTIONS, model=is09_model, classes=classes)
    files = [file for i, file in enumerate(audio_files) if not classes or EMOTIONS[i] in classes]
    default = is09_model.checkpoint.head.prior
    assert [s.prior for s in evaluation.systems] == [default, *{"everyday", "balanced"} - {default}]
    for system in evaluation.systems:
        predictions = is09_model.predict(files, prior=system.prior, classes=classes)
        assert np.allclose(system.probabilities, stack_probabilities(predictions), atol=1e-6)


@pytest.mark.parametrize("options", [{"prior": "balanced"}, {"classes": ["anger", "sadness"]}])
def test_one_prior_is_reported_if_requested_or_if_both_are_equal(audio_files, is09_model, options):
    evaluation = emocnn.evaluate(audio_files, labels=EMOTIONS, model=is09_model, **options)
    assert [(system.name, system.prior) for system in evaluation.systems] == [("is09", "balanced")]


def test_command_compares_models_and_counts_clips_without_speech(unseen_corpus, get_toy_model):
    shutil.copytree(unseen_corpus, "audio")
    write_audio(Path("audio/s0_00_high.wav"), np.zeros(SAMPLE_RATE))
    options = [f"--model={get_toy_model(arch).path}" for arch in ("basic", "dcnn")]
    text = " ".join(run_cli("evaluate", "audio", *options).stdout.split())
    assert "basic over dcnn" in text and "15 clips" in text
    assert "1 clip with no speech" in text


def test_models_are_compared_on_their_common_classes(toy_corpus, unseen_corpus):
    options = {"labels": ["angry", "sad"] * 24, "arch": "linear", "plain": True}
    model = emocnn.train(sorted(toy_corpus.glob("*.wav")), "custom.safetensors", **options).model
    files = sorted(unseen_corpus.glob("*.wav"))[:6]
    evaluation = emocnn.evaluate(files, labels=EMOTIONS, model=["is09", model], prior="balanced")
    assert [clip.label for clip in evaluation.clips] == ["anger", "sadness"] * 2
    columns = [evaluation.classes.index(name) for name in ("anger", "sadness")]
    expected = stack_probabilities(model.predict([files[index] for index in (0, 2, 3, 5)]))
    assert np.allclose(evaluation["custom"].probabilities[:, columns], expected, atol=1e-6)


def test_only_test_segments_are_scored_and_their_times_are_written(is09_model):
    records = [(0, 1, "anger", "test"), (1, 2, "sad", "test"), (0.5, 2, "sad", "train")]
    header = ["file", "start", "end", "label", "split"]
    write_csv("turns.csv", header, [(SAMPLE_PATH, *record) for record in records])
    options = {"model": is09_model, "prior": "balanced", "predictions": "p.csv"}
    evaluation = emocnn.evaluate("turns.csv", **options)
    times = [(float(row["start"]), float(row["end"])) for row in read_csv("p.csv")]
    assert times == [(0, 1), (1, 2)]
    assert "shares 1 recording" in evaluation.protocol


def test_regression_model_selects_its_target_columns(toy_corpus, unseen_corpus):
    for manifest, directory in (("train.csv", toy_corpus), ("rated.csv", unseen_corpus)):
        files = sorted(directory.glob("*.wav"))
        records = [(file, file.name[:2], 5 - 3 * (index % 2)) for index, file in enumerate(files)]
        write_csv(manifest, ["file", "speaker", "arousal"], records)
    model = emocnn.train("train.csv", arch="linear", targets=["arousal"], plain=True).model
    evaluation = emocnn.evaluate("rated.csv", model=model)
    expected = [prediction.ratings["arousal"] for prediction in model.predict(files)]
    assert np.allclose(evaluation.systems[0].predicted[:, 0], expected) and evaluation.ccc > 0.8
    with pytest.raises(emocnn.UsageError, match="cannot be evaluated on ratings"):
        emocnn.evaluate("rated.csv", model=[model, "is09"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "is09", "recipe": "paper", "folds": 2}, "omit --folds, --recipe"),
        ({"model": "is09", "init": "is09"}, "omit --init"),
        ({"model": ["is09", "is09"]}, "given to --model twice"),
        ({"prior": "everyday"}, "--prior is for --model"),
    ],
)
def test_inapplicable_options_are_rejected(audio_files, options, message):
    with pytest.raises(emocnn.UsageError, match=message):
        emocnn.evaluate(audio_files, labels=EMOTIONS, **options)
