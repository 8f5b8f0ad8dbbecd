"""``hf:NAME``, compared with transformers' documented API."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest
import torch
import transformers

import emocnn
from emocnn.config import RuntimeConfig
from emocnn.errors import EncoderUnavailableError
from emocnn.features.registry import open_feature_set
from tests.helpers import SAMPLE_PATH, read_audio, stack_probabilities

REPOSITORY = "facebook/wav2vec2-base-960h"
TINY_CONFIG = {
    "hidden_size": 16,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "conv_dim": [8] * 7,
}


def save_tiny_encoder(
    model_type, directory="encoder", block_count=6, seed=0, max_shard_size="1GB", **settings
):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(
        model_type, num_hidden_layers=block_count, **TINY_CONFIG, **settings
    )
    transformers.AutoModelForCTC.from_config(config).save_pretrained(
        directory, max_shard_size=max_shard_size
    )
    transformers.Wav2Vec2FeatureExtractor(do_normalize=model_type != "wavlm").save_pretrained(
        directory
    )
    return directory


def assert_matches_transformers(feature_set, source, groups):
    signal = read_audio()[:20_000]
    (features,) = feature_set.compute_features([signal], with_frames=True)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(source)
    samples = extractor(signal, sampling_rate=16_000, return_tensors="pt").input_values
    with torch.no_grad():
        output = transformers.AutoModel.from_pretrained(source)(samples, output_hidden_states=True)
    blocks = [state[0].numpy() for state in output.hidden_states]
    blocks = [(b - b.mean(1)[:, None]) / np.sqrt(b.var(1)[:, None] + 1e-5) for b in blocks]
    states = np.hstack([np.mean([blocks[n] for n in group], axis=0) for group in groups])
    assert np.allclose(features.values, [*states.mean(axis=0), *states.std(axis=0)], atol=1e-3)
    frames = [states[start : start + 4].mean(axis=0) for start in range(0, len(states), 4)]
    assert features.frames.dtype == np.float16
    assert np.allclose(features.frames, frames, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("hubert", {}),
        ("wavlm", {"max_shard_size": "50KB"}),
        ("wav2vec2", {"do_stable_layer_norm": True}),
    ],
)
def test_features_match_transformers(model_type, settings):
    directory = save_tiny_encoder(model_type, **settings)
    feature_set = open_feature_set(f"hf:{directory}", RuntimeConfig("cpu"))
    assert_matches_transformers(feature_set, directory, [(1, 2), (3, 4), (5,), (6,)])


def test_hub_encoder_is_pinned_to_a_commit_and_then_works_offline(monkeypatch):
    try:
        features = open_feature_set(f"hf:{REPOSITORY}", RuntimeConfig("cpu"))
        assert features.digest
    except EncoderUnavailableError:
        pytest.skip(f"{REPOSITORY} cannot be downloaded")
    assert re.fullmatch(f"hf:{REPOSITORY}@[0-9a-f]{{40}}", features.name)
    assert_matches_transformers(features, REPOSITORY, np.arange(1, 13).reshape(4, 3))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert huggingface_hub.is_offline_mode()
    emocnn.extract(SAMPLE_PATH, "feats.npy", features=features.name, device="cpu")
    assert np.load("feats.npy").shape == (1, 2 * 4 * 768)


def test_checkpoint_identifies_its_encoder_by_digest(toy_corpus):
    name = f"hf:{save_tiny_encoder('hubert', block_count=2)}"
    path = emocnn.train(toy_corpus, features=name, epochs=1, plain=True).path
    assert emocnn.load(path).checkpoint.feature_set_name == f"hf:{Path('encoder').absolute()}"
    expected = stack_probabilities(emocnn.load(path).predict(SAMPLE_PATH))
    shutil.move("encoder", "moved")
    with pytest.raises(emocnn.CheckpointError, match="pass --encoder"):
        emocnn.load(path).predict(SAMPLE_PATH)
    assert np.array_equal(
        stack_probabilities(emocnn.load(path, encoder="moved").predict(SAMPLE_PATH)), expected
    )
    save_tiny_encoder("hubert", block_count=2, seed=1)
    with pytest.raises(emocnn.CheckpointError, match="digest"):
        emocnn.load(path).predict(SAMPLE_PATH)


@pytest.mark.parametrize("suffix", [".npy", ".csv", ".parquet", ".arff"])
def test_feature_file_records_its_encoder(toy_corpus, suffix):
    emocnn.extract(
        toy_corpus, f"feats{suffix}", features=f"hf:{save_tiny_encoder('wavlm', block_count=2)}"
    )
    evaluation = emocnn.evaluate(f"feats{suffix}", arch="linear", plain=True, folds=2, jobs=1)
    assert evaluation.features == f"hf:{Path('encoder').absolute()}"
    assert list(evaluation.run.weights) == [evaluation.features]


def test_custom_model_code_is_not_executed():
    config = Path(save_tiny_encoder("hubert"), "config.json")
    expected = emocnn.extract(SAMPLE_PATH, features="hf:encoder").values
    Path("encoder/custom.py").write_text("open('executed', 'w')")
    overrides = {"auto_map": {"AutoModel": "custom.Model", "AutoConfig": "custom.Config"}}
    config.write_text(json.dumps(json.loads(config.read_text()) | overrides))
    assert np.array_equal(emocnn.extract(SAMPLE_PATH, features="hf:encoder").values, expected)
    assert not Path("executed").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"hubert"', '"bert"', "is a bert model"),
        ('"num_hidden_layers": 6', '"num_hidden_layers": 7', "lacks weights"),
        ('"hidden_size": 16', '"hidden_size": 32', "cannot be loaded"),
        ("{", "", "cannot be read"),
    ],
)
def test_invalid_config_is_rejected(old, new, message):
    config = Path(save_tiny_encoder("hubert"), "config.json")
    config.write_text(config.read_text().replace(old, new))
    with pytest.raises(emocnn.EmocnnError, match=message):
        emocnn.extract(SAMPLE_PATH, features="hf:encoder")


def test_pickled_weights_are_rejected():
    Path(save_tiny_encoder("hubert"), "model.safetensors").rename("encoder/pytorch_model.bin")
    with pytest.raises(emocnn.CheckpointError, match="pickled weights are never loaded"):
        emocnn.extract(SAMPLE_PATH, features="hf:encoder")


def test_weights_linked_to_a_xet_blob_are_checked_by_their_sha256():
    weights = Path(save_tiny_encoder("hubert"), "model.safetensors")
    expected = open_feature_set("hf:encoder").digest
    blob = Path(hashlib.sha256(weights.read_bytes()).hexdigest()).absolute()
    blob.symlink_to(xet_blob := weights.rename("f" * 64).absolute())
    weights.symlink_to(blob)
    assert open_feature_set("hf:encoder").digest == expected
    xet_blob.write_bytes(xet_blob.read_bytes()[:-1] + b"x")
    with pytest.raises(emocnn.CheckpointError, match="corrupt"):
        open_feature_set("hf:encoder").load_encoder()
