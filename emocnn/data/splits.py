"""Validation splits and cross-validation folds without speaker or recording leakage.

A corpus's fixed split is used as given, and any overlap between its partitions is reported.
"""

import os
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from emocnn.callbacks import Observer
from emocnn.config import DataConfig
from emocnn.data.deduplication import label_connected_components
from emocnn.data.fixed_splits import get_test_set
from emocnn.data.types import Clip, get_corpus_names, get_protocols
from emocnn.errors import CorpusError
from emocnn.utils.tensors import Ints, Mask
from emocnn.utils.text import format_count, format_list, natural_sort_key

_VALIDATION_FRACTION = 0.15
_MAX_VALIDATION_CLIPS = 1000
_LEAKAGE_REMEDY = "or accept the leakage with --allow-shared-speakers"


@dataclass(frozen=True, eq=False)
class Split:
    """The indices of the training clips and of the held-out clips."""

    name: str
    train: Ints
    test: Ints


def has_multiple_speakers(clips: Sequence[Clip]) -> bool:
    return len({clip.speaker for clip in clips} - {None}) > 1


def find_single_speaker_classes(clips: Sequence[Clip]) -> list[str]:
    """Return the sorted labels of the classes whose clips all have the same speaker."""
    speakers = _group_values(_get_labels(clips), [clip.speaker for clip in clips])
    return sorted(label for label, names in speakers.items() if len(set(names)) == 1)


def describe_confound(clips: Sequence[Clip]) -> str | None:
    """Return a warning if most speakers or most recordings have a single class, or else None."""
    if len(set(_get_labels(clips))) < 2:
        return None
    labeled_clips = [clip for clip in clips if clip.label]
    for noun, keys in _get_group_keys(labeled_clips).items():
        labels = _group_values(keys, [clip.label for clip in labeled_clips])
        groups = [group for group in labels.values() if len(group) > 1]
        uniform_sizes = [len(group) for group in groups if len(set(group)) == 1]
        if 2 * len(uniform_sizes) > len(groups) and 2 * sum(map(len, groups)) > len(clips):
            return (
                f"Of {format_count(len(groups), noun)} with several clips, {len(uniform_sizes):,} "
                f"have one class only ({sum(uniform_sizes) / len(clips):.0%} of all clips), so the "
                "metrics may reflect the speaker or the channel rather than the emotion"
            )
    return None


def describe_overlap(clips: Sequence[Clip], partitions: Sequence[str]) -> str | None:
    """Describe the speakers and recordings in several partitions, as in "2 speakers (03, 08)"."""
    descriptions = []
    for noun, keys in _get_group_keys(clips).items():
        if overlap := _find_overlap(keys, partitions):
            names = [os.path.basename(key) if noun == "recording" else key for key in overlap]
            descriptions.append(f"{format_count(len(overlap), noun)} ({format_list(names)})")
    return " and ".join(descriptions) or None


def exclude_test_clips(clips: Sequence[Clip], observer: Observer) -> list[Clip]:
    """Return the clips outside the test split. Raise ``CorpusError`` if there are none."""
    remaining = [clip for clip in clips if clip.split != "test"]
    if not remaining:
        raise CorpusError("every clip is marked test in the split column; mark some as train")
    if test_count := len(clips) - len(remaining):
        observer.note(f"Excluding {format_count(test_count, 'clip')} marked test")
    return remaining


