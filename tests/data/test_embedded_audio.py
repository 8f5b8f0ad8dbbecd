"""Hugging Face Parquet: label names, shards, and audio that is read on demand."""

import json
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

import emocnn
from emocnn.api.data import load_labeled_data
from emocnn.audio.decode import AudioReader
from emocnn.callbacks import Observer
from emocnn.config import DataConfig
from emocnn.data import embedded_audio
from emocnn.data.loader import iter_input_files
from emocnn.errors import AudioError, CorpusError, UsageError
from tests.data.manifest_helpers import create_files, load_prediction_clips, load_training_clips
from tests.helpers import CASES, SAMPLE_PATH, SAMPLE_RATE, read_audio, requires_inputs

CLASS_LABEL = {"names": ["anger", "joy"], "_type": "ClassLabel"}


def write_shard(name="data/train-00000-of-00001.parquet", features=None, options=None, **columns):
    metadata = features and {"huggingface": json.dumps({"info": {"features": features}})}
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pyarrow.table(columns, metadata=metadata), name, **(options or {}))
    return name


def build_audio(count, content=b"RIFF"):
    return [{"bytes": content, "path": f"{index}.wav"} for index in range(count)]


def read_bytes(clip):
    with clip.source.open() as file:
        return file.read()


def test_class_labels_are_names_and_the_audio_column_outranks_a_path():
    features = {"label": CLASS_LABEL, "gender": {"names": ["f", "m"], "_type": "ClassLabel"}}
    columns = {"file": ["/x/a.wav"] * 3, "label": [1, 0, -1], "gender": [0, 1, 0]}
    name = write_shard(features=features, speech=build_audio(3), tokens=[[1]] * 3, **columns)
    clips = load_training_clips(name)
    assert [(c.file, c.label, c.metadata["gender"]) for c in clips] == [
        (f"{name}/0.wav", "joy", "f"),
        (f"{name}/1.wav", "anger", "m"),
    ]
    with pytest.raises(CorpusError, match="row 2: column 'label' has the class index 2"):
        load_training_clips(write_shard(features=features, audio=build_audio(2), label=[0, 2]))


def test_class_names_are_read_from_the_dataset_card_without_schema_metadata():
    write_shard(audio=build_audio(2), label=[1, 0])
    features = [
        {"name": "audio", "dtype": "audio"},
        {"name": "label", "dtype": {"class_label": {"names": {"1": "joy", "0": "anger"}}}},
    ]
    Path("README.md").write_text(f"---\ndataset_info:\n  features: {features}\n---\n# Title: [")
    assert [clip.label for clip in load_training_clips(".")] == ["joy", "anger"]


@pytest.mark.parametrize("has_statistics", [True, False])
def test_rows_with_null_or_repeated_fields_keep_their_own_audio(has_statistics):
    create_files("data/b.wav")
    cells = [(b"1", "x/a.wav"), (b"2", "y/a.wav"), (b"3", None), (None, "b.wav"), (b"4", "../..")]
    audio = [{"bytes": content, "path": path} for content, path in cells] + [None]
    options = {"write_statistics": has_statistics, "row_group_size": 3}
    clips = load_prediction_clips(write_shard("data/t.parquet", audio=audio, options=options))
    assert [clip.file.removeprefix("data/t.parquet/") for clip in clips] == [
        *("row 1/a.wav", "row 2/a.wav", "row 3", "data/b.wav", "row 5")
    ]
    assert list(map(read_bytes, clips)) == [b"1", b"2", b"3", b"", b"4"]


@pytest.mark.parametrize("row_group_size", [7, 1000])
def test_any_access_order_returns_each_rows_bytes(row_group_size, monkeypatch):
    monkeypatch.setattr(embedded_audio, "_MAX_CACHE_BYTES", 300)
    generator = random.Random(row_group_size)
    contents = [generator.randbytes(generator.randrange(1, 200)) for _ in range(60)]
    for index in (0, 1):
        audio = contents[30 * index :][:30]
        write_shard(f"d/{index}.parquet", audio=audio, options={"row_group_size": row_group_size})
    clips = pickle.loads(pickle.dumps(load_prediction_clips("d")))
    indices = generator.choices(range(60), k=200)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda i: read_bytes(clips[i]), indices)) == [
            contents[i] for i in indices
        ]


def test_audio_is_streamed_with_bounded_memory():
    audio = [{"bytes": np.random.default_rng(i).bytes(2**18), "path": None} for i in range(80)]
    options = {"write_batch_size": 1, "use_dictionary": False}
    name, baseline = write_shard(audio=audio, options=options), pyarrow.total_allocated_bytes()
    clips = load_prediction_clips(name)
    assert len(pickle.dumps(clips)) < 2**16
    for clip, expected in zip(clips, audio, strict=True):
        assert read_bytes(clip) == expected["bytes"]
        assert pyarrow.total_allocated_bytes() - baseline < 6 * 2**20  # Of 20 MB.
    assert [path.name for path in Path().rglob("*.*")] == [Path(name).name]


def test_replaced_file_is_an_error_and_not_another_rows_audio():
    (clip,) = load_prediction_clips(write_shard(audio=[b"old"]))
    (new_clip,) = load_prediction_clips(write_shard(audio=[b"new audio"]))
    with pytest.raises(AudioError, match="the file changed"):
        read_bytes(clip)
    assert read_bytes(new_clip) == b"new audio"


