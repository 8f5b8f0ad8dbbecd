"""Occlusion: the drop in a label's log-odds when one feature or time segment is removed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import soxr

from emocnn.audio import SAMPLE_RATE
from emocnn.checkpoint.format import Checkpoint
from emocnn.data.types import ClipResult
from emocnn.explain.counterfactuals import MIN_EFFECT, Reason, find_reasons
from emocnn.features import is09
from emocnn.features.extraction import ChunkFeatures, get_durations
from emocnn.inference.backend import Backend
from emocnn.inference.results import ClipLogits, Postprocessor, Prediction
from emocnn.utils.tensors import Floats

_SEGMENT_SECONDS = 0.24
_MAX_EDITED_SECONDS = 6  # Each edit costs a forward pass, so longer speech is subsampled.
_MIN_RELATIVE_EFFECT, _MIN_SEGMENT_EFFECT, _MAX_GAP_SECONDS = 1 / 3, 0.02, 0.1  # For a moment.
_FUNCTIONALS = list(is09.FUNCTIONALS)
# The functionals of a contour that can be changed almost independently of each other.
_EDITABLE = _MEAN, _SLOPE, _ = list(map(_FUNCTIONALS.index, ("amean", "linregc1", "stddev")))


@dataclass(frozen=True)
class Factor:
    """One IS09 feature. ``effect`` is in log-odds, and positive if it supports the label."""

    index: int
    words: str
    effect: float = 0.0


@dataclass(frozen=True)
class SegmentAttribution:
    """A segment of the recording in seconds, its frames in one chunk, and its effect."""

    start: float
    end: float
    chunk_index: int
    frames: range
    effect: float = 0.0


@dataclass(frozen=True)
class Moment:
    """Adjacent segments that support the label, and the sum of their effects."""

    start: float
    end: float
    effect: float


@dataclass(frozen=True, eq=False)
class Explanation:
    """The attributions of one prediction. Each list is in descending order of effect.

    Attributes:
        balanced: The prediction under a uniform prior.
        prior_effect: The prior's contribution to the label's log-odds.
        factors: Only for a model of IS09 features.
        segments: Only for a model that reads frames.
        attention_mask: The attention network's (10, 8, 6) mask, averaged over the chunks.
        signal: The clip at 16 kHz. It begins at ``prediction.start`` in the recording.
    """

    prediction: Prediction
    balanced: Prediction
    prior_effect: float
    reasons: list[Reason]
    factors: list[Factor]
    segments: list[SegmentAttribution]
    attention_mask: Floats | None
    signal: Floats

    @property
    def is_prior_relevant(self) -> bool:
        return abs(self.prior_effect) > MIN_EFFECT or self.balanced.label != self.prediction.label

    @property
    def prior_description(self) -> str:
        verb = "favours" if self.prior_effect > 0 else "disfavours"
        return f"The everyday prior {verb} {self.prediction.label}"

    @property
    def moments(self) -> list[Moment]:
        """The merged segments with a large positive effect."""
        max_effect = self.segments[0].effect if self.segments else 0
        threshold = max(_MIN_RELATIVE_EFFECT * max_effect, _MIN_SEGMENT_EFFECT)
        moments: list[Moment] = []
        for segment in sorted(self.segments, key=lambda segment: segment.start):
            if segment.effect < threshold:
                continue
            if moments and segment.start - moments[-1].end < _MAX_GAP_SECONDS:
                last = moments.pop()
                moments.append(Moment(last.start, segment.end, last.effect + segment.effect))
            else:
                moments.append(Moment(segment.start, segment.end, segment.effect))
        return sorted(moments, key=lambda moment: -moment.effect)

    def strongest(self, count: int, *, against: bool = False) -> list[Factor]:
        """Return up to ``count`` factors that most support the label, or most oppose it."""
        ranked = self.factors[::-1] if against else self.factors
        return [factor for factor in ranked[:count] if factor.effect * (-1) ** against > 0]

    @property
    def grid(self) -> Floats:
        """The effects by (static or delta, descriptor, functional); NaN where not measured."""
        effects = np.full(is09.FEATURE_COUNT, np.nan, np.float32)
        effects[[factor.index for factor in self.factors]] = [f.effect for f in self.factors]
        return effects.reshape(is09.GRID_SHAPE)


class _Attributor:
    """Measures the drop in the label's log-odds when the inputs of some chunks change."""

    def __init__(
        self, backend: Backend, postprocessor: Postprocessor, chunks: Sequence[ChunkFeatures]
    ) -> None:
        self._backend, self._postprocessor, self._chunks = backend, postprocessor, chunks
        self.inputs = backend.get_inputs(chunks)
        self._chunk_logits = backend.compute_logits(self.inputs)
        self.logits = backend.pool_logits(self._chunk_logits, chunks)
        self.label_index = int(postprocessor.compute_outputs(self.logits).argmax())
        self.log_odds = _compute_log_odds(postprocessor, self.logits, self.label_index)

    def rank_by_occlusion[T: (Factor, SegmentAttribution)](self, items: Iterator[T]) -> list[T]:
        """Return ``items`` with their effects, in descending order."""
        ranked = []
        for item in items:
            inputs = occlude_inputs(self._backend.checkpoint, self.inputs, [item])
            indices = list(range(len(inputs))) if isinstance(item, Factor) else [item.chunk_index]
            effect = self._compute_drop(indices, [inputs[index] for index in indices])
            ranked.append(replace(item, effect=effect))
        return sorted(ranked, key=lambda item: -item.effect)

    def find_reasons(self) -> list[Reason]:
        backend, durations = self._backend, get_durations(self._chunks)
        feature_set, uses_frames = backend.feature_set, backend.uses_frames
        head, sample_rate = backend.checkpoint.head, backend.checkpoint.chunker.sample_rate
        group_count = np.clip(round(_MAX_EDITED_SECONDS / durations.mean()), 1, len(durations))
        groups = np.array_split(np.arange(len(durations)), group_count)
        indices = [int(group[durations[group].argmax()]) for group in groups]

        def compute_drop(signals: list[Floats]) -> float:
            # The edited signals are not chunked again, which would also move their boundaries.
            signals = [soxr.resample(signal, SAMPLE_RATE, sample_rate) for signal in signals]
            features = feature_set.compute_features(signals, with_frames=uses_frames)
            inputs = [item.frames if uses_frames else item.values for item in features]
            weight = float(durations.sum() / durations[indices].sum())
            return self._compute_drop(indices, inputs, weight)

        chunks = [self._chunks[index].chunk for index in indices]
        signals = [soxr.resample(chunk.signal, sample_rate, SAMPLE_RATE) for chunk in chunks]
        label = self._postprocessor.output_names[self.label_index]
        is_neutral = head.names.index(label) == head.neutral_index
        return find_reasons(signals, compute_drop, is_neutral=is_neutral)

    def _compute_drop(
        self, indices: list[int], inputs: Sequence[np.ndarray], weight: float = 1
    ) -> float:
        """Replace the inputs at ``indices``; ``weight`` extrapolates to the other chunks."""
        logits = self._chunk_logits.copy()
        logits[indices] += weight * (self._backend.compute_logits(inputs) - logits[indices])
        pooled = self._backend.pool_logits(logits, self._chunks)
        return self.log_odds - _compute_log_odds(self._postprocessor, pooled, self.label_index)


