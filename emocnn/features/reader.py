"""The clip reader of every command: it groups clips by recording, processes their signals in
parallel, confines an error to its clip and restores the input order.

Processing has two stages: ``prepare`` takes one signal, and ``finish_batch`` many of its results.
On a CPU, one thread runs both for each signal. For a GPU, worker processes run only the first.
"""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain, groupby, islice
from typing import Any, Literal

from emocnn.callbacks import NULL_OBSERVER, Observer, Skipped
from emocnn.config import PredictionConfig
from emocnn.data.types import Clip, ClipResult
from emocnn.errors import AudioError, NoSpeechError, to_audio_error
from emocnn.features.recording import ClipPart, ReaderConfig, create_failure, decode_recording
from emocnn.features.scheduling import map_clip_shards
from emocnn.utils.parallel import map_in_threads
from emocnn.utils.tensors import Floats

MAX_CLIP_MINUTES = 10

_MAX_LOOKAHEAD_CLIPS = 2048
_MAX_BATCH_SECONDS = 600  # Of audio. This bounds the memory of a batch's inputs and features.
_BATCH_THREAD_COUNT = 2  # The CPU work on one batch overlaps the GPU's work on the other.

type PrepareFunction = Callable[[Clip, Floats], Any]
# Maps results of a ``PrepareFunction`` to one value or error each.
type BatchFunction[T] = Callable[[list[Any]], Sequence[T | AudioError]]
type MergeFunction[T] = Callable[[list[tuple[Clip, T]]], T]
type _DecodeState = Literal["complete", "streaming", "live"]


def read_clips[T](
    clips: Sequence[Clip],
    prepare: PrepareFunction,
    finish_batch: BatchFunction[T],
    config: ReaderConfig,
    *,
    errors: Mapping[int, AudioError] | None = None,
    merge_utterances: MergeFunction[T] | None = None,
    batch_size: int = 1,
    threads_per_worker: int | None = None,
) -> Iterator[ClipResult[T]]:
    """Decode and process ``clips``, and yield their results in order.

    A clip has one result, or one for each split channel, or one for each utterance of a timeline.

    Args:
        errors: The clips that are known to be invalid, by index. They are not decoded.
        merge_utterances: Combines the values of a clip that ``config`` cuts into utterances.
        batch_size: The maximum for ``finish_batch``. Above 1, that runs in this process, and
            ``prepare`` may be pickled for worker processes.
        threads_per_worker: If set, and ``batch_size`` is 1, both may be pickled for workers.
    """
    errors = errors or {}
    valid_clips = [clip for index, clip in enumerate(clips) if index not in errors]
    # Filling a batch would delay the results of a live source.
    if batch_size > 1 and not any(clip.source.is_live for clip in valid_clips):
        parts = _process_in_batches(valid_clips, prepare, finish_batch, config, batch_size)
    else:
        process_shard = partial(_process_shard, lambda *a: finish_batch([prepare(*a)])[0], config)
        threads_per_worker = None if config.on_audio else threads_per_worker
        parts = map_clip_shards(process_shard, valid_clips, config.options.jobs, threads_per_worker)
    with closing(parts):
        for index, clip in enumerate(clips):
            if index in errors:
                yield ClipResult(clip, error=errors[index])
            elif config.options.needs_segmentation:
                yield from _assemble_timeline(parts, clip)
            else:
                yield from _assemble_channels(parts, merge_utterances)
        next(parts, None)  # Finishes the last recording, and shuts the workers down.


def map_clips(
    clips: Sequence[Clip],
    prepare: PrepareFunction,
    finish_batch: BatchFunction[Any] = list,
    *,
    max_minutes: int = MAX_CLIP_MINUTES,
    jobs: int | None = None,
    observer: Observer = NULL_OBSERVER,
    batch_size: int = 1,
    threads_per_worker: int | None = None,
) -> Iterator[tuple[Clip, Any]]:
    """Yield each usable clip in order, with ``read_clips``'s value for its 16 kHz mono signal.

    ``observer`` receives the failed clips, and each decoder warning once.
    """
    results: Iterable[ClipResult[Any]] = read_clips(
        clips,
        prepare,
        finish_batch,
        ReaderConfig(PredictionConfig(jobs=jobs), max_minutes=max_minutes, is_channel_fixed=True),
        batch_size=batch_size,
        threads_per_worker=threads_per_worker,
    )
    logged_warnings = set()
    results = observer.track(results, "Reading audio", len(clips))
    for clip, result in zip(clips, results, strict=True):
        if result.error:
            observer.skipped(Skipped(clip.name, result.status, str(result.error)))
            continue
        if result.message and (warning := f"{clip.file}: {result.message}") not in logged_warnings:
            logged_warnings.add(warning)
            observer.note(warning)
        yield clip, result.value


