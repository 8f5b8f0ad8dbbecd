"""Feature extraction and the VAD post-filter, shared by training, evaluation and prediction."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from emocnn.audio.chunking import (
    HOP_SAMPLES,
    Chunk,
    Chunker,
    NormalizingChunker,
    SpeechChunker,
    chunk_speech,
)
from emocnn.errors import AudioError, NoSpeechError
from emocnn.features.base import Features, FeatureSet
from emocnn.utils.resources import get_built_in_directory
from emocnn.utils.tensors import Floats

POST_FILTER_FILE = "vad-post-filter.safetensors"
IS09_POST_FILTER_FILE = "vad-post-filter-is09.safetensors"  # Under openSMILE's licence.
GENERIC_POST_FILTER_KEY = "any"
VAD_INPUT_COUNT = 3  # The generic post-filter reads only this many leading inputs.

_MIN_FALLBACK_SECONDS = 0.1  # Every feature set accepts this duration.


@dataclass(frozen=True, eq=False)
class ChunkFeatures:
    """``is_speech`` is False for a chunk that is kept only because of ``keep_no_speech``."""

    chunk: Chunk
    features: Features
    is_speech: bool = True


@dataclass(frozen=True, eq=False)
class PreparedSignal:
    """A signal's chunks, and ``FeatureSet.prepare_input`` of each.

    Attributes:
        is_speech: False if the VAD found no speech, so that any chunks cover the whole signal.
    """

    chunks: list[Chunk]
    inputs: list[Any]
    is_speech: bool
    keep_no_speech: bool

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle each chunk's length without its samples, which are twice the size of its input."""
        chunks = [replace(c, signal=np.empty((len(c.signal), 0), np.float32)) for c in self.chunks]
        return PreparedSignal, (chunks, self.inputs, self.is_speech, self.keep_no_speech)


@dataclass(frozen=True)
class FeatureExtractor:
    """``prepare_signal``, which needs no encoder, followed by ``extract_features``.

    Attributes:
        keep_no_speech: Return features also for a signal without speech: of the chunks that the
            post-filter rejects, or of the whole signal if the VAD finds none.
    """

    feature_set: FeatureSet
    chunker: Chunker
    keep_no_speech: bool = False

    def __call__(
        self, signals: Sequence[Floats], *, with_frames: bool
    ) -> list[list[ChunkFeatures]]:
        prepared = [self.prepare_signal(signal, with_frames=with_frames) for signal in signals]
        return self.extract_features(prepared, with_frames=with_frames)

    def prepare_signal(self, signal: Floats, *, with_frames: bool) -> PreparedSignal:
        """Run the VAD, and compute the encoder's input for each chunk."""
        chunks = speech_chunks = chunk_speech(signal, self.chunker)
        if self.keep_no_speech and not chunks:
            chunks = _chunk_without_vad(signal, self.chunker)
        inputs = [self.feature_set.prepare_input(c.signal, with_frames=with_frames) for c in chunks]
        return PreparedSignal(chunks, inputs, bool(speech_chunks), self.keep_no_speech)

    def extract_features(
        self, signals: Sequence[PreparedSignal], *, with_frames: bool
    ) -> list[list[ChunkFeatures]]:
        """Encode all chunks in one call, and drop those that the VAD post-filter rejects.

        Returns:
            The remaining chunks of each signal. An empty list means that it has no speech.

        Raises:
            AudioError: A feature is NaN or infinite.
            InferenceError: The encoder failed.
        """
        inputs = [value for signal in signals for value in signal.inputs]
        features = iter(self.feature_set.encode_inputs(inputs, with_frames=with_frames))
        weights, results = get_post_filter_weights(self.feature_set), []
        for signal in signals:
            chunks = [ChunkFeatures(c, next(features), signal.is_speech) for c in signal.chunks]
            accepted = [chunk for chunk in chunks if _is_speech(chunk, weights)]
            if signal.keep_no_speech and not accepted:
                accepted = [replace(chunk, is_speech=False) for chunk in chunks]
            results.append(accepted)
        return results

    def compute_rows(self, signals: Sequence[PreparedSignal]) -> list[Floats | AudioError]:
        """Return each signal's feature file row, or ``NoSpeechError``."""
        features = self.extract_features(signals, with_frames=False)
        return [pool_features(chunks) if chunks else NoSpeechError() for chunks in features]

    @property
    def cache_key(self) -> str:
        """Everything besides the signal that the features depend on."""
        feature_set, settings = self.feature_set, self.chunker.to_settings()
        checksum = zlib.crc32(get_post_filter_weights(feature_set).tobytes())
        return f"{feature_set.name} {feature_set.digest} {settings} {checksum}"


def get_durations(chunks: Sequence[ChunkFeatures]) -> Floats:
    """Return the duration of each chunk in seconds."""
    return np.array([item.chunk.duration_seconds for item in chunks], np.float32)


def pool_features(chunks: Sequence[ChunkFeatures]) -> Floats:
    """Return the duration-weighted mean of the chunks' values, or raise ``NoSpeechError``."""
    if not chunks:
        raise NoSpeechError
    durations = get_durations(chunks)
    rows = np.array([chunk.features.values for chunk in chunks])
    return np.asarray((rows * (durations / durations.sum())[:, None]).sum(axis=0))


def compute_post_filter_inputs(item: ChunkFeatures) -> Floats:
    """Return a bias term, the VAD logit, the log duration and the compressed feature values."""
    log_duration = np.log(min(item.chunk.duration_seconds, 1))
    vad_inputs = np.array([1, item.chunk.vad_logit, log_duration], np.float32)
    return np.concatenate([vad_inputs, np.arcsinh(item.features.values)])


def _chunk_without_vad(signal: Floats, chunker: Chunker) -> list[Chunk]:
    """Return chunks that cover ``signal``, with ``chunker``'s maximum duration and level."""
    max_seconds = chunker.max_chunk_seconds if isinstance(chunker, SpeechChunker) else math.inf
    count = max(1, math.ceil(len(signal) / chunker.sample_rate / max_seconds))
    min_size, chunks, start = round(_MIN_FALLBACK_SECONDS * chunker.sample_rate), [], 0
    for part in np.array_split(signal, count):
        samples = chunker.normalize_level(part) if isinstance(chunker, NormalizingChunker) else part
        samples = np.pad(samples, (0, max(0, min_size - len(samples))))
        chunks.append(Chunk(samples, np.arange(start, start + len(part), HOP_SAMPLES)))
        start += len(part)
    return chunks


def _is_speech(item: ChunkFeatures, weights: Floats) -> bool:
    """Apply the linear post-filter, because the VAD accepts some music, cries and coughs."""
    if not np.isfinite(item.features.values).all():
        raise AudioError("the features of the audio are not finite numbers")
    if item.chunk.vad_logit is None:
        return True
    return bool(np.einsum("i,i", compute_post_filter_inputs(item)[: len(weights)], weights) > 0)


def get_post_filter_weights(feature_set: FeatureSet) -> Floats:
    post_filters = _load_post_filters()
    return post_filters.get(feature_set.name, post_filters[GENERIC_POST_FILTER_KEY])


@cache
def _load_post_filters() -> dict[str, Floats]:
    directory = get_built_in_directory()
    return load_file(directory / POST_FILTER_FILE) | load_file(directory / IS09_POST_FILTER_FILE)
