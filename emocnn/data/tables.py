"""The table parser of manifests and segment files: CSV, workbooks, JSON and Parquet."""

import csv
import gzip
import io
import json
import os
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from dataclasses import field as dataclass_field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from emocnn.audio.source import AudioSource
from emocnn.config import TimeUnit
from emocnn.data import cells
from emocnn.data.columns import (
    FIELDS,
    TIME_FIELDS,
    ColumnMapping,
    TableConfig,
    format_header,
    is_header_for,
    map_columns,
    normalize_header,
)
from emocnn.data.parquet_tables import read_parquet_table
from emocnn.data.times import parse_end_time, parse_time
from emocnn.data.workbooks import Worksheet, read_worksheets
from emocnn.errors import CorpusError, UsageError
from emocnn.utils.text import unescape_cell

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
BINARY_SUFFIXES = (*_WORKBOOK_SUFFIXES, ".parquet")
JSON_SUFFIXES = (".jsonl", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *JSON_SUFFIXES, *BINARY_SUFFIXES)
_FIELD_PARSERS: dict[str, Callable[..., Any]] = {
    "file": str,
    "label": cells.parse_label,
    "speaker": cells.parse_speaker,
    "fold": cells.parse_label,
    "split": cells.parse_split_cell,
    "start": parse_time,
    "end": parse_end_time,
    "duration": parse_end_time,
    "channel": cells.parse_channel,
    "text": lambda cell: cell or None,
    "rater": cells.parse_speaker,
}

_MAX_HEADER_ROW = 50
_MAX_FILE_MEGABYTES = 200
_GZIP_MAGIC = b"\x1f\x8b"
_DELIMITERS = ",;\t|"
_SINGLE_COLUMN_HEADERS = ("file", "path", "filename", "filepath", "label", "emotion")
_ENCODINGS = [
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *(f"cp{page}" for page in (850, 866, 874, 932, 949, *range(1250, 1259))),
    *("big5", "euc-jp", "gb18030", "iso8859-2", "koi8-r", "mac-roman"),
]
_CONFIDENCE_MARGIN = 0.012  # On short files, chardet ranks wrong encodings up to 0.01 higher.

type Row = tuple[int, Sequence[str]]  # The 1-based row number, and the raw cells.


class MissingColumnError(CorpusError):
    """No header of a table has the required field."""


class CellError(ValueError):
    """An invalid cell. It is returned as a value, because it may affect only its own row."""


@dataclass(frozen=True)
class Table:
    """The rows below a header, with the header's column mapping.

    Attributes:
        sources: The audio that is not a file, by the cell that names it.
        messages: Log messages about how the manifest was interpreted.
    """

    path: Path
    columns: ColumnMapping
    rows: Sequence[Row]
    sources: Mapping[str, AudioSource] = dataclass_field(default_factory=dict)
    messages: Sequence[str] = ()

    def get_cells(self, index: int | None) -> list[str]:
        """Return the stripped, unescaped cells of column ``index``; empty ones if it is None."""
        return [get_cell(row, index) for _, row in self.rows]

    def is_unrelated(self, field: str) -> bool:
        """Return whether ``field`` has a generic header, and no cell that confirms it."""
        index = self.columns.fields[field] if field in self.columns.generic_fields else None
        return index is not None and not cells.has_plausible_cell(field, self.get_cells(index))

    def has_invalid_cell(self, field: str) -> bool:
        values = self.parse_column(self.columns.fields[field], _FIELD_PARSERS[field])
        return any(isinstance(value, CellError) for value in values)

    def parse_field(self, field: str, default_unit: TimeUnit | None = None) -> list[Any]:
        """Return each row's value or ``CellError``; None if the column is absent or unrelated.

        Args:
            default_unit: The unit of times for which neither cell nor header specifies one.
        """
        if field not in self.columns.fields or self.is_unrelated(field):
            return [None] * len(self.rows)
        parser, is_time = _FIELD_PARSERS[field], field in TIME_FIELDS
        if is_time:
            parser = partial(parser, unit=self.columns.time_units[field] or default_unit)
        return self.parse_column(self.columns.fields[field], parser, is_numeric=is_time)

    def parse_column[T](
        self, index: int, parser: Callable[[str], T], *, is_numeric: bool = False
    ) -> list[T | CellError]:
        """Apply ``parser`` to each cell of column ``index``.

        Raises:
            CorpusError: ``is_numeric`` is set, and a cell such as 1,265 is ambiguous.
        """
        column, header = self.get_cells(index), self.columns.header[index].strip()
        if is_numeric and (ambiguous := cells.find_ambiguous_number(column)):
            number, _ = self.rows[column.index(ambiguous)]
            raise CorpusError(
                f"{self.path}, row {number}: {ambiguous!r} in column {header} has an ambiguous "
                "comma (thousands or decimal separator); write the number without a comma"
            )

        def parse_cell(cell: str) -> T | CellError:
            try:
                return parser(cell)
            except ValueError as error:
                return CellError(f"{cell[:40]!r} in column {header} {error}")

        return list(map(parse_cell, column))


