"""Parsing of the times in manifests and segment files, and their conversion to seconds."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from emocnn.audio import SAMPLE_RATE
from emocnn.audio.decode import AudioInfo, probe_audio, read_sample_rate
from emocnn.audio.segmentation import MIN_START_SECONDS
from emocnn.audio.source import AudioSource, Segment
from emocnn.config import TimeUnit
from emocnn.data.cells import normalize_name, parse_number
from emocnn.errors import AudioError, CorpusError

UNITS_BY_NAME: dict[str, TimeUnit] = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), "s"),
    **dict.fromkeys(("ms", "msec", "msecs", "millis", "millisecond", "milliseconds"), "ms"),
    **dict.fromkeys(("sample", "samples"), "samples"),
}

_TIMESTAMP = re.compile(r"(?:(\d+) days?,? )?(?:(\d+):)?(\d+):([0-5]?\d(?:[.,]\d*)?)")
_NUMBER_WITH_UNIT = re.compile(rf"(.*\d) ?({'|'.join(UNITS_BY_NAME)})")
_END_SENTINEL = re.compile(r"9{4,}")  # Users type 9999 for the end of the recording.
_MIN_SEGMENT_SECONDS = 0.1
_MAX_CHECKED_INTERVALS = 1000


@dataclass(frozen=True, slots=True)
class RawTime:
    """A time as written. ``unit`` is None unless the cell, its header or the format states one."""

    value: float
    unit: TimeUnit | None = None


@dataclass(frozen=True, slots=True)
class RawInterval:
    """A segment's times before unit conversion. None is the start or end of the recording."""

    start: RawTime | None = None
    end: RawTime | None = None
    duration: RawTime | None = None

    @property
    def units(self) -> set[TimeUnit | None]:
        return {time.unit for time in (self.start, self.end, self.duration) if time}

    def to_segment(self, default_unit: TimeUnit = "s", sample_rate: int = SAMPLE_RATE) -> Segment:
        """Convert to seconds, clamping a slightly negative start to 0."""
        ticks_per_second = {"s": 1, "ms": 1000, "samples": sample_rate}
        start, end, duration = (
            None if time is None else time.value / ticks_per_second[time.unit or default_unit]
            for time in (self.start, self.end, self.duration)
        )
        if duration is not None:
            end = round((start or 0) + duration, 9)
        if start is not None and MIN_START_SECONDS <= start <= 0:
            start = 0.0
        return Segment(start, end)


def parse_time(cell: str, unit: TimeUnit | None = None) -> RawTime | None:
    """Parse 62.5, 62,5 s, 62500 ms, 1:02.5 or 00:01:02,500. ``unit`` applies to a bare number.

    Returns None for an empty cell, and raises ``ValueError`` for an invalid one.
    """
    text = re.sub(r"^0 days$", "0", normalize_name(cell) or "")  # pandas' zero Timedelta.
    if match := _TIMESTAMP.fullmatch(text.removeprefix("-")):
        days, hours, minutes, seconds = (float(g.replace(",", ".")) for g in match.groups("0"))
        total_seconds = round(((days * 24 + hours) * 60 + minutes) * 60 + seconds, 9)
        return RawTime(-total_seconds if text.startswith("-") else total_seconds, "s")
    if match := _NUMBER_WITH_UNIT.fullmatch(text):
        text, unit = match[1], UNITS_BY_NAME[match[2]]
    try:
        value = parse_number(text)
    except ValueError:
        raise ValueError("is not a time such as 62.5 or 1:02.5") from None
    return None if value is None else RawTime(value, unit)


def parse_end_time(cell: str, unit: TimeUnit | None = None) -> RawTime | None:
    """Parse an end or a duration. -1 and infinity give None, the end of the recording."""
    if normalize_name(cell) in ("inf", "infinity"):
        return None
    time = parse_time(cell, unit)
    return None if time and time.value == -1 else time


