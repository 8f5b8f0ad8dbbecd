"""Leave-one-corpus-out evaluation of the built-in models' recipe."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import get_args

import numpy as np

from benchmarks.everyday import compute_pooled_logits, load_ordinary_speech
from benchmarks.folds import ABLATED_LAYERS, System, ablate_layer, open_corpus
from benchmarks.perturbations import add_filtered_noise, simulate_alaw_line
from emocnn.checkpoint.discovery import get_built_in_path
from emocnn.checkpoint.format import Checkpoint, read_checkpoint, write_checkpoint
from emocnn.config import Prior, RuntimeConfig
from emocnn.features.extraction import ChunkFeatures
from emocnn.features.whisper_weights import WHISPER_VARIANTS
from emocnn.inference.backend import Backend
from emocnn.inference.enrollment import compute_neutral_target, compute_speaker_offset
from emocnn.nets.heads import create_head
from emocnn.nets.metrics import compute_calibration_error
from emocnn.nets.predictor import Predictor
from emocnn.training.dataset import Dataset
from emocnn.training.registry import create_trainer
from emocnn.training.trainer import TrainingJob, compute_clip_logits
from emocnn.utils.parallel import map_in_threads
from emocnn.utils.tensors import Floats, Ints
from models.data import ACTED, CLASSES, NEUTRAL_INDEX, DataRoot, read_audio
from models.embedding import CachedWhisper, get_sampling_key
from models.settings import MODELS
from models.train import train_with_teacher

_TEST_CLASSES = ("anger", "happiness", "neutral", "sadness")
_TEST_COLUMNS = [CLASSES.index(name) for name in _TEST_CLASSES]
_MAX_PERTURBED_CLIPS, _MAX_LARGE_TEST_CLIPS = 1200, 500
_FINE_TUNING_CLIPS_PER_CLASS, _ENROLLMENT_DRAW_COUNT, _SEED_COUNT = 20, 10, 3

type ClipFeatures = list[list[ChunkFeatures]]


@dataclass(frozen=True)
class LeaveOneCorpusOut:
    """Models are stored in ``model_directory``, so each is trained once for all measurements."""

    data_root: DataRoot
    model_directory: Path
    runtime: RuntimeConfig

    def load_checkpoints(
        self, name: str, seed: int = 0, corpora: tuple[str, ...] | None = None
    ) -> dict[str, Checkpoint]:
        """Return, for each acted corpus, the model trained on the rest of ``corpora``."""
        corpora = corpora or MODELS[name].corpora
        return {
            held_out: self._load_or_train(name, seed, tuple(c for c in corpora if c != held_out))
            for held_out in ACTED
        }

    def _load_or_train(self, name: str, seed: int, corpora: tuple[str, ...]) -> Checkpoint:
        settings = MODELS[name]
        if (seed, corpora) == (0, settings.corpora):
            return read_checkpoint(get_built_in_path(name))
        path = self.model_directory / f"{name}-{seed}-{'+'.join(corpora)}.safetensors"
        if not path.exists():
            teacher = None
            if settings.teacher:
                teacher_corpora = tuple(c for c in MODELS[settings.teacher].corpora if c in corpora)
                teacher = self._load_or_train(settings.teacher, seed, teacher_corpora)
            settings = replace(settings, corpora=corpora)
            trained = train_with_teacher(self.data_root, settings, teacher, self.runtime, seed)
            write_checkpoint(trained, path)
        return read_checkpoint(path)

    def load_test_set(self, name: str, corpus: str) -> tuple[list[Floats], Ints, np.ndarray]:
        """Return the signals, labels and speakers of a corpus's clips of the four classes."""
        clips = [clip for clip in self.data_root.load_clips(corpus) if clip.label in _TEST_CLASSES]
        if MODELS[name].max_clips:  # A random sample, of recordings that other folds embed anyway.
            clips.sort(key=lambda clip: (get_sampling_key(clip) % 2, get_sampling_key(clip)))
            del clips[_MAX_LARGE_TEST_CLIPS:]
        labels = np.array([_TEST_CLASSES.index(clip.label) for clip in clips])
        return [read_audio(c.file) for c in clips], labels, np.array([c.speaker for c in clips])

    def open_backend(self, checkpoint: Checkpoint) -> Backend:
        """Return a backend whose Whisper embeddings are cached across the models and runs."""
        backend = Backend(checkpoint, self.runtime)
        if checkpoint.feature_set_name in WHISPER_VARIANTS:
            backend.feature_set = CachedWhisper(checkpoint.feature_set_name, self.runtime)
        return backend

    def extract_features(self, backend: Backend, signals: list[Floats]) -> ClipFeatures:
        batches = ([signal] for signal in signals)
        return [x for (x,) in map_in_threads(backend.extract_features, batches, self.runtime.jobs)]


def measure_accuracy(name: str, models: LeaveOneCorpusOut) -> Iterator[str]:
    """Under both priors, and for the probe and the network alone."""
    return _measure_accuracy(name, models, models.load_checkpoints(name))


