"""Padding masks, and untrained poolings from (batch, time, channels) frames to (batch, size).

A pooling expects zeros beyond each sequence's length.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from emocnn.features import is09

_FILTER_COUNT, _KERNEL_SIZE, _STRIDE = 2048, 5, 2
_DILATIONS = (1, 2, 4, 8)
_CHANNELS_PER_FILTER = 4
_ZERO_MEAN_FRACTION = 0.7  # These filters respond to changes only, not to the level.


def create_length_mask(lengths: Tensor, max_length: int) -> Tensor:
    """Return a (batch, 1, max_length) mask that is false on padding."""
    return torch.arange(max_length, device=lengths.device) < lengths[:, None, None]


def mask_padding(frames: Tensor, lengths: Tensor) -> Tensor:
    """Return (batch, time, channels) ``frames`` with zeros beyond each length."""
    # On a GPU, reading the minimum would synchronize with the host.
    if lengths.is_cpu and not torch.onnx.is_in_onnx_export() and lengths.min() == frames.shape[1]:
        return frames
    return frames * create_length_mask(lengths, frames.shape[1]).transpose(1, 2)


def compute_strided_length[Length: (int, Tensor)](length: Length, stride: int) -> Length:
    return (length + stride - 1) // stride


def unfold_frames(frames: Tensor, kernel_size: int, stride: int, dilation: int) -> Tensor:
    """Return (batch * steps, kernel_size * channels) patches: im2col is faster than conv1d."""
    if kernel_size == 1 and stride == 1:
        return frames.flatten(0, 1)
    padding = kernel_size // 2 * dilation
    steps = torch.arange(0, frames.shape[1], stride, device=frames.device)
    indices = steps[:, None] + dilation * torch.arange(kernel_size, device=frames.device)
    padded = functional.pad(frames, (0, 0, padding, padding))
    return padded.index_select(1, indices.flatten()).reshape(-1, kernel_size * int(frames.shape[2]))


class MeanPooling(nn.Module):
    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.size = channel_count

    def forward(self, frames: Tensor, lengths: Tensor) -> Tensor:
        return frames.sum(1) / lengths[:, None]


class StatisticsPooling(MeanPooling):
    """The mean and standard deviation of each channel."""

    def __init__(self, channel_count: int) -> None:
        super().__init__(2 * channel_count)

    def forward(self, frames: Tensor, lengths: Tensor) -> Tensor:
        mean = super().forward(frames, lengths)
        variance = super().forward(frames * frames, lengths) - mean * mean
        return torch.cat([mean, (variance.relu() + 1e-4).sqrt()], dim=1)


class RandomFilterPooling(nn.Module):
    """The mean and first temporal moment of random filters' responses.

    The filters are never trained, so they cannot overfit a small corpus.
    """

    taps: Tensor
    offsets: Tensor

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.size = _FILTER_COUNT + _FILTER_COUNT // 2
        shape = (len(_DILATIONS), _FILTER_COUNT // len(_DILATIONS))
        is_connected = torch.rand(*shape, 1, channel_count).argsort() < _CHANNELS_PER_FILTER
        taps = torch.randn(*shape, _KERNEL_SIZE, channel_count) * is_connected
        taps *= self._create_channel_gains(channel_count)
        zero_mean_taps = taps[:, : int(_ZERO_MEAN_FRACTION * shape[1])]
        zero_mean_taps -= zero_mean_taps.mean(dim=2, keepdim=True)
        taps = taps.flatten(2) / taps.flatten(2).norm(dim=2, keepdim=True)
        self.register_buffer("taps", taps.transpose(1, 2).contiguous())
        self.register_buffer("offsets", torch.randn(shape) / 2)

    def _create_channel_gains(self, channel_count: int) -> Tensor:
        return torch.ones(channel_count)

    def forward(self, frames: Tensor, lengths: Tensor) -> Tensor:
        step_counts = compute_strided_length(lengths, _STRIDE)[:, None, None]
        steps = torch.arange(compute_strided_length(frames.shape[1], _STRIDE), device=frames.device)
        uniform = create_length_mask(step_counts[:, 0, 0], steps.shape[0]) / step_counts
        weights = torch.cat([uniform, uniform * ((2 * steps + 1) / step_counts - 1)], dim=1)
        pooled = []
        for index, dilation in enumerate(_DILATIONS):
            patches = unfold_frames(frames, _KERNEL_SIZE, _STRIDE, dilation)
            responses = torch.addmm(self.offsets[index], patches, self.taps[index]).relu_()
            pooled.append(weights @ responses.reshape(frames.shape[0], -1, self.taps.shape[2]))
        means, temporal_moments = torch.cat(pooled, dim=2).unbind(1)
        return torch.cat([(means + 1e-4).sqrt(), temporal_moments[:, ::2]], dim=1)


class ProsodyFilterPooling(RandomFilterPooling):
    """For IS09 descriptors, of which prosody predicts emotion best and the high MFCCs worst."""

    def _create_channel_gains(self, channel_count: int) -> Tensor:
        gains = torch.ones(channel_count)
        gains[is09.MFCC_SLICE] = torch.linspace(1, 0.3, 12)
        gains[[is09.ENERGY_INDEX, is09.VOICING_INDEX, is09.PITCH_INDEX]] = torch.tensor([3.0, 2, 3])
        return gains


POOLINGS: dict[str, type[MeanPooling | RandomFilterPooling]] = {
    "means": MeanPooling,
    "moments": StatisticsPooling,
    "filters": RandomFilterPooling,
    "prosody filters": ProsodyFilterPooling,
}
