"""``emocnn export``"""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

import emocnn
from emocnn.cli.console import ConsoleObserver
from emocnn.cli.options import ModelOption, OverwriteOption, add_options, format_examples
from emocnn.config import PredictionConfig, RuntimeConfig
from emocnn.utils.options import get_single_value

EXAMPLES = format_examples(
    "export --model whisper --input audio -o emotion.onnx", "export -o network.onnx"
)


@add_options(PredictionConfig, "prior")
@add_options(RuntimeConfig, "encoder")
def run_command(
    output: Annotated[Path, Option("--output", "-o", metavar="FILE.onnx", help="Output file.")],
    model: ModelOption = None,
    input: Annotated[
        Literal["features", "audio"],
        Option("--input", help="What the graph reads. 'audio' needs a Whisper model."),
    ] = "features",
    overwrite: OverwriteOption = False,
    **options: Any,
) -> None:
    """Export a model to ONNX.

    The graph includes input scaling, calibration, the prior and the class names. With --input audio
    it also includes the VAD and the encoder, so it needs only an ONNX runtime: its input is one
    utterance, as mono float32 samples at 16 kHz.
    """
    with ConsoleObserver() as observer:
        name = get_single_value("--model", model)
        encoder = options.pop("encoder", None)
        loaded = emocnn.load(name, device="cpu", encoder=encoder, observer=observer, fallback=False)
        loaded.export(output, input=input, overwrite=overwrite, **options)
        observer.note(f"Wrote {loaded.name} to {output}. Licence: {loaded.checkpoint.licence_text}")
        if input == "audio":
            observer.note("Its metadata has the licences and credits of the encoder and the VAD.")
