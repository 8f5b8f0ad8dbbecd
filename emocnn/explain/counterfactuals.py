"""Counterfactual explanations: modify one prosodic property, and run the model again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from emocnn.explain.prosody import ProsodicProperty, ProsodyAnalysis, measure_clip_property
from emocnn.utils.tensors import Floats

MIN_EFFECT = 0.2  # In log-odds: at most five percentage points of probability.
# Too small to change the speaking style, but with all the artefacts of resynthesis.
_CONTROLS: list[tuple[ProsodicProperty, float]] = [("pitch", 1.02), ("pitch", 0.98), ("pace", 1.03)]
_RESYNTHESIZED_PROPERTIES = ("pitch", "melody", "pace")


class _Scale(NamedTuple):
    quartiles: tuple[float, float, float]
    max_factor: float
    unit: str
    subject: str
    adjectives: tuple[str, str]  # For a value below and above the median.


# The quartiles are those of read speech in Common Voice.
_SCALES: dict[ProsodicProperty, _Scale] = {
    "pitch": _Scale((113, 138, 192), 1.8, "Hz", "voice", ("low", "high")),
    "melody": _Scale((4.34, 5.93, 7.82), 2.5, "semitones", "intonation", ("flat", "lively")),
    "stress": _Scale((4.11, 6.0, 8.13), 2.5, "dB", "loudness", ("even", "varied")),
    "pace": _Scale((4.05, 4.59, 5.18), 1.5, "syllables a second", "pace", ("slow", "fast")),
    "sharpness": _Scale((0.0715, 0.112, 0.18), 5, "dB of treble", "voice", ("soft", "sharp")),
}


@dataclass(frozen=True)
class Reason:
    """The effect of one prosodic property on the label.

    Attributes:
        value: The measurement, in ``unit``.
        typical_range: The interquartile range of ordinary speech.
        effect: In log-odds; positive if the property supports the label.
    """

    name: ProsodicProperty
    words: str
    value: float
    typical_range: tuple[float, float]
    unit: str
    effect: float

    @property
    def figures(self) -> str:
        """The measurement and the typical range, as text."""
        decimals = int(self.name not in ("pitch", "sharpness"))
        value, low, high = (f"{x:z.{decimals}f}" for x in (self.value, *self.typical_range))
        return f"{value} {self.unit}; usually {low} to {high}"


def find_reasons(
    signals: Sequence[Floats], compute_drop: Callable[[list[Floats]], float], *, is_neutral: bool
) -> list[Reason]:
    """Return the properties with a significant effect, in descending order of effect.

    Args:
        signals: Chunks of the speech, at 16 kHz.
        compute_drop: Returns the drop in the label's log-odds when other signals replace them.
        is_neutral: Whether the label is neutral, which any typical value can support.
    """
    analyses = list(map(ProsodyAnalysis, signals))
    if not (measurable := [analysis for analysis in analyses if analysis.is_measurable]):
        return []

    def compute_edit_drop(name: ProsodicProperty, factor: float) -> float:
        edited = [a.scale_property(name, factor) if a.is_measurable else a.signal for a in analyses]
        return compute_drop(edited)

    noise = max(abs(compute_edit_drop(*control)) for control in _CONTROLS)
    atypical: list[Reason] = []
    typical: list[Reason] = []
    for name, scale in _SCALES.items():
        (low, median, high), value = scale.quartiles, measure_clip_property(measurable, name)
        is_typical, state = low <= value <= high, scale.adjectives[value > median]
        # An atypical value is scaled to the median, and a typical one across it.
        factor = (low / high if value > median else high / low) if is_typical else median / value
        factor = min(max(factor, 1 / scale.max_factor), scale.max_factor)
        drop, inverse_drop = compute_edit_drop(name, factor), compute_edit_drop(name, 1 / factor)
        words = f"The {scale.subject} is {'somewhat ' * is_typical}{state}"
        if is_typical and is_neutral:
            inverse_drop, drop = sorted([drop, inverse_drop])
            words = f"The {name if scale.subject == 'voice' else scale.subject} is typical"
        # Any drop that the inverse edit also causes is an artefact of editing.
        effect = drop - float(np.clip(inverse_drop, min(drop, 0), max(drop, 0)))
        if abs(effect) > MIN_EFFECT + noise * (name in _RESYNTHESIZED_PROPERTIES):
            values = np.array([value, low, high])
            value, low, high = (20 * np.log10(values) if name == "sharpness" else values).tolist()
            reason = Reason(name, words, value, (low, high), scale.unit, effect)
            (typical if is_typical else atypical).append(reason)
    # A typical value is weak evidence for an emotion, so it must outweigh the atypical ones.
    threshold = max([0, *(reason.effect for reason in atypical if not is_neutral)])
    reasons = atypical + [reason for reason in typical if reason.effect > threshold]
    return sorted(reasons, key=lambda reason: -reason.effect)
