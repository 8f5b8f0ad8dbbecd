"""Whisper's encoder as a GPU runs it: padded batches, sorted by length and pooled on the device."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from emocnn.features.base import Features
from emocnn.features.whisper_encoder import WhisperEncoder
from emocnn.utils.device import copy_to_device, run_on_device_thread
from emocnn.utils.tensors import Batch, Floats, run_batched

_MAX_BATCH_FRAMES = 2**15  # 328 s. Pooling them takes about 1.5 GB with Whisper large.


class BatchedEncoder:
    """Thread-safe. The last ``silence_steps`` output steps of a spectrogram are not pooled."""

    def __init__(self, module: WhisperEncoder, silence_steps: int) -> None:
        self._module, self._silence_steps = module, silence_steps

    def compute_states(self, mels: Sequence[Floats]) -> list[Floats]:
        """Return the (time, output blocks, width) states of each (time, bands) spectrogram."""
        forward = self._module.encode_batch
        return run_on_device_thread(partial(run_batched, forward, mels, _MAX_BATCH_FRAMES))

    def compute_features(self, mels: Sequence[Floats], *, with_frames: bool) -> list[Features]:
        """Return each spectrogram's pooled states, which are an eighth of their size or less."""
        forward = partial(self._embed_batch, with_frames=with_frames)
        return run_on_device_thread(partial(run_batched, forward, mels, _MAX_BATCH_FRAMES))

    @torch.no_grad()
    def _embed_batch(self, batch: Batch, *, with_frames: bool) -> list[Features]:
        variant, parameter = self._module.variant, next(self._module.parameters())
        step_counts = (batch["lengths"] + 1) // 2 - self._silence_steps
        frame_counts = -(-step_counts // variant.frame_stride) * with_frames
        mel, lengths, device_step_counts = (
            copy_to_device(array, parameter.device)
            for array in (batch["frames"], batch["lengths"], step_counts)
        )
        # The squares of Whisper's outlier channels overflow in half precision.
        states = self._module(mel.to(parameter.dtype), lengths).float()
        if variant.is_normalized:
            states = functional.layer_norm(states, states.shape[-1:])
        pooled = states[:, :, variant.pooled_outputs].flatten(2)
        outputs = (
            _pool_statistics(pooled, device_step_counts),
            _pool_frames(
                states.flatten(2), device_step_counts, int(frame_counts.max()), variant.frame_stride
            ),
        )
        values, frames = (np.asarray(output.cpu()) for output in outputs)
        return [Features(values[row], frames[row, :n]) for row, n in enumerate(frame_counts)]


def _pool_statistics(states: Tensor, lengths: Tensor) -> Tensor:
    """(batch, time, width) -> (batch, 2 * width): the mean and deviation within ``lengths``."""
    steps = torch.arange(states.shape[1], device=states.device)
    is_padding = steps[:, None] >= lengths[:, None, None]
    mean = states.masked_fill(is_padding, 0).sum(1) / lengths[:, None]
    squares = (states - mean[:, None]).masked_fill_(is_padding, 0).square_()
    return torch.cat([mean, (squares.sum(1) / lengths[:, None]).sqrt()], dim=1)


def _pool_frames(states: Tensor, lengths: Tensor, frame_count: int, stride: int) -> Tensor:
    """Return float16 means of ``stride`` steps each. A sequence's last step fills its last mean."""
    rows = torch.arange(len(states), device=states.device)[:, None]
    steps = torch.arange(frame_count * stride, device=states.device).minimum(lengths[:, None] - 1)
    groups: Tensor = states[rows, steps].unflatten(1, (frame_count, stride))
    return groups.mean(2).half()
