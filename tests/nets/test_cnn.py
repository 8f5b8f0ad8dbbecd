"""The IS09 CNNs, against reference convolutions."""

import math

import pytest
import torch
from torch.nn import functional

from emocnn.features import is09
from emocnn.nets.cnn import AttentionCnn, MultiscaleCnn, reshape_to_grid


def convolve_with_same_padding(grid, layer):
    kernel_size, stride, padding = layer.weight.shape[-1], layer.stride[0], []
    for length in (grid.shape[3], grid.shape[2]):
        total = max(0, (math.ceil(length / stride) - 1) * stride + kernel_size - length)
        padding += [total // 2, total - total // 2]
    return functional.conv2d(functional.pad(grid, padding), layer.weight, layer.bias, stride)


def test_grid_axes_are_delta_descriptor_and_functional():
    grid = reshape_to_grid(torch.arange(384.0)[None])[0].long()
    assert is09.COLUMNS[grid[0, 0, 0]] == "pcm_RMSenergy_sma_max"
    assert is09.COLUMNS[grid[0, 15, 5]] == "F0_sma_amean"
    assert is09.COLUMNS[grid[1, 3, 11]] == "pcm_fftMag_mfcc_sma_de[3]_kurtosis"


def test_attention_mask_is_normalized_and_receives_gradients():
    network, values = AttentionCnn(384, 5), torch.randn(4, 384)
    network(values).square().sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in network.branch.parameters())
    assert torch.allclose(network.compute_mask(values).sum(1), torch.ones(4, 8, 6))


@pytest.mark.parametrize("is_training", [True, False])
def test_multiscale_logits_and_gradients_match_reference_convolutions(is_training):
    network = MultiscaleCnn(384, 5).double().train(is_training)
    values = torch.randn(3, 384).double()
    grid = values.reshape(3, 2, 16, 12)
    for block in [network.first, *network.rest]:
        branches = [convolve_with_same_padding(grid, layer).relu() for layer in block.kernels]
        grid = torch.stack(branches).amax(0)
    outputs = [network.output(grid), network(values)]
    assert torch.allclose(*outputs)
    gradients = [torch.autograd.grad(x.square().sum(), network.parameters()) for x in outputs]
    assert all(map(torch.allclose, *gradients, strict=True))