def make_validation_split(clips: Sequence[Clip], duplicate_groups: Ints, seed: int) -> Split:
    """Hold out the dev clips, or else about 15% of the clips. Test clips are in neither set.

    The result is named after what was held out: "dev", "speakers" or "clips" (whole recordings).
    ``duplicate_groups`` has each clip's group index, from ``group_duplicates``.
    """
    labels, recordings = _get_labels(clips), _get_recordings(clips)
    label_ids = _encode_names(labels)
    is_usable = np.array([clip.split != "test" for clip in clips])
    is_dev = np.array([clip.split == "dev" for clip in clips])
    if is_dev.any() and (is_usable & ~is_dev).any():
        split = _build_split("dev", is_dev, duplicate_groups, is_usable)
        if missing := _find_untrained_classes(labels, split):
            raise CorpusError(f"{format_list(missing)} is in dev rows only; add it to train rows")
        return split
    if has_multiple_speakers(clips):
        # A clip without a speaker could belong to any speaker, so it is in neither set.
        has_speaker = is_usable & np.array([bool(clip.speaker) for clip in clips])
        groups = _group_by_shared_keys([clip.speaker for clip in clips], recordings)
        is_held_out = _hold_out_groups(groups, label_ids, has_speaker, seed)
        split = _build_split("speakers", is_held_out, duplicate_groups, has_speaker)
        if is_held_out.any() and set(label_ids[split.train]) == set(label_ids[is_usable]):
            return split
    groups = _group_by_shared_keys(duplicate_groups.tolist(), recordings)
    is_held_out = _hold_out_groups(groups, label_ids, is_usable, seed)
    if not is_held_out.any():
        raise CorpusError(
            "there are too few distinct clips for a validation set; segments of one "
            "recording stay together, unless a split column marks some of them dev"
        )
    return _build_split("clips", is_held_out, duplicate_groups, is_usable)


def _hold_out_groups(groups: Ints, label_ids: Ints, is_usable: Mask, seed: int) -> Mask:
    """Select groups greedily to approach each class's target count, but never a whole class."""
    counts = np.zeros((groups.max() + 1, label_ids.max() + 1), dtype=np.int64)
    np.add.at(counts, (groups[is_usable], label_ids[is_usable]), 1)
    totals = counts.sum(axis=0)
    targets = totals * min(_VALIDATION_FRACTION, _MAX_VALIDATION_CLIPS / len(label_ids))
    current, selected_groups = np.zeros_like(totals), []
    for group in np.random.default_rng(seed).permutation(len(counts)):
        candidate = current + counts[group]
        is_closer = np.abs(candidate - targets).sum() < np.abs(current - targets).sum()
        has_new_class = ((current == 0) & (candidate > 0)).any()
        if (is_closer or has_new_class) and (candidate < totals)[candidate > 0].all():
            current = candidate
            selected_groups.append(group)
    return np.isin(groups, selected_groups) & is_usable


def get_evaluation_split(clips: Sequence[Clip]) -> str | None:
    """Return the fixed split to evaluate on: "test", else "dev", else None."""
    splits = {clip.split for clip in clips}
    return next((split for split in ("test", "dev") if split in splits), None)


def describe_corpus_protocol(clips: Sequence[Clip], config: DataConfig) -> str:
    """Return the prefix of a protocol: the standard corpora, and the options that alter classes."""
    clauses = list(dict.fromkeys(protocol.description for protocol in get_protocols(clips)))
    if config.classes:
        clauses.append(f"only the classes {', '.join(config.classes)}")
    if config.map_label:
        pairs = (f"{source}={target or ''}" for source, target in config.map_label.items())
        clauses.append(f"labels mapped as {', '.join(pairs)}")
    return "".join(f"{clause}; " for clause in clauses)


def assign_folds(
    clips: Sequence[Clip], *, fold_count: int | None, allow_shared_speakers: bool
) -> tuple[list[str], str]:
    """Return the fold that each clip is tested in ("" for none), and the protocol's description.

    Without ``fold_count``, a fixed split is the only fold. With it, test clips are excluded.
    """
    if fold_count is None and (split := get_evaluation_split(clips)):
        return _assign_fixed_folds(clips, split)
    remaining = [clip for clip in clips if clip.split != "test"]
    if not remaining:
        raise CorpusError("every clip is marked test; ignore that column with --column split=")
    folds, protocol = _assign_cross_validation_folds(remaining, fold_count, allow_shared_speakers)
    if len(remaining) < len(clips):
        fold_iterator = iter(folds)
        folds = ["" if clip.split == "test" else next(fold_iterator) for clip in clips]
        protocol += "; the test split is not used"
    return folds, protocol


def _assign_fixed_folds(clips: Sequence[Clip], split: str) -> tuple[list[str], str]:
    partitions = [split if clip.split == split else "" for clip in clips]
    folds = [get_test_set(clip) or name for clip, name in zip(clips, partitions, strict=True)]
    if all(folds):
        raise CorpusError(
            f"every clip is marked {split}, so the training set is empty; evaluate a trained "
            "model with --model, or ignore the split with --column split="
        )
    protocol = f"the fixed split, scored on {' and '.join(_sort_folds(folds))}"
    if overlap := describe_overlap(clips, partitions):
        return folds, f"{protocol}, which shares {overlap} with training"
    return folds, protocol + _describe_speaker_independence(clips)


