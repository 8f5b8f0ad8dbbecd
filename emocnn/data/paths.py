"""Directory traversal, and matching of the paths in manifests and segment files to recordings."""

import os
import unicodedata
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, takewhile
from operator import eq
from pathlib import Path
from typing import NamedTuple

from emocnn.audio.containers import AUDIO_SUFFIXES, is_audio_file
from emocnn.errors import AudioError, CorpusError
from emocnn.utils.text import format_list

_MIN_DOMINANT_FRACTION = 0.9

type _PathKey = tuple[str, ...]  # Case-folded components, from the base name up to the root.
type _Relocation = tuple[_PathKey, _PathKey]  # A prefix in a manifest, and the actual directory.


def find_audio_files(directory: Path) -> list[str]:
    return find_files(directory, is_audio_file)


def find_files(directory: Path, predicate: Callable[[str], bool]) -> list[str]:
    """Return the sorted paths under ``directory`` that satisfy ``predicate``, except hidden ones.

    Symbolic links are followed, and each directory is visited once. A directory that cannot be
    listed is returned like a file, so that it produces its own error result.
    """
    files = []
    visited = set()
    pending = deque([str(directory)])
    while pending:
        current = pending.popleft()
        if (real_path := os.path.realpath(current)) in visited:
            continue
        visited.add(real_path)
        try:
            entries = sorted(os.scandir(current), key=lambda entry: entry.name)
        except OSError:
            files.append(current)
            continue
        for entry in entries:
            if entry.name.startswith(".") or entry.name == "__MACOSX":
                continue
            path = entry.name if current == "." else entry.path
            is_link = entry.is_symlink()
            if os.path.isdir(path) if is_link else entry.is_dir():
                # Links are visited last, so that a directory is reported under its real name.
                if not is_link:
                    pending.appendleft(path)
                elif not Path(real_path).is_relative_to(os.path.realpath(path)):
                    pending.append(path)
            elif (is_link or entry.is_file()) and predicate(path):
                files.append(path)
    return sorted(files, key=lambda path: path.replace(os.sep, "\0"))


def resolve_path(directory: Path, name: str) -> str:
    """Join ``name`` to ``directory``, and collapse ``..`` unless it follows a symbolic link."""
    path = os.path.join(directory, name)
    normalized = os.path.normpath(path)
    crosses_link = ".." in path and os.path.realpath(normalized) != os.path.realpath(path)
    return path if crosses_link else normalized


class _Match(NamedTuple):
    depth: int  # The number of trailing path components that equal the query's.
    key: _PathKey
    value: str


class PathIndex:
    """Looks up values by the base name of their path key."""

    def __init__(self, entries: Iterable[tuple[_PathKey, str]]) -> None:
        self._entries: dict[_PathKey, list[tuple[_PathKey, str]]] = defaultdict(list)
        for key, value in entries:
            self._entries[key[:1]].append((key, value))

    def find_candidates(self, query: _PathKey) -> list[_Match]:
        """Return the entries that have the base name of ``query``."""
        return [
            _Match(sum(takewhile(bool, map(eq, query, key, strict=False))), key, value)
            for key, value in self._entries.get(query[:1], ())
        ]


def _get_path_key(path: str) -> _PathKey:
    parts = unicodedata.normalize("NFC", path).casefold().replace("\\", "/").split("/")
    return tuple(part for part in reversed(parts) if part not in ("", ".", ".."))


def _get_recording_key(name: str) -> _PathKey:
    """Ignore an audio suffix, and equate spaces with the underscores that replace them in RTTM."""
    stem, suffix = os.path.splitext(name)
    return _get_path_key((stem if suffix.lower() in AUDIO_SUFFIXES else name).replace(" ", "_"))


def index_recording_names(pairs: Iterable[tuple[str, str]]) -> PathIndex:
    """Index (recording name or path, value) pairs for ``RecordingMatcher.find_matches``."""
    return PathIndex((_get_recording_key(name), value) for name, value in pairs)


class RecordingMatcher:
    """Assigns the names in segment files to ``recordings``, which may share base names."""

    def __init__(self, recordings: Sequence[str]) -> None:
        self._recordings = index_recording_names((os.path.abspath(r), r) for r in recordings)

    def find_matches(
        self, index: PathIndex, recording: str, *, is_exclusive: bool = False
    ) -> list[str]:
        """Return the values in ``index`` whose names match ``recording`` better than any other.

        Args:
            is_exclusive: Whether ``index`` describes only ``recording``, and no other.

        Raises:
            AudioError: The best names match another recording equally, or differ in directory.
        """
        key = _get_recording_key(os.path.abspath(recording))
        candidates = index.find_candidates(key)
        depth = max((match.depth for match in candidates), default=0)
        best = [match for match in candidates if match.depth == depth]
        others = (other for match in best for other in self._recordings.find_candidates(match.key))
        other_depth = max((o.depth for o in others if o.key != key and not is_exclusive), default=0)
        if other_depth > depth:
            return []
        values = [match.value for match in best]
        if best and (other_depth == depth or len({m.key for m in best if len(m.key) > 1}) > 1):
            raise AudioError(
                f"the segments for {format_list(values)} are ambiguous: another recording has the "
                "same name; use the same directory structure for segments and recordings"
            )
        return values


