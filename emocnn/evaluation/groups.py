"""The grouping of clips by a manifest column, for ``--group-by``."""

from collections.abc import Callable, Sequence

from emocnn.data.cells import get_canonical_id, normalize_name
from emocnn.data.columns import TableConfig, is_header_for, normalize_header
from emocnn.data.types import Clip, get_corpus_names
from emocnn.errors import UsageError
from emocnn.utils.text import format_list

_MAX_GROUP_COUNT = 1000
_MAX_LISTED_COLUMNS = 20
_MISSING_GROUP = "(missing)"
# The manifest columns that a clip stores in its own fields instead of in its metadata.
_FIELD_GETTERS: dict[str, Callable[[Clip], object]] = {
    "speaker": lambda clip: clip.speaker,
    "label": lambda clip: clip.label,
    "fold": lambda clip: clip.fold,
    "split": lambda clip: clip.split,
    "file": lambda clip: clip.file,
    "channel": lambda clip: clip.segment.channel,
    "text": lambda clip: clip.segment.text,
}


def assign_groups(clips: Sequence[Clip], column: str, config: TableConfig) -> list[str]:
    """Return each clip's value in ``column``, in the first spelling of values such as F and f.

    Raises:
        UsageError: No clip has a value, or there are too many different values.
    """
    spellings: dict[str, str] = {}
    groups = []
    for cell in _read_cells(clips, column, config):
        key = get_canonical_id(normalize_name(cell) or "")
        groups.append(spellings.setdefault(key, cell.strip()) if key else _MISSING_GROUP)
    if not spellings:
        raise UsageError(
            f"--group-by {column}: no evaluated clip has a value in that column; choose from "
            f"{format_list(_list_columns(clips), _MAX_LISTED_COLUMNS)}, or pass a manifest that "
            "has it with --labels"
        )
    if len(spellings) > _MAX_GROUP_COUNT:
        raise UsageError(
            f"--group-by {column} gives {len(spellings):,} groups; choose a column with at most "
            f"{_MAX_GROUP_COUNT:,} different values"
        )
    return groups


def _read_cells(clips: Sequence[Clip], column: str, config: TableConfig) -> list[str]:
    all_headers = dict.fromkeys(header for clip in clips for header in clip.metadata)
    key = normalize_header(column)
    # Several manifests may spell one header differently. An exact match has priority.
    if headers := [header for header in all_headers if normalize_header(header) == key]:
        headers.insert(0, column)
        return [next((c.metadata[h] for h in headers if h in c.metadata), "") for c in clips]
    if key == "corpus":
        names = get_corpus_names(clips)
        return [names[clip.corpus] for clip in clips]
    for field, get_value in _FIELD_GETTERS.items():
        if key == field or is_header_for(field, column, config):
            return [str(get_value(clip) or "") for clip in clips]
    return []


def _list_columns(clips: Sequence[Clip]) -> list[str]:
    headers = dict.fromkeys(h for clip in clips for h, cell in clip.metadata.items() if cell)
    fields = [name for name, get_value in _FIELD_GETTERS.items() if any(map(get_value, clips))]
    return list(dict.fromkeys([*headers, *fields, "corpus"]))
