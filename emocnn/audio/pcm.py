"""Conversion of PCM samples of any type, scale and channel count to float32 in [-1, 1]."""

import io
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from emocnn.config import PcmEncoding
from emocnn.errors import AudioError
from emocnn.utils.tensors import Floats
from emocnn.utils.text import format_count

type Block = tuple[Floats, int]  # Shape (samples, channels), and the sample rate.
type RawBlock = tuple[np.ndarray, int]  # The same in the stored type and scale.

MAX_CHANNEL_COUNT = 64

_INTEGER_SCALES = (2.0**15, 2.0**23, 2.0**31, 2.0**63)
_MAX_OVERSHOOT = 2.0  # Filters and lossy codecs take floats somewhat past full scale.
_MAX_FLOAT_PEAK = 128.0  # Float recorders leave up to 42 dB above full scale.
_MAX_LOOKAHEAD_SECONDS = 10
_SCAN_SAMPLES = 2**18
_PCM_DTYPES = {"s16le": "<i2", "f32le": "<f4", "mulaw": "u1", "alaw": "u1"}


class ScaleEstimator:
    """Infers full scale: floats may be at integer scale, and int32 may hold 16 or 24 bits."""

    def __init__(self) -> None:
        self._peak = 0.0
        self._has_fractions = self._has_low_bits = False

    def update(self, samples: np.ndarray) -> None:
        kind = samples.dtype.kind
        if not samples.size or kind == "u" or (kind == "i" and samples.dtype.itemsize < 4):
            return
        peak = _compute_peak(samples)
        if kind == "f":
            if peak > _MAX_OVERSHOOT:  # A few corrupt samples must not attenuate the rest.
                peak = min(peak, 16 * float(np.quantile(np.abs(samples), 0.999, method="higher")))
            self._has_fractions = self._has_fractions or bool((samples != np.rint(samples)).any())
        else:
            self._has_low_bits = self._has_low_bits or bool((samples & 0xFF).any())
        self._peak = max(self._peak, peak)

    def is_uncertain(self, dtype: np.dtype) -> bool:
        """Return whether louder samples would probably change the estimate."""
        if dtype.kind == "f":
            min_peak = _MAX_OVERSHOOT if self._has_fractions else 0
            return min_peak < self._peak <= _MAX_OVERSHOOT * 2**23
        return self._has_low_bits and self._peak <= 2**23

    def rescale(self, samples: np.ndarray) -> Floats:
        if (full_scale := self._get_full_scale(samples.dtype)) == 1:
            return samples.astype(np.float32, copy=False)
        scaled: Floats = np.divide(samples, full_scale, dtype=np.result_type(samples, np.float32))
        return (scaled - 1 if samples.dtype.kind == "u" else scaled).astype(np.float32, copy=False)

    def _get_full_scale(self, dtype: np.dtype) -> float:
        if dtype.kind != "f":
            if not self._has_low_bits:  # At most 16 bits wide, or zero-padded to this width.
                return float(2 ** (8 * dtype.itemsize - 1))
            return next(scale for scale in _INTEGER_SCALES if self._peak <= scale)
        if self._peak <= (_MAX_OVERSHOOT if self._has_fractions else 1):
            return 1.0
        if self._peak > _MAX_FLOAT_PEAK or not self._has_fractions:
            for scale in _INTEGER_SCALES:
                if self._peak <= _MAX_OVERSHOOT * scale:
                    return scale
        return float(2.0 ** math.ceil(math.log2(self._peak)))


@dataclass(frozen=True, eq=False)
class SampleArray:
    """A caller's array, which is validated and scanned only when it is decoded."""

    array: np.ndarray
    sample_rate: int

    @property
    def samples(self) -> np.ndarray:
        """The array with shape (samples, channels)."""
        array = np.atleast_2d(self.array.squeeze())
        if array.ndim > 2 or array.dtype.kind not in "fiu" or min(array.shape) > MAX_CHANNEL_COUNT:
            raise AudioError(f"an array of shape {self.array.shape} and {array.dtype} is not audio")
        if not array.size:
            raise AudioError("the array is empty")
        return array.T if array.shape[0] < array.shape[1] else array

    @cached_property
    def scale(self) -> ScaleEstimator:
        scale, samples = ScaleEstimator(), self.samples
        for start in range(0, len(samples), _SCAN_SAMPLES):
            scale.update(samples[start : start + _SCAN_SAMPLES])
        return scale


