"""Parsing of each segment file format, matching to recordings, and TextGrid round trips."""

import json
from pathlib import Path

import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from praatio.textgrid import openTextgrid

from emocnn import AudioError, CorpusError, UsageError
from emocnn.audio.source import AudioSource, Segment
from emocnn.data.annotations import AnnotationIndex, read_segments
from emocnn.data.output_paths import detect_output_kind
from emocnn.data.types import Clip
from emocnn.reports.writers import format_textgrid
from emocnn.utils.text import escape_control_characters
from tests.helpers import EVERYDAY

MEETINGS = EVERYDAY / "meetings"

EXPECTED_SEGMENTS = [
    Segment(0.5, 2.25, speaker="Zoë", text='Say "hi" & go'),
    Segment(2.0, 63.5, speaker="Bo", text="No"),
]

TEXTGRID = """File type = "ooTextFile"
Object class = "TextGrid"

xmin = 0
xmax = 70
tiers? <exists>
size = 3
item []:
    item [1]:
        class = "IntervalTier"
        name = "Bo"
        xmin = 0
        xmax = 70
        intervals: size = 2
        intervals [1]:
            xmin = 0
            xmax = 2
            text = ""
        intervals [2]:
            xmin = 2
            xmax = 63.5
            text = "No"
    item [2]:
        class = "IntervalTier"
        name = "Zoë"
        xmin = 0
        xmax = 70
        intervals: size = 1
        intervals [1]:
            xmin = 5e-01
            xmax = 2.25
            text = "Say ""hi""
& go"
    item [3]:
        class = "TextTier"
        name = "bell"
        xmin = 0
        xmax = 70
        points: size = 1
        points [1]:
            number = 1
            mark = "ding"
"""

SEGMENT_FILES = {
    "long.TextGrid": TEXTGRID,
    "short.TextGrid": 'File type = "ooTextFile"\nObject class = "TextGrid"\n\n0\n70\n<exists>\n2\n'
    '"IntervalTier"\n"Zoë"\n0\n70\n1\n0.5\n2.25\n"Say ""hi"" & go"\n'
    '"IntervalTier"\n"Bo"\n0\n70\n1\n2\n63.5\n"No"',
    "whisperx.srt": '1\n00:00:00,500 --> 00:00:02,250\n[Zoë]: Say "hi"\n& <u>go</u>\n\n'
    "2\n00:00:02,000 --> 00:01:03,500\n[Bo]: No\n",
    "teams.vtt": 'WEBVTT\n\nNOTE a\n\nid/1\n0:0:0.500 --> 0:0:2.250 align:left\n<v Zoë>Say "hi" '
    "&amp; go</v>\n\n00:02.000 --> 01:03.500\n<v.loud Bo>No\n",
    "zoom.vtt": 'WEBVTT\n\n1\n00:00:00.500 --> 00:00:02.250\nZoë: Say "hi" & go\n\n'
    "2\n00:00:02.000 --> 00:01:03.500\nBo: No\n",
    "whisperx.json": json.dumps(
        {
            "segments": [
                {"start": s.start, "end": s.end, "text": f" {s.text}", "speaker": s.speaker}
                for s in EXPECTED_SEGMENTS
            ],
            "word_segments": [{"word": "Say", "start": 0.5, "end": 0.6}],
        },
        ensure_ascii=False,
    ),
    "audacity.txt": '0,500000\t2,250000\t[[Zoë]]Say "hi" & go\n\\\t100.0\t900.0\n'
    "2.000000\t63.500000\t[[Bo]]No\n",
    "table.csv": 'Speaker;Start;End;Text\nZoë;0,5;2,25;"Say ""hi"" & go"\n\nBo;0:02;1:03,5;No\n',
    "table.tsv": 'speaker\tstart_ms\tduration\ttext\nZoë\t500\t1.75\tSay "hi" & go\n'
    "Bo\t2000\t61.5\tNo\n",
}


def write_text_file(name, text, encoding="utf-8"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text.encode(encoding))
    return name


def format_rttm_line(name, start=1, speaker="A", channel=1):
    return f"SPEAKER {name} {channel} {start} 0.2 <NA> <NA> {speaker} <NA> <NA>\n"


