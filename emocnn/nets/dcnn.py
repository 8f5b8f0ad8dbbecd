"""The dynamic CNN of Kalchbrenner, Grefenstette and Blunsom (2014), on frame embeddings."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from emocnn.nets import pooling
from emocnn.nets.pooling import create_length_mask, mask_padding

_EMBEDDING_SIZE, _MAP_COUNTS, _KERNEL_SIZES, _K_TOP = 32, (2, 4), (5, 3), 4


class DynamicCnn(nn.Module):
    """A convolutional stem, then dynamic k-max layers in parallel with statistics pooling.

    At inference, a linear probe on the pooled input adds its logits. It is fitted separately, so
    the two form an ensemble. Checkpoints store the keywords and the attribute names.

    Args:
        stem: The channel count, kernel size, stride and dilation of each stem layer.
        summary: The probe's pooling, a key of ``POOLINGS``, or None for no probe.
        with_moments: Whether the output layer reads the statistics pooling.
        with_dynamic: Whether the output layer reads the dynamic k-max layers.
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        dropout: float = 0.0,
        *,
        stem: Sequence[Sequence[int]],
        summary: str | None = None,
        with_moments: bool = True,
        with_dynamic: bool = True,
    ) -> None:
        super().__init__()
        self.stem, channel_count = _Stem(input_size, stem), stem[-1][0]
        self.statistics = pooling.StatisticsPooling(channel_count) if with_moments else None
        self.has_dynamic_layers, hidden_size = with_dynamic, 2 * channel_count * with_moments
        if with_dynamic:
            self.words = nn.Linear(channel_count, _EMBEDDING_SIZE)
            self.dynamic = DynamicLayers(_EMBEDDING_SIZE, _MAP_COUNTS, _KERNEL_SIZES, _K_TOP)
            hidden_size += self.dynamic.size
        self.dropout, self.output = nn.Dropout(dropout), nn.Linear(hidden_size, output_size)
        self.summary = pooling.POOLINGS[summary](input_size) if summary else None
        if self.summary:  # Ridge regression fits the probe, not gradient descent.
            self.probe = nn.Linear(self.summary.size, output_size).requires_grad_(False)
            for parameter in self.probe.parameters():
                parameter.zero_()

    def forward(self, frames: Tensor, lengths: Tensor) -> Tensor:
        """Map (batch, time, inputs) frames, with any finite padding, to (batch, outputs) logits."""
        frames = mask_padding(frames, lengths)
        hidden, hidden_lengths = self.stem(frames, lengths)
        pooled = [self.statistics(hidden, hidden_lengths)] if self.statistics else []
        if self.has_dynamic_layers:
            embedding = mask_padding(self.words(hidden), hidden_lengths).transpose(1, 2)
            pooled.insert(0, self.dynamic(embedding, hidden_lengths))
        logits: Tensor = self.output(self.dropout(torch.cat(pooled, dim=1)))
        if self.summary and not self.training:
            logits = logits + self.probe(self.summary(frames, lengths))
        return logits


