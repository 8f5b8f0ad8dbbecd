"""Paths, test signals and a runner for the command, shared by all tests."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr

from benchmarks.perturbations import encode_audio as encode_audio

ROOT = Path(__file__).parent.parent
SAMPLE_PATH = ROOT / "samples" / "clip.wav"
CORPORA, INPUTS, EVERYDAY, CASES = (
    ROOT.parent / "shared" / name for name in ("corpora", "inputs", "everyday", "cases")
)
EMODB = CORPORA / "emodb"
SAMPLE_RATE = 16_000
COMMAND = [sys.executable, "-m", "emocnn"]

requires_corpora = pytest.mark.skipif(not CORPORA.is_dir(), reason="../shared/corpora is missing")
requires_inputs = pytest.mark.skipif(not INPUTS.is_dir(), reason="../shared/inputs is missing")


def read_audio(path=SAMPLE_PATH):
    return soundfile.read(path, dtype="float32")[0]


def write_audio(path, signal, rate=SAMPLE_RATE, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        soundfile.write(file, signal, rate, **{"format": "WAV", **options})
    return path


def compute_peak_correlation(first, second):
    """Return the maximum of the normalized cross-correlation over all lags."""
    size = 2 * max(len(first), len(second))
    correlation = np.fft.irfft(np.fft.rfft(first, size) * np.fft.rfft(second, size).conj())
    return correlation.max() / np.linalg.norm(first) / np.linalg.norm(second)


def synthesize_voice(pitch, seed):
    """Return a random segment of the sample clip, resampled by ``pitch``, with added noise."""
    random = np.random.default_rng(seed)
    start = random.integers(SAMPLE_RATE)
    segment = read_audio()[start : start + random.integers(SAMPLE_RATE, 3 * SAMPLE_RATE // 2)]
    shifted = soxr.resample(segment, SAMPLE_RATE * pitch * random.uniform(0.97, 1.03), SAMPLE_RATE)
    return shifted + random.normal(0, 1e-3, len(shifted)).astype(np.float32)


def run_cli(*arguments, cwd=None, stdin=None, env=None):
    """Run the command in a subprocess, and assert that it prints no traceback."""
    process = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        cwd=cwd,
        input=stdin,
        capture_output=True,
        env={**os.environ, **(env or {})},
    )
    process.stdout, process.stderr = process.stdout.decode(), process.stderr.decode()
    assert "Traceback" not in process.stderr, process.stderr
    return process


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def stack_probabilities(predictions):
    return np.array([list(prediction.probabilities.values()) for prediction in predictions])


def write_unseen_corpus(directory):
    """Write 16 clips by four speakers, with pitch factors just outside those of ``toy_corpus``."""
    rows = ["file,label,speaker"]
    for index in range(16):
        label, speaker = ("high", "low")[index % 2], f"s{index // 4}"
        name = f"{speaker}_{index:02}_{label}.wav"
        pitch = 1.55 if label == "high" else 0.84
        write_audio(directory / name, synthesize_voice(pitch, 100 + index))
        rows.append(f"{name},{label},{speaker}")
    (directory / "labels.csv").write_text("\n".join(rows))
    return directory
