"""Whether the attributions that ``explain`` ranks first matter more than random ones."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

import emocnn
from emocnn.audio import SAMPLE_RATE
from emocnn.explain.occlusion import Factor, SegmentAttribution, occlude_inputs
from emocnn.utils.tensors import Floats, collate_batch
from models.data import ACTED, DataRoot, read_audio


def measure_faithfulness(name: str, data_root: DataRoot) -> Iterator[str]:
    corpora = map(data_root.load_clips, ACTED)
    signals = [read_audio(clip.file) for clips in corpora for clip in clips[:: len(clips) // 25]]
    for kind, pairs in compute_log_odds_drops(emocnn.load(name), signals).items():
        yield "{}: {:.2f} ranked first, {:.2f} at random".format(kind, *np.mean(pairs, axis=0))


def compute_log_odds_drops(
    model: emocnn.Model, signals: list[Floats]
) -> dict[str, list[list[float]]]:
    """Return each clip's log-odds drop without its top 20% of attributions, and a random 20%.

    ``explain`` ranks by occluding features. For an independent check, segments are here replaced
    by noise in the audio, and factors are scored by the network's gradient.
    """
    rng, drops = np.random.default_rng(0), defaultdict(list)
    estimators = {"segments": _compute_noise_drop, "factors": _compute_gradient_drop}
    for signal, prediction in zip(signals, model.predict(signals, SAMPLE_RATE), strict=True):
        if not prediction.label:
            continue
        explanation = model.explain(signal, SAMPLE_RATE)
        for kind, compute_drop in estimators.items():
            attributions = getattr(explanation, kind)
            if count := -(-len(attributions) // 5):
                sample = [attributions[i] for i in rng.permutation(len(attributions))[:count]]
                subsets = attributions[:count], sample
                drops[kind].append([compute_drop(model, explanation, s) for s in subsets])
    return drops


def _compute_noise_drop(
    model: emocnn.Model, explanation: emocnn.Explanation, segments: list[SegmentAttribution]
) -> float:
    signal, label = explanation.signal.copy(), explanation.prediction.label
    for segment in segments:
        samples = signal[round(segment.start * SAMPLE_RATE) : round(segment.end * SAMPLE_RATE)]
        samples[:] = np.random.default_rng(0).normal(0, explanation.signal.std() / 10, len(samples))
    predictions = explanation.prediction, *model.predict(signal, SAMPLE_RATE)
    probabilities = np.array([(row.probabilities or {label: 0.5})[label] for row in predictions])
    return float(np.subtract(*np.log((probabilities + 1e-7) / (1 - probabilities + 1e-7))))


def _compute_gradient_drop(
    model: emocnn.Model, explanation: emocnn.Explanation, factors: list[Factor]
) -> float:
    import torch

    from emocnn.nets.predictor import Predictor

    backend, checkpoint = model.get_backend(), model.checkpoint
    inputs = backend.get_inputs(backend.extract_features([explanation.signal])[0])
    predictor = Predictor.restore(checkpoint.network_config, checkpoint.head, checkpoint.weights)
    features, *lengths = predictor.to_tensors(collate_batch(inputs))
    occluded = predictor.to_tensors(collate_batch(occlude_inputs(checkpoint, inputs, factors)))[0]
    probabilities = predictor(features.requires_grad_(), *lengths).softmax(1)
    class_index = model.classes.index(explanation.prediction.label)
    log_odds = torch.logit(probabilities[:, class_index], 1e-7).mean()
    return float(
        (torch.autograd.grad(log_odds, features)[0] * (features.detach() - occluded)).sum()
    )
