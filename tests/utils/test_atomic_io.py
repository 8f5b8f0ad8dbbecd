"""Atomic writes preserve existing data and permissions."""

import os
import stat
from pathlib import Path

import pytest

import emocnn
from emocnn.data.output_paths import validate_output
from emocnn.utils.atomic_io import stream_text, write_atomically, write_text_atomically

requires_posix = pytest.mark.skipif(os.name != "posix", reason="requires POSIX")

ROW = '{"file": "a.wav", "status": "ok"}\n'


def get_mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@requires_posix
@pytest.mark.parametrize("writer", [write_text_atomically, stream_text])
@pytest.mark.parametrize("expected_mode", [0o600, 0o664])
def test_replaced_file_keeps_its_mode_throughout(writer, expected_mode):
    path = Path("out.jsonl")
    path.write_text(ROW)
    path.chmod(expected_mode)
    with writer(path) as file:
        file.write(2 * ROW)
        assert [get_mode(name) for name in os.listdir()] == [expected_mode, expected_mode]
    assert (os.listdir(), get_mode(path), path.read_text()) == (
        ["out.jsonl"],
        expected_mode,
        2 * ROW,
    )


def test_read_only_file_is_not_replaced():
    path = Path("out.jsonl")
    path.write_text(ROW)
    path.chmod(0o444)
    with pytest.raises(emocnn.UsageError, match=r"out\.jsonl cannot be written: .* read-only"):
        validate_output(path)
    with pytest.raises(PermissionError) as exc_info, write_atomically(path):
        pass
    assert (exc_info.value.filename, path.read_text()) == ("out.jsonl", ROW)


@requires_posix
def test_concurrent_writers_do_not_interleave_rows():
    path, other_row = Path("out.jsonl"), ROW.replace("a.wav", "b.wav")
    with stream_text(path) as first:
        print(ROW, end="", file=first, flush=True)
        assert Path("out.jsonl.partial").read_text() == ROW
        with stream_text(path) as second:
            for _ in range(3):
                print(other_row, end="", file=second, flush=True)
                print(ROW, end="", file=first, flush=True)
        assert path.read_text() == 3 * other_row
    assert (os.listdir(), path.read_text()) == (["out.jsonl"], 4 * ROW)


@requires_posix
def test_writing_to_a_redirected_descriptor_keeps_earlier_content():
    Path("log").write_text("earlier\n")
    with open("log", "a") as log, stream_text(Path(f"/dev/fd/{log.fileno()}")) as file:
        file.write(ROW)
    assert Path("log").read_text() == "earlier\n" + ROW
