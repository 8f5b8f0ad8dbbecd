"""Figure style and output, waveform envelopes, and the timeline plot."""

import io
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from emocnn.audio import SAMPLE_RATE
from emocnn.data.output_paths import PLOT_CREATOR
from emocnn.errors import UsageError
from emocnn.inference.results import Prediction
from emocnn.reports import display
from emocnn.utils.atomic_io import write_atomically
from emocnn.utils.tensors import Floats
from emocnn.utils.text import escape_control_characters, format_count

POSITIVE_COLOR, NEGATIVE_COLOR, FOREGROUND_COLOR = "#c8442b", "#2f6fb0", "#3d4451"

_MUTED_COLOR = "#dfe2e7"
_SUFFIXES = (".png", ".svg", ".pdf")
_STYLE = {
    "text.parse_math": False,  # File names can contain "$".
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "legend.frameon": False,
    "svg.hashsalt": "emocnn",
}
_ENVELOPE_HOP_SAMPLES, _ENVELOPE_BIN_COUNT = 80, 4000
_TIMELINE_BIN_COUNT, _MAX_TITLE_LENGTH = 1000, 125


def validate_plot_suffix(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise UsageError(f"{path}: a plot must end in {', '.join(_SUFFIXES)}")


@contextmanager
def create_figure(width_inches: float, height_inches: float) -> Iterator[Figure]:
    """Yield a figure. The style applies only inside the context, so draw and save there."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        yield Figure(figsize=(width_inches, height_inches), layout="constrained")


def save_figure(figure: Figure, path: Path) -> None:
    """Write atomically, with metadata that identifies the file as an emocnn plot."""
    format = path.suffix[1:].lower()
    metadata = {"Software" if format == "png" else "Creator": PLOT_CREATOR}
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format=format, dpi=130, metadata=metadata)


def render_svg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()


class WaveformEnvelope:
    """The peak amplitudes of a 16 kHz signal in constant memory: the hop doubles as it grows."""

    def __init__(self, blocks: Iterable[Floats] = ()) -> None:
        self._peaks = np.zeros(_ENVELOPE_BIN_COUNT, np.float32)
        self._hop_samples, self._sample_count = _ENVELOPE_HOP_SAMPLES, 0
        for block in blocks:
            self.add_block(block)

    @property
    def duration_seconds(self) -> float:
        return self._sample_count / SAMPLE_RATE

    def add_block(self, block: Floats) -> None:
        offset, self._sample_count = self._sample_count, self._sample_count + len(block)
        while self._sample_count >= self._hop_samples * _ENVELOPE_BIN_COUNT:
            pooled = self._peaks.reshape(-1, 2).max(axis=1)
            self._peaks, self._hop_samples = np.pad(pooled, (0, len(pooled))), 2 * self._hop_samples
        if len(block):
            starts = np.arange(-(offset % self._hop_samples), len(block), self._hop_samples).clip(0)
            bins = self._peaks[offset // self._hop_samples :][: len(starts)]
            np.maximum(bins, np.maximum.reduceat(np.abs(block), starts), out=bins)

    def draw_waveform(
        self, axes: Axes, unit_seconds: float = 1, highlighted: Iterable[Prediction] | None = None
    ) -> None:
        """Draw the envelope. With ``highlighted``, the audio outside those segments is muted."""
        peaks = self._peaks[: self._sample_count // self._hop_samples + 1]
        seconds = np.arange(len(peaks)) * self._hop_samples / SAMPLE_RATE
        times, heights = seconds / unit_seconds, peaks / peaks.max(initial=1e-9)
        if highlighted is not None:
            axes.fill_between(times, -heights, heights, color=_MUTED_COLOR, linewidth=0, zorder=0.5)
            mask = np.zeros(len(peaks), bool)
            for item in highlighted:
                mask[slice(*np.searchsorted(seconds, (item.start or 0, item.end or 0)))] = True
            heights = heights * mask
        axes.fill_between(times, -heights, heights, color=FOREGROUND_COLOR, linewidth=0, zorder=2)
        axes.set(xlim=(0, max(times[-1], 0.01)), ylim=(-1.05, 1.05), yticks=[])
        axes.spines["left"].set_visible(False)


def plot_timeline(
    predictions: Sequence[Prediction], envelope: WaveformEnvelope, names: Sequence[str], path: Path
) -> None:
    """Plot the waveform and the outputs ``names`` for each speaker of one recording."""
    all_lanes, colors = display.build_lanes(predictions), display.assign_colors(names)
    lanes = all_lanes[: display.MAX_LANE_COUNT]
    title = escape_control_characters(predictions[0].file)
    if len(lanes) < len(all_lanes):
        title += f": the {len(lanes)} of {format_count(len(all_lanes), 'speaker')} who talk most"
    unit_seconds, unit_name = (60, "minutes") if envelope.duration_seconds > 300 else (1, "seconds")
    bin_seconds = envelope.duration_seconds / _TIMELINE_BIN_COUNT
    with create_figure(12, 1.3 + 1.9 * max(1, len(lanes))) as figure:
        figure.suptitle(title if lanes else f"{title}: no speech", x=0.01, ha="left")
        ratios = [2, 3] * len(lanes) or [1]
        rows = figure.subplots(len(ratios), sharex=True, squeeze=False, height_ratios=ratios)[:, 0]
        if not lanes:
            envelope.draw_waveform(rows[0], unit_seconds)
        for lane, waveform_axes, output_axes in zip(lanes, rows[::2], rows[1::2], strict=False):
            envelope.draw_waveform(waveform_axes, unit_seconds, lane.predictions)
            waveform_axes.spines["bottom"].set_visible(False)
            waveform_axes.tick_params(bottom=False)
            speaker = display.format_speaker(lane.summary.speaker)[:40]
            lane_title = f"{speaker}  ·  {display.format_summary(lane.summary)}"
            waveform_axes.set_title(lane_title[:_MAX_TITLE_LENGTH], size=10)
            *bins, visible = zip(*lane.downsample(bin_seconds, _get_peak_emotion), strict=True)
            edges = np.array(bins).T * bin_seconds / unit_seconds
            if lane.summary.ratings:
                _draw_ratings(output_axes, visible, edges, colors)
                if output_axes is not rows[1]:
                    output_axes.sharey(rows[1])
                output_axes.autoscale(axis="y")
            else:
                label_colors = [colors[prediction.label or ""] for prediction in visible]
                _draw_boxes(waveform_axes, edges, -1.05, 1.05, facecolors=label_colors, alpha=0.3)
                _draw_probabilities(output_axes, visible, edges, colors)
            output_axes.tick_params(axis="y", labelsize=8)
        rows[-1].set_xlabel(unit_name)
        handles = [Patch(color=colors[key], label=escape_control_characters(key)) for key in names]
        figure.legend(handles=handles, loc="outside lower center", ncols=min(len(names), 8))
        save_figure(figure, path)


def _get_peak_emotion(prediction: Prediction) -> float:
    return max(value for name, value in prediction.outputs.items() if name != "neutral")


def _draw_probabilities(
    axes: Axes, predictions: Sequence[Prediction], edges: np.ndarray, colors: Mapping[str, str]
) -> None:
    """Draw stacked bars. Neutral is translucent and on top, so the rest reads as one height."""
    bottom = np.zeros(len(edges))
    for name in sorted(colors, key=lambda name: name == "neutral"):
        top = bottom + [prediction.outputs[name] for prediction in predictions]
        alpha = 0.3 if name == "neutral" else 1
        _draw_boxes(axes, edges, bottom, top, facecolors=colors[name], alpha=alpha)
        bottom = top
    axes.set_ylim(0, 1)
    axes.set_yticks([0, 0.5, 1], ["0", "50%", "100%"], color=FOREGROUND_COLOR)


def _draw_ratings(
    axes: Axes, predictions: Sequence[Prediction], edges: np.ndarray, colors: Mapping[str, str]
) -> None:
    for name, color in colors.items():
        values = [prediction.outputs[name] for prediction in predictions]
        axes.plot(edges.mean(axis=1), values, color=color, linewidth=0.7, alpha=0.4)
        axes.hlines(values, edges[:, 0], edges[:, 1], color=color, linewidth=3)


def _draw_boxes(
    axes: Axes, edges: np.ndarray, bottom: np.ndarray | float, top: np.ndarray | float, **style: Any
) -> None:
    left, right, bottom, top = np.broadcast_arrays(edges[:, 0], edges[:, 1], bottom, top)
    corners = np.array([[left, bottom], [left, top], [right, top], [right, bottom]])
    axes.add_collection(PolyCollection(list(corners.transpose(2, 0, 1)), linewidths=0, **style))