def _assign_cross_validation_folds(
    clips: Sequence[Clip], fold_count: int | None, allow_shared_speakers: bool
) -> tuple[list[str], str]:
    speakers, recordings = [clip.speaker for clip in clips], _get_recordings(clips)
    folds, corpora = [clip.fold or "" for clip in clips], get_corpus_names(clips)
    if fold_count is None and len(corpora) > 1:
        folds, protocol = [corpora[clip.corpus] for clip in clips], "one corpus left out at a time"
    elif fold_count is None and any(folds):
        if not all(folds) or len(set(folds)) < 2:
            raise CorpusError(
                "the fold column needs a fold for every clip, and at least two folds; "
                "complete it, or generate folds with --folds N"
            )
        corpus_protocol = clips[0].protocol
        protocol = (corpus_protocol and corpus_protocol.fold_description) or "the manifest's folds"
    elif _has_all_speakers(clips) and (groups := _group_by_shared_keys(speakers, recordings)).any():
        folds = _generate_folds(clips, groups, fold_count)
        protocol = f"{len(set(folds)):,} folds by speaker"
    elif allow_shared_speakers:
        folds = _generate_folds(clips, _encode_names(recordings), fold_count)
        protocol = f"{len(set(folds)):,} random folds"
        protocol += " of whole recordings" * (len(set(recordings)) < len(clips))
    else:
        cause = "there is only one speaker"
        if unknown_count := sum(not speaker for speaker in speakers):
            cause = f"{unknown_count:,} clips have no speaker"
        elif has_multiple_speakers(clips):
            cause = "shared recordings connect all the speakers"
        raise CorpusError(
            f"{cause}, so folds would have speaker leakage; "
            f"give speakers in a manifest or with --pattern, {_LEAKAGE_REMEDY}"
        )
    if leaked := _find_overlap(speakers, folds):
        if allow_shared_speakers:
            return folds, f"{protocol}, which share speakers"
        speaker, *others = leaked
        cause = f"{speaker} occurs in folds {format_list(_sort_folds(leaked[speaker]))}"
        cause += f" (also in several folds: {format_list(others)})" if others else ""
        raise CorpusError(
            f"speaker leakage: {cause}; generate folds by speaker with --folds N, {_LEAKAGE_REMEDY}"
        )
    if overlap := describe_overlap(clips, folds):
        protocol += f", which share {overlap}"
    return folds, protocol + _describe_speaker_independence(clips)


def _has_all_speakers(clips: Sequence[Clip]) -> bool:
    return has_multiple_speakers(clips) and all(clip.speaker for clip in clips)


def _describe_speaker_independence(clips: Sequence[Clip]) -> str:
    if not has_multiple_speakers(clips):
        return "; speakers are unknown and may be shared"
    if unknown_count := sum(not clip.speaker for clip in clips):
        return f", no known speaker shared ({format_count(unknown_count, 'clip')} without one)"
    return ", no speaker shared"


def _generate_folds(clips: Sequence[Clip], groups: Ints, fold_count: int | None) -> list[str]:
    """Assign whole groups to folds, stratified by class where possible."""
    group_count = int(groups.max()) + 1
    if group_count < 2:
        raise CorpusError("all clips are of one recording; divide them with a split or fold column")
    fold_count = fold_count or (group_count if group_count <= 10 else 5)
    if not 2 <= fold_count <= group_count:
        raise CorpusError(
            f"--folds must be from 2 to {group_count} for these clips, not {fold_count}"
        )
    if fold_count == group_count:
        return [str(group + 1) for group in groups]
    from sklearn.model_selection import GroupKFold, StratifiedGroupKFold

    label_ids, splits = _encode_names(_get_labels(clips)), []
    if label_ids.any() and np.bincount(label_ids).max() >= fold_count:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # About small classes.
            splits = list(StratifiedGroupKFold(fold_count).split(label_ids, label_ids, groups))
    if not splits or not all(len(test) for _, test in splits):
        splits = list(GroupKFold(fold_count).split(label_ids, label_ids, groups))
    folds = np.zeros(len(clips), dtype=np.int64)
    for fold, (_, test) in enumerate(splits, start=1):
        folds[test] = fold
    return list(map(str, folds))


