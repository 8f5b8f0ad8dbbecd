"""Clip hashes, and the removal of test clips' duplicates from a training set."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from emocnn.callbacks import Observer
from emocnn.data import deduplication
from emocnn.data.deduplication import Fingerprint, build_hashes, compute_fingerprint
from emocnn.data.types import Clip
from emocnn.errors import CorpusError
from emocnn.features.base import FeatureSet
from emocnn.features.extraction import FeatureExtractor, pool_features
from emocnn.features.reader import map_clips
from emocnn.training.dataset import Dataset
from emocnn.utils.tensors import Floats, Ints
from emocnn.utils.text import format_count, format_list

_MAX_LISTED_CLIPS = 10


def hash_signal(
    clip: Clip, signal: Floats, row: Floats | None = None, feature_set: FeatureSet | None = None
) -> Ints:
    """Return one clip's hashes. ``feature_set`` computes a feature row to replace ``row``."""
    fingerprint, computed_row = _analyze_signal(clip, signal, feature_set)
    return build_hashes(fingerprint, row if computed_row is None else computed_row)


def _analyze_signal(
    clip: Clip, signal: Floats, feature_set: FeatureSet | None
) -> tuple[Fingerprint, Floats | None]:
    extractor = FeatureExtractor(feature_set, feature_set.file_chunker) if feature_set else None
    chunks = extractor([signal], with_frames=False)[0] if extractor else None
    return compute_fingerprint(clip.file, signal), pool_features(chunks) if chunks else None


def compute_hashes(
    clips: Sequence[Clip],
    jobs: int | None,
    *,
    rows: Sequence[Floats | None] | None = None,
    has_audio: bool = True,
    feature_set: FeatureSet | None = None,
) -> Ints:
    """Return (clips, ``HASH_COUNT``) hashes, zero for a clip without readable audio or a row."""
    analyze = partial(_analyze_signal, feature_set=feature_set)
    results = {id(c): r for c, r in map_clips(clips if has_audio else [], analyze, jobs=jobs)}
    hashes = np.zeros((len(clips), deduplication.HASH_COUNT), np.int64)
    for index, clip in enumerate(clips):
        fingerprint, row = results.get(id(clip), (None, None))
        row = rows[index] if row is None and rows is not None else row
        hashes[index] = build_hashes(fingerprint, row)
    return hashes


def drop_test_duplicates(dataset: Dataset, withheld_hashes: Ints, observer: Observer) -> Dataset:
    """Drop train and dev clips that duplicate a test clip in ``dataset`` or ``withheld_hashes``."""
    is_test = np.array([clip.split == "test" for clip in dataset.clips])
    test_hashes = np.concatenate([dataset.hashes[is_test], withheld_hashes])
    candidates = np.flatnonzero(~is_test)
    dropped = candidates[deduplication.find_duplicates(dataset.hashes[candidates], test_hashes)]
    if not len(dropped):
        return dataset
    names = format_list((dataset.clips[index].name for index in dropped), _MAX_LISTED_CLIPS)
    if len(dropped) == len(candidates):
        raise CorpusError(f"every training clip is a duplicate of a test clip: {names}")
    observer.note(f"Excluding {format_count(len(dropped), 'duplicate')} of test clips: {names}")
    return dataset.subset(np.setdiff1d(np.arange(len(dataset)), dropped))
