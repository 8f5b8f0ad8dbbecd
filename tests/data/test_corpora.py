"""Labels and speakers from known corpora, class directories and file name patterns."""

import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from emocnn.data.corpora import FilenamePattern, infer_labels
from emocnn.data.types import Clip
from emocnn.errors import CorpusError, UsageError
from tests.data.manifest_helpers import (
    create_files,
    load_labels,
    load_training_clips,
    write_manifest,
)
from tests.helpers import CORPORA, requires_corpora

WORDS = st.text("abcxyzé019", min_size=1, max_size=6)


@pytest.mark.parametrize(
    ("name", "label", "speaker"),
    [
        ("1001_DFA_ANG_XX.wav", "anger", "1001"),
        ("Actor_12/03-01-07-01-02-01-12.wav", "disgust", "12"),
        ("OAF_back_ps.wav", "surprise", "oaf"),
        ("OA_bite_neutral.wav", "neutral", "oaf"),
        ("DC/sa01.wav", "sadness", "dc"),
        ("JK_su15.wav", "surprise", "jk"),
        ("mine/a01.wav", None, None),
    ],
)
def test_known_corpus_names_give_label_and_speaker(name, label, speaker):
    (clip,), _ = infer_labels([Clip.from_file(name)])
    assert (clip.label, clip.speaker) == (label, speaker)


def test_name_that_matches_two_corpora_is_an_error():
    with pytest.raises(CorpusError, match=r"RAVDESS and BanglaSER.*--corpus"):
        infer_labels([Clip.from_file("Actor_01/03-01-03-01-01-01-01.wav")])


@pytest.mark.parametrize(
    "names",
    [
        ["x/03-01-03-01-01-01-01.wav", "x/03-01-03-02-03-03-30.wav"],
        ["x/Actor_01/03-01-03-02-01-01-01.wav", "x/bangla/03-01-03-02-03-03-30.wav"],
        ["x/Actor_01/03-01-08-02-01-01-01.wav", "x/bangla/03-01-03-02-01-01-02.wav"],
        ["x/03-01-08-01-01-01-01.wav", "x/03-01-03-02-03-03-30.wav"],
    ],
)
def test_ravdess_mixed_with_banglaser_is_an_error(names):
    with pytest.raises(CorpusError, match="RAVDESS and BanglaSER"):
        infer_labels(list(map(Clip.from_file, names)))


@requires_corpora
@pytest.mark.parametrize("name", ["emodb", "ravdess", "crema-d", "banglaser"])
def test_inferred_labels_match_the_corpus_manifests(name):
    rows = list(csv.DictReader((CORPORA / name / "labels.csv").read_text().splitlines()))
    clips, _ = infer_labels([Clip.from_file(row["file"]) for row in rows])
    assert [(c.label, c.speaker) for c in clips] == [(r["label"], r["speaker"]) for r in rows]


def test_speaker_and_split_directories_are_not_classes():
    create_files("x/train/Joy/1.wav", "x/test/rage/2.wav", "y/speaker 1/1.wav", "y/speaker 2/2.wav")
    assert load_labels("x") == ["rage", "joy"]
    assert load_labels("y") == [None, None]


@given(
    values=st.fixed_dictionaries({"speaker": WORDS, "label": WORDS, "text": WORDS}),
    order=st.permutations(["speaker", "label", "text"]),
    separator=st.sampled_from(["_", "-", " ", "/", "+", "__", "."]),
)
def test_pattern_parses_the_name_that_it_formats(values, order, separator):
    template = separator.join(f"{{{field}}}" for field in order)
    clip = FilenamePattern(template).label_clip(
        Clip.from_file(f"some/where/{template.format(**values)}.wav")
    )
    assert (clip.label, clip.speaker) == (values["label"], values["speaker"])


@pytest.mark.parametrize("template", ["{text}", "{speaker}{label}", "{label}_{label}", "{label"])
def test_invalid_pattern_is_rejected(template):
    with pytest.raises(UsageError, match="pattern"):
        FilenamePattern(template)


def test_msp_podcast_classes_speakers_splits_and_ratings():
    create_files("Audios/a1.wav", "Audios/a2.wav", "Audios/a3.wav", "Audios/a4.wav")
    name = write_manifest(
        "FileName,EmoClass,EmoAct,SpkrID,Gender,Split_Set",
        *("a1.wav,N,2.2,30,Male,Train", "a2.wav,U,4,Unknown,Male,Development"),
        *("a3.wav,A,,31,Male,Test1", "a4.wav,X,5,31,Male,Test2"),
        name="Labels/consensus.csv",
    )
    assert [(c.label, c.speaker, c.split) for c in load_training_clips("Audios", labels=name)] == [
        ("neutral", "30", "train"),
        ("surprise", None, "dev"),
        ("anger", "31", "test"),
    ]
    rated = load_training_clips(
        "Audios", labels=name, targets=["arousal"], columns={"arousal": "EmoAct"}
    )
    assert [clip.ratings["arousal"] for clip in rated] == [2.2, 4, 5]


def test_invalid_msp_class_does_not_prevent_decoding_the_others():
    name = write_manifest("FileName,EmoClass,SpkrID", "a.wav,A,1", "b.wav,X,1", "c.wav,Z,1")
    assert load_labels(name) == ["anger", None, "z"]
