"""Segment records, and the parsers of segment files with named fields: tables and JSON."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from emocnn.config import TimeUnit
from emocnn.data import cells
from emocnn.data.columns import (
    TableConfig,
    is_header_for,
    is_used_column,
    map_columns,
    normalize_header,
)
from emocnn.data.tables import MissingColumnError, Table, get_format_suffix, read_table
from emocnn.data.times import RawInterval, parse_end_time, parse_time
from emocnn.data.transcripts import Utterance, parse_transcript
from emocnn.errors import CorpusError
from emocnn.utils.text import escape_cell

# The exact header, and the syntax of each row, of Whisper's TSV and of whisper.cpp's CSV.
_WHISPER_ROW_PATTERNS = {
    "start\tend\ttext": r"(\d+)\t(\d+)()(?:\t(.*))?",
    "start,end,text": r'(\d*0),(\d*0),()"(.*)"',
    "start,end,speaker,text": r'(\d*0),(\d*0),([01?]),"(.*)"',
}
# The keys of Whisper, WhisperX, whisper.cpp, insanely-fast-whisper, transformers and pyannote.
_SEGMENT_LIST_KEYS = (
    *("segments", "transcription", "speakers", "chunks"),
    *("diarization", "exclusive_diarization", "content", "utterances"),
)
_WHISPER_KEYS = {"language", "word_segments"}
_RECORDING_ID_HEADERS = ("uri", "recordingid", "fileid")
_COLUMN_OPTIONS = "--column start=NAME --column end=NAME"


@dataclass(frozen=True, slots=True)
class SegmentRecord:
    """One entry of a segment file, before its times are converted to seconds.

    Attributes:
        location: The file name and the position in the file, for messages.
        channel: One-based, if the file states it.
        error: Why this entry is invalid. It does not affect the other entries.
    """

    location: str
    interval: RawInterval = field(default_factory=RawInterval)
    speaker: str | None = None
    text: str | None = None
    channel: int | None = None
    error: str | None = None


@dataclass(frozen=True)
class SegmentFile:
    """``records`` are in file order, keyed by recording name, or by None if there is none."""

    records: dict[str | None, list[SegmentRecord]]
    is_whisper_table: bool = False


def build_record(
    location: str,
    start: str,
    end: str,
    speaker: str | None = None,
    text: str | None = None,
    *,
    unit: TimeUnit | None = "s",
    is_duration: bool = False,
) -> SegmentRecord:
    """Build a record that requires both times. With ``is_duration``, ``end`` is a duration."""
    times, error = [], None
    for cell, parse_cell in ((start, parse_time), (end, parse_end_time)):
        try:
            if cells.normalize_name(cell) is None:
                raise ValueError
            times.append(parse_cell(cell, unit))
        except ValueError:
            times.append(None)
            cause = f"{cell[:40]!r} is not a time{' in seconds' if unit == 's' else ''}"
            error = error or (cause if cell else "a time is missing or is not a number")
    interval = RawInterval(times[0], duration=times[1]) if is_duration else RawInterval(*times)
    speaker, text = normalize_speaker(speaker), normalize_text(text)
    return SegmentRecord(location, interval, speaker, text, error=error)


def normalize_text(text: str | None) -> str | None:
    return " ".join((text or "").split()) or None


def normalize_speaker(name: str | None) -> str | None:
    """Return ``name`` with its case preserved, or None for a placeholder such as ``?``."""
    return normalize_text(name) if name and cells.parse_speaker(name) else None


def parse_whisper_table(path: Path, text: str) -> SegmentFile | None:
    """Parse ``text`` if it has exactly the syntax of Whisper or whisper.cpp, or return None.

    A CSV parser would lose rows: Whisper does not escape a quote at the start of a transcript.
    """
    header, *lines = text.rstrip().split("\n")
    if header not in _WHISPER_ROW_PATTERNS:
        return None
    records = []
    for row_number, line in enumerate(lines, start=2):
        if not (match := re.fullmatch(_WHISPER_ROW_PATTERNS[header], line)):
            return None
        start, end, speaker, transcript = match.groups("")
        transcript = re.sub(r'["\\]"', '"', transcript) if "," in header else transcript
        location = f"{path.name}, row {row_number}"
        records.append(build_record(location, start, end, speaker, transcript, unit=None))
    return SegmentFile({None: records}, is_whisper_table=True)


def read_segment_table(path: Path, config: TableConfig) -> SegmentFile:
    """Read a delimited text file, a workbook or a Parquet file with start and end columns."""
    try:
        table = read_table(path, config, "start", use_first_match=True)
    except MissingColumnError:
        raise CorpusError(
            f"{path} is not RTTM, SRT, WebVTT, JSON, a TextGrid, an Audacity label track, or a "
            f"table with start and end columns; map other columns with {_COLUMN_OPTIONS}"
        ) from None
    rows = [(number, row) for number, row in table.rows if row != table.columns.header]
    return _parse_table(replace(table, rows=rows), config, "row", {})


def parse_json(path: Path, text: str, config: TableConfig) -> SegmentFile:
    """Parse the segments in a JSON document or in JSON Lines."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        entries, entry_noun, unit = _load_json_lines(path, text, error), "line", None
    else:
        if transcript := parse_transcript(path, document):
            return _convert_transcript(path, *transcript)
        (entries, unit), entry_noun = _find_segment_list(document), "segment"
    if not entries:
        return SegmentFile({None: []})
    objects = {number: _flatten_segment(entry) for number, entry in entries.items()}
    keys = dict.fromkeys(key for fields in objects.values() for key in fields or ())
    if not any(is_header_for("start", key, config) for key in keys):
        raise CorpusError(
            f"{path} has no list of segments with a start and an end; "
            f"map other keys with {_COLUMN_OPTIONS}"
        )
    header = [key for key in keys if is_used_column(key, config) or _is_recording_id(key)]
    columns = map_columns(path, header, config)
    end_keys = {k for k in keys for f in ("end", "duration") if is_header_for(f, k, config)}
    rows, errors = [], {}
    for number, fields in objects.items():
        row = []
        if fields is None:
            errors[number] = "it is not a JSON object"
        elif "start" in columns.fields and fields.get(header[columns.fields["start"]]) is None:
            errors[number] = "it has no start time"
        elif end_keys.isdisjoint(fields):
            errors[number] = "it has no end time or duration"
        else:  # Table unescapes its cells.
            row = [escape_cell(cells.format_cell(fields.get(key)).strip()) for key in header]
        rows.append((number, row))
    return _parse_table(Table(path, columns, rows), config, entry_noun, errors, unit)


