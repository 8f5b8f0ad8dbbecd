"""Speech with known prosody."""

import numpy as np
from scipy.signal import lfilter

from tests.helpers import EMODB, SAMPLE_RATE


def synthesize_vowels(pitch=140, melody=6, stress=7, pace=5, seconds=3):
    """Return a pulse train through three formants, with sinusoidal pitch and level contours."""
    time = np.arange(round(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    # Between its 10th and 90th percentiles, a sine spans 1.9 times its amplitude.
    frequency = pitch * 2 ** (melody / 1.9 * np.sin(2 * np.pi * time / 1.5) / 12)
    phase = 2 * np.pi * np.cumsum(frequency) / SAMPLE_RATE
    signal = sum(np.cos(k * phase) * (k * frequency < 6000) for k in range(1, 80))
    for formant, bandwidth in ((500, 300), (1500, 400), (2500, 500)):
        pole = np.exp((-np.pi * bandwidth + 2j * np.pi * formant) / SAMPLE_RATE)
        signal = lfilter([1], np.poly([pole, pole.conj()]).real, signal)
    signal *= 0.15 + np.sin(np.pi * pace * time) ** 2
    signal *= 10 ** (-stress / 20 * np.clip(0.5 + 2 * np.sin(np.pi * pace * time / 3), 0, 1))
    return (0.1 * signal / signal.std()).astype(np.float32)


def sample_emodb_files(emotion_code, count=10):
    files = sorted(EMODB.glob(f"audio/?????{emotion_code}*"))
    return files[:: len(files) // count][:count]
