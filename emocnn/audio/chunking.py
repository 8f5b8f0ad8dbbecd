"""Splitting a clip into the chunks of speech that a model reads, in training and inference."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cache
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from emocnn.audio import SAMPLE_RATE, vad
from emocnn.audio.pcm import compute_rms
from emocnn.utils.tensors import Floats, Ints, Mask

HOP_SAMPLES = 128  # Speech is kept or dropped in hops of 8 ms.

HOPS_PER_FRAME = vad.FRAME_SAMPLES // HOP_SAMPLES
STFT_WINDOW = np.hanning(2 * HOP_SAMPLES).astype(np.float32)
BAND_EDGES_HZ = (190, 500, 1000, 1750, 3500, 7000)
SMOOTHING_HOPS, FLOOR_HOPS, EDGE_HOPS, OUTSIDE_HOPS = 7, 15, 36, 20
MAX_GAP_HOPS = 16  # A gap up to this long is part of a word, and is kept.
ONSET_FRAMES, HANGOVER_FRAMES, NEIGHBORHOOD_FRAMES, LOGIT_FRAMES = 8, 4, 100, 6
MIN_RELATIVE_PROBABILITY, MAX_TRANSIENT_FRAMES = 0.6, 8
NOISE_MARGIN_DB, MIN_RANGE_DB = 5.0, 9.0
MIN_DIGITAL_SILENCE_SAMPLES, MIN_CHUNK_SAMPLES = 320, SAMPLE_RATE // 10
_MAX_BLOCK_SAMPLES = 60 * SAMPLE_RATE  # Longer clips are processed in blocks to bound memory.

# The keys in checkpoints and ONNX metadata, where they differ from the field names.
_STORED_KEYS = {
    "sample_rate": "rate",
    "shrinkage_seconds": "enough_seconds",
    "max_chunk_seconds": "window_seconds",
}


@dataclass(frozen=True, eq=False)
class Chunk:
    """The input of feature extraction.

    Attributes:
        clip_offsets: The sample index in the clip of each hop of ``signal``.
        vad_logit: The log-odds of speech in its most probable 0.2 s. None skips the post-filter.
    """

    signal: Floats
    clip_offsets: Ints
    vad_logit: float | None = None

    @property
    def duration_seconds(self) -> float:
        return len(self.signal) / SAMPLE_RATE

    def to_clip_time(self, seconds: float) -> float:
        """Convert a time in the chunk to a time in the clip."""
        hop, offset = divmod(min(round(seconds * SAMPLE_RATE), len(self.signal) - 1), HOP_SAMPLES)
        return float(self.clip_offsets[min(hop, len(self.clip_offsets) - 1)] + offset) / SAMPLE_RATE


@dataclass(frozen=True)
class Chunker:
    """A chunking strategy. Logits of less speech than ``shrinkage_seconds`` shrink toward zero."""

    kind: ClassVar[str]
    description: ClassVar[str]
    is_normalized: ClassVar[bool] = False
    sample_rate: int = SAMPLE_RATE
    shrinkage_seconds: float = 0.0

    def split_signal(self, signal: Floats) -> list[Chunk]:
        raise NotImplementedError

    def to_settings(self) -> dict[str, Any]:
        """Return the JSON settings that ``restore_chunker`` reads."""
        fields = {_STORED_KEYS.get(name, name): value for name, value in asdict(self).items()}
        return {"kind": self.kind, **fields}


@dataclass(frozen=True)
class WholeClipChunker(Chunker):
    """Returns the unmodified clip as one chunk."""

    kind: ClassVar[str] = "none"
    description: ClassVar[str] = "unprocessed"

    def split_signal(self, signal: Floats) -> list[Chunk]:
        vad_input = signal
        if self.sample_rate != SAMPLE_RATE:
            vad_input = soxr.resample(signal, self.sample_rate, SAMPLE_RATE)
        offsets = np.arange(0, len(signal), HOP_SAMPLES)
        return [Chunk(signal, offsets)] if vad.has_speech(vad_input) else []


@dataclass(frozen=True)
class NormalizingChunker(Chunker):
    """The base of strategies that trim pauses and normalize the level.

    Attributes:
        trim_db: Audio this far below the loudest nearby speech is a pause.
        level_dbfs: The RMS level of every chunk.
        floor_db: Fixed noise this far below that level masks codecs, bit depth and digital silence.
    """

    is_normalized: ClassVar[bool] = True
    trim_db: float = 25.0
    level_dbfs: float = -26.0
    floor_db: float = 40.0

    def normalize_level(self, signal: Floats) -> Floats:
        """Remove the DC offset, scale to ``level_dbfs``, pad to 0.1 s and add the noise floor."""
        level, speech = 10 ** (self.level_dbfs / 20), signal - signal.mean()
        speech *= level / max(compute_rms(speech), 1e-12)
        speech = np.pad(speech, (0, max(0, MIN_CHUNK_SAMPLES - len(speech))))
        noise = np.resize(generate_floor_noise(), len(speech))
        return np.asarray(speech + noise * np.float32(level * 10 ** (-self.floor_db / 20)))


@dataclass(frozen=True)
class SpeechChunker(NormalizingChunker):
    """Drops pauses and non-speech, and splits the speech at its longest pauses."""

    kind: ClassVar[str] = "speech"
    description: ClassVar[str] = "speech only, in RMS-normalized chunks"
    shrinkage_seconds: float = 1.2
    trim_db: float = 40.0
    max_chunk_seconds: float = 3.0

    def split_signal(self, signal: Floats) -> list[Chunk]:
        block_count = -(-len(signal) // _MAX_BLOCK_SAMPLES)
        return [
            replace(chunk, clip_offsets=chunk.clip_offsets + start)
            for start, stop in pairwise(np.linspace(0, len(signal), block_count + 1).astype(int))
            for chunk in self._split_block(signal[start:stop])
        ]

    def _split_block(self, signal: Floats) -> Iterator[Chunk]:
        signal, offsets = _remove_digital_silence(signal)
        if len(signal) < MIN_CHUNK_SAMPLES:
            return
        probabilities = vad.compute_speech_probabilities(signal)
        if not (is_speech := _find_speech_frames(probabilities)).any():
            return
        power = _compute_band_powers(signal)
        smoothed = compute_moving_mean(power, SMOOTHING_HOPS)
        thresholds = self._compute_thresholds(power, smoothed, is_speech)
        # The smoothed power detects a sound, and each hop's own power locates its edges.
        ratios = (smoothed / thresholds).max(axis=1)
        is_loud = (ratios >= 1) & (power >= thresholds).any(axis=1)
        is_loud &= np.repeat(is_speech, HOPS_PER_FRAME)[: len(power)]
        for start, stop in _find_runs(~is_loud):
            is_loud[start:stop] = start > 0 and stop < len(power) and stop - start <= MAX_GAP_HOPS
        kept = np.flatnonzero(vad.compute_running_max(is_loud, 1))
        # Split after the longest pause, and break ties by the lowest power.
        split_scores = np.diff(kept, prepend=0) - 1 + 1 / (1 + ratios[kept])
        hops = signal[: len(power) * HOP_SAMPLES].reshape(-1, HOP_SAMPLES)
        max_hop_count = round(self.max_chunk_seconds * SAMPLE_RATE / HOP_SAMPLES)
        for indices in _bisect_hops(kept, split_scores, max_hop_count):
            speech = hops[indices].ravel()
            if len(speech) >= MIN_CHUNK_SAMPLES and not vad.is_tone(speech):
                logit = _compute_vad_logit(probabilities[np.unique(indices // HOPS_PER_FRAME)])
                yield Chunk(self.normalize_level(speech), offsets[indices], logit)

    def _compute_thresholds(self, power: Floats, smoothed: Floats, is_speech: Mask) -> Floats:
        """Return (hops, bands) powers: ``trim_db`` below nearby speech, but above the noise.

        Rumble and hiss each mask a few bands, and soft speech still shows in the others.
        """
        frames = np.resize(smoothed.sum(axis=1), (len(is_speech), HOPS_PER_FRAME)).max(axis=1)
        loudest = np.full(len(is_speech), frames.max())
        # Distance is counted in speech frames, so that pauses do not affect it.
        loudest[is_speech] = vad.compute_running_max(frames[is_speech], NEIGHBORHOOD_FRAMES)
        loudest = np.repeat(loudest, HOPS_PER_FRAME)[: len(power), None]
        edge, peaks = FLOOR_HOPS // 2, smoothed.max(axis=0)
        means = compute_moving_mean(power, FLOOR_HOPS)[edge:-edge]
        floor = means.min(axis=0, initial=peaks.max()) * 10 ** (NOISE_MARGIN_DB / 10) + 1e-20
        # In a clip without a pause, the estimated floor is speech too.
        floor *= min(1, (peaks / floor).max() * 10 ** (-MIN_RANGE_DB / 10))
        thresholds = np.maximum(floor, loudest * 10 ** (-self.trim_db / 10)) + 1e-20
        return np.asarray(np.maximum(thresholds, _compute_edge_thresholds(smoothed, is_speech)))


def chunk_speech(signal: Floats, chunker: Chunker) -> list[Chunk]:
    """Return the chunks of a mono ``signal`` at ``chunker.sample_rate``; none without speech."""
    return chunker.split_signal(signal)


def restore_chunker(
    settings: Mapping[str, Any], extra_types: Iterable[type[Chunker]] = ()
) -> Chunker:
    """Invert ``Chunker.to_settings``. An unknown kind raises KeyError, an unknown key TypeError."""
    known_types: list[type[Chunker]] = [WholeClipChunker, SpeechChunker, *extra_types]
    types = {cls.kind: cls for cls in known_types}
    field_names = {key: name for name, key in _STORED_KEYS.items()}
    fields = {field_names.get(key, key): value for key, value in settings.items()}
    return types[fields.pop("kind")](**fields)


def compute_moving_mean(values: NDArray[np.floating], width: int) -> Floats:
    """Return the centered mean over ``width`` rows of ``values``, zero-padded at both ends."""
    sums = np.zeros((len(values) + width, *values.shape[1:]))
    sums[width // 2 + 1 : width // 2 + 1 + len(values)] = values
    np.cumsum(sums, axis=0, out=sums)
    return (sums[width:] - sums[:-width]).astype(np.float32) / np.float32(width)


def _find_runs(mask: Mask) -> Ints:
    """Return the start and stop index of each run of true values, with shape (runs, 2)."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def _remove_digital_silence(signal: Floats) -> tuple[Floats, Ints]:
    """Return the remaining samples, and the original index of each of their hops."""
    runs = _find_runs(signal[1:] == signal[:-1])
    is_kept = np.ones(len(signal), dtype=bool)
    is_outer = (runs[:, 0] == 0) | (runs[:, 1] == len(signal) - 1)
    for start, stop in runs[is_outer | (runs[:, 1] - runs[:, 0] >= MIN_DIGITAL_SILENCE_SAMPLES)]:
        is_kept[start : stop + 1] = False
    return signal[is_kept], np.flatnonzero(is_kept)[::HOP_SAMPLES]


