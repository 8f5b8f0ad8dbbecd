"""The parts of the built-in models' recipe that need no corpus."""

from types import SimpleNamespace

import numpy as np
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from emocnn.data.types import Clip
from models.data import CLASSES
from models.discriminant import DiscriminantSettings, fit_discriminant


def test_unregularized_discriminant_matches_scikit_learn():
    rng, labels = np.random.default_rng(0), np.arange(6000) % 6
    speakers = np.arange(6000) // 600
    rows = sum(rng.normal(size=(6000, 8))[x] for x in (labels, 10 + speakers, slice(None)))
    acted = SimpleNamespace(
        clips=[
            Clip.from_file("", label=CLASSES[y], speaker=str(s))
            for y, s in zip(labels, speakers, strict=True)
        ],
        example_counts=np.ones(6000, int),
        compute_clip_weights=lambda head: np.ones(6000),
    )
    ordinary_rows = torch.from_numpy(rng.normal(1, 2, (50, 8)))
    probe = fit_discriminant(
        acted, torch.from_numpy(rows), ordinary_rows, DiscriminantSettings(0, 0)
    )
    actual = torch.nn.functional.linear(torch.from_numpy(rows), **probe).softmax(1)
    expected = LinearDiscriminantAnalysis().fit(rows, labels).predict_proba(rows)
    np.testing.assert_allclose(actual, expected, atol=2e-3)
