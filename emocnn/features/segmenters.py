"""Selects the segmenter of a channel, and loads the models that separate its speakers."""

import hashlib
import threading
import time
from functools import partial
from typing import Any

import numpy as np

from emocnn.audio.diarization import Diarizer
from emocnn.audio.segmentation import Segmenter
from emocnn.audio.speaker_changes import SpeakerChangeSegmenter, SpeakerModels
from emocnn.callbacks import NULL_OBSERVER
from emocnn.errors import EncoderUnavailableError
from emocnn.features.cache import get_cache_directory, read_cache_file, write_cache_file
from emocnn.features.huggingface import fetch_file
from emocnn.features.speaker_embedding import embed_speaker
from emocnn.utils.onnx_graph import open_session, quantize_lstm_layers
from emocnn.utils.tensors import Floats, Ints

_REPOSITORY, _FILE_NAME = "onnx-community/pyannote-segmentation-3.0", "onnx/model.onnx"
_REVISION = "733a93b6473d019a773298e08cefa686894b1854"
_REMEDY = "connect to huggingface.co once"
_RETRY_SECONDS = 600
_FILE_LOOKAHEAD_SECONDS, _LIVE_LOOKAHEAD_SECONDS = 120, 15


class _ModelLoader:
    """Loads the models once. A failure is also cached, since it takes seconds to detect."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._models: SpeakerModels | None = None
        self._error_message, self._retry_time = "", -np.inf

    def load_models(self) -> SpeakerModels:
        with self._lock:
            if self._models is None and time.monotonic() >= self._retry_time:
                try:
                    classify_frames = partial(_classify_frames, _open_segmentation_model())
                    self._models = SpeakerModels(classify_frames, embed_speaker)
                except EncoderUnavailableError as error:
                    self._error_message = str(error)
                    self._retry_time = time.monotonic() + _RETRY_SECONDS
        if self._models is None:
            raise EncoderUnavailableError(f"--diarize needs a model: {self._error_message}")
        return self._models


_loader = _ModelLoader()


def load_speaker_models() -> SpeakerModels:
    """Return the models, or raise ``EncoderUnavailableError`` if the download fails."""
    return _loader.load_models()


def create_segmenter(*, diarize: bool, has_one_speaker: bool, is_live: bool) -> Segmenter:
    """Return the segmenter of one 16 kHz channel.

    Args:
        diarize: Label two speakers. Otherwise utterances only end where the speaker changes.
        has_one_speaker: The channel is known to have one speaker, so it is cut only at pauses.
        is_live: Use a short lookahead for the speaker labels.

    Raises:
        EncoderUnavailableError: ``diarize`` is set, and its model cannot be downloaded.
    """
    if has_one_speaker:
        return Segmenter()
    if diarize:
        lookahead_seconds = _LIVE_LOOKAHEAD_SECONDS if is_live else _FILE_LOOKAHEAD_SECONDS
        return Diarizer(load_speaker_models(), lookahead_seconds)
    try:
        return SpeakerChangeSegmenter(load_speaker_models())
    except EncoderUnavailableError as error:
        segmenter = Segmenter()
        segmenter.warning = f"speakers are mixed, since utterances end only at pauses; {error}"
        return segmenter


def _open_segmentation_model() -> Any:
    path = fetch_file(_REPOSITORY, _FILE_NAME, _REVISION, NULL_OBSERVER, _REMEDY)
    if path is None:
        raise EncoderUnavailableError(f"{_REPOSITORY} has no {_FILE_NAME}")
    try:
        return open_session(_load_quantized_graph(path.read_bytes()))
    except Exception as error:  # onnxruntime's exceptions have no common base class.
        raise EncoderUnavailableError(f"{path} is corrupt; delete {path.resolve()}") from error


def _load_quantized_graph(published_graph: bytes) -> bytes:
    """The LSTM layers take most of the model's time, which int8 shortens by 40%."""
    name = f"pyannote-segmentation-{hashlib.sha256(published_graph).hexdigest()[:16]}.graph"
    if not (graph := read_cache_file(path := get_cache_directory() / "encoders" / name)):
        write_cache_file(path, graph := quantize_lstm_layers(published_graph))
    return graph


def _classify_frames(session: Any, signal: Floats) -> Ints:
    # The model normalizes its input too, but with an epsilon that exceeds quiet audio's variance.
    inputs = {"input_values": (signal / (signal.std() + 1e-12))[None, None]}
    return np.asarray(session.run(None, inputs)[0][0].argmax(axis=1))