def restore_order[T](parts: Iterable[ClipPart[T]]) -> Iterator[ClipPart[T]]:
    """Yield ``parts`` sorted by clip index, without delaying those of the current clip."""
    buffered: dict[int, list[ClipPart[T]]] = defaultdict(list)
    next_index = 0
    for part in parts:
        buffered[part.index].append(part)
        while ready := buffered.pop(next_index, None):
            yield from ready
            next_index += ready[-1].is_last


def _process_in_batches[T](
    clips: Sequence[Clip],
    prepare: PrepareFunction,
    finish_batch: BatchFunction[T],
    config: ReaderConfig,
    batch_size: int,
) -> Generator[ClipPart[T]]:
    """Yield the processed parts in order, with only ``prepare`` in any worker processes."""

    def prepare_with_duration(clip: Clip, signal: Floats) -> tuple[Any, float]:
        return prepare(clip, signal), len(signal) / config.sample_rate

    jobs, threads_per_worker = config.options.jobs, None if config.on_audio else 1
    prepare_shard = partial(_process_shard, prepare_with_duration, config)
    parts = map_clip_shards(prepare_shard, clips, jobs, threads_per_worker, has_large_results=True)
    with closing(parts):
        finish_parts, batches = (
            partial(_finish_parts, finish_batch),
            _batch_parts(parts, batch_size),
        )
        thread_count = min(jobs or _BATCH_THREAD_COUNT, _BATCH_THREAD_COUNT)
        for batch in map_in_threads(finish_parts, batches, thread_count, prefetch_per_thread=1):
            yield from batch


def _batch_parts(
    parts: Iterable[ClipPart[tuple[Any, float]]], batch_size: int
) -> Iterator[list[ClipPart[Any]]]:
    """Batch consecutive parts by count and duration. Each (value, seconds) becomes its value."""
    batch, batch_seconds = [], 0.0
    for part in parts:
        value, seconds = part.result.value or (None, 0)
        batch.append(replace(part, result=replace(part.result, value=value)))
        batch_seconds += seconds
        if len(batch) == batch_size or batch_seconds >= _MAX_BATCH_SECONDS:
            yield batch
            batch, batch_seconds = [], 0.0
    if batch:
        yield batch


def _finish_parts[T](
    finish_batch: BatchFunction[T], parts: Sequence[ClipPart[Any]]
) -> list[ClipPart[T]]:
    """Replace each part's prepared value by its final value or its error."""
    values = [part.result.value for part in parts if part.result.value is not None]
    outputs = iter(_bisect_failures(finish_batch, values))
    return [
        p if p.result.value is None else replace(p, result=set_output(p.result, next(outputs)))
        for p in parts
    ]


