"""The self-contained HTML report of an evaluation, and its SVG plots."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from operator import getitem
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from emocnn.audio.decode import AudioReader
from emocnn.audio.source import AudioSource
from emocnn.data.types import Clip
from emocnn.errors import AudioError
from emocnn.evaluation.bootstrap import RESAMPLE_COUNT
from emocnn.evaluation.results import Evaluation, SystemResult
from emocnn.evaluation.scoring import create_scorer
from emocnn.nets.metrics import compute_reliability_bins, divide_or_nan
from emocnn.reports import plots
from emocnn.reports.evaluation_tables import EvaluationTables, format_percent
from emocnn.reports.html import create_template_environment, encode_mp3
from emocnn.reports.plots import FOREGROUND_COLOR, create_figure, render_svg
from emocnn.utils.atomic_io import write_text_atomically
from emocnn.utils.tensors import Ints
from emocnn.utils.text import escape_control_characters

_MAX_ERROR_COUNT = 12
_MAX_AUDIO_MINUTES = 0.5
_MAX_LABEL_LENGTH = 40
_SYSTEM_COLOR, _BASELINE_COLOR, _DECAY_COLOR = plots.NEGATIVE_COLOR, "#8a919c", plots.POSITIVE_COLOR
_REFERENCE_LINE: dict[str, Any] = {"color": FOREGROUND_COLOR, "linestyle": ":", "linewidth": 1}


class _Misprediction(NamedTuple):
    clip: Clip
    expected: str
    predicted: str


def write_evaluation_page(evaluation: Evaluation, path: Path, *, with_audio: bool) -> None:
    """Write the report to ``path``. ``with_audio`` embeds the clips with the largest errors."""
    targets = _get_targets(evaluation)
    rank_errors = _rank_rating_errors if evaluation.has_ratings else _rank_misclassifications
    errors = [
        (error, _encode_clip(error.clip) if with_audio else None)
        for error in islice(rank_errors(evaluation, targets), _MAX_ERROR_COUNT)
    ]
    environment = create_template_environment()
    environment.filters |= {"percent": format_percent, "short_name": _format_short_name}
    environment.filters["get_item"] = getitem  # map(attribute=...) would split a name at its dots.
    page = environment.get_template("evaluation.html").render(
        evaluation=evaluation,
        tables=EvaluationTables(evaluation),
        get_targets=_get_targets,
        errors=errors,
        has_audio=any(audio for _, audio in errors),
        resample_count=f"{RESAMPLE_COUNT:,}",
        plot_comparison=_plot_comparison,
        plot_calibration=_plot_calibration,
        plot_ratings=_plot_ratings,
        plot_learning_curves=_plot_learning_curves,
    )
    with write_text_atomically(path) as file:
        file.write(page)


def _get_targets(evaluation: Evaluation) -> np.ndarray:
    return create_scorer(evaluation.clips, evaluation.classes).targets


def _rank_misclassifications(evaluation: Evaluation, targets: Ints) -> Iterator[_Misprediction]:
    """Yield the first system's misclassified clips, by decreasing confidence."""
    outputs, names = evaluation.systems[0].outputs, evaluation.classes
    for row in np.argsort(-outputs.max(axis=1), kind="stable"):
        if (column := outputs[row].argmax()) != targets[row]:
            predicted = f"{names[column]} ({format_percent(outputs[row, column])}%)"
            yield _Misprediction(evaluation.clips[row], names[targets[row]], predicted)


def _rank_rating_errors(evaluation: Evaluation, targets: np.ndarray) -> Iterator[_Misprediction]:
    """Yield the clips by the first system's largest standardized error, in decreasing order."""
    outputs, names = evaluation.systems[0].outputs, evaluation.classes
    errors = divide_or_nan(np.abs(outputs - targets), np.nanstd(targets, axis=0))
    errors = np.nan_to_num(errors, nan=-1)
    for row in np.argsort(-errors.max(axis=1), kind="stable"):
        column = errors[row].argmax()
        cells = (f"{names[column]} {values[row, column]:.3g}" for values in (targets, outputs))
        yield _Misprediction(evaluation.clips[row], *cells)


def _encode_clip(clip: Clip) -> bytes | None:
    """Return the clip as MP3, or None if its audio is missing or too long to embed."""
    try:
        signal = AudioReader(clip.source).read_signal(clip.segment, max_minutes=_MAX_AUDIO_MINUTES)
    except AudioError:
        return None
    return encode_mp3(signal)


def _format_short_name(clip: Clip) -> str:
    return replace(clip, source=AudioSource(Path(clip.file).name)).name


