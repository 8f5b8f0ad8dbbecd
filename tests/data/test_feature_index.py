"""Rerunning ``extract`` preserves the user's edits to its output."""

import csv
import importlib
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import emocnn
from emocnn.api import feature_files
from emocnn.data.feature_index import compute_audio_digest
from emocnn.data.feature_io import read_existing_index, read_features
from emocnn.data.types import Clip
from tests.helpers import CORPORA, synthesize_voice, write_audio

RELEASED = CORPORA.parent / "released"


@pytest.fixture(autouse=True)
def _write_corpus(_use_empty_working_directory):
    for index in range(3):
        write_audio(Path(f"{index}.wav"), synthesize_voice(1, index))
    Path("labels.csv").write_text("file,label,speaker\n0.wav,anger,03\n1.wav,fear,04\n")


def replace_text(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))


def read_labels(name):
    return [clip.label for clip in read_features(Path(name)).build_clips(Path(name))]


@pytest.mark.parametrize(
    ("output", "edited_file", "features"),
    [
        ("f.npy", "f.index.csv", "is09"),
        ("f.csv", "f.csv", "egemaps"),
        ("f.arff", "f.arff", "egemaps"),
    ],
)
def test_edits_are_merged_with_changes_to_the_inputs(output, edited_file, features):
    emocnn.extract("labels.csv", output, features=features)
    replace_text(edited_file, "anger", "boredom")
    replace_text("labels.csv", "fear,04\n", "joy,04\n2.wav,fear,05\n")
    for _ in range(2):
        clips = emocnn.extract("labels.csv", output, features=features).clips
        assert read_labels(output) == [clip.label for clip in clips] == ["boredom", "joy", "fear"]
    emocnn.extract("labels.csv", output, features=features, overwrite=True)
    assert read_labels(output) == ["anger", "joy", "fear"]


def test_cleared_labels_and_added_columns_are_preserved_after_sorting():
    emocnn.extract("labels.csv", "f.npy")
    header, first, second = Path("f.index.csv").read_text().replace("anger", "").splitlines()
    Path("f.index.csv").write_text(f"{header},split,note\n{second},test,=odd\n{first},,\n")
    Path("f.npy").unlink()
    emocnn.extract("labels.csv", "f.npy")
    rows = csv.DictReader(Path("f.index.csv").read_text().splitlines())
    cells = [(row["label"], row["split"], row["note"]) for row in rows]
    assert cells == [("", "", ""), ("fear", "test", "'=odd")]


def test_edited_metadata_is_kept_and_other_metadata_follows_the_inputs():
    Path("labels.csv").write_text("file,label,room\n0.wav,anger,attic\n1.wav,fear,cellar\n")
    emocnn.extract("labels.csv", "f.npy")
    replace_text("f.index.csv", "attic", "hall")
    replace_text("labels.csv", "cellar", "garage")
    emocnn.extract("labels.csv", "f.npy")
    clips = read_features(Path("f.npy")).build_clips(Path("f.npy"))
    assert [clip.metadata for clip in clips] == [{"room": "hall"}, {"room": "garage"}]


def test_saving_from_a_spreadsheet_is_not_an_edit():
    emocnn.extract("labels.csv", "f.npy")
    replace_text("f.index.csv", ",03,", ",3,")
    replace_text("f.index.csv", ",", ";")
    replace_text("labels.csv", "anger", "joy")
    emocnn.extract("labels.csv", "f.npy")
    assert read_labels("f.npy") == ["joy", "fear"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda: replace_text("labels.csv", "anger", "joy"), "here and in the inputs"),
        (lambda: replace_text("labels.csv", "0.wav", "2.wav"), "would get no row"),
        (lambda: Path("0.wav").unlink(), "audio has changed"),
        (lambda: shutil.copy("2.wav", "0.wav"), "audio has changed"),
        (lambda: np.save("f.npy", np.ones((2, 384))), "did not write"),
    ],
)
def test_merge_conflict_is_an_error(change, cause):
    emocnn.extract("labels.csv", "f.npy")
    replace_text("f.index.csv", "anger", "boredom")
    change()
    with pytest.raises(emocnn.UsageError, match=f"{cause}.*--overwrite"):
        emocnn.extract("labels.csv", "f.npy")
    assert "boredom" in Path("f.index.csv").read_text()


def test_deleted_rows_are_not_restored():
    emocnn.extract("labels.csv", "f.npy")
    Path("f.index.csv").write_text("\n".join(Path("f.index.csv").read_text().splitlines()[:2]))
    with pytest.raises(emocnn.UsageError, match="rows were deleted"):
        emocnn.extract("labels.csv", "f.npy")


@pytest.mark.parametrize("output", ["f.csv", "f.arff", "f.parquet"])
def test_table_without_digests_is_replaced_only_if_no_label_is_lost(output):
    emocnn.extract(["0.wav", "1.wav"], output)
    for _ in range(2):
        emocnn.extract("labels.csv", output)
    with pytest.raises(emocnn.UsageError, match=r"1 row, such as 0\.wav.*--overwrite"):
        emocnn.extract(["0.wav", "1.wav"], output, labels=["joy", "fear"], speakers=["3", "4"])
    assert read_labels(output) == ["anger", "fear"]


@pytest.mark.parametrize("output", ["f.npy", "f.csv", "f.arff", "f.parquet"])
@pytest.mark.parametrize("options", [{"votes": ["a", "b"]}, {"targets": ["a", "B c"]}])
def test_rerun_with_segments_votes_and_ratings_is_idempotent(output, options):
    rows = ["0.wav,=x,0.1,0.95,1,valid,3,1,0.1", "1.wav,Nan,,,,test,2,2,1e-7"]
    Path("s.csv").write_text("\n".join(["file,speaker,start,end,channel,split,a,b,B c", *rows]))
    emocnn.extract("s.csv", output, **options)
    first = Path(output).read_bytes()
    emocnn.extract("s.csv", output, **options)
    assert Path(output).read_bytes() == first


def test_unrelated_array_is_not_replaced():
    np.save("f.npy", np.ones((2, 384), np.float32))
    with pytest.raises(emocnn.UsageError, match=r"f\.npy contains data"):
        emocnn.extract("labels.csv", "f.npy")


@pytest.mark.skipif(not RELEASED.is_dir(), reason="../shared/released is missing")
@pytest.mark.parametrize("name", ["0.1.0/feats.npy", "0.1.0/feats.arff", "0.2.0/whisper.npy"])
def test_released_feature_files_are_recognized(name):
    assert read_existing_index(RELEASED / name).rows


def test_changed_audio_is_detected_without_a_change_time(monkeypatch):
    """On Windows, ``st_ctime`` is the creation time."""
    extract_module = importlib.import_module("emocnn.api.extract")
    for module in (extract_module, feature_files):
        monkeypatch.setattr(module, "get_change_time", lambda _: None)
    monkeypatch.setattr(feature_files, "_SPOT_CHECK_COUNT", 1)

    def compute_key():
        return extract_module._get_resume_key(Clip.from_file("1.wav"), compute_audio_digest)

    emocnn.extract("labels.csv", "f.csv")
    key, status = compute_key(), os.stat("1.wav")
    assert compute_key() == key
    Path("1.wav").write_bytes(Path("2.wav").read_bytes().ljust(99_999, b"\0")[: status.st_size])
    os.utime("1.wav", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert compute_key() != key
    with pytest.raises(emocnn.CorpusError, match=r"1\.wav is not the audio"):
        emocnn.train("f.csv")
