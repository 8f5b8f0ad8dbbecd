"""``emocnn.train``: fit a model to labeled data and save its checkpoint."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from emocnn.api.data import DEFAULT_INPUT, LabeledData, load_labeled_data, validate_classes
from emocnn.api.setup import open_dataset, resolve_setup, validate_training_options
from emocnn.callbacks import CollectingObserver, Epoch, Observer, Skipped
from emocnn.checkpoint.discovery import CHECKPOINT_SUFFIX, MODELS_DIRECTORY, find_unused_path
from emocnn.checkpoint.format import write_checkpoint
from emocnn.config import ArchitectureName, DataConfig, RuntimeConfig, TrainingConfig
from emocnn.data import splits
from emocnn.data.loader import Inputs, iter_input_files, to_input_list
from emocnn.data.output_paths import validate_output
from emocnn.errors import UsageError
from emocnn.features.normalization import SpeakerNormalizer
from emocnn.features.scheduling import resolve_device
from emocnn.inference.model import Model
from emocnn.nets.heads import create_head
from emocnn.training.dataset import Dataset
from emocnn.utils.atomic_io import PathLike
from emocnn.utils.device import describe_device
from emocnn.utils.options import build_configs
from emocnn.utils.text import format_count, format_list


@dataclass(frozen=True, eq=False)
class Training:
    """The result of ``train``: the model, its path, its learning curve and the skipped clips."""

    model: Model
    path: Path
    curve: list[Epoch]
    skipped: list[Skipped]

    @property
    def validation_score(self) -> float:
        """The UAR for classification, or the mean CCC for regression."""
        return self.model.checkpoint.provenance.validation_score

    @property
    def validation_uar(self) -> float | None:
        """None for regression."""
        return self.model.checkpoint.head.get_uar(self.validation_score)


def train(
    data: Inputs | None = None,
    output: PathLike | None = None,
    *,
    arch: ArchitectureName | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Training:
    """Train a model on feature files, directories, manifests or arrays.

    On KeyboardInterrupt, the best epoch so far is saved as NAME.interrupted.safetensors.

    Args:
        data: One input or several; by default feats.npy.
        output: The checkpoint to write; by default the next unused name in ./models.
        arch: By default ``dcnn``, or ``attention`` for IS09 features without their audio.
        overwrite: Replace ``output`` even if it is not a checkpoint; never an input or audio.
        options: The fields of ``TrainingConfig``, ``DataConfig`` and ``RuntimeConfig``.

    Raises:
        UsageError: An option or a path is invalid.
        CorpusError: The data cannot be read, or is insufficient for training.
    """
    config, data_config, requested_runtime = build_configs(
        "train", options, TrainingConfig, DataConfig, RuntimeConfig
    )
    model_paths = validate_training_options(architectures := [arch] if arch else [], config)
    path = None if output is None else Path(output)
    if path and path.suffix.lower() != CHECKPOINT_SUFFIX:
        raise UsageError(f"{path} must end in {CHECKPOINT_SUFFIX}")
    inputs = to_input_list(DEFAULT_INPUT if data is None else data)
    observer = CollectingObserver(requested_runtime.observer)
    labeled = load_labeled_data(
        inputs, data_config, keep_rows=config.plain, for_training=True, observer=observer
    )
    validate_classes(labeled.clips)
    runtime = replace(resolve_device(requested_runtime), observer=observer)
    setup = resolve_setup(labeled, architectures, config, runtime)
    (recipe,) = setup.recipes
    default_path = MODELS_DIRECTORY / f"{recipe.architecture}{CHECKPOINT_SUFFIX}"
    protected = [*iter_input_files(inputs, data_config, labeled.clips), *model_paths]
    validate_output(path or find_unused_path(default_path), protected, "model", overwrite=overwrite)
    _report_test_overlap(labeled, observer)
    with open_dataset(labeled, setup, runtime) as dataset:
        # Importing torch takes seconds, so it is deferred until the arguments are validated.
        from emocnn.training.registry import create_trainer
        from emocnn.training.trainer import TrainingJob

        normalizer, base_name = None, setup.base_model_name
        if config.speaker_norm != "none":
            normalizer = SpeakerNormalizer.fit(config.speaker_norm, dataset.sample_rows())
            dataset = dataset.normalize_speakers(normalizer)
        head = create_head(dataset.clips)
        job = TrainingJob(recipe, head, config.seed, setup.base_checkpoint, runtime)
        trainer = create_trainer(dataset, job)
        validation = _describe_validation(dataset, trainer.split)
        observer.note(f"Training on {describe_device(runtime.device)}; {validation}")
        _report_confounds(dataset, observer)
        try:
            checkpoint = trainer.build_checkpoint(trainer.fit(), normalizer, base_name)
            write_checkpoint(checkpoint, path := path or find_unused_path(default_path))
        except KeyboardInterrupt:
            if best := trainer.best_result:
                suffix = f".interrupted{CHECKPOINT_SUFFIX}"
                path = find_unused_path((path or default_path).with_suffix(suffix))
                partial = trainer.build_checkpoint(best, normalizer, base_name, is_interrupted=True)
                write_checkpoint(partial, path)
                observer.note(f"Saved the best so far, epoch {best.epoch.number}: {path}")
            raise
    model = Model(checkpoint, path, requested_runtime)
    return Training(model, path, trainer.curve, observer.skipped_clips)


def _report_test_overlap(data: LabeledData, observer: Observer) -> None:
    clips = [*data.clips, *data.withheld_clips]
    partitions = ["test" if clip.split == "test" else "train" for clip in clips]
    if overlap := splits.describe_overlap(clips, partitions):
        observer.note(
            f"Warning: the test split shares {overlap} with the training data, so test metrics "
            "will overstate accuracy on new speakers"
        )


def _describe_validation(dataset: Dataset, split: splits.Split) -> str:
    clips, speakers = dataset.clips, dataset.subset(split.test).speakers
    prefix = f"validating on {format_count(len(split.test), 'clip')}"
    if split.name == "speakers":
        count = format_count(len(speakers), "held-out speaker")
        return f"{prefix} of {count} ({format_list(speakers)})"
    if split.name == "dev":
        overlap = splits.describe_overlap(clips, [clip.split or "train" for clip in clips])
        return f"{prefix} marked dev" + (f", which share {overlap} with train" if overlap else "")
    leakage = "which will overstate accuracy on new speakers"
    if split.name == "heard":
        return f"{prefix} of speaker IDs that the --init model was trained on, {leakage}"
    cause = "there is one speaker" if len(dataset.speakers) == 1 else "speakers are unknown"
    if splits.has_multiple_speakers(clips):
        cause = "no speaker can be held out"
    remedy = "name speakers in a manifest or pattern"
    return f"{cause}, so {prefix} drawn at random, {leakage}; {remedy}"


def _report_confounds(dataset: Dataset, observer: Observer) -> None:
    clips = dataset.clips
    if splits.has_multiple_speakers(clips) and (names := splits.find_single_speaker_classes(clips)):
        observer.note(
            f"Only one speaker has {format_list(names)}, so speaker and class are confounded; "
            "add speakers, or choose other classes with --classes"
        )
    elif confound := splits.describe_confound(clips):
        observer.note(confound)