def _truncate_label(text: str) -> str:
    text = escape_control_characters(text)
    return text if len(text) <= _MAX_LABEL_LENGTH else f"…{text[-_MAX_LABEL_LENGTH:]}"


def _plot_comparison(evaluation: Evaluation, test_set: str) -> bytes:
    systems, scale, label, references = evaluation.systems, 1, "CCC", {"chance": 0.0}
    if not evaluation.has_ratings:
        scale, label = 100, "UAR in percent"
        references["chance"] = 1 / len({clip.label for clip in evaluation.clips})
    if evaluation.raters:
        references["raters"] = evaluation.raters.uar
    with create_figure(8, 0.8 + 0.32 * len(systems)) as figure:
        axes = figure.subplots()
        for row, system in enumerate(systems):
            color, metrics = _BASELINE_COLOR if system.is_baseline else _SYSTEM_COLOR, system.scores
            axes.plot(scale * np.array(metrics.interval), [row] * 2, color=color, lw=3)
            axes.plot(scale * metrics.primary_metric, row, "o", color=color, ms=9, clip_on=False)
        for name, value in references.items():
            axes.axvline(scale * value, **_REFERENCE_LINE)
            position = scale * value, -0.7
            axes.annotate(name, position, size=9, color=FOREGROUND_COLOR, ha="center", va="bottom")
        axes.set_yticks(range(len(systems)), [_truncate_label(system.title) for system in systems])
        axes.set_xlim(min(0, *(system.scores.interval[0] for system in systems)), scale)
        label += f" on {_truncate_label(test_set)}" if test_set else ""
        axes.set(ylim=(len(systems) - 0.4, -0.7), xlabel=f"{label}, with its 95% interval")
        return render_svg(figure)


def _plot_calibration(system: SystemResult, targets: Ints) -> bytes:
    bins = compute_reliability_bins(system.outputs.max(axis=1), system.predicted == targets)
    confidence, accuracy, clip_counts = np.array(bins).T
    with create_figure(3.5, 3.2) as figure:
        axes, areas = figure.subplots(), 10 + 150 * clip_counts / clip_counts.max()
        axes.plot([0, 1], [0, 1], **_REFERENCE_LINE)
        axes.plot(confidence, accuracy, color=_SYSTEM_COLOR, linewidth=1)
        axes.scatter(confidence, accuracy, areas, color=_SYSTEM_COLOR, clip_on=False)
        axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="confidence", ylabel="accuracy")
        axes.set_title("Calibration (area: clips)", pad=12)
        return render_svg(figure)


def _plot_ratings(name: str, targets: np.ndarray, outputs: np.ndarray) -> bytes:
    x, y = points = np.array([targets, outputs])[:, np.isfinite(targets)]
    with create_figure(3.3, 3.2) as figure:
        axes, limits = figure.subplots(), [points.min(), points.max()]
        axes.plot(limits, limits, **_REFERENCE_LINE)
        alpha = np.clip(15 / len(x) ** 0.5, 0.05, 0.7)
        # Rasterized, so that the page size does not grow with the corpus.
        axes.scatter(x, y, s=10, color=_SYSTEM_COLOR, alpha=alpha, lw=0, rasterized=True)
        axes.set(xlabel="rated", ylabel="predicted", title=_truncate_label(name))
        return render_svg(figure)


def _plot_learning_curves(system: SystemResult, metric_name: str) -> bytes:
    scale = 100 if metric_name == "UAR" else 1
    with create_figure(6.2, 3.2) as figure:
        loss_axes, metric_axes = figure.subplots(1, 2)
        for curve in system.curves.values():
            decay_start = sum(not epoch.finishing for epoch in curve)
            decay = curve[max(decay_start - 1, 0) :] if decay_start < len(curve) else []
            for phase, color in ((curve[:decay_start], _SYSTEM_COLOR), (decay, _DECAY_COLOR)):
                numbers = [epoch.number for epoch in phase]
                style = {"color": color, "alpha": 0.55, "marker": "." if len(curve) < 3 else ""}
                loss_axes.plot(numbers, [epoch.loss for epoch in phase], **style)
                metric_axes.plot(numbers, [scale * e.validation_score for e in phase], **style)
        if any(curve[-1].finishing for curve in system.curves.values()):
            line = Line2D([], [], color=_DECAY_COLOR)
            loss_axes.legend([line], ["learning rate decay"], loc="upper right")
        loss_axes.set(title="Training loss, by fold", xlabel="epoch")
        metric_axes.set(title=f"Validation {metric_name}, by fold", xlabel="epoch")
        metric_axes.set_ylim(min(0, metric_axes.get_ylim()[0]), scale * 1.02)
        for axes in (loss_axes, metric_axes):
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        return render_svg(figure)
