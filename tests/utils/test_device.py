"""GPU selection and GPU constraints, tested without a GPU."""

import traceback
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import get_args

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import emocnn
from emocnn.callbacks import NULL_OBSERVER, CollectingObserver
from emocnn.config import ArchitectureName, RuntimeConfig
from emocnn.errors import DeviceMemoryError, to_audio_error
from emocnn.features.scheduling import resolve_device
from emocnn.nets.predictor import Predictor
from emocnn.utils import device as device_utils
from tests.helpers import SAMPLE_PATH

# The ridge and SVM solvers take CPU tensors, on every device.
CPU_ONLY_MODULES = {"ridge_solver.py", "baselines.py"}


class Float64Detector(TorchDispatchMode):
    """Collects the lines of emocnn at which an operation reads or returns float64."""

    def __init__(self):
        super().__init__()
        self.locations, self.operation_count = set(), 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.operation_count += 1
        leaves = tree_leaves((args, kwargs, result))
        if any(getattr(leaf, "dtype", None) == torch.float64 for leaf in leaves):
            package = str(Path(emocnn.__file__).parent)
            frame = [f for f in traceback.extract_stack() if f.filename.startswith(package)][-1]
            if Path(frame.filename).name not in CPU_ONLY_MODULES:
                self.locations.add(f"{frame.filename}:{frame.lineno}")
        return result


@contextmanager
def enter_on_device_thread(mode):
    """Dispatch modes are thread-local."""
    device_utils.run_on_device_thread(mode.__enter__)
    try:
        yield mode
    finally:
        device_utils.run_on_device_thread(lambda: mode.__exit__(None, None, None))


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        *((name, {}) for name in get_args(ArchitectureName)),
        ("attention", {"recipe": "paper"}),
        ("dcnn", {"targets": ["arousal"]}),
    ],
)
def test_training_and_prediction_use_no_float64(architecture, options, toy_corpus, monkeypatch):
    """Apple's GPUs have no float64."""
    monkeypatch.setattr(
        Predictor, "export_onnx", lambda _: b""
    )  # Predict through torch, as a GPU does.
    files = sorted(toy_corpus.glob("*.wav"))[::3]
    labels = [float(index % 2) for index in range(len(files))]
    options = {"labels": labels, "plain": True, "epochs": 1, "jobs": 1, **options}
    with Float64Detector() as training:
        model = emocnn.train(files, arch=architecture, device="cpu", **options).model
    with enter_on_device_thread(Float64Detector()) as prediction:
        assert model.predict(SAMPLE_PATH)[0].status == "ok"
    assert training.operation_count and prediction.operation_count
    assert training.locations | prediction.locations == set()


@pytest.fixture
def unsupported_gpu(monkeypatch):
    def raise_cuda_error(*args, **kwargs):
        raise RuntimeError("CUDA error: no kernel image is available\nMore advice")

    monkeypatch.setattr(device_utils, "_has_gpu_driver", lambda: True)
    monkeypatch.setattr(device_utils, "_is_available", lambda device: device == "cuda")
    monkeypatch.setattr(device_utils, "_reported_devices", set())
    monkeypatch.setattr(torch, "ones", raise_cuda_error)
    device_utils._probe_device.cache_clear()
    yield
    device_utils._probe_device.cache_clear()


def test_auto_skips_a_gpu_without_kernels_and_warns_once(unsupported_gpu):
    runtime = RuntimeConfig(observer=(observer := CollectingObserver(NULL_OBSERVER)))
    assert [resolve_device(runtime).device for _ in range(2)] == ["cpu", "cpu"]
    (message,) = observer.messages
    assert message.endswith("cuda device (CUDA error: no kernel image is available)")
    with pytest.raises(emocnn.UsageError, match=r"no kernel image.*--device cpu"):
        resolve_device(replace(runtime, device="cuda"))


def test_probe_accepts_a_working_device():
    assert device_utils._probe_device("cpu") is None


@pytest.mark.parametrize(
    "message",
    ["CUDA out of memory.", "MPS backend out of memory", "CUBLAS_STATUS_ALLOC_FAILED"],
)
def test_gpu_allocation_failure_is_an_emocnn_error(message):
    def allocate_tensor():
        raise RuntimeError(message)

    with pytest.raises(DeviceMemoryError, match="--device cpu") as raised:
        device_utils.run_on_device_thread(allocate_tensor)
    with pytest.raises(DeviceMemoryError):  # It ends the run, and is not a clip's error.
        to_audio_error(raised.value)


def test_cpu_allocation_failure_is_a_memory_error():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**58)
    assert type(device_utils.to_memory_error(raised.value)) is MemoryError
    assert device_utils.to_memory_error(RuntimeError("shapes differ")) is None
