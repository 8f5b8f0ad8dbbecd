"""The built-in models' probe: a linear discriminant that ignores how ordinary speech varies."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from emocnn.training.dataset import Dataset
from models.data import HEAD, NEUTRAL_INDEX

_ALTERNATION_COUNT = 4


@dataclass(frozen=True)
class DiscriminantSettings:
    """The covariance is that within each speaker and class, plus the weighted terms here.

    Attributes:
        ridge: Added to the diagonal, in units of ordinary speech's variance.
        ordinary_weight: Of the covariance of ordinary speech.
        speaker_weight: Of the covariance between actors. Speaker enrollment removes most of that.
        logit_scale: The weight of its logits, beside the network's 1.
        neutral_bias: What the ordinary speech among the training clips adds to neutral's logit.
    """

    ridge: float
    ordinary_weight: float
    speaker_weight: float = 1.0
    logit_scale: float = 1.0
    neutral_bias: float = 0.0


def fit_discriminant(
    acted: Dataset,
    acted_rows: Tensor,
    ordinary_rows: Tensor,
    settings: DiscriminantSettings,
) -> dict[str, Tensor]:
    """Return a linear layer's ``weight`` and ``bias``. Rows are (examples, inputs)."""
    centre, scale = ordinary_rows.mean(0), ordinary_rows.std(0) + 1e-3
    ordinary_rows, rows = (ordinary_rows - centre) / scale, (acted_rows - centre) / scale
    weights = np.repeat(
        acted.compute_clip_weights(HEAD) / acted.example_counts, acted.example_counts
    )
    weights = torch.from_numpy(weights / weights.sum()).to(rows)[:, None]
    classes = _encode_one_hot([clip.label for clip in acted.clips], acted).to(rows)
    speakers = _encode_one_hot([clip.speaker for clip in acted.clips], acted).to(rows)
    # A two-way fit, since a corpus that lacks a class would otherwise pass for that class's effect.
    speaker_means = _average_groups(rows, speakers, weights)
    for _ in range(_ALTERNATION_COUNT):
        class_effects = _average_groups(rows - speakers @ speaker_means, classes, weights)
        speaker_means = _average_groups(rows - classes @ class_effects, speakers, weights)
    rows -= speakers @ speaker_means + classes @ class_effects
    covariance = (rows * weights).T @ rows
    speaker_covariance = speaker_means.T.cov(correction=0, aweights=(speakers.T @ weights)[:, 0])
    covariance += settings.speaker_weight * speaker_covariance
    covariance += ordinary_rows.T @ ordinary_rows * (settings.ordinary_weight / len(ordinary_rows))
    covariance.diagonal().add_(settings.ridge)
    means = class_effects + weights.T @ speakers @ speaker_means
    middle = means.mean(0)
    matrix = torch.linalg.solve(covariance, (means - middle).T).T * settings.logit_scale
    bias = -(matrix * (means + middle)).sum(1) / 2 - matrix / scale @ centre
    bias[NEUTRAL_INDEX] -= settings.neutral_bias
    return {"weight": matrix / scale, "bias": bias}


def _encode_one_hot(clip_values: Sequence[str | None], dataset: Dataset) -> Tensor:
    """Return (examples, distinct values), with the values in sorted order."""
    indices = np.unique(np.array(clip_values), return_inverse=True)[1]
    return torch.nn.functional.one_hot(torch.from_numpy(np.repeat(indices, dataset.example_counts)))


def _average_groups(rows: Tensor, groups: Tensor, weights: Tensor) -> Tensor:
    return (groups * weights).T @ rows / (groups.T @ weights)
