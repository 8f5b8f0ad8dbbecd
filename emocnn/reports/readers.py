"""Recognize the output files of ``predict``, which it may overwrite.

Only unmodified output is accepted: an added column or a corrected label is the user's work.
"""

import csv
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, get_args

from emocnn.data.output_paths import is_recognized
from emocnn.errors import Status
from emocnn.inference.results import PEAK_FIELDS
from emocnn.reports.display import format_single_line
from emocnn.reports.writers import (
    DEFAULT_TIER,
    OUTPUT_PREFIXES,
    RESULT_FIELDS,
    SUMMARY_FIELDS,
    TABLE_HEADER,
)
from emocnn.utils.atomic_io import PARTIAL_SUFFIX
from emocnn.utils.text import escape_cell, unescape_cell

type _LineMatcher = Callable[[Iterator[str]], bool]

_MAX_LINE_LENGTH = 2**20
_REQUIRED_FIELDS = {"file", "status", "label", "message"}
# The grammar of display.format_prediction.
_RATINGS_PATTERN = r".+≈-?\d+\.\d{3}"
_PREDICTION_PATTERN = rf"(.+ \(\d+%(, uncertain)?\)|{_RATINGS_PATTERN})"


def is_results_file(
    path: Path,
    format: str = "audacity",
    class_names: Sequence[str] | None = None,
    input_columns: Collection[str] = (),
) -> bool:
    """Return whether ``predict`` wrote ``path``.

    Audacity labels have no header and no probabilities, so they are accepted only if ``format``
    is "audacity" and, where ``class_names`` is given, every label is one of them.
    ``input_columns`` are the columns that a manifest passes through; any other was added.
    """
    fields = RESULT_FIELDS.union(input_columns)
    matchers: list[_LineMatcher] = [
        _is_table,
        partial(_is_json, fields),
        partial(_is_delimited, ",", fields),
        partial(_is_delimited, "\t", fields),
        _is_subtitles,
        _is_textgrid,
    ]
    if format == "audacity":
        matchers.append(partial(_is_audacity, class_names))
    return is_recognized(path, partial(_is_parquet, fields)) or any(
        is_recognized(path, partial(_match_lines, matcher)) for matcher in matchers
    )


def is_summary_file(path: Path, input_columns: Collection[str] = ()) -> bool:
    """Return whether ``path`` has the header of ``--summary``, without an added column."""
    fields = {*SUMMARY_FIELDS, *PEAK_FIELDS, "score", *input_columns}

    def is_summary(lines: Iterator[str]) -> bool:
        first_line = next(lines, "")
        delimiter = "\t" if first_line.startswith("file\t") else ","
        header = next(csv.reader(chain([first_line], lines), delimiter=delimiter))
        return tuple(header[:3]) == SUMMARY_FIELDS and _has_only_fields(header, fields)

    return is_recognized(path, partial(_match_lines, is_summary))


def _match_lines(matcher: _LineMatcher, path: Path) -> bool:
    with path.open(encoding="utf-8", newline="") as file:
        lines: Iterator[str] = iter(partial(file.readline, _MAX_LINE_LENGTH), "")
        if path.suffix == PARTIAL_SUFFIX:  # An interrupted run may stop within a line.
            lines = (line for line in lines if line.endswith(("\n", "\r")))
        return matcher(lines)


def _is_nonempty_and_all(checks: Iterable[object]) -> bool:
    remaining = iter(checks)
    return bool(next(remaining, False)) and all(remaining)


def _is_valid_record(record: Mapping[str, Any], probabilities: Mapping[str, float]) -> bool:
    if record["status"] not in get_args(Status):
        return False
    return not probabilities or probabilities.get(record["label"]) == max(probabilities.values())


def _has_only_fields(names: Iterable[str], fields: Collection[str]) -> bool:
    return all(
        name in fields or unescape_cell(name) in fields or name.startswith(OUTPUT_PREFIXES)
        for name in names
    )


def _is_valid_header(names: Collection[str], fields: Collection[str]) -> bool:
    return _REQUIRED_FIELDS.issubset(names) and _has_only_fields(names, fields)