def _convert_transcript(path: Path, utterances: list[Utterance], unit: TimeUnit) -> SegmentFile:
    records = []
    for number, utterance in enumerate(utterances, start=1):
        fields = utterance.start, utterance.end, utterance.speaker, utterance.text
        start, end, speaker, text = map(cells.format_cell, fields)
        record = build_record(
            f"{path.name}, utterance {number}", start, end, speaker, text, unit=unit
        )
        records.append(replace(record, channel=utterance.channel))
    return SegmentFile({None: records})


def _load_json_lines(path: Path, text: str, document_error: Exception) -> dict[int, Any]:
    """Return each line's value by number. ``document_error`` is why ``text`` is not one value."""
    lines = enumerate(text.split("\n"), start=1)
    entries = {number: _try_load_json(line) for number, line in lines if line.strip()}
    if get_format_suffix(path) != ".jsonl" and next(iter(entries.values())) is None:
        raise CorpusError(f"{path} cannot be read as JSON: {document_error}") from None
    return entries


def _find_segment_list(document: Any) -> tuple[dict[int, Any], TimeUnit | None]:
    """Return the entries by number, and the format's time unit."""
    unit: TimeUnit | None = None
    if isinstance(document, dict) and isinstance(document.get("output"), dict):
        document = document["output"]  # A job result of pyannote's hosted API.
    if isinstance(document, dict):
        keys = [key for key in _SEGMENT_LIST_KEYS if isinstance(document.get(key), list)]
        if keys:
            key = max(keys, key=lambda key: _rank_segment_list(document[key]))
            # Many programs write "segments" or "utterances", in any unit.
            is_whisper = key == "segments" and _WHISPER_KEYS & document.keys()
            unit = "s" if is_whisper or key not in ("segments", "utterances") else None
            document = document[key]
    segments = document if isinstance(document, list) else [document]
    return dict(enumerate(segments, start=1)), unit