def get_cell(row: Sequence[str], index: int | None) -> str:
    return unescape_cell(row[index].strip()) if index is not None and index < len(row) else ""


def read_table(
    path: Path, config: TableConfig, required_field: str = "file", *, use_first_match: bool = False
) -> Table:
    """Read the worksheet, or use the delimiter, whose header has ``required_field``."""
    candidates = _read_candidate_tables(path, config)
    return select_table(path, candidates, config, required_field, use_first_match=use_first_match)


def select_table(
    path: Path,
    candidates: Sequence[Iterator[Row]],
    config: TableConfig,
    required_field: str,
    *,
    use_first_match: bool = False,
) -> Table:
    """Return the one of ``candidates``, the readings of ``path``, that has ``required_field``.

    Args:
        use_first_match: Take the first such header, not the one with the most known columns.

    Raises:
        MissingColumnError: No header has ``required_field``.
        CorpusError: The file is malformed, or several worksheets match equally.
    """
    matches = []
    skipped_rows: list[Sequence[str]] = []
    try:
        for rows in candidates:
            for _, row in islice(rows, _MAX_HEADER_ROW):
                if _is_header(row, config, required_field):
                    matches.append((_count_known_columns(row, config), row, rows))
                    break
                skipped_rows.append(row)
            if matches and use_first_match:
                break
        if not matches:
            rows_of_text = ([cell for cell in row if cell.strip()] for row in skipped_rows)
            names = format_header(max(rows_of_text, key=len, default=()))
            raise MissingColumnError(
                f"{path} has no {required_field} column; {names and f'it has {names}; '}name one "
                f"with --column {required_field}=NAME, or add a header such as file,label,speaker"
            )
        best_count, header, rows = max(matches, key=lambda match: match[0])
        tie_count = sum(match[0] == best_count for match in matches)
        if tie_count > 1 and path.suffix.lower() in _WORKBOOK_SUFFIXES:
            raise CorpusError(f"{path} has labels on {tie_count} worksheets; merge them into one")
        return Table(path, map_columns(path, header, config), list(rows))
    except csv.Error as error:
        raise CorpusError(f"{path} cannot be read: {error}; check for an unclosed quote") from None


def _get_target_headers(config: TableConfig) -> set[str]:
    return set(map(normalize_header, (*config.targets, *config.votes)))


def _is_header(row: Sequence[str], config: TableConfig, field: str) -> bool:
    """Return whether ``row`` names ``field``, and is not a title such as "Recording"."""
    headers = [cell for cell in row if cell.strip()]
    names = set(map(normalize_header, headers))
    if field == "label" and names & _get_target_headers(config):
        return True
    allowed_alone = {*_SINGLE_COLUMN_HEADERS, normalize_header(config.get_header(field) or "")}
    is_title = len(headers) == 1 and names.isdisjoint(allowed_alone)
    return not is_title and any(is_header_for(field, header, config) for header in headers)


def _count_known_columns(header: Sequence[str], config: TableConfig) -> int:
    field_count = sum(any(is_header_for(name, cell, config) for cell in header) for name in FIELDS)
    return field_count + len(_get_target_headers(config) & set(map(normalize_header, header)))


def _read_candidate_tables(path: Path, config: TableConfig) -> list[Iterator[Row]]:
    """Return the rows of each worksheet, or the rows under each possible delimiter."""
    suffix = get_format_suffix(path)
    if suffix == ".parquet":  # Its nested columns are never loaded, so it has no size limit.
        table = read_parquet_table(path, config)
        return [enumerate([table.header, *zip(*table.columns, strict=True)])]
    if suffix in _WORKBOOK_SUFFIXES:
        _validate_size(path, path.stat().st_size)
        return list(map(_iter_worksheet_rows, read_worksheets(path)))
    if suffix in JSON_SUFFIXES:
        return [iter_record_rows(read_json_records(path, config))]
    text = read_manifest_text(path, config.encoding)
    readers = (
        csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
        for delimiter in _DELIMITERS
        if delimiter == "," or delimiter in text
    )
    return [enumerate(reader, start=1) for reader in readers]


def get_format_suffix(path: str | Path) -> str:
    """Return the lower-case suffix of ``path``, or for a gzipped text file the one before .gz."""
    stem, suffix = os.path.splitext(os.fspath(path).lower())
    inner_suffix = os.path.splitext(stem)[1]
    return inner_suffix if suffix == ".gz" and inner_suffix not in BINARY_SUFFIXES else suffix


