"""Detection of manifest formats, and their conversion to one table.

A dataset directory is one manifest, whose parts are Parquet shards or one manifest for each split.
"""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from emocnn.audio.containers import is_audio_file
from emocnn.audio.source import AudioSource
from emocnn.data import manifest_formats_audformat as audformat
from emocnn.data import manifest_formats_kaldi as kaldi
from emocnn.data import manifest_formats_lhotse as lhotse
from emocnn.data import tables
from emocnn.data.columns import TableConfig, is_header_for
from emocnn.data.fixed_splits import parse_split
from emocnn.data.manifest_records import RecordSet, build_split_cells
from emocnn.data.parquet_tables import find_embedded_sources, has_audio_column, read_parquet_table
from emocnn.data.paths import find_files, resolve_manifest_paths, resolve_path
from emocnn.data.tables import (
    JSON_SUFFIXES,
    TABLE_SUFFIXES,
    MissingColumnError,
    Table,
    get_format_suffix,
)
from emocnn.errors import CorpusError
from emocnn.utils.text import format_list

_YAML_SUFFIXES = (".yaml", ".yml")
_HIDDEN_PATH = re.compile(r"[/\\]\.")
_SHARD_NAME = re.compile(r"(.+)-\d+-of-(\d+).*\.parquet")
# The parts of a directory without audio files, in order of preference.
_PART_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"wav\.scp",
        r".*cuts.*\.jsonl?(\.gz)?",
        r".*supervisions.*\.jsonl?(\.gz)?",
        r".*\.parquet",
    )
]


def is_manifest(path: Path) -> bool:
    """Return whether ``path`` is a manifest or a dataset directory, as opposed to audio."""
    if os.path.isdir(path):
        return bool(_find_parts(path))
    suffix = get_format_suffix(path)
    return suffix in (*TABLE_SUFFIXES, *_YAML_SUFFIXES) or path.name == kaldi.KALDI_NAME


def list_manifest_files(path: Path) -> list[Path]:
    """Return the files that reading the manifest ``path`` opens; none if it is not a manifest."""
    if os.path.isdir(path):
        return [file for part in _find_parts(path) for file in list_manifest_files(part)]
    if not (is_manifest(path) and os.path.isfile(path)):
        return [path] if is_manifest(path) else []
    if path.name == kaldi.KALDI_NAME:
        return kaldi.list_kaldi_files(path)
    if (suffix := get_format_suffix(path)) in _YAML_SUFFIXES:
        return audformat.list_audformat_files(path)
    recordings_path = suffix in JSON_SUFFIXES and lhotse.find_recording_manifest(path)
    return [path, recordings_path] if recordings_path else [path]


def read_manifest_table(path: Path, config: TableConfig, required_field: str = "file") -> Table:
    """Read a manifest in any format. Its paths are relative to its directory.

    Raises:
        MissingColumnError: It has no column for ``required_field``.
        CorpusError: It is invalid.
    """
    result = _read_directory(path, config) if path.is_dir() else _read_records(path, config)
    if result is None:
        return tables.read_table(path, config, required_field)
    if result.file_header and config.get_header("file") is None:
        config = replace(config, columns={**config.columns, "file": result.file_header})
    rows = tables.iter_record_rows(result.records)
    if not result.records:
        raise MissingColumnError(f"{path} lists no files")
    table = tables.select_table(path, [rows], config, required_field)
    header, units = table.columns.header, table.columns.time_units
    for name in units:
        if header[table.columns.fields[name]] in result.second_headers:
            units[name] = "s"
    sources = {tables.get_cell([name], 0): source for name, source in result.sources.items()}
    return replace(table, sources=sources, messages=result.messages)


def resolve_sources(
    path: Path,
    names: Sequence[str],
    files: Sequence[str] | None,
    sources: Mapping[str, AudioSource],
) -> dict[str, AudioSource]:
    """Map the file cells ``names`` of the manifest ``path`` to their audio.

    Args:
        files: The candidates for ``resolve_manifest_paths``.
        sources: Those of the manifest's ``Table``.
    """
    directory = path if path.is_dir() else path.parent
    resolved = {name: sources[name] for name in names if name in sources}
    # A saved index or result may name the rows of a Parquet file.
    rows = {n: resolve_path(directory, n) for n in names if n not in resolved and ".parquet" in n}
    embedded = find_embedded_sources(rows.values())
    resolved |= {name: embedded[row] for name, row in rows.items() if row in embedded}
    paths = resolve_manifest_paths(path, [name for name in names if name not in resolved], files)
    return resolved | {name: AudioSource(file) for name, file in paths.items()}


def _read_records(path: Path, config: TableConfig) -> RecordSet | None:
    """Return None for delimited text and workbooks."""
    suffix = get_format_suffix(path)
    if path.name == kaldi.KALDI_NAME:
        return kaldi.read_kaldi(path, config).drop_empty_columns()
    if suffix in _YAML_SUFFIXES:
        return audformat.read_audformat(path, config)
    if suffix == ".parquet":
        return _read_parquet(path, config)
    if suffix not in JSON_SUFFIXES:
        return None
    records = tables.read_json_records(path, config)
    first_record = next(filter(None, records), {})
    if lhotse.is_lhotse_record(first_record) and not config.get_header("file"):
        return lhotse.convert_lhotse(path, records, config).drop_empty_columns()
    if "audio_filepath" not in first_record:
        return RecordSet(records, None, second_headers=())
    result = RecordSet(records, "audio_filepath", second_headers=("offset", "duration"))
    result.rebase_paths(path.parent)
    return result


