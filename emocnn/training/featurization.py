"""From clips to a dataset: decoding, augmentation and feature extraction, through the cache."""

import hashlib
import json
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import numpy as np

from emocnn.audio import SAMPLE_RATE
from emocnn.audio.augment import Augmentation
from emocnn.audio.chunking import Chunker
from emocnn.callbacks import NULL_OBSERVER, CollectingObserver, Observer, Skipped
from emocnn.config import RuntimeConfig
from emocnn.data.deduplication import (
    Fingerprint,
    build_hashes,
    compute_fingerprint,
    group_duplicates,
)
from emocnn.data.embedded_audio import find_storage_file
from emocnn.data.types import Clip
from emocnn.errors import CorpusError, NoSpeechError
from emocnn.features.base import FeatureSet
from emocnn.features.cache import FeatureCache
from emocnn.features.extraction import (
    ChunkFeatures,
    FeatureExtractor,
    PreparedSignal,
    get_durations,
    pool_features,
)
from emocnn.features.reader import map_clips
from emocnn.nets.registry import InputKind
from emocnn.training.dataset import Dataset, ExampleWriter, FeatureSpec
from emocnn.utils.tensors import Floats

type Entry = dict[str, np.ndarray]  # One clip's examples and hashes, as the cache stores them.

_CACHE_VERSION = 7  # Increment it when any step from a file to its entry changes.
_LARGE_CORPUS_CLIPS = 4000  # A larger corpus gains less from augmentation, and gets half as much.
_MAX_AUGMENTED_SAMPLES = 12 * SAMPLE_RATE  # A longer clip's augmentations are random crops.


@dataclass(frozen=True, eq=False)
class _PreparedClip:
    """``views`` starts with the original. ``raw`` has one signal if the raw row needs it."""

    fingerprint: Fingerprint
    views: list[PreparedSignal]
    raw: list[PreparedSignal]


@dataclass(frozen=True)
class Featurizer:
    """Computes clips' entries: a call does one clip's CPU work, and ``build_entries`` the rest.

    Attributes:
        view_count: The number of views of a clip: the original, and its augmentations.
        with_raw_baseline: Add the clip's feature file row, which may cost another extraction.
        keep_no_speech: Give examples also to a clip without speech.
    """

    feature_set: FeatureSet
    chunker: Chunker
    view_count: int = 1
    augmentation: Augmentation = field(default_factory=Augmentation)
    with_raw_baseline: bool = False
    keep_no_speech: bool = False

    def __call__(self, clip: Clip, signal: Floats, view_count: int) -> _PreparedClip:
        fingerprint = compute_fingerprint(clip.file, signal)
        extractor = FeatureExtractor(self.feature_set, self.chunker, self.keep_no_speech)
        original = extractor.prepare_signal(signal, with_frames=True)
        prepared = _PreparedClip(fingerprint, [original], [])
        if not original.chunks:
            return prepared
        if self.with_raw_baseline and self.chunker != self.feature_set.file_chunker:
            raw_extractor = replace(extractor, chunker=self.feature_set.file_chunker)
            prepared.raw.append(raw_extractor.prepare_signal(signal, with_frames=False))
        rng, size = np.random.default_rng(fingerprint.content_hash), _MAX_AUGMENTED_SAMPLES
        extractor = replace(extractor, keep_no_speech=False)
        for start in rng.integers(max(1, len(signal) - size), size=view_count - 1):
            augmented = self.augmentation(signal[start : start + size], rng)
            prepared.views.append(extractor.prepare_signal(augmented, with_frames=True))
        return prepared

    def build_entries(self, clips: Sequence[_PreparedClip]) -> list[Entry]:
        """Encode the chunks of all ``clips`` together, and return each clip's entry."""
        extract = FeatureExtractor(self.feature_set, self.chunker).extract_features
        views = iter(extract([s for clip in clips for s in clip.views], with_frames=True))
        raw = iter(extract([s for clip in clips for s in clip.raw], with_frames=False))
        return [
            self._build_entry(
                clip.fingerprint,
                [next(views) for _ in clip.views],
                next(raw) if clip.raw else [],
            )
            for clip in clips
        ]

    def _build_entry(
        self,
        fingerprint: Fingerprint,
        views: Sequence[list[ChunkFeatures]],
        raw_chunks: Sequence[ChunkFeatures],
    ) -> Entry:
        if not (original := views[0]):
            return {}  # The absence of speech is cached too.
        chunks = [chunk for view in views for chunk in view]
        row = pool_features(original) if self.chunker == self.feature_set.file_chunker else None
        entry: Entry = {"hashes": build_hashes(fingerprint, row)}
        if not original[0].is_speech:
            entry["is_no_speech"] = np.ones(1, np.uint8)
        if row is None and self.with_raw_baseline:
            # The row of a clip with speech must not depend on ``keep_no_speech``.
            raw_chunks = [c for c in raw_chunks if c.is_speech or not original[0].is_speech]
            row = pool_features(raw_chunks or original)
        if row is not None:
            entry |= {"raw_row": row, "raw_hashes": build_hashes(fingerprint, row)}
        return entry | {
            "original_count": np.array([len(original)]),
            "seconds": get_durations(chunks),
            "values": np.array([chunk.features.values for chunk in chunks]),
            "frames": np.concatenate([chunk.features.frames for chunk in chunks]),
            "lengths": np.array([len(chunk.features.frames) for chunk in chunks]),
        }


