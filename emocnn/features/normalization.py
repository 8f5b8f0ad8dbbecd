"""Speaker normalization: maps each speaker's features to the pooled training distribution."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from emocnn.data.types import Clip
from emocnn.errors import CorpusError
from emocnn.utils.tensors import Floats
from emocnn.utils.text import format_list

MIN_CLIPS_PER_SPEAKER = 10
_QUANTILES = np.linspace(0, 1, 65)


@dataclass(frozen=True, eq=False)
class SpeakerNormalizer:
    """``standard`` matches the mean and standard deviation, and ``histogram`` all quantiles."""

    method: str
    reference: Floats  # (statistics, columns) of the pooled training speakers.

    @classmethod
    def fit(cls, method: str, rows: np.ndarray) -> SpeakerNormalizer:
        return cls(method, _compute_statistics(method, rows))

    def fit_speaker(self, speaker_rows: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Return the transform for one speaker, estimated from their (rows, columns) features."""
        source, target = _compute_statistics(self.method, speaker_rows), self.reference

        def standardize_rows(rows: np.ndarray) -> np.ndarray:
            gain = target[1] / np.where(source[1] > 0, source[1], np.inf)
            return np.asarray((rows - source[0]) * gain + target[0], dtype=rows.dtype)

        def match_quantiles(rows: np.ndarray) -> np.ndarray:
            mapped = [np.interp(*column) for column in zip(rows.T, source.T, target.T, strict=True)]
            return np.array(mapped, dtype=rows.dtype).T

        return standardize_rows if self.method == "standard" else match_quantiles


def validate_speakers(clips: Sequence[Clip]) -> None:
    """Raise ``CorpusError`` if a clip has no speaker, or a speaker has too few clips."""
    counts = Counter(clip.speaker for clip in clips)
    if None in counts:
        raise CorpusError(
            "speaker normalization needs every clip's speaker; pass a manifest with a speaker "
            "column or a --pattern (or --one-speaker, to predict one speaker's clips)"
        )
    if rare := [f"speaker {name}" for name in counts if counts[name] < MIN_CLIPS_PER_SPEAKER]:
        raise CorpusError(
            f"speaker normalization needs {MIN_CLIPS_PER_SPEAKER} clips of each speaker, "
            f"and there are fewer from {format_list(rare)}"
        )


def _compute_statistics(method: str, rows: np.ndarray) -> Floats:
    rows = rows.astype(np.float32)
    if method == "standard":
        return np.stack([rows.mean(axis=0), rows.std(axis=0)])
    return np.quantile(rows, _QUANTILES, axis=0).astype(np.float32)
