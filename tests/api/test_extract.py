"""``extract``: agreement with openSMILE's API, every file format, and resumption."""

import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import opensmile
import pytest
from pyarrow import parquet
from scipy.io import arff

import emocnn
from emocnn.api.data import load_labeled_data
from emocnn.audio.decode import AudioReader
from emocnn.callbacks import NULL_OBSERVER, CollectingObserver
from emocnn.config import DataConfig
from emocnn.data.types import Clip
from emocnn.features import is09
from emocnn.features.reader import map_clips
from tests.evaluation.synthetic_data import read_csv
from tests.helpers import (
    EMODB,
    ROOT,
    SAMPLE_PATH,
    SAMPLE_RATE,
    read_audio,
    requires_corpora,
    run_cli,
    synthesize_voice,
    write_audio,
)


class InterruptingObserver(emocnn.Observer):
    """Records the step count of a task, and raises KeyboardInterrupt at ``stop_index``."""

    def __init__(self, stop_index=None):
        self.stop_index, self.total = stop_index, None

    def track(self, items, task, total):
        self.total = total
        for index, item in enumerate(items):
            if index == self.stop_index:
                raise KeyboardInterrupt
            yield item


def extract_with_opensmile(files):
    return opensmile.Smile(opensmile.FeatureSet.IS09).process_files(list(map(str, files)))


def load_features(path, **options):
    return load_labeled_data([path], DataConfig(**options), keep_rows=True)


def test_rows_and_column_names_equal_opensmile(toy_corpus, toy_features):
    expected = extract_with_opensmile(sorted(toy_corpus.glob("*.wav")))
    rows = np.load(toy_features)
    assert rows.dtype == np.float32
    assert np.array_equal(rows, expected.to_numpy())
    assert list(is09.COLUMNS) == list(expected.columns)


@requires_corpora
def test_rows_equal_opensmile_on_real_speech():
    files = sorted(EMODB.rglob("*.flac"))[::9]
    assert np.array_equal(emocnn.extract(files).values, extract_with_opensmile(files).to_numpy())


def test_full_scale_samples_saturate():
    clipped = np.clip(read_audio() * 9, -1, 1)
    int16_range = np.minimum(clipped, 32767 / 32768)
    assert np.array_equal(*emocnn.extract([clipped, int16_range], sample_rate=SAMPLE_RATE).values)


def test_invalid_file_does_not_misalign_rows_and_labels():
    for name, seed in (("anger/a.wav", 1), ("fear/c.wav", 2)):
        write_audio(Path("audio", name), synthesize_voice(1, seed))
    Path("audio/anger/b.wav").write_bytes(b"")
    write_audio(Path("audio/fear/a.wav"), np.zeros(SAMPLE_RATE))
    process = run_cli("extract", "audio", "-o", "feats.npy")
    assert process.returncode == 1
    assert "b.wav (error): the file is empty" in process.stderr
    assert "a.wav (no_speech)" in process.stderr
    index = read_csv("feats.index.csv")
    assert [row["label"] for row in index] == ["anger", "fear"]
    expected = extract_with_opensmile(row["file"] for row in index).to_numpy()
    assert np.array_equal(np.load("feats.npy"), expected)


@pytest.mark.parametrize("suffix", [".npy", ".csv", ".parquet", ".arff"])
def test_every_format_round_trips_exactly(suffix, toy_corpus):
    files = sorted(toy_corpus.glob("*.wav"))[:4]
    labels = ["=sum(a1)", "it's, \\ odd", "ärger", "-1"]
    extraction = emocnn.extract(files, f"out/f{suffix}", labels=labels, speakers=list("abab"))
    data, expected = load_features(f"out/f{suffix}"), emocnn.extract(files).values
    assert np.array_equal(data.rows, expected)
    assert np.array_equal(extraction.values, expected)
    assert [(c.label, c.speaker) for c in data.clips] == list(zip(labels, "abab", strict=True))
    assert all(map(os.path.samefile, files, (clip.file for clip in data.clips), strict=True))


def test_pyarrow_and_scipy_read_the_output(toy_corpus, toy_features):
    for suffix in ("parquet", "arff"):
        emocnn.extract(toy_corpus, f"f.{suffix}")
    expected = np.load(toy_features)[:, is09.COLUMNS.index("F0_sma_amean")]
    assert np.array_equal(parquet.read_table("f.parquet")["F0_sma_amean"], expected)
    # scipy does not support string attributes, so the file column is removed.
    header, rows = Path("f.arff").read_text().split("@data\n")
    header = header.replace("@attribute file string\n", "").replace("fold string", "fold numeric")
    rows = "".join(row.split(",", 1)[1] for row in rows.splitlines(True))
    Path("g.arff").write_text(f"{header}@data\n{rows}".replace("'", ""))
    assert np.allclose(arff.loadarff("g.arff")[0]["F0_sma_amean"], expected)


def test_smilextract_arff_columns_are_matched_by_name(toy_features):
    rows, labels = np.load(toy_features)[:4], ["anger", "fear"] * 2
    lines = ["@relation 'openSMILE_features'", "", "@attribute name string"]
    lines += [f"@attribute {name} numeric" for name in reversed(is09.COLUMNS)]
    lines += ["@attribute class {anger,fear}", "", "@data", ""]
    for row, label in zip(rows, labels, strict=True):
        lines.append(",".join(["'unknown'", *(f"{value:e}" for value in row[::-1]), label]))
    Path("smile.arff").write_text("\n".join(lines))
    data = load_features("smile.arff", sample_rate=SAMPLE_RATE)
    assert [clip.label for clip in data.clips] == labels
    assert np.allclose(data.rows, rows, rtol=1e-6)


