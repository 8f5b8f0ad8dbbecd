"""Estimating which channels carry different speakers, and detecting crosstalk between them."""

from itertools import combinations

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view

from emocnn.audio import SAMPLE_RATE
from emocnn.audio.vad import FRAME_SECONDS, has_speech
from emocnn.utils.tensors import Floats, Mask

BLOCK_FRAMES = 96
_WINDOW_FRAMES = 12
_SPEECH_BINS = slice(6, 112)  # About 200 to 3,500 Hz: the telephone band, which excludes hum.
_ECHO_FRAMES, _SKEW_FRAMES = 12, 2  # How far crosstalk may lag, and precede, its source.

# A channel's lead is its level over another's, in a window where it dominates.
_MIN_LEAD_DB, _MAX_DB = 3, 150
_MIN_SEPARATION_DB = 15  # Two speakers' leads add up to this; one voice in a room stays below.
_LEAD_QUANTILE = 0.7  # Leads are smaller where turns meet, so an upper quantile is the true one.
_MAX_INDEPENDENT_CORRELATION, _MIN_RELATED_CORRELATION = 0.13, 0.25
_SURROUND_CHANNEL_COUNTS, _CENTER_INDEX, _LFE_INDEX = (6, 8), 2, 3

_LEAK_MARGIN_DB, _DEFAULT_LEAK_DB, _DOUBLE_TALK_LEAK_DB = 6, -16, -22
# Levels of a channel's own speech, relative to its median peak.
_CERTAIN_SPEECH_DB, _MIN_DOUBLE_TALK_DB, _MIN_SPEECH_DB = -15, -22, -30
_MIN_SNR_DB, _NOISE_FRAMES = 10, 96
ONSET_FRAMES, _HANGOVER_FRAMES = 6, 9  # Soft sounds around a speaker's speech are kept.
HISTORY_FRAMES = _NOISE_FRAMES + 2 * _ECHO_FRAMES + _HANGOVER_FRAMES


def compute_power_spectra(frames: Floats) -> Floats:
    """Map (frames, samples, channels) to speech-band power of shape (frames, channels, bins)."""
    window = np.hanning(frames.shape[1]).astype(np.float32) ** 0.5 / frames.shape[1]
    bins = np.fft.rfft(frames.transpose(0, 2, 1) * window)[..., _SPEECH_BINS]
    return np.asarray(bins.real**2 + bins.imag**2, np.float32)


def to_decibels(power: np.ndarray) -> Floats:
    return np.asarray(10 * np.log10(power + 1e-14), np.float32)


