"""``emocnn evaluate``"""

import shlex
import sys
from collections.abc import Iterable
from enum import StrEnum
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any, get_args

from typer import Option

import emocnn
from emocnn import config
from emocnn.cli import console
from emocnn.cli.options import DataArgument, add_options, format_examples

if TYPE_CHECKING:
    from emocnn.evaluation.results import Evaluation
    from emocnn.reports.evaluation_tables import EvaluationTables, GroupTable, Table

EXAMPLES = format_examples(
    "evaluate audio/ --arch dcnn --report report.html",
    "evaluate feats.npy --arch attention --arch dcnn --seeds 3",
    "evaluate labels.csv --group-by gender --table results.tex",
    "evaluate corpus-a/ corpus-b/ corpus-c/",
    "evaluate audio/ --model whisper --model is09",
    "evaluate audio/ --init default",
    "evaluate ratings.csv --target arousal --target valence",
)
_MAX_GROUP_ROW_COUNT = 24
# typer requires an enum for a repeatable choice.
_Architecture = StrEnum("_Architecture", get_args(config.ArchitectureName))  # type: ignore[misc]


@add_options(config.CrossValidationConfig)
@add_options(config.TrainingConfig)
@add_options(config.ReportConfig)
@add_options(config.DataConfig)
@add_options(config.RuntimeConfig)
def run_command(
    data: DataArgument = None,
    arch: Annotated[
        list[_Architecture] | None,
        Option(
            help="Cross-validate this architecture. Repeatable.  "
            "[default: dcnn, or attention without audio]"
        ),
    ] = None,
    model: Annotated[
        list[str] | None,
        Option("--model", metavar="MODEL", help="Evaluate this trained model instead. Repeatable."),
    ] = None,
    prior: Annotated[
        config.Prior | None,
        Option(
            help="Evaluate --model with this prior only.  [default: both, given a neutral class]"
        ),
    ] = None,
    **options: Any,
) -> None:
    """Measure accuracy on unseen speakers, against an SVM baseline.

    Several inputs are treated as corpora, for leave-one-corpus-out cross-validation.
    """
    options |= {"arch": list(map(str, arch or ())), "model": model, "prior": prior}
    command = shlex.join(["emocnn", *sys.argv[1:]])
    with console.ConsoleObserver() as observer:
        evaluation = emocnn.evaluate(data or None, command=command, observer=observer, **options)
        print_evaluation(evaluation)
        paths = [*map(options.get, ["json", "predictions", "report"]), *options.get("table", ())]
        for path in filter(None, paths):
            observer.note(f"Wrote {path}")


def print_evaluation(evaluation: Evaluation) -> None:
    """Print the metrics by group, the confusion matrices, and last the summary."""
    from emocnn.evaluation.results import ClassificationMetrics
    from emocnn.reports.evaluation_tables import EvaluationTables

    tables = EvaluationTables(evaluation)
    for group_table in tables.build_group_tables():
        _print_group_table(group_table, tables)
    for test_set, subset in tables.test_sets.items():
        for system in subset.requested_systems:
            if isinstance(system.scores, ClassificationMetrics):
                title = f"{system.title} on {test_set}" if test_set else system.title
                kind = "mean confusion matrix" if len(system.by_seed) > 1 else "confusion matrix"
                console.print_heading(f"{title}: {kind} (rows true, columns predicted)")
                counts = [[round(count, 1) for count in row] for row in system.scores.confusion]
                console.print_confusion_matrix(evaluation.classes, counts)
    _print_tables(tables.build_column_tables())
    for name, text in tables.build_summary().items():
        console.print_wrapped(text, name, 10)
    print()
    _print_tables(tables.build_comparison_tables())


def _print_tables(tables: Iterable[Table]) -> None:
    for table in tables:
        console.print_heading(table.title)
        console.print_table(table.header, table.rows)


def _print_group_table(table: GroupTable, tables: EvaluationTables) -> None:
    evaluation, groups, format_seeds = tables.evaluation, table.rows, tables.format_seeds
    if len(groups) > _MAX_GROUP_ROW_COUNT:
        console.print_heading(f"The 5 lowest and 5 highest of {len(groups):,}; --json lists all")
        ranked = sorted(groups, key=lambda group: fmean(group.metrics[0]))
        groups = ranked[:5] + ranked[-5:]
    rows = [[name, f"{count:,}", *map(format_seeds, metrics)] for name, count, metrics in groups]
    by_system = zip(*(group.metrics for group in table.rows), strict=True)
    means = (list(map(fmean, zip(*by_group, strict=True))) for by_group in by_system)
    titles = [system.title for system in evaluation.systems]
    header = [f"{evaluation.metric} by {table.kind}", "clips", *titles]
    console.print_table(header, [*rows, ["mean", "", *map(format_seeds, means)]])
