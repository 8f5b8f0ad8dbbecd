"""Clusters subsegments into one or two speakers, with a hidden Markov model (HMM)."""

from collections.abc import Sequence

import numpy as np

from emocnn.audio.speaker_changes import Boundary, Subsegment
from emocnn.utils.tensors import Mask

_CHANGE_PROBABILITIES: dict[Boundary, float] = {
    "utterance": 0.5,
    "change": 0.8,
    "pause": 0.3,
    "speech": 0.05,
}
_INITIALIZATION_COUNT, _ITERATION_COUNT = 4, 8
_LIKELIHOOD_SCALE = 0.6  # Below 1, because consecutive embeddings are correlated.
_PRIOR_SECONDS = 2.0  # Shrinks a speaker's mean towards that of the recording.
_SUFFICIENT_SECONDS = 10
# A logistic regression of one or two speakers, fitted on the dev sets of benchmarks/diarization.py.
_SPLIT_WEIGHTS, _SPLIT_BIAS = (2.58, 1.42, 5.64), -13.96


def cluster_speakers(subsegments: Sequence[Subsegment], prior_logit: float = 0) -> Mask:
    """Return the cluster of each of the chronological ``subsegments``.

    All are False for one speaker. ``prior_logit`` is added to the log-odds of two speakers.
    """
    labels, features = fit_two_clusters(subsegments)
    is_split = features is not None and features @ _SPLIT_WEIGHTS + _SPLIT_BIAS + prior_logit > 0
    return labels & is_split


def fit_two_clusters(subsegments: Sequence[Subsegment]) -> tuple[Mask, np.ndarray | None]:
    """Return the labels, and the evidence of two speakers, which is None if a cluster is empty."""
    seconds = np.array([subsegment.speech_seconds for subsegment in subsegments])
    embeddings = np.array([subsegment.embedding for subsegment in subsegments], np.float64)
    embeddings -= np.average(embeddings, 0, seconds)
    boundaries = [subsegment.boundary for subsegment in subsegments]
    labels = _fit_labels(embeddings, seconds, boundaries)
    if labels.all() or not labels.any():
        return labels, None
    return labels, _compute_split_features(embeddings, seconds, boundaries, labels)


def _fit_labels(
    embeddings: np.ndarray, seconds: np.ndarray, boundaries: Sequence[Boundary]
) -> Mask:
    """Run expectation-maximization from each leading principal component, and keep the best."""
    probabilities = np.array([_CHANGE_PROBABILITIES[boundary] for boundary in boundaries[1:]])
    change_logits, weights = np.log(probabilities / (1 - probabilities)), seconds[:, None]
    weighted = weights * embeddings
    components = np.linalg.eigh(weighted.T @ embeddings).eigenvectors[:, ::-1]
    logits = run_forward_backward(weighted @ components[:, :_INITIALIZATION_COUNT], change_logits)
    for _ in range(_ITERATION_COUNT):
        posteriors = (1 + np.tanh(logits / 2)) / 2
        margins = _compute_margins(embeddings, weights * posteriors, weights * (1 - posteriors))
        logits = run_forward_backward(_LIKELIHOOD_SCALE / 2 * weights * margins, change_logits)

    def compute_log_likelihood(labels: Mask) -> float:
        shares = np.stack([labels, ~labels]) * seconds
        explained = np.square(shares @ embeddings).sum(1) / (shares.sum(1) + _PRIOR_SECONDS)
        return float(_LIKELIHOOD_SCALE / 2 * explained.sum() + change_logits @ np.diff(labels))

    return np.asarray(max(logits.T > 0, key=compute_log_likelihood))


def run_forward_backward(logits: np.ndarray, change_logits: np.ndarray) -> np.ndarray:
    """Return the posterior log-odds of a two-state HMM.

    Args:
        logits: (steps, chains) log-likelihood ratios of the two states.
        change_logits: (steps - 1,) log-odds that the state changes after each step.
    """
    posteriors = logits.copy()
    for order in (slice(None), slice(None, None, -1)):
        steps = zip(logits[order], change_logits[order], posteriors[order][1:], strict=False)
        message = np.zeros(logits.shape[1])
        for step_logits, change, posterior in steps:
            belief = message + step_logits
            message = np.logaddexp(belief, change) - np.logaddexp(belief + change, 0)
            posterior += message
    return posteriors


def _compute_margins(embeddings: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return how much nearer each embedding is to the first mean, in squared distance.

    ``first`` and ``second`` are the (subsegments, chains) weights of the two means. Each embedding
    is left out of them, since a small cluster would otherwise attract its own members.
    """
    distances = []
    for weights in (first, second):
        contributions: np.ndarray = np.einsum("sc,sd->scd", weights, embeddings)
        sums = contributions.sum(axis=0) - contributions
        means = sums / (weights.sum(axis=0) - weights + _PRIOR_SECONDS)[:, :, None]
        distances.append(np.square(embeddings[:, None] - means).sum(axis=2))
    return np.asarray(distances[1] - distances[0])


def _compute_split_features(
    embeddings: np.ndarray, seconds: np.ndarray, boundaries: Sequence[Boundary], labels: Mask
) -> np.ndarray:
    """Return the evidence that two nonempty clusters are two speakers. None grows with duration.

    The features are the logarithms of the clusters' cross-validated separation and of the smaller
    one's duration, and how much more often the cluster changes between turns than within them.
    """
    weights = np.stack([labels, ~labels]) * seconds
    durations = weights.sum(axis=1)
    margins = _compute_margins(embeddings, *weights[:, :, None])[:, 0]
    separation = (weights @ margins / durations) @ [0.5, -0.5]
    is_changed, is_within_turn = np.diff(labels), np.isin(boundaries[1:], ("pause", "speech"))
    between, within = (
        is_changed[m].sum() / (m.sum() + 1) for m in (~is_within_turn, is_within_turn)
    )
    magnitudes = max(separation, 0), min(durations.min(), _SUFFICIENT_SECONDS)
    return np.append(np.log1p(magnitudes), between - within)
