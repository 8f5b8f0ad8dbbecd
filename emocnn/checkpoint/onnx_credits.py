"""The licences and credits of the third-party parts of a graph that reads audio."""

import csv
from importlib.metadata import files

from emocnn.features.whisper_weights import PublishedModel
from emocnn.utils.resources import get_built_in_directory


def describe_terms(encoder: PublishedModel) -> str:
    """Return the terms that apply in addition to the checkpoint's."""
    return (
        f"the encoder ({encoder.repository}) is under {encoder.licence}, Silero VAD under MIT, and "
        "the VAD post-filter under CC-BY-4.0; keep the metadata entry 'credits' with the file"
    )


def build_credits(encoder: PublishedModel) -> str:
    """Return the attributions and notices that those licences require."""
    directory = get_built_in_directory()
    model_card = (directory / "README.md").read_text("utf-8").splitlines()
    corpora = ["; ".join(row[2:].split(" | ")[:3]) for row in model_card if row.endswith("| All |")]
    with (directory / "sound-credits.csv").open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["used"] == "yes"]
    sounds = ", ".join("{freesound_id} by {author} ({licence})".format_map(row) for row in rows)
    vad_licence = next(path for path in files("silero-vad") or () if path.name == "LICENSE")
    paragraphs = (
        "The built-in networks and the VAD post-filter are by the emocnn authors, under CC BY 4.0 "
        "(https://creativecommons.org/licenses/by/4.0/). For any other network, see 'terms'. "
        "The built-in networks contain information from CREMA-D, which is made available under the "
        "Open Database License (https://opendatacommons.org/licenses/odbl/1-0/). Training data:",
        "\n".join(corpora),
        f"sound-credits.csv, as IDs at freesound.org: {sounds}",
        f"The encoder is from {encoder.repository}, Copyright (c) 2022 OpenAI, under "
        f"{encoder.licence} (https://spdx.org/licenses/{encoder.licence}.html). Modifications: "
        "only its first blocks are included, in ONNX, and their weights may be quantized.",
        f"The voice activity detector is Silero VAD: {vad_licence.read_text('utf-8')}",
    )
    return "\n\n".join(paragraphs)