def _validate_size(path: Path, byte_count: int) -> None:
    if byte_count > _MAX_FILE_MEGABYTES * 10**6:
        raise CorpusError(
            f"{path} is over {_MAX_FILE_MEGABYTES} MB, too large for a manifest or a segment file"
        )


def read_manifest_text(path: Path, encoding: str | None = None) -> str:
    """Like ``read_text``, but decompress gzip, and reject content over the size limit."""
    _validate_size(path, path.stat().st_size)
    content = path.read_bytes()
    if content.startswith(_GZIP_MAGIC):
        try:
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(
                _MAX_FILE_MEGABYTES * 10**6 + 1
            )
        except (OSError, EOFError, zlib.error) as error:
            raise CorpusError(f"{path} cannot be decompressed: {error}") from None
        _validate_size(path, len(content))
    return _decode_text(path, content, encoding)


def read_text(path: Path, encoding: str | None = None) -> str:
    """Decode the file ``path``. Without ``encoding``, an ambiguous one raises ``CorpusError``."""
    return _decode_text(path, path.read_bytes(), encoding)


def _decode_text(path: Path, content: bytes, encoding: str | None) -> str:
    best, *alternatives = [encoding] if encoding else _detect_encodings(path, content)
    try:
        text = content.decode(best)
    except LookupError:
        raise UsageError(f"unknown encoding {encoding!r}; try utf-8, cp1252 or gbk") from None
    except UnicodeError:
        raise CorpusError(
            f"{path} is not in the encoding {best}; set the correct one with --encoding"
        ) from None
    for alternative in alternatives:
        if (other_text := content.decode(alternative, errors="replace")) != text:
            pairs = zip(*(t.replace(",", " ").split() for t in (text, other_text)), strict=False)
            word, other_word = next((p for p in pairs if p[0] != p[1]), (text, other_text))
            raise CorpusError(
                f"the encoding of {path} is ambiguous: it has {word[-30:]!r} in {best}, or "
                f"{other_word[-30:]!r} in {alternative}; set --encoding, or save it as UTF-8"
            )
    return text.lstrip("\ufeff")


def _detect_encodings(path: Path, content: bytes) -> list[str]:
    """Return the most probable encoding, followed by those within ``_CONFIDENCE_MARGIN``."""
    from chardet import detect_all

    guesses = detect_all(
        content, ignore_threshold=True, max_bytes=len(content) + 1, include_encodings=_ENCODINGS
    )
    min_confidence = guesses[0]["confidence"] - _CONFIDENCE_MARGIN
    names = [name for g in guesses if g["confidence"] >= min_confidence and (name := g["encoding"])]
    if not names:
        raise CorpusError(f"{path} is not text in a known encoding; save it as CSV in UTF-8")
    return names


def _iter_worksheet_rows(worksheet: Worksheet) -> Iterator[Row]:
    """Yield the non-empty rows, without the columns that cannot have a header."""
    rows = sorted(worksheet.rows.items())
    columns = sorted({column for _, row in rows[:_MAX_HEADER_ROW] for column in row})
    positions = {column: position for position, column in enumerate(columns)}
    for index, row in rows:
        width = max(positions.get(column, -1) for column in row) + 1
        yield index + 1, [row.get(column, "") for column in columns[:width]]


def read_json_records(path: Path, config: TableConfig) -> list[dict[str, Any]]:
    """Read JSON Lines, in which an empty line is an empty record, or one JSON array of objects."""
    text = read_manifest_text(path, config.encoding)
    is_array = text.lstrip().startswith("[")
    try:
        items = json.loads(text) if is_array else list(io.StringIO(text, newline=None))
    except (ValueError, RecursionError) as error:
        raise CorpusError(f"{path} cannot be read as JSON: {error}") from None
    records = []
    for number, item in enumerate(items, start=1):
        try:
            record = item if is_array else json.loads(item.strip() or "{}")
        except ValueError, RecursionError:
            record = None
        if not isinstance(record, dict):
            raise CorpusError(
                f"{path}, {'item' if is_array else 'line'} {number}, is not a JSON object; "
                "a JSON manifest is an array of objects, or has one object on each line"
            )
        records.append(record)
    return records


def iter_record_rows(records: Sequence[Mapping[str, Any]]) -> Iterator[Row]:
    """Yield the keys of all ``records`` as row 0, and then each record's cells."""
    header = list(dict.fromkeys(name for record in records for name in record))
    yield 0, header
    for number, record in enumerate(records, start=1):
        yield number, [cells.format_cell(record.get(name)) for name in header]
