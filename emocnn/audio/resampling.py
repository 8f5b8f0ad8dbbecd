"""Resampling of a live signal to 16 kHz, without the delay of soxr's FFT blocks."""

import math
from collections.abc import Iterator

import numpy as np
import soxr

from emocnn.audio import SAMPLE_RATE
from emocnn.audio.vad import FRAME_SAMPLES
from emocnn.utils.tensors import Floats

_FILTER_RADIUS_SAMPLES = 100  # Of soxr's default low-pass filter, at the lower of the two rates.


class LiveResampler:
    """Resamples (samples, channels) blocks. The output does not depend on their sizes.

    Args:
        is_bit_exact: Yield the same samples as for a file. soxr then buffers the input until an
            FFT block is full, which takes up to 115 ms at 8 kHz. Otherwise, yield each VAD frame
            as soon as the filter's input is complete; only the rounding errors differ.
    """

    def __init__(self, sample_rate: int, channel_count: int, *, is_bit_exact: bool) -> None:
        self._sample_rate, self._stream = sample_rate, None
        if is_bit_exact:
            self._stream = soxr.ResampleStream(sample_rate, SAMPLE_RATE, channel_count)
        self._radius = _FILTER_RADIUS_SAMPLES * SAMPLE_RATE // min(sample_rate, SAMPLE_RATE)
        self._history = np.empty((0, channel_count), np.float32)
        self._output_count = 0  # Since the start of ``_history``.

    def feed(self, block: Floats) -> Iterator[Floats]:
        self._history = np.concatenate([self._history, block])
        if self._stream:
            yield self._trim_history(self._stream.resample_chunk(block))
            return
        while True:
            output_stop = self._output_count + FRAME_SAMPLES + self._radius
            if (stop := output_stop * self._sample_rate // SAMPLE_RATE) > len(self._history):
                return
            yield self._trim_history(self.peek_samples(stop)[:FRAME_SAMPLES])

    def finish(self) -> Floats:
        if self._stream:
            return self._trim_history(self._stream.resample_chunk(self._history[:0], last=True))
        return self._trim_history(self.peek_samples())

    def peek_samples(self, input_stop: int | None = None) -> Floats:
        """Return the output that is not yet yielded, as if the input ended at ``input_stop``."""
        output: Floats = soxr.resample(self._history[:input_stop], self._sample_rate, SAMPLE_RATE)
        return output[self._output_count :]

    def _trim_history(self, output: Floats) -> Floats:
        """Return ``output``, and drop the input that no later output depends on."""
        # In each period, one input sample and one output sample are at the same time.
        periods_per_second = math.gcd(self._sample_rate, SAMPLE_RATE)
        self._output_count += len(output)
        period_count = max(0, self._output_count - self._radius) * periods_per_second // SAMPLE_RATE
        self._output_count -= period_count * SAMPLE_RATE // periods_per_second
        self._history = self._history[period_count * self._sample_rate // periods_per_second :]
        return output
