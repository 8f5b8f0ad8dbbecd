"""Paired cluster bootstrap of metrics that are functions of summed per-clip statistics.

An *estimate* has the shape (1 + RESAMPLE_COUNT, metrics): row 0 is computed from the clips
themselves, and each other row from one resample.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from emocnn.data.types import Clip
from emocnn.evaluation.results import Difference, Interval
from emocnn.nets.metrics import compute_nanmean
from emocnn.utils.tensors import Ints

RESAMPLE_COUNT = 2000

_MAX_CLUSTER_COUNT = 1000  # More recordings are merged into clusters, which preserves the variance.
_MAX_BATCH_DRAWS = 2**17


class ClusterBootstrap:
    """Resamples speakers or recordings, identically for every system.

    Args:
        strata: Arrays of clip indices. Each is resampled separately.
    """

    def __init__(self, clips: Sequence[Clip], strata: Sequence[Ints]) -> None:
        self._strata = [(rows, _assign_clusters([clips[row] for row in rows])) for rows in strata]

    def resample_sums(self, statistics: np.ndarray) -> np.ndarray:
        """Return the (strata, 1 + RESAMPLE_COUNT, ...) sums of (clips, ...) ``statistics``."""
        totals = []
        for seed, (rows, clusters) in enumerate(self._strata):
            sums = np.zeros((clusters.max() + 1, *statistics.shape[1:]))
            np.add.at(sums, clusters, statistics[rows])
            totals.append(np.concatenate([sums.sum(axis=0)[None], _resample(sums, seed)]))
        return np.array(totals)


def compute_interval(estimate: np.ndarray) -> Interval:
    """Return the 95% percentile interval of the mean of an estimate's metrics."""
    lower, upper = np.nanpercentile(compute_nanmean(estimate[1:]), [2.5, 97.5]).tolist()
    return lower, upper


def compute_differences(
    estimate: np.ndarray, others: Mapping[str, np.ndarray]
) -> dict[str, Difference]:
    """Return ``estimate`` minus each of ``others``, with the paired interval."""
    deltas = {title: estimate - other for title, other in others.items()}
    return {
        name: (compute_nanmean(d[0]).item(), *compute_interval(d)) for name, d in deltas.items()
    }


def _assign_clusters(clips: Sequence[Clip]) -> Ints:
    """Return a cluster index for each clip: its speaker's, else its recording's, or its own."""
    files, file_ids = np.unique([clip.file for clip in clips], return_inverse=True)
    clusters = (file_ids if len(files) > 1 else np.arange(len(clips))) % _MAX_CLUSTER_COUNT
    speakers, speaker_ids = np.unique([clip.speaker or "" for clip in clips], return_inverse=True)
    if len(speakers) > 1:
        clusters = np.where(speakers[speaker_ids] == "", len(speakers) + clusters, speaker_ids)
    return np.unique(clusters, return_inverse=True)[1]


def _resample(sums: np.ndarray, seed: int) -> np.ndarray:
    """Return the (RESAMPLE_COUNT, ...) totals of the (clusters, ...) ``sums``."""
    rng, size = np.random.default_rng(seed), len(sums)
    batch_count, totals = -(-RESAMPLE_COUNT * size // _MAX_BATCH_DRAWS), []
    for batch in np.array_split(np.arange(RESAMPLE_COUNT), min(batch_count, RESAMPLE_COUNT)):
        draws = rng.integers(size, size=(len(batch), size)) + size * np.arange(len(batch))[:, None]
        counts = np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape)
        totals.append(counts @ sums.reshape(size, -1))
    return np.concatenate(totals).reshape(-1, *sums.shape[1:])
