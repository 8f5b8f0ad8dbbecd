"""Exceptions for errors that the user can fix. Each message is one line."""

from typing import Literal

Status = Literal["ok", "no_speech", "error"]


class EmocnnError(Exception):
    """The base class of emocnn's exceptions."""


class UsageError(EmocnnError):
    """An argument is invalid: an unknown name, a missing path, or conflicting options."""


class AudioError(EmocnnError):
    """One clip cannot be processed. A batch continues with the other clips."""

    status: Status = "error"


class NoSpeechError(AudioError):
    """A clip was decoded, but contains no speech."""

    status: Status = "no_speech"

    def __init__(self, message: str = "no speech found") -> None:
        super().__init__(message)


class CorpusError(EmocnnError):
    """Labels, speakers, folds or a feature file are invalid."""


class CheckpointError(EmocnnError):
    """A model file is corrupt, in an unsupported format, or has a missing dependency."""


class EncoderUnavailableError(CheckpointError):
    """A pretrained encoder is not cached, and its download failed."""


class OfflineError(EncoderUnavailableError):
    """An encoder is not cached, and the network is unreachable or ``HF_HUB_OFFLINE`` is set."""


class InferenceError(EmocnnError):
    """The encoder or the network failed for a cause other than its input, which ends the run."""


class DeviceMemoryError(InferenceError, MemoryError):
    """The GPU is out of memory, even at the smallest batch size."""

    def __init__(
        self, message: str = "the GPU is out of memory; free GPU memory, or use --device cpu"
    ) -> None:
        super().__init__(message)


class WorkerError(EmocnnError):
    """A worker process terminated abnormally."""


def to_audio_error(error: Exception) -> AudioError:
    """Convert an exception from one clip to an ``AudioError``; re-raise it if it affects all."""
    if isinstance(error, AudioError):
        return error
    if isinstance(error, EmocnnError):
        raise error
    if isinstance(error, MemoryError):
        return AudioError("there is not enough memory for this clip")
    cause = " ".join(str(error).split()) or type(error).__name__
    return AudioError(f"the clip cannot be analysed: {cause}")
