"""Predictions as JSON, CSV, TSV, Parquet, Audacity labels, WebVTT, SRT and Praat TextGrid."""

import csv
import html
import io
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from operator import attrgetter
from typing import Any, BinaryIO

from emocnn.config import PredictionConfig
from emocnn.data.types import Clip
from emocnn.features.recording import MAX_UTTERANCE_SECONDS
from emocnn.inference.results import PEAK_FIELDS, Postprocessor, Prediction
from emocnn.reports.display import format_prediction, format_single_line
from emocnn.utils.text import (
    escape_cell,
    escape_control_characters,
    escape_path_cell,
    escape_surrogates,
    natural_sort_key,
)

DEFAULT_TIER = "emotion"
# Identifies a table file, whose other lines are free text.
TABLE_HEADER = "# emocnn predict"
RESULT_FIELDS = frozenset(
    {"file", "start", "end", "status", "label", "probabilities", "ratings", "shares"}
    | {"message", "uncertain", "model", "speaker", "text", *PEAK_FIELDS}
)
SUMMARY_FIELDS = ("file", "speaker", "seconds")
OUTPUT_PREFIXES = ("p_", "predicted_", "share_")  # Of the columns that are named after a class.

_RESERVED_NAMES = RESULT_FIELDS | {*SUMMARY_FIELDS, "score"}
_TIME_FIELDS = ("start", "end", "peak_start", "seconds")
_SEGMENT_FIELDS = ("speaker", "text")
# SRT has no escapes, so characters that players parse as markup become their full-width forms.
_SRT_REPLACEMENTS = str.maketrans({mark: chr(ord(mark) + 0xFEE0) for mark in "<>{}"})
_PARQUET_ROW_GROUP_SIZE = 2**14
_PARQUET_TYPES = dict.fromkeys([*_TIME_FIELDS, "peak_probability"], "float64")


@dataclass(frozen=True)
class ResultSchema:
    """The fields of a run's predictions, which a header needs before the first one exists.

    Attributes:
        output_names: The classes or the ratings.
        known_fields: Which of "speaker" and "text" the inputs provide.
        can_split_channels: Whether a speaker can be a channel's or a diarized speaker's number.
        durations: The seconds decoded so far of each file, updated during the run.
        has_shares: Whether a result can be that of a long clip, with shares and a peak.
        input_columns: Maps each manifest header that is passed through to its column's name.
    """

    output_names: Sequence[str]
    is_regression: bool
    has_times: bool
    known_fields: Sequence[str]
    can_split_channels: bool
    is_chronological: bool
    durations: dict[str, float] = field(default_factory=dict)
    has_shares: bool = False
    input_columns: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_clips(
        cls, clips: Sequence[Clip], postprocessor: Postprocessor, config: PredictionConfig
    ) -> ResultSchema:
        segments = [clip.segment for clip in clips]
        is_segmented = config.segments is not None or any(item.has_times for item in segments)
        has_long_clip = any(
            item.end is None or item.end - (item.start or 0) > MAX_UTTERANCE_SECONDS - 0.001
            for item in segments
        )
        is_pooled = has_long_clip and not config.needs_segmentation
        has_times = config.timeline or is_segmented
        has_speakers = config.can_split_channels or (config.diarize and has_times)
        return cls(
            postprocessor.output_names,
            postprocessor.is_regression,
            has_times,
            known_fields=[name for name in _SEGMENT_FIELDS if any(map(attrgetter(name), segments))],
            can_split_channels=has_speakers or any(item.channel for item in segments),
            is_chronological=not is_segmented and not config.top,
            has_shares=is_pooled and not postprocessor.is_regression,
            input_columns=name_input_columns(name for clip in clips for name in clip.metadata),
        )

    @property
    def output_columns(self) -> list[str]:
        prefix = "predicted" if self.is_regression else "p"
        return [f"{prefix}_{name}" for name in self.output_names]

    @property
    def share_columns(self) -> list[str]:
        return [f"share_{name}" for name in self.output_names] * self.has_shares

    @property
    def columns(self) -> list[str]:
        """The header of CSV, TSV and Parquet."""
        return [
            *["file", *["start", "end"] * self.has_times, "status", "label"],
            *[*self.output_columns, "message", "uncertain", "model"],
            *dict.fromkeys([*["speaker"] * self.can_split_channels, *self.known_fields]),
            *[*self.share_columns, *PEAK_FIELDS * self.has_shares, *self.input_columns.values()],
        ]


def name_input_columns(headers: Iterable[str]) -> dict[str, str]:
    """Map manifest headers to column names. One that emocnn's outputs use gets ``input_``."""
    names = {header: header for header in headers}
    for header, name in names.items():
        if name.lower() in _RESERVED_NAMES or name.lower().startswith(OUTPUT_PREFIXES):
            while name in names.values():
                name = f"input_{name}"
            names[header] = name
    return names


