"""The baselines as torch modules, so that they are saved, calibrated and exported like the CNNs."""

import torch
from torch import Tensor, nn


class LinearModel(nn.Module):
    def __init__(self, input_size: int, output_size: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.output = nn.Linear(input_size, output_size)

    def forward(self, values: Tensor) -> Tensor:
        logits: Tensor = self.output(values)
        return logits


class KernelSvm(nn.Module):
    """An RBF SVM with ``vectors`` support vectors: one-vs-one if ``pairwise``, else per output."""

    gamma: Tensor
    pair_signs: Tensor

    def __init__(
        self, input_size: int, output_size: int, dropout: float = 0, *, vectors: int, pairwise: bool
    ) -> None:
        super().__init__()
        self.is_pairwise = pairwise
        first, second = torch.eye(output_size)[torch.triu_indices(output_size, output_size, 1)]
        self.vectors = nn.Linear(input_size, vectors, bias=False)
        self.machines = nn.Linear(vectors, len(first) if pairwise else output_size)
        self.register_buffer("gamma", torch.ones(1))
        self.register_buffer("pair_signs", first - second, persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        margins: Tensor = self.machines(compute_rbf_kernel(values, self.vectors.weight, self.gamma))
        if not self.is_pairwise:
            return margins
        # Each class pair casts a vote. Margins add less than one vote, so they only break ties.
        votes, margins = margins.sign() @ self.pair_signs / 2, margins @ self.pair_signs
        return votes + margins / (3 * (margins.abs() + 1))


def compute_rbf_kernel(rows: Tensor, centers: Tensor, gamma: Tensor | float = 1.0) -> Tensor:
    """Return the (rows, centers) matrix of exp(-gamma * |row - center|²)."""
    exponents = torch.addmm(-centers.square().sum(1), rows, centers.T, alpha=2)
    return exponents.sub_(rows.square().sum(1, keepdim=True)).mul_(gamma).exp_()
