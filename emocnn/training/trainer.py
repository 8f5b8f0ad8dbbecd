"""What all trainers share: the validation split, seeding, calibration and the checkpoint."""

import copy
import os
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import compress

import numpy as np
import torch

from emocnn import __version__
from emocnn.callbacks import Epoch
from emocnn.checkpoint.format import Checkpoint, Provenance
from emocnn.config import RuntimeConfig
from emocnn.data.cells import get_canonical_id
from emocnn.data.deduplication import find_exact_duplicates
from emocnn.data.splits import Split, has_multiple_speakers, make_validation_split
from emocnn.data.types import get_corpus_names
from emocnn.features.normalization import SpeakerNormalizer
from emocnn.nets.heads import Head, pool_logits
from emocnn.nets.predictor import Predictor
from emocnn.nets.registry import NetworkConfig
from emocnn.training.dataset import Dataset
from emocnn.training.recipes import Recipe
from emocnn.utils.device import enable_determinism, enable_fast_matmul
from emocnn.utils.parallel import get_cpu_count
from emocnn.utils.tensors import Floats, Mask, run_batched
from emocnn.utils.text import describe_error, natural_sort_key

_MAX_THREADS = 8  # These networks are too small to scale further.
_BATCH_CLIPS, _BATCH_FRAMES = 512, 2**12


@dataclass(frozen=True)
class TrainingJob:
    """``base_checkpoint`` is a model to fine-tune. ``runtime.device`` must not be ``auto``."""

    recipe: Recipe
    head: Head
    seed: int = 0
    base_checkpoint: Checkpoint | None = None
    runtime: RuntimeConfig = field(default_factory=lambda: RuntimeConfig("cpu"))


@dataclass(frozen=True, eq=False)
class FitResult:
    """A calibrated predictor and its last validation."""

    predictor: Predictor
    epoch: Epoch
    confusion_matrix: list[list[int]]
    decay_epoch_count: int = 0

    def with_refitted_predictor(self, refitted: Predictor, decay_epoch_count: int = 0) -> FitResult:
        """Transfer the calibration to a predictor that was trained on the validation set too."""
        refitted.temperature.copy_(self.predictor.temperature)
        refitted.head = self.predictor.head
        return replace(self, predictor=refitted.eval(), decay_epoch_count=decay_epoch_count)


class Trainer(ABC):
    """``best_result`` has the lowest validation loss so far, and survives an interrupt."""

    def __init__(self, dataset: Dataset, job: TrainingJob) -> None:
        dataset = dataset.with_input_kind(job.recipe.input_kind)
        self.dataset = dataset if job.recipe.is_augmented else dataset.without_augmentation()
        self.job, self.split = job, _select_validation_split(dataset, job)
        self.can_refit = self.split.name != "dev"  # A corpus's dev split is never trained on.
        self.curve: list[Epoch] = []
        self.best_result: FitResult | None = None

    def fit(self) -> FitResult:
        """Train reproducibly, and restore torch's thread count and RNG state afterwards."""
        runtime, split, thread_count = self.job.runtime, self.split, torch.get_num_threads()
        gpus = [torch.cuda.current_device()] if runtime.device == "cuda" else []
        with enable_fast_matmul(), enable_determinism(runtime.device), torch.random.fork_rng(gpus):
            torch.manual_seed(self.job.seed)
            torch.set_num_threads(runtime.jobs or min(get_cpu_count(), thread_count, _MAX_THREADS))
            try:
                return self._fit_split(*map(self.dataset.subset, (split.train, split.test)))
            finally:
                torch.set_num_threads(thread_count)

    @abstractmethod
    def _fit_split(self, training: Dataset, validation: Dataset) -> FitResult: ...

    def _validate_epoch(
        self, predictor: Predictor, dataset: Dataset, number: int, loss: float, is_decaying: bool
    ) -> FitResult:
        head, predictor = self.job.head, copy.deepcopy(predictor).eval()
        logits = compute_clip_logits(predictor, dataset)
        targets = head.encode_targets(dataset.clips)
        temperature, validation_loss = head.fit_temperature(logits, targets)
        predictor.temperature.fill_(temperature)
        logits = logits / temperature
        predictor.head = replace(head, neutral_logits=head.compute_neutral_logits(logits, targets))
        metric = {f"validation_{head.metric_name.lower()}": head.compute_metric(logits, targets)}
        epoch = Epoch(number, loss, validation_loss, finishing=is_decaying, **metric)
        result = FitResult(predictor, epoch, head.compute_confusion_matrix(logits, targets))
        if self.best_result is None or validation_loss <= self.best_result.epoch.validation_loss:
            self.best_result = result
        return result

    def build_checkpoint(
        self,
        result: FitResult,
        normalizer: SpeakerNormalizer | None = None,
        base_model: str | None = None,
        *,
        is_interrupted: bool = False,
    ) -> Checkpoint:
        """Return ``result`` as a checkpoint. ``base_model`` names the fine-tuned model."""
        dataset, job, split, spec = self.dataset, self.job, self.split, self.dataset.feature_spec
        speakers, terms = set(dataset.speakers), spec.licence_terms
        hashes = np.unique(dataset.hashes if self.can_refit else dataset.hashes[split.train])
        if base := job.base_checkpoint:
            speakers |= set(base.provenance.speakers)
            terms = tuple(dict.fromkeys(base.licence_terms + terms))
            hashes = np.union1d(hashes, base.training_hashes)
        counts = Counter(name for c in dataset.clips for name in c.ratings or [c.label or ""])
        corpus_names, validation = get_corpus_names(dataset.clips), dataset.subset(split.test)
        provenance = Provenance(
            input_names=[os.path.basename(name) for key, name in corpus_names.items() if key],
            clip_counts=dict(sorted(counts.items())),
            speakers=sorted(speakers, key=natural_sort_key),
            validated_on=split.name,  # type: ignore[arg-type]
            validation_speakers=[] if split.name == "clips" else validation.speakers,
            validation_score=result.epoch.validation_score,
            confusion_matrix=result.confusion_matrix,
            validated_epoch=result.epoch.number if self.curve else 0,
            decay_epoch_count=result.decay_epoch_count,
            seed=job.seed,
            base_model=base_model and os.path.basename(base_model),
            emocnn_version=__version__,
            recipe=job.recipe.name,
            is_interrupted=is_interrupted,
            trained_at=_get_timestamp(),
            hyperparameters=job.recipe.get_training_hyperparameters(is_fine_tuning=bool(base)),
        )
        try:
            graph = result.predictor.export_onnx()
        except Exception as error:  # No exporter error may lose the trained weights.
            graph = b""
            job.runtime.observer.note(
                f"Warning: ONNX export failed ({describe_error(error)}), so prediction will use "
                "torch, which starts more slowly"
            )
        return Checkpoint(
            feature_set_name=spec.name,
            encoder_digest=spec.digest,
            chunker=spec.chunker,
            speaker_normalizer=normalizer,
            network_config=result.predictor.config,
            head=result.predictor.head,
            provenance=provenance,
            licence_terms=terms,
            weights=result.predictor.get_weights(),
            graph=graph,
            training_hashes=hashes,
        )


