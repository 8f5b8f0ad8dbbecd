"""Metrics and their bootstrap intervals, against independent implementations."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

from emocnn.data.types import Clip
from emocnn.evaluation.results import SystemOutputs
from emocnn.evaluation.scoring import create_scorer
from emocnn.nets.metrics import compute_calibration_error, compute_ccc, compute_leave_one_vote_out


def create_clip(file="a.wav", **fields):
    return Clip.from_file(file, **fields)


def compute_metrics(clips, names, **outputs_by_system):
    systems = [
        SystemOutputs(name=name, architecture=name, by_seed=[outputs])
        for name, outputs in outputs_by_system.items()
    ]
    return [system.scores for system in create_scorer(clips, names).score_systems(systems)]


def compute_reference_ccc(x, y):
    """Return Pearson's r times Lin's bias correction factor."""
    scale, shift = x.std() / y.std(), (x.mean() - y.mean()) / np.sqrt(x.std() * y.std())
    return stats.pearsonr(x, y).statistic * 2 / (scale + 1 / scale + shift**2)


def compute_reference_interval(statistic, *sample_sizes):
    samples, rng = [np.arange(size) for size in sample_sizes], np.random.default_rng(1)
    options = {"method": "percentile", "n_resamples": 1500, "vectorized": False}
    result = stats.bootstrap(samples, statistic, random_state=rng, **options)
    return tuple(result.confidence_interval)


def test_classification_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    truth, predicted = rng.integers(3, size=200), rng.integers(4, size=200)
    clips = [create_clip(label="abcd"[y], speaker=f"s{i % 9}") for i, y in enumerate(truth)]
    (actual,) = compute_metrics(clips, "abcd", net=np.eye(4)[predicted])
    options = {"labels": [0, 1, 2], "average": "macro"}
    assert actual.uar == pytest.approx(metrics.recall_score(truth, predicted, **options))
    assert actual.macro_f1 == pytest.approx(metrics.f1_score(truth, predicted, **options))
    assert actual.accuracy == pytest.approx(metrics.accuracy_score(truth, predicted))
    assert actual.confusion == metrics.confusion_matrix(truth, predicted).tolist()
    assert actual.by_speaker["s0"].accuracy == pytest.approx((truth == predicted)[::9].mean())


def test_bootstrap_resamples_speakers_or_recordings_instead_of_clips():
    truth = np.arange(1000) % 2
    predicted = np.eye(2)[np.where(np.arange(1000) < 500, truth, 1 - truth)]
    expected = stats.binom.ppf([0.025, 0.975], 10, 0.5) / 10
    by_speaker = [create_clip(label="ab"[y], speaker=f"s{i // 100}") for i, y in enumerate(truth)]
    by_file = [create_clip(f"{i // 100}.wav", label="ab"[y], start=i) for i, y in enumerate(truth)]
    mixed = by_speaker[:900] + by_file[900:]  # Unknown speakers do not affect the known ones.
    for clips in (by_speaker, by_file, mixed):
        (actual,) = compute_metrics(clips, "ab", net=predicted)
        assert actual.uar_interval == pytest.approx(expected)


def test_difference_between_systems_is_paired():
    """The UAR varies widely between speakers, but one system leads by 0.1 on each."""
    truth, rank, speakers = np.arange(800) % 2, np.arange(800) % 100 // 2, np.arange(800) // 100
    clips = [create_clip(label="ab"[y], speaker=f"s{i // 100}") for i, y in enumerate(truth)]
    svm, net = (np.eye(2)[np.where(rank < 5 * speakers + n, truth, 1 - truth)] for n in (5, 10))
    better, worse = compute_metrics(clips, "ab", net=net, svm=svm)
    assert np.ptp(better.uar_interval) > 0.25
    assert better.over_svm == better.over["svm"] == pytest.approx((0.1, 0.1, 0.1))
    assert worse.over["net"] == pytest.approx((-0.1, -0.1, -0.1)) and worse.over_svm is None


def test_corpora_have_equal_weight_in_the_uar_and_its_interval():
    rng = np.random.default_rng(0)
    truth, speakers = np.arange(1000) % 2, np.arange(1000) // 20
    is_small = speakers < 10
    draws, speaker_effects = rng.random(1000), rng.normal(0, 0.1, 50)
    is_correct = draws < np.where(is_small, 0.4, 0.8) + speaker_effects[speakers]
    clips = [
        create_clip(label="ab"[label], speaker=f"s{speaker}", fold=corpus, corpus=corpus)
        for label, speaker, corpus in zip(truth, speakers, map(str, is_small), strict=True)
    ]
    (actual,) = compute_metrics(clips, "ab", net=np.eye(2)[np.where(is_correct, truth, 1 - truth)])
    expected_uar = (is_correct[is_small].mean() + is_correct[~is_small].mean()) / 2
    assert actual.uar == pytest.approx(expected_uar)
    recalls = is_correct.reshape(50, 20).mean(axis=1)
    expected = compute_reference_interval(
        lambda small, large: (recalls[small].mean() + recalls[10 + large].mean()) / 2, 10, 40
    )
    assert actual.uar_interval == pytest.approx(expected, abs=0.01)


def test_calibration_error_of_two_bins():
    confidence, is_correct = np.array([0.95, 0.95, 0.55, 0.55]), np.array([1, 1, 1, 0])
    assert compute_calibration_error(confidence, is_correct) == pytest.approx(0.05)


@given(st.integers(0, 1000), st.sampled_from([1e-4, 1, 1e4]), st.sampled_from([0, 1e5]))
def test_ccc_matches_the_reference_at_any_scale_and_offset(seed, scale, offset):
    truth, noise = np.random.default_rng(seed).normal(size=(2, 30))
    predicted = 0.6 * truth + noise + 0.3
    actual = compute_ccc(scale * (truth + offset), scale * (predicted + offset))
    assert actual == pytest.approx(compute_reference_ccc(truth, predicted), abs=1e-6)


def test_regression_metrics_ignore_missing_ratings():
    rng = np.random.default_rng(0)
    truth = rng.normal(3, 1, (300, 2))
    predicted = 0.7 * truth + rng.normal(0.5, 0.5, (300, 2))
    clips = [
        create_clip(speaker=f"s{i // 10}", ratings={"a": a, "v": v} if i % 3 else {"a": a})
        for i, (a, v) in enumerate(truth)
    ]
    actual, constant = compute_metrics(clips, "av", net=predicted, svm=np.full((300, 2), 3.0))
    for column, (name, rows) in enumerate({"a": slice(None), "v": np.arange(300) % 3 > 0}.items()):
        target, pair = actual.by_target[name], (truth[rows, column], predicted[rows, column])
        assert target.clips == len(pair[0])
        assert target.ccc == pytest.approx(compute_reference_ccc(*pair))
        assert target.pearson == pytest.approx(stats.pearsonr(*pair).statistic)
        assert target.mean_error == pytest.approx(metrics.mean_absolute_error(*pair))
        assert target.over_svm == pytest.approx((target.ccc, *target.ccc_interval))
    assert actual.ccc == pytest.approx(np.mean([t.ccc for t in actual.by_target.values()]))
    assert constant.ccc == pytest.approx(0) and constant.by_target["a"].pearson == 0
    x, y = (values[:, 0].reshape(30, 10) for values in (truth, predicted))
    expected = compute_reference_interval(
        lambda speakers: compute_reference_ccc(x[speakers].ravel(), y[speakers].ravel()), 30
    )
    assert actual.by_target["a"].ccc_interval == pytest.approx(expected, abs=0.01)


def test_vote_metrics_equal_the_mean_over_individual_votes():
    rng = np.random.default_rng(0)
    votes, probabilities = rng.multinomial(7, [0.5, 0.3, 0.2], 40), rng.dirichlet([1, 1, 1], 40)
    clips = [
        create_clip(f"{i}.wav", label="abc"[row.argmax()], votes=dict(zip("abc", row, strict=True)))
        for i, row in enumerate(votes)
    ]
    actual = compute_metrics(clips, "abc", net=probabilities)[0].votes
    labels = np.repeat(np.tile([0, 1, 2], 40), votes.ravel())
    repeated = np.repeat(probabilities, 7, axis=0)
    assert actual.matched == pytest.approx(metrics.accuracy_score(labels, repeated.argmax(axis=1)))
    assert actual.brier == pytest.approx(np.square(repeated - np.eye(3)[labels]).sum(axis=1).mean())
    assert actual.divergence == pytest.approx(stats.entropy(votes, probabilities, axis=1).mean())


@given(st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=6), min_size=1, max_size=6))
def test_leave_one_vote_out_matches_an_explicit_loop(votes_by_clip):
    expected_confusion, expected_brier = np.zeros((3, 3)), 0
    for votes in votes_by_clip:
        for index, vote in enumerate(votes):
            others = Counter(votes[:index] + votes[index + 1 :])
            modes = [label for label, count in others.items() if count == max(others.values())]
            expected_confusion[modes, vote] += 1 / len(modes) / len(votes)
            errors = [others[label] / others.total() - (label == vote) for label in range(3)]
            expected_brier += np.square(errors).sum() / len(votes) / len(votes_by_clip)
    counts = np.array([np.bincount(votes, minlength=3) for votes in votes_by_clip])
    confusion, brier = compute_leave_one_vote_out(counts)
    assert np.allclose(confusion, expected_confusion) and brier == pytest.approx(expected_brier)


def test_rater_agreement_needs_vote_counts_instead_of_fractions():
    def compute_agreement(votes):
        return create_scorer([create_clip(label="a", votes=votes)], "ab").compute_rater_agreement()

    assert compute_agreement({"a": 0.75, "b": 0.25}) is None
    assert compute_agreement({"a": 3, "b": 1}).matched == 0.75
