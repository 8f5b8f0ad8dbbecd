"""``emocnn predict``: output formats, pipes, and the hint about the prior."""

import csv
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from emocnn.checkpoint.format import write_checkpoint
from tests.helpers import (
    COMMAND,
    SAMPLE_PATH,
    SAMPLE_RATE,
    encode_audio,
    parse_json_lines,
    read_audio,
    run_cli,
    write_audio,
)

requires_posix = pytest.mark.skipif(os.name != "posix", reason="requires POSIX files and signals")
PRIOR_HINT = "With --prior balanced: "


def test_json_lines_and_exit_statuses(run_main):
    write_audio(Path("silent.wav"), np.zeros(SAMPLE_RATE))
    Path("empty.wav").touch()
    arguments = ["predict", "--format", "jsonl", "--model", "is09", SAMPLE_PATH, "silent.wav"]
    process = run_cli(*arguments, "empty.wav")
    speech, silent, empty = parse_json_lines(process.stdout)
    assert " ".join(speech) == "file status label probabilities message uncertain model"
    assert speech["label"] == max(speech["probabilities"], key=speech["probabilities"].get)
    failure = {"label": None, "probabilities": None, "uncertain": False, "model": "built-in is09"}
    assert silent == dict(failure, file="silent.wav", status="no_speech", message="no speech found")
    assert empty == dict(failure, file="empty.wav", status="error", message="the file is empty")
    assert (process.returncode, process.stderr[:20]) == (1, "Model: built-in is09")
    assert run_main(*arguments).returncode == 0


@requires_posix
def test_special_file_names_are_escaped_and_round_trip(run_main):
    def predict_output(*arguments):
        process = run_main("predict", "--model", "is09", *arguments)
        assert process.returncode == 0
        return process.stdout

    names = ["=1+1.wav", "\x1b[31m[red].wav", "two\nlines.wav", "音" * 60 + ".wav", "caf\udce9.wav"]
    for name in names:
        write_audio(Path(name), read_audio())
    table = predict_output(".")
    assert len(table.splitlines()) == 5 and "\x1b" not in table and "[red]" in table
    assert max(len(line) + line.count("音") for line in table.splitlines()) <= 80
    rows = parse_json_lines(predict_output(".", "--format", "jsonl"))
    assert {(row["file"], row["status"]) for row in rows} == {(name, "ok") for name in names}
    predict_output(".", "-o", "out.csv")
    with open("out.csv", encoding="utf-8", newline="") as file:
        files = [row["file"] for row in csv.DictReader(file)]
    assert "./=1+1.wav" in files and len(files) == 5
    rows = parse_json_lines(predict_output("out.csv", "--format", "jsonl"))
    assert [row["status"] for row in rows] == ["ok"] * 5


@pytest.mark.parametrize(
    ("name", "codec"), [("a.wav", "pcm_s16le"), ("a.m4a", "aac"), ("a.mp3", "mp3")]
)
def test_standard_input_matches_the_file(name, codec, whisper_model):
    path = encode_audio(Path(name), read_audio(), codec)
    process = run_cli("predict", "-", "--format", "jsonl", stdin=path.read_bytes())
    (row,), (expected,) = parse_json_lines(process.stdout), whisper_model.predict(path)
    assert (process.returncode, row["file"], row["message"]) == (0, "-", None)
    assert row["probabilities"] == pytest.approx(expected.probabilities, abs=0.02)


def test_live_pipe_yields_each_segment_when_it_ends(start_cli, whisper_model):
    pcm = (np.pad(read_audio(), (0, 2 * SAMPLE_RATE)) * 32768).astype("<i2")
    with start_cli("predict", "-", "--timeline", "--format", "jsonl") as process:
        process.stdin.write(SAMPLE_PATH.read_bytes()[:40] + b"\xff" * 4)  # Unknown WAV length.
        for index in range(2):
            process.stdin.write(pcm.tobytes())
            process.stdin.flush()
            row = json.loads(process.stdout.readline())
            assert row["start"] == pytest.approx(index * len(pcm) / SAMPLE_RATE, abs=0.3)
        process.stdin.close()
    assert process.returncode == 0


