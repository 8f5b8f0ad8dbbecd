"""Synthetic IS09 feature rows of three classes and four speakers, and readers of the outputs."""

import csv
from pathlib import Path

import numpy as np

from emocnn.cli.evaluate import print_evaluation

LINEAR_OPTIONS = {"arch": "linear", "jobs": 1}
SPEAKERS = np.arange(240) // 60
LABELS = np.arange(240) % 3


def generate_rows(separation=0.3):
    """Return (240, 384) unit-variance rows, whose class means have the given deviation."""
    rng = np.random.default_rng(0)
    class_means = rng.normal(0, separation, (3, 384))
    return (rng.normal(size=(240, 384)) + class_means[LABELS]).astype(np.float32)


def write_csv(path, header, records):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([header, *records])


def read_csv(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def write_feature_file(stem, rows, **columns):
    """Write an array and its index, whose audio files do not exist. Return the array's path."""
    np.save(f"{stem}.npy", rows)
    files = [f"{stem}{index}.wav" for index in range(len(rows))]
    write_csv(f"{stem}.index.csv", ["file", *columns], zip(files, *columns.values(), strict=True))
    return f"{stem}.npy"


def capture_output(evaluation, capsys):
    """Return the terminal output with collapsed whitespace, and assert that it fits 80 columns."""
    print_evaluation(evaluation)
    text = capsys.readouterr().out
    assert max(map(len, text.splitlines())) <= 80
    return " ".join(text.split())
