"""The registry of feature sets."""

from collections.abc import Callable

from emocnn.audio import SAMPLE_RATE
from emocnn.config import RuntimeConfig
from emocnn.errors import UsageError
from emocnn.features.base import FeatureSet
from emocnn.features.opensmile import Is09FeatureSet, OpenSmileFeatureSet
from emocnn.features.transformers import HF_PREFIX, TransformersFeatureSet
from emocnn.features.whisper import WhisperFeatureSet
from emocnn.features.whisper_weights import WHISPER_VARIANTS

# Each factory takes the name, the runtime config and the sample rate.
FEATURE_SETS: dict[str, Callable[[str, RuntimeConfig, int], FeatureSet]] = {
    "is09": Is09FeatureSet,
    "egemaps": OpenSmileFeatureSet,
    "compare": OpenSmileFeatureSet,
    **dict.fromkeys(WHISPER_VARIANTS, lambda name, runtime, _: WhisperFeatureSet(name, runtime)),
    "hf:NAME": lambda name, runtime, _: TransformersFeatureSet(name, runtime),
}
_DOCUMENTED_NAMES = ", ".join(FEATURE_SETS)  # Checkpoint migrations register legacy sets later.


def open_feature_set(
    name: str, runtime: RuntimeConfig | None = None, sample_rate: int = SAMPLE_RATE
) -> FeatureSet:
    """Return the feature set ``name``. Only openSMILE's sets use ``sample_rate``."""
    key = "hf:NAME" if name.startswith(HF_PREFIX) else name
    if key not in FEATURE_SETS:
        raise UsageError(f"unknown feature set {name!r}; choose from {_DOCUMENTED_NAMES}")
    return FEATURE_SETS[key](name, runtime or RuntimeConfig(), sample_rate)