def measure_seed_spread(name: str, models: LeaveOneCorpusOut) -> Iterator[str]:
    for seed in range(1, _SEED_COUNT):
        lines = _measure_accuracy(name, models, models.load_checkpoints(name, seed))
        yield from (f"seed {seed}, {line}" for line in lines)


def measure_with_ravdess(name: str, models: LeaveOneCorpusOut) -> Iterator[str]:
    """What the commercial models would score if RAVDESS were among their training corpora."""
    return _measure_accuracy(name, models, models.load_checkpoints(name, corpora=ACTED))


def measure_channel_robustness(name: str, models: LeaveOneCorpusOut) -> Iterator[str]:
    """The fraction of the balanced UAR that remains in noise and through a telephone line."""
    metrics_by_title, rng = defaultdict(list), np.random.default_rng(0)
    channels = {
        "white noise": partial(add_filtered_noise, rng=rng, pole=0),
        "low noise": partial(add_filtered_noise, rng=rng, pole=0.9),
        "telephone": simulate_alaw_line,
    }
    for corpus, checkpoint in models.load_checkpoints(name).items():
        backend = models.open_backend(checkpoint)
        signals, labels, _ = models.load_test_set(name, corpus)
        sample, uars = np.random.default_rng(0).permutation(len(labels))[:_MAX_PERTURBED_CLIPS], []
        for perturb in (np.asarray, *channels.values()):
            features = models.extract_features(backend, [perturb(signals[i]) for i in sample])
            uars.append(_compute_uar(_compute_logits(backend, features), labels[sample]))
        for title, uar in zip(channels, uars[1:], strict=True):
            metrics_by_title[f"kept in {title}"].append(uar / uars[0])
    return (_format_metric(*pair) for pair in metrics_by_title.items())


def measure_enrollment(name: str, models: LeaveOneCorpusOut) -> Iterator[str]:
    """The gain on each speaker's other clips, from enrolling one or three neutral ones."""
    pairs_by_title, neutral_label = defaultdict(list), _TEST_CLASSES.index("neutral")
    for corpus, checkpoint in models.load_checkpoints(name).items():
        signals, labels, speakers = models.load_test_set(name, corpus)
        backend, enrollment = models.open_backend(checkpoint), checkpoint.with_enrollment_head()
        features = models.extract_features(backend, signals)
        logits = _compute_logits(backend, features)
        enrollment_logits = _compute_logits(Backend(enrollment, models.runtime), features)
        target = compute_neutral_target(enrollment.head.neutral_logits)
        can_enroll = (labels == neutral_label) & np.isfinite(logits[:, 0])
        for clip_count, seed in product((1, 3), range(_ENROLLMENT_DRAW_COUNT)):
            rng, adapted = np.random.default_rng(seed), logits.copy()
            is_test = np.ones(len(labels), dtype=bool)
            for is_speaker in (speakers == speaker for speaker in np.unique(speakers)):
                enrolled = rng.permutation(np.flatnonzero(is_speaker & can_enroll))[:clip_count]
                is_test[enrolled] = False
                if len(enrolled):
                    offset = compute_speaker_offset(enrollment_logits[enrolled], target)
                    adapted[is_speaker] = enrollment_logits[is_speaker] - offset
            for prior in get_args(Prior):
                offsets = checkpoint.head.get_prior_offsets(prior)
                title, pair = f"{clip_count} clips, {prior}", (logits + offsets, adapted + offsets)
                recalls = [_compute_recalls(x[is_test], labels[is_test]) for x in pair]
                pairs_by_title[f"{title}, UAR"].append(np.mean(recalls, axis=1))
                pairs_by_title[f"{title}, neutral recall"].append(
                    [r[neutral_label] for r in recalls]
                )
    for title, pairs in pairs_by_title.items():
        before, after = np.mean(pairs, axis=0)
        yield f"{title}: {100 * (after - before):+.1f} points, to {after:.1%}"


def measure_fine_tuning(name: str, models: LeaveOneCorpusOut) -> Iterator[str]:
    """On all of the held-out corpus's classes, from 20 clips a class of half of its speakers."""
    runtime, gains = models.runtime, []
    for corpus, checkpoint in models.load_checkpoints(name).items():
        features, directory = (
            checkpoint.feature_set_name,
            models.data_root.get_corpus_directory(corpus),
        )
        recipe, uars = System("dcnn").build_recipe(features), defaultdict(list)
        with open_corpus(directory, features, runtime) as dataset:
            for seed, base in product(range(2), (checkpoint, None)):
                train, test = _make_few_shot_split(dataset, seed)
                head = create_head(train.clips)
                result = create_trainer(train, TrainingJob(recipe, head, seed, base, runtime)).fit()
                logits = compute_clip_logits(result.predictor, test)
                uars[bool(base)].append(
                    head.compute_metric(logits, head.encode_targets(test.clips))
                )
        gains.append(np.mean(uars[True]) - np.mean(uars[False]))
        yield f"{corpus}: {np.mean(uars[True]):.1%}, from scratch {np.mean(uars[False]):.1%}"
    yield f"mean gain: {100 * np.mean(gains):+.1f} points"


