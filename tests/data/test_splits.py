"""Folds and validation splits have no speaker or recording leakage."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from emocnn import CorpusError
from emocnn.callbacks import NULL_OBSERVER
from emocnn.data.splits import (
    assign_folds,
    describe_confound,
    exclude_test_clips,
    make_fold_splits,
    make_validation_split,
)
from emocnn.data.types import Clip


def make_corpus(speaker_count, get_fold=lambda index: None):
    return [
        Clip.from_file(f"{i}.wav", label="ab"[i % 2], speaker=f"s{i // 8}", fold=get_fold(i))
        for i in range(8 * speaker_count)
    ]


def make_segment_clips(recording_count, get_speakers):
    return [
        Clip.from_file(
            f"{i}.wav", label="ab"[start % 2], speaker=speaker, start=start, end=start + 1
        )
        for i in range(recording_count)
        for speaker in get_speakers(i)
        for start in range(4)
    ]


def make_fixed_split(*split_names):
    return [
        replace(clip, split=split_names[i // 8])
        for i, clip in enumerate(make_corpus(len(split_names)))
    ]


@given(st.integers(3, 30), st.integers(0, 99))
def test_splits_share_no_speaker_and_no_recording(speaker_count, seed):
    clips = make_corpus(speaker_count)
    duplicate_groups = np.arange(len(clips))
    duplicate_groups[np.random.default_rng(seed).choice(len(clips), 3)] = 0
    folds, protocol = assign_folds(clips, fold_count=None, allow_shared_speakers=False)
    splits = make_fold_splits(clips, folds, duplicate_groups)
    assert "no speaker shared" in protocol
    assert sorted(np.concatenate([split.test for split in splits])) == list(range(len(clips)))
    for split in [*splits, make_validation_split(clips, duplicate_groups, seed)]:
        assert len(split.test) and len(split.train)
        assert not {clips[i].speaker for i in split.train} & {clips[i].speaker for i in split.test}
        assert not set(duplicate_groups[split.train]) & set(duplicate_groups[split.test])


def test_speaker_leakage_in_given_folds_must_be_allowed_explicitly():
    clips = make_corpus(4, get_fold=lambda index: str(index % 3))
    with pytest.raises(CorpusError, match=r"s0 occurs in folds 0, 1, 2 .*--allow-shared-speakers"):
        assign_folds(clips, fold_count=None, allow_shared_speakers=False)
    assert "share speakers" in assign_folds(clips, fold_count=None, allow_shared_speakers=True)[1]


def test_unknown_speakers_are_rejected_for_folds_and_accepted_for_validation():
    clips = [Clip(clip.source, label=clip.label) for clip in make_corpus(4)]
    with pytest.raises(CorpusError, match="32 clips have no speaker"):
        assign_folds(clips, fold_count=None, allow_shared_speakers=False)
    assert make_validation_split(clips, np.arange(32), 0).name == "clips"


def test_single_speaker_class_error_names_the_remedy():
    clips = [*make_corpus(3), Clip.from_file("x.wav", label="c", speaker="s0")]
    with pytest.raises(CorpusError, match=r"c has only one speaker.*--classes a,b"):
        make_fold_splits(clips, [clip.speaker for clip in clips])


@given(st.integers(4, 25), st.integers(0, 99), st.sampled_from(["pairs", "host", "unknown"]))
def test_segments_of_one_recording_stay_in_one_partition(recording_count, seed, scenario):
    speakers = {
        "pairs": lambda i: [f"a{i // 2}", f"b{i}"],
        "host": lambda i: ["host", f"guest{i}"],
        "unknown": lambda i: [None],
    }
    clips = make_segment_clips(recording_count, speakers[scenario])
    folds, _ = assign_folds(clips, fold_count=None, allow_shared_speakers=scenario != "pairs")
    for split in [
        *make_fold_splits(clips, folds),
        make_validation_split(clips, np.arange(len(clips)), seed),
    ]:
        assert len(split.test) and len(split.train)
        assert not {clips[i].file for i in split.train} & {clips[i].file for i in split.test}


def test_folds_by_speaker_are_stratified():
    clips = [
        Clip.from_file(f"{i}.wav", label="ab"[i // 4 % 2], speaker=f"s{i // 4}") for i in range(80)
    ]
    folds, _ = assign_folds(clips, fold_count=5, allow_shared_speakers=False)
    assert set(Counter(zip(folds, (clip.label for clip in clips), strict=True)).values()) == {8}


def test_clips_with_ratings_and_no_label_are_split_by_speaker():
    clips = [replace(clip, label=None, ratings={"arousal": 1.0}) for clip in make_corpus(12)]
    folds, _ = assign_folds(clips, fold_count=None, allow_shared_speakers=False)
    splits = [*make_fold_splits(clips, folds), make_validation_split(clips, np.arange(96), 0)]
    assert [split.name for split in splits] == [*"12345", "speakers"]
    for split in splits:
        assert not {clips[i].speaker for i in split.train} & {clips[i].speaker for i in split.test}


def test_fixed_split_is_used():
    clips = make_fixed_split("train", "test", "dev", "train")
    folds, protocol = assign_folds(clips, fold_count=None, allow_shared_speakers=False)
    (split,) = make_fold_splits(clips, folds)
    assert "no speaker shared" in protocol
    assert list(split.test) == list(range(8, 16))
    assert list(split.train) == [*range(8), *range(16, 32)]
    validation = make_validation_split(clips, np.arange(32), 0)
    assert list(validation.test) == list(range(16, 24))
    assert list(validation.train) == [*range(8), *range(24, 32)]
    assert exclude_test_clips(clips, NULL_OBSERVER) == clips[:8] + clips[16:]


def test_test_clips_are_excluded_from_generated_splits():
    clips = make_fixed_split("train", "test", "train", "train")
    folds, _ = assign_folds(clips, fold_count=3, allow_shared_speakers=False)
    for split in [*make_fold_splits(clips, folds), make_validation_split(clips, np.arange(32), 0)]:
        assert sorted([*split.train, *split.test]) == [*range(8), *range(16, 32)]


def test_speaker_overlap_in_fixed_split_is_reported():
    clips = make_fixed_split("train", "test", "train")
    clips[0] = replace(clips[0], split="test")
    protocol = assign_folds(clips, fold_count=None, allow_shared_speakers=False)[1]
    assert "shares 1 speaker (s0)" in protocol


def test_class_confounded_with_speaker_or_recording_is_reported():
    assert describe_confound(make_corpus(4)) is None
    by_speaker = [replace(clip, label=clip.speaker) for clip in make_corpus(3)] + make_corpus(4)[
        24:
    ]
    assert "Of 4 speakers with several clips, 3 have one class only (75%" in describe_confound(
        by_speaker
    )
    by_file = [replace(clip, label=clip.file) for clip in make_segment_clips(2, lambda i: ["ana"])]
    assert "Of 2 recordings with several clips, 2 have" in describe_confound(by_file)
