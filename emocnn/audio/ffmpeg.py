"""Decoding with FFmpeg: compressed audio, video containers and pipes."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any

import av
import numpy as np
import soxr

from emocnn.audio import SAMPLE_RATE, containers
from emocnn.audio.containers import FileSlice, PipeReader, has_container_header
from emocnn.audio.pcm import Block, RawBlock, ScaleEstimator, rescale_blocks, to_float, to_mono
from emocnn.audio.vad import has_speech
from emocnn.errors import AudioError
from emocnn.utils.text import format_count

_CORRUPT_WARNING = "the file is partly corrupt; the audio that could be decoded was used"
_TIMESTAMP_WARNING = "the file's timestamps jump implausibly far; later times ignore the jump"

# Only self-contained formats: a playlist would make FFmpeg open other files.
_ALLOWED_FORMATS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dss,dts,eac3,flac,flv,ilbc,loas,matroska,mov,mp3,mpc,mpc8,"
    "mpeg,mpegts,mxf,nistsphere,ogg,qcp,rm,tta,voc,w64,wav,wtv,wv"
)
_LIVE_OPTIONS = {"probesize": "4096", "analyzeduration": "1"}
_UNDECLARED_TRACKS_MAGIC = (b"FLV", b"\0\0\1\xba")  # Their audio is found only by reading ahead.
_BLOCK_SECONDS, _LIVE_BLOCK_SECONDS, _LIVE_PROBE_SECONDS = 2.0, 0.05, 30
_MIN_GAP_SECONDS = 0.1  # Less is codec delay or clock jitter.
_MIN_CLOCK_RESET_SECONDS = 0.5
# A later start is the timestamp in a longer stream that the file was cut from.
_MIN_DELAY_SECONDS, _MAX_DELAY_SECONDS = 0.25, 60
_MAX_SILENCE_SECONDS, _MAX_SILENCE_RATIO = 3600, 20  # So that a tiny file cannot last for days.


class FfmpegDecoder:
    """Decodes one audio track, and passes recoverable problems to ``warn``.

    ``suffix`` identifies a headerless format. ``ignore_length`` reads a WAV to its last byte.
    """

    def __init__(
        self,
        file: FileSlice | PipeReader,
        suffix: str,
        warn: Callable[[str], None],
        ignore_length: bool,
    ) -> None:
        self._file, self._warn, self._ignore_length = file, warn, ignore_length
        self._header, self._is_live = file.read_at(0, 64), isinstance(file, PipeReader)
        _validate_header(self._header)
        self._suffix = "" if has_container_header(self._header) else suffix
        self._container = self._open_container()
        self._buffered_packets: list[Any] = []
        self._is_corrupt, self._end_seconds = False, 0.0

    def close(self) -> None:
        self._container.close()

    def select_track(self, requested: int | None) -> int:
        """Return the 1-based ``requested`` track or, if it is None, the first with speech."""
        if not (tracks := list(self._container.streams.audio)):
            raise AudioError("the file has no audio track")
        available = f"the recording has {format_count(len(tracks), 'audio track')}"
        if requested is not None and not 1 <= requested <= len(tracks):
            raise AudioError(f"there is no track {requested}: {available}")
        if requested is not None or len(tracks) == 1:
            return requested or 1
        default = self._container.streams.best("audio") or tracks[0]
        order = sorted(range(len(tracks)), key=lambda index: tracks[index].index != default.index)
        if self._is_live:
            self._buffer_packets(tracks)
        selected = next(filter(self._has_speech, order), order[0]) + 1
        self._warn(f"{available}; track {selected} was used (--track selects another)")
        return selected

    def decode_track(self, track_number: int) -> Iterator[Block]:
        track = self._container.streams.audio[track_number - 1]
        if track.codec_context is None:
            raise AudioError("the audio track's codec is not supported")
        self._is_corrupt, seconds = False, 0.0
        # Matroska declares only the duration of its longest stream, so all are demuxed.
        streams = [] if self._is_format("matroska") else [track]
        origin = self._find_time_origin()
        frames = self._decode_packets(track, chain(self._buffered_packets, self._demux(streams)))
        blocks = _align_timestamps(frames, origin, self._warn)
        block_seconds = _LIVE_BLOCK_SECONDS if self._is_live else _BLOCK_SECONDS
        for samples, sample_rate in _to_float_blocks(track, _merge_blocks(blocks, block_seconds)):
            seconds += len(samples) / sample_rate
            yield samples, sample_rate
        if self._is_corrupt and not seconds:
            raise AudioError("the audio is corrupt and none of it can be decoded")
        if self._is_corrupt:
            self._warn(_CORRUPT_WARNING)
        elif max(seconds, self._end_seconds) < 0.97 * self._get_declared_seconds(track) - 0.2:
            self._warn(containers.TRUNCATED_WARNING)

    def _open_container(self) -> Any:
        name, sample_rate = containers.HEADERLESS_FORMATS.get(self._suffix, (None, 0))
        options = {"format_whitelist": name or _ALLOWED_FORMATS, "protocol_whitelist": "none"}
        if name:
            options["sample_rate"] = str(sample_rate)
        elif self._suffix in containers.UNKNOWN_RATE_SUFFIXES:
            cause = f"a {self._suffix} file has no header, so it states no sample rate or encoding"
            raise AudioError(f"{cause}; use predict --pcm, or convert it to WAV")
        if self._ignore_length:
            options["ignore_length"] = "1"
        if isinstance(self._file, FileSlice):
            self._file.seek(0)
        elif not self._header.startswith(_UNDECLARED_TRACKS_MAGIC):
            options |= _LIVE_OPTIONS
        try:
            return av.open(self._file, "r", name, options)
        except av.FFmpegError:
            raise AudioError(self._describe_open_failure()) from None

    def _describe_open_failure(self) -> str:
        if self._header[4:8] == b"ftyp":  # Phones write an MP4's index last.
            return (
                "the file's MP4 index (moov box) is missing or corrupt; "
                "its recording or transfer may have been interrupted"
            )
        if has_container_header(self._header):
            return "the file's header is truncated or corrupt"
        hint = "" if self._suffix else "; headerless samples need predict --pcm and --sample-rate"
        return f"the file is not audio in any known format{hint}"

    def _is_format(self, *names: str) -> bool:
        return not set(names).isdisjoint(self._container.format.name.split(","))

    def _find_time_origin(self) -> float | None:
        """Return the timestamp in seconds that a player shows as 0:00."""
        if self._container.start_time is not None:
            start: float = self._container.start_time / av.time_base
        else:  # A pipe is probed on too few bytes for FFmpeg to report it.
            packets = self._buffered_packets or list(islice(self._demux([]), 1))
            self._buffered_packets = packets
            if not packets or packets[0].pts is None:
                return None
            start = float(packets[0].pts * packets[0].time_base)
        is_zero_based = self._is_format("mov", "matroska")
        return 0.0 if is_zero_based and _MIN_DELAY_SECONDS < start < _MAX_DELAY_SECONDS else start

    def _demux(self, streams: list[Any]) -> Iterator[Any]:
        try:
            for packet in self._container.demux(*streams):
                if not streams and packet.pts is not None:
                    end = (packet.pts + (packet.duration or 0)) * float(packet.time_base)
                    self._end_seconds = max(self._end_seconds, end)
                yield packet
        except av.FFmpegError:
            self._is_corrupt = True
        except IndexError:  # PyAV raises this at EOF if a stream appeared after the header.
            return

    def _decode_packets(self, track: Any, packets: Iterable[Any]) -> Iterator[av.AudioFrame]:
        codec, index = track.codec_context, track.index
        if self._header.startswith(b"RIFX") and codec.name.endswith("le"):
            # FFmpeg parses a big-endian WAV's header, but selects a little-endian codec.
            name, sample_rate, layout = codec.name, codec.sample_rate, codec.layout
            codec = av.CodecContext.create(name.removesuffix("le") + "be", "r")
            codec.sample_rate, codec.layout = sample_rate, layout
        for packet in packets:
            if packet.stream.index == index:
                try:
                    yield from codec.decode(packet)
                except av.EOFError:
                    return
                except av.FFmpegError:
                    self._is_corrupt = True

    def _buffer_packets(self, tracks: list[Any]) -> None:
        """Buffer the start of a pipe, which cannot be read again after track selection."""
        first_time = None
        for packet in self._demux(tracks):
            self._buffered_packets.append(packet)
            time = float((packet.pts or 0) * packet.time_base)
            first_time = time if first_time is None else first_time
            if abs(time - first_time) > _LIVE_PROBE_SECONDS:
                return

    def _has_speech(self, track_index: int) -> bool:
        track = self._container.streams.audio[track_index]
        if track.codec_context is None:
            return False
        packets = self._buffered_packets if self._is_live else self._demux([track])
        blocks = map(_to_raw_block, self._decode_packets(track, packets))
        is_found = any(
            signal.any() and has_speech(soxr.resample(signal, rate, SAMPLE_RATE))
            for samples, rate in _to_float_blocks(track, _merge_blocks(blocks, _BLOCK_SECONDS))
            if len(samples) > rate // 10
            # Each channel too, since a loud non-speech channel masks the others in the downmix.
            for signal in (to_mono(samples), *(samples.T if samples.shape[1] > 1 else ()))
        )
        if self._is_live:
            track.codec_context.flush_buffers()
        else:
            self.close()
            self._container = self._open_container()
        return is_found

    def _get_declared_seconds(self, track: Any) -> float:
        """Return the duration in the header, or 0 where FFmpeg only estimates one."""
        if self._is_format("matroska"):
            return float((self._container.duration or 0) / av.time_base)
        is_exact = self._is_format("mp3") and track.start_time
        is_estimated = self._is_format("aac", "mp3", "mpeg", "mpegts") and not is_exact
        if is_estimated or self._ignore_length or not track.duration:
            return 0.0
        seconds = float(track.duration * track.time_base)
        size = seconds * (track.codec_context.bit_rate or 0) / 8
        return 0.0 if self._is_format("wav") and size > containers.MIN_PLACEHOLDER_SIZE else seconds


def probe_container(file: FileSlice) -> tuple[float, int] | None:
    """Return the declared duration in seconds and sample rate, or None if they are unreliable."""
    is_unreliable = len(containers.find_ogg_links(file)) > 1 or containers.has_trailing_audio(file)
    if is_unreliable or not has_container_header(file.read_at(0, 64)):
        return None
    try:
        with av.open(file, "r", options={"protocol_whitelist": "none"}) as container:
            seconds = (container.duration or 0) / av.time_base
            codecs = (stream.codec_context for stream in container.streams.audio)
            sample_rate = next((codec.sample_rate for codec in codecs if codec), 0)
    except av.FFmpegError:
        return None
    return (seconds, sample_rate) if seconds > 0 and sample_rate else None


def _validate_header(header: bytes) -> None:
    """Reject what a failed download leaves under an audio file's name."""
    if not header:
        raise AudioError("the file is empty")
    if header.startswith(b"version https://git-lfs"):
        raise AudioError("the file is a Git LFS pointer, not audio; run git lfs pull")
    if re.match(rb"\s*<[!?A-Za-z][ -~]{3}", header):
        raise AudioError("the file is a web page, not audio; download it again")


