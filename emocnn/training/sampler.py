"""Mini-batch sampling, input noise and the training loss."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from emocnn.nets.predictor import Predictor
from emocnn.training.dataset import Dataset, ExampleStore
from emocnn.training.recipes import Recipe
from emocnn.training.ridge import KernelTeacher, read_scaled_values
from emocnn.utils.device import copy_to_device, is_out_of_memory
from emocnn.utils.tensors import Ints

_CROP_SCALE_RANGE = (0.6, 1.2)  # Relative to the batch's median length.
_MAX_CROP_FRAMES = 1000
_MAX_SHARED_MEMORY_BYTES = 2**31  # For a GPU that shares the memory of the CPU.
_COPY_BLOCK_BYTES = 2**26


class Sampler(ABC):
    """Draws one random example for each clip in a batch."""

    def __init__(self, dataset: Dataset, recipe: Recipe, predictor: Predictor) -> None:
        self.dataset, self._recipe, self._head = dataset, recipe, predictor.head
        self._device = predictor.temperature.device
        self._targets = torch.from_numpy(self._head.encode_targets(dataset.clips)).to(self._device)
        self._weights = torch.from_numpy(dataset.compute_clip_weights(self._head)).to(self._device)
        self._batch_count = max(1, round(len(dataset) / recipe.batch_size))

    def sample_epoch(self, rng: Generator) -> Iterable[Ints]:
        """Return clip indices in batches of nearly equal size."""
        return np.array_split(rng.permutation(len(self.dataset)), self._batch_count)

    @abstractmethod
    def compute_loss(self, predictor: Predictor, clip_indices: Ints, rng: Generator) -> Tensor: ...

    def _compute_target_loss(self, logits: Tensor, clip_indices: Ints) -> Tensor:
        indices = copy_to_device(clip_indices, self._device)
        targets = self._targets[indices]
        losses = self._head.compute_loss(logits, targets, self._recipe.label_smoothing)
        return (losses * self._weights[indices]).mean()


class ValueSampler(Sampler):
    """Adds noise to feature vectors. Distillation also applies mixup, labeled by the teacher."""

    def __init__(self, dataset: Dataset, recipe: Recipe, predictor: Predictor) -> None:
        super().__init__(dataset, recipe, predictor)
        self._rows = rows = read_scaled_values(dataset, predictor, dataset.get_example_indices())
        self._first_rows = np.cumsum(dataset.example_counts) - dataset.example_counts
        self._teacher = KernelTeacher(dataset, self._head, rows) if recipe.is_distilled else None

    def sample_epoch(self, rng: Generator) -> Iterable[Ints]:
        """Sample with replacement by weight for distillation, whose loss is unweighted."""
        if self._teacher is None:
            return super().sample_epoch(rng)
        weights = self._weights.cpu().numpy().astype(np.float64)  # Apple's GPUs have no float64.
        shape = (max(self._recipe.min_batch_count, self._batch_count), self._recipe.batch_size)
        return rng.choice(len(weights), shape, p=weights / weights.sum())

    def compute_loss(self, predictor: Predictor, clip_indices: Ints, rng: Generator) -> Tensor:
        offsets = rng.integers(self.dataset.example_counts[clip_indices])
        rows = self._rows[copy_to_device(self._first_rows[clip_indices] + offsets, self._device)]
        noise = self._recipe.noise_std * torch.randn_like(rows)
        if self._teacher is None:
            return self._compute_target_loss(predictor.network(rows + noise), clip_indices)
        rows = rows.lerp(rows.roll(1, 0), torch.rand_like(rows[:, :1]) / 2) + noise
        return torch.nn.functional.mse_loss(predictor.network(rows), self._teacher(rows))


class FrameSampler(Sampler):
    """Takes a random crop of each example, and adds a random offset to each channel."""

    def __init__(self, dataset: Dataset, recipe: Recipe, predictor: Predictor) -> None:
        super().__init__(dataset, recipe, predictor)
        self._store = dataset.store
        self._device_frames: Tensor | None = None
        if self._device.type != "cpu":
            self._device_frames = _copy_store_to_device(self._store, self._device)

    def compute_loss(self, predictor: Predictor, clip_indices: Ints, rng: Generator) -> Tensor:
        logits = self._compute_logits(predictor, clip_indices, 0, rng)
        return self._compute_target_loss(logits, clip_indices)

    def _compute_logits(
        self, predictor: Predictor, clip_indices: Ints, shift: Tensor | int, rng: Generator
    ) -> Tensor:
        offsets = rng.integers(self.dataset.example_counts[clip_indices])
        frames, lengths = self._read_crops(self.dataset.first_examples[clip_indices] + offsets, rng)
        frames = predictor.scaler(frames.float())
        noise = torch.randn(len(frames), self._store.width, device=self._device)
        frames += (self._recipe.noise_std * noise + shift)[:, None]
        logits: Tensor = predictor.network(frames, copy_to_device(lengths, self._device))
        return logits

    def _read_crops(self, indices: Ints, rng: Generator) -> tuple[Tensor, Ints]:
        """Return frames and lengths. Short examples repeat, as padding would bias batch norm."""
        lengths = self._store.lengths[indices]
        size = min(int(lengths.max()), _MAX_CROP_FRAMES)
        if self._recipe.has_random_crops:
            size = int(np.ceil(rng.uniform(*_CROP_SCALE_RANGE) * min(np.median(lengths), size)))
        crop_lengths = np.minimum(lengths, size)
        starts = self._store.starts[indices] + rng.integers(lengths - crop_lengths + 1)
        steps = np.arange(size) % crop_lengths[:, None]
        lengths = np.full_like(lengths, size) if self._recipe.has_random_crops else crop_lengths
        if self._device_frames is not None:
            row_indices = copy_to_device(starts[:, None] + steps, self._device)
            return self._device_frames[row_indices], lengths
        frames = self._store.read_rows(starts, crop_lengths)
        if crop_lengths.min() < size:
            frames = frames[np.arange(len(indices))[:, None], steps]
        return copy_to_device(frames, self._device), lengths


def _copy_store_to_device(store: ExampleStore, device: torch.device) -> Tensor | None:
    """Return all rows of ``store``, or None if they would leave ``device`` too little memory."""
    max_bytes = _MAX_SHARED_MEMORY_BYTES
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        max_bytes = (torch.cuda.mem_get_info(device)[0] + cached_bytes) // 2
    if (byte_count := store.path.stat().st_size) > max_bytes:
        return None
    try:
        content = torch.empty(byte_count, dtype=torch.uint8, device=device)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return None
    with store.path.open("rb") as file:
        for block in content.split(_COPY_BLOCK_BYTES):
            block.copy_(torch.from_numpy(np.fromfile(file, np.uint8, len(block))))
    return content.view(getattr(torch, store.dtype.name)).view(-1, store.width)
