"""Predictions as a self-contained HTML page, with the audio of the top-ranked segments."""

import base64
import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.resources import files
from pathlib import Path

from emocnn import __version__
from emocnn.audio.decode import AudioReader, probe_audio
from emocnn.audio.source import AudioSource, Segment
from emocnn.config import PredictionConfig
from emocnn.data.output_paths import validate_output
from emocnn.errors import AudioError, UsageError
from emocnn.inference.ranking import RankBy, Ranking, select_predictions
from emocnn.inference.results import Prediction, SpeakerSummary
from emocnn.reports import display
from emocnn.reports.html import create_template_environment, encode_mp3
from emocnn.utils.atomic_io import PathLike, write_text_atomically
from emocnn.utils.options import validate_range
from emocnn.utils.text import escape_control_characters, format_count

_DEFAULT_THRESHOLD = 0.5  # The ranked classes are more probable than all others together.
_DEFAULT_MOMENT_COUNT, _MAX_AUDIO_COUNT = 20, 50
_CONTEXT_SECONDS, _MAX_AUDIO_SECONDS = 1.5, 20
_MAX_PLOT_COUNT, _MAX_PROBLEM_COUNT = 100, 200
_LANE_WIDTH, _LANE_HEIGHT, _MIN_BAR_HEIGHT = 800, 40, 5  # In SVG units.


@dataclass(frozen=True)
class ReviewConfig:
    """What the page lists, and how it reads the recordings again.

    Attributes:
        sources: By file. Any other file is opened by its path.
        durations: Seconds by file. Any other file's duration is read from its header.
    """

    ranking: Ranking
    options: PredictionConfig = field(default_factory=PredictionConfig)
    with_audio: bool = True
    sources: Mapping[str, AudioSource] = field(default_factory=dict)
    durations: Mapping[str, float] = field(default_factory=dict)

    def get_source(self, file: str) -> AudioSource:
        return self.sources.get(file) or AudioSource(file)


@dataclass
class _Moment:
    rank: int
    prediction: Prediction
    audio: bytes | None = None


@dataclass(frozen=True)
class _Recording:
    file: str
    duration_seconds: float
    predictions: Sequence[Prediction]
    lanes: Sequence[display.SpeakerLane]
    peak: float


@dataclass(frozen=True)
class _SpeakerRow:
    summary: SpeakerSummary
    peak: float
    mean: float
    moment_count: int


def write_review(
    results: Iterable[Prediction],
    path: PathLike,
    *,
    by: RankBy = None,
    top: int | None = None,
    threshold: float | None = None,
    report_audio: bool = True,
    overwrite: bool = False,
) -> None:
    """Write the page of ``predict --report``. It reads the audio from each result's ``file``.

    Args:
        results: All results of a run, without ``top`` or ``threshold`` applied.
        top: The maximum number of moments; by default 20.
        threshold: The minimum value of a moment; by default 0.5, and none for ratings.
        overwrite: Replace ``path`` even if it is not an earlier review page.
    """
    validate_review_suffix(path := Path(path))
    validate_range("top", top, 1, 10**9)
    validate_output(path, (), "review", overwrite=overwrite)
    predictions = list(results)
    ranking = Ranking("emotion")
    if first := next((item for item in predictions if item.outputs), None):
        ranking = Ranking.from_names(by, list(first.outputs), bool(first.ratings))
    options = PredictionConfig(
        top=top or _DEFAULT_MOMENT_COUNT, by=ranking.name, threshold=threshold
    )
    write_page(predictions, path, ReviewConfig(ranking, options, report_audio))


def validate_review_suffix(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"{path}: a report must end in .html")


def write_page(predictions: Sequence[Prediction], path: Path, config: ReviewConfig) -> bool:
    """Write the validated ``path``, and return whether the page contains audio."""
    ranking, options, threshold = config.ranking, config.options, config.options.threshold
    if threshold is None and not ranking.is_regression:
        threshold = _DEFAULT_THRESHOLD
    recordings = sorted(_group_recordings(predictions, config), key=lambda item: -item.peak)
    segments = [item for recording in recordings for item in recording.predictions]
    candidates = list(select_predictions(_get_utterances(segments), ranking, None, threshold))
    top = select_predictions(candidates, ranking, options.top or _DEFAULT_MOMENT_COUNT)
    moments = [_Moment(rank, prediction) for rank, prediction in enumerate(top, start=1)]
    moments_by_file: dict[str, list[_Moment]] = defaultdict(list)
    for moment in moments[:_MAX_AUDIO_COUNT]:
        moments_by_file[moment.prediction.file].append(moment)
    for file, file_moments in moments_by_file.items() if config.with_audio else ():
        _attach_audio(config.get_source(file), file_moments, options)
    has_audio = any(moment.audio for moment in moments)
    rows = sorted(_build_speaker_rows(recordings, ranking, threshold), key=lambda row: -row.peak)
    values = list(map(ranking.get_value, segments))
    value_range = (min(values), max(values)) if ranking.is_regression and values else (0, 1)
    colors = display.assign_colors(list(segments[0].outputs) if segments else [])
    script = (files("emocnn.reports") / "templates" / "sort_table.js").read_text("utf-8")
    environment = create_template_environment()
    environment.trim_blocks = environment.lstrip_blocks = True
    environment.filters |= {
        "escape_controls": escape_control_characters,
        "format_count": format_count,
        "format_prediction": display.format_prediction,
        "format_speaker": display.format_speaker,
        "format_summary": display.format_summary,
        "format_time": display.format_time,
    }
    mixed_notice = display.describe_mixed_speakers(row.summary for row in rows)
    page = environment.get_template("review.html").render(
        recordings=recordings,
        rows=rows,
        moments=moments,
        moments_by_file=moments_by_file,
        candidate_count=len(candidates),
        anchors={item.file: f"r{i}" for i, item in enumerate(recordings[:_MAX_PLOT_COUNT], 1)},
        problems=[item for item in predictions if not item.outputs],
        warnings=dict.fromkeys((x.file, x.message) for x in predictions if x.outputs and x.message),
        mixed_notice=None if options.diarize else mixed_notice,
        ranking=ranking,
        threshold=threshold,
        value_range=value_range,
        colors=colors,
        get_color=lambda item: colors[item.label or ranking.summed_names[0]],
        build_lane_paths=_build_lane_paths,
        compute_ticks=_compute_ticks,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        has_audio=has_audio,
        with_audio=config.with_audio,
        model=predictions[0].model if predictions else None,
        has_enrollment=options.baseline is not None,
        max_lane_count=display.MAX_LANE_COUNT,
        max_plot_count=_MAX_PLOT_COUNT,
        max_problem_count=_MAX_PROBLEM_COUNT,
        max_audio_count=_MAX_AUDIO_COUNT,
        max_audio_seconds=_MAX_AUDIO_SECONDS,
        context_seconds=_CONTEXT_SECONDS,
        lane_width=_LANE_WIDTH,
        lane_height=_LANE_HEIGHT,
        version=__version__,
    )
    with write_text_atomically(path) as output:
        output.write(page)
    return has_audio


