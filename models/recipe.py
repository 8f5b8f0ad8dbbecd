"""The built-in models' recipe: the DCNN, made invariant to how ordinary speech varies.

Ordinary speech has thousands of speakers, languages and microphones, and hardly any emotion. Its
variation is added to the actors' frames, and to the covariance of the probe, which is a linear
discriminant here. Some of it is trained on as neutral, and some is shifted by an actor's emotion,
since the acted corpora have only a few dozen distinct sentences.
"""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from emocnn.checkpoint.format import Checkpoint, EnrollmentHead
from emocnn.config import RuntimeConfig, TrainingConfig
from emocnn.features.registry import open_feature_set
from emocnn.nets.predictor import Predictor
from emocnn.training.dataset import Dataset
from emocnn.training.gradient_descent import GradientDescentTrainer
from emocnn.training.recipes import Recipe, get_recipe
from emocnn.training.ridge import iter_pooled_features
from emocnn.training.sampler import FrameSampler
from emocnn.training.trainer import TrainingJob, compute_clip_logits
from emocnn.utils.tensors import Floats, Ints, Mask
from models.data import HEAD, ORDINARY
from models.discriminant import DiscriminantSettings, fit_discriminant
from models.embedding import Embeddings
from models.settings import ModelSettings

_EPOCH_COUNT, _BATCH_SIZE = 10, 64

type SoftLabels = Mapping[str, Floats]  # A teacher's probabilities, by file.


def train_model(
    settings: ModelSettings,
    embeddings: Embeddings,
    runtime: RuntimeConfig,
    soft_labels: SoftLabels | None = None,
    seed: int = 0,
) -> Checkpoint:
    """Return a checkpoint trained on all of ``embeddings``, both acted and ordinary speech."""
    default_recipe = get_recipe("dcnn", open_feature_set(settings.features), TrainingConfig())
    recipe = replace(
        default_recipe,
        hyperparameters={**default_recipe.hyperparameters, "summary": settings.summary},
        name="built-in",
        epochs=_EPOCH_COUNT,
        decay_fraction=0.5,
        noise_std=settings.noise_std,
    )
    job = TrainingJob(recipe, HEAD, seed, runtime=runtime)
    trainer = _InvariantTrainer(embeddings, job, settings, soft_labels or {})
    result = trainer.fit()
    checkpoint, ordinary = trainer.build_checkpoint(result), trainer.ordinary
    provenance = replace(
        checkpoint.provenance,
        input_names=[*checkpoint.provenance.input_names, *ORDINARY],
        clip_counts={**checkpoint.provenance.clip_counts, "ordinary speech": len(ordinary)},
    )
    temperature = float(result.predictor.temperature)
    prior = [round(settings.everyday_logits.get(name, 0) / temperature, 3) for name in HEAD.names]
    return replace(
        checkpoint,
        head=replace(checkpoint.head, everyday_logits=tuple(prior)),
        provenance=provenance,
        licence_terms=(settings.licence, *checkpoint.licence_terms),
        training_hashes=np.union1d(checkpoint.training_hashes, ordinary.hashes),
        enrollment_head=_fit_enrollment_head(trainer, result.predictor, settings.enrollment_probe),
    )


def compute_soft_labels(teacher: Checkpoint, dataset: Dataset, device: str) -> SoftLabels:
    """Acted speech gets the balanced prior, and ordinary speech the everyday one."""
    predictor = Predictor.restore(teacher.network_config, teacher.head, teacher.weights).to(device)
    logits = compute_clip_logits(predictor, dataset)
    logits[find_ordinary_clips(dataset)] += teacher.head.get_prior_offsets("everyday")
    return dict(zip((c.file for c in dataset.clips), HEAD.activate(logits), strict=True))


def find_ordinary_clips(dataset: Dataset) -> Mask:
    return np.array([clip.corpus in ORDINARY for clip in dataset.clips])


def select_neutral_clips(dataset: Dataset) -> Dataset:
    return dataset.subset(np.flatnonzero([clip.label == "neutral" for clip in dataset.clips]))


def _fit_enrollment_head(
    trainer: _InvariantTrainer, predictor: Predictor, settings: DiscriminantSettings
) -> EnrollmentHead:
    """Return the probe for ``--baseline``, which may use features that differ between speakers."""
    predictor = copy.deepcopy(predictor)
    probe = trainer.fit_probe(predictor, trainer.dataset, settings)
    predictor.network.get_submodule("probe").load_state_dict(probe)
    weights = {f"network.probe.{name}": tensor.cpu().numpy() for name, tensor in probe.items()}
    neutral_logits = compute_clip_logits(predictor, select_neutral_clips(trainer.dataset)).mean(
        axis=0
    )
    return EnrollmentHead(weights, predictor.export_onnx(), tuple(neutral_logits.tolist()))


