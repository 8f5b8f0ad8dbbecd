"""Canonical class names and speaker IDs within and across corpora."""

import numpy as np
import pytest

from emocnn.data.labels import merge_synonyms
from emocnn.data.splits import assign_folds
from emocnn.data.types import Clip
from emocnn.errors import CorpusError
from tests.data.manifest_helpers import load_rows, load_training_clips, write_manifest
from tests.helpers import CASES, CORPORA, requires_corpora

MANIFEST_CASES = CASES / "sheets"


def test_synonyms_merge_between_corpora_but_not_within_one():
    def merge_labels(*pairs):
        clips = [Clip.from_file("a.wav", label=label, corpus=corpus) for corpus, label in pairs]
        return [clip.label for clip in merge_synonyms(clips)]

    assert merge_labels(("a", "angry"), ("b", "anger")) == ["anger", "anger"]
    assert merge_labels(("a", "joy"), ("a", "happiness")) == ["joy", "happiness"]


def test_numeric_names_take_their_first_spelling():
    rows = ["a.wav,01,3.0", "b.wav,1.0,03", "c.wav,1.05,30"]
    expected = [("01", "3"), ("01", "3"), ("1.05", "30")]
    assert [row[1:] for row in load_rows(write_manifest("file,label,speaker", *rows))] == expected
    listed = load_rows(
        ["a.wav", "b.wav", "c.wav"], labels=[1, 1.0, np.nan], speakers=["07", 7, None]
    )
    assert [row[1:] for row in listed] == [("1", "07"), ("1", "07"), (None, None)]


def test_test_row_does_not_set_the_spelling_of_a_class():
    clips = load_training_clips(
        write_manifest("file,label,split", "a.wav,01,test", "b.wav,1,train")
    )
    assert [clip.label for clip in clips] == ["1", "1"]


def test_speaker_id_collision_requires_shared_ids():
    first = write_manifest("file,label,speaker", "../a.wav,joy,03", name="one/labels.csv")
    second = write_manifest("file,label,speaker", "../b.wav,fear,3.0", name="two/labels.csv")
    with pytest.raises(CorpusError, match="share the speaker IDs 03; specify whether"):
        load_training_clips(first, second)
    for shared_ids, expected in (("same", ["03", "03"]), ("different", ["one/03", "two/03"])):
        assert [
            clip.speaker for clip in load_training_clips(first, second, shared_ids=shared_ids)
        ] == expected


@requires_corpora
@pytest.mark.parametrize("other", ["same-people-2.csv", "same-people-3.csv"])
def test_shared_speakers_are_not_assumed_to_differ(other):
    pair = MANIFEST_CASES / "same-people-1.csv", MANIFEST_CASES / other
    with pytest.raises(CorpusError, match="--shared-ids"):
        load_training_clips(*pair)
    clips = load_training_clips(*pair, shared_ids="same")
    assert "share speakers" in assign_folds(clips, fold_count=None, allow_shared_speakers=True)[1]


@requires_corpora
@pytest.mark.parametrize("subpath", ["", "labels.csv"])
def test_known_corpora_have_disjoint_speakers(subpath):
    names = ["emodb", "ravdess", "banglaser", "crema-d"]
    clips = load_training_clips(*(CORPORA / name / subpath for name in names))
    assert len({clip.speaker for clip in clips}) == 10 + 24 + 34 + 91
    folds, protocol = assign_folds(clips, fold_count=None, allow_shared_speakers=False)
    assert (set(folds), "no speaker shared" in protocol) == (set(names), True)
