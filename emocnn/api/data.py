"""Loading of the inputs of ``train`` and ``evaluate`` as clips with targets."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from emocnn.api import feature_files
from emocnn.api.feature_files import FeatureFile
from emocnn.audio import SAMPLE_RATE
from emocnn.audio.decode import MAX_SAMPLE_RATE, MIN_SAMPLE_RATE
from emocnn.callbacks import NULL_OBSERVER, Observer, Skipped
from emocnn.checkpoint.migrations import FORMAT_1_SUFFIX
from emocnn.config import DataConfig
from emocnn.data import labels, loader
from emocnn.data.cells import normalize_name
from emocnn.data.columns import TableConfig
from emocnn.data.embedded_audio import find_storage_file
from emocnn.data.feature_io import is_feature_file
from emocnn.data.manifest import read_manifest
from emocnn.data.splits import exclude_test_clips
from emocnn.data.types import Clip, get_clip_key
from emocnn.data.votes import assign_majority_labels, resolve_ties
from emocnn.errors import CorpusError, UsageError
from emocnn.utils.tensors import Floats
from emocnn.utils.text import format_count, format_list, natural_sort_key

DEFAULT_INPUT = "feats.npy"
MAX_CLASS_COUNT = 100

_NUMBER = re.compile(r"[+-]?(\d+|\d*[.,]\d+)")
_MIN_RATING_SCALE_STEPS = 5
_TARGET_HINT = "If they are ratings, train a regression model with --target COLUMN"

# Clips by their index in the inputs, which links a clip to its feature row through every filter.
type IndexedClips = dict[int, Clip]


@dataclass(frozen=True, eq=False)
class LabeledData:
    """The clips to train or evaluate on.

    Attributes:
        rows: The stored feature row of each clip, or None if features are computed from audio.
        feature_set_name: That of the feature files, or ``is09`` if there are none.
        has_audio: Whether the clips' audio exists. If not, ``rows`` is set.
        sample_rate: The rate in Hz that the rows were computed at, if there is no audio.
        withheld_clips: The test clips that are not in ``clips``, with or without targets. Their
            duplicates must not be trained on either. ``withheld_rows`` has their stored rows.
        invalid_clips: The clips that were skipped because their row is not finite.
        keep_no_speech: Whether a clip in which the VAD finds no speech gets features too.
    """

    clips: list[Clip]
    rows: list[Floats] | None
    feature_set_name: str
    has_audio: bool
    sample_rate: int
    withheld_clips: Sequence[Clip]
    withheld_rows: Sequence[Floats | None]
    invalid_clips: Sequence[Clip] = ()
    keep_no_speech: bool = False

    def select_clips(self, clips: IndexedClips) -> LabeledData:
        """Return a copy with ``clips``, whose keys are indices into ``self.clips``."""
        rows = self.rows and [self.rows[index] for index in clips]
        return replace(self, clips=list(clips.values()), rows=rows)

    def select_classes(self, names: Collection[str]) -> LabeledData:
        return self.select_clips(_select_classes(dict(enumerate(self.clips)), names))


def load_labeled_data(
    inputs: Sequence[loader.Input],
    config: DataConfig,
    *,
    keep_rows: bool = False,
    for_training: bool = False,
    observer: Observer = NULL_OBSERVER,
) -> LabeledData:
    """Load the labeled or rated clips of feature files, directories, manifests and arrays.

    Args:
        keep_rows: Keep stored rows even if their audio exists, where they equal recomputed ones.
        for_training: Move the clips of the test split to ``withheld_clips``.

    Raises:
        UsageError: An input does not exist, or the inputs have incompatible features.
        CorpusError: No clip has a target, or a feature file does not match its audio.
    """
    files, audio_inputs = [], []
    for value in inputs:
        if feature_files.is_feature_input(value, config):
            files.append(feature_files.load_feature_file(value, config, observer))
        else:
            audio_inputs.append(value)
    if missing := [p for p in loader.get_input_paths(audio_inputs) if not os.path.exists(p)]:
        raise UsageError(f"{missing[0]} does not exist")
    loaded = [clip for file in files for clip in file.clips]
    rows = dict(enumerate(row for file in files for row in file.rows))
    if audio_inputs:
        loaded += loader.load_clips(audio_inputs, config, observer=observer)
    if files:
        loaded = loader.apply_input_splits(loaded, inputs, config)
    loaded = labels.disambiguate_speakers(loaded, config, observer)
    clips = _normalize_labels(labels.map_labels(loaded, config, observer), observer)
    test_clips = {index: clip for index, clip in clips.items() if clip.split == "test"}
    if config.votes:
        clips = _select_voted_classes(clips, labels.get_vote_classes(config), observer)
    clips = _select_clips_with_targets(clips, inputs, config, observer)
    if for_training:
        indices = [index for index in clips if index not in test_clips]
        clips = dict(zip(indices, exclude_test_clips([*clips.values()], observer), strict=True))
    has_file = [bool(find_storage_file(c.file)) for index, c in clips.items() if index in rows]
    has_audio = 2 * sum(has_file) >= len(has_file)
    if len({file.feature_set_name for file in files}) > 1 or (audio_inputs and not has_audio):
        raise UsageError("these inputs cannot be mixed; pass audio, or files of one feature set")
    feature_set_name = files[0].feature_set_name if files else "is09"
    if has_audio:
        for file, end in zip(files, accumulate(len(f.clips) for f in files), strict=True):
            indices = [i for i in range(len(file.clips)) if end - len(file.clips) + i in clips]
            feature_files.validate_audio(file, indices, keep_rows=keep_rows)
        # Format 1 feature sets are recomputed as their current versions.
        feature_set_name = feature_set_name.removesuffix(FORMAT_1_SUFFIX)
    can_use_rows = not has_audio or (keep_rows and all(file.has_reusable_rows for file in files))
    invalid_clips = []
    if uses_rows := can_use_rows and clips.keys() <= rows.keys():
        for index in [index for index in clips if not np.isfinite(rows[index]).all()]:
            invalid_clips.append(clip := clips.pop(index))
            observer.skipped(Skipped(clip.name, "error", "the row has missing or infinite values"))
    retained = {get_clip_key(clip) for clip in clips.values() if clip.split == "test"}
    withheld = {i: clip for i, clip in test_clips.items() if get_clip_key(clip) not in retained}
    return LabeledData(
        list(clips.values()),
        [rows[index] for index in clips] if uses_rows else None,
        feature_set_name,
        has_audio,
        SAMPLE_RATE if has_audio else _resolve_sample_rate(files, config.sample_rate),
        list(withheld.values()),
        list(map(rows.get, withheld)),
        invalid_clips,
        config.keep_no_speech,
    )


def validate_classes(clips: Sequence[Clip]) -> None:
    """Raise CorpusError if there are too few or too many classes. Rated clips need none."""
    if not clips:
        raise CorpusError("none of the clips could be used")
    if any(clip.ratings for clip in clips):
        return
    names = sorted({clip.label or "" for clip in clips}, key=natural_sort_key)
    if len(names) < 2:
        raise CorpusError(f"every clip is labelled {names[0]}; a model needs at least two classes")
    if len(names) > min(MAX_CLASS_COUNT, len(clips) / 2):
        hint = f". {_TARGET_HINT}" if all(map(_NUMBER.fullmatch, names)) else ""
        raise CorpusError(
            f"there are {len(names):,} classes for {len(clips):,} clips ({format_list(names)}); "
            f"use at most {MAX_CLASS_COUNT} classes, each with several clips{hint}"
        )


def _select_classes(clips: IndexedClips, names: Collection[str]) -> IndexedClips:
    """Return the clips whose label is in ``names``, without their votes for other classes."""
    return {
        index: replace(c, votes=c.votes and {n: v for n, v in c.votes.items() if n in names})
        for index, c in clips.items()
        if c.label in names
    }


def _normalize_labels(clips: list[Clip], observer: Observer) -> IndexedClips:
    """Drop the clips with an empty split, which may be test clips; merge synonyms; break ties."""
    corpora = {clip.corpus for clip in clips if clip.split}
    indices = [i for i, clip in enumerate(clips) if clip.split or clip.corpus not in corpora]
    if dropped := [clip.name for clip in clips if not clip.split and clip.corpus in corpora]:
        count, names = format_count(len(dropped), "clip"), format_list(dropped, 2)
        observer.note(f"Excluding {count} with an empty split: {names}")
    clips = labels.merge_synonyms([clips[index] for index in indices])
    # A split may have been assigned after ties were first broken.
    return dict(zip(indices, resolve_ties(clips) if corpora else clips, strict=True))


def _select_voted_classes(
    clips: IndexedClips, classes: Sequence[str], observer: Observer
) -> IndexedClips:
    """Keep only the votes for ``classes``, and drop the clips with another majority class."""
    voted = sorted({name for clip in clips.values() for name in clip.votes or ()})
    requested = (normalize_name(name) or "" for name in classes)
    names = set(labels.match_classes(requested, voted).values())
    selected, dropped_labels = {}, []
    for index, clip in clips.items():
        votes = {name: count for name, count in (clip.votes or {}).items() if name in names}
        if not clip.votes or votes == clip.votes:
            selected[index] = clip
        elif max(votes.values(), default=0) < max(clip.votes.values()):
            dropped_labels.append(clip.label or "")
        else:
            selected[index] = replace(clip, votes=votes, label=None)
    if dropped_labels:
        observer.note(
            f"Excluding {format_count(len(dropped_labels), 'clip')} whose most-voted class is not "
            f"in --votes: {format_list(sorted(set(dropped_labels)))}"
        )
    return dict(zip(selected, assign_majority_labels(list(selected.values())), strict=True))


def _select_clips_with_targets(
    clips: IndexedClips, inputs: Sequence[loader.Input], config: DataConfig, observer: Observer
) -> IndexedClips:
    selected = {i: c for i, c in clips.items() if (c.ratings if config.targets else c.label)}
    for target in config.targets:
        if not any(target in (clip.ratings or ()) for clip in selected.values()):
            raise CorpusError(f"no clip has a rating for {target}; --target needs a manifest")
    if config.votes and not any(clip.votes for clip in selected.values()):
        raise CorpusError("no clip has a vote; --votes needs a manifest")
    if not selected:
        for path in loader.iter_manifest_paths(inputs, config):
            if not is_feature_file(path):  # Raises an error that lists the manifest's columns.
                read_manifest(path, TableConfig.from_data_config(config), required_field="label")
        raise CorpusError(
            "no clip has a label; pass --labels MANIFEST, --pattern or --corpus, or put the audio "
            "in one directory for each class. For ratings, pass --target"
        )
    if len(selected) < len(clips):
        count = format_count(len(clips) - len(selected), "clip")
        observer.note(f"Excluding {count} without a {'rating' if config.targets else 'label'}")
    names = sorted({clip.label or "" for clip in selected.values()}, key=natural_sort_key)
    if not config.targets and all(map(_NUMBER.fullmatch, names)):
        has_fractions = not all(name.lstrip("+-").isdecimal() for name in names)
        if has_fractions or len(names) >= _MIN_RATING_SCALE_STEPS:
            observer.note(
                f"The labels are numbers ({format_list(names)}), and are treated as "
                f"{len(names):,} unordered classes. {_TARGET_HINT}"
            )
    if not config.classes:
        return selected
    classes = labels.resolve_classes(config.classes, list(selected.values()))
    return _select_classes(selected, {name for matches in classes.values() for name in matches})


def _resolve_sample_rate(files: Sequence[FeatureFile], sample_rate: float | None) -> int:
    """Return the rate that the rows were computed at, which only the user knows for other tools."""
    external = [file for file in files if not file.is_from_emocnn]
    if not external:
        return SAMPLE_RATE
    if sample_rate is None:
        raise UsageError(
            f"{external[0].path} was computed at the sample rate of its audio, which is missing; "
            "pass that rate, as in --sample-rate 16000"
        )
    if sample_rate % 1 or not MIN_SAMPLE_RATE <= sample_rate <= MAX_SAMPLE_RATE:
        limits = f"{MIN_SAMPLE_RATE:,} to {MAX_SAMPLE_RATE:,}"
        raise UsageError(f"--sample-rate is in hertz, from {limits}, not {sample_rate}")
    if sample_rate != SAMPLE_RATE and len(external) < len(files):
        raise UsageError(f"features at {sample_rate:,} Hz cannot be mixed with emocnn's at 16 kHz")
    return int(sample_rate)
