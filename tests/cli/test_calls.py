"""A directory of calls in real speech: shares, peaks, the summary and the terminal."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from pyarrow import parquet

import emocnn
from emocnn.cli.prediction_table import PredictionTable
from emocnn.config import PredictionConfig
from emocnn.reports.writers import FORMATTERS, ResultSchema, convert_to_parquet
from tests.helpers import EMODB, SAMPLE_RATE, read_audio, requires_corpora, write_audio
from tests.inference.helpers import build_conversation, write_csv

pytestmark = requires_corpora

NAMES = ["agent", "customer"]
# The agent and the customer alternate. The customer's "W" clip is angry.
CALLS = {
    "angry.wav": "03a01Nc 16a01Nc 03a02Nc 16a02Nb 03a04Nc 16a04Nc 03a05Nd 16a05Wb 03a07Nc 16b03Nb "
    "03b01Nb 16a07Nb",
    "calm.wav": "03a01Nc 16a01Nc 03a02Nc 16a02Nb",
}


def read_rows(path):
    return list(csv.DictReader(Path(path).read_text("utf-8").splitlines()))


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    """The directory of a long angry call and a short calm one, and the angry clip's start."""
    directory, starts = tmp_path_factory.mktemp("calls"), {}
    for name, clip_ids in CALLS.items():
        signals = [read_audio(next(EMODB.rglob(f"{clip_id}.*"))) for clip_id in clip_ids.split()]
        samples, intervals = build_conversation(signals, gap_seconds=0.6)
        starts |= zip(clip_ids.split(), intervals[:, 0], strict=True)
        write_audio(directory / name, samples)
    return directory, starts["16a05Wb"]


@pytest.fixture(scope="module")
def timeline(calls, whisper_model):
    return whisper_model.predict(calls[0], timeline=True, speaker_names=NAMES)


def compute_shares(utterances):
    probabilities = [list(item.probabilities.values()) for item in utterances]
    return np.average(probabilities, axis=0, weights=[item.seconds for item in utterances])


def test_one_row_has_the_shares_and_peak_in_every_format(calls, timeline, whisper_model):
    directory, angry_start = calls
    results = whisper_model.predict(directory)
    angry, calm = results
    utterances = [item for item in timeline if item.file == angry.file]
    assert (angry.label, angry.peak_label, angry.peak_speaker) == ("neutral", "anger", "2")
    assert angry.peak_start == pytest.approx(angry_start, abs=0.5)
    assert list(angry.shares.values()) == pytest.approx(compute_shares(utterances), abs=0.01)
    assert (calm.shares, calm.peak_label) == (None, None)

    config = PredictionConfig()
    clips = whisper_model.load_clips(directory, config).clips
    schema = ResultSchema.from_clips(clips, whisper_model.create_postprocessor(config), config)
    for format in ("csv", "jsonl"):
        Path(format).write_text("".join(FORMATTERS[format](results, schema)))
    with open("jsonl", "rb") as source, open("parquet", "wb") as destination:
        convert_to_parquet(schema, source, destination)
    record = json.loads(Path("jsonl").read_text().splitlines()[0])
    record["share_anger"] = record["shares"]["anger"]
    expected = [angry.shares["anger"], angry.peak_probability, angry.peak_start]
    for row in (record, read_rows("csv")[0], parquet.read_table("parquet").to_pylist()[0]):
        values = [float(row[name]) for name in ("share_anger", "peak_probability", "peak_start")]
        assert values == pytest.approx(expected, abs=1e-6)
        assert (row["peak_label"], row["peak_speaker"]) == ("anger", "2")
    table = PredictionTable(clips, schema, None, speaker_names=(), has_color=False)
    peak_line = f"peak: anger {angry.peak_probability:.0%} at 0:{angry.peak_start:04.1f}, Speaker 2"
    assert peak_line in "".join(table.format_predictions(results))