def get_segments(results):
    """Return the segments of ``results``, asserting that all are valid."""
    assert [result.error for result in results] == [None] * len(results)
    return [result.clip.segment for result in results]


def read_valid_segments(path, recording="a.wav"):
    return get_segments(read_segments(path, recording))


def find_valid_segments(index, recording):
    return get_segments(index.find_segments(Clip.from_file(recording)))


@pytest.mark.parametrize("name", SEGMENT_FILES)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-16", "\r\n")])
def test_every_format_gives_the_same_segments(name, encoding, newline):
    assert (
        read_valid_segments(
            write_text_file(name, SEGMENT_FILES[name].replace("\n", newline), encoding)
        )
        == EXPECTED_SEGMENTS
    )


@pytest.mark.parametrize("name", SEGMENT_FILES)
def test_invalid_time_affects_only_its_entry(name):
    text = SEGMENT_FILES[name].replace("2.25", "x").replace("2,25", "x").replace("1.75", "x")
    if name.endswith(".json"):
        text = text.replace(" x,", ' "x",')
    invalid, valid = read_segments(write_text_file(name, text), "a.wav")
    assert name in str(invalid.error)
    assert (valid.clip.segment.start, valid.clip.segment.end, valid.error) == (2.0, 63.5, None)


def test_rttm_with_several_recordings_channels_and_other_records():
    text = ";; notes\nSPKR-INFO a 1 <NA> <NA> <NA> unknown A <NA>\n" + format_rttm_line("a", 0.1)
    text += (
        format_rttm_line("my_call", 5, "B", 2)
        + format_rttm_line("my_call", 4)
        + format_rttm_line("a", "x")
        + format_rttm_line("a", 3, "<NA>")
    )
    index = AnnotationIndex(write_text_file("all.rttm", text), ["x/a.wav", "My Call.MP3", "c.wav"])
    Path("all.rttm").unlink()
    first, invalid, last = index.find_segments(Clip.from_file("x/a.wav"))
    assert get_segments([first, last]) == [Segment(0.1, 0.3, speaker="A"), Segment(3, 3.2)]
    assert str(invalid.error) == "all.rttm, line 6: 'x' is not a time in seconds"
    assert find_valid_segments(index, "My Call.MP3") == [
        Segment(5, 5.2, 2, "B"),
        Segment(4, 4.2, 1, "A"),
    ]
    with pytest.raises(AudioError, match="no segments for this recording"):
        find_valid_segments(index, "c.wav")
    assert read_valid_segments(
        write_text_file("one.rttm", format_rttm_line("waveform")), "c.wav"
    ) == [Segment(1, 1.2, speaker="A")]


def test_other_whisper_output_formats_are_parsed():
    whisper_cpp_segment = {
        "timestamps": {"from": "00:00:01,000", "to": "00:00:02,500"},
        "text": " Note: hi",
    }
    for name, text in (
        ("a.tsv", "start\tend\ttext\n1000\t2500\tNote: hi\n"),
        ("a.json", json.dumps({"transcription": [whisper_cpp_segment]})),
        ("a.json", json.dumps({"chunks": [{"timestamp": [1, 2.5], "text": "Note: hi"}]})),
        ("a.srt", "1\n00:00:01,000 --> 00:00:02,500\nNote: hi\n"),
    ):
        assert read_valid_segments(write_text_file(name, text)) == [
            Segment(1, 2.5, text="Note: hi")
        ]


def test_recurring_labels_are_speakers_and_point_label_is_an_error():
    text = "0\t1\tAl\n1\t2\tBo\n2\t3\tAl\n3\t3\tBo\n"
    results = read_segments(write_text_file("a.txt", text), "a.wav")
    assert [result.clip.speaker for result in results] == ["Al", "Bo", "Al", "Bo"]
    assert [bool(result.error) for result in results] == [False, False, False, True]


