"""``emocnn.evaluate``: cross-validate architectures, or evaluate pretrained models."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from emocnn.api.data import DEFAULT_INPUT, LabeledData, load_labeled_data, validate_classes
from emocnn.api.setup import open_dataset, resolve_setup, validate_training_options
from emocnn.callbacks import CollectingObserver, Observer, Skipped
from emocnn.config import (
    MAX_SEED,
    ArchitectureName,
    CrossValidationConfig,
    DataConfig,
    PredictionConfig,
    Prior,
    ReportConfig,
    RuntimeConfig,
    TrainingConfig,
)
from emocnn.data import splits
from emocnn.data.columns import TableConfig
from emocnn.data.deduplication import find_duplicates
from emocnn.data.fixed_splits import get_test_set
from emocnn.data.labels import resolve_classes
from emocnn.data.loader import Input, Inputs, iter_input_files, to_input_list
from emocnn.data.output_paths import Output, validate_outputs
from emocnn.data.types import Clip, get_corpus_names
from emocnn.errors import CorpusError, UsageError
from emocnn.evaluation import leakage, pretrained, results
from emocnn.evaluation.groups import assign_groups
from emocnn.evaluation.results import Evaluation, ExcludedClip, SystemOutputs, compute_data_digest
from emocnn.evaluation.scoring import score_evaluation
from emocnn.features.scheduling import resolve_device
from emocnn.inference.model import Model, open_model
from emocnn.reports import evaluation_markup
from emocnn.reports.evaluation_writers import write_evaluation_json, write_evaluation_predictions
from emocnn.utils.atomic_io import PathLike
from emocnn.utils.options import build_configs, validate_range
from emocnn.utils.text import format_list

_OPTIONS_ALLOWED_WITH_MODEL = ("features", "seed", "allow_shared_speakers")
_MAX_RECORDED_ITEMS = 20

type _Unscored = tuple[Evaluation, list[SystemOutputs]]


@dataclass(frozen=True)
class _Request:
    """The arguments of ``evaluate`` as configs."""

    inputs: Sequence[Input]
    validation: CrossValidationConfig
    training: TrainingConfig
    data: DataConfig
    reports: ReportConfig
    runtime: RuntimeConfig


def evaluate(
    data: Inputs | None = None,
    *,
    arch: ArchitectureName | Sequence[ArchitectureName] | None = None,
    model: Model | PathLike | Sequence[Model | PathLike] | None = None,
    prior: Prior | None = None,
    **options: Any,
) -> Evaluation:
    """Cross-validate each ``arch`` and the baselines by speaker, or evaluate each ``model``.

    Args:
        data: By default feats.npy. Several inputs are evaluated leave-one-corpus-out, unless
            their names state a fixed split.
        prior: The class prior for ``model``. By default, a model with a neutral class gets both.
        options: The fields of ``CrossValidationConfig``, ``TrainingConfig``, ``DataConfig``,
            ``ReportConfig`` and ``RuntimeConfig``.

    Raises:
        UsageError: An option or a path is invalid, or a training option is given with ``model``.
        CorpusError: The data cannot be read, or cannot be split into folds without leakage.
    """
    command = _format_call({"data": data, "arch": arch, "model": model, "prior": prior, **options})
    types = CrossValidationConfig, TrainingConfig, DataConfig, ReportConfig, RuntimeConfig
    configs = build_configs("evaluate", {"command": command, **options}, *types)
    request = _Request(to_input_list(DEFAULT_INPUT if data is None else data), *configs)
    observer = CollectingObserver(request.runtime.observer)
    runtime, reports = replace(request.runtime, observer=observer), request.reports
    request = replace(request, runtime=runtime, reports=_normalize_report_config(reports))
    architectures: list[str] = [arch] if isinstance(arch, str) else list(dict.fromkeys(arch or ()))
    if models := [model] if isinstance(model, Model | str | os.PathLike) else list(model or ()):
        _reject_training_options(request, architectures)
        opened = [m if isinstance(m, Model) else open_model(m, request.runtime) for m in models]
        evaluation, systems = _evaluate_models(request, opened, prior)
    elif prior:
        raise UsageError("--prior is for --model; cross-validation uses the balanced prior")
    else:
        evaluation, systems = _cross_validate(request, architectures, observer)
    if request.data.keep_no_speech:
        evaluation = replace(evaluation, protocol=f"{evaluation.protocol}; no-speech clips kept")
    evaluation = replace(evaluation, skipped=observer.skipped_clips, notes=observer.messages)
    clips = [*evaluation.clips, *(excluded.clip for excluded in evaluation.excluded)]
    evaluation = score_evaluation(evaluation, systems, _assign_groups(clips, request))
    _write_reports(evaluation, request.reports)
    return evaluation


def _normalize_report_config(config: ReportConfig) -> ReportConfig:
    """Accept one value or None for ``group_by`` and ``table``, and validate the table suffixes."""
    columns, paths = config.group_by or (), config.table or ()
    columns = [columns] if isinstance(columns, str) else list(columns)
    paths = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    for path in paths:
        evaluation_markup.validate_table_suffix(Path(path))
    return replace(config, group_by=columns, table=paths)


def _assign_groups(clips: Sequence[Clip], request: _Request) -> dict[str, list[str]]:
    config = TableConfig.from_data_config(request.data)
    return {column: assign_groups(clips, column, config) for column in request.reports.group_by}


def _cross_validate(
    request: _Request, architectures: Sequence[str], observer: CollectingObserver
) -> _Unscored:
    config = request.training
    model_paths = validate_training_options(architectures, config)
    seeds = range(config.seed, config.seed + request.validation.seeds)
    validate_range("the last seed", seeds[-1], 0, MAX_SEED)
    data, protocol = _assign_folds(_load_data(request, model_paths), request.validation, observer)
    protocol = splits.describe_corpus_protocol(data.clips, request.data) + protocol
    candidates = [clip for clip in data.clips if clip.fold]
    _assign_groups(candidates, request)  # Raises on an invalid column before audio is read.
    runtime = resolve_device(request.runtime)
    setup = resolve_setup(data, architectures, config, runtime)
    with open_dataset(data, setup, runtime, with_baselines=True) as dataset:
        # Importing torch takes seconds, so it is deferred until the arguments are validated.
        from emocnn.evaluation.cross_validation import cross_validate, get_output_names

        spec = dataset.feature_spec
        excluded = _find_dropped_clips(candidates, dataset.clips, observer.skipped_clips)
        digests = {spec.name: spec.digest} if spec.digest else {}
        if (base := setup.base_checkpoint) and (name := setup.base_model_name):
            digests[name] = results.compute_weights_digest(base.weights)
            indices = np.flatnonzero([bool(clip.fold) for clip in dataset.clips])
            is_seen = find_duplicates(dataset.hashes[indices], base.training_hashes)
            leakage.report_training_overlap({name: is_seen}, observer)
            excluded += (ExcludedClip(dataset.clips[index], "seen") for index in indices[is_seen])
            dataset = dataset.subset(np.delete(np.arange(len(dataset)), indices[is_seen]))
            clips = [clip for clip in dataset.clips if clip.fold]
            protocol += f"; adapted from {name}"
            protocol += leakage.report_speaker_overlap(name, base, clips, observer)
        _report_confound(dataset.clips, observer)
        systems = cross_validate(dataset, setup.recipes, seeds, config.speaker_norm, base, runtime)
    if config.recipe == "paper":
        protocol += "; the paper recipe"
    if not setup.is_augmented:
        protocol += "; no augmentation" + " or preprocessing" * (not setup.chunker.is_normalized)
    command, digest = request.reports.command, compute_data_digest(dataset.clips, dataset.hashes)
    run = results.collect_run_metadata(command, runtime.device, config.seed, digest, digests)
    clips, names = [clip for clip in dataset.clips if clip.fold], get_output_names(dataset.clips)
    excluded += _find_invalid_rows(data, clips)
    return Evaluation(protocol, spec.name, names, clips, [], run, excluded=excluded), systems


def _find_dropped_clips(
    candidates: Sequence[Clip], retained: Sequence[Clip], skipped: Sequence[Skipped]
) -> list[ExcludedClip]:
    """Return the ``candidates`` that were skipped, or else dropped as duplicates of test clips."""
    reasons = {clip.file: results.get_exclusion_reason(clip) for clip in skipped}
    retained_ids = set(map(id, retained))
    dropped = (clip for clip in candidates if id(clip) not in retained_ids)
    return [ExcludedClip(clip, reasons.get(clip.name, "duplicate")) for clip in dropped]


def _find_invalid_rows(data: LabeledData, scored_clips: Sequence[Clip]) -> list[ExcludedClip]:
    scored_splits = {clip.split for clip in scored_clips}
    return [ExcludedClip(c, "error") for c in data.invalid_clips if c.split in scored_splits]


def _evaluate_models(request: _Request, models: Sequence[Model], prior: Prior | None) -> _Unscored:
    observer, jobs = request.runtime.observer, request.runtime.jobs
    for model in models:
        if request.training.features not in (None, name := model.checkpoint.feature_set_name):
            raise UsageError(f"{model.name} reads {name}, not {request.training.features}")
    request = replace(request, data=_resolve_targets(models, request.data))
    data, classes = _load_data(request, [model.path for model in models]), request.data.classes
    if classes:  # A model does not know a corpus's codes, such as A for anger.
        classes = [names[0] for names in resolve_classes(classes, data.clips).values()]
    config = PredictionConfig(prior, classes, jobs=jobs, keep_no_speech=request.data.keep_no_speech)
    data, split_clause = _select_test_clips(data)
    _assign_groups(data.clips, request)  # Raises on an invalid column before audio is read.
    for model in () if data.has_audio else models:
        pretrained.validate_rows(model, data.feature_set_name, data.sample_rate, data.clips[0].file)
    outputs = pretrained.run_models(models, data.clips, data.rows, config, observer)
    clips, model_names = outputs.clips, ", ".join(model.name for model in models)
    protocol = splits.describe_corpus_protocol(data.clips, request.data)
    protocol += f"{model_names} without further training{split_clause}"
    for model in models:
        protocol += leakage.report_speaker_overlap(model.name, model.checkpoint, clips, observer)
    _report_confound(clips, observer)
    device = models[0].get_backend(clips if data.has_audio else []).device
    digests = {m.name: results.compute_weights_digest(m.checkpoint.weights) for m in models}
    digest = compute_data_digest(clips, outputs.hashes)
    run = results.collect_run_metadata(request.reports.command, device, None, digest, digests)
    features = ", ".join(dict.fromkeys(model.checkpoint.feature_set_name for model in models))
    excluded = [ExcludedClip(data.clips[i], reason) for i, reason in outputs.exclusions.items()]
    excluded += _find_invalid_rows(data, clips)
    evaluation = Evaluation(protocol, features, outputs.names, clips, [], run, excluded=excluded)
    return evaluation, outputs.systems


def _load_data(request: _Request, model_paths: Sequence[Path]) -> LabeledData:
    """Load the clips, and validate the output paths against every file that is read."""
    inputs, reports, observer = request.inputs, request.reports, request.runtime.observer
    keep_rows = request.training.plain
    data = load_labeled_data(inputs, request.data, keep_rows=keep_rows, observer=observer)
    if not data.clips:
        raise CorpusError("none of the clips could be used")
    protected = [*iter_input_files(inputs, request.data, data.clips), *model_paths]
    outputs: list[Output] = [
        (reports.json, "evaluation"),
        (reports.predictions, "predictions"),
        (reports.report, "page"),
        *((path, evaluation_markup.is_unedited_table) for path in reports.table),
    ]
    validate_outputs(outputs, protected, overwrite=reports.overwrite)
    return data


def _write_reports(evaluation: Evaluation, config: ReportConfig) -> None:
    if config.json:
        write_evaluation_json(evaluation, Path(config.json))
    if config.predictions:
        write_evaluation_predictions(evaluation, Path(config.predictions))
    for path in config.table:
        evaluation_markup.write_evaluation_tables(evaluation, Path(path))
    if config.report:
        from emocnn.reports.evaluation_page import write_evaluation_page

        write_evaluation_page(evaluation, Path(config.report), with_audio=config.report_audio)


def _report_confound(clips: Sequence[Clip], observer: Observer) -> None:
    if confound := splits.describe_confound(clips):
        observer.note(f"Warning: {confound}")


def _reject_training_options(request: _Request, architectures: Sequence[str]) -> None:
    flags = ["--arch"] * bool(architectures) + [
        f"--{field.name.replace('_', '-')}"
        for config in (request.validation, request.training)
        for field in fields(config)
        if field.name not in _OPTIONS_ALLOWED_WITH_MODEL
        and getattr(config, field.name) != field.default
    ]
    if flags:
        raise UsageError(f"--model is evaluated without training; omit {', '.join(flags)}")


def _resolve_targets(models: Sequence[Model], config: DataConfig) -> DataConfig:
    """Default ``config.targets`` to the first model's outputs, if all are regression models."""
    classifiers = [model for model in models if model.checkpoint.head.is_categorical]
    if not classifiers:
        return replace(config, targets=config.targets or models[0].classes)
    if config.targets or len(classifiers) < len(models):
        name = classifiers[0].name
        raise UsageError(f"{name} predicts classes, so it cannot be evaluated on ratings")
    return config


