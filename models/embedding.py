"""The features of the training data.

Decoding, augmentation and the VAD run once for all Whisper encoders, and give log-mel spectrograms.
Every step is cached, so an interrupted run resumes.
"""

import hashlib
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import batched, chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from emocnn.audio.chunking import SpeechChunker
from emocnn.config import RuntimeConfig
from emocnn.data.types import Clip
from emocnn.features.base import Features, FeatureSet
from emocnn.features.cache import FeatureCache
from emocnn.features.log_mel import compute_log_mel
from emocnn.features.registry import open_feature_set
from emocnn.features.whisper import WhisperFeatureSet
from emocnn.features.whisper_weights import WHISPER_VARIANTS
from emocnn.training.dataset import Dataset, ExampleWriter, FeatureSpec, create_temporary_directory
from emocnn.training.featurization import Featurizer, build_dataset_from_audio
from emocnn.utils.parallel import map_in_threads
from emocnn.utils.tensors import Floats
from models.data import CLASSES, ORDINARY, DataRoot
from models.settings import ModelSettings

_BAND_COLUMNS = {80: slice(0, 80), 128: slice(80, 208)}
_VIEW_COUNT = 4  # A recording and its augmentations.


class LogMel(FeatureSet):
    """Frames hold the spectrogram for each of Whisper's band counts. Values are its mean."""

    name, family, frame_seconds, file_chunker = "log-mel", "descriptors", 0.01, SpeechChunker()

    def compute_features(self, signals: Sequence[Floats], *, with_frames: bool) -> list[Features]:
        mels = (np.hstack([compute_log_mel(x, count) for count in _BAND_COLUMNS]) for x in signals)
        return [Features(mel.mean(axis=0), mel.astype(np.float16)) for mel in mels]


@dataclass(frozen=True, eq=False)
class Embeddings:
    """A dataset of frames, and the (examples, width) mean frame of each example in its store."""

    dataset: Dataset
    mean_frames: Tensor

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Embeddings:
        examples = dataset.store.iter_examples(np.arange(len(dataset.store.starts)))
        means = np.array([frames.mean(axis=0, dtype=np.float32) for frames in examples])
        return cls(dataset, torch.from_numpy(means))


class CachedWhisper(WhisperFeatureSet):
    """Caches the features of each chunk, since Whisper large takes hours for a corpus on a CPU."""

    def __init__(self, name: str, runtime: RuntimeConfig) -> None:
        super().__init__(name, runtime)
        self._cache = FeatureCache()

    def embed_spectrograms(
        self, clips: Sequence[Sequence[Floats]], *, with_frames: bool
    ) -> list[Features]:
        # In half precision, as ``LogMel`` stores them, so that both sources give one key.
        mels = [mel.astype(np.float16).astype(np.float32) for (mel,) in clips]
        prefix = f"{self.name} {self.digest} {self.variant.output_blocks}"
        keys = [f"{prefix} {hashlib.sha256(mel.tobytes()).hexdigest()}" for mel in mels]
        entries = {key: entry for key in keys if (entry := self._cache.get(key))}
        if missing := {k: [mel] for k, mel in zip(keys, mels, strict=True) if k not in entries}:
            computed = super().embed_spectrograms(list(missing.values()), with_frames=True)
            for key, features in zip(missing, computed, strict=True):
                entries[key] = asdict(features)
                self._cache.put(key, entries[key])
        return [Features(**entries[key]) for key in keys]


@contextmanager
def load_embeddings(
    data_root: DataRoot, settings: ModelSettings, corpora: Sequence[str], runtime: RuntimeConfig
) -> Iterator[Embeddings]:
    """Yield the features of the acted ``corpora`` and of the ordinary speech, with augmentation."""
    clips = [
        clip
        for name in (*corpora, *ORDINARY)
        for clip in _sample_clips(data_root.load_clips(name), settings.max_clips)
    ]
    is_whisper = settings.features in WHISPER_VARIANTS
    features = LogMel() if is_whisper else open_feature_set(settings.features, runtime)
    view_count = 2 if settings.max_clips else _VIEW_COUNT
    featurizer = Featurizer(features, SpeechChunker(), view_count, data_root.augmentation)
    with create_temporary_directory() as directory:
        dataset = build_dataset_from_audio(clips, featurizer, ["frames"], directory, runtime)
        if settings.max_clips:
            dataset = _select_first_chunks(dataset)
        if is_whisper:
            encoder = CachedWhisper(settings.features, runtime)
            dataset = embed_dataset(dataset, encoder, directory, runtime)
        yield Embeddings.from_dataset(dataset)


def get_sampling_key(clip: Clip) -> int:
    """Return a fixed pseudorandom sort key, so that a larger sample contains a smaller one."""
    return zlib.crc32(Path(clip.file).name.encode())


def _sample_clips(clips: Sequence[Clip], max_count: int | None) -> list[Clip]:
    """Return the clips of the models' classes, or a pseudorandom ``max_count`` of them."""
    clips = [clip for clip in clips if clip.label in CLASSES]
    return sorted(clips, key=get_sampling_key)[:max_count] if max_count else clips


def _select_first_chunks(dataset: Dataset) -> Dataset:
    """Keep one chunk of each clip. For half of the clips, it is from an augmentation."""
    is_odd = np.array([get_sampling_key(clip) % 2 == 1 for clip in dataset.clips])
    is_augmented = is_odd & (dataset.example_counts > dataset.original_counts)
    first = dataset.first_examples + is_augmented * dataset.original_counts
    ones = np.ones_like(first)
    return replace(dataset, first_examples=first, original_counts=ones, example_counts=ones)


def embed_dataset(
    spectrograms: Dataset, encoder: WhisperFeatureSet, directory: Path, runtime: RuntimeConfig
) -> Dataset:
    """Return the encoder's frames for a ``LogMel`` dataset, stored under ``directory``."""
    examples, columns = (
        spectrograms.get_example_indices(),
        _BAND_COLUMNS[encoder.variant.model.band_count],
    )
    clips = ([frames[:, columns]] for frames in spectrograms.store.iter_examples(examples))
    batches = batched(clips, encoder.batch_size, strict=False)
    embed_batch = partial(encoder.embed_spectrograms, with_frames=True)
    results = chain.from_iterable(map_in_threads(embed_batch, batches, runtime.jobs))
    writer = ExampleWriter(directory, has_frames=True)
    for features in runtime.observer.track(results, "Embedding", len(examples)):
        writer.append(features.frames, [len(features.frames)])
    return replace(
        spectrograms,
        feature_spec=FeatureSpec.from_feature_set(encoder, SpeechChunker()),
        first_examples=np.cumsum(spectrograms.example_counts) - spectrograms.example_counts,
        example_seconds=spectrograms.example_seconds[examples],
        stores={"frames": writer.finish()},
    )
