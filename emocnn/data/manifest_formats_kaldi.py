"""Kaldi data directories: wav.scp, segments, text, and the utt2* and spk2* tables."""

import os
import re
from pathlib import Path

from emocnn.data.columns import TableConfig, is_header_for
from emocnn.data.manifest_records import Record, RecordSet
from emocnn.data.tables import read_manifest_text
from emocnn.errors import CorpusError
from emocnn.utils.text import format_list

KALDI_NAME = "wav.scp"

_TABLE_NAME = re.compile(r"wav\.scp|segments|text|(utt2|spk2(?!utt$))\w+")
_HEADERS = {"spk": "speaker", "emo": "emotion", "lang": "language"}
_ARCHIVE_OFFSET = re.compile(r".+:\d+(\[.*\])?")
_MAX_TEXT_CLASS_COUNT = 20


def list_kaldi_files(path: Path) -> list[Path]:
    """Return the tables beside the wav.scp at ``path``."""
    return sorted(f for f in path.parent.iterdir() if _TABLE_NAME.fullmatch(f.name) and f.is_file())


def read_kaldi(path: Path, config: TableConfig) -> RecordSet:
    """Return a record for each line of ``segments``, or else of the wav.scp at ``path``."""
    tables = {file.name: _read_mapping(file, config) for file in list_kaldi_files(path)}
    result = RecordSet()
    recordings = {
        key: _parse_audio_specifier(result, f"{path}, {key}", specifier)
        for key, specifier in tables.pop(KALDI_NAME).items()
    }
    if (segments := tables.pop("segments", None)) is None:
        result.records = [{"id": key, **recording} for key, recording in recordings.items()]
    else:
        result.records = [_parse_segment(result, path, *s, recordings) for s in segments.items()]
    speakers = tables.get("utt2spk", {})
    for name, table in tables.items():
        header = re.sub(r"^(utt|spk)2", "", name)
        header = _HEADERS.get(header, header)
        for record in result.records:
            key = speakers.get(record["id"], "") if name.startswith("spk2") else record["id"]
            if record.get(header) is None:
                record[header] = table.get(key)
    if len(speakers) > 1 and all(key == speaker for key, speaker in speakers.items()):
        result.messages.append(
            f"The speakers of {path} are unknown: utt2spk repeats the utterance IDs"
        )
        for record in result.records:
            del record["speaker"]
    _copy_text_to_label(result, path, config)
    result.rebase_paths(path.parent)
    return result


def _read_mapping(path: Path, config: TableConfig) -> dict[str, str]:
    """Map the first field of each line to the rest."""
    mapping: dict[str, str] = {}
    for number, line in enumerate(
        re.split(r"\r\n?|\n", read_manifest_text(path, config.encoding)), start=1
    ):
        key, value = [*line.strip().split(maxsplit=1), "", ""][:2]
        if key and mapping.setdefault(key, value) != value:
            raise CorpusError(f"{path}, line {number}: the ID {key} is listed twice")
    return mapping


def _parse_audio_specifier(result: RecordSet, name: str, specifier: str) -> Record:
    if specifier.endswith("|"):
        return result.resolve_command(name, specifier[:-1])
    if specifier in ("", "-") or (
        _ARCHIVE_OFFSET.fullmatch(specifier) and not os.path.isfile(specifier)
    ):
        cause = f"{specifier[:60]!r} is not a path; standard input and archives are not supported"
        return result.add_unreadable_source(name, cause)
    return {"file": specifier}


def _parse_segment(
    result: RecordSet, path: Path, key: str, value: str, recordings: dict[str, Record]
) -> Record:
    fields = value.split()
    if len(fields) < 3 or not re.fullmatch(r"\d{0,2}", channel := " ".join(fields[3:])):
        raise CorpusError(
            f"{path.with_name('segments')}: the line of {key} is not "
            "'utterance recording start end', optionally with a channel"
        )
    recording = recordings.get(fields[0]) or result.add_unreadable_source(
        f"{path}, {fields[0]}", f"segments names a recording that {KALDI_NAME} does not list"
    )
    record = {"id": key, **recording, "start": fields[1], "end": fields[2]}
    if channel and not record.get("channel"):
        record["channel"] = int(channel) + 1
    return record


def _copy_text_to_label(result: RecordSet, path: Path, config: TableConfig) -> None:
    """Use ``text`` as the label if it is a few recurring words, as in classification recipes."""
    headers = {header for record in result.records for header in record}
    if config.get_header("label") is not None or config.targets or config.votes:
        return
    texts = [record["text"] for record in result.records if record.get("text")]
    classes = sorted(set(texts))
    is_label = 0 < len(classes) <= min(_MAX_TEXT_CLASS_COUNT, len(texts) - 1)
    is_label &= not any(is_header_for("label", header, config) for header in headers)
    if is_label and all(re.fullmatch(r"[\w<>\[\]-]+", name) for name in classes):
        for record in result.records:
            record["label"] = (record.pop("text") or "").strip("<>[]")
        if config.is_labeled:
            text_path = path.with_name("text")
            result.messages.append(f"Using {text_path} as the labels: {format_list(classes)}")
