"""Each network on each corpus's own folds, as ``emocnn evaluate`` runs it, and its ablations."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from joblib import Parallel, delayed, parallel_config

from emocnn.api.data import load_labeled_data
from emocnn.api.setup import open_dataset, resolve_setup
from emocnn.config import DataConfig, RecipeName, RuntimeConfig, TrainingConfig
from emocnn.data.splits import Split, make_fold_splits
from emocnn.evaluation.cross_validation import get_output_names
from emocnn.evaluation.results import SystemOutputs, SystemResult
from emocnn.evaluation.scoring import create_scorer
from emocnn.features.registry import open_feature_set
from emocnn.nets.heads import create_head
from emocnn.nets.predictor import Predictor
from emocnn.training.dataset import Dataset
from emocnn.training.recipes import Recipe, get_recipe
from emocnn.training.registry import create_trainer
from emocnn.training.ridge import KernelTeacher, read_scaled_values
from emocnn.training.trainer import TrainingJob, compute_clip_logits
from emocnn.utils.parallel import get_cpu_count
from emocnn.utils.tensors import Floats
from models.data import CLASSES, DataRoot

ABLATED_LAYERS = {"probe alone": "output", "network alone": "probe"}


@dataclass(frozen=True)
class System:
    """An architecture, with overrides of its recipe.

    Attributes:
        is_raw: Use the feature file rows, as ``evaluate``'s raw baseline does.
        is_plain: Train as ``--plain`` does, without augmentation.
    """

    architecture: str
    recipe: RecipeName = "tuned"
    recipe_overrides: dict[str, Any] = field(default_factory=dict)
    hyperparameters: dict[str, Any] = field(default_factory=dict)
    is_raw: bool = False
    is_plain: bool = False

    def build_recipe(self, features: str) -> Recipe:
        config = TrainingConfig(recipe=self.recipe)
        recipe = get_recipe(self.architecture, open_feature_set(features), config)
        hyperparameters = {**recipe.hyperparameters, **self.hyperparameters}
        return replace(recipe, hyperparameters=hyperparameters, **self.recipe_overrides)


_NETWORKS = ("dcnn", "attention", "multiscale", "basic")
SYSTEMS = {
    "is09": {
        "raw-svm": System("svm", "paper", is_raw=True),
        **{name: System(name) for name in ("svm", *_NETWORKS)},
        **{f"{name}-paper": System(name, "paper") for name in _NETWORKS},
        "attention-undistilled": System("attention", recipe_overrides={"is_distilled": False}),
        "dcnn-without-k-max": System("dcnn", hyperparameters={"with_dynamic": False}),
    },
    "whisper-base": {name: System(name) for name in ("linear", "svm", "dcnn")},
    "whisper-small": {name: System(name) for name in ("linear", "dcnn")},
    "whisper-large": {name: System(name, is_plain=True) for name in ("linear", "dcnn")},
}


@contextmanager
def open_corpus(
    path: Path, features: str, runtime: RuntimeConfig, plain: bool = False, **data_options: Any
) -> Iterator[Dataset]:
    data = load_labeled_data([path], DataConfig(**data_options))
    setup = resolve_setup(data, ["dcnn"], TrainingConfig(features=features, plain=plain), runtime)
    with open_dataset(data, setup, runtime, with_baselines=True) as dataset:
        yield dataset


def measure_folds(
    features: str, system: System, corpus: str, data_root: DataRoot, runtime: RuntimeConfig
) -> Iterator[str]:
    directory = data_root.get_corpus_directory(corpus)
    with open_corpus(directory, features, runtime, system.is_plain) as dataset:
        for result in cross_validate_system(dataset, system, runtime):
            metrics = result.scores
            low, high = metrics.uar_interval
            # An ablation is not calibrated.
            error = f", ECE {metrics.calibration_error:.3f}" * (result.name == "whole")
            yield f"{result.name}: UAR {metrics.uar:.1%} ({low:.1%} to {high:.1%}){error}"


def measure_intensity(data_root: DataRoot, runtime: RuntimeConfig) -> Iterator[str]:
    manifest = data_root.get_corpus_directory("crema-d") / "votes.csv"
    with open_corpus(manifest, "whisper-base", runtime, targets=["intensity"]) as dataset:
        for name in ("linear", "dcnn"):
            metrics = cross_validate_system(dataset, System(name), runtime)[0].scores
            yield f"{name}: CCC {metrics.ccc:.3f}"


def measure_votes(data_root: DataRoot, runtime: RuntimeConfig) -> Iterator[str]:
    manifest = data_root.get_corpus_directory("crema-d") / "votes.csv"
    with open_corpus(manifest, "whisper-base", runtime, votes=CLASSES) as dataset:
        for name in ("linear", "dcnn"):
            metrics = cross_validate_system(dataset, System(name), runtime)[0].scores
            yield f"{name}: UAR {metrics.uar:.1%}, {metrics.votes.matched:.1%} of votes matched"


def cross_validate_system(
    dataset: Dataset, system: System, runtime: RuntimeConfig
) -> Sequence[SystemResult]:
    """Return the results of the whole system, followed by those of its ablations."""
    folds = [clip.fold or "" for clip in dataset.clips]
    splits = make_fold_splits(dataset.clips, folds, dataset.duplicate_groups)
    recipe = system.build_recipe(dataset.feature_spec.name)
    dataset = dataset.to_raw_baseline() if system.is_raw else dataset
    outputs_by_name = defaultdict(list)
    with parallel_config("loky", inner_max_num_threads=1):
        parallel = Parallel(runtime.jobs or get_cpu_count(), max_nbytes=None)
        for fold in parallel(delayed(_run_fold)(dataset, recipe, split) for split in splits):
            for name, outputs in fold.items():
                outputs_by_name[name].append(outputs)
    order = np.argsort(np.concatenate([split.test for split in splits]))
    systems = [
        SystemOutputs(name=name, architecture=recipe.architecture, by_seed=[np.vstack(rows)[order]])
        for name, rows in outputs_by_name.items()
    ]
    return create_scorer(dataset.clips, get_output_names(dataset.clips)).score_systems(systems)


def ablate_layer(predictor: Predictor, layer: str) -> Predictor:
    """Return a copy of ``predictor`` in which the parameters of ``layer`` are zero."""
    ablated = copy.deepcopy(predictor)
    for parameter in ablated.network.get_submodule(layer).parameters():
        parameter.data.zero_()
    return ablated


def _run_fold(dataset: Dataset, recipe: Recipe, split: Split) -> dict[str, Floats]:
    train, test = dataset.subset(split.train), dataset.subset(split.test)
    head = create_head(train.clips)
    trainer = create_trainer(train, TrainingJob(recipe, head, runtime=RuntimeConfig("cpu", 1)))
    predictors = {"whole": (predictor := trainer.fit().predictor)}
    if recipe.hyperparameters.get("summary"):
        predictors |= {name: ablate_layer(predictor, key) for name, key in ABLATED_LAYERS.items()}
    if recipe.is_distilled:
        torch.manual_seed(0)
        rows = read_scaled_values(trainer.dataset, predictor, trainer.dataset.get_example_indices())
        predictors["teacher alone"] = copy.deepcopy(predictor)
        predictors["teacher alone"].network = KernelTeacher(trainer.dataset, predictor.head, rows)
    return {name: p.head.activate(compute_clip_logits(p, test)) for name, p in predictors.items()}
