"""Device selection and torch backend settings. Selecting the CPU does not import torch."""

import os
import platform
import sys
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Literal

from emocnn.errors import DeviceMemoryError, EmocnnError, InferenceError, UsageError
from emocnn.utils.text import describe_error

if TYPE_CHECKING:
    import numpy as np
    import torch

Device = Literal["auto", "cpu", "cuda", "mps"]

_GPU_DEVICES: tuple[Device, ...] = ("cuda", "mps")
# NVIDIA's and AMD's drivers on Linux, any GPU under WSL, and NVIDIA's driver on Windows.
_DRIVER_PATHS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", r"%SystemRoot%\System32\nvcuda.dll")
# Only CUDA's caching allocator has an exception class. Other allocators differ in their messages.
_GPU_ALLOCATION_FAILURES = ("out of memory", "_STATUS_ALLOC_FAILED")
_CPU_ALLOCATION_FAILURES = ("DefaultCPUAllocator", "Failed to allocate memory", "bad_alloc")
_DEVICE_THREAD = ThreadPoolExecutor(1, "emocnn-device")  # The thread starts on first use.

_reported_devices: set[Device] = set()


def select_device(requested: Device, log_warning: Callable[[str], None]) -> Device:
    """Resolve ``auto`` to a working GPU or the CPU. Raise ``UsageError`` if a named GPU fails."""
    if requested == "cpu" or (requested == "auto" and not _has_gpu_driver()):
        return "cpu"
    import torch

    if requested != "auto":
        unavailable = f"torch {torch.__version__} finds no {requested} device"
        if failure := _probe_device(requested) if _is_available(requested) else unavailable:
            raise UsageError(f"{failure}; use --device cpu or auto")
        return requested
    for device in filter(_is_available, _GPU_DEVICES):
        if not (failure := _probe_device(device)):
            return device
        if device not in _reported_devices:
            _reported_devices.add(device)
            log_warning(f"Warning: using the CPU, because {failure}")
    return "cpu"


def describe_device(device: str) -> str:
    """Return ``device``, with the GPU's model name for CUDA."""
    if device != "cuda":
        return device
    import torch

    return f"cuda ({torch.cuda.get_device_name()})"


def run_on_device_thread[Result](function: Callable[[], Result]) -> Result:
    """Call ``function`` on the single GPU thread: Metal aborts if two threads use it at once."""
    try:
        return _DEVICE_THREAD.submit(function).result()
    except RuntimeError as error:
        if memory_error := to_memory_error(error):
            raise memory_error from error
        raise


@contextmanager
def translate_model_errors(component: str, device: str) -> Iterator[None]:
    """Raise ``InferenceError`` if ``component`` fails on ``device``. emocnn's errors propagate.

    Inputs are validated before they reach a model, so the next clip would fail in the same way.
    """
    try:
        yield
    except EmocnnError:
        raise
    except Exception as error:
        memory_error = error if isinstance(error, MemoryError) else to_memory_error(error)
        if isinstance(memory_error, DeviceMemoryError):
            raise memory_error from error
        if memory_error:
            message = f"{component} is out of memory; free some memory, or use fewer --jobs"
        else:
            message = f"{component} failed on the {device} device ({describe_error(error)})"
            message += "" if device == "cpu" else "; use --device cpu"
        raise InferenceError(message) from error


def copy_to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Return ``array`` on ``device``. Unlike a plain copy, it does not wait for CUDA's kernels."""
    import torch

    if device.type != "cuda":
        return torch.from_numpy(array).to(device)
    return torch.from_numpy(array).pin_memory().to(device, non_blocking=True)


@contextmanager
def enable_fast_matmul() -> Iterator[None]:
    """Use oneDNN for matrix products on recent AMD CPUs, where MKL takes over twice as long.

    Allowing bfloat16 is the only way to select oneDNN. It uses bfloat16 only with AMX, so no
    precision is lost on a CPU without AMX.
    """
    import torch

    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    capabilities, previous_precision = torch.cpu.get_capabilities(), matmul.fp32_precision
    if capabilities.get("avx512_bf16") and not capabilities.get("amx_bf16"):
        matmul.fp32_precision = "bf16"
    try:
        yield
    finally:
        matmul.fp32_precision = previous_precision


@contextmanager
def enable_determinism(device: str) -> Iterator[None]:
    """Use deterministic kernels on CUDA, which otherwise sums gradients in a varying order."""
    import torch

    if device != "cuda" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def is_out_of_memory(error: RuntimeError) -> bool:
    """Return whether ``error`` reports a failed allocation on a GPU."""
    return any(marker in str(error) for marker in _GPU_ALLOCATION_FAILURES)


def to_memory_error(error: Exception) -> MemoryError | None:
    """Translate a failed allocation in torch or onnxruntime. Return None for any other error."""
    if isinstance(error, RuntimeError) and is_out_of_memory(error):
        return DeviceMemoryError()
    if any(marker in str(error) for marker in _CPU_ALLOCATION_FAILURES):
        return MemoryError()
    return None


def _has_gpu_driver() -> bool:
    if sys.platform == "darwin":
        return platform.machine() == "arm64"
    return any(os.path.exists(os.path.expandvars(path)) for path in _DRIVER_PATHS)


def _is_available(device: Device) -> bool:
    import torch

    return bool((torch.cuda if device == "cuda" else torch.backends.mps).is_available())


@cache
def _probe_device(device: Device) -> str | None:
    """Run one operation on ``device``, and return an error message if it fails.

    torch reports a GPU as available even if this build has no kernels for its architecture.
    """
    import torch

    def run_operation() -> None:
        matrix = torch.ones(2, 2, device=device)
        (matrix @ matrix).sum().item()  # item() waits for the kernels, and so raises their errors.

    try:
        with warnings.catch_warnings(action="ignore"):
            _DEVICE_THREAD.submit(run_operation).result()
    except Exception as error:  # CUDA's initialization errors have no narrower base class.
        cause = describe_error(error)
        return f"torch {torch.__version__} cannot run on the {device} device ({cause})"
    return None
