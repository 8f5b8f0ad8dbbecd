"""Training by gradient descent, with a warmup, constant-rate and linear decay schedule.

After calibration on the validation set, the decay phase is repeated on all clips.
"""

import copy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Adagrad, Adam, AdamW, Optimizer

from emocnn.checkpoint.format import Checkpoint
from emocnn.data.labels import match_classes
from emocnn.errors import CorpusError
from emocnn.nets.heads import Head
from emocnn.nets.predictor import Predictor
from emocnn.training.dataset import Dataset
from emocnn.training.recipes import Recipe
from emocnn.training.ridge import LinearProbe
from emocnn.training.sampler import FrameSampler, Sampler, ValueSampler
from emocnn.training.trainer import FitResult, Trainer, TrainingJob, create_predictor
from emocnn.utils.device import is_out_of_memory
from emocnn.utils.tensors import Ints

_MUON_MOMENTUM = 0.9
# The quintic Newton-Schulz iteration of Jordan et al., "Muon" (2024).
_LINEAR, _CUBIC, _QUINTIC, _ITERATION_COUNT = 3.4445, -4.7750, 2.0315, 4
_WARMUP_FRACTION = 0.05


class Muon:
    """Muon for the hidden layers' weight matrices, and AdamW for the other parameters.

    ``torch.optim.Muon`` computes in bfloat16, which is slow on most CPUs.
    """

    def __init__(self, network: nn.Module, weight_decay: float) -> None:
        self._weight_decay, self._velocities, others = weight_decay, {}, []
        for name, parameter in network.named_parameters():
            if not parameter.requires_grad:
                continue
            if parameter.ndim > 1 and name.endswith("weight") and not name.startswith("output"):
                self._velocities[parameter] = torch.zeros_like(parameter)
            else:
                others.append(parameter)
        adam_decay = min(weight_decay, 0.01)
        self._adam = AdamW(others, betas=(0.9, 0.99), weight_decay=adam_decay, fused=True)
        self.param_groups = self._adam.param_groups

    @torch.no_grad()
    def step(self) -> None:
        self._adam.step()
        learning_rate = self.param_groups[0]["lr"]
        for parameter, velocity in self._velocities.items():
            assert parameter.grad is not None
            velocity.lerp_(parameter.grad, 1 - _MUON_MOMENTUM)
            update = _orthogonalize_matrix(parameter.grad.lerp(velocity, _MUON_MOMENTUM).flatten(1))
            scale = 0.2 * max(update.shape) ** 0.5  # Matches the RMS of AdamW's updates.
            parameter.mul_(1 - learning_rate * self._weight_decay)
            parameter.sub_(update.reshape(parameter.shape), alpha=learning_rate * scale)


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    if len(matrix) > matrix.shape[1]:
        return _orthogonalize_matrix(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(_ITERATION_COUNT):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=_LINEAR)
    return matrix


def _create_optimizer(network: nn.Module, recipe: Recipe) -> Muon | Optimizer:
    if recipe.optimizer == "muon":
        return Muon(network, recipe.weight_decay)
    optimizer_type = Adam if recipe.optimizer == "adam" else Adagrad
    return optimizer_type(network.parameters(), weight_decay=recipe.weight_decay)


def _restore_for_fine_tuning(base: Checkpoint, recipe: Recipe, head: Head) -> Predictor:
    """Keep the output weights of each name that ``base`` has, and give new ones their mean."""
    is_same_task = base.head.target_name == head.target_name
    matches = match_classes(head.names, base.head.names) if is_same_task else {}
    rows = [base.head.names.index(matches[name]) if name in matches else -1 for name in head.names]
    weights = dict(base.weights, temperature=np.ones(1, np.float32))
    for name, array in base.weights.items():
        if name.startswith(("network.output.", "network.probe.")):
            new_row = is_same_task * array.mean(axis=0, keepdims=True)
            weights[name] = np.concatenate([array, new_row])[rows]
    config = replace(base.network_config, output_size=len(head.names))
    return Predictor.restore(config, head, weights, recipe.dropout)


