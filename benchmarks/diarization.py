"""Accuracy, speed and memory of ``--diarize``: ``python -m benchmarks.diarization DATA [TASK]``.

Thresholds were fitted on the ``dev-`` sets. No other set has a speaker of the embedding's training
data or of those sets. The turn-taking feature and the simulation were designed on the calls.
"""

import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
import soxr
from scipy.optimize import linear_sum_assignment
from scipy.signal import butter, lfilter, sosfilt
from sklearn.linear_model import LogisticRegression

from benchmarks.processes import EMOCNN, measure_command
from emocnn.audio import SAMPLE_RATE
from emocnn.audio.source import Segment
from emocnn.audio.speaker_changes import Utterance, extract_subsegments
from emocnn.audio.speaker_clustering import fit_two_clusters
from emocnn.audio.vad import FRAME_SAMPLES, compute_running_max
from emocnn.features.segmenters import create_segmenter, load_speaker_models
from emocnn.utils.tensors import Floats, Mask
from models.data import DataRoot, read_audio

FRAME_RATE = 100
CALL_COUNT = 24

_TELEPHONE_BAND = butter(4, (300, 3400), "bandpass", fs=SAMPLE_RATE, output="sos")


@dataclass(frozen=True, eq=False)
class Conversation:
    name: str
    signal: Floats
    reference: list[Segment]


@dataclass(frozen=True)
class DiarizationErrors:
    """In seconds, with no collar and the best one-to-one mapping of speakers.

    Attributes:
        total: Reference speech. Overlapped speech counts once for each speaker.
        attributed: The time at which both the reference and the hypothesis have a speaker.
    """

    total: float
    missed: float
    false_alarm: float
    confusion: float
    attributed: float

    @property
    def error_rate(self) -> float:
        return (self.missed + self.false_alarm + self.confusion) / self.total

    @property
    def accuracy(self) -> float:
        return 1 - self.confusion / self.attributed


def compute_errors(reference: Sequence[Segment], output: Sequence[Segment]) -> DiarizationErrors:
    frame_count = round(FRAME_RATE * max(s.end or 0 for s in (*reference, *output)))
    expected, actual = (_rasterize(segments, frame_count) for segments in (reference, output))
    overlaps = expected.astype(int) @ actual.T
    correct = overlaps[linear_sum_assignment(overlaps, maximize=True)].sum()
    attributed = np.minimum(expected.sum(axis=0), actual.sum(axis=0)).sum()
    total = expected.sum()
    counts = total, total - attributed, actual.sum() - attributed, attributed - correct, attributed
    return DiarizationErrors(*(float(count) / FRAME_RATE for count in counts))


def count_mixed_utterances(reference: Sequence[Segment], output: Sequence[Segment]) -> int:
    """Count the segments of ``output`` in which two speakers each talk alone for 1 s or more."""
    frame_count = round(FRAME_RATE * max(s.end or 0 for s in (*reference, *output)))
    expected = _rasterize(reference, frame_count)
    solo = expected & (expected.sum(axis=0) == 1)
    return sum(bool((solo[:, _to_slice(s)].sum(axis=1) >= FRAME_RATE).sum() > 1) for s in output)


def _rasterize(segments: Sequence[Segment], frame_count: int) -> Mask:
    """Return the (speakers, frames) activity."""
    speakers = list(dict.fromkeys(segment.speaker for segment in segments))
    activity = np.zeros((len(speakers), frame_count), bool)
    for segment in segments:
        activity[speakers.index(segment.speaker), _to_slice(segment)] = True
    return activity


def _to_slice(segment: Segment) -> slice:
    return slice(*(round(FRAME_RATE * (time or 0)) for time in (segment.start, segment.end)))


def load_conversation(path: Path) -> Conversation:
    """Return the downmix of ``path``, with the turns of its RTTM file."""
    samples, sample_rate = soundfile.read(path, dtype="float32", always_2d=True)
    rows = map(str.split, path.with_suffix(".rttm").read_text("utf-8").splitlines())
    turns = [Segment(float(r[3]), float(r[3]) + float(r[4]), speaker=r[7]) for r in rows]
    return Conversation(path.stem, soxr.resample(samples.mean(1), sample_rate, SAMPLE_RATE), turns)


def load_calls(data_root: DataRoot) -> Iterator[Conversation]:
    return map(load_conversation, sorted(data_root.get_corpus_directory("calls").glob("*.opus")))


