"""Cutting streams at detected pauses and at given times."""

from operator import length_hint

import numpy as np
import pytest
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.timeline_recall import CALL_RATE, CallConfig, simulate_call
from emocnn.audio.chunking import chunk_speech
from emocnn.audio.segmentation import Segmenter, slice_segments
from emocnn.audio.source import Segment
from emocnn.checkpoint.migrations import TrimChunker
from tests.helpers import SAMPLE_RATE, read_audio

SPEECH = read_audio()


def find_segments(blocks):
    segmenter = Segmenter()
    utterances = [utterance for block in blocks for utterance in segmenter.feed(block)]
    return [segment for segment, _ in (*utterances, *segmenter.finish())]


@given(st.integers(100, 5 * SAMPLE_RATE))
@settings(max_examples=8)
def test_segments_are_independent_of_block_size(block_size):
    signal = np.tile(np.pad(SPEECH, SAMPLE_RATE), 2)
    segments = find_segments(np.split(signal, range(block_size, len(signal), block_size)))
    assert segments == find_segments([signal])
    expected_starts = [0.8, 0.8 + len(signal) / SAMPLE_RATE / 2]
    assert [segment.start for segment in segments] == pytest.approx(expected_starts, abs=0.2)


def test_speech_without_pauses_is_split_at_the_maximum_duration():
    (trimmed,) = chunk_speech(SPEECH, TrimChunker())
    speech, segmenter = np.tile(trimmed.signal, 20), Segmenter()
    lengths = [len(signal) for _, signal in (*segmenter.feed(speech), *segmenter.finish())]
    assert max(lengths) < 13 * SAMPLE_RATE
    assert sum(lengths) > 0.97 * len(speech)


def test_high_pitched_telephone_speech_is_segmented_after_long_pauses():
    speeds = np.linspace(2.5, 3, 8)
    signals = [soxr.resample(SPEECH, SAMPLE_RATE * speed, SAMPLE_RATE) for speed in speeds]
    call = simulate_call(signals, CallConfig(25, 10), np.random.default_rng(0))
    segments = find_segments([soxr.resample(call.samples[:, 0], CALL_RATE, SAMPLE_RATE)])
    for start, end in call.sentences[:, :2] / CALL_RATE:
        overlaps = [min(segment.end, end) - max(segment.start, start) for segment in segments]
        assert sum(max(0, overlap) for overlap in overlaps) > 0.8 * (end - start)


def test_slices_are_yielded_on_completion_and_reading_stops_after_the_last():
    blocks = iter([np.zeros(SAMPLE_RATE, np.float32)] * 100)
    segments = [Segment(50, 51), Segment(0, 60), Segment(1, 2), Segment(np.nan, 3)]
    unread_counts = [(index, length_hint(blocks)) for index, _ in slice_segments(blocks, segments)]
    assert unread_counts == [(3, 100), (2, 98), (0, 49), (1, 40)]
