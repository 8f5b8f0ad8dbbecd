"""``Model.predict`` with a summary file, and the steps that ``emocnn predict`` shares with it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from emocnn.config import PredictionConfig
from emocnn.data.annotations import list_annotation_files
from emocnn.data.loader import Inputs, iter_input_files
from emocnn.data.output_paths import validate_output
from emocnn.data.types import Clip
from emocnn.inference.inputs import load_enrollment_clips
from emocnn.inference.model import Model
from emocnn.inference.ranking import select_predictions
from emocnn.inference.results import Prediction, summarise
from emocnn.reports.readers import is_summary_file
from emocnn.reports.summary import validate_summary_suffix, write_summary_table
from emocnn.reports.writers import name_input_columns
from emocnn.utils.atomic_io import PathLike
from emocnn.utils.options import build_configs


def predict_with_summary(
    model: Model,
    inputs: Inputs,
    sample_rate: int | None,
    path: Path,
    overwrite: bool,
    options: Mapping[str, Any],
) -> list[Prediction]:
    """Implement ``Model.predict(summary=path)``. ``path`` is validated before any inference."""
    validate_summary_suffix(path)
    (config,) = build_configs("predict", add_summary_options(options), PredictionConfig)
    by, postprocessor = options.get("by"), model.create_postprocessor(config)
    ranking = postprocessor.create_ranking(by)
    ranking.validate_threshold(config.threshold)
    loaded = model.load_clips(inputs, config, sample_rate)
    columns = name_input_columns(header for clip in loaded.clips for header in clip.metadata)
    recognizer = partial(is_summary_file, input_columns=columns.values())
    input_files = list_input_files(model, loaded.clips, config)
    validate_output(path, input_files, recognizer, overwrite=overwrite)
    unfiltered = replace(config, top=None, by=None, threshold=None)
    predictions = list(model.stream(loaded, sample_rate, **vars(unfiltered)))
    statuses = {prediction.status for prediction in predictions}
    # A run with only failures does not replace an earlier summary.
    if "ok" in statuses or "error" not in statuses or not path.exists():
        names, is_regression = postprocessor.output_names, postprocessor.is_regression
        write_summary_table(summarise(predictions, by), path, names, is_regression, by, columns)
    return list(select_predictions(predictions, ranking, config.top, config.threshold))


def add_summary_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``options`` for a run with a summary or a review page, which ``by`` alone sorts."""
    is_filtered = any(options.get(name) is not None for name in ("top", "threshold"))
    return {**options, "separate_speakers": True, "by": options.get("by") if is_filtered else None}


def list_input_files(
    model: Model, clips: Sequence[Clip], config: PredictionConfig, inputs: Iterable[str] = ()
) -> list[PathLike]:
    """Return the files that a run reads, which its outputs must not replace."""
    clips = [*clips, *load_enrollment_clips(config)]
    return [
        model.path,
        *dict.fromkeys(iter_input_files(inputs, None, clips)),
        *{clip.corpus for clip in clips if clip.corpus},
        *(list_annotation_files(config.segments) if config.segments else ()),
    ]
