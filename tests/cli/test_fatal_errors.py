"""The command exits without a traceback on an interrupt, exhausted memory or a full disk."""

import os
import signal
import subprocess
import sys

import pytest

from tests.helpers import COMMAND, SAMPLE_PATH

requires_posix = pytest.mark.skipif(os.name != "posix", reason="requires POSIX")

IMPORT_HOOK_SCRIPT = """
import signal, sys
class ImportHook:
    def __del__(self):
        {destructor}
    def find_spec(self, name, *_):
        if name == {module!r}:
            {action}
sys.meta_path.insert(0, ImportHook())
from emocnn.__main__ import main
main()
"""


def run_with_import_hook(module, action, destructor="pass"):
    script = IMPORT_HOOK_SCRIPT.format(module=module, action=action, destructor=destructor)
    return subprocess.run(
        [sys.executable, "-c", script, "predict", SAMPLE_PATH],
        capture_output=True,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


@requires_posix
@pytest.mark.parametrize(
    ("module", "action", "destructor"),
    [
        ("typer", "signal.raise_signal(2)", "pass"),
        ("numpy", "signal.raise_signal(15)", "pass"),
        ("numpy", "exec('try: signal.raise_signal(2)\\nexcept: raise ImportError')", "pass"),
        ("numpy", "ImportHook().is_enabled = True", "vars(self) and signal.raise_signal(2)"),
    ],
)
def test_interrupt_during_startup_prints_nothing(module, action, destructor):
    process = run_with_import_hook(module, action, destructor)
    assert (process.returncode, process.stderr.strip()) == (130, "")


@requires_posix
def test_out_of_memory_error_is_one_line():
    process = run_with_import_hook("numpy", "raise MemoryError")
    assert process.returncode == 1
    assert process.stderr.startswith("Error: out of memory") and process.stderr.count("\n") == 1


@requires_posix
def test_gpu_out_of_memory_outside_a_batch_is_one_line():
    process = run_with_import_hook(
        "numpy", "sys.meta_path.pop(0); raise RuntimeError('CUDA out of memory')"
    )
    assert process.returncode == 1
    assert process.stderr.startswith("Error: the GPU is out of") and process.stderr.count("\n") == 1


@requires_posix
def test_full_temporary_directory_is_named(toy_corpus, tmp_path):
    script = (
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000));"
        "from emocnn.__main__ import main; main()"
    )
    command = [sys.executable, "-c", script, "train", toy_corpus, "--plain"]
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert process.returncode == 1
    assert f"Error: the temporary directory {tmp_path} is full" in process.stderr


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="requires /dev/full")
def test_full_standard_output_is_named():
    with open("/dev/full", "w") as full_device:
        command = [*COMMAND, "predict", "missing.wav", "--model", "is09"]
        process = subprocess.run(command, stdout=full_device, stderr=subprocess.PIPE, text=True)
    assert "Error: standard output: No space left" in process.stderr
