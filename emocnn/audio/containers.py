"""Format detection, and parsing of the WAV and Ogg structure that decoders mishandle."""

import io
import os
import re
from collections.abc import Callable
from itertools import pairwise
from typing import BinaryIO, Literal

# Telephony systems store raw samples, so the suffix gives FFmpeg's format and the sample rate.
HEADERLESS_FORMATS: dict[str, tuple[str, int]] = {
    **dict.fromkeys((".ulaw", ".mulaw", ".ul", ".ulw", ".pcmu", ".g711u"), ("mulaw", 8_000)),
    **dict.fromkeys((".alaw", ".al", ".alw", ".pcma", ".g711a"), ("alaw", 8_000)),
    **dict.fromkeys((".sln", ".slin"), ("s16le", 8_000)),
    **{f".sln{khz}": ("s16le", 1000 * khz) for khz in (12, 16, 24, 32, 48, 96, 192)},
    ".sln44": ("s16le", 44_100),
    ".gsm": ("gsm", 8_000),
    ".g722": ("g722", 16_000),
    ".g723": ("g723_1", 8_000),
    ".g729": ("g729", 8_000),
}
UNKNOWN_RATE_SUFFIXES = {".pcm", ".raw", ".s16", ".s16le", ".f32", ".vox", ".g711", ".g726"}
_CONTAINER_NAMES = (
    "3g2 3ga 3gp 3gpp aac ac3 adts aif aifc aiff amr ape asf au avi awb bwf caf ds2 dss dts eac3 "
    "ec3 f4a f4v flac flv lbc m2t m2ts m4a m4b m4r m4v mka mkv mov mp2 mp3 mp4 mpa mpc mpeg mpg "
    "mpga mts mxf nist oga ogg ogv opus qcp qt qta ra rf64 rm rmvb snd sph spx ts tta vob voc w64 "
    "wav wav49 wave weba webm wma wmv wtv wv"
)
AUDIO_SUFFIXES = frozenset(
    [*(f".{name}" for name in _CONTAINER_NAMES.split()), *HEADERLESS_FORMATS]
).union(UNKNOWN_RATE_SUFFIXES)
# TypeScript, Visual Studio and other text files use these too.
_AMBIGUOUS_SUFFIXES = {".ts", ".mts", ".sln", ".al", ".ul", ".raw", ".rm"}
_CONTAINER_MAGIC = re.compile(
    rb"(?s)RIF[FX]|RF64|BW64|riff|FORM|OggS|fLaC|ID3[\2-\4]|caff|\.snd|NIST_1A|#!AMR"
    rb"|\x1aE\xdf\xa3|....ftyp"
)
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_UTF16_START = re.compile(rb"\xff\xfe[^\0]\0|\xfe\xff\0[^\0]")

MIN_PLACEHOLDER_SIZE = 0x7F000000  # Encoders that write to a pipe declare at least this size.
TRUNCATED_WARNING = "the file is shorter than its header declares; the available audio was used"
TRAILING_AUDIO_WARNING = "the file is longer than its header declares; all of its audio was used"

_MAX_HEADER_BYTES, _MAX_METADATA_BYTES = 2**20, 2**24
_MIN_TRAILING_BYTES = 1024  # Fewer bytes after the data chunk are padding.
_OGG_BOS_PAGE, _OGG_PAGE = b"OggS\0\2", b"OggS\0"  # BOS: beginning of stream.
_OGG_HEADER_BYTES = 27
_SCAN_BYTES = 2**20


def is_audio_file(path: str) -> bool:
    """Return whether a file found in a directory is meant to be audio or video."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix not in _AMBIGUOUS_SUFFIXES or not os.path.isfile(path):
        return suffix in AUDIO_SUFFIXES
    try:
        with open(path, "rb") as file:
            header = file.read(2048)
    except OSError:
        return True  # Decoding reports the error.
    # Quiet A-law has no control bytes either, but it also lacks spaces and newlines.
    may_be_text = len(header) < 64 or b" " in header or b"\n" in header
    return not ((may_be_text and not _CONTROL_BYTE.search(header)) or _UTF16_START.match(header))


def has_container_header(header: bytes) -> bool:
    """Return whether a file's first bytes are the signature of a common container."""
    return bool(_CONTAINER_MAGIC.match(header))


class FileSlice(io.RawIOBase):
    """A byte range of a file. It has no name, so decoders detect the format from its content."""

    def __init__(self, file: BinaryIO, start: int = 0, stop: int | None = None) -> None:
        self._file, self._start, self._position = file, start, 0
        self.size = (file.seek(0, os.SEEK_END) if stop is None else stop) - start

    def read_at(self, offset: int, size: int) -> bytes:
        if offset >= self.size:
            return b""
        self._file.seek(self._start + offset)
        return self._file.read(min(size, self.size - offset))

    def read(self, size: int = -1) -> bytes:
        content = self.read_at(self._position, self.size if size < 0 else size)
        self._position += len(content)
        return content

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            return -1  # Decoders try invalid offsets in a corrupt file.
        self._position = position
        return position

    def tell(self) -> int:
        return self._position


