"""Kaldi, Lhotse, NeMo and audformat manifests, and gzip."""

import gzip
import json
import os
import shutil
from collections import Counter
from pathlib import Path

import pytest

import emocnn
from emocnn.callbacks import Observer
from emocnn.data import tables
from emocnn.data.loader import iter_input_files
from emocnn.errors import AudioError, CorpusError
from tests.data.manifest_helpers import create_files, load_prediction_clips, load_training_clips
from tests.helpers import CASES, SAMPLE_PATH, requires_inputs

pytestmark = pytest.mark.filterwarnings("ignore:The inplace keyword")  # Within audformat.

MANIFESTS = CASES / "layouts/manifests"


class NoteObserver(Observer):
    def __init__(self):
        self.text = ""

    def note(self, message):
        self.text += f"{message}\n"


def describe_clips(clips):
    return [
        (c.file, c.segment.start, c.segment.end, c.segment.channel, c.speaker, c.label)
        for c in clips
    ]


def write_kaldi(directory="data/all", **tables):
    Path(directory).mkdir(parents=True, exist_ok=True)
    for name, text in tables.items():
        Path(directory, name.replace("wav", "wav.scp")).write_text(text)
    return directory


def write_json_lines(name, *records):
    content = "\n".join(map(json.dumps, records)).encode()
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return name


def build_recording(*sources, **fields):
    sources = [{"type": "file", "channels": channels, "source": name} for name, channels in sources]
    return {"id": "r", "sources": sources, "sampling_rate": 16000, "duration": 900.0, **fields}


def build_supervision(start, duration, **fields):
    return {"id": f"s{start}", "recording_id": "r", "start": start, "duration": duration, **fields}


def build_cut(recording, *supervisions, **fields):
    cut = {"id": "c", "start": 10.0, "duration": 5.0, "channel": 0, "type": "MonoCut", **fields}
    return cut | {"recording": recording, "supervisions": supervisions}


@requires_inputs
@pytest.mark.parametrize(
    "name",
    ["cuts.jsonl", "supervisions.jsonl", "db.yaml", "kaldi", "kaldi/wav.scp", ".", "manifest.json"],
)
def test_every_format_gives_the_same_clips(name):
    lines = map(json.loads, (MANIFESTS / "manifest.json").read_text().splitlines())
    expected = [
        (
            str(MANIFESTS / line["audio_filepath"]),
            *(line["offset"], round(line["offset"] + line["duration"], 6), None),
            *(line["speaker"], line["label"]),
        )
        for line in lines
    ]
    assert Counter(row[-1] for row in expected) == {"anger": 6, "neutral": 6, "sadness": 4}
    if "kaldi" in name:  # Each recording's last segment ends at -1.
        expected[3::4] = [(*row[:2], None, *row[3:]) for row in expected[3::4]]
    for load_clips in (load_training_clips, load_prediction_clips):
        assert describe_clips(load_clips(MANIFESTS / name)) == list(map(pytest.approx, expected))


def test_kaldi_tables_are_joined_and_paths_start_at_the_recipe():
    create_files("recipe/wav/my call.wav")
    directory = write_kaldi(
        "recipe/data/all",
        wav="r\twav/my call.wav\r\n\r\n",
        segments="u1 r 0.5 200\nu2 r 300 -1 1\n",
        utt2spk="u2 B\nu1 A\n",
        spk2gender="A f\nB m\n",
        spk2utt="A u1\nB u2\n",
        utt2emo="u1 joy\nu2 fear\n",
        text="u1 yes\nu2 yes\n",
    )
    clips = load_training_clips(directory)
    assert describe_clips(clips) == [
        ("recipe/wav/my call.wav", 0.5, 200, None, "a", "joy"),
        ("recipe/wav/my call.wav", 300, None, 2, "b", "fear"),
    ]
    assert (clips[1].segment.text, clips[1].metadata) == ("yes", {"id": "u2", "gender": "m"})
    assert Path(directory, "utt2emo") in iter_input_files([directory], None, [])


