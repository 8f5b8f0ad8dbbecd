"""The VAD and the chunkers in ONNX operators.

Each function mirrors, and is documented at, the one of that name in ``audio.chunking`` or ``vad``.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from emocnn.audio import SAMPLE_RATE, chunking, vad
from emocnn.audio.chunking import HOP_SAMPLES, Chunker, NormalizingChunker, SpeechChunker
from emocnn.utils.onnx_builder import Symbol

_SENTINEL_FRAME = 2**30  # The position of a speech run that does not exist.


@dataclass(frozen=True)
class SymbolicChunk:
    """``is_speech`` and ``vad_logit`` have the shape (1,). A None logit skips the post-filter."""

    signal: Symbol
    is_speech: Symbol
    vad_logit: Symbol | None = None


# The chunk count, and a function that adds the nodes for the chunk at an index.
type Chunks = tuple[Symbol, Callable[[Symbol], SymbolicChunk]]


def split_signal(signal: Symbol, chunker: Chunker, max_samples: int) -> Chunks:
    """Return the chunks of ``signal``, each of at most ``max_samples``."""
    if isinstance(chunker, SpeechChunker):
        return _split_speech(signal, chunker)
    has_speech, signal = signal.length >= vad.MIN_SPEECH_SAMPLES, _pad_to_min_length(signal)
    has_speech &= _compute_speech_probabilities(signal).reduce("Max") >= vad.ONSET_THRESHOLD
    has_speech &= ~_is_tone(signal)
    if isinstance(chunker, NormalizingChunker):
        signal = _normalize_level(_trim_silence(signal, chunker), chunker)
    chunk_count = (signal.length + (max_samples - 1)) // max_samples

    def get_chunk(index: Symbol) -> SymbolicChunk:
        start, stop = (bound * signal.length // chunk_count for bound in (index, index + 1))
        return SymbolicChunk(signal[start:stop], has_speech)

    return chunk_count * has_speech.to_int(), get_chunk


def _split_speech(signal: Symbol, chunker: SpeechChunker) -> Chunks:
    signal = _remove_digital_silence(signal)
    is_long_enough, signal = signal.length >= chunking.MIN_CHUNK_SAMPLES, _pad_to_min_length(signal)
    probabilities = _compute_speech_probabilities(signal)
    is_speech = _find_speech_frames(probabilities)
    power = _compute_band_powers(signal)
    smoothed = _compute_moving_mean(power, chunking.SMOOTHING_HOPS)
    frame_indices = power.length.to_range() // chunking.HOPS_PER_FRAME
    thresholds = _compute_thresholds(power, smoothed, is_speech, frame_indices, chunker.trim_db)
    ratios = (smoothed / thresholds).reduce("Max", 1).reshape(-1)
    is_loud = (ratios >= 1.0) & ((power - thresholds).reduce("Max", 1).reshape(-1) >= 0.0)
    starts, stops = _find_runs(~(is_loud := is_loud & is_speech[frame_indices]))
    is_gap = (starts > 0) & (stops < power.length) & (stops - starts <= chunking.MAX_GAP_HOPS)
    is_loud |= _fill_runs(starts, stops, is_gap, power.length)
    kept = _compute_running_max(is_loud.to_float(), 1).find_nonzero()
    pauses = (kept - kept.pad(1, 0)[:-1] - 1).to_float()
    max_hop_count = round(chunker.max_chunk_seconds * SAMPLE_RATE / HOP_SAMPLES)
    bounds = _bisect_hops(pauses + (ratios[kept] + 1.0).apply("Reciprocal"), max_hop_count)

    def get_chunk(index: Symbol) -> SymbolicChunk:
        indices = kept[bounds[index] : bounds[index + 1]]
        speech = signal[(indices.reshape(-1, 1) * HOP_SAMPLES + np.arange(HOP_SAMPLES)).reshape(-1)]
        is_valid = (speech.length >= chunking.MIN_CHUNK_SAMPLES) & ~_is_tone(speech)
        logit = _compute_vad_logit(probabilities[frame_indices[indices].apply("Unique")])
        return SymbolicChunk(_normalize_level(speech, chunker), is_valid, logit)

    return (bounds.length - 1) * (is_long_enough & (kept.length > 0)).to_int(), get_chunk


def _trim_silence(signal: Symbol, chunker: NormalizingChunker) -> Symbol:
    """Mirror ``TrimChunker``, of format 1."""
    centered = (signal - _compute_median(signal[::16])).reshape(-1, 1)
    band = _compute_moving_mean(centered, 4) - _compute_moving_mean(centered, 64)
    envelope = _compute_moving_mean(band * band, 800).reshape(-1)
    is_active = envelope >= envelope.reduce("Max") * 10 ** (-chunker.trim_db / 10)
    signal = _slice_to_mask(signal, is_active)
    return _slice_to_mask(signal, ~signal[1:].equals(signal[:-1]))


def _slice_to_mask(signal: Symbol, mask: Symbol) -> Symbol:
    """Return the samples from the first true value of ``mask`` to the last, or all without one."""
    find_peak = partial(mask.to_float().pad(0, 1, -1.0).apply, "ArgMax")
    return signal[find_peak() : find_peak(select_last_index=1) + 1]


def _normalize_level(signal: Symbol, chunker: NormalizingChunker) -> Symbol:
    level, rms = 10 ** (chunker.level_dbfs / 20), signal.compute_variance().apply("Sqrt")
    speech = _pad_to_min_length(signal.subtract_mean() / rms.at_least(1e-12) * level)
    noise = chunking.generate_floor_noise() * np.float32(level * 10 ** (-chunker.floor_db / 20))
    return speech + signal.builder.apply("Gather", noise, speech.length.to_range() % len(noise))


def _pad_to_min_length(signal: Symbol) -> Symbol:
    return signal.pad(0, signal.length.at_least(chunking.MIN_CHUNK_SAMPLES) - signal.length)


def _remove_digital_silence(signal: Symbol) -> Symbol:
    starts, stops = _find_runs(signal[1:].equals(signal[:-1]))
    is_outer = starts.equals(0) | stops.equals(signal.length - 1)
    is_silence = is_outer | (stops - starts >= chunking.MIN_DIGITAL_SILENCE_SAMPLES)
    return signal[(~_fill_runs(starts, stops + 1, is_silence, signal.length)).find_nonzero()]


def _compute_speech_probabilities(signal: Symbol) -> Symbol:
    size, context_size = vad.FRAME_SAMPLES, vad.CONTEXT_SAMPLES
    frames = signal.pad(0, signal.length * -1 % size, mode="edge").reshape(-1, size)
    levels = frames.compute_variance(1).apply("Sqrt")
    peaks = _compute_running_max(levels, vad.GAIN_RADIUS_FRAMES).reshape(-1, 1)
    is_audible = (peaks > vad.MIN_AUDIBLE_RMS).to_float()
    scaled = frames.subtract_mean(1) * is_audible * vad.TARGET_PEAK_RMS / (peaks + 1e-9)
    windows = scaled.reshape(-1).pad(context_size, 0).split_frames(context_size + size, size)
    graph, state = onnx.load_from_string(vad.read_model_graph()).graph, np.zeros((1, 1, 128))
    output = signal.builder.inline_graph(
        graph, graph.output[0].name, input=windows, h=state, c=state
    )
    return output * is_audible.reshape(-1)


def _find_speech_frames(probabilities: Symbol) -> Symbol:
    starts, stops = _find_runs(probabilities >= vad.OFFSET_THRESHOLD)
    is_peak = probabilities >= probabilities.reduce("Max") * chunking.MIN_RELATIVE_PROBABILITY
    peak_counts = is_peak.to_int().pad(1, 0).apply("CumSum", 0)
    indices = (peak_counts[stops] > peak_counts[starts]).find_nonzero()
    starts, stops = starts[indices], stops[indices]
    is_long = stops - starts > chunking.MAX_TRANSIENT_FRAMES
    gaps = starts.pad(0, 1, _SENTINEL_FRAME) - stops.pad(1, 0, -_SENTINEL_FRAME)
    is_near = gaps <= chunking.NEIGHBORHOOD_FRAMES
    is_kept = is_long | is_near[:-1] | is_near[1:] | is_long.find_nonzero().length.equals(0)
    starts = (starts - chunking.ONSET_FRAMES).at_least(0)
    stops = (stops + chunking.HANGOVER_FRAMES).at_most(probabilities.length)
    return _fill_runs(starts, stops, is_kept, probabilities.length)


def _compute_band_powers(signal: Symbol) -> Symbol:
    padded = signal.subtract_mean().pad(HOP_SAMPLES // 2, HOP_SAMPLES // 2, mode="edge")
    frames = padded.split_frames(2 * HOP_SAMPLES, HOP_SAMPLES)
    edges = np.array(chunking.BAND_EDGES_HZ) * 2 * HOP_SAMPLES // SAMPLE_RATE
    bins = np.arange(HOP_SAMPLES + 1)[:, None]
    filters: np.ndarray = ((edges[:-1] <= bins) & (bins < edges[1:])).astype(np.float32)
    return frames.compute_power_spectra(chunking.STFT_WINDOW) @ filters


def _compute_thresholds(
    power: Symbol, smoothed: Symbol, is_speech: Symbol, frame_indices: Symbol, trim_db: float
) -> Symbol:
    """Return (hops, bands) powers. ``frame_indices`` has the VAD frame of each hop."""
    hop_indices = (is_speech.length * chunking.HOPS_PER_FRAME).to_range() % power.length
    frames = smoothed.reduce("Sum", 1)[hop_indices].reshape(-1, chunking.HOPS_PER_FRAME)
    # The leading zero keeps the input of the pooling nonempty. Non-speech hops are dropped anyway.
    speech = frames.reduce("Max", 1).reshape(-1)[is_speech.find_nonzero()].pad(1, 0)
    ranks = is_speech.to_int().apply("CumSum", 0)[frame_indices]
    loudest = _compute_running_max(speech, chunking.NEIGHBORHOOD_FRAMES)[ranks].reshape(-1, 1)
    edge, peaks = chunking.FLOOR_HOPS // 2, smoothed.reduce("Max")
    means = _compute_moving_mean(power, chunking.FLOOR_HOPS)[edge:-edge]
    floor = means.pad(0, 1, peaks.reduce("Max", 1).reshape(), rank=2).reduce("Min")
    floor = floor * 10 ** (chunking.NOISE_MARGIN_DB / 10) + 1e-20
    floor *= ((peaks / floor).reduce("Max", 1) * 10 ** (-chunking.MIN_RANGE_DB / 10)).at_most(1.0)
    thresholds = floor.at_least(loudest * 10 ** (-trim_db / 10)) + 1e-20
    # The end of a speech run is its start in reversed time.
    is_speech, reverse = is_speech[frame_indices], (power.length.to_range() + 1) * -1
    at_stops = _compute_onset_thresholds(smoothed[reverse], is_speech[reverse])[reverse]
    return thresholds.at_least(_compute_onset_thresholds(smoothed, is_speech)).at_least(at_stops)


def _compute_onset_thresholds(smoothed: Symbol, is_speech: Symbol) -> Symbol:
    """Return (hops, bands) powers that, at the start of each speech run, exceed the prior noise."""
    width, builder = chunking.OUTSIDE_HOPS, smoothed.builder
    # Hop 0 keeps the tensors nonempty. Only padding precedes it, so its level is discarded.
    starts = ((is_speech[1:] & ~is_speech[:-1]).find_nonzero() + 1).pad(1, 0)
    outside = smoothed.pad(width, 0, np.inf, rank=2)[starts.reshape(-1, 1) + np.arange(width)]
    ordered, _ = builder.add_top_k(outside, [width], axis=1, largest=0)
    medians = ordered.apply("GatherND", (starts.at_most(width) // 2).reshape(-1, 1), batch_dims=1)
    levels = medians[1:].pad(1, 0, rank=2) * 10 ** (chunking.NOISE_MARGIN_DB / 10)
    impulses = (smoothed * 0.0).apply("ScatterND", starts.reshape(-1, 1), levels)
    return _pool_rows("MaxPool", impulses, chunking.EDGE_HOPS - 1, 0)


def _bisect_hops(scores: Symbol, max_count: int) -> Symbol:
    """Return the indices in ``scores`` at which chunks start, followed by its length."""

    def split_longest(_: Symbol, bounds: Symbol) -> Symbol:
        index = (bounds[1:] - bounds[:-1]).to_float().apply("ArgMax") + 1
        start, stop = bounds[index - 1], bounds[index]
        margin = ((stop - start) // 8).at_least(max_count // 3)
        split = start + margin + scores[start + margin : stop - margin].apply("ArgMax")
        return bounds[:index].concat(split, bounds[index:])

    def is_too_long(_: Symbol, bounds: Symbol) -> Symbol:
        return (bounds[1:] - bounds[:-1]).reduce("Max") > max_count

    bounds = scores.length.pad(1, 0)
    return scores.builder.add_loop(split_longest, is_too_long, bounds, TensorProto.INT64)


def _compute_vad_logit(probabilities: Symbol) -> Symbol:
    count = probabilities.length.at_most(chunking.LOGIT_FRAMES)
    probability = probabilities.builder.add_top_k(probabilities, count)[0].reduce("Mean")
    return ((probability + 1e-3) / (probability * -1.0 + 1.001)).apply("Log")


def _is_tone(signal: Symbol) -> Symbol:
    size, builder = len(vad.TONE_WINDOW), signal.builder
    frames = _pad_to_min_length(signal).split_frames(size, size)
    powers = frames.compute_variance(1).reshape(-1)
    loud = (powers >= powers.reduce("Max") * vad.MIN_LOUD_POWER_RATIO).find_nonzero()
    count = loud.length.at_least(3).at_most(vad.TONE_FRAMES).at_most(powers.length)
    step = (loud.length - 1).at_least(0) // vad.TONE_FRAMES + 1
    frames = frames[loud[::step].concat(builder.add_top_k(powers, count)[1])].subtract_mean(1)
    spectra = frames.compute_power_spectra(vad.TONE_WINDOW).apply("Sqrt")
    spectra /= spectra.reduce("L2", 1) + 1e-20
    similarities = (spectra * _compute_median(spectra)).reduce("Sum", 1)
    others, _ = builder.add_top_k(spectra, [size // 2 + 1 - vad.PURE_TONE_BINS], largest=0)
    is_pure = others.reduce("SumSquare", 1) < vad.MAX_PURE_TONE_RESIDUAL
    is_tonal = (similarities > vad.MIN_STATIONARY_SIMILARITY) | is_pure
    return is_tonal.to_float().reshape(-1).reduce("Mean") > 0.7


def _compute_median(values: Symbol) -> Symbol:
    ordered, _ = values.builder.add_top_k(values, values.length, axis=0)
    return (ordered[(values.length - 1) // 2] + ordered[values.length // 2]) / 2.0


def _find_runs(mask: Symbol) -> tuple[Symbol, Symbol]:
    padded = mask.to_float().pad(1, 1)
    return (padded[1:] > padded[:-1]).find_nonzero(), (padded[1:] < padded[:-1]).find_nonzero()


def _fill_runs(starts: Symbol, stops: Symbol, is_selected: Symbol, length: Symbol) -> Symbol:
    """Return a mask of ``length`` that is true within the selected runs, which may overlap."""
    zero, weights = numpy_helper.from_array(np.zeros(1, np.float32)), is_selected.to_float()
    changes = (length + 1).apply("ConstantOfShape", value=zero)
    updates = starts.concat(stops), weights.concat(weights * -1.0)
    return changes.apply("ScatterElements", *updates, reduction="add").apply("CumSum", 0)[:-1] > 0.0


def _compute_running_max(values: Symbol, radius: int) -> Symbol:
    return _pool_rows("MaxPool", values.reshape(-1, 1), radius, radius).reshape(-1)


def _compute_moving_mean(rows: Symbol, width: int) -> Symbol:
    return _pool_rows("AveragePool", rows, width // 2, (width - 1) // 2)


def _pool_rows(operator: str, rows: Symbol, before: int, after: int) -> Symbol:
    """Pool each row with ``before`` previous and ``after`` following rows, zero-padded."""
    channels = rows.pad(before, after, rank=2).apply("Transpose").apply("Unsqueeze", [0])
    return channels.apply(operator, kernel_shape=[before + 1 + after])[0].apply("Transpose")
