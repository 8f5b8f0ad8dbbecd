"""Chunking strategies: trimming, normalization, chunk times and stored settings."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import butter, sosfilt

from emocnn.audio.augment import add_noise
from emocnn.audio.chunking import SpeechChunker, WholeClipChunker, chunk_speech, restore_chunker
from emocnn.audio.vad import compute_speech_probabilities
from emocnn.checkpoint.migrations import TrimChunker
from tests.helpers import SAMPLE_RATE, compute_peak_correlation, read_audio

SPEECH = read_audio()
NOISE = np.random.default_rng(0).standard_normal(10 * SAMPLE_RATE, np.float32)
SPEECH_CHUNKER = SpeechChunker()


def join_chunks(signal, chunker=SPEECH_CHUNKER):
    return np.concatenate([chunk.signal for chunk in chunk_speech(signal, chunker)])


@given(
    gain_db=st.floats(-40, 3),
    offset=st.floats(-0.2, 0.2),
    padding=st.tuples(st.integers(0, 3 * SAMPLE_RATE), st.integers(0, 3 * SAMPLE_RATE)),
)
@pytest.mark.parametrize("chunker", [SPEECH_CHUNKER, TrimChunker()], ids=["speech", "trim"])
def test_chunks_are_invariant_to_gain_dc_offset_and_padding(chunker, gain_db, offset, padding):
    perturbed = (np.pad(SPEECH, padding) * 10 ** (gain_db / 20) + offset).astype(np.float32)
    expected, actual = join_chunks(SPEECH, chunker), join_chunks(perturbed, chunker)
    assert abs(len(actual) - len(expected)) < 40
    assert actual.std() == pytest.approx(expected.std(), rel=0.01)
    assert compute_peak_correlation(actual, expected) > 0.999


@given(
    st.lists(st.integers(SAMPLE_RATE // 4, 2 * SAMPLE_RATE), min_size=1, max_size=3, unique=True)
)
def test_inserted_digital_silence_does_not_change_the_chunks(indices):
    signal = add_noise(SPEECH, np.random.default_rng(0), snr_db=50)  # A microphone's self-noise.
    with_pauses = np.insert(signal, np.repeat(indices, 2 * SAMPLE_RATE), 0)
    assert np.array_equal(join_chunks(with_pauses), join_chunks(signal))


@pytest.mark.parametrize("snr_db", [15, 25])
def test_noisy_margins_and_pauses_are_dropped(snr_db):
    with_pause = np.insert(SPEECH, np.full(2 * SAMPLE_RATE, 3 * SAMPLE_RATE // 2), 0)
    padded = np.pad(with_pause, 2 * SAMPLE_RATE)
    noise = np.random.default_rng(0).normal(0, SPEECH.std() / 10 ** (snr_db / 20), len(padded))
    actual, expected = (
        len(join_chunks((signal + noise[: len(signal)]).astype(np.float32)))
        for signal in (padded, SPEECH)
    )
    assert actual == pytest.approx(expected, rel=0.1)


def test_low_frequency_noise_does_not_trim_soft_speech():
    signal = np.pad(SPEECH, SAMPLE_RATE)
    rumble = sosfilt(butter(4, 400, fs=SAMPLE_RATE, output="sos"), NOISE[: len(signal)])
    noisy = (signal + rumble * SPEECH.std() / rumble.std() / 2).astype(np.float32)
    assert len(join_chunks(noisy)) > 0.9 * len(join_chunks(signal))


def test_noisy_margins_are_dropped_when_another_pause_is_much_quieter():
    signal = np.pad(SPEECH, SAMPLE_RATE)
    noise = NOISE[: len(signal)] * SPEECH.std() / 10
    stationary_length, gated_length = (
        len(join_chunks(np.concatenate([noise[:SAMPLE_RATE] * gain, signal + noise])))
        for gain in (1, 0.01)
    )
    assert gated_length == pytest.approx(stationary_length, rel=0.08)


def test_isolated_vad_false_positive_is_dropped():
    time = np.arange(5 * SAMPLE_RATE) / SAMPLE_RATE
    note = sum(np.sin(2 * np.pi * 220 * k * time) / k for k in range(1, 9)) * np.exp(-time)
    note = (note * SPEECH.std() / note[:SAMPLE_RATE].std()).astype(np.float32)
    signal = np.concatenate([note, SPEECH])
    assert compute_speech_probabilities(signal)[:8].max() > 0.6
    assert chunk_speech(signal, SPEECH_CHUNKER)[0].clip_offsets[0] > 4.7 * SAMPLE_RATE


@pytest.mark.parametrize("repeat_count", [1, 4, 25])
def test_chunks_are_short_ordered_and_map_to_clip_times(repeat_count):
    signal = np.pad(SPEECH, (SAMPLE_RATE, 0))
    chunks = chunk_speech(np.tile(signal, repeat_count), SPEECH_CHUNKER)
    starts = [chunk.to_clip_time(0) for chunk in chunks]
    durations = [chunk.duration_seconds for chunk in chunks]
    assert max(durations) <= 3
    assert starts == sorted(starts) and starts[0] == pytest.approx(1, abs=0.1)
    expected_seconds = repeat_count * len(join_chunks(signal)) / SAMPLE_RATE
    assert sum(durations) == pytest.approx(expected_seconds, rel=0.05)


@pytest.mark.parametrize(
    ("chunker", "stored"),
    [
        (WholeClipChunker(44_100), {"kind": "none", "rate": 44_100, "enough_seconds": 0.0}),
        (
            SPEECH_CHUNKER,
            {
                "kind": "speech",
                "rate": 16_000,
                "enough_seconds": 1.2,
                "trim_db": 40.0,
                "level_dbfs": -26.0,
                "floor_db": 40.0,
                "window_seconds": 3.0,
            },
        ),
    ],
)
def test_settings_use_the_stored_keys(chunker, stored):
    assert list(chunker.to_settings().items()) == list(stored.items())
    assert restore_chunker(stored) == chunker