class ChannelStatistics:
    """Running statistics of the speech in each channel, in constant memory."""

    def __init__(self, channel_count: int, sample_rate: int) -> None:
        self.sample_rate = sample_rate
        # Histograms in whole decibels, over the windows of speech that a channel dominates.
        self._lead_counts = np.zeros((channel_count, channel_count, _MAX_DB), np.int32)
        self._level_counts = np.zeros((channel_count, 2 * _MAX_DB), np.int32)
        self._independent_counts = np.zeros((channel_count, channel_count), np.int32)
        self._related_counts = np.zeros((channel_count, channel_count), np.int32)
        self._previous_levels = np.full((_ECHO_FRAMES, channel_count), -_MAX_DB, np.float32)

    @property
    def speech_seconds(self) -> np.ndarray:
        """The duration for which each channel has dominated with speech."""
        return np.asarray(self._level_counts.sum(axis=1) * _WINDOW_FRAMES * FRAME_SECONDS)

    def update(self, frames: Floats) -> None:
        """Add at most ``BLOCK_FRAMES`` frames, of shape (frames, samples, channels)."""
        power = compute_power_spectra(frames)
        self._count_turns(frames, _compute_smoothed_levels(power.sum(axis=2)))
        self._count_double_talk(frames, power)

    def find_speaker_channels(self) -> list[int]:
        """Return the indices of the channels with speech; none unless their speakers differ."""
        seconds, leads = self.speech_seconds, _compute_quantiles(self._lead_counts, _LEAD_QUANTILE)
        is_surround = len(seconds) in _SURROUND_CHANNEL_COUNTS and not seconds[_LFE_INDEX]
        if is_surround and seconds[_CENTER_INDEX] > 0.7 * seconds.sum():
            return []
        has_double_talk, has_both = (
            self._has_double_talk(),
            np.minimum.outer(seconds, seconds) > 0.5,
        )
        if not (has_double_talk | ((leads + leads.T >= _MIN_SEPARATION_DB) & has_both)).any():
            return []
        return np.flatnonzero((seconds > 0) | has_double_talk.any(axis=0)).tolist()

    def detect_crosstalk(self, energies: Floats) -> Mask:
        """Return where, in (frames, channels), only the speakers of other channels are active.

        Each frame needs ``HISTORY_FRAMES`` of context before it and ``ONSET_FRAMES`` after.
        """
        levels = _compute_smoothed_levels(energies)
        peaks = _compute_quantiles(self._level_counts, 0.5) - _MAX_DB  # NaN without speech.
        min_gains = np.nan_to_num(peaks[:, None] - peaks) + _MIN_DOUBLE_TALK_DB
        gains = self._estimate_leaks() + _LEAK_MARGIN_DB
        gains = np.maximum(gains, min_gains).clip(max=0)
        np.fill_diagonal(gains, -np.inf)
        leaked = (_dilate_frames(levels, _ECHO_FRAMES, _SKEW_FRAMES)[:, None] + gains).max(axis=2)
        noise = -_dilate_frames(-levels, _NOISE_FRAMES, 0)
        # A speaker who has not spoken yet may be quieter than the others.
        peaks = np.where(np.isnan(peaks), np.fmax.reduce(peaks) - 10, peaks)
        # Until the speech pauses, the quietest frame is not noise.
        min_speech_levels, certain_levels = peaks + _MIN_SPEECH_DB, peaks + _CERTAIN_SPEECH_DB
        floor = np.fmin(noise + _MIN_SNR_DB, certain_levels)
        floor = np.fmax(floor, min_speech_levels)
        thresholds = np.maximum(leaked, floor)
        is_active = levels > thresholds
        may_echo = _dilate_frames(is_active, 2 * _ECHO_FRAMES, ONSET_FRAMES)
        has_other = may_echo.sum(axis=1, keepdims=True) > may_echo
        return np.asarray(has_other & ~_dilate_frames(is_active, _HANGOVER_FRAMES, ONSET_FRAMES))

    def _estimate_leaks(self) -> Floats:
        """Return, at [a, b], the gain in dB with which the speech of channel b reaches a."""
        leaks = -_compute_quantiles(self._lead_counts, _LEAD_QUANTILE).T
        # Under constant double-talk, leads measure the speakers' levels and not the leak.
        is_measured = ~self._has_double_talk() | (leaks < _DEFAULT_LEAK_DB)
        leaks = np.where(is_measured, leaks, np.float32(_DOUBLE_TALK_LEAK_DB))
        return np.nan_to_num(leaks, nan=_DEFAULT_LEAK_DB)

    def _has_double_talk(self) -> Mask:
        return self._independent_counts > self._related_counts / 2

    def _count_turns(self, frames: Floats, levels: Floats) -> None:
        history = np.concatenate([self._previous_levels, levels])
        self._previous_levels = history[-_ECHO_FRAMES:]
        starts = np.arange(0, len(levels), _WINDOW_FRAMES)
        peaks = np.maximum.reduceat(levels, starts)
        dilated = _dilate_frames(history, _ECHO_FRAMES, _SKEW_FRAMES)[_ECHO_FRAMES:]
        leads = peaks[:, :, None] - np.maximum.reduceat(dilated, starts)[:, None, :]
        channels = np.arange(levels.shape[1])
        leads[:, channels, channels] = _MAX_DB
        is_dominant = leads.min(axis=2) >= _MIN_LEAD_DB
        for channel in np.flatnonzero(is_dominant.any(axis=0)):
            mask = is_dominant[:, channel]
            mask = mask & (peaks[:, channel] > peaks[mask, channel].max() - 20)
            if self._has_speech(frames[np.repeat(mask, _WINDOW_FRAMES)[: len(frames)]], channel):
                lead_bins = leads[mask, channel].clip(0, _MAX_DB - 1).astype(int)
                np.add.at(self._lead_counts[channel], (channels, lead_bins), 1)
                self._lead_counts[channel, channel] = 0
                level_bins = (peaks[mask, channel] + _MAX_DB).clip(0, 2 * _MAX_DB - 1).astype(int)
                np.add.at(self._level_counts[channel], level_bins, 1)

    def _count_double_talk(self, frames: Floats, power: Floats) -> None:
        """Count simultaneous speakers, who may never dominate but have uncorrelated harmonics."""
        if len(frames) < BLOCK_FRAMES // 3:
            return
        levels = to_decibels(power.sum(axis=(0, 2)))
        loudest = np.argsort(-levels)[:3]
        details = {channel: _compute_fine_structure(power[:, channel]) for channel in loudest}
        for louder, softer in combinations(loudest, 2):
            pair = ([louder, softer], [softer, louder])
            products = details[louder] @ details[softer].T
            lags = range(-_ECHO_FRAMES, _ECHO_FRAMES + 1)
            correlation = float(max(np.trace(products, lag) for lag in lags))
            if correlation > _MIN_RELATED_CORRELATION:
                self._related_counts[pair] += 1
            elif (
                correlation < _MAX_INDEPENDENT_CORRELATION and levels[louder] - levels[softer] < 20
            ):
                # A much softer channel is crosstalk that a codec or echo canceller has distorted.
                self._independent_counts[pair] += all(self._has_speech(frames, c) for c in pair[1])

    def _has_speech(self, frames: Floats, channel: int | np.integer) -> bool:
        signal = frames[:, :, channel].ravel()
        if self.sample_rate != SAMPLE_RATE:
            signal = soxr.resample(signal, self.sample_rate, SAMPLE_RATE)
        return bool(signal.any()) and has_speech(signal)


