"""A training set, with the features of each chunk stored on disk."""

import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from emocnn.audio.chunking import Chunker, WholeClipChunker
from emocnn.data.types import Clip
from emocnn.features.base import FeatureSet
from emocnn.features.normalization import SpeakerNormalizer
from emocnn.nets.heads import Head
from emocnn.nets.registry import InputKind
from emocnn.utils.atomic_io import label_os_errors
from emocnn.utils.tensors import Floats, Ints, Mask
from emocnn.utils.text import natural_sort_key

_CLEANUP = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], ignore_errors=True)"
_MAX_SAMPLE_SIZE, _MAX_SAMPLE_ELEMENTS = 4000, 2**24
_AUGMENTED_WEIGHT = 0.5  # The fraction of a clip's weight that its augmentations share.


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Yield a temporary directory, which a subprocess removes if this process is killed."""
    directory = tempfile.mkdtemp(prefix="emocnn-")
    command = [sys.executable, "-IS", "-c", _CLEANUP, directory]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as process:
        try:
            yield Path(directory)
        finally:
            shutil.rmtree(directory, ignore_errors=True)
            process.kill()


@dataclass(frozen=True, eq=False)
class ExampleStore:
    """A file of rows, in which example ``i`` is the ``lengths[i]`` rows from ``starts[i]``."""

    path: Path
    starts: Ints
    lengths: Ints
    width: int
    dtype: np.dtype
    has_frames: bool

    def read_rows(self, starts: Ints, lengths: Ints) -> np.ndarray:
        """Return a zero-padded (len(starts), max(lengths), width) array."""
        batch = np.zeros((len(starts), lengths.max(), self.width), self.dtype)
        # Not mmap: mapped pages would count towards the resident memory.
        with self.path.open("rb", buffering=0) as file:
            for rows, start, length in zip(batch, starts.tolist(), lengths.tolist(), strict=True):
                file.seek(start * self.width * self.dtype.itemsize)
                file.readinto(rows[:length].data)
        return batch

    def iter_examples(self, indices: Ints) -> Iterator[np.ndarray]:
        """Yield (time, width) frames or (width,) values for each example index."""
        for start in range(0, len(indices), 32):
            lengths = self.lengths[batch := indices[start : start + 32]]
            for rows, end in zip(self.read_rows(self.starts[batch], lengths), lengths, strict=True):
                yield rows[:end] if self.has_frames else rows[0]


class ExampleWriter:
    def __init__(self, directory: Path, *, has_frames: bool) -> None:
        self._path, self._has_frames = directory / f"{secrets.token_hex(6)}.rows", has_frames
        self._lengths: list[int] = []

    def append(self, rows: np.ndarray, lengths: Iterable[int] | None = None) -> None:
        """Write the concatenated rows of several examples; by default each row is one example."""
        with label_os_errors(self._path), self._path.open("ab") as file:
            file.write(np.ascontiguousarray(rows).data)
        self._lengths.extend([1] * len(rows) if lengths is None else lengths)
        self._width, self._dtype = rows.shape[1], rows.dtype

    def finish(self) -> ExampleStore:
        lengths = np.array(self._lengths, dtype=np.int64)
        starts = np.cumsum(lengths) - lengths
        return ExampleStore(self._path, starts, lengths, self._width, self._dtype, self._has_frames)


@dataclass(frozen=True)
class FeatureSpec:
    """What a checkpoint records about the feature extraction."""

    name: str
    digest: str | None
    licence_terms: tuple[str, ...]
    chunker: Chunker

    @classmethod
    def from_feature_set(cls, feature_set: FeatureSet, chunker: Chunker) -> FeatureSpec:
        return cls(feature_set.name, feature_set.digest, feature_set.licence_terms, chunker)


@dataclass(frozen=True, eq=False)
class Dataset:
    """Clips and their examples. An example is one chunk of a clip or of its augmentations.

    Attributes:
        first_examples: (clips,) the start of each clip's contiguous examples, originals first.
        original_counts: (clips,) the number of examples that are not augmented.
        example_counts: (clips,) the number of all examples.
        example_seconds: (examples,) the chunk durations.
        raw_store: Each clip's feature file row, at ``raw_indices``, for the raw SVM baseline.
        duplicate_groups: (clips,) an index that duplicates share.
        hashes: (clips, ``HASH_COUNT``) for duplicate detection.
    """

    clips: Sequence[Clip]
    feature_spec: FeatureSpec
    first_examples: Ints
    original_counts: Ints
    example_counts: Ints
    example_seconds: Floats
    stores: Mapping[InputKind, ExampleStore]
    raw_store: ExampleStore | None
    raw_indices: Ints
    duplicate_groups: Ints
    hashes: Ints

    def __len__(self) -> int:
        return len(self.clips)

    @cached_property
    def speakers(self) -> list[str]:
        return sorted({clip.speaker for clip in self.clips if clip.speaker}, key=natural_sort_key)

    @property
    def store(self) -> ExampleStore:
        """The only store, as after ``with_input_kind``."""
        (store,) = self.stores.values()
        return store

    def with_input_kind(self, kind: InputKind) -> Dataset:
        return replace(self, stores={kind: self.stores[kind]})

    def without_augmentation(self) -> Dataset:
        return replace(self, example_counts=self.original_counts)

    def to_raw_baseline(self) -> Dataset:
        """Return a view in which each clip's only example is its row in ``raw_store``."""
        assert self.raw_store, "the Featurizer needs with_raw_baseline=True"
        return replace(
            self,
            feature_spec=replace(self.feature_spec, chunker=WholeClipChunker()),
            first_examples=self.raw_indices,
            original_counts=np.ones_like(self.raw_indices),
            example_counts=np.ones_like(self.raw_indices),
            example_seconds=np.ones(len(self.raw_store.starts), np.float32),
            stores={"values": self.raw_store},
        )

    def subset(self, indices: Ints) -> Dataset:
        names = ["first_examples", "original_counts", "example_counts", "raw_indices"]
        names += ["duplicate_groups", "hashes"]
        arrays: dict[str, Any] = {name: getattr(self, name)[indices] for name in names}
        return replace(self, clips=[self.clips[index] for index in indices], **arrays)

    def repeat_per_example(self, clip_values: np.ndarray) -> np.ndarray:
        return np.repeat(clip_values, self.example_counts, axis=0)

    def get_example_indices(self) -> Ints:
        """Return the store indices of all examples, in clip order."""
        offsets = self.first_examples - np.cumsum(self.example_counts) + self.example_counts
        return np.asarray(self.repeat_per_example(offsets) + np.arange(self.example_counts.sum()))

    def get_augmentation_mask(self) -> Mask:
        first_augmented = self.repeat_per_example(self.first_examples + self.original_counts)
        return np.asarray(self.get_example_indices() >= first_augmented)

    def compute_clip_weights(self, head: Head) -> Floats:
        """Return weights with mean 1 that balance the classes and upweight small corpora."""
        corpora = np.unique([clip.corpus for clip in self.clips], return_inverse=True)[1]
        weights = np.bincount(corpora)[corpora] ** -0.5
        weights = head.balance_weights(head.encode_targets(self.clips), weights)
        return np.asarray(weights / weights.mean(), dtype=np.float32)

    def compute_example_weights(self, head: Head) -> Floats:
        """Return each clip's weight divided among its examples."""
        augmented_counts = self.example_counts - self.original_counts
        augmented = _AUGMENTED_WEIGHT / np.maximum(augmented_counts, 1)
        original = (1 - _AUGMENTED_WEIGHT * (augmented_counts > 0)) / self.original_counts
        repeat = self.repeat_per_example
        fractions = np.where(self.get_augmentation_mask(), repeat(augmented), repeat(original))
        return np.asarray(fractions * repeat(self.compute_clip_weights(head)), np.float32)

    def sample_rows(self) -> Floats:
        """Return evenly spaced (rows, width) values or frames, enough to fit a scaler."""
        indices = _subsample(self.without_augmentation().get_example_indices(), _MAX_SAMPLE_SIZE)
        max_rows = max(1, _MAX_SAMPLE_ELEMENTS // self.store.width // len(indices))
        examples = map(np.atleast_2d, self.store.iter_examples(indices))
        return np.vstack([_subsample(rows, max_rows).astype(np.float32) for rows in examples])

    def normalize_speakers(self, normalizer: SpeakerNormalizer) -> Dataset:
        """Return a copy that is normalized by the statistics of each speaker's original audio."""
        speakers = np.unique([clip.speaker or "" for clip in self.clips], return_inverse=True)[1]
        order, store = np.argsort(speakers, kind="stable"), self.store
        writer = ExampleWriter(store.path.parent, has_frames=store.has_frames)
        for subset in map(self.subset, np.split(order, np.cumsum(np.bincount(speakers))[:-1])):
            originals = store.iter_examples(subset.without_augmentation().get_example_indices())
            normalize = normalizer.fit_speaker(np.vstack(list(originals)))
            for rows in map(np.atleast_2d, store.iter_examples(subset.get_example_indices())):
                writer.append(normalize(rows), [len(rows)])
        starts = np.empty_like(self.first_examples)
        starts[order] = np.cumsum(self.example_counts[order]) - self.example_counts[order]
        seconds = self.example_seconds[self.subset(order).get_example_indices()]
        stores = dict.fromkeys(self.stores, writer.finish())
        return replace(self, first_examples=starts, example_seconds=seconds, stores=stores)


def _subsample(array: np.ndarray, max_count: int) -> np.ndarray:
    return array[:: -(-len(array) // max_count)]
