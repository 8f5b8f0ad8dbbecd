"""Test clips and their duplicates influence no model, and training clips are never scored."""

import json
import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import emocnn
from benchmarks.perturbations import simulate_alaw_line
from emocnn.api.data import load_labeled_data
from emocnn.audio.containers import TRUNCATED_WARNING
from emocnn.audio.decode import AudioReader
from emocnn.audio.source import AudioSource
from emocnn.callbacks import NULL_OBSERVER, CollectingObserver
from emocnn.config import DataConfig
from emocnn.data.deduplication import build_hashes, compute_fingerprint, find_duplicates
from emocnn.data.types import Clip
from emocnn.training.leakage import compute_hashes
from tests.evaluation.synthetic_data import (
    LABELS,
    LINEAR_OPTIONS,
    SPEAKERS,
    capture_output,
    generate_rows,
    write_csv,
    write_feature_file,
)
from tests.helpers import (
    CASES,
    EMODB,
    SAMPLE_PATH,
    SAMPLE_RATE,
    encode_audio,
    read_audio,
    requires_corpora,
    synthesize_voice,
    write_audio,
    write_unseen_corpus,
)

VOTE_CLASSES = ["angry", "neutral", "sad"]
TRAIN_VOTES = [(5, 5, 0), (0, 4, 4), (8, 1, 1), (1, 7, 2), (0, 1, 9), (3, 3, 3)] * 4
TEST_VOTES = st.lists(st.tuples(*[st.integers(0, 500)] * 3), min_size=4, max_size=4)
TEST_LABELS = st.lists(
    st.sampled_from([*VOTE_CLASSES, "anger", "sadness", "fear", ""]), min_size=4, max_size=4
)


def hash_signals(*signals):
    return np.array([build_hashes(compute_fingerprint("a.wav", s), None) for s in signals])


def compute_exact_hashes(file, signal):
    """Return the hashes that a checkpoint without signatures stores for a clip."""
    fingerprint = compute_fingerprint(str(file), signal)
    return np.array([fingerprint.content_hash, fingerprint.name_hash])


def decode_file(path):
    return AudioReader(AudioSource(str(path))).read_signal()


