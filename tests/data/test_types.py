"""Clips, their results and their corpus names."""

import pytest

from emocnn.data.types import Clip, ClipResult, get_corpus_names
from emocnn.errors import AudioError, NoSpeechError


def test_corpus_names_are_short_unique_and_printable():
    inputs = ["x/a/labels.csv", "y/a/labels.csv", "b/labels.csv", "b/one.csv", "\x1b.csv", ""]
    names = get_corpus_names([Clip.from_file("a.wav", corpus=name) for name in inputs])
    assert list(names.values()) == [
        "x/a/labels.csv",
        "y/a/labels.csv",
        "b",
        "one",
        r"\x1b",
        "files",
    ]


def test_clip_name_includes_channel_and_times():
    clip = Clip.from_file("a.wav", start=1.5, channel=2)
    assert clip.name == "a.wav, channel 2, 1.5 s to the end"
    assert clip.with_segment(start=None, channel=None).name == "a.wav"


@pytest.mark.parametrize(
    ("error", "status"), [(None, "ok"), (NoSpeechError(), "no_speech"), (AudioError("x"), "error")]
)
def test_result_status_follows_its_error(error, status):
    assert ClipResult(Clip.from_file("a.wav"), error=error).status == status