def explain_clip(
    backend: Backend,
    postprocessor: Postprocessor,
    balanced_postprocessor: Postprocessor,
    result: ClipResult[Any],
    signal: Floats,
    chunks: Sequence[ChunkFeatures],
) -> Explanation:
    """Explain the clip of ``result``, from its ``signal`` at the chunker's rate and its chunks."""
    attributor = _Attributor(backend, postprocessor, chunks)
    logits, inputs, checkpoint = attributor.logits, attributor.inputs, backend.checkpoint
    result = replace(result, value=ClipLogits(logits))
    offset_seconds = result.clip.segment.start or 0
    balanced_log_odds = _compute_log_odds(balanced_postprocessor, logits, attributor.label_index)
    return Explanation(
        prediction=postprocessor.to_prediction(result),
        balanced=balanced_postprocessor.to_prediction(result),
        prior_effect=attributor.log_odds - balanced_log_odds,
        reasons=attributor.find_reasons(),
        factors=attributor.rank_by_occlusion(_iter_factors(backend, inputs)),
        segments=attributor.rank_by_occlusion(_iter_segments(backend, chunks, offset_seconds)),
        attention_mask=_compute_attention_mask(checkpoint, inputs),
        signal=np.asarray(soxr.resample(signal, checkpoint.chunker.sample_rate, SAMPLE_RATE)),
    )


