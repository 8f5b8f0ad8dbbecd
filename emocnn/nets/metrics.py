"""Classification, calibration and regression metrics. Labels are class indices."""

import numpy as np

from emocnn.utils.tensors import Ints

_BIN_COUNT = 10


def divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    divisor: np.ndarray = np.where(denominator > 0, denominator, np.nan)
    quotient: np.ndarray = numerator / divisor
    return np.asarray(quotient)


def compute_nanmean(values: np.ndarray, axis: int = -1) -> np.ndarray:
    """Return ``np.nanmean``, without its warning for an all-NaN slice."""
    return divide_or_nan(np.nansum(values, axis), np.isfinite(values).sum(axis))


def compute_confusion_matrix(truth: Ints, predicted: Ints, class_count: int) -> Ints:
    """Return counts with a row for each true class and a column for each predicted class."""
    # Not scikit-learn's, whose import would delay every training run.
    counts = np.bincount(truth * class_count + predicted, minlength=class_count**2)
    return counts.reshape(class_count, class_count)


def compute_uar(confusion: np.ndarray) -> float:
    """Return the unweighted average recall (UAR) over the classes that occur."""
    return float(compute_nanmean(divide_or_nan(confusion.diagonal(), confusion.sum(axis=1))))


def compute_class_indicators(truth: Ints, predicted: Ints, class_count: int) -> np.ndarray:
    """Return (clips, classes, 3) flags: is a true positive, has the label, has the prediction."""
    has_label, has_prediction = (v[:, None] == np.arange(class_count) for v in (truth, predicted))
    return np.stack([has_label & has_prediction, has_label, has_prediction], axis=-1)


def compute_precision_recall_f1(counts: np.ndarray) -> np.ndarray:
    """Return a (3, ..., classes) array from summed ``compute_class_indicators``.

    Recall and F1 are NaN for a class without clips. Precision is 0 without predictions.
    """
    correct, support, predicted = np.moveaxis(counts, -1, 0)
    f1 = divide_or_nan(2 * correct, (support + predicted) * (support > 0))
    return np.array([correct / np.maximum(predicted, 1), divide_or_nan(correct, support), f1])


def compute_classification_metrics(counts: np.ndarray) -> np.ndarray:
    """Return the (..., 4) UAR, accuracy, macro F1 and weighted F1 of (..., classes, 3) counts."""
    (_, recall, f1), support = compute_precision_recall_f1(counts), counts[..., 1]
    weights = support / support.sum(axis=-1, keepdims=True)
    accuracy, weighted_f1 = counts[..., 0].sum(-1) / support.sum(-1), np.nansum(weights * f1, -1)
    return np.stack([compute_nanmean(recall), accuracy, compute_nanmean(f1), weighted_f1], axis=-1)


def compute_reliability_bins(
    confidence: np.ndarray, is_correct: np.ndarray
) -> list[tuple[float, float, int]]:
    """Return the mean confidence, accuracy and clip count of each non-empty confidence bin."""
    bins = np.minimum((confidence * _BIN_COUNT).astype(int), _BIN_COUNT - 1)
    masks = (bins == index for index in np.unique(bins))
    return [(float(confidence[m].mean()), float(is_correct[m].mean()), int(m.sum())) for m in masks]


def compute_calibration_error(confidence: np.ndarray, is_correct: np.ndarray) -> float:
    """Return the expected calibration error: the weighted mean |confidence - accuracy| of bins."""
    bins = compute_reliability_bins(confidence, is_correct)
    return sum(count * abs(mean - accuracy) for mean, accuracy, count in bins) / len(confidence)


def compute_ccc(truth: np.ndarray, predicted: np.ndarray) -> float:
    """Return Lin's concordance correlation coefficient (CCC), ignoring NaN in ``truth``.

    CCC = 2 cov(x, y) / (var(x) + var(y) + (mean(x) - mean(y))²)

    >>> round(compute_ccc(np.array([1, 2, 3]), np.array([2, 3, 4])), 4)
    0.5714
    """
    return float(np.nan_to_num(compute_ccc_from_sums(compute_ccc_terms(truth, predicted).sum(0))))


def compute_ccc_terms(truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Return the CCC's (clips, ..., 5) sufficient statistics, to be summed over any clips."""
    is_rated = np.isfinite(truth)
    origin = compute_nanmean(truth.astype(np.float64), axis=0)  # Avoids catastrophic cancellation.
    x, y = (np.where(is_rated, values - origin, 0) for values in (truth, predicted))
    return np.stack([is_rated, x, y, x * y, x**2 + y**2], axis=-1)


def compute_ccc_from_sums(sums: np.ndarray) -> np.ndarray:
    """Return the CCC of summed ``compute_ccc_terms``: NaN without ratings, 0 without variance."""
    _, x, y, products, squares = np.moveaxis(divide_or_nan(sums, sums[..., :1]), -1, 0)
    denominator = squares - 2 * x * y
    return np.asarray(2 * (products - x * y) / np.where(denominator > 1e-30, denominator, np.inf))


def compute_pearson(truth: np.ndarray, predicted: np.ndarray) -> float:
    """Return Pearson's r, or 0 if either argument is constant."""
    has_variance = np.ptp(truth) and np.ptp(predicted)
    return float(np.corrcoef(truth, predicted)[0, 1]) if has_variance else 0.0


def compute_kl_divergence(vote_fractions: np.ndarray, probabilities: np.ndarray) -> float:
    """Return the mean KL(vote_fractions || probabilities) of (clips, classes) arrays, in nats."""
    ratios = np.maximum(vote_fractions, 1e-12) / np.maximum(probabilities, 1e-12)
    return float((vote_fractions * np.log(ratios)).sum(axis=1).mean())


def compute_brier_score(vote_fractions: np.ndarray, probabilities: np.ndarray) -> float:
    """Return the Brier score against each single vote, averaged over votes and then clips."""
    return float(1 + (probabilities * (probabilities - 2 * vote_fractions)).sum(axis=1).mean())


def compute_leave_one_vote_out(votes: np.ndarray) -> tuple[np.ndarray, float]:
    """Predict each vote from the others, given (clips, classes) counts of 2 or more votes a clip.

    Return the confusion matrix of the other votes' majority (rows, with ties divided) against the
    held-out vote, and the Brier score of the other votes' fractions. Each clip has weight 1.
    """
    class_count, totals = votes.shape[1], votes.sum(axis=1, keepdims=True)
    confusion, brier_sum = np.zeros((class_count, class_count)), 0.0
    for index, vote in enumerate(np.eye(class_count)):
        weights, other_votes = votes[:, index] / totals[:, 0], votes - vote
        is_majority = other_votes == other_votes.max(axis=1, keepdims=True)
        confusion[:, index] = weights @ (is_majority / is_majority.sum(axis=1, keepdims=True))
        brier_sum += weights @ np.square(other_votes / (totals - 1) - vote).sum(axis=1)
    return confusion, float(brier_sum / len(votes))
