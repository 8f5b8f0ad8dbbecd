"""Building and validating the config dataclasses."""

import pickle

import pytest

from emocnn import config
from emocnn.callbacks import NULL_OBSERVER, Observer
from emocnn.errors import UsageError
from emocnn.utils.options import build_configs

CONFIG_TYPES = (config.TrainingConfig, config.DataConfig, config.RuntimeConfig)


def test_build_configs_routes_each_keyword_to_its_config():
    configs = build_configs("train", {"seed": 3, "corpus": "tess", "jobs": 2}, *CONFIG_TYPES)
    assert configs == (
        config.TrainingConfig(seed=3),
        config.DataConfig(corpus="tess"),
        config.RuntimeConfig(jobs=2),
    )


def test_build_configs_rejects_an_unknown_keyword():
    with pytest.raises(TypeError, match=r"train\(\) got an unexpected keyword argument 'epoch'"):
        build_configs("train", {"epoch": 3}, *CONFIG_TYPES)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "tpu"}, "unknown device 'tpu'; choose from auto, cpu, cuda, mps"),
        ({"time_unit": "h"}, "unknown time_unit 'h'"),
        ({"batch_size": 1}, "batch_size must be from 2 to 1,000,000, not 1"),
        ({"pattern": "{label}", "corpus": "tess"}, "only one of"),
        ({"classes": "anger"}, "not one string"),
    ],
)
def test_invalid_value_raises_usage_error(options, message):
    with pytest.raises(UsageError, match=message):
        build_configs("train", options, *CONFIG_TYPES)


def test_runtime_config_is_pickled_without_its_observer():
    runtime = config.RuntimeConfig("cpu", 2, "weights", Observer())
    expected = config.RuntimeConfig("cpu", 2, "weights", NULL_OBSERVER)
    assert pickle.loads(pickle.dumps(runtime)) == expected
