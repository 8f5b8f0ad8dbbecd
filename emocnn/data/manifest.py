"""Manifests: tables that list clips with their labels, speakers, splits and times."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from emocnn.audio.source import AudioSource, Segment
from emocnn.callbacks import NULL_OBSERVER, Observer
from emocnn.data.cells import is_filler_row, match_split_name, parse_number, parse_vote_count
from emocnn.data.columns import (
    FIELDS,
    METADATA_PREFIX,
    TIME_FIELDS,
    ColumnMapping,
    TableConfig,
    normalize_header,
)
from emocnn.data.corpora import decode_msp_podcast_column
from emocnn.data.fixed_splits import name_test_sets
from emocnn.data.labels import canonicalize_names
from emocnn.data.manifest_formats import read_manifest_table, resolve_sources
from emocnn.data.tables import TABLE_SUFFIXES, CellError, Row, Table, get_cell
from emocnn.data.times import RawInterval, RawTime, resolve_intervals
from emocnn.data.types import Clip
from emocnn.data.votes import add_omitted_vote_columns, assign_majority_labels, merge_duplicate_rows
from emocnn.errors import CorpusError
from emocnn.utils.text import format_count

HUGGING_FACE_NAMES = ["metadata.csv", "metadata.jsonl", "metadata.parquet"]
_DEFAULT_NAMES = [f"labels{suffix}" for suffix in TABLE_SUFFIXES if suffix not in (".txt", ".json")]
# In prediction, these replace invalid cells, which then affect only their own rows.
_INVALID_CELL_VALUES = {"split": None, **dict.fromkeys(TIME_FIELDS, RawTime(math.nan, "s"))}
_FOOTER_NAMES = ("total", "totals", "grandtotal", "sum", "average", "mean")
_MAX_MULTILINE_CELL_LENGTH = 255


@dataclass(frozen=True, slots=True)
class ManifestRow:
    """A parsed row, with all of its raw ``cells``.

    Attributes:
        clip: Its file is unresolved and may be empty. Times without a unit are taken as seconds.
        interval: The times as written.
    """

    number: int
    clip: Clip
    rater: str | None
    cells: Sequence[str]
    interval: RawInterval


@dataclass(frozen=True)
class Manifest:
    """The parsed rows, their ``Table.sources``, and log messages about how they were read."""

    columns: ColumnMapping
    rows: list[ManifestRow]
    sources: Mapping[str, AudioSource]
    messages: Sequence[str]

    def get_column(self, header: str) -> list[str] | None:
        """Return the cells under the lower-case ``header``, or None if there is no such column."""
        names = [name.strip().lower() for name in self.columns.header]
        if header not in names:
            return None
        index = names.index(header)
        return [get_cell(row.cells, index) for row in self.rows]


def find_manifests(directory: Path) -> list[Path]:
    """Return the manifest of ``directory``, or else those of its split subdirectories."""
    if manifest_path := _find_manifest(directory):
        return [manifest_path]
    root = directory / "data" if (directory / "data").is_dir() else directory
    subdirectories = (root / name for name in _list_directory(root) if match_split_name(name))
    return list(filter(None, map(_find_manifest, sorted(subdirectories))))


def _find_manifest(directory: Path) -> Path | None:
    names = {name.lower(): name for name in _list_directory(directory)}
    found = (names[name] for name in _DEFAULT_NAMES + HUGGING_FACE_NAMES if name in names)
    return next((directory / name for name in found), None)


def _list_directory(directory: Path) -> list[str]:
    try:
        return os.listdir(directory)
    except OSError:
        return []


def load_manifest_clips(
    path: Path,
    config: TableConfig,
    files: Sequence[str] | None = None,
    observer: Observer = NULL_OBSERVER,
) -> list[Clip]:
    """Return the clips of the manifest ``path`` in row order, with paths and times resolved.

    If ``config.is_labeled``, the rows of one clip are merged.

    Args:
        files: The files that the manifest is expected to describe.

    Raises:
        CorpusError: The manifest is invalid, or none of its files is found.
    """
    manifest = read_manifest(path, config)
    rows = [row for row in manifest.rows if row.clip.file]
    if not rows:
        raise CorpusError(f"{path} has a header but lists no files")
    sources = resolve_sources(path, [row.clip.file for row in rows], files, manifest.sources)
    is_found = os.path.exists if files is None else set(files).__contains__
    if not any(source.is_in_memory or is_found(source.name) for source in sources.values()):
        raise CorpusError(
            f"none of the files in {path} was found (row {rows[0].number} has "
            f"{rows[0].clip.file}); paths must be relative to the manifest's directory"
        )
    clips = [replace(row.clip, source=sources[row.clip.file], corpus=str(path)) for row in rows]
    if any(row.interval.units for row in rows):
        intervals = [(row.interval, sources[row.clip.file]) for row in rows]
        pairs = zip(clips, resolve_intervals(path, intervals, config.time_unit), strict=True)
        clips = [clip.with_segment(start=times.start, end=times.end) for clip, times in pairs]
    for message in manifest.messages:
        observer.note(message)
    if numbers := [row.number for row in manifest.rows if not row.clip.file]:
        row_count = format_count(len(numbers), "row")
        observer.note(f"Ignoring {row_count} of {path} without a file, first row {numbers[0]}")
    return merge_duplicate_rows(clips, [row.rater for row in rows]) if config.is_labeled else clips


def read_manifest(
    path: Path, config: TableConfig | None = None, *, required_field: str = "file"
) -> Manifest:
    """Parse the data rows under the header that has ``required_field``. No audio is accessed."""
    config = config or TableConfig()
    table = read_manifest_table(path, config, required_field)
    table = add_omitted_vote_columns(replace(table, rows=list(_iter_data_rows(table))), config)
    return parse_manifest(table, is_labeled=config.is_labeled)


def _iter_data_rows(table: Table) -> Iterator[Row]:
    """Skip filler rows, repeated headers and footers of totals."""
    columns, fields = table.columns, table.columns.fields
    indices = [*fields.values(), *columns.votes.values(), *columns.ratings.values()]
    header = [normalize_header(columns.header[index]) for index in indices]
    for number, row in table.rows:
        if any(
            len(cell) > _MAX_MULTILINE_CELL_LENGTH and "\n" in cell
            for index, cell in enumerate(row)
            if index in indices and index != fields.get("text")
        ):
            raise CorpusError(
                f"{table.path} cannot be read: row {number} spans several lines; "
                "check for an unclosed quote"
            )
        cells = [get_cell(row, index) for index in indices]
        is_header = all(normalize_header(c) == name for c, name in zip(cells, header, strict=True))
        file, label = get_cell(row, fields.get("file")), get_cell(row, fields.get("label"))
        is_footer = normalize_header(file) in _FOOTER_NAMES and not any(map(str.isalpha, label))
        if not (is_filler_row(cells) or is_header or is_footer):
            yield number, row


def parse_manifest(table: Table, *, is_labeled: bool = True) -> Manifest:
    """Parse every row of ``table``. An invalid cell raises ``CorpusError``.

    Args:
        is_labeled: False for prediction, where an invalid time is NaN, an invalid split is None,
            and speakers keep their case.
    """
    fields = table.columns.fields
    values = {field: _parse_field(table, field, is_labeled) for field in FIELDS}
    time_columns = [values[field] for field in TIME_FIELDS]
    intervals = list(map(RawInterval, *time_columns, strict=True))
    votes = _parse_votes(table, values["label"])
    ratings = _parse_numeric_columns(table, table.columns.ratings, parse_number)
    metadata = _read_metadata(table, is_labeled)
    clips = []
    for index, interval in enumerate(intervals):
        row, times = {field: values[field][index] for field in FIELDS}, interval.to_segment()
        segment = Segment(times.start, times.end, row["channel"], row["speaker"], row["text"])
        attributes = {field: row[field] for field in ("label", "split", "fold")}
        attributes |= {"votes": votes[index], "ratings": ratings[index] or None}
        source = AudioSource(row["file"] or "")
        clips.append(Clip(source, segment, metadata=metadata[index], **attributes))
    clips = assign_majority_labels(canonicalize_names(clips))
    if is_labeled:
        clips = name_test_sets(clips, table.get_cells(fields.get("split")))
    else:
        clips = _restore_speaker_case(clips, table.get_cells(fields.get("speaker")))
    rows = [
        ManifestRow(number, clips[index], values["rater"][index], cells, intervals[index])
        for index, (number, cells) in enumerate(table.rows)
    ]
    messages = [*table.messages, *_describe_columns(table, is_labeled)]
    return Manifest(table.columns, rows, table.sources, messages)


def _describe_columns(table: Table, is_labeled: bool) -> Iterator[str]:
    """Yield a message for each unmatched ``--column`` and each ignored generic column."""
    path, columns = table.path, table.columns
    for field, header in columns.unmatched_headers.items():
        yield f"Warning: {path} has no column {header} for --column, so its column {field} is used"
    for field, index in columns.fields.items():
        is_used = is_labeled or field != "split"
        if is_used and table.is_unrelated(field) and table.has_invalid_cell(field):
            name = columns.header[index].strip()
            expected = "train, dev or test" if field == "split" else "an audio channel"
            yield f"Ignoring the column {name} of {path}: none of its cells names {expected}"


def _read_metadata(table: Table, is_labeled: bool) -> list[dict[str, str]]:
    """Return each row's cells in the columns that the command does not otherwise use."""
    columns = table.columns
    unused = {"rater"} if is_labeled else {"rater", "label", "split", "fold"}
    used = {i for f, i in columns.fields.items() if f not in unused and not table.is_unrelated(f)}
    used |= {*columns.votes.values(), *columns.ratings.values()}
    indices: dict[str, int] = {}
    for index in range(len(columns.header)):
        name = get_cell(columns.header, index).removeprefix(METADATA_PREFIX)
        if index not in used and (name or any(table.get_cells(index))):
            is_unique = name and name not in indices
            indices[name if is_unique else f"{name or 'column'}_{index + 1}"] = index
    return [{name: get_cell(row, i) for name, i in indices.items()} for _, row in table.rows]


