"""Loads the clips of ``predict``, whose inputs may also be open pipes and headerless audio."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from emocnn.audio.containers import has_container_header
from emocnn.audio.decode import validate_sample_rate
from emocnn.audio.pcm import PcmFormat, SampleArray
from emocnn.audio.source import is_audio_object, parse_sample_rate, to_audio_source, to_live_source
from emocnn.callbacks import Observer
from emocnn.config import DataConfig, PredictionConfig
from emocnn.data.annotations import expand_segments
from emocnn.data.columns import TableConfig
from emocnn.data.loader import Input, Inputs, apply_value_lists, load_clips, to_input_list
from emocnn.data.manifest import load_manifest_clips
from emocnn.data.types import Clip
from emocnn.errors import AudioError, UsageError
from emocnn.inference.enrollment import AUTO_BASELINE
from emocnn.inference.pipeline import LoadedClips
from emocnn.inference.speaker_names import number_speakers

# At least this many inputs, all at most this long, are chunks of one signal and not clips.
_MIN_CHUNK_COUNT, _MAX_CHUNK_BYTES = 8, 8192
_MAX_CHUNK_SECONDS, _MAX_TIMELINE_CHUNK_SECONDS = 0.3, 1.0
_MIN_BATCH_SIZE = 32


def load_prediction_clips(
    inputs: Inputs,
    config: PredictionConfig,
    sample_rate: int | None,
    observer: Observer,
    *,
    is_speaker_normalized: bool,
) -> LoadedClips:
    """List the clips of ``inputs`` or their segments, without decoding them.

    Args:
        is_speaker_normalized: Whether the model needs each clip's speaker.

    Raises:
        UsageError: ``inputs`` are the chunks of one signal, which may never end.
    """
    pcm, inputs = get_pcm_format(config, sample_rate), _list_inputs(inputs, config, sample_rate)
    data_config = DataConfig(
        pattern=config.pattern,
        speakers=config.speakers,
        columns=config.columns or {},
        encoding=config.encoding,
        sample_rate=sample_rate,
        time_unit=config.time_unit,
    )
    # File names are parsed for speakers only where the model or the baseline needs them.
    has_speakers = config.one_speaker or config.segments is not None
    if config.pattern or (is_speaker_normalized and not has_speakers):
        clips = load_clips(inputs, data_config)
    else:
        clips = load_clips(inputs, data_config, with_labels=False, observer=observer)
        clips = apply_value_lists(clips, data_config)
        enrolled = {clip.speaker for clip in load_enrollment_clips(config)}
        can_parse_names = not any(clip.speaker or clip.source.is_in_memory for clip in clips)
        if len(enrolled) > 1 and can_parse_names and not has_speakers:
            speakers = {clip.file: clip.speaker for clip in load_clips(inputs, data_config)}
            clips = [clip.with_segment(speaker=speakers.get(clip.file)) for clip in clips]
    clips, errors = _apply_pcm_format(clips, pcm), {}
    if len(clips) == 1 and clips[0].source.is_live and not (config.timeline or config.segments):
        hint = "--timeline predicts each utterance as it arrives"
        observer.note(f"Reading {clips[0].file} to its end; {hint}")
    if config.segments is not None:
        results = expand_segments(clips, config.segments, _create_table_config(config))
        clips = [result.clip for result in results]
        errors = {index: result.error for index, result in enumerate(results) if result.error}
    if config.one_speaker:
        clips = [clip.with_segment(speaker="this speaker") for clip in clips]
    return LoadedClips(number_speakers(clips, config.speaker_names), errors)


def batch_inputs(
    inputs: Any, config: PredictionConfig, sample_rate: int | None
) -> Iterator[Inputs]:
    """Yield a lazy iterable of in-memory audio in batches, to bound memory, and others whole.

    The last batch is no smaller than the others, so that ``auto`` selects one device for all.
    """
    if isinstance(inputs, list | tuple) or not _is_collection(inputs):
        yield inputs
        return
    remaining = _reject_chunks(iter(inputs), config, sample_rate)
    leading = list(islice(remaining, 2 * _MIN_BATCH_SIZE))
    if len(leading) < 2 * _MIN_BATCH_SIZE or isinstance(leading[0], str | os.PathLike):
        yield chain(leading, remaining)
        return
    batch: list[Any] = []
    for index, value in enumerate(chain(leading, remaining)):
        batch.append(to_audio_source(value, sample_rate, index) or value)  # Named by ``index``.
        if len(batch) == 2 * _MIN_BATCH_SIZE:
            yield batch[:_MIN_BATCH_SIZE]
            del batch[:_MIN_BATCH_SIZE]
    yield batch


def load_enrollment_clips(config: PredictionConfig, pcm: PcmFormat | None = None) -> list[Clip]:
    """List the clips of ``config.baseline``, if that is a manifest."""
    if config.baseline is None or config.baseline == AUTO_BASELINE:
        return []
    if not (path := Path(config.baseline)).is_file():
        raise UsageError(f"--baseline takes auto or a manifest, and {path} does not exist")
    clips = _apply_pcm_format(load_manifest_clips(path, _create_table_config(config)), pcm)
    return number_speakers(clips, config.speaker_names)


def load_single_clip(source: Input, sample_rate: int | None) -> Clip:
    """Return the only clip of ``source``, or raise ``UsageError``."""
    clip, *others = load_clips(source, DataConfig(sample_rate=sample_rate), with_labels=False)
    if others:
        raise UsageError(f"{source!s} contains {len(others) + 1:,} clips; pass one of them")
    return clip


def parse_stream_rate(sample_rate: Any) -> int:
    """Return the sample rate of headerless audio in Hz, or raise ``UsageError``."""
    try:
        validate_sample_rate(rate := parse_sample_rate(sample_rate))
    except AudioError as error:
        raise UsageError(str(error)) from None
    return rate


def get_pcm_format(config: PredictionConfig, sample_rate: int | None) -> PcmFormat | None:
    """Return the format that ``config.pcm`` selects, or raise ``UsageError``."""
    if config.pcm is None:
        if config.pcm_channels is not None:
            raise UsageError("--pcm-channels needs --pcm")
        return None
    if sample_rate is None:
        raise UsageError("--pcm needs --sample-rate, as in --pcm s16le --sample-rate 16000")
    return PcmFormat(config.pcm, parse_stream_rate(sample_rate), config.pcm_channels or 1)


def _list_inputs(inputs: Any, config: PredictionConfig, sample_rate: int | None) -> list[Input]:
    """Return ``inputs`` as a list. For a timeline, an open pipe is not read in advance."""
    if _is_collection(inputs):
        inputs = _reject_chunks(inputs, config, sample_rate)
    values: list[Any] = to_input_list(inputs)
    if config.needs_segmentation:
        values = [to_live_source(value, index) or value for index, value in enumerate(values)]
    return values


def _is_collection(inputs: Any) -> bool:
    is_single = isinstance(inputs, str | os.PathLike) or is_audio_object(inputs)
    return not is_single and isinstance(inputs, Iterable)


def _reject_chunks(
    inputs: Iterable[Any], config: PredictionConfig, sample_rate: int | None
) -> Iterator[Any]:
    """Return an iterator of ``inputs``, or raise ``UsageError`` if they are one signal's chunks."""
    # A list can be checked whole, but an iterator may be a microphone.
    leading_count = None if isinstance(inputs, Sequence) else _MIN_CHUNK_COUNT
    leading = list(islice(remaining := iter(inputs), leading_count))
    if len(leading) >= _MIN_CHUNK_COUNT and _are_chunks(leading, config, sample_rate):
        raise UsageError(
            "each input is a separate recording, but these look like chunks of one signal; "
            "push them to model.open_stream(sample_rate=...), or concatenate them"
        )
    return chain(leading, remaining)


