"""Incremental weighted ridge regression, in the primal or the dual form."""

from collections import defaultdict
from functools import cached_property

import torch
from torch import Tensor

_MIN_TOTAL_WEIGHT, _MIN_VARIANCE = 1e-9, 1e-8


class RidgeRegression:
    """A NaN target is excluded from its own column only.

    While there are fewer rows than inputs, the rows are stored and the dual problem is solved,
    since the cost is cubic in the size of the system. Whisper large has 10,240 inputs.
    """

    def __init__(self) -> None:
        self._batches: list[tuple[Tensor, ...]] = []  # Those not yet added to ``_gram``.
        self._origin: Tensor | None = None
        self._gram, self._cross = torch.zeros(()), torch.zeros(())
        self._missing_grams: dict[int, Tensor] = defaultdict(lambda: torch.zeros(()))

    def add_rows(self, inputs: Tensor, targets: Tensor, weights: Tensor) -> None:
        """Accumulate (rows, inputs) inputs, (rows, outputs) targets and (rows,) weights."""
        self._batches.append((inputs, targets, weights))
        vars(self).pop("_dual_problems", None)
        row_count = sum(len(batch[0]) for batch in self._batches)
        if self._origin is not None or row_count >= inputs.shape[1]:
            self._accumulate_batches()

    def solve(self, alpha: float, penalty: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the (inputs, outputs) matrix W and the bias, under ``alpha * tr(W' penalty W)``.

        The default ``penalty`` is equivalent to standardizing the inputs.
        """
        if self._batches and penalty is None:
            matrices, biases = zip(*(p.solve(alpha) for p in self._dual_problems), strict=True)
            return torch.cat(matrices, dim=1), torch.cat(biases)
        self._accumulate_batches()
        matrix, bias = self._solve_primal(self._gram, self._cross, alpha, penalty)
        for column, missing_gram in self._missing_grams.items():
            gram, cross = self._gram - missing_gram, self._cross[:, [column]]
            matrix[:, [column]], bias[[column]] = self._solve_primal(gram, cross, alpha, penalty)
        return matrix, bias

    @cached_property
    def _dual_problems(self) -> list[_DualProblem]:
        """One problem for all columns or, if a target is missing, one for each."""
        inputs, targets, weights = map(torch.cat, zip(*self._batches, strict=True))
        if not targets.isnan().any():
            return [_DualProblem(inputs, targets, weights)]
        return [
            _DualProblem(inputs, column.nan_to_num(), weights * ~column[:, 0].isnan())
            for column in targets.split(1, dim=1)
        ]

    def _accumulate_batches(self) -> None:
        while self._batches:
            inputs, targets, weights = self._batches.pop(0)
            # An origin near the mean avoids catastrophic cancellation in float32.
            self._origin = inputs.mean(0) if self._origin is None else self._origin
            rows = torch.cat([inputs - self._origin, torch.ones(len(inputs), 1)], dim=1)
            weighted = rows * weights[:, None]
            self._gram = (weighted.T @ rows).add_(self._gram)
            self._cross = (weighted.T @ targets.nan_to_num()).add_(self._cross)
            for column in targets.isnan().any(0).nonzero().flatten().tolist():
                is_missing = targets[:, column].isnan()
                gram = weighted[is_missing].T @ rows[is_missing]
                self._missing_grams[column] = gram + self._missing_grams[column]

    def _solve_primal(
        self, gram: Tensor, cross: Tensor, alpha: float, penalty: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        assert self._origin is not None
        total, cross = max(float(gram[-1, -1]), _MIN_TOTAL_WEIGHT), cross.double()
        input_mean, target_mean = gram[-1, :-1].double() / total, cross[-1] / total
        scatter = gram[:-1, :-1].double().addr_(input_mean, input_mean, alpha=-total)
        if penalty is None:
            variances = (scatter.diagonal() / total).clamp(min=_MIN_VARIANCE)
            scatter.diagonal().add_(variances, alpha=alpha)
        else:
            scatter.add_(penalty, alpha=alpha)
        matrix = torch.linalg.solve(scatter, cross[:-1] - total * input_mean.outer(target_mean))
        return matrix.float(), (target_mean - (input_mean + self._origin) @ matrix).float()


class _DualProblem:
    """Ridge regression on standardized inputs, through their (rows, rows) kernel matrix."""

    def __init__(self, inputs: Tensor, targets: Tensor, weights: Tensor) -> None:
        total, row_scales = max(float(weights.sum()), _MIN_TOTAL_WEIGHT), weights.sqrt()[:, None]
        self._input_mean, self._target_mean = weights @ inputs / total, weights @ targets / total
        self._targets = ((targets - self._target_mean) * row_scales).double()
        rows = (inputs - self._input_mean).mul_(row_scales)
        self._scales = (rows.norm(dim=0).square() / total).clamp(min=_MIN_VARIANCE).rsqrt()
        self._rows = rows.mul_(self._scales)
        self._kernel = self._rows @ self._rows.T

    def solve(self, alpha: float) -> tuple[Tensor, Tensor]:
        system = self._kernel.double()
        system.diagonal().add_(alpha)
        coefficients = torch.linalg.solve(system, self._targets).float()
        matrix = self._scales[:, None] * (self._rows.T @ coefficients)
        return matrix, self._target_mean - self._input_mean @ matrix