def _parse_field(table: Table, field: str, is_labeled: bool) -> list[Any]:
    values = table.parse_field(field)
    if not is_labeled and field in _INVALID_CELL_VALUES:
        return [_INVALID_CELL_VALUES[field] if isinstance(v, CellError) else v for v in values]
    _validate_cells(table, values, f"; correct it, or ignore the column with --column {field}=")
    header = list(map(normalize_header, table.columns.header))
    index = table.columns.fields.get(field)
    return values if index is None else decode_msp_podcast_column(header, index, values)


def _validate_cells(table: Table, values: list[Any], hint: str = "") -> None:
    for (number, _), value in zip(table.rows, values, strict=True):
        if isinstance(value, CellError):
            raise CorpusError(f"{table.path}, row {number}: {value}{hint}")


def _parse_numeric_columns(
    table: Table, indices: Mapping[str, int], parser: Callable[[str], Any]
) -> list[dict[str, float]]:
    """Return each row's numbers by the keys of ``indices``, omitting missing ones."""
    rows: list[dict[str, float]] = [{} for _ in table.rows]
    for name, index in indices.items():
        values: list[Any] = table.parse_column(index, parser, is_numeric=True)
        _validate_cells(table, values)
        for row, value in zip(rows, values, strict=True):
            if value is not None:
                row[name] = value
    return rows


def _parse_votes(table: Table, labels: Sequence[str | None]) -> list[dict[str, float] | None]:
    """Return each row's votes. A label that contradicts them was edited, and overrides them."""
    rows = _parse_numeric_columns(table, table.columns.votes, parse_vote_count)
    if table.columns.has_vote_rows:
        return [{label: 1.0} if label else None for label in labels]
    if "label" in table.columns.fields:
        pairs = zip(rows, labels, strict=True)
        rows = [v if v and v.get(label or "") == max(v.values()) else {} for v, label in pairs]
    return [votes if any(votes.values()) else None for votes in rows]


def _restore_speaker_case(clips: Sequence[Clip], cells: Sequence[str]) -> list[Clip]:
    """Return ``clips`` with each speaker spelled as in their first entry of ``cells``."""
    spellings: dict[str, str] = {}
    return [
        clip.with_segment(speaker=spellings.setdefault(clip.speaker, " ".join(cell.split())))
        if clip.speaker
        else clip
        for clip, cell in zip(clips, cells, strict=True)
    ]
