"""Time units and open ends, in manifests and in segment files."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from emocnn import AudioError, CorpusError
from emocnn.audio.decode import probe_audio
from emocnn.audio.segmentation import slice_segments
from emocnn.audio.source import AudioSource, Segment
from emocnn.data.annotations import expand_segments, read_segments
from emocnn.data.columns import TableConfig
from emocnn.data.manifest import load_manifest_clips
from emocnn.data.types import Clip
from tests.helpers import CASES, requires_corpora, write_audio

SAMPLE_RATE = 8000

EXPECTED_TIMES = [(0, 1.61), (2.11, 3.72)]

UNIT_ERROR = r"states no time unit.*--time-unit s\|ms\|samples"

WHISPER_TSV = "start\tend\ttext\n{}\t{}\tHello\n{}\t{}\tNo\n"

WHISPER_CPP_CSV = 'start,end,text\n{},{}," Hello"\n{},{}," No"\n'


def write_recording(seconds):
    write_audio(Path("call.wav"), np.zeros(seconds * SAMPLE_RATE, np.int16), SAMPLE_RATE)


def read_segment_times(name, text, time_unit=None):
    Path(name).write_text(text)
    results = read_segments(name, "call.wav", TableConfig(time_unit=time_unit))
    return [(result.clip.segment.start, result.clip.segment.end) for result in results]


def read_manifest_times(name, text, time_unit=None):
    Path(name).write_text(text)
    clips = load_manifest_clips(Path(name), TableConfig(time_unit=time_unit))
    return [(clip.segment.start, clip.segment.end) for clip in clips]


def format_csv(header, rows):
    return "\n".join([f"file,{header}", *(f"call.wav,{start},{end}" for start, end in rows)])


@pytest.fixture(params=[read_segment_times, read_manifest_times])
def read_times(request):
    return request.param


@pytest.mark.parametrize("seconds", [4, 600])
@pytest.mark.parametrize(
    ("unit", "rows"), [("ms", [(0, 1610), (2110, 3720)]), ("samples", [(0, 12880), (16880, 29760)])]
)
def test_times_that_fit_only_in_another_unit_need_time_unit(read_times, seconds, unit, rows):
    write_recording(seconds)
    for row_count in (1, 2):
        with pytest.raises((AudioError, CorpusError), match=UNIT_ERROR):
            read_times("a.csv", format_csv("start,end", rows[:row_count]))
    assert read_times("a.csv", format_csv("start,end", rows), unit) == EXPECTED_TIMES


@pytest.mark.parametrize(
    "rows",
    [
        [(0, 300), (300, 600)],
        [(0, 300), (300, 610)],
        [(0, 9999)],
        [(0, 2), (2, 4), (4, 5000), (900, 901)],
    ],
)
def test_times_without_a_unit_are_seconds(read_times, rows):
    write_recording(600)
    assert read_times("a.csv", format_csv("start,end", rows)) == rows


def test_time_unit_s_accepts_times_past_the_end(read_times):
    write_recording(4)
    assert read_times("a.csv", format_csv("start,end", [(0, 500)]), "s") == [(0, 500)]


@pytest.mark.parametrize("time_unit", [None, "s", "ms", "samples"])
@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("start_ms,Duration (msec)", [(0, 1610), (2110, 1610)]),
        ("startSample,end_sample", [(0, 12880), (16880, 29760)]),
        ("offset_s,duration_seconds", [(0, 1.61), (2.11, 1.61)]),
        ("start,end", [("0:00", "1610 ms"), ("2.11s", "0:03.72")]),
    ],
)
def test_stated_unit_overrides_time_unit(read_times, header, rows, time_unit):
    write_recording(4)
    assert read_times("a.csv", format_csv(header, rows), time_unit) == EXPECTED_TIMES


@pytest.mark.parametrize(("name", "template"), [("a.tsv", WHISPER_TSV), ("a.csv", WHISPER_CPP_CSV)])
def test_whisper_tables_are_milliseconds_unless_they_fit_as_seconds(name, template):
    write_recording(600)
    assert read_segment_times(name, template.format(0, 1610, 2110, 3720)) == EXPECTED_TIMES
    assert read_segment_times(name, template.format(0, 300, 300, 600)) == [(0, 300), (300, 600)]
    assert read_segment_times(name, template.format(0, 300, 300, 600), "ms")[0] == (0, 0.3)
    with pytest.raises(AudioError, match=UNIT_ERROR):
        read_segment_times(name, template.format(0, 300, 300, 900))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '{"segments": [{"start": 0, "end": 1610}, {"start": 2110, "end": 3720}]}'),
        ("a.jsonl", '{"start": 0, "duration": 1610}\n{"start": 2110, "duration": 1610}'),
        ("a.txt", "0\t1610\tHello\n2110\t3720\tNo\n"),
    ],
)
def test_other_formats_without_a_unit_are_checked(name, text):
    write_recording(4)
    with pytest.raises(AudioError, match=UNIT_ERROR):
        read_segment_times(name, text)
    assert read_segment_times(name, text, "ms") == EXPECTED_TIMES


def test_time_unit_does_not_override_a_format_in_seconds():
    for name, text in (
        ("a.rttm", "SPEAKER call 1 1.5 1 <NA> <NA> A <NA> <NA>"),
        ("a.json", '{"diarization": [{"start": 1.5, "end": 2.5}]}'),
        ("a.txt", "1.500000\t2.500000\tHello"),
    ):
        assert read_segment_times(name, text, "ms") == [(1.5, 2.5)]


def test_units_are_checked_for_arrays_and_pipes():
    Path("a.csv").write_text("start,end\n0,12880\n")
    clips = [Clip(AudioSource.from_array(np.zeros(4 * SAMPLE_RATE), SAMPLE_RATE))]
    (result,) = expand_segments(clips, "a.csv", TableConfig(time_unit="samples"))
    assert result.clip.segment.end == 1.61
    assert "--time-unit" in str(expand_segments(clips, "a.csv", TableConfig())[0].error)
    if hasattr(os, "mkfifo"):
        os.mkfifo("call.wav")
        with pytest.raises(AudioError, match=UNIT_ERROR):
            read_segments("a.csv", "call.wav")
        (result,) = read_segments("a.csv", "call.wav", TableConfig(time_unit="ms"))
        assert result.clip.segment.end == 12.88


@pytest.mark.parametrize("end", ["-1", "-1.0", "", "null", "None", "NaN", "inf"])
@pytest.mark.parametrize("header", ["start,end", "start,duration", "start,end_ms"])
def test_open_end_is_none_and_slightly_negative_start_is_clamped(read_times, header, end):
    write_recording(4)
    times = read_times("a.csv", format_csv(header, [(-0.05, end), (2.11, end)]))
    assert times == [(0, None), (2.11, None)]


def test_large_negative_start_is_an_error():
    Path("a.csv").write_text("start,end\n-30,2\n")
    assert "starts at -30 s" in str(read_segments("a.csv", "call.wav")[0].error)
    [(_, error)] = slice_segments([np.zeros(16_000, np.float32)], [Segment(-30, 2)])
    assert "starts at -30 s" in str(error)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
@pytest.mark.parametrize("time_unit", [None, "ms"])
def test_nemo_offset_and_duration_are_seconds(name, time_unit):
    write_recording(4)
    rows = [{"duration": 1.61}, {"offset": 2.11, "duration": 1.61}, {"offset": 3, "duration": None}]
    lines = [json.dumps({"audio_filepath": "call.wav", **row}) for row in rows]
    times = read_manifest_times(name, "\n".join(lines), time_unit)
    assert times == [(None, 1.61), (2.11, 3.72), (3, None)]
    assert read_manifest_times(name, lines[0], time_unit) == [(None, 1.61)]


@pytest.mark.parametrize(
    ("header", "expected"),
    [("offset,duration", (1, 4)), ("onset,offset", (1, 3)), ("take,duration", (None, None))],
)
def test_offset_is_the_start_unless_there_is_an_onset(header, expected):
    write_recording(4)
    assert read_manifest_times("a.csv", format_csv(header, [(1, 3)])) == [expected]


@requires_corpora
@pytest.mark.parametrize(
    ("name", "seconds"),
    [
        ("segments/call.flac", 3.72),
        ("decoding/header-too-short.wav", 10.63),
        ("decoding/chain-same-serial.opus", 3.76),
    ],
)
def test_duration_is_that_of_the_decoded_audio(name, seconds):
    info = probe_audio(AudioSource(str(CASES / name)))
    assert info.duration_seconds == pytest.approx(seconds, abs=0.02)


def test_predict_applies_time_unit_to_a_manifest(is09_model):
    write_recording(4)
    Path("a.csv").write_text(format_csv("start,end", [(0, 1610), (2110, 3720)]))
    results = is09_model.predict("a.csv", time_unit="ms")
    assert [(result.start, result.end) for result in results] == EXPECTED_TIMES
