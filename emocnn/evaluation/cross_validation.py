"""Cross-validation of networks and baselines. No test clip influences its fold's model."""

import os
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
from joblib import Parallel, delayed, parallel_config

from emocnn.audio.source import AudioSource
from emocnn.callbacks import NULL_OBSERVER, Epoch
from emocnn.checkpoint.format import Checkpoint
from emocnn.config import RuntimeConfig, SpeakerNorm, TrainingConfig
from emocnn.data.splits import Split, make_fold_splits
from emocnn.data.types import Clip
from emocnn.data.votes import resolve_ties
from emocnn.errors import CorpusError
from emocnn.evaluation.results import SystemOutputs
from emocnn.evaluation.scoring import SVM_NAME, reindex_columns
from emocnn.features.normalization import SpeakerNormalizer
from emocnn.features.registry import open_feature_set
from emocnn.nets.heads import create_head
from emocnn.nets.predictor import Predictor
from emocnn.training.dataset import Dataset
from emocnn.training.recipes import Recipe, get_recipe
from emocnn.training.registry import create_trainer
from emocnn.training.trainer import TrainingJob, compute_clip_logits
from emocnn.utils import parallel
from emocnn.utils.tensors import Floats
from emocnn.utils.text import format_list

_RAW_SVM_NAME = "raw svm"
_MAX_THREAD_COUNT = 8


@dataclass(frozen=True, eq=False)
class _SystemSpec:
    """A system to run on each fold. A seed of None runs ``base_checkpoint`` without training."""

    name: str
    recipe: Recipe
    seeds: Sequence[int | None]
    speaker_norm: SpeakerNorm
    base_checkpoint: Checkpoint | None = None
    is_baseline: bool = False


type _FoldTask = tuple[_SystemSpec, int | None, Split]
type _FoldResult = tuple[Floats, list[Epoch]]  # The test outputs, and the learning curve.


def cross_validate(
    dataset: Dataset,
    recipes: Sequence[Recipe],
    seeds: Sequence[int],
    speaker_norm: SpeakerNorm,
    base_checkpoint: Checkpoint | None,
    runtime: RuntimeConfig,
) -> list[SystemOutputs]:
    """Train and run each recipe, and then the baselines, on the folds of ``dataset.clips``.

    Args:
        dataset: Must include the inputs of the baselines.
        base_checkpoint: A model to fine-tune with the only recipe. It is also run without
            fine-tuning if it has an output for every name.
        runtime: Its device must be resolved, not ``auto``.

    Returns:
        Outputs with a row for each clip that has a fold, and ``get_output_names`` as columns.
    """
    folds = [clip.fold or "" for clip in dataset.clips]
    splits = make_fold_splits(dataset.clips, folds, dataset.duplicate_groups)
    names = get_output_names(dataset.clips)
    specs = [_SystemSpec(recipe.architecture, recipe, seeds, speaker_norm) for recipe in recipes]
    if base_checkpoint:
        fine_tuned = replace(specs[0], name="adapted", base_checkpoint=base_checkpoint)
        specs = [fine_tuned, replace(specs[0], name="from scratch")]
        head = base_checkpoint.head
        if head.target_name == create_head(dataset.clips).target_name and head.find_columns(names):
            specs.append(replace(fine_tuned, name="unadapted", seeds=[None]))
    requested = {(spec.name, spec.speaker_norm) for spec in specs}
    baselines = _create_baselines(dataset, seeds, speaker_norm)
    specs += [spec for spec in baselines if (spec.name, spec.speaker_norm) not in requested]
    tasks = [(spec, seed, split) for spec in specs for seed in spec.seeds for split in splits]
    results = iter(_run_tasks(dataset, names, tasks, runtime))
    order = np.argsort(np.concatenate([split.test for split in splits]))

    def collect_outputs(spec: _SystemSpec) -> SystemOutputs:
        runs = [{split.name: next(results) for split in splits} for _ in spec.seeds]
        is_fine_tuning = bool(spec.base_checkpoint)
        hyperparameters = spec.recipe.get_training_hyperparameters(is_fine_tuning=is_fine_tuning)
        return SystemOutputs(
            name=spec.name,
            architecture=spec.recipe.architecture,
            by_seed=[np.concatenate([rows for rows, _ in run.values()])[order] for run in runs],
            seeds=list(spec.seeds),
            hyperparameters=None if None in spec.seeds else hyperparameters,
            speaker_norm=spec.speaker_norm,
            is_baseline=spec.is_baseline,
            curves={fold: curve for fold, (_, curve) in runs[0].items() if curve},
        )

    return list(map(collect_outputs, specs))


def get_output_names(clips: Sequence[Clip]) -> tuple[str, ...]:
    """Return the class names, or the names of the ratings that occur in some fold."""
    return tuple(create_head(clips).select_rated_names([clip for clip in clips if clip.fold]))