def test_kaldi_transcripts_are_not_labels_and_utterance_ids_are_not_speakers():
    create_files("a.wav", "b.wav", "c.wav")
    tables = {"wav": "a a.wav\nb b.wav\nc c.wav", "utt2spk": "a a\nb b\nc c"}
    with pytest.raises(CorpusError, match=r"no label column; it has id, file, text"):
        load_training_clips(write_kaldi(text="a good day\nb good day\nc no", **tables))
    observer = NoteObserver()
    clips = load_training_clips(
        write_kaldi(text="a joy\nb joy\nc fear", **tables), observer=observer
    )
    assert [(clip.label, clip.speaker) for clip in clips] == [("joy", None)] * 2 + [("fear", None)]
    assert "text as the labels: fear, joy" in observer.text and "are unknown" in observer.text


@pytest.mark.parametrize(
    ("command", "channel"),
    [
        ("flac -c -d -s 'a b.flac'", None),
        ("/opt/bin/sph2pipe -f wav -p -c 2 'a b.flac'", 2),
        ('sox "a b.flac" -r 16000 -c 1 -b 16 -t wav -', None),
        ("ffmpeg -i 'a b.flac' -f wav -ar 16000 -ab 16 -ac 1 -", None),
        ("ffmpeg -threads 1 -i 'a b.flac' -map_channel 0.0.1 -f wav -threads 1 pipe:1", 2),
    ],
)
def test_plain_decoder_command_is_replaced_by_its_file(command, channel):
    create_files("a b.flac")
    (clip,) = load_prediction_clips(write_kaldi(wav=f"r {command} |"))
    assert (clip.file, clip.segment.channel) == ("a b.flac", channel)


def test_other_commands_fail_alone_and_are_never_run():
    shutil.copy(SAMPLE_PATH, "a.wav")
    commands = ["touch marker", "cat a.wav; touch marker", "sox a.wav -t wav - speed 0.9", "cat '"]
    lines = [f"r{index} {command} |" for index, command in enumerate(commands)]
    directory = write_kaldi(wav="\n".join([*lines, "ark a.ark:12", "file a.wav"]))
    *failures, archive, valid = emocnn.load("is09").predict(directory)
    assert len(failures) == 4 and all("never runs commands" in f.message for f in failures)
    assert "archives are not supported" in archive.message
    assert valid.status == "ok" and not any(Path().rglob("marker"))


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"wav": "r a.wav\nr b.wav"}, "wav.scp, line 2: the ID r is listed twice"),
        ({"wav": "r a.wav", "segments": "u r 1"}, "the line of u is not 'utterance recording"),
        ({"wav": ""}, "lists no files"),
    ],
)
def test_invalid_kaldi_table_names_the_cause(tables, message):
    with pytest.raises(CorpusError, match=message):
        load_prediction_clips(write_kaldi(**tables))


def test_kaldi_split_directories_are_one_corpus():
    for split in ("train", "test"):
        create_files(f"{split}.wav")
        write_kaldi(f"data/{split}", wav=f"u {split}.wav", utt2label="u joy")
    write_kaldi("data/train/split2/1", wav="u train.wav")
    for inputs in (["data"], ["data/test", "data/train"]):
        clips = load_training_clips(*inputs)
        assert [(c.file, c.split) for c in clips] == [("test.wav", "test"), ("train.wav", "train")]


def test_lhotse_supervisions_are_relative_to_their_cut_and_channels_to_their_file():
    create_files("mono.wav", "stereo.wav")
    recording = build_recording(("mono.wav", [0]), ("stereo.wav", [1, 2]))
    supervisions = [
        build_supervision(-1, 2, channel=0, speaker="A", custom={"emotion": "joy", "file": "x"}),
        build_supervision(2, 1, channel=2, gender="f"),
        build_supervision(4, 9, channel=[1, 2]),
    ]
    cuts = build_cut(recording, *supervisions, custom={"emotion": "fear"}), build_cut(recording)
    clips = load_prediction_clips(write_json_lines("data/manifests/cuts.jsonl.gz", *cuts))
    assert describe_clips(clips) == [
        ("mono.wav", 10, 11, None, "A", "joy"),
        ("stereo.wav", 12, 13, 2, None, "fear"),
        ("stereo.wav", 14, 15, None, None, "fear"),
        ("mono.wav", 10, 15, None, None, None),
    ]
    assert (clips[0].metadata["custom_file"], clips[1].metadata["gender"]) == ("x", "f")


