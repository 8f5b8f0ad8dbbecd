"""Parsers for table cells. ``ValueError`` carries a predicate, such as "is not a number"."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache

from emocnn.data.types import SplitName

_MISSING_VALUES = {"", "n/a", "#n/a", "<na>", "?"}
_MISSING_LABELS = {"nan", "null"}
_MISSING_SPEAKER = re.compile(r"NaN|NULL|(?i:speaker[ _]?\?)")  # Case-sensitive: Nan is a name.
_MISSING_NUMBERS = _MISSING_LABELS | {"na", "nat", "none", "-", "\u2013", "\u2014"}
_SPLIT_NAMES: dict[SplitName, re.Pattern[str]] = {
    "train": re.compile(r"(train(ing)?|tr|trn)([\W_]*set)?[\W_]*\d*"),
    "dev": re.compile(r"(dev(el(op(ment)?)?)?|val(id(at(e|ion))?)?)([\W_]*set)?[\W_]*\d*"),
    "test": re.compile(r"(test(ing)?|te|tst|eval(uation)?|hold[\W_]?out)([\W_]*set)?[\W_]*\d*"),
}
_SPLIT_SUBSTRING = re.compile(
    r"train|test|(?<![a-z])(dev(?!ice)|val(?!ence|ue)|eval|held[\W_]?out|hold[\W_]?out)"
)
_CHANNELS_BY_NAME = {"left": 1, "right": 2, "l": 1, "r": 2, "a": 1, "b": 2}
_DOWNMIX_NAMES = {"both", "all", "mix", "mixed", "mono", "stereo"}
_NUMBERED_CHANNEL = re.compile(r"(?:ch(?:an(?:nel)?)?[ _-]?)?(\d{1,9})")
_MAX_CHANNEL = 64
# Unambiguous thousands separators: 1,265.5 or 1.265,5 or 1 265.
_GROUPED_NUMBER = re.compile(
    r"-?\d{1,3}(?:(?:([.,])\d{3})+(?!\1)[.,]\d+|(?:([ '])\d{3})+(?:[.,]\d+)?)"
)
_AMBIGUOUS_NUMBER = re.compile(r"-?[1-9]\d{0,2},\d{3}")


def format_cell(value: object) -> str:
    """Format ``value`` as in a CSV file: None and NaN are empty, and 3.0 is ``3``."""
    if value is None or value != value:
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


@lru_cache(maxsize=4096)
def normalize_name(cell: str | None) -> str | None:
    """Normalize case, whitespace, Unicode form and an integer's ``.0``. Return None if missing."""
    text = unicodedata.normalize("NFKC", re.sub("[\0\u200b]", "", cell or ""))
    text = re.sub(r"^([+-]?\d+)[.,]0+$", r"\1", " ".join(text.split()).lower())
    return None if text in _MISSING_VALUES else text


@lru_cache(maxsize=4096)
def get_canonical_id(name: str) -> str:
    """Strip leading zeros and a plus sign from numbers, because spreadsheets turn 03 into 3."""
    return re.sub(r"^\+(?=\d)|(?<!\d)(?<!\d[.,])0+(?=\d)", "", name)


def is_filler_row(row: Iterable[str]) -> bool:
    """Return whether ``row`` has only blanks, dashes or a Markdown code fence."""
    return not any(cell.strip("-\u2013\u2014` ") for cell in row)


def parse_label(cell: str) -> str | None:
    return None if (text := normalize_name(cell)) in _MISSING_LABELS else text


def parse_speaker(cell: str) -> str | None:
    return None if _MISSING_SPEAKER.fullmatch(cell.strip()) else normalize_name(cell)


def parse_number(cell: str) -> float | None:
    """Parse a finite number with a decimal point or comma. Return None if it is missing."""
    if (text := normalize_name(cell)) is None or text in _MISSING_NUMBERS:
        return None
    if grouped := _GROUPED_NUMBER.fullmatch(text):
        text = text.replace(grouped[1] or grouped[2], "")
    try:
        value = float(text.replace("\u2212", "-").replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError("is not a number")
    return value


def find_ambiguous_number(column: Sequence[str]) -> str | None:
    """Return a cell such as 1,265, unless other cells show that commas are decimal separators."""
    comma_cells = [cell for cell in column if "," in cell]
    if comma_cells and all(map(_AMBIGUOUS_NUMBER.fullmatch, comma_cells)):
        return comma_cells[0] if any(re.fullmatch(r"-?[\d.]+", cell) for cell in column) else None
    return None


def parse_vote_count(cell: str) -> float:
    if (count := parse_number(cell) or 0.0) < 0:
        raise ValueError("is a negative number of votes")
    return count


def parse_split_cell(cell: str) -> SplitName | None:
    if (text := parse_label(cell)) is None:
        return None
    if split := match_split_name(text):
        return split
    raise ValueError("is not train, dev or test")


def match_split_name(name: str) -> SplitName | None:
    """Return the split that the whole of ``name`` denotes, as in Validation or test_set_2."""
    name = name.lower()
    return next((split for split, names in _SPLIT_NAMES.items() if names.fullmatch(name)), None)


def parse_channel(cell: str) -> int | None:
    """Return the 1-based channel number, or None for the downmix."""
    if (text := parse_label(cell)) is None or text in _DOWNMIX_NAMES:
        return None
    numbered = _NUMBERED_CHANNEL.fullmatch(text)
    channel = int(numbered[1]) if numbered else _CHANNELS_BY_NAME.get(text, 0)
    if not 1 <= channel <= _MAX_CHANNEL:
        raise ValueError("is not left, right, mix or a channel number counted from 1")
    return channel


def has_plausible_cell(field: str, column: Iterable[str]) -> bool:
    """Return whether any cell, valid or not, resembles a value of ``field``: split or channel."""
    texts = filter(None, map(parse_label, set(column)))
    if field == "split":
        return any(match_split_name(text) or _SPLIT_SUBSTRING.search(text) for text in texts)
    return any(text in _CHANNELS_BY_NAME or _NUMBERED_CHANNEL.fullmatch(text) for text in texts)
