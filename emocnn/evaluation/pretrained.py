"""Evaluation of pretrained models, through the same pipeline as ``predict``."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from emocnn.audio import SAMPLE_RATE
from emocnn.callbacks import Observer, Skipped
from emocnn.checkpoint.format import Checkpoint
from emocnn.config import PredictionConfig, Prior, RuntimeConfig
from emocnn.data.deduplication import find_duplicates
from emocnn.data.labels import match_classes
from emocnn.data.types import Clip, ClipResult
from emocnn.errors import CorpusError, UsageError
from emocnn.evaluation.leakage import open_hashed_feature_set, report_training_overlap
from emocnn.evaluation.results import ExclusionReason, SystemOutputs, get_exclusion_reason
from emocnn.evaluation.scoring import reindex_columns
from emocnn.features.base import FeatureSet
from emocnn.features.normalization import validate_speakers
from emocnn.features.registry import open_feature_set
from emocnn.inference.model import Model
from emocnn.inference.pipeline import LoadedClips
from emocnn.inference.results import ClipLogits
from emocnn.training.leakage import compute_hashes, hash_signal
from emocnn.utils.tensors import Floats, Ints
from emocnn.utils.text import format_count, format_list

_MAX_LISTED_CLASSES = 9

# The keys are indices into the input clips.
type _Clips = Mapping[int, Clip]
type _Results = Mapping[int, ClipResult[ClipLogits]]


class ModelOutputs(NamedTuple):
    """The clips that every model predicted, with their targets renamed to ``names``.

    ``exclusions`` has the reason for each other clip, by its index in the input.
    """

    clips: list[Clip]
    hashes: Ints
    names: list[str]
    systems: list[SystemOutputs]
    exclusions: dict[int, ExclusionReason]


def run_models(
    models: Sequence[Model],
    clips: Sequence[Clip],
    rows: Sequence[Floats] | None,
    config: PredictionConfig,
    observer: Observer,
) -> ModelOutputs:
    """Run the models on the clips whose targets all of them know and none was trained on.

    Args:
        rows: A feature row for each clip, to use instead of audio.
        config: Without a prior, a model with a neutral class is run with both priors.
    """
    system_names = _get_system_names(models)
    columns_by_model = _align_output_names(models, config)
    names, selected = _align_targets(models, columns_by_model, clips, observer)
    runner = _Runner(clips, rows, config, observer)
    hashes_by_model, first_results = runner.hash_clips(models, selected)
    pairs = zip(models, hashes_by_model, strict=True)
    masks = {m.name: find_duplicates(hashes, m.checkpoint.training_hashes) for m, hashes in pairs}
    is_seen = report_training_overlap(masks, observer)
    exclusions: dict[int, ExclusionReason] = {
        index: "seen" if is_seen[index] else "unknown_class"
        for index in range(len(clips))
        if is_seen[index] or index not in selected
    }
    selected = {index: clip for index, clip in selected.items() if not is_seen[index]}
    results_by_model = [first_results or runner.run_model(models[0], selected)]
    results_by_model += (runner.run_model(model, selected) for model in models[1:])
    exclusions |= _report_failures(selected, results_by_model, observer)
    indices, systems = [index for index in selected if index not in exclusions], []
    for model, name, columns, results in zip(
        models, system_names, columns_by_model, results_by_model, strict=True
    ):
        logits = np.array([value.logits for i in indices if (value := results[i].value)])
        for prior in (priors := _get_priors(model, config)):
            postprocessor = model.create_postprocessor(replace(config, prior=prior))
            system = SystemOutputs(
                name=f"{name}, {prior}" if len(priors) > 1 else name,
                architecture=model.checkpoint.architecture,
                by_seed=[reindex_columns(postprocessor.compute_outputs(logits), columns, names)],
                hyperparameters=model.checkpoint.provenance.hyperparameters,
                speaker_norm=getattr(model.checkpoint.speaker_normalizer, "method", "none"),
                prior=prior,
            )
            systems.append(system)
    clips = [selected[index] for index in indices]
    _report_absent_classes(clips, names, observer)
    return ModelOutputs(clips, hashes_by_model[0][indices], names, systems, exclusions)


def validate_rows(model: Model, feature_set_name: str, sample_rate: int, file: str) -> None:
    """Raise CorpusError unless ``model`` can run on such rows. ``file`` is the missing audio."""
    checkpoint = model.checkpoint
    model_features, model_rate = checkpoint.feature_set_name, checkpoint.chunker.sample_rate
    file_chunker = open_feature_set(model_features, RuntimeConfig("cpu"), model_rate).file_chunker
    if checkpoint.network_config.input_kind == "frames" or checkpoint.chunker != file_chunker:
        raise CorpusError(f"{model.name} needs the audio, but {file} does not exist")
    if (model_features, model_rate) != (feature_set_name, sample_rate):
        raise CorpusError(
            f"{model.name} reads {model_features} at {model_rate:,} Hz, "
            f"but these rows are {feature_set_name} at {sample_rate:,} Hz"
        )


@dataclass(frozen=True, eq=False)
class _Runner:
    """Computes hashes and logits from the clips' audio, or else from their feature rows."""

    clips: Sequence[Clip]
    rows: Sequence[Floats] | None
    config: PredictionConfig
    observer: Observer

    def hash_clips(self, models: Sequence[Model], selected: _Clips) -> tuple[list[Ints], _Results]:
        """Return each model's hashes of all clips, and any results of the first model.

        Where possible, the first model runs on ``selected`` here, so that hashing and inference
        share one decoding pass.
        """
        feature_sets = [open_hashed_feature_set(model.checkpoint) for model in models]
        results: _Results = {}
        if self._can_share_decoding(models[0].checkpoint):
            results = self.run_model(models[0], selected, with_hashes=True)
        known = {
            index: result.value.inspection
            for index, result in results.items()
            if result.value and result.value.inspection is not None
            if result.clip.segment.channel == selected[index].segment.channel
        }
        pending = [index for index in range(len(self.clips)) if index not in known]
        known |= zip(pending, self._compute_hashes([self.clips[i] for i in pending]), strict=True)
        hashes = np.array([known[index] for index in range(len(self.clips))])
        return [self._compute_hashes(self.clips, s) if s else hashes for s in feature_sets], results

    def run_model(self, model: Model, selected: _Clips, *, with_hashes: bool = False) -> _Results:
        clips, inspect = list(selected.values()), hash_signal if with_hashes else None
        if self.rows and clips:
            logits = _predict_rows(model, clips, np.array([self.rows[i] for i in selected], "f4"))
            results: Iterable[ClipResult[ClipLogits]] = map(ClipResult, clips, logits, strict=True)
        else:
            results = model.predict_logits(LoadedClips(clips), self.config, inspect_signal=inspect)
        return dict(zip(selected, self.observer.track(results, "Scoring", len(clips)), strict=True))

    def _compute_hashes(self, clips: Sequence[Clip], feature_set: FeatureSet | None = None) -> Ints:
        rows, jobs = self.rows, self.config.jobs
        return compute_hashes(clips, jobs, rows=rows, has_audio=not rows, feature_set=feature_set)

    def _can_share_decoding(self, checkpoint: Checkpoint) -> bool:
        # Hashes are of 16 kHz audio, and training clips must not enter the speaker statistics.
        is_16_khz = checkpoint.chunker.sample_rate == SAMPLE_RATE
        if self.rows or checkpoint.speaker_normalizer or not is_16_khz:
            return False
        # If this is the model's training set, inference would only delay the error.
        return not find_duplicates(compute_hashes(self.clips[:1], 1), checkpoint.training_hashes)[0]


