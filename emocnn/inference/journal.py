"""``--resume``: a journal of each finished clip's logits, which a later run replays.

The journal is JSON Lines: a header with the run's settings, then an entry for each clip. Replaying
logits, and not output rows, makes every output format, ranking and summary resumable.
"""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import astuple, dataclass, fields, replace
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np

import emocnn
from emocnn.audio.source import Segment
from emocnn.callbacks import Observer
from emocnn.config import PredictionConfig
from emocnn.data.output_paths import JOURNAL_PREFIX, validate_output
from emocnn.data.types import Clip, ClipResult
from emocnn.errors import NoSpeechError, UsageError
from emocnn.inference.pipeline import LoadedClips
from emocnn.inference.results import ClipLogits
from emocnn.utils.atomic_io import is_device, label_os_errors, recreate_file
from emocnn.utils.text import format_count, format_list

type _Result = ClipResult[ClipLogits]
type _Predict = Callable[[LoadedClips], Iterator[_Result]]

# These do not affect the results, or are covered by an entry's key or by another setting.
_IGNORED_OPTIONS = ("jobs", "resume", "restart", "speakers", "separate_speakers")


@dataclass(frozen=True, slots=True)
class _IndexedClip(Clip):
    """Carries the input index to each result, of which a clip can have any number."""

    index: int = 0


class Journal:
    """The file ``config.resume``. With ``config.restart`` it is written, but not replayed."""

    def __init__(
        self,
        config: PredictionConfig,
        model_path: Path,
        enrollment_clips: Sequence[Clip] = (),
        sample_rate: int | None = None,
    ) -> None:
        if not isinstance(config.resume, str | os.PathLike) or is_device(Path(config.resume)):
            raise UsageError(f"resume takes the path of a journal file, not {config.resume!r}")
        self._path, self._is_restart = Path(config.resume), config.restart
        validate_output(self._path, [model_path], "journal")
        with model_path.open("rb") as file:
            model_digest = hashlib.file_digest(file, "sha256").hexdigest()
        settings = {
            "emocnn version": emocnn.__version__,
            "model": model_digest,
            **{name: x for name, x in vars(config).items() if name not in _IGNORED_OPTIONS},
            "sample_rate": sample_rate,
            "separate_speakers (--summary, --report)": config.needs_speakers,
            "baseline clips": _compute_digest(enrollment_clips),
        }
        self._settings = json.loads(json.dumps(settings, default=str))
        self._offsets: dict[str, int] = {}  # Of each entry's line, by key.
        self._valid_size = 0  # 0 if the file has to be created.

    def resume(
        self, loaded: LoadedClips, predict: _Predict, observer: Observer, *, by_speaker: bool
    ) -> Iterator[_Result]:
        """Yield the results of ``loaded`` in order, calling ``predict`` for the unfinished clips.

        Args:
            by_speaker: Whether a result depends on its speaker's clips, and not its recording's.

        Raises:
            UsageError: The journal is of another model, other options or other inputs.
        """
        self._read_index()
        groups: dict[object, list[int]] = defaultdict(list)
        for index, clip in enumerate(loaded.clips):
            if index not in loaded.errors:
                groups[clip.speaker if by_speaker else clip.file].append(index)
        keys: dict[int, str] = {}
        finished: set[int] = set()
        for indices in groups.values():
            if digest := _compute_digest([loaded.clips[index] for index in indices]):
                keys |= {index: f"{digest}.{position}" for position, index in enumerate(indices)}
                if all(keys[index] in self._offsets for index in indices):
                    finished.update(indices)
        progress = f"{len(finished):,} of {format_count(len(loaded.clips), 'clip')}"
        if self._is_restart:
            if finished:
                observer.note(f"Warning: starting again; with --resume, {progress} are finished")
            finished = set()
        elif finished:
            observer.note(f"Resuming: {progress} are finished")
        elif self._offsets:
            raise self._create_mismatch_error("other inputs, or they have been modified")
        pending = [index for index in range(len(loaded.clips)) if index not in finished]
        clips = [_add_index(loaded.clips[index], index) for index in pending]
        errors = {i: loaded.errors[old] for i, old in enumerate(pending) if old in loaded.errors}
        results = predict(LoadedClips(clips, errors)) if clips else iter(())
        return self._merge_results(loaded.clips, keys, finished, results)

    def _read_index(self) -> None:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            try:
                settings = json.loads(file.readline().removeprefix(JOURNAL_PREFIX))
            except ValueError:  # The file is empty, or the run ended within the header.
                return
            if changed := [name for name, x in self._settings.items() if settings.get(name) != x]:
                if self._is_restart:
                    return
                raise self._create_mismatch_error(f"different settings: {format_list(changed)}")
            self._valid_size = file.tell()
            with suppress(ValueError, LookupError, TypeError):  # A crash can corrupt the tail.
                while (line := file.readline()).endswith(b"\n"):
                    self._offsets[json.loads(line)["key"]] = self._valid_size
                    self._valid_size += len(line)

    def _create_mismatch_error(self, difference: str) -> UsageError:
        return UsageError(
            f"cannot resume, because the run in {self._path} had {difference}; "
            "repeat its command, or delete that file to start again"
        )

    def _merge_results(
        self,
        clips: Sequence[Clip],
        keys: Mapping[int, str],
        finished: set[int],
        results: Iterator[_Result],
    ) -> Iterator[_Result]:
        groups = groupby(results, lambda result: cast(_IndexedClip, result.clip).index)
        with ExitStack() as stack:
            reader = stack.enter_context(self._path.open("rb")) if finished else None
            writer = stack.enter_context(closing(_Writer(self._open_for_append)))
            for index, clip in enumerate(clips):
                if reader and index in finished:
                    reader.seek(self._offsets[keys[index]])
                    records = json.loads(reader.readline())["results"]
                    yield from (_decode_result(clip, *record) for record in records)
                elif index in keys:
                    with label_os_errors(self._path):
                        yield from writer.record_results(keys[index], next(groups)[1])
                else:
                    yield from next(groups)[1]
            next(groups, None)  # Shuts the workers down.

    def _open_for_append(self) -> BinaryIO:
        if self._valid_size:
            os.truncate(self._path, self._valid_size)
            return self._path.open("ab")
        # "results.csv.resume" has the contents of "results.csv", so it gets the same mode.
        output_path = self._path.with_suffix("")
        file = open(recreate_file(self._path, output_path), "ab")  # noqa: SIM115
        file.write(JOURNAL_PREFIX + json.dumps(self._settings).encode() + b"\n")
        file.flush()
        return file


