"""Format detection of segment files, and parsers of RTTM, subtitles, TextGrid and label tracks."""

import math
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from emocnn.data.annotation_tables import (
    SegmentFile,
    SegmentRecord,
    build_record,
    normalize_speaker,
    normalize_text,
    parse_json,
    parse_whisper_table,
    read_segment_table,
)
from emocnn.data.columns import TableConfig
from emocnn.data.tables import BINARY_SUFFIXES, get_format_suffix, read_manifest_text
from emocnn.errors import CorpusError

# WhisperX's "[SPEAKER_00]: " and "[[SPEAKER_00]]", and whisper.cpp's "(speaker 0)".
_SPEAKER_TAG = re.compile(
    r"\[\[([^\]]{1,60})\]\]|\[([^\]]{1,60})\]:|[\[(]((?i:speaker)[ _](?:\w{1,9}|\?))[\])]"
)
_SPEAKER_PREFIX = re.compile(r"([^:!?]{1,60}|(?i:speaker ?)?\?):(?:\s|$)")  # Zoom's "Name: ".
_LABEL_TRACK_LINE = re.compile(r"^-?\d[\d.,]*(\t| +)-?\d[\d.,]*(\s|$)", re.MULTILINE)
_AUDACITY_TIME = re.compile(r"-?\d+[.,]\d{6}\t")
_RTTM_NUMBER = re.compile(r"[+-]?[\d.,]+(e[+-]?\d+)?")
_TEXTGRID_TOKEN = re.compile(r'"((?:[^"]|"")*+)"|!.*|\[[^\]"\n]*\]|([^\s"=!\[]+)')
_TEXTGRID_NUMBER = re.compile(r"[+-]?[.,]?\d")
_SILENCE_LABELS = ("sil", "silent", "silence", "sp", "<p:>", "<sil>")
_ALIGNMENT_TIERS = (r"phone(me)?s?|syllables?", r"words?")
_GENERIC_TIERS = r"silences|(transcript(ion)?|text|utterance|sentence|phrase|segment|turn|word)s?"
_PREDICTION_TEXT = re.compile(r"\(\d+%(, uncertain)?\)(: |$)|≈-?\d+\.\d{3}\b")


class _Tier(NamedTuple):
    name: str
    intervals: list[tuple[str, str, str]]  # Start, end and text. A non-numeric time is empty.


def read_segment_file(path: Path, config: TableConfig) -> SegmentFile:
    """Read a segment file in any supported format. Raise ``CorpusError`` if it is in none."""
    config, suffix = replace(config, is_labeled=False), get_format_suffix(path)
    if suffix in BINARY_SUFFIXES:
        return read_segment_table(path, config)
    text = re.sub(r"\r\n?", "\n", read_manifest_text(path, config.encoding)).lstrip()
    if whisper_table := parse_whisper_table(path, text):
        return whisper_table
    if suffix == ".csv":
        return read_segment_table(path, config)
    if not text:
        return SegmentFile({None: []})
    if text.startswith('File type = "ooTextFile'):
        return SegmentFile({None: _parse_textgrid(path, text)})
    if text.startswith("WEBVTT") or re.search(r"^[\d:,. ]{5,20}-->", text, re.MULTILINE):
        return SegmentFile({None: _extract_speakers(_parse_subtitles(path, text))})
    if suffix in (".json", ".jsonl") or re.match(r"\[?\s*\{", text):
        return parse_json(path, text, config)
    if suffix == ".rttm" or re.match(r"(;.*\n)*(SPEAKER|SPKR-INFO)\s.+\s\d", text):
        return _parse_rttm(path, text)
    if _LABEL_TRACK_LINE.search(text) and not re.match(r"[^\W\d]|[\"#]", text):
        return SegmentFile({None: _parse_label_track(path, text)})
    return read_segment_table(path, config)


def _parse_rttm(path: Path, text: str) -> SegmentFile:
    entries: dict[str, list[tuple[SegmentRecord, str]]] = defaultdict(list)
    for line_number, line in enumerate(text.split("\n"), start=1):
        record_type, *fields = line.split() or [";"]
        if record_type[0] in ";#" or (record_type.isupper() and record_type != "SPEAKER"):
            continue  # RTTM also has records of words, noises and speaker metadata.
        location = f"{path.name}, line {line_number}"
        if record_type.upper() == "SPEAKER" and fields:
            recording, channel, start, duration, speaker = _split_rttm_fields(line)
            record = build_record(location, start, duration, speaker, is_duration=True)
        else:
            recording, channel = next(reversed(entries), ""), ""
            record = SegmentRecord(location, error="it is not an RTTM record")
        entries[recording].append((record, channel))
    if invalid_entries := entries.pop("", []):
        if not entries:
            raise CorpusError(f"{path} is not RTTM: no line begins with SPEAKER")
        next(iter(entries.values()))[:0] = invalid_entries
    records: dict[str | None, list[SegmentRecord]] = {
        recording: _assign_channels(pairs) for recording, pairs in entries.items()
    }
    return SegmentFile(records or {None: []})


