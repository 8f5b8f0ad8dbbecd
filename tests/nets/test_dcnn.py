"""The dynamic k-max layers, against an unvectorized implementation of the paper."""

import math
from fractions import Fraction

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from emocnn.nets.dcnn import DynamicLayers, compute_dynamic_k, pool_k_max


def pool_row_k_max(row, k):
    return row[sorted(sorted(range(len(row)), key=lambda index: -row[index].item())[:k])]


def convolve_row(row, taps):
    width = len(taps)
    padded = functional.pad(row, (width - 1, width - 1))
    return torch.stack([padded[i : i + width] @ taps for i in range(len(row) + width - 1)])


def run_reference_layers(module, embedding):
    """Process one row at a time. ``maps`` is indexed by row, then by feature map."""
    maps, layer_count = [[row] for row in embedding], len(module.layers)
    for depth, layer in enumerate(module.layers, start=1):
        fraction = Fraction(layer_count - depth, layer_count)
        k = max(module.k_top, math.ceil(fraction * embedding.shape[1]))
        convolved = [
            [sum(map(convolve_row, inputs, filters, strict=True)) for filters in layer.filters[row]]
            for row, inputs in enumerate(maps)
        ]
        if layer.has_folding:
            convolved = [
                list(map(torch.add, *convolved[row : row + 2], strict=True))
                for row in range(0, len(convolved), 2)
            ]
        biases = iter(layer.bias)
        maps = [[torch.tanh(pool_row_k_max(x, k) + next(biases)) for x in row] for row in convolved]
    return torch.cat([feature_map for row in maps for feature_map in row])


def test_dynamic_k_has_no_rounding_error():
    lengths = torch.tensor(18)
    assert [int(compute_dynamic_k(lengths, depth, 3, 3)) for depth in (1, 2, 3)] == [12, 6, 3]


def test_dynamic_layer_outputs_and_gradients_match_the_reference():
    module = DynamicLayers(4, (2, 3, 2), (5, 3, 2), 3).double()
    for layer in module.layers:
        layer.bias.data.normal_(0, 0.3)
    clips = [torch.randn(4, length).double() for length in (1, 2, 7, 18)]
    batch = torch.stack([functional.pad(clip, (0, 18 - clip.shape[1])) for clip in clips])
    outputs = [
        module(batch, torch.tensor([1, 2, 7, 18])),
        torch.stack([run_reference_layers(module, clip) for clip in clips]),
    ]
    assert torch.allclose(*outputs)
    gradients = [torch.autograd.grad(x.square().sum(), module.parameters()) for x in outputs]
    assert all(map(torch.allclose, *gradients, strict=True))


@given(st.lists(st.integers(1, 20), min_size=1, max_size=4), st.integers(0, 99))
def test_k_max_pooling_preserves_order_and_ignores_padding(lengths, seed):
    rng = np.random.default_rng(seed)
    batch = torch.tensor(rng.normal(-5, 1, (len(lengths), 3, 20)))
    k_values = [int(rng.integers(1, length + 1)) for length in lengths]
    for clip, length in zip(batch, lengths, strict=True):
        clip[:, length:] = 0
    pooled = pool_k_max(batch, torch.tensor(lengths), torch.tensor(k_values))
    for clip, actual, length, k in zip(batch, pooled, lengths, k_values, strict=True):
        expected = torch.stack([pool_row_k_max(row[:length], k) for row in clip])
        assert torch.equal(actual[:, :k], expected)