def _bisect_failures[T](finish_batch: BatchFunction[T], values: list[Any]) -> list[T | AudioError]:
    """Return the outputs of ``values``, halving a failed batch until the failure is isolated.

    An error that no clip caused, such as ``InferenceError``, is raised once a single value has it.
    """
    try:
        return list(finish_batch(values)) if values else []
    except Exception as error:
        if len(values) == 1:
            return [to_audio_error(error)]
    halves = values[: len(values) // 2], values[len(values) // 2 :]
    return [output for half in halves for output in _bisect_failures(finish_batch, half)]


def _process_shard(
    function: PrepareFunction, config: ReaderConfig, clips: Sequence[Clip], jobs: int | None
) -> Iterator[ClipPart[Any]]:
    """Yield the parts in order, each with ``function`` of its clip and signal.

    A pool thread both decodes and processes a recording that has one part. The calling thread
    decodes any other, and distributes its parts over the pool.
    """

    def process_part(part: ClipPart[Floats]) -> ClipPart[Any]:
        if (result := part.result).value is None:
            return part
        try:
            output = function(result.clip, result.value)
        except Exception as error:
            return replace(part, result=set_output(result, error))
        return replace(part, result=set_output(result, output))

    def start_recording(group: dict[int, Clip]) -> tuple[_DecodeState, Iterable[ClipPart[Any]]]:
        state, parts = _open_recording(group, config)
        return state, [process_part(next(parts))] if state == "complete" else parts

    def finish_recordings() -> Iterator[ClipPart[Any]]:
        # A diarizer buffers minutes of audio and yields it at once. So few recordings are started
        # ahead, and many utterances are queued, after which decoding resumes.
        recording_prefetch, part_prefetch = (1, 32) if config.options.diarize else (6, 6)
        recordings = _group_by_recording(clips, config)
        started = map_in_threads(start_recording, recordings, jobs, recording_prefetch)
        for state, run in groupby(started, lambda pair: pair[0]):
            parts = chain.from_iterable(parts for _, parts in run)
            if state == "complete":
                yield from parts
            elif state == "live":  # Reading ahead would delay each result until the next one.
                yield from map(process_part, parts)
            else:
                yield from map_in_threads(process_part, parts, jobs, part_prefetch)

    return restore_order(finish_recordings())


def _group_by_recording(clips: Sequence[Clip], config: ReaderConfig) -> Iterator[dict[int, Clip]]:
    """Yield the indexed clips of each decoding pass."""
    groups: dict[object, dict[int, Clip]] = defaultdict(dict)
    first_index = 0
    for index, clip in enumerate(clips):
        channel = clip.segment.channel
        key: object = index
        if clip.segment.has_times or channel:
            key = clip.source, config.is_channel_fixed and channel
        # This bounds the results awaiting their turn, but channel detection needs every segment.
        is_too_far = config.is_channel_fixed and index - first_index >= _MAX_LOOKAHEAD_CLIPS
        if is_too_far and key not in groups:
            yield from groups.values()
            groups, first_index = defaultdict(dict), index
        groups[key][index] = clip
    yield from groups.values()


def _open_recording(
    clips: dict[int, Clip], config: ReaderConfig
) -> tuple[_DecodeState, Iterator[ClipPart[Floats]]]:
    """Return a recording's parts, with the state ``complete`` if the only one is decoded."""
    parts = decode_recording(clips, config)
    if next(iter(clips.values())).source.is_live:
        return "live", parts
    if len(clips) > 1 or config.options.needs_segmentation:
        return "streaming", parts
    leading_parts = list(islice(parts, 2))
    return "complete" if len(leading_parts) == 1 else "streaming", chain(leading_parts, parts)


def set_output[T](result: ClipResult[Any], output: T | Exception) -> ClipResult[T]:
    """Return ``result`` with ``output`` as its value or its error."""
    if isinstance(output, Exception):
        return create_failure(result.clip, output)
    return replace(result, value=output)


def _assemble_timeline[T](parts: Iterator[ClipPart[T]], clip: Clip) -> Iterator[ClipResult[T]]:
    """Consume one clip's parts, and yield its utterances or a single ``no_speech`` result."""
    has_results = False
    for part in parts:
        if part.result.status == "error" or part.result.value is not None:
            has_results = True
            yield part.result
        if part.is_last:
            break
    if not has_results:
        yield ClipResult(clip, error=NoSpeechError())


def _assemble_channels[T](
    parts: Iterator[ClipPart[T]], merge_utterances: MergeFunction[T] | None
) -> list[ClipResult[T]]:
    """Consume one clip's parts, and return a result for each of its channels."""
    utterances: dict[int, list[ClipResult[T]]] = defaultdict(list)
    results = []
    for part in parts:
        result, channel_utterances = part.result, utterances[part.result_index]
        if part.is_utterance:
            channel_utterances.append(result)
        elif merge_utterances and result.value is None and not result.error:
            errors = [u.error for u in channel_utterances if u.error and u.status == "error"]
            values = [(u.clip, u.value) for u in channel_utterances if u.value is not None]
            error = errors[0] if errors else None if values else NoSpeechError()
            results.append(set_output(result, error or merge_utterances(values)))
        else:
            results.append(result)
        if part.is_last:
            break
    # A live source is decoded both mixed and split, and only one of the two has its audio.
    if len(results) > 1 and results[0].clip.segment.channel is None:
        return [result for result in results if result.status != "no_speech"] or results[:1]
    return results