def _predict_rows(model: Model, clips: Sequence[Clip], rows: Floats) -> list[ClipLogits]:
    if normalizer := model.checkpoint.speaker_normalizer:
        validate_speakers(clips)
        speakers = np.array([clip.speaker for clip in clips])
        for mask in (speakers == speaker for speaker in np.unique(speakers)):
            rows[mask] = normalizer.fit_speaker(rows[mask])(rows[mask])
    return list(map(ClipLogits, model.get_backend().compute_logits(list(rows))))


def _report_failures(
    clips: _Clips, results: Iterable[_Results], observer: Observer
) -> dict[int, ExclusionReason]:
    """Log decoder warnings and failures, and return the indices on which any model failed."""
    failures, warnings = {}, []
    for by_index in results:
        for index, clip in clips.items():
            if (result := by_index[index]).value is None:
                failures[index] = Skipped(clip.name, result.status, str(result.error))
            elif result.message:
                warnings.append(f"{clip.file}: {result.message}")
    for warning in dict.fromkeys(warnings):
        observer.note(warning)
    for failure in failures.values():
        observer.skipped(failure)
    if len(failures) == len(clips):
        raise CorpusError("none of the clips could be used")
    return {index: get_exclusion_reason(failure) for index, failure in failures.items()}


def _report_absent_classes(clips: Sequence[Clip], names: Sequence[str], observer: Observer) -> None:
    """Log the classes in ``names`` that none of the scored ``clips`` has."""
    labels = {clip.label for clip in clips if not clip.ratings}
    if len(labels) == 1:
        observer.note(
            f"Warning: only {labels.pop()} is scored, so the UAR is that class's recall; pass "
            "clips of other classes, or rename their labels with --map-label FROM=TO"
        )
    elif labels and (absent := [name for name in names if name not in labels]):
        listed = format_list(absent, _MAX_LISTED_CLASSES)
        observer.note(f"No clip is labelled {listed}, so such a prediction counts as an error")


