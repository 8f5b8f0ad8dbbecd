"""Which existing files a command replaces, and what ``predict`` writes for each suffix."""

import csv
import json
import os
import shutil
from pathlib import Path

import pytest
from pyarrow import parquet
from typer.testing import CliRunner

import emocnn
from emocnn.cli.app import app
from emocnn.data.output_paths import validate_output
from tests.helpers import SAMPLE_PATH, encode_audio, read_audio, run_cli

RESULT_OPTIONS = [
    *(f"-o out.{suffix}" for suffix in ("csv", "tsv", "json", "jsonl", "parquet", "txt")),
    *(f"-o out.{suffix}" for suffix in ("vtt", "srt", "TextGrid")),
    "-o out --format audacity",
]


def invoke_cli(command):
    """Run the command in this process, to avoid the start-up time."""
    return CliRunner().invoke(app, command.split(), catch_exceptions=False)


def invoke_predict(arguments):
    return invoke_cli(f"predict --model is09 {arguments}")


@pytest.fixture(autouse=True)
def _copy_clip(_use_empty_working_directory):
    shutil.copy(SAMPLE_PATH, "clip.wav")


@pytest.mark.parametrize(
    "command",
    [
        "predict clip.wav --model is09 -o note.csv",
        "predict clip.wav --model is09 --report note.html",
        "explain clip.wav --model is09 --plot note.svg",
        "export --model is09 -o note.onnx",
        "extract clip.wav -o note.npy",
    ],
)
def test_overwrite_replaces_a_foreign_file_and_a_rerun_needs_no_option(command):
    (path := Path(command.split()[-1])).write_text("a note")
    with pytest.raises(emocnn.UsageError, match="--overwrite"):
        invoke_cli(command)
    assert path.read_text() == "a note"
    assert invoke_cli(f"{command} --overwrite").exit_code == 0
    assert path.read_bytes() != b"a note"
    assert invoke_cli(command).exit_code == 0


def test_overwrite_never_replaces_an_input_or_audio():
    Path("list.csv").write_text("file\nclip.wav\n")
    shutil.copy(SAMPLE_PATH, "wav.csv")
    encode_audio(Path("adts.aac"), read_audio(), "aac").rename("adts.csv")
    causes = {"list": "one of the inputs", "wav": "contains audio", "adts": "contains audio"}
    for name, cause in causes.items():
        with pytest.raises(emocnn.UsageError, match=cause):
            invoke_predict(f"list.csv -o {name}.csv --overwrite")


def test_glob_after_output_option_does_not_overwrite_audio():
    for name in ("a.wav", "b.wav"):
        shutil.copy(SAMPLE_PATH, name)
    process = run_cli("predict", "-o", "a.wav", "b.wav")
    assert process.returncode == 2 and "a.wav" in process.stderr
    assert Path("a.wav").read_bytes() == SAMPLE_PATH.read_bytes()
    with pytest.raises(emocnn.UsageError, match="has an audio suffix"):
        validate_output(Path("new.MP3"))


@pytest.mark.parametrize("options", RESULT_OPTIONS)
def test_results_are_replaced_unless_every_input_fails(options):
    path = Path(options.split()[1])
    assert invoke_predict(f"clip.wav --classes fear,disgust {options}").exit_code == 0
    first = path.read_bytes()
    assert invoke_predict(f"clip.wav {options}").exit_code == 0
    assert (second := path.read_bytes()) != first
    failed = invoke_predict(f"missing.wav {options} --overwrite")
    assert (failed.exit_code, path.read_bytes()) == (1, second)
    assert "does not exist" in failed.stderr and f"Kept {path}" in failed.stderr
    assert sorted(os.listdir()) == ["clip.wav", path.name]


def test_failed_run_keeps_the_report_and_writes_errors_to_a_new_file():
    invoke_predict("clip.wav --report review.html")
    page = Path("review.html").read_bytes()
    assert invoke_predict("missing.wav --report review.html -o new.jsonl").exit_code == 1
    assert Path("review.html").read_bytes() == page
    assert json.loads(Path("new.jsonl").read_text())["status"] == "error"
    assert invoke_predict("missing.wav clip.wav -o new.jsonl").exit_code == 1
    assert len(Path("new.jsonl").read_text().splitlines()) == 2


def test_tsv_and_parquet_match_csv():
    for suffix in ("csv", "tsv", "parquet"):
        invoke_predict(f"clip.wav missing.wav --timeline -o out.{suffix}")
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert list(csv.DictReader(Path("out.tsv").read_text().splitlines(), delimiter="\t")) == rows
    table = parquet.read_table("out.parquet")
    assert table.column_names == list(rows[0])
    assert table["status"].to_pylist() == [row["status"] for row in rows]
    assert table["p_anger"][0].as_py() == pytest.approx(float(rows[0]["p_anger"]), abs=1e-6)
    assert table["p_anger"][-1].as_py() is None


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("-o out.XLSX", r"cannot be written as \.xlsx"),
        ("-o out.xlsx --format csv", r"cannot be written as \.xlsx"),
        ("-o out.csv.gz", r"cannot be written as \.gz"),
        ("-o out.rttm", r"cannot be written as \.rttm"),
        ("-o out.parquet --format csv", "contradicts"),
        ("--format parquet", "needs a regular file"),
    ],
)
def test_unsupported_format_is_rejected(options, cause):
    with pytest.raises(emocnn.UsageError, match=cause):
        invoke_predict(f"clip.wav {options}")
    assert os.listdir() == ["clip.wav"]
