"""Measurement and independent modification of five prosodic properties.

Every property is a positive number, and every modification multiplies one of them by a factor.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from emocnn.audio import SAMPLE_RATE
from emocnn.audio.pcm import compute_rms
from emocnn.audio.vad import compute_running_max
from emocnn.utils.tensors import Floats, Ints, Mask

ProsodicProperty = Literal["pitch", "melody", "stress", "pace", "sharpness"]

_HOP_LENGTH, _FRAME_LENGTH, _FFT_SIZE = 160, 640, 1024
_BIN_FREQUENCIES_HZ = np.fft.rfftfreq(_FFT_SIZE, 1 / SAMPLE_RATE)
_LOW_BAND_HZ, _HIGH_BAND_HZ = (60, 900), (1300, 4000)  # Telephone audio keeps most of both.
_CROSSOVER_HZ = (_LOW_BAND_HZ[1], _HIGH_BAND_HZ[0])
# Pitch tracking by autocorrelation, similar to Praat's.
_LAGS = np.arange(SAMPLE_RATE // 600, SAMPLE_RATE // 60)
_VOICING_THRESHOLD, _CANDIDATE_COUNT = 0.42, 6
_OCTAVE_COST, _OCTAVE_JUMP_COST, _VOICING_CHANGE_COST = 0.02, 0.5, 0.14
_DYNAMIC_RANGE_DB, _MAX_DEVIATION_OCTAVES, _MIN_VOICED_FRAMES = 30, 0.85, 15
_SYLLABLE_DIP_DB, _SYLLABLE_RADIUS_FRAMES = 1, 8
_SMOOTHING_KERNEL = np.array([1, 3, 4, 3, 1]) / 12
_UNVOICED_PERIOD_SAMPLES = 100


class ProsodyAnalysis:
    """The pitch and level contours of a 16 kHz speech signal, at 10 ms intervals."""

    def __init__(self, signal: Floats) -> None:
        self.signal = signal
        padded = np.pad(signal - signal.mean(), _FRAME_LENGTH // 2)
        frames = sliding_window_view(padded, _FRAME_LENGTH)[::_HOP_LENGTH]
        power = np.abs(np.fft.rfft(frames * np.hanning(_FRAME_LENGTH), _FFT_SIZE)) ** 2
        self._low_db = _compute_band_level(power, _LOW_BAND_HZ)
        self._high_db = _compute_band_level(power, _HIGH_BAND_HZ)
        self._is_active = self._low_db > self._low_db.max() - _DYNAMIC_RANGE_DB
        self._periods = _track_periods(power, self._is_active)
        self._is_voiced = self._periods > 0
        self._semitones = 12 * np.log2(SAMPLE_RATE / self._periods[self._is_voiced])

    @property
    def is_measurable(self) -> bool:
        """False for whispered speech or a single short syllable."""
        return len(self._semitones) >= _MIN_VOICED_FRAMES and bool(self._syllable_frames)

    def measure_property(self, name: ProsodicProperty) -> float:
        """Return Hz, semitones, dB, syllables per second or an amplitude ratio, respectively."""
        match name:
            case "pitch":
                value = 2 ** (np.median(self._semitones) / 12)
            case "melody":
                value = np.ptp(np.percentile(self._semitones, [10, 90]))
            case "stress":
                value = np.ptp(np.percentile(self._syllable_levels, [10, 90]))
            case "pace":
                frame_count = compute_running_max(self._is_active, _SYLLABLE_RADIUS_FRAMES).sum()
                value = len(self._syllable_frames) / (frame_count * _HOP_LENGTH / SAMPLE_RATE)
            case "sharpness":
                value = 10 ** (np.median((self._high_db - self._low_db)[self._is_voiced]) / 20)
        return max(float(value), 1e-3)

    def scale_property(self, name: ProsodicProperty, factor: float) -> Floats:
        """Return the signal with one property multiplied by ``factor``, at the same RMS level."""
        signal: np.ndarray
        match name:
            case "pitch":
                signal = self._apply_psola(np.full(len(self._semitones), factor), 1)
            case "melody":
                shifts = (factor - 1) * (self._semitones - np.median(self._semitones))
                signal = self._apply_psola(2 ** (shifts.clip(-12, 12) / 12), 1)
            case "stress":
                levels = self._syllable_levels
                gains = 10 ** ((factor - 1) * (levels - np.median(levels)) / 20)
                frames = np.arange(len(self.signal)) / _HOP_LENGTH
                signal = self.signal * np.interp(frames, self._syllable_frames, gains)
            case "pace":
                signal = self._apply_psola(np.ones(len(self._semitones)), factor)
            case "sharpness":
                size = (len(self.signal) // _FFT_SIZE + 2) * _FFT_SIZE
                frequencies = np.fft.rfftfreq(size, 1 / SAMPLE_RATE)
                shelf = factor ** np.interp(frequencies, _CROSSOVER_HZ, [0, 1])
                signal = np.fft.irfft(np.fft.rfft(self.signal, size) * shelf)[: len(self.signal)]
        modified = signal.astype(np.float32)
        return np.asarray(modified * (compute_rms(self.signal) / compute_rms(modified)))

    @property
    def _syllable_levels(self) -> np.ndarray:
        """The peak level of each syllable in dB, or that of a louder neighbour."""
        levels = compute_running_max(self._low_db - self._low_db.min(), _SYLLABLE_RADIUS_FRAMES)
        return np.asarray(levels[self._syllable_frames])

    @cached_property
    def _syllable_frames(self) -> list[int]:
        """The syllable nuclei: voiced level peaks with a dip on both sides."""
        levels = np.convolve(np.pad(self._low_db, 2, "edge"), _SMOOTHING_KERNEL, "valid")
        peaks, is_rising, extremum = [], True, 0
        for frame, level in enumerate([*levels, -np.inf]):
            change = level - levels[extremum] if is_rising else levels[extremum] - level
            if change < -_SYLLABLE_DIP_DB:
                if is_rising and self._is_voiced[extremum]:
                    peaks.append(extremum)
                is_rising, extremum = not is_rising, frame
            elif change > 0:
                extremum = frame
        return peaks

    @cached_property
    def _pitch_marks(self) -> tuple[Ints, Mask]:
        """A sample index at the same phase of each period, and whether that period is voiced."""
        signal = np.pad(self.signal - self.signal.mean(), (0, 2 * _FRAME_LENGTH))
        signal *= 1 if signal.max() > -signal.min() else -1
        marks, is_voiced = [0], [False]
        while (mark := marks[-1]) < len(self.signal):
            period = round(self._periods[min(round(mark / _HOP_LENGTH), len(self._periods) - 1)])
            if not period:
                step = _UNVOICED_PERIOD_SAMPLES
            elif not is_voiced[-1] or mark < period:
                step = period // 2 + signal[mark + period // 2 :][:period].argmax()
            else:
                lags, start = np.arange(period * 7 // 8, period * 8 // 7 + 1), mark - period // 2
                windows = sliding_window_view(signal[start : start + 3 * period], period)
                correlation = windows[lags] @ windows[0] / (np.square(windows[0]).sum() + 1e-12)
                # The amplitude term keeps the marks from drifting off the glottal pulses.
                amplitude = signal[mark + lags] / (np.abs(windows[0]).max() + 1e-12)
                step = lags[(correlation + 0.3 * amplitude).argmax()]
            marks.append(mark + int(step))
            is_voiced.append(period > 0)
        return np.array(marks), np.array(is_voiced)

    def _apply_psola(self, pitch_factors: np.ndarray, speed: float) -> Floats:
        """Resynthesize by TD-PSOLA, with one of ``pitch_factors`` for each voiced frame."""
        (marks, is_voiced), padding = self._pitch_marks, _FRAME_LENGTH
        factors = np.interp(marks / _HOP_LENGTH, np.flatnonzero(self._is_voiced), pitch_factors)
        factors = np.where(is_voiced, factors, 1)
        periods = np.diff(marks, prepend=-_UNVOICED_PERIOD_SAMPLES)
        length = round(len(self.signal) / speed)
        source, output = np.pad(self.signal, padding), np.zeros(length + 2 * padding, np.float32)
        boundaries, position = (marks[:-2] + marks[1:-1]) / 2, 0.0
        while position < length:
            index = int(boundaries.searchsorted(position * speed))
            before, after = periods[index : index + 2]
            offsets = np.arange(-before, after)
            window = np.cos(np.pi / 2 * offsets / np.where(offsets < 0, before, after)) ** 2
            grain = source[padding + marks[index] + offsets] * window / np.sqrt(factors[index])
            output[padding + round(position) + offsets] += grain
            position += after / factors[index]
        return output[padding : padding + length]


def measure_clip_property(analyses: Sequence[ProsodyAnalysis], name: ProsodicProperty) -> float:
    """Return the duration-weighted geometric mean of a property over a clip's chunks."""
    logs = np.log([analysis.measure_property(name) for analysis in analyses])
    return float(np.exp(np.average(logs, weights=[len(item.signal) for item in analyses])))