def _create_baselines(
    dataset: Dataset, seeds: Sequence[int], speaker_norm: SpeakerNorm
) -> Iterator[_SystemSpec]:
    feature_set = open_feature_set(dataset.feature_spec.name, RuntimeConfig("cpu"))
    has_linear = feature_set.family == "embeddings" or any(clip.ratings for clip in dataset.clips)
    names = ["linear", SVM_NAME] if has_linear else [SVM_NAME]
    recipes = {name: get_recipe(name, feature_set, TrainingConfig()) for name in names}
    recipes[_RAW_SVM_NAME] = get_recipe(SVM_NAME, feature_set, TrainingConfig(recipe="paper"))
    methods: list[SpeakerNorm] = [speaker_norm, "none"]
    for method in dict.fromkeys(methods):
        for name, recipe in recipes.items():
            yield _SystemSpec(name, recipe, seeds, method, is_baseline=True)


def _run_tasks(
    dataset: Dataset, names: Sequence[str], tasks: Sequence[_FoldTask], runtime: RuntimeConfig
) -> list[_FoldResult]:
    """Run the tasks in worker processes on the CPU, or one at a time on a GPU."""
    worker_count, thread_count = 1, runtime.jobs
    if runtime.device == "cpu":
        # Small networks gain little from threads, so they get only the cores that folds leave idle.
        core_count = runtime.jobs or parallel.get_cpu_count()
        network_task_count = sum(not spec.is_baseline for spec, _, _ in tasks)
        thread_count = min(max(1, core_count // network_task_count), _MAX_THREAD_COUNT)
        worker_count = min(core_count // thread_count, len(tasks))
    worker_runtime = replace(runtime, jobs=thread_count, observer=NULL_OBSERVER)
    # In-memory audio and metadata would be pickled with every task.
    clips = [replace(clip, source=AudioSource(clip.file), metadata={}) for clip in dataset.clips]
    dataset = replace(dataset, clips=clips)
    with parallel_config("loky", inner_max_num_threads=thread_count):
        pool = Parallel(
            worker_count,
            return_as="generator",
            batch_size=1,
            max_nbytes=None,
            initializer=parallel.initialize_worker,
            initargs=(os.getpid(),),
        )
        with parallel.translate_worker_errors():
            with parallel.defer_interrupts() if worker_count > 1 else nullcontext():
                results = pool(delayed(_run_fold)(dataset, names, t, worker_runtime) for t in tasks)
            return list(runtime.observer.track(results, "Cross-validating", len(tasks)))


def _run_fold(
    dataset: Dataset, names: Sequence[str], task: _FoldTask, runtime: RuntimeConfig
) -> _FoldResult:
    spec, seed, split = task
    if spec.name == _RAW_SVM_NAME:  # As in the literature, small corpora are not upweighted.
        clips = [replace(clip, corpus="") for clip in dataset.clips]
        dataset = replace(dataset.to_raw_baseline(), clips=clips)
    dataset = dataset.with_input_kind(spec.recipe.input_kind)
    train, test = dataset.subset(split.train), dataset.subset(split.test).without_augmentation()
    if spec.base_checkpoint and seed is None:
        return _predict_pretrained(spec.base_checkpoint, test, names, runtime), []
    if any(clip.split != "test" for clip in test.clips):  # The held-out fold must not break ties.
        train = replace(train, clips=resolve_ties(train.clips))
    head = create_head(train.clips)
    if not head.is_categorical and (missing := [name for name in names if name not in head.names]):
        raise CorpusError(
            f"{format_list(missing)} is rated only in fold {split.name}, so that fold has no "
            "training targets; rate more clips, or choose other folds"
        )
    if spec.speaker_norm != "none":
        normalizer = SpeakerNormalizer.fit(spec.speaker_norm, train.sample_rows())
        train, test = train.normalize_speakers(normalizer), test.normalize_speakers(normalizer)
    job = TrainingJob(spec.recipe, head, seed or 0, spec.base_checkpoint, runtime)
    trainer = create_trainer(train, job)
    outputs = head.activate(compute_clip_logits(trainer.fit().predictor, test))
    for path in {train.store.path, test.store.path} - {dataset.store.path}:
        path.unlink()  # The normalized copies would otherwise accumulate over the folds.
    return reindex_columns(outputs, head.names, names), trainer.curve


def _predict_pretrained(
    checkpoint: Checkpoint, dataset: Dataset, names: Sequence[str], runtime: RuntimeConfig
) -> Floats:
    """Predict among ``names`` with a uniform prior, as the fine-tuned model does."""
    head = checkpoint.head
    predictor = Predictor.restore(checkpoint.network_config, head, checkpoint.weights)
    if checkpoint.speaker_normalizer:
        dataset = dataset.normalize_speakers(checkpoint.speaker_normalizer)
    logits = compute_clip_logits(predictor.to(runtime.device), dataset)
    return head.activate(logits, head.find_columns(names))
