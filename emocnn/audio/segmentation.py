"""Cutting a stream into segments in bounded memory, at detected pauses or at given times."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from emocnn.audio import SAMPLE_RATE
from emocnn.audio.source import Segment
from emocnn.audio.vad import (
    FRAME_SECONDS,
    OFFSET_THRESHOLD,
    ONSET_THRESHOLD,
    StreamingVad,
    VadFrame,
    is_tone,
)
from emocnn.errors import AudioError
from emocnn.utils.tensors import Floats

MIN_START_SECONDS = -1.0  # Padding or rounding may move a start this far below zero.

_MAX_TIME_SECONDS = 1e12
_PAUSE_FRAMES, _MARGIN_FRAMES = 15, round(0.25 / FRAME_SECONDS)  # With the VAD's decay, 0.5 s.
_MIN_FRAMES, _MAX_FRAMES = 4, round(12 / FRAME_SECONDS)


class Segmenter:
    """Yields the segment and signal of each utterance in a 16 kHz stream once a pause ends it.

    Attributes:
        warning: A message for the result of each utterance, or None.
        peek_samples: Returns the samples that an upstream resampler still buffers. They only
            confirm a pause earlier, and change no utterance.
    """

    warning: str | None = None
    peek_samples: Callable[[], Floats] | None = None

    def __init__(self) -> None:
        self._vad = StreamingVad()
        self._frames: list[VadFrame] = []
        self._offset = 0  # The index of ``_frames[0]`` in the stream.
        self._onset_index: int | None = None
        self._last_speech_index = 0

    @property
    def min_pending_start(self) -> float:
        """The time in seconds before which no future segment starts."""
        return round(self._offset * FRAME_SECONDS, 3)

    def feed(self, block: Floats) -> Iterator[tuple[Segment, Floats]]:
        yield from self._add_frames(self._vad.feed(block))
        pause_frames = self._offset + len(self._frames) - 1 - self._last_speech_index
        if self.peek_samples and self._onset_index is not None and pause_frames >= _MARGIN_FRAMES:
            pause_frames += self._vad.count_inactive_frames(self.peek_samples)
            if pause_frames >= _PAUSE_FRAMES:
                yield from self._end_utterance()

    def finish(self) -> Iterator[tuple[Segment, Floats]]:
        yield from self._add_frames(self._vad.finish())
        yield from self._end_utterance()

    def _add_frames(self, frames: Iterable[VadFrame]) -> Iterator[tuple[Segment, Floats]]:
        for frame in frames:
            index = self._offset + len(self._frames)
            self._frames.append(frame)
            if self._onset_index is None and frame.probability >= ONSET_THRESHOLD:
                self._onset_index = index
            if self._onset_index is None:
                yield from self._pop_frames(max(0, len(self._frames) - _MARGIN_FRAMES), False)
            elif frame.probability >= OFFSET_THRESHOLD:
                self._last_speech_index = index
                if len(self._frames) >= _MAX_FRAMES:  # Cut at the least probable frame.
                    start = _MAX_FRAMES // 3
                    values = [other.probability for other in self._frames[start:-_PAUSE_FRAMES]]
                    yield from self._pop_frames(start + int(np.argmin(values)), True)
            elif index + frame.inactive_lookahead - self._last_speech_index >= _PAUSE_FRAMES:
                yield from self._end_utterance()

    def _end_utterance(self) -> Iterator[tuple[Segment, Floats]]:
        if self._onset_index is not None:
            stop = self._last_speech_index + 1
            is_speech, self._onset_index = stop - self._onset_index >= _MIN_FRAMES, None
            frame_count = min(len(self._frames), stop + _MARGIN_FRAMES - self._offset)
            yield from self._pop_frames(frame_count, is_speech)

    def _pop_frames(self, frame_count: int, is_speech: bool) -> Iterator[tuple[Segment, Floats]]:
        if is_speech:
            signal = np.concatenate([frame.samples for frame in self._frames[:frame_count]])
            if not is_tone(signal):
                start = round(self._offset * FRAME_SECONDS, 3)
                yield Segment(start, round(start + len(signal) / SAMPLE_RATE, 3)), signal
        del self._frames[:frame_count]
        self._offset += frame_count


def slice_segments(
    blocks: Iterable[Floats],
    segments: Sequence[Segment],
    sample_rate: int = SAMPLE_RATE,
    offset_seconds: int = 0,
    max_minutes: float = math.inf,
) -> Iterator[tuple[int, Floats | AudioError]]:
    """Join the slices of ``iter_segment_blocks``, and yield each segment once it is complete."""
    pending: dict[int, list[Floats]] = defaultdict(list)
    slices = iter_segment_blocks(blocks, segments, sample_rate, offset_seconds, max_minutes)
    for index, block, is_last in slices:
        if isinstance(block, AudioError):
            pending.pop(index, None)
            yield index, block
        else:
            pending[index].append(block)
            if is_last:
                yield index, np.concatenate(pending.pop(index))


def iter_segment_blocks(
    blocks: Iterable[Floats],
    segments: Sequence[Segment],
    sample_rate: int = SAMPLE_RATE,
    offset_seconds: int = 0,
    max_minutes: float = math.inf,
) -> Iterator[tuple[int, Floats | AudioError, bool]]:
    """Route a stream to ``segments`` without buffering, and stop reading after the last one.

    Args:
        blocks: Of shape (samples,) or (samples, channels). Errors that they raise propagate.
        segments: They may overlap, come in any order and run past the end. Only times are used.
        offset_seconds: The time in the recording at which ``blocks`` start.
        max_minutes: A longer segment gets an error.

    Yields:
        A segment's index, its next slice or its error, and whether that is its last item.
    """
    waiting = []
    for index, segment in enumerate(segments):
        try:
            waiting.append((*_to_sample_range(segment, sample_rate), index))
        except AudioError as error:
            yield index, error, True
    waiting.sort(reverse=True)
    active: set[tuple[int, int, int]] = set()
    position, stream = offset_seconds * sample_rate, iter(blocks)
    empty_block = np.empty(0, np.float32)
    while (waiting or active) and (block := next(stream, None)) is not None:
        offset, position, empty_block = position, position + len(block), block[:0]
        while waiting and waiting[-1][0] < position:
            active.add(waiting.pop())
        for start, stop, index in sorted(active, key=lambda entry: entry[1:]):
            is_too_long = min(stop, position) - start > 60 * max_minutes * sample_rate
            if is_too_long or stop <= position:
                active.remove((start, stop, index))
            if is_too_long:
                subject = "segment" if segments[index].has_times else "recording"
                yield index, make_duration_error(subject, max_minutes), True
            else:
                yield index, block[max(0, start - offset) : stop - offset], stop <= position
    for _, _, index in sorted(active):
        yield index, empty_block, True
    for _, _, index in reversed(waiting):
        prefix = f"the segment starts at {segments[index].start or 0:.10g} s"
        yield index, AudioError(f"{prefix}, after the recording has ended"), True


def make_duration_error(subject: str, max_minutes: float) -> AudioError:
    limit = f"{max_minutes} minutes" if max_minutes > 1 else f"{60 * max_minutes:g} s"
    remedy = "split it into utterances (predict --timeline finds them)"
    return AudioError(f"the {subject} is longer than the limit of {limit}; {remedy}")


def _to_sample_range(segment: Segment, sample_rate: int) -> tuple[int, int]:
    start, end = segment.start or 0.0, math.inf if segment.end is None else segment.end
    if math.isnan(start) or math.isnan(end):
        raise AudioError("the segment has a time that is not a number")
    if start < MIN_START_SECONDS:
        raise AudioError(f"the segment starts at {start:.10g} s, before the recording begins")
    first, stop = (round(min(max(t, 0), _MAX_TIME_SECONDS) * sample_rate) for t in (start, end))
    if first >= stop and start < _MAX_TIME_SECONDS:
        prefix = f"the segment ends at {end:.10g} s"
        raise AudioError(f"{prefix}, which is not after its start at {max(start, 0):.10g} s")
    return first, stop
