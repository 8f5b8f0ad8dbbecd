"""The options of the CLI and the Python API, each declared once as a dataclass field.

A field that is annotated with ``Option`` becomes a CLI parameter. This module imports no heavy
library, so that ``--help`` starts quickly.
"""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from emocnn.callbacks import NULL_OBSERVER, Observer
from emocnn.errors import UsageError
from emocnn.utils.atomic_io import PathLike
from emocnn.utils.device import Device as Device
from emocnn.utils.options import (
    Option,
    ValidatedConfig,
    get_single_value,
    parse_mapping,
    parse_names,
)

if TYPE_CHECKING:
    import numpy as np

type ClipValues = Sequence[object] | np.ndarray  # One value for each clip, in order.
ArchitectureName = Literal["basic", "multiscale", "attention", "dcnn", "linear", "svm"]
RecipeName = Literal["tuned", "paper"]
SpeakerNorm = Literal["none", "standard", "histogram"]
Prior = Literal["everyday", "balanced"]
Channels = Literal["auto", "mix", "split"] | int
TimeUnit = Literal["s", "ms", "samples"]
SharedIds = Literal["same", "different"]
PcmEncoding = Literal["s16le", "f32le", "mulaw", "alaw"]

MAX_SEED = 2**32 - 1


def parse_channels(value: object) -> Channels:
    """Return the channel mode or the 1-based channel number in ``value``, a string or a number."""
    text = str(value).strip().lower()
    for mode in ("auto", "mix", "split"):
        if text == mode:
            return mode
    if not (text.isdecimal() and len(text) < 6 and int(text) > 0):
        raise UsageError(f"channels must be auto, mix, split or a number from 1, not {value!r}")
    return int(text)


def _validate_speaker_names(names: Sequence[str]) -> None:
    if isinstance(names, str) or not all(isinstance(name, str) and name for name in names):
        raise UsageError(f"speaker_names is a list of names, not {names!r:.60}")
    if not names or len(set(names)) < len(names):
        raise UsageError("--speaker-names takes distinct names, as in agent,customer")


_JOBS = Option("Number of CPU cores.", "N", "all", (1, 1024))
_COLUMNS = Option(
    "Map a column to a manifest header: label=EmoClass. Repeatable.",
    "NAME=HEADER",
    parse=partial(parse_mapping, "--column takes NAME=HEADER, once for each column"),
    repeated_flag="--column",
)
_ENCODING = Option("Text encoding of manifests, such as cp1252.", "NAME", "detect")
_TIME_UNIT = Option("Unit of start and end times whose format specifies none.", default_text="s")


