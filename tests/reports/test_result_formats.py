"""Each result format escapes user text, and is recognized unless it was edited."""

import csv
from dataclasses import replace
from pathlib import Path

import pytest
import webvtt

from emocnn.inference.results import Prediction
from emocnn.reports.readers import is_results_file
from emocnn.reports.writers import FORMATTERS, ResultSchema

SCHEMA = ResultSchema(["=calm", "anger"], False, True, ["speaker", "text"], False, True)

PREDICTION = Prediction(
    "=a.wav",
    "ok",
    "=calm",
    {"=calm": 0.75, "anger": 0.25},
    start=0.5,
    end=2.0,
    model="mine",
    speaker="<i>Ann",
    text='=1+1\t"so"\n\n2\n00:00:01,000 --> 00:00:02,000 {\\an8}<b>R&D item [1]:',
)


@pytest.mark.parametrize("format", FORMATTERS)
@pytest.mark.parametrize("is_regression", [False, True])
def test_every_writer_is_recognized_with_any_text(format, is_regression):
    ratings = {"label": None, "probabilities": None, "ratings": {"=calm": -0.5, "anger": 2.0}}
    success = replace(PREDICTION, **ratings) if is_regression else PREDICTION
    failure = Prediction("b.wav", "error", message="no such file")
    for predictions in ([success, failure, success], [failure]):
        text = "".join(
            FORMATTERS[format](predictions, replace(SCHEMA, is_regression=is_regression))
        )
        Path("out").write_text(text, "utf-8")
        assert not text or is_results_file(Path("out"), format, SCHEMA.output_names)


@pytest.mark.parametrize("format", ["csv", "json", "jsonl"])
def test_truncated_partial_file_is_recognized(format):
    text = "".join(FORMATTERS[format]([replace(PREDICTION, text=None)] * 2, SCHEMA))
    Path("out.partial").write_text(text[:-20])
    assert is_results_file(Path("out.partial"), format, SCHEMA.output_names)


@pytest.mark.parametrize(
    ("format", "old", "new"),
    [
        ("csv", "ok,'=calm", "ok,anger"),
        ("csv", ",text\n", ",my notes\n"),
        ("jsonl", '"label": "=calm"', '"label": "anger"'),
        ("vtt", "=calm (75%)", "anger"),
        ("textgrid", 'text = ""', 'text = "cough"'),
    ],
)
def test_edited_results_are_not_recognized(format, old, new):
    text = "".join(FORMATTERS[format]([PREDICTION], SCHEMA))
    Path("out").write_text(text.replace(old, new))
    assert not is_results_file(Path("out"), format, SCHEMA.output_names)


def test_user_text_is_not_markup_or_a_formula():
    subtitles = "".join(FORMATTERS["srt"]([PREDICTION], SCHEMA))
    (cue,) = webvtt.from_string(subtitles, format="srt").captions
    assert subtitles.startswith("1\n00:00:00,500 --> 00:00:02,000\n")
    assert subtitles.count("-->") == 1 and not set("<{") & set(subtitles)
    assert "Ann]: =calm (75%)" in cue.text and "R&D" in cue.text
    (row,) = csv.DictReader(FORMATTERS["tsv"]([PREDICTION], SCHEMA), delimiter="\t")
    assert (row["file"], row["label"], row["text"]) == ("./=a.wav", "'=calm", f"'{PREDICTION.text}")
