"""Each row of a feature file stays associated with its audio and its targets."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import opensmile
import pytest
from typer.testing import CliRunner

import emocnn
from emocnn.api.data import load_labeled_data
from emocnn.cli.app import app
from emocnn.config import DataConfig
from emocnn.data.feature_io import write_features
from emocnn.data.loader import load_clips
from emocnn.data.types import Clip
from emocnn.features import is09
from emocnn.features.opensmile import SMILE_CONFIGS, get_functional_names
from tests.helpers import CORPORA, EMODB

SUFFIXES = [".npy", ".csv", ".parquet", ".arff"]

RELEASED = CORPORA.parent / "released" / "0.1.0"

requires_released = pytest.mark.skipif(
    not RELEASED.is_dir(), reason="../shared/released is missing"
)


def load_feature_file(path, **options):
    return load_labeled_data([path], DataConfig(**options), keep_rows=True)


def read_labeled_rows(path):
    loaded = load_feature_file(path)
    pairs = zip(loaded.clips, loaded.rows, strict=True)
    return [(clip.label, clip.speaker, row.tobytes()) for clip, row in pairs]


def rewrite_rows(path, transform):
    header, *rows = Path(path).read_text().splitlines()
    Path(path).write_text("\n".join([header, *transform(rows)]))


def sort_by_label(rows):
    return sorted(rows, key=lambda row: row.split(",")[1])


@pytest.fixture
def audio_files(toy_corpus):
    Path("audio").mkdir()
    return [Path(shutil.copy(file, "audio")) for file in sorted(toy_corpus.glob("*.wav"))[:6]]


def test_index_may_be_sorted_edited_and_filtered(audio_files):
    emocnn.extract("audio", "f.npy", pattern="{speaker}_*_{label}")
    rows = read_labeled_rows("f.npy")
    rewrite_rows("f.index.csv", sort_by_label)
    assert read_labeled_rows("f.npy") == rows
    rewrite_rows("f.index.csv", lambda rows: [row.replace(",low,", ",deep,") for row in rows[1:]])
    assert read_labeled_rows("f.npy") == [
        (label.replace("low", "deep"), *rest) for label, *rest in rows[1:]
    ]
    np.save("f.npy", np.load("f.npy") * 2)
    with pytest.raises(emocnn.CorpusError, match="delete the column row_digest"):
        load_feature_file("f.npy")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_swapped_audio_is_rejected(suffix, audio_files):
    emocnn.extract("audio", f"f{suffix}", pattern="{speaker}_*_{label}")
    assert load_feature_file(f"f{suffix}").has_audio
    first, second = audio_files[:2]
    first.rename("temporary")
    second.rename(first)
    Path("temporary").rename(second)
    with pytest.raises(emocnn.CorpusError, match=r"_00_high.wav is not the audio.*2 such rows"):
        load_feature_file(f"f{suffix}")


def test_training_reads_no_test_audio(audio_files):
    rows = [f"{file},x,{'test' if i else 'train'}" for i, file in enumerate(audio_files)]
    Path("s.csv").write_text("\n".join(["file,label,split", *rows]))
    emocnn.extract("s.csv", "f.npy")
    audio_files[1].write_bytes(b"changed")
    (clip,) = load_labeled_data(["f.npy"], DataConfig(), for_training=True).clips
    assert Path(clip.file) == audio_files[0]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("options", [{"votes": ["unknown", "it's"]}, {"targets": ["a[1]", "v"]}])
def test_all_manifest_fields_round_trip(suffix, options, audio_files):
    rows = [
        f"{audio_files[0]},Nan,0.1,0.95,1,valid,3,1,-1.5,",
        f"{audio_files[0]},-x,,,,Test1,2,2,0,1e-3",
    ]
    header = "file,speaker,start,end,channel,split,unknown,it's,a[1],v"
    Path("s.csv").write_text("\n".join([header, *rows]))
    emocnn.extract("s.csv", f"f{suffix}", **options)
    expected = load_clips("s.csv", DataConfig(**options))
    assert expected[0].speaker == "nan"
    for read_options in (options, {"targets": options.get("targets", ())}):
        clips = load_feature_file(f"f{suffix}", **read_options).clips
        assert [replace(clip, corpus="s.csv") for clip in clips] == expected


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_metadata_round_trips_and_never_becomes_a_field_or_a_feature(suffix):
    metadata = {"gender": "=F", "start": "9:00", "is_small": "0.5", "mood": "joy"}
    clips = [Clip.from_file("a.wav", label="x", text="Hi, 'you'", metadata=metadata)]
    columns = [f"hf:Some/Encoder_mean[{index}]" for index in range(384)]
    values = np.ones((1, 384), np.float32)
    write_features(path := Path(f"f{suffix}"), clips, "hf:Some/Encoder", columns, [values])
    loaded = load_feature_file(path)
    (clip,) = loaded.clips
    assert metadata.items() <= clip.metadata.items() and "label_digest" not in clip.metadata
    assert clip.segment == clips[0].segment and np.array_equal(loaded.rows, values)
    (clip,) = load_feature_file(path, columns={"label": "mood"}, targets=["is_small"]).clips
    assert (clip.label, clip.ratings) == ("joy", {"is_small": 0.5})


def test_stored_metadata_provides_votes_and_is09_tables_store_none(audio_files):
    Path("s.csv").write_text(f"file,label,sad,anger,fear\n{audio_files[0]},x,3,1,0")
    for name in ("f.npy", "f.csv"):
        emocnn.extract("s.csv", name)
    (clip,) = load_feature_file("f.npy", votes=["sad", "anger"]).clips
    assert (clip.label, clip.votes) == ("sad", {"sad": 3, "anger": 1})
    header = Path("f.csv").read_text().partition("\n")[0].split(",")
    assert header == ["file", "label", "speaker", "fold", *get_functional_names("is09")]


def test_edited_label_replaces_its_votes(audio_files):
    Path("s.csv").write_text(f"file,a,b\n{audio_files[0]},3,1\n{audio_files[1]},1,3")
    arguments = ["extract", "s.csv", "--votes", "a,b", "-o", "f.npy"]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    rewrite_rows("f.index.csv", lambda rows: [row.replace(".wav,a,", ".wav,b,") for row in rows])
    votes = [(clip.label, clip.votes) for clip in load_feature_file("f.npy").clips]
    assert votes == [("b", None), ("b", {"a": 1, "b": 3})]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("name", ["egemaps", "compare", "hf:Some/Encoder"])
def test_feature_set_name_round_trips(suffix, name):
    embedding = [f"{name}_mean[{index}]" for index in range(384)]
    columns = get_functional_names(name) if name in SMILE_CONFIGS else embedding
    values = np.random.default_rng(0).random((2, len(columns)), np.float32)
    path = Path(f"f{suffix}")
    clips = [Clip.from_file("a.wav", label="x"), Clip.from_file("b.wav", label="y")]
    write_features(path, clips, name, columns, [values])
    loaded = load_feature_file(path)
    assert loaded.feature_set_name == name
    assert np.array_equal(loaded.rows, values)


def test_opensmile_table_requires_sample_rate_without_its_audio(audio_files):
    table = opensmile.Smile(opensmile.FeatureSet.eGeMAPSv02).process_files(
        list(map(str, audio_files))
    )
    table.assign(label=list("ababab")).to_csv("f.csv")
    loaded = load_feature_file("f.csv")
    assert (len(loaded.clips), loaded.rows) == (6, None)
    shutil.rmtree("audio")
    with pytest.raises(emocnn.UsageError, match="--sample-rate"):
        load_feature_file("f.csv")
    loaded = load_feature_file("f.csv", sample_rate=48_000)
    assert (loaded.feature_set_name, loaded.sample_rate, loaded.has_audio) == (
        "egemaps",
        48_000,
        False,
    )
    assert np.array_equal(loaded.rows, table.to_numpy())


def test_arff_accepts_single_and_double_quotes():
    lines = ["@relation x", '@attribute "name" string']
    lines += [f"@attribute {name} numeric" for name in is09.COLUMNS]
    lines += ["@attribute class string", "@data"]
    labels = ['"it\'s, so"', r"'a \"b\"'", "unknown", "?"]
    lines += [", ".join(['"unknown"', *["1"] * 384, label]) for label in labels]
    Path("f.arff").write_text("\n".join(lines))
    clips = load_feature_file("f.arff", sample_rate=8000).clips
    assert [clip.label for clip in clips] == ["it's, so", 'a "b"', "unknown"]


@requires_released
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_released_files_load_completely(suffix):
    loaded = load_feature_file(RELEASED / f"feats{suffix}")
    assert (len(loaded.clips), loaded.feature_set_name, loaded.sample_rate) == (91, "is09", 16_000)
    assert read_labeled_rows(RELEASED / f"feats{suffix}") == read_labeled_rows(
        RELEASED / "feats.npy"
    )
    assert np.array_equal(loaded.rows, np.load(RELEASED / "feats.npy"))


@requires_released
@pytest.mark.parametrize(
    "transform", [sort_by_label, reversed, lambda rows: sorted(rows, key=lambda row: row[::-1])]
)
def test_sorted_released_index_is_rejected(transform):
    for name in ("feats.npy", "feats.index.csv"):
        shutil.copyfile(RELEASED / name, name)
    order = np.argsort([row[0] for row in read_labeled_rows("feats.npy")], kind="stable")
    rewrite_rows("feats.index.csv", transform)
    with pytest.raises(emocnn.CorpusError, match="sorted"):
        load_feature_file("feats.npy")
    if transform is sort_by_label:  # As if it had been extracted in that order.
        np.save("feats.npy", np.load("feats.npy")[order])
        assert len(load_feature_file("feats.npy").clips) == 91


@requires_released
def test_released_array_is_verified_against_its_audio():
    for name in ("feats.npy", "feats.index.csv"):
        shutil.copyfile(RELEASED / name, name)
    Path("audio").symlink_to(EMODB / "audio")
    assert load_feature_file("feats.npy").has_audio
    rewrite_rows("feats.index.csv", lambda rows: [rows[1], rows[0], *rows[2:]])
    with pytest.raises(emocnn.CorpusError, match=r"2 such rows.*or the index was sorted"):
        load_feature_file("feats.npy")