def _try_load_json(line: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(line)


def _rank_segment_list(entries: list[Any]) -> tuple[bool, bool]:
    """Return a sort key that prefers lists with times, and then lists with speakers."""
    keys = {key for entry in entries for key in _flatten_segment(entry) or ()}
    return "start" in keys, {"start", "speaker"} <= keys


def _flatten_segment(entry: Any) -> dict[str, Any] | None:
    match entry:
        case {"timestamps": {"from": start, "to": end}} | {"timestamp": [start, end]}:
            return {**entry, "start": start, "end": end}
        case {"segment": {"start": start, "end": end}}:  # A pyannote.core annotation.
            return {"start": start, "end": end, "speaker": entry.get("label")}
    return entry if isinstance(entry, dict) else None


def _is_recording_id(header: str) -> bool:
    return normalize_header(header) in _RECORDING_ID_HEADERS


def _parse_table(
    table: Table,
    config: TableConfig,
    row_noun: str,
    row_errors: Mapping[int, str],
    format_unit: TimeUnit | None = None,
) -> SegmentFile:
    """Convert each row to a record. ``row_errors`` is keyed by row number."""
    fields = {f: index for f, index in table.columns.fields.items() if not table.is_unrelated(f)}
    if "start" not in fields or fields.keys().isdisjoint({"end", "duration"}):
        raise CorpusError(
            f"{table.path} needs a start column, and one for end or duration; "
            f"map them with {_COLUMN_OPTIONS}"
        )
    id_indices = [i for i, header in enumerate(table.columns.header) if _is_recording_id(header)]
    if id_indices and config.get_header("file") is None:
        fields.setdefault("file", id_indices[0])
    cell_rows = zip(*map(table.get_cells, fields.values()), strict=True)
    value_columns = (table.parse_field(f, format_unit) for f in ("start", "end", "duration"))
    value_rows = zip(*value_columns, table.parse_field("channel"), strict=True)
    records: dict[str | None, list[SegmentRecord]] = defaultdict(list)
    spellings: dict[str, str] = {}
    recording = None
    for (number, _), row_cells, values in zip(table.rows, cell_rows, value_rows, strict=True):
        row = dict(zip(fields, row_cells, strict=True))
        recording = row.get("file") or recording  # Often given only in its first row.
        if number not in row_errors and cells.is_filler_row(row_cells):
            continue
        cell_errors = (str(value) for value in values if isinstance(value, ValueError))
        error = row_errors.get(number) or next(cell_errors, None)
        start, end, duration, channel = (None if isinstance(v, ValueError) else v for v in values)
        # Only a row that names a recording can stand for all of it.
        if not (error or start or end or duration or row.get("file")):
            error = "it has no start, end or duration"
        if speaker := normalize_speaker(row.get("speaker")):
            speaker_id = cells.get_canonical_id(cells.normalize_name(speaker) or "")
            speaker = spellings.setdefault(speaker_id, speaker)
        location, text = f"{table.path.name}, {row_noun} {number}", normalize_text(row.get("text"))
        interval = RawInterval(start, end, duration)
        records[recording].append(SegmentRecord(location, interval, speaker, text, channel, error))
    return SegmentFile(dict(records) or {None: []})
