"""Start-up imports, exit statuses, signals and line width, across all commands."""

import os
import re
import shutil
import signal
from pathlib import Path

import pytest

import emocnn
from tests.helpers import SAMPLE_PATH, run_cli

HEAVY_PACKAGES = {"torch", "pandas", "sklearn", "matplotlib", "scipy", "transformers"}
FAST_TRAINING = "--arch basic --plain --epochs 2 --jobs 1"


@pytest.fixture(autouse=True)
def _copy_sample():
    shutil.copy(SAMPLE_PATH, "clip.wav")


@pytest.mark.parametrize(
    ("command", "expected_status"),
    [
        ("--help", 0),
        ("--version", 0),
        ("train --arch huge", 2),
        ("train missing.npy", 2),
        ("evaluate missing.npy", 2),
        ("extract clip.wav", 0),
        ("predict clip.wav --device cpu", 0),
    ],
)
def test_heavy_packages_are_not_imported(command, expected_status, request):
    if command.startswith("predict"):
        request.getfixturevalue("whisper_model")
    process = run_cli(*command.split(), env={"PYTHONPROFILEIMPORTTIME": "1"})
    packages = set(re.findall(r"\| +(\w+)$", process.stderr, re.MULTILINE))
    assert process.returncode == expected_status
    assert "typer" in packages and not packages & HEAVY_PACKAGES


@pytest.mark.parametrize(
    "command",
    [
        "predict",
        "predict clip.wav --model nothing",
        "predict clip.wav -o clip.wav",
        "predict clip.wav --model is09 --model whisper",
        "predict clip.wav clip.wav --format vtt",
        "predict clip.wav --plot plot.doc",
        "predict clip.wav --jobs 0",
        "predict clip.wav --by anger",
        "extract clip.wav -o feats.mat",
        "extract clip.wav --column label",
        "train clip.wav --init is09 --init whisper",
        "evaluate clip.wav --folds 1",
        "evaluate clip.wav --arch dcnn --model default",
        "export -o model.txt",
    ],
)
def test_usage_error_exits_with_2_and_writes_nothing(command, run_main):
    process = run_main(*command.split())
    assert (process.returncode, process.stdout) == (2, "") and "Error: " in process.stderr
    assert os.listdir() == ["clip.wav"]
    assert Path("clip.wav").read_bytes() == SAMPLE_PATH.read_bytes()


@pytest.mark.skipif(os.name != "posix", reason="requires POSIX signals")
def test_sigint_saves_a_checkpoint(toy_features, start_cli):
    with start_cli(
        "train", toy_features, "--arch", "basic", "--plain", "--epochs", 9999
    ) as process:
        next(line for line in process.stderr if line.startswith(b"Epoch 3:"))
        process.send_signal(signal.SIGINT)
        stderr = process.stderr.read().decode()
    assert process.returncode == 130
    assert "Saved the best" in stderr and "Traceback" not in stderr
    assert emocnn.load().classes == ("high", "low")


@pytest.mark.parametrize(
    ("command", "expected_text"),
    [
        ("info", "Article 5(1)(f)"),
        ("explain clip.wav --model is09", "Towards it"),
        (f"evaluate FEATURES --seeds 2 --speaker-norm standard {FAST_TRAINING}", "over svm"),
    ],
    ids=["info", "explain", "evaluate"],
)
def test_output_fits_80_columns(command, expected_text, toy_features, run_main):
    process = run_main(*(toy_features if word == "FEATURES" else word for word in command.split()))
    assert process.returncode == 0
    assert expected_text in " ".join(process.stdout.split())
    assert max(map(len, process.stdout.splitlines())) <= 80


def test_info_states_the_licences_of_the_model_and_its_encoder(run_main):
    stdout = run_main("info", "whisper").stdout
    assert "CC BY 4.0" in stdout and "openai/whisper-base, licence Apache-2.0" in stdout


def test_train_logs_nothing_after_the_last_epoch(toy_features):
    process = run_cli("train", toy_features, *FAST_TRAINING.split())
    assert process.returncode == 0 and "Saved " in process.stdout
    assert process.stderr.splitlines()[-1].startswith("Epoch 2: ")


def test_shell_completion():
    env = {"_EMOCNN_COMPLETE": "complete_bash", "COMP_WORDS": "emocnn pre", "COMP_CWORD": "1"}
    process = run_cli(env=env)
    assert (process.returncode, process.stdout.split()) == (0, ["predict"])
