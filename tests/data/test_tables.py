"""Delimiters, encodings and Parquet columns of tables."""

import csv
import io
from datetime import timedelta
from operator import attrgetter
from pathlib import Path

import pyarrow
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from emocnn.audio.source import Segment
from emocnn.data.annotations import read_segments
from emocnn.data.columns import TableConfig
from emocnn.data.manifest import load_manifest_clips, read_manifest
from emocnn.data.tables import CellError, read_table
from emocnn.errors import CorpusError
from emocnn.utils.text import escape_cell, unescape_cell
from tests.data.manifest_helpers import (
    create_files,
    load_labels,
    load_rows,
    load_training_clips,
    write_manifest,
)
from tests.helpers import CASES, requires_corpora

MANIFEST_CASES = CASES / "sheets"
ROWS = [("a/één.wav", "colère", "03"), ("a/two.wav", "joie", "03"), ("b/3, x.wav", "joie", "josé")]


def read_parquet_clips(path, **options):
    create_files("a.wav", "b.wav")
    return load_manifest_clips(path, TableConfig(**options))


def write_parquet(metadata=None, **columns):
    parquet.write_table(pyarrow.table(columns, metadata=metadata), "table.parquet")
    return Path("table.parquet")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(
    delimiter=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    header=st.sampled_from(
        ["file label speaker", "Path Emotion Speaker_ID", "FILENAME class actor"]
    ),
    order=st.permutations(range(3)),
    has_title=st.booleans(),
    has_empty_rows=st.booleans(),
    is_unnormalized=st.booleans(),
)
def test_csv_dialects_encodings_and_headers_give_the_same_rows(
    delimiter, encoding, newline, header, order, has_title, has_empty_rows, is_unnormalized
):
    create_files(*(row[0] for row in ROWS))
    rows = [header.split()]
    for file, label, speaker in ROWS:
        variant = [f" {file} ".replace("/", "\\"), f"{label.upper()} ", speaker.title()]
        rows += [variant if is_unnormalized else [file, label, speaker]] + [
            ["", "", ""]
        ] * has_empty_rows
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=newline)
    writer.writerows(
        [["Labels of my study"], []] * has_title + [[row[index] for index in order] for row in rows]
    )
    Path("manifest.csv").write_bytes(text.getvalue().encode(encoding))
    try:
        assert load_rows("manifest.csv") == ROWS
    except CorpusError as error:
        assert encoding == "cp1252" and "ambiguous" in str(error) and "--encoding" in str(error)
    assert load_rows("manifest.csv", encoding=encoding) == ROWS


@pytest.mark.parametrize(
    ("encoding", "labels", "is_ambiguous"),
    [
        ("gbk", "愤怒 悲伤", True),
        ("cp932", "怒り 悲しみ", False),
        ("cp949", "분노 슬픔", True),
        ("cp1250", "złość przygnębienie", False),
        ("cp1251", "гнев грусть", False),
        ("cp1252", "colère dégoût", True),
        ("cp1252", "felicità paura", True),
        ("cp1253", "θυμός χαρά", False),
        ("cp1256", "غضب فرح", True),
        ("mac-roman", "ärger müde", False),
    ],
)
def test_code_page_is_detected_unless_ambiguous(encoding, labels, is_ambiguous):
    labels = labels.split()
    create_files("a.wav", "b.wav")
    Path("s.csv").write_bytes("file,label\na.wav,{}\nb.wav,{}".format(*labels).encode(encoding))
    if is_ambiguous:
        with pytest.raises(CorpusError, match=r"ambiguous.*--encoding"):
            load_labels("s.csv")
    else:
        assert load_labels("s.csv") == labels
    assert load_labels("s.csv", encoding=encoding) == labels
    with pytest.raises(CorpusError, match="not in the encoding utf-8"):
        load_labels("s.csv", encoding="utf-8")


def test_utf8_is_detected_from_the_last_row_of_a_long_manifest():
    name = write_manifest("file,label", *["a.wav,joy"] * 30_000, "b.wav,ärger")
    assert load_labels(name) == ["joy", "ärger"]


