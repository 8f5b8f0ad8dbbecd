"""Whether a sentence that gets a label alone also gets one in the timeline of a long call."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, cycle

import numpy as np
import soxr
from scipy.signal import butter, lfilter, sosfilt

import emocnn
from benchmarks.everyday import load_non_speech
from emocnn.audio import SAMPLE_RATE
from emocnn.utils.tensors import Floats, Mask
from models.data import ACTED, DataRoot, read_audio

CALL_RATE = 8000
SENTENCES_PER_CORPUS, SENTENCES_PER_CALL = 400, 25

_TELEPHONE_BAND = butter(4, (300, 3400), "bandpass", fs=CALL_RATE, output="sos")
_CROSSTALK_GAIN = 10 ** (-30 / 20)


@dataclass(frozen=True)
class CallConfig:
    """
    Attributes:
        snr_db: The median sentence's level over the room noise. None is digital silence.
        max_pause_seconds: Pauses are log-uniform from 0.6 s to this.
    """

    snr_db: float | None
    max_pause_seconds: float
    channel_count: int = 1
    is_band_limited: bool = True


CALL_CONFIGS = (
    CallConfig(30, 10),
    CallConfig(None, 3, is_band_limited=False),
    CallConfig(20, 3),
    CallConfig(35, 2, channel_count=2),
    CallConfig(45, 10, is_band_limited=False),
    CallConfig(25, 1),
    CallConfig(None, 10),
    CallConfig(25, 5, channel_count=2, is_band_limited=False),
)


@dataclass(frozen=True, eq=False)
class Call:
    """
    Attributes:
        samples: (samples, channels), at ``CALL_RATE``.
        sentences: (sentences, 3): the start sample, stop sample and channel index of each.
    """

    samples: Floats
    sentences: np.ndarray

    def cut_sentences(self) -> list[Floats]:
        return [self.samples[start:stop, channel] for start, stop, channel in self.sentences]


def measure_timeline_recall(name: str, data_root: DataRoot) -> Iterator[str]:
    model = emocnn.load(name)
    for corpus in ACTED:
        # The segmenter's thresholds were tuned on the clips at even indices.
        clips, rng = data_root.load_clips(corpus)[1::2], np.random.default_rng(0)
        indices = rng.permutation(len(clips))[:SENTENCES_PER_CORPUS]
        signals = [read_audio(clips[index].file) for index in indices]
        labels = [label_sentences(model, call) for call in simulate_calls(signals, rng)]
        alone, in_timeline = np.concatenate(labels, axis=1)
        has_label: Mask = alone.astype(bool)
        yield (
            f"{corpus}: {in_timeline[has_label].astype(bool).mean():.1%} of {has_label.sum()} "
            f"sentences keep a label, {(alone == in_timeline)[has_label].mean():.1%} the same one"
        )
    yield from _measure_false_alarms(model, data_root)


def _measure_false_alarms(model: emocnn.Model, data_root: DataRoot) -> Iterator[str]:
    """Timeline rows in calls that are joined from clips without speech."""
    rng = np.random.default_rng(1)
    for title, signals in load_non_speech(data_root).items():
        labels = [label_sentences(model, call) for call in simulate_calls(signals, rng)]
        alone, in_timeline = np.concatenate(labels, axis=1).astype(bool).sum(axis=1)
        yield f"{title}: {in_timeline} of {len(signals)} get a row, and {alone} a label alone"


def label_sentences(model: emocnn.Model, call: Call) -> np.ndarray:
    """Return (2, sentences): each label alone, and that of the most overlapping timeline row."""
    rows = [row for row in model.predict(call.samples, CALL_RATE, timeline=True) if row.label]
    in_timeline = []
    for start, stop, channel in call.sentences:
        overlaps = [
            (min(row.end, stop / CALL_RATE) - max(row.start, start / CALL_RATE), row.label)
            for row in rows
            if row.speaker in (None, str(channel + 1))
        ]
        seconds, label = max(overlaps, default=(0, None))
        # A neighbouring row's margin may overlap by up to 0.25 s.
        in_timeline.append(label if seconds > 0.25 else None)
    alone = [result.label for result in model.predict(call.cut_sentences(), CALL_RATE)]
    return np.array([alone, in_timeline], dtype=object)


def simulate_calls(signals: Sequence[Floats], rng: np.random.Generator) -> Iterator[Call]:
    """``signals`` keep their recorded levels, so loud sentences follow quiet ones."""
    batches = batched(signals, SENTENCES_PER_CALL, strict=False)
    for batch, config in zip(batches, cycle(CALL_CONFIGS)):
        yield simulate_call(batch, config, rng)


def simulate_call(signals: Sequence[Floats], config: CallConfig, rng: np.random.Generator) -> Call:
    """Join ``signals`` with pauses and room noise, alternating channels, in 8-bit mu-law."""
    signals = [soxr.resample(signal - signal.mean(), SAMPLE_RATE, CALL_RATE) for signal in signals]
    pauses = np.exp(rng.uniform(*np.log([0.6, config.max_pause_seconds]), len(signals)))
    lengths = np.array([len(signal) for signal in signals])
    stops = np.cumsum(lengths + (pauses * CALL_RATE).astype(int))
    channels = np.arange(len(signals)) % config.channel_count
    sentences = np.column_stack([stops - lengths, stops, channels])
    samples = np.zeros((stops[-1] + CALL_RATE, config.channel_count))
    for signal, (start, stop, channel) in zip(signals, sentences, strict=True):
        samples[start:stop] += _CROSSTALK_GAIN * signal[:, None]
        samples[start:stop, channel] = signal
    if config.snr_db is not None:
        noise = lfilter([1], [1, -0.9], rng.standard_normal(samples.shape), axis=0)
        level = np.median([signal.std() for signal in signals])
        samples += noise * level / noise.std() * 10 ** (-config.snr_db / 20)
    if config.is_band_limited:
        samples = sosfilt(_TELEPHONE_BAND, samples, axis=0)
    return Call(_quantize_mu_law(samples / np.abs(samples).max()), sentences)


def _quantize_mu_law(samples: np.ndarray) -> Floats:
    codes = np.round(127 * np.log1p(255 * np.abs(samples)) / np.log(256))
    return np.asarray(np.sign(samples) * np.expm1(codes / 127 * np.log(256)) / 255, np.float32)
