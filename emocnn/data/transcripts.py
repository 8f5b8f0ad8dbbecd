"""Utterances from the JSON of transcription services: AWS Transcribe, Deepgram and AssemblyAI."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from emocnn.config import TimeUnit
from emocnn.data.cells import format_cell
from emocnn.errors import CorpusError

_MAX_PAUSE_SECONDS = 0.8
_SENTENCE_SPLIT_SECONDS, _MAX_UTTERANCE_SECONDS = 5, 20
_SENTENCE_END = re.compile(r"[.!?\u3002\uff01\uff1f]$")
_SPACE_IN_CJK = re.compile(r"(?<=[\u3000-\u30ff\u4e00-\u9fff]) (?=[\u3000-\u30ff\u4e00-\u9fff])")

type _Object = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Utterance:
    """An utterance or a word. Times are as written, and ``channel`` counts from 1."""

    start: Any
    end: Any
    text: Any
    speaker: Any = None
    channel: int | None = None


@dataclass(frozen=True)
class _Service:
    """``read_words`` is used if the job's options left ``read_utterances`` without results."""

    name: str
    unit: TimeUnit
    is_match: Callable[[_Object], bool]
    read_utterances: Callable[[_Object], Iterable[Utterance]]
    read_words: Callable[[_Object], Iterable[Utterance]] = lambda _: ()


def parse_transcript(path: Path, document: Any) -> tuple[list[Utterance], TimeUnit] | None:
    """Return the utterances and their time unit, or None if no service wrote ``document``.

    Raises:
        CorpusError: The document is malformed, or describes a job that has no transcript.
    """
    if not isinstance(document, dict):
        return None
    _validate_job_status(path, document)
    if not (service := next((s for s in _SERVICES if s.is_match(document)), None)):
        return None
    try:
        utterances = list(service.read_utterances(document))
        utterances = utterances or _group_words(service.read_words(document), service.unit)
        return _assign_speakers(utterances), service.unit
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else "a field is invalid"
        raise CorpusError(f"{path} is not a valid transcript of {service.name}: {cause}") from None


def _validate_job_status(path: Path, document: _Object) -> None:
    match document:
        case {"TranscriptionJob": _} | {"CallAnalyticsJob": _}:
            cause = "it describes an AWS Transcribe job; download the file at its TranscriptFileUri"
        case {"err_code": _, "err_msg": error} | {"status": "error", "error": error}:
            cause = f"the job failed with {str(error)[:200]!r}"
        case {"status": "queued" | "processing" as status}:
            cause = f"the job's status is {status}; download it again when it has completed"
        case _:
            return
    raise CorpusError(f"{path} has no transcript: {cause}")


def _group_words(words: Iterable[Utterance], unit: TimeUnit) -> list[Utterance]:
    """Join each channel's words up to a speaker change, a pause, or a long sentence's end."""
    ticks_per_second = 1000 if unit == "ms" else 1
    groups: dict[int | None, list[list[Utterance]]] = defaultdict(list)

    def is_boundary(group: Sequence[Utterance], word: Utterance) -> bool:
        last = group[-1]
        pause = (float(word.start) - float(last.end)) / ticks_per_second
        seconds = (float(last.end) - float(group[0].start)) / ticks_per_second
        is_sentence_end = _SENTENCE_END.search(last.text)
        max_seconds = _SENTENCE_SPLIT_SECONDS if is_sentence_end else _MAX_UTTERANCE_SECONDS
        return word.speaker != last.speaker or pause > _MAX_PAUSE_SECONDS or seconds >= max_seconds

    for word in words:
        channel_groups = groups[word.channel]
        if not channel_groups or is_boundary(channel_groups[-1], word):
            channel_groups.append([])
        channel_groups[-1].append(word)
    utterances = (
        replace(g[0], end=g[-1].end, text=_SPACE_IN_CJK.sub("", " ".join(w.text for w in g)))
        for channel_groups in groups.values()
        for g in channel_groups
    )
    return sorted(utterances, key=lambda utterance: float(utterance.start))


def _assign_speakers(utterances: Sequence[Utterance]) -> list[Utterance]:
    """Make speakers unique across channels, because a service may diarize each one separately."""
    if all(utterance.channel in (None, 1) for utterance in utterances):
        # A downmix is reported as the first channel.
        return [replace(u, speaker=format_cell(u.speaker), channel=None) for u in utterances]
    pairs = {(utterance.channel, format_cell(utterance.speaker)) for utterance in utterances}
    is_unique = len({speaker for _, speaker in pairs}) == len(pairs)
    has_one_per_channel = len({channel for channel, _ in pairs}) == len(pairs)

    def get_speaker(utterance: Utterance) -> str:
        channel, speaker = format_cell(utterance.channel), format_cell(utterance.speaker)
        if speaker and is_unique:
            return speaker
        return f"{channel}-{speaker}" if speaker and not has_one_per_channel else channel

    return [replace(utterance, speaker=get_speaker(utterance)) for utterance in utterances]


