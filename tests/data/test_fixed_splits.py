"""Fixed splits from input and directory names, and directory names that are not classes."""

import gzip
import json
import ntpath
from collections import Counter
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import numpy as np
import pytest

import emocnn
from emocnn.api.data import load_labeled_data
from emocnn.callbacks import NULL_OBSERVER, CollectingObserver
from emocnn.cli.evaluate import print_evaluation
from emocnn.config import DataConfig
from emocnn.data import fixed_splits
from emocnn.data.corpora import infer_labels
from emocnn.data.loader import load_clips
from emocnn.data.types import Clip
from tests.helpers import CASES, requires_corpora


def create_empty_files(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def write_manifests(names):
    """Write a one-row manifest at each path. All have the same speaker."""
    for index, name in enumerate(names):
        create_empty_files(Path(name).parent / f"{index}.wav")
        Path(name).write_text(f"file,label,speaker\n{index}.wav,anger,ana\n")
    return names


def get_splits(inputs, **options):
    return [clip.split for clip in load_clips(inputs, DataConfig(**options))]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("train.csv dev.csv test.csv", "train dev test"),
        ("Test.csv Training.csv", "test train"),
        ("train.csv val.csv", "train dev"),
        ("dev.csv test.csv", "dev test"),
        ("train.csv evaluation.csv", "train test"),
        ("train.csv evaluation.csv test.csv", "train dev test"),
        ("train_sent_emo.csv dev_sent_emo.csv test_sent_emo.csv", "train dev test"),
        ("meld.train.csv meld.test.csv", "train test"),
        ("emoTrainSet.csv emoTestSet.csv", "train test"),
        ("train/metadata.csv test/metadata.csv", "train test"),
        ("train-00000-of-00002.csv train-00001-of-00002.csv test.csv", "train train test"),
    ],
)
def test_input_names_state_the_split_of_one_corpus(names, expected):
    clips = load_labeled_data(write_manifests(names.split()), DataConfig()).clips
    assert [clip.split for clip in clips] == expected.split()
    assert len({clip.corpus for clip in clips}) == 1


@pytest.mark.parametrize(
    "names",
    ["test.csv", "emodb.csv listening_test.csv", "contest.csv strain.csv", "tr.csv te.csv hi.csv"],
)
def test_other_input_names_state_no_split(names):
    assert set(get_splits(write_manifests(names.split()))) == {None}


def test_gzip_suffix_is_not_part_of_a_test_set_or_corpus_name():
    names = write_manifests(["emo_train.csv", "emo_test1.csv", "emo_test2.csv"])
    for path in map(Path, names):
        Path(f"{path}.gz").write_bytes(gzip.compress(path.read_bytes()))
    clips = load_labeled_data([f"{name}.gz" for name in names], DataConfig()).clips
    assert [clip.fold for clip in clips] == [None, "emo_test1", "emo_test2"]
    assert {Path(clip.corpus).name for clip in clips} == {"emo"}


def test_other_input_beside_a_test_input_is_training_data():
    names = write_manifests(["train.csv", "extra.csv", "test.csv"])
    data = load_labeled_data(names, DataConfig(shared_ids="same"), for_training=True)
    assert [clip.file for clip in data.clips] == ["0.wav", "1.wav"]
    assert get_splits(names, columns={"split": ""}) == [None] * 3


@pytest.mark.parametrize(
    "unlisted_file", ["x/stray.wav", "x/extra/stray.wav", "x/train/unlisted.wav"]
)
def test_unlisted_recording_does_not_disable_split_directories(unlisted_file):
    write_manifests(["x/train/metadata.csv", "x/test/metadata.csv"])
    create_empty_files(unlisted_file)
    observer = CollectingObserver(NULL_OBSERVER)
    data = load_labeled_data(["x"], DataConfig(), for_training=True, observer=observer)
    assert [Path(clip.file).name for clip in (*data.clips, *data.withheld_clips)] == [
        "0.wav",
        "1.wav",
    ]
    assert any(message.startswith("Excluding 1 clip with") for message in observer.messages)


def test_fold_column_in_train_directory_does_not_disable_the_split():
    write_manifests(["x/train/metadata.csv", "x/test/metadata.csv"])
    Path("x/train/metadata.csv").write_text("file,label,fold\n0.wav,anger,1\n")
    assert get_splits("x") == ["test", "train"]


def test_split_directories_apply_to_listed_files():
    files = ["x/train/joy/1.wav", "x/test/joy/1.wav"]
    create_empty_files(*files)
    Path("all.csv").write_text("\n".join(["file,label", *(f"{file},joy" for file in files)]))
    assert get_splits("all.csv") == get_splits(files) == ["train", "test"]
    assert get_splits(["x/train", "x/test"]) == ["train", "test"]


