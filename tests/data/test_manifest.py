"""Parsing of manifest rows: times, splits, channels, ratings and invalid cells."""

from pathlib import Path

import pytest

from emocnn.audio.source import Segment
from emocnn.callbacks import NULL_OBSERVER, CollectingObserver
from emocnn.data.columns import TableConfig
from emocnn.data.manifest import load_manifest_clips, read_manifest
from emocnn.data.types import Clip
from emocnn.errors import CorpusError, UsageError
from tests.data.manifest_helpers import (
    create_files,
    load_prediction_clips,
    load_rows,
    load_training_clips,
    write_manifest,
)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a.wav,anger", "no file column"),
        ("file,label\na.wav,anger\na.wav,fear", "conflicting labels, anger and fear"),
        ("file,label\nx.wav,anger", "relative to the manifest's directory"),
        ("file,emotion,class\na.wav,anger,1", "could each be the label column"),
        ("file,label\nb.wav,anger", "matches both"),
        ("file,label\n", "lists no files"),
    ],
)
def test_invalid_manifest_error_names_the_cause(content, cause):
    create_files("a.wav", "one/b.wav", "two/b.wav")
    Path("manifest.csv").write_text(content)
    with pytest.raises(CorpusError, match=cause):
        load_rows("manifest.csv")


def test_emoji_are_preserved_and_full_width_letters_are_normalized():
    path = Path("labels.csv")
    path.write_text(
        "file,label\na.wav,\U0001f469\u200d\U0001f4bb \u2705\nb.wav,\uff33ad\n", "utf-8"
    )
    assert [row.clip.label for row in read_manifest(path).rows] == [
        "\U0001f469\u200d\U0001f4bb \u2705",
        "sad",
    ]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("start,end", "62.5,3723"),
        ("Start (s),End (s)", '"62,5",3723 s'),
        ("begin,stop", "1:02.5,1:02:03"),
        ("start_time,end_time", '"00:01:02,500",0 days 01:02:03'),
        ("start_ms,end_ms", "62500,3723000"),
        ("start,end", '62.5,"3,723.0"'),
        ("start,end", '"62,5","3.723,0"'),
        ("onset,duration", "62.5,3660.5"),
    ],
)
def test_time_formats_are_converted_to_seconds(header, cells):
    (clip,) = load_training_clips(write_manifest(f"file,label,{header}", f"a.wav,joy,{cells}"))
    assert (clip.segment.start, clip.segment.end) == (62.5, 3723)


@pytest.mark.parametrize(
    ("column", "cell", "cause"),
    [
        ("start", "soon", "row 2: 'soon' in column start is not a time"),
        ("split", "1", "not train, dev or test"),
        ("channel", "0", "counted from 1"),
    ],
)
def test_invalid_cell_is_an_error_unless_its_column_is_ignored(column, cell, cause):
    name = write_manifest(f"file,label,{column}", f"a.wav,joy,{cell}")
    with pytest.raises(CorpusError, match=cause):
        load_training_clips(name)
    assert load_training_clips(name, columns={column: ""}) == [
        Clip.from_file("a.wav", label="joy", corpus=name)
    ]


def test_generic_columns_with_unrelated_values_are_ignored():
    name = write_manifest("file,label,set,channel", "a.wav,joy,pilot,telephone")
    assert load_training_clips(name) == [Clip.from_file("a.wav", label="joy", corpus=name)]


def test_prediction_keeps_every_row_in_order():
    lines = ["wave,emotion,class,speaker,start,end,channel,text", "b.wav,x,y,Ana,1,2,right,Oh no"]
    name = write_manifest(*lines, "a.wav", lines[1])
    first, second, third = load_prediction_clips(name, columns={"file": "wave"})
    assert first.segment == Segment(start=1, end=2, channel=2, speaker="Ana", text="Oh no")
    assert (second.file, third) == ("a.wav", first)


