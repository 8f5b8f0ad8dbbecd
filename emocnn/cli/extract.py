"""``emocnn extract``"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import emocnn
from emocnn.cli.console import ConsoleObserver
from emocnn.cli.options import OverwriteOption, add_options, format_examples
from emocnn.config import DataConfig, RuntimeConfig, TrainingConfig
from emocnn.utils.options import get_options
from emocnn.utils.text import format_count

EXAMPLES = format_examples(
    "extract audio/ -o feats.npy",
    "extract audio/ --pattern '{speaker}_{text}_{label}' -o feats.arff",
    "extract labels.xlsx --features whisper-base -o whisper.npy",
)
_FEATURES_HELP = get_options(TrainingConfig)["features"][1].help


@add_options(DataConfig, exclude=("classes", "sample_rate"))
@add_options(RuntimeConfig)
def run_command(
    inputs: Annotated[
        list[Path], Argument(metavar="INPUT", help="Audio files, directories or manifests.")
    ],
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="A .npy, .csv, .parquet or .arff file.")
    ] = Path("feats.npy"),
    overwrite: OverwriteOption = False,
    features: Annotated[str, Option(metavar="SET", help=_FEATURES_HELP)] = "is09",
    **options: Any,
) -> None:
    """Extract features from recordings. An interrupted run resumes, and edited labels are kept."""
    with ConsoleObserver() as observer:
        result = emocnn.extract(
            inputs, output, features=features, overwrite=overwrite, observer=observer, **options
        )
        shape = f"{format_count(len(result.clips), 'clip')} x {len(result.columns):,}"
        skipped = f"; {len(result.skipped):,} skipped" if result.skipped else ""
        observer.note(f"Wrote {output}: {shape} {features} features{skipped}")
