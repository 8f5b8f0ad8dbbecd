"""Speaker enrollment (``--baseline``): removes the logit bias of each speaker's neutral voice."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress, groupby

import numpy as np

from emocnn.callbacks import Observer, Skipped
from emocnn.data.cells import get_canonical_id, normalize_name
from emocnn.data.types import Clip, ClipResult
from emocnn.errors import CorpusError, UsageError
from emocnn.inference.results import ClipLogits, get_speaker, pool_utterances
from emocnn.inference.speaker_names import get_speaker_name
from emocnn.nets.heads import pool_logits
from emocnn.utils.tensors import Floats
from emocnn.utils.text import format_list

AUTO_BASELINE = "auto"

_PSEUDO_CLIP_COUNT = 1.5  # The offset from this many clips is shrunk by half.
_NEUTRAL_TARGET_SCALE = 0.4
_MIN_UTTERANCE_SECONDS = 0.5
_MIN_UTTERANCE_COUNT, _MIN_SPEECH_SECONDS = 6, 10
_MAX_HISTORY = 200  # Utterances of each speaker of a live source.
# ``auto`` fades out between these log-odds of an emotion over neutral, without a prior.
_LIKELY_MARGIN, _CONFIDENT_MARGIN = 3.0, 4.0
_SUSTAINED_PROPORTION = 1 / 3  # Of a speaker's utterances, confidently with one emotion.

type _Result = ClipResult[ClipLogits]


def compute_neutral_target(neutral_logits: Sequence[float]) -> Floats:
    """Return the logits that a speaker's neutral speech is shifted to.

    A head's ``neutral_logits`` are scaled down, because its held-out speakers share the training
    corpus's room and sentences, and so are more confidently neutral than a new speaker.
    """
    return np.array(neutral_logits, np.float32) * np.float32(_NEUTRAL_TARGET_SCALE)


def compute_speaker_offset(
    enrollment_logits: Floats, neutral_target: Floats, *, is_robust: bool = False
) -> Floats:
    """Return the (outputs,) offset to subtract from a speaker's logits.

    Args:
        enrollment_logits: (clips, outputs), of the speaker's neutral speech.
        is_robust: Use the median, because some of the clips may be emotional.
    """
    center = np.median(enrollment_logits, axis=0) if is_robust else enrollment_logits.mean(axis=0)
    count = len(enrollment_logits)
    return np.asarray((center - neutral_target) * count / (count + _PSEUDO_CLIP_COUNT), np.float32)


@dataclass(frozen=True)
class SpeakerEnrollment:
    """Shifts the logits of ``Backend.with_enrollment_head``, and leaves one value per output."""

    neutral_target: Floats
    shrinkage_seconds: float
    observer: Observer
    speaker_names: Sequence[str] | None = None

    def enroll_from_manifest(self, enrollments: Iterable[_Result]) -> Callable[[_Result], _Result]:
        """Return a function that shifts a result by the offset of its speaker.

        The only speaker of a manifest also applies to results without a speaker.
        """
        logits: dict[str | None, list[Floats]] = defaultdict(list)
        for item in enrollments:
            if item.value:
                logits[_get_speaker_id(item.clip)].append(self._get_enrollment_logits(item.value))
            else:
                self.observer.skipped(Skipped(item.clip.name, item.status, str(item.error)))
        if not logits:
            raise CorpusError("no clip of the baseline manifest is readable and contains speech")
        offsets = {
            speaker_id: compute_speaker_offset(np.array(rows), self.neutral_target)
            for speaker_id, rows in logits.items()
        }
        if len(offsets) == 1:
            offsets[None] = next(iter(offsets.values()))
        warned_ids = set()

        def shift_result(result: _Result) -> _Result:
            default_offset = offsets.get(_get_speaker_id(result.clip))

            def get_offset(clip: Clip) -> Floats | None:
                offset = offsets.get(speaker_id := _get_speaker_id(clip), default_offset)
                if offset is None and speaker_id not in warned_ids:
                    warned_ids.add(speaker_id)
                    self._log_warning(clip, "the baseline manifest has no clip of that speaker")
                return offset

            return self._shift_result(result, get_offset, keep_confident=False)

        return shift_result

    def enroll_from_speech(
        self, results: Iterable[_Result], clips: Sequence[Clip]
    ) -> Iterator[_Result]:
        """Shift ``results`` by offsets estimated from each speaker's speech in the recording.

        A recording's results are buffered until it ends, unless its source is live.
        """
        runs = [file for file, _ in groupby(clip.file for clip in clips)]
        if len(runs) > len(set(runs)):  # A manifest interleaves recordings.
            yield from self._enroll_offline(results)
            return
        live_files = {clip.file for clip in clips if clip.segment.is_whole and clip.source.is_live}
        for file, group in groupby(results, lambda result: result.clip.file):
            yield from (self._enroll_online if file in live_files else self._enroll_offline)(group)

    def _enroll_offline(self, results: Iterable[_Result]) -> Iterator[_Result]:
        results = list(results)
        groups: dict[object, list[tuple[Clip, ClipLogits]]] = defaultdict(list)
        for clip, utterance in chain.from_iterable(map(_get_utterances, results)):
            groups[clip.file, _get_speaker_id(clip)].append((clip, utterance))
        offsets = {}
        for key, group in groups.items():
            utterances = [utterance for _, utterance in group]
            offsets[key] = self._estimate_offset(utterances)
            if offsets[key] is None:
                clip, has_enough = group[0][0], _has_enough_speech(_drop_short(utterances))
                kind = "speech without a confident emotion" if has_enough else "speech"
                self._log_warning(clip, f"{clip.file} has too little of their {kind}")
        for result in results:
            yield self._shift_result(result, lambda clip: offsets[clip.file, _get_speaker_id(clip)])

    def _enroll_online(self, results: Iterable[_Result]) -> Iterator[_Result]:
        histories: dict[object, deque[ClipLogits]] = defaultdict(lambda: deque(maxlen=_MAX_HISTORY))
        for result in results:
            for clip, utterance in _get_utterances(result):
                histories[get_speaker(clip)].append(utterance)
            speakers = {get_speaker(clip) for clip, _ in _get_utterances(result)}
            offsets = {speaker: self._estimate_offset(histories[speaker]) for speaker in speakers}
            yield self._shift_result(result, lambda clip: offsets[get_speaker(clip)])  # noqa: B023

    def _estimate_offset(self, utterances: Iterable[ClipLogits]) -> Floats | None:
        """Return the offset of the median utterance, excluding any sustained emotion."""
        if not _has_enough_speech(usable := _drop_short(utterances)):
            return None
        margins = self._compute_margins(np.array([utterance.logits for utterance in usable]))
        emotions, margins = margins.argmax(axis=1), margins.max(axis=1)
        confident_emotions = emotions[margins >= _CONFIDENT_MARGIN]
        counts = np.bincount(confident_emotions, minlength=len(self.neutral_target))
        # Its less confident utterances are excluded too, or they would define neutral.
        is_sustained = (counts[emotions] >= _SUSTAINED_PROPORTION * len(usable)) & (margins > 0)
        if not _has_enough_speech(usable := list(compress(usable, ~is_sustained))):
            return None
        logits = np.array(list(map(self._get_enrollment_logits, usable)))
        return compute_speaker_offset(logits, self.neutral_target, is_robust=True)

    def _compute_margins(self, logits: Floats) -> Floats:
        """Return the main head's (..., classes) log-odds of each class over neutral."""
        logits = logits[..., : len(self.neutral_target)]
        if not self.neutral_target.any():  # Ratings have no neutral class and no confidence.
            return np.zeros_like(logits)
        return np.asarray(logits - logits[..., [self.neutral_target.argmax()]])

    def _shift_result(
        self,
        result: _Result,
        get_offset: Callable[[Clip], Floats | None],
        *,
        keep_confident: bool = True,
    ) -> _Result:
        if not result.value:
            return result
        pairs = _get_utterances(result)
        values = [self._shift(value, get_offset(clip), keep_confident) for clip, value in pairs]
        value = pool_utterances(values) if result.value.utterances else values[0]
        return replace(result, value=value)

    def _shift(self, value: ClipLogits, offset: Floats | None, keep_confident: bool) -> ClipLogits:
        logits = value.logits[: len(self.neutral_target)]
        if offset is None:
            return replace(value, logits=logits)
        # The logits of very little speech were shrunk towards 0, so the offset is too.
        durations = np.array([value.speech_seconds], np.float32)
        offset = pool_logits(offset[None], durations, self.shrinkage_seconds)
        shifted = self._get_enrollment_logits(value) - offset
        if keep_confident:
            margin = self._compute_margins(logits).max()
            weight = np.interp(margin, [_LIKELY_MARGIN, _CONFIDENT_MARGIN], [0, 1])
            shifted += np.float32(weight) * (logits - shifted)
        return replace(value, logits=shifted)

    def _get_enrollment_logits(self, value: ClipLogits) -> Floats:
        return value.logits[-len(self.neutral_target) :]

    def _log_warning(self, clip: Clip, cause: str) -> None:
        name = get_speaker_name(get_speaker(clip), self.speaker_names)
        speaker = f"speaker {name}" if name else "an unnamed speaker"
        self.observer.note(f"Warning: no baseline for {speaker}, because {cause}")


