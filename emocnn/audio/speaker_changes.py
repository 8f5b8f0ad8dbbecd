"""Speaker change detection in an utterance, from pyannote's segmentation model and embeddings."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Literal

import numpy as np

from emocnn.audio import SAMPLE_RATE
from emocnn.audio.segmentation import Segmenter
from emocnn.audio.source import Segment
from emocnn.utils.tensors import Floats, Ints, Mask

_HOP_SAMPLES, _RECEPTIVE_FIELD_SAMPLES = 270, 991
_SOLO_CLASSES = (1, 2, 3)  # Of the powerset classes: 0 is silence, and 4 to 6 are overlap.
_MIN_TURN_FRAMES = round(0.3 * SAMPLE_RATE / _HOP_SAMPLES)
_MIN_ANALYZED_SAMPLES = SAMPLE_RATE  # A shorter utterance, with its margins, has no two turns.

_SUBSEGMENT_SAMPLES, _ENERGY_FRAME_SAMPLES, _MAX_SHIFT = SAMPLE_RATE, 800, 0.35
_MIN_SPEECH_SAMPLES = SAMPLE_RATE // 5
_PAUSE_RADIUS_SAMPLES, _MAX_PAUSE_SPEECH_FRACTION = 2400, 0.7
_CONTEXT_SUBSEGMENTS, _MIN_CHANGE_SCORE = 3, 20
_LONG_TURN_SECONDS = 1.0

type Utterance = tuple[Segment, Floats]
# What precedes a subsegment: the start of its utterance, a speaker change that the segmentation
# model detected, a short pause, or none of these.
type Boundary = Literal["utterance", "change", "pause", "speech"]


@dataclass(frozen=True)
class SpeakerModels:
    """Two functions of a 16 kHz signal.

    Attributes:
        classify_frames: Returns the powerset class of each frame of the segmentation model.
        embed_speaker: Returns an embedding with about unit variance in 1 s of one speaker.
    """

    classify_frames: Callable[[Floats], Ints]
    embed_speaker: Callable[[Floats], Floats]


@dataclass(frozen=True, slots=True, eq=False)
class Subsegment:
    """About 1 s of one speaker. ``start`` is a sample index in its utterance."""

    start: int
    boundary: Boundary
    embedding: Floats
    speech_seconds: float


class SpeakerChangeSegmenter(Segmenter):
    """Also ends an utterance where the speaker changes, with no added latency."""

    def __init__(self, models: SpeakerModels) -> None:
        super().__init__()
        self._models = models

    def feed(self, block: Floats) -> Iterator[Utterance]:
        return self._split_utterances(super().feed(block))

    def finish(self) -> Iterator[Utterance]:
        return self._split_utterances(super().finish())

    def _split_utterances(self, utterances: Iterable[Utterance]) -> Iterator[Utterance]:
        for utterance in utterances:
            subsegments = extract_subsegments(utterance[1], self._models, skip_continuous=True)
            starts = find_turn_starts(subsegments) if subsegments else [0]
            yield from split_utterance(utterance, dict.fromkeys(starts))


def extract_subsegments(
    signal: Floats, models: SpeakerModels, *, skip_continuous: bool = False
) -> list[Subsegment]:
    """Partition the utterance ``signal`` at speaker changes, and then at energy minima.

    Args:
        skip_continuous: Return none, and compute no embeddings, if there is no change or pause.
    """
    is_long = len(signal) >= _MIN_ANALYZED_SAMPLES
    classes = models.classify_frames(signal) if is_long else np.array(_SOLO_CLASSES[:1])
    padding = (_RECEPTIVE_FIELD_SAMPLES - _HOP_SAMPLES) // 2, len(signal)
    is_solo = np.pad(np.isin(classes, _SOLO_CLASSES).repeat(_HOP_SAMPLES), padding, "edge")
    changes = locate_changes(classes.tolist())
    starts = [
        turn_start + offset
        for turn_start, turn_stop in pairwise([0, *changes, len(signal)])
        for offset in _find_subsegment_starts(signal[turn_start:turn_stop])
    ]
    boundaries = [_classify_boundary(start, changes, is_solo) for start in starts]
    if skip_continuous and set(boundaries) <= {"utterance", "speech"}:
        return []
    subsegments = []
    for boundary, (start, stop) in zip(boundaries, pairwise([*starts, len(signal)]), strict=True):
        speech = signal[start:stop][is_solo[start:stop]]
        seconds = max(len(speech), _MIN_SPEECH_SAMPLES / 2) / SAMPLE_RATE
        speech = speech if len(speech) >= _MIN_SPEECH_SAMPLES else signal[start:stop]
        subsegments.append(Subsegment(start, boundary, models.embed_speaker(speech), seconds))
    return subsegments


def locate_changes(classes: Sequence[int]) -> list[int]:
    """Return the sample index of each speaker change, given each frame's powerset class.

    A change is at the middle of the pause or overlap between two speakers' turns.
    """
    solo_frames = [index for index, value in enumerate(classes) if value in _SOLO_CLASSES]
    runs = (list(run) for _, run in groupby(solo_frames, classes.__getitem__))
    turns = [run for run in runs if len(run) >= _MIN_TURN_FRAMES]
    return [
        ((first[-1] + second[0]) * _HOP_SAMPLES + _RECEPTIVE_FIELD_SAMPLES) // 2
        for first, second in pairwise(turns)
        if classes[first[0]] != classes[second[0]]
    ]


def find_turn_starts(subsegments: Sequence[Subsegment]) -> list[int]:
    """Return the sample index at which each turn of an utterance starts.

    A change that the segmentation model detected between two long turns is accepted. Any other,
    and a short pause, needs the embeddings on its two sides to differ: the model splits short
    utterances of one speaker, and misses changes between similar voices. Embeddings alone never
    cut continuous speech, because they vary too much within one emotional sentence.
    """
    changes = [i for i, s in enumerate(subsegments) if i and s.boundary == "change"]
    durations = [
        sum(subsegment.speech_seconds for subsegment in subsegments[start:stop])
        for start, stop in pairwise([0, *changes, len(subsegments)])
    ]
    for index, neighbors in zip(changes, pairwise(durations), strict=True):
        if min(neighbors) >= _LONG_TURN_SECONDS:
            return find_turn_starts(subsegments[:index]) + find_turn_starts(subsegments[index:])
    candidates = (i for i, s in enumerate(subsegments) if i and s.boundary != "speech")
    scores = {index: _score_change(subsegments, index) for index in candidates}
    if not scores or scores[index := max(scores, key=scores.__getitem__)] < _MIN_CHANGE_SCORE:
        return [subsegments[0].start]
    return find_turn_starts(subsegments[:index]) + find_turn_starts(subsegments[index:])


def split_utterance(utterance: Utterance, speakers: dict[int, str | None]) -> Iterator[Utterance]:
    """Yield the turns of ``utterance``, given the speaker from each starting sample index."""
    segment, signal = utterance
    for start, stop in pairwise([*speakers, len(signal)]):
        first, last = (round((segment.start or 0) + i / SAMPLE_RATE, 3) for i in (start, stop))
        yield Segment(first, last, speaker=speakers[start]), signal[start:stop]


def _score_change(subsegments: Sequence[Subsegment], index: int) -> float:
    """Return the squared distance between the mean embeddings around ``index``, less its noise."""
    before = subsegments[max(0, index - _CONTEXT_SUBSEGMENTS) : index]
    means, noise = [], 0.0
    for side in (before, subsegments[index : index + _CONTEXT_SUBSEGMENTS]):
        seconds = [subsegment.speech_seconds for subsegment in side]
        means.append(np.average([subsegment.embedding for subsegment in side], 0, seconds))
        noise += len(means[-1]) / sum(seconds)
    return float(np.square(means[0] - means[1]).sum()) - noise


def _find_subsegment_starts(turn: Floats) -> list[int]:
    """Return evenly spaced sample indices from 0, each shifted to the lowest energy near it."""
    if (count := round(len(turn) / _SUBSEGMENT_SAMPLES)) < 2:
        return [0]
    size = _ENERGY_FRAME_SAMPLES
    powers = turn[: len(turn) // size * size].reshape(-1, size).var(axis=1)
    energies, starts = np.convolve(powers, np.ones(3), "same"), [0]
    for index in range(1, count):
        low, high = (round((index + s) * len(energies) / count) for s in (-_MAX_SHIFT, _MAX_SHIFT))
        starts.append((low + int(energies[low:high].argmin())) * size + size // 2)
    return starts


def _classify_boundary(start: int, changes: Sequence[int], is_solo: Mask) -> Boundary:
    if start == 0:
        return "utterance"
    if start in changes:
        return "change"
    nearby = is_solo[max(0, start - _PAUSE_RADIUS_SAMPLES) : start + _PAUSE_RADIUS_SAMPLES]
    return "pause" if nearby.mean() < _MAX_PAUSE_SPEECH_FRACTION else "speech"
