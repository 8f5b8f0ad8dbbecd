"""Training, fine-tuning and the resulting checkpoint, through ``emocnn.train``."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import opensmile
import pytest
import soxr
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import emocnn
from emocnn.callbacks import NULL_OBSERVER, CollectingObserver
from emocnn.evaluation.results import compute_weights_digest
from emocnn.nets.predictor import Predictor
from emocnn.nets.registry import ARCHITECTURES
from emocnn.training.sampler import ValueSampler
from emocnn.utils.device import enable_fast_matmul
from tests.helpers import (
    SAMPLE_PATH,
    SAMPLE_RATE,
    read_audio,
    stack_probabilities,
    synthesize_voice,
    write_audio,
)

# Not basic, whose epochs have at least 30 batches.
FAST_OPTIONS = {"arch": "multiscale", "plain": True, "epochs": 3, "jobs": 1}
PITCHES = {"high": 1.45, "low": 0.9}


class InterruptingObserver(emocnn.Observer):
    def __init__(self, epoch_count):
        self.epoch_count, self.epochs = epoch_count, []

    def epoch(self, epoch):
        self.epochs.append(epoch)
        if epoch.number == self.epoch_count:
            raise KeyboardInterrupt


def train_briefly(*arguments, **options):
    return emocnn.train(*arguments, **FAST_OPTIONS | options)


def find_best_epoch(epochs):
    return min(reversed(epochs), key=lambda epoch: epoch.validation_loss)


@pytest.fixture
def observer():
    return CollectingObserver(NULL_OBSERVER)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_architecture_learns_classes_and_reloads(arch, get_toy_model):
    model = emocnn.load(get_toy_model(arch).path)
    signals = [synthesize_voice(p, seed) for seed in range(100, 104) for p in PITCHES.values()]
    assert [result.label for result in model.predict(signals, SAMPLE_RATE)] == list(PITCHES) * 4
    checkpoint, provenance = model.checkpoint, model.checkpoint.provenance
    assert (provenance.validated_on, len(provenance.validation_speakers)) == ("speakers", 1)
    predictor = Predictor.restore(checkpoint.network_config, checkpoint.head, checkpoint.weights)
    actual = checkpoint.head.activate(predictor.compute_logits(model.inputs(SAMPLE_PATH)))
    np.testing.assert_allclose(actual, stack_probabilities(model.predict(SAMPLE_PATH)), atol=1e-5)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_architecture_learns_ratings_with_missing_values(arch):
    pitches = np.linspace(0.85, 1.5, 48)[np.random.default_rng(0).permutation(48)]
    ratings = np.column_stack([50 + 20 * pitches, np.where(np.arange(48) % 3, -pitches, np.nan)])
    model = train_briefly(
        [synthesize_voice(pitch, seed) for seed, pitch in enumerate(pitches)],
        labels=ratings,
        targets=["arousal", "depth"],
        speakers=np.arange(48) // 12,
        sample_rate=SAMPLE_RATE,
        arch=arch,
        epochs=10,
        batch_size=8,
    ).model
    signals = [synthesize_voice(pitch, 100) for pitch in PITCHES.values()]
    high, low = model.predict(signals, SAMPLE_RATE)
    assert low.label is None and 63 < low.ratings["arousal"] < high.ratings["arousal"] - 4 < 81
    assert low.ratings["depth"] > high.ratings["depth"] + 0.2
    model.export("model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    (exported,) = session.run(None, model.inputs(signals[1], SAMPLE_RATE))
    np.testing.assert_allclose(exported[0], list(low.ratings.values()), rtol=1e-4)


@pytest.mark.parametrize("arch", ["attention", "dcnn"])
def test_seed_determines_the_file_and_the_global_rng_is_unchanged(arch, toy_features, monkeypatch):
    timestamps = iter(["2000-01-01", "2000-01-01", "2000-01-02"])
    monkeypatch.setattr("emocnn.training.trainer._get_timestamp", lambda: next(timestamps))
    rng_state = torch.get_rng_state()
    paths = [train_briefly(toy_features, arch=arch, seed=seed).path for seed in (1, 1, 2)]
    assert [path.stem for path in paths] == [arch, f"{arch}-2", f"{arch}-3"]
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert len({compute_weights_digest(load_file(path)) for path in paths}) == 2
    assert torch.equal(rng_state, torch.get_rng_state())
    assert emocnn.load().path == paths[2]


def test_features_without_audio_train_a_cnn_but_not_the_dcnn(toy_corpus, toy_features, observer):
    shutil.copy(toy_features, "feats.npy")
    training = emocnn.train(labels=toy_corpus / "labels.csv", epochs=2, observer=observer)
    assert training.model.checkpoint.architecture == "attention"
    assert any("audio is missing" in message for message in observer.messages)
    with pytest.raises(emocnn.CorpusError, match="needs the audio"):
        emocnn.train(labels=toy_corpus / "labels.csv", arch="dcnn")


def test_unknown_speakers_are_reported(toy_features, observer):
    training = train_briefly(np.load(toy_features), labels=list(PITCHES) * 24, observer=observer)
    assert training.model.checkpoint.provenance.validated_on == "clips"
    assert any("speakers are unknown" in message for message in observer.messages)


def test_single_class_is_rejected(toy_features):
    with pytest.raises(emocnn.CorpusError, match="at least two classes"):
        emocnn.train(toy_features, classes=["high"])


def test_minority_class_is_recalled():
    rng, labels = np.random.default_rng(0), np.arange(600) % 15 == 0
    values = rng.normal(size=(600, 384)) + 0.25 * labels[:, None]
    speakers = np.arange(600) // 60
    model = emocnn.train(values, labels=labels, speakers=speakers, arch="basic", epochs=12).model
    minority_rows = (rng.normal(size=(100, 384)) + 0.25).astype(np.float32)
    assert model.get_backend().compute_logits(list(minority_rows)).argmax(axis=1).mean() > 0.7


def test_interrupt_saves_the_best_epoch(toy_features):
    with pytest.raises(KeyboardInterrupt):
        train_briefly(toy_features, observer=(observer := InterruptingObserver(4)), epochs=50)
    model = emocnn.load("models/multiscale.interrupted.safetensors")
    assert model.checkpoint.provenance.validated_epoch == find_best_epoch(observer.epochs).number
    assert model.predict(SAMPLE_PATH)[0].status == "ok"


def test_interrupt_does_not_overwrite_a_finished_model(toy_features):
    path = train_briefly(toy_features, "models/good.safetensors").path
    content = path.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        train_briefly(toy_features, path, observer=InterruptingObserver(1))
    assert path.read_bytes() == content and emocnn.load().path == path
    assert emocnn.load("models/good.interrupted.safetensors").checkpoint.provenance.is_interrupted


def test_training_batch_is_split_when_out_of_memory(toy_features, monkeypatch):
    compute_loss, batch_sizes = ValueSampler.compute_loss, []

    def compute_loss_with_memory_limit(self, predictor, clip_indices, rng):
        if len(clip_indices) > 12:
            raise RuntimeError("CUDA out of memory")
        batch_sizes.append(len(clip_indices))
        return compute_loss(self, predictor, clip_indices, rng)

    monkeypatch.setattr(ValueSampler, "compute_loss", compute_loss_with_memory_limit)
    train_briefly(toy_features, epochs=1, recipe="paper")
    assert batch_sizes == [9, 9, 8, 8]  # Two of the 36 training clips duplicate validation clips.


def test_failed_onnx_export_still_saves_the_model(toy_features, observer, monkeypatch):
    expected = stack_probabilities(train_briefly(toy_features).model.predict(SAMPLE_PATH))
    monkeypatch.delattr(torch.onnx, "export")
    model = emocnn.load(train_briefly(toy_features, observer=observer).path)
    assert any("ONNX export failed" in message for message in observer.messages)
    np.testing.assert_allclose(stack_probabilities(model.predict(SAMPLE_PATH)), expected, atol=1e-5)


@pytest.mark.parametrize("arch", ["attention", "dcnn"])
def test_fine_tuning_retains_old_classes_and_learns_a_new_one(arch, get_toy_model):
    base, pitches = get_toy_model(arch), {"a new one": 1.15, **PITCHES}
    labels = list(pitches) * 12
    signals = [synthesize_voice(pitches[label], 200 + seed) for seed, label in enumerate(labels)]
    options = {"labels": labels, "speakers": np.arange(36) // 9, "sample_rate": SAMPLE_RATE}
    model = emocnn.train(signals, init=base.path, epochs=25, batch_size=6, **options).model
    assert model.checkpoint.provenance.base_model == f"{arch}.safetensors"
    assert set(base.checkpoint.training_hashes) < set(model.checkpoint.training_hashes)
    test_signals = [synthesize_voice(pitch, 300) for pitch in pitches.values()]
    assert [result.label for result in model.predict(test_signals, SAMPLE_RATE)] == list(pitches)


def test_fine_tuning_validates_on_speakers_unseen_by_the_base_model(toy_corpus, get_toy_model):
    def fine_tune(inputs, **options):
        training = emocnn.train(
            inputs, init=get_toy_model("dcnn").path, epochs=1, jobs=1, **options
        )
        return training.model.checkpoint.provenance

    files, labels = sorted(toy_corpus.glob("*.wav")), list(PITCHES) * 24
    renamed = [f"other {index // 12}" for index in range(48)]
    assert fine_tune(files, labels=labels, speakers=renamed).validated_on == "heard"
    signals = [synthesize_voice(PITCHES[label], 500 + i) for i, label in enumerate(labels[:24])]
    speakers = renamed + ["ana"] * 12 + ["ben"] * 12
    provenance = fine_tune(
        files + signals, labels=labels + labels[:24], speakers=speakers, sample_rate=SAMPLE_RATE
    )
    assert provenance.validation_speakers in (["ana"], ["ben"])


def test_fine_tuning_inherits_licence_terms_but_not_the_prior(
    toy_corpus, get_toy_model, is09_model, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("EMOCNN_CACHE_GB", "1")  # Both runs read the same augmented features.
    assert "whether free or paid" in get_toy_model("basic").checkpoint.licence_text
    files = sorted(toy_corpus.glob("*.wav"))[::3]
    options = {"pattern": "{speaker}_*_{label}", "epochs": 1}
    child = emocnn.train(files, init="is09", **options)
    grandchild = emocnn.train(files, init=child.path, **options).model.checkpoint
    assert grandchild.licence_terms == is09_model.checkpoint.licence_terms
    assert grandchild.head.prior == "balanced"


@pytest.mark.parametrize(("arch", "method"), [("basic", "histogram"), ("dcnn", "standard")])
def test_speaker_normalized_model_needs_speakers(arch, method, toy_corpus, toy_features):
    path = train_briefly(toy_features, arch=arch, speaker_norm=method, epochs=12, batch_size=8).path
    model = emocnn.load(path)
    assert np.mean([result.label in result.file for result in model.predict(toy_corpus)]) > 0.9
    with pytest.raises(emocnn.CorpusError, match="needs every clip's speaker"):
        model.predict(SAMPLE_PATH)


def test_dev_split_is_not_trained_on_and_test_audio_may_be_missing(toy_corpus):
    def train_with_dev_gain(gain):
        rows = ["file,label,speaker,split", "missing.wav,high,s9,test"]
        for file in sorted(toy_corpus.glob("*.wav")):
            speaker, _, label = file.stem.split("_")
            split = "dev" if speaker == "s0" else "train"
            path = write_audio(Path(file.name), read_audio(file) * (gain if split == "dev" else 1))
            rows.append(f"{path},{label},{speaker},{split}")
        Path("manifest.csv").write_text("\n".join(rows))
        return train_briefly("manifest.csv", epochs=4)

    first, second = train_with_dev_gain(1), train_with_dev_gain(0.3)
    assert (first.skipped, first.model.checkpoint.provenance.validated_on) == ([], "dev")
    for name, array in first.model.checkpoint.weights.items():
        assert name == "temperature" or np.array_equal(array, second.model.checkpoint.weights[name])


def test_paper_recipe_keeps_the_best_epoch_and_has_no_probe(toy_corpus):
    options = {"recipe": "paper", "jobs": 1}
    attention = emocnn.train(toy_corpus, arch="attention", **options)
    assert len(attention.curve) == 10
    best_epoch = find_best_epoch(attention.curve)
    assert attention.model.checkpoint.provenance.validated_epoch == best_epoch.number
    weights = emocnn.train(toy_corpus, arch="dcnn", epochs=2, **options).model.checkpoint.weights
    assert not any("probe" in name for name in weights)
    assert weights["network.output.weight"].shape[1] == 16 * 4 * 4  # Folded rows, maps and k.


def test_model_predicts_at_the_sample_rate_of_its_training_features(toy_corpus):
    smile = opensmile.Smile(opensmile.FeatureSet.IS09, opensmile.FeatureLevel.Functionals)
    files = [
        write_audio(Path(file.name), soxr.resample(read_audio(file), SAMPLE_RATE, 48_000), 48_000)
        for file in sorted(toy_corpus.glob("*.wav"))
    ]
    table = smile.process_files(list(map(str, files))).reset_index(drop=True)
    table.assign(label=list(PITCHES) * 24).to_csv("smile.csv", index=False)
    model = emocnn.load(emocnn.train("smile.csv", sample_rate=48_000, arch="linear").path)
    assert np.array_equal(model.inputs(files[0])["values"][0], table.iloc[0])


def test_invalid_checkpoint_raises_a_one_line_error(get_toy_model):
    path = get_toy_model("basic").path
    content = path.read_bytes()
    Path("short.safetensors").write_bytes(content[:-100])
    Path("flipped.safetensors").write_bytes(content[:-9] + bytes([content[-9] ^ 1]) + content[-8:])
    save_file({"weight": np.zeros(1)}, "foreign.safetensors")
    with safe_open(path, "np") as file:
        settings = {**json.loads(file.metadata()["emocnn"]), "format_version": 99}
    save_file(load_file(path), "newer.safetensors", {"emocnn": json.dumps(settings)})
    expected_causes = {
        "short": "truncated",
        "flipped": "checksum",
        "foreign": "not an emocnn",
        "newer": "upgrade",
    }
    for name, cause in expected_causes.items():
        with pytest.raises(emocnn.CheckpointError, match=f"^{name}.safetensors .*{cause}.*$"):
            emocnn.load(f"{name}.safetensors")


def test_fast_matmul_keeps_precision_and_restores_the_setting():
    matrix = torch.randn(512, 512, generator=torch.Generator().manual_seed(0))
    precision = torch.backends.mkldnn.matmul.fp32_precision
    with enable_fast_matmul():
        np.testing.assert_allclose(matrix @ matrix, matrix.double() @ matrix.double(), atol=1e-3)
    assert torch.backends.mkldnn.matmul.fp32_precision == precision


@pytest.mark.skipif(torch.cuda.is_available(), reason="a CUDA GPU is available")
def test_unavailable_device_is_a_usage_error():
    with pytest.raises(emocnn.UsageError, match="no cuda device"):
        emocnn.load("default", device="cuda")


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="no GPU is available")
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_gpu_trained_model_predicts_the_same_on_the_cpu(arch, toy_corpus, get_toy_model):
    trained = get_toy_model(arch)
    assert trained.device != "cpu"
    models = [emocnn.load(trained.path, device=device) for device in (trained.device, "cpu")]
    probabilities = [stack_probabilities(model.predict(toy_corpus)) for model in models]
    np.testing.assert_allclose(*probabilities, atol=5e-3)