def test_summary_ranks_each_named_speaker_and_ignores_the_threshold(calls, timeline, run_main):
    options = "--speaker-names agent,customer --by anger,disgust --threshold 0.5"
    process = run_main("predict", calls[0], *options.split(), "--summary", "s.csv", "-o", "r.csv")
    assert process.returncode == 0 and "mixed" not in process.stderr
    (result,), rows = read_rows("r.csv"), read_rows("s.csv")
    assert (Path(result["file"]).name, result["peak_speaker"]) == ("angry.wav", "customer")
    keys = [(Path(row["file"]).name, row["speaker"]) for row in rows]
    assert keys[0] == ("angry.wav", "customer") and rows[0]["peak_label"] == "anger"
    assert sorted(keys) == [(file, name) for file in CALLS for name in NAMES]
    scores = [float(row["share_anger"]) + float(row["share_disgust"]) for row in rows]
    assert scores == sorted(scores, reverse=True)
    assert [float(row["score"]) for row in rows] == pytest.approx(scores, abs=1e-5)
    for row in rows:
        utterances = [x for x in timeline if (x.file, x.speaker) == (row["file"], row["speaker"])]
        shares = [float(value) for name, value in row.items() if name.startswith("share_")]
        assert shares == pytest.approx(compute_shares(utterances), abs=0.01)
        assert float(row["seconds"]) == pytest.approx(sum(x.seconds for x in utterances), abs=0.1)


def test_summary_keyword_writes_all_speakers_and_protects_other_files(calls, whisper_model):
    calm_call, options = calls[0] / "calm.wav", {"summary": "s.csv", "by": "anger"}
    assert whisper_model.predict(calm_call, threshold=0.5, speaker_names=NAMES, **options) == []
    rows = read_rows("s.csv")
    assert sorted(row["speaker"] for row in rows) == NAMES
    assert float(rows[0]["share_anger"]) == float(rows[0]["score"]) > float(rows[1]["score"])
    (failure,) = whisper_model.predict("missing.wav", **options)
    assert failure.status == "error" and read_rows("s.csv") == rows
    with pytest.raises(emocnn.UsageError, match="one of the inputs"):
        whisper_model.predict("s.csv", overwrite=True, **options)


def test_diarize_assigns_speakers_to_a_transcript_without_any(calls, timeline, run_main):
    utterances = [item for item in timeline if item.file.endswith("angry.wav")][:8]
    end = utterances[-1].end
    mono = read_audio(calls[0] / "angry.wav").sum(axis=1)[: round(end * SAMPLE_RATE)]
    write_audio(Path("mono.wav"), np.pad(mono, (0, 2 * SAMPLE_RATE)))
    rows = [(item.start, item.end, item.speaker) for item in utterances]
    write_csv("turns.csv", "start,end,text", [*reversed(rows), (end + 1, end + 2, "")])
    options = "--segments turns.csv --diarize --speaker-names agent,customer --format csv -o -"
    process = run_main("predict", "mono.wav", "--model", "is09", *options.split())
    results = list(csv.DictReader(process.stdout.splitlines()))
    assert [row["speaker"] for row in results] == [*NAMES[::-1] * 4, ""]
    assert all(row["speaker"] == row["text"] for row in results)


def test_write_summary_replaces_only_an_unedited_summary(timeline):
    for _ in range(2):
        emocnn.write_summary(timeline, "s.tsv", by="anger")
    header, first, *others = Path("s.tsv").read_text().splitlines()
    assert header.startswith("file\tspeaker\tseconds\tshare_anger\t") and len(others) == 3
    assert "angry.wav\tcustomer\t" in first
    Path("s.tsv").write_text(f"{header}\tnotes\n")
    with pytest.raises(emocnn.UsageError, match="--overwrite"):
        emocnn.write_summary(timeline, "s.tsv")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--summary s.xlsx", "cannot be written as .xlsx"),
        ("--summary s.csv -o s.csv", "two outputs"),
        ("--summary s.csv --by awe", "--by takes one or more of"),
        ("--summary -", "not -"),
        ("--by anger", "--by needs"),
        ("--threshold 50", "from 0 to 1"),
        ("--threshold nan", "finite"),
        ("--speaker-names a,a", "distinct"),
        ("--sample-rate 8000", "--pcm"),
    ],
)
def test_invalid_option_is_rejected(options, cause, calls, run_main):
    process = run_main("predict", calls[0], "--model", "is09", *options.split())
    assert process.returncode == 2 and cause in process.stderr and not list(Path().iterdir())