class _DecoderMessages(CollectingObserver):
    """Stores decoder warnings, such as for a truncated file, in the entries of the file's clips."""

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._log_once = cache(observer.note)
        self._by_file: dict[str, list[str]] = defaultdict(list)

    def note(self, text: str) -> None:
        self.messages.append(text)
        self._log_once(text)

    def attach_to_entry(self, clip: Clip, entry: Entry) -> None:
        # The path is removed because the cache key has only the content and the base name.
        self._by_file[clip.file] += (text.removeprefix(f"{clip.file}: ") for text in self.messages)
        self.messages.clear()
        entry["messages"] = np.frombuffer(json.dumps(self._by_file[clip.file]).encode(), np.uint8)

    def replay_entry(self, clip: Clip, entry: Entry) -> None:
        for message in json.loads(entry["messages"].tobytes()):
            self._log_once(f"{clip.file}: {message}")


def build_dataset_from_audio(
    clips: Sequence[Clip],
    featurizer: Featurizer,
    input_kinds: Collection[InputKind],
    directory: Path,
    runtime: RuntimeConfig,
) -> Dataset:
    """Store the features in ``directory``. Unusable clips go to ``runtime.observer.skipped``."""
    spec = FeatureSpec.from_feature_set(featurizer.feature_set, featurizer.chunker)
    with FeatureCache() as feature_cache:
        entries = _iter_entries(clips, featurizer, feature_cache, runtime)
        with_raw = featurizer.with_raw_baseline
        dataset = _write_dataset(entries, spec, input_kinds, directory, with_raw, runtime.observer)
    # Restore the input order, so that the result does not depend on which clips were cached.
    positions = {id(clip): index for index, clip in enumerate(clips)}
    dataset = dataset.subset(np.argsort([positions[id(clip)] for clip in dataset.clips]))
    _, first, inverse = np.unique(dataset.duplicate_groups, return_index=True, return_inverse=True)
    return replace(dataset, duplicate_groups=first[inverse])


def build_dataset_from_rows(
    clips: Sequence[Clip], rows: Iterable[Floats], spec: FeatureSpec, directory: Path
) -> Dataset:
    """Return a dataset in which each clip's only example is its feature file row."""
    seconds = np.array([max(1, spec.chunker.shrinkage_seconds)], np.float32)
    common: Entry = {"original_count": np.array([1]), "seconds": seconds}
    entries: Iterator[Entry] = (
        {**common, "values": row[None], "raw_row": row, "raw_hashes": build_hashes(None, row)}
        for row in (np.asarray(row, np.float32) for row in rows)
    )
    return _write_dataset(zip(clips, entries, strict=True), spec, ["values"], directory)


