"""Predictions, their ranking and summaries, and their fields in each output format."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import webvtt
from praatio import textgrid
from typer.testing import CliRunner

import emocnn
from emocnn import Prediction, UsageError
from emocnn.cli.app import app
from emocnn.data.output_paths import detect_output_kind
from tests.helpers import (
    SAMPLE_PATH,
    SAMPLE_RATE,
    parse_json_lines,
    run_cli,
    synthesize_voice,
    write_audio,
)
from tests.inference.helpers import VOICES, build_conversation, write_csv


@pytest.mark.parametrize(
    ("values", "expected"),
    [((0.45, 0.3, 0.25), True), ((0.52, 0.46, 0.02), True), ((0.6, 0.3, 0.1), False)],
)
def test_prediction_is_uncertain_at_low_probability_or_margin(values, expected):
    assert Prediction("a", "ok", "0", dict(zip("012", values, strict=True))).uncertain == expected


def test_top_ranks_all_inputs_and_keeps_errors(is09_model):
    inputs = [synthesize_voice(1 + seed / 10, seed) for seed in range(6)]
    inputs += ["missing.wav", np.zeros(SAMPLE_RATE)]
    results = is09_model.predict(inputs, SAMPLE_RATE)
    ranked = sorted(results[:6], key=lambda result: -result.outputs.get("anger", -1))
    assert is09_model.predict(inputs, SAMPLE_RATE, top=3, by="Angry") == [*ranked[:3], results[6]]


@pytest.mark.parametrize(
    "options", [{"top": 3}, {"by": "anger"}, {"top": 0, "by": "anger"}, {"top": 1, "by": "awe"}]
)
def test_invalid_ranking_is_rejected_before_iteration(options, is09_model):
    with pytest.raises(UsageError):
        is09_model.stream(SAMPLE_PATH, **options)


def test_cli_top_prints_n_rows_and_reports_errors():
    write_audio(Path("calls/a.wav"), build_conversation(VOICES * 2, gap_seconds=0.6)[0])
    Path("calls/empty.wav").touch()
    options = ["--timeline", "--top", 3, "--by", "fear", "--format", "jsonl"]
    process = run_cli("predict", "calls", "--model", "is09", *options)
    probabilities = [row["probabilities"]["fear"] for row in parse_json_lines(process.stdout)]
    assert len(probabilities) == 3 and probabilities == sorted(probabilities, reverse=True)
    assert process.returncode == 1 and "empty.wav: the file is empty" in process.stderr


def test_summary_weighs_probabilities_by_talk_time_and_finds_the_least_neutral_utterance():
    def make_prediction(speaker, anger, start, end):
        probabilities = {"anger": anger, "neutral": 1 - anger}
        label, metadata = max(probabilities, key=probabilities.get), {"id": "7", "turn": str(start)}
        fields = {"start": start, "end": end, "speaker": speaker, "metadata": metadata}
        return Prediction("a", "ok", label, probabilities, **fields)

    results = [
        make_prediction("10", 0.125, 0, 3),
        make_prediction("2", 0.125, 3, 4),
        Prediction("a", "error", start=0, end=99, speaker="2"),
        make_prediction("10", 0.625, 4, 5),
    ]
    calm, angry = emocnn.summarise(results)
    assert (calm.speaker, calm.seconds, calm.peak_label) == ("2", 1, "neutral")
    assert (angry.speaker, angry.seconds, angry.metadata) == ("10", 4, {"id": "7"})
    assert angry.shares == {"anger": 0.25, "neutral": 0.75}
    assert (angry.peak_label, angry.peak_probability, angry.peak_start) == ("anger", 0.625, 4)
    assert emocnn.summarise(results, by="anger") == [angry, calm]


def train_regression_model(corpus):
    files = sorted(corpus.glob("*.wav"))
    rows = [(file, file.name[:2], index % 2, index / 48) for index, file in enumerate(files)]
    manifest = write_csv("ratings.csv", "file,speaker,arousal,valence", rows)
    path, targets = "ratings.safetensors", ["arousal", "valence"]
    emocnn.train(manifest, path, arch="linear", plain=True, targets=targets, jobs=1)
    return path


@pytest.mark.parametrize(("by", "column"), [("anger", "p_anger"), ("arousal", "predicted_arousal")])
def test_speaker_and_text_are_escaped_in_every_format(by, column, toy_corpus):
    model = "is09" if by == "anger" else train_regression_model(toy_corpus)
    samples, intervals = build_conversation(VOICES)
    write_audio(Path("call.wav"), samples.sum(axis=1))
    speaker, text = "=A<b>&", 'He said "<script>x</script>" --> \x1b[31m =1+1'
    segments = [
        {"start": intervals[1, 0], "end": intervals[1, 1], "speaker": speaker, "text": text},
        {
            "start": intervals[0, 0],
            "end": intervals[0, 1],
            "speaker": "Bob",
            "text": "two\n\nlines",
        },
    ]
    Path("segments.json").write_text(json.dumps({"segments": segments}))
    escaped_text = text.replace("\x1b", "\\x1b")

    def predict_to_file(output, *options):
        arguments = ["call.wav", "--model", model, "--segments", "segments.json", "-o", output]
        result = CliRunner().invoke(app, ["predict", *arguments, *options], catch_exceptions=False)
        assert result.exit_code == 0 and detect_output_kind(Path(output)) == "results", (
            result.output
        )
        return Path(output).read_text("utf-8")

    first, second = json.loads(predict_to_file("out.json", "--plot", "out.svg"))
    outputs = first["probabilities"] or first["ratings"]
    assert (first["speaker"], first["text"], second["speaker"]) == (speaker, text, "Bob")
    assert all(name in Path("out.svg").read_text("utf-8") for name in ("Bob", "=A&lt;b&gt;", by))

    row, _ = csv.DictReader(io.StringIO(predict_to_file("out.csv")))
    assert (row["speaker"], row["text"]) == (f"'{speaker}", text)
    assert float(row[column]) == pytest.approx(outputs[by], abs=1e-5)

    cues = webvtt.from_string(predict_to_file("out.vtt")).captions
    expected_cues = [("Bob", "two lines"), (speaker, escaped_text)]
    assert [(cue.voice, cue.text.split("\n")[1]) for cue in cues] == expected_cues

    label = predict_to_file("out.txt", "--format", "audacity").splitlines()[1].split("\t")[2]
    assert label.startswith(f"{speaker}: ") and label.endswith(escaped_text)

    predict_to_file("out.TextGrid")
    grid = textgrid.openTextgrid("out.TextGrid", includeEmptyIntervals=False)
    assert grid.maxTimestamp == pytest.approx(soundfile.info("call.wav").duration)
    assert grid.getTier(speaker).entries[0].label.endswith(escaped_text)

    table = predict_to_file(
        "table.txt", "--top", "1", "--by", by, "--report", "out.html", "--summary", "summary.csv"
    )
    summary_rows = list(csv.DictReader(Path("summary.csv").read_text("utf-8").splitlines()))
    summary_values = {row["speaker"]: row[column.replace("p_", "share_")] for row in summary_rows}
    assert float(summary_values[f"'{speaker}"]) == pytest.approx(outputs[by], abs=1e-5)
    assert "\x1b" not in table and max(map(len, table.splitlines())) <= 80
    assert table.count("of talk") == 2 and ("two lines" in table) != (escaped_text in table)
    assert f"Moments of {by}" in Path("out.html").read_text("utf-8")


@pytest.mark.parametrize("option", ["--segments", "--baseline"])
def test_output_does_not_replace_the_segments_or_the_baseline(option):
    path = write_csv("old.csv", "file,start,end,status,message", [(SAMPLE_PATH, 0, 2, "ok", "")])
    content = Path(path).read_bytes()
    process = run_cli("predict", SAMPLE_PATH, "--model", "is09", option, path, "-o", path)
    assert (process.returncode, Path(path).read_bytes()) == (2, content)
    assert "is one of the inputs" in process.stderr