def create_predictor(dataset: Dataset, recipe: Recipe, head: Head) -> Predictor:
    """Return an untrained predictor whose scaler is fitted on ``dataset``."""
    sizes = dataset.store.width, len(head.names)
    config = NetworkConfig(recipe.architecture, *sizes, recipe.scaler, recipe.hyperparameters)
    predictor = Predictor(config, head, recipe.dropout)
    predictor.scaler.fit(torch.from_numpy(dataset.sample_rows()))
    return predictor


def compute_clip_logits(predictor: Predictor, dataset: Dataset) -> Floats:
    """Return the (clips, outputs) pooled logits that ``predict`` computes, before any prior."""
    dataset = dataset.with_input_kind(predictor.config.input_kind).without_augmentation()
    pooled, shrinkage_seconds = [], dataset.feature_spec.chunker.shrinkage_seconds
    batch_count = -(-len(dataset) // _BATCH_CLIPS)
    for batch in map(dataset.subset, np.array_split(np.arange(len(dataset)), batch_count)):
        indices = batch.get_example_indices()
        examples = list(dataset.store.iter_examples(indices))
        outputs = run_batched(predictor.compute_logits, examples, _BATCH_FRAMES, keep_half=True)
        logits = predictor.head.center_logits(np.array(outputs))
        seconds = dataset.example_seconds[indices]
        for rows in np.split(np.arange(len(indices)), batch.example_counts.cumsum()[:-1]):
            pooled.append(pool_logits(logits[rows], seconds[rows], shrinkage_seconds))
    return np.array(pooled)


def _select_validation_split(dataset: Dataset, job: TrainingJob) -> Split:
    """For fine-tuning, prefer validation speakers that the base model was not trained on."""
    groups, base = dataset.duplicate_groups, job.base_checkpoint
    split = make_validation_split(dataset.clips, groups, job.seed)
    if not base or not (is_seen := _find_seen_speaker_clips(base, dataset))[split.test].any():
        return split
    unseen = dataset.subset(unseen_indices := np.flatnonzero(~is_seen))
    if split.name == "speakers" and has_multiple_speakers(unseen.clips):
        unseen_split = make_validation_split(unseen.clips, unseen.duplicate_groups, job.seed)
        if unseen_split.name == "speakers":
            held_out = unseen_indices[unseen_split.test]
            return Split("speakers", np.flatnonzero(~np.isin(groups, groups[held_out])), held_out)
    return split if split.name == "dev" else Split("heard", split.train, split.test)


def _find_seen_speaker_clips(checkpoint: Checkpoint, dataset: Dataset) -> Mask:
    """Return which clips have a speaker in the checkpoint's training set, by ID or by any clip."""
    is_duplicate = find_exact_duplicates(dataset.hashes, checkpoint.training_hashes)
    speakers = [clip.speaker and get_canonical_id(clip.speaker) for clip in dataset.clips]
    seen = set(map(get_canonical_id, checkpoint.provenance.speakers))
    seen.update(filter(None, compress(speakers, is_duplicate)))
    return np.asarray(is_duplicate | np.array([speaker in seen for speaker in speakers]))


def _get_timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")
