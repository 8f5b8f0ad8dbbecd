"""Majority labels, pooling of raters, and detection of vote columns."""

import csv
from pathlib import Path

import pytest

from emocnn.callbacks import NULL_OBSERVER, CollectingObserver
from emocnn.data.columns import TableConfig, map_columns
from emocnn.data.tables import Table
from emocnn.data.votes import add_omitted_vote_columns
from emocnn.errors import CorpusError
from tests.data.manifest_helpers import (
    load_training_clips,
    write_manifest,
)
from tests.helpers import CORPORA, requires_corpora


def load_lines(*lines, **options):
    return load_training_clips(write_manifest(*lines), **options)


def find_vote_classes(name, cells):
    header, config = ["file", "anger", "neutral", name], TableConfig(votes=["anger", "neutral"])
    rows = [(2, ["a.wav", "1", "0", cells[0]]), (3, ["b.wav", "2", "8", cells[1]])]
    table = Table(Path("s.csv"), map_columns(Path("s.csv"), header, config), rows)
    return list(add_omitted_vote_columns(table, config).columns.votes)


def test_tie_goes_to_the_class_with_the_fewest_votes():
    name = write_manifest("file,label,Anger,joy", "a.wav,x,3,", "b.wav,x,2,2", "c.wav,x,0,0")
    clips = load_training_clips(name, votes=["anger", "joy"])
    assert [(clip.label, clip.votes) for clip in clips] == [
        ("anger", {"anger": 3, "joy": 0}),
        ("joy", {"anger": 2, "joy": 2}),
    ]


@pytest.mark.parametrize("rater_header", ["rater", "note"])
def test_rater_rows_are_pooled_into_votes_and_mean_ratings(rater_header):
    rows = ["a.wav,joy,r1,1", "b.wav,fear,r1,5", "a.wav,joy,r2,2", "a.wav,fear,r3,", "b.wav,,r2,4"]
    name, columns = write_manifest(f"file,label,{rater_header},arousal", *rows), {}
    if rater_header != "rater":
        with pytest.raises(CorpusError, match=r"conflicting labels.*--column rater="):
            load_training_clips(name)
        columns = {"rater": rater_header}
    assert [(clip.label, clip.votes) for clip in load_training_clips(name, columns=columns)] == [
        ("joy", {"joy": 2, "fear": 1}),
        ("fear", {"fear": 1}),
    ]
    rated = load_training_clips(name, targets=["arousal"], columns=columns)
    assert [clip.ratings["arousal"] for clip in rated] == [1.5, 4.5]


@requires_corpora
def test_crema_d_votes_and_intensity_match_the_manifest():
    path = CORPORA / "crema-d" / "votes.csv"
    rows = list(csv.DictReader(path.read_text().splitlines()))
    names = list(rows[0])[3:9]
    clips = load_training_clips(path, votes=names)
    assert [clip.votes for clip in clips] == [{n: float(row[n]) for n in names} for row in rows]
    assert all(clip.votes[clip.label] == max(clip.votes.values()) for clip in clips)
    ratings = [
        clip.ratings["intensity"] for clip in load_training_clips(path, targets=["intensity"])
    ]
    assert ratings == [float(row["intensity"]) for row in rows]


def test_repeated_rows_are_votes_only_with_a_rater_column():
    lines = ["file,label,judge_id", "a.wav,joy,1", "a.wav,fear,2", "b.wav,joy,1", "b.wav,fear,2"]
    with pytest.raises(CorpusError, match=r"conflicting labels.*--column rater=NAME"):
        load_lines(*lines)
    clips = load_lines(*lines, columns={"rater": "judge_id"})
    assert [clip.votes for clip in clips] == [{"joy": 1, "fear": 1}] * 2


def test_repeated_rows_of_vote_columns_are_summed():
    (clip,) = load_lines("file,joy,fear", "a.wav,1,0", "a.wav,1,3", votes=["joy", "fear"])
    assert (clip.label, clip.votes) == ("fear", {"joy": 2, "fear": 3})


def test_omitted_emotion_column_is_a_vote_column():
    assert find_vote_classes("Sad", ["9", "0"]) == ["anger", "neutral", "sad"]


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("raters", ["10", "10"]),
        ("id", ["0", "77"]),
        ("intensity", ["4.5", "2"]),
        ("take", ["1", "2"]),
        ("other", ["noisy", ""]),
    ],
)
def test_other_columns_are_not_vote_columns(name, cells):
    assert find_vote_classes(name, cells) == ["anger", "neutral"]


def test_unknown_column_that_changes_the_majority_is_an_error():
    with pytest.raises(CorpusError, match=r"the column trauer may hold votes.*--column trauer="):
        find_vote_classes("trauer", ["9", "0"])


@pytest.mark.parametrize("prefix", ["", "votes:"])
def test_clip_whose_majority_class_is_not_in_votes_is_excluded(prefix):
    header = ",".join(["file", *(prefix + name for name in ("anger", "neutral", "sad"))])
    lines, observer = [header, "a.wav,1,0,9", "b.wav,7,1,2"], CollectingObserver(NULL_OBSERVER)
    (clip,) = load_lines(*lines, votes=["anger", "neutral"], observer=observer)
    assert (clip.file, clip.votes) == ("b.wav", {"anger": 7, "neutral": 1})
    assert observer.messages[-1].endswith("1 clip whose most-voted class is not in --votes: sad")


def test_column_that_resembles_votes_can_be_ignored():
    lines, options = ["file,a,b,take", "a.wav,1,0,3", "b.wav,1,4,1"], {"votes": ["a", "b"]}
    assert [c.label for c in load_lines(*lines, columns={"take": ""}, **options)] == ["a", "b"]


def test_with_votes_and_no_vote_columns_each_row_is_a_vote():
    lines = ["file,label", "a.wav,joy", "a.wav,fear", "a.wav,joy", "b.wav,sad", "c.wav,fear"]
    clips = load_lines(*lines, votes=["joy", "fear"])
    assert [clip.votes for clip in clips] == [{"joy": 2, "fear": 1}, {"fear": 1}]