def _get_utterances(segments: Iterable[Prediction]) -> Iterator[Prediction]:
    return (item for segment in segments for item in segment.utterances or [segment])


def _group_recordings(
    predictions: Iterable[Prediction], config: ReviewConfig
) -> Iterator[_Recording]:
    """Group the successful segments by file. A short, whole recording becomes one segment."""
    by_file: dict[str, list[Prediction]] = defaultdict(list)
    for prediction in predictions:
        if prediction.outputs:
            by_file[prediction.file] += prediction.get_segments()
    for file, group in by_file.items():
        duration_seconds = max(
            config.durations.get(file) or _probe_duration(config.get_source(file)),
            *(item.end or item.speech_seconds for item in group),
            0.1,
        )
        segments = [x if x.end else replace(x, start=0, end=duration_seconds) for x in group]
        segments.sort(key=lambda prediction: prediction.start or 0)
        peak = max(map(config.ranking.get_value, segments))
        yield _Recording(file, duration_seconds, segments, display.build_lanes(segments), peak)


def _probe_duration(source: AudioSource) -> float:
    with suppress(AudioError):
        return 0 if source.is_live else probe_audio(source).duration_seconds
    return 0


def _build_speaker_rows(
    recordings: Iterable[_Recording], ranking: Ranking, threshold: float | None
) -> Iterator[_SpeakerRow]:
    for lane in (lane for recording in recordings for lane in recording.lanes):
        values = list(map(ranking.get_value, _get_utterances(lane.predictions)))
        moment_count = sum(threshold is None or value >= threshold for value in values)
        mean = ranking.compute_value(lane.summary.outputs)
        yield _SpeakerRow(lane.summary, max(values), mean, moment_count)


def _build_lane_paths(
    lane: display.SpeakerLane,
    duration_seconds: float,
    ranking: Ranking,
    value_range: tuple[float, float],
    get_color: Callable[[Prediction], str],
) -> dict[str, str]:
    """Return the bars of ``lane`` as one SVG path for each color."""
    paths: dict[str, str] = defaultdict(str)
    minimum, maximum = value_range
    for left, right, item in lane.downsample(duration_seconds / _LANE_WIDTH, ranking.get_value):
        fraction = (ranking.get_value(item) - minimum) / (maximum - minimum or 1)
        height = _MIN_BAR_HEIGHT + round(fraction * (_LANE_HEIGHT - _MIN_BAR_HEIGHT))
        paths[get_color(item)] += f"M{left} {_LANE_HEIGHT}v-{height}h{right - left}v{height}z"
    return paths


def _compute_ticks(seconds: float) -> list[tuple[float, str]]:
    """Return the (fraction of ``seconds``, label) of each tick on the time axis."""
    steps = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600)
    step = next((step for step in steps if seconds / step <= 7), 3600 * int(seconds / 18_000))
    times = range(0, int(0.94 * seconds) + 1, step)
    return [(time / seconds, display.format_time(time)[:-2]) for time in times]


def _attach_audio(
    source: AudioSource, moments: Sequence[_Moment], config: PredictionConfig
) -> None:
    """Set each moment's ``audio`` from the mono mix, or from the channel that ``config`` names."""
    if source.is_live:  # A pipe cannot be read twice.
        return
    segments = []
    for moment in moments:
        start = max(0, (moment.prediction.start or 0) - _CONTEXT_SECONDS)
        end = min((moment.prediction.end or 0) + _CONTEXT_SECONDS, start + _MAX_AUDIO_SECONDS)
        segments.append(Segment(start, end))
    channel = config.channels if isinstance(config.channels, int) else None
    reader = AudioReader(source, track=config.track)
    with suppress(AudioError):  # Keep the segments that precede a decoding error.
        for index, signal in reader.read_segments(segments, channel):
            if not isinstance(signal, AudioError):
                moments[index].audio = encode_mp3(signal)