class _Stem(nn.Module):
    def __init__(self, input_size: int, layer_shapes: Sequence[Sequence[int]]) -> None:
        super().__init__()
        input_sizes = [input_size, *(shape[0] for shape in layer_shapes)]
        self.layers = nn.ModuleList(map(_StemLayer, input_sizes, layer_shapes, strict=False))

    def forward(self, frames: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        for layer in self.layers:
            frames, lengths = layer(frames, lengths)
        return frames, lengths


class _StemLayer(nn.Module):
    """A batch-normalized temporal convolution, which is residual if it preserves the shape."""

    def __init__(self, input_size: int, shape: Sequence[int]) -> None:
        super().__init__()
        channel_count, self.kernel_size, self.stride, self.dilation = shape
        self.is_residual = input_size == channel_count and self.stride == 1
        self.taps = nn.Linear(input_size * self.kernel_size, channel_count, bias=False)
        self.norm = nn.BatchNorm1d(channel_count)

    def forward(self, frames: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        patches = pooling.unfold_frames(frames, self.kernel_size, self.stride, self.dilation)
        output = self.norm(self.taps(patches)).relu_()
        output = output.reshape(frames.shape[0], -1, self.norm.num_features)
        lengths = pooling.compute_strided_length(lengths, self.stride)
        return mask_padding(output + frames if self.is_residual else output, lengths), lengths


class DynamicLayers(nn.Module):
    """Wide convolution, folding in the last layer, dynamic k-max pooling, bias and tanh."""

    def __init__(
        self, row_count: int, map_counts: Sequence[int], kernel_sizes: Sequence[int], k_top: int
    ) -> None:
        super().__init__()
        self.k_top, self.size = k_top, row_count // 2 * map_counts[-1] * k_top
        shapes = zip(map_counts, (1, *map_counts[:-1]), kernel_sizes, strict=True)
        self.layers = nn.ModuleList(
            _DynamicLayer((row_count, *shape), has_folding=depth == len(map_counts))
            for depth, shape in enumerate(shapes, start=1)
        )

    def forward(self, embedding: Tensor, lengths: Tensor) -> Tensor:
        """Map a zero-padded (batch, rows, time) embedding to (batch, size)."""
        maps, map_lengths = embedding, lengths
        for depth, layer in enumerate(self.layers, start=1):
            k = compute_dynamic_k(lengths, depth, len(self.layers), self.k_top)
            maps, map_lengths = layer(maps, map_lengths, k), k
        return maps.flatten(1)


class _DynamicLayer(nn.Module):
    def __init__(self, filter_shape: Sequence[int], *, has_folding: bool) -> None:
        super().__init__()
        row_count, output_count, input_count, kernel_size = filter_shape
        self.has_folding, bound = has_folding, (input_count * kernel_size) ** -0.5
        self.filters = nn.Parameter(torch.empty(filter_shape).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(row_count // (1 + has_folding) * output_count, 1))

    def forward(self, maps: Tensor, lengths: Tensor, k: Tensor) -> Tensor:
        """Map (batch, rows * inputs, time) to (batch, rows * outputs, max(k))."""
        convolved = _convolve_wide(maps, self.filters)
        if self.has_folding:
            convolved = convolved.reshape(-1, 2, *convolved.shape[1:]).sum(1)
        rows = convolved.flatten(0, 1).transpose(0, 1).contiguous()
        pooled = pool_k_max(rows, lengths + self.filters.shape[3] - 1, k)
        return torch.tanh(pooled + self.bias) * create_length_mask(k, pooled.shape[2])


def _convolve_wide(maps: Tensor, filters: Tensor) -> Tensor:
    """Convolve (batch, rows * inputs, time) ``maps`` with (rows, outputs, inputs, width) filters.

    Rows do not mix. The result has the shape (rows, outputs, batch, time + width - 1).
    """
    row_count, output_count, input_count, width = map(int, filters.shape)
    # With the sequences concatenated, this is one matmul for each row: faster than grouped conv1d.
    joined = functional.pad(maps.transpose(0, 1), (0, width - 1)).flatten(1)
    padded = functional.pad(joined, (width - 1, 0))
    delayed = torch.stack([padded[:, tap : tap + joined.shape[1]] for tap in range(width)], dim=1)
    output = torch.bmm(filters.flatten(2), delayed.reshape(row_count, input_count * width, -1))
    return output.reshape(row_count, output_count, maps.shape[0], -1)


def compute_dynamic_k(lengths: Tensor, depth: int, layer_count: int, k_top: int) -> Tensor:
    """Return max(k_top, ceil((1 - depth / layer_count) * length)) in exact integer arithmetic."""
    return ((lengths * (layer_count - depth) + layer_count - 1) // layer_count).clamp(min=k_top)


def pool_k_max(rows: Tensor, lengths: Tensor, k: Tensor) -> Tensor:
    """Return the ``k`` largest values of (batch, rows, time) ``rows``, in their original order.

    ``k`` has the shape (batch,) and is at most ``lengths``. The result has the shape
    (batch, rows, max(k)), with arbitrary values beyond each sequence's ``k``.
    """
    candidates = rows.detach().masked_fill(~create_length_mask(lengths, rows.shape[2]), -torch.inf)
    indices = candidates.topk(k.max(), dim=2).indices  # type: ignore[arg-type]
    indices = torch.where(create_length_mask(k, indices.shape[2]), indices, rows.shape[2] - 1)
    return rows.gather(2, indices.sort(dim=2).values)