class _InvariantTrainer(GradientDescentTrainer):
    """Its ``dataset``, and so its validation split, holds acted speech only."""

    def __init__(
        self,
        embeddings: Embeddings,
        job: TrainingJob,
        settings: ModelSettings,
        soft_labels: SoftLabels,
    ) -> None:
        dataset = embeddings.dataset
        is_ordinary = find_ordinary_clips(dataset)
        super().__init__(dataset.subset(np.flatnonzero(~is_ordinary)), job)
        self.ordinary = dataset.subset(np.flatnonzero(is_ordinary))
        self._embeddings, self._settings, self._soft_labels = embeddings, settings, soft_labels

    def fit_probe(
        self, predictor: Predictor, acted: Dataset, settings: DiscriminantSettings
    ) -> dict[str, Tensor]:
        acted_rows, ordinary_rows = (
            self._scale_mean_frames(predictor, dataset)
            if self._settings.summary == "means"
            else torch.cat([rows for _, rows in iter_pooled_features(predictor, dataset)])
            for dataset in (acted, self.ordinary)
        )
        return fit_discriminant(acted, acted_rows, ordinary_rows, settings)

    def _scale_mean_frames(self, predictor: Predictor, dataset: Dataset) -> Tensor:
        means = self._embeddings.mean_frames[dataset.get_example_indices()]
        return predictor.scaler(means.to(predictor.temperature.device))

    def _create_probe(self, predictor: Predictor) -> None:
        """``_create_sampler`` fits the discriminant in place of the ridge regression."""

    def _create_sampler(self, dataset: Dataset, predictor: Predictor) -> _MixedSampler:
        probe = self.fit_probe(predictor, dataset, self._settings.probe)
        predictor.network.get_submodule("probe").load_state_dict(probe)
        all_data = self._embeddings.dataset
        is_used = find_ordinary_clips(all_data) | np.isin(
            all_data.first_examples, dataset.first_examples
        )
        mixed = all_data.subset(np.flatnonzero(is_used))
        mean_frames = self._scale_mean_frames(predictor, mixed)
        return _MixedSampler(
            mixed, mean_frames, self.job.recipe, predictor, self._settings, self._soft_labels
        )


class _MixedSampler(FrameSampler):
    """Clips are sampled by their weights, so an epoch is a fixed number of steps."""

    def __init__(
        self,
        dataset: Dataset,
        mean_frames: Tensor,
        recipe: Recipe,
        predictor: Predictor,
        settings: ModelSettings,
        soft_labels: SoftLabels,
    ) -> None:
        super().__init__(dataset, recipe, predictor)
        self._settings, self._is_ordinary = settings, find_ordinary_clips(dataset)
        is_ordinary = self._is_ordinary
        acted = dataset.subset(np.flatnonzero(~is_ordinary))
        self._sampling_weights = is_ordinary * settings.ordinary_fraction / is_ordinary.sum()
        self._sampling_weights[~is_ordinary] = acted.compute_clip_weights(HEAD) / len(acted)
        self._weights.fill_(1)
        if soft_labels:
            targets = self._targets.cpu().numpy()
            soft = [soft_labels.get(c.file, t) for c, t in zip(dataset.clips, targets, strict=True)]
            self._targets.lerp_(torch.from_numpy(np.array(soft)).to(self._targets), 0.5)
        is_acted_neutral = ~is_ordinary & [clip.label == "neutral" for clip in dataset.clips]
        self._ordinary_means = mean_frames[np.repeat(is_ordinary, dataset.example_counts)]
        acted_neutral_mean = mean_frames[np.repeat(is_acted_neutral, dataset.example_counts)].mean(
            0
        )
        self._domain_offset = self._ordinary_means.mean(0) - acted_neutral_mean
        first_means = mean_frames[np.cumsum(dataset.example_counts) - dataset.example_counts]
        self._emotion_offsets = _subtract_speaker_neutral(first_means, dataset)

    def sample_epoch(self, rng: np.random.Generator) -> Iterator[Ints]:
        shape = (self._settings.step_count // _EPOCH_COUNT, _BATCH_SIZE)
        probabilities = self._sampling_weights / self._sampling_weights.sum()
        yield from rng.choice(len(self.dataset), shape, p=probabilities)

    def compute_loss(self, predictor: Predictor, clips: Ints, rng: np.random.Generator) -> Tensor:
        settings, is_ordinary = self._settings, self._is_ordinary[clips]
        pairs = rng.integers(len(self._ordinary_means), size=(2, len(clips)))
        first, second = self._ordinary_means[pairs]
        shift = (first - second) * (settings.variation_scale / 2**0.5)
        shift += self._domain_offset * torch.rand_like(shift[:, :1]) * settings.max_domain_shift
        shift[is_ordinary] = 0
        is_transferred = (rng.random(len(clips)) < settings.transfer_fraction) & ~is_ordinary
        shift[is_transferred] = self._emotion_offsets[clips[is_transferred]]
        carriers = rng.choice(np.flatnonzero(self._is_ordinary), len(clips))
        inputs = np.where(is_transferred, carriers, clips)
        return self._compute_target_loss(self._compute_logits(predictor, inputs, shift, rng), clips)


def _subtract_speaker_neutral(rows: Tensor, dataset: Dataset) -> Tensor:
    """Return each clip's row minus the mean of its speaker's neutral rows, or else of all."""
    speaker_indices = np.unique([clip.speaker for clip in dataset.clips], return_inverse=True)[1]
    speakers = torch.from_numpy(speaker_indices).to(rows.device)
    is_neutral = np.array([clip.label == "neutral" for clip in dataset.clips])
    means = rows[is_neutral].mean(0).repeat(int(speakers.max()) + 1, 1)
    indices = speakers[is_neutral, None].expand(-1, rows.shape[1])
    means.scatter_reduce_(0, indices, rows[is_neutral], "mean", include_self=False)
    return rows - means[speakers]