class PipeReader:
    """Reads a pipe up to the true end of a WAV's audio, or of one link of a chained Ogg stream."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._buffer = file, b""
        self.warning: str | None = None
        self._remaining = _find_wav_data_end(self.read_at)  # Bytes of WAV data or of an Ogg page.
        self.is_wav = self._remaining is not None
        self._is_past_bos_pages = False
        if self.read_at(0, 5) == _OGG_PAGE:
            self._remaining = 0

    def read_at(self, offset: int, size: int) -> bytes:
        """Peek at bytes ahead of the current position, without consuming them."""
        while len(self._buffer) < offset + size and (content := self._file.read(2**16)):
            self._buffer += content
        return self._buffer[offset : offset + size]

    def read(self, size: int) -> bytes:
        if self._remaining == 0 and not (self._extend_wav() if self.is_wav else self._enter_page()):
            return b""
        if not self.read_at(0, 1) and (self._remaining or 0) > 1:
            self.warning = TRUNCATED_WARNING
        size = min(size, self._remaining or size)
        content, self._buffer = self._buffer[:size], self._buffer[size:]
        if self._remaining:
            self._remaining -= len(content)
        return content

    def start_next_link(self) -> bool:
        """Continue with the next link of a chained Ogg stream; return False if there is none."""
        self._is_past_bos_pages = False
        return not self.is_wav and self._remaining == 0 and self.read_at(0, 6) == _OGG_BOS_PAGE

    def _extend_wav(self) -> bool:
        if is_audio := _is_trailing_audio(self.read_at(0, _MIN_TRAILING_BYTES)):
            self._remaining, self.warning = None, TRAILING_AUDIO_WARNING
        return is_audio

    def _enter_page(self) -> bool:
        header = self.read_at(0, _OGG_HEADER_BYTES)
        is_bos_page = header.startswith(_OGG_BOS_PAGE)
        if is_bos_page and self._is_past_bos_pages:
            return False
        self._is_past_bos_pages = not is_bos_page
        if header.startswith(_OGG_PAGE):
            segment_table = self.read_at(_OGG_HEADER_BYTES, header[-1])
            self._remaining = _OGG_HEADER_BYTES + len(segment_table) + sum(segment_table)
        else:
            self._remaining = None  # After corruption, the decoder resynchronizes itself.
        return True


def has_trailing_audio(file: FileSlice) -> bool:
    """Return whether a WAV has audio past its declared end, as a crashed recorder leaves it."""
    end = _find_wav_data_end(file.read_at)
    return end is not None and _is_trailing_audio(file.read_at(end, _MIN_TRAILING_BYTES))


def find_ogg_links(file: FileSlice) -> list[tuple[int, int, int]]:
    """Return the start offset, stop offset and stream count of each link; none if it is not Ogg."""
    if file.read_at(0, 4) != b"OggS":
        return []
    stream_counts: dict[int, int] = {}
    link_start = next_page = 0
    for offset in range(0, file.size, _SCAN_BYTES):
        content = file.read_at(offset, _SCAN_BYTES + len(_OGG_BOS_PAGE) - 1)
        for match in re.finditer(_OGG_BOS_PAGE, content):
            page = offset + match.start()
            link_start = link_start if page == next_page else page  # A link's BOS pages adjoin.
            stream_counts[link_start] = stream_counts.get(link_start, 0) + 1
            next_page = page + 1 + file.read_at(page + 1, 4096).find(_OGG_PAGE)
    bounds = pairwise(sorted({0, *stream_counts, file.size}))
    return [(start, stop, stream_counts.get(start, 1)) for start, stop in bounds]


def _find_wav_data_end(read_at: Callable[[int, int], bytes]) -> int | None:
    """Return the declared end offset of a WAV's data chunk, or None if there is none."""
    if (magic := read_at(0, 4)) not in (b"RIFF", b"RIFX"):
        return None
    byte_order: Literal["big", "little"] = "big" if magic == b"RIFX" else "little"
    offset = 12
    while offset < _MAX_HEADER_BYTES and len(chunk := read_at(offset, 8)) == 8:
        size = int.from_bytes(chunk[4:], byte_order)
        if chunk.startswith(b"data"):
            return offset + 8 + size if 0 < size < MIN_PLACEHOLDER_SIZE else None
        offset += 8 + size + size % 2
    return None


def _is_trailing_audio(trailer: bytes) -> bool:
    if len(trailer) < _MIN_TRAILING_BYTES:
        return False
    trailer = trailer.removeprefix(b"\0")  # The pad byte after an odd-sized chunk.
    if trailer.startswith((b"ID3", b"APETAGEX")):
        return False
    size = min(int.from_bytes(trailer[4:8], "little"), int.from_bytes(trailer[4:8], "big"))
    return not (re.match(rb"(?!RIFF)[A-Za-z_][\w ]{3}", trailer) and size < _MAX_METADATA_BYTES)