def resolve_manifest_paths(
    manifest_path: Path, names: Sequence[str], files: Sequence[str] | None
) -> dict[str, str]:
    """Map each of a manifest's ``names`` to its file, or to the path at which it is missing.

    Case, separators and a missing suffix are tolerated. So is a different directory, but only one
    relocation for the whole manifest, so that an unrelated file never replaces a missing one.

    Args:
        files: The candidates; by default the audio files under the manifest's directory.

    Raises:
        CorpusError: A name matches several files.
    """
    directory = manifest_path if manifest_path.is_dir() else manifest_path.parent
    files_by_absolute_path = {os.path.abspath(file): file for file in files or ()}
    paths = {name: _resolve_literal_path(directory, name) for name in names}
    missing = [name for name, path in paths.items() if not os.path.isfile(path)]
    has_valid_relative_path = any(not is_absolute_path(name) for name in paths.keys() - missing)
    paths = {name: files_by_absolute_path.get(os.path.abspath(p), p) for name, p in paths.items()}
    if not missing:
        return paths
    index = PathIndex(_iter_file_keys(files or find_audio_files(directory)))
    for is_absolute in (False, True):
        group = {name: paths[name] for name in missing if is_absolute_path(name) == is_absolute}
        if has_valid_relative_path and not is_absolute:
            matches = {name: _find_equivalent_files(path, index) for name, path in group.items()}
        else:
            matches = _find_relocated_files(group, index, directory)
        for name, candidates in matches.items():
            if len(candidates) > 1:
                raise CorpusError(
                    f"{manifest_path}: {name} matches both {candidates[0]} and {candidates[1]}; "
                    "give its path relative to the manifest's directory"
                )
            paths[name] = candidates[0] if candidates else paths[name]
    return paths


def _iter_file_keys(files: Iterable[str]) -> Iterator[tuple[_PathKey, str]]:
    """Yield each file under its path key, with and without its suffix."""
    for file in files:
        base_name, *directories = _get_path_key(os.path.abspath(file))
        for name in {base_name, os.path.splitext(base_name)[0]}:
            yield (name, *directories), file


def _find_equivalent_files(path: str, index: PathIndex) -> list[str]:
    key = _get_path_key(os.path.abspath(path))
    return [match.value for match in index.find_candidates(key) if match.key == key]


def _find_relocated_files(
    paths: Mapping[str, str], index: PathIndex, directory: Path
) -> dict[str, list[str]]:
    """Map each name in ``paths`` to its files under the relocations that fit the manifest best."""
    candidates = {name: list(_iter_relocations(name, path, index)) for name, path in paths.items()}
    relocations = {name: [pair[0] for pair in pairs] for name, pairs in candidates.items() if pairs}
    selected = _select_relocations(relocations, ((), _get_path_key(os.path.abspath(directory))))
    return {
        name: [file for relocation, file in pairs if relocation in selected]
        for name, pairs in candidates.items()
    }


def _iter_relocations(name: str, path: str, index: PathIndex) -> Iterator[tuple[_Relocation, str]]:
    """Yield each file that ``name`` could denote, after the relocation that it implies."""
    key = _get_path_key(name)
    is_foreign = is_absolute_path(name) and not os.path.isdir(os.path.dirname(path))
    for depth, file_key, file in index.find_candidates(key):
        # Every directory in the name must match, or one if it is another machine's path.
        if depth == len(key) or (is_foreign and depth > 1):
            yield (key[depth:], file_key[depth:]), file


def _select_relocations(
    relocations: Mapping[str, Sequence[_Relocation]], identity: _Relocation
) -> set[_Relocation]:
    """Prefer ``identity``, then the shortest replaced prefix, then the most matching names."""
    counts = Counter(chain(*map(dict.fromkeys, relocations.values())))
    if identity in counts or not counts:
        return {identity}
    if all(len(_get_path_key(name)) == 1 for name in relocations):
        # Base names may be spread over directories, unless one is an ancestor of all or dominates.
        outermost = min(counts, key=lambda relocation: len(relocation[1]))
        if all(key[len(key) - len(outermost[1]) :] == outermost[1] for _, key in counts):
            return {outermost}
        if max(counts.values()) < _MIN_DOMINANT_FRACTION * len(relocations):
            return set(counts)
    ranks = {relocation: (-len(relocation[0]), count) for relocation, count in counts.items()}
    best_rank = max(ranks.values())
    return {relocation for relocation, rank in ranks.items() if rank == best_rank}


def _resolve_literal_path(directory: Path, name: str) -> str:
    path = resolve_path(directory, name)
    if "\\" in path and not os.path.exists(path):
        return resolve_path(directory, name.replace("\\", "/"))
    return path


def is_absolute_path(name: str) -> bool:
    """Recognize POSIX and Windows paths on any platform."""
    return name.startswith(("/", "\\")) or name[1:3] in (":\\", ":/")
