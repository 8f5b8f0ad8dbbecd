"""Fitting the VAD post-filters: a logistic regression for each feature set.

Their speech is ordinary speech only, so that no actor whom a benchmark tests has informed them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np
import soxr
from sklearn.linear_model import LogisticRegression

from emocnn.audio import SAMPLE_RATE
from emocnn.audio.augment import Augmentation
from emocnn.audio.chunking import Chunk, SpeechChunker, chunk_speech
from emocnn.features.base import Features, FeatureSet
from emocnn.features.extraction import (
    GENERIC_POST_FILTER_KEY,
    VAD_INPUT_COUNT,
    ChunkFeatures,
    compute_post_filter_inputs,
)
from emocnn.utils.parallel import map_in_threads
from emocnn.utils.tensors import Floats, Mask
from models.data import ORDINARY, DataRoot, read_audio
from models.music import synthesize_music

# Prior log-odds of speech, since rejecting speech is the worse error.
SPEECH_LOG_ODDS = {GENERIC_POST_FILTER_KEY: 3.0, "is09": 2.5, "embeddings": 2.0}

_SPEECH_AUGMENTATIONS, _SOUND_AUGMENTATIONS, _MUSIC_AUGMENTATIONS = 2, 8, 2
_MUSIC_SEEDS = range(1000, 1800)
_REGULARIZATION, _VAD_FEATURE_SCALE = 300, 5


@dataclass(frozen=True, eq=False)
class DetectedChunks:
    """Chunks that the VAD accepted, and whether each really is speech."""

    chunks: Sequence[Chunk]
    is_speech: Mask


def collect_detected_chunks(data_root: DataRoot, jobs: int | None) -> DetectedChunks:
    speech = [
        read_audio(clip.file) for name in ORDINARY for clip in data_root.load_clips(name)[::2]
    ]
    music = list(map_in_threads(synthesize_music, _MUSIC_SEEDS, jobs))
    positives, *negatives = (
        _detect_chunks(signals, data_root.augmentation, augmentation_count, jobs)
        for signals, augmentation_count in (
            (speech, _SPEECH_AUGMENTATIONS),
            (data_root.sounds, _SOUND_AUGMENTATIONS),
            (music, _MUSIC_AUGMENTATIONS),
        )
    )
    chunks = [*positives, *negatives[0], *negatives[1]]
    return DetectedChunks(chunks, np.arange(len(chunks)) < len(positives))


def fit_post_filter(
    detected: DetectedChunks, features: FeatureSet | None, jobs: int | None
) -> Floats:
    """Return the post-filter's weights; without ``features``, for the VAD's inputs alone."""

    def compute_inputs(chunks: Sequence[Chunk]) -> list[Floats]:
        empty = Features(np.empty(0, np.float32), np.empty(0))
        signals = [chunk.signal for chunk in chunks]
        rows = (
            features.compute_features(signals, with_frames=False)
            if features
            else [empty] * len(chunks)
        )
        return [
            compute_post_filter_inputs(ChunkFeatures(*pair))
            for pair in zip(chunks, rows, strict=True)
        ]

    batches = batched(detected.chunks, features.batch_size if features else 1, strict=False)
    inputs = np.concatenate(list(map_in_threads(compute_inputs, batches, jobs)))
    weights = _fit_logistic_regression(inputs, detected.is_speech)
    family = features.family if features else GENERIC_POST_FILTER_KEY
    if family == "embeddings":
        # Alone, embeddings would override the VAD on speech with laughter in it.
        weights[:VAD_INPUT_COUNT] += _fit_logistic_regression(
            inputs[:, :VAD_INPUT_COUNT], detected.is_speech
        )
        weights /= 2
    weights[0] += SPEECH_LOG_ODDS[family]
    return weights


def _detect_chunks(
    signals: Sequence[Floats], augment: Augmentation, augmentation_count: int, jobs: int | None
) -> list[Chunk]:
    """Return the first chunk that the VAD accepts in each signal and in each augmentation."""

    def detect_chunks(index: int) -> list[Chunk]:
        signal, rng = signals[index], np.random.default_rng(index)
        # Pitch rises far higher in fear and anger than in ordinary speech.
        speeds = np.exp(rng.uniform(-0.15, 0.4, augmentation_count))
        shifted = (soxr.resample(signal, SAMPLE_RATE * speed, SAMPLE_RATE) for speed in speeds)
        variants = [signal, *(augment(x, rng) for x in shifted)]
        return [
            chunk for variant in variants for chunk in chunk_speech(variant, SpeechChunker())[:1]
        ]

    return [
        chunk
        for chunks in map_in_threads(detect_chunks, range(len(signals)), jobs)
        for chunk in chunks
    ]


def _fit_logistic_regression(inputs: Floats, is_speech: Mask) -> Floats:
    """Return a weight for each column of ``inputs``, of which the first is the constant 1."""
    mean, scale = inputs[:, 1:].mean(axis=0), inputs[:, 1:].std(axis=0) + 1e-6
    scale[: VAD_INPUT_COUNT - 1] /= _VAD_FEATURE_SCALE
    model = LogisticRegression(alpha=_REGULARIZATION, class_weight="balanced", max_iter=300)
    weights = model.fit((inputs[:, 1:] - mean) / scale, is_speech).coef_[0] / scale
    return np.array([model.intercept_[0] - weights @ mean, *weights], np.float32)
