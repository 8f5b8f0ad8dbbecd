"""Output heads: everything that differs between class labels, vote distributions and ratings.

Logits and targets have the shape (clips, len(names)). A regression's logits are z-scores.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from emocnn.config import Prior
from emocnn.data.labels import match_classes
from emocnn.data.types import Clip
from emocnn.errors import CorpusError, UsageError
from emocnn.nets import metrics
from emocnn.utils.tensors import Floats

if TYPE_CHECKING:
    from torch import Tensor

_TEMPERATURES = np.geomspace(0.05, 20, 121)
_EVERYDAY_NEUTRAL_PROBABILITY = 0.7
_STORED_KEYS = {"neutral_logits": "usual_scores"}


@dataclass(frozen=True)
class Head(ABC):
    """``neutral_logits`` are the mean logits of neutral validation speech, for enrollment."""

    kind: ClassVar[str]
    target_name: ClassVar[str]
    output_name: ClassVar[str]
    metric_name: ClassVar[str]
    is_categorical: ClassVar[bool]
    names: tuple[str, ...]
    neutral_logits: tuple[float, ...] | None = field(default=None, kw_only=True)

    @property
    def prior(self) -> Prior | None:
        return None

    @property
    def neutral_index(self) -> int | None:
        return None

    def to_settings(self) -> dict[str, Any]:
        fields = {_STORED_KEYS.get(name, name): value for name, value in asdict(self).items()}
        return {"kind": self.kind, **fields}

    def find_columns(self, names: Sequence[str]) -> list[int] | None:
        """Return the output index of each name or its synonym, or None if one has no output."""
        matches = match_classes(names, self.names)
        is_complete = len(set(matches.values())) == len(names)
        return [self.names.index(matches[name]) for name in names] if is_complete else None

    def select_rated_names(self, clips: Sequence[Clip]) -> tuple[str, ...]:
        """Return all class names, or the names of the ratings that some of ``clips`` have."""
        rated = {name for clip in clips for name in clip.ratings or ()}
        return tuple(name for name in self.names if self.is_categorical or name in rated)

    def require_classes(self, option: str) -> None:
        if not self.is_categorical:
            raise UsageError(f"{option} needs a classification model; this one predicts ratings")

    def format_metric(self, value: float) -> str:
        return format(value, ".1%" if self.is_categorical else ".3f")

    def get_uar(self, metric_value: float) -> float | None:
        return metric_value if self.is_categorical else None

    def count_clips(self, clip_counts: Mapping[str, int]) -> int:
        """Return the total of the counts by name. A clip has one class but several ratings."""
        return sum(clip_counts.values()) if self.is_categorical else max(clip_counts.values())

    def to_prediction_fields(self, names: Sequence[str], outputs: Floats) -> dict[str, Any]:
        label = {"label": names[int(outputs.argmax())]} if self.is_categorical else {}
        return {self.output_name: dict(zip(names, outputs.tolist(), strict=True)), **label}

    def get_prior_offsets(self, prior: Prior | None) -> Floats:
        """Return the logit offsets of ``prior``, or raise UsageError if it does not apply."""
        if prior:
            self.require_classes("--prior")
        return np.zeros(len(self.names), np.float32)

    def balance_weights(self, targets: Floats, weights: np.ndarray) -> np.ndarray:
        """Return ``weights`` scaled by the inverse class frequency, if there are classes."""
        return weights

    def convert_to_logits(self, targets: Floats, margin: float) -> Floats:
        """Return least-squares targets, in which the true class leads by ``margin``."""
        return targets

    def center_logits(self, logits: Floats) -> Floats:
        """Return ``logits`` without the offset to which ``activate`` is invariant, if any."""
        return logits

    def compute_neutral_logits(self, logits: Floats, targets: Floats) -> tuple[float, ...] | None:
        return (0.0,) * len(self.names)

    def compute_confusion_matrix(self, logits: Floats, targets: Floats) -> list[list[int]]:
        return []

    @abstractmethod
    def encode_targets(self, clips: Sequence[Clip]) -> Floats:
        """Return the training targets, with NaN for a missing one."""

    @abstractmethod
    def compute_loss(self, logits: Tensor, targets: Tensor, label_smoothing: float) -> Tensor:
        """Return the loss of each clip."""

    @abstractmethod
    def activate(self, logits: Floats, columns: Sequence[int] | None = None) -> Floats:
        """Return probabilities or ratings, restricted to the output indices ``columns``."""

    @abstractmethod
    def add_onnx_activation(self, add_node: Callable[..., str], logits: str) -> list[str]:
        """Append ``activate`` to a graph as ``output_name``; return any string outputs' names."""

    @abstractmethod
    def fit_temperature(self, logits: Floats, targets: Floats) -> tuple[float, float]:
        """Return the calibration temperature and the validation loss at that temperature."""

    @abstractmethod
    def compute_metric(self, logits: Floats, targets: Floats) -> float:
        """Return the primary metric, for which 1 is perfect."""


