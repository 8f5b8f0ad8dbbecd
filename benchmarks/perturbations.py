"""Perturbations of a clip that should not change its emotion. The tests use them too."""

from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
import soxr

from emocnn import Model
from emocnn.audio import SAMPLE_RATE
from emocnn.utils.tensors import Floats

_FRAME_SAMPLES = 480  # 30 ms


def encode_audio(
    path: Path, signal: Floats, codec: str, rate: int = 48_000, **options: Any
) -> Path:
    """Write a 16 kHz signal with one of FFmpeg's encoders, at 64 kbit/s."""
    samples = soxr.resample(signal, SAMPLE_RATE, rate)[None]
    with av.open(str(path), "w", **options) as container:
        stream = container.add_stream(codec, rate=rate, layout="mono")
        stream.codec_context.bit_rate = 64_000
        frame = av.AudioFrame.from_ndarray(samples, format="flt", layout="mono")
        frame.rate, frame.pts, frame.time_base = rate, 0, Fraction(1, rate)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def insert_pauses(signal: Floats, rng: np.random.Generator) -> Floats:
    """Insert 2 s pauses at the quietest frames of the speech's second and third quarters.

    They are noise with the spectrum of the clip's quietest frame: digital silence is too easy.
    """
    frames = signal[: len(signal) // _FRAME_SAMPLES * _FRAME_SAMPLES].reshape(-1, _FRAME_SAMPLES)
    levels = frames.std(axis=1)
    loud_indices = np.flatnonzero(levels > levels.max() / 8)
    quarters = np.array_split(np.arange(loud_indices[0], loud_indices[-1] + 1), 4)[1:3]
    quiet_indices = np.array([part[levels[part].argmin()] for part in quarters if len(part)], int)
    first, *rest = np.split(signal, quiet_indices * _FRAME_SAMPLES + _FRAME_SAMPLES // 2)
    noise_frame = frames[levels.argmin()]
    kernel = (noise_frame - noise_frame.mean()) * np.hanning(_FRAME_SAMPLES)
    pause = np.convolve(rng.normal(size=2 * SAMPLE_RATE), kernel, "same")
    pause = noise_frame.mean() + pause * noise_frame.std() / (pause.std() + 1e-12)
    return np.concatenate([first, *(x for part in rest for x in (pause, part))], dtype=np.float32)


def add_filtered_noise(signal: Floats, rng: np.random.Generator, *, pole: float) -> Floats:
    """Add one-pole low-passed noise at 15 dB SNR. Training uses a different noise generator."""
    from scipy.signal import lfilter

    noise = lfilter([1], [1, -pole], rng.standard_normal(len(signal)))
    return (signal + noise * signal.std() / noise.std() * 10 ** (-15 / 20)).astype(np.float32)


def simulate_alaw_line(signal: Floats) -> Floats:
    """Simulate a telephone with filters and a companding law that training does not use."""
    from scipy.signal import butter, resample_poly, sosfilt

    band = butter(4, (300, 3400), "bandpass", fs=SAMPLE_RATE, output="sos")
    samples = resample_poly(sosfilt(band, signal), 1, 2)
    samples /= np.abs(samples).max() + 1e-12
    step = 2.0 ** (np.floor(np.log2(np.maximum(np.abs(samples), 2**-7))) - 4)
    return resample_poly(np.round(samples / step) * step, 2, 1).astype(np.float32)


def predict_timeline_labels(model: Model, clips: list[Floats], **options: Any) -> np.ndarray:
    """Join ``clips`` with 1 s pauses, and return the label of each one's longest utterance."""
    padded = [np.pad(clip, (0, SAMPLE_RATE)) for clip in clips]
    ends = np.cumsum([len(clip) for clip in padded]) / SAMPLE_RATE
    utterances = model.predict(np.concatenate(padded), SAMPLE_RATE, timeline=True, **options)
    labels = np.full(len(clips), None)
    for utterance in sorted(utterances, key=lambda row: row.end - row.start):
        labels[np.searchsorted(ends, (utterance.start + utterance.end) / 2)] = utterance.label
    return labels
