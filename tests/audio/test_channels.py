"""Splitting channels that carry different speakers, and muting crosstalk."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import soxr

from emocnn import AudioError, UsageError
from emocnn.audio.channels import split_channels
from emocnn.audio.decode import AudioReader
from emocnn.audio.segmentation import Segmenter
from emocnn.audio.source import AudioSource
from emocnn.config import parse_channels
from tests.helpers import EVERYDAY, SAMPLE_RATE, read_audio, write_audio

CALLS = EVERYDAY / "calls"
FIRST_SPEECH = read_audio()
SECOND_SPEECH = soxr.resample(FIRST_SPEECH, SAMPLE_RATE * 0.8, SAMPLE_RATE)[SAMPLE_RATE // 2 :]


class LiveSource(AudioSource):
    is_live = True


def split_array(samples, mode="auto", source_type=AudioSource):
    source = source_type.from_array(samples.astype(np.float32), SAMPLE_RATE)
    streams = split_channels(AudioReader(source), mode)
    return streams.channels, np.concatenate(list(streams.blocks))


def compute_speech_mask(signal):
    mask, segmenter = np.zeros(len(signal), bool), Segmenter()
    for segment, _ in (*segmenter.feed(signal), *segmenter.finish()):
        mask[round(segment.start * SAMPLE_RATE) : round(segment.end * SAMPLE_RATE)] = True
    return mask


def simulate_dialog():
    """Return four alternating turns of two speakers, each on a separate channel."""
    gap, start = SAMPLE_RATE // 2, SAMPLE_RATE
    samples = np.zeros((4 * (len(FIRST_SPEECH) + gap) + 2 * SAMPLE_RATE, 2))
    for turn_index, speech in enumerate([FIRST_SPEECH, SECOND_SPEECH] * 2):
        samples[start : start + len(speech), turn_index % 2] = speech
        start += len(speech) + gap
    return samples


def delay_signal(signal, seconds):
    return np.roll(signal, round(seconds * SAMPLE_RATE), axis=0)


def add_reverb(signal, seed):
    length, fft_size = SAMPLE_RATE // 2, 2**19
    response = np.random.default_rng(seed).normal(size=length) * np.logspace(0, -3, length)
    wet = np.fft.irfft(np.fft.rfft(signal, fft_size) * np.fft.rfft(response, fft_size))
    return wet[: len(signal)] / np.linalg.norm(response)


def generate_noise(shape):
    return np.random.default_rng(0).normal(0, 1e-4, shape)


@pytest.mark.parametrize(
    "upmix",
    [
        lambda mono: [mono, mono],
        lambda mono: [mono, -mono],
        lambda mono: [0.1 * mono, mono],
        lambda mono: [mono, delay_signal(mono, 0.03)],
        lambda mono: [mono, 0.7 * delay_signal(mono, 0.25)],
        lambda mono: [add_reverb(mono, 1), add_reverb(mono, 2)],
        lambda mono: [30 * generate_noise(len(mono)), mono],
        lambda mono: [0.2 * add_reverb(mono, 1), 0.2 * add_reverb(mono, 2), mono, *[0 * mono] * 3],
    ],
)
def test_ordinary_stereo_and_surround_are_downmixed(upmix):
    samples = np.stack(upmix(simulate_dialog().sum(axis=1)), axis=1).astype(np.float32)
    channels, output = split_array(samples)
    assert channels == (None,)
    expected = AudioReader(AudioSource.from_array(samples, SAMPLE_RATE)).read_signal()
    assert np.array_equal(output[:, 0], expected)


@pytest.mark.parametrize(
    ("source_type", "leak_db", "delay_seconds", "gain"),
    [
        (AudioSource, -10, 0.004, 1),
        (AudioSource, -20, 0.3, 1),
        (AudioSource, -30, 0.02, 0.1),
        (LiveSource, -20, 0.02, 1),
    ],
)
def test_crosstalk_is_muted_and_direct_speech_is_kept(source_type, leak_db, delay_seconds, gain):
    clean = simulate_dialog()
    leak = 10 ** (leak_db / 20) * delay_signal(clean[:, ::-1], delay_seconds)
    samples = ((clean + leak) * [1, gain] + generate_noise(clean.shape)).astype(np.float32)
    channels, output = split_array(samples, source_type=source_type)
    assert channels[-2:] == (1, 2) and len(output) == len(samples)
    for index, muted in enumerate(output.T[-2:]):
        original, is_other_speaker = samples[:, index], clean[:, 1 - index] != 0
        assert compute_speech_mask(original)[is_other_speaker].mean() > 0.2, "leak is too weak"
        assert compute_speech_mask(muted)[is_other_speaker].mean() < 0.05
        is_loud = np.abs(clean[:, index]) > 0.05
        assert np.array_equal(muted[is_loud], original[is_loud])
        gains = muted[original != 0] / original[original != 0]
        assert np.abs(np.diff(gains)).max() < 0.01


def test_double_talk_keeps_both_speakers():
    length = min(len(FIRST_SPEECH), len(SECOND_SPEECH))
    samples = np.stack([FIRST_SPEECH[:length], SECOND_SPEECH[:length]], axis=1)
    channels, output = split_array(samples)
    assert channels == (1, 2)
    assert (np.square(output).sum(axis=0) > 0.99 * np.square(samples).sum(axis=0)).all()


def test_late_second_speaker_is_found_in_constant_memory():
    dialog = simulate_dialog()

    def measure_peak_bytes(minutes):
        monolog = np.tile(dialog * [1, 0], (round(60 * minutes * SAMPLE_RATE / len(dialog)), 1))
        write_audio(Path("call.wav"), np.concatenate([monolog, dialog]))
        tracemalloc.start()
        try:
            streams = split_channels(AudioReader(AudioSource("call.wav")))
            assert streams.channels == (1, 2)
            assert sum(map(len, streams.blocks)) == len(monolog) + len(dialog)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    short_peak_bytes = measure_peak_bytes(0.5)
    assert measure_peak_bytes(3) < 1.2 * short_peak_bytes


def test_silent_channels_are_omitted():
    assert split_array(np.insert(simulate_dialog(), [1, 2], 0, axis=1))[0] == (1, 3)


def test_live_stereo_is_downmixed_with_bounded_latency():
    signal, received_sizes = np.pad(FIRST_SPEECH, SAMPLE_RATE), []

    class SmallBlockReader(AudioReader):
        def iter_channel_blocks(self):
            for start in range(0, len(signal), 800):
                received_sizes.append(800)
                yield np.stack([signal, signal], axis=1)[start : start + 800]

    streams, blocks = split_channels(SmallBlockReader(LiveSource("-"))), []
    for block in streams.blocks:
        blocks.append(block)
        assert sum(received_sizes) - sum(map(len, blocks)) < 0.5 * SAMPLE_RATE
    assert streams.channels == (None, 1, 2)
    assert np.array_equal(np.concatenate(blocks), signal[:, None] * [1, 0, 0])


def test_explicit_mode_overrides_detection():
    panned = np.stack([FIRST_SPEECH, 0.1 * FIRST_SPEECH], axis=1)
    assert split_array(simulate_dialog(), "mix")[0] == (None,)
    assert split_array(np.stack([FIRST_SPEECH, FIRST_SPEECH]), "split")[0] == (1, 2)
    channels, output = split_array(panned, 2)
    assert channels == (2,) and np.array_equal(output, panned[:, 1:])
    with pytest.raises(AudioError, match="no channel 3: the recording has 2 channels"):
        split_array(panned, 3)


def test_channel_mode_is_parsed_and_validated():
    assert [parse_channels(value) for value in ("Split", "2", np.int64(1))] == ["split", 2, 1]
    for value in (0, "left", 1.5, True):
        with pytest.raises(UsageError):
            parse_channels(value)


@pytest.mark.skipif(not CALLS.is_dir(), reason="../shared/everyday is missing")
@pytest.mark.slow
def test_speech_in_real_calls_is_attributed_to_the_reference_speaker():
    correct_count = detected_count = 0
    for path in CALLS.glob("*.opus"):
        streams = split_channels(AudioReader(AudioSource(str(path))))
        assert streams.channels == (1, 2)
        detected = np.array(list(map(compute_speech_mask, np.concatenate(list(streams.blocks)).T)))
        reference = np.zeros_like(detected)
        for fields in map(str.split, path.with_suffix(".rttm").read_text().splitlines()):
            start, length = (round(SAMPLE_RATE * float(field)) for field in fields[3:5])
            reference["AB".index(fields[7]), start : start + length] = True
        correct_count += (detected & reference).sum()
        detected_count += detected.sum()
    assert correct_count / detected_count > 0.9