def _iter_entries(
    clips: Sequence[Clip], featurizer: Featurizer, store: FeatureCache, runtime: RuntimeConfig
) -> Iterator[tuple[Clip, Entry]]:
    """Yield the cached entries, and then compute and cache the others."""
    corpus_sizes = Counter(clip.corpus for clip in clips if clip.split != "test")
    feature_set, get_digest = featurizer.feature_set, cache(_compute_file_digest)
    extractor_key = FeatureExtractor(feature_set, featurizer.chunker).cache_key
    settings = f"{_CACHE_VERSION} {extractor_key} {featurizer.augmentation.cache_key}"

    def get_view_count(clip: Clip) -> int:
        is_large = corpus_sizes[clip.corpus] > _LARGE_CORPUS_CLIPS
        return max(1, featurizer.view_count // (2 if is_large else 1))

    def get_cache_key(clip: Clip) -> str | None:
        can_reopen = clip.source.path or callable(clip.source.content)
        storage = find_storage_file(clip.file) if can_reopen else None
        if not storage or not (digest := get_digest(storage)):
            return None
        name = Path(clip.file).name if storage == clip.file else os.path.relpath(clip.file, storage)
        interval = (clip.segment.start, clip.segment.end, clip.segment.channel)
        return ascii((digest, name, interval, settings, get_view_count(clip)))

    def read_entry(clip: Clip) -> Entry | None:
        """Return the cached entry as it would be computed now. Only one without speech differs."""
        if not (key := get_cache_key(clip)) or not (entry := store.get(key)):
            return None
        if featurizer.keep_no_speech:
            return entry if "values" in entry else None
        return {"messages": entry["messages"]} if "is_no_speech" in entry else entry

    pending, incomplete_files, messages = [], set(), _DecoderMessages(runtime.observer)
    for clip in clips:
        entry = read_entry(clip)
        if entry and featurizer.with_raw_baseline and "values" in entry and "raw_row" not in entry:
            incomplete_files.add(clip.file)  # Its augmentations are cached, but not its raw row.
        elif entry:
            messages.replay_entry(clip, entry)
            yield clip, entry
            continue
        pending.append(clip)
    if pending:
        feature_set.load_encoder()

    def prepare_clip(clip: Clip, signal: Floats) -> _PreparedClip:
        count = 1 if clip.file in incomplete_files else get_view_count(clip)
        return featurizer(clip, signal, count)

    uncached = []
    for clip, entry in map_clips(
        pending,
        prepare_clip,
        featurizer.build_entries,
        jobs=runtime.jobs,
        observer=messages,
        batch_size=feature_set.batch_size,
        threads_per_worker=feature_set.threads_per_worker,
    ):
        messages.attach_to_entry(clip, entry)
        if clip.file in incomplete_files:
            if not (cached_entry := read_entry(clip)):
                uncached.append(clip)
                continue
            entry |= cached_entry
        if key := get_cache_key(clip):
            store.put(key, entry)
        yield clip, entry
    if uncached:
        yield from _iter_entries(uncached, featurizer, store, replace(runtime, observer=messages))


def _write_dataset(
    entries: Iterable[tuple[Clip, Entry]],
    spec: FeatureSpec,
    input_kinds: Collection[InputKind],
    directory: Path,
    with_raw: bool = True,
    observer: Observer = NULL_OBSERVER,
) -> Dataset:
    writers = {kind: ExampleWriter(directory, has_frames=kind == "frames") for kind in input_kinds}
    raw_writer = ExampleWriter(directory, has_frames=False)
    clips, hashes, original_counts, seconds = [], [], [], []
    for clip, entry in entries:
        if "values" not in entry:
            observer.skipped(Skipped(clip.name, "no_speech", str(NoSpeechError())))
            continue
        for kind, writer in writers.items():
            writer.append(entry[kind], entry["lengths"].tolist() if kind == "frames" else None)
        if with_raw:
            raw_writer.append(entry["raw_row"][None])
        clips.append(clip)
        hashes.append(entry["raw_hashes" if with_raw else "hashes"].copy())
        original_counts.append(entry["original_count"].item())
        seconds.append(entry["seconds"].copy())
    if not clips:
        raise CorpusError("none of the clips could be used")
    example_counts = np.array(list(map(len, seconds)))
    return Dataset(
        clips=clips,
        feature_spec=spec,
        first_examples=np.cumsum(example_counts) - example_counts,
        original_counts=np.array(original_counts),
        example_counts=example_counts,
        example_seconds=np.concatenate(seconds),
        stores={kind: writer.finish() for kind, writer in writers.items()},
        raw_store=raw_writer.finish() if with_raw else None,
        raw_indices=np.arange(len(clips)),
        duplicate_groups=group_duplicates(np.array(hashes)),
        hashes=np.array(hashes),
    )


def _compute_file_digest(file: str) -> str | None:
    with suppress(OSError, ValueError), open(file, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
    return None
