"""Audio sources (a file, standard input or memory) and segments of them."""

import io
import os
import stat
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any, BinaryIO, Literal, Self, cast

import numpy as np

from emocnn.audio.pcm import MAX_CHANNEL_COUNT, PcmFormat, SampleArray
from emocnn.errors import UsageError

STDIN_NAME: Literal["-"] = "-"

type AudioLoader = Callable[[], bytes]  # Hashable and picklable. It may raise ``AudioError``.
type _Content = SampleArray | bytes | AudioLoader | OpenPipe | Literal["-"]


class OpenPipe(io.RawIOBase):
    """A caller's unseekable file. A read returns what has arrived, and closing leaves it open."""

    def __init__(self, file: Any) -> None:
        self._read: Callable[[int], bytes] = getattr(file, "read1", file.read)

    def read(self, size: int = -1) -> bytes:
        return self._read(size)


@dataclass(frozen=True, slots=True)
class AudioSource:
    """A file, standard input or in-memory audio. Arrays compare and hash by identity.

    Attributes:
        name: The path as given, "-" for standard input, or the display name of ``content``.
        content: An array, an encoded file or its loader, a pipe, or "-" for ``sys.stdin.buffer``
            passed as an object.
        content_suffix: The file suffix of encoded ``content``.
        pcm: The format of its bytes, unless they start with a container's header.
    """

    name: str
    content: _Content | None = field(default=None, repr=False)
    content_suffix: str = ""
    pcm: PcmFormat | None = None

    @classmethod
    def from_array(cls, samples: np.ndarray, sample_rate: int, name: str = "array") -> Self:
        """Wrap ``samples`` of shape (samples,), (samples, channels) or (channels, samples)."""
        return cls(name, SampleArray(samples, sample_rate))

    @classmethod
    def from_bytes(cls, content: bytes, suffix: str = "", name: str = "audio") -> Self:
        """Wrap an encoded file. ``suffix`` is needed only for a headerless format."""
        return cls(name, content, suffix)

    @classmethod
    def from_loader(cls, loader: AudioLoader, suffix: str = "", name: str = "audio") -> Self:
        """Wrap an encoded file that ``loader`` returns each time the source is opened."""
        return cls(name, loader, suffix)

    @property
    def is_in_memory(self) -> bool:
        """Whether the audio was passed as an object, so that ``name`` is not a path."""
        return self.content is not None

    @property
    def is_stdin(self) -> bool:
        location = self.name if self.content is None else self.content
        return isinstance(location, str) and location == STDIN_NAME

    @property
    def path(self) -> Path | None:
        return None if self.is_in_memory or self.is_stdin else Path(self.name)

    @property
    def suffix(self) -> str:
        return (path.suffix if (path := self.path) else self.content_suffix).lower()

    @property
    def is_live(self) -> bool:
        """Whether it is a pipe or a device, which can be read only once and may never end."""
        if self.is_in_memory and not self.is_stdin:
            return isinstance(self.content, OpenPipe)
        try:
            mode = os.stat(self.path or 0).st_mode
        except OSError, ValueError:
            return False
        return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))

    def open(self) -> BinaryIO:
        """Open encoded audio unbuffered, so that reading a pipe returns what has arrived."""
        if isinstance(self.content, bytes):
            return io.BytesIO(self.content)
        if isinstance(self.content, OpenPipe):
            return cast(BinaryIO, self.content)
        if callable(self.content):
            return io.BytesIO(self.content())
        return open(self.path or 0, "rb", buffering=0, closefd=not self.is_stdin)


@dataclass(frozen=True, slots=True)
class Segment:
    """An interval of a recording.

    Attributes:
        start: In seconds, or None for the start of the recording.
        end: In seconds, or None for the end of the recording.
        channel: 1-based, or None for the downmix.
    """

    start: float | None = None
    end: float | None = None
    channel: int | None = None
    speaker: str | None = None
    text: str | None = None

    @property
    def has_times(self) -> bool:
        return self.start is not None or self.end is not None

    @property
    def is_whole(self) -> bool:
        """Whether it covers the whole recording, in all channels."""
        return not self.start and self.end is None and self.channel is None


def is_audio_object(value: Any) -> bool:
    """Return whether ``value`` is one in-memory input, without reading an open file."""
    is_reader = hasattr(value, "read") or hasattr(value, "get_all_samples")
    return is_reader or to_audio_source(value, 1) is not None


