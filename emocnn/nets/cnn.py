"""Three CNNs from (batch, 384) IS09 functionals, as a 2x16x12 grid, to (batch, outputs) logits."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from emocnn.features.is09 import GRID_SHAPE


class BasicCnn(nn.Module):
    """Four stages of a stride-2 convolution, ReLU and a stride-1 max-pool."""

    def __init__(self, input_size: int, output_size: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            _SamePaddingConv(channels, 40, kernel_size, stride=2)
            for channels, kernel_size in ((2, 5), (40, 3), (40, 2), (40, 1))
        )
        self.output = _create_output_layer(40, output_size, dropout)

    def forward(self, values: Tensor) -> Tensor:
        grid = reshape_to_grid(values)
        for stage in self.stages:
            assert isinstance(stage, _SamePaddingConv)
            size = stage.kernel_size[0]
            # ReLU outputs are non-negative, so zero padding never changes a maximum.
            grid = functional.max_pool2d(_pad_same(stage(grid).relu(), size, 1), size, stride=1)
        logits: Tensor = self.output(grid)
        return logits


class MultiscaleCnn(nn.Module):
    """Four maxout blocks, each with parallel kernels of several sizes."""

    def __init__(self, input_size: int, output_size: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.first = _MaxoutBlock(2, 40, (1, 3, 5, 7, 9), stride=2)
        self.rest = nn.Sequential(
            _MaxoutBlock(40, 30, (1, 3, 5, 7)),
            _MaxoutBlock(30, 20, (1, 3, 5)),
            _MaxoutBlock(20, 10, (1, 3)),
        )
        self.output = _create_output_layer(10 * 8 * 6, output_size, dropout)

    def forward(self, values: Tensor) -> Tensor:
        logits: Tensor = self.output(self.rest(self.first(reshape_to_grid(values))))
        return logits


class AttentionCnn(MultiscaleCnn):
    """The multiscale CNN, with a residual attention mask from its first block on its last."""

    def __init__(self, input_size: int, output_size: int, dropout: float = 0.0) -> None:
        super().__init__(input_size, output_size, dropout)
        self.branch = nn.Sequential(
            nn.MaxPool2d(2),
            *(_SamePaddingConv(40, 30, 2, bias=False), nn.ReLU()),
            nn.MaxPool2d(2, ceil_mode=True),
            *(_SamePaddingConv(30, 20, 2, bias=False), nn.ReLU()),
            nn.Upsample((4, 3), mode="bilinear"),
            *(_SamePaddingConv(20, 20, 2, bias=False), nn.ReLU()),
            nn.Upsample((8, 6), mode="bilinear"),
            *(_SamePaddingConv(20, 10, 2, bias=False), nn.ReLU()),
            nn.Softmax(dim=1),
        )

    def compute_mask(self, values: Tensor) -> Tensor:
        """Return the (batch, 10, 8, 6) attention mask, which sums to one over the channels."""
        mask: Tensor = self.branch(self.first(reshape_to_grid(values)))
        return mask

    def forward(self, values: Tensor) -> Tensor:
        hidden = self.first(reshape_to_grid(values))
        logits: Tensor = self.output((1 + self.branch(hidden)) * self.rest(hidden))
        return logits


def reshape_to_grid(values: Tensor) -> Tensor:
    """Reshape (batch, 384) to (batch, delta, descriptor, functional)."""
    return values.reshape(-1, *GRID_SHAPE).contiguous(memory_format=torch.channels_last)


class _SamePaddingConv(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        kernel_size, stride = self.kernel_size[0], self.stride[0]
        if kernel_size == 1:
            # Not conv2d: oneDNN's strided 1x1 gradient corrupts memory on channels-last tensors.
            cells = input[:, :, ::stride, ::stride].permute(0, 2, 3, 1)
            return functional.linear(cells, self.weight.flatten(1), self.bias).permute(0, 3, 1, 2)
        if stride == 1 and kernel_size % 2:
            return functional.conv2d(input, self.weight, self.bias, padding=kernel_size // 2)
        return super().forward(_pad_same(input, kernel_size, stride))


def _pad_same(grid: Tensor, kernel_size: int, stride: int) -> Tensor:
    """Apply TensorFlow's "same" padding, which puts an odd cell at the end."""
    padding = []
    for length in (int(grid.shape[3]), int(grid.shape[2])):
        total = max(0, kernel_size - (length % stride or stride))
        padding += [total // 2, total - total // 2]
    return functional.pad(grid, padding) if any(padding) else grid


class _MaxoutBlock(nn.Module):
    def __init__(self, channels: int, filters: int, sizes: Sequence[int], stride: int = 1) -> None:
        super().__init__()
        self.kernels = nn.ModuleList(_SamePaddingConv(channels, filters, k, stride) for k in sizes)

    def forward(self, grid: Tensor) -> Tensor:
        return torch.stack([kernel(grid) for kernel in self.kernels]).max(0).values.relu()


def _create_output_layer(input_size: int, output_size: int, dropout: float) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Dropout(dropout), nn.Linear(input_size, output_size))
