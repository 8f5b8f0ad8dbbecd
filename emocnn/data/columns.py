"""The mapping from a table's header to fields such as file, label and start."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from emocnn.config import DataConfig, TimeUnit
from emocnn.data.cells import normalize_name
from emocnn.data.times import UNITS_BY_NAME
from emocnn.errors import CorpusError, UsageError
from emocnn.utils.options import validate_choice
from emocnn.utils.text import format_list

VOTES_PREFIX, RATING_PREFIX, METADATA_PREFIX = "votes:", "rating:", "metadata:"
TIME_FIELDS = ("start", "end", "duration")


def _add_unit_suffixes(*stems: str) -> str:
    return " ".join(stem + unit for stem in stems for unit in ("", *UNITS_BY_NAME))


# The headers of each field, as normalize_header returns them.
_ALIASES = {
    "file": "file path filename filepath files audio audiofile audiopath audiofilepath wav wavfile "
    "wavpath clip recording",
    "label": "label emotion class labels emotions emotionlabel category target emoclass",
    "speaker": "speaker speakerid speakers speakername spk spkid spkr spkrid actor actorid subject "
    "subjectid participant participantid",
    "fold": "fold folds foldid",
    "split": "split splits splitset datasplit partition set subset",
    "start": _add_unit_suffixes("start", "starttime", "begin", "begintime", "onset", "tmin"),
    "end": _add_unit_suffixes("end", "endtime", "stop", "stoptime", "tmax"),
    "duration": _add_unit_suffixes("duration", "dur"),
    "channel": "channel",
    "text": "text transcript transcription sentence",
    "rater": "rater raterid annotator annotatorid listener listenerid worker workerid judge coder "
    "evaluator",
}
FIELDS = tuple(_ALIASES)
_FIELDS_BY_ALIAS = {alias: name for name in FIELDS for alias in _ALIASES[name].split()}
_OFFSET_HEADERS = _add_unit_suffixes("offset").split()
_GENERIC_HEADERS = ("set", "subset", "channel")


@dataclass(frozen=True)
class TableConfig:
    """How manifests and segment files are parsed. ``DataConfig`` documents the shared fields.

    Attributes:
        columns: Maps a field, target or vote class to its header. An empty header ignores it.
        is_labeled: Whether labels, folds and splits are needed. Prediction does not need them.
    """

    columns: Mapping[str, str] = field(default_factory=dict)
    encoding: str | None = None
    targets: Sequence[str] = ()
    votes: Sequence[str] = ()
    is_labeled: bool = True
    time_unit: TimeUnit | None = None

    def __post_init__(self) -> None:
        validate_choice("time_unit", self.time_unit, TimeUnit)
        valid_names = [*FIELDS, *self.targets, *self.votes]
        for name, header in self.columns.items():
            # With votes, any column may be ignored, because any may be mistaken for a class.
            is_valid = normalize_header(name) in map(normalize_header, valid_names)
            if not is_valid and (header or not self.votes):
                raise UsageError(
                    f"--column cannot set {name!r}; it takes {', '.join(valid_names)}, "
                    "as in --column label=EmoClass"
                )
        if self.targets and self.votes:
            raise UsageError("give only one of --target and --votes")
        class_count = len(set(map(normalize_name, self.votes)) - {None})
        if self.votes and class_count < max(2, len(self.votes)):
            raise UsageError("--votes needs two or more different columns, one for each class")

    @classmethod
    def from_data_config(cls, config: DataConfig, *, is_labeled: bool = True) -> TableConfig:
        targets, votes = (config.targets or (), config.votes or ()) if is_labeled else ((), ())
        columns = config.columns or {}
        return cls(columns, config.encoding, targets, votes, is_labeled, config.time_unit)

    def get_header(self, name: str) -> str | None:
        """Return the header that ``columns`` maps ``name`` to, or None if it is not mapped."""
        name = normalize_header(name)
        return next((h for key, h in self.columns.items() if normalize_header(key) == name), None)

    def is_ignored(self, name: str) -> bool:
        return self.get_header(name) == ""


@dataclass(frozen=True)
class ColumnMapping:
    """The index in ``header`` of each field, of each class's votes and of each rating.

    Attributes:
        generic_fields: The fields with a header such as "set", which their cells must confirm.
        time_units: The unit of each time field, if its header or format specifies one.
        has_vote_rows: Whether each row is one vote, because ``--votes`` names no columns.
        unmatched_headers: By field, a ``--column`` header that the table lacks. Such a field is
            read from the column of its own name, because one mapping serves all inputs.
    """

    header: Sequence[str]
    fields: dict[str, int]
    votes: dict[str, int]
    ratings: dict[str, int]
    generic_fields: set[str]
    time_units: dict[str, TimeUnit | None]
    has_vote_rows: bool
    unmatched_headers: dict[str, str]


def normalize_header(header: str) -> str:
    """Return ``header`` in lower case, without whitespace and punctuation."""
    return re.sub(r"[\s_.:#\"'()\[\]-]", "", normalize_name(header) or "")


def is_header_for(field_name: str, header: str, config: TableConfig) -> bool:
    """Return whether ``header`` is an alias of ``field_name``, or is mapped to it by ``config``."""
    name, mapped = normalize_header(header), config.get_header(field_name)
    if mapped and name == normalize_header(mapped):
        return True
    return ("start" if name in _OFFSET_HEADERS else _FIELDS_BY_ALIAS.get(name)) == field_name


def is_used_column(header: str, config: TableConfig) -> bool:
    """Return whether ``map_columns`` may select the column ``header``."""
    requested = map(normalize_header, (*config.targets, *config.votes, *config.columns.values()))
    if normalize_header(header) in requested or header.startswith((VOTES_PREFIX, RATING_PREFIX)):
        return True
    return any(
        is_header_for(name, header, config)
        for name in FIELDS
        if not config.is_ignored(name) and (config.is_labeled or name != "label")
    )


def format_header(header: Sequence[str]) -> str:
    return format_list((name.strip()[:40] for name in header if name.strip()), 20)


def map_columns(path: Path, header: Sequence[str], config: TableConfig) -> ColumnMapping:
    """Find the columns in ``header``, which belongs to the table at ``path``.

    Raises:
        CorpusError: A column that ``config`` names is missing, or several columns fit one field.
    """
    names = list(map(normalize_header, header))

    def has_column(name: str) -> bool:
        return any(normalize_header(prefix + name) in names for prefix in ("", METADATA_PREFIX))

    def find_index(flag: str, *spellings: str) -> int:
        for spelling in map(normalize_header, (*spellings, METADATA_PREFIX + spellings[0])):
            if names.count(spelling) > 1:
                raise CorpusError(f"{path} has two columns named {spellings[0]}; rename one")
            if spelling in names:
                return names.index(spelling)
        raise CorpusError(
            f"{path} has no column {spellings[0]} for {flag}; it has {format_header(header)}"
        )

    def find_indices(flag: str, prefix: str, requested: Sequence[str]) -> dict[str, int]:
        return {n: find_index(flag, config.get_header(n) or n, prefix + n) for n in requested}

    ratings = find_indices("--target", RATING_PREFIX, config.targets)
    prefixed = [name for name in header if name.startswith(VOTES_PREFIX)]
    has_vote_rows = (
        bool(config.votes)
        and not (prefixed or config.is_ignored("label"))
        and not any(has_column(config.get_header(name) or name) for name in config.votes)
        and any(is_header_for("label", name, config) for name in header)
    )
    votes = {} if has_vote_rows else find_indices("--votes", VOTES_PREFIX, config.votes)
    if config.is_labeled:
        votes = {name.removeprefix(VOTES_PREFIX): header.index(name) for name in prefixed} | votes
    mapped = {name: mapping for name in FIELDS if (mapping := config.get_header(name))}
    unmatched = {name: h for name, h in mapped.items() if name in names and not has_column(h)}
    fields = {n: find_index(f"--column {n}", h) for n, h in mapped.items() if n not in unmatched}
    used = {*fields.values(), *ratings.values(), *votes.values()}
    unused = {index: name for index, name in enumerate(names) if index not in used}
    for name in FIELDS:
        is_overridden = name == "label" and config.votes and votes
        if name in fields or config.is_ignored(name) or is_overridden:
            continue
        if (index := _find_alias_column(path, header, unused, name, config)) is not None:
            fields[name] = index
    generic_fields = {name for name in fields if unused.get(fields[name]) in _GENERIC_HEADERS}
    if offsets := [index for index, name in unused.items() if name in _OFFSET_HEADERS]:
        # An offset is the start, as in NeMo, unless it is paired with an onset.
        name = "end" if "start" in fields else "start"
        if not (config.is_ignored(name) or (name == "end" and "duration" in fields)):
            fields.setdefault(name, offsets[0])
    is_json = path.name.lower().removesuffix(".gz").endswith((".json", ".jsonl"))
    is_nemo = is_json and "audio_filepath" in header
    # Without a start, a duration only describes the file; NeMo's offset defaults to 0.
    has_start = "start" in fields or (is_nemo and not config.is_ignored("start"))
    if "end" in fields or not (has_start or config.get_header("duration")):
        fields.pop("duration", None)
    units = {n: _find_header_unit(header[fields[n]], is_nemo) for n in fields.keys() & TIME_FIELDS}
    votes = {normalize_name(name) or "": index for name, index in votes.items()}
    return ColumnMapping(
        header, fields, votes, ratings, generic_fields, units, has_vote_rows, unmatched
    )


def _find_alias_column(
    path: Path, header: Sequence[str], unused: Mapping[int, str], name: str, config: TableConfig
) -> int | None:
    """Return the ``unused`` column for the field ``name``. The name itself outranks an alias."""
    aliases = [index for index in unused if _FIELDS_BY_ALIAS.get(unused[index]) == name]
    candidates = [index for index in aliases if unused[index] == name] or aliases
    # A wrong choice is harmless if the field is unused, or does not affect the results.
    harmless = {"text", "rater", "duration", *(["label"] if config.targets else [])}
    if name not in harmless and (config.is_labeled or name not in ("label", "fold", "split")):
        candidates = [i for i in candidates if unused[i] not in _GENERIC_HEADERS] or candidates
        if len(candidates) > 1:
            raise CorpusError(
                f"{path}: {' and '.join(repr(header[i].strip()) for i in candidates)} could each "
                f"be the {name} column; choose with --column {name}=NAME, or rename the other"
            )
    return candidates[0] if candidates else None


def _find_header_unit(header: str, is_nemo: bool) -> TimeUnit | None:
    """Return the unit that ends a header such as start_ms, fromMs or "From (seconds)"."""
    if is_nemo and header in ("offset", "duration"):
        return "s"
    name = normalize_header(header)
    last_word = "".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+", header)[-1:]).lower()
    for suffix, unit in UNITS_BY_NAME.items():
        stem = name.removesuffix(suffix)
        if suffix == last_word or (stem != name and stem in (*_FIELDS_BY_ALIAS, *_OFFSET_HEADERS)):
            return unit
    return None