def _split_rttm_fields(line: str) -> tuple[str, str, str, str, str]:
    """Return the recording name, channel, start, duration and speaker of a SPEAKER line.

    RTTM allows no space in a name, but programs write them. The two fields after the duration are
    ``<NA>``, which locates the end of the recording name.
    """
    fields = line.split()
    is_numeric = [bool(_RTTM_NUMBER.fullmatch(field)) for field in fields[3:6]]
    if len(fields) <= 10 and is_numeric == [True, True, False]:
        channel_index = 2
    elif "<NA>" in fields[5:]:
        channel_index = fields.index("<NA>", 5) - 3
    else:
        channel_index = 2 + max(0, len(fields) - 10)
    # Sliced from the line to preserve the whitespace in the name.
    name_words = list(re.finditer(r"\S+", line))[1:channel_index]
    recording = line[name_words[0].start() : name_words[-1].end()]
    channel, start, duration = [*fields[channel_index:], "", "", ""][:3]
    words = fields[channel_index + 5 :]
    for _ in ("confidence", "lookahead"):
        if len(words) > 1 and (words[-1] in ("<NA>", "NA") or _RTTM_NUMBER.fullmatch(words[-1])):
            words.pop()
    speaker = " ".join(words[: words.index("<NA>")] if "<NA>" in words else words)
    return recording, channel, start, "" if duration == "<NA>" else duration, speaker


def _assign_channels(pairs: Sequence[tuple[SegmentRecord, str]]) -> list[SegmentRecord]:
    """Set one-based channels if several occur. Diarizers write a constant for any audio."""
    channels = {int(channel) for _, channel in pairs if re.fullmatch(r"\d\d?", channel)}
    one_based = {str(c): c + (0 in channels) for c in channels if len(channels) > 1}
    return [replace(record, channel=one_based.get(channel)) for record, channel in pairs]


def _parse_subtitles(path: Path, text: str) -> list[SegmentRecord]:
    import webvtt

    # Without its arrow, a numbered cue would be parsed as text of the previous cue.
    text = re.sub(r"(?m)^(\d+\n\d+:\d\d:\d\d[,.]\d+)[^\w\n]*", r"\1 --> ", text)
    try:
        cues = webvtt.from_string(text, format="vtt" if text.startswith("WEBVTT") else "srt")
    except webvtt.WebVTTError as error:
        raise CorpusError(f"{path} cannot be read as subtitles: {error}") from None
    records = []
    for cue in cues.captions:
        speaker = cue.voice if len(set(cue.voices)) == 1 else None
        location = f"{path.name}, cue at {cue.start}"
        records.append(build_record(location, cue.start, cue.end, speaker, cue.text))
    # A cue that the library skips may only lack text, or use the other format's time syntax.
    for issue in cues.parse_issues:
        location = f"{path.name}, line {issue.line}"
        if timing := re.search(r"(\S*) *--> *(\S*).*((?:\n.*)*)", "\n".join(issue.lines)):
            record = build_record(location, timing[1], timing[2], None, timing[3])
            segment = record.interval.to_segment()
            time = segment.start if segment.start is not None else segment.end or math.inf
            records.insert(bisect_left(records, time, key=_get_start_seconds), record)
        elif re.match(r"\d+$|.*\d:\d\d", issue.lines[0]):
            records.append(SegmentRecord(location, error="the cue has no start --> end line"))
    return records


def _get_start_seconds(record: SegmentRecord) -> float:
    return record.interval.to_segment().start or 0


def _extract_speakers(records: list[SegmentRecord]) -> list[SegmentRecord]:
    """Move a leading speaker name out of each text. "Name: " counts only if 80% have one."""
    texts = [record.text for record in records if record.text]
    prefix_count = sum(bool(_SPEAKER_PREFIX.match(text)) for text in texts)
    has_prefixes = prefix_count >= max(2, 0.8 * len(texts))

    def extract_speaker(record: SegmentRecord) -> SegmentRecord:
        text = record.text or ""
        match = _SPEAKER_TAG.match(text) or (_SPEAKER_PREFIX.match(text) if has_prefixes else None)
        if record.speaker or not match:
            return record
        speaker = normalize_speaker("".join(match.groups("")))
        return replace(record, speaker=speaker, text=normalize_text(text[match.end() :]))

    return list(map(extract_speaker, records))