def test_row_name_is_an_input_whose_parquet_file_is_protected():
    name = write_shard(audio=[{"bytes": b"1", "path": "a.wav"}, {"bytes": b"2", "path": "b.wav"}])
    clips = load_prediction_clips(inputs := [f"./{name}/b.wav"])
    assert list(map(read_bytes, clips)) == [b"2"]
    assert Path(name) in map(Path, iter_input_files(inputs, None, clips))


def test_decoded_arrays_are_audio():
    signal = read_audio()
    audio = [{"array": signal.tolist(), "sampling_rate": SAMPLE_RATE, "path": None}]
    (clip,) = load_prediction_clips(write_shard(audio=audio))
    actual, expected = (
        AudioReader(c.source).read_signal(c.segment, max_minutes=1)
        for c in (clip, *load_prediction_clips(SAMPLE_PATH))
    )
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("template", ["data/{}-0000{}-of-00002.parquet", "en/{}/000{}.parquet"])
def test_shards_are_one_corpus_with_splits(template):
    for split in ("train", "validation", "test_clean", "test_other"):
        for index in (0, 1):
            columns = {"audio": build_audio(1), "label": ["joy"], "speaker_id": [split]}
            write_shard(f"set/{template.format(split, index)}", **columns)
    clips = load_training_clips("set")
    assert len(clips) == 8 and len({clip.corpus for clip in clips}) == 1
    assert {(clip.speaker, clip.split, clip.fold) for clip in clips} == {
        ("train", "train", None),
        ("validation", "dev", None),
        ("test_clean", "test", "test_clean"),
        ("test_other", "test", "test_other"),
    }
    assert not any(c.split or c.fold for c in load_training_clips("set", columns={"split": ""}))


def test_parts_that_are_not_splits_can_be_folds():
    for name in ("session1", "session2"):
        write_shard(f"set/{name}-00000-of-00001.parquet", audio=build_audio(1), label=["joy"])
    clips = load_training_clips("set", columns={"fold": "part"})
    assert [(clip.split, clip.fold) for clip in clips] == [(None, "session1"), (None, "session2")]


def test_missing_shard_is_reported_and_a_corrupt_one_is_an_error():
    write_shard("set/data/train-00000-of-00002.parquet", audio=build_audio(1), label=["joy"])
    load_training_clips("set", observer=(observer := Mock(spec=Observer)))
    assert "Only 1 of the 2 shards of train" in str(observer.note.call_args_list)
    Path("set/data/train-00001-of-00002.parquet").write_text("a Git LFS pointer")
    with pytest.raises(CorpusError, match=r"00001-of-00002\.parquet cannot be read as Parquet"):
        load_training_clips("set")


def test_mapped_path_column_outranks_embedded_audio():
    create_files("data/a.wav")
    name = write_shard(audio=build_audio(1), path=["a.wav"])
    assert load_prediction_clips(name, columns={"file": "path"})[0].file == "data/a.wav"


def test_ambiguous_dataset_is_an_error():
    for language in ("de", "en"):
        write_shard(f"set/{language}/train-00000-of-00001.parquet", audio=build_audio(1))
    with pytest.raises(CorpusError, match="several datasets, set/de, set/en"):
        load_prediction_clips("set")
    name = write_shard(clean=build_audio(1, b"1"), noisy=build_audio(1, b"2"))
    with pytest.raises(CorpusError, match="audio columns 'clean' and 'noisy'"):
        load_prediction_clips(name)
    assert read_bytes(*load_prediction_clips(name, columns={"file": "noisy"})) == b"2"


def test_feature_file_finds_its_embedded_audio_after_a_move():
    audio = build_audio(2, SAMPLE_PATH.read_bytes())
    name = write_shard("a/set/train.parquet", audio=audio, label=["joy", "fear"])
    with pytest.raises(UsageError, match="input"):
        emocnn.extract("a/set", output=name, overwrite=True)
    emocnn.extract("a/set", output="a/features/feats.npy")
    np.testing.assert_array_equal(
        np.load("a/features/feats.npy")[0], emocnn.extract([SAMPLE_PATH]).values[0]
    )
    Path("a").rename("b")
    data = load_labeled_data(["b/features/feats.npy"], DataConfig())
    assert data.has_audio and read_bytes(data.clips[1]) == audio[1]["bytes"]
    assert read_bytes(load_prediction_clips("b/features/feats.index.csv")[1]) == audio[1]["bytes"]
    write_shard("b/set/train.parquet", audio=build_audio(2), label=["joy", "fear"])
    with pytest.raises(CorpusError, match="audio was renamed or changed"):
        load_labeled_data(["b/features/feats.npy"], DataConfig())


@requires_inputs
def test_predictions_equal_those_of_the_unpacked_files():
    directory = CASES / "layouts/hf"
    assert [clip.label for clip in load_training_clips(directory)] == ["anger", "neutral"]
    rows = parquet.read_table(*directory.glob("data/*")).to_pylist()
    model = emocnn.load("is09")
    expected = model.predict([row["audio"]["bytes"] for row in rows])
    assert [p.probabilities for p in model.predict(directory)] == [
        p.probabilities for p in expected
    ]
