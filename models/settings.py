"""The hyperparameters of each built-in model."""

from collections.abc import Mapping
from dataclasses import dataclass

from emocnn.checkpoint.migrations import NON_COMMERCIAL_TERMS
from models.data import ACTED, COMMERCIAL_ACTED
from models.discriminant import DiscriminantSettings

COMMERCIAL_TERMS = (
    "CC BY 4.0: commercial use is allowed, with credit to emocnn and to the training data in its "
    "model card. Contains information from CREMA-D, which is made available under the Open "
    "Database License (ODbL) 1.0. BanglaSER's CC BY 4.0 is known only from third parties"
)


@dataclass(frozen=True)
class ModelSettings:
    """
    Attributes:
        summary: The pooling that the probe reads.
        step_count: Of the optimizer. More steps overfit the actors.
        ordinary_fraction: The ratio of ordinary to acted speech in a batch.
        variation_scale: How much of ordinary speech's variation is added to an actor's frames.
        transfer_fraction: Of acted clips, whose emotion offset is added to ordinary speech instead.
        max_domain_shift: How much of the offset from acted neutral to ordinary speech may be added.
        noise_std: The deviation of a random offset on each scaled input.
        enrollment_probe: The probe for ``--baseline``.
        everyday_logits: What the everyday prior adds to these classes' logits, before calibration.
        corpora: The acted corpora that it is trained on.
        max_clips: If given, it is trained on one chunk from at most this many clips of each corpus.
        teacher: The built-in model whose probabilities make up half of the targets.
    """

    features: str
    licence: str
    probe: DiscriminantSettings
    enrollment_probe: DiscriminantSettings
    everyday_logits: Mapping[str, float]
    corpora: tuple[str, ...] = COMMERCIAL_ACTED
    max_clips: int | None = None
    teacher: str | None = None
    summary: str = "means"
    step_count: int = 1000
    ordinary_fraction: float = 0.15
    variation_scale: float = 0.7
    transfer_fraction: float = 0.35
    max_domain_shift: float = 1.0
    noise_std: float = 0.3


MODELS = {
    "whisper": ModelSettings(
        "whisper-base",
        COMMERCIAL_TERMS,
        DiscriminantSettings(ridge=0.4, ordinary_weight=0.5, speaker_weight=0.5, neutral_bias=2.4),
        DiscriminantSettings(1, 0.3, speaker_weight=0.1, logit_scale=1.5, neutral_bias=2.4),
        everyday_logits={"anger": 0.5, "disgust": -0.5, "fear": -0.5, "neutral": 3.5},
    ),
    "large": ModelSettings(
        "whisper-large",
        COMMERCIAL_TERMS,
        DiscriminantSettings(ridge=4, ordinary_weight=0.3, speaker_weight=0.5, neutral_bias=4.2),
        DiscriminantSettings(4, 0.3, speaker_weight=0.1, logit_scale=1.5, neutral_bias=4.2),
        everyday_logits={"anger": 1.5, "disgust": -1.5, "fear": -1.5, "neutral": 4.9},
        max_clips=1500,
        step_count=800,
    ),
    "is09": ModelSettings(
        "is09",
        NON_COMMERCIAL_TERMS,
        DiscriminantSettings(ridge=1, ordinary_weight=1, logit_scale=1.5, neutral_bias=1.4),
        DiscriminantSettings(1, 0.3, speaker_weight=0.1, logit_scale=1.5, neutral_bias=0.8),
        everyday_logits={"neutral": 2.5},
        corpora=ACTED,
        teacher="whisper",
        summary="prosody filters",
        step_count=1500,
        transfer_fraction=0,
        max_domain_shift=0,
        noise_std=0.1,
    ),
}
