"""Synthetic two-speaker conversations."""

import csv

import numpy as np
import soxr

from tests.helpers import SAMPLE_RATE, read_audio

FIRST_VOICE = read_audio()
SECOND_VOICE = soxr.resample(FIRST_VOICE, SAMPLE_RATE * 0.8, SAMPLE_RATE)[SAMPLE_RATE // 2 :]
VOICES = [FIRST_VOICE, SECOND_VOICE]


def build_conversation(signals, gap_seconds=0.1):
    """Alternate ``signals`` between two channels; return the samples and each (start, end)."""
    intervals, start = [], SAMPLE_RATE // 2
    for signal in signals:
        intervals.append((start, start + len(signal)))
        start += len(signal) + round(gap_seconds * SAMPLE_RATE)
    samples = np.zeros((start + SAMPLE_RATE, 2), np.float32)
    for index, (signal, interval) in enumerate(zip(signals, intervals, strict=True)):
        samples[slice(*interval), index % 2] = signal
    return samples, np.array(intervals) / SAMPLE_RATE


def write_csv(path, header, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header.split(","), *rows])
    return path