def _measure_accuracy(
    name: str, models: LeaveOneCorpusOut, checkpoints: dict[str, Checkpoint]
) -> Iterator[str]:
    metrics_by_title, logits_by_ablation, all_labels = defaultdict(list), defaultdict(list), []
    ordinary: dict[str, ClipFeatures] = {}
    for corpus, checkpoint in checkpoints.items():
        backend = models.open_backend(checkpoint)
        signals, labels, _ = models.load_test_set(name, corpus)
        ordinary = ordinary or {
            title: list(filter(None, models.extract_features(backend, speech)))
            for title, speech in load_ordinary_speech(models.data_root).items()
        }
        features = models.extract_features(backend, signals)
        logits, prior = (
            _compute_logits(backend, features),
            checkpoint.head.get_prior_offsets("everyday"),
        )
        has_speech = np.isfinite(logits[:, 0])
        is_predicted_anger = has_speech & ((logits + prior).argmax(axis=1) == _TEST_COLUMNS[0])
        probabilities = checkpoint.head.activate(logits[has_speech][:, _TEST_COLUMNS])
        corpus_metrics = {
            "balanced": _compute_uar(logits, labels),
            "everyday": _compute_uar(logits + prior, labels),
            "anger recall among six classes, everyday": is_predicted_anger[labels == 0].mean(),
            "calibration error, balanced": compute_calibration_error(
                probabilities.max(axis=1), probabilities.argmax(axis=1) == labels[has_speech]
            ),
        }
        for title, speech in ordinary.items():
            predictions = (_compute_logits(backend, speech) + prior).argmax(axis=1)
            corpus_metrics[f"neutral in {title}"] = (predictions == NEUTRAL_INDEX).mean()
        for title, value in corpus_metrics.items():
            metrics_by_title[title].append(value)
        for title, layer in ABLATED_LAYERS.items():
            ablated = Backend(_ablate_checkpoint(checkpoint, layer), models.runtime)
            logits_by_ablation[title].append(_compute_logits(ablated, features))
        all_labels.append(labels)
    for title, logits in logits_by_ablation.items():
        metrics_by_title[f"{title}, at its best prior"] = _search_neutral_bias(logits, all_labels)
    return (_format_metric(*pair) for pair in metrics_by_title.items())


def _compute_logits(backend: Backend, features: ClipFeatures) -> Floats:
    return np.array([compute_pooled_logits(backend, chunks) for chunks in features])


def _compute_recalls(logits: Floats, labels: Ints) -> list[float]:
    """Return the four test classes' recalls. A clip without speech has NaN, and is an error."""
    is_correct = (logits[:, _TEST_COLUMNS].argmax(axis=1) == labels) & np.isfinite(logits[:, 0])
    return [is_correct[labels == label].mean() for label in range(len(_TEST_CLASSES))]


def _compute_uar(logits: Floats, labels: Ints) -> float:
    return float(np.mean(_compute_recalls(logits, labels)))


def _format_metric(title: str, values: list[float]) -> str:
    return f"{title}: {np.mean(values):.1%} ({', '.join(f'{value:.1%}' for value in values)})"


def _make_few_shot_split(dataset: Dataset, seed: int) -> tuple[Dataset, Dataset]:
    """Return a few clips of each class from half of the speakers, and the other half's clips."""
    rng, labels = np.random.default_rng(seed), np.array([clip.label for clip in dataset.clips])
    train_speakers = rng.permutation(dataset.speakers)[::2]
    is_train = np.isin([clip.speaker for clip in dataset.clips], train_speakers)
    indices = [
        rng.permutation(np.flatnonzero(is_train & (labels == label)))[:_FINE_TUNING_CLIPS_PER_CLASS]
        for label in np.unique(labels)
    ]
    return dataset.subset(np.concatenate(indices)), dataset.subset(np.flatnonzero(~is_train))


def _ablate_checkpoint(checkpoint: Checkpoint, layer: str) -> Checkpoint:
    predictor = Predictor.restore(checkpoint.network_config, checkpoint.head, checkpoint.weights)
    return replace(checkpoint, graph=ablate_layer(predictor, layer).export_onnx())


def _search_neutral_bias(logits: list[Floats], labels: list[Ints]) -> list[float]:
    """Return each corpus's UAR under the best shared neutral bias. An ablation has no prior."""
    biases = np.linspace(-4, 4, 81)[:, None] * np.eye(len(CLASSES))[NEUTRAL_INDEX]
    uars = (
        [_compute_uar(x + bias, y) for x, y in zip(logits, labels, strict=True)] for bias in biases
    )
    return max(uars, key=np.mean)
