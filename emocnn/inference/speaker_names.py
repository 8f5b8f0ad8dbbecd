"""``--speaker-names``: speakers are numbered from 1 during inference, and named in the results."""

import re
from collections.abc import Sequence

from emocnn.data.cells import normalize_name
from emocnn.data.types import Clip

# A diarizer's or transcription service's anonymous label: SPEAKER_00, spk_0, ch_1, 0 or A.
_ANONYMOUS_LABEL = re.compile(r"((?:speaker|spk|channel|ch)?)[ _-]?([0-9]{1,3}|[a-z])", re.I)
# The label of a channel's only or first speaker in a multichannel transcript: 2, 2A or 2-0.
_CHANNEL_LABEL = re.compile(r"([1-9][0-9]?)(A|-0)?")


def get_speaker_name(speaker: str | None, names: Sequence[str] | None) -> str | None:
    """Return the name of the 1-based speaker number ``speaker``, or else ``speaker`` itself."""
    by_number = {str(number): name for number, name in enumerate(names or (), start=1)}
    return by_number.get(speaker or "", speaker)


def number_speakers(clips: Sequence[Clip], names: Sequence[str] | None) -> list[Clip]:
    """Replace each anonymous speaker label, and each of ``names``, with its 1-based number.

    Labels with one prefix count from 0 if any of them is 0, except in a recording whose labels are
    channel numbers. Other speakers are unchanged.
    """
    if not names:
        return list(clips)
    numbers = _number_labels({clip.speaker for clip in clips if clip.speaker}, names)
    zero_based_files = {clip.file for clip in clips if clip.speaker == "0"}

    def number_speaker(clip: Clip) -> Clip:
        label, channel = clip.speaker or "", clip.segment.channel
        number = numbers.get(label)
        if (match := _CHANNEL_LABEL.fullmatch(label)) and clip.file not in zero_based_files:
            is_channel_label = int(match[1]) == channel if channel else match[2]
            number = int(match[1]) if is_channel_label else number
        # An unnamed label must not equal a named speaker's number, as "2" of 0, 1, 2 would.
        if number and (number <= len(names) or get_speaker_name(label, names) != label):
            return clip.with_segment(speaker=str(number))
        return clip

    return list(map(number_speaker, clips))


def _number_labels(labels: set[str], names: Sequence[str]) -> dict[str, int]:
    matches = [match for label in labels if (match := _ANONYMOUS_LABEL.fullmatch(label))]
    zero_based_prefixes = {match[1] for match in matches if not match[2].strip("0")}
    numbers = {
        match[0]: int(match[2]) + (match[1] in zero_based_prefixes)
        if match[2].isdecimal()
        else ord(match[2].lower()) - ord("a") + 1
        for match in matches
    }
    by_name = {normalize_name(name): number for number, name in enumerate(names, start=1)}
    keys = {label: normalize_name(label) for label in labels}
    return numbers | {label: by_name[key] for label, key in keys.items() if key in by_name}
