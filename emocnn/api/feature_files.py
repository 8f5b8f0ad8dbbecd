"""Loading of feature files as labeled clips and rows, and validation against their audio."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from emocnn.callbacks import Observer
from emocnn.checkpoint.migrations import FORMAT_1_VARIANTS
from emocnn.config import DataConfig
from emocnn.data import feature_index
from emocnn.data.columns import TableConfig
from emocnn.data.embedded_audio import find_storage_file
from emocnn.data.feature_io import FeatureTable, is_feature_file, read_features
from emocnn.data.loader import Input, apply_value_lists, label_clips
from emocnn.data.manifest import read_manifest
from emocnn.data.types import Clip, describe_clips
from emocnn.errors import CorpusError
from emocnn.features.opensmile import SMILE_CONFIGS, get_functional_names, run_opensmile
from emocnn.features.reader import map_clips
from emocnn.features.whisper_weights import WHISPER_VARIANTS
from emocnn.utils.atomic_io import get_change_time
from emocnn.utils.tensors import Floats
from emocnn.utils.text import format_count

# For arrays whose index, if any, does not name the feature set.
_FEATURE_SETS_BY_WIDTH = {384: "is09", 88: "egemaps", 6373: "compare"} | {
    2 * variant.pooled_width: name
    for name, variant in (WHISPER_VARIANTS | FORMAT_1_VARIANTS).items()
}
_EMBEDDING_COLUMN = re.compile(r"(.+)_mean\[0\]")
_SPOT_CHECK_COUNT = 48
_MAX_RELATIVE_DIFFERENCE = 0.05  # In the median. Two takes of one sentence differ by more.


@dataclass(frozen=True, eq=False)
class FeatureFile:
    """The content of a feature file: one of ``rows`` for each of ``clips``.

    Attributes:
        is_from_emocnn: Whether emocnn computed the rows, and therefore from 16 kHz audio.
        is_positional: Whether only the row order links the array to its index.
        audio_digests: The digest of each audio file at the time of extraction, by path.
    """

    path: Path
    clips: list[Clip]
    rows: Floats
    feature_set_name: str
    is_from_emocnn: bool
    is_positional: bool
    audio_digests: dict[str, str]

    @property
    def has_reusable_rows(self) -> bool:
        """Whether ``validate_audio`` can verify that the rows equal recomputed ones."""
        return self.is_from_emocnn and (self.feature_set_name == "is09" or not self.is_positional)


def is_feature_input(value: Input, config: DataConfig) -> bool:
    """Return whether ``value`` is a feature file or a feature matrix, as opposed to audio."""
    if isinstance(value, np.ndarray):
        has_known_width = value.ndim == 2 and value.shape[1] in _FEATURE_SETS_BY_WIDTH
        return has_known_width and config.sample_rate is None
    if not isinstance(value, str | os.PathLike):
        return False
    return not os.path.isdir(value) and is_feature_file(Path(value))


def load_feature_file(value: Input, config: DataConfig, observer: Observer) -> FeatureFile:
    """Read a feature file or matrix, and label its clips as ``config`` specifies."""
    if isinstance(value, str | os.PathLike):
        path, table_config = Path(value), TableConfig.from_data_config(config)
        if config.labels is not None:  # The column options then describe those labels.
            table_config = replace(table_config, columns={}, targets=(), votes=())
        table = read_features(path, table_config)
        for message in table.index.messages if table.index else ():
            observer.note(message)
    else:
        path, table = Path("array"), FeatureTable(np.asarray(value, np.float32), None, None)
    feature_set_name, rows = _detect_feature_set(table, path)
    clips = _label_rows(table, path, config, observer)
    digests = zip(clips, table.get_column(feature_index.AUDIO_DIGEST_COLUMN) or (), strict=False)
    has_row_digests = bool(table.get_column(feature_index.ROW_DIGEST_COLUMN))
    return FeatureFile(
        path,
        apply_value_lists(clips, config),
        rows,
        feature_set_name,
        table.is_from_emocnn,
        is_positional=table.columns is None and not has_row_digests,
        audio_digests={clip.file: digest.lower() for clip, digest in digests if digest},
    )


def validate_audio(file: FeatureFile, indices: Sequence[int], *, keep_rows: bool) -> None:
    """Raise CorpusError if the audio of a row in ``indices`` has changed since extraction.

    IS09 rows without audio digests are recomputed: all of them if they are positional and will
    be used (``keep_rows``), or else a regular sample and those whose audio is newer than the file.
    """
    indices = [index for index in indices if find_storage_file(file.clips[index].file)]
    digests, compute_digest = file.audio_digests, cache(feature_index.compute_audio_digest)
    names = [file.clips[index].file for index in indices]
    stale = [n for n in names if n in digests and compute_digest(n) not in ("", digests[n])]
    if indices and file.is_from_emocnn and file.feature_set_name == "is09" and not digests:
        step = 1 if keep_rows and file.is_positional else len(indices) // _SPOT_CHECK_COUNT or 1
        written_ns = file.path.stat().st_mtime_ns
        changed = [i for i in indices if _is_changed_after(file.clips[i].file, written_ns)]
        stale = _find_stale_files(file, sorted({*indices[::step], *changed}))
    if stale:
        other_cause = ", or the index was sorted" if file.is_positional else ""
        raise CorpusError(
            f"{stale[0]} is not the audio that its row in {file.path} was extracted from "
            f"({format_count(len(stale), 'such row')}): audio was renamed or changed{other_cause}; "
            "run emocnn extract again"
        )


def _detect_feature_set(table: FeatureTable, path: Path) -> tuple[str, Floats]:
    """Return the name of the feature set, and the rows in its column order."""
    name = next(filter(None, table.get_column(feature_index.FEATURE_SET_COLUMN) or ()), None)
    width = table.values.shape[1]
    if table.columns is None or any(map(_EMBEDDING_COLUMN.fullmatch, table.columns)):
        name = name or _FEATURE_SETS_BY_WIDTH.get(width)
    if table.columns is not None:
        name = name or _find_closest_feature_set(table.columns)
        if name in SMILE_CONFIGS:
            return name, table.select_columns(get_functional_names(name), path)
    expected_width = len(get_functional_names(name)) if name in SMILE_CONFIGS else width
    if name is None or width != expected_width:
        expected = f"{name} has {expected_width:,}" if name else "IS09 has 384"
        raise CorpusError(f"{path} has {width:,} values in a row; {expected}")
    return name, table.values


def _find_closest_feature_set(columns: Sequence[str]) -> str:
    """Return the openSMILE feature set with the largest fraction of its names in ``columns``."""
    coverage = {}
    for name in SMILE_CONFIGS:
        coverage[name] = float(np.isin(get_functional_names(name), columns).mean())
        if coverage[name] == 1:  # Listing the other sets' names would start openSMILE for each.
            break
    return max(coverage, key=coverage.__getitem__)


def _label_rows(
    table: FeatureTable, path: Path, config: DataConfig, observer: Observer
) -> list[Clip]:
    clips = table.build_clips(path)
    has_targets = any(clip.label or clip.ratings for clip in clips)
    has_file_names = table.index is not None and all(row.clip.file for row in table.index.rows)
    if (manifest_path := config.manifest_path) and not has_file_names:
        table_config = TableConfig.from_data_config(config)
        rows = read_manifest(manifest_path, table_config, required_field="label").rows
        if len(rows) != len(clips):
            raise CorpusError(
                f"{path} has {len(clips):,} rows but {manifest_path} has {len(rows):,}; without "
                "an index, the manifest needs one row for each feature row, in the same order"
            )
        clips = [
            replace(row.clip, source=clip.source, corpus=clip.corpus)
            for clip, row in zip(clips, rows, strict=True)
        ]
        observer.note(f"Labels from {manifest_path}, row by row: {describe_clips(clips)}")
    elif has_file_names and (config.has_label_source or not has_targets):
        clips = [clip for (clip,) in label_clips(clips, config, observer, expand_segments=False)]
    elif has_targets:
        observer.note(f"Labels from {path}: {describe_clips(clips)}")
    return clips


def _is_changed_after(file: str, time_ns: int) -> bool:
    """Return True also where the platform records no change time."""
    change_time = get_change_time(os.stat(find_storage_file(file) or file))
    return change_time is None or change_time > time_ns


def _find_stale_files(file: FeatureFile, indices: Sequence[int]) -> list[str]:
    rows = {id(file.clips[index]): file.rows[index] for index in indices}
    clips, stale = [file.clips[index] for index in indices], []
    for clip, actual in map_clips(clips, lambda _, signal: run_opensmile("is09", signal)[0]):
        stored = rows[id(clip)]
        differences = np.abs(stored - actual) / (np.abs(stored) + np.abs(actual) + 1e-12)
        if np.median(differences) > _MAX_RELATIVE_DIFFERENCE:
            stale.append(clip.file)
    return stale
