"""Muting maskers: loud channels of music, hum or noise next to a channel with speech."""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import groupby

import numpy as np
import soxr

from emocnn.audio import SAMPLE_RATE, vad
from emocnn.audio.pcm import Block
from emocnn.errors import AudioError
from emocnn.utils.tensors import Floats, Mask

_HOP_SECONDS, _WINDOW_SECONDS = 6, 8
_CAUSAL_HOP_SECONDS, _CAUSAL_WINDOW_SECONDS = 1, 3
_FADE_SECONDS = 0.02
_PRECHECK_FRAMES, _PEAK_FRAMES = round(1 / vad.FRAME_SECONDS), 8
_SAME_SOURCE_CORRELATION = 0.9
# A channel's power over the speech's peak power, at which it degrades the mix and dominates it.
_DEGRADING_RATIO, _DOMINANT_RATIO = 10 ** (-20 / 10), 10 ** (-3 / 10)
# A speech score approximates a count of speech frames. One word scores about 8, and so can music.
_MIN_SPEECH_SCORE, _MAX_MASKER_SCORE, _MAX_DOMINANT_SCORE, _MIN_SCORE_RATIO = 0.5, 2, 30, 2


def mute_maskers(blocks: Iterable[Block], *, is_causal: bool) -> Iterator[Block]:
    """Zero the masking channels, deciding every few seconds, since a speaker may follow music.

    With ``is_causal`` no block is buffered, and a masker is muted up to a second late.
    """
    for (channel_count, rate), group in groupby(blocks, lambda pair: (pair[0].shape[1], pair[1])):
        stream: Iterator[Floats] = (samples for samples, _ in group)
        if channel_count > 1:
            gate = MaskerGate(channel_count, rate)
            stream = (
                map(gate.mute_causally, stream) if is_causal else gate.mute_with_lookahead(stream)
            )
        yield from ((samples, rate) for samples in stream)


class MaskerGate:
    """Tracks the muted channels. A masker stays muted through pauses in the speech."""

    def __init__(self, channel_count: int, sample_rate: int) -> None:
        self._sample_rate = sample_rate
        self._is_muted: Mask = np.zeros(channel_count, bool)
        self._speech_powers = np.zeros(channel_count)  # Of the speech that each channel masked.
        self._gains: Floats | None = None
        self._history: list[Floats] = []
        self._new_sample_count = 0  # Since the last causal decision.

    def mute_with_lookahead(self, blocks: Iterator[Floats]) -> Iterator[Floats]:
        hop, size = _HOP_SECONDS * self._sample_rate, _WINDOW_SECONDS * self._sample_rate
        pending: list[Floats] = []
        sample_count, decoding_error = 0, None
        try:
            for block in blocks:
                pending.append(block)
                sample_count += len(block)
                while sample_count > size:
                    samples = np.concatenate(pending)
                    self._detect_maskers(samples[:size])
                    yield self._apply_gains(samples[:hop])
                    pending, sample_count = [samples[hop:]], sample_count - hop
        except AudioError as error:  # The audio before the error is still used.
            decoding_error = error
        if sample_count:
            self._detect_maskers(samples := np.concatenate(pending))
            yield self._apply_gains(samples)
        if decoding_error:
            raise decoding_error

    def mute_causally(self, block: Floats) -> Floats:
        """Return the next ``block``, muted according to the audio up to its end."""
        self._history.append(block)
        self._new_sample_count += len(block)
        if self._new_sample_count >= _CAUSAL_HOP_SECONDS * self._sample_rate:
            size = max(len(block), _CAUSAL_WINDOW_SECONDS * self._sample_rate)
            self._history, self._new_sample_count = [np.concatenate(self._history)[-size:]], 0
            self._detect_maskers(self._history[0])
        return self._apply_gains(block)

    def _detect_maskers(self, window: Floats) -> None:
        if len(window) < (size := round(vad.FRAME_SECONDS * self._sample_rate)):
            return
        signals = np.ascontiguousarray(window.T)
        if _is_same_source(signals):
            self._is_muted[:] = False
            return
        powers = signals[:, : len(window) // size * size].reshape(len(signals), -1, size).var(2)
        means, medians = powers.mean(axis=1), np.median(powers, axis=1)
        peaks = np.sort(powers)[:, -_PEAK_FRAMES:].mean(axis=1).tolist()

        @cache
        def get_score(channel: int) -> float:
            return _score_speech(signals[channel], powers[channel], self._sample_rate)

        def is_masker(channel: int, speech_power: float) -> bool:
            if medians[channel] > _DOMINANT_RATIO * speech_power:
                return get_score(channel) < _MAX_DOMINANT_SCORE
            is_degrading = medians[channel] > _DEGRADING_RATIO * speech_power
            is_loud = is_degrading or means[channel] > _DOMINANT_RATIO * speech_power
            return bool(is_loud) and get_score(channel) < _MAX_MASKER_SCORE

        for channel in range(len(signals)):
            masked_powers = [
                peaks[other]
                for other in np.flatnonzero(peaks).tolist()
                if other != channel
                and is_masker(channel, peaks[other])
                and get_score(other) > max(_MIN_SPEECH_SCORE, _MIN_SCORE_RATIO * get_score(channel))
            ]
            if masked_powers:
                self._is_muted[channel], self._speech_powers[channel] = True, max(masked_powers)
            elif self._is_muted[channel]:
                self._is_muted[channel] = is_masker(channel, self._speech_powers[channel])

    def _apply_gains(self, samples: Floats) -> Floats:
        gains = (~self._is_muted).astype(np.float32)
        previous, self._gains = gains if self._gains is None else self._gains, gains
        if previous.all() and gains.all():
            return samples
        size = min(len(samples), round(_FADE_SECONDS * self._sample_rate))
        gated = samples * gains
        gated[:size] = samples[:size] * np.linspace(previous, gains, size)
        return gated


def _is_same_source(signals: Floats) -> bool:
    """Return whether all (channels, samples) correlate, as in most stereo, which needs no VAD."""
    covariance = np.cov(signals[:, ::7])
    deviations = np.sqrt(np.diag(covariance))
    limits = _SAME_SOURCE_CORRELATION * np.outer(deviations, deviations)
    return bool((np.abs(covariance) >= limits).all() and deviations.all())


def _score_speech(signal: Floats, frame_powers: Floats, sample_rate: int) -> float:
    """Sum the squared speech probabilities; return inf if the loudest second is clear speech."""
    if not frame_powers.any():
        return 0.0
    energies = np.convolve(np.sqrt(frame_powers), np.ones(_PRECHECK_FRAMES), "valid")
    start = round(vad.FRAME_SECONDS * sample_rate) * int(energies.argmax())
    loudest = soxr.resample(signal[start : start + sample_rate], sample_rate, SAMPLE_RATE, "LQ")
    is_speech = len(loudest) and vad.is_clear_speech(vad.compute_speech_probabilities(loudest))
    if is_speech and not vad.is_tone(loudest):
        return np.inf
    signal, detector = soxr.resample(signal, sample_rate, SAMPLE_RATE, "LQ"), vad.StreamingVad()
    if vad.is_tone(signal):
        return 0.0
    probabilities = [frame.probability for frame in (*detector.feed(signal), *detector.finish())]
    return sum(value**2 for value in probabilities if value >= vad.OFFSET_THRESHOLD)
