"""The records that a manifest format is converted to, and helpers that the formats share."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from emocnn.audio.source import AudioSource
from emocnn.data.columns import TableConfig
from emocnn.data.fixed_splits import is_fixed_split, resolve_splits
from emocnn.data.paths import is_absolute_path
from emocnn.errors import AudioError

_MAX_ROOT_DEPTH = 4
_MAX_CHECKED_PATHS = 200
# Commands that only decode or resample one file, with arguments joined by NUL (written as a space).
_DECODER_COMMANDS = [
    re.compile(pattern.replace("FILE", r"(?P<file>[^-\0][^\0]*)").replace(" ", r"\x00"))
    for pattern in (
        r"cat FILE",
        r"flac(?: -[cds]+)+ FILE",
        r"sph2pipe(?: -f (?:wav|rif)| -p| -c (?P<channel>[12]))* FILE",
        r"sox(?: -t \w+)?(?<!raw) FILE(?: -[tr] \w+| -b 16| -c 1| -e signed(?:-integer)?)* -",
        r"ffmpeg(?: -nostdin| -(?:v|loglevel|threads) \w+)* -i FILE"
        r"(?: -(?:f|ar|ab|acodec|threads) \w+| -ac 1| -vn)*"
        r"(?: -map_channel 0\.0\.(?P<index>\d\d?)(?: -(?:f|threads) \w+)*)? (?:-|pipe:1?)",
    )
]

type Record = dict[str, Any]


@dataclass
class RecordSet:
    """The rows of a manifest by header, with channels counted from 1.

    Attributes:
        file_header: The header of the audio, if the format defines it.
        sources: The audio that is not a file, by the cell that names it.
        messages: Log messages about how the manifest was interpreted.
        second_headers: The headers whose times the format defines as seconds.
    """

    records: list[Record] = field(default_factory=list)
    file_header: str | None = "file"
    sources: dict[str, AudioSource] = field(default_factory=dict)
    messages: list[str] = field(default_factory=list)
    second_headers: tuple[str, ...] = ("start", "end")

    def drop_empty_columns(self) -> Self:
        """Remove the optional fields that no record has."""
        self.records = [{k: v for k, v in r.items() if v is not None} for r in self.records]
        return self

    def add_unreadable_source(self, name: str, cause: str) -> Record:
        """Return the file cell of a clip that fails with ``cause``, which affects no other."""
        self.sources[name] = AudioSource.from_loader(_FailingLoader(cause), "", name)
        return {"file": name}

    def resolve_command(self, name: str, command: str) -> Record:
        """Return the file and channel that ``command`` would decode. It is never run."""
        try:
            program, *arguments = shlex.split(command)
        except ValueError:
            program, arguments = "", []
        line = "\0".join([os.path.basename(program), *arguments])
        if not re.search(r"[|;&<>`$*]", command):
            for match in filter(None, (pattern.fullmatch(line) for pattern in _DECODER_COMMANDS)):
                record: Record = match.groupdict()
                index = record.pop("index", None)  # ffmpeg counts channels from 0.
                return record | ({"channel": int(index) + 1} if index else {})
        return self.add_unreadable_source(
            name,
            f"the audio is the output of the command {command.strip()[:60]!r}, and emocnn never "
            "runs commands; write the audio to a file, and list its path",
        )

    def rebase_paths(self, directory: Path) -> None:
        """Make the paths relative to ``directory``, if they start at a parent or the working one.

        Toolkits write paths relative to the directory that a recipe runs in. One directory serves
        all rows, so that an unrelated file never replaces a missing one.
        """
        names = list(dict.fromkeys(record[key] for record, key in self._iter_relative_paths()))
        sample = names[:: len(names) // _MAX_CHECKED_PATHS + 1]
        prefixes = [f"{os.pardir}{os.sep}" * depth for depth in range(_MAX_ROOT_DEPTH + 1)]
        prefix = max(
            [*prefixes, os.getcwd()],
            key=lambda prefix: sum(os.path.isfile(directory / prefix / name) for name in sample),
        )
        self.prefix_paths(prefix)

    def prefix_paths(self, prefix: str) -> None:
        for record, key in self._iter_relative_paths() if prefix != os.curdir else ():
            record[key] = os.path.join(prefix, record[key])

    def _iter_relative_paths(self) -> Iterator[tuple[Record, str]]:
        """Yield each record whose audio is a relative path, with the key of that path."""
        key = self.file_header or "file"
        for record in self.records:
            cell = record.get(key)
            is_path = isinstance(cell, str) and cell and cell not in self.sources
            if is_path and not is_absolute_path(record[key]):
                yield record, key


@dataclass(frozen=True, slots=True)
class _FailingLoader:
    cause: str

    def __call__(self) -> bytes:
        raise AudioError(self.cause)


def build_split_cells(names: Iterable[str], config: TableConfig) -> dict[str, Record]:
    """Map the names of a dataset's parts to their cells, or to none if they are no fixed split."""
    splits = resolve_splits(names)
    if config.is_ignored("split") or not is_fixed_split(splits):
        return {name: {} for name in splits}
    has_test_sets = list(splits.values()).count("test") > 1  # A test clip's fold names its set.
    return {
        name: {"split": split} | ({"fold": name} if has_test_sets and split == "test" else {})
        for name, split in splits.items()
    }