def _are_chunks(values: list[Any], config: PredictionConfig, sample_rate: int | None) -> bool:
    max_seconds = _MAX_TIMELINE_CHUNK_SECONDS if config.timeline else _MAX_CHUNK_SECONDS
    if not all(isinstance(value, bytes | bytearray | memoryview) for value in values):
        durations = (_get_array_seconds(v, sample_rate, index) for index, v in enumerate(values))
        return all(0 < seconds <= max_seconds for seconds in durations)
    if any(has_container_header(bytes(value[:8])) for value in values[1:]):
        return False
    sizes = [len(value) for value in values]
    if pcm := get_pcm_format(config, sample_rate):
        return 0 < max(sizes) <= max_seconds * pcm.bytes_per_second
    return len(set(sizes[:-1])) == 1 and 0 < max(sizes) <= _MAX_CHUNK_BYTES


def _get_array_seconds(value: Any, sample_rate: int | None, index: int) -> float:
    """Return the duration of an array or a Hugging Face dict, and infinity for any other input."""
    if isinstance(value, Sequence | Mapping) or hasattr(value, "__array__"):
        source = to_audio_source(value, sample_rate, index)
        if source and isinstance(content := source.content, SampleArray):
            return max(content.array.shape, default=0) / content.sample_rate
    return math.inf


def _apply_pcm_format(clips: list[Clip], pcm: PcmFormat | None) -> list[Clip]:
    return [replace(clip, source=replace(clip.source, pcm=pcm)) for clip in clips] if pcm else clips


def _create_table_config(config: PredictionConfig) -> TableConfig:
    columns = config.columns or {}
    return TableConfig(columns, config.encoding, is_labeled=False, time_unit=config.time_unit)
