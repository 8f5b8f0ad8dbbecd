"""Text, colors and speaker lanes that the terminal, the plots and the review page share."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from emocnn.inference.results import Prediction, SpeakerSummary, summarise
from emocnn.utils.text import escape_control_characters, format_count

MAX_LANE_COUNT = 12

_EMOTION_COLORS = {
    "anger": "#d5452e",
    "disgust": "#3f9b62",
    "fear": "#9463c4",
    "happiness": "#e9a718",
    "neutral": "#8a919c",
    "sadness": "#3274c4",
}
_FALLBACK_COLORS = ("#17a5b3", "#d96fae", "#8c6240", "#a5ad25", "#25386b", "#f07f3c")


def format_prediction(prediction: Prediction) -> str:
    """Return text such as "anger (87%)" or "arousal≈0.520 valence≈-0.104"."""
    if prediction.ratings:
        return format_ratings(prediction.ratings)
    probability = prediction.outputs[prediction.label or ""]
    return f"{prediction.label} ({probability:.0%}{', uncertain' * prediction.uncertain})"


def format_ratings(ratings: Mapping[str, float]) -> str:
    return " ".join(f"{name}≈{value:.3f}" for name, value in ratings.items())


def format_shares(shares: Mapping[str, float]) -> str:
    """Return the proportions in descending order, as in "neutral 70%, anger 30%"."""
    ranked = sorted(shares.items(), key=lambda item: -item[1])
    return ", ".join(f"{name} {share:.0%}" for name, share in ranked if share >= 0.005)


def format_time(seconds: float) -> str:
    """Return ``seconds`` as M:SS.s or H:MM:SS.s."""
    minutes, tenths = divmod(round(10 * seconds), 600)
    prefix = f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else str(minutes)
    return f"{prefix}:{tenths / 10:04.1f}"


def format_single_line(text: str | None) -> str:
    """Collapse whitespace and escape control characters."""
    return escape_control_characters(" ".join((text or "").split()))


def format_speaker(speaker: str | None) -> str:
    is_number = speaker and speaker.isdecimal()
    return f"Speaker {speaker}" if is_number else format_single_line(speaker or "Speech")


def format_position(seconds: float | None, speaker: str | None) -> str:
    """Return text such as "at 2:13.4, Speaker 2"."""
    return f"at {format_time(seconds or 0)}" + (f", {format_speaker(speaker)}" if speaker else "")


def describe_mixed_speakers(summaries: Iterable[SpeakerSummary]) -> str | None:
    """Return a notice if the utterances of any recording have no speaker."""
    if not (count := sum(not item.speaker and item.segment_count > 1 for item in summaries)):
        return None
    return (
        f"Speakers are mixed in {format_count(count, 'recording')}; "
        "--diarize separates two speakers in one channel."
    )


def format_summary(summary: SpeakerSummary) -> str:
    """Return text such as "2:13.4 of talk: neutral 70%, anger 30%"."""
    text = format_shares(summary.shares or {}) or format_ratings(summary.ratings or {})
    return format_single_line(f"{format_time(summary.seconds)} of talk: {text}")


def assign_colors(names: Sequence[str]) -> dict[str, str]:
    """Map each class or rating to a hex color. Common emotions have fixed colors."""
    unused = [color for name, color in _EMOTION_COLORS.items() if name not in names]
    available = iter([*_FALLBACK_COLORS, *unused] * len(names))
    return {name: _EMOTION_COLORS.get(name) or next(available) for name in names}


@dataclass(frozen=True)
class SpeakerLane:
    """One speaker's predictions in one recording, in chronological order."""

    summary: SpeakerSummary
    predictions: Sequence[Prediction]

    def downsample(
        self, bin_seconds: float, key: Callable[[Prediction], float]
    ) -> list[tuple[int, int, Prediction]]:
        """Return (start bin, end bin, prediction), keeping the maximum ``key`` per start bin."""
        ascending = sorted(self.predictions, key=key)
        peaks = {int((item.start or 0) / bin_seconds): item for item in ascending}
        return [
            (start, max(start + 1, int((peaks[start].end or 0) / bin_seconds)), peaks[start])
            for start in sorted(peaks)
        ]


def build_lanes(predictions: Iterable[Prediction]) -> list[SpeakerLane]:
    """Group one recording by speaker. Above ``MAX_LANE_COUNT``, sort by descending talk time."""
    by_speaker = defaultdict(list)
    for prediction in sorted(predictions, key=lambda prediction: prediction.start or 0):
        if prediction.outputs and prediction.seconds:
            by_speaker[prediction.speaker].append(prediction)
    summaries = summarise(prediction for group in by_speaker.values() for prediction in group)
    if len(summaries) > MAX_LANE_COUNT:
        summaries.sort(key=lambda summary: -summary.seconds)
    return [SpeakerLane(summary, by_speaker[summary.speaker]) for summary in summaries]
