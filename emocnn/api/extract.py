"""``emocnn.extract``: compute one feature row for each clip."""

import hashlib
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from emocnn import __version__
from emocnn.callbacks import CollectingObserver, Skipped
from emocnn.config import DataConfig, RuntimeConfig
from emocnn.data import feature_io
from emocnn.data.embedded_audio import find_container, find_storage_file
from emocnn.data.feature_index import compute_audio_digest, find_edits
from emocnn.data.labels import disambiguate_speakers, map_labels
from emocnn.data.loader import Inputs, iter_input_files, load_clips, to_input_list
from emocnn.data.output_paths import validate_output
from emocnn.data.types import Clip, get_clip_key
from emocnn.errors import AudioError
from emocnn.features.cache import ArrayStore
from emocnn.features.extraction import FeatureExtractor
from emocnn.features.reader import map_clips
from emocnn.features.registry import open_feature_set
from emocnn.features.scheduling import prefer_cpu_for_small_job
from emocnn.utils.atomic_io import PathLike, get_change_time
from emocnn.utils.options import build_configs
from emocnn.utils.tensors import Floats
from emocnn.utils.text import format_count

_MAX_CLIP_MINUTES = 60
_WRITE_BATCH_SIZE = 1024


@dataclass(frozen=True, eq=False)
class Extraction:
    """The result of ``extract``. ``clips`` have a row each, and ``skipped`` lists the others."""

    clips: list[Clip]
    columns: Sequence[str]
    skipped: list[Skipped]
    _rows: Floats | Path

    @cached_property
    def values(self) -> Floats:
        """(clips, columns). Rows that were written to a file are read on first access."""
        if isinstance(self._rows, Path):
            return np.array(feature_io.read_features(self._rows).values)
        return self._rows


def extract(
    inputs: Inputs,
    output: PathLike | None = None,
    *,
    features: str = "is09",
    overwrite: bool = False,
    **options: Any,
) -> Extraction:
    """Extract features from files, directories, manifests or in-memory audio.

    Args:
        output: A .npy, .csv, .parquet or .arff file to write. An interrupted run resumes, and
            labels that were edited in an existing output are kept.
        features: The name of the feature set.
        overwrite: Replace ``output`` even if ``extract`` did not write it, and discard any edits.
        options: The fields of ``DataConfig``, except ``classes``, and of ``RuntimeConfig``.

    Raises:
        UsageError: An option or a path is invalid.
        AudioError: ``output`` is given, and no clip could be used.
    """
    if "classes" in options:
        raise TypeError("extract() got an unexpected keyword argument 'classes'")
    config, runtime = build_configs("extract", options, DataConfig, RuntimeConfig)
    inputs, path = to_input_list(inputs), None if output is None else Path(output)
    observer = CollectingObserver(runtime.observer)
    if path:
        feature_io.validate_feature_suffix(path)
    clips = load_clips(inputs, config, observer=runtime.observer)
    clips = disambiguate_speakers(clips, config, observer, is_strict=False)
    clips = map_labels(clips, config, runtime.observer)
    if path:
        _validate_output(path, list(iter_input_files(inputs, config, clips)), clips, overwrite)
    feature_set = open_feature_set(features, prefer_cpu_for_small_job(runtime, clips, features))
    feature_set.load_encoder()
    runtime, columns = replace(runtime, observer=observer), feature_set.columns
    extractor = FeatureExtractor(feature_set, feature_set.file_chunker, config.keep_no_speech)
    if path:
        clips = _extract_to_file(path, clips, extractor, runtime, overwrite)
        return Extraction(clips, columns, observer.skipped_clips, path)
    pairs = list(_compute_rows(clips, extractor, runtime))
    rows = np.array([row for _, row in pairs], np.float32).reshape(-1, len(columns))
    return Extraction([clip for clip, _ in pairs], columns, observer.skipped_clips, rows)


def _validate_output(
    path: Path, input_files: Sequence[PathLike], clips: Sequence[Clip], overwrite: bool
) -> None:
    existing = None if overwrite else feature_io.read_existing_index(path)
    for file in feature_io.list_feature_files(path):
        validate_output(file, input_files, lambda _: existing is not None, overwrite=overwrite)
    if existing:
        find_edits(path, existing, clips)  # Raises on a conflict before any audio is read.