def _read_parquet(path: Path, config: TableConfig) -> RecordSet:
    table = read_parquet_table(path, config)
    records = [
        dict(zip(table.header, row, strict=True)) for row in zip(*table.columns, strict=True)
    ]
    result = RecordSet(records, table.audio_column, table.sources, second_headers=())
    if table.omitted_columns:
        names = format_list(table.omitted_columns)
        result.messages.append(f"Ignoring the nested or binary Parquet columns: {names}")
    return result


def _find_parts(directory: Path) -> list[Path]:
    """Return the manifests that make ``directory`` a dataset, or none."""
    if os.path.isfile(path := directory / kaldi.KALDI_NAME):
        return [path]
    if audformat.is_audformat_header(path := directory / audformat.AUDFORMAT_NAME):
        return [path]
    # Other manifests may describe a fraction of the audio beside them, and need to be named.
    if _has_audio_file(directory) and not any(directory.glob("data/*-of-*.parquet")):
        return []
    files = list(map(Path, find_files(directory, lambda _: True)))
    for pattern in _PART_PATTERNS:
        parts = [file for file in files if pattern.fullmatch(file.name)]
        if parts and parts[0].name == kaldi.KALDI_NAME:  # Kaldi nests a copy for each parallel job.
            min_depth = min(len(part.parts) for part in parts)
            return [part for part in parts if len(part.parts) == min_depth]
        if parts:
            return _select_shards(parts) if parts[0].suffix.lower() == ".parquet" else parts
    return []


def _select_shards(paths: Sequence[Path]) -> list[Path]:
    """Return the Parquet files with audio, and a dataset's unreadable ones so that they fail."""
    has_audio = {path: has_audio_column(path) for path in paths}
    is_dataset = any(has_audio.values()) or any(_SHARD_NAME.fullmatch(p.name) for p in paths)
    return [path for path in paths if is_dataset and has_audio[path] is not False]


def _list_missing_shard_messages(paths: Iterable[Path]) -> list[str]:
    matches = (_SHARD_NAME.fullmatch(path.name) for path in paths)
    counts = Counter((match[1], int(match[2])) for match in matches if match)
    return [
        f"Only {count:,} of the {total:,} shards of {name} are present; the others are excluded"
        for (name, total), count in counts.items()
        if count < total
    ]


def _has_audio_file(directory: Path) -> bool:
    """Stop at the first audio file. ``find_files`` also follows links, but lists every file."""
    files = (os.path.join(root, name) for root, _, names in os.walk(directory) for name in names)
    visible_files = (file for file in files if not _HIDDEN_PATH.search(file[len(str(directory)) :]))
    return any(map(is_audio_file, visible_files)) or bool(find_files(directory, is_audio_file))


def _read_directory(directory: Path, config: TableConfig) -> RecordSet:
    """Concatenate the parts of ``directory``, with the splits that their names define."""
    parts = {path: _parse_part_path(path.relative_to(directory)) for path in _find_parts(directory)}
    if len(subsets := dict.fromkeys(subset for subset, _ in parts.values())) > 1:
        names = format_list(str(directory / subset) for subset in subsets)
        raise CorpusError(f"{directory} holds several datasets, {names}; pass those to be read")
    split_cells = build_split_cells((name for _, name in parts.values()), config)
    result = RecordSet(messages=_list_missing_shard_messages(parts))
    for path, (_, name) in parts.items():
        if (part := _read_records(path, config)) is None:
            continue
        part.rebase_paths(path.parent)
        part.prefix_paths(str(path.parent.relative_to(directory)))
        cells = split_cells[name] | ({"part": name} if len(split_cells) > 1 else {})
        # A part's own split or fold column outranks its name, unless its header is generic.
        headers = set(part.records[0] if part.records else ()) - {"set", "subset"}
        cells = {
            k: v for k, v in cells.items() if not any(is_header_for(k, h, config) for h in headers)
        }
        result = replace(
            part, records=result.records, sources=result.sources, messages=result.messages
        )
        result.records += (cells | record for record in part.records)
        result.sources |= part.sources
        result.messages += (text for text in part.messages if text not in result.messages)
    return result


def _parse_part_path(path: Path) -> tuple[Path, str]:
    """Return a part's dataset and name, as ``en`` and ``train`` for en/train/0000.parquet."""
    if shard := _SHARD_NAME.fullmatch(path.name):
        name = shard[1]
    else:
        name = path.name.partition(".json")[0].removesuffix(".parquet")
    is_anonymous = path.name == kaldi.KALDI_NAME or not re.search(r"[^\W\d]", name)
    if (
        path.parent.name
        and not parse_split(name)
        and (is_anonymous or parse_split(path.parent.name))
    ):
        return path.parent.parent, path.parent.name
    return path.parent, name
