"""Escaping of untrusted text, and formatting for messages."""

import re
from collections.abc import Iterable

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_FORMULA = re.compile(r"'*\s*[=+\-@]|'*[\t\r]")
_ESCAPED_SURROGATE = re.compile(r"\\u(dc[89a-f][0-9a-f])")
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?)?")


def escape_control_characters(text: str) -> str:
    """Backslash-escape control characters and surrogates, so that ``text`` is safe to print."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_surrogates(text: str) -> str:
    """Backslash-escape a file name's undecodable bytes, so that ``text`` encodes as UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def escape_cell(text: str) -> str:
    """Prefix ``text`` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def unescape_cell(cell: str) -> str:
    """Invert ``escape_cell`` and ``escape_surrogates``."""
    cell = _ESCAPED_SURROGATE.sub(lambda match: chr(int(match[1], 16)), cell)
    return cell[1:] if cell.startswith("'") and escape_cell(cell[1:]) == cell else cell


def escape_path_cell(path: str) -> str:
    """Prevent formula injection with a ``./`` prefix, which keeps ``path`` valid."""
    return path if escape_cell(path) == path else f"./{path}"


def natural_sort_key(text: str) -> list[str | int]:
    """Return a sort key that compares runs of digits numerically: 2 < 10, and 03 == 3."""
    parts = re.split(r"([0-9]{1,50})", text)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def format_count(count: int, noun: str) -> str:
    """Return ``count`` and the singular or plural of ``noun``, as in "1,200 clips"."""
    plural = noun + ("es" if noun.endswith("s") else "s")
    return f"{count:,} {noun if count == 1 else plural}"


def format_list(names: Iterable[str], max_count: int = 4) -> str:
    """Join the first ``max_count`` names and count the rest, as in "a, b and 3 more"."""
    names = list(names)
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix


def describe_error(error: BaseException) -> str:
    """Return the first line of an exception's message, or else the name of its type."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
