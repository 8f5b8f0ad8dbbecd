"""The recipes and the dataset of a training run, shared by ``train`` and ``evaluate``."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from os.path import isfile
from pathlib import Path

from emocnn.api.data import LabeledData, validate_classes
from emocnn.audio.chunking import Chunker, SpeechChunker
from emocnn.callbacks import Observer
from emocnn.checkpoint.discovery import find_checkpoint
from emocnn.checkpoint.format import Checkpoint
from emocnn.config import ArchitectureName, RuntimeConfig, TrainingConfig
from emocnn.data.deduplication import group_duplicates
from emocnn.errors import CorpusError, UsageError
from emocnn.features.base import FeatureSet
from emocnn.features.normalization import validate_speakers
from emocnn.features.registry import open_feature_set
from emocnn.inference.model import open_model
from emocnn.nets.registry import ARCHITECTURES
from emocnn.training.dataset import Dataset, FeatureSpec, create_temporary_directory
from emocnn.training.featurization import (
    Featurizer,
    build_dataset_from_audio,
    build_dataset_from_rows,
)
from emocnn.training.leakage import compute_hashes, drop_test_duplicates
from emocnn.training.recipes import VIEW_COUNTS, Recipe, get_recipe, validate_overrides
from emocnn.utils.options import validate_choice
from emocnn.utils.text import format_count, format_list


@dataclass(frozen=True)
class TrainingSetup:
    """The choices that follow from the config and the data. ``base_checkpoint`` is fine-tuned."""

    recipes: list[Recipe]
    feature_set: FeatureSet
    chunker: Chunker
    is_augmented: bool
    base_checkpoint: Checkpoint | None = None
    base_model_name: str | None = None


def validate_training_options(architectures: Sequence[str], config: TrainingConfig) -> list[Path]:
    """Validate the options that need no data. Return the path of ``config.init``, if it has one."""
    for name in architectures:
        validate_choice("architecture", name, ArchitectureName)
    validate_overrides(architectures, config)
    path = None if config.init is None else find_checkpoint(config.init)
    return [path] if path else []


def resolve_setup(
    data: LabeledData, architectures: Sequence[str], config: TrainingConfig, runtime: RuntimeConfig
) -> TrainingSetup:
    """Choose the features and a recipe for each of ``architectures``, or for the default one.

    Raises:
        UsageError: An option conflicts with the model given as ``config.init``.
        CorpusError: The options need audio or speakers that ``data`` lacks.
    """
    if config.speaker_norm != "none":
        validate_speakers(data.clips)
    if config.init is not None:
        return _resolve_fine_tuning(data, architectures, config, runtime)
    stored_name = data.feature_set_name
    feature_set = open_feature_set(config.features or stored_name, runtime, data.sample_rate)
    if not data.has_audio and feature_set.name != stored_name:
        raise _create_audio_error(data, f"the rows are {stored_name}, so {feature_set.name}")
    if not data.has_audio and not config.plain:
        runtime.observer.note(
            "The audio is missing, so the stored features are used without preprocessing or "
            "augmentation; the model will be sensitive to recording level and silence"
        )
    default_for_rows = "attention" if feature_set.family == "is09" else "linear"
    default = "dcnn" if data.has_audio else default_for_rows
    validate_overrides(architectures := architectures or [default], config)
    recipes = [get_recipe(name, feature_set, config) for name in architectures]
    if config.plain or not data.has_audio:
        return TrainingSetup(recipes, feature_set, feature_set.file_chunker, is_augmented=False)
    is_augmented = any(recipe.is_augmented for recipe in recipes)
    return TrainingSetup(recipes, feature_set, SpeechChunker(), is_augmented)


@contextmanager
def open_dataset(
    data: LabeledData, setup: TrainingSetup, runtime: RuntimeConfig, *, with_baselines: bool = False
) -> Iterator[Dataset]:
    """Yield the dataset without duplicates of test clips. Its files are deleted on exit.

    Args:
        with_baselines: Also compute the inputs of the baselines of ``evaluate``.
    """
    feature_set, chunker, jobs = setup.feature_set, setup.chunker, runtime.jobs
    kinds = {recipe.input_kind for recipe in setup.recipes}
    can_use_rows = kinds == {"values"} and feature_set.name == data.feature_set_name
    if data.has_audio and (setup.is_augmented or chunker != feature_set.file_chunker):
        can_use_rows = False
    if with_baselines:
        kinds.add("values")
    with create_temporary_directory() as directory:
        if data.rows and can_use_rows:
            spec = FeatureSpec.from_feature_set(feature_set, chunker)
            dataset = build_dataset_from_rows(data.clips, data.rows, spec, directory)
            if data.has_audio:  # The rows alone would not reveal a transcoded duplicate.
                hashes = compute_hashes(data.clips, jobs, rows=data.rows)
                dataset = replace(dataset, hashes=hashes, duplicate_groups=group_duplicates(hashes))
        elif data.has_audio:
            view_count = VIEW_COUNTS[feature_set.family] if setup.is_augmented else 1
            # A test clip without audio matches its duplicate only by the hash of the raw row.
            pairs = zip(data.withheld_clips, data.withheld_rows, strict=True)
            with_raw = with_baselines or any(r is not None and not isfile(c.file) for c, r in pairs)
            featurizer = Featurizer(feature_set, chunker, view_count, with_raw_baseline=with_raw)
            featurizer = replace(featurizer, keep_no_speech=data.keep_no_speech)
            dataset = build_dataset_from_audio(data.clips, featurizer, kinds, directory, runtime)
        else:
            raise _create_audio_error(data, "this network")
        _report_duplicates(dataset, runtime.observer)
        withheld_hashes = compute_hashes(
            data.withheld_clips, jobs, rows=data.withheld_rows, has_audio=data.has_audio
        )
        dataset = drop_test_duplicates(dataset, withheld_hashes, runtime.observer)
        validate_classes(dataset.clips)
        yield dataset


def _resolve_fine_tuning(
    data: LabeledData, architectures: Sequence[str], config: TrainingConfig, runtime: RuntimeConfig
) -> TrainingSetup:
    model = open_model(config.init, runtime)
    base = model.checkpoint
    feature_set = base.open_feature_set(runtime)
    for option, requested, required in (
        *(("--arch", name, base.architecture) for name in architectures),
        ("--features", config.features, base.feature_set_name),
        ("--speaker-norm", config.speaker_norm, getattr(base.speaker_normalizer, "method", "none")),
    ):
        if requested not in (None, required):
            raise UsageError(f"the --init model needs {option} {required}, not {requested}")
    accepts_rows = base.chunker == feature_set.file_chunker
    if config.plain and not accepts_rows:
        raise UsageError("the --init model needs preprocessed audio; omit --plain")
    if not data.has_audio and not (accepts_rows and data.feature_set_name == base.feature_set_name):
        raise _create_audio_error(data, "the --init model")
    recipe = get_recipe(base.architecture, feature_set, config)
    if recipe.solver:
        raise UsageError(f"{base.architecture} cannot be fine-tuned; train a new model instead")
    is_augmented = recipe.is_augmented and not config.plain and base.chunker.is_normalized
    return TrainingSetup([recipe], feature_set, base.chunker, is_augmented, base, model.name)


def _create_audio_error(data: LabeledData, subject: str) -> CorpusError:
    names = [name for name, spec in ARCHITECTURES.items() if spec.input_kind == "values"]
    return CorpusError(
        f"{subject} needs the audio, but {data.clips[0].file} does not exist; pass the audio, or "
        f"train on the stored features with one of {', '.join(names)}"
    )


def _report_duplicates(dataset: Dataset, observer: Observer) -> None:
    groups = defaultdict(list)
    for clip, group in zip(dataset.clips, dataset.duplicate_groups.tolist(), strict=True):
        groups[group].append(clip)
    duplicated = [clips for clips in groups.values() if len(clips) > 1]
    conflicting = [clips for clips in duplicated if len({clip.label for clip in clips}) > 1]
    for matches, template in (
        (duplicated, "Duplicate audio: {} under several names, such as {}; kept in one partition"),
        (conflicting, "Conflicting labels on the duplicates of {}, such as {}; correct them"),
    ):
        if matches:
            example = format_list((clip.name for clip in matches[0]), 2)
            observer.note(template.format(format_count(len(matches), "recording"), example))