def _build_record(prediction: Prediction, schema: ResultSchema) -> dict[str, Any]:
    segment = {name: getattr(prediction, name) for name in _SEGMENT_FIELDS}
    long_clip_fields = {name: getattr(prediction, name) for name in ("shares", *PEAK_FIELDS)}
    return {
        "file": prediction.file,
        **({"start": prediction.start, "end": prediction.end} if schema.has_times else {}),
        "status": prediction.status,
        "label": prediction.label,
        "probabilities": prediction.probabilities,
        **({"ratings": prediction.ratings} if schema.is_regression else {}),
        "message": prediction.message,
        **(long_clip_fields if prediction.shares else {}),
        "uncertain": prediction.uncertain,
        "model": prediction.model,
        **{name: value for name, value in segment.items() if value or name in schema.known_fields},
        **{name: prediction.metadata.get(key) for key, name in schema.input_columns.items()},
    }


def _flatten_record(record: dict[str, Any], schema: ResultSchema) -> dict[str, Any]:
    outputs, shares = record.get("ratings") or record["probabilities"], record.get("shares")
    for columns, values in ((schema.output_columns, outputs), (schema.share_columns, shares)):
        if values:
            record |= zip(columns, map(values.get, schema.output_names), strict=False)
    return record


def _serialize_prediction(prediction: Prediction, schema: ResultSchema) -> str:
    record = _build_record(prediction, schema)
    for name in record.keys() & {"probabilities", "ratings", "shares"}:
        record[name] = _round_values(record[name])
    if record.get("peak_probability"):
        record["peak_probability"] = round(record["peak_probability"], 7)
    return json.dumps(record)


def _round_values(values: dict[str, float] | None) -> dict[str, float] | None:
    return values and {name: round(value, 7) for name, value in values.items()}


def _format_json_lines(predictions: Iterable[Prediction], schema: ResultSchema) -> Iterator[str]:
    return (_serialize_prediction(prediction, schema) + "\n" for prediction in predictions)


def _format_json(predictions: Iterable[Prediction], schema: ResultSchema) -> Iterator[str]:
    yield "[\n"
    separator = ""
    for prediction in predictions:
        yield separator + _serialize_prediction(prediction, schema)
        separator = ",\n"
    yield "\n]\n" if separator else "]\n"


def _format_delimited(
    delimiter: str, predictions: Iterable[Prediction], schema: ResultSchema
) -> Iterator[str]:
    columns = schema.columns
    yield format_row(delimiter, columns)
    for prediction in predictions:
        record = _flatten_record(_build_record(prediction, schema), schema)
        yield format_row(delimiter, columns, record)


def format_row(
    delimiter: str, columns: Sequence[str], record: Mapping[str, object] | None = None
) -> str:
    """Return a line of CSV or TSV: the ``columns`` of ``record``, or without one the header."""
    buffer = io.StringIO()
    cells = (
        _format_cell(name, record.get(name)) if record else escape_cell(name) for name in columns
    )
    csv.writer(buffer, delimiter=delimiter).writerow(cells)
    return buffer.getvalue().removesuffix("\r\n") + "\n"


def _format_cell(column: str, value: object) -> object:
    match value:
        case str() if column == "file":
            return value if value == "-" else escape_path_cell(value)
        case str():
            return escape_cell(value)
        case bool():
            return str(value).lower()
        case float() if column not in _TIME_FIELDS:
            return f"{value:.6f}"
    return value


def _format_audacity(predictions: Iterable[Prediction], schema: ResultSchema) -> Iterator[str]:
    for cue in _sort_cues(predictions, schema):
        label = _join_fields(cue.speaker, cue.label or format_prediction(cue), cue.text)
        yield f"{cue.start:.3f}\t{cue.end:.3f}\t{label}\n"


def _format_webvtt(predictions: Iterable[Prediction], schema: ResultSchema) -> Iterator[str]:
    yield "WEBVTT\n"
    for cue in _sort_cues(predictions, schema):
        speaker, label, text = (
            html.escape(format_single_line(value), quote=False)
            for value in (cue.speaker, format_prediction(cue), cue.text)
        )
        lines = [_format_cue_timing(cue), f"<v {speaker}>{label}" if cue.speaker else label, text]
        yield "\n" + "".join(f"{line}\n" for line in lines if line)


def _format_srt(predictions: Iterable[Prediction], schema: ResultSchema) -> Iterator[str]:
    for index, cue in enumerate(_sort_cues(predictions, schema), start=1):
        speaker = f"[{cue.speaker}]: " if cue.speaker else ""
        lines = filter(None, map(format_single_line, [speaker + format_prediction(cue), cue.text]))
        text = "\n".join(lines).translate(_SRT_REPLACEMENTS)
        yield f"{index}\n{_format_cue_timing(cue).replace('.', ',')}\n{text}\n\n"


