"""Log messages, progress bars and 80-column tables. Control characters are escaped here."""

import os
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TextIO

import typer
from rich.cells import cell_len

from emocnn.callbacks import Epoch, Observer, Skipped
from emocnn.utils.text import escape_control_characters

if TYPE_CHECKING:
    from rich.progress import Progress

LINE_WIDTH = 80
STDOUT_NAME = "standard output"

_PARTIAL_BLOCKS = " ▏▎▍▌▋▊▉"
_MAX_NAME_WIDTH = 50  # A longer row name wraps if the other columns need the space.


def supports_color(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def log_message(text: str, color: str | None = None) -> None:
    """Print ``text`` to standard error."""
    text = escape_control_characters(text)
    is_colored = color and supports_color(sys.stderr)
    print(typer.style(text, fg=color) if is_colored else text, file=sys.stderr, flush=True)


class ConsoleObserver(Observer):
    """Logs to standard error. As a context manager, it exits with status 1 if any clip failed."""

    def __init__(self) -> None:
        self.has_errors = False
        self._progress: Progress | None = None

    def __enter__(self) -> ConsoleObserver:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._stop_progress()
        if self.has_errors and error_type is None:
            raise typer.Exit(1)

    def note(self, text: str) -> None:
        log_message(text, "yellow" if text.startswith("Warning") else None)

    def skipped(self, clip: Skipped) -> None:
        self.has_errors |= clip.status == "error"
        color = "red" if clip.status == "error" else "yellow"
        log_message(f"Skipped {clip.file} ({clip.status}): {clip.message}", color)

    def epoch(self, epoch: Epoch) -> None:
        uar, ccc = epoch.validation_uar, epoch.validation_ccc
        metric = f"CCC {ccc:.3f}" if uar is None else f"UAR {uar:.1%}"
        metrics = f"loss {epoch.loss:.3f}, validation {metric}"
        if self._progress:
            self._progress.update(self._progress.task_ids[0], metrics=metrics)
        else:
            log_message(f"Epoch {epoch.number}: {metrics}")

    def track[Item](self, items: Iterable[Item], task: str, total: int) -> Iterable[Item]:
        has_bar = sys.stderr.isatty() and total > 1
        return self._show_progress(items, task, total) if has_bar else items

    def _show_progress[Item](self, items: Iterable[Item], task: str, total: int) -> Iterator[Item]:
        from rich import progress
        from rich.console import Console

        self._progress = progress.Progress(
            progress.TextColumn(task),
            progress.BarColumn(bar_width=None),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(compact=True),
            progress.TextColumn("{task.fields[metrics]}"),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
        )
        task_id = self._progress.add_task(task, total=total, metrics="")
        self._progress.start()
        for item in items:
            yield item
            self._progress.advance(task_id)
        self._stop_progress()

    def _stop_progress(self) -> None:
        if self._progress:
            self._progress.stop()
            self._progress = None


def format_bar(fraction: float, width: int) -> str:
    block_count, eighths = divmod(round(8 * width * fraction), 8)
    return ("█" * block_count + _PARTIAL_BLOCKS[eighths].strip()).ljust(width)


def fit_text(text: str, width: int, *, keep_end: bool = False) -> str:
    """Pad or truncate ``text`` to exactly ``width`` terminal cells."""
    text = escape_control_characters(text)
    if cell_len(text) > width:
        text = text[-width:] if keep_end else text[:width]
        while cell_len(text) >= width:
            text = text[1:] if keep_end else text[:-1]
        text = f"…{text}" if keep_end else f"{text}…"
    return text + " " * (width - cell_len(text))


def measure_width(texts: Iterable[str], max_width: int = sys.maxsize) -> int:
    """Return the width of the widest text in terminal cells, capped at ``max_width``."""
    return min(max_width, max(cell_len(escape_control_characters(text)) for text in texts))


def wrap_text(text: str, prefix: str = "", indent: int = 0) -> list[str]:
    """Wrap ``text`` at ``LINE_WIDTH``. ``prefix`` fills the indent of the first line."""
    return textwrap.wrap(
        escape_control_characters(text),
        LINE_WIDTH,
        initial_indent=prefix.ljust(indent),
        subsequent_indent=" " * indent,
        break_on_hyphens=False,
    )


def print_wrapped(text: str, prefix: str = "", indent: int = 0) -> None:
    for line in wrap_text(text, prefix, indent):
        print(line)


def print_heading(text: str) -> None:
    for line in wrap_text(text):
        print(typer.style(line, bold=True) if supports_color(sys.stdout) else line)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print a column of names and right-aligned values. Columns that overflow continue below."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    has_color = supports_color(sys.stdout)
    console = Console(width=LINE_WIDTH, color_system="standard" if has_color else None)
    columns = list(
        zip(*(map(escape_control_characters, row) for row in [header, *rows]), strict=True)
    )
    widths = [measure_width(columns[0], _MAX_NAME_WIDTH)]
    widths += [measure_width(column, LINE_WIDTH - widths[0] - 2) for column in columns[1:]]
    gap = 1 if _sum_widths(widths, 1) <= LINE_WIDTH < _sum_widths(widths, 2) else 2
    for group in _group_columns(widths, gap):
        free_width = LINE_WIDTH - _sum_widths([0, *(widths[index] for index in group)], gap)
        table = Table(box=None, padding=(0, 0, 0, gap), pad_edge=False)
        for index in [0, *group]:
            table.add_column(
                Text(columns[index][0]),
                justify="right" if index else "left",
                width=widths[index] if index else measure_width(columns[0], free_width),
                overflow="fold",
            )
        for cells in zip(*(columns[index][1:] for index in [0, *group]), strict=True):
            table.add_row(*map(Text, cells))
        with console.capture() as captured:
            console.print(table)
        print(*map(str.rstrip, captured.get().splitlines()), "", sep="\n")


def print_confusion_matrix(classes: Sequence[str], confusion: Sequence[Sequence[float]]) -> None:
    """Print true classes as rows. Columns are numbered if the class names do not fit."""
    widths = [measure_width([name]) for name in classes]
    is_numbered = _sum_widths([max(widths), *widths, len("recall")], 1) > LINE_WIDTH
    header = [str(index + 1) for index in range(len(classes))] if is_numbered else classes
    rows = []
    for index, (name, counts) in enumerate(zip(classes, confusion, strict=True)):
        if sum(counts) or is_numbered:
            recall = f"{100 * counts[index] / sum(counts):.1f}" if sum(counts) else ""
            rows.append([f"{index + 1} {name}" if is_numbered else name, *map(str, counts), recall])
    print_table(["true", *header, "recall"], rows)


def _sum_widths(widths: Sequence[int], gap: int) -> int:
    return sum(widths) + gap * (len(widths) - 1)


def _group_columns(widths: Sequence[int], gap: int) -> Iterator[list[int]]:
    """Yield groups of column indices that fit in ``LINE_WIDTH`` beside column 0."""
    group: list[int] = []
    for column in range(1, len(widths)):
        if _sum_widths([widths[index] for index in [0, *group, column]], gap) > LINE_WIDTH:
            yield group
            group = []
        group.append(column)
    yield group
