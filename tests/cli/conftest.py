import os
import signal
import subprocess
import sys
from unittest import mock

import pytest

from emocnn.cli.app import main
from tests.helpers import COMMAND


@pytest.fixture
def run_main(monkeypatch, capsys):
    """``run_cli`` in this process, through the same error boundary."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["emocnn", *map(str, arguments)])
        with mock.patch.dict(os.environ), pytest.raises(SystemExit) as exit_info:
            main()
        return subprocess.CompletedProcess(sys.argv, exit_info.value.code, *capsys.readouterr())

    return run_command


@pytest.fixture
def start_cli():
    """Start the command in a subprocess whose standard streams are pipes."""

    def start_process(*arguments):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        # In a background job SIGINT is ignored, and the subprocess would inherit that.
        previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            return subprocess.Popen([*COMMAND, *map(str, arguments)], **pipes)
        finally:
            signal.signal(signal.SIGINT, previous_handler)

    return start_process
