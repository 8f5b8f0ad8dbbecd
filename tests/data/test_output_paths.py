"""Validation of output paths, and recognition of emocnn's own outputs."""

import io
import os
import shutil
from functools import partial
from pathlib import Path
from typing import get_args

import numpy as np
import onnx
import pyarrow
import pytest
from matplotlib.figure import Figure
from pyarrow import parquet
from safetensors.numpy import save

import emocnn
from emocnn.data.output_paths import OutputKind, is_recognized, validate_output
from emocnn.reports.plots import save_figure
from emocnn.reports.readers import is_results_file
from tests.helpers import SAMPLE_PATH


def write_to_bytes(writer):
    writer(buffer := io.BytesIO())
    return buffer.getvalue()


FOREIGN_FILES = {
    "note.txt": b"call Ann\n",
    "form.txt": b"FORM 12 is due\n",
    "note.csv": b"keep",
    "note.csv.partial": b"keep",
    "settings.json": b'{"file": "a.wav", "status": "ok"}',
    "list.json": b"[\n1\n]",
    "jobs.csv": b"file,status,message\na.wav,ok,\n",
    "labels.txt": b"0.000\t1.610\tAnn\n",
    "annotations.txt": b"0.000000\t1.610000\tanger\n",
    "table.txt": "My notes\nclip.wav  anger  ████▍ 44%\n".encode(),
    "talk.srt": b"1\n00:00:01,000 --> 00:00:02,000\nUp (50%) since May\n",
    "blank.TextGrid": b'File type = "ooTextFile"\nname = "words"\ntext = ""\n',
    "page.html": b"<!doctype html>\n<title>My emocnn notes</title>",
    "array.npy": write_to_bytes(
        lambda file: np.save(file, np.random.default_rng(0).random((99, 384)))
    ),
    "weights.safetensors": save({"weight": np.random.default_rng(0).random(50_000, np.float32)}),
    "table.parquet": write_to_bytes(partial(parquet.write_table, pyarrow.table({"file": ["a"]}))),
    "graph.onnx": onnx.helper.make_model(onnx.GraphProto()).SerializeToString(),
    **{
        f"figure.{format}": write_to_bytes(partial(Figure().savefig, format=format))
        for format in ("png", "svg", "pdf")
    },
}


@pytest.mark.parametrize("name", FOREIGN_FILES)
def test_foreign_file_requires_overwrite(name):
    (path := Path(name)).write_bytes(FOREIGN_FILES[name])
    assert not any(is_recognized(path, kind) for kind in get_args(OutputKind) if kind != "results")
    assert not is_results_file(path, "audacity", ["anger"])
    with pytest.raises(emocnn.UsageError, match="--overwrite"):
        validate_output(path, [], "model")
    validate_output(path, [], "model", overwrite=True)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("take", SAMPLE_PATH.read_bytes()),
        ("out.csv", SAMPLE_PATH.read_bytes()),
        ("out.csv", bytes(range(256))),
        ("labels.csv", b"file,label,speaker\na.wav,anger,1\n"),
        ("labels.csv", "file\tlabel\na.wav\tanger".encode("utf-16")),
        ("labels.xlsx", b"PK\3\4" + bytes(50)),
        ("photo.png", b"\x89PNG\r\n\x1a\n" + bytes(50)),
        ("call.json", b'{\n"text": "Hello", "segments": []\n}'),
        ("call.vtt", b"WEBVTT\n\n00:01.000 --> 00:02.000\nHello\n"),
        ("call.txt", b"1.000000\t2.000000\tAnna\n"),
        ("script.py", b"print(1)\n"),
    ],
    ids=range(11),
)
def test_user_file_is_not_replaced(name, content):
    Path(name).write_bytes(content)
    with pytest.raises(emocnn.UsageError, match=f"{name} contains "):
        validate_output(Path(name))


@pytest.mark.skipif(os.name != "posix", reason="requires POSIX")
def test_unwritable_output_is_rejected_with_its_cause():
    Path("file").touch()
    Path("loop").symlink_to("loop")
    for name, cause in (
        ("file/out.csv", "Not a directory"),
        ("loop", "symbolic links"),
        (f"new/{'x' * 300}.csv", "too long"),
    ):
        with pytest.raises(emocnn.UsageError, match=f"^{name} cannot be written: .*{cause}"):
            validate_output(Path(name))
    validate_output(Path("new/directory/out.csv"))
    assert sorted(os.listdir()) == ["file", "loop"]


def test_outputs_of_train_and_evaluate_are_recognized_as_their_own_kind(toy_corpus, is09_model):
    outputs = {"json": "a.json", "predictions": "a.csv", "report": "a.html"}
    files = sorted(toy_corpus.glob("*.wav"))[:4]
    options = {"model": "is09", "labels": ["anger", "fear"] * 2, "report_audio": False}
    emocnn.evaluate(files, **outputs, **options)
    shutil.copy(is09_model.path, "a.safetensors")
    for name in ("a.png", "a.pdf"):
        save_figure(Figure(), Path(name))
    kinds = {
        path.suffix: [kind for kind in get_args(OutputKind) if is_recognized(path, kind)]
        for path in Path().glob("a.*")
    }
    assert kinds == {
        ".json": ["evaluation"],
        ".csv": ["predictions"],
        ".html": ["page"],
        ".safetensors": ["model"],
        ".png": ["plot"],
        ".pdf": ["plot"],
    }
    with pytest.raises(emocnn.UsageError, match=r"cannot be written as \.xlsx"):
        emocnn.evaluate(files, predictions="a.xlsx", **options)
