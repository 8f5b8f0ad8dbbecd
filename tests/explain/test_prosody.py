"""Measurement and modification of prosodic properties."""

from typing import get_args

import numpy as np
import pytest
from scipy.signal import welch

from benchmarks.prosody_quartiles import measure_prosody
from emocnn.explain.prosody import ProsodicProperty, ProsodyAnalysis
from tests.explain.helpers import sample_emodb_files, synthesize_vowels
from tests.helpers import SAMPLE_RATE, read_audio, requires_corpora

PROPERTIES = get_args(ProsodicProperty)


@pytest.mark.parametrize(
    "expected",
    [
        {"pitch": 85, "melody": 3, "stress": 5, "pace": 3},
        {"pitch": 140, "melody": 6, "stress": 8, "pace": 5},
        {"pitch": 320, "melody": 10, "stress": 14, "pace": 6},
    ],
)
def test_measurements_match_the_synthesis_parameters(expected):
    analysis = ProsodyAnalysis(synthesize_vowels(**expected))
    for name, tolerance in (("pitch", 0.03), ("melody", 0.1), ("stress", 0.25), ("pace", 0.1)):
        assert analysis.measure_property(name) == pytest.approx(expected[name], rel=tolerance), name


@pytest.mark.parametrize("factor", [0.7, 1.4])
@pytest.mark.parametrize("name", PROPERTIES)
def test_scaling_changes_only_the_requested_property(name, factor):
    before = ProsodyAnalysis(synthesize_vowels())
    after = ProsodyAnalysis(before.scale_property(name, factor))
    for measured in PROPERTIES:
        expected = before.measure_property(measured) * (factor if measured == name else 1)
        assert after.measure_property(measured) == pytest.approx(expected, rel=0.15), measured
    assert after.signal.std() == pytest.approx(before.signal.std(), rel=0.01)


@pytest.mark.parametrize("factor", [0.7, 1.4])
def test_scaling_is_visible_in_spectrum_and_duration(factor):
    def compute_spectrum(signal):
        return welch(signal, SAMPLE_RATE, nperseg=SAMPLE_RATE)[1]  # 1 Hz per bin.

    def find_fundamental(signal):
        power = compute_spectrum(signal)
        return np.flatnonzero(power > power.max() / 100)[0] + 1

    monotone = ProsodyAnalysis(synthesize_vowels(pitch=150, melody=0))
    shifted, stretched, filtered = (
        monotone.scale_property(name, factor) for name in ("pitch", "pace", "sharpness")
    )
    assert find_fundamental(shifted) == pytest.approx(150 * factor, rel=0.05)
    assert find_fundamental(stretched) == pytest.approx(150, rel=0.05)
    assert (len(shifted), len(stretched)) == (3 * SAMPLE_RATE, round(3 * SAMPLE_RATE / factor))
    gains = compute_spectrum(filtered) / compute_spectrum(monotone.signal)
    assert gains[2400] / gains[450] == pytest.approx(factor**2, rel=0.02)


@requires_corpora
def test_pace_correlates_with_the_syllable_rate_of_known_sentences():
    syllable_counts = {"a01": 8, "a02": 9, "a04": 11, "a05": 18, "a07": 10}
    syllable_counts |= {"b01": 14, "b02": 19, "b03": 24, "b09": 16, "b10": 14}
    files = [file for code in "WTNF" for file in sample_emodb_files(code, 12)]
    expected = [syllable_counts[f.name[2:5]] * SAMPLE_RATE / len(read_audio(f)) for f in files]
    assert np.corrcoef(expected, measure_prosody(files)["pace"])[0, 1] > 0.6