def _has_results(document: _Object, *keys: str) -> bool:
    results = document.get("results")
    return isinstance(results, dict) and any(isinstance(results.get(key), list) for key in keys)


def _convert_aws_entry(entry: _Object, text: Any, channel_label: str | None = None) -> Utterance:
    label = entry.get("channel_label") or channel_label
    channel = int(label.removeprefix("ch_")) + 1 if label else None
    times = entry.get("start_time"), entry.get("end_time")
    return Utterance(*times, text, entry.get("speaker_label"), channel)


def _read_aws_utterances(document: _Object) -> Iterable[Utterance]:
    segments = document["results"].get("audio_segments") or ()
    has_channels = "channel_labels" in document["results"]
    if has_channels and not any("channel_label" in segment for segment in segments):
        return ()
    return (_convert_aws_entry(segment, segment.get("transcript")) for segment in segments)


def _read_aws_words(document: _Object) -> Iterable[Utterance]:
    results = document["results"]
    # Older jobs state the speaker only for intervals, and not for each item.
    turns = (results.get("speaker_labels") or {}).get("segments") or ()
    turns = sorted((float(turn["start_time"]), turn["speaker_label"]) for turn in turns)
    for channel in (results.get("channel_labels") or {}).get("channels") or [results]:
        words: list[Utterance] = []
        for item in channel["items"]:
            content = item["alternatives"][0]["content"]
            word = _convert_aws_entry(item, content, channel.get("channel_label"))
            if word.start is None:  # Punctuation has no times.
                words[-1:] = (replace(last, text=last.text + content) for last in words[-1:])
            elif turns and word.speaker is None:
                index = bisect_right(turns, float(word.start), key=lambda turn: turn[0])
                words.append(replace(word, speaker=turns[max(index - 1, 0)][1]))
            else:
                words.append(word)
        yield from words


def _is_call_analytics(document: _Object) -> bool:
    return isinstance(document.get("Transcript"), list) and "Participants" in document


def _read_call_analytics_utterances(document: _Object) -> Iterable[Utterance]:
    for turn in document["Transcript"]:
        times = turn.get("BeginOffsetMillis"), turn.get("EndOffsetMillis")
        speaker = turn.get("ParticipantRole") or turn.get("ParticipantId")
        yield Utterance(*times, turn.get("Content"), speaker)


def _read_deepgram_utterances(document: _Object) -> Iterable[Utterance]:
    for entry in document["results"].get("utterances") or ():
        times, channel = (entry.get("start"), entry.get("end")), entry.get("channel") or 0
        yield Utterance(*times, entry.get("transcript"), entry.get("speaker"), int(channel) + 1)


def _read_deepgram_words(document: _Object) -> Iterable[Utterance]:
    for number, channel in enumerate(document["results"].get("channels") or (), start=1):
        for alternative in channel["alternatives"][:1]:
            for word in alternative["words"]:
                text = word.get("punctuated_word") or word["word"]
                yield Utterance(word["start"], word["end"], text, word.get("speaker"), number)


def _is_assemblyai(document: _Object) -> bool:
    """Other programs use the same keys with seconds, so a key of the job is required."""
    has_entries = not document.keys().isdisjoint({"utterances", "sentences", "paragraphs", "words"})
    is_job = "audio_url" in document or {"id", "status", "text"} <= document.keys()
    is_export = {"audio_duration", "confidence"} <= document.keys()
    return has_entries and (is_job or is_export) and "segments" not in document


def _read_assemblyai_entries(document: _Object, *keys: str) -> Iterable[Utterance]:
    for entry in next(filter(None, map(document.get, keys)), ()):
        times = entry.get("start"), entry.get("end")
        channel = int(entry["channel"]) if entry.get("channel") else None
        yield Utterance(*times, entry.get("text"), entry.get("speaker"), channel)


_SERVICES = [
    _Service(
        "AWS Transcribe",
        "s",
        lambda document: _has_results(document, "transcripts", "items", "audio_segments"),
        _read_aws_utterances,
        _read_aws_words,
    ),
    _Service("AWS Transcribe", "ms", _is_call_analytics, _read_call_analytics_utterances),
    _Service(
        "Deepgram",
        "s",
        lambda document: _has_results(document, "channels", "utterances"),
        _read_deepgram_utterances,
        _read_deepgram_words,
    ),
    _Service(
        "AssemblyAI",
        "ms",
        _is_assemblyai,
        lambda document: _read_assemblyai_entries(
            document, "utterances", "sentences", "paragraphs"
        ),
        lambda document: _read_assemblyai_entries(document, "words"),
    ),
]
