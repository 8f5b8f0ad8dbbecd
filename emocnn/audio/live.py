"""Decoding audio that a caller pushes in chunks, with the same steps as a pipe."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np

from emocnn.audio import SAMPLE_RATE
from emocnn.audio.channels import FrameBuffer, LiveSplitter
from emocnn.audio.containers import has_container_header
from emocnn.audio.masking import MaskerGate
from emocnn.audio.pcm import (
    MAX_CHANNEL_COUNT,
    Block,
    PcmDecoder,
    PcmFormat,
    ScaleEstimator,
    StreamRescaler,
    to_mono,
    validate_finite,
)
from emocnn.audio.resampling import LiveResampler
from emocnn.audio.source import to_sample_array
from emocnn.config import Channels
from emocnn.errors import UsageError
from emocnn.utils.tensors import Floats
from emocnn.utils.text import format_count

_BLOCK_SECONDS = 8  # A longer chunk is processed in slices, to bound memory.
_MAX_INTERLEAVED_CHANNEL_COUNT = 8  # A wider first chunk with fewer rows is (channels, samples).


class ChunkParser:
    """Validates chunks against the first. A chunk that it rejects leaves its state unchanged."""

    def __init__(self, pcm: PcmFormat | None, mode: Channels) -> None:
        self._decoder, self._mode = pcm and PcmDecoder(pcm), mode
        self._is_channels_first = False
        self._template: np.ndarray | None = None  # Empty, with the first chunk's type and width.

    def parse_chunk(self, chunk: Any) -> np.ndarray:
        """Return the samples in their stored type, with shape (samples, channels).

        Raises:
            UsageError: ``chunk`` is not audio, or its format differs from that of the first.
            AudioError: A sample is NaN or infinite.
        """
        samples = self._to_array(chunk)
        if not samples.size:
            return np.empty((0, 1), np.float32)
        is_channels_first = self._is_channels_first
        if samples.ndim == 2 and self._template is None and not self._decoder:
            is_channels_first = samples.shape[1] > max(len(samples), _MAX_INTERLEAVED_CHANNEL_COUNT)
        if samples.ndim == 1:
            samples = samples[:, None]
        elif is_channels_first:
            samples = samples.T
        self._validate_format(samples)
        validate_finite(samples)
        self._is_channels_first, self._template = is_channels_first, samples[:0].copy()
        return samples

    def _to_array(self, chunk: Any) -> np.ndarray:
        if isinstance(chunk, bytes | bytearray | memoryview):
            if not self._decoder:
                raise UsageError('chunks of bytes need an encoding: open_stream(..., pcm="s16le")')
            if self._template is None and has_container_header(bytes(chunk)[:8]):
                raise UsageError("the chunk starts with a file header; push only the samples")
            return self._decoder.decode_bytes(bytes(chunk))
        if self._decoder:
            raise UsageError(f"with pcm, a chunk must be bytes, not {type(chunk).__name__}")
        if isinstance(chunk, list | tuple) and not chunk:
            return np.empty(0)
        if (samples := to_sample_array(chunk)) is None:
            raise UsageError(f"a chunk must be an array of samples, not {type(chunk).__name__}")
        if samples.ndim not in (1, 2) or samples.dtype.kind not in "fiu":
            raise UsageError(f"a chunk of shape {samples.shape} and {samples.dtype} is not audio")
        return samples

    def _validate_format(self, samples: np.ndarray) -> None:
        channels = format_count(channel_count := samples.shape[1], "channel")
        if (first := self._template) is not None:
            if channel_count != first.shape[1]:
                raise UsageError(f"the chunk has {channels}, but the first had {first.shape[1]}")
            if samples.dtype != first.dtype and {samples.dtype.kind, first.dtype.kind} != {"f"}:
                raise UsageError(f"the chunk is {samples.dtype}, but the first was {first.dtype}")
        elif channel_count > MAX_CHANNEL_COUNT:
            raise UsageError(f"the chunk has {channels}; the limit is {MAX_CHANNEL_COUNT}")
        elif isinstance(self._mode, int) and self._mode > channel_count:
            raise UsageError(
                f"channels={self._mode} selects one channel, but the chunk has {channels}; "
                "the channel count comes from the shape (samples, channels), or from pcm_channels"
            )


class LiveDecoder:
    """Rescales, resamples and splits (samples, channels) arrays into 16 kHz speaker columns.

    Attributes:
        channels: The 1-based channel of each column, or None for the downmix.
        peek_samples: Returns the mono samples that the resampler buffers, if it buffers any.
    """

    def __init__(self, sample_rate: int, channel_count: int, mode: Channels) -> None:
        self._sample_rate, self._channel_count = sample_rate, channel_count
        self._rescaler, self._resampler = StreamRescaler(ScaleEstimator()), None
        self.peek_samples: Callable[[], Floats] | None = None
        if sample_rate != SAMPLE_RATE:
            # Only mono results can equal a file's, whose channels are analyzed in advance.
            resampler = LiveResampler(sample_rate, channel_count, is_bit_exact=channel_count == 1)
            self._resampler = resampler
            if channel_count == 1:
                self.peek_samples = lambda: resampler.peek_samples()[:, 0]
        # The gate decides at block boundaries, which must not depend on the chunk size.
        self._frames = FrameBuffer(SAMPLE_RATE, 1)
        self._gate, self._splitter = MaskerGate(channel_count, SAMPLE_RATE), None
        self.channels: tuple[int | None, ...] = (None if mode in ("auto", "mix") else 1,)
        if channel_count > 1 and mode != "mix":
            self._splitter = LiveSplitter(channel_count, SAMPLE_RATE, mode)
            self.channels = self._splitter.channels

    def feed(self, samples: np.ndarray) -> Iterator[Floats]:
        size = _BLOCK_SECONDS * self._sample_rate
        for start in range(0, len(samples), size):
            # A copy, because an audio driver reuses its buffer for the next chunk.
            blocks = self._rescaler.feed(samples[start : start + size].copy(), self._sample_rate)
            yield from self._split_blocks(self._resample_blocks(blocks))

    def finish(self) -> Iterator[Floats]:
        yield from self._split_blocks(self._resample_blocks(self._rescaler.flush()))
        if self._resampler:
            yield from self._split_blocks([self._resampler.finish()])
        yield from self._split_frames(self._frames.finish())
        if self._splitter:
            yield from self._splitter.finish()

    def _resample_blocks(self, blocks: Iterable[Block]) -> Iterator[Floats]:
        arrays = (samples for samples, _ in blocks)
        return chain.from_iterable(map(self._resampler.feed, arrays)) if self._resampler else arrays

    def _split_blocks(self, blocks: Iterable[Floats]) -> Iterable[Floats]:
        if self._channel_count == 1:
            return blocks
        return self._split_frames(chain.from_iterable(map(self._frames.feed, blocks)))

    def _split_frames(self, frames: Iterable[tuple[Floats, int]]) -> Iterator[Floats]:
        for (frame,), sample_count in frames:
            block = self._gate.mute_causally(frame[:sample_count])
            yield from self._splitter.feed(block) if self._splitter else [to_mono(block)[:, None]]
