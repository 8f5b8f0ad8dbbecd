"""Data augmentation: speed perturbation, reverberation, equalization, noise and telephony."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import soxr
from numpy.random import Generator

from emocnn.audio import SAMPLE_RATE
from emocnn.audio.pcm import compute_rms
from emocnn.utils.tensors import Floats


@dataclass(frozen=True, eq=False)
class Augmentation:
    """A random transform of a 16 kHz utterance that simulates another speaker and recording.

    Attributes:
        noise_probability: Of adding noise within ``snr_range_db`` to a near-field augmentation.
        far_field_probability: Of simulating a distant microphone in a meeting.
        backgrounds: Recordings without speech, which replace half of the near-field noise.
        interfering_speech: Utterances that are mixed into far-field augmentations.
    """

    noise_probability: float = 0.4
    snr_range_db: tuple[float, float] = (10, 35)
    far_field_probability: float = 0.0
    backgrounds: Sequence[Floats] = ()
    interfering_speech: Sequence[Floats] = ()

    @property
    def cache_key(self) -> str:
        crcs = [zlib.crc32(s.tobytes()) for s in (*self.backgrounds, *self.interfering_speech)]
        return f"{self.noise_probability} {self.snr_range_db} {self.far_field_probability} {crcs}"

    def __call__(self, signal: Floats, rng: Generator) -> Floats:
        speed = np.exp(rng.uniform(-0.12, 0.12))
        signal = soxr.resample(signal - signal.mean(), SAMPLE_RATE * speed, SAMPLE_RATE)
        if rng.random() < 0.25:
            pause = rng.normal(0, compute_rms(signal) / 300, SAMPLE_RATE // 2)
            signal = np.insert(signal, _sample_speech_index(signal, rng), pause)
        is_far = rng.random() < self.far_field_probability
        signal = (self._simulate_far_field if is_far else self._simulate_near_field)(signal, rng)
        return simulate_telephone(signal) if rng.random() < 0.2 else signal

    def _simulate_near_field(self, signal: Floats, rng: Generator) -> Floats:
        if rng.random() < 0.3:
            signal = _add_reverb(signal, rng, rng.uniform(-15, 0))
        if rng.random() < 0.6:
            signal = _apply_random_equalizer(signal, rng)
        if rng.random() >= self.noise_probability:
            return signal
        snr_db = rng.uniform(*self.snr_range_db)
        if self.backgrounds and rng.random() < 0.5:
            background = self.backgrounds[int(rng.integers(len(self.backgrounds)))]
            return mix_at_snr(signal, background, rng, snr_db)
        return add_noise(signal, rng, snr_db=snr_db, tilt=rng.random())

    def _simulate_far_field(self, signal: Floats, rng: Generator) -> Floats:
        if self.interfering_speech and rng.random() < 0.3:
            speech = self.interfering_speech[int(rng.integers(len(self.interfering_speech)))]
            signal = mix_at_snr(signal, speech, rng, rng.uniform(6, 20))
        if rng.random() < 0.7:
            signal = _add_reverb(signal, rng, rng.uniform(-6, 8))
        signal = _apply_random_equalizer(signal, rng, slope=rng.uniform(-0.8, 0.3))
        if rng.random() < 0.8:
            signal = add_noise(signal, rng, snr_db=rng.uniform(5, 25), tilt=rng.uniform(0.3, 1.3))
        if rng.random() < 0.6:
            return signal
        center = _sample_speech_index(signal, rng)
        radius = int(SAMPLE_RATE * rng.uniform(0.2, 0.65))  # Crop to a word or two.
        return signal[max(0, center - radius) : center + radius]


def add_noise(signal: Floats, rng: Generator, *, snr_db: float, tilt: float = 0.0) -> Floats:
    """Add noise whose amplitude falls as 1 / f ** ``tilt``: 0 is white, 0.5 pink and 1 brown."""
    noise = rng.standard_normal(len(signal), dtype=np.float32)
    noise = _apply_filter(noise, np.maximum(_get_fft_frequencies(noise), 100) ** -tilt)
    return mix_at_snr(signal, noise, rng, snr_db)


def mix_at_snr(signal: Floats, interference: Floats, rng: Generator, snr_db: float) -> Floats:
    """Add ``interference`` at ``snr_db``, looping it from a random offset."""
    looped = interference.take(
        rng.integers(len(interference)) + np.arange(len(signal)), mode="wrap"
    )
    gain = compute_rms(signal) / max(compute_rms(looped), 1e-9) * 10 ** (-snr_db / 20)
    return signal + looped * np.float32(gain)


def simulate_telephone(signal: Floats) -> Floats:
    """Pass a 16 kHz ``signal`` through a 300 to 3,400 Hz channel at 8 kHz, in 8-bit mu-law."""
    gains = np.interp(_get_fft_frequencies(signal), [150, 300, 3400, 3800], [0, 1, 1, 0])
    narrowband = soxr.resample(_apply_filter(signal, gains), SAMPLE_RATE, 8000)
    peak = np.abs(narrowband).max(initial=1e-9)
    codes = np.round(127 * np.log1p(255 * np.abs(narrowband) / peak) / np.log(256))
    decoded = np.sign(narrowband) * np.expm1(codes / 127 * np.log(256)) / 255 * peak
    return np.asarray(soxr.resample(decoded.astype(np.float32), 8000, SAMPLE_RATE))


def _sample_speech_index(signal: Floats, rng: Generator) -> int:
    """Draw a sample index with probability proportional to its amplitude."""
    cumulative = np.cumsum(np.abs(signal), dtype=np.float64)
    return int(np.searchsorted(cumulative, rng.random() * cumulative[-1]))


def _apply_random_equalizer(signal: Floats, rng: Generator, slope: float = 0.0) -> Floats:
    """Simulate a microphone with a smooth random frequency response."""
    frequencies, knots_hz = _get_fft_frequencies(signal), np.geomspace(80, SAMPLE_RATE / 2, 7)
    gains_db = np.interp(frequencies, knots_hz, rng.normal(0, 4, len(knots_hz)))
    return _apply_filter(signal, 10 ** (gains_db / 20) * (1 + frequencies / 500) ** slope)


def _add_reverb(signal: Floats, rng: Generator, wet_gain_db: float) -> Floats:
    """Convolve with an impulse response: the direct path, then noise that decays by 60 dB."""
    length = int(SAMPLE_RATE * rng.uniform(0.15, 0.7))
    response = rng.standard_normal(length) * np.logspace(0, -3, length)
    response *= 10 ** (wet_gain_db / 20) / np.linalg.norm(response)
    response[0] = 1
    padded = np.pad(signal, (0, length // 2))
    return _apply_filter(padded, np.fft.rfft(response, _get_fft_size(padded)))


def _get_fft_size(signal: Floats) -> int:
    # A round size keeps the FFT fast; the padding keeps a filter's tail from wrapping around.
    return (len(signal) // 4096 + 3) * 4096


def _get_fft_frequencies(signal: Floats) -> np.ndarray:
    return np.fft.rfftfreq(_get_fft_size(signal), 1 / SAMPLE_RATE)


def _apply_filter(signal: Floats, gains: np.ndarray) -> Floats:
    spectrum = np.fft.rfft(signal, _get_fft_size(signal)) * gains.astype(np.complex64)
    return np.fft.irfft(spectrum)[: len(signal)].astype(np.float32)
