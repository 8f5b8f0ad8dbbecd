"""``--summary``: a table with a row for each speaker of each recording."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from emocnn.data.output_paths import validate_output, validate_suffix
from emocnn.errors import UsageError
from emocnn.inference.ranking import RankBy, Ranking
from emocnn.inference.results import PEAK_FIELDS, Prediction, SpeakerSummary, summarise
from emocnn.reports.readers import is_summary_file
from emocnn.reports.writers import SUMMARY_FIELDS, format_row, name_input_columns
from emocnn.utils.atomic_io import PathLike, write_text_atomically


def write_summary(
    results: Iterable[Prediction], path: PathLike, *, by: RankBy = None, overwrite: bool = False
) -> None:
    """Write ``summarise(results, by)`` as CSV, or as TSV if ``path`` ends in .tsv.

    Args:
        overwrite: Replace ``path`` even if it is not an earlier summary.
    """
    validate_summary_suffix(path := Path(path))
    summaries = summarise(results, by)
    headers = dict.fromkeys(header for summary in summaries for header in summary.metadata)
    recognizer = partial(is_summary_file, input_columns=name_input_columns(headers).values())
    validate_output(path, (), recognizer, overwrite=overwrite)
    first = summaries[0] if summaries else SpeakerSummary("", None, 0, 0)
    write_summary_table(summaries, path, list(first.outputs), bool(first.ratings), by, headers)


def validate_summary_suffix(path: Path) -> None:
    if path == Path("-"):
        raise UsageError("--summary takes the path of a .csv or .tsv file, not -")
    validate_suffix(path, (".csv", ".tsv"))


def write_summary_table(
    summaries: Sequence[SpeakerSummary],
    path: Path,
    output_names: Sequence[str],
    is_regression: bool,
    by: RankBy,
    input_headers: Collection[str],
) -> None:
    """Write the validated ``path``. With ``by``, the column ``score`` has the ranked sum."""
    has_score = by is not None and output_names
    ranking = Ranking.from_names(by, output_names, is_regression) if has_score else None
    prefix, peak_fields = ("predicted", ()) if is_regression else ("share", PEAK_FIELDS)
    input_columns = name_input_columns(input_headers)

    def build_rows() -> Iterator[dict[str, object]]:
        for summary in summaries:
            row = {name: getattr(summary, name) for name in (*SUMMARY_FIELDS, *peak_fields)}
            row |= {f"{prefix}_{name}": value for name, value in summary.outputs.items()}
            row |= {input_columns[header]: cell for header, cell in summary.metadata.items()}
            yield row | {"score": ranking and ranking.compute_value(summary.outputs)}

    columns = [*SUMMARY_FIELDS, *(f"{prefix}_{name}" for name in output_names), *peak_fields]
    columns += [*["score"] * bool(ranking), *input_columns.values()]
    delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
    with write_text_atomically(path) as file:
        file.write(format_row(delimiter, columns))
        file.writelines(format_row(delimiter, columns, row) for row in build_rows())