def test_index_with_a_different_row_count_is_rejected(toy_features):
    np.save("feats.npy", np.load(toy_features)[1:])
    shutil.copy(toy_features.with_suffix(".index.csv"), ".")
    with pytest.raises(emocnn.CorpusError, match=r"47 rows but feats\.index\.csv has 48"):
        load_features("feats.npy")


def test_segments_of_one_channel_are_decoded_in_one_pass(monkeypatch):
    def open_reader(source, **options):
        opened.append(source.name)
        return AudioReader(source, **options)

    left, right, opened = read_audio(), read_audio()[::-1], []
    write_audio(Path("call.wav"), np.stack([left, right], axis=1))
    write_audio(Path("other.wav"), left)
    rows = ["call.wav,2,3,1", "other.wav,,,", "call.wav,0.5,0:02,1", "call.wav,0.25,2.5,2"]
    rows += ["call.wav,9,10,1", "gone.wav,0,1,", "gone.wav,1,2,", "call.wav,1,,1"]
    Path("rows.csv").write_text("\n".join(["file,start,end,channel", *rows]))
    signals = [left[32000:48000], left, left[8000:32000], right[4000:40000], left[16000:]]
    expected = emocnn.extract(signals, sample_rate=SAMPLE_RATE).values
    monkeypatch.setattr("emocnn.features.recording.AudioReader", open_reader)
    extraction = emocnn.extract("rows.csv", "f.npy", jobs=3)
    assert np.array_equal(extraction.values, expected)
    assert [clip.file[:8] for clip in extraction.skipped] == ["call.wav", "gone.wav", "gone.wav"]
    assert sorted(opened) == ["call.wav", "call.wav", "gone.wav", "other.wav"]


@pytest.mark.parametrize("exception", [MemoryError, ValueError("odd\nshape")])
def test_exception_skips_only_its_clip(exception, toy_corpus):
    clips = list(map(Clip.from_file, sorted(toy_corpus.glob("*.wav"))[:3]))

    def fail_on_second_clip(clip, signal):
        if clip is clips[1]:
            raise exception

    observer = CollectingObserver(NULL_OBSERVER)
    results = map_clips(clips, fail_on_second_clip, jobs=2, observer=observer)
    assert [clip for clip, _ in results] == clips[::2]
    assert [(s.file, s.status) for s in observer.skipped_clips] == [(clips[1].file, "error")]


def test_each_in_memory_input_is_one_clip():
    content = SAMPLE_PATH.read_bytes()
    inputs = [read_audio().tolist(), content, io.BytesIO(content), read_audio()]
    expected = emocnn.extract(SAMPLE_PATH).values
    for value in inputs:
        assert np.array_equal(emocnn.extract(value, sample_rate=16000.0).values, expected)
    assert len(emocnn.extract(inputs, "f.npy", sample_rate=SAMPLE_RATE).values) == 4


def test_interrupted_run_keeps_the_previous_output_and_resumes_without_stale_rows(toy_corpus):
    shutil.copytree(toy_corpus, "audio")
    files = sorted(Path("audio").glob("*.wav"))
    emocnn.extract(files[:2], "feats.npy")
    with pytest.raises(KeyboardInterrupt):
        emocnn.extract("audio", "feats.npy", observer=InterruptingObserver(stop_index=30))
    assert np.load("feats.npy").shape == (2, 384)
    write_audio(files[0], synthesize_voice(1, 99))
    emocnn.extract("audio", "feats.npy", observer=(observer := InterruptingObserver()))
    assert observer.total == 48 - 30 + 1
    assert np.array_equal(np.load("feats.npy"), emocnn.extract("audio").values)
    assert sorted(os.listdir()) == ["audio", "feats.index.csv", "feats.npy"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs RLIMIT_FSIZE")
def test_full_disk_keeps_the_previous_output(toy_corpus):
    emocnn.extract(toy_corpus, "feats.csv")
    expected = Path("feats.csv").read_bytes()
    script = (
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (99999,) * 2);"
        "from emocnn.__main__ import main; main()"
    )
    command = [sys.executable, "-c", script, "extract", toy_corpus, "-o", "feats.csv"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, "Traceback" in process.stderr) == (1, False)
    assert "Error: " in process.stderr
    assert Path("feats.csv").read_bytes() == expected


@pytest.mark.parametrize("input_path", ["audio", "audio/labels.csv"])
def test_output_never_replaces_an_input(input_path, toy_corpus):
    shutil.copytree(toy_corpus, "audio")
    with pytest.raises(emocnn.UsageError, match="one of the inputs"):
        emocnn.extract(input_path, "audio/labels.csv")


def test_non_ascii_install_path_is_supported(tmp_path):
    site_directory = tmp_path / "Zoë 音"
    shutil.copytree(Path(opensmile.__file__).parent, site_directory / "opensmile")
    shutil.copytree(ROOT / "emocnn", site_directory / "emocnn")
    shutil.copytree(ROOT / "models/builtin", site_directory / "emocnn/builtin")  # As in a wheel.
    assert run_cli("extract", SAMPLE_PATH, env={"PYTHONPATH": str(site_directory)}).returncode == 0
    assert np.array_equal(np.load("feats.npy"), extract_with_opensmile([SAMPLE_PATH]).to_numpy())