def _compute_band_level(power: np.ndarray, band_hz: tuple[int, int]) -> np.ndarray:
    low, high = _BIN_FREQUENCIES_HZ.searchsorted(band_hz)
    return np.asarray(10 * np.log10(power[:, low:high].sum(axis=1) + 1e-20))


def _track_periods(power: np.ndarray, is_active: Mask) -> np.ndarray:
    """Return each frame's period in samples or 0, by Viterbi over autocorrelation peaks."""
    window_acf = np.fft.irfft(np.abs(np.fft.rfft(np.hanning(_FRAME_LENGTH), _FFT_SIZE)) ** 2)
    # Low-pass filtering makes the track independent of sharpness.
    acf = np.fft.irfft(power * np.interp(_BIN_FREQUENCIES_HZ, _CROSSOVER_HZ, [1, 0]))
    left, center, right = (
        acf[:, lags] / (acf[:, :1] + 1e-20) * window_acf[0] / window_acf[lags]
        for lags in (_LAGS - 1, _LAGS, _LAGS + 1)
    )
    is_peak = (center > left) & (center >= right) & is_active[:, None]
    lags = _LAGS + is_peak * (right - left) / np.maximum(2 * (2 * center - left - right), 1e-9)
    scores = np.where(is_peak, np.minimum(center, 1) - _OCTAVE_COST * np.log2(_LAGS / _LAGS[0]), -9)
    best = np.argsort(-scores, axis=1)[:, :_CANDIDATE_COUNT]
    periods = np.insert(np.take_along_axis(lags, best, 1), 0, 0, axis=1)  # Candidate 0 is unvoiced.
    scores = np.insert(np.take_along_axis(scores, best, 1), 0, _VOICING_THRESHOLD, axis=1)

    octaves = np.log2(np.maximum(periods, 1))
    costs = _OCTAVE_JUMP_COST * np.abs(octaves[1:, :, None] - octaves[:-1, None, :])
    costs[:, 0, 1:] = costs[:, 1:, 0] = _VOICING_CHANGE_COST
    total, backpointers = scores[0], []
    for score, cost in zip(scores[1:], costs, strict=True):
        backpointers.append((total - cost).argmax(axis=1))
        total = (total - cost).max(axis=1) + score
    path = [total.argmax()]
    for backpointer in reversed(backpointers):
        path.append(backpointer[path[-1]])
    track = periods[np.arange(len(periods)), path[::-1]]
    if len(voiced := np.flatnonzero(track)):  # An outlier is creak or a resonance.
        pitches: np.ndarray = track[voiced]
        ratios: np.ndarray = pitches / np.median(pitches)
        deviations = np.abs(np.log2(ratios))
        track[voiced[deviations > _MAX_DEVIATION_OCTAVES]] = 0
    return np.asarray(track)
