"""Two-speaker diarization of a stream, in bounded memory."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from emocnn.audio import SAMPLE_RATE
from emocnn.audio.speaker_changes import (
    SpeakerChangeSegmenter,
    SpeakerModels,
    Subsegment,
    Utterance,
    extract_subsegments,
    find_turn_starts,
    split_utterance,
)
from emocnn.audio.speaker_clustering import cluster_speakers
from emocnn.utils.tensors import Floats, Mask

_MAX_HISTORY_PER_SPEAKER = 200  # In subsegments.
_STEPS_PER_LOOKAHEAD = 10
_HYSTERESIS_LOGIT = 1.0  # Favours two speakers once a second one has been yielded.


class Diarizer(SpeakerChangeSegmenter):
    """Labels each utterance with speaker "1" or "2", in order of appearance.

    Utterances are buffered, and clustered together with each speaker's latest subsegments. Each is
    yielded, with a final label, between one and two times ``lookahead_seconds`` after its end.
    """

    def __init__(self, models: SpeakerModels, lookahead_seconds: float) -> None:
        super().__init__(models)
        self._lookahead_seconds = lookahead_seconds
        self._sample_count = 0
        self._pending: list[tuple[Utterance, list[Subsegment]]] = []
        self._history: list[Subsegment] = []
        self._history_labels: Mask = np.zeros(0, bool)  # True for speaker 2.

    @property
    def min_pending_start(self) -> float:
        return (self._pending[0][0][0].start or 0) if self._pending else super().min_pending_start

    def feed(self, block: Floats) -> Iterator[Utterance]:
        # In fixed steps, so that the labels do not depend on the decoder's block size.
        step = SAMPLE_RATE * max(1, int(self._lookahead_seconds / _STEPS_PER_LOOKAHEAD))
        for part in np.split(block, range(-self._sample_count % step or step, len(block), step)):
            yield from super().feed(part)
            self._sample_count += len(part)
            cutoff = self._sample_count / SAMPLE_RATE - self._lookahead_seconds
            is_due = self._count_ended(cutoff - self._lookahead_seconds) > 0
            if is_due and self._sample_count % step == 0:
                yield from self._release_utterances(self._count_ended(cutoff))

    def finish(self) -> Iterator[Utterance]:
        yield from super().finish()
        if self._pending:
            yield from self._release_utterances(len(self._pending))

    def _split_utterances(self, utterances: Iterable[Utterance]) -> Iterator[Utterance]:
        self._pending += [(u, extract_subsegments(u[1], self._models)) for u in utterances]
        return iter(())

    def _count_ended(self, cutoff_seconds: float) -> int:
        return sum((segment.end or 0) <= cutoff_seconds for (segment, _), _ in self._pending)

    def _release_utterances(self, utterance_count: int) -> list[Utterance]:
        new = [subsegment for _, subsegments in self._pending for subsegment in subsegments]
        labels = iter(self._label_subsegments(new).tolist())
        released, self._pending = self._pending[:utterance_count], self._pending[utterance_count:]
        turns: list[Utterance] = []
        for utterance, subsegments in released:
            speakers: dict[int, str | None] = {}
            previous_label, turn_starts = None, find_turn_starts(subsegments)
            for subsegment in subsegments:
                is_change = subsegment.boundary == "change" and subsegment.start in turn_starts
                if (label := next(labels)) != previous_label or is_change:
                    speakers[subsegment.start] = "2" if label else "1"
                self._append_history(subsegment, label)
                previous_label = label
            turns += split_utterance(utterance, speakers)
        return turns

    def _label_subsegments(self, subsegments: Sequence[Subsegment]) -> Mask:
        """Cluster ``subsegments`` with the history, and keep the history's speaker numbers."""
        history_count = len(self._history)
        prior_logit = _HYSTERESIS_LOGIT * float(self._history_labels.any())
        labels = cluster_speakers([*self._history, *subsegments], prior_logit)
        if not history_count:
            return np.asarray(labels ^ labels[0])
        is_swapped = (labels[:history_count] != self._history_labels).mean() > 0.5
        return np.asarray(labels[history_count:] ^ is_swapped)

    def _append_history(self, subsegment: Subsegment, label: bool) -> None:
        self._history.append(subsegment)
        self._history_labels = np.append(self._history_labels, label)
        if len(indices := np.flatnonzero(self._history_labels == label)) > _MAX_HISTORY_PER_SPEAKER:
            del self._history[indices[0]]
            self._history_labels = np.delete(self._history_labels, indices[0])