def _format_praat(predictions: Iterable[Prediction], schema: ResultSchema) -> Iterator[str]:
    entries = [
        (cue.start or 0, cue.end or 0, cue.speaker, _join_fields(format_prediction(cue), cue.text))
        for cue in _sort_cues(predictions, schema)
    ]
    yield format_textgrid(entries, max(schema.durations.values(), default=0))


def _sort_cues(predictions: Iterable[Prediction], schema: ResultSchema) -> Iterable[Prediction]:
    """Return the successful predictions by start time, lazily if they are already sorted."""
    cues = (prediction for prediction in predictions if prediction.outputs)
    return cues if schema.is_chronological else sorted(cues, key=lambda cue: cue.start or 0)


def _join_fields(*texts: str | None) -> str:
    return ": ".join(format_single_line(text) for text in texts if text)


def _format_cue_timing(cue: Prediction) -> str:
    times = (divmod(round(1000 * (seconds or 0)), 60_000) for seconds in (cue.start, cue.end))
    return " --> ".join(
        f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
        for minutes, milliseconds in times
    )


FORMATTERS: dict[str, Callable[[Iterable[Prediction], ResultSchema], Iterator[str]]] = {
    "json": _format_json,
    "jsonl": _format_json_lines,
    "parquet": _format_json_lines,  # The input of convert_to_parquet.
    "csv": partial(_format_delimited, ","),
    "tsv": partial(_format_delimited, "\t"),
    "audacity": _format_audacity,
    "vtt": _format_webvtt,
    "srt": _format_srt,
    "textgrid": _format_praat,
}


def format_textgrid(
    entries: Iterable[tuple[float, float, str | None, str]], duration_seconds: float = 0
) -> str:
    """Return a long-format TextGrid of at least ``duration_seconds``, with a tier per speaker.

    ``entries`` are (start, end, speaker, label). A tier's intervals cannot overlap, so overlapping
    entries of speaker A go to additional tiers, such as "A (2)".
    """
    from praatio.utilities.textgrid_io import getTextgridAsStr

    tiers_by_speaker: dict[str, list[list[tuple[float, float, str]]]] = defaultdict(list)
    for raw_start, raw_end, speaker, label in sorted(entries, key=lambda entry: entry[:2]):
        start, end = round(max(raw_start, 0), 3), round(raw_end, 3)
        if end <= start:
            continue
        candidates = tiers_by_speaker[escape_control_characters(speaker or DEFAULT_TIER)]
        if (tier := next((tier for tier in candidates if tier[-1][1] <= start), None)) is None:
            candidates.append(tier := [])
        tier.append((start, end, escape_control_characters(label)))
        duration_seconds = max(duration_seconds, end)
    named_tiers = [
        (f"{speaker} ({index})" if index > 1 else speaker, tier)
        for speaker in sorted(tiers_by_speaker, key=natural_sort_key)
        for index, tier in enumerate(tiers_by_speaker[speaker], start=1)
    ]
    # Praat rejects a TextGrid with no tier or with zero duration.
    bounds = {"xmin": 0, "xmax": duration_seconds or 1}
    tiers = [
        {"class": "IntervalTier", "name": name, "entries": tier, **bounds}
        for name, tier in named_tiers or [(DEFAULT_TIER, [])]
    ]
    return str(getTextgridAsStr({**bounds, "tiers": tiers}, "long_textgrid", True))


def convert_to_parquet(schema: ResultSchema, json_lines: BinaryIO, destination: BinaryIO) -> None:
    """Convert a finished run. It streams JSON Lines because unclosed Parquet is unreadable."""
    import pyarrow
    from pyarrow import parquet

    float_columns = [*schema.output_columns, *schema.share_columns]
    types = _PARQUET_TYPES | dict.fromkeys(float_columns, "float64") | {"uncertain": "bool"}
    arrow_schema = pyarrow.schema(
        (escape_surrogates(name), types.get(name, "string")) for name in schema.columns
    )
    with parquet.ParquetWriter(destination, arrow_schema) as writer:
        for lines in batched(json_lines, _PARQUET_ROW_GROUP_SIZE, strict=False):
            rows = (_parse_parquet_row(line, schema) for line in lines)
            writer.write_table(pyarrow.table(list(zip(*rows, strict=True)), schema=arrow_schema))


def _parse_parquet_row(json_line: bytes, schema: ResultSchema) -> list[object]:
    values = map(_flatten_record(json.loads(json_line), schema).get, schema.columns)
    return [escape_surrogates(value) if isinstance(value, str) else value for value in values]
