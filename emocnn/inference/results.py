"""Logits, the predictions made from them, and summaries of predictions."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np

from emocnn.audio.source import Segment
from emocnn.config import PredictionConfig
from emocnn.data.cells import normalize_name
from emocnn.data.labels import match_classes
from emocnn.data.types import Clip, ClipResult
from emocnn.errors import Status, UsageError
from emocnn.inference.ranking import RankBy, Ranking
from emocnn.inference.speaker_names import get_speaker_name
from emocnn.nets.heads import Head, pool_logits
from emocnn.utils.tensors import Floats
from emocnn.utils.text import format_list, natural_sort_key

PEAK_FIELDS = ("peak_label", "peak_probability", "peak_start", "peak_speaker")


@dataclass(frozen=True)
class Prediction:
    """The result for a recording, or for a segment from ``start`` to ``end`` seconds.

    Attributes:
        status: ``ok``, ``no_speech`` or ``error``. Only ``ok`` has a label and probabilities or,
            from a regression model, ratings.
        message: The cause of a failure, or a warning that accompanies a result.
        shares: For a long recording, its utterances' mean probabilities, weighted by duration.
        speaker: The name from the inputs, or else the channel's or diarized speaker's number.
        peak_label: For a long recording, the label of its least neutral utterance. The other
            peak fields are that label's probability, and the utterance's start and speaker.
        metadata: The other columns of the clip's manifest row, as text.
        utterances: Those that a long recording's result was pooled from.
        speech_seconds: The duration of the speech that the model scored.
    """

    file: str
    status: Status
    label: str | None = None
    probabilities: dict[str, float] | None = None
    message: str | None = None
    start: float | None = None
    end: float | None = None
    shares: dict[str, float] | None = None
    ratings: dict[str, float] | None = None
    model: str | None = None
    speaker: str | None = None
    text: str | None = None
    peak_label: str | None = None
    peak_probability: float | None = None
    peak_start: float | None = None
    peak_speaker: str | None = None
    metadata: Mapping[str, str] = field(default_factory=dict, hash=False)
    utterances: Sequence[Prediction] = field(default=(), repr=False, compare=False)
    speech_seconds: float = field(default=0.0, repr=False, compare=False)

    @property
    def outputs(self) -> dict[str, float]:
        """The probabilities or the ratings; empty after a failure."""
        return self.probabilities or self.ratings or {}

    @property
    def seconds(self) -> float:
        """The duration of the segment, or 0 if it has no times."""
        return 0.0 if self.end is None else max(0.0, self.end - (self.start or 0))

    @property
    def uncertain(self) -> bool:
        """Whether the label's probability is below 0.5, or within 0.2 of the next class."""
        if not self.probabilities:
            return False
        second, first = sorted(self.probabilities.values())[-2:]
        return first < 0.5 or first - second < 0.2

    def get_segments(self) -> Sequence[Prediction]:
        """Return a long clip's utterances, unless it is a segment of a known speaker."""
        return self.utterances if self.utterances and not (self.end and self.speaker) else [self]


@dataclass(frozen=True, eq=False)
class ClipLogits:
    """The pooled (outputs,) logits of a clip, without a prior.

    Attributes:
        utterances: Those that a long clip was pooled from. Only they have a ``segment``.
        inspection: The return value of ``inspect_signal`` in ``Model.predict_logits``.
    """

    logits: Floats
    speech_seconds: float = 0.0
    utterances: Sequence[ClipLogits] = ()
    segment: Segment = Segment()  # noqa: RUF009
    inspection: Any = None


def pool_utterances(utterances: Sequence[ClipLogits]) -> ClipLogits:
    """Return the mean of the utterances' logits, weighted by their seconds of speech."""
    durations = np.array([utterance.speech_seconds for utterance in utterances], np.float32)
    logits = pool_logits(np.array([utterance.logits for utterance in utterances]), durations, 0)
    return ClipLogits(logits, float(durations.sum()), utterances)


def get_speaker(clip: Clip) -> str | None:
    """Return the clip's speaker, or else its channel number."""
    return clip.speaker or (str(clip.segment.channel) if clip.segment.channel else None)


class Postprocessor:
    """Turns logits into predictions, under the prior and among the classes of ``config``."""

    def __init__(self, head: Head, config: PredictionConfig, model_name: str) -> None:
        self._head, self._model_name = head, model_name
        self._prior_offsets = head.get_prior_offsets(config.prior)
        self._columns = _select_columns(head, config.classes, model_name)
        self.output_names = tuple(head.names[column] for column in self._columns)
        self.is_regression = not head.is_categorical
        self._speaker_names = config.speaker_names

    def create_ranking(self, by: RankBy) -> Ranking:
        return Ranking.from_names(by, self.output_names, self.is_regression)

    def compute_outputs(self, logits: Floats) -> Floats:
        """Map (..., head.names) logits to (..., output_names) probabilities or ratings."""
        return self._head.activate(logits + self._prior_offsets, self._columns)

    def to_prediction(self, result: ClipResult[ClipLogits]) -> Prediction:
        segment = result.clip.segment
        # An unparsable time in a manifest is NaN.
        times = segment.start, segment.end
        start, end = (None if time is None or math.isnan(time) else time for time in times)
        fields: dict[str, Any] = {}
        if result.value:
            outputs = self.compute_outputs(result.value.logits)
            fields = self._head.to_prediction_fields(self.output_names, outputs)
            fields["speech_seconds"] = result.value.speech_seconds
            if utterances := self.to_utterance_predictions(result):
                fields["utterances"] = tuple(utterances)
                if not self.is_regression:
                    fields |= _SpeakerTotals.from_predictions(utterances).get_fields()
        return Prediction(
            result.clip.file,
            result.status,
            message=str(result.error) if result.error else result.message,
            start=start,
            end=end,
            model=self._model_name,
            speaker=get_speaker_name(get_speaker(result.clip), self._speaker_names),
            text=segment.text,
            metadata=result.clip.metadata,
            **fields,
        )

    def to_utterance_predictions(self, result: ClipResult[ClipLogits]) -> list[Prediction]:
        """Return a prediction for each utterance of a long clip, and none for a short one."""
        utterances = result.value.utterances if result.value else ()
        pairs = ((replace(result.clip, segment=value.segment), value) for value in utterances)
        return [self.to_prediction(replace(result, clip=c, value=value)) for c, value in pairs]


