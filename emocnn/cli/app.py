"""The ``emocnn`` command, and the boundary that maps exceptions to messages and exit statuses."""

import errno
import io
import os
import sys
import tempfile
from contextlib import suppress
from typing import Annotated

import typer

from emocnn import __version__
from emocnn.cli import evaluate, explain, export, extract, info, predict, train
from emocnn.cli.console import STDOUT_NAME, log_message
from emocnn.cli.options import format_examples
from emocnn.errors import EmocnnError, UsageError
from emocnn.utils.atomic_io import label_os_errors
from emocnn.utils.device import to_memory_error

_NO_SPACE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

app = typer.Typer(
    name="emocnn",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=format_examples(
        "predict clip.wav",
        "extract audio/ -o feats.npy",
        "train --arch attention",
        "evaluate audio/",
    ),
)
for module in (predict, extract, train, evaluate, explain, export, info):
    app.command(module.__name__.rpartition(".")[2], epilog=module.EXAMPLES)(module.run_command)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"emocnn {__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Speech emotion recognition.

    "emocnn info MODEL" shows a model's licence. The openSMILE licence bars its features, and models
    trained on them such as is09, from commercial use and from any product, even a free one.
    """


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    # Clips are processed in parallel, so BLAS threads would only waste CPU time and memory.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # With OpenMP's default spin count, one busy core makes training 30 times slower.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    # Prevent worker processes from importing modules from the working directory.
    os.environ["PYTHONSAFEPATH"] = "1"
    try:
        try:
            app(prog_name="emocnn")
        finally:
            with suppress(BrokenPipeError), label_os_errors(STDOUT_NAME):
                sys.stdout.flush()
    except Exception as error:
        if (message := _describe_error(error)) is None:
            raise
        log_message(f"Error: {message}", "red")
        if isinstance(error, OSError):  # Flushing stdout at exit would raise the error again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(2 if isinstance(error, UsageError) else 1)


def _describe_error(error: Exception) -> str | None:
    """Return the message for an error that the user can resolve, or None for a bug."""
    if isinstance(error, EmocnnError):
        return str(error)
    if isinstance(error, MemoryError):
        return "out of memory; try fewer --jobs, or fewer or shorter recordings"
    if isinstance(error, OSError):
        return _describe_os_error(error)
    memory_error = to_memory_error(error)
    return None if memory_error is None else _describe_error(memory_error)


def _describe_os_error(error: OSError) -> str:
    cause = error.strerror or str(error)
    if error.errno in _NO_SPACE_ERRORS:
        directory = tempfile.gettempdir()
        # Output errors carry a filename and the cache never raises, so this is a temporary file.
        if not error.filename or str(error.filename).startswith(os.path.join(directory, "emocnn-")):
            return (
                f"the temporary directory {directory} is full ({cause}); "
                "free some space there, or set TMPDIR to another directory"
            )
    return f"{error.filename}: {cause}" if error.filename else cause
