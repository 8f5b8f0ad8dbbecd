"""Speech emotion recognition: ``extract``, ``train``, ``evaluate`` and ``load(...).predict``."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from emocnn.api.evaluate import evaluate
    from emocnn.api.extract import Extraction, extract
    from emocnn.api.train import Training, train
    from emocnn.callbacks import Observer
    from emocnn.errors import (
        AudioError,
        CheckpointError,
        CorpusError,
        EmocnnError,
        InferenceError,
        NoSpeechError,
        UsageError,
    )
    from emocnn.evaluation.results import Evaluation
    from emocnn.explain.occlusion import Explanation
    from emocnn.inference.model import Model, load
    from emocnn.inference.results import Prediction, SpeakerSummary, summarise
    from emocnn.inference.stream import Stream
    from emocnn.reports.review import write_review
    from emocnn.reports.summary import write_summary

# Unless this is set before its import, onnxruntime stores a device ID and sends telemetry.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Otherwise huggingface_hub reports details of the environment with each download.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

__version__ = "0.3.0"
__all__ = [
    "AudioError",
    "CheckpointError",
    "CorpusError",
    "EmocnnError",
    "Evaluation",
    "Explanation",
    "Extraction",
    "InferenceError",
    "Model",
    "NoSpeechError",
    "Observer",
    "Prediction",
    "SpeakerSummary",
    "Stream",
    "Training",
    "UsageError",
    "evaluate",
    "extract",
    "load",
    "summarise",
    "train",
    "write_review",
    "write_summary",
]

# Exports are imported lazily, because only training needs torch, which takes seconds to import.
_MODULE_BY_NAME = {
    "evaluate": "api.evaluate",
    "Evaluation": "evaluation.results",
    "extract": "api.extract",
    "Extraction": "api.extract",
    "train": "api.train",
    "Training": "api.train",
    "load": "inference.model",
    "Model": "inference.model",
    "Prediction": "inference.results",
    "SpeakerSummary": "inference.results",
    "summarise": "inference.results",
    "Stream": "inference.stream",
    "Explanation": "explain.occlusion",
    "write_review": "reports.review",
    "write_summary": "reports.summary",
    "Observer": "callbacks",
    **{name: "errors" for name in __all__ if name.endswith("Error")},
}


def __getattr__(name: str) -> object:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'emocnn' has no attribute {name!r}")
    return getattr(import_module(f"emocnn.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
