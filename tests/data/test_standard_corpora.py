"""Standard corpora are read as they are distributed."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
from typer.testing import CliRunner

import emocnn
from emocnn.callbacks import NULL_OBSERVER, CollectingObserver
from emocnn.cli.app import app
from emocnn.config import DataConfig
from emocnn.data import splits
from emocnn.data.loader import iter_input_files, label_clips, load_clips
from emocnn.data.types import Clip
from emocnn.errors import CorpusError, UsageError
from tests.data.manifest_helpers import create_files, load_training_clips
from tests.helpers import CASES

MINIATURES = CASES / "layouts"
requires_miniatures = pytest.mark.skipif(not MINIATURES.is_dir(), reason="../shared is missing")
IEMOCAP_CODES = ["ang", "hap", "exc", "neu", "sad", "fru", "sur", "xxx"]
MELD_HEADER = (
    "Sr No.,Utterance,Speaker,Emotion,Sentiment,Dialogue_ID,Utterance_ID,StartTime,EndTime"
)


def write_lines(name, *lines, encoding="utf-8"):
    create_files(name)
    Path(name).write_text("\r\n".join(lines), encoding)


def count_values(clips, attribute):
    return Counter(getattr(clip, attribute) for clip in clips)


def load_with_messages(inputs, **options):
    observer = CollectingObserver(NULL_OBSERVER)
    clips = load_clips(inputs, DataConfig(**options), observer=observer)
    return clips, "\n".join(observer.messages)


def describe_protocol(clips, fold_count=None, **options):
    _, description = splits.assign_folds(clips, fold_count=fold_count, allow_shared_speakers=False)
    return splits.describe_corpus_protocol(clips, DataConfig(**options)) + description


@pytest.fixture
def iemocap():
    """Write five sessions, in which each of two speakers has one turn for each code."""
    for session in range(1, 6):
        root, dialogue = f"release/Session{session}", f"Ses0{session}M_impro05a"
        lines = ["% [START_TIME - END_TIME] TURN_NAME EMOTION [V, A, D]", ""]
        for gender in "FM":
            for index, code in enumerate(IEMOCAP_CODES):
                turn = f"{dialogue}_{gender}{index:03}"
                create_files(f"{root}/sentences/wav/{dialogue}/{turn}.wav")
                lines += [f"[6.2901 - 8.2357]\t{turn}\t{code}\t[1.5000, 2.5000, 3.5000]"]
                lines += ["C-E1:\tExcited;\t(na\xefve; Anger)", "C-E2:\tHappiness; Anger;\t()"]
                lines += ["C-E3:\tNeutral;\t()", "C-F1:\tSadness;\t()", "A-E3:\tval 3; act 2;\t()"]
        write_lines(f"{root}/dialog/EmoEvaluation/{dialogue}.txt", *lines, encoding="cp1252")
        write_lines(f"{root}/dialog/EmoEvaluation/._{dialogue}.txt", "[\0resource fork")
        create_files(f"{root}/dialog/wav/{dialogue}.wav")
    return "release"


@pytest.fixture
def aibo():
    chunks = {"Ohm_01_000_00": "A", "Ohm_02_001_00": "E", "Mont_01_000_00": "P"}
    create_files(*(f"aibo/wav/{chunk}.wav" for chunk in chunks))
    prefix = "aibo/labels/IS2009EmotionChallenge/chunk_labels"
    write_lines(f"{prefix}_5cl_corpus.txt", *(f"{k} {code} 0.8" for k, code in chunks.items()))
    binary = (f"{chunk} {'IDL' if code == 'P' else 'NEG'} 1" for chunk, code in chunks.items())
    write_lines(f"{prefix}_2cl_corpus.txt", *binary, encoding="utf-16")
    return "aibo"


@pytest.fixture
def meld():
    """Write the archive's layout, in which train's labels are beside its video directory."""
    row = '{0},"Hi, there",Ross,{1},negative,0,{0},"00:01:10,250","00:01:12,100"'
    write_lines("raw/train/train_sent_emo.csv", MELD_HEADER, row.format(0, "anger"))
    write_lines("raw/dev_sent_emo.csv", MELD_HEADER, row.format(0, "joy"), row.format(7, "joy"))
    write_lines("raw/test_sent_emo.csv", MELD_HEADER, row.format(0, "fear"))
    directories = "train/train_splits", "dev_splits_complete", "output_repeated_splits_test"
    create_files(*(f"raw/{directory}/dia0_utt0.mp4" for directory in directories))
    create_files("raw/output_repeated_splits_test/final_videos_testdia0_utt0.mp4")
    return "raw"


@pytest.fixture
def msp():
    rows = ["A,6.2,3,4,30,Male,Train", "X,2,3,4,Unknown,Unknown,Validation", "O,1,2,3,9,Male,Test1"]
    names = [f"MSP-PODCAST_0001_000{index}.wav" for index in range(3)]
    create_files(*(f"msp/Audios/{name}" for name in names))
    header = "FileName,EmoClass,EmoAct,EmoVal,EmoDom,SpkrID,Gender,Split_Set"
    lines = map("{},{}".format, names, rows, strict=True)
    write_lines("msp/labels/labels_concensus.csv", header, *lines)
    return "msp"


@requires_miniatures
@pytest.mark.parametrize(
    ("directory", "name", "labels", "split_counts", "speaker_count"),
    [
        ("aibo", "fau-aibo", {"anger": 2, "neutral": 2}, {"train": 2, "test": 2}, 2),
        (
            "iemocap",
            "IEMOCAP",
            {"anger": 4, "happiness": 4, "neutral": 4, "sadness": 2, None: 2},
            {None: 16},
            2,
        ),
        ("meld", "meld", {"anger": 6, "neutral": 6}, {"train": 4, "dev": 4, "test": 4}, 2),
        (
            "msp",
            "msp_podcast",
            {"anger": 6, "neutral": 6, "sadness": 6},
            {"train": 9, "dev": 3, "test": 6},
            6,
        ),
        ("esd", "esd", {"angry": 9, "neutral": 9}, {"train": 6, "dev": 6, "test": 6}, 3),
    ],
)
def test_miniature_is_read_with_and_without_its_name(
    directory, name, labels, split_counts, speaker_count
):
    clips = load_clips(MINIATURES / directory, DataConfig())
    assert count_values(clips, "label") == labels
    assert count_values(clips, "split") == split_counts
    assert len(count_values(clips, "speaker")) == speaker_count
    assert all(Path(clip.file).is_file() and clip.segment.is_whole for clip in clips)
    assert load_clips(MINIATURES / directory, DataConfig(corpus=name)) == clips


@requires_miniatures
def test_evaluate_prints_protocol_and_scores_test_sets_separately():
    options = ["--arch=linear", "--plain", "--jobs=1", "--json=out.json", "--report=out.html"]
    result = CliRunner().invoke(app, ["evaluate", str(MINIATURES / "msp"), *options])
    assert result.exit_code == 0, result.output
    protocol = "MSP-Podcast; the fixed split, scored on test1 and test2, no speaker shared"
    protocol += "; no augmentation or preprocessing"
    assert json.loads(Path("out.json").read_text())["protocol"] == protocol
    assert protocol in " ".join(result.stdout.split())
    page = Path("out.html").read_text("utf-8")
    assert page.count('alt="The primary metric') == 2
    for test_set in ("test1", "test2"):
        matrix = page.partition(f"<h2>linear on {test_set}</h2>")[2].partition("</table>")[0]
        assert sum(map(int, re.findall(r'%">(\d+)', matrix))) == 3


@requires_miniatures
def test_extract_keeps_labels_and_split_of_videos():
    emocnn.extract(MINIATURES / "meld", "feats.csv", map_label={"ang": "negative"})
    clips = load_training_clips("feats.csv")
    assert count_values(clips, "label") == {"negative": 6, "neutral": 6}
    assert count_values(clips, "split") == {"train": 4, "dev": 4, "test": 4}


def test_iemocap_defaults_to_four_classes_and_session_folds(iemocap):
    clips = load_training_clips(iemocap)
    expected = {"anger": 10, "happiness": 20, "neutral": 10, "sadness": 10}
    assert count_values(clips, "label") == expected
    assert count_values(clips, "fold") == {f"session{number}": 10 for number in range(1, 6)}
    for clip in clips:
        session, gender = re.search(r"(Ses0\d)M_impro05a_([FM])", Path(clip.file).name).groups()
        assert clip.speaker == (session + gender).lower()
        assert clip.metadata["gender"] == {"F": "female", "M": "male"}[gender]
    assert describe_protocol(clips) == (
        "IEMOCAP, the usual 4 classes, excitement merged into happiness; "
        "one session left out at a time, no speaker shared"
    )
    assert "session left out" not in describe_protocol(clips, fold_count=10)


def test_iemocap_reports_what_it_omits(iemocap):
    clips, messages = load_with_messages(iemocap)
    assert len(clips) == 80
    assert "frustration 10, surprise 10" in messages
    assert "Ignoring 5 audio files that IEMOCAP does not list" in messages


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            {"classes": ["hap", "exc", "fru"]},
            {"happiness": 10, "excitement": 10, "frustration": 10},
        ),
        ({"classes": ["hap", "sad"]}, {"happiness": 20, "sadness": 10}),
        ({"map_label": {"exc": ""}}, {"anger": 10, "happiness": 10, "neutral": 10, "sadness": 10}),
        (
            {"map_label": {"fru": "ang", "hap": "positive"}},
            {"anger": 20, "positive": 20, "neutral": 10, "sadness": 10},
        ),
    ],
)
def test_options_override_iemocap_default_classes(iemocap, options, expected):
    clips = load_training_clips(iemocap, **options)
    assert count_values(clips, "label") == expected
    assert re.search("only the classes|labels mapped", describe_protocol(clips, **options))


@pytest.mark.parametrize(
    ("mapping", "expected"),
    [
        ({"exc": ""}, "the usual 4 classes; labels mapped as exc=;"),
        ({"fru": "ang"}, "the usual 4 classes, excitement merged into happiness; labels"),
        ({"sur": "fru"}, "the usual 4 classes and frustration, excitement merged"),
    ],
)
def test_protocol_lists_only_classes_that_remain_after_mapping(iemocap, mapping, expected):
    clips = load_training_clips(iemocap, map_label=mapping)
    assert expected in describe_protocol(clips, map_label=mapping)


def test_iemocap_ratings_include_turns_without_a_class(iemocap):
    clips = load_training_clips(iemocap, targets=["valence", "activation", "EmoDom"])
    assert [c.ratings for c in clips] == [{"valence": 1.5, "activation": 2.5, "EmoDom": 3.5}] * 80


def test_iemocap_votes_exclude_self_assessments_and_comments(iemocap):
    clip, *_ = load_training_clips(iemocap, votes=["ang", "hap", "neu", "sad"])
    assert clip.votes == {"happiness": 1.5, "anger": 0.5, "neutral": 1}
    assert clip.label == "happiness"


def test_part_of_a_corpus_is_labeled_from_the_directories_above(iemocap, monkeypatch):
    monkeypatch.chdir(f"{iemocap}/Session2/sentences/wav/Ses02M_impro05a")
    clips = load_training_clips(".")
    assert len(clips) == 10 and "2 folds by speaker" in describe_protocol(clips)
    (clip,) = load_clips("Ses02M_impro05a_F004.wav", DataConfig())
    assert (clip.label, clip.speaker) == ("sadness", "ses02f")


def test_feature_rows_are_labeled_one_for_one(iemocap):
    turn = f"{iemocap}/Session1/sentences/wav/Ses01M_impro05a/Ses01M_impro05a_M000.wav"
    clips = list(map(Clip.from_file, [turn, "other.wav", turn]))
    groups = label_clips(clips, DataConfig(corpus="iemocap"), NULL_OBSERVER, expand_segments=False)
    assert [clip.label for (clip,) in groups] == ["anger", None, "anger"]


def test_aibo_has_five_class_and_two_class_tasks(aibo):
    assert [(c.label, c.speaker, c.split) for c in load_clips(aibo, DataConfig())] == [
        ("anger", "ohm_01", "train"),
        ("emphatic", "ohm_02", "train"),
        ("positive", "mont_01", "test"),
    ]
    binary = ["negative", "negative", "idle"]
    assert [c.label for c in load_training_clips(aibo, columns={"label": "2cl"})] == binary
    assert [c.label for c in load_training_clips(aibo, map_label={"E": "A"})][:2] == ["anger"] * 2
    next(Path(aibo).rglob("*5cl*")).unlink()
    assert [clip.label for clip in load_training_clips(aibo)] == binary


def test_two_class_task_without_its_label_file_is_an_error(aibo):
    next(Path(aibo).rglob("*2cl*")).unlink()
    with pytest.raises(CorpusError, match="FAU Aibo has no column 2cl for --column label"):
        load_training_clips(aibo, columns={"label": "2cl"})


@pytest.mark.parametrize(
    ("corpus", "label_glob", "title"),
    [("aibo", "*5cl*", "FAU Aibo"), ("meld", "dev*.csv", "MELD"), ("msp", "*.csv", "MSP-Podcast")],
)
def test_label_file_as_an_input_names_its_corpus(request, corpus, label_glob, title):
    path = next(Path(request.getfixturevalue(corpus)).rglob(label_glob))
    with pytest.raises(CorpusError, match=f"To read {title}, pass the corpus's directory"):
        load_clips(path, DataConfig())


@pytest.mark.parametrize("corpus", ["meld", "msp"])
def test_case_and_separators_of_headers_are_ignored(request, corpus):
    directory = request.getfixturevalue(corpus)
    expected = load_clips(directory, DataConfig())
    for path in Path(directory).rglob("*.csv"):
        header, *rows = path.read_text().splitlines()
        write_lines(path, header.upper().replace("_", " "), *rows)
    assert load_clips(directory, DataConfig()) == expected


def test_meld_prefers_recut_videos_and_keeps_missing_ones(meld):
    clips, messages = load_with_messages(meld)
    assert {(Path(c.file).as_posix(), c.label, c.split) for c in clips} == {
        ("raw/train/train_splits/dia0_utt0.mp4", "anger", "train"),
        ("raw/dev_splits_complete/dia0_utt0.mp4", "joy", "dev"),
        ("raw/dev_splits_complete/dia0_utt7.mp4", "joy", "dev"),
        ("raw/output_repeated_splits_test/final_videos_testdia0_utt0.mp4", "fear", "test"),
    }
    assert "1 audio file" in messages
    assert "shares 1 speaker (ross) with training" in describe_protocol(clips)
    sentiments = load_training_clips(meld, columns={"label": "sentiment", "split": ""})
    assert {(clip.label, clip.split) for clip in sentiments} == {("negative", None)}


def test_label_file_without_any_audio_is_reported_once(meld):
    shutil.rmtree(f"{meld}/dev_splits_complete")
    clips, messages = load_with_messages(meld)
    assert count_values(clips, "split") == {"train": 1, "test": 1}
    assert "dev_sent_emo.csv: none of the audio was found" in messages


def test_msp_podcast_codes_ratings_and_votes(msp):
    assert [(c.label, c.speaker, c.split) for c in load_clips(msp, DataConfig())] == [
        ("anger", "30", "train"),
        (None, None, "dev"),
        ("other", "9", "test"),
    ]
    rated = load_training_clips(msp, targets=["arousal"])
    assert describe_protocol(rated).endswith("no known speaker shared (1 clip without one)")
    assert [clip.ratings["arousal"] for clip in rated] == [6.2, 2, 1]
    with pytest.raises(CorpusError, match=r"--votes needs .*labels_detailed\.csv"):
        load_clips(msp, DataConfig(votes=["anger", "sad"]))
    row = 'MSP-PODCAST_0001_0001.wav,"WORKER01; {}; Neutral,Concerned; A:4.0; V:3.0; D:4.0;"'
    rows = map(row.format, ["Sad", "Surprise", "Sad", "Other-Confused", "Angry"])
    write_lines("msp/labels/labels_detailed.csv", "FileName,EmoDetail", *rows)
    (clip,) = load_training_clips(msp, votes=["anger", "sad", "surprise"])
    assert (clip.label, clip.votes) == ("sadness", {"sadness": 2, "surprise": 1, "anger": 1})


def test_flat_esd_release_gets_the_official_split():
    boundaries = {1: "dev", 20: "dev", 21: "test", 50: "test", 51: "train", 350: "train"}
    expected = {
        f"esd/{speaker}/{label}/{speaker}_{offset + number:06}.wav": (label.lower(), speaker, split)
        for speaker in ("0001", "0020")
        for label, offset in (("Neutral", 0), ("Sad", 1050))
        for number, split in boundaries.items()
    }
    create_files(*expected)
    clips = load_clips("esd", DataConfig())
    assert {Path(c.file).as_posix(): (c.label, c.speaker, c.split) for c in clips} == expected
    attributes = {(c.speaker, c.metadata["gender"], c.metadata["language"]) for c in clips}
    assert attributes == {("0001", "female", "Mandarin"), ("0020", "male", "English")}


@pytest.mark.parametrize("inputs", [["esd"], ["esd/train", "esd/test"]])
def test_custom_split_directories_outrank_esd_numbers(inputs):
    for split, speaker in (("train", "0011"), ("test", "0012")):
        create_files(*(f"esd/{split}/{speaker}/Neutral/{speaker}_0000{n}.wav" for n in (21, 51)))
    clips = load_clips(inputs, DataConfig())
    assert {(clip.speaker, clip.split) for clip in clips} == {("0011", "train"), ("0012", "test")}


def test_equal_speaker_ids_of_different_corpora_are_different_people(msp):
    create_files("esd/0009/Sad/0009_001051.wav")
    speakers = {clip.speaker for clip in load_training_clips(msp, "esd")}
    assert len(speakers) == 3


def test_manifest_and_pattern_outrank_detection(aibo):
    clips = load_clips(aibo, DataConfig(pattern="{label}_{speaker}_*"))
    assert count_values(clips, "label") == {"ohm": 2, "mont": 1}
    write_lines("aibo/labels.csv", "file,label", "wav/Ohm_01_000_00.wav,custom")
    assert count_values(load_training_clips(aibo), "label") == {"custom": 1}


def test_missing_label_files_are_named():
    create_files("audio/anger/Ses01F_impro01_F000.wav", "audio/fear/Ses01F_impro01_F001.wav")
    clips, messages = load_with_messages("audio")
    assert [clip.label for clip in clips] == ["anger", "fear"]
    assert "dialog/EmoEvaluation" in messages
    with pytest.raises(CorpusError, match=r"IEMOCAP's dialog/EmoEvaluation.* was not found"):
        load_clips("audio", DataConfig(corpus="iemocap"))
    with pytest.raises(CorpusError, match="list none of the audio files"):
        load_clips("audio", DataConfig(corpus="esd"))
    with pytest.raises(UsageError, match=r"unknown corpus.*emodb.*msp-podcast"):
        load_clips("audio", DataConfig(corpus="msp"))


@pytest.mark.parametrize(
    ("corpus", "label_glob", "old", "new", "message"),
    [
        ("aibo", "*5cl*", " E ", " Q ", r"5cl_corpus.txt, line 2: expected a chunk name"),
        ("iemocap", "Ses03*.txt", "\tfru", "", r"Ses03M_impro05a.txt, line 33: expected"),
        ("meld", "dev*.csv", "Emotion", "Mood", r"dev_sent_emo.csv has no column Emotion"),
        ("msp", "*.csv", "Test1", "Other", r"concensus.csv, row 4: 'Other' in column Split_Set"),
    ],
)
def test_invalid_label_file_is_an_error(request, corpus, label_glob, old, new, message):
    directory = request.getfixturevalue(corpus)
    path = next(Path(directory).rglob(label_glob))
    path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))
    with pytest.raises(CorpusError, match=message):
        load_clips(directory, DataConfig())


def test_label_files_are_protected_as_inputs(meld):
    files = iter_input_files([meld], DataConfig(), load_clips(meld, DataConfig()))
    assert set(Path(meld).rglob("*.csv")) <= set(map(Path, files))
