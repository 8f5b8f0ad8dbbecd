"""The value that ``--by`` selects, and the selection of predictions by that value."""

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

from emocnn.data.cells import normalize_name
from emocnn.data.labels import match_classes
from emocnn.errors import Status, UsageError
from emocnn.utils.text import format_list

type RankBy = str | Sequence[str] | None


class Rankable(Protocol):
    """The attributes of ``Prediction`` that a ranking reads."""

    @property
    def status(self) -> Status: ...
    @property
    def outputs(self) -> Mapping[str, float]: ...
    @property
    def utterances(self) -> Sequence[Self]: ...


@dataclass(frozen=True)
class Ranking:
    """Ranks by the sum of the outputs ``summed_names`` or, without any, by the highest output."""

    name: str
    summed_names: tuple[str, ...] = ()
    is_regression: bool = False

    @classmethod
    def from_names(cls, by: RankBy, output_names: Sequence[str], is_regression: bool) -> Ranking:
        """Resolve ``by``. The default is the first rating, 1 - P(neutral) or the top probability.

        Raises:
            UsageError: A name in ``by`` is neither an output nor a synonym of one.
        """
        if by is not None:
            is_list = isinstance(by, str) and by not in output_names
            requested = str(by).split(",") if is_list else [by] if isinstance(by, str) else by
            names = [_resolve_name(name, output_names) for name in requested or [""]]
            unique_names = tuple(dict.fromkeys(names))
            return cls(" + ".join(unique_names), unique_names, is_regression)
        if is_regression:
            return cls(output_names[0], (output_names[0],), True)
        if neutral := match_classes(["neutral"], output_names).get("neutral"):
            return cls("emotion", tuple(name for name in output_names if name != neutral))
        return cls("confidence")

    def compute_value(self, outputs: Mapping[str, float]) -> float:
        if not self.summed_names:
            return max(outputs.values())
        return sum(outputs[name] for name in self.summed_names)

    def find_peak[T: Rankable](self, prediction: T) -> T:
        """Return the highest utterance of a long recording, or else ``prediction`` itself."""
        candidates = prediction.utterances or [prediction]
        return max(candidates, key=lambda item: self.compute_value(item.outputs))

    def get_value(self, prediction: Rankable) -> float:
        """Return the peak's value. The mean of a long recording would hide a short outburst."""
        return self.compute_value(self.find_peak(prediction).outputs)

    def format_value(self, value: float) -> str:
        return f"{value:.3f}" if self.is_regression else f"{value:.0%}"

    def validate_threshold(self, threshold: float | None) -> None:
        if threshold is not None and not (self.is_regression or 0 <= threshold <= 1):
            raise UsageError(f"--threshold takes a probability from 0 to 1, not {threshold:g}")


def _resolve_name(requested: str, output_names: Sequence[str]) -> str:
    name = normalize_name(requested) or ""
    exact_match = {normalize_name(output): output for output in output_names}.get(name)
    if not (match := exact_match or match_classes([name], output_names).get(name)):
        choices = format_list(output_names, 12)
        raise UsageError(f"--by takes one or more of {choices}, not {requested!r}")
    return match


def select_predictions[T: Rankable](
    predictions: Iterable[T], ranking: Ranking, top: int | None, threshold: float | None = None
) -> Iterator[T]:
    """Apply ``threshold``, and then ``top``, which sorts in descending order.

    Either one drops the ``no_speech`` results. Errors remain; with ``top`` they come last.
    """
    ranking.validate_threshold(threshold)
    if threshold is not None:
        predictions = (
            item
            for item in predictions
            if item.status == "error" or (item.outputs and ranking.get_value(item) >= threshold)
        )
    return _select_top(predictions, ranking, top) if top else iter(predictions)


def _select_top[T: Rankable](predictions: Iterable[T], ranking: Ranking, top: int) -> Iterator[T]:
    errors = []

    def filter_successes() -> Iterator[T]:
        for prediction in predictions:
            if prediction.status == "ok":
                yield prediction
            elif prediction.status == "error":
                errors.append(prediction)

    yield from heapq.nlargest(top, filter_successes(), key=ranking.get_value)
    yield from errors
