"""Loads clips from the inputs of a command: files, directories, manifests and in-memory audio."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from emocnn.audio.source import STDIN_NAME, AudioSource, is_audio_object, to_audio_source
from emocnn.callbacks import NULL_OBSERVER, Observer
from emocnn.config import ClipValues, DataConfig
from emocnn.data import manifest
from emocnn.data.cells import format_cell, normalize_name, parse_speaker
from emocnn.data.columns import TableConfig, map_columns
from emocnn.data.corpora import FilenamePattern, get_naming_scheme, infer_labels
from emocnn.data.corpus_layouts import LAYOUTS
from emocnn.data.embedded_audio import find_container
from emocnn.data.feature_io import list_feature_files
from emocnn.data.fixed_splits import assign_splits, split_by_directory, split_by_input
from emocnn.data.labels import canonicalize_names
from emocnn.data.manifest_formats import is_manifest, list_manifest_files
from emocnn.data.parquet_tables import find_embedded_sources
from emocnn.data.paths import find_audio_files
from emocnn.data.standard_corpora import find_label_file_corpus, load_standard_corpus
from emocnn.data.tables import MissingColumnError, Table
from emocnn.data.types import Clip, describe_clips, get_clip_key, get_protocols
from emocnn.data.votes import merge_duplicate_rows
from emocnn.errors import CorpusError, UsageError
from emocnn.utils.atomic_io import PathLike
from emocnn.utils.text import format_list

type Input = PathLike | np.ndarray | bytes | BinaryIO | Sequence[float]
type Inputs = Input | Iterable[Input]


def to_input_list(inputs: Inputs) -> list[Input]:
    """Return one or more inputs as a list, without reading them. A list of numbers is one input."""
    value: Any = inputs
    if isinstance(value, str | os.PathLike) or is_audio_object(value):
        return [value]
    if not isinstance(value, Iterable):
        raise UsageError(f"{type(value).__name__} is neither a path nor audio")
    if not (input_list := list(value)):
        raise UsageError("no input was given")
    return input_list


def get_input_paths(inputs: Iterable[Input]) -> list[Path]:
    return [Path(value) for value in inputs if isinstance(value, str | os.PathLike)]


def iter_manifest_paths(inputs: Iterable[Input], config: DataConfig | None) -> Iterator[Path]:
    """Yield the manifests that may provide labels for ``inputs``."""
    if config and config.manifest_path:
        yield config.manifest_path
    for path in get_input_paths(inputs):
        if _is_manifest_input(path):
            yield path
        elif os.path.isdir(path):
            yield from manifest.find_manifests(path)


def _is_manifest_input(path: Path) -> bool:
    """Return whether ``path`` lists its clips. A directory with labels.csv is searched instead."""
    return is_manifest(path) and not (os.path.isdir(path) and manifest.find_manifests(path))


def iter_input_files(
    inputs: Iterable[Input], config: DataConfig | None, clips: Iterable[Clip]
) -> Iterator[PathLike]:
    """Yield every file that a command reads, which its outputs must not overwrite."""
    inputs, clips = list(inputs), list(clips)
    for path in iter_manifest_paths(inputs, config):
        yield from list_manifest_files(path) or [path]
    yield from (file for path in get_input_paths(inputs) for file in list_feature_files(path))
    yield from (name for value in inputs if isinstance(name := getattr(value, "name", None), str))
    yield from (file for protocol in get_protocols(clips) for file in protocol.label_files)
    yield from (find_container(clip.file) or clip.file for clip in clips)


def load_clips(
    inputs: Inputs,
    config: DataConfig,
    *,
    with_labels: bool = True,
    observer: Observer = NULL_OBSERVER,
) -> list[Clip]:
    """Return the clips of ``inputs``, in order. No audio is decoded.

    Args:
        with_labels: If False, file names are not parsed, each manifest row is one clip, and only
            ``sample_rate``, ``columns``, ``encoding`` and ``time_unit`` of ``config`` are used.

    Raises:
        UsageError: An input has an unsupported type, or is a directory without audio files.
        CorpusError: A manifest is invalid, or the labels are ambiguous or conflicting.
    """
    table_config = TableConfig.from_data_config(config, is_labeled=with_labels)
    groups: list[list[Clip]] = []
    single_files: dict[int, Clip] = {}  # By input index. They are labeled together, as one corpus.
    inputs = to_input_list(inputs)
    embedded = find_embedded_sources(map(str, get_input_paths(inputs)))  # Rows of Parquet files.
    for index, value in enumerate(inputs):
        if not isinstance(value, str | os.PathLike):
            if (source := to_audio_source(value, config.sample_rate, index)) is None:
                type_name = type(value).__name__
                raise UsageError(f"input {index} is of type {type_name}, not a path or audio")
            clips = [Clip(source)]
        elif _is_manifest_input(Path(value)):
            clips = _load_manifest(Path(value), table_config, config, observer)
        elif os.path.isdir(value):
            directory = Path(value)
            clips = [Clip.from_file(f, corpus=str(directory)) for f in find_audio_files(directory)]
            if not clips:
                raise UsageError(f"{directory} contains no audio files")
            if with_labels:
                clips = _label_directory(directory, clips, config, observer)
        else:
            # Only the string "-" is standard input; Path("-") is a file.
            is_dash_file = not isinstance(value, str) and os.fspath(value) == STDIN_NAME
            name = f"./{STDIN_NAME}" if is_dash_file else os.fspath(value)
            single_files[index] = Clip(embedded.get(str(Path(value))) or AudioSource(name))
            clips = [single_files[index]]
        groups.append(clips)
    if not with_labels:
        return list(chain(*groups))
    if single_files:
        labeled = label_clips(list(single_files.values()), config, observer)
        for index, clips in zip(single_files, labeled, strict=True):
            groups[index] = clips
    corpora = [value for index, value in enumerate(inputs) if index not in single_files]
    clips = apply_input_splits(apply_value_lists(list(chain(*groups)), config), corpora, config)
    return merge_duplicate_rows(canonicalize_names(clips))


def _load_manifest(
    path: Path, table_config: TableConfig, config: DataConfig, observer: Observer
) -> list[Clip]:
    if not path.exists():
        raise UsageError(f"the manifest {path} does not exist")
    with_labels = table_config.is_labeled
    if with_labels and config.manifest_path:  # That manifest has the labels; this one lists clips.
        table_config = replace(table_config, columns={}, targets=(), votes=(), is_labeled=False)
    try:
        clips = manifest.load_manifest_clips(path, table_config, observer=observer)
    except CorpusError as error:
        if not (title := find_label_file_corpus(path)):
            raise
        raise CorpusError(f"{error}. To read {title}, pass the corpus's directory") from None
    if not with_labels:
        return clips
    clips = [clip.with_segment(speaker=normalize_name(clip.speaker)) for clip in clips]
    if config.has_label_source:
        return list(chain(*label_clips(clips, config, observer)))
    _log_label_source(str(path), clips, observer)
    return clips


def _label_directory(
    directory: Path, clips: list[Clip], config: DataConfig, observer: Observer
) -> list[Clip]:
    """Label the ``clips`` of ``directory`` from its manifests, or else from their names."""
    explicit_path, table_config = config.manifest_path, TableConfig.from_data_config(config)
    paths = [explicit_path] if explicit_path else []
    if not config.has_label_source and config.labels is None:
        paths = manifest.find_manifests(directory)
    rows, files = [], [clip.file for clip in clips]
    for path in paths:
        try:
            rows += manifest.load_manifest_clips(path, table_config, files, observer)
        except MissingColumnError:
            # A file such as metadata.csv may be unrelated, unless the options refer to it.
            is_metadata = path.name.lower() in manifest.HUGGING_FACE_NAMES
            if explicit_path or config.columns or not is_metadata:
                raise
    prefix, existing = os.path.join(os.path.abspath(directory), ""), set(files)
    # Missing files are kept, to be reported. Existing files outside the directory are dropped.
    missing = [
        replace(row, corpus=str(directory))
        for row in rows
        if row.file not in existing
        and (os.path.abspath(row.file).startswith(prefix) or not os.path.exists(row.file))
    ]
    if rows:
        clips = list(chain(*_join_manifest_rows(clips, rows), missing))
    # The splits or folds of a root manifest outrank directory names; per-split manifests do not.
    is_partitioned = any(clip.split or clip.fold for clip in clips)
    has_root_manifest = bool(explicit_path) or any(path.parent == directory for path in paths)
    if not (is_partitioned and has_root_manifest) and not table_config.is_ignored("split"):
        clips = split_by_directory(clips)
    if explicit_path or any(row.label or row.ratings for row in rows):
        _log_label_source(format_list(map(str, paths)), clips, observer)
        return clips
    return list(chain(*label_clips(clips, config, observer, directory=None if rows else directory)))


def label_clips(
    clips: list[Clip],
    config: DataConfig,
    observer: Observer,
    *,
    expand_segments: bool = True,
    directory: Path | None = None,
) -> list[list[Clip]]:
    """Label ``clips`` from a manifest, a standard corpus or their names. Return a list for each.

    Args:
        directory: The input that ``clips`` are all the audio of. If it is a standard corpus, the
            result is instead one list of the clips that the corpus defines.
        expand_segments: Replace a whole recording with the segments that the manifest lists.
            If False, each list has exactly one clip.
    """
    table_config = TableConfig.from_data_config(config)
    if path := config.manifest_path:
        rows = manifest.load_manifest_clips(path, table_config, [c.file for c in clips], observer)
        groups = _join_manifest_rows(clips, rows, expand_segments)
        _log_label_source(str(path), list(chain(*groups)), observer)
        return groups
    if config.labels is not None:
        return [[clip] for clip in clips]
    files = list(dict.fromkeys(clip.file for clip in clips if clip.source.path))
    if config.pattern is None and (
        rows := load_standard_corpus(files, config, observer, directory)
    ):
        groups = [rows] if directory else _join_manifest_rows(clips, rows, expand_segments=False)
        _log_label_source(_describe_label_files(rows), list(chain(*groups)), observer)
        return groups
    clips, source = _label_by_name(clips, config, not table_config.is_ignored("split"))
    _log_label_source(source, clips, observer)
    return [[clip] for clip in clips]


def _describe_label_files(clips: Sequence[Clip]) -> str:
    (protocol,) = get_protocols(clips)
    names = format_list(map(os.path.basename, protocol.label_files), 3) or "file names"
    return f"{protocol.title} ({names})"


def _join_manifest_rows(
    clips: Sequence[Clip], rows: Sequence[Clip], expand_segments: bool = True
) -> list[list[Clip]]:
    rows_by_key = {get_clip_key(row): row for row in rows}
    rows_by_file = defaultdict(list)
    for (path, *_), row in rows_by_key.items():
        rows_by_file[path].append(row)

    def join_clip(clip: Clip) -> list[Clip]:
        path, *_ = key = get_clip_key(clip)
        if expand_segments and clip.segment.is_whole and (segments := rows_by_file.get(path)):
            return [_inherit_attributes(row, clip) for row in segments]
        row = rows_by_key.get(key) or rows_by_key.get((path, 0.0, None, None)) or Clip(clip.source)
        clip = replace(clip, label=row.label, votes=row.votes, ratings=row.ratings)
        clip = replace(clip, fold=row.fold or clip.fold, split=row.split or clip.split)
        clip = replace(clip, metadata={**clip.metadata, **row.metadata}, protocol=row.protocol)
        return [clip.with_segment(speaker=row.speaker or clip.speaker)]

    return list(map(join_clip, clips))


def _inherit_attributes(row: Clip, recording: Clip) -> Clip:
    split, metadata = row.split or recording.split, {**recording.metadata, **row.metadata}
    return replace(row, corpus=recording.corpus, split=split, metadata=metadata)


def _label_by_name(
    clips: list[Clip], config: DataConfig, with_splits: bool
) -> tuple[list[Clip], str | None]:
    """Return the labeled clips, and a description of the labels' source."""
    split_names: list[str | None] = []
    if config.pattern is not None:
        pattern = FilenamePattern(config.pattern)
        label_clip, source = pattern.label_clip, f"the pattern {config.pattern}"
        if with_splits:
            split_names = list(map(pattern.parse_split_name, clips))
    elif config.corpus is not None:
        scheme = get_naming_scheme(config.corpus, LAYOUTS)
        label_clip, source = scheme.label_clip, f"{scheme.title}'s file names"
    else:
        return infer_labels(clips)
    parsed = (label_clip(Clip(clip.source)) for clip in clips)
    if any(split_names):
        clips = assign_splits([replace(clip, split=None) for clip in clips], split_names)
    elif not any(clip.label or clip.speaker or clip.fold for clip in parsed):
        raise CorpusError(f"no file matches {source}; the first is {clips[0].file}")
    return list(map(label_clip, clips)), source


