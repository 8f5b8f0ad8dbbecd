"""The result types of an evaluation.

Proportions are from 0 to 1, and confidence intervals are 95%. The field names of the metric
classes and of ``RunMetadata`` are also the keys of the JSON report. ``clips`` is a clip count in
the metric classes.
"""

import hashlib
import platform
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any, Literal, NamedTuple

from emocnn import __version__
from emocnn.callbacks import Epoch, Skipped
from emocnn.config import Prior
from emocnn.data.deduplication import CONTENT_INDEX
from emocnn.data.types import Clip
from emocnn.errors import UsageError
from emocnn.evaluation.seeds import compute_deviations
from emocnn.utils.device import describe_device
from emocnn.utils.tensors import Floats, Ints

type Interval = tuple[float, float]
type Difference = tuple[float, float, float]  # The estimate, then its paired interval.
type ExclusionReason = Literal["no_speech", "error", "seen", "unknown_class", "duplicate"]

_LIBRARY_NAMES = (
    "numpy torch scikit-learn onnxruntime opensmile silero-vad soundfile av soxr transformers"
)


@dataclass(frozen=True)
class ClassMetrics:
    clips: int
    precision: float
    recall: float
    f1: float


@dataclass(frozen=True)
class ClassificationGroupMetrics:
    clips: int
    uar: float
    accuracy: float


@dataclass(frozen=True)
class VoteMetrics:
    """Metrics against every vote instead of the majority label.

    Attributes:
        matched: The proportion of votes for the predicted class.
        brier: The mean squared distance between the probabilities and a one-hot vote.
        divergence: KL(vote distribution || probabilities), in nats.
    """

    matched: float
    brier: float
    divergence: float


@dataclass(frozen=True)
class RaterAgreement:
    """Leave-one-out inter-rater agreement: each vote against the other votes on its clip."""

    clips: int
    uar: float
    matched: float
    brier: float


@dataclass(frozen=True)
class ClassificationMetrics:
    """Classification metrics, pooled over the folds.

    Attributes:
        uar: Unweighted average recall; the mean over corpora if the folds are corpora.
        uar_interval: Bootstrapped over speakers, or over recordings if speakers are unknown.
        over_svm: The UAR minus that of the SVM baseline.
        over: The UAR minus that of each other system, by title.
        macro_f1: The mean F1 of the classes that occur. ``weighted_f1`` weights them by clip count.
        confusion: The confusion matrix, with the true classes as rows.
    """

    uar: float
    uar_interval: Interval
    over_svm: Difference | None
    over: dict[str, Difference]
    accuracy: float
    accuracy_interval: Interval
    macro_f1: float
    macro_f1_interval: Interval
    weighted_f1: float
    weighted_f1_interval: Interval
    calibration_error: float
    confusion: list[list[float]]
    votes: VoteMetrics | None
    by_class: dict[str, ClassMetrics]
    by_speaker: Mapping[str, ClassificationGroupMetrics]
    by_fold: Mapping[str, ClassificationGroupMetrics]

    @property
    def primary_metric(self) -> float:
        return self.uar

    @property
    def interval(self) -> Interval:
        return self.uar_interval


@dataclass(frozen=True)
class TargetMetrics:
    """The metrics of one regression target. ``mean_error`` is the MAE, in the target's units."""

    clips: int
    ccc: float
    ccc_interval: Interval
    over_svm: Difference | None
    over: dict[str, Difference]
    pearson: float
    mean_error: float


@dataclass(frozen=True)
class RegressionGroupMetrics:
    clips: int
    ccc: float


@dataclass(frozen=True)
class RegressionMetrics:
    """Regression metrics. ``ccc`` is the concordance correlation, averaged over the targets."""

    ccc: float
    ccc_interval: Interval
    over_svm: Difference | None
    over: dict[str, Difference]
    by_target: dict[str, TargetMetrics]
    by_speaker: Mapping[str, RegressionGroupMetrics]
    by_fold: Mapping[str, RegressionGroupMetrics]

    @property
    def primary_metric(self) -> float:
        return self.ccc

    @property
    def interval(self) -> Interval:
        return self.ccc_interval


type Metrics = ClassificationMetrics | RegressionMetrics


@dataclass(frozen=True, eq=False, kw_only=True)
class SystemOutputs:
    """The predictions of one system: a network, a baseline or a pretrained model.

    Attributes:
        by_seed: For each seed, (clips, outputs) probabilities or ratings.
        seeds: The seed of each item of ``by_seed``; None for a system that was not trained here.
        hyperparameters: Those of gradient descent, as a checkpoint records them.
        prior: The class prior that a pretrained model was run with.
        curves: The learning curve of each fold, for the first seed.
    """

    name: str
    architecture: str
    by_seed: Sequence[Floats]
    seeds: Sequence[int | None] = (None,)
    hyperparameters: Mapping[str, Any] | None = None
    speaker_norm: str = "none"
    prior: Prior | None = None
    is_baseline: bool = False
    curves: Mapping[str, list[Epoch]] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return self.name if self.speaker_norm == "none" else f"{self.name} + {self.speaker_norm}"

    @property
    def outputs(self) -> Floats:
        return self.by_seed[0]