def _compute_rows(
    clips: Sequence[Clip], extractor: FeatureExtractor, runtime: RuntimeConfig
) -> Iterator[tuple[Clip, Floats]]:
    thread_count = extractor.feature_set.threads_per_worker
    return map_clips(
        clips,
        lambda _, signal: extractor.prepare_signal(signal, with_frames=False),
        extractor.compute_rows,
        max_minutes=_MAX_CLIP_MINUTES,
        jobs=runtime.jobs,
        observer=runtime.observer,
        # Without frames, two threads seldom contend for the GIL, and use less memory than workers.
        threads_per_worker=thread_count and max(2, thread_count),
        batch_size=extractor.feature_set.batch_size,
    )


def _extract_to_file(
    path: Path,
    clips: list[Clip],
    extractor: FeatureExtractor,
    runtime: RuntimeConfig,
    overwrite: bool,
) -> list[Clip]:
    """Collect the rows in a resume store beside ``path``, write them, and return their clips."""
    feature_set, observer = extractor.feature_set, runtime.observer
    name, columns = feature_set.name, feature_set.columns
    settings = f"{path.name} {__version__} {name} {len(columns)} {feature_set.digest}"
    settings += " keep_no_speech" * extractor.keep_no_speech
    store_name = f".emocnn-{hashlib.sha256(os.fsencode(settings)).hexdigest()[:12]}.resume"
    path.parent.mkdir(parents=True, exist_ok=True)
    compute_digest, edits = cache(compute_audio_digest), {}
    keys = {id(clip): _get_resume_key(clip, compute_digest) for clip in clips}
    with ArrayStore(path.with_name(store_name)) as store:
        completed = {key for key in keys.values() if store.get(key) is not None}
        pending = [clip for clip in clips if keys[id(clip)] not in completed]
        if resumed_count := len(clips) - len(pending):
            observer.note(f"Resuming: {format_count(resumed_count, 'clip')} already done")
        for clip, row in _compute_rows(pending, extractor, runtime):
            store.put(keys[id(clip)], {"values": row})
            completed.add(keys[id(clip)])
        if clips := [clip for clip in clips if keys[id(clip)] in completed]:
            # The index is read again, because it may have been edited during extraction.
            if not overwrite and (existing := feature_io.read_existing_index(path)):
                edits = find_edits(path, existing, clips)
            rows = (_read_row(store, keys[id(clip)], path) for clip in clips)
            batches = map(np.stack, batched(rows, _WRITE_BATCH_SIZE, strict=False))
            feature_io.write_features(path, clips, name, columns, batches, edits)
        store.delete()
    if not clips:
        raise AudioError(f"no clip could be used, so {path} was not written")
    if edits:
        count = format_count(len(edits), "row")
        observer.note(f"Kept the edits to {count}; --overwrite discards them")
        written = feature_io.read_features(path).build_clips(path)
        for index in edits:
            clip, edited = clips[index].with_segment(speaker=written[index].speaker), written[index]
            fields = {key: getattr(edited, key) for key in ("label", "fold", "split", "votes")}
            clips[index] = replace(clip, **fields)
    return clips


def _get_resume_key(clip: Clip, compute_digest: Callable[[str], str]) -> str:
    """Return a key that changes with the clip's file. Other audio is never resumed."""
    is_array = clip.source.is_in_memory and not find_container(clip.file)
    if is_array or not (file := find_storage_file(clip.file)):
        return uuid.uuid4().hex
    status = os.stat(file)
    # A copy can preserve the size and the modification time, but not the change time.
    version = get_change_time(status) or compute_digest(clip.file)
    return ascii((get_clip_key(clip), status.st_size, status.st_mtime_ns, version))


def _read_row(store: ArrayStore, key: str, path: Path) -> Floats:
    if (arrays := store.get(key)) is None:
        raise OSError(f"the resume store of {path} was changed; run emocnn extract again")
    return arrays["values"].astype(np.float32)
