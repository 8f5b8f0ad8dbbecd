"""Metrics of systems' predictions, with bootstrap intervals and paired differences."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from emocnn.data.fixed_splits import get_test_set
from emocnn.data.types import Clip
from emocnn.evaluation import results
from emocnn.evaluation.bootstrap import ClusterBootstrap, compute_differences, compute_interval
from emocnn.evaluation.results import Evaluation, Metrics, SystemOutputs, SystemResult
from emocnn.evaluation.seeds import average_metrics
from emocnn.nets import metrics
from emocnn.utils.tensors import Floats, Ints
from emocnn.utils.text import natural_sort_key

SVM_NAME = "svm"

type _Estimates = Mapping[str, np.ndarray]  # Bootstrap estimates, by system title.


class Scorer(ABC):
    """Computes the metrics of any number of systems on one set of clips.

    Attributes:
        targets: (clips,) class indices, or (clips, names) ratings with NaN for missing values.
        is_by_corpus: Whether the folds are corpora, which then have equal weight.
    """

    targets: np.ndarray

    def __init__(self, clips: Sequence[Clip], names: Sequence[str]) -> None:
        self._names = names
        self._speakers = _group_indices(clip.speaker for clip in clips)
        self._folds = _group_indices(clip.fold for clip in clips)
        pairs = {(clip.fold, clip.corpus) for clip in clips}
        self.is_by_corpus = 1 < len(pairs) == len(self._folds) == len({c.corpus for c in clips})
        strata = list(self._folds.values()) if self.is_by_corpus else [np.arange(len(clips))]
        self._bootstrap = ClusterBootstrap(clips, strata)

    def score_systems(self, systems: Sequence[SystemOutputs]) -> list[SystemResult]:
        """Return each system with its metrics and its differences from the other systems."""
        estimates = {s.title: list(map(self._estimate_metrics, s.by_seed)) for s in systems}
        means = {title: np.mean(by_seed, axis=0) for title, by_seed in estimates.items()}
        svm_titles = {s.speaker_norm: s.title for s in systems if s.name == SVM_NAME}

        def score_run(system: SystemOutputs, outputs: Floats, by_title: _Estimates) -> Metrics:
            others, svm_title = dict(by_title), svm_titles.get(system.speaker_norm, "")
            return self._compute_all_metrics(outputs, others.pop(system.title), others, svm_title)

        scored = []
        for system in systems:
            by_seed = [  # A system that is not trained has one estimate, for all seeds.
                score_run(system, outputs, {t: e[index % len(e)] for t, e in estimates.items()})
                for index, outputs in enumerate(system.by_seed)
            ]
            scores = by_seed[0]
            if any(len(other.by_seed) > 1 for other in systems):
                # The interval of a mean is not the mean of the intervals, so it needs ``means``.
                scores = average_metrics([score_run(system, o, means) for o in system.by_seed])
            scored.append(SystemResult(**vars(system), scores=scores, scores_by_seed=by_seed))
        return scored

    def compute_rater_agreement(self) -> results.RaterAgreement | None:
        """Return None unless the votes are counts and some clips have several."""
        return None

    @abstractmethod
    def _estimate_metrics(self, outputs: Floats) -> np.ndarray:
        """Return the bootstrap estimate of the metrics that have an interval."""

    @abstractmethod
    def _compute_all_metrics(
        self, outputs: Floats, estimate: np.ndarray, others: _Estimates, svm_title: str
    ) -> Metrics: ...


class _ClassificationScorer(Scorer):
    def __init__(self, clips: Sequence[Clip], names: Sequence[str]) -> None:
        super().__init__(clips, names)
        self.targets = np.array([names.index(clip.label or "") for clip in clips])
        self._votes = np.array([[(c.votes or {}).get(name, 0) for name in names] for c in clips])

    def compute_rater_agreement(self) -> results.RaterAgreement | None:
        votes = self._votes[self._votes.sum(axis=1) > 1]
        if not len(votes) or (self._votes % 1).any():
            return None
        confusion, brier = metrics.compute_leave_one_vote_out(votes)
        uar, matched = float(metrics.compute_uar(confusion)), float(confusion.trace() / len(votes))
        return results.RaterAgreement(len(votes), uar, matched, brier)

    def _compute_indicators(self, outputs: Floats) -> np.ndarray:
        predicted = outputs.argmax(axis=1)
        return metrics.compute_class_indicators(self.targets, predicted, len(self._names))

    def _estimate_metrics(self, outputs: Floats) -> np.ndarray:
        """The columns are the UAR, which gives strata equal weight, and three pooled metrics."""
        counts = self._bootstrap.resample_sums(self._compute_indicators(outputs))
        estimate = metrics.compute_classification_metrics(counts.sum(axis=0))
        if self.is_by_corpus:
            estimate[:, 0] = metrics.compute_classification_metrics(counts)[..., 0].mean(axis=0)
        return estimate

    def _compute_all_metrics(
        self, outputs: Floats, estimate: np.ndarray, others: _Estimates, svm_title: str
    ) -> results.ClassificationMetrics:
        predicted, indicators = outputs.argmax(axis=1), self._compute_indicators(outputs)
        confusion = metrics.compute_confusion_matrix(self.targets, predicted, len(self._names))
        by_class = metrics.compute_precision_recall_f1(indicators.sum(axis=0))
        support, is_correct = confusion.sum(axis=1), predicted == self.targets
        differences = compute_differences(estimate[:, :1], {t: o[:, :1] for t, o in others.items()})
        uar, accuracy, macro_f1, weighted_f1 = np.hsplit(estimate, 4)

        def score_group(rows: Ints) -> results.ClassificationGroupMetrics:
            values = metrics.compute_classification_metrics(indicators[rows].sum(axis=0))
            return results.ClassificationGroupMetrics(len(rows), *values[:2].tolist())

        return results.ClassificationMetrics(
            uar=uar[0].item(),
            uar_interval=compute_interval(uar),
            over_svm=differences.get(svm_title),
            over=differences,
            accuracy=accuracy[0].item(),
            accuracy_interval=compute_interval(accuracy),
            macro_f1=macro_f1[0].item(),
            macro_f1_interval=compute_interval(macro_f1),
            weighted_f1=weighted_f1[0].item(),
            weighted_f1_interval=compute_interval(weighted_f1),
            calibration_error=metrics.compute_calibration_error(outputs.max(axis=1), is_correct),
            confusion=confusion.tolist(),
            votes=self._compute_vote_metrics(outputs),
            by_class={
                name: results.ClassMetrics(int(count), *row)
                for name, count, row in zip(self._names, support, by_class.T.tolist(), strict=True)
                if count
            },
            by_speaker={name: score_group(rows) for name, rows in self._speakers.items()},
            by_fold={name: score_group(rows) for name, rows in self._folds.items()},
        )

    def _compute_vote_metrics(self, outputs: Floats) -> results.VoteMetrics | None:
        if not (has_votes := self._votes.any(axis=1)).any():
            return None
        votes, outputs = self._votes[has_votes], outputs[has_votes]
        proportions = votes / votes.sum(axis=1, keepdims=True)
        return results.VoteMetrics(
            matched=float(proportions[np.arange(len(outputs)), outputs.argmax(axis=1)].mean()),
            brier=metrics.compute_brier_score(proportions, outputs),
            divergence=metrics.compute_kl_divergence(proportions, outputs),
        )


class _RegressionScorer(Scorer):
    def __init__(self, clips: Sequence[Clip], names: Sequence[str]) -> None:
        super().__init__(clips, names)
        self.targets = np.array([[(c.ratings or {}).get(n, np.nan) for n in names] for c in clips])

    def _estimate_metrics(self, outputs: Floats) -> np.ndarray:
        """The columns are the CCCs of the targets, with equal weight for each stratum."""
        sums = self._bootstrap.resample_sums(metrics.compute_ccc_terms(self.targets, outputs))
        return metrics.compute_nanmean(metrics.compute_ccc_from_sums(sums), axis=0)

    def _compute_all_metrics(
        self, outputs: Floats, estimate: np.ndarray, others: _Estimates, svm_title: str
    ) -> results.RegressionMetrics:
        statistics = metrics.compute_ccc_terms(self.targets, outputs)
        differences = compute_differences(estimate, others)

        def score_group(rows: Ints) -> results.RegressionGroupMetrics:
            cccs = metrics.compute_ccc_from_sums(statistics[rows].sum(axis=0))
            return results.RegressionGroupMetrics(len(rows), metrics.compute_nanmean(cccs).item())

        def score_target(column: int) -> results.TargetMetrics:
            is_rated = np.isfinite(self.targets[:, column])
            expected, predicted = self.targets[is_rated, column], outputs[is_rated, column]
            other_columns = {title: other[:, [column]] for title, other in others.items()}
            differences = compute_differences(estimate[:, [column]], other_columns)
            return results.TargetMetrics(
                clips=len(expected),
                ccc=estimate[0, column].item(),
                ccc_interval=compute_interval(estimate[:, [column]]),
                over_svm=differences.get(svm_title),
                over=differences,
                pearson=metrics.compute_pearson(expected, predicted),
                mean_error=float(np.abs(expected - predicted).mean()),
            )

        return results.RegressionMetrics(
            ccc=metrics.compute_nanmean(estimate[0]).item(),
            ccc_interval=compute_interval(estimate),
            over_svm=differences.get(svm_title),
            over=differences,
            by_target={
                name: score_target(column)
                for column, name in enumerate(self._names)
                if np.isfinite(estimate[0, column])  # A group may have no clip with this rating.
            },
            by_speaker={name: score_group(rows) for name, rows in self._speakers.items()},
            by_fold={name: score_group(rows) for name, rows in self._folds.items()},
        )


def create_scorer(clips: Sequence[Clip], names: Sequence[str]) -> Scorer:
    """Return a scorer for outputs whose columns are the classes or the ratings in ``names``."""
    has_ratings = any(clip.ratings for clip in clips)
    return (_RegressionScorer if has_ratings else _ClassificationScorer)(clips, names)


def score_evaluation(
    evaluation: Evaluation, systems: Sequence[SystemOutputs], groups: Mapping[str, Sequence[str]]
) -> Evaluation:
    """Return ``evaluation`` with the metrics of ``systems``: pooled, by test set and by group.

    Args:
        groups: For each column, the group of each scored clip and then of each excluded clip.
    """
    all_clips = [*evaluation.clips, *(excluded.clip for excluded in evaluation.excluded)]
    scored_count = len(evaluation.clips)

    def score_subset(indices: Ints, systems: Sequence[SystemOutputs]) -> Evaluation:
        rows = indices[indices < scored_count]
        clips = [all_clips[row] for row in rows]
        scorer = create_scorer(clips, evaluation.classes)
        subset = [replace(system, by_seed=[o[rows] for o in system.by_seed]) for system in systems]
        return replace(
            evaluation,
            clips=clips,
            excluded=[evaluation.excluded[index] for index in indices[len(rows) :] - scored_count],
            systems=scorer.score_systems(subset),
            by_corpus=scorer.is_by_corpus,
            raters=scorer.compute_rater_agreement(),
        )

    def partition_indices(indices: Ints, keys: Sequence[str]) -> dict[str, Ints]:
        """Omit any partition in which every clip is excluded."""
        partitions = {k: indices[i] for k, i in _group_indices(keys[i] for i in indices).items()}
        return {key: members for key, members in partitions.items() if members[0] < scored_count}

    def score_with_groups(indices: Ints) -> Evaluation:
        without_curves = [replace(system, curves={}) for system in systems]
        by_column = {
            column: {
                name: score_subset(members, without_curves)
                for name, members in partition_indices(indices, keys).items()
            }
            for column, keys in groups.items()
        }
        return replace(score_subset(indices, systems), groups=by_column)

    all_indices = np.arange(len(all_clips))
    subsets = partition_indices(all_indices, [get_test_set(clip) or "test" for clip in all_clips])
    test_sets = {name: score_with_groups(s) for name, s in subsets.items() if len(subsets) > 1}
    return replace(score_with_groups(all_indices), test_sets=test_sets)


def reindex_columns(outputs: Floats, columns: Sequence[str], names: Sequence[str]) -> Floats:
    """Reorder (clips, columns) ``outputs`` to (clips, names), with zeros for missing names."""
    padded = np.pad(outputs, ((0, 0), (0, 1)))
    return padded[:, [columns.index(name) if name in columns else -1 for name in names]]


def _group_indices(keys: Iterable[str | None]) -> dict[str, Ints]:
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        if key:
            groups[key].append(index)
    return {key: np.array(groups[key]) for key in sorted(groups, key=natural_sort_key)}
