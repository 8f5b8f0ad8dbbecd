"""Decodes one recording in a single pass, into the signals of its clips or their utterances."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from emocnn.audio import SAMPLE_RATE
from emocnn.audio.channels import find_speaker_columns, split_channels
from emocnn.audio.decode import AudioReader
from emocnn.audio.pcm import to_mono, validate_channel
from emocnn.audio.segmentation import iter_segment_blocks
from emocnn.audio.source import AudioSource, Segment
from emocnn.config import PredictionConfig
from emocnn.data.types import Clip, ClipResult
from emocnn.errors import AudioError, UsageError, to_audio_error
from emocnn.features.utterances import Route, Utterance, UtteranceFinder, diarize_segments
from emocnn.utils.tensors import Floats

MAX_UTTERANCE_SECONDS = 30  # Prediction segments a longer clip.
_END_TOLERANCE_SECONDS = 0.05  # An annotated end time may have been rounded up by this much.

# Called from any thread with the file, a mono block and the seconds decoded so far.
type AudioCallback = Callable[[str, Floats, float], None]


@dataclass(frozen=True)
class ReaderConfig:
    """How clips become signals.

    Attributes:
        options: Selects the track, the channels and the timeline.
        max_minutes: A longer clip is an error.
        max_unsegmented_seconds: A longer clip is cut into utterances.
        is_channel_fixed: Decode each clip from its own channel or the mix, and never detect its
            speaker's channel.
        on_audio: Receives all of each recording, also outside its clips.
    """

    options: PredictionConfig = field(default_factory=PredictionConfig)
    sample_rate: int = SAMPLE_RATE
    max_minutes: float = math.inf
    max_unsegmented_seconds: float = math.inf
    is_channel_fixed: bool = False
    on_audio: AudioCallback | None = None


@dataclass(frozen=True, eq=False)
class ClipPart[T]:
    """The result for an utterance or a whole channel of the clip at ``index``.

    A result with neither value nor error marks the end of a channel's utterances.

    Attributes:
        result_index: Which of the clip's results this part is, or is merged into.
    """

    index: int
    result: ClipResult[T]
    is_utterance: bool = False
    is_last: bool = False
    result_index: int = 0


def decode_recording(clips: dict[int, Clip], config: ReaderConfig) -> Iterator[ClipPart[Floats]]:
    """Yield the signals of ``clips``, which share a source, in chronological order.

    Every key of ``clips`` gets exactly one part with ``is_last``, also if decoding fails.
    """
    indices, pending, is_timeline = list(clips), dict(clips), config.options.needs_segmentation
    first_clip = clips[indices[0]]
    reader = AudioReader(
        first_clip.source,
        track=config.options.track,
        sample_rate=config.sample_rate,
        low_latency=is_timeline or (len(clips) > 1 and not config.is_channel_fixed),
    )
    buffers: dict[int, _ClipBuffer] = {}

    def fail_clip(index: int, error: Exception) -> Iterator[ClipPart[Floats]]:
        if (buffer := buffers.pop(index, None)) and is_timeline:
            yield from buffer.flush_utterances()
        yield ClipPart(index, create_failure(pending.pop(index), error), is_last=True)

    try:
        if config.is_channel_fixed and len(clips) == 1:
            # read_signal can reject a long file by its header, before decoding it.
            signal = reader.read_signal(first_clip.segment, max_minutes=config.max_minutes)
            result = ClipResult(first_clip, signal, message=reader.warning)
            yield ClipPart(indices[0], result, is_last=True)
            return
        offset_seconds, blocks, routes = _route_channels(reader, list(clips.values()), config)
        if config.options.diarize and len(clips) > 1 and not is_timeline:
            routes = _diarize_routes(routes, first_clip.source, config.options)
        if config.on_audio:
            blocks = _report_blocks(blocks, reader, config.on_audio)
        segments = [clip.segment for clip in clips.values()]
        for position, block, is_last in iter_segment_blocks(
            blocks, segments, config.sample_rate, offset_seconds, config.max_minutes
        ):
            if (index := indices[position]) not in pending:
                continue
            try:
                if isinstance(block, AudioError):
                    raise block
                if index not in buffers:
                    buffers[index] = _ClipBuffer(index, routes[position], reader, config)
                yield from buffers[index].add_block(block, is_last=is_last)
            except AudioError as error:
                yield from fail_clip(index, error)
            else:
                if is_last:
                    del buffers[index], pending[index]
        for _ in blocks if config.on_audio else ():
            pass
    except Exception as error:
        for index in list(pending):
            yield from fail_clip(index, error)


def create_failure[T](clip: Clip, error: Exception) -> ClipResult[T]:
    """Return the result of a failed clip, or raise ``error`` if the clip did not cause it."""
    audio_error = to_audio_error(error)
    # A copy has no traceback, whose frames would keep the signal in memory.
    return ClipResult(clip, error=type(audio_error)(str(audio_error)))


def _report_blocks(
    blocks: Iterator[Floats], reader: AudioReader, on_audio: AudioCallback
) -> Iterator[Floats]:
    sample_count = 0
    for block in blocks:
        sample_count += len(block)
        on_audio(reader.source.name, to_mono(block), sample_count / reader.sample_rate)
        yield block


def _route_channels(
    reader: AudioReader, clips: list[Clip], config: ReaderConfig
) -> tuple[int, Iterator[Floats], list[list[Route]]]:
    """Return the first block's offset in seconds, the 2-D blocks and each clip's routes."""
    options, mode = config.options, config.options.channels
    if mode == "mix" or isinstance(mode, int):
        clips = [clip.with_segment(channel=None) for clip in clips]
    segments = [clip.segment for clip in clips]
    channels = {segment.channel for segment in segments}
    if len(channels) > 1:
        blocks = reader.iter_unmasked_blocks() if None in channels else reader.iter_channel_blocks()
        return 0, blocks, [[Route(clip, clip.segment.channel)] for clip in clips]
    (channel,) = channels
    # A timeline splits a segment without a speaker by channel, like a whole recording.
    are_speaker_segments = not isinstance(mode, int) and any(
        segment.has_times and (segment.speaker or not options.needs_segmentation)
        for segment in segments
    )
    has_speakers = len(clips) > 1 and any(clip.speaker for clip in clips)
    is_merged = _should_merge_channels(reader, clips, config)
    can_split = options.can_split_channels or (mode is None and has_speakers) or is_merged
    # Finding a speaker's channel takes a second pass, which a live source does not allow.
    is_unseekable = are_speaker_segments and reader.source.is_live
    if channel or config.is_channel_fixed or is_unseekable or not can_split:
        needed = [Segment()] if config.on_audio else segments
        offset, mono = reader.seek_mono_blocks(needed, channel)
        return offset, (block[:, None] for block in mono), [[Route(clip)] for clip in clips]
    streams = split_channels(reader, mode or "auto")

    def create_route(clip: Clip, column: int | None) -> Route:
        if column is None:
            return Route(clip)
        return Route(clip.with_segment(channel=streams.channels[column]), column + 1)

    column_count = len(streams.channels)
    if are_speaker_segments:
        columns: Sequence[int | None] = [None] * len(clips)
        if streams.reopen and column_count > 1:
            columns = find_speaker_columns(streams.reopen(), config.sample_rate, segments)
        return 0, streams.blocks, [[r] for r in map(create_route, clips, columns, strict=True)]
    merged_clip = clips[0] if is_merged and column_count > 1 else None
    if column_count > 1:  # One speaker name cannot apply to several channels.
        clips = [clip.with_segment(speaker=None) for clip in clips]
    routes = [
        [replace(create_route(clip, i), merged_clip=merged_clip) for i in range(column_count)]
        for clip in clips
    ]
    return 0, streams.blocks, routes


def _diarize_routes(
    routes: list[list[Route]], source: AudioSource, options: PredictionConfig
) -> list[list[Route]]:
    """Assign a speaker to each segment of ``source``, unless any has a speaker or a channel."""
    channel = options.channels if isinstance(options.channels, int) else None
    segments = [route.clip.segment for clip_routes in routes for route in clip_routes]
    if any(segment.speaker or segment.channel != channel for segment in segments):
        return routes
    if source.is_live:
        raise UsageError("--diarize with segments reads the audio twice; give a file, not a pipe")
    blocks = AudioReader(source, track=options.track).iter_mono_blocks(channel)
    return [
        [replace(route, clip=route.clip.with_segment(speaker=speaker))]
        for (route,), speaker in zip(routes, diarize_segments(blocks, segments), strict=True)
    ]


def _should_merge_channels(reader: AudioReader, clips: list[Clip], config: ReaderConfig) -> bool:
    """Return whether a recording's one result needs the utterances of each speaker's channel.

    In the downmix of a call, the calmer speaker would hide the other.
    """
    options, segment = config.options, clips[0].segment
    is_default_mode = options.channels is None and not options.can_split_channels
    is_whole = len(clips) == 1 and not (segment.has_times or segment.channel)
    can_segment = math.isfinite(config.max_unsegmented_seconds)
    if not (is_default_mode and is_whole and can_segment) or options.one_speaker:
        return False
    min_seconds = 0 if options.needs_speakers else config.max_unsegmented_seconds
    return reader.peek_is_multichannel(min_seconds)


class _ClipBuffer:
    """Buffers a clip until it ends, or segments it into utterances once it is too long."""

    def __init__(
        self, index: int, routes: Sequence[Route], reader: AudioReader, config: ReaderConfig
    ) -> None:
        self._index, self._routes, self._reader, self._config = index, routes, reader, config
        self._duration_seconds = 0.0
        self._blocks: list[Floats] = []
        self._finder: UtteranceFinder | None = None
        options, route = config.options, routes[0]
        self._has_one_result = options.needs_segmentation or route.merged_clip is not None
        is_diarized = options.diarize and not route.clip.segment.has_times
        self._is_always_segmented = self._has_one_result or is_diarized

    def add_block(self, block: Floats, *, is_last: bool) -> Iterator[ClipPart[Floats]]:
        if channel := self._routes[-1].channel:
            validate_channel(channel, block.shape[1])
        self._blocks.append(block)
        self._duration_seconds += len(block) / self._reader.sample_rate
        is_too_long = self._duration_seconds > self._config.max_unsegmented_seconds
        if self._is_always_segmented or is_too_long:
            if not self._finder:
                options, is_live = self._config.options, self._reader.source.is_live
                self._finder = UtteranceFinder(self._routes, options, is_live=is_live)
            while self._blocks:
                yield from map(self._create_part, self._finder.feed(self._blocks.pop(0)))
        if is_last:
            yield from self.flush_utterances()
            yield from self._finish_routes()

    def flush_utterances(self) -> Iterator[ClipPart[Floats]]:
        return map(self._create_part, self._finder.finish() if self._finder else ())

    def _create_part(self, utterance: Utterance) -> ClipPart[Floats]:
        route_index, result = utterance
        result = replace(result, message=self._join_warnings(result.message))
        result_index = 0 if self._has_one_result else route_index
        return ClipPart(self._index, result, is_utterance=True, result_index=result_index)

    def _finish_routes(self) -> Iterator[ClipPart[Floats]]:
        """Yield the signal of each result or, if it was segmented, the end of its utterances."""
        routes = self._routes[:1] if self._has_one_result else self._routes
        message = self._join_warnings(self._finder.warning if self._finder else None)
        for result_index, route in enumerate(routes):
            signals = [to_mono(block, route.channel) for block in self._blocks]
            clip = self._clamp_end(route.merged_clip or route.clip)
            result = ClipResult(clip, np.concatenate(signals) if signals else None, None, message)
            is_last = route is routes[-1]
            yield ClipPart(self._index, result, is_last=is_last, result_index=result_index)

    def _join_warnings(self, segmenter_warning: str | None) -> str | None:
        return "; ".join(filter(None, (self._reader.warning, segmenter_warning))) or None

    def _clamp_end(self, clip: Clip) -> Clip:
        """Return ``clip`` with an end time that does not exceed the decoded audio."""
        if not clip.segment.has_times:
            return clip
        start, end = clip.segment.start or 0.0, clip.segment.end
        decoded_end = round(start + self._duration_seconds, 3)
        is_inside = end is not None and end <= decoded_end + _END_TOLERANCE_SECONDS
        return clip.with_segment(start=start, end=end if is_inside else decoded_end)
