"""An evaluation's comparison tables as Markdown or LaTeX, to include in a paper."""

import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from emocnn.errors import UsageError
from emocnn.evaluation.results import Evaluation
from emocnn.reports.evaluation_tables import EvaluationTables, Table
from emocnn.utils.atomic_io import write_text_atomically
from emocnn.utils.text import escape_control_characters

_COMMENT_FORMATS = {".md": "<!-- {} -->", ".markdown": "<!-- {} -->", ".tex": "% {}"}
_MAX_TABLE_BYTES = 2**26
_MARKDOWN_SPECIAL = re.compile(r"[\\`*_\[\]<>|&~$]")  # Text never starts a line.
_LATEX_REPLACEMENTS = {character: f"\\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
    # At the start of a row, these would be arguments of the preceding line break.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}
_METRIC_CELL = re.compile(r"[-+\d.,()± ]+( to [-\d.]+)?")


def validate_table_suffix(path: Path) -> None:
    if path.suffix.lower() not in _COMMENT_FORMATS:
        raise UsageError(f"--table {path} must end in .md for Markdown or .tex for LaTeX")


def write_evaluation_tables(evaluation: Evaluation, path: Path) -> None:
    """Write the comparison and ``--group-by`` tables, in the format of the suffix of ``path``."""
    builder, suffix = EvaluationTables(evaluation), path.suffix.lower()
    tables = [*builder.build_comparison_tables(), *builder.build_column_tables()]
    format_tables = _format_latex if suffix == ".tex" else _format_markdown
    body = "".join(f"{line}\n" for line in format_tables(tables, builder.build_summary()))
    with write_text_atomically(path) as file:
        file.write(body + _format_footer(body, suffix))


def is_unedited_table(path: Path) -> bool:
    """Return whether ``write_evaluation_tables`` wrote the file, and nobody has edited it."""
    if path.stat().st_size > _MAX_TABLE_BYTES:
        return False
    *body, footer = path.read_text("utf-8").splitlines(keepends=True)
    return footer == _format_footer("".join(body), path.suffix.lower())


def _format_footer(body: str, suffix: str) -> str:
    text = f"Written by emocnn evaluate; checksum {zlib.crc32(body.encode()):08x}"
    return _COMMENT_FORMATS[suffix].format(text) + "\n"


def _format_markdown(tables: Sequence[Table], summary: Mapping[str, str]) -> Iterator[str]:
    for table in tables:
        if table.title:
            yield from (f"**{_escape_markdown(table.title.strip())}**", "")
        header, *rows = ([*map(_escape_markdown, row)] for row in _get_cells(table))
        widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
        rule = ["-" * widths[0], *(":".rjust(width, "-") for width in widths[1:])]
        for name, *cells in (header, rule, *rows):
            padded = [name.ljust(widths[0]), *map(str.rjust, cells, widths[1:], strict=True)]
            yield f"| {' | '.join(padded)} |"
        yield ""
    yield from (f"- {name}: {_escape_markdown(text)}" for name, text in summary.items())
    yield ""


def _format_latex(tables: Sequence[Table], summary: Mapping[str, str]) -> Iterator[str]:
    yield r"% Requires \usepackage{booktabs,graphicx}."
    for index, table in enumerate(tables):
        sentences = [table.title] if table.title else []
        if not index:
            sentences += (f"{name}: {text}" for name, text in summary.items())
        header, *rows = (
            " & ".join([_escape_latex(name), *map(_format_latex_cell, cells)]) + r" \\"
            for name, *cells in _get_cells(table)
        )
        yield from (r"\begin{table}[htbp]", r"\centering")
        yield rf"\caption{{{_escape_latex('. '.join(sentences or table.header[:2]))}.}}"
        # Shrinks a table that is wider than the text, and never enlarges one.
        yield r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
        yield rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}"
        yield from (r"\toprule", header, r"\midrule", *rows, r"\bottomrule")
        yield from (r"\end{tabular}}", r"\end{table}", "")


def _get_cells(table: Table) -> list[list[str]]:
    return [[table.header[0] or "system", *table.header[1:]], *table.rows]


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", escape_control_characters(text))


def _escape_latex(text: str) -> str:
    escaped = escape_control_characters(text).translate(str.maketrans(_LATEX_REPLACEMENTS))
    return re.sub("-(?=-)", "-{}", escaped)  # Prevents the dash ligatures.


def _format_latex_cell(cell: str) -> str:
    """Typeset the hyphen of a range as an en dash, and that of a negative number as a minus."""
    if not _METRIC_CELL.fullmatch(cell):
        return _escape_latex(cell)
    return re.sub(r"(?<=\d)(-)|-", lambda match: "--" if match[1] else "$-$", _escape_latex(cell))