def test_lhotse_supervisions_need_their_recordings():
    for split in ("train", "dev"):
        create_files(f"{split}.wav")
        supervision = build_supervision(0, 900, channel=0, custom={"emotion": "joy"})
        name = write_json_lines(f"m/x_supervisions_{split}.jsonl.gz", supervision)
        with pytest.raises(CorpusError, match=f"put x_recordings_{split}.jsonl.gz beside it"):
            load_prediction_clips(name)
        recording = build_recording((f"{split}.wav", [0]))
        name = write_json_lines(f"m/x_recordings_{split}.jsonl.gz", recording)
        assert describe_clips(load_prediction_clips(name)) == [(f"{split}.wav", *[None] * 5)]
    clips = load_training_clips("m")
    assert [(c.file, c.split, c.segment.is_whole) for c in clips] == [
        ("dev.wav", "dev", True),
        ("train.wav", "train", True),
    ]
    assert Path(name) in iter_input_files(["m"], None, [])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"transforms": [{"name": "Speed", "kwargs": {"factor": 0.9}}]}, "transform Speed"),
        ({"sources": [{"type": "url", "channels": [0], "source": "a"}]}, "only local files"),
        ({"sources": [{"type": "command", "channels": [0], "source": "ls"}]}, "never runs"),
        ({"sources": [{"type": "file", "channels": [1], "source": "a"}]}, r"channels \[0\]"),
    ],
)
def test_unsupported_lhotse_recording_fails_alone(changes, message):
    create_files("a.wav")
    cuts = (build_cut(build_recording(("a.wav", [0]), **fields)) for fields in (changes, {}))
    invalid, valid = load_prediction_clips(write_json_lines("cuts.jsonl", *cuts))
    assert valid.file == "a.wav"
    with pytest.raises(AudioError, match=message):
        invalid.source.open()


def test_invalid_lhotse_item_names_its_number():
    cuts = [build_cut(build_recording(("a.wav", [0])), start=start) for start in (1, "soon")]
    with pytest.raises(CorpusError, match="item 2, is not valid for Lhotse"):
        load_prediction_clips(write_json_lines("cuts.jsonl", *cuts))


def test_gzipped_nemo_manifest_has_seconds_and_paths_from_the_working_directory():
    create_files("wav/a.wav")
    record = {"audio_filepath": "wav/a.wav", "duration": 200, "label": "joy"}
    clips = load_training_clips(write_json_lines("m/manifest.json.gz", record), time_unit="ms")
    assert describe_clips(clips) == [("wav/a.wav", None, 200, None, None, "joy")]


def test_gzip_is_limited_after_decompression(monkeypatch):
    create_files("a.wav")
    content = gzip.compress(b"file,label\na.wav,joy\n" + b"\n" * 10**6)
    Path("s.csv.gz").write_bytes(content[:-20])
    with pytest.raises(CorpusError, match="cannot be decompressed"):
        load_prediction_clips("s.csv.gz")
    Path("s.csv.gz").write_bytes(gzip.compress(b"file,label\na.wav,joy\n"))
    assert [clip.label for clip in load_training_clips("s.csv.gz")] == ["joy"]
    monkeypatch.setattr(tables, "_MAX_FILE_MEGABYTES", 1)
    Path("s.csv.gz").write_bytes(content)
    with pytest.raises(CorpusError, match="is over 1 MB"):
        load_prediction_clips("s.csv.gz")