def test_missing_column_error_lists_the_header():
    name = write_manifest("file,Mood,take", "a.wav,joy,1")
    with pytest.raises(CorpusError, match=r"no label column; it has file, Mood, take.*--column"):
        load_training_clips(name)
    assert load_training_clips(name, columns={"label": "mood"})[0].label == "joy"
    with pytest.raises(CorpusError, match="no column arousal for --target; it has file, Mood"):
        load_training_clips(name, targets=["arousal"])
    with pytest.raises(UsageError, match="--column cannot set 'mood'"):
        load_training_clips(name, columns={"mood": "label"})


def test_missing_rating_does_not_affect_other_ratings():
    name = write_manifest("file;arousal;valence", "a.wav;1,5;NA", "b.wav;;-2", "c.wav;;")
    ratings = [clip.ratings for clip in load_training_clips(name, targets=["arousal", "valence"])]
    assert ratings == [{"arousal": 1.5}, {"valence": -2}]


def test_numeric_labels_log_a_target_hint():
    name, observer = (
        write_manifest("file,label", "a.wav,1.5", "b.wav,3"),
        CollectingObserver(NULL_OBSERVER),
    )
    load_training_clips(name, observer=observer)
    assert "--target" in observer.messages[-1]
    assert [clip.ratings["label"] for clip in load_training_clips(name, targets=["label"])] == [
        1.5,
        3,
    ]


@pytest.mark.parametrize("column", ["split", "partition", "subset", "set"])
@pytest.mark.parametrize(
    ("cells", "invalid"),
    [("train exclude test", "exclude"), ("train-clean train-other test-clean", "train-clean")],
)
def test_invalid_split_cell_is_an_error_and_does_not_discard_its_column(column, cells, invalid):
    rows = [f"{name}.wav,joy,{cell}" for name, cell in zip("abc", cells.split(), strict=True)]
    name = write_manifest(f"file,label,{column}", *rows)
    with pytest.raises(CorpusError, match=f"'{invalid}' in column {column} .*--column split="):
        load_training_clips(name)
    assert len(load_prediction_clips(name)) == 3


def test_partition_column_is_always_the_split():
    with pytest.raises(CorpusError, match="'1' in column partition is not train, dev or test"):
        load_training_clips(write_manifest("file,label,partition", "a.wav,joy,1", "b.wav,joy,2"))
    with pytest.raises(CorpusError, match="'set' and 'subset' could each be the split column"):
        load_training_clips(write_manifest("file,label,set,subset", "a.wav,joy,pilot,test"))


def test_invalid_channel_cell_does_not_discard_its_column():
    rows = ["file,channel", "a.wav,1", "a.wav,ch2", "a.wav,both"]
    assert [clip.segment.channel for clip in load_prediction_clips(write_manifest(*rows))] == [
        1,
        2,
        None,
    ]
    with pytest.raises(CorpusError, match="row 5: 'agent' in column channel is not"):
        load_prediction_clips(write_manifest(*rows, "a.wav,agent"))


def test_ignored_columns_and_rows_are_reported():
    name, observer = (
        write_manifest("file,label,set", "a.wav,joy,pilot", ",fear,main"),
        CollectingObserver(NULL_OBSERVER),
    )
    load_manifest_clips(Path(name), TableConfig(), observer=observer)
    assert observer.messages == [
        "Ignoring the column set of s.csv: none of its cells names train, dev or test",
        "Ignoring 1 row of s.csv without a file, first row 3",
    ]


def test_unmatched_column_option_is_reported():
    name, observer = write_manifest("file,label", "a.wav,joy"), CollectingObserver(NULL_OBSERVER)
    assert load_training_clips(name, columns={"label": "Mood"}, observer=observer)[0].label == "joy"
    assert observer.messages[0] == (
        "Warning: s.csv has no column Mood for --column, so its column label is used"
    )


def test_row_of_dashes_is_skipped():
    name = write_manifest("file,label,channel,split", ",,-,-", "a.wav,joy,2,train")
    assert [(clip.segment.channel, clip.split) for clip in load_training_clips(name)] == [
        (2, "train")
    ]