def test_workbook_covers_several_recordings():
    workbook = openpyxl.Workbook()
    workbook.active.append(["file", "start", "end", "speaker", "channel"])
    for row in (["x/a.wav", 1, 2, "03", 2], [None, 5, None, 3], ["y/a.wav", 3, 4, "Nan", "left"]):
        workbook.active.append(row)
    workbook.save("segments.xlsx")
    index = AnnotationIndex("segments.xlsx", ["x/a.wav", "y/a.wav", "z/a.wav"])
    assert find_valid_segments(index, "x/a.wav") == [
        Segment(1, 2, 2, "03"),
        Segment(5, None, speaker="03"),
    ]
    assert find_valid_segments(index, "y/a.wav") == [Segment(3, 4, 1, "Nan")]
    with pytest.raises(AudioError, match="no segments"):
        find_valid_segments(index, "z/a.wav")


def test_directory_matches_by_name_and_disambiguates_by_path():
    write_text_file("segments/may/call.rttm", format_rttm_line("call", 1))
    write_text_file("segments/june/call.rttm", format_rttm_line("call", 2))
    write_text_file("segments/talk.v2.en.srt", SEGMENT_FILES["whisperx.srt"])
    write_text_file("segments/talk.v2.json", '{"camera": 1}')
    write_text_file("segments/same.rttm", format_rttm_line("same"))
    write_text_file("segments/corrupt.wav.TextGrid", TEXTGRID[:60])
    matched = ["may/call.wav", "june/call.wav", "Talk.v2.mp4"]
    causes = {
        "july/call.wav": "no segment file",
        "a/same.wav": "ambiguous",
        "b/same.wav": "ambiguous",
        "corrupt.wav": "is corrupt",
    }
    index = AnnotationIndex("segments", [*matched, *causes])
    assert [find_valid_segments(index, name)[0].start for name in matched] == [1, 2, 0.5]
    for name, cause in causes.items():
        with pytest.raises(AudioError, match=cause):
            find_valid_segments(index, name)


def test_file_without_segments_is_rejected():
    with pytest.raises(UsageError, match="which of the 2 recordings"):
        AnnotationIndex(write_text_file("a.srt", SEGMENT_FILES["whisperx.srt"]), ["a.wav", "b.wav"])
    with pytest.raises(UsageError, match="does not exist"):
        read_valid_segments("missing.rttm", "a.wav")
    for name in ("a.txt", "a.rttm", "a.json", "a.srt", "a.csv"):
        with pytest.raises(CorpusError, match=name):
            read_valid_segments(write_text_file(name, "Only some words.\n"))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.tuples(
            st.integers(0, 50), st.integers(1, 20), st.sampled_from(["A", 'B "b"', "张", None])
        ),
        max_size=12,
    )
)
def test_written_textgrid_is_well_formed_and_has_every_entry(intervals):
    entries = [
        (start / 10, (start + length) / 10, speaker, "anger (87%)")
        for start, length, speaker in intervals
    ]
    path = write_text_file("out.TextGrid", format_textgrid(entries, duration_seconds=3))
    grid = openTextgrid(path, includeEmptyIntervals=True, reportingMode="error")
    for tier in grid.tiers:
        assert [i.start for i in tier.entries] == [0, *(i.end for i in tier.entries[:-1])]
        assert tier.entries[-1].end == grid.maxTimestamp >= 3
    actual = [(s.start, s.end, s.speaker.split(" (")[0], s.text) for s in read_valid_segments(path)]
    assert sorted(actual) == sorted(
        (start, end, speaker or "emotion", text) for start, end, speaker, text in entries
    )
    assert detect_output_kind(Path(path)) == "results"
    assert detect_output_kind(Path(write_text_file("a.TextGrid", TEXTGRID))) is None


@pytest.mark.skipif(not MEETINGS.is_dir(), reason="../shared/everyday is missing")
def test_real_meeting_annotations_match_their_recordings():
    recordings = list(map(str, MEETINGS.glob("*.opus")))
    index = AnnotationIndex(MEETINGS, recordings)
    assert find_valid_segments(index, str(MEETINGS / "dev00.opus"))[0] == Segment(
        1.44, 13.312, speaker="MEE009"
    )
    for recording in recordings:
        lines = Path(recording).with_suffix(".rttm").read_text().splitlines()
        assert [s.speaker for s in find_valid_segments(index, recording)] == [
            line.split()[7] for line in lines
        ]


