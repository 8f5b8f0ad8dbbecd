"""``emocnn predict``: its parameters. ``prediction_run`` has the heavy imports."""

from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from typer import Argument, Option

import emocnn
from emocnn.cli.console import ConsoleObserver
from emocnn.cli.options import ModelOption, OverwriteOption, add_options, format_examples
from emocnn.config import PredictionConfig, RuntimeConfig
from emocnn.errors import UsageError
from emocnn.utils.atomic_io import is_device
from emocnn.utils.options import build_configs, get_single_value

OutputFormat = Literal[
    "table", "csv", "tsv", "json", "jsonl", "parquet", "audacity", "vtt", "srt", "textgrid"
]

EXAMPLES = format_examples(
    "predict clip.wav",
    "predict calls/ -o results.csv",
    "predict interview.m4a --timeline --plot interview.png",
    "predict meeting.wav --segments meeting.rttm -o meeting.TextGrid",
    "predict calls/ --diarize --by anger --summary summary.csv --report review.html",
    "predict calls/ --timeline --top 20 --by anger,disgust",
    "predict manifest.csv -o results.parquet --resume",
    "predict clip.wav --model large --format jsonl",
)
_FORMAT_BY_SUFFIX: dict[str, OutputFormat] = {
    f".{name}": name for name in get_args(OutputFormat) if name not in ("table", "audacity")
} | {".ndjson": "jsonl"}
_FORMAT_HELP = f"{', '.join(get_args(OutputFormat))}.  [default: by the suffix of -o, else table]"


@add_options(PredictionConfig)
@add_options(RuntimeConfig, "device", "encoder")
def run_command(
    inputs: Annotated[
        list[str],
        Argument(metavar="INPUT", help="Audio files, directories, manifests, or - for stdin."),
    ],
    model: ModelOption = None,
    format: Annotated[
        OutputFormat | None, Option("--format", metavar="FORMAT", help=_FORMAT_HELP)
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Write the results to this file."),
    ] = None,
    overwrite: OverwriteOption = False,
    resume: Annotated[
        bool, Option("--resume", help="Continue an interrupted run with the same -o.")
    ] = False,
    summary: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write a CSV row for each speaker of each recording."),
    ] = None,
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Write an HTML page to review the results.")
    ] = None,
    no_report_audio: Annotated[
        bool, Option("--no-report-audio", help="Do not embed audio in --report.")
    ] = False,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Plot the timeline as .png, .svg or .pdf.")
    ] = None,
    sample_rate: Annotated[
        int | None, Option(metavar="HZ", min=1, help="Sample rate of --pcm input.")
    ] = None,
    **options: Any,
) -> None:
    """Predict the emotion in recordings."""
    output = None if output == Path("-") else output
    format = _select_format(format, output)
    if sample_rate and "pcm" not in options:
        raise UsageError("--sample-rate applies only to headerless input; add --pcm ENCODING")
    from emocnn.api.predict import add_summary_options
    from emocnn.cli.prediction_run import OutputConfig, PredictionRun

    rank_by = options.get("by")
    if summary or report:
        options = add_summary_options(options)
    config, runtime = build_configs("predict", options, PredictionConfig, RuntimeConfig)
    outputs = OutputConfig(
        format, output, summary, plot, report, not no_report_audio, overwrite, resume
    )
    with ConsoleObserver() as observer:
        name = get_single_value("--model", model)
        loaded = emocnn.load(
            name, device=runtime.device, encoder=runtime.encoder, observer=observer
        )
        PredictionRun(
            loaded, inputs, sample_rate, config, rank_by, outputs, observer
        ).write_outputs()


def _select_format(requested: OutputFormat | None, output: Path | None) -> OutputFormat:
    """Return the format. ``requested`` overrides a text suffix of ``output``, not a binary one."""
    from emocnn.data.output_paths import BINARY_FORMAT_SUFFIXES, validate_suffix

    suffix = output.suffix.lower() if output else ""
    if output and (requested is None or suffix in BINARY_FORMAT_SUFFIXES):
        validate_suffix(output, _FORMAT_BY_SUFFIX)
    format = requested or _FORMAT_BY_SUFFIX.get(suffix, "table")
    if suffix in _FORMAT_BY_SUFFIX and (suffix == ".parquet") != (format == "parquet"):
        raise UsageError(f"--format {format} contradicts the suffix of {output}")
    if format == "parquet" and (output is None or is_device(output)):
        raise UsageError("--format parquet needs a regular file: add -o FILE.parquet")
    return format
