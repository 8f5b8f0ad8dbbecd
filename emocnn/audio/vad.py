"""Voice activity detection (VAD) with Silero VAD, for whole signals and for streams."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from typing import Any

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view

from emocnn.audio import SAMPLE_RATE
from emocnn.utils.onnx_graph import open_session
from emocnn.utils.resources import get_package_directory
from emocnn.utils.tensors import Floats

FRAME_SAMPLES = 512
FRAME_SECONDS = FRAME_SAMPLES / SAMPLE_RATE
ONSET_THRESHOLD, OFFSET_THRESHOLD = 0.5, 0.25

CONTEXT_SAMPLES = 64
TARGET_PEAK_RMS = 0.12  # The gain control brings the loudest nearby frame to this level.
MIN_AUDIBLE_RMS = 10 ** (-86 / 20)  # Less than two quantization steps of 16-bit audio.
GAIN_RADIUS_FRAMES = round(1.5 / FRAME_SECONDS)
MIN_SPEECH_SAMPLES, _MAX_SEARCH_SAMPLES = 2000, 30 * SAMPLE_RATE
_PRECHECK_FRAMES, _PRECHECK_RMS, _PRECHECK_THRESHOLD = 5, 0.08, 0.85
_CLEAR_THRESHOLD, _MIN_CLEAR_FRAMES = 0.8, 12

TONE_WINDOW = np.hanning(768).astype(np.float32)
TONE_FRAMES, MIN_LOUD_POWER_RATIO = 6, 0.1
MIN_STATIONARY_SIMILARITY = 0.98
PURE_TONE_BINS, MAX_PURE_TONE_RESIDUAL = 8, 1e-3

_GAIN_HISTORY_FRAMES, _FLOOR_HISTORY_FRAMES = round(3 / FRAME_SECONDS), round(5 / FRAME_SECONDS)
_FLOOR_SMOOTHING_FRAMES = 4
_MIN_SNR_DB, _MAX_RANGE_DB = 10, 40
_LEAD_FRAMES, _MAX_GAP_FRAMES, _MAX_EVENT_FRAMES = 2, 8, round(3 / FRAME_SECONDS)
_LATENCY_FRAMES = 4  # The VAD's usual lag behind a sound's onset.
_MIN_MISSED_FRAMES, _MIN_ONSET_FRAMES = 6, 4
_MARGINAL_THRESHOLD, _MARGINAL_LEAD_FRAMES = 0.1, 8
_SLOWDOWN = 1.35  # Lowers the pitch by five semitones.


class SileroVad:
    """The recurrent model, with its state for one signal."""

    def __init__(self) -> None:
        self._state = [np.zeros((1, 1, 128), np.float32)] * 2
        self._context = np.zeros(CONTEXT_SAMPLES, np.float32)

    def feed(self, frames: Floats) -> Floats:
        """Return the speech probability of each of the next (frames, 512) samples."""
        contexts = np.vstack([self._context, frames[:, -CONTEXT_SAMPLES:]])
        self._context = contexts[-1]
        hidden, cell = self._state
        inputs = {"input": np.hstack([contexts[:-1], frames]), "h": hidden, "c": cell}
        probabilities, *self._state = _load_session().run(None, inputs)
        return np.asarray(probabilities)


def compute_speech_probabilities(signal: Floats) -> Floats:
    """Return the speech probability of each 32 ms frame of a 16 kHz ``signal`` at any level."""
    frames = _split_frames(signal)
    gains = _compute_gains(compute_running_max(frames.std(axis=1), GAIN_RADIUS_FRAMES))
    return np.asarray(SileroVad().feed(frames * gains) * (gains[:, 0] > 0))


def has_speech(signal: Floats) -> bool:
    """Return whether a 16 kHz ``signal`` contains speech, stopping at the first detection."""
    if len(signal) < MIN_SPEECH_SAMPLES:
        return False
    return any(
        (_is_speech_at_peak(block) or compute_speech_probabilities(block).max() >= ONSET_THRESHOLD)
        and not is_tone(block)
        for block in np.array_split(signal, -(-len(signal) // _MAX_SEARCH_SAMPLES))
    )


def is_clear_speech(probabilities: np.ndarray) -> bool:
    """Apply a stricter test than the onset threshold, which a musical note often passes."""
    return bool((probabilities >= _CLEAR_THRESHOLD).sum() >= _MIN_CLEAR_FRAMES)


def is_tone(signal: Floats) -> bool:
    """Detect a stationary spectrum or a pure tone, which at a voice's pitch the VAD accepts."""
    size = len(TONE_WINDOW)
    frames = signal[: len(signal) // size * size].reshape(-1, size)
    if len(frames) < 2:
        return False
    powers = frames.var(axis=1)
    loud = np.flatnonzero(powers >= MIN_LOUD_POWER_RATIO * powers.max())
    # The loudest frames show speech over a hum; evenly spaced ones, the end of a long vowel.
    loudest = np.argsort(-powers)[: np.clip(len(loud), 3, TONE_FRAMES)]
    frames = frames[[*loud[:: -(-len(loud) // TONE_FRAMES)], *loudest]]
    spectra = np.abs(np.fft.rfft((frames - frames.mean(axis=1, keepdims=True)) * TONE_WINDOW))
    spectra /= np.linalg.norm(spectra, axis=1, keepdims=True) + 1e-20
    is_stationary = (spectra * np.median(spectra, axis=0)).sum(axis=1) > MIN_STATIONARY_SIMILARITY
    residuals = np.square(np.sort(spectra)[:, :-PURE_TONE_BINS]).sum(axis=1)
    return bool((is_stationary | (residuals < MAX_PURE_TONE_RESIDUAL)).mean() > 0.7)


def compute_running_max(values: np.ndarray, radius: int) -> np.ndarray:
    """Return the maximum within ``radius`` elements of each of ``values``, zero-padded."""
    return np.asarray(sliding_window_view(np.pad(values, radius), 2 * radius + 1).max(axis=1))


@dataclass(slots=True)
class VadFrame:
    """A frame ``is_active`` if its ``rms`` is above the noise floor, or it may be speech.

    ``inactive_lookahead`` counts the next frames that are buffered, and known to be inactive.
    """

    samples: Floats
    probability: float
    rms: float
    is_active: bool
    inactive_lookahead: int = 0


class StreamingVad:
    """Yields every frame in order, buffering those of an unfinished sound event for at most 3 s.

    Silero VAD is weak on high-pitched narrowband speech, and once its state has adapted to a pause
    it gives a shout probabilities near 0. So each event that the continuous pass rejects gets a
    second pass, from a reset state and at a lower pitch. The adapted state also leaves soft speech
    in noise below the onset threshold, so a marginal event is rerun at its own pitch too.
    """

    def __init__(self) -> None:
        self._model = SileroVad()
        self._levels = np.zeros(_FLOOR_HISTORY_FRAMES - 1, np.float32)
        self._remainder = np.empty(0, np.float32)
        self._pending: list[VadFrame] = []
        self._inactive_count: int | None = None  # Since the last active frame. None: no event.

    def feed(self, block: Floats) -> Iterator[VadFrame]:
        samples = np.concatenate([self._remainder, block])
        stop = len(samples) // FRAME_SAMPLES * FRAME_SAMPLES
        self._remainder = samples[stop:]
        return self._process_samples(samples[:stop])

    def finish(self) -> Iterator[VadFrame]:
        yield from self._process_samples(self._remainder)
        yield from self._release_event(len(self._pending))

    def count_inactive_frames(self, peek_samples: Callable[[], Floats]) -> int:
        """Return how many of the frames to be yielded next are inactive, without a state change.

        Args:
            peek_samples: Returns the samples that will be fed next.
        """
        if self._inactive_count is not None:
            return 0
        samples = np.concatenate([self._remainder, peek_samples()])
        stop = len(samples) // FRAME_SAMPLES * FRAME_SAMPLES
        vad = copy(self)
        vad._model = copy(self._model)
        frames = vad._run_first_pass(samples[:stop]) if stop else ()
        return len(self._pending) + len(list(takewhile(lambda f: not f.is_active, frames)))

    def _process_samples(self, samples: Floats) -> Iterator[VadFrame]:
        for frame in self._run_first_pass(samples) if len(samples) else ():
            self._pending.append(frame)
            if frame.is_active:
                self._inactive_count = 0
            elif self._inactive_count is not None:
                self._inactive_count += 1
            if self._inactive_count is None:
                while len(self._pending) > _LEAD_FRAMES:
                    self._pending[0].inactive_lookahead = _LEAD_FRAMES
                    yield self._pending.pop(0)
            elif self._inactive_count > _MAX_GAP_FRAMES:
                self._inactive_count = None
                yield from self._release_event(len(self._pending) - _LEAD_FRAMES)
            elif len(self._pending) >= _MAX_EVENT_FRAMES:
                half = _MAX_EVENT_FRAMES // 2
                quietest = half + int(np.argmin([frame.rms for frame in self._pending[half:]]))
                yield from self._release_event(quietest)

    def _run_first_pass(self, samples: Floats) -> Iterator[VadFrame]:
        frames = _split_frames(samples)
        levels = frames.std(axis=1)
        self._levels = np.concatenate([self._levels[1 - _FLOOR_HISTORY_FRAMES :], levels])
        peaks = sliding_window_view(self._levels, _GAIN_HISTORY_FRAMES)[-len(levels) :].max(axis=1)
        smoothed = sliding_window_view(self._levels, _FLOOR_SMOOTHING_FRAMES).max(axis=1)
        floors = sliding_window_view(smoothed, len(smoothed) - len(levels) + 1).min(axis=1)
        limits = np.maximum(floors * 10 ** (_MIN_SNR_DB / 20), peaks * 10 ** (-_MAX_RANGE_DB / 20))
        probabilities = self._model.feed(frames * _compute_gains(peaks))
        is_active = (levels > limits) | (probabilities >= _MARGINAL_THRESHOLD)
        unpadded = np.split(samples, range(FRAME_SAMPLES, len(samples), FRAME_SAMPLES))
        columns = (array.tolist() for array in (probabilities, levels, is_active))
        return map(VadFrame, unpadded, *columns, strict=True)

    def _release_event(self, frame_count: int) -> list[VadFrame]:
        event, self._pending = self._pending[:frame_count], self._pending[frame_count:]
        if event:
            _run_second_pass(event)
        return event


def _run_second_pass(event: list[VadFrame]) -> None:
    """Raise the probabilities in ``event`` if the first pass missed speech in it."""
    first = np.array([frame.probability for frame in event])
    has_onset = _has_onset(first)
    is_detected = has_onset & (compute_running_max(first, _LATENCY_FRAMES) >= OFFSET_THRESHOLD)
    missed_count = (~is_detected & [frame.is_active for frame in event]).sum()
    is_marginal = first >= _MARGINAL_THRESHOLD
    if missed_count >= _MIN_MISSED_FRAMES and is_clear_speech(second := _run_pitch_shifted(event)):
        _raise_probabilities(event, second)
    elif not has_onset and is_marginal.any():
        tail = event[max(0, int(is_marginal.argmax()) - _MARGINAL_LEAD_FRAMES) :]
        second = compute_speech_probabilities(np.concatenate([frame.samples for frame in tail]))
        if _has_onset(second):
            _raise_probabilities(tail, second)


def _has_onset(probabilities: np.ndarray) -> bool:
    return bool((probabilities >= ONSET_THRESHOLD).sum() >= _MIN_ONSET_FRAMES)


def _run_pitch_shifted(frames: list[VadFrame]) -> np.ndarray:
    """Return each frame's speech probability, with the signal slowed down to lower its pitch."""
    signal = np.concatenate([frame.samples for frame in frames])
    slowed = soxr.resample(signal, SAMPLE_RATE, SAMPLE_RATE * _SLOWDOWN, "LQ")
    values = compute_speech_probabilities(slowed)
    return np.interp(np.arange(len(frames)) * _SLOWDOWN, np.arange(len(values)), values)


def _raise_probabilities(frames: list[VadFrame], probabilities: np.ndarray) -> None:
    for frame, probability in zip(frames, probabilities.tolist(), strict=True):
        frame.probability = max(frame.probability, probability)


def _split_frames(signal: Floats) -> Floats:
    """Return zero-mean frames of shape (frames, 512), padding the last."""
    frames = np.pad(signal, (0, -len(signal) % FRAME_SAMPLES), "edge").reshape(-1, FRAME_SAMPLES)
    means: np.ndarray = frames.mean(axis=1, keepdims=True)
    centered: Floats = frames - means
    return centered


def _compute_gains(peak_rms: Floats) -> Floats:
    """Return the gain of each frame, shape (frames, 1), from the highest RMS level near it."""
    gains = np.where(peak_rms > MIN_AUDIBLE_RMS, TARGET_PEAK_RMS / (peak_rms + 1e-9), 0)
    return gains.astype(np.float32)[:, None]


def _is_speech_at_peak(signal: Floats) -> bool:
    """Run the VAD on the loudest frames only, which decides most clips at a tenth of the cost."""
    frames = signal[: len(signal) // FRAME_SAMPLES * FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES)
    if len(frames) < 2 * _PRECHECK_FRAMES:
        return False
    start = max(0, int(frames[:, ::4].var(axis=1).argmax()) + 2 - _PRECHECK_FRAMES)
    frames = frames[start : start + _PRECHECK_FRAMES]
    if (rms := frames.std()) <= MIN_AUDIBLE_RMS:
        return False
    probabilities = SileroVad().feed((frames - frames.mean()) * (_PRECHECK_RMS / rms))
    return bool(probabilities.max() >= _PRECHECK_THRESHOLD)


def read_model_graph() -> bytes:
    path = get_package_directory("silero_vad") / "data" / "silero_vad_16k_sequence.onnx"
    return path.read_bytes()


@cache
def _load_session() -> Any:
    return open_session(read_model_graph())
