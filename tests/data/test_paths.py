"""Directory traversal, and matching of manifest and segment file paths to recordings."""

import os
from pathlib import Path

import pytest

from emocnn.data.paths import RecordingMatcher, find_audio_files, index_recording_names
from emocnn.errors import AudioError
from tests.data.manifest_helpers import create_files, load_rows, write_manifest


def test_traversal_skips_hidden_files_and_symlink_cycles():
    create_files(
        "x/b.WAV", "x/a/c.m4a", "x/._b.wav", "x/.git/d.wav", "x/notes.txt", "x/__MACOSX/e.wav"
    )
    os.symlink("..", "x/a/up")
    os.symlink("self", "x/self")
    assert [Path(file).as_posix() for file in find_audio_files(Path("x"))] == [
        "x/a/c.m4a",
        "x/b.WAV",
    ]


@pytest.mark.parametrize(
    ("files", "rows", "expected"),
    [
        ("x.wav old/y.wav", "x.wav y.wav", "x.wav y.wav"),
        ("s1/x.wav old/s2/y.wav", "s1/x.wav s2/y.wav", "s1/x.wav s2/y.wav"),
        ("x.wav old/y.wav", "X y", "x.wav y"),
        ("w/x.wav w/old/y.wav", "x.wav y.wav", "w/x.wav y.wav"),
        ("p/x.wav q/y.wav", "x.wav y.wav", "p/x.wav q/y.wav"),
        ("s2/w/x.wav", "/far/s1/w/x.wav /far/s2/w/x.wav", "/far/s1/w/x.wav s2/w/x.wav"),
        ("w/x.wav w/y.wav", r"C:\me\w\x.wav w\Y.WAV", "w/x.wav w/y.wav"),
    ],
)
def test_missing_file_is_not_replaced_by_an_unrelated_file_of_the_same_name(files, rows, expected):
    create_files(*files.split())
    assert [row[0] for row in load_rows(write_manifest("file", *rows.split()))] == expected.split()


def test_recordings_with_the_same_name_are_matched_by_directory():
    matcher = RecordingMatcher(["a/My call.wav", "b/My call.wav"])
    index = index_recording_names([("A\\my_call", "first")])
    assert matcher.find_matches(index, "a/My call.wav") == ["first"]
    assert matcher.find_matches(index, "b/My call.wav") == []
    index = index_recording_names([("my call.flac", "either")])
    assert matcher.find_matches(index, "a/My call.wav", is_exclusive=True) == ["either"]
    with pytest.raises(AudioError, match="ambiguous"):
        matcher.find_matches(index, "a/My call.wav")