def _select_columns(head: Head, classes: Sequence[str] | None, model_name: str) -> list[int]:
    if not classes:
        return list(range(len(head.names)))
    head.require_classes("--classes")
    if isinstance(classes, str):
        raise UsageError("classes is a list of names, not one string")
    names = [normalize_name(name) or "" for name in classes]
    matches = match_classes(names, head.names)
    if unknown := [name for name in names if name not in matches]:
        raise UsageError(
            f"{model_name} has no class {format_list(unknown)}; "
            f"its classes are {format_list(head.names, 12)}"
        )
    if len(set(matches.values())) < 2:
        raise UsageError(f"--classes needs at least two classes, not {format_list(names)}")
    return [column for column, name in enumerate(head.names) if name in matches.values()]


@dataclass(frozen=True)
class SpeakerSummary:
    """The totals of one speaker in one recording. The peak fields are as in ``Prediction``.

    Attributes:
        seconds: The talk time: the total duration of the segments with a prediction.
        shares: The mean probability of each class over the talk time.
        ratings: From a regression model, the mean of each rating over the talk time.
        metadata: The manifest columns that have one value in all of the segments.
    """

    file: str
    speaker: str | None
    seconds: float
    segment_count: int
    shares: dict[str, float] | None = None
    ratings: dict[str, float] | None = None
    peak_label: str | None = None
    peak_probability: float | None = None
    peak_start: float | None = None
    peak_speaker: str | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)

    @property
    def outputs(self) -> dict[str, float]:
        return self.shares or self.ratings or {}


def summarise(results: Iterable[Prediction], by: RankBy = None) -> list[SpeakerSummary]:
    """Summarize each speaker of each recording, in input order.

    Args:
        by: Sort in descending order of the sum of these classes' shares.
    """
    accumulator = SummaryAccumulator()
    for prediction in results:
        accumulator.add(prediction)
    return accumulator.get_summaries(by)


@cache
def _get_peak_ranking(class_names: tuple[str, ...]) -> Ranking:
    return Ranking.from_names(None, class_names, is_regression=False)


class _SpeakerTotals:
    """The duration-weighted mean and the least neutral utterance of successful predictions."""

    def __init__(self, first: Prediction) -> None:
        self.seconds, self.segment_count, self.metadata = 0.0, 0, first.metadata
        self._weighted_sums = dict.fromkeys(first.outputs, 0.0)
        self._ranking = _get_peak_ranking(tuple(first.outputs))
        self._peak = self._ranking.find_peak(first)

    @classmethod
    def from_predictions(cls, predictions: Sequence[Prediction]) -> _SpeakerTotals:
        totals = cls(predictions[0])
        for prediction in predictions:
            totals.add(prediction)
        return totals

    def add(self, prediction: Prediction) -> None:
        seconds = prediction.seconds or prediction.speech_seconds
        self.seconds += seconds
        self.segment_count += 1
        for name, value in (prediction.shares or prediction.outputs).items():
            self._weighted_sums[name] += value * seconds
        peak = self._ranking.find_peak(prediction)
        self._peak = max(self._peak, peak, key=self._ranking.get_value)
        if prediction.metadata != self.metadata:
            cells = self.metadata.items()
            self.metadata = {key: x for key, x in cells if prediction.metadata.get(key) == x}

    def get_fields(self) -> dict[str, Any]:
        """Return the fields that ``Prediction`` and ``SpeakerSummary`` have in common."""
        means = {name: total / (self.seconds or 1) for name, total in self._weighted_sums.items()}
        if (peak := self._peak).ratings:
            return {"ratings": means}
        values = peak.label, peak.outputs[peak.label or ""], peak.start or 0.0, peak.speaker
        return {"shares": means, **dict(zip(PEAK_FIELDS, values, strict=True))}


class SummaryAccumulator:
    """An incremental ``summarise`` that does not store the predictions."""

    def __init__(self) -> None:
        self._totals: dict[str, dict[str | None, _SpeakerTotals]] = defaultdict(dict)

    def add(self, prediction: Prediction) -> None:
        for segment in prediction.get_segments():
            if segment.outputs and (segment.seconds or segment.speech_seconds):
                speakers = self._totals[segment.file]
                if segment.speaker not in speakers:
                    speakers[segment.speaker] = _SpeakerTotals(segment)
                speakers[segment.speaker].add(segment)

    def get_summaries(self, by: RankBy = None) -> list[SpeakerSummary]:
        summaries = []
        for file, speakers in self._totals.items():
            for speaker in sorted(speakers, key=lambda name: natural_sort_key(name or "")):
                totals = speakers[speaker]
                seconds, count = round(totals.seconds, 3), totals.segment_count
                fields: dict[str, Any] = {**totals.get_fields(), "metadata": totals.metadata}
                summaries.append(SpeakerSummary(file, speaker, seconds, count, **fields))
        if by is not None and summaries:
            ranking = Ranking.from_names(by, list(summaries[0].outputs), bool(summaries[0].ratings))
            summaries.sort(key=lambda summary: -ranking.compute_value(summary.outputs))
        return summaries