def resolve_intervals(
    path: Path,
    intervals: Sequence[tuple[RawInterval, AudioSource]],
    time_unit: TimeUnit | None,
    *,
    is_whisper_table: bool = False,
) -> list[Segment]:
    """Convert the intervals of the file ``path``, each paired with its recording, to seconds.

    Args:
        time_unit: The unit of the times that state none. If None they are in seconds, and
            ``CorpusError`` is raised if they fit their recordings only in another unit.
        is_whisper_table: Whether the file has the syntax of Whisper's millisecond tables.
    """
    get_sample_rate = cache(partial(_read_sample_rate, path))
    unit = time_unit or _infer_default_unit(path, intervals, is_whisper_table)
    return [
        interval.to_segment(unit, get_sample_rate(source))
        if "samples" in {stated_unit or unit for stated_unit in interval.units}
        else interval.to_segment(unit)
        for interval, source in intervals
    ]


def _infer_default_unit(
    path: Path, intervals: Sequence[tuple[RawInterval, AudioSource]], is_whisper_table: bool
) -> TimeUnit:
    """Return the unit that the format implies, unless the recordings contradict it."""
    unitless = [
        (interval, source)
        for interval, source in intervals
        if None in interval.units and (is_whisper_table or not _has_end_sentinel(interval))
    ]
    unitless = unitless[:: len(unitless) // _MAX_CHECKED_INTERVALS + 1]
    # Typical segments are too short in any finer unit, so their audio need not be opened.
    if not any(_has_min_length(interval.to_segment("ms")) for interval, _ in unitless):
        return "s"
    get_audio_info = cache(_try_probe_audio)
    fit_counts: dict[TimeUnit, int] = {"s": 0, "ms": 0, "samples": 0}
    for interval, source in unitless:
        if source.is_live:  # A pipe's duration is unknown, so seconds cannot be confirmed.
            fit_counts["ms" if _has_min_length(interval.to_segment("ms")) else "s"] += 1
        elif info := get_audio_info(source):
            max_seconds = 1.1 * info.duration_seconds + 1  # Allows for ends that were rounded up.
            for unit in fit_counts:
                segment = interval.to_segment(unit, info.sample_rate)
                is_plausible = unit == "s" or _has_min_length(segment)
                fit_counts[unit] += is_plausible and _get_max_time(segment) <= max_seconds
    # A transcript does not stay within the first thousandth of its recording.
    if is_whisper_table and 2 * fit_counts["s"] < len(unitless):
        return "ms"
    best_unit = max(fit_counts, key=fit_counts.__getitem__)
    if best_unit == "s":
        return "s"
    max_time = max(_get_max_time(interval.to_segment()) for interval, _ in unitless)
    unit_name = "milliseconds" if best_unit == "ms" else best_unit
    cause = f"fit the audio as {unit_name} but not as seconds"
    if any(source.is_live for _, source in unitless):
        cause = "are too large to be assumed seconds when the audio is a pipe"
    raise CorpusError(
        f"{path} states no time unit, and its times (up to {max_time:.10g}) {cause}; "
        "set the unit with --time-unit s|ms|samples"
    )


def _has_end_sentinel(interval: RawInterval) -> bool:
    return bool(interval.end and _END_SENTINEL.fullmatch(f"{interval.end.value:.15g}"))


def _has_min_length(segment: Segment) -> bool:
    start, end = segment.start or 0, segment.end
    # With an open end, only the start indicates the scale.
    return round(start if end is None else end - start, 9) >= _MIN_SEGMENT_SECONDS


def _get_max_time(segment: Segment) -> float:
    return max(segment.start or 0, segment.end or 0)


def _try_probe_audio(source: AudioSource) -> AudioInfo | None:
    with suppress(AudioError):
        return probe_audio(source)
    return None


def _read_sample_rate(path: Path, source: AudioSource) -> int:
    if source.is_live:
        raise CorpusError(
            f"{path} has times in samples, which need the audio's sample rate in advance; "
            "give the audio as a file, not a pipe"
        )
    with suppress(AudioError):  # The clip fails with the same error when it is decoded.
        return read_sample_rate(source)
    return SAMPLE_RATE