@requires_corpora
@pytest.mark.parametrize("pattern", [None, "{speaker}/{label}/{split}/*"])
def test_esd_has_its_split_below_speaker_and_class(pattern):
    clips = load_clips(CASES / "layouts" / "esd", DataConfig(pattern=pattern))
    assert Counter(clip.split for clip in clips) == {"train": 6, "dev": 6, "test": 6}
    assert {clip.label for clip in clips} == {"angry", "neutral"}


def test_pattern_gives_the_split_and_the_test_set():
    create_empty_files("x/a_joy_train.wav", "x/b_joy_Test1.wav", "x/c_joy_Test2.wav")
    clips = load_clips("x", DataConfig(pattern="{speaker}_{label}_{split}"))
    expected = [("train", None), ("test", "test1"), ("test", "test2")]
    assert [(clip.split, clip.fold) for clip in clips] == expected
    create_empty_files("x/d_joy_exclude.wav")
    with pytest.raises(emocnn.CorpusError, match="'exclude', which is not train, dev or test"):
        load_clips("x", DataConfig(pattern="{speaker}_{label}_{split}"))


def test_test_sets_are_evaluated_separately_with_one_model(capsys):
    rng = np.random.default_rng(0)
    labels, speakers = np.arange(240) % 3, np.arange(240) // 60
    class_means, values = rng.normal(0, 0.3, (3, 384)), rng.normal(size=(240, 384))
    values[:180] += class_means[labels[:180]]  # The rows of test2 are pure noise.
    subsets = {"train": range(130), "test1": range(130, 180), "test2": range(180, 240)}
    for name, indices in subsets.items():
        np.save(f"{name}.npy", values[indices].astype(np.float32))
        rows = [f"{i}.wav,{labels[i]},{speakers[i]}" for i in indices]
        Path(f"{name}.index.csv").write_text("\n".join(["file,label,speaker", *rows]))
    inputs, options = [f"{name}.npy" for name in subsets], {"arch": "linear", "jobs": 1}

    evaluation = emocnn.evaluate(inputs, json="e.json", **options)
    first, second = evaluation.test_sets.values()
    assert first.uar > 0.9 > 0.6 > second.uar
    print_evaluation(evaluation)
    output = capsys.readouterr().out
    assert max(map(len, output.splitlines())) <= 80
    assert all(text in " ".join(output.split()) for text in ("test1, 50", "test2, 60"))
    assert json.loads(Path("e.json").read_text())["test_sets"]["test2"]["clips"] == 60

    observer = CollectingObserver(NULL_OBSERVER)
    model = emocnn.train(inputs, observer=observer, **options).model
    assert sum(model.checkpoint.provenance.clip_counts.values()) == 130
    assert any("the test split shares 1 speaker (2)" in message for message in observer.messages)
    reloaded = emocnn.evaluate(inputs, model=model).test_sets["test2"]
    np.testing.assert_allclose(reloaded.systems[0].outputs, second.systems[0].outputs, atol=1e-4)


@pytest.mark.parametrize(
    "directories",
    [
        "train_splits dev_splits_complete output_repeated_splits_test",
        "Ses01F_impro01 Ses01M_script01_1",
        "part1 part2",
        "0011 0012",
        "2024-01-05 2024-01-06",
        "AudioWAV AudioMP3",
        "interview_a1 interview_a2",
    ],
)
def test_structural_directories_are_not_classes(directories):
    assert (
        infer_labels([Clip.from_file(f"x/{name}/1.wav") for name in directories.split()])[1] is None
    )


@pytest.mark.parametrize(
    "directories", ["high low", "0 1 2", "class1 class2", "1_wut 2_freude", "high_val low_val"]
)
def test_other_directories_are_classes(directories):
    clips, _ = infer_labels([Clip.from_file(f"x/{name}/1.wav") for name in directories.split()])
    assert [clip.label for clip in clips] == directories.split()


def test_class_directories_on_two_windows_drives(monkeypatch):
    monkeypatch.setattr(fixed_splits, "os", SimpleNamespace(path=ntpath))
    monkeypatch.setattr(fixed_splits, "PurePath", PureWindowsPath)
    clips, _ = infer_labels(
        [Clip.from_file(r"C:\data\high\1.wav"), Clip.from_file(r"D:\data\low\1.wav")]
    )
    assert [clip.label for clip in clips] == ["high", "low"]
    assert infer_labels([Clip.from_file(r"C:\1.wav"), Clip.from_file(r"D:\2.wav")])[1] is None


@requires_corpora
def test_split_column_names_the_test_sets():
    msp = CASES / "layouts" / "msp"
    labels = msp / "Labels" / "labels_consensus.csv"
    clips = load_clips(msp / "Audios", DataConfig(labels=labels))
    assert Counter(c.fold for c in clips if c.split == "test") == {"test1": 3, "test2": 3}