def _compute_smoothed_levels(energies: Floats) -> Floats:
    padded = np.pad(energies, ((1, 1), (0, 0)), "edge")
    return to_decibels((padded[:-2] + padded[1:-1] + padded[2:]) / 3)


def _dilate_frames(values: np.ndarray, past_count: int, future_count: int) -> np.ndarray:
    """Return the maximum over each frame, ``past_count`` before it and ``future_count`` after."""
    padded = np.pad(values, ((past_count, future_count), (0, 0)), "edge")
    return np.asarray(sliding_window_view(padded, past_count + future_count + 1, 0).max(axis=2))


def _compute_quantiles(histograms: np.ndarray, quantile: float) -> Floats:
    cumulative = histograms.cumsum(axis=-1)
    bins = (cumulative >= quantile * cumulative[..., -1:]).argmax(axis=-1)
    return np.where(cumulative[..., -1] > 0, bins, np.nan).astype(np.float32)


def _compute_fine_structure(power: Floats) -> Floats:
    """Return a unit-norm log spectrogram without its level, spectral envelope and noise."""
    floor = 2 * np.median(power, axis=0) + 1e-3 * power.max() + 1e-20
    detail = np.log(power + floor)
    detail -= sliding_window_view(np.pad(detail, ((0, 0), (4, 4)), "edge"), 9, axis=1).mean(axis=2)
    detail -= detail.mean(axis=0)
    return np.asarray(detail / (np.linalg.norm(detail) + 1e-9))