@dataclass(frozen=True)
class ClassificationHead(Head):
    """One label for each clip. ``everyday_logits`` are the everyday prior's offsets, if fitted."""

    kind = target_name = "classes"
    output_name, metric_name, is_categorical = "probabilities", "UAR", True
    prior: Prior = "balanced"
    everyday_logits: tuple[float, ...] | None = None

    @property
    def neutral_index(self) -> int | None:
        return columns[0] if (columns := self.find_columns(["neutral"])) else None

    def encode_targets(self, clips: Sequence[Clip]) -> Floats:
        labels = np.array([clip.label for clip in clips], dtype=object)
        is_target: np.ndarray = np.equal.outer(labels, np.array(self.names, dtype=object))
        return is_target.astype(np.float32)

    def balance_weights(self, targets: Floats, weights: np.ndarray) -> np.ndarray:
        return np.asarray(weights * (targets @ (1 / np.maximum(weights @ targets, 1e-9))))

    def convert_to_logits(self, targets: Floats, margin: float) -> Floats:
        return np.asarray((targets - 1 / len(self.names)) * margin, np.float32)

    def compute_loss(self, logits: Tensor, targets: Tensor, label_smoothing: float) -> Tensor:
        smoothed = targets * (1 - label_smoothing) + label_smoothing / len(self.names)
        return -(smoothed * logits.log_softmax(dim=1)).sum(dim=1)

    def center_logits(self, logits: Floats) -> Floats:
        return np.asarray(logits - logits.mean(axis=-1, keepdims=True))

    def activate(self, logits: Floats, columns: Sequence[int] | None = None) -> Floats:
        logits = logits if columns is None else logits[..., columns]
        exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
        return np.asarray(exponentials / exponentials.sum(axis=-1, keepdims=True))

    def add_onnx_activation(self, add_node: Callable[..., str], logits: str) -> list[str]:
        probabilities = add_node("Softmax", logits, name=self.output_name, axis=1)
        names = np.array([name.encode(errors="backslashreplace") for name in self.names], object)
        indices = add_node("ArgMax", probabilities, axis=1, keepdims=0)
        return [add_node("Gather", names, indices, name="label")]

    def fit_temperature(self, logits: Floats, targets: Floats) -> tuple[float, float]:
        """Minimize the class-balanced cross-entropy by grid search."""
        smoothing = 1 / (len(logits) + 2)  # Platt's targets, for a small set without errors.
        weights = self.balance_weights(targets, np.ones(len(logits), np.float32))
        smoothed = (targets * (1 - smoothing) + smoothing / len(self.names)) * weights[:, None]
        losses = [
            (smoothed * (np.logaddexp.reduce(scaled, axis=1, keepdims=True) - scaled)).sum()
            for scaled in (logits / temperature for temperature in _TEMPERATURES)
        ]
        return float(_TEMPERATURES[np.argmin(losses)]), float(min(losses) / weights.sum())

    def compute_neutral_logits(self, logits: Floats, targets: Floats) -> tuple[float, ...] | None:
        neutral_rows = logits[targets.argmax(axis=1) == self.neutral_index]
        return tuple(neutral_rows.mean(axis=0).tolist()) if len(neutral_rows) else None

    def compute_confusion_matrix(self, logits: Floats, targets: Floats) -> list[list[int]]:
        truth, predicted = targets.argmax(axis=1), logits.argmax(axis=1)
        return list(metrics.compute_confusion_matrix(truth, predicted, len(self.names)).tolist())

    def compute_metric(self, logits: Floats, targets: Floats) -> float:
        return metrics.compute_uar(np.array(self.compute_confusion_matrix(logits, targets)))

    def get_prior_offsets(self, prior: Prior | None) -> Floats:
        offsets = super().get_prior_offsets(prior)
        if (prior or self.prior) == "everyday":
            if self.neutral_index is None:
                raise UsageError("--prior everyday needs a model with a class called neutral")
            if self.everyday_logits is not None:
                return np.array(self.everyday_logits, np.float32)
            odds = _EVERYDAY_NEUTRAL_PROBABILITY / (1 - _EVERYDAY_NEUTRAL_PROBABILITY)
            offsets[self.neutral_index] = np.log(odds * (len(self.names) - 1))
        return offsets


