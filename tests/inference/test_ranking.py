"""``by``, ``top`` and ``threshold``."""

import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from emocnn import Prediction, UsageError
from emocnn.inference.ranking import Ranking, select_predictions

CLASSES = ("anger", "disgust", "neutral")


def make_prediction(anger, disgust=0.0, **fields):
    probabilities = dict(zip(CLASSES, (anger, disgust, 1 - anger - disgust), strict=True))
    return Prediction("a", "ok", max(probabilities, key=probabilities.get), probabilities, **fields)


@pytest.mark.parametrize("by", ["anger,disgust", " Angry , disgust,anger", ["anger", "disgust"]])
def test_by_sums_each_class_once(by):
    ranking = Ranking.from_names(by, CLASSES, False)
    assert (ranking.name, ranking.get_value(make_prediction(0.25, 0.5))) == (
        "anger + disgust",
        0.75,
    )


def test_by_accepts_a_class_name_with_a_comma():
    assert Ranking.from_names("hot, angry", ["hot, angry", "calm"], False).name == "hot, angry"


@pytest.mark.parametrize("by", ["", "anger,", "anger,awe", []])
def test_invalid_by_lists_the_classes(by):
    with pytest.raises(UsageError, match="anger, disgust, neutral"):
        Ranking.from_names(by, CLASSES, False)


@given(
    st.lists(st.tuples(st.floats(0, 0.5), st.floats(0, 0.5)), max_size=12),
    st.none() | st.integers(1, 5),
    st.floats(0, 1),
)
def test_selection_matches_filtering_and_sorting(pairs, top, threshold):
    error, silence = Prediction("b", "error"), Prediction("c", "no_speech")
    predictions = [silence, *(make_prediction(*pair) for pair in pairs), error]
    expected = [pair for pair in pairs if sum(pair) >= threshold]
    expected = sorted(expected, key=sum, reverse=True)[:top] if top else expected
    ranking = Ranking.from_names("anger,disgust", CLASSES, False)
    selected = list(select_predictions(predictions, ranking, top, threshold))
    assert selected == [*(make_prediction(*pair) for pair in expected), error]


def test_long_recording_ranks_by_its_highest_utterance():
    outburst = make_prediction(0.1, utterances=[make_prediction(0.0), make_prediction(0.9)])
    steady = make_prediction(0.3, utterances=[make_prediction(0.3)] * 2)
    ranking = Ranking.from_names("anger", CLASSES, False)
    assert list(select_predictions([steady, outburst], ranking, 2)) == [outburst, steady]
    assert list(select_predictions([steady, outburst], ranking, None, 0.5)) == [outburst]


def test_only_a_rating_has_a_threshold_outside_the_unit_interval():
    with pytest.raises(UsageError, match="from 0 to 1, not 50"):
        select_predictions([], Ranking("anger", ("anger",)), None, 50)
    rated = [Prediction("a", "ok", ratings={"arousal": value}) for value in (2.0, 4.0)]
    ranking = Ranking.from_names(None, ["arousal"], True)
    assert list(select_predictions(rated, ranking, None, 3)) == rated[1:]


def test_ranking_stores_only_the_top_predictions():
    predictions = (Prediction("a", "ok", "x", {"x": i % 9973 / 1e4}) for i in range(30_000))
    tracemalloc.start()
    top = list(select_predictions(predictions, Ranking("x", ("x",)), 3))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [result.outputs["x"] for result in top] == [0.9972] * 3 and peak_bytes < 50_000