def _find_speech_frames(probabilities: Floats) -> Mask:
    """Return the mask of the VAD's speech runs, padded for its latency."""
    runs = _find_runs(probabilities >= vad.OFFSET_THRESHOLD)
    # Next to clear speech, a run with a much lower probability is music or noise.
    min_peak = MIN_RELATIVE_PROBABILITY * probabilities.max()
    runs = runs[[probabilities[start:stop].max() >= min_peak for start, stop in runs]]
    # A short run far from all speech is a false positive, such as a knock or a first note.
    if not (is_short := runs[:, 1] - runs[:, 0] <= MAX_TRANSIENT_FRAMES).all():
        is_near = np.r_[False, runs[1:, 0] - runs[:-1, 1] <= NEIGHBORHOOD_FRAMES, False]
        runs = runs[~is_short | is_near[:-1] | is_near[1:]]
    is_speech = np.zeros(len(probabilities), dtype=bool)
    for start, stop in runs:
        is_speech[max(0, start - ONSET_FRAMES) : stop + HANGOVER_FRAMES] = True
    return is_speech


def _compute_edge_thresholds(smoothed: Floats, is_speech: Mask) -> Floats:
    """Return (hops, bands) powers that, at each end of a speech run, exceed the adjacent noise.

    Noise is not stationary, so that of one pause may be well above the clip's floor.
    """
    thresholds = np.zeros_like(smoothed)
    for start, stop in (_find_runs(is_speech) * HOPS_PER_FRAME).tolist():
        stop = min(stop, len(smoothed))
        for inside, outside in (
            (slice(start, start + EDGE_HOPS), smoothed[max(0, start - OUTSIDE_HOPS) : start]),
            (slice(max(0, stop - EDGE_HOPS), stop), smoothed[stop : stop + OUTSIDE_HOPS]),
        ):
            if len(outside):
                level = np.sort(outside, axis=0)[len(outside) // 2] * 10 ** (NOISE_MARGIN_DB / 10)
                edge: np.ndarray = thresholds[inside]
                np.maximum(edge, level, out=edge)
    return thresholds


def _compute_vad_logit(probabilities: Floats) -> float:
    probability = float(np.sort(probabilities)[-LOGIT_FRAMES:].mean())
    return float(np.log((probability + 1e-3) / (1 - probability + 1e-3)))


def _bisect_hops(indices: Ints, scores: Floats, max_count: int) -> Iterator[Ints]:
    """Split at the highest score until each part has from a third of ``max_count`` to all of it."""
    if len(indices) <= max_count:
        yield indices
        return
    margin = max(max_count // 3, len(indices) // 8)
    split = margin + int(scores[margin:-margin].argmax())
    yield from _bisect_hops(indices[:split], scores[:split], max_count)
    yield from _bisect_hops(indices[split:], scores[split:], max_count)


def _compute_band_powers(signal: Floats) -> Floats:
    """Return the power spectrogram summed into bands, with shape (hops, bands)."""
    padded = np.pad(signal - signal.mean(), HOP_SAMPLES // 2, "edge")
    stft = np.fft.rfft(sliding_window_view(padded, 2 * HOP_SAMPLES)[::HOP_SAMPLES] * STFT_WINDOW)
    bins = np.array(BAND_EDGES_HZ) * 2 * HOP_SAMPLES // SAMPLE_RATE
    return np.asarray(np.add.reduceat(stft.real**2 + stft.imag**2, bins, axis=1)[:, :-1])


@cache
def generate_floor_noise() -> Floats:
    # RandomState, because numpy guarantees that its stream never changes.
    return np.random.RandomState(0).standard_normal(2 * SAMPLE_RATE).astype(np.float32)
