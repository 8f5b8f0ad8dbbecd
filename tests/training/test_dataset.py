"""The dataset's temporary directory."""

import os
import subprocess
import time

import pytest

from tests.helpers import COMMAND


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_temporary_features_are_removed_after_sigkill(toy_corpus, tmp_path):
    command = [*COMMAND, "train", toy_corpus, "--plain", "--epochs", "9999"]
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=environment) as process:
        try:
            next(line for line in process.stderr if line.startswith(b"Epoch 1:"))
            assert list(tmp_path.glob("emocnn-*/*.rows"))
        finally:
            process.kill()
    deadline = time.monotonic() + 20
    while list(tmp_path.glob("emocnn-*")) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not list(tmp_path.glob("emocnn-*"))
