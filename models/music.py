"""Synthetic music, so that no recording's licence restricts what is trained on it."""

import numpy as np

from emocnn.audio import SAMPLE_RATE
from emocnn.audio.augment import add_noise
from emocnn.utils.tensors import Floats

_SCALES = ((0, 2, 4, 5, 7, 9, 11), (0, 2, 3, 5, 7, 8, 10), (0, 2, 4, 7, 9), (0, 3, 5, 6, 7, 10))
_MAX_HARMONICS = 24


def synthesize_music(seed: int, seconds: float = 5) -> Floats:
    """Return a 16 kHz melody, and at random chords, a bass line and drums on the same beat."""
    rng, sample_count = np.random.default_rng(seed), round(seconds * SAMPLE_RATE)
    beat_samples = round(SAMPLE_RATE * rng.uniform(0.11, 0.4))
    scale = _SCALES[rng.integers(len(_SCALES))]
    semitones = np.add.outer(12 * np.arange(2), scale).ravel() + rng.uniform(0, 12)
    parts = [(rng.choice([110, 220, 330]), (1, 1, 2, 3))]  # Base frequency, note lengths.
    parts += [(110, (4, 8))] * rng.choice([0, 0, 2, 3]) + [(45, (2, 4))] * rng.integers(2)
    music = np.zeros(sample_count)
    for base_hz, beat_counts in parts:
        lengths = beat_samples * np.array(beat_counts)
        part = _synthesize_part(base_hz * 2 ** (semitones / 12), lengths, sample_count, rng)
        music += part / part.std() * rng.uniform(0.3, 1)
    if rng.random() < 0.5:
        drums = _synthesize_drums(beat_samples, sample_count, rng)
        music += drums / drums.std() * rng.uniform(0.2, 1.2)
    return np.asarray(0.05 * music / music.std(), np.float32)


def _synthesize_part(
    pitches_hz: np.ndarray, note_lengths: np.ndarray, sample_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return a random walk over ``pitches_hz``, played by one random instrument."""
    attack_seconds, decay_seconds = np.exp(rng.uniform([-6, -2.5], [-2, 1])).tolist()
    vibrato_depth = float(rng.choice([0, 0, 0.004, 0.015]))
    rolloff, damping = rng.uniform(0.2, 2), rng.uniform(0, 0.5)
    formant_gains = 10 ** rng.normal(0, 0.35, 9)
    part, start = np.zeros(sample_count), 0
    pitch_index = rng.integers(len(pitches_hz))
    while start < sample_count:
        length = rng.choice(note_lengths)
        times = np.arange(min(round(length * rng.uniform(0.7, 1.6)), sample_count - start))
        times = times.astype(np.float32) / SAMPLE_RATE
        pitch_index = np.clip(pitch_index + rng.integers(-3, 4), 0, len(pitches_hz) - 1)
        pitch_hz = float(pitches_hz[pitch_index])
        orders = np.arange(1, min(_MAX_HARMONICS, 7000 // pitch_hz) + 1, dtype=np.float32)[:, None]
        phases = pitch_hz * (2 * np.pi * times + vibrato_depth / 5.5 * np.sin(35 * times))
        gains = np.interp(orders * pitch_hz, np.geomspace(100, 7000, 9), formant_gains)
        decays = np.exp(np.maximum(-times / decay_seconds * (1 + damping * orders), -20))
        amplitudes = (gains / orders**rolloff).astype(np.float32) * decays
        note = (amplitudes * np.sin(orders * phases)).sum(axis=0)
        envelope = np.minimum(times / attack_seconds, times[::-1] / 0.03).clip(max=1)
        part[start : start + len(times)] += note * envelope * rng.uniform(0.5, 1)
        start += length
    return part


def _synthesize_drums(beat_samples: int, sample_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return a repeated bar of three drums, each a falling tone mixed with noise."""
    times = np.arange(beat_samples) / SAMPLE_RATE
    bar = np.zeros((8, beat_samples))
    for pitch_hz, snr_db, tilt in ((60, 20, 1), (190, 0, 0.3), (400, -20, -0.7)):
        phases = 2 * np.pi * pitch_hz * rng.uniform(0.7, 1.5) * (times + np.sqrt(times) / 8)
        hit = add_noise(np.sin(phases, dtype=np.float32), rng, snr_db=snr_db, tilt=tilt)
        hit = hit / hit.std() * np.exp(-times / rng.uniform(0.015, 0.12))
        bar[rng.permutation(len(bar))[: rng.integers(2, 6)]] += hit
    return np.resize(bar, sample_count)
