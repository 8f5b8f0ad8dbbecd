"""A failure of the encoder or the network ends the run, and is not the status of each clip."""

import subprocess
import sys

import pytest

import emocnn
from emocnn.errors import InferenceError
from emocnn.features.whisper import WhisperFeatureSet
from tests.helpers import SAMPLE_PATH

FAILING_NETWORK_SCRIPT = """
from emocnn.inference import backend
def raise_error(*arguments):
    raise RuntimeError("illegal instruction\\nMore advice")
backend.run_batched = raise_error
from emocnn.__main__ import main
main()
"""


def test_command_prints_one_error_and_no_results():
    arguments = ["predict", SAMPLE_PATH, SAMPLE_PATH, "--model", "is09", "--format", "jsonl"]
    command = [sys.executable, "-c", FAILING_NETWORK_SCRIPT, *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    errors = [line for line in process.stderr.splitlines() if not line.startswith("Model:")]
    assert errors == ["Error: the network failed on the cpu device (illegal instruction)"]
    assert (process.returncode, process.stdout) == (1, "")


@pytest.mark.parametrize(
    ("exception", "message"),
    [
        (ValueError("bad kernel"), r"encoder failed on the cpu device \(bad kernel\)$"),
        (MemoryError(), "encoder is out of memory"),
        (Exception("Failed to allocate memory for requested buffer"), "encoder is out of memory"),
    ],
)
def test_encoder_failure_ends_every_command(exception, message, toy_corpus, monkeypatch):
    def raise_exception(*_):
        raise exception

    monkeypatch.setattr(WhisperFeatureSet, "_load_graphs", lambda _: raise_exception)
    options = {"features": "whisper-base", "device": "cpu", "jobs": 1}
    for run_command in (
        lambda: emocnn.load("whisper", device="cpu").predict([SAMPLE_PATH] * 2),
        lambda: emocnn.extract(toy_corpus, **options),
        lambda: emocnn.train(toy_corpus, **options),
    ):
        with pytest.raises(InferenceError, match=message):
            run_command()
