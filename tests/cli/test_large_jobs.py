"""``predict --resume``, and the manifest columns that pass through to the results."""

import csv
import json
import os
import shutil
from pathlib import Path

import pytest
from pyarrow import parquet

from emocnn.reports.writers import name_input_columns
from tests.helpers import SAMPLE_PATH, parse_json_lines, synthesize_voice, write_audio
from tests.inference.helpers import write_csv

PREDICT = ["predict", "--model", "is09"]


@pytest.fixture(autouse=True)
def _write_clips(_use_empty_working_directory):
    for index, name in enumerate("ab"):
        write_audio(Path(f"{name}.wav"), synthesize_voice(1 + index / 3, index))


@pytest.mark.skipif(os.name != "posix", reason="requires a named pipe")
def test_resume_after_sigkill_writes_the_outputs_of_an_uninterrupted_run(run_main, start_cli):
    inputs = ["a.wav", "b.wav", "missing.wav", "last.wav"]
    command = [*PREDICT, *inputs, "-o", "out.csv", "--summary", "summary.csv", "--by", "anger"]
    os.mkfifo("last.wav")
    with start_cli(*command) as process:
        assert b"missing.wav" in process.stderr.readline() + process.stderr.readline()
        process.kill()
    os.unlink("last.wav")
    for name in inputs[2:]:
        shutil.copy(SAMPLE_PATH, name)
    partial_rows = Path("out.csv.partial").read_text()
    refused = run_main(*command, "--resume", "--prior", "balanced")
    assert refused.returncode == 2 and "different settings: prior" in refused.stderr
    assert Path("out.csv.partial").read_text() == partial_rows

    process = run_main(*command, "--resume")
    assert process.returncode == 0 and "Resuming: 2 of 4 clips" in process.stderr
    resumed = [Path(name).read_text() for name in ("out.csv", "summary.csv")]
    assert sorted(os.listdir()) == sorted([*inputs, "out.csv", "summary.csv"])
    process = run_main(*command, "--resume")
    assert process.returncode == 0 and "starting from the first input" in process.stderr
    assert [Path(name).read_text() for name in ("out.csv", "summary.csv")] == resumed


def test_interrupted_rerun_without_resume_keeps_the_progress(run_main, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    command = [*PREDICT, "a.wav", "b.wav", "-o", "out.parquet"]
    with monkeypatch.context() as patch:
        patch.setattr("emocnn.cli.prediction_run.convert_to_parquet", raise_interrupt)
        assert "repeat the command with --resume" in run_main(*command).stderr
        patch.setattr("emocnn.reports.writers._serialize_prediction", raise_interrupt)
        assert "Warning: starting again" in run_main(*command).stderr
    assert "Resuming: 2 of 2 clips" in run_main(*command, "--resume").stderr
    assert parquet.read_table("out.parquet")["file"].to_pylist() == ["a.wav", "b.wav"]


@pytest.mark.parametrize("options", ["", "-o out.vtt", "-o out.csv --plot out.png"])
def test_resume_requires_a_results_file(options, run_main):
    process = run_main(*PREDICT, "a.wav", "--resume", *options.split())
    assert process.returncode == 2 and "--resume needs -o FILE" in process.stderr


READERS = {
    "csv": lambda path: list(csv.DictReader(path.read_text().splitlines())),
    "json": lambda path: json.loads(path.read_text()),
    "jsonl": lambda path: parse_json_lines(path.read_text()),
    "parquet": lambda path: parquet.read_table(path).to_pylist(),
}


@pytest.mark.parametrize("suffix", READERS)
def test_manifest_columns_pass_through_and_the_output_stays_replaceable(suffix, run_main):
    rows = [("007", "a.wav", "Angry", "open", "=1+1"), ("008", "missing.wav", "Sad", "closed", "")]
    manifest = write_csv("list.csv", "id,file,label,status,@note", rows)
    path = Path(f"out.{suffix}")
    for _ in range(2):
        process = run_main(*PREDICT, manifest, "-o", path, "--summary", "summary.csv")
        assert process.returncode == 1 and f"Wrote {path}" in process.stderr
    first, second = READERS[suffix](path)
    prefix = "'" if suffix == "csv" else ""
    expected = {"id": "007", "input_label": "Angry", "input_status": "open"}
    assert list(first.items())[-4:] == [*expected.items(), (f"{prefix}@note", f"{prefix}=1+1")]
    assert (first["status"], second["status"], second["id"]) == ("ok", "error", "008")
    (summary,) = READERS["csv"](Path("summary.csv"))
    assert expected.items() < summary.items()
    # Without the manifest, those columns cannot be told from columns that the user added.
    assert "--overwrite" in run_main(*PREDICT, "a.wav", "-o", path).stderr


def test_prefixed_column_names_stay_unique():
    headers = ["status", "input_status", "p_value", "id"]
    expected = ["input_input_status", "input_status", "input_p_value", "id"]
    assert name_input_columns(headers) == dict(zip(headers, expected, strict=True))
