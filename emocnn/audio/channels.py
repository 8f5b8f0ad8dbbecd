"""Splitting the channels of a recording if they carry different speakers, else downmixing."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import chain, starmap
from typing import Protocol

import numpy as np

from emocnn.audio import crosstalk
from emocnn.audio.crosstalk import BLOCK_FRAMES, ChannelStatistics, to_decibels
from emocnn.audio.decode import AudioReader
from emocnn.audio.pcm import to_mono, validate_channel
from emocnn.audio.segmentation import iter_segment_blocks
from emocnn.audio.source import Segment
from emocnn.audio.vad import FRAME_SECONDS
from emocnn.config import Channels
from emocnn.errors import AudioError
from emocnn.utils.tensors import Floats

_EARLY_STOP_SECONDS = 20  # The analysis ends once each channel has this much speech.
_MAX_SPEAKER_SECONDS = 60  # This much of a speaker's segments determines their channel.
_MIN_DOMINANCE_RATIO = 3
_LOOKAHEAD_FRAMES = crosstalk.ONSET_FRAMES + 3
_LIVE_BLOCK_FRAMES, _LIVE_MIN_LEAD_DB, _LIVE_DECAY = 2, 14, 0.995
_PAUSE_MAX_SNR_DB, _PAUSE_MIN_DEPTH_DB = 10, 40  # Above the noise floor, or below the peak.

type _MutedBlock = tuple[Floats, Floats, Floats]


@dataclass(frozen=True, eq=False)
class ChannelStreams:
    """One signal per speaker.

    Attributes:
        channels: The 1-based channel of each column, or None for the downmix.
        blocks: Of shape (samples, columns), from the start of the recording.
        reopen: Returns the blocks again. None unless a file was split.
    """

    channels: tuple[int | None, ...]
    blocks: Iterator[Floats]
    reopen: Callable[[], Iterator[Floats]] | None = None


def split_channels(reader: AudioReader, mode: Channels = "auto") -> ChannelStreams:
    """Return each speaker's signal, with crosstalk muted.

    A multichannel file is analyzed first. A live source cannot be, so with "auto" it gets a column
    for the downmix and one per channel, and its audio is in either the first or the others.

    Args:
        mode: "mix", "split", a 1-based channel, or "auto" to split only different speakers.

    Raises:
        AudioError: The source cannot be decoded, or lacks the requested channel.
    """
    if mode == "mix":
        return ChannelStreams((None,), (block[:, None] for block in reader.iter_mono_blocks()))
    stream = reader.iter_unmasked_blocks()
    first = next(stream)
    blocks, channel_count = chain([first], stream), first.shape[1]
    if isinstance(mode, int):
        validate_channel(mode, channel_count)
    if channel_count == 1:
        return ChannelStreams((None if mode == "auto" else 1,), blocks)
    if reader.source.is_live:
        splitter = LiveSplitter(channel_count, reader.sample_rate, mode)
        return ChannelStreams(splitter.channels, _process_blocks(blocks, splitter))
    statistics = ChannelStatistics(channel_count, reader.sample_rate)
    channels = (mode,) if isinstance(mode, int) else tuple(range(1, channel_count + 1))
    with closing(stream), suppress(AudioError):  # The second pass yields audio up to the error.
        for frames, _ in _process_blocks(blocks, FrameBuffer(reader.sample_rate, BLOCK_FRAMES)):
            statistics.update(frames)
            has_enough = statistics.speech_seconds.min() > _EARLY_STOP_SECONDS
            if has_enough and statistics.find_speaker_channels():
                break
    indices = statistics.find_speaker_channels()
    if mode == "auto" and not indices:
        return split_channels(reader, "mix")
    if isinstance(mode, int) and not indices:  # The softer side of stereo is not crosstalk.
        return ChannelStreams(channels, (block[:, None] for block in reader.iter_mono_blocks(mode)))
    indices = indices if mode == "auto" else [channel - 1 for channel in channels]

    def open_blocks() -> Iterator[Floats]:
        muter = _CrosstalkMuter(statistics, is_live=False)
        steps = _process_blocks(reader.iter_unmasked_blocks(), muter)
        return (muted[:, indices] for _, muted, _ in steps)

    return ChannelStreams(tuple(index + 1 for index in indices), open_blocks(), open_blocks)


def find_speaker_columns(
    blocks: Iterable[Floats], sample_rate: int, segments: Sequence[Segment]
) -> list[int | None]:
    """Return the column of ``blocks`` that carries each segment's speaker, or None if unclear.

    ``blocks`` have shape (samples, columns), with at least two columns. A segment without a speaker
    is decided alone. Energy is relative to each column's total, so a quiet speaker keeps theirs.
    """
    speakers = [segment.speaker or index for index, segment in enumerate(segments)]
    durations: dict[Hashable, float] = defaultdict(float)
    sampled: list[tuple[Segment, Hashable]] = []
    for index in sorted(range(len(segments)), key=lambda index: segments[index].start or 0):
        segment, speaker = segments[index], speakers[index]
        seconds = 0 if segment.end is None else segment.end - (segment.start or 0)
        if durations[speaker] < _MAX_SPEAKER_SECONDS and seconds > 0:
            sampled.append((segment, speaker))
            durations[speaker] += seconds
    end = max((segment.end or 0 for segment, _ in sampled), default=0)
    sampled.append((Segment(0, end + _MAX_SPEAKER_SECONDS), None))  # None keys the total.
    energies: dict[Hashable, np.ndarray] = {}
    with suppress(AudioError):  # The inference pass reports it.
        for index, block, _ in iter_segment_blocks(blocks, [s for s, _ in sampled], sample_rate):
            if not isinstance(block, AudioError):
                key = sampled[index][1]
                energies[key] = energies.get(key, 0) + np.square(block).sum(0, dtype=float)
    columns = {}
    for key, energy in energies.items():
        ratios = energy / (energies[None] + 1e-20)
        if ratios.max() > _MIN_DOMINANCE_RATIO * np.sort(ratios)[-2]:
            columns[key] = int(ratios.argmax())
    return [columns.get(speaker) for speaker in speakers]


class LiveSplitter:
    """``split_channels`` for multichannel audio that cannot be analyzed in advance.

    It splits once two speakers are detected and, before that, while one channel dominates.

    Attributes:
        channels: As in ``ChannelStreams``.
    """

    def __init__(self, channel_count: int, sample_rate: int, mode: Channels) -> None:
        channels = (mode,) if isinstance(mode, int) else range(1, channel_count + 1)
        self.channels = (None, *channels) if mode == "auto" else tuple(channels)
        self._mode, self._statistics = mode, ChannelStatistics(channel_count, sample_rate)
        self._muter = _CrosstalkMuter(self._statistics, is_live=True)
        self._analysis_buffer = FrameBuffer(sample_rate, BLOCK_FRAMES)
        self._has_speakers, self._dominance = False, 0.0
        self._was_split: bool | None = None

    def feed(self, block: Floats) -> Iterator[Floats]:
        return starmap(self._route_block, self._muter.feed(block))

    def finish(self) -> Iterator[Floats]:
        return starmap(self._route_block, self._muter.finish())

    def _route_block(self, samples: Floats, muted: Floats, energies: Floats) -> Floats:
        for frames, _ in self._analysis_buffer.feed(samples):
            self._statistics.update(frames)
            self._has_speakers |= bool(self._statistics.find_speaker_channels())
        second, loudest = np.sort(energies)[-2:]
        is_dominant = to_decibels(loudest) - to_decibels(second) > _LIVE_MIN_LEAD_DB
        self._dominance *= _LIVE_DECAY
        self._dominance += float(loudest if is_dominant else -loudest)
        # With more than two channels, a dominant one may be the center of a surround mix.
        has_dominant_channel = self._dominance > 0 and samples.shape[1] == 2
        is_split = self._mode == "split" or self._has_speakers or has_dominant_channel
        was_split = is_split if self._was_split is None else self._was_split
        self._was_split = is_split
        fade = np.linspace(was_split, is_split, len(samples), dtype=np.float32)[:, None]
        if self._mode == "auto":
            return np.hstack([(1 - fade) * to_mono(samples)[:, None], fade * muted])
        faded: Floats = fade * muted + (1 - fade) * samples
        return faded[:, [self._mode - 1]] if isinstance(self._mode, int) else faded


class _CrosstalkMuter:
    """Yields each block, the same with crosstalk muted, and each channel's lookahead energy.

    The lookahead preserves soft onsets. With ``is_live`` it is omitted while all channels pause,
    so that it does not delay the end of an utterance.
    """

    def __init__(self, statistics: ChannelStatistics, *, is_live: bool) -> None:
        self._statistics, self._is_live = statistics, is_live
        block_frames = _LIVE_BLOCK_FRAMES if is_live else BLOCK_FRAMES
        self._buffer = FrameBuffer(statistics.sample_rate, block_frames)
        self._pending: list[tuple[Floats, int]] = []
        self._energies = np.empty((0, 0), np.float32)
        self._start = 0  # The index in ``_energies`` of the first pending frame.
        self._last_gain: Floats | None = None

    def feed(self, block: Floats) -> Iterator[_MutedBlock]:
        return self._add_frames(self._buffer.feed(block))

    def finish(self) -> Iterator[_MutedBlock]:
        yield from self._add_frames(self._buffer.finish())
        yield from self._pop_all_blocks()

    def _add_frames(self, blocks: Iterable[tuple[Floats, int]]) -> Iterator[_MutedBlock]:
        for frames, sample_count in blocks:
            self._pending.append((frames, sample_count))
            energies = crosstalk.compute_power_spectra(frames).sum(axis=2)
            self._energies = np.vstack([self._energies.reshape(-1, frames.shape[2]), energies])
            while sum(len(later) for later, _ in self._pending[1:]) >= _LOOKAHEAD_FRAMES:
                yield self._pop_block()
            if self._is_live and self._is_pause_pending():
                yield from self._pop_all_blocks()

    def _is_pause_pending(self) -> bool:
        """Return whether every pending frame is quiet in every channel."""
        levels = to_decibels(self._energies)
        limits = np.maximum(
            levels.min(axis=0) + _PAUSE_MAX_SNR_DB, levels.max(axis=0) - _PAUSE_MIN_DEPTH_DB
        )
        return self._start >= _LOOKAHEAD_FRAMES and bool((levels[self._start :] < limits).all())

    def _pop_all_blocks(self) -> Iterator[_MutedBlock]:
        while self._pending:
            yield self._pop_block()

    def _pop_block(self) -> _MutedBlock:
        frames, sample_count = self._pending.pop(0)
        energies, start, stop = self._energies, self._start, self._start + len(frames)
        gains = (~self._statistics.detect_crosstalk(energies)[start:stop]).astype(np.float32)
        previous = np.vstack([gains[0] if self._last_gain is None else self._last_gain, gains[:-1]])
        fade = np.sin(np.linspace(0, np.pi / 2, frames.shape[1], dtype=np.float32))[:, None] ** 2
        muted = frames * (previous[:, None] + fade * (gains - previous)[:, None])
        self._last_gain, self._start = gains[-1], min(stop, crosstalk.HISTORY_FRAMES)
        self._energies, shape = energies[stop - self._start :], (-1, frames.shape[2])
        lookahead = energies[start:].sum(axis=0)
        return frames.reshape(shape)[:sample_count], muted.reshape(shape)[:sample_count], lookahead


class FrameBuffer:
    """Yields arrays of shape (frame_count, samples, channels), and their unpadded sample count."""

    def __init__(self, sample_rate: int, frame_count: int) -> None:
        self._frame_size, self._frame_count = round(FRAME_SECONDS * sample_rate), frame_count
        self._blocks: list[Floats] = []

    def feed(self, block: Floats) -> Iterator[tuple[Floats, int]]:
        self._blocks.append(block)
        size = self._frame_count * self._frame_size
        if sum(map(len, self._blocks)) >= size:
            *complete, remainder = np.split(
                samples := np.concatenate(self._blocks), range(size, len(samples) + 1, size)
            )
            self._blocks = [remainder]
            yield from map(self._split_frames, complete)

    def finish(self) -> Iterator[tuple[Floats, int]]:
        if any(map(len, self._blocks)):
            yield self._split_frames(np.concatenate(self._blocks))

    def _split_frames(self, samples: Floats) -> tuple[Floats, int]:
        padding = -len(samples) % self._frame_size
        padded = np.pad(samples, ((0, padding), (0, 0))) if padding else samples
        return padded.reshape(-1, self._frame_size, samples.shape[1]), len(samples)


class _BlockProcessor[T](Protocol):
    def feed(self, block: Floats) -> Iterator[T]: ...

    def finish(self) -> Iterator[T]: ...


def _process_blocks[T](blocks: Iterable[Floats], processor: _BlockProcessor[T]) -> Iterator[T]:
    for block in blocks:
        yield from processor.feed(block)
    yield from processor.finish()
