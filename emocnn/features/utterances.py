"""Cuts each speaker's column of a file, a pipe or a stream into utterances."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from emocnn.audio.pcm import to_mono
from emocnn.audio.source import Segment
from emocnn.config import PredictionConfig
from emocnn.data.types import Clip, ClipResult
from emocnn.features.segmenters import create_segmenter
from emocnn.utils.tensors import Floats

type Utterance = tuple[int, ClipResult[Floats]]  # The index of its route, and its signal.


@dataclass(frozen=True)
class Route:
    """A clip, and its 1-based channel in the decoded blocks (None: their mix).

    Attributes:
        merged_clip: The clip of a single result for all routes. With None, each has its own.
    """

    clip: Clip
    channel: int | None = None
    merged_clip: Clip | None = None


class UtteranceFinder:
    """Segments each of ``routes`` in 16 kHz blocks of shape (samples, channels).

    Args:
        is_ordered: Buffer an utterance until those that started earlier in other routes have ended.
        peek_samples: As in ``Segmenter``, for a single route.
    """

    def __init__(
        self,
        routes: Sequence[Route],
        options: PredictionConfig,
        *,
        is_live: bool,
        is_ordered: bool = True,
        peek_samples: Callable[[], Floats] | None = None,
    ) -> None:
        self._routes, self._is_ordered = routes, is_ordered
        self._pending: list[tuple[Segment, Floats, int]] = []
        self._segmenters = [
            create_segmenter(
                diarize=options.diarize,
                has_one_speaker=_has_one_speaker(route.clip.segment, len(routes), options),
                is_live=is_live,
            )
            for route in routes
        ]
        if not options.diarize:  # Its labels depend on when each utterance is completed.
            self._segmenters[0].peek_samples = peek_samples

    @property
    def warning(self) -> str | None:
        return next(filter(None, (segmenter.warning for segmenter in self._segmenters)), None)

    def feed(self, block: Floats) -> Iterator[Utterance]:
        for index, segmenter in enumerate(self._segmenters):
            signal = to_mono(block, self._routes[index].channel)
            self._pending += [(*utterance, index) for utterance in segmenter.feed(signal)]
        starts = (segmenter.min_pending_start for segmenter in self._segmenters)
        return self._pop_utterances(min(starts) if self._is_ordered else math.inf)

    def finish(self) -> Iterator[Utterance]:
        for index, segmenter in enumerate(self._segmenters):
            self._pending += [(*utterance, index) for utterance in segmenter.finish()]
        return self._pop_utterances(math.inf)

    def _pop_utterances(self, before_seconds: float) -> Iterator[Utterance]:
        """Yield the utterances that start before ``before_seconds``, ordered across routes."""
        self._pending.sort(key=lambda utterance: (utterance[0].start, utterance[2]))
        while self._pending and (self._pending[0][0].start or 0) < before_seconds:
            segment, signal, index = self._pending.pop(0)
            clip = self._routes[index].clip
            offset = clip.segment.start or 0
            start, end = (round(offset + (time or 0.0), 3) for time in (segment.start, segment.end))
            clip = clip.with_segment(start=start, end=end, speaker=segment.speaker or clip.speaker)
            yield index, ClipResult(clip, signal, message=self._segmenters[index].warning)


def diarize_segments(blocks: Iterable[Floats], segments: Sequence[Segment]) -> list[str | None]:
    """Diarize the mono 16 kHz ``blocks``, and return the speaker who talks most in each segment.

    A segment without speech gets None.
    """
    diarizer = create_segmenter(diarize=True, has_one_speaker=False, is_live=False)
    starts, ends = np.array([(item.start or 0, item.end or math.inf) for item in segments]).T
    overlaps: dict[str | None, np.ndarray] = defaultdict(lambda: np.zeros(len(segments)))
    for turn, _ in chain(chain.from_iterable(map(diarizer.feed, blocks)), diarizer.finish()):
        seconds = np.minimum(ends, turn.end or 0) - np.maximum(starts, turn.start or 0)
        overlaps[turn.speaker] += seconds.clip(0)
    speakers = [None, *overlaps]  # None wins a tie at 0 s.
    return [speakers[index] for index in np.argmax([overlaps[key] for key in speakers], axis=0)]


def _has_one_speaker(segment: Segment, route_count: int, options: PredictionConfig) -> bool:
    if options.one_speaker or (route_count > 1 and segment.channel):
        return True
    # A manifest's speaker of a whole call may be only the agent, so --diarize overrides it.
    return bool(segment.speaker) and (segment.has_times or not options.diarize)
