"""Whether the reasons are the properties that a model depends on."""

from collections import Counter

import numpy as np
import pytest

import emocnn
from emocnn.explain.counterfactuals import find_reasons
from tests.explain.helpers import sample_emodb_files, synthesize_vowels
from tests.helpers import SAMPLE_RATE, read_audio, requires_corpora, synthesize_voice

TYPICAL_SIGNAL = synthesize_vowels()
ATYPICAL_SIGNAL = synthesize_vowels(pitch=250, melody=11, stress=13, pace=3.5)


def find_reasons_of_duration_model(signal, *, is_neutral):
    def compute_drop(signals):
        return 4 * np.log(len(signal) / len(signals[0]))

    return find_reasons([signal], compute_drop, is_neutral=is_neutral)


def test_duration_model_is_explained_by_pace_alone():
    (reason,) = find_reasons_of_duration_model(ATYPICAL_SIGNAL, is_neutral=False)
    assert (reason.name, reason.words) == ("pace", "The pace is slow")
    assert reason.effect == pytest.approx(4 * np.log(4.59 / 3.5), rel=0.25)


@pytest.mark.parametrize(
    ("pace", "is_neutral", "expected"),
    [
        (5, True, ["The pace is typical"]),
        (4.3, False, ["The pace is somewhat slow"]),
        (5, False, []),  # The model prefers slow speech, but this is faster than the median.
    ],
)
def test_absent_property_is_never_a_reason(pace, is_neutral, expected):
    reasons = find_reasons_of_duration_model(synthesize_vowels(pace=pace), is_neutral=is_neutral)
    assert [reason.words for reason in reasons] == expected


@pytest.mark.parametrize("is_neutral", [False, True])
@pytest.mark.parametrize("signal", [ATYPICAL_SIGNAL, TYPICAL_SIGNAL], ids=["atypical", "typical"])
def test_editing_artefacts_give_no_reasons(signal, is_neutral):
    def compute_drop(signals):
        return 3.0 * (not np.array_equal(signals[0], signal))

    assert find_reasons([signal], compute_drop, is_neutral=is_neutral) == []


@pytest.mark.parametrize(
    "signal", [np.random.default_rng(0).normal(0, 0.1, SAMPLE_RATE), np.zeros(1600)]
)
def test_unvoiced_signal_gives_no_reasons(signal):
    assert find_reasons([signal.astype(np.float32)], len, is_neutral=True) == []


@pytest.mark.parametrize("seed", range(100, 103))
@pytest.mark.parametrize(("label", "pitch"), [("low", 0.9), ("high", 1.45)])
def test_dcnn_trained_on_pitch_ranks_it_first(label, pitch, seed, get_toy_model):
    explanation = get_toy_model("dcnn").explain(synthesize_voice(pitch, seed), SAMPLE_RATE)
    assert explanation.prediction.label == label and explanation.prior_effect == 0
    assert explanation.reasons[0].words.replace("somewhat ", "") == f"The voice is {label}"


def test_cnn_trained_on_pitch_alone_ranks_it_first():
    # In the toy corpus, pitch is confounded with pace and sharpness, which a CNN would use.
    rng = np.random.default_rng(0)

    def synthesize_clip(pitch):
        other_properties = rng.uniform([3, 3, 3.5], [9, 12, 6.5])
        signal = synthesize_vowels(pitch * rng.uniform(0.9, 1.1), *other_properties, seconds=1.5)
        return signal + rng.normal(0, 1e-3, len(signal)).astype(np.float32)

    pitches = {"low": 100, "high": 230}
    labels = [*pitches] * 24
    model = emocnn.train(
        [synthesize_clip(pitches[label]) for label in labels],
        "model.safetensors",
        labels=labels,
        speakers=[index // 12 for index in range(48)],
        sample_rate=SAMPLE_RATE,
        arch="basic",
        plain=True,
        epochs=12,
        batch_size=8,
        jobs=1,
    ).model
    for label in labels[:4]:
        explanation = model.explain(synthesize_clip(pitches[label]), SAMPLE_RATE)
        assert explanation.prediction.label == label
        assert explanation.reasons[0].words == f"The voice is {label}"


@requires_corpora
@pytest.mark.parametrize(
    ("emotion_code", "label", "expected_states"),
    [
        ("W", "anger", {"sharp", "high", "lively", "varied", "fast"}),
        ("T", "sadness", {"soft", "low", "flat", "even", "slow"}),
    ],
)
@pytest.mark.slow
def test_top_reasons_match_the_arousal(emotion_code, label, expected_states, built_in_model):
    files = sample_emodb_files(emotion_code)
    explanations = [built_in_model.explain(file, prior="balanced") for file in files]
    top_reasons = [r for e in explanations if e.prediction.label == label for r in e.reasons[:1]]
    states = Counter(r.words.split()[-1] for r in top_reasons if r.effect > 0)
    assert sum(states[state] for state in expected_states) >= max(4, 0.7 * states.total()), states


def test_subsampled_long_speech_has_the_reasons_of_its_repeated_part(is09_model):
    signal = np.pad(read_audio(), SAMPLE_RATE // 2)
    single, repeated = (is09_model.explain(np.tile(signal, count), SAMPLE_RATE) for count in (1, 6))
    strongest = max(single.reasons, key=lambda reason: abs(reason.effect))
    effects = {reason.name: reason.effect for reason in repeated.reasons}
    assert effects[strongest.name] == pytest.approx(strongest.effect, rel=0.5)
