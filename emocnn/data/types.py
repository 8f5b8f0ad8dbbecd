"""The clip, which is the unit of work of every command, and the result of processing one."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, get_args

from emocnn.audio.source import AudioSource, Segment
from emocnn.errors import AudioError, Status
from emocnn.utils.text import escape_control_characters, format_count

SplitName = Literal["train", "dev", "test"]
SPLITS: tuple[SplitName, ...] = get_args(SplitName)

type ClipKey = tuple[str, float, float | None, int | None]  # Absolute path, start, end, channel.

_GENERIC_NAMES = {
    *("audio", "cuts", "data", "db", "feats", "features", "labels", "manifest", "metadata"),
    *("supervisions", "wav", "wavs"),
}
_MAX_LISTED_CLASSES = 20


@dataclass(frozen=True, eq=False)
class CorpusProtocol:
    """How a standard corpus was read.

    Attributes:
        description: The corpus's name, and what was done to its classes.
        labels_by_code: The class names by the corpus's own codes, which options accept too.
        fold_description: What the clips' folds are, as in "one session left out at a time".
        label_files: The paths of the corpus's label files.
    """

    title: str
    description: str
    labels_by_code: Mapping[str, str] = field(default_factory=dict)
    fold_description: str = ""
    label_files: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class Clip:
    """A segment of a recording, with its targets and its position in a corpus.

    Attributes:
        label: The class; with ``votes``, the majority class.
        votes: The raters' vote count for each class.
        ratings: Regression targets by name, such as arousal. A missing rating has no key.
        split: The partition of a fixed split that the corpus defines.
        fold: The cross-validation fold or, in a split with several test sets, the test set.
        corpus: The input that lists the clip. The inputs of one fixed split share a value.
        metadata: The cells of a manifest's other columns by header, such as ``id`` or ``gender``,
            as text and in column order. An empty cell is "".
        protocol: Set if the clip was read from a standard corpus as it is distributed.
    """

    source: AudioSource
    segment: Segment = Segment()  # noqa: RUF009 (Segment is immutable)
    label: str | None = None
    votes: Mapping[str, float] | None = None
    ratings: Mapping[str, float] | None = None
    split: SplitName | None = None
    fold: str | None = None
    corpus: str = ""
    metadata: Mapping[str, str] = field(default_factory=dict, compare=False)
    protocol: CorpusProtocol | None = field(default=None, compare=False, repr=False)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], **fields: Any) -> Clip:
        """Create a clip of ``path``. ``fields`` are those of ``Clip`` or of ``Segment``."""
        segment = {name: fields.pop(name) for name in Segment.__match_args__ if name in fields}
        return cls(AudioSource(os.fspath(path)), **{"segment": Segment(**segment), **fields})

    @property
    def file(self) -> str:
        """The path as given, ``-``, or the display name of in-memory audio."""
        return self.source.name

    @property
    def speaker(self) -> str | None:
        return self.segment.speaker

    @property
    def name(self) -> str:
        """The file, channel and times, for messages."""
        start, end, channel = self.segment.start, self.segment.end, self.segment.channel
        name = f"{self.file}, channel {channel}" if channel else self.file
        if not start and end is None:
            return name
        end_text = "the end" if end is None else f"{end:.10g} s"
        return f"{name}, {start or 0:.10g} s to {end_text}"

    def with_segment(self, **changes: Any) -> Clip:
        """Return a copy in which ``changes`` replace fields of ``segment``."""
        return replace(self, segment=replace(self.segment, **changes))


@dataclass(frozen=True, slots=True)
class ClipResult[T]:
    """The value computed for a clip, or the error that prevented it.

    Attributes:
        message: A warning about a clip that succeeded, such as that its file is truncated.
    """

    clip: Clip
    value: T | None = None
    error: AudioError | None = None
    message: str | None = None

    @property
    def status(self) -> Status:
        return "ok" if self.error is None else self.error.status


def get_clip_key(clip: Clip) -> ClipKey:
    """Return a key that is equal for clips of the same file, times and channel."""
    segment = clip.segment
    return os.path.abspath(clip.file), segment.start or 0.0, segment.end, segment.channel


def get_protocols(clips: Iterable[Clip]) -> list[CorpusProtocol]:
    """Return the distinct protocols of ``clips``, in order of appearance."""
    return list(dict.fromkeys(clip.protocol for clip in clips if clip.protocol))


def get_corpus_names(clips: Sequence[Clip]) -> dict[str, str]:
    """Map each ``clip.corpus``, in order of appearance, to a short, unique, printable name."""
    corpora = dict.fromkeys(clip.corpus for clip in clips)
    candidates = {corpus: _list_candidate_names(corpus) for corpus in corpora}
    counts = Counter(name for names in candidates.values() for name in set(names))
    return {
        corpus: escape_control_characters(next((n for n in names if counts[n] == 1), corpus))
        for corpus, names in candidates.items()
    }


def get_input_stem(path: Path) -> str:
    """Return a directory's name, or a file's name without its suffix and any .gz."""
    return path.name if path.is_dir() else os.path.splitext(path.name.removesuffix(".gz"))[0]


def _list_candidate_names(corpus: str) -> list[str]:
    """Return the possible display names of an input, from the shortest to its full path."""
    if not corpus:
        return ["files"]
    path = Path(os.path.abspath(corpus))
    subpaths = ["/".join(path.parts[-depth:]) for depth in range(1, len(path.parts))]
    stem = get_input_stem(path)
    is_generic = stem.lower() in _GENERIC_NAMES and len(Path(corpus).parts) > 1
    return [name for name in (path.parent.name if is_generic else "", stem, *subpaths) if name]


def describe_clips(clips: Sequence[Clip]) -> str:
    """Summarize ``clips``, as in "535 clips, 10 speakers, 2 classes: anger 127, fear 69"."""
    rating_counts = Counter(name for clip in clips for name in clip.ratings or ())
    label_counts = Counter(clip.label for clip in clips if clip.label and not rating_counts)
    speakers = {clip.speaker for clip in clips if clip.speaker}
    phrases = [
        format_count(len(clips), "clip"),
        format_count(len(speakers), "speaker") if speakers else "speakers unknown",
    ]
    if split_counts := Counter(clip.split for clip in clips if clip.split):
        phrases.append(" + ".join(f"{split_counts[s]:,} {s}" for s in SPLITS if split_counts[s]))
    phrases += [f"{count:,} rated for {name}" for name, count in rating_counts.items()]
    if (unlabeled_count := len(clips) - label_counts.total()) and not rating_counts:
        phrases.append(f"{unlabeled_count:,} without a label")
    if classes := [f"{label} {count:,}" for label, count in sorted(label_counts.items())]:
        listed = classes[:_MAX_LISTED_CLASSES] + ["..."] * (len(classes) > _MAX_LISTED_CLASSES)
        phrases.append(f"{format_count(len(classes), 'class')}: {', '.join(listed)}")
    return ", ".join(phrases)
