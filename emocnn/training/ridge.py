"""Two models that ridge regression fits: the DCNN's probe and the distillation teacher."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from emocnn.nets.baselines import compute_rbf_kernel
from emocnn.nets.dcnn import DynamicCnn
from emocnn.nets.heads import Head
from emocnn.nets.pooling import mask_padding
from emocnn.nets.predictor import Predictor
from emocnn.training.dataset import Dataset
from emocnn.training.ridge_solver import RidgeRegression
from emocnn.utils.tensors import Batch, Floats, Ints, run_batched

_PROBE_MARGIN, _PROBE_BATCH_EXAMPLES, _PROBE_BATCH_FRAMES = 12, 2048, 2048
_TEACHER_MARGIN, _TEACHER_PENALTY, _TEACHER_BATCH_EXAMPLES = 8, 0.1, 4096
_MAX_CENTER_COUNT, _KERNEL_GAMMA, _FISHER_EXPONENT = 2400, 0.4, 0.3


def build_ridge_targets(dataset: Dataset, head: Head, margin: float) -> tuple[Tensor, Tensor]:
    """Return the target logits and the weight of each example."""
    logits = head.convert_to_logits(head.encode_targets(dataset.clips), margin)
    weights = dataset.compute_example_weights(head)
    return torch.from_numpy(dataset.repeat_per_example(logits)), torch.from_numpy(weights)


def read_scaled_values(dataset: Dataset, predictor: Predictor, indices: Ints) -> Tensor:
    """Return the (examples, inputs) scaled values at the example ``indices``, on the device."""
    rows = dataset.store.read_rows(dataset.store.starts[indices], np.ones_like(indices))[:, 0]
    values = torch.from_numpy(rows).to(predictor.temperature.device)
    for batch in values.split(256):
        batch.copy_(predictor.scaler(batch))
    return values


class LinearProbe:
    """Fits the DCNN's probe, regularized towards its initial weights."""

    def __init__(self, predictor: Predictor, penalty: float, clip_count: int) -> None:
        assert isinstance(predictor.network, DynamicCnn)
        self._predictor, self._penalty, self._ridge = predictor, penalty, RidgeRegression()
        layer = predictor.network.probe
        self._weight, self._bias = layer.weight.cpu().clone(), layer.bias.cpu().clone()
        # The network improves with more clips, so the probe's share of the ensemble shrinks.
        self._margin = _PROBE_MARGIN * (1000 / max(clip_count, 500)) ** 0.5

    def partial_fit(self, dataset: Dataset) -> dict[str, Tensor]:
        """Return the probe's state dict, fitted on ``dataset`` and those of earlier calls."""
        targets, weights = build_ridge_targets(dataset, self._predictor.head, self._margin)
        for batch, rows in iter_pooled_features(self._predictor, dataset):
            residuals = targets[batch] - torch.addmm(self._bias, rows, self._weight.T)
            self._ridge.add_rows(rows, residuals, weights[batch])
        weight_update, bias_update = self._ridge.solve(self._penalty)
        return {"weight": self._weight + weight_update.T, "bias": self._bias + bias_update}


def iter_pooled_features(predictor: Predictor, dataset: Dataset) -> Iterator[tuple[slice, Tensor]]:
    """Yield slices of the dataset's examples, each with the probe's inputs."""
    pooling, indices = predictor.network.get_submodule("summary"), dataset.get_example_indices()

    def pool_batch(batch: Batch) -> Floats:
        frames, lengths = predictor.to_tensors(batch)
        return np.asarray(pooling(mask_padding(predictor.scaler(frames), lengths), lengths).cpu())

    for start in range(0, len(indices), _PROBE_BATCH_EXAMPLES):
        batch = slice(start, start + _PROBE_BATCH_EXAMPLES)
        frames = list(dataset.store.iter_examples(indices[batch]))
        rows = run_batched(pool_batch, frames, _PROBE_BATCH_FRAMES, keep_half=True)
        yield batch, torch.tensor(np.array(rows))


class KernelTeacher(nn.Module):
    """Nyström kernel ridge regression, fitted on the scaled ``rows`` of all examples.

    The CNNs overfit the labels of a few hundred clips. A kernel model generalizes better, and can
    label any number of interpolated inputs.
    """

    def __init__(self, dataset: Dataset, head: Head, rows: Tensor) -> None:
        super().__init__()
        device, rows = rows.device, rows.cpu()
        targets, weights = build_ridge_targets(dataset, head, _TEACHER_MARGIN)
        gains = _compute_fisher_ratios(rows, targets.nan_to_num(), weights) ** _FISHER_EXPONENT
        variance = (rows.var(0, correction=0) * gains**2).sum().clamp(min=1e-12)
        self.gains = nn.Buffer(gains * (_KERNEL_GAMMA / variance).sqrt())
        centers = rows[weights.multinomial(min(_MAX_CENTER_COUNT, len(rows)))]
        self.centers, ridge = nn.Buffer(centers * self.gains), RidgeRegression()
        for batch in torch.arange(len(rows)).split(_TEACHER_BATCH_EXAMPLES):
            ridge.add_rows(self._compute_kernel(rows[batch]), targets[batch], weights[batch])
        penalty = self._compute_kernel(centers) + 1e-3 * torch.eye(len(centers))
        self.matrix, self.bias = map(nn.Buffer, ridge.solve(_TEACHER_PENALTY, penalty))
        self.to(device)

    def forward(self, rows: Tensor) -> Tensor:
        return torch.addmm(self.bias, self._compute_kernel(rows), self.matrix)

    def _compute_kernel(self, rows: Tensor) -> Tensor:
        return compute_rbf_kernel(rows * self.gains, self.centers)


def _compute_fisher_ratios(rows: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Return each column's variance explained by ``targets``, over its residual variance."""
    ridge = RidgeRegression()
    ridge.add_rows(targets, rows, weights)
    explained = (targets @ ridge.solve(1e-3)[0]).var(0, correction=0)
    return explained / (rows.var(0, correction=0) - explained).clamp(min=0.05) + 1e-3
