"""Whisper's log-mel spectrogram."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from emocnn.audio import SAMPLE_RATE
from emocnn.utils.tensors import Floats, Ints

WINDOW_LENGTH, HOP_LENGTH = 400, 160
WINDOW = np.hanning(WINDOW_LENGTH + 1)[:-1].astype(np.float32)

_RANGE_BELS, BELS_PER_UNIT = 8, 4
# The distance from a scaled spectrogram's maximum to its floor.
DYNAMIC_RANGE = _RANGE_BELS / BELS_PER_UNIT


def compute_log_mel(signal: Floats, band_count: int) -> Floats:
    """Return the (frames, ``band_count``) spectrogram of a 16 kHz signal, with a hop of 10 ms."""
    padded = np.pad(signal, WINDOW_LENGTH // 2, mode="reflect")
    frames = sliding_window_view(padded, WINDOW_LENGTH)[::HOP_LENGTH][:-1]
    power = np.square(np.abs(np.fft.rfft(frames * WINDOW)))
    # Sums over each filter's nonzero bins: a matrix product would start BLAS's threads too.
    bins, gains, starts = _build_sparse_filters(band_count)
    bels = np.log10(np.maximum(np.add.reduceat(power.T[bins] * gains, starts), 1e-10))
    scaled: Floats = (np.maximum(bels, bels.max() - _RANGE_BELS) + 4) / BELS_PER_UNIT
    return np.ascontiguousarray(scaled.T)


def build_mel_filters(band_count: int) -> Floats:
    """Return the (``band_count``, FFT bins) gains of the triangular filters.

    The filters have equal area on Slaney's scale: linear to 1 kHz, which is mel 15, then log.
    """
    log_step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2 / 1000) / log_step, band_count + 2)
    edges_hz = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(log_step * (mels - 15)))
    bins_hz = np.fft.rfftfreq(WINDOW_LENGTH, 1 / SAMPLE_RATE)
    filters = [
        np.interp(bins_hz, corners, [0, 2 / (corners[2] - corners[0]), 0])
        for corners in sliding_window_view(edges_hz, 3)
    ]
    return np.array(filters, dtype=np.float32)


@cache
def _build_sparse_filters(band_count: int) -> tuple[Ints, Floats, Ints]:
    """Return the FFT bins and nonzero gains of all filters, and each filter's first index."""
    gains = build_mel_filters(band_count)
    bands, bins = np.nonzero(gains)
    return bins, gains[bands, bins, None], np.searchsorted(bands, np.arange(band_count))