class _Writer:
    """Opens the journal at the first success, so that a failing run leaves it unchanged."""

    def __init__(self, open_file: Callable[[], BinaryIO]) -> None:
        self._open_file = open_file
        self._file: BinaryIO | None = None

    def record_results(self, key: str, results: Iterable[_Result]) -> Iterator[_Result]:
        """Yield one clip's ``results``, then store them. A clip with an error is retried."""
        records, has_error = [], False
        for result in results:
            has_error |= result.status == "error"
            if not has_error:
                self._file = self._file or self._open_file()
                records.append(_encode_result(result))
            yield result
        if self._file and not has_error:
            self._file.write(json.dumps({"key": key, "results": records}).encode() + b"\n")
            self._file.flush()

    def close(self) -> None:
        if self._file:
            self._file.close()


def _add_index(clip: Clip, index: int) -> Clip:
    return _IndexedClip(
        **{item.name: getattr(clip, item.name) for item in fields(Clip)}, index=index
    )


def _compute_digest(clips: Sequence[Clip]) -> str | None:
    """Hash the clips and their files' sizes and mtimes. Return None for a pipe or an array."""
    sources = dict.fromkeys(clip.source for clip in clips)
    if any(clip.source.is_in_memory and not clip.corpus for clip in clips) or any(
        source.is_stdin or source.is_live for source in sources
    ):
        return None
    signatures = [_get_file_signature(Path(source.name)) for source in sources]
    description = repr((signatures, [(clip.file, clip.segment) for clip in clips]))
    return hashlib.blake2b(description.encode(), digest_size=12).hexdigest()


def _get_file_signature(path: Path) -> tuple[int, int] | None:
    for candidate in (path, path.parent):  # Embedded audio is named "shard.parquet/a.wav".
        if os.path.isfile(candidate):
            return (status := candidate.stat()).st_size, status.st_mtime_ns
    return None


def _encode_result(result: _Result) -> list[object]:
    message = str(result.error) if result.error else result.message
    return [astuple(result.clip.segment), message, result.value and _encode_logits(result.value)]


def _decode_result(clip: Clip, segment: list[Any], message: Any, logits: list[Any]) -> _Result:
    clip = replace(clip, segment=Segment(*segment))
    if not logits:
        return ClipResult(clip, error=NoSpeechError(message))
    return ClipResult(clip, _decode_logits(logits), message=message)


def _encode_logits(value: ClipLogits) -> list[object]:
    utterances = list(map(_encode_logits, value.utterances))
    return [value.logits.tolist(), value.speech_seconds, utterances, astuple(value.segment)]


def _decode_logits(record: list[Any]) -> ClipLogits:
    logits, speech_seconds, utterances, segment = record
    values = list(map(_decode_logits, utterances))
    return ClipLogits(np.array(logits, np.float32), speech_seconds, values, Segment(*segment))