@requires_corpora
@pytest.mark.parametrize(
    ("name", "labels", "speakers"),
    [
        ("gbk", "愤怒 悲伤", "甲 乙"),
        ("shift-jis", "怒り 悲しみ", "話者甲 話者乙"),
        ("cp1250", "złość przygnębienie", "mówca1 mówca2"),
        ("numbers", "1 2", "03 8"),
        ("class-unknown", "anger unknown", "nan ben"),
    ],
)
def test_example_manifests_are_read_without_options(name, labels, speakers):
    expected = [(label, speaker) for speaker in speakers.split() for label in labels.split()]
    clips = load_training_clips(MANIFEST_CASES / f"{name}.csv")
    assert [(clip.label, clip.speaker) for clip in clips] == expected


@given(st.text("=+-@' \ta1(", max_size=6))
def test_escaped_cell_is_not_a_formula_and_round_trips(text):
    cell = escape_cell(text)
    assert not cell.lstrip().startswith(("=", "@", "+a", "-a", "+("))
    assert unescape_cell(cell) == text


def test_ambiguous_comma_is_an_error():
    with pytest.raises(CorpusError, match="'1,265' in column end has an ambiguous comma"):
        load_training_clips(write_manifest("file;label;end", "a.wav;joy;950", "b.wav;joy;1,265"))
    clips = load_training_clips(
        write_manifest("file;label;end", "a.wav;joy;9,5", "b.wav;joy;1,265", "Total;;10,765")
    )
    assert [clip.segment.end for clip in clips] == [9.5, 1.265]


def test_invalid_cell_is_returned_as_an_error_of_its_row():
    name = write_manifest("start;end;channel", "1;2;left", "soon;3;2")
    table = read_table(Path(name), TableConfig(), "start")
    valid, invalid = table.parse_field("start", "ms")
    assert (valid.value, valid.unit) == (1, "ms")
    assert isinstance(invalid, CellError) and "'soon' in column start" in str(invalid)
    assert (table.parse_field("channel"), table.parse_field("speaker")) == ([1, 2], [None, None])


def test_parquet_manifest_is_read_with_its_types():
    path = write_parquet(
        audio=[{"bytes": None, "path": "a.wav"}, {"bytes": None, "path": "b.wav"}],
        label=pyarrow.array(["Joy", "fear"]).dictionary_encode(),
        speaker=[3, None],
        start=pyarrow.array([1.61, None], "float32"),
        end=[timedelta(seconds=2.5), None],
        partition=["train", "test"],
        embedding=[[0.5], [1.5]],
    )
    get_fields = attrgetter("file", "label", "speaker", "segment.start", "segment.end", "split")
    assert list(map(get_fields, read_parquet_clips(path))) == [
        ("a.wav", "joy", "3", 1.61, 2.5, "train"),
        ("b.wav", "fear", None, None, None, "test"),
    ]
    (result,) = read_segments(write_parquet(start=[1.5], end=[2], speaker=["A"]), "a")
    assert (result.clip.segment, result.error) == (Segment(1.5, 2, speaker="A"), None)


def test_invalid_parquet_names_the_cause():
    with pytest.raises(CorpusError, match="no file column; it has name, mood"):
        read_parquet_clips(path := write_parquet(name=["a.wav"], mood=["joy"]))
    path.write_text("file,label\na.wav,joy\n")
    with pytest.raises(CorpusError, match="cannot be read as Parquet"):
        read_parquet_clips(path)


def test_parquet_keeps_vote_columns_that_votes_omits():
    path = write_parquet(file=["a.wav"], anger=[1], joy=[0], sad=[9], embedding=[[0.5]])
    assert read_manifest(path, TableConfig(votes=["anger", "joy"])).get_column("sad") == ["9"]


def test_parquet_without_feature_columns_is_a_training_manifest():
    create_files("a.wav")
    clips = load_training_clips(write_parquet(file=["a.wav"], label=["joy"]))
    assert [(clip.file, clip.label) for clip in clips] == [("a.wav", "joy")]