def test_cue_without_times_is_reported():
    text = SEGMENT_FILES["whisperx.srt"].replace("02,000 --> ", "02,000 ")
    assert read_valid_segments(write_text_file("a.srt", text)) == EXPECTED_SEGMENTS
    for name, times in (("whisperx.srt", " --> 00:01:03,500"), ("teams.vtt", " --> 01:03.500")):
        valid, invalid = read_segments(
            write_text_file(name, SEGMENT_FILES[name].replace(times, "")), "a.wav"
        )
        assert get_segments([valid]) == EXPECTED_SEGMENTS[:1] and name in str(invalid.error)


TEXTGRID_FRAGMENTS = st.lists(
    st.sampled_from(
        [
            *("item [", "item [2]:", "intervals [1]:", "points [", "xmin = 3", 'text = "'),
            *('class = "IntervalTier"', "IntervalTier", '"TextTier"', '"', '""', "!", "\n", " "),
            *("-->", "[", "7", "é", "张", "≈"),
        ]
    )
    | st.text(max_size=3),
    max_size=4,
).map("".join)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(
    st.lists(
        st.tuples(
            st.integers(0, 20),
            st.sampled_from(["phone", "words", "speaker", "text", "A - words", "IntervalTier"])
            | TEXTGRID_FRAGMENTS.map(lambda name: f"A{name}B"),
            TEXTGRID_FRAGMENTS,
        ),
        max_size=6,
    )
)
def test_written_textgrid_round_trips(rows):
    entries = [(start, start + 2, speaker, f"anger (87%): {text}") for start, speaker, text in rows]
    segments = read_valid_segments(write_text_file("out.TextGrid", format_textgrid(entries)))
    expected = [
        (start, end, *(" ".join(escape_control_characters(text).split()) for text in texts))
        for start, end, *texts in entries
    ]
    assert sorted((s.start, s.end, s.speaker, s.text) for s in segments) == sorted(expected)


@pytest.mark.parametrize(
    "text", [TEXTGRID[: TEXTGRID.index("item [2]")], TEXTGRID.replace("= 2\n", "= 1\n")]
)
def test_textgrid_with_inconsistent_sizes_is_an_error(text):
    with pytest.raises(CorpusError, match="is corrupt"):
        read_valid_segments(write_text_file("a.TextGrid", text))


@pytest.mark.parametrize("path", ["segments/call.rttm", "segments"])
def test_rttm_of_another_recording_is_an_error(path):
    write_text_file("segments/call.rttm", format_rttm_line("interview_17"))
    with pytest.raises(AudioError, match="only for interview_17"):
        read_valid_segments(path, "call.wav")


def test_in_memory_audio_matches_the_only_recording_of_an_rttm():
    index = AnnotationIndex(
        write_text_file("a.rttm", format_rttm_line("interview_17")), ["audio 0"]
    )
    results = index.find_segments(Clip(AudioSource.from_bytes(b"", name="audio 0")))
    assert get_segments(results) == [Segment(1, 1.2, speaker="A")]


@pytest.mark.parametrize("name", ["my call", "call 2", "a 1 2 3", "2024 01 15 John  Doe"])
@pytest.mark.parametrize("speaker", ["ann", "7", "Speaker 1", "Ann Lee"])
def test_rttm_names_may_contain_spaces(name, speaker):
    text = format_rttm_line(name, 2, speaker) + format_rttm_line("other call")
    assert read_valid_segments(write_text_file("a.rttm", text), f"{name}.wav") == [
        Segment(2, 2.2, speaker=speaker)
    ]


SPEAKER_SEGMENTS = [{"start": 0, "end": 1.5, "speaker": 0}, {"start": 2, "end": None, "speaker": 1}]

