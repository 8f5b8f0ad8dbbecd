"""Loading clips from directories, manifests and arrays."""

import json
from pathlib import Path

import numpy as np

from emocnn.config import DataConfig
from emocnn.data.loader import load_clips
from tests.data.manifest_helpers import (
    create_files,
    load_labels,
    load_rows,
    load_training_clips,
    write_manifest,
)


def test_label_source_precedence():
    create_files("x/calm/03a01Wa.wav", "x/fear/08b02Tb.wav")
    assert [row[1:] for row in load_rows("x")] == [("anger", "03"), ("sadness", "08")]
    Path("x/labels.csv").write_text("file,label\ncalm/03a01Wa.wav,p\nfear/08b02Tb.wav,q")
    assert load_labels("x") == ["p", "q"]
    assert load_labels("x", pattern="{label}/*") == ["calm", "fear"]
    assert load_labels("x", corpus="EmoDB") == ["anger", "sadness"]


def test_hugging_face_metadata_provides_labels_unless_unrelated():
    create_files("x/train/1.wav", "x/test/1.wav", "y/1.wav", "z/joy/1.wav", "z/fear/1.wav")
    write_manifest("file_name,label", "1.wav,joy", name="x/train/metadata.csv")
    for name in ("x/test/metadata.jsonl", "y/metadata.jsonl"):
        write_manifest(
            json.dumps({"file_name": "1.wav", "label": 2, "speaker": None}), "", name=name
        )
    assert [(clip.label, clip.split) for clip in load_training_clips("x")] == [
        ("2", "test"),
        ("joy", "train"),
    ]
    assert load_rows("y") == [("y/1.wav", "2", None)]
    for unrelated in ("speaker,age\nana,3", "file_name,text\njoy/1.wav,hello"):
        write_manifest(unrelated, name="z/metadata.csv")
        assert [clip.label for clip in load_training_clips("z")] == ["fear", "joy"]


def test_label_list_provides_ratings_for_arrays():
    config = DataConfig([[1, 2], [None, 3]], targets=["a", "v"], sample_rate=16_000)
    clips = load_clips([np.zeros(9), np.zeros(9)], config)
    assert [clip.ratings for clip in clips] == [{"a": 1, "v": 2}, {"v": 3}]