def test_timeline_as_audacity_labels_webvtt_and_plot(whisper_model, run_main):
    path = write_audio(Path("talk $x$.wav"), np.tile(np.pad(read_audio(), SAMPLE_RATE), 2))
    segments = whisper_model.predict(path, timeline=True)
    process = run_main("predict", path, "--format", "audacity")
    expected = [f"{segment.start:.3f}\t{segment.end:.3f}\t{segment.label}" for segment in segments]
    assert (process.returncode, process.stdout.splitlines()) == (0, expected)
    assert run_main("predict", path, "--timeline", "-o", "a.vtt", "--plot", "a.png").returncode == 0
    header, *cues = Path("a.vtt").read_text().split("\n\n")
    assert (header, len(cues)) == ("WEBVTT", 2)
    assert cues[1].startswith(f"00:00:{segments[1].start:06.3f} --> 00:00:{segments[1].end:06.3f}")
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")


def test_broken_pipe_exits_without_an_error_message(toy_corpus, start_cli, whisper_model):
    with start_cli("predict", *[toy_corpus] * 20) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read().decode().count("\n") == 1
    assert process.returncode == 1


@requires_posix
def test_sigkill_keeps_the_previous_output_and_the_partial_rows(run_main, start_cli):
    command = ["predict", "--model", "is09", "-o", "out.jsonl", SAMPLE_PATH]
    assert run_main(*command).returncode == 0
    previous_output = Path("out.jsonl").read_text()
    os.mkfifo("blocking.wav")
    with start_cli(*command, "missing.wav", "blocking.wav") as process:
        assert b"missing.wav" in process.stderr.readline() + process.stderr.readline()
        process.kill()
    assert Path("out.jsonl").read_text() == previous_output
    assert parse_json_lines(Path("out.jsonl.partial").read_text())[0]["status"] == "ok"


@requires_posix
@pytest.mark.parametrize("no_color", ["", "1"])
def test_terminal_output_is_colored_unless_no_color_is_set(no_color):
    script = "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))"
    output = subprocess.check_output(
        [sys.executable, "-c", script, *COMMAND, "predict", SAMPLE_PATH, "--model", "is09"],
        stdin=subprocess.DEVNULL,
        env={**os.environ, "NO_COLOR": no_color, "TERM": "xterm"},
        text=True,
    )
    assert "█" in output
    assert ("\x1b[" in output) == (not no_color)


@pytest.fixture
def predict_with_prior(is09_model, run_main):
    """Run a copy of is09 with a given prior logit for neutral and a given balanced label."""

    def run_predict(neutral_logit, balanced_label, *options):
        label = is09_model.predict(SAMPLE_PATH, prior="balanced")[0].label
        renamed = {label: balanced_label, balanced_label: label}
        names = tuple(renamed.get(name, name) for name in is09_model.classes)
        logits = tuple(neutral_logit * (name == "neutral") for name in names)
        head = replace(is09_model.checkpoint.head, names=names, everyday_logits=logits)
        write_checkpoint(replace(is09_model.checkpoint, head=head), Path("model.safetensors"))
        process = run_main("predict", SAMPLE_PATH, "--model", "model.safetensors", *options)
        assert process.returncode == 0
        return process

    return run_predict


def test_prior_hint_shows_the_balanced_label(predict_with_prior):
    table = predict_with_prior(50.0, "anger").stdout.splitlines()
    assert table[0].endswith("neutral") and table[-1].startswith(f"{PRIOR_HINT}anger (")
    process = predict_with_prior(50.0, "anger", "--format", "jsonl")
    assert json.loads(process.stdout)["label"] == "neutral"
    assert f"{PRIOR_HINT}anger" in process.stderr


@pytest.mark.parametrize(
    ("neutral_logit", "balanced_label", "options"),
    [
        (0.0, "anger", []),
        (50.0, "neutral", []),
        (50.0, "anger", ["--prior", "balanced"]),
        (50.0, "anger", [SAMPLE_PATH]),
        (50.0, "anger", ["--timeline"]),
    ],
)
def test_no_prior_hint_without_a_label_change_or_with_several_results(
    neutral_logit, balanced_label, options, predict_with_prior
):
    process = predict_with_prior(neutral_logit, balanced_label, *options)
    assert PRIOR_HINT not in process.stdout + process.stderr