@dataclass(frozen=True)
class RuntimeConfig(ValidatedConfig):
    """The hardware, encoder weights and progress callbacks of a run."""

    device: Annotated[Device, Option("Compute device; auto uses a GPU except for small jobs.")] = (
        "auto"
    )
    jobs: Annotated[int | None, _JOBS] = None
    encoder: Annotated[
        PathLike | None,
        Option("Load the encoder from this directory, not from Hugging Face.", "DIR", parse=Path),
    ] = None
    observer: Observer = NULL_OBSERVER

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without ``observer``, which stays in the parent process."""
        return RuntimeConfig, (self.device, self.jobs, self.encoder)


@dataclass(frozen=True)
class DataConfig(ValidatedConfig):
    """How clips get their labels and speakers. By default both are detected.

    Attributes:
        labels: A manifest, or one label for each clip in order. With ``targets`` or ``votes``,
            each label is a row of numbers.
        speakers: One speaker for each clip in order.
        columns: Maps column names to manifest headers, such as ``{"label": "EmoClass"}``.
        sample_rate: In Hz; also the sample rate of input arrays.
    """

    labels: Annotated[
        PathLike | ClipValues | None,
        Option("Manifest with file, label and speaker columns.", "MANIFEST", parse=Path),
    ] = None
    pattern: Annotated[
        str | None, Option("Parse labels from file names: '{speaker}_{text}_{label}'.", "TEMPLATE")
    ] = None
    corpus: Annotated[
        str | None,
        Option(
            "Read a corpus as it is distributed: fau-aibo, iemocap, meld, msp-podcast, esd, emodb, "
            "ravdess, crema-d, banglaser, tess or savee.",
            "NAME",
            "detect",
        ),
    ] = None
    speakers: ClipValues | None = None
    columns: Annotated[Mapping[str, str], _COLUMNS] = field(default_factory=dict)
    encoding: Annotated[str | None, _ENCODING] = None
    targets: Annotated[
        Sequence[str],
        Option("Column of ratings for regression. Repeatable.", "COLUMN", repeated_flag="--target"),
    ] = ()
    votes: Annotated[
        Sequence[str],
        Option("Columns of rater votes, named after their classes.", "A,B,C", parse=parse_names),
    ] = ()
    shared_ids: Annotated[
        SharedIds | None,
        Option("Whether a speaker ID that occurs in several inputs is the same person."),
    ] = None
    classes: Annotated[
        Sequence[str] | None,
        Option(
            "Restrict the clips and the predictions to these classes.", "A,B", parse=parse_names
        ),
    ] = None
    sample_rate: Annotated[
        int | None, Option("Sample rate of the audio behind SMILExtract features.", "HZ")
    ] = None
    time_unit: Annotated[TimeUnit | None, _TIME_UNIT] = None
    map_label: Annotated[
        Mapping[str, str],
        Option(
            "Rename a class, or merge it into another; an empty TO excludes it. Repeatable.",
            "FROM=TO",
            parse=partial(parse_mapping, "--map-label takes FROM=TO, once for each class"),
            repeated_flag="--map-label",
        ),
    ] = field(default_factory=dict)
    keep_no_speech: Annotated[
        bool, Option("Use every clip, also those in which the VAD finds no speech.")
    ] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if sum(value is not None for value in (self.labels, self.pattern, self.corpus)) > 1:
            raise UsageError("give only one of --labels, --pattern and --corpus")
        if self.manifest_path and not self.manifest_path.exists():
            raise UsageError(f"the manifest {self.manifest_path} does not exist")
        if any(isinstance(names, str) for names in (self.targets, self.votes, self.classes)):
            raise UsageError("targets, votes and classes are each a list of names, not one string")

    @property
    def manifest_path(self) -> Path | None:
        """``labels``, if it is a path."""
        return Path(self.labels) if isinstance(self.labels, str | os.PathLike) else None

    @property
    def has_label_source(self) -> bool:
        """Whether a manifest, a pattern or a corpus name maps file names to labels."""
        return bool(self.manifest_path or self.pattern or self.corpus)


@dataclass(frozen=True)
class TrainingConfig(ValidatedConfig):
    """The feature set, recipe and hyperparameters of a training run."""

    features: Annotated[
        str | None,
        Option(
            "Feature set: is09, egemaps, compare, whisper-tiny, whisper-base, whisper-small, "
            "whisper-large (a 1.6 GB download) or hf:NAME.",
            "SET",
            "that of the feature file, else is09",
        ),
    ] = None
    recipe: Annotated[
        RecipeName, Option("Training recipe: emocnn's, or the network alone as published.")
    ] = "tuned"
    init: Annotated[
        PathLike | None,
        Option(
            "Fine-tune this model, which sets the architecture and the features.",
            "MODEL",
            parse=lambda values: get_single_value("--init", values),
            repeated_flag="--init",
        ),
    ] = None
    epochs: Annotated[
        int | None, Option("Number of epochs.", "N", "by corpus size", (1, 100_000))
    ] = None
    batch_size: Annotated[
        int | None, Option("Clips in each batch.", "N", "by architecture", (2, 1_000_000))
    ] = None
    seed: Annotated[
        int, Option("Random seed. Training is deterministic on a CPU.", "N", limits=(0, MAX_SEED))
    ] = 0
    speaker_norm: Annotated[
        SpeakerNorm,
        Option(
            "Normalize features by speaker. Requires many clips of each speaker, in mixed "
            "emotions, also for prediction."
        ),
    ] = "none"
    plain: Annotated[
        bool,
        Option("Disable augmentation; with openSMILE, also silence removal and normalization."),
    ] = False
    learning_rate: Annotated[float | None, Option("Peak learning rate.", "RATE", "by recipe")] = (
        None
    )
    weight_decay: Annotated[float | None, Option("Weight decay.", "RATE", "by recipe")] = None
    dropout: Annotated[float | None, Option("Dropout probability.", "P", "by recipe")] = None


@dataclass(frozen=True)
class CrossValidationConfig(ValidatedConfig):
    """The folds and repetitions of ``evaluate``."""

    folds: Annotated[
        int | None,
        Option(
            "Create N speaker-disjoint folds, ignoring manifest folds and corpora.",
            "N",
            limits=(2, 1_000_000),
        ),
    ] = None
    allow_shared_speakers: Annotated[bool, Option("Accept speaker leakage between folds.")] = False
    seeds: Annotated[
        int,
        Option(
            "Train with N seeds, and report each metric's mean and standard deviation.",
            "N",
            limits=(1, 100),
        ),
    ] = 1


@dataclass(frozen=True)
class ReportConfig(ValidatedConfig):
    """The output files of ``evaluate``.

    Attributes:
        command: The command line to record in the JSON and HTML; by default the Python call.
    """

    json: Annotated[PathLike | None, Option("Write all metrics as JSON.", "FILE", parse=Path)] = (
        None
    )
    predictions: Annotated[
        PathLike | None,
        Option(
            "Write each clip's prediction as CSV; with --seeds, for every seed and baseline.",
            "FILE",
            parse=Path,
        ),
    ] = None
    report: Annotated[
        PathLike | None, Option("Write a self-contained HTML report.", "FILE.html", parse=Path)
    ] = None
    report_audio: Annotated[bool, Option("Embed the audio of the worst errors in the report.")] = (
        True
    )
    group_by: Annotated[
        Sequence[str],
        Option(
            "Also report the metrics for each value of this manifest column. Repeatable.",
            "COLUMN",
            repeated_flag="--group-by",
        ),
    ] = ()
    table: Annotated[
        Sequence[PathLike],
        Option(
            "Write the comparison table as Markdown (.md) or LaTeX (.tex). Repeatable.",
            "FILE",
            repeated_flag="--table",
        ),
    ] = ()
    command: str = ""
    overwrite: Annotated[
        bool, Option("Replace a file that this command did not write, except inputs and audio.")
    ] = False


@dataclass(frozen=True)
class PredictionConfig(ValidatedConfig):
    """How recordings are segmented, and how logits become predictions.

    Attributes:
        speakers: One speaker for each clip in order.
        separate_speakers: Also separate the channels of a recording of at most 30 s.
        resume: A journal file, which stores finished clips and is replayed if it exists.
        restart: Write the journal ``resume``, but do not replay it.
    """

    prior: Annotated[
        Prior | None,
        Option(
            "Class prior: mostly neutral speech, or uniform as in acted corpora.",
            default_text="everyday for built-in models, else balanced",
        ),
    ] = None
    classes: Annotated[
        Sequence[str] | None,
        Option("Restrict predictions to these classes.", "A,B", parse=parse_names),
    ] = None
    timeline: Annotated[bool, Option("Predict each utterance of a recording.")] = False
    channels: Annotated[
        Channels | None,
        Option(
            "auto splits channels that carry different speakers; N selects one, counted from 1.",
            "auto|mix|split|N",
            "auto, but mix for one result of at most 30 s",
        ),
    ] = None
    track: Annotated[
        int | None, Option("Audio track, counted from 1.", "N", "the one with speech", (1, 1000))
    ] = None
    segments: Annotated[
        PathLike | None,
        Option(
            "Predict each segment in this file: RTTM, SRT, WebVTT, TextGrid, Audacity labels, a "
            "table, or the JSON of Whisper, AWS Transcribe, Deepgram or AssemblyAI; or in a "
            "directory of such files, named like the recordings.",
            "FILE",
            parse=Path,
        ),
    ] = None
    baseline: Annotated[
        PathLike | None,
        Option(
            "Enroll each speaker's neutral voice from a manifest with file and speaker columns, "
            "or from their speech in the recording.",
            "MANIFEST|auto",
        ),
    ] = None
    top: Annotated[
        int | None,
        Option("Keep only the N results that rank highest in --by.", "N", limits=(1, 10**9)),
    ] = None
    by: Annotated[
        str | Sequence[str] | None,
        Option("Rank --top, --threshold, --summary and --report by these classes' sum.", "A,B"),
    ] = None
    speakers: Sequence[object] | None = None
    columns: Annotated[Mapping[str, str] | None, _COLUMNS] = None
    encoding: Annotated[str | None, _ENCODING] = None
    jobs: Annotated[int | None, _JOBS] = None
    time_unit: Annotated[TimeUnit | None, _TIME_UNIT] = None
    pattern: Annotated[
        str | None, Option("Parse speakers from file names: '{speaker}_*'.", "TEMPLATE")
    ] = None
    one_speaker: Annotated[bool, Option("Treat all clips as one speaker.")] = False
    diarize: Annotated[bool, Option("Separate two speakers within one channel.")] = False
    speaker_names: Annotated[
        Sequence[str] | None,
        Option("Names for the channels or diarized speakers, in order.", "A,B", parse=parse_names),
    ] = None
    threshold: Annotated[
        float | None,
        Option("List no result or moment below P in --by.", "P", "0.5 in --report, else none"),
    ] = None
    pcm: Annotated[
        PcmEncoding | None, Option("Read headerless samples in this encoding. Needs --sample-rate.")
    ] = None
    pcm_channels: Annotated[
        int | None, Option("Number of interleaved channels of --pcm.", "N", "1", (1, 64))
    ] = None
    keep_no_speech: bool = False
    separate_speakers: bool = False
    resume: PathLike | None = None
    restart: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.channels is not None:
            object.__setattr__(self, "channels", parse_channels(self.channels))
        for name, path in (("segments", self.segments), ("baseline", self.baseline)):
            if path is not None and not (path and isinstance(path, str | os.PathLike)):
                raise UsageError(f"{name} takes a path, not {path!r:.60}")
        if self.top is not None and self.by is None:
            raise UsageError("--top needs --by, as in --top 20 --by anger")
        if self.by is not None and self.top is None and self.threshold is None:
            raise UsageError("--by needs --top, --threshold, --summary or --report")
        if self.threshold is not None and not math.isfinite(self.threshold):
            raise UsageError(f"--threshold takes a finite number, not {self.threshold}")
        if self.speaker_names is not None:
            _validate_speaker_names(self.speaker_names)

    @property
    def needs_speakers(self) -> bool:
        """Whether a short recording is also cut into utterances, to separate its speakers."""
        return self.separate_speakers or self.diarize or bool(self.speaker_names)

    @property
    def needs_segmentation(self) -> bool:
        """Whether the VAD must find the utterances, because no segment file lists them."""
        return self.timeline and self.segments is None

    @property
    def can_split_channels(self) -> bool:
        """Whether a result's speaker can be a channel number."""
        if self.channels is None:
            return self.timeline or self.segments is not None
        return self.channels != "mix"
