"""The ``table`` format of ``predict``, streamed one prediction at a time."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

import typer
from rich.cells import cell_len

from emocnn.cli.console import LINE_WIDTH, fit_text, format_bar, measure_width, wrap_text
from emocnn.data.types import Clip
from emocnn.inference.ranking import Ranking
from emocnn.inference.results import Prediction, SpeakerSummary
from emocnn.reports import display
from emocnn.reports.writers import ResultSchema

_ANSI_COLORS = {
    "anger": "red",
    "disgust": "green",
    "fear": "magenta",
    "happiness": "yellow",
    "neutral": "white",
    "sadness": "blue",
}
_NO_BREAK_SPACE = "\xa0"
_BAR_WIDTH = 10
_FIXED_WIDTH = _BAR_WIDTH + len("uncertain") + 11  # With the percentage and the column gaps.


class PredictionTable:
    """Formats rows. The value of ``ranking`` is shown even if it is not the label's."""

    def __init__(
        self,
        clips: Sequence[Clip],
        schema: ResultSchema,
        ranking: Ranking | None,
        *,
        speaker_names: Sequence[str],
        has_color: bool,
    ) -> None:
        self._schema, self._ranking, self._has_color = schema, ranking, has_color
        labels = [*schema.output_names, "no speech", ranking.name if ranking else ""]
        self._label_width = measure_width(labels, 20)
        speakers = [*speaker_names, *(clip.speaker or "1" for clip in clips)]
        self._speaker_width = measure_width(speakers, 16)
        self._file_width = measure_width((clip.file for clip in clips), LINE_WIDTH)
        self._is_single_result = len(clips) == 1 and not schema.can_split_channels

    def format_predictions(self, predictions: Iterable[Prediction]) -> Iterator[str]:
        current_file, indent = None, 6 if self._schema.has_times else 2
        shown_warnings: set[str] = set()  # A recording's warning is shown once.
        for prediction in predictions:
            has_speaker = prediction.speaker or "speaker" in self._schema.known_fields
            speaker = f"  {fit_text(prediction.speaker or '', self._speaker_width)}"
            speaker, lines = speaker if has_speaker else "", []
            if self._schema.has_times:
                if prediction.file != current_file:
                    current_file, shown_warnings = prediction.file, set()
                    lines = wrap_text(prediction.file)
                times = f"  {_format_time(prediction.start)} {_format_time(prediction.end)}"
                lines += self._format_row(times + speaker, prediction)
            elif self._is_single_result and prediction.probabilities:
                lines = self._format_distribution(prediction)
            else:
                free_width = LINE_WIDTH - self._label_width - _FIXED_WIDTH - cell_len(speaker)
                file = fit_text(prediction.file, min(self._file_width, free_width), keep_end=True)
                lines, shown_warnings = self._format_row(file + speaker, prediction), set()
            lines += wrap_text(display.format_single_line(prediction.text), indent=indent)
            for text in self._describe_utterances(prediction):
                lines += _wrap_after(" " * indent, text)
            message = prediction.message
            if message and prediction.status != "no_speech" and message not in shown_warnings:
                lines += wrap_text(message, indent=indent)
                if prediction.status == "ok":
                    shown_warnings.add(message)
            yield _join_lines(lines)

    def _describe_utterances(self, prediction: Prediction) -> Iterator[str]:
        if prediction.shares:
            yield f"share of the speech: {display.format_shares(prediction.shares)}"
            position = display.format_position(prediction.peak_start, prediction.peak_speaker)
            yield f"peak: {prediction.peak_label} {prediction.peak_probability:.0%} {position}"
        if (ranking := self._ranking) and prediction.utterances:
            peak = ranking.find_peak(prediction)
            value = ranking.format_value(ranking.get_value(peak))
            position = display.format_position(peak.start, peak.speaker)
            yield f"highest {ranking.name}: {value} {position}"

    def _format_row(self, prefix: str, prediction: Prediction) -> list[str]:
        if prediction.ratings:
            return _wrap_after(f"{prefix}  ", display.format_ratings(prediction.ratings))
        if not prediction.label:
            status = prediction.status.replace("_", " ")
            return [f"{prefix}  {self._colorize(status, 'red' if status == 'error' else 'yellow')}"]
        bar = self._format_probability(prediction.label, prediction.outputs[prediction.label])
        lines = [f"{prefix}  {bar}  {'uncertain' * prediction.uncertain}"]
        ranking = self._ranking
        if ranking and ranking.name != prediction.label and not prediction.utterances:
            bar = self._format_probability(ranking.name, ranking.get_value(prediction))
            lines.append(f"{' ' * cell_len(prefix)}  {bar}")
        return lines

    def _format_distribution(self, prediction: Prediction) -> list[str]:
        title = f"{prediction.file}: {prediction.label}{' (uncertain)' * prediction.uncertain}"
        ranked = sorted(prediction.outputs.items(), key=lambda item: -item[1])[:10]
        bars = (self._format_probability(*item, 3 * _BAR_WIDTH) for item in ranked)
        return [*wrap_text(title), *(f"  {bar}" for bar in bars)]

    def _format_probability(
        self, label: str, probability: float, bar_width: int = _BAR_WIDTH
    ) -> str:
        bar = self._colorize(format_bar(probability, bar_width), _ANSI_COLORS.get(label, "cyan"))
        return f"{fit_text(label, self._label_width)}  {bar} {probability:4.0%}"

    def _colorize(self, text: str, color: str) -> str:
        return typer.style(text, fg=color) if self._has_color else text


def format_summaries(summaries: Iterable[SpeakerSummary]) -> Iterator[str]:
    """Yield the speaker summary of each recording that has more than one segment."""
    for file, group in groupby(summaries, lambda summary: summary.file):
        speakers = [(display.format_speaker(summary.speaker), summary) for summary in group]
        if sum(summary.segment_count for _, summary in speakers) > 1:
            width = measure_width((name for name, _ in speakers), 20)
            lines = ["", *wrap_text(f"Summary of {file}")]
            for name, summary in speakers:
                lines += _wrap_after(
                    f"  {fit_text(name, width)}  ", display.format_summary(summary)
                )
            yield _join_lines(lines)


def _wrap_after(prefix: str, text: str) -> list[str]:
    """Wrap ``text`` with a hanging indent of ``prefix``'s cells, and never before a percentage."""
    lines = wrap_text(re.sub(r" (?=\d+%)", _NO_BREAK_SPACE, text), indent=cell_len(prefix))
    first_line, *other_lines = (line.replace(_NO_BREAK_SPACE, " ") for line in lines)
    return [prefix + first_line.lstrip(), *other_lines]


def _format_time(seconds: float | None) -> str:
    return ("" if seconds is None else display.format_time(seconds)).rjust(9)


def _join_lines(lines: Iterable[str]) -> str:
    return "".join(line.rstrip() + "\n" for line in lines)
