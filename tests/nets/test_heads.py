"""Class balancing, calibration, activation and serialization of the output heads."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from emocnn.data.types import Clip
from emocnn.errors import CorpusError, UsageError
from emocnn.nets.heads import (
    ClassificationHead,
    RegressionHead,
    VoteHead,
    create_head,
    restore_head,
)

CLASSIFICATION = ClassificationHead(("anger", "neutral", "sadness"), "everyday", (0.0, 1.0, 0.0))
REGRESSION = RegressionHead(("arousal", "valence"), (3.0, 5.0), (2.0, 0.5), neutral_logits=(0, 0))


@given(st.lists(st.tuples(*[st.integers(1, 9)] * 3), min_size=1, max_size=30))
def test_each_majority_label_has_equal_total_weight(vote_counts):
    fractions = np.array(vote_counts, np.float32) / np.sum(vote_counts, axis=1, keepdims=True)
    weights = VoteHead(("a", "b", "c")).balance_weights(fractions, np.ones(len(fractions)))
    labels = fractions.argmax(axis=1)
    np.testing.assert_allclose(np.bincount(labels, weights)[labels], 1)


def test_calibration_recovers_a_known_temperature():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (5000, 4))
    targets = np.eye(4)[(logits + rng.gumbel(size=logits.shape)).argmax(axis=1)]
    temperature, _ = ClassificationHead(tuple("abcd")).fit_temperature(3 * logits, targets)
    assert temperature == pytest.approx(3, rel=0.08)


def test_activation_is_restricted_to_the_selected_columns():
    columns = CLASSIFICATION.find_columns(["sad", "angry"])
    np.testing.assert_allclose(CLASSIFICATION.activate(np.log([1, 9, 3]), columns), [0.75, 0.25])
    assert CLASSIFICATION.find_columns(["anger", "fear"]) is None
    assert REGRESSION.activate(np.array([1, 2]), REGRESSION.find_columns(["valence"])) == [6]


@pytest.mark.parametrize("head", [CLASSIFICATION, VoteHead(("a", "b")), REGRESSION])
def test_settings_round_trip_through_json(head):
    assert restore_head(json.loads(json.dumps(head.to_settings()))) == head


def test_regression_head_rejects_a_prior():
    with pytest.raises(UsageError, match="--prior needs a classification model"):
        REGRESSION.get_prior_offsets("everyday")


def test_constant_rating_is_rejected():
    with pytest.raises(CorpusError, match="two values of arousal"):
        create_head([Clip.from_file("a.wav", ratings={"arousal": 1})] * 2)