@pytest.fixture
def database():
    """A database like audb's emodb: a table for each split, and speakers in a misc table."""
    import audformat
    import pandas

    create_files("db/a.wav", "db/b.wav", "db/c.wav")
    db = audformat.Database("toy")
    db["speaker"] = audformat.MiscTable(pandas.Index([3, 8], name="speaker", dtype="Int64"))
    db["speaker"]["gender"] = audformat.Column()
    db["speaker"]["gender"].set(["male", "female"])
    db.schemes["speaker"] = audformat.Scheme("int", labels="speaker")
    db.schemes["emotion"] = audformat.Scheme(labels={0: "joy", 1: "fear"})
    add_table(db, "files", audformat.filewise_index(["a.wav", "b.wav", "c.wav"]), speaker=[3, 8, 8])
    for split, file, ends in (("train", "a.wav", ["1s", "300s"]), ("test", "b.wav", ["1s", None])):
        db.splits[split] = audformat.Split(split)
        index = audformat.segmented_index([file] * 2, ["0s", "1.5s"], pandas.to_timedelta(ends))
        add_table(db, f"gold.{split}", index, split, emotion=[0, 1], arousal=[0.25, None])
    add_table(db, "words", audformat.segmented_index("a.wav", "0s", "0.2s"), word=["so"])
    return db


def add_table(db, table_id, index, split_id=None, **columns):
    import audformat

    db[table_id] = audformat.Table(index, split_id=split_id)
    for name, values in columns.items():
        db[table_id][name] = audformat.Column(scheme_id=name if name in db.schemes else None)
        db[table_id][name].set(values)


@pytest.mark.parametrize("storage_format", ["parquet", "csv"])
def test_audformat_tables_are_joined(database, storage_format):
    database.save("db", storage_format=storage_format)
    observer = NoteObserver()
    clips = sorted(load_training_clips("db", observer=observer), key=lambda clip: clip.file)
    assert describe_clips(clips) == [
        ("db/a.wav", 0, 1, None, "3", "joy"),
        ("db/a.wav", 1.5, 300, None, "3", "fear"),
        ("db/b.wav", 0, 1, None, "8", "joy"),
        ("db/b.wav", 1.5, None, None, "8", "fear"),
    ]
    assert [(c.split, c.metadata["gender"]) for c in clips[1:3]] == [
        ("train", "male"),
        ("test", "female"),
    ]
    assert "Ignoring 1 segment" in observer.text
    assert load_prediction_clips("db")[-1].file == "db/c.wav"
    assert [c.ratings for c in load_training_clips("db", targets=["arousal"])] == [
        {"arousal": 0.25}
    ] * 2


def test_audformat_tables_that_disagree_must_be_selected(database):
    add_table(database, "intended.train", database["gold.train"].index, "train", emotion=[1, 1])
    database.save("db")
    with pytest.raises(CorpusError, match=r"no label column.*gold\.emotion, .*intended\.emotion"):
        load_training_clips("db")
    clips = load_training_clips("db", columns={"label": "intended.emotion"})
    assert [clip.label for clip in clips] == ["fear", "fear"]


def test_audformat_pickles_and_yaml_tags_are_never_loaded(database):
    database.save("db")
    Path("db/db.files.pkl").write_bytes(b"cos\nmkdir\n(Vmarker\ntR.")
    assert len(load_training_clips("db")) == 4
    Path("db/db.files.parquet").unlink()
    with pytest.raises(CorpusError, match="table files has no Parquet or CSV file"):
        load_training_clips("db")
    with Path("db/db.yaml").open("a") as file:
        file.write("extra: !!python/object/apply:os.mkdir [marker]\n")
    with pytest.raises(CorpusError, match="cannot be read as an audformat database"):
        load_training_clips("db")
    assert not os.path.exists("marker")


def test_unrelated_files_do_not_turn_a_directory_into_a_manifest():
    create_files("audio/joy/a.wav", "audio/fear/b.wav", "audio/cuts.jsonl", "audio/x.parquet")
    Path("audio/db.yaml").write_text("host: localhost\n")
    assert [clip.label for clip in load_training_clips("audio")] == ["fear", "joy"]