def load_call_sides(data_root: DataRoot) -> Iterator[Conversation]:
    """Yield each call once for each speaker, with the other speaker's turns removed."""
    for call in load_calls(data_root):
        activity = _rasterize(call.reference, len(call.signal) * FRAME_RATE // SAMPLE_RATE)
        for index, other in enumerate(activity):
            is_kept = ~compute_running_max(other, FRAME_RATE // 4).repeat(SAMPLE_RATE // FRAME_RATE)
            signal = call.signal[: len(is_kept)][is_kept]
            turn = Segment(0, len(signal) / SAMPLE_RATE)
            yield Conversation(f"{call.name}-{index}", signal, [turn])


def load_meetings(data_root: DataRoot) -> Iterator[Conversation]:
    """Yield each meeting's longest part with two speakers, if both talk for 2 s or more."""
    for path in sorted(data_root.get_corpus_directory("meetings").glob("*.opus")):
        meeting = load_conversation(path)
        activity = _rasterize(meeting.reference, len(meeting.signal) * FRAME_RATE // SAMPLE_RATE)
        seconds = range(activity.shape[1] // FRAME_RATE + 1)
        parts = []
        for start, end in ((a, b) for a in seconds for b in seconds[a + 10 :]):
            counts = activity[:, _to_slice(Segment(start, end))].sum(axis=1)
            if (counts > 0).sum() == (counts >= 2 * FRAME_RATE).sum() == 2:
                parts.append((start, end))
        if parts:
            start, end = max(parts, key=lambda part: part[1] - part[0])
            turns = [
                Segment(max(first, 0), min(last, end - start), speaker=turn.speaker)
                for turn in meeting.reference
                if (first := (turn.start or 0) - start) < end - start
                and (last := (turn.end or 0) - start) > 0
            ]
            signal = meeting.signal[start * SAMPLE_RATE : end * SAMPLE_RATE]
            yield Conversation(meeting.name, signal, turns)


def simulate_conversations(
    corpora: Sequence[str],
    fold: str | None,
    labels: Sequence[str] | None,
    speaker_count: int,
    data_root: DataRoot,
) -> Iterator[Conversation]:
    """Yield calls between random speakers of one corpus, of any gender.

    In an acted corpus, the first of two speakers is neutral if possible. The other's emotion
    changes at random, among ``labels`` if they are given.
    """
    rng = np.random.default_rng(speaker_count)
    for corpus in corpora:
        clips = defaultdict(list)
        for clip in data_root.load_clips(corpus):
            if fold in (None, clip.fold) and (labels is None or clip.label in labels):
                clips[clip.speaker].append(clip)
        for index in range(CALL_COUNT // len(corpora)):
            voices = []
            for speaker in rng.choice(np.array(list(clips)), speaker_count, replace=False):
                files = [clip.file for clip in clips[speaker]]
                if speaker_count == 2 and not voices:
                    files = [c.file for c in clips[speaker] if c.label == "neutral"] or files
                signals = [_trim_silence(read_audio(f)) for f in rng.permutation(files)[:12]]
                if len(signals) == 1:  # One long clip becomes several turns.
                    signals = np.array_split(signals[0], max(1, len(signals[0]) // 48_000))
                voices.append(signals)
            yield join_turns(
                f"{corpus}-{index}",
                voices,
                rng,
                is_telephone=index % 3 > 0,
                is_rapid=index % 4 == 0,
            )


def join_turns(
    name: str,
    voices: Sequence[Sequence[Floats]],
    rng: np.random.Generator,
    *,
    is_telephone: bool,
    is_rapid: bool,
) -> Conversation:
    """Interleave the sentences of ``voices`` in turns, and add noise.

    With ``is_rapid``, most turns are one sentence, and they may overlap by 0.2 s.
    """
    queues, speaker, position, turn_signals = [list(voice) for voice in voices], 0, SAMPLE_RATE, []
    gains = [10 ** rng.uniform(-0.2, 0.2) / np.median([s.std() for s in voice]) for voice in voices]
    while queues[speaker]:
        turn_signals.append(
            (position, gains[speaker] * (signal := queues[speaker].pop(0)), speaker)
        )
        if rng.random() < (0.7 if is_rapid else 0.5):
            speaker = (speaker + 1) % len(voices)
            gap_seconds = rng.uniform(-0.2, 1) if is_rapid else rng.uniform(0.1, 2)
        else:
            gap_seconds = rng.uniform(0.05, 0.35)
        position += len(signal) + round(gap_seconds * SAMPLE_RATE)
    mix = lfilter([1], [1, -0.9], rng.standard_normal(position + SAMPLE_RATE))
    mix *= 10 ** (-rng.uniform(20, 40) / 20) / mix.std()
    turns = []
    for start, signal, speaker in turn_signals:
        mix[start : (stop := start + len(signal))] += signal
        turns.append(Segment(start / SAMPLE_RATE, stop / SAMPLE_RATE, speaker=str(speaker)))
    if is_telephone:
        narrowband = soxr.resample(sosfilt(_TELEPHONE_BAND, mix), SAMPLE_RATE, 8000)
        mix = soxr.resample(narrowband, 8000, SAMPLE_RATE)
    return Conversation(name, (0.9 * mix / np.abs(mix).max()).astype(np.float32), turns)


def _trim_silence(signal: Floats) -> Floats:
    frames = signal[: len(signal) // FRAME_SAMPLES * FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES)
    levels = np.diff(frames).std(axis=1)
    threshold = max(levels.max() / 30, np.sqrt(levels.max() * np.quantile(levels, 0.1)) / 2)
    loud = np.flatnonzero(compute_running_max(levels, 1) >= threshold)
    return frames[loud[0] : loud[-1] + 1].ravel()


_SIMULATED_SETS = {
    "librispeech": (["librispeech"], None, None),
    "neutral": (["emodb"], None, ["neutral"]),
    "anger": (["emodb", "ravdess"], None, ["neutral", "anger"]),
    "acted": (["emodb", "ravdess"], None, None),
    "dev-ordinary": (["speechocean", "commonvoice"], "6", None),
    "dev-neutral": (["crema-d"], "6", ["neutral"]),
    "dev-anger": (["crema-d"], "6", ["neutral", "anger"]),
    "dev-acted": (["crema-d", "banglaser"], "6", None),
}
SETS: dict[str, Callable[[DataRoot], Iterator[Conversation]]] = {
    "calls": load_calls,
    "call-sides": load_call_sides,
    "meetings": load_meetings,
    **{
        f"{name}-{count}": partial(simulate_conversations, *arguments, count)
        for name, arguments in _SIMULATED_SETS.items()
        for count in (2, 1)
    },
}


def find_utterances(
    signal: Floats, *, diarize: bool = False, has_one_speaker: bool = False
) -> list[Utterance]:
    segmenter = create_segmenter(diarize=diarize, has_one_speaker=has_one_speaker, is_live=False)
    return [*segmenter.feed(signal), *segmenter.finish()]


def find_segments(signal: Floats, **options: bool) -> list[Segment]:
    return [segment for segment, _ in find_utterances(signal, **options)]


def measure_accuracy(name: str, data_root: DataRoot) -> Iterator[str]:
    rows, split_count = [], 0
    for conversation in SETS[name](data_root):
        output = find_segments(conversation.signal, diarize=True)
        rows.append(errors := compute_errors(conversation.reference, output))
        split_count += len({segment.speaker for segment in output}) > 1
        if name == "calls":
            yield f"{conversation.name}: {errors.accuracy:.1%}, DER {errors.error_rate:.1%}"
    pooled = DiarizationErrors(*np.sum([list(vars(row).values()) for row in rows], axis=0))
    accuracies = np.array([row.accuracy for row in rows if row.attributed])
    yield (
        f"{name}: accuracy {pooled.accuracy:.1%}, lowest {accuracies.min():.1%}, "
        f"{(accuracies < 0.9).sum()} of {len(rows)} below 90%, {split_count} with two speakers; "
        f"DER {pooled.error_rate:.1%} (missed {pooled.missed / pooled.total:.1%}, false alarm "
        f"{pooled.false_alarm / pooled.total:.1%}, confusion {pooled.confusion / pooled.total:.1%})"
    )


def measure_mixing(data_root: DataRoot) -> Iterator[str]:
    """Count the utterances of the calls that hold two speakers, for each kind of segmenter."""
    calls = list(load_calls(data_root))
    for title, options in (
        ("at pauses only", {"has_one_speaker": True}),
        ("at speaker changes", {}),
        ("with --diarize", {"diarize": True}),
    ):
        outputs = [find_segments(call.signal, **options) for call in calls]
        counts = map(count_mixed_utterances, [c.reference for c in calls], outputs, strict=True)
        yield f"{title}: {sum(counts)} of {sum(map(len, outputs))} utterances are mixed"


def fit_split_weights(data_root: DataRoot) -> Iterator[str]:
    """Fit the test for two speakers in emocnn/audio/speaker_clustering.py, on the dev sets."""
    models, features, targets = load_speaker_models(), [], []
    for name in (name for name in SETS if name.startswith("dev-")):
        for conversation in SETS[name](data_root):
            utterances = find_utterances(conversation.signal, has_one_speaker=True)
            subsegments = [
                s for _, signal in utterances for s in extract_subsegments(signal, models)
            ]
            if (split_features := fit_two_clusters(subsegments)[1]) is not None:
                features.append(split_features)
                targets.append(name.endswith("-2"))
    regression = LogisticRegression(alpha=0.2, tol=1e-8).fit(features, targets)
    yield f"weights {regression.coef_[0].round(2)}, bias {regression.intercept_[0]:.2f}"


def measure_speed(data_root: DataRoot) -> Iterator[str]:
    """Time the whole command on one call, repeated for 10 minutes and for 3 hours."""
    signal = soxr.resample(next(load_calls(data_root)).signal, SAMPLE_RATE, 8000)
    with tempfile.TemporaryDirectory(prefix="emocnn-") as directory:
        short_runs = [(10, options) for options in (["--one-speaker"], [], ["--diarize"])]
        for minutes, options in (*short_runs * 3, (180, ["--diarize"])):
            path = Path(directory, "call.wav")
            soundfile.write(path, np.resize(signal, minutes * 60 * 8000), 8000)
            usage = measure_command([*EMOCNN, "predict", path, "--timeline", *options])
            speed = 60 * minutes / usage.seconds
            yield f"{minutes} min {' '.join(options)}: {usage}, {speed:.0f} times real time"


if __name__ == "__main__":
    tasks = {name: partial(measure_accuracy, name) for name in SETS} | {
        "mixing": partial(measure_mixing),
        "speed": partial(measure_speed),
        "split-weights": partial(fit_split_weights),
    }
    for task_name in sys.argv[2:] or tasks:
        for line in tasks[task_name](DataRoot(Path(sys.argv[1]))):
            print(line, flush=True)
