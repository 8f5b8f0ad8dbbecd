"""Duplicate detection that is robust to gain, delay, resampling and lossy coding.

A clip's signature is the sign of its whitened autocorrelation at 256 lags from 50 to 370 ms. The
lags exceed a pitch period, so two takes of one sentence differ in half of the bits, like any two
recordings. A transcoded copy preserves the waveform, and therefore most of the bits.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import soxr

from emocnn.audio import SAMPLE_RATE
from emocnn.utils.tensors import Floats, Ints, Mask

_ANALYSIS_RATE_HZ = 4000
_BAND_HZ = (250, 1250)  # Low bit rates preserve the waveform best in this band.
_WHITENING_HZ = 300
_MAX_WHITENED_POWER = 4  # Limits the weight of tones that recordings share, such as mains hum.
_WORD_COUNT, _WORD_BITS = 8, 32
_BIT_COUNT = _WORD_COUNT * _WORD_BITS
_LAGS = 200 + 5 * np.arange(_BIT_COUNT)
_MAX_HAMMING_DISTANCE = 64  # Unrelated clips have a mean of 128 and a standard deviation of 8.5.
_BLOCK_SIZE = 1024

# A clip's row of hashes: samples, file name, feature row, and the signature words.
HASH_COUNT = 3 + _WORD_COUNT
CONTENT_INDEX, _NAME_INDEX, _FEATURE_ROW_INDEX, _WORD_SLICE = 0, 1, 2, slice(3, None)

# A checkpoint stores these hashes as a sorted set, so each value encodes its kind. A word is
# negative: sign bit, 28-bit clip ID, 3-bit word index, 32 signature bits.
_SIGN_BIT, _ID_SHIFT, _ID_MASK = np.int64(-(2**63)), 35, 2**28 - 1
# Unrelated clips can share a stem and a duration, so a name is compared only with the untagged
# names in checkpoints that have no signatures.
_NAME_TAG = 2**56


@dataclass(frozen=True, eq=False)
class Fingerprint:
    """The identity of a clip's audio.

    Attributes:
        content_hash: Of the samples.
        name_hash: Of the file's stem and duration, which a format conversion preserves.
        signature: ``_BIT_COUNT`` booleans, or None for a silent or very short clip.
    """

    content_hash: int
    name_hash: int
    signature: Mask | None


def build_hashes(fingerprint: Fingerprint | None, feature_row: Floats | None) -> Ints:
    """Return a clip's ``HASH_COUNT`` hashes. Those that it lacks repeat the content hash."""
    row_hash = 0 if feature_row is None else _compute_hash(feature_row.astype(np.float32).tobytes())
    hashes = np.full(HASH_COUNT, fingerprint.content_hash if fingerprint else row_hash, np.int64)
    hashes[_FEATURE_ROW_INDEX] = row_hash or hashes[CONTENT_INDEX]
    if fingerprint:
        hashes[_NAME_INDEX] = fingerprint.name_hash | _NAME_TAG
    if fingerprint and fingerprint.signature is not None:
        header = _SIGN_BIT | (fingerprint.content_hash & _ID_MASK) << _ID_SHIFT
        indices = np.arange(_WORD_COUNT) << _WORD_BITS
        hashes[_WORD_SLICE] = header | indices | np.packbits(fingerprint.signature).view("<u4")
    return hashes


def compute_fingerprint(file: str, signal: Floats) -> Fingerprint:
    """Return the fingerprint of ``signal``, the mono 16 kHz samples of a clip of ``file``."""
    stem = os.path.splitext(os.path.basename(file))[0]
    content_hash = _compute_hash(np.ascontiguousarray(signal).data)
    name_hash = _compute_hash(os.fsencode(f"{stem} {len(signal) // 160}"))
    return Fingerprint(content_hash, name_hash, _compute_signature(signal))