def validate_enrollment_clips(
    enrollments: Sequence[Clip], clips: Sequence[Clip], *, can_split_channels: bool
) -> None:
    """Raise ``UsageError`` if an enrollment clip has no speaker, or none matches ``clips``."""
    if unnamed := [clip for clip in enrollments if _to_speaker_id(clip.speaker) is None]:
        manifest = unnamed[0].corpus
        if len(unnamed) == len(enrollments):
            raise UsageError(
                f"the baseline manifest {manifest} has no speaker column, or an empty one; add it, "
                "or name it with --column speaker=NAME"
            )
        files = format_list([clip.file for clip in unnamed])
        raise UsageError(f"the baseline manifest {manifest} has an empty speaker cell for {files}")
    enrolled = {_to_speaker_id(clip.speaker) for clip in enrollments}
    requested = {_to_speaker_id(clip.speaker) for clip in clips}
    has_channel_ids = can_split_channels and any(name and name.isdecimal() for name in enrolled)
    if has_channel_ids or enrolled & requested or (len(enrolled) == 1 and None in requested):
        return
    names = format_list(dict.fromkeys(clip.speaker for clip in enrollments if clip.speaker))
    raise UsageError(
        f"none of the baseline's speakers ({names}) is named in the inputs; name them in a "
        "manifest's speaker column, with --pattern or with --segments"
    )


def _get_utterances(result: _Result) -> list[tuple[Clip, ClipLogits]]:
    """Return each utterance with its clip, since those of a long call differ in speaker."""
    if not (result.value and result.value.utterances):
        return [(result.clip, result.value)] if result.value else []
    return [(replace(result.clip, segment=item.segment), item) for item in result.value.utterances]


def _drop_short(utterances: Iterable[ClipLogits]) -> list[ClipLogits]:
    return [item for item in utterances if item.speech_seconds >= _MIN_UTTERANCE_SECONDS]


def _has_enough_speech(utterances: Sequence[ClipLogits]) -> bool:
    seconds = sum(utterance.speech_seconds for utterance in utterances)
    return len(utterances) >= _MIN_UTTERANCE_COUNT and seconds >= _MIN_SPEECH_SECONDS


def _get_speaker_id(clip: Clip) -> str | None:
    return _to_speaker_id(get_speaker(clip))


def _to_speaker_id(speaker: str | None) -> str | None:
    return get_canonical_id(name) if (name := normalize_name(speaker)) else None
