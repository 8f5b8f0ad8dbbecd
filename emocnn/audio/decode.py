"""Block-wise decoding and resampling of any audio source, aligned with playback time."""

import io
import math
import os
import re
import tempfile
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import chain, groupby
from typing import BinaryIO, NamedTuple

import numpy as np
import soundfile
import soxr

from emocnn.audio import SAMPLE_RATE, containers
from emocnn.audio.containers import FileSlice, PipeReader
from emocnn.audio.masking import mute_maskers
from emocnn.audio.pcm import (
    Block,
    PcmDecoder,
    PcmFormat,
    RawBlock,
    SampleArray,
    ScaleEstimator,
    rescale_blocks,
    to_mono,
)
from emocnn.audio.segmentation import make_duration_error, slice_segments
from emocnn.audio.source import AudioSource, Segment
from emocnn.errors import AudioError
from emocnn.utils.tensors import Floats
from emocnn.utils.text import describe_error

MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 4_000, 768_000

_BLOCK_SECONDS, _PCM_BLOCK_BYTES = 8, 2**17
# libsndfile starts faster and needs less memory than FFmpeg, which decodes all other formats.
_SOUNDFILE_MAGIC = (b"RIFF", b"RIFX", b"RF64", b"FORM", b"OggS")
_SOUNDFILE_SEEK_MAGIC = (b"fLaC", b"riff", b"NIST")  # For these, only when seeking.
_EXACT_SEEK_SUBTYPES = ("PCM", "FLOAT", "DOUBLE", "ULAW", "ALAW")
_UNKNOWN_SCALE_DTYPES = {"FLOAT": "float32", "DOUBLE": "float64", "PCM_32": "int32"}
_SCALE_PROBE_COUNT, _SCALE_PROBE_SAMPLES = 32, 2048
_CHUNK_SIZE_MISMATCH = re.compile(r"(?:data|SSND) : (\d+) \(should be (\d+)\)")
_RESAMPLER_MARGIN_SECONDS = 0.25  # Exceeds the length of the resampling filter.
_WHOLE_RECORDING = Segment()


class AudioInfo(NamedTuple):
    duration_seconds: float
    sample_rate: int


