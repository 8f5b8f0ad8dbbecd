"""The template environment and audio encoding of the self-contained HTML reports."""

import base64
import io

import numpy as np
import soundfile
from jinja2 import Environment, PackageLoader, StrictUndefined

from emocnn.audio import SAMPLE_RATE
from emocnn.utils.tensors import Floats


def create_template_environment() -> Environment:
    """Return an autoescaping environment for ``reports/templates``, with a ``base64`` filter."""
    environment = Environment(
        loader=PackageLoader("emocnn.reports"), autoescape=True, undefined=StrictUndefined
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    return environment


def encode_mp3(signal: Floats) -> bytes:
    """Peak-normalize a 16 kHz ``signal`` and encode it at 32 kbit/s."""
    buffer = io.BytesIO()
    normalized = 0.8 * signal / (np.abs(signal).max() or 1)
    # Browsers need a constant bit rate to seek and to compute the duration.
    settings = {"compression_level": 0.84, "bitrate_mode": "CONSTANT"}
    soundfile.write(buffer, normalized, SAMPLE_RATE, format="MP3", **settings)
    return buffer.getvalue()
