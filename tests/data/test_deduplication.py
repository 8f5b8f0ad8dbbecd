"""Duplicate detection by fingerprint."""

import hashlib

import numpy as np
import pytest

from emocnn.audio.decode import AudioReader
from emocnn.audio.source import AudioSource
from emocnn.data.deduplication import build_hashes, compute_fingerprint, group_duplicates
from tests.helpers import EMODB, encode_audio, read_audio, requires_corpora, synthesize_voice


def transcode_signal(path, signal, codec):
    return AudioReader(AudioSource(str(encode_audio(path, signal, codec)))).read_signal()


def group_signals(signals):
    return group_duplicates(
        np.array([build_hashes(compute_fingerprint("a.wav", s), None) for s in signals])
    )


def test_duplicates_are_detected_after_gain_padding_and_mp3_encoding(tmp_path):
    lossy = transcode_signal(tmp_path / "a.mp3", read_audio(), "mp3")
    signals = [
        read_audio(),
        read_audio() / 5,
        np.pad(read_audio(), 7001),
        lossy,
        synthesize_voice(1, 0),
        synthesize_voice(1, 1),
    ]
    groups = group_signals(signals)
    assert len(set(groups[:4])) == 1
    assert len(set(groups)) == 3


@pytest.mark.parametrize(("suffix", "codec"), [("aac", "aac"), ("opus", "libopus")])
def test_duplicates_are_detected_after_other_codecs(suffix, codec, tmp_path):
    duplicate = transcode_signal(
        tmp_path / f"a.{suffix}", np.pad(read_audio() / 3, (12_345, 0)), codec
    )
    assert list(group_signals([read_audio(), duplicate, np.zeros(9, np.float32)])) == [0, 0, 1]


@requires_corpora
def test_takes_of_one_sentence_by_one_actor_are_not_duplicates():
    files = sorted(EMODB.rglob("*.flac"))
    assert len(set(group_signals(map(read_audio, files)))) == len(files)


def test_hashes_stored_in_checkpoints_are_stable():
    digests = (hashlib.sha256(text).digest()[:7] for text in (read_audio().tobytes(), b"clip 334"))
    fingerprint = compute_fingerprint("some/clip.wav", read_audio())
    assert (fingerprint.content_hash, fingerprint.name_hash) == tuple(map(int.from_bytes, digests))