@dataclass(frozen=True, eq=False, kw_only=True)
class SystemResult(SystemOutputs):
    """A system's predictions and metrics. ``probabilities`` and ``predicted`` are the first seed's.

    Attributes:
        scores: The mean of each metric over the seeds. An interval is that of the mean.
    """

    scores: Metrics
    scores_by_seed: Sequence[Metrics]

    @property
    def seed_scores(self) -> list[float]:
        """The primary metric of each seed."""
        return [scores.primary_metric for scores in self.scores_by_seed]

    @property
    def deviations(self) -> dict[str, Any] | None:
        """Each metric's sample standard deviation over the seeds, or None with one seed."""
        return compute_deviations(self.scores_by_seed) if len(self.scores_by_seed) > 1 else None

    @property
    def probabilities(self) -> Floats | None:
        """(clips, classes), or None for regression."""
        return self.outputs if isinstance(self.scores, ClassificationMetrics) else None

    @property
    def predicted(self) -> Ints | Floats:
        """(clips,) class indices, or (clips, targets) ratings."""
        return self.outputs if self.probabilities is None else self.outputs.argmax(axis=1)


class ExcludedClip(NamedTuple):
    """A clip that belongs to the evaluated set, but was not scored."""

    clip: Clip
    reason: ExclusionReason


@dataclass(frozen=True)
class RunMetadata:
    """The information needed to reproduce an evaluation.

    Attributes:
        seed: The first seed, or None if nothing was trained.
        data_digest: A hash of the clips' samples or feature rows, targets, speakers and folds.
        weights: The digest of each pretrained model and encoder, by name.
    """

    command: str
    versions: dict[str, str]
    device: str
    seed: int | None
    data_digest: str
    weights: dict[str, str]


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The result of ``emocnn.evaluate``.

    Attributes:
        classes: The class names, or the names of the regression targets.
        clips: The evaluated clips, each with its fold.
        systems: The requested networks or models, followed by the baselines.
        by_corpus: Whether the primary metric is the mean over corpora.
        raters: The inter-rater agreement, if the clips have vote counts.
        skipped: The clips without speech or readable audio, including training clips.
        excluded: The clips that are missing from ``clips``, and therefore from every metric.
        test_sets: The evaluation of each test set, if there are several. ``systems`` pools them.
        groups: For each column of ``group_by``, the evaluation of the clips with each value.
    """

    protocol: str
    features: str
    classes: Sequence[str]
    clips: Sequence[Clip]
    systems: list[SystemResult]
    run: RunMetadata
    by_corpus: bool = False
    raters: RaterAgreement | None = None
    skipped: list[Skipped] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    excluded: Sequence[ExcludedClip] = ()
    test_sets: Mapping[str, Evaluation] = field(default_factory=dict)
    groups: Mapping[str, Mapping[str, Evaluation]] = field(default_factory=dict)

    @property
    def seen_clip_count(self) -> int:
        """The number of clips excluded because a given model was trained on them."""
        return sum(reason == "seen" for _, reason in self.excluded)

    @property
    def seed_count(self) -> int:
        return max(len(system.by_seed) for system in self.systems)

    @property
    def metric(self) -> str:
        """The name of the primary metric."""
        return "CCC" if self.has_ratings else "UAR"

    @property
    def has_ratings(self) -> bool:
        return isinstance(self.systems[0].scores, RegressionMetrics)

    @property
    def uar(self) -> float:
        """The UAR of the first system."""
        return self._get_primary_metric("UAR")

    @property
    def ccc(self) -> float:
        """The CCC of the first system, averaged over the targets."""
        return self._get_primary_metric("CCC")

    @property
    def requested_systems(self) -> list[SystemResult]:
        return [system for system in self.systems if not system.is_baseline]

    def __getitem__(self, title: str) -> SystemResult:
        """Return the system with this title, or else the first with this architecture."""
        by_architecture = {system.architecture: system for system in reversed(self.systems)}
        return (by_architecture | {system.title: system for system in self.systems})[title]

    def _get_primary_metric(self, name: str) -> float:
        if name != self.metric:
            raise UsageError(f"this evaluation has no {name}; its primary metric is {self.metric}")
        return self.systems[0].scores.primary_metric


def get_exclusion_reason(skipped: Skipped) -> ExclusionReason:
    return "no_speech" if skipped.status == "no_speech" else "error"


def collect_run_metadata(
    command: str, device: str, seed: int | None, data_digest: str, weights: dict[str, str]
) -> RunMetadata:
    """Add the versions of Python and the installed libraries, and the name of ``device``."""
    versions = {"emocnn": __version__, "python": platform.python_version()}
    for name in _LIBRARY_NAMES.split():
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return RunMetadata(command, versions, describe_device(device), seed, data_digest, weights)


def compute_data_digest(clips: Sequence[Clip], hashes: Ints) -> str:
    """Hash the content, targets, speaker, fold and split of each clip, but not its path."""
    text = ""
    for clip, content in zip(clips, hashes[:, CONTENT_INDEX].tolist(), strict=True):
        targets = [sorted((values or {}).items()) for values in (clip.votes, clip.ratings)]
        text += ascii((content, clip.label, targets, clip.speaker, clip.fold, clip.split))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def compute_weights_digest(weights: Mapping[str, Floats]) -> str:
    """Hash a checkpoint's weights, in the order of their names."""
    return hashlib.sha256(b"".join(weights[n].tobytes() for n in sorted(weights))).hexdigest()[:16]