def _log_label_source(source: str | None, clips: Sequence[Clip], observer: Observer) -> None:
    prefix = f"Labels from {source}" if source else "No labels found"
    observer.note(f"{prefix}: {describe_clips(canonicalize_names(clips))}")


def apply_input_splits(
    clips: list[Clip], inputs: Iterable[Input], config: DataConfig
) -> list[Clip]:
    """Apply the fixed split that the names of ``inputs``, or of the clips' directories, define."""
    if TableConfig.from_data_config(config).is_ignored("split"):
        return clips
    merge_corpora = config.shared_ids != "different"
    return split_by_input(clips, get_input_paths(inputs), merge_corpora=merge_corpora)


def apply_value_lists(clips: list[Clip], config: DataConfig) -> list[Clip]:
    """Apply ``config.labels`` and ``config.speakers`` where they have one value for each clip."""
    if config.labels is not None and not isinstance(config.labels, str | os.PathLike):
        rows = _parse_label_list(_to_value_list("labels", config.labels, len(clips)), config)
        clips = [
            replace(clip, label=row.label, votes=row.votes, ratings=row.ratings)
            for clip, row in zip(clips, rows, strict=True)
        ]
    if config.speakers is not None:
        cells = map(format_cell, _to_value_list("speakers", config.speakers, len(clips)))
        pairs = zip(clips, cells, strict=True)
        clips = [clip.with_segment(speaker=parse_speaker(cell)) for clip, cell in pairs]
    return clips


def _to_value_list(name: str, values: ClipValues, clip_count: int) -> list[Any]:
    if len(values) != clip_count:
        raise UsageError(f"{len(values):,} {name} were given for {clip_count:,} clips")
    return values.tolist() if hasattr(values, "tolist") else list(values)


def _parse_label_list(labels: list[Any], config: DataConfig) -> list[Clip]:
    """Parse ``labels`` as the rows of a manifest without a file column."""
    header = list(config.targets or config.votes or ["label"])
    rows = [list(map(format_cell, np.ravel(row).tolist())) for row in labels]
    if any(len(row) != len(header) for row in rows):
        raise UsageError(f"labels needs, for each clip, a value for {', '.join(header)}")
    path, table_config = Path("labels"), replace(TableConfig.from_data_config(config), columns={})
    table = Table(path, map_columns(path, header, table_config), list(enumerate(rows, start=1)))
    return [row.clip for row in manifest.parse_manifest(table).rows]