def _select_test_clips(data: LabeledData) -> tuple[LabeledData, str]:
    """Return the evaluation split or else all clips, with corpora as folds; and a description."""
    clips, clause = dict(enumerate(data.clips)), ""
    if split := splits.get_evaluation_split(data.clips):
        partitions = [split * (clip.split == split) for clip in data.clips]
        clause = f", on the {split} split"
        if overlap := splits.describe_overlap(data.clips, partitions):
            clause += f", which shares {overlap} with the rest"
        clips = {index: clip for index, clip in clips.items() if clip.split == split}
    if len(names := get_corpus_names(list(clips.values()))) > 1:
        clips = {i: replace(c, fold=get_test_set(c) or names[c.corpus]) for i, c in clips.items()}
    return data.select_clips(clips), clause


def _assign_folds(
    data: LabeledData, config: CrossValidationConfig, observer: Observer
) -> tuple[LabeledData, str]:
    """Return the data with validated folds, and a description of the protocol."""
    has_ratings = any(clip.ratings for clip in data.clips)
    if not (config.folds or has_ratings or splits.get_evaluation_split(data.clips)):
        data = _select_common_classes(data, observer)
    validate_classes(data.clips)
    folds, protocol = splits.assign_folds(
        data.clips, fold_count=config.folds, allow_shared_speakers=config.allow_shared_speakers
    )
    splits.make_fold_splits(data.clips, folds)  # Raises on invalid folds before audio is read.
    pairs = enumerate(zip(data.clips, folds, strict=True))
    clips = {i: replace(c, fold=fold) for i, (c, fold) in pairs if fold or c.split != "test"}
    if config.folds:  # No test clip is scored, so the test audio need not be read.
        data = replace(data, withheld_clips=(), withheld_rows=())
    return data.select_clips(clips), protocol


