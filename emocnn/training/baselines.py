"""Fitting the SVM and the linear model, with the regularization selected on the validation set."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from emocnn.nets.baselines import compute_rbf_kernel
from emocnn.nets.predictor import Predictor
from emocnn.training.dataset import Dataset
from emocnn.training.ridge import build_ridge_targets, read_scaled_values
from emocnn.training.ridge_solver import RidgeRegression
from emocnn.training.trainer import FitResult, Trainer, create_predictor
from emocnn.utils.tensors import Floats

# An SVM's cost is quadratic in its examples. Augmented ones only fill up to the first limit.
_MAX_AUGMENTED_SVM_EXAMPLES, _MAX_SVM_EXAMPLES = 8000, 20_000
_RIDGE_MARGIN, _RIDGE_BATCH_EXAMPLES = 8, 2048


class BaselineTrainer(Trainer):
    def _fit_split(self, training: Dataset, validation: Dataset) -> FitResult:
        grid = self.job.recipe.regularization_grid
        for number, predictor in enumerate(self._fit_grid(training, grid), start=1):
            self._validate_epoch(predictor, validation, number, loss=0.0, is_decaying=False)
        assert self.best_result
        if not self.can_refit:
            return self.best_result
        (predictor,) = self._fit_grid(self.dataset, [grid[self.best_result.epoch.number - 1]])
        return self.best_result.with_refitted_predictor(predictor)

    def _fit_grid(self, dataset: Dataset, grid: Sequence[float]) -> Iterator[Predictor]:
        linear_recipe = replace(self.job.recipe, architecture="linear")
        template = create_predictor(dataset, linear_recipe, self.job.head).requires_grad_(False)
        fit_solver = _fit_svm if self.job.recipe.solver == "svm" else _fit_ridge
        return fit_solver(template, dataset, grid)


def _fit_ridge(template: Predictor, dataset: Dataset, grid: Sequence[float]) -> Iterator[Predictor]:
    targets, weights = build_ridge_targets(dataset, template.head, _RIDGE_MARGIN)
    ridge, indices = RidgeRegression(), dataset.get_example_indices()
    for batch in np.array_split(np.arange(len(indices)), -(-len(indices) // _RIDGE_BATCH_EXAMPLES)):
        rows = read_scaled_values(dataset, template, indices[batch])
        ridge.add_rows(rows, targets[batch.tolist()], weights[batch.tolist()])
    for matrix, bias in map(ridge.solve, grid):
        predictor = copy.deepcopy(template)
        predictor.network.load_state_dict({"output.weight": matrix.T, "output.bias": bias})
        yield predictor


def _fit_svm(template: Predictor, dataset: Dataset, grid: Sequence[float]) -> Iterator[Predictor]:
    head, is_augmented = template.head, dataset.get_augmentation_mask()
    order = np.random.default_rng(0).permutation(len(is_augmented))
    limit = np.clip((~is_augmented).sum(), _MAX_AUGMENTED_SVM_EXAMPLES, _MAX_SVM_EXAMPLES)
    sample = np.sort(order[np.argsort(is_augmented[order], kind="stable")][:limit])
    rows = read_scaled_values(dataset, template, dataset.get_example_indices()[sample])
    clip_indices = dataset.repeat_per_example(np.arange(len(dataset)))[sample]
    targets = head.encode_targets(dataset.clips)[clip_indices]
    example_counts = np.bincount(clip_indices)[clip_indices]
    weights = dataset.compute_clip_weights(head)[clip_indices] / example_counts
    gamma = 1 / (rows.shape[1] * rows.var(correction=0).clamp(min=1e-12))
    kernel = compute_rbf_kernel(rows, rows, gamma).numpy()
    fit_machines = _fit_one_vs_one if head.is_categorical else _fit_regressors
    for cost in grid:
        matrix, bias = fit_machines(kernel, targets, weights, cost)
        is_support = matrix.any(dim=0)
        keywords = {"vectors": int(is_support.sum()), "pairwise": head.is_categorical}
        config = replace(template.config, architecture="svm", hyperparameters=keywords)
        predictor = Predictor(config, head)
        predictor.scaler = template.scaler
        state = {"vectors.weight": rows[is_support], "gamma": gamma[None]}
        state |= {"machines.weight": matrix[:, is_support], "machines.bias": bias}
        predictor.network.load_state_dict(state)
        yield predictor


def _fit_one_vs_one(
    kernel: Floats, targets: Floats, weights: Floats, cost: float
) -> tuple[Tensor, Tensor]:
    """Return (pairs, examples) dual coefficients and biases. Positive favors the first class."""
    from sklearn.svm import SVC

    labels, pairs = targets.argmax(axis=1), list(combinations(range(targets.shape[1]), 2))
    matrix, bias = np.zeros((len(pairs), len(labels))), np.zeros(len(pairs))
    for row, (first, second) in enumerate(pairs):
        indices = np.flatnonzero((labels == first) | (labels == second))
        is_first = labels[indices] == first
        if is_first.all() or not is_first.any():  # A class with votes but never a majority.
            bias[row] = 1 if is_first.any() else -1
            continue
        svm = SVC(C=cost, kernel="precomputed")
        svm.fit(kernel[np.ix_(indices, indices)], is_first, weights[indices])
        matrix[row, indices[svm.support_]], bias[row] = svm.dual_coef_[0], svm.intercept_[0]
    return torch.from_numpy(matrix), torch.from_numpy(bias)


def _fit_regressors(
    kernel: Floats, targets: Floats, weights: Floats, cost: float
) -> tuple[Tensor, Tensor]:
    from sklearn.svm import SVR

    matrix, bias = np.zeros(targets.T.shape), np.zeros(targets.shape[1])
    for row, ratings in enumerate(targets.T):
        indices = np.flatnonzero(np.isfinite(ratings))
        svm = SVR(C=cost, kernel="precomputed")
        svm.fit(kernel[np.ix_(indices, indices)], ratings[indices], weights[indices])
        matrix[row, indices[svm.support_]], bias[row] = svm.dual_coef_[0], svm.intercept_[0]
    return torch.from_numpy(matrix), torch.from_numpy(bias)