def _is_valid_row(row: Mapping[str, Any], escape: Callable[[str], str] = str) -> bool:
    probabilities = {
        escape(name.removeprefix("p_")): float(value)
        for name, value in row.items()
        if name.startswith("p_") and value not in ("", None)
    }
    return _is_valid_record(row, probabilities)


def _is_table(lines: Iterator[str]) -> bool:
    return next(lines, "").rstrip() == TABLE_HEADER


def _is_json(fields: Collection[str], lines: Iterator[str]) -> bool:
    """Match JSON Lines, or an array with one record on each line."""

    def is_valid(line: str) -> bool:
        if line in ("[", "]"):
            return True
        match record := json.loads(line.removesuffix(",")):
            case {"label": str() | None, "probabilities": dict() | None} if _is_valid_header(
                record, fields
            ):
                probabilities = record["probabilities"] or {}
                is_numeric = all(isinstance(value, float) for value in probabilities.values())
                return is_numeric and _is_valid_record(record, probabilities)
        return False

    return _is_nonempty_and_all(is_valid(line.rstrip()) for line in lines)


def _is_delimited(delimiter: str, fields: Collection[str], lines: Iterator[str]) -> bool:
    rows = csv.reader(lines, delimiter=delimiter)
    header = next(rows, [])
    return _is_valid_header(header, fields) and all(
        _is_valid_row(dict(zip(header, row, strict=True)), escape_cell) for row in rows
    )


def _is_parquet(fields: Collection[str], path: Path) -> bool:
    with path.open("rb") as file:
        if file.read(4) != b"PAR1":
            return False
        from pyarrow import ArrowException, parquet

        try:
            parquet_file = parquet.ParquetFile(file)
            rows = (row for batch in parquet_file.iter_batches(1024) for row in batch.to_pylist())
            return _is_valid_header(parquet_file.schema_arrow.names, fields) and all(
                map(_is_valid_row, rows)
            )
        except ArrowException, OSError, TypeError:
            return False


def _is_subtitles(lines: Iterator[str]) -> bool:
    """Match WebVTT or SRT in which the text of every cue begins with a prediction."""

    def is_valid(block: list[str]) -> bool:
        match block[1:] if block[0].isdecimal() else block:
            case ["WEBVTT"]:
                return True
            case [timing, prediction] | [timing, prediction, _]:
                return " --> " in timing and bool(re.fullmatch(_PREDICTION_PATTERN, prediction))
        return False

    blocks = (block for has_text, block in groupby(map(str.strip, lines), bool) if has_text)
    return _is_nonempty_and_all(is_valid(list(islice(block, 5))) for block in blocks)


def _is_textgrid(lines: Iterator[str]) -> bool:
    """Match a TextGrid in which every tier contains predictions and no other text."""
    if next(lines, "").strip() != 'File type = "ooTextFile"':
        return False
    tiers: list[tuple[str, list[str]]] = []
    for line in lines:
        key, _, value = line.strip().partition(" = ")
        if key == "name":
            tiers.append((value[1:-1], []))
        elif key == "text" and tiers:
            tiers[-1][1].append(value[1:-1])
    return tiers == [(DEFAULT_TIER, [""])] or _is_nonempty_and_all(
        _is_nonempty_and_all(
            re.fullmatch(rf"{_PREDICTION_PATTERN}(: .*)?", text) for text in texts if text
        )
        for _, texts in tiers
    )


def _is_audacity(class_names: Sequence[str] | None, lines: Iterator[str]) -> bool:
    def is_valid(line: str) -> bool:
        start, end, label = line.rstrip("\r\n").split("\t")
        # Audacity itself writes six decimals.
        has_times = all(time == f"{float(time):.3f}" for time in (start, end))
        has_class = class_names is None or any(
            f": {format_single_line(name)}: " in f": {label}: " for name in class_names
        )
        return has_times and (has_class or bool(re.match(_RATINGS_PATTERN, label)))

    return _is_nonempty_and_all(map(is_valid, lines))