def _select_common_classes(data: LabeledData, observer: Observer) -> LabeledData:
    by_corpus = defaultdict(set)
    for clip in data.clips:
        by_corpus[clip.corpus].add(clip.label or "")
    common, union = set.intersection(*by_corpus.values()), set.union(*by_corpus.values())
    if common == union:
        return data
    if len(common) < 2:
        raise CorpusError(
            f"the inputs have fewer than two classes in common ({format_list(sorted(union), 12)}), "
            "so no corpus can be held out; rename the labels with --map-label FROM=TO, or pool "
            "the inputs with --folds N"
        )
    observer.note(f"Using the classes that every corpus has: {', '.join(sorted(common))}")
    return data.select_classes(common)


def _format_call(arguments: Mapping[str, object]) -> str:
    """Format the call of ``evaluate`` as Python, with in-memory data abbreviated to its type."""

    def format_value(value: object) -> str:
        value = value.path if isinstance(value, Model) else value
        if isinstance(value, os.PathLike):
            return repr(os.fspath(value))
        if isinstance(value, list | tuple) and len(value) <= _MAX_RECORDED_ITEMS:
            return f"[{', '.join(map(format_value, value))}]"
        is_literal = isinstance(value, str | int | float | dict)
        return repr(value) if is_literal else f"<{type(value).__name__}>"

    names = [name for name, value in arguments.items() if value is not None and name != "observer"]
    return f"emocnn.evaluate({', '.join(f'{n}={format_value(arguments[n])}' for n in names)})"
