"""An explanation's prior effect and moments, its plot and the ``explain`` command."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import emocnn
from emocnn.explain.occlusion import Moment, SegmentAttribution
from emocnn.reports.explanation_plot import plot_explanation
from tests.helpers import SAMPLE_PATH, SAMPLE_RATE, read_audio, run_cli, write_audio


@pytest.fixture(scope="module")
def is09_explanation(is09_model):
    return is09_model.explain(SAMPLE_PATH)


def test_silence_has_no_explanation(whisper_model):
    with pytest.raises(emocnn.NoSpeechError):
        whisper_model.explain(np.zeros(SAMPLE_RATE), SAMPLE_RATE)


def test_prior_effect_is_the_log_odds_difference_between_priors(whisper_model):
    explanation = whisper_model.explain(SAMPLE_PATH)
    everyday, balanced = (
        whisper_model.predict(SAMPLE_PATH, prior=p)[0] for p in (None, "balanced")
    )
    assert (explanation.prediction, explanation.balanced) == (everyday, balanced)
    probabilities = np.array([p.probabilities[everyday.label] for p in (everyday, balanced)])
    log_odds = np.log(probabilities / (1 - probabilities))
    assert explanation.prior_effect == pytest.approx(log_odds[0] - log_odds[1], abs=1e-3)
    assert whisper_model.explain(SAMPLE_PATH, prior="balanced").prior_effect == 0
    assert explanation.is_prior_relevant
    assert not replace(explanation, prior_effect=-0.004).is_prior_relevant


@pytest.mark.parametrize(("prior_effect", "verb"), [(0.4, "favours"), (-2, "disfavours")])
def test_prior_is_described_by_its_effect_on_the_label(is09_explanation, prior_effect, verb):
    prediction = replace(is09_explanation.prediction, label="anger")
    explanation = replace(is09_explanation, prediction=prediction, prior_effect=prior_effect)
    assert explanation.prior_description == f"The everyday prior {verb} anger"


def test_times_in_a_segment_are_those_of_its_recording(is09_model, is09_explanation):
    write_audio(Path("memo.wav"), np.pad(read_audio(), (40 * SAMPLE_RATE, 0)))
    Path("segment.csv").write_text("file,start,end\nmemo.wav,40,\n")
    actual, expected = (
        np.array([(segment.start, segment.end) for segment in explanation.segments])
        for explanation in (is09_model.explain("segment.csv"), is09_explanation)
    )
    assert actual == pytest.approx(expected + 40)


def test_adjacent_segments_merge_into_one_moment(is09_explanation):
    effects = {0: 0.5, 0.25: 0.75, 0.5: 0.125, 0.75: -1, 1: 0.5, 2: 1}
    starts = sorted(effects, key=effects.get, reverse=True)
    segments = [SegmentAttribution(t, t + 0.25, 0, range(0), effects[t]) for t in starts]
    expected = [Moment(0, 0.5, 1.25), Moment(2, 2.25, 1), Moment(1, 1.25, 0.5)]
    assert replace(is09_explanation, segments=segments).moments == expected


def test_plot_shows_the_reasons_or_their_absence(is09_explanation):
    plot_explanation(is09_explanation, path := Path("explanation.svg"), details=False)
    assert is09_explanation.reasons[0].words in path.read_text() and "MFCC" not in path.read_text()
    empty = replace(is09_explanation, reasons=[], prior_effect=0, segments=[])
    plot_explanation(empty, path, details=False)
    assert "nothing clear" in path.read_text()


def test_command_prints_reasons_first_and_factors_on_request(is09_explanation):
    shutil.copy(SAMPLE_PATH, "clip.wav")
    reasons, top_factor = is09_explanation.reasons, is09_explanation.factors[0]
    brief, detailed = (
        run_cli("explain", "clip.wav", "--model", "is09", *options).stdout
        for options in ([], ["--details"])
    )
    offsets = [detailed.index(text) for text in (reasons[0].words, "segments", top_factor.words)]
    assert offsets == sorted(offsets) and max(map(len, detailed.splitlines())) <= 80
    assert top_factor.words not in brief and all(reason.words in brief for reason in reasons)
    assert f"--prior balanced: {is09_explanation.balanced.label}" in brief


@pytest.mark.usefixtures("whisper_model")
def test_default_model_explains_without_heavy_libraries():
    environment = {"PYTHONPROFILEIMPORTTIME": "1", "LD_DEBUG": "files"}
    process = run_cli(
        "explain", SAMPLE_PATH, "--model", "default", "--device", "cpu", env=environment
    )
    assert "Towards it" in process.stdout and "emocnn.explain.prosody" in process.stderr
    assert not re.findall(r"SMILEapi| (?:torch|scipy|matplotlib)\n", process.stderr)