class StreamRescaler:
    """Rescales a stream, buffering a start that is too quiet to determine the scale."""

    def __init__(self, scale: ScaleEstimator) -> None:
        self._scale, self._uncertain_seconds = scale, 0.0
        self._pending: list[RawBlock] = []

    def feed(self, samples: np.ndarray, sample_rate: int) -> list[Block]:
        self._scale.update(samples)
        self._pending.append((samples, sample_rate))
        if not self._scale.is_uncertain(samples.dtype):
            return self.flush()
        self._uncertain_seconds += len(samples) / sample_rate
        return self.flush() if self._uncertain_seconds > _MAX_LOOKAHEAD_SECONDS else []

    def flush(self) -> list[Block]:
        blocks, self._pending = self._pending, []
        return [(self._scale.rescale(samples), sample_rate) for samples, sample_rate in blocks]


def rescale_blocks(blocks: Iterable[RawBlock], scale: ScaleEstimator) -> Iterator[Block]:
    rescaler = StreamRescaler(scale)
    for block in blocks:
        yield from rescaler.feed(*block)
    yield from rescaler.flush()


@dataclass(frozen=True)
class PcmFormat:
    """The encoding of headerless samples, whose channels are interleaved."""

    encoding: PcmEncoding
    sample_rate: int
    channel_count: int = 1

    @property
    def bytes_per_second(self) -> int:
        return np.dtype(_PCM_DTYPES[self.encoding]).itemsize * self.channel_count * self.sample_rate


class PcmDecoder:
    """Decodes headerless bytes. ``remainder`` has those of an incomplete last sample."""

    def __init__(self, format: PcmFormat) -> None:
        self._format, self.remainder = format, b""

    def decode_bytes(self, content: bytes) -> np.ndarray:
        """Return the completed samples in their stored scale, with shape (samples, channels).

        Raises:
            AudioError: A sample is not finite, as when integers are decoded as ``f32le``.
        """
        encoding, channel_count = self._format.encoding, self._format.channel_count
        dtype, content = np.dtype(_PCM_DTYPES[encoding]), self.remainder + content
        stop = len(content) - len(content) % (dtype.itemsize * channel_count)
        self.remainder = content[stop:]
        samples = np.frombuffer(content[:stop], dtype).reshape(-1, channel_count)
        try:
            validate_finite(samples)
        except AudioError as error:
            raise AudioError(f"{error}; check that it is {encoding}") from None
        return _load_g711_table(encoding)[samples] if dtype.kind == "u" else samples


@cache
def _load_g711_table(encoding: PcmEncoding) -> np.ndarray:
    """Return the int16 sample of each of the 256 codes."""
    import soundfile

    codes, subtype = io.BytesIO(bytes(range(256))), "ULAW" if encoding == "mulaw" else "ALAW"
    options = {"format": "RAW", "subtype": subtype, "samplerate": 8000, "channels": 1}
    return np.asarray(soundfile.read(codes, dtype="int16", **options)[0])


def to_float(samples: np.ndarray) -> Floats:
    """Convert a codec's output, which uses the full scale of its type."""
    validate_finite(samples)
    return ScaleEstimator().rescale(samples)


def validate_finite(samples: np.ndarray) -> None:
    """Raise ``AudioError`` if a sample is NaN or infinite."""
    if samples.size and samples.dtype.kind == "f":
        _compute_peak(samples)


def to_mono(samples: Floats, channel: int | None = None) -> Floats:
    """Select the 1-based ``channel`` of (samples, channels), or downmix if it is None."""
    channel_count = samples.shape[1]
    if channel is not None:
        validate_channel(channel, channel_count)
        return np.ascontiguousarray(samples[:, channel - 1])
    if channel_count == 1:
        return samples[:, 0]
    mono: Floats = sum(samples.T[1:], samples[:, 0])
    # Channels in opposite phase cancel, although each of them contains the speech.
    if (mono_energy := _compute_energy(mono)) < 0.01 * _compute_energy(samples) / channel_count:
        return np.array(next(row for row in samples.T if _compute_energy(row) > mono_energy))
    mono /= channel_count
    return mono


def validate_channel(channel: int, channel_count: int) -> None:
    if not 1 <= channel <= channel_count:
        available = format_count(channel_count, "channel")
        raise AudioError(f"there is no channel {channel}: the recording has {available}")


def compute_rms(signal: Floats) -> float:
    return float(np.sqrt(np.square(signal).mean()))


def _compute_peak(samples: np.ndarray) -> float:
    peak = max(float(samples.max()), -float(samples.min()))
    if not peak < (1e15 if samples.dtype.kind == "f" else math.inf):
        raise AudioError("the audio contains samples that are not finite (NaN or infinity)")
    return peak


def _compute_energy(samples: Floats) -> float:
    flat = samples.ravel("K")
    return float(np.einsum("i,i", flat, flat))
