"""Callbacks for progress and log messages. The library itself never prints."""

from collections.abc import Iterable
from dataclasses import dataclass

from emocnn.errors import Status


@dataclass(frozen=True)
class Epoch:
    """The metrics of one training epoch: UAR for classification, and CCC for regression.

    Attributes:
        finishing: Whether the epoch is in the final phase, in which the learning rate decays.
    """

    number: int
    loss: float
    validation_loss: float
    validation_uar: float | None = None
    validation_ccc: float | None = None
    finishing: bool = False

    @property
    def validation_score(self) -> float:
        return self.validation_uar or self.validation_ccc or 0.0


@dataclass(frozen=True)
class Skipped:
    """A skipped clip's name, status and error message."""

    file: str
    status: Status
    message: str


class Observer:
    """Callbacks that do nothing. Subclass it to monitor a long-running call."""

    def note(self, text: str) -> None:
        """Receive a log message."""

    def skipped(self, clip: Skipped) -> None:
        """Receive a clip that was skipped."""

    def epoch(self, epoch: Epoch) -> None:
        """Receive the metrics of a validated epoch."""

    def track[Item](self, items: Iterable[Item], task: str, total: int) -> Iterable[Item]:
        """Return an iterable over ``items``, which are the ``total`` steps of ``task``."""
        return items


class CollectingObserver(Observer):
    """Forwards every callback to ``delegate``, and collects the messages and skipped clips."""

    def __init__(self, delegate: Observer) -> None:
        self._delegate = delegate
        self.skipped_clips: list[Skipped] = []
        self.messages: list[str] = []

    def note(self, text: str) -> None:
        self.messages.append(text)
        self._delegate.note(text)

    def skipped(self, clip: Skipped) -> None:
        self.skipped_clips.append(clip)
        self._delegate.skipped(clip)

    def epoch(self, epoch: Epoch) -> None:
        self._delegate.epoch(epoch)

    def track[Item](self, items: Iterable[Item], task: str, total: int) -> Iterable[Item]:
        return self._delegate.track(items, task, total)


NULL_OBSERVER = Observer()
