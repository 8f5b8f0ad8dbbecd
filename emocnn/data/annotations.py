"""Lookup of each recording's segments in a segment file or a directory of them (--segments)."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from emocnn.audio.segmentation import MIN_START_SECONDS
from emocnn.audio.source import AudioSource, Segment
from emocnn.data.annotation_formats import read_segment_file
from emocnn.data.annotation_tables import SegmentFile, SegmentRecord
from emocnn.data.columns import TableConfig
from emocnn.data.paths import PathIndex, RecordingMatcher, find_files, index_recording_names
from emocnn.data.tables import BINARY_SUFFIXES, get_format_suffix
from emocnn.data.times import resolve_intervals
from emocnn.data.types import Clip, ClipResult
from emocnn.errors import AudioError, CorpusError, NoSpeechError, UsageError
from emocnn.utils.atomic_io import PathLike
from emocnn.utils.text import format_count, format_list

# In order of preference: Whisper writes all of its formats, and the earlier ones have speakers.
_SUFFIXES = (
    *(".rttm", ".textgrid", ".json", ".jsonl", ".vtt", ".srt"),
    *(".csv", ".tsv", *BINARY_SUFFIXES, ".aud", ".lab", ".txt"),
)
_GENERIC_SUFFIXES = (".json", ".jsonl", ".csv", ".parquet", ".txt")  # Often not segment files.
_PLACEHOLDER_NAMES = ("<NA>", "waveform", "stream")  # pyannote's for audio without a file name.
_LANGUAGE_SUFFIX = re.compile(r"\.[a-z]{2}(-\w{2,4})?$")


class AnnotationIndex:
    """The segments in one file, which is parsed once, or in a directory's files, by recording.

    Args:
        recordings: All that will be looked up, to disambiguate those with the same base name.
        config: The encoding, time unit and column mapping.
    """

    def __init__(
        self, path: PathLike, recordings: Sequence[str], config: TableConfig | None = None
    ) -> None:
        self._path, self._config = Path(path), config or TableConfig()
        self._matcher = RecordingMatcher(recordings)
        self._is_exclusive = len(set(recordings)) == 1  # Whether a file describes one recording.
        self._segment_file: SegmentFile | None = None
        if self._path.is_dir():
            self._names, self._is_exclusive = _index_directory(path), True
            return
        if not self._path.exists():
            raise UsageError(f"{path} does not exist")
        self._segment_file = read_segment_file(self._path, self._config)
        if self._segment_file.records.get(None) and not self._is_exclusive:
            raise UsageError(
                f"{path} does not say which of the {format_count(len(recordings), 'recording')} "
                "it describes; give a directory with a file for each, or add a file column"
            )
        self._names = _index_recordings(self._segment_file)

    def find_segments(self, recording: Clip) -> list[ClipResult[None]]:
        """Return a clip for each segment, in file order. An invalid segment has an ``error``.

        Raises:
            AudioError: If the recording's segment file is missing, ambiguous or unreadable.
        """
        if self._segment_file is not None:
            return self._select_segments(self._path, self._segment_file, self._names, recording)
        failure = AudioError(f"{self._path} has no segment file with this recording's name")
        files = self._matcher.find_matches(self._names, recording.file)
        for file in sorted(files, key=lambda file: _SUFFIXES.index(get_format_suffix(file))):
            try:
                segment_file = read_segment_file(Path(file), self._config)
            except OSError as error:
                raise AudioError(f"{file} cannot be read: {error.strerror}") from None
            except CorpusError as error:
                failure = AudioError(str(error))
                if get_format_suffix(file) not in _GENERIC_SUFFIXES:
                    break
            else:
                names = _index_recordings(segment_file)
                return self._select_segments(Path(file), segment_file, names, recording)
        raise failure

    def _select_segments(
        self, path: Path, segment_file: SegmentFile, names: PathIndex, recording: Clip
    ) -> list[ClipResult[None]]:
        by_name, source = segment_file.records, recording.source
        matches = self._matcher.find_matches(names, source.name, is_exclusive=self._is_exclusive)
        selected = [None, *(name for name in matches if not _is_other_file(path, name, source))]
        if self._is_exclusive and len(by_name) == 1:
            has_file_name = source.path is not None and not source.is_live
            if not has_file_name or next(iter(by_name)) in _PLACEHOLDER_NAMES:
                selected = list(by_name)
        if by_name.keys().isdisjoint(selected):
            raise AudioError(
                f"{path} has no segments for this recording, only for "
                f"{format_list(map(str, by_name))}; "
                "the recording name in a segment file must match the audio's file name"
            )
        records = [record for name in selected for record in by_name.get(name, ())]
        try:
            segments = resolve_intervals(
                path,
                [(record.interval, source) for record in records],
                self._config.time_unit,
                is_whisper_table=segment_file.is_whisper_table,
            )
        except CorpusError as error:
            raise AudioError(str(error)) from None
        return [_build_result(recording, *pair) for pair in zip(records, segments, strict=True)]


def expand_segments(
    clips: Sequence[Clip], path: PathLike, config: TableConfig | None = None
) -> list[ClipResult[None]]:
    """Replace each recording in ``clips`` with a clip for each of its segments in ``path``.

    An invalid segment, or a recording without segments, gives one result with an ``error``.
    """
    for clip in clips:
        if clip.segment.start or clip.segment.end is not None:
            raise UsageError(f"{clip.corpus} has its own start and end times; omit --segments")
    index = AnnotationIndex(path, [clip.file for clip in clips], config)
    results = []
    for clip in clips:
        try:
            if not (segments := index.find_segments(clip)):
                raise NoSpeechError(f"{path} lists no segments in this recording")
            results += segments
        except AudioError as error:
            results.append(ClipResult(Clip(clip.source, metadata=clip.metadata), error=error))
    return results


def read_segments(
    path: PathLike, recording: PathLike, config: TableConfig | None = None
) -> list[ClipResult[None]]:
    """Return ``AnnotationIndex.find_segments`` for a single audio file."""
    return AnnotationIndex(path, [str(recording)], config).find_segments(Clip.from_file(recording))


def list_annotation_files(path: PathLike) -> list[str]:
    """Return ``path`` if it is a file, or else the files under it that may contain segments."""
    if not os.path.isdir(path):
        return [str(path)]
    files = find_files(Path(path), lambda file: get_format_suffix(file) in _SUFFIXES)
    return [file for file in files if not os.path.isdir(file)]


def _index_directory(directory: PathLike) -> PathIndex:
    if not (files := list_annotation_files(directory)):
        raise UsageError(f"{directory} contains no segment files ({', '.join(_SUFFIXES)})")
    stems = [(os.path.abspath(_remove_format_suffix(file)), file) for file in files]
    stems += [(s[: m.start()], file) for s, file in stems if (m := _LANGUAGE_SUFFIX.search(s))]
    return index_recording_names(stems)


def _index_recordings(segment_file: SegmentFile) -> PathIndex:
    return index_recording_names((name, name) for name in segment_file.records if name)


def _build_result(recording: Clip, record: SegmentRecord, times: Segment) -> ClipResult[None]:
    start, end, cause = times.start, times.end, record.error
    if not cause:
        start = start or 0.0
        if start < MIN_START_SECONDS:
            cause = f"it starts at {start:.10g} s, before the recording begins"
        elif end is not None and end <= start:
            cause = f"it ends at {end:.10g} s, which is not after its start"
    clip = (
        Clip(recording.source, metadata=recording.metadata) if cause else recording
    ).with_segment(
        start=start,
        end=end,
        channel=record.channel or recording.segment.channel,
        speaker=record.speaker or recording.speaker,
        text=record.text,
    )
    return ClipResult(clip, error=AudioError(f"{record.location}: {cause}") if cause else None)


def _remove_format_suffix(file: str) -> str:
    return os.path.splitext(re.sub(r"(?i)\.gz$", "", file))[0]


def _is_other_file(segment_path: Path, name: str, source: AudioSource) -> bool:
    """Return whether ``name``, relative to the segment file, is a file other than ``source``."""
    named_path = segment_path.parent / name
    are_files = os.path.isfile(named_path) and os.path.isfile(source.name)
    return are_files and not named_path.samefile(source.name)
