"""Loading of labeled data for ``train`` and ``evaluate``."""

import numpy as np

from emocnn.api.data import load_labeled_data
from emocnn.config import DataConfig
from tests.evaluation.synthetic_data import generate_rows, write_feature_file


def test_rows_stay_aligned_with_clips_through_every_filter():
    rows = generate_rows()[:16]
    rows[[5, 13], 0] = np.nan
    labels = ["a", "", "a", "c", "a", "b", "b", "b"]
    splits = ["", "train", "test", "train", "train", "train", "dev", "train"]
    paths = [
        write_feature_file(stem, half, label=labels, split=splits)
        for stem, half in zip("xy", np.split(rows, 2), strict=True)
    ]
    data = load_labeled_data(paths, DataConfig(classes=["a", "b"]), for_training=True)
    assert [clip.file for clip in data.clips] == [f"{s}{i}.wav" for s in "xy" for i in (4, 6, 7)]
    assert np.array_equal(data.rows, rows[[4, 6, 7, 12, 14, 15]])
    assert [clip.file for clip in data.withheld_clips] == ["x2.wav", "y2.wav"]
    assert np.array_equal(data.withheld_rows, rows[[2, 10]])