def occlude_inputs(
    checkpoint: Checkpoint,
    inputs: Sequence[np.ndarray],
    attributions: Sequence[Factor | SegmentAttribution],
) -> list[np.ndarray]:
    """Return each chunk's input, with factors reset to training values and segments removed."""
    centers, scales = _get_training_statistics(checkpoint)
    outputs = []
    for chunk_index, original in enumerate(inputs):
        occluded, is_kept = original.copy(), np.ones(len(original), dtype=bool)
        for item in attributions:
            if isinstance(item, SegmentAttribution):
                is_kept[item.frames if item.chunk_index == chunk_index else []] = False
            elif occluded.ndim == 1:
                occluded[item.index] = centers[item.index]
            else:
                column, functional = divmod(item.index, len(_FUNCTIONALS))
                contour, center, scale = occluded[:, column], centers[column], scales[column]
                excess, basis = _compute_excess(contour, functional, center, scale)
                contour -= excess * basis
        outputs.append(occluded[is_kept] if is_kept.any() else occluded)
    return outputs


def _get_training_statistics(checkpoint: Checkpoint) -> tuple[np.ndarray, np.ndarray]:
    """Return the center and the scale of each input feature, from the scaler's weights."""
    if (knots := checkpoint.weights.get("scaler.knots")) is not None:
        return np.median(knots, axis=0), knots.std(axis=0)
    return checkpoint.weights["scaler.typical"], 1 / checkpoint.weights["scaler.gain"]


def _compute_excess(
    contour: Floats, functional: int, center: float, scale: float
) -> tuple[np.floating, Floats]:
    """Return how far a functional exceeds its training value, and its basis vector."""
    if functional == _MEAN:
        return contour.mean() - center, np.ones_like(contour)
    centered = contour - contour.mean()
    if functional == _SLOPE:
        ramp = np.linspace(-1, 1, len(contour), dtype=np.float32)
        return (centered * ramp).sum() / np.square(ramp).sum(), ramp
    return contour.std() - scale, centered / max(float(contour.std()), 1e-6)


def _iter_factors(backend: Backend, inputs: Sequence[np.ndarray]) -> Iterator[Factor]:
    if backend.feature_set.family != "is09":
        return
    centers, scales = _get_training_statistics(backend.checkpoint)
    if backend.uses_frames:
        excesses = {}
        for (i, contour), functional in product(enumerate(np.concatenate(inputs).T), _EDITABLE):
            excess, _ = _compute_excess(contour, functional, centers[i], scales[i])
            excesses[i * len(_FUNCTIONALS) + functional] = excess
    else:
        excesses = dict(enumerate(np.mean(inputs, axis=0) - centers))
    for index, excess in excesses.items():
        is_position = _FUNCTIONALS[index % len(_FUNCTIONALS)].endswith("Pos")
        below, above = ("early", "late") if is_position else ("low", "high")
        yield Factor(index, f"{is09.DESCRIPTIONS[index]}, {above if excess > 0 else below}")


def _iter_segments(
    backend: Backend, chunks: Sequence[ChunkFeatures], offset_seconds: float
) -> Iterator[SegmentAttribution]:
    if not backend.uses_frames:
        return
    hop_seconds = backend.feature_set.frame_seconds
    size = round(_SEGMENT_SECONDS / hop_seconds)
    for chunk_index, item in enumerate(chunks):
        frame_count = len(item.features.frames)
        for first in range(0, frame_count, size):
            frames = range(first, min(first + size, frame_count))
            start, end = (item.chunk.to_clip_time(i * hop_seconds) for i in (first, frames.stop))
            yield SegmentAttribution(
                offset_seconds + start, offset_seconds + end, chunk_index, frames
            )


def _compute_log_odds(postprocessor: Postprocessor, logits: Floats, label_index: int) -> float:
    probabilities = postprocessor.compute_outputs(logits)
    others = np.delete(probabilities, label_index).sum()
    return float(np.log(probabilities[label_index] + 1e-30) - np.log(others + 1e-30))


def _compute_attention_mask(checkpoint: Checkpoint, inputs: Sequence[np.ndarray]) -> Floats | None:
    if not checkpoint.network_config.spec.has_attention_mask:
        return None
    from emocnn.nets.predictor import Predictor

    predictor = Predictor.restore(checkpoint.network_config, checkpoint.head, checkpoint.weights)
    return np.asarray(predictor.compute_attention_mask(np.array(inputs)).mean(axis=0))