def to_audio_source(value: Any, sample_rate: float | None, index: int = 0) -> AudioSource | None:
    """Wrap an array, tensor, list of numbers, bytes or open file, with ``index`` in its name.

    The audio of a Hugging Face dataset is accepted too, and has its own sample rate.

    Returns:
        None if ``value`` is a path or a collection of inputs.

    Raises:
        UsageError: An open file is unreadable, or an array has no valid ``sample_rate`` in Hz.
    """
    if isinstance(value, AudioSource):
        return value
    if isinstance(value, str | os.PathLike):
        return None
    if isinstance(value, bytes | bytearray | memoryview):
        return AudioSource.from_bytes(bytes(value), name=f"audio {index}")
    if hasattr(value, "read"):
        return _read_open_file(value, f"audio {index}")
    if hasattr(value, "get_all_samples"):  # torchcodec's AudioDecoder, from datasets 4.
        decoded = value.get_all_samples()
        value, sample_rate = decoded.data, decoded.sample_rate
    elif isinstance(value, Mapping):
        return _parse_audio_dict(value, sample_rate, index)
    if (samples := to_sample_array(value)) is None:
        return None
    return AudioSource.from_array(samples, parse_sample_rate(sample_rate), f"array {index}")


def to_live_source(value: Any, index: int) -> AudioSource | None:
    """Wrap ``value`` without reading it, if it is an open binary file that cannot seek."""
    is_binary = hasattr(value, "read") and not isinstance(value, io.TextIOBase)
    is_open = is_binary and not getattr(value, "closed", False)
    if not (is_open and hasattr(value, "seekable")) or value.seekable():
        return None
    return AudioSource(f"audio {index}", OpenPipe(value), _get_suffix(value))


def _parse_audio_dict(
    value: Mapping[Any, Any], sample_rate: float | None, index: int
) -> AudioSource | None:
    """Return None for a mapping of other keys, which may be paths."""
    if (array := value.get("array", value.get("raw"))) is not None:
        if (samples := to_sample_array(array)) is None:
            raise UsageError(f"the array of input {index} must hold samples, not {array!r:.60}")
        rate = parse_sample_rate(value.get("sampling_rate", value.get("sample_rate", sample_rate)))
        return AudioSource.from_array(samples, rate, f"array {index}")
    path = value.get("path")
    if isinstance(content := value.get("bytes"), bytes):
        return AudioSource.from_bytes(content, os.path.splitext(path or "")[1], f"audio {index}")
    audio_keys = (
        key
        for key, cell in value.items()
        if isinstance(cell, np.ndarray | Mapping) or hasattr(cell, "get_all_samples")
    )
    if (key := "audio" if "audio" in value else next(audio_keys, None)) is not None:
        raise UsageError(f'input {index} is a row of a dataset; pass its audio: row["{key}"]')
    if isinstance(path, str | os.PathLike):
        return AudioSource(os.fspath(path))
    if value.keys() & {"array", "sampling_rate", "bytes", "path"}:
        raise UsageError(f"input {index} is a dict without audio in array, bytes or path")
    return None


def _get_suffix(file: Any) -> str:
    return os.path.splitext(str(getattr(file, "name", "")))[1]


def _read_open_file(file: Any, name: str) -> AudioSource:
    if file is getattr(sys.stdin, "buffer", None):
        return AudioSource(name, STDIN_NAME)
    if isinstance(file, io.TextIOBase):
        raise UsageError('an audio file must be opened in binary mode: open(path, "rb")')
    try:
        if getattr(file, "seekable", bool)():
            position = file.tell()
            file.seek(0)
            content = file.read()
            file.seek(position)
        else:
            content = file.read()
    except (OSError, ValueError) as error:
        raise UsageError(f"the open file cannot be read: {error}") from None
    return AudioSource.from_bytes(bytes(content), _get_suffix(file), name)


def to_sample_array(value: Any) -> np.ndarray | None:
    """Convert an array, a tensor or a list of numbers; return None for anything else."""
    if hasattr(value, "detach"):  # A torch tensor, on any device. numpy has no bfloat16.
        tensor = value.detach().cpu()
        value = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    if isinstance(value, list | tuple):
        first = value[0] if value else None
        if isinstance(first, list | tuple) and 0 < len(first) <= MAX_CHANNEL_COUNT:
            first = first[0]  # One sample per channel; a longer list is a separate input.
        if not isinstance(first, Real):
            return None
        try:
            samples = np.asarray(value)
        except ValueError:
            samples = np.empty(0, object)
        if samples.dtype.kind not in "fiu":
            raise UsageError("a list of samples must hold numbers only, as many for each channel")
        return samples
    if not hasattr(value, "__array__") and not hasattr(value, "typecode"):
        return None
    samples = np.asarray(value)
    return None if samples.dtype.kind in "OSUT" else samples


def parse_sample_rate(value: Any) -> int:
    if value is None:
        raise UsageError("sample_rate is required for audio in an array")
    hertz = value.item() if getattr(value, "ndim", None) == 0 else value
    if type(hertz) not in (int, float) or not (hertz > 0 and hertz % 1 == 0):
        raise UsageError(f"sample_rate must be a positive integer, such as 16000, not {value!r}")
    return int(hertz)