def _parse_label_track(path: Path, text: str) -> list[SegmentRecord]:
    # Audacity writes seconds with six decimals. Other programs use this layout with any unit.
    is_audacity = _AUDACITY_TIME.match(text)
    records = []
    for line_number, line in enumerate(text.split("\n"), start=1):
        if line.strip() and not line.startswith("\\"):  # A backslash starts a frequency range.
            start, end, label = [*line.split(maxsplit=2), "", ""][:3]
            location = f"{path.name}, line {line_number}"
            records.append(
                build_record(location, start, end, None, label, unit="s" if is_audacity else None)
            )
    records = _extract_speakers(records)
    labels = [record.text for record in records if record.text]
    # Short labels that recur are speaker names.
    has_names = len(set(labels)) <= len(labels) / 2 and all(text.count(" ") < 3 for text in labels)
    if has_names and not any(record.speaker for record in records):
        return [replace(record, speaker=normalize_speaker(record.text)) for record in records]
    return records


def _parse_textgrid(path: Path, text: str) -> list[SegmentRecord]:
    """Return the non-empty intervals of all tiers, sorted by start time."""
    try:
        tiers = [tier for tier in _parse_interval_tiers(text) if tier.intervals]
    except ValueError as error:
        raise CorpusError(f"{path} is corrupt, or is not a TextGrid: {error}") from None
    if all(_PREDICTION_TEXT.search(label) for tier in tiers for *_, label in tier.intervals):
        records = _convert_prediction_tiers(path, tiers)
    else:
        records = _convert_annotation_tiers(path, tiers)
    return sorted(records, key=_get_start_seconds)


def _convert_prediction_tiers(path: Path, tiers: Sequence[_Tier]) -> Iterator[SegmentRecord]:
    """Convert emocnn's output, where each tier is a speaker and "A (2)" has A's overlaps."""
    names = {tier.name for tier in tiers}
    for tier in tiers:
        base_name = re.sub(r" \(\d+\)$", "", tier.name)
        speaker = base_name if base_name in names else tier.name
        for start, end, label in tier.intervals:
            yield build_record(f"{path.name}, tier {tier.name}", start, end, speaker, label)


def _convert_annotation_tiers(path: Path, tiers: Sequence[_Tier]) -> Iterator[SegmentRecord]:
    for pattern in _ALIGNMENT_TIERS:  # A forced aligner's tiers subdivide the same segments.
        tiers = [t for t in tiers if not re.fullmatch(rf"(?i)(.* - )?({pattern})", t.name)] or tiers
    for tier in tiers:
        location = f"{path.name}, tier {tier.name}"
        is_generic = re.fullmatch(_GENERIC_TIERS, tier.name, re.IGNORECASE)
        speaker = None if is_generic else tier.name.removesuffix(" - words")
        for start, end, label in tier.intervals:
            if label.strip().lower() in _SILENCE_LABELS:
                continue
            if tier.name.lower() in ("speaker", "speakers"):
                yield build_record(location, start, end, label)
            else:
                yield build_record(location, start, end, speaker, label)


def _parse_interval_tiers(text: str) -> Iterator[_Tier]:
    """Yield each interval tier without its empty intervals. Raise ``ValueError`` if malformed.

    Praat's long and short formats are both a sequence of numbers and quoted strings, and the rest
    is comment. A string may contain any text, including lines that resemble the file's structure.
    """
    fields = _tokenize_textgrid(text)

    def read_field() -> tuple[list[str], str]:
        if (field := next(fields, None)) is None:
            raise ValueError("it ends before its last tier is complete")
        return field

    read_field()  # The file type.
    if (object_class := read_field()[1]) != "TextGrid":
        raise ValueError(f"its object class is {object_class[:40]!r}")
    numbers, tier_class = read_field()
    if len(numbers) != 3:
        raise ValueError("its header lacks xmin, xmax or size")
    for _ in range(int(numbers[2])):
        if tier_class not in ("IntervalTier", "TextTier"):
            raise ValueError("a tier has more entries than its size, or a quote is not doubled")
        name, intervals = read_field()[1], []
        numbers, string = read_field()
        if len(numbers) < 3:
            raise ValueError(f"tier {name[:40]!r} lacks xmin, xmax or size")
        entry_count, numbers = int(numbers[2]), numbers[3:]
        for _ in range(entry_count):
            start, end = numbers if len(numbers) == 2 else ("", "")
            if string.strip():
                intervals.append((start, end, string))
            numbers, string = read_field()
        if tier_class == "IntervalTier":
            yield _Tier(name, intervals)
        tier_class = string
    if next(fields, None):
        raise ValueError("it has more entries than its sizes state, or a quote is not doubled")


def _tokenize_textgrid(text: str) -> Iterator[tuple[list[str], str]]:
    """Yield each string with the numbers before it, and then the trailing numbers."""
    numbers: list[str] = []
    for token in _TEXTGRID_TOKEN.finditer(text):
        if token[1] is not None:
            yield numbers, token[1].replace('""', '"')
            numbers = []
        elif token[2] and _TEXTGRID_NUMBER.match(token[2]):
            numbers.append(token[2])
    yield numbers, ""