TIMESTAMPS = [[0, 1.5], [2, None]]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(SPEAKER_SEGMENTS, indent=1),
        "\n\n".join(map(json.dumps, SPEAKER_SEGMENTS)),
        json.dumps({"diarization": SPEAKER_SEGMENTS, "exclusive_diarization": []}),
        json.dumps({"status": "succeeded", "output": {"diarization": SPEAKER_SEGMENTS}}),
        json.dumps({"speakers": [{"speaker": 0}], "segments": SPEAKER_SEGMENTS}),
        json.dumps({"content": [{"segment": s, "label": s["speaker"]} for s in SPEAKER_SEGMENTS]}),
        json.dumps(
            {
                "chunks": [{"timestamp": times} for times in TIMESTAMPS],
                "speakers": [{"timestamp": t, "speaker": n} for n, t in enumerate(TIMESTAMPS)],
            }
        ),
        '{"uri": "a", "offset": 0, "duration": 1.5, "speaker_id": 0}\n'
        '{"uri": "b", "offset": 1, "duration": 1.5, "speaker_id": 0}\n'
        '{"uri": "a", "offset": 2, "duration": -1, "speaker_id": 1}',
    ],
)
def test_json_schemas_give_the_same_segments(text):
    assert read_valid_segments(write_text_file("a.json", text)) == [
        Segment(0, 1.5, speaker="0"),
        Segment(2, None, speaker="1"),
    ]


def test_invalid_json_line_affects_only_its_entry():
    text = '{"start": 0, "end": 1}\n{"start": 1,\n{"start": 2}\n{"end": 3}\n'
    write_text_file("segments/a.jsonl", text)
    errors = [result.error for result in read_segments("segments", "a.wav")]
    assert [error and str(error) for error in errors] == [
        None,
        "a.jsonl, line 2: it is not a JSON object",
        "a.jsonl, line 3: it has no end time or duration",
        "a.jsonl, line 4: it has no start time",
    ]


def test_subtitle_speakers_may_contain_commas():
    text = (
        SEGMENT_FILES["zoom.vtt"]
        .replace("Zoë:", "Smith, John:")
        .replace("Bo:", "Doe, Ann (Sales):")
    )
    segments = read_valid_segments(write_text_file("a.vtt", text))
    assert [segment.speaker for segment in segments] == ["Smith, John", "Doe, Ann (Sales)"]
    assert [segment.text for segment in segments] == [segment.text for segment in EXPECTED_SEGMENTS]


@pytest.mark.parametrize("name", SEGMENT_FILES)
def test_question_mark_speaker_is_none(name):
    segments = read_valid_segments(write_text_file(name, SEGMENT_FILES[name].replace("Bo", "?")))
    assert segments == [EXPECTED_SEGMENTS[0], Segment(2.0, 63.5, text="No")]


def test_whisper_cpp_unknown_speaker_is_none():
    for name, text in (
        ("a.srt", "1\n00:00:01,000 --> 00:00:02,500\n(speaker ?) Hi\n"),
        ("a.vtt", "WEBVTT\n\n00:01.000 --> 00:02.500\n<v Speaker?> Hi\n"),
        ("a.csv", 'start,end,speaker,text\n1000,2500,?," Hi"\n'),
    ):
        assert read_valid_segments(write_text_file(name, text)) == [Segment(1, 2.5, text="Hi")]


def test_unescaped_quote_in_whisper_tsv_loses_no_row():
    text = 'start\tend\ttext\n0\t1000\t"Hello\n1000\t2500\tthere"\n'
    assert [segment.text for segment in read_valid_segments(write_text_file("a.tsv", text))] == [
        '"Hello',
        'there"',
    ]


def test_invalid_channel_cell_affects_only_its_entry():
    results = read_segments(
        write_text_file("a.csv", "start,end,channel\n0,1,2\n1,2,agent\n2,3,both\n"), "a.wav"
    )
    assert [result.clip.segment.channel for result in results] == [2, None, None]
    assert [bool(result.error) for result in results] == [False, True, False]


def test_row_without_times_is_an_error():
    text = "```csv\nstart,end,text\n-,-,\n0,1,Hi\nn/a,,Note\n```\n"
    valid, invalid = read_segments(write_text_file("a.csv", text), "a.wav")
    assert get_segments([valid]) == [Segment(0, 1, text="Hi")]
    assert str(invalid.error) == "a.csv, row 5: it has no start, end or duration"