def make_fold_splits(
    clips: Sequence[Clip], folds: Sequence[str], duplicate_groups: Ints | None = None
) -> list[Split]:
    """Return a split for each fold of ``assign_folds``. Test clips are never in a training set.

    Raises:
        CorpusError: If a training set is empty, or lacks a class of its test set.
    """
    duplicate_groups = np.arange(len(clips)) if duplicate_groups is None else duplicate_groups
    is_usable, labels = np.array([clip.split != "test" for clip in clips]), _get_labels(clips)
    if all(clip.split == "test" for clip, fold in zip(clips, folds, strict=True) if fold):
        folds = [fold and "test" for fold in folds]  # One model is evaluated on every test set.
    if not any(folds):
        raise CorpusError("none of the clips in the test folds could be used")
    splits = [
        _build_split(name, np.array(folds) == name, duplicate_groups, is_usable)
        for name in _sort_folds(folds)
    ]
    for split in splits:
        if not len(split.train):
            raise CorpusError(f"the training set is empty when {split.name} is held out")
        if missing := _find_untrained_classes(labels, split):
            has_one_speaker = set(missing) <= set(find_single_speaker_classes(clips))
            cause = "has only one speaker" if has_one_speaker else f"is only in {split.name}"
            other_classes = ",".join(sorted(set(labels) - set(missing)))
            raise CorpusError(
                f"{format_list(missing)} {cause}, so it cannot be in both the training and the "
                f"test set; add speakers, or exclude it with --classes {other_classes}"
            )
    return splits


def _build_split(name: str, is_held_out: Mask, duplicate_groups: Ints, is_usable: Mask) -> Split:
    """Train on the usable clips that are neither held out nor duplicates of a held-out clip."""
    is_training = ~np.isin(duplicate_groups, duplicate_groups[is_held_out]) & is_usable
    return Split(name, np.flatnonzero(is_training), np.flatnonzero(is_held_out))


def _find_untrained_classes(labels: Sequence[str], split: Split) -> list[str]:
    return sorted({labels[i] for i in split.test} - {labels[i] for i in split.train})


def _sort_folds(folds: Iterable[str]) -> list[str]:
    return sorted(set(folds) - {""}, key=natural_sort_key)


def _get_labels(clips: Iterable[Clip]) -> list[str]:
    """Return the labels to stratify by. Clips with ratings all have the label ""."""
    return ["" if clip.ratings else clip.label or "" for clip in clips]


def _get_recordings(clips: Iterable[Clip]) -> list[str]:
    return [os.path.abspath(clip.file) for clip in clips]


def _get_group_keys(clips: Sequence[Clip]) -> dict[str, Sequence[str | None]]:
    return {"speaker": [clip.speaker for clip in clips], "recording": _get_recordings(clips)}


def _encode_names(names: Sequence[str]) -> Ints:
    return np.unique(names, return_inverse=True)[1].astype(np.int64)


def _group_by_shared_keys(*key_lists: Sequence[Hashable]) -> Ints:
    """Return a group index for each clip. Clips with an equal key in any list share a group."""
    edges = []
    for keys in key_lists:
        first: dict[Hashable, int] = {}
        edges += [(i, first.setdefault(key, i)) for i, key in enumerate(keys) if key is not None]
    return label_connected_components(len(key_lists[0]), edges)


def _group_values[T](keys: Iterable[str | None], values: Iterable[T]) -> dict[str, list[T]]:
    """Group ``values`` by their keys, skipping empty keys."""
    groups = defaultdict(list)
    for key, value in zip(keys, values, strict=True):
        if key:
            groups[key].append(value)
    return groups


def _find_overlap(keys: Iterable[str | None], partitions: Iterable[str]) -> dict[str, list[str]]:
    groups = _group_values(keys, partitions)
    return {key: names for key, names in groups.items() if len(set(names)) > 1}
