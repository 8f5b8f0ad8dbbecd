"""The delay, cost and memory of ``open_stream``: python -m benchmarks.streaming DATA"""

import argparse
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import psutil
import soxr

import emocnn
from emocnn.audio import SAMPLE_RATE
from emocnn.data.paths import find_audio_files
from emocnn.utils.tensors import Floats
from models.data import read_audio

CHUNK_SECONDS, PAUSE_SECONDS, SENTENCE_COUNT, STREAM_COUNT = 0.02, 2, 40, 50
MAX_MATCH_SECONDS = 0.75  # Between the end of a result and that of the reference's speech.
CONDITIONS = (  # The directory, sample rate and channel count.
    ("corpora/emodb", 16_000, 1),
    ("everyday/librispeech", 16_000, 1),
    ("everyday/commonvoice", 48_000, 1),
    ("everyday/commonvoice", 8_000, 1),
    ("corpora/emodb", 8_000, 2),
)


@dataclass(frozen=True, eq=False)
class Recording:
    """``speech_ends`` has the channel index and the time in seconds of each end of speech."""

    samples: Floats
    sample_rate: int
    speech_ends: list[tuple[int, float]]

    def iter_chunks(self) -> Iterator[Floats]:
        size = round(CHUNK_SECONDS * self.sample_rate)
        return (self.samples[start : start + size] for start in range(0, len(self.samples), size))


def join_sentences(directory: Path, sample_rate: int, channel_count: int = 1) -> Recording:
    """Alternate sentences between the channels, with crosstalk at -30 dB and noise at -40 dB.

    A sentence's speech ends with its last 10 ms within 30 dB of its peak.
    """
    rng, signals, ends, seconds = np.random.default_rng(0), [], [], 0.0
    files = rng.permutation(find_audio_files(directory))[:SENTENCE_COUNT]
    for file, channel in zip(files, cycle(range(channel_count))):
        signal = read_audio(file)
        levels = signal[: len(signal) // 160 * 160].reshape(-1, 160).std(axis=1)
        last_index = np.flatnonzero(levels > levels.max() * 10 ** (-30 / 20))[-1]
        ends.append((channel, seconds + (last_index + 1) / 100))
        signal = np.pad(0.05 * signal / signal.std(), (0, PAUSE_SECONDS * SAMPLE_RATE))
        gains = np.where(np.arange(channel_count) == channel, 1, 10 ** (-30 / 20))
        signals.append(np.outer(signal, gains))
        seconds += len(signal) / SAMPLE_RATE
    samples = np.concatenate(signals, dtype=np.float32)
    samples += rng.normal(0, 5e-4, samples.shape)
    return Recording(soxr.resample(samples, SAMPLE_RATE, sample_rate), sample_rate, ends)


def measure_delays(
    model: emocnn.Model, recording: Recording, clock: Callable[[], float]
) -> Iterator[tuple[float, float]]:
    """Yield the seconds from an end of speech to the end of the chunk, and the seconds of push."""
    stream, results = model.open_stream(recording.sample_rate), []
    for index, chunk in enumerate(recording.iter_chunks(), start=1):
        start = clock()
        results += [(item, index * CHUNK_SECONDS, clock() - start) for item in stream.push(chunk)]
    for channel, end in recording.speech_ends:
        channel_results = [r for r in results if r[0].speaker in (None, str(channel + 1))]
        match = min(channel_results, key=lambda result: abs(result[0].end - end), default=None)
        if match and abs(match[0].end - end) < MAX_MATCH_SECONDS:
            yield match[1] - end, match[2]


def report_delays(model: emocnn.Model, root: Path, clock: Callable[[], float]) -> Iterator[str]:
    for directory, sample_rate, channel_count in CONDITIONS:
        recording = join_sentences(root / directory, sample_rate, channel_count)
        start, seconds = time.process_time(), len(recording.samples) / sample_rate
        delays = np.array(list(measure_delays(model, recording, clock)))
        median, upper = np.quantile(delays.sum(axis=1), [0.5, 0.9])
        yield (
            f"{directory}, {sample_rate} Hz, {channel_count} channels: "
            f"median {median:.2f} s ({np.median(delays[:, 1]):.2f} s in push), "
            f"90th percentile {upper:.2f} s, "
            f"{len(delays)} of {SENTENCE_COUNT} ends matched, "
            f"{(time.process_time() - start) / seconds:.1%} of a core"
        )


def report_memory(model: emocnn.Model, root: Path, hours: float) -> Iterator[str]:
    recording, process = join_sentences(root / "corpora/emodb", SAMPLE_RATE), psutil.Process()
    stream = model.open_stream(SAMPLE_RATE)
    chunks = cycle(np.array_split(recording.samples, len(recording.samples) // SAMPLE_RATE))
    for step in range(1, 7):
        count = sum(len(stream.push(chunk)) for chunk in islice(chunks, round(600 * hours)))
        megabytes = process.memory_info().rss / 1e6
        yield f"{step * hours / 6:.2f} h: {megabytes:.0f} MB resident, {count} more results"
    streams = [model.open_stream(SAMPLE_RATE) for _ in range(STREAM_COUNT)]
    start = time.process_time()
    for chunk in islice(recording.iter_chunks(), round(10 / CHUNK_SECONDS)):
        for stream in streams:
            stream.push(chunk)
    core_count = (time.process_time() - start) / 10
    added_megabytes = process.memory_info().rss / 1e6 - megabytes
    yield f"{STREAM_COUNT} streams: {added_megabytes:.0f} MB more, {core_count:.2f} cores"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory with corpora/ and everyday/")
    parser.add_argument("--model", default="whisper")
    parser.add_argument("--hours", type=float, default=3, help="of the memory test; 0 skips it")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    arguments = parser.parse_args()
    model = emocnn.load(arguments.model, device="cpu")
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    for line in report_delays(model, arguments.data, clock):
        print(line, flush=True)
    for line in report_memory(model, arguments.data, arguments.hours) if arguments.hours else ():
        print(line, flush=True)


if __name__ == "__main__":
    main()