def _to_raw_block(frame: av.AudioFrame) -> RawBlock:
    if frame.format.name == "s64":  # PyAV cannot convert this format to an array.
        size = frame.samples * frame.layout.nb_channels
        samples: np.ndarray = np.frombuffer(bytes(frame.planes[0]), np.int64, size)
    else:
        samples = frame.to_ndarray()
    return samples.T if frame.format.is_planar else samples.reshape(frame.samples, -1), frame.rate


def _align_timestamps(
    frames: Iterator[av.AudioFrame], origin: float | None, warn: Callable[[str], None]
) -> Iterator[RawBlock]:
    """Insert silence where the timestamps start late or leave a gap. Times are in seconds."""
    position = silence = 0.0
    unconfirmed: tuple[RawBlock, float] | None = None  # One late frame may be a wrong timestamp.
    for frame in frames:
        block, time, delay = _to_raw_block(frame), frame.time, 0.0
        if time is not None:
            origin = time - position if origin is None else origin
            delay = time - origin - position
        position += frame.samples / frame.rate
        if unconfirmed is None and abs(delay) > _MIN_GAP_SECONDS:
            unconfirmed = block, delay
            continue
        if unconfirmed and origin is not None:
            (samples, sample_rate), gap = unconfirmed[0], min(unconfirmed[1], delay, key=abs)
            if silence + gap > _MAX_SILENCE_SECONDS + _MAX_SILENCE_RATIO * (position - silence):
                warn(_TIMESTAMP_WARNING)
                origin += gap
            elif gap > _MIN_GAP_SECONDS:
                yield from _generate_silence(samples, sample_rate, round(gap * sample_rate))
                position, silence = position + gap, silence + gap
            elif gap < -_MIN_CLOCK_RESET_SECONDS:  # Files were joined, or the counter wrapped.
                origin += gap
            yield samples, sample_rate
            unconfirmed = None
        yield block
    if unconfirmed:
        yield unconfirmed[0]


