"""``--map-label``, class abbreviations, and a manifest's other columns."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import emocnn
from emocnn.callbacks import NULL_OBSERVER
from emocnn.config import DataConfig
from emocnn.data.labels import map_labels, match_classes
from emocnn.data.loader import load_clips
from emocnn.data.types import Clip
from emocnn.errors import UsageError
from tests.data.manifest_helpers import load_prediction_clips, load_training_clips, write_manifest

CLASS_NAMES = st.sampled_from("abcde")


def map_names(labels, mapping):
    clips = [Clip.from_file("a.wav", label=label) for label in labels]
    return [clip.label for clip in map_labels(clips, DataConfig(map_label=mapping), NULL_OBSERVER)]


@given(st.dictionaries(CLASS_NAMES, CLASS_NAMES), st.lists(CLASS_NAMES))
def test_pairs_apply_simultaneously(mapping, labels):
    labels = [*labels, *mapping]
    assert map_names(labels, mapping) == [mapping.get(label, label) for label in labels]


@pytest.mark.parametrize(
    ("labels", "mapping", "expected"),
    [
        (["excitement", "happiness"], {"EXC": "hap"}, ["happiness", "happiness"]),
        (["ang", "neu"], {"ang": "Anger"}, ["anger", "neu"]),
        (["joy", "happy"], {"joy": "elation"}, ["elation", "happy"]),
        (["01", "2", None], {1: "calm", 2: None}, ["calm", None, None]),
        (["a", "b"], {"a": "07", "b": "7"}, ["07", "07"]),
    ],
)
def test_names_match_like_manifest_labels(labels, mapping, expected):
    assert map_names(labels, mapping) == expected


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({"angr": "x"}, "no clip is labelled angr; the labels are anger, fear"),
        ({"ang": "x", "anger": "y"}, "maps anger to both x and y"),
        (["anger=x"], "takes a dict"),
    ],
)
def test_invalid_mapping_is_an_error(mapping, message):
    with pytest.raises(UsageError, match=message):
        map_names(["anger", "fear"], mapping)


def test_merged_votes_decide_the_label():
    manifest = write_manifest("file,anger,happy,excited", "a.wav,3,2,2", "b.wav,3,1,1")
    options = {"votes": ["anger", "happy", "excited"], "map_label": {"exc": "hap"}}
    assert [(clip.label, clip.votes) for clip in load_training_clips(manifest, **options)] == [
        ("happy", {"anger": 3, "happy": 4}),
        ("anger", {"anger": 3, "happy": 2}),
    ]


def test_tie_after_merging_goes_to_the_class_with_fewer_votes():
    manifest = write_manifest("file,anger,happy,excited", "a.wav,2,1,1", "b.wav,5,0,0")
    options = {"votes": ["anger", "happy", "excited"], "map_label": {"exc": "hap"}}
    assert [clip.label for clip in load_training_clips(manifest, **options)] == ["happy", "anger"]


def test_classes_are_selected_after_mapping():
    manifest = write_manifest("file,label", "a.wav,fear", "b.wav,anger", "c.wav,joy")
    options = {"map_label": {"fear": "negative", "anger": "negative"}, "classes": ["negative"]}
    assert [clip.label for clip in load_training_clips(manifest, **options)] == ["negative"] * 2


def test_abbreviations_match_in_both_directions():
    codes, names = ["ang", "hap", "neu", "sad"], ["anger", "happiness", "neutral", "sadness"]
    assert match_classes([*codes, "exc"], names) == dict(zip(codes, names, strict=True))
    assert match_classes(names, codes) == dict(zip(names, codes, strict=True))


def test_abbreviation_is_merged_with_another_corpus_spelling():
    first = write_manifest("file,label", "a.wav,ang", name="first.csv")
    second = write_manifest("file,label", "b.wav,angry", name="second.csv")
    assert [clip.label for clip in load_training_clips(first, second)] == ["angry", "angry"]


def test_model_is_evaluated_on_abbreviated_labels(toy_corpus, is09_model):
    files = sorted(toy_corpus.glob("*.wav"))[:4]
    evaluation = emocnn.evaluate(files, labels=["ang", "hap", "neu", "sad"], model=is09_model)
    assert [clip.label for clip in evaluation.clips] == ["anger", "happiness", "neutral", "sadness"]


def test_other_columns_become_metadata():
    header = "id,file,Emotion,duration,set,id,,"
    manifest = write_manifest(header, "007,a.wav,Joy,1.50,phone,x,y,", "8,b.wav,fear")
    expected = {"id": "007", "duration": "1.50", "set": "phone", "id_6": "x", "column_7": "y"}
    first, second = load_clips(manifest, DataConfig())
    assert first.metadata == expected
    assert second.metadata == dict.fromkeys(expected, "") | {"id": "8"}
    assert load_prediction_clips(manifest)[0].metadata == expected | {"Emotion": "Joy"}
    assert load_clips(".", DataConfig(labels=manifest))[0].metadata == expected


def test_pooled_rows_keep_the_metadata_they_agree_on():
    rows = "a.wav,joy,r1,female", "a.wav,joy,r2,female"
    (clip,) = load_clips(write_manifest("file,label,rater,gender", *rows), DataConfig())
    assert clip.metadata == {"rater": "", "gender": "female"}
