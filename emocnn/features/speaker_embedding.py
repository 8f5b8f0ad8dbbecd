"""A small speaker embedding of the telephone band, trained by models/speaker_embedding.py."""

from functools import cache
from typing import Any

import numpy as np

from emocnn.features.log_mel import compute_log_mel
from emocnn.utils.onnx_graph import open_session
from emocnn.utils.resources import get_built_in_directory
from emocnn.utils.tensors import Floats

GRAPH_PATH = get_built_in_directory() / "speaker-embedding.onnx"
MEL_BAND_COUNT = 80
TELEPHONE_BAND_COUNT = 62  # The bands below 4 kHz, which every recording has.
MIN_FRAMES = 16


def compute_telephone_mel(signal: Floats) -> Floats:
    """Return the (frames, 62) log-mel spectrogram of a 16 kHz ``signal``, with a hop of 10 ms."""
    return compute_log_mel(signal, MEL_BAND_COUNT)[:, :TELEPHONE_BAND_COUNT]


def embed_speaker(signal: Floats) -> Floats:
    """Return the embedding of a 16 kHz ``signal`` at any level.

    Its dimensions are uncorrelated, and have unit variance within one speaker.
    """
    mel = compute_telephone_mel(signal / (signal.std() + 1e-12))
    mel = np.resize(mel, (max(len(mel), MIN_FRAMES), TELEPHONE_BAND_COUNT))
    return np.asarray(_load_session().run(None, {"mel": mel[None]})[0][0])


@cache
def _load_session() -> Any:
    return open_session(GRAPH_PATH.read_bytes())
