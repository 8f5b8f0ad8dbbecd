"""The inference pipeline, from clips to pooled logits."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from emocnn.audio import SAMPLE_RATE
from emocnn.audio.decode import AudioReader
from emocnn.callbacks import Observer
from emocnn.config import PredictionConfig
from emocnn.data.types import Clip, ClipResult
from emocnn.errors import AudioError, NoSpeechError
from emocnn.features.extraction import (
    ChunkFeatures,
    FeatureExtractor,
    PreparedSignal,
    get_durations,
)
from emocnn.features.normalization import SpeakerNormalizer, validate_speakers
from emocnn.features.reader import (
    MAX_CLIP_MINUTES,
    PrepareFunction,
    read_clips,
    restore_order,
    set_output,
)
from emocnn.features.recording import MAX_UTTERANCE_SECONDS, AudioCallback, ClipPart, ReaderConfig
from emocnn.inference import enrollment
from emocnn.inference.backend import Backend
from emocnn.inference.results import ClipLogits, pool_utterances
from emocnn.utils.tensors import Floats

type SignalCallback = Callable[[Clip, Floats], object]
type _PreparedClip = tuple[PreparedSignal, object]  # With the result of its ``SignalCallback``.


@dataclass(frozen=True)
class LoadedClips:
    """Clips to predict. ``errors`` has those that are known to be invalid, by index."""

    clips: Sequence[Clip]
    errors: dict[int, AudioError] = field(default_factory=dict)


def run_pipeline(
    backend: Backend,
    loaded: LoadedClips,
    options: PredictionConfig,
    on_audio: AudioCallback | None = None,
    inspect_signal: SignalCallback | None = None,
) -> Iterator[ClipResult[ClipLogits]]:
    """Yield the logits of each clip, channel or utterance in order. See ``predict_logits``."""
    chunker, normalizer = backend.checkpoint.chunker, backend.checkpoint.speaker_normalizer
    # Not a closure over ``backend``, which would load the network in each worker of a GPU job.
    prepare = partial(_prepare_clip, backend.extractor, backend.uses_frames, inspect_signal)

    def predict_batch(prepared: list[_PreparedClip]) -> list[ClipLogits | AudioError]:
        features, inspections = zip(*_extract_batch(backend, prepared), strict=True)
        logits = backend.compute_logits(backend.get_inputs(chain.from_iterable(features)))
        return _pool_clips(backend, logits, features, inspections)

    can_segment = chunker.sample_rate == SAMPLE_RATE and not normalizer
    config = ReaderConfig(
        options,
        chunker.sample_rate,
        max_minutes=math.inf if can_segment else MAX_CLIP_MINUTES,
        max_unsegmented_seconds=MAX_UTTERANCE_SECONDS if can_segment else math.inf,
        on_audio=on_audio,
    )
    if normalizer:
        valid_clips = [clip for i, clip in enumerate(loaded.clips) if i not in loaded.errors]
        validate_speakers(valid_clips or loaded.clips)
        prepare = partial(prepare, keep_no_speech=options.keep_no_speech)
        parts = _predict_by_speaker(backend, normalizer, loaded, config, prepare)
        return (part.result for part in restore_order(parts))
    results = read_clips(
        loaded.clips,
        prepare,
        predict_batch,
        config,
        errors=loaded.errors,
        merge_utterances=_merge_utterances,
        batch_size=backend.batch_size,
        threads_per_worker=backend.feature_set.threads_per_worker,
    )

    def predict_whole_clip(result: ClipResult[ClipLogits]) -> ClipResult[ClipLogits]:
        # A second pass, since a long clip keeps its rejected utterances only if it has no other.
        if result.status != "no_speech" or result.clip.source.is_live:
            return result
        whole_options = PredictionConfig(track=options.track, jobs=1)
        whole = ReaderConfig(
            whole_options, chunker.sample_rate, MAX_CLIP_MINUTES, is_channel_fixed=True
        )
        keep = partial(prepare, keep_no_speech=True)
        (kept,) = read_clips([result.clip], keep, predict_batch, whole)
        return kept

    return map(predict_whole_clip, results) if options.keep_no_speech else results


def enroll_speakers(
    backend: Backend,
    results: Iterator[ClipResult[ClipLogits]],
    clips: Sequence[Clip],
    enrollment_clips: Sequence[Clip],
    options: PredictionConfig,
    observer: Observer,
) -> Iterator[ClipResult[ClipLogits]]:
    """Remove each speaker's bias from ``results``, the logits of ``clips``.

    Args:
        backend: ``Backend.with_enrollment_head``, which also computes ``results``.
        enrollment_clips: Neutral speech of each speaker. If empty, ``results`` are used for it.
    """
    checkpoint = backend.checkpoint.with_enrollment_head()
    assert checkpoint.head.neutral_logits is not None
    target = enrollment.compute_neutral_target(checkpoint.head.neutral_logits)
    enroller = enrollment.SpeakerEnrollment(
        target, checkpoint.chunker.shrinkage_seconds, observer, options.speaker_names
    )
    if not enrollment_clips:
        return enroller.enroll_from_speech(results, clips)
    can_split = options.can_split_channels or options.needs_speakers
    enrollment.validate_enrollment_clips(enrollment_clips, clips, can_split_channels=can_split)
    loaded = LoadedClips(enrollment_clips)
    enrollments = run_pipeline(backend, loaded, PredictionConfig(jobs=options.jobs))
    return map(enroller.enroll_from_manifest(enrollments), results)


def read_utterance(
    backend: Backend, clip: Clip
) -> tuple[ClipResult[Any], Floats, list[ChunkFeatures]]:
    """Return ``clip`` with any decoder warning, its signal and its speech chunks.

    Raises:
        AudioError: ``clip`` is unreadable, longer than 30 s or without speech.
    """
    reader = AudioReader(clip.source, sample_rate=backend.checkpoint.chunker.sample_rate)
    try:
        signal = reader.read_signal(clip.segment, max_minutes=MAX_UTTERANCE_SECONDS / 60)
        if not (chunks := backend.extract_features([signal])[0]):
            raise NoSpeechError
    except AudioError as error:
        raise type(error)(f"{clip.file}: {error}") from None
    return ClipResult(clip, message=reader.warning), signal, chunks


def _prepare_clip(
    extractor: FeatureExtractor,
    with_frames: bool,
    inspect_signal: SignalCallback | None,
    clip: Clip,
    signal: Floats,
    keep_no_speech: bool = False,
) -> _PreparedClip:
    extractor = replace(extractor, keep_no_speech=keep_no_speech)
    prepared = extractor.prepare_signal(signal, with_frames=with_frames)
    return prepared, inspect_signal(clip, signal) if inspect_signal else None


def _extract_batch(
    backend: Backend, prepared: list[_PreparedClip]
) -> list[tuple[list[ChunkFeatures], object]]:
    signals, inspections = zip(*prepared, strict=True)
    features = backend.extractor.extract_features(signals, with_frames=backend.uses_frames)
    return list(zip(features, inspections, strict=True))


def _pool_clips(
    backend: Backend,
    logits: Floats,
    features: Sequence[Sequence[ChunkFeatures]],
    inspections: Iterable[object],
) -> list[ClipLogits | AudioError]:
    """Pool the (chunks, outputs) ``logits`` of a batch into one value or error for each clip."""
    outputs: list[ClipLogits | AudioError] = []
    for chunks, inspection in zip(features, inspections, strict=True):
        chunk_logits, logits = logits[: len(chunks)], logits[len(chunks) :]
        if not chunks:
            outputs.append(NoSpeechError())
        elif not np.isfinite(pooled := backend.pool_logits(chunk_logits, chunks)).all():
            outputs.append(AudioError("the model's logits are not finite numbers"))
        else:
            speech_seconds = float(get_durations(chunks).sum())
            outputs.append(ClipLogits(pooled, speech_seconds, inspection=inspection))
    return outputs


def _merge_utterances(utterances: list[tuple[Clip, ClipLogits]]) -> ClipLogits:
    return pool_utterances([replace(value, segment=clip.segment) for clip, value in utterances])


def _predict_by_speaker(
    backend: Backend,
    normalizer: SpeakerNormalizer,
    loaded: LoadedClips,
    config: ReaderConfig,
    prepare: PrepareFunction,
) -> Iterator[ClipPart[ClipLogits]]:
    """Yield one result for each clip, normalizing over all features of its speaker."""
    extract_batch = partial(_extract_batch, backend)
    indices_by_speaker: dict[object, list[int]] = defaultdict(list)
    for index, clip in enumerate(loaded.clips):
        if index in loaded.errors:
            yield ClipPart(index, ClipResult(clip, error=loaded.errors[index]), is_last=True)
        else:  # Diarization labels such as SPEAKER_00 are local to a recording.
            indices_by_speaker[config.options.segments and clip.file, clip.speaker].append(index)
    for indices in indices_by_speaker.values():
        clips = [loaded.clips[index] for index in indices]
        results = list(
            read_clips(clips, prepare, extract_batch, config, batch_size=backend.batch_size)
        )
        features, inspections = zip(*(r.value or ([], None) for r in results), strict=True)
        if inputs := backend.get_inputs(chain.from_iterable(features)):
            normalize = normalizer.fit_speaker(np.vstack(inputs))
            for array in inputs:
                array[...] = normalize(np.atleast_2d(array))
        outputs = _pool_clips(backend, backend.compute_logits(inputs), features, inspections)
        for index, result, output in zip(indices, results, outputs, strict=True):
            yield ClipPart(index, set_output(result, result.error or output), is_last=True)
