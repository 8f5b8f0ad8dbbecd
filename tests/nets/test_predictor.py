"""Parameter counts, input scaling, and agreement between batch sizes and with ONNX."""

import numpy as np
import pytest
import torch

from emocnn.config import TrainingConfig
from emocnn.features.registry import open_feature_set
from emocnn.nets.heads import ClassificationHead
from emocnn.nets.predictor import Predictor, QuantileScaler
from emocnn.nets.registry import NetworkConfig
from emocnn.training.recipes import get_recipe
from emocnn.utils.onnx_graph import LOGITS_OUTPUT, open_session
from emocnn.utils.tensors import collate_batch, run_batched

HEAD = ClassificationHead(tuple("abcde"))


def create_predictor(architecture, features="is09", input_size=384, recipe_name="tuned"):
    config = TrainingConfig(recipe=recipe_name)
    recipe = get_recipe(architecture, open_feature_set(features), config)
    network = NetworkConfig(architecture, input_size, 5, recipe.scaler, recipe.hyperparameters)
    return Predictor(network, HEAD).eval()


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


def create_onnx_forward(predictor):
    session = open_session(predictor.export_onnx())
    return lambda batch: session.run([LOGITS_OUTPUT], batch)[0]


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [("basic", 24_765), ("multiscale", 139_805), ("attention", 149_405)],
)
def test_cnn_parameter_count(architecture, expected):
    assert count_parameters(create_predictor(architecture)) == expected


def test_dcnn_has_under_a_million_parameters():
    assert count_parameters(create_predictor("dcnn", input_size=16)) < 1_000_000


@pytest.mark.parametrize(
    ("features", "input_size", "recipe_name"),
    [("is09", 16, "tuned"), ("is09", 16, "paper"), ("whisper-base", 24, "tuned")],
)
def test_dcnn_output_is_independent_of_batching_and_runtime(features, input_size, recipe_name):
    predictor = create_predictor("dcnn", features, input_size, recipe_name)
    for name, tensor in predictor.state_dict().items():
        if name.endswith(("bias", "running_mean", "probe.weight")):
            tensor.normal_(0, 0.05)
    rng, lengths = np.random.default_rng(0), [1, 2, 3, 4, 5, 8, 13, 17, 50, 89, 90, 91, 333, 1201]
    clips = [rng.normal(size=(length, input_size)).astype(np.float32) for length in lengths]
    unbatched = [predictor.compute_logits(collate_batch([clip])) for clip in clips]
    expected = HEAD.activate(np.concatenate(unbatched))
    assert expected.std(axis=0).min() > 1e-3
    for forward in (predictor.compute_logits, create_onnx_forward(predictor)):
        for logits in (forward(collate_batch(clips)), np.array(run_batched(forward, clips, 200))):
            np.testing.assert_allclose(HEAD.activate(logits), expected, atol=2e-5)


@pytest.mark.parametrize("architecture", ["basic", "multiscale", "attention"])
def test_cnn_matches_its_onnx_graph(architecture):
    predictor, values = create_predictor(architecture), torch.randn(50, 384)
    predictor.scaler.fit(values)
    batch = {"values": values[:7].numpy()}
    actual, expected = create_onnx_forward(predictor)(batch), predictor.compute_logits(batch)
    np.testing.assert_allclose(HEAD.activate(actual), HEAD.activate(expected), rtol=1e-4)


def test_quantile_scaler_normalizes_heavy_tails_and_zeroes_constants():
    rows = torch.stack([torch.randn(5000).exp() ** 3, torch.ones(5000)], dim=1)
    scaler = QuantileScaler(2)
    scaler.fit(rows)
    scaled = scaler(rows)
    assert scaled[:, 0].std() == pytest.approx(1, abs=0.1)
    assert not scaled[:, 1].any()


def test_inference_batch_is_halved_when_out_of_memory():
    def forward(batch):
        if len(batch["values"]) > 2:
            raise RuntimeError("CUDA out of memory")
        return batch["values"]

    rows = np.arange(18, dtype=np.float32).reshape(9, 2)
    assert np.array_equal(run_batched(forward, list(rows), 100), rows)