def _generate_silence(template: np.ndarray, rate: int, sample_count: int) -> Iterator[RawBlock]:
    value = 128 if template.dtype == np.uint8 else 0
    for start in range(0, sample_count, rate):
        shape = (min(rate, sample_count - start), template.shape[1])
        yield np.full(shape, value, template.dtype), rate


def _merge_blocks(blocks: Iterable[RawBlock], seconds: float) -> Iterator[RawBlock]:
    """Concatenate a codec's small frames, since each block has a fixed cost in numpy calls."""
    pending: list[np.ndarray] = []
    pending_format, sample_count = (0, 0, ""), 0
    for samples, rate in blocks:
        block_format = (rate, samples.shape[1], samples.dtype.char)
        if pending and block_format != pending_format:
            yield np.concatenate(pending), pending_format[0]
            pending, sample_count = [], 0
        pending.append(samples)
        pending_format, sample_count = block_format, sample_count + len(samples)
        if sample_count > seconds * rate:  # Waiting for the next frame would delay a pipe.
            yield np.concatenate(pending), rate
            pending, sample_count = [], 0
    if pending:
        yield np.concatenate(pending), pending_format[0]


def _to_float_blocks(track: Any, blocks: Iterable[RawBlock]) -> Iterator[Block]:
    if track.codec_context.name.startswith(("pcm_", "wavpack")):
        return rescale_blocks(blocks, ScaleEstimator())
    return ((to_float(samples), sample_rate) for samples, sample_rate in blocks)
