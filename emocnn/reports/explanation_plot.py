"""The plot of an explanation: counterfactual reasons, occlusion attributions and attention."""

from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import SubFigure

from emocnn.explain.occlusion import Explanation
from emocnn.features import is09
from emocnn.reports import plots
from emocnn.utils.text import escape_control_characters

_EFFECT_LABEL = "effect on the log-odds of the label"


def plot_explanation(explanation: Explanation, path: Path, *, details: bool = True) -> None:
    """Write the plot. ``details`` adds the IS09 attributions and the attention mask."""
    candidates = (
        (_draw_reasons, 1.1 + 0.5 * (1 + len(explanation.reasons)), True),
        (_draw_segments, 3.0, explanation.segments),
        (_draw_factors, 5.0, details and explanation.factors),
        (_draw_attention_mask, 2.0, details and explanation.attention_mask is not None),
    )
    heights = {draw_panel: height for draw_panel, height, is_shown in candidates if is_shown}
    ratios, prediction = list(heights.values()), explanation.prediction
    probability = prediction.outputs[prediction.label or ""]
    title = escape_control_characters(f"{prediction.file}: {prediction.label} ({probability:.0%})")
    with plots.create_figure(12, 0.4 + sum(ratios)) as figure:
        figure.suptitle(f"{title}. Red raises its log-odds, blue lowers them", x=0.01, ha="left")
        panels = figure.subfigures(len(ratios), height_ratios=ratios, squeeze=False)[:, 0]
        for draw_panel, panel in zip(heights, panels, strict=True):
            draw_panel(panel, explanation)
        plots.save_figure(figure, path)


def _get_color(effect: float) -> str:
    return plots.POSITIVE_COLOR if effect > 0 else plots.NEGATIVE_COLOR


def _draw_reasons(panel: SubFigure, explanation: Explanation) -> None:
    rows = [(f"{reason.words}\n{reason.figures}", reason.effect) for reason in explanation.reasons]
    if explanation.is_prior_relevant:
        rows.append((explanation.prior_description, explanation.prior_effect))
    axes = panel.subplots()
    for label, effect in sorted(rows, key=lambda row: row[1]):
        bars = axes.barh(label, effect, 0.6, color=_get_color(effect))
        axes.bar_label(bars, fmt="%+.2f", padding=3)
    axes.axvline(0, color="black", linewidth=0.5)
    axes.use_sticky_edges = False
    axes.margins(x=0.08)
    axes.set_ylim(-1, len(rows))
    suffix = "" if explanation.reasons else ": nothing clear in its pitch, loudness, pace or tone"
    axes.set(title=f"The reasons{suffix}", xlabel=_EFFECT_LABEL)
    if not rows:
        axes.set_yticks([])


def _draw_segments(panel: SubFigure, explanation: Explanation) -> None:
    waveform_axes, bar_axes = panel.subplots(2, sharex=True, height_ratios=[3, 2])
    plots.WaveformEnvelope([explanation.signal]).draw_waveform(waveform_axes)
    waveform_axes.set_title("The most influential segments")
    max_effect = max(abs(segment.effect) for segment in explanation.segments) or 1
    offset_seconds = explanation.prediction.start or 0  # The waveform is drawn from 0.
    for segment in explanation.segments:
        start = segment.start - offset_seconds
        color, width = _get_color(segment.effect), segment.end - segment.start
        alpha = 0.6 * abs(segment.effect) / max_effect
        waveform_axes.axvspan(start, start + width, color=color, alpha=alpha, linewidth=0)
        bar_axes.bar(start + width / 2, segment.effect, 0.92 * width, color=color)
    bar_axes.axhline(0, color="black", linewidth=0.5)
    bar_axes.xaxis.set_major_formatter(lambda seconds, _: f"{offset_seconds + seconds:.2f}")
    bar_axes.set(xlabel="seconds", ylabel="log-odds")


def _draw_factors(panel: SubFigure, explanation: Explanation) -> None:
    grid = explanation.grid
    delta_orders = [order for order in range(len(grid)) if np.isfinite(grid[order]).any()]
    bar_axes, *heatmap_axes = panel.subplots(1, 1 + len(delta_orders))
    factors = [*explanation.strongest(5, against=True), *explanation.strongest(9)[::-1]]
    labels, effects = [item.words for item in factors], [item.effect for item in factors]
    bar_axes.barh(labels, effects, color=list(map(_get_color, effects)))
    bar_axes.set(title="Strongest factors", xlabel=_EFFECT_LABEL)
    limit = float(np.nanmax(np.abs(grid))) or 1
    colormap = colormaps["RdBu_r"].with_extremes(bad="#d9dce1")
    suffix = " (grey: not measured)" if np.isnan(grid).any() else ""
    for order, axes in zip(delta_orders, heatmap_axes, strict=True):
        image = axes.imshow(grid[order], cmap=colormap, vmin=-limit, vmax=limit, aspect="auto")
        axes.set_title(("Descriptors", "Deltas")[order] + suffix)
        axes.set_xticks(range(grid.shape[2]), is09.FUNCTIONALS.values(), rotation=90, size=8)
        names = [""] * grid.shape[1] if order else is09.DESCRIPTORS.values()
        axes.set_yticks(range(grid.shape[1]), names, size=8)
    panel.colorbar(image, ax=heatmap_axes[-1], label=_EFFECT_LABEL)


def _draw_attention_mask(panel: SubFigure, explanation: Explanation) -> None:
    mask = explanation.attention_mask
    assert mask is not None
    title = "Attention mask: each channel's weight in each 2x2 cell of the feature grid"
    panel.suptitle(title, x=0.01, ha="left", size=11)
    channel_axes = panel.subplots(1, len(mask))
    for index, (channel, axes) in enumerate(zip(mask, channel_axes, strict=True), start=1):
        image = axes.imshow(channel, cmap="viridis", vmin=0, vmax=mask.max())
        axes.set(xticks=[], yticks=[], xlabel=str(index))
    panel.colorbar(image, ax=channel_axes, pad=0.01)
