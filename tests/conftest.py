import gc
import os
from functools import cache

# Test files run in parallel, so each uses one thread.
os.environ["OMP_NUM_THREADS"] = "1"
# Features are computed by the code under test, and are not written to the user's cache.
os.environ["EMOCNN_CACHE_GB"] = "0"

import pytest
from filelock import FileLock
from hypothesis import settings

import emocnn
from tests.helpers import synthesize_voice, write_audio

gc.set_threshold(20_000)  # As in the command, since imports allocate many objects.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="Only GPU tests may be skipped.")


def pytest_collection_modifyitems(items):
    """Start the longest files first, so that no worker runs alone at the end."""
    items.sort(key=lambda item: item.path.stem not in ("test_trainer", "test_real_speech"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_unexpected_skip((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_unexpected_skip((yield), collector.config)


def _fail_unexpected_skip(report, config):
    if report.skipped and config.getoption("--fail-on-skip") and "GPU" not in report.longrepr[2]:
        report.outcome, report.longrepr = "failed", f"--fail-on-skip: {report.longrepr[2]}"
    return report


@pytest.fixture(autouse=True)
def _use_empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def fixed_training_time(monkeypatch):
    """Make the checkpoints of two identical training runs equal byte for byte."""
    monkeypatch.setattr("emocnn.training.trainer._get_timestamp", lambda: "2000-01-01T00:00:00")


@pytest.fixture(scope="session")
def toy_corpus(tmp_path_factory):
    """48 synthetic clips of two classes, high and low, with four speaker IDs."""
    directory = tmp_path_factory.mktemp("toy")
    rows = ["file,label,speaker"]
    for index in range(48):
        label, speaker = ("high", "low")[index % 2], f"s{index // 12}"
        name = f"{speaker}_{index:02}_{label}.wav"
        write_audio(directory / name, synthesize_voice(1.45 if label == "high" else 0.9, index))
        rows.append(f"{name},{label},{speaker}")
    (directory / "labels.csv").write_text("\n".join(rows))
    return directory


@pytest.fixture(scope="session")
def toy_features(toy_corpus, tmp_path_factory):
    path = tmp_path_factory.mktemp("features") / "feats.npy"
    emocnn.extract(toy_corpus, path)
    return path


@pytest.fixture(scope="session")
def get_toy_model(toy_features, tmp_path_factory, worker_id):
    """``get_toy_model(arch)`` trains that architecture once for all workers, with ``plain``."""
    directory = tmp_path_factory.getbasetemp()
    directory = directory if worker_id == "master" else directory.parent

    @cache
    def get_model(arch):
        path = directory / f"{arch}.safetensors"
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                options = {"plain": True, "epochs": 12, "batch_size": 8, "jobs": 1}
                emocnn.train(toy_features, path, arch=arch, **options)
        return emocnn.load(path)

    return get_model


@pytest.fixture(scope="session")
def whisper_model():
    """The default model. Its encoder is downloaded once; offline, ``default`` would be is09."""
    if (model := emocnn.load("default")).name != "built-in whisper":
        pytest.skip("Whisper's encoder cannot be downloaded")
    return model


@pytest.fixture(scope="session")
def is09_model():
    return emocnn.load("is09")


@pytest.fixture(scope="session", params=["whisper_model", "is09_model"])
def built_in_model(request):
    return request.getfixturevalue(request.param)