def _compute_signature(signal: Floats) -> Mask | None:
    from scipy import fft, ndimage

    samples = soxr.resample(signal, SAMPLE_RATE, _ANALYSIS_RATE_HZ)
    if np.count_nonzero(samples) <= _LAGS[-1]:
        return None
    fft_size = fft.next_fast_len(len(samples) + int(_LAGS[-1]), real=True)
    low, high, width = (hz * fft_size // _ANALYSIS_RATE_HZ for hz in (*_BAND_HZ, _WHITENING_HZ))
    power = np.square(np.abs(fft.rfft(samples, fft_size)), dtype=np.float64)
    envelope = ndimage.uniform_filter1d(power, width)[low:high]
    whitened = np.minimum(power[low:high] / np.maximum(envelope, 1e-30), _MAX_WHITENED_POWER)
    autocorrelation = fft.irfft(np.pad(whitened - whitened.mean(), (low, 0)), fft_size)
    return np.asarray(autocorrelation[_LAGS] > 0)


def group_duplicates(hashes: Ints) -> Ints:
    """Return a group index for each row of ``hashes`` (clips, HASH_COUNT); duplicates share one."""
    content_hashes = hashes[:, CONTENT_INDEX]
    _, first_rows, inverse = np.unique(content_hashes, return_index=True, return_inverse=True)
    edges = list(enumerate(first_rows[inverse].tolist()))
    indices = first_rows[hashes[first_rows, -1] < 0]
    words = hashes[indices, _WORD_SLICE]
    for left, right in _match_signatures(words, words, is_symmetric=True):
        edges += zip(indices[left].tolist(), indices[right].tolist(), strict=True)
    return label_connected_components(len(hashes), edges)


def find_duplicates(hashes: Ints, reference: Ints) -> Mask:
    """Return which rows of ``hashes`` are duplicates of a clip in ``reference``.

    Args:
        reference: The hashes of other clips, in any shape and order.
    """
    is_duplicate = find_exact_duplicates(hashes, reference)
    indices = np.flatnonzero((hashes[:, -1] < 0) & ~is_duplicate)
    words = hashes[indices, _WORD_SLICE]
    for left, _ in _match_signatures(words, _collect_signatures(reference)):
        is_duplicate[indices[left]] = True
    return is_duplicate


def find_exact_duplicates(hashes: Ints, reference: Ints) -> Mask:
    """Return which rows of ``hashes`` have a hash in ``reference``, ignoring signatures."""
    untagged_names = hashes[:, _NAME_INDEX] & ~_NAME_TAG
    exact = np.c_[hashes[:, [CONTENT_INDEX, _FEATURE_ROW_INDEX]], untagged_names]
    return np.asarray(np.isin(exact, reference[reference > 0]).any(axis=1))


def _collect_signatures(hashes: Ints) -> Ints:
    """Return (clips, ``_WORD_COUNT``) words, without the rare clips whose IDs collide."""
    words = np.unique(hashes[hashes < 0])
    _, inverse, counts = np.unique(words >> _ID_SHIFT, return_inverse=True, return_counts=True)
    return words[counts[inverse] == _WORD_COUNT].reshape(-1, _WORD_COUNT)


def _match_signatures(
    left: Ints, right: Ints, *, is_symmetric: bool = False
) -> Iterator[tuple[Ints, Ints]]:
    """Yield the row indices of the pairs within ``_MAX_HAMMING_DISTANCE``, block by block."""
    min_product = _BIT_COUNT - 2 * _MAX_HAMMING_DISTANCE
    for row in range(0, len(left), _BLOCK_SIZE):
        signs = _unpack_signs(left[row : row + _BLOCK_SIZE])
        for column in range(row if is_symmetric else 0, len(right), _BLOCK_SIZE):
            products = signs @ _unpack_signs(right[column : column + _BLOCK_SIZE]).T
            rows, columns = np.divmod(np.flatnonzero(products >= min_product), products.shape[1])
            yield row + rows, column + columns


def _unpack_signs(words: Ints) -> Floats:
    bits = np.unpackbits(words.astype("<u4", order="C").view(np.uint8), axis=1)
    return 2 * bits.astype(np.float32) - 1


def label_connected_components(node_count: int, edges: Iterable[tuple[int, int]]) -> Ints:
    """Return each node's component index. Components are ordered by their first node."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    left, right = np.array(list(edges), dtype=np.int64).reshape(-1, 2).T
    graph = coo_array((np.ones(len(left)), (left, right)), shape=(node_count, node_count))
    return np.asarray(connected_components(graph, directed=False)[1], dtype=np.int64)


def _compute_hash(content: bytes | memoryview) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:7])
