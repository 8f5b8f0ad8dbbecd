"""The formatted tables of an evaluation, shared by the terminal output and the reports."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean, stdev
from typing import Any, NamedTuple

from emocnn.data.types import describe_clips
from emocnn.evaluation import results
from emocnn.evaluation.results import ClassificationMetrics, Evaluation, SystemResult
from emocnn.training.recipes import describe_hyperparameters
from emocnn.utils.text import format_count

type _Row = list[tuple[str, str]]  # The header and the text of each cell.

_MIN_SPEAKER_COUNT = 5
_FEW_SPEAKERS_NOTE = f" (an interval from fewer than {_MIN_SPEAKER_COUNT} speakers is too narrow)"
_NORMALIZED_TITLE = "With speaker normalization, which uses each test speaker's own statistics"
_EXCLUSION_REASONS: dict[results.ExclusionReason, str] = {
    "no_speech": "with no speech (see --keep-no-speech)",
    "error": "that could not be read",
    "seen": "that a model was trained on",
    "unknown_class": "of classes that a model lacks",
    "duplicate": "with a duplicate in the test split",
}


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    title: str = ""


class GroupRow(NamedTuple):
    name: str
    clip_count: int
    metrics: list[list[float]]  # The primary metric, by system and then by seed.


class GroupTable(NamedTuple):
    kind: str  # "speaker", "fold" or "corpus".
    rows: list[GroupRow]


@dataclass(frozen=True)
class EvaluationTables:
    evaluation: Evaluation

    @property
    def test_sets(self) -> Mapping[str, Evaluation]:
        """The evaluation of each test set by name, or the only one under the name ""."""
        return self.evaluation.test_sets or {"": self.evaluation}

    def format_metric(self, value: float, sign: str = "") -> str:
        """Format a CCC as a decimal, and a classification metric as a percentage."""
        return f"{value:{sign}z.3f}" if self.evaluation.has_ratings else format_percent(value, sign)

    def format_seeds(self, values: Sequence[float], format_spec: str = "") -> str:
        """Format one metric of each seed as "mean ± sd", by default with ``format_metric``."""
        statistics = [fmean(values), stdev(values)] if len(values) > 1 else values
        return " ± ".join(
            format(value, format_spec) if format_spec else self.format_metric(value)
            for value in statistics
        )

    def build_summary(self) -> dict[str, str]:
        """Return the data, the protocol, the training and the exclusions as text, by heading."""
        evaluation, titles_by_settings = self.evaluation, defaultdict(list)
        for system in evaluation.systems:
            if (values := system.hyperparameters) and evaluation.run.seed is not None:
                titles_by_settings[describe_hyperparameters(values)].append(system.title)
        summary = {
            "Scored": describe_clips(evaluation.clips),
            "Protocol": f"{evaluation.protocol}; {evaluation.features} features",
            "Training": "; ".join(
                f"{', '.join(titles)}: {text}" for text, titles in titles_by_settings.items()
            ),
        }
        if evaluation.seed_count > 1:
            summary["Seeds"] = f"mean ± standard deviation over {evaluation.seed_count} seeds"
        if evaluation.by_corpus and not evaluation.test_sets:
            corpus_count = len(evaluation.systems[0].scores.by_fold)
            summary[evaluation.metric] = (
                f"the unweighted mean over {corpus_count} corpora; other metrics pool the clips"
            )
        counts = Counter(_EXCLUSION_REASONS[reason] for _, reason in evaluation.excluded)
        phrases = [f"{format_count(count, 'clip')} {reason}" for reason, count in counts.items()]
        excluded_names = {clip.name for clip, _ in evaluation.excluded}
        if count := sum(clip.file not in excluded_names for clip in evaluation.skipped):
            phrases.append(f"{format_count(count, 'unusable clip')} outside the evaluated split")
        summary["Excluded"] = ", ".join(phrases)
        return {heading: text for heading, text in summary.items() if text}

    def build_comparison_tables(self) -> Iterator[Table]:
        """Yield the tables that compare the systems, for each test set if there are several."""
        return self._build_for_test_sets(EvaluationTables._build_comparison_tables)

    def build_column_tables(self) -> Iterator[Table]:
        """Yield a table for each ``--group-by`` column and system, and for each test set."""
        return self._build_for_test_sets(EvaluationTables._build_column_tables)

    def build_group_tables(self) -> Iterator[GroupTable]:
        """Yield the primary metric by speaker, and by fold unless the folds are the speakers."""
        evaluation, first = self.evaluation, self.evaluation.systems[0].scores
        fields = {"speaker": "by_speaker"}
        pairs = {(clip.fold, clip.speaker) for clip in evaluation.clips}
        if evaluation.by_corpus:
            fields["corpus"] = "by_fold"
        elif not len(pairs) == len(first.by_fold) == len(first.by_speaker):
            fields["fold"] = "by_fold"
        metric = evaluation.metric.lower()
        for kind, field in fields.items():
            columns = [[getattr(m, field) for m in s.scores_by_seed] for s in evaluation.systems]
            rows = [
                GroupRow(key, group.clips, [[getattr(m[key], metric) for m in c] for c in columns])
                for key, group in getattr(first, field).items()
            ]
            if len(rows) > 1:
                yield GroupTable(kind, rows)

    def _build_for_test_sets(
        self, build_tables: Callable[[EvaluationTables], Iterator[Table]]
    ) -> Iterator[Table]:
        for name, subset in self.test_sets.items():
            heading = name and f"{name}, {format_count(len(subset.clips), 'clip')}"
            for table in build_tables(EvaluationTables(subset)):
                if table.rows:
                    yield table._replace(title=": ".join(filter(None, [heading, table.title])))

    def _build_comparison_tables(self) -> Iterator[Table]:
        # Speaker normalization uses test statistics, so those systems get a separate table.
        systems = self.evaluation.systems
        yield from self._build_metric_tables([s for s in systems if s.speaker_norm == "none"], "")
        normalized = [system for system in systems if system.speaker_norm != "none"]
        yield from self._build_metric_tables(normalized, _NORMALIZED_TITLE)
        yield from (self._build_vote_table(), self._build_pairwise_table())

    def _build_metric_tables(self, systems: list[SystemResult], title: str) -> Iterator[Table]:
        """Yield one table for classification, or one for each target and their mean."""
        if not self.evaluation.has_ratings:
            rows = [
                [
                    ("", system.name),
                    *self._format_primary_metric(system.scores, system.scores_by_seed),
                    *self._format_class_metrics(system),
                    ("ECE", self._format_field(system.scores_by_seed, "calibration_error", ".3f")),
                ]
                for system in systems
            ]
            yield _create_table(rows, title)
            return
        for index, name in enumerate(self._get_rated_targets()):
            rows = []
            for system in systems:
                target, *by_seed = _get_target_metrics(system, name)
                row = [(name, system.name), *self._format_primary_metric(target, by_seed)]
                row.append(("r", self._format_field(by_seed, "pearson", "z.3f")))
                rows.append([*row, ("MAE", self._format_field(by_seed, "mean_error", "#.3g"))])
            yield _create_table(rows, "" if index else title)
        if len(self._get_rated_targets()) > 1:
            yield _create_table(
                [
                    [
                        ("mean of the targets", system.name),
                        *self._format_primary_metric(system.scores, system.scores_by_seed),
                    ]
                    for system in systems
                ]
            )

    def _build_column_tables(self) -> Iterator[Table]:
        for column, groups in self.evaluation.groups.items():
            # UARs over different classes are not comparable, so the class counts are then shown.
            labels = {frozenset(clip.label for clip in group.clips) for group in groups.values()}
            with_classes = len(labels) > 1 and not self.evaluation.has_ratings
            speaker_counts = (len(group.systems[0].scores.by_speaker) for group in groups.values())
            note = _FEW_SPEAKERS_NOTE * any(0 < n < _MIN_SPEAKER_COUNT for n in speaker_counts)
            for index, system in enumerate(self.evaluation.systems):
                rows = [
                    [(column, name), *self._format_group(group, index, with_classes=with_classes)]
                    for name, group in groups.items()
                ]
                yield _create_table(rows, f"{system.title} by {column}{note}")

    def _format_group(self, group: Evaluation, system_index: int, *, with_classes: bool) -> _Row:
        system, clips = group.systems[system_index], group.clips
        speaker_count = len(system.scores.by_speaker)
        row = [
            ("clips", f"{len(clips):,}"),
            ("speakers", f"{speaker_count:,}" if speaker_count else ""),
            ("classes", str(len({clip.label for clip in clips})) if with_classes else ""),
        ]
        row += EvaluationTables(group)._format_primary_metric(
            system.scores, system.scores_by_seed, with_difference=False
        )
        if isinstance(system.scores, ClassificationMetrics):
            interval = self._format_interval(system.scores.weighted_f1_interval)
            return [*row, *self._format_class_metrics(system), ("weighted F1 CI", interval)]
        for name in self.evaluation.classes if len(self.evaluation.classes) > 1 else ():
            value = interval = ""
            if name in system.scores.by_target:
                target, *by_seed = _get_target_metrics(system, name)
                value = self._format_field(by_seed, "ccc")
                interval = self._format_interval(target.ccc_interval)
            row += (name, value), (f"{name} CI", interval)
        return row

    def _build_vote_table(self) -> Table:
        rows = []
        for system in self.evaluation.systems:
            by_seed = system.scores_by_seed
            if all(votes := [getattr(scores, "votes", None) for scores in by_seed]):
                cells = [self._format_field(by_seed, "uar"), self._format_field(votes, "matched")]
                cells += (self._format_field(votes, f, ".3f") for f in ("brier", "divergence"))
                rows.append([system.title, *cells])
        if raters := self.evaluation.raters:
            cells = list(map(format_percent, (raters.uar, raters.matched)))
            rows.append(["raters (leave-one-out)", *cells, f"{raters.brier:.3f}", ""])
        title = "Against the majority (UAR), and against every vote (lower Brier and KL are better)"
        return Table(["", "UAR", "votes matched", "Brier", "KL"], rows, title)

    def _build_pairwise_table(self) -> Table:
        """Compare each pair of requested systems that have the same prior."""
        rows = []
        for first, second in combinations(self.evaluation.requested_systems, 2):
            if first.prior == second.prior:
                by_seed = [scores.over[second.title] for scores in first.scores_by_seed]
                difference = self._format_difference(first.scores.over[second.title], by_seed)
                rows.append([f"{first.title} over {second.title}", difference])
        return Table(["paired", f"{self.evaluation.metric} (95% CI)"], rows)

    def _get_rated_targets(self) -> Mapping[str, results.TargetMetrics]:
        scores = self.evaluation.systems[0].scores
        return {} if isinstance(scores, ClassificationMetrics) else scores.by_target

    def _format_primary_metric(
        self, mean: Any, by_seed: Sequence[Any], *, with_difference: bool = True
    ) -> _Row:
        """Format the UAR or CCC of a system or a target, with the number of excluded clips."""
        metric, excluded_count = self.evaluation.metric, len(self.evaluation.excluded)
        differences = [scores.over_svm for scores in by_seed]
        has_difference = with_difference and mean.over_svm
        over_svm = self._format_difference(mean.over_svm, differences) if has_difference else ""
        return [
            (metric, self._format_field(by_seed, metric.lower())),
            ("excluded", f"{excluded_count:,}" if excluded_count else ""),
            ("95% CI", self._format_interval(getattr(mean, f"{metric.lower()}_interval"))),
            ("over svm (95% CI)", over_svm),
        ]

    def _format_class_metrics(self, system: SystemResult) -> _Row:
        fields = {"accuracy": "accuracy", "macro F1": "macro_f1", "weighted F1": "weighted_f1"}
        return [(name, self._format_field(system.scores_by_seed, f)) for name, f in fields.items()]

    def _format_field(self, by_seed: Sequence[object], field: str, format_spec: str = "") -> str:
        return self.format_seeds([getattr(scores, field) for scores in by_seed], format_spec)

    def _format_interval(self, interval: results.Interval) -> str:
        return (" to " if self.evaluation.has_ratings else "-").join(
            map(self.format_metric, interval)
        )

    def _format_difference(
        self, difference: results.Difference, by_seed: Sequence[results.Difference]
    ) -> str:
        mean, lower, upper = (self.format_metric(value, "+") for value in difference)
        if len(by_seed) > 1:
            mean += f" ± {self.format_metric(stdev(value for value, _, _ in by_seed))}"
        return f"{mean} ({lower}, {upper})"


def format_percent(proportion: float, sign: str = "") -> str:
    """Format a proportion from 0 to 1 as a percentage, without the percent sign."""
    return f"{100 * proportion:{sign}z.1f}"


def _get_target_metrics(system: SystemResult, name: str) -> list[results.TargetMetrics]:
    """Return the mean metrics of the regression target ``name``, and then those of each seed."""
    all_scores = [system.scores, *system.scores_by_seed]
    return [m.by_target[name] for m in all_scores if isinstance(m, results.RegressionMetrics)]


def _create_table(rows: Sequence[_Row], title: str = "") -> Table:
    """Return a table without the columns that are empty in every row."""
    columns = [column for column in zip(*rows, strict=True) if any(text for _, text in column)]
    cells = [[text for _, text in row] for row in zip(*columns, strict=True)]
    return Table([column[0][0] for column in columns], cells, title)
