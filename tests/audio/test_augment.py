"""Simulated noise and telephone channels."""

import numpy as np
import pytest

from emocnn.audio.augment import add_noise, simulate_telephone
from tests.helpers import read_audio

SPEECH = read_audio()


def test_noise_is_added_at_the_requested_snr():
    noise = add_noise(SPEECH, np.random.default_rng(0), snr_db=15) - SPEECH
    assert 20 * np.log10(SPEECH.std() / noise.std()) == pytest.approx(15, abs=0.1)


def test_telephone_channel_removes_frequencies_above_4_khz():
    power = np.abs(np.fft.rfft(simulate_telephone(SPEECH))) ** 2
    assert power[len(power) // 2 :].sum() < 1e-4 * power.sum()