@cache
def train_with_test_targets(test_votes, test_labels):
    """Return the bytes of a vote model and of a label model. Row 0 duplicates a test row."""
    rows = generate_rows()[[*range(24), 0, 25, 26, 27]]
    columns = dict(zip(VOTE_CLASSES, np.array([*TRAIN_VOTES, *test_votes]).T, strict=True))
    columns |= {"label": [*VOTE_CLASSES * 8, *test_labels], "speaker": np.arange(28) // 6}
    path = write_feature_file("set", rows, split=["train"] * 24 + ["test"] * 4, **columns)
    return [
        emocnn.train(path, "model.safetensors", votes=classes, **LINEAR_OPTIONS).path.read_bytes()
        for classes in (VOTE_CLASSES, ())
    ]


@pytest.mark.usefixtures("fixed_training_time")
@settings(max_examples=3)
@given(votes=TEST_VOTES, labels=TEST_LABELS)
def test_checkpoint_does_not_depend_on_test_targets(votes, labels):
    actual = train_with_test_targets(tuple(votes), tuple(labels))
    assert actual == train_with_test_targets(((1, 0, 0),) * 4, ("sad",) * 4)


@pytest.mark.parametrize("layout", ["column", "directories", "manifests", "raters"])
@settings(max_examples=10)
@given(test_votes=TEST_VOTES)
def test_test_votes_do_not_break_training_ties(layout, test_votes):
    splits = ["test"] * 4 + ["train"] * 6
    files = [Path(s if layout == "directories" else "x", f"{i}.wav") for i, s in enumerate(splits)]
    for file in files:
        file.parent.mkdir(exist_ok=True)
        file.touch()
    records = list(zip(files, splits, [*test_votes, *TRAIN_VOTES[:6]], strict=True))
    inputs, config = ["all.csv"], DataConfig(votes=VOTE_CLASSES)
    if layout == "column":
        rows = [(file, split, *votes) for file, split, votes in records]
        write_csv("all.csv", ["file", "split", *VOTE_CLASSES], rows)
    elif layout == "raters":
        rows = [
            (file, split, rater, label)
            for file, split, votes in records
            for rater, label in enumerate(np.repeat(VOTE_CLASSES, np.minimum(votes, 30)))
        ]
        write_csv("all.csv", ["file", "split", "rater", "label"], rows)
        config = DataConfig()
    else:
        inputs = ["test.csv", "train.csv"] if layout == "manifests" else inputs
        for name in inputs:
            rows = [(f, *votes) for f, s, votes in records if name in ("all.csv", f"{s}.csv")]
            write_csv(name, ["file", *VOTE_CLASSES], rows)
    clips = load_labeled_data(inputs, config, for_training=True).clips
    assert [clip.label for clip in clips] == ["angry", "sad", "angry", "neutral", "sad", "angry"]


def test_held_out_fold_votes_do_not_break_training_ties():
    def predict_first_fold(first_fold_votes):
        votes = [*[first_fold_votes] * 6, *TRAIN_VOTES[:18]]
        options = {"labels": votes, "votes": VOTE_CLASSES, "speakers": np.arange(24) // 6}
        evaluation = emocnn.evaluate(generate_rows()[:24], **options, **LINEAR_OPTIONS)
        return evaluation.systems[0].outputs[:6]

    assert np.array_equal(predict_first_fold((99, 0, 0)), predict_first_fold((0, 99, 0)))


@requires_corpora
def test_aac_copies_of_test_clips_are_duplicates():
    clips = load_labeled_data([CASES / "splits" / "duplicates.csv"], DataConfig()).clips
    hashes, is_test = compute_hashes(clips, 1), [clip.split == "test" for clip in clips]
    expected = [clip.speaker == "web" or clip.split == "test" for clip in clips]
    assert find_duplicates(hashes, np.unique(hashes[is_test])).tolist() == expected


@pytest.mark.parametrize(
    ("suffix", "codec", "sample_rate"),
    [("m4a", "aac", 16_000), ("mp3", "mp3", 22_050), ("ogg", "libopus", 48_000)],
)
def test_delayed_transcoded_copy_is_a_duplicate(suffix, codec, sample_rate):
    delayed = np.pad(read_audio() / -3, (777, 4000))
    path = encode_audio(Path(f"a.{suffix}"), delayed, codec, sample_rate)
    assert find_duplicates(hash_signals(decode_file(path)), hash_signals(read_audio())).all()


def test_telephone_stereo_and_trimmed_copies_are_duplicates():
    signal = read_audio()
    stereo = decode_file(write_audio(Path("stereo.wav"), np.c_[signal, signal / 2]))
    hashes = hash_signals(simulate_alaw_line(signal), stereo, signal[5000:-5000])
    assert find_duplicates(hashes, hash_signals(signal)).all()


@requires_corpora
def test_shared_mains_hum_does_not_create_duplicates():
    signals = [read_audio(file) for file in sorted(EMODB.rglob("03*.flac"))]
    times = np.arange(max(map(len, signals))) / SAMPLE_RATE
    hum = sum(0.01 * np.sin(2 * np.pi * 50 * harmonic * times) for harmonic in range(1, 20))
    hashes = hash_signals(*((signal + hum[: len(signal)]).astype("f4") for signal in signals))
    assert not find_duplicates(hashes[::2], hashes[1::2]).any()


def test_name_and_duration_match_only_in_checkpoints_without_signatures():
    first, second = synthesize_voice(1, 0)[:SAMPLE_RATE], synthesize_voice(1.3, 1)[:SAMPLE_RATE]
    second = np.pad(second, (0, SAMPLE_RATE - len(second)))
    assert find_duplicates(hash_signals(second), compute_exact_hashes("a.flac", first)).all()
    assert not find_duplicates(hash_signals(second), hash_signals(first)).any()


def test_silent_very_short_and_missing_clips_are_not_duplicates():
    silences = np.zeros(SAMPLE_RATE, "f4"), np.zeros(2 * SAMPLE_RATE, "f4")
    hashes = hash_signals(*silences, read_audio()[:99], read_audio()[:1])
    assert not find_duplicates(hashes[::2], hashes[1::2]).any()
    missing = compute_hashes([Clip.from_file("missing.wav")], 1)
    assert not find_duplicates(missing, np.zeros(1, "i8")).any()


def write_corpus_with_test_duplicate(duplicate_name):
    manifest = write_unseen_corpus(Path("audio")) / "labels.csv"
    shutil.copy(SAMPLE_PATH, "audio/test.wav")
    header, *lines = manifest.read_text().splitlines()
    lines = [f"{line},train" for line in (*lines, f"{duplicate_name},low,s0")]
    manifest.write_text("\n".join([f"{header},split", *lines, "test.wav,,s9,test"]))


@pytest.mark.parametrize("source", ["audio", "feats.npy"])
def test_train_drops_a_duplicate_of_an_unlabeled_test_clip(source):
    write_corpus_with_test_duplicate("copy.m4a")
    encode_audio(Path("audio/copy.m4a"), read_audio(), "aac")
    if source != "audio":
        emocnn.extract("audio", source)
    observer = CollectingObserver(NULL_OBSERVER)
    model = emocnn.train(source, plain=True, observer=observer, **LINEAR_OPTIONS).model
    assert model.checkpoint.provenance.clip_counts == {"high": 8, "low": 8}
    assert any("1 duplicate of test clips: " in m and "copy.m4a" in m for m in observer.messages)


def test_train_drops_a_duplicate_of_a_test_row_whose_audio_is_missing():
    write_corpus_with_test_duplicate("copy.wav")
    shutil.copy(SAMPLE_PATH, "audio/copy.wav")
    emocnn.extract("audio", "feats.npy")
    Path("audio/test.wav").unlink()
    model = emocnn.train("feats.npy", **LINEAR_OPTIONS).model
    assert model.checkpoint.provenance.clip_counts == {"high": 8, "low": 8}


@pytest.mark.parametrize("seen_index", [0, 4])  # Only index 0 is detected before inference.
def test_evaluate_drops_and_counts_training_clips(seen_index, toy_corpus, get_toy_model, capsys):
    unseen = sorted(write_unseen_corpus(Path("audio")).glob("*.wav"))[:4]
    transcoded = encode_audio(Path("copy.mp3"), read_audio(toy_corpus / "s0_01_low.wav"), "mp3")
    seen = [toy_corpus / "s0_00_high.wav", transcoded]
    files = unseen[:seen_index] + seen + unseen[seen_index:]
    options = {"model": get_toy_model("linear").path, "json": "e.json"}
    evaluation = emocnn.evaluate(files, labels=["high", "low"] * 3, **options)
    assert [clip.file for clip in evaluation.clips] == list(map(str, unseen))
    assert json.loads(Path("e.json").read_text())["seen_clips"] == 2
    assert "2 clips that a model was trained on" in capture_output(evaluation, capsys)
    with pytest.raises(emocnn.CorpusError, match="trained on 2 of these 2 clips, so none is left"):
        emocnn.evaluate(seen, labels=["high", "low"], **options)


def test_model_trained_on_rows_recognizes_their_audio(toy_corpus, toy_features):
    model = emocnn.train(np.load(toy_features), labels=["high", "low"] * 24, **LINEAR_OPTIONS).model
    files = sorted(toy_corpus.glob("*.wav"))[:4]
    with pytest.raises(emocnn.CorpusError, match="trained on 4 of these 4 clips"):
        emocnn.evaluate(files, labels=["high", "low"] * 2, model=model)


def test_checkpoint_without_signatures_recognizes_its_clips(toy_corpus, get_toy_model):
    files, trained = sorted(toy_corpus.glob("*.wav"))[:2], get_toy_model("linear")
    hashes = compute_exact_hashes(files[0], read_audio(files[0]))
    model = emocnn.Model(replace(trained.checkpoint, training_hashes=hashes), trained.path)
    assert emocnn.evaluate(files, labels=["high", "low"], model=model).seen_clip_count == 1


def test_dev_split_is_not_counted_as_training_data():
    splits = np.repeat(["train", "dev"], [180, 60])
    path = write_feature_file("set", generate_rows(), label=LABELS, speaker=SPEAKERS, split=splits)
    evaluation = emocnn.evaluate(path, model=emocnn.train(path, **LINEAR_OPTIONS).model)
    assert (len(evaluation.clips), evaluation.seen_clip_count) == (60, 0)


def test_decoder_warning_is_replayed_on_a_cache_hit(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("EMOCNN_CACHE_GB", "1")
    truncated = write_unseen_corpus(Path("first")) / "s0_01_low.wav"
    truncated.write_bytes(truncated.read_bytes()[:-9000])
    shutil.copytree("first", "second")
    for directory in ("first", "second"):
        observer = CollectingObserver(NULL_OBSERVER)
        emocnn.train(directory, plain=True, observer=observer, **LINEAR_OPTIONS)
        (warning,) = (message for message in observer.messages if TRUNCATED_WARNING in message)
        assert warning.startswith(str(Path(directory, truncated.name)))
        monkeypatch.setattr("emocnn.training.featurization.Featurizer.__call__", None)