@dataclass(frozen=True)
class VoteHead(ClassificationHead):
    """Soft labels: the fraction of a clip's raters who chose each class."""

    kind = "votes"

    def encode_targets(self, clips: Sequence[Clip]) -> Floats:
        counts = super().encode_targets(clips)
        for row, clip in zip(counts, clips, strict=True):
            if clip.votes:  # The one-hot term makes argmax agree with ``clip.label`` on a tie.
                row[:] = 1e-4 * row + [clip.votes.get(name, 0) for name in self.names]
        return np.asarray(counts / counts.sum(axis=1, keepdims=True))

    def balance_weights(self, targets: Floats, weights: np.ndarray) -> np.ndarray:
        """Balance majority labels; fractions would favor a class with some votes on most clips."""
        one_hot = np.eye(len(self.names), dtype=np.float32)[targets.argmax(axis=1)]
        return super().balance_weights(one_hot, weights)


@dataclass(frozen=True)
class RegressionHead(Head):
    """Ratings such as arousal, with their means and standard deviations in the training set."""

    kind = target_name = output_name = "ratings"
    metric_name, is_categorical = "CCC", False
    means: tuple[float, ...]
    deviations: tuple[float, ...]

    def encode_targets(self, clips: Sequence[Clip]) -> Floats:
        ratings = [[(c.ratings or {}).get(name, np.nan) for name in self.names] for c in clips]
        return np.asarray((np.array(ratings, "f4") - self.means) / self.deviations, np.float32)

    def compute_loss(self, logits: Tensor, targets: Tensor, label_smoothing: float) -> Tensor:
        return ((logits - targets.nan_to_num()) * targets.isfinite()).square().mean(dim=1)

    def activate(self, logits: Floats, columns: Sequence[int] | None = None) -> Floats:
        ratings = np.asarray(logits * self.deviations + self.means, np.float32)
        return ratings if columns is None else ratings[..., columns]

    def add_onnx_activation(self, add_node: Callable[..., str], logits: str) -> list[str]:
        scaled = add_node("Mul", logits, np.array(self.deviations, np.float32))
        add_node("Add", scaled, np.array(self.means, np.float32), name=self.output_name)
        return []

    def fit_temperature(self, logits: Floats, targets: Floats) -> tuple[float, float]:
        """Match the variance of the predictions to that of the targets, which maximizes CCC."""
        is_rated = np.isfinite(targets)
        ratio = np.square(logits[is_rated]).sum() / (np.square(targets[is_rated]).sum() + 1e-9)
        temperature = float(np.clip(np.sqrt(ratio), _TEMPERATURES[0], _TEMPERATURES[-1]))
        return temperature, 1 - self.compute_metric(logits / temperature, targets)

    def compute_metric(self, logits: Floats, targets: Floats) -> float:
        return float(np.mean(list(map(metrics.compute_ccc, targets.T, logits.T, strict=True))))


def create_head(clips: Sequence[Clip]) -> Head:
    """Return the head for the targets of training ``clips``. A constant rating is a CorpusError."""
    ratings: dict[str, list[float]] = {}
    for clip in clips:
        for name, value in (clip.ratings or {}).items():
            ratings.setdefault(name, []).append(value)
    if not ratings:
        names = tuple(sorted({name for clip in clips for name in clip.votes or [clip.label or ""]}))
        return VoteHead(names) if any(clip.votes for clip in clips) else ClassificationHead(names)
    for name, values in ratings.items():
        if len(set(values)) < 2:
            raise CorpusError(f"the training clips need at least two values of {name}")
    means = tuple(float(np.mean(values)) for values in ratings.values())
    return RegressionHead(tuple(ratings), means, tuple(float(np.std(v)) for v in ratings.values()))


def restore_head(settings: Mapping[str, Any]) -> Head:
    """Invert ``Head.to_settings``, after a round trip through JSON."""
    field_names = {key: name for name, key in _STORED_KEYS.items()}
    fields: dict[str, Any] = {
        field_names.get(key, key): tuple(value) if isinstance(value, list) else value
        for key, value in settings.items()
    }
    head_types = (ClassificationHead, VoteHead, RegressionHead)
    return {head_type.kind: head_type for head_type in head_types}[fields.pop("kind")](**fields)


def pool_logits(logits: Floats, chunk_seconds: Floats, shrinkage_seconds: float) -> Floats:
    """Return the duration-weighted mean of (chunks, outputs) ``logits``.

    A clip with less than ``shrinkage_seconds`` of speech is shrunk proportionally towards zero.
    """
    total = float(chunk_seconds.sum())
    pooled = chunk_seconds @ logits * total / max(total, shrinkage_seconds) ** 2
    return np.asarray(pooled, np.float32)