class AudioReader:
    """Decodes ``source``. Failures raise ``AudioError``; recoverable problems set ``warning``.

    Each method decodes again, which a live source allows only once. Channels are 1-based.

    Args:
        track: The 1-based audio track. By default, the first with speech.
        sample_rate: The output sample rate in Hz.
        low_latency: Whether to downmix a live source without the lookahead of ``mute_maskers``.
    """

    def __init__(
        self,
        source: AudioSource,
        *,
        track: int | None = None,
        sample_rate: int = SAMPLE_RATE,
        low_latency: bool = False,
    ) -> None:
        self.source, self.sample_rate = source, sample_rate
        self._track, self._is_low_latency = track, low_latency
        self._warnings: dict[str, None] = {}
        self._declared_seconds = 0.0
        self._peeked_blocks: Iterator[Block] | None = None

    @property
    def warning(self) -> str | None:
        return "; ".join(self._warnings) or None

    def peek_is_multichannel(self, min_seconds: float) -> bool:
        """Return whether there are several channels, and more than ``min_seconds`` of them.

        The next pass must start at 0 s. It reuses the decoded blocks, so the source may be live.
        """
        stream, blocks, seconds = self._decode_blocks(), [], 0.0
        for samples, sample_rate in stream:
            blocks.append((samples, sample_rate))
            seconds += len(samples) / sample_rate
            if seconds > min_seconds or blocks[0][0].shape[1] == 1:
                break
        self._peeked_blocks = chain(iter(blocks), stream)
        return seconds > min_seconds and blocks[0][0].shape[1] > 1

    def iter_channel_blocks(self) -> Generator[Floats]:
        """Yield blocks of shape (samples, channels), with the channel count of the first."""
        return _resample_blocks(_fix_channel_count(self._decode_blocks()), self.sample_rate)

    def iter_unmasked_blocks(self) -> Generator[Floats]:
        """Yield ``iter_channel_blocks`` with loud non-speech channels muted."""
        blocks = ((samples, self.sample_rate) for samples in self.iter_channel_blocks())
        return (samples for samples, _ in mute_maskers(blocks, is_causal=self.source.is_live))

    def iter_mono_blocks(self, channel: int | None = None) -> Generator[Floats]:
        """Yield blocks of one ``channel``, or of the downmix without maskers if it is None."""
        return self.seek_mono_blocks([_WHOLE_RECORDING], channel)[1]

    def seek_mono_blocks(
        self, segments: Sequence[Segment], channel: int | None = None
    ) -> tuple[int, Generator[Floats]]:
        """Return a start time in seconds, and mono blocks from there that cover ``segments``."""
        starts = [segment.start or 0 for segment in segments if (segment.start or 0) < 1e9]
        ends = [math.inf if segment.end is None else segment.end for segment in segments]
        # From a whole second, resampled samples align with those of the whole recording.
        start = int(max(0, min(starts, default=0) - _RESAMPLER_MARGIN_SECONDS))
        end = max(ends, default=0) + _RESAMPLER_MARGIN_SECONDS
        blocks: Iterator[Block] = self._decode_blocks(start, end if end < 1e9 else math.inf)
        if channel is None:
            blocks = mute_maskers(blocks, is_causal=self._is_low_latency and self.source.is_live)
        else:
            blocks = _fix_channel_count(blocks)
        mono_blocks = ((to_mono(samples, channel), rate) for samples, rate in blocks)
        return start, _resample_blocks(mono_blocks, self.sample_rate)

    def read_signal(
        self, segment: Segment = _WHOLE_RECORDING, *, max_minutes: float = math.inf
    ) -> Floats:
        """Return the mono signal of ``segment``, which must not exceed ``max_minutes``."""
        if segment.start or segment.end is not None:
            [(_, signal)] = self.read_segments([segment], segment.channel, max_minutes=max_minutes)
            if isinstance(signal, AudioError):
                raise signal
            return signal
        blocks, sample_count = [], 0
        with closing(self.iter_mono_blocks(segment.channel)) as stream:
            for block in stream:
                blocks.append(block)
                sample_count += len(block)
                if max(sample_count / self.sample_rate, self._declared_seconds) > 60 * max_minutes:
                    raise make_duration_error("recording", max_minutes)
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

    def read_segments(
        self,
        segments: Sequence[Segment],
        channel: int | None = None,
        *,
        max_minutes: float = math.inf,
    ) -> Iterator[tuple[int, Floats | AudioError]]:
        """Yield each segment's index with its signal in ``channel``, or its error, in one pass."""
        start, blocks = self.seek_mono_blocks(segments, channel)
        with closing(blocks):
            yield from slice_segments(blocks, segments, self.sample_rate, start, max_minutes)

    def _decode_blocks(self, start: int = 0, end: float = math.inf) -> Generator[Block]:
        """Yield blocks at the native sample rate, from ``start`` to at least ``end`` seconds."""
        peeked_blocks, self._peeked_blocks = self._peeked_blocks, None
        if peeked_blocks:
            yield from peeked_blocks
            return
        is_empty = True
        try:
            for samples, sample_rate in self._decode_source(start, end):
                validate_sample_rate(sample_rate)
                is_empty = False
                yield samples, sample_rate
        except AudioError:
            raise
        except FileNotFoundError:
            raise AudioError("the file does not exist") from None
        except OSError as error:
            raise AudioError(f"the file cannot be read: {error.strerror or error}") from None
        except soundfile.LibsndfileError as error:
            raise AudioError(f"the audio is corrupt: {error.error_string}") from None
        except MemoryError:
            raise AudioError("there is not enough memory to decode the file") from None
        except Exception as error:  # The decoders' bindings raise many types on malformed files.
            raise AudioError(f"the file cannot be decoded: {describe_error(error)}") from error
        if is_empty and not start:
            raise AudioError("the file has a header but no audio")

    def _decode_source(self, start: int, end: float) -> Iterator[Block]:
        if isinstance(array := self.source.content, SampleArray):
            self._validate_single_track()
            validate_sample_rate(rate := array.sample_rate)
            samples, size = array.samples, _BLOCK_SECONDS * rate
            for offset in range(start * rate, len(samples), size):
                yield array.scale.rescale(samples[offset : offset + size]), rate
            return
        with ExitStack() as stack:
            file = stack.enter_context(self.source.open())
            pipe = PipeReader(file) if self.source.is_live else None
            if pcm := self.source.pcm:
                content = pipe or FileSlice(file)
                if not containers.has_container_header(content.read_at(0, 8)):
                    yield from _skip_seconds(self._decode_pcm(content, pcm), start)
                    return
            if pipe:
                if pipe.read_at(4, 4) != b"ftyp":
                    yield from _skip_seconds(self._decode_pipe(pipe), start)
                    return
                # MP4 may store its index at the end, and a pipe cannot seek.
                file = stack.enter_context(tempfile.TemporaryFile())
                file.writelines(iter(lambda: pipe.read(2**16), b""))
            yield from self._decode_file(file, start, end)

    def _decode_pcm(self, file: FileSlice | PipeReader, format: PcmFormat) -> Iterator[Block]:
        self._validate_single_track()
        if not file.read_at(0, 1):
            raise AudioError("the file is empty")
        decoder = PcmDecoder(format)
        arrays = map(decoder.decode_bytes, iter(lambda: file.read(_PCM_BLOCK_BYTES), b""))
        blocks = ((samples, format.sample_rate) for samples in arrays if len(samples))
        yield from rescale_blocks(blocks, ScaleEstimator())
        if decoder.remainder:
            self._add_warning(f"the audio ends inside a sample; check that it is {format.encoding}")

    def _decode_pipe(self, pipe: PipeReader) -> Iterator[Block]:
        yield from self._decode_with_ffmpeg(pipe, pipe.is_wav)
        while pipe.start_next_link():
            yield from self._decode_with_ffmpeg(pipe)
        self._add_warning(pipe.warning)

    def _decode_file(self, file: BinaryIO, start: int, end: float) -> Iterator[Block]:
        content = FileSlice(file)
        links = containers.find_ogg_links(content)
        if sum(stream_count for _, _, stream_count in links) > 1:
            yield from _skip_seconds(self._decode_ogg_links(file, links), start)
            return
        if has_trailing_audio := containers.has_trailing_audio(content):
            self._add_warning(containers.TRAILING_AUDIO_WARNING)
        magic = content.read_at(0, 4)
        is_supported = magic in _SOUNDFILE_MAGIC or (start and magic in _SOUNDFILE_SEEK_MAGIC)
        if is_supported and not has_trailing_audio and (sound := _open_soundfile(file)):
            with sound:
                self._declared_seconds = sound.frames / sound.samplerate
                yield from self._decode_with_soundfile(sound, start, end)
        else:
            yield from _skip_seconds(self._decode_with_ffmpeg(content, has_trailing_audio), start)

    def _decode_ogg_links(
        self, file: BinaryIO, links: Iterable[tuple[int, int, int]]
    ) -> Iterator[Block]:
        for start, stop, stream_count in links:
            link = FileSlice(file, start, stop)
            if stream_count == 1 and (sound := _open_soundfile(link)):
                with sound:
                    yield from self._decode_with_soundfile(sound, 0, math.inf)
            else:
                yield from self._decode_with_ffmpeg(link)

    def _decode_with_ffmpeg(
        self, file: FileSlice | PipeReader, ignore_length: bool = False
    ) -> Iterator[Block]:
        from emocnn.audio.ffmpeg import FfmpegDecoder

        decoder = FfmpegDecoder(file, self.source.suffix, self._add_warning, ignore_length)
        with closing(decoder):
            self._track = decoder.select_track(self._track)
            yield from decoder.decode_track(self._track)

    def _decode_with_soundfile(
        self, sound: soundfile.SoundFile, start: int, end: float
    ) -> Iterator[Block]:
        self._validate_single_track()
        sizes = _CHUNK_SIZE_MISMATCH.search(sound.extra_info)
        if sizes and int(sizes[2]) + 1 < int(sizes[1]) < containers.MIN_PLACEHOLDER_SIZE:
            self._add_warning(containers.TRUNCATED_WARNING)
        rate, dtype = sound.samplerate, _UNKNOWN_SCALE_DTYPES.get(sound.subtype)
        block_size = min(_BLOCK_SECONDS * rate, 2**20 // sound.channels)
        scale = ScaleEstimator()
        if dtype and sound.frames > block_size:
            for offset in range(0, sound.frames, sound.frames // _SCALE_PROBE_COUNT):
                sound.seek(offset)
                scale.update(sound.read(_SCALE_PROBE_SAMPLES, dtype))
            sound.seek(0)
        sample_count = rate * end
        if start and sound.subtype.startswith(_EXACT_SEEK_SUBTYPES):
            sample_count -= sound.seek(min(start * rate, sound.frames))
            start = 0

        def read_blocks(remaining_count: float) -> Iterator[RawBlock]:
            while (size := math.ceil(min(block_size, remaining_count))) > 0:
                if not len(samples := sound.read(size, dtype or "float32", always_2d=True)):
                    return
                remaining_count -= len(samples)
                yield samples, rate

        blocks = read_blocks(sample_count)
        yield from _skip_seconds(rescale_blocks(blocks, scale) if dtype else blocks, start)

    def _validate_single_track(self) -> None:
        if self._track not in (None, 1):
            raise AudioError(f"there is no track {self._track}: the recording has 1 audio track")

    def _add_warning(self, warning: str | None) -> None:
        if warning:
            self._warnings[warning] = None


def read_sample_rate(source: AudioSource) -> int:
    """Return the native sample rate in Hz. This consumes the start of a live source."""
    with closing(AudioReader(source)._decode_blocks()) as blocks:
        return next(blocks)[1]


def probe_audio(source: AudioSource) -> AudioInfo:
    """Inspect a ``source`` that is not live, decoding it only if its header is unreliable."""
    if isinstance(array := source.content, SampleArray):
        return AudioInfo(len(array.samples) / array.sample_rate, array.sample_rate)
    from emocnn.audio.ffmpeg import probe_container

    # Decoding reports a file that cannot be opened.
    with suppress(OSError, ValueError), source.open() as file:
        if declared := probe_container(FileSlice(file)):
            return AudioInfo(*declared)
    sample_rate = read_sample_rate(source)
    blocks = AudioReader(source, sample_rate=sample_rate).iter_channel_blocks()
    return AudioInfo(sum(map(len, blocks)) / sample_rate, sample_rate)


def _open_soundfile(file: BinaryIO | FileSlice) -> soundfile.SoundFile | None:
    """Return None if libsndfile lacks the codec, or cannot determine the length."""
    file.seek(0)
    try:
        # Duplicate the descriptor, because libsndfile closes one that it cannot read.
        sound = soundfile.SoundFile(os.dup(file.fileno()) if isinstance(file, io.FileIO) else file)
    except soundfile.LibsndfileError:
        return None
    is_malformed = sound.format == "OGG" and re.search("(?i)junk|lacks", sound.extra_info)
    if 0 < sound.frames < 2**62 and not is_malformed:
        return sound
    sound.close()
    return None


def validate_sample_rate(sample_rate: int) -> None:
    if not MIN_SAMPLE_RATE <= sample_rate <= MAX_SAMPLE_RATE:
        limits = f"{MIN_SAMPLE_RATE:,} to {MAX_SAMPLE_RATE:,} Hz"
        raise AudioError(f"the sample rate is {sample_rate:,} Hz; the supported range is {limits}")


def _skip_seconds(blocks: Iterator[Block], seconds: float) -> Iterator[Block]:
    for samples, sample_rate in blocks:
        skipped_count = min(len(samples), round(seconds * sample_rate))
        seconds -= skipped_count / sample_rate
        if skipped_count < len(samples):
            yield samples[skipped_count:], sample_rate


def _fix_channel_count(blocks: Iterator[Block]) -> Iterator[Block]:
    """Keep the first block's channel count, which may change in a broadcast or a joined file."""
    channel_count = 0
    for samples, sample_rate in blocks:
        channel_count = channel_count or samples.shape[1]
        if samples.shape[1] != channel_count:
            samples = np.repeat(to_mono(samples)[:, None], channel_count, axis=1)
        yield samples, sample_rate


def _resample_blocks(blocks: Iterator[Block], target_rate: int) -> Generator[Floats]:
    for sample_rate, group in groupby(blocks, key=lambda block: block[1]):
        stream = (samples for samples, _ in group)
        if sample_rate == target_rate:
            yield from stream
            continue
        first = next(stream)
        resampler = soxr.ResampleStream(sample_rate, target_rate, math.prod(first.shape[1:]))
        for samples in chain([first], stream):
            yield resampler.resample_chunk(np.ascontiguousarray(samples))
        yield resampler.resample_chunk(np.empty((0, *first.shape[1:]), np.float32), last=True)
