"""``emocnn train``"""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import emocnn
from emocnn.cli.console import ConsoleObserver, print_confusion_matrix, print_wrapped
from emocnn.cli.info import describe_validation
from emocnn.cli.options import DataArgument, OverwriteOption, add_options, format_examples
from emocnn.config import ArchitectureName, DataConfig, RuntimeConfig, TrainingConfig
from emocnn.utils.text import escape_control_characters

EXAMPLES = format_examples(
    "train --arch attention",
    "train audio/ --arch dcnn -o models/mine.safetensors",
    "train audio/ --features whisper-base",
    "train audio/ --init default",
    "train ratings.csv --target arousal --target valence",
)
_OUTPUT_HELP = "Checkpoint file.  [default: models/ARCH.safetensors, or the next unused name]"


@add_options(TrainingConfig)
@add_options(DataConfig)
@add_options(RuntimeConfig)
def run_command(
    data: DataArgument = None,
    arch: Annotated[
        ArchitectureName | None,
        Option(help="Network architecture.  [default: dcnn, or attention without audio]"),
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help=_OUTPUT_HELP)
    ] = None,
    overwrite: OverwriteOption = False,
    **options: Any,
) -> None:
    """Train a model. Ctrl-C saves the best epoch so far, without replacing an existing model."""
    with ConsoleObserver() as observer:
        result = emocnn.train(
            data or None, output, arch=arch, overwrite=overwrite, observer=observer, **options
        )
        checkpoint = result.model.checkpoint
        print_wrapped(f"Validation {describe_validation(checkpoint)}")
        print()
        if confusion := checkpoint.provenance.confusion_matrix:
            print_confusion_matrix(checkpoint.head.names, confusion)
        print(escape_control_characters(f"Saved {result.path}"))