class GradientDescentTrainer(Trainer):
    def __init__(self, dataset: Dataset, job: TrainingJob) -> None:
        super().__init__(dataset, job)
        self._epoch_count = job.recipe.get_epoch_count(len(dataset))
        self._decay_start = self._epoch_count - int(job.recipe.decay_fraction * self._epoch_count)
        self._rng, self._accumulation_steps = np.random.default_rng(job.seed), 1

    def _fit_split(self, training: Dataset, validation: Dataset) -> FitResult:
        job, recipe, observer = self.job, self.job.recipe, self.job.runtime.observer
        if job.base_checkpoint:
            predictor = _restore_for_fine_tuning(job.base_checkpoint, recipe, job.head)
        else:
            predictor = create_predictor(training, recipe, job.head)
        predictor.to(job.runtime.device).train()
        optimizer = _create_optimizer(predictor.network, recipe)
        if probe := self._create_probe(predictor):
            predictor.network.get_submodule("probe").load_state_dict(probe.partial_fit(training))
        sampler = self._create_sampler(training, predictor)
        refit_epochs = range(self._decay_start, self._epoch_count if self.can_refit else 0)
        epochs, task = [*range(self._epoch_count), *refit_epochs], f"Training {recipe.architecture}"
        for index, epoch in enumerate(observer.track(epochs, task, len(epochs))):
            if index == self._decay_start:
                snapshot = copy.deepcopy((predictor, optimizer))
            if index == self._epoch_count:
                predictor, optimizer = snapshot
                if probe:
                    state = probe.partial_fit(validation)
                    predictor.network.get_submodule("probe").load_state_dict(state)
                del sampler  # Releases its copy of the dataset on the GPU.
                sampler = self._create_sampler(self.dataset, predictor)
            loss = self._train_epoch(epoch, predictor, optimizer, sampler)
            if index < self._epoch_count:
                is_decaying = epoch >= self._decay_start
                result = self._validate_epoch(predictor, validation, epoch + 1, loss, is_decaying)
                self.curve.append(result.epoch)
                observer.epoch(result.epoch)
        if refit_epochs:
            return result.with_refitted_predictor(predictor, len(refit_epochs))
        return result if recipe.decay_fraction else self.best_result or result

    def _create_probe(self, predictor: Predictor) -> LinearProbe | None:
        if not predictor.config.hyperparameters.get("summary"):
            return None
        return LinearProbe(predictor, self.job.recipe.probe_penalty, len(self.dataset))

    def _create_sampler(self, dataset: Dataset, predictor: Predictor) -> Sampler:
        recipe = self.job.recipe
        if self.job.base_checkpoint:  # A new teacher would cause catastrophic forgetting.
            recipe = replace(recipe, is_distilled=False)
        sampler_type = FrameSampler if recipe.input_kind == "frames" else ValueSampler
        return sampler_type(dataset, recipe, predictor)

    def _train_epoch(
        self, epoch: int, predictor: Predictor, optimizer: Muon | Optimizer, sampler: Sampler
    ) -> float:
        batches, losses = list(sampler.sample_epoch(self._rng)), []
        for step, clip_indices in enumerate(batches):
            losses.append(self._compute_gradients(predictor, sampler, clip_indices))
            learning_rate = self._get_learning_rate(epoch + (step + 0.5) / len(batches))
            optimizer.param_groups[0]["lr"] = learning_rate
            optimizer.step()
        if not np.isfinite(loss := torch.stack(losses).mean().item()):
            raise CorpusError(
                f"training diverged (loss {loss}); lower --learning-rate, or check the features "
                "for outliers"
            )
        return loss

    def _get_learning_rate(self, epoch: float) -> float:
        recipe, start, end = self.job.recipe, self._decay_start, self._epoch_count
        peak = recipe.get_peak_learning_rate(is_fine_tuning=bool(self.job.base_checkpoint))
        if not recipe.decay_fraction:
            return peak
        decay = (end - epoch) / (end - start) if epoch > start else 1
        return peak * min(epoch / (_WARMUP_FRACTION * end), decay)

    def _compute_gradients(self, predictor: Predictor, sampler: Sampler, batch: Ints) -> Tensor:
        """Return the batch's loss. Running out of memory doubles the gradient accumulation."""
        while True:
            predictor.zero_grad()
            step_count, losses = self._accumulation_steps, []
            try:
                for clip_indices in np.array_split(batch, step_count):
                    losses.append(sampler.compute_loss(predictor, clip_indices, self._rng))
                    (losses[-1] / step_count).backward()
                return torch.stack(losses).detach().mean()
            except RuntimeError as error:
                if not is_out_of_memory(error) or 4 * step_count > len(batch):
                    raise
                self._accumulation_steps *= 2