def _get_priors(model: Model, config: PredictionConfig) -> list[Prior | None]:
    """Return the priors that give different outputs, with the model's default first."""
    head = model.checkpoint.head
    if config.prior or head.prior is None:
        return [config.prior]
    output_names = model.create_postprocessor(config).output_names
    if head.neutral_index is None or head.names[head.neutral_index] not in output_names:
        return ["balanced"]
    return [head.prior, "balanced" if head.prior == "everyday" else "everyday"]


def _get_system_names(models: Sequence[Model]) -> list[str]:
    """Return each model's file stem if that is unique, or else its full name."""
    stem_counts = Counter(model.path.stem for model in models)
    names = [m.path.stem if stem_counts[m.path.stem] == 1 else m.name for m in models]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UsageError(f"{repeated[0]} was given to --model twice")
    return names


def _align_output_names(models: Sequence[Model], config: PredictionConfig) -> list[list[str]]:
    """Return each model's output names, spelled as in the first model that has each."""
    aligned: list[list[str]] = []
    for model in models:
        names = model.create_postprocessor(config).output_names
        matches = match_classes(names, list(dict.fromkeys(n for row in aligned for n in row)))
        aligned.append([matches.get(name, name) for name in names])
    return aligned


def _align_targets(
    models: Sequence[Model], outputs: list[list[str]], clips: Sequence[Clip], observer: Observer
) -> tuple[list[str], _Clips]:
    """Return the output names, and the clips whose targets every model has, renamed to match."""
    names = list(dict.fromkeys(name for columns in outputs for name in columns))
    common = [name for name in names if all(name in columns for columns in outputs)]
    subject = models[0].name if len(models) == 1 else "every model"
    predicted = format_list(common, _MAX_LISTED_CLASSES) or "other targets"

    def rename_keys(values: Mapping[str, float] | None) -> dict[str, float] | None:
        return {matches[key]: v for key, v in (values or {}).items() if key in matches} or None

    if targets := list(dict.fromkeys(name for clip in clips for name in clip.ratings or ())):
        matches = match_classes(targets, common)
        if unknown := [name for name in targets if name not in matches]:
            raise UsageError(f"{subject} predicts {predicted}, but not {format_list(unknown)}")
        renamed = (replace(clip, ratings=rename_keys(clip.ratings)) for clip in clips)
        return list(matches.values()), dict(enumerate(renamed))
    labels = sorted({clip.label or "" for clip in clips})
    matches = match_classes(sorted({*labels, *(n for c in clips for n in c.votes or ())}), common)
    selected = {
        index: replace(clip, label=matches[clip.label], votes=rename_keys(clip.votes))
        for index, clip in enumerate(clips)
        if clip.label in matches
    }
    unmatched = format_list((name for name in labels if name not in matches), _MAX_LISTED_CLASSES)
    if not selected:
        raise CorpusError(
            f"{subject} predicts {predicted}, but the clips are labelled {unmatched}; "
            "rename the labels with --map-label FROM=TO, or fine-tune the model with train --init"
        )
    if unmatched:
        excluded = format_count(len(clips) - len(selected), "clip")
        observer.note(
            f"Excluding {excluded} of classes that the model lacks: {unmatched}; {subject} "
            f"predicts {predicted}. Labels can be renamed with --map-label FROM=TO"
        )
    return names, selected
