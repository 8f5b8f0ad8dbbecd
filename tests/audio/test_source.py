"""Wrapping paths, standard input and in-memory objects as audio sources."""

import io
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

from emocnn import UsageError
from emocnn.audio.decode import AudioReader
from emocnn.audio.source import AudioSource, is_audio_object, to_audio_source
from tests.helpers import SAMPLE_PATH, SAMPLE_RATE, read_audio

SPEECH = read_audio()


def test_in_memory_objects_can_be_decoded_repeatedly():
    import torch

    content, buffer = SAMPLE_PATH.read_bytes(), io.BytesIO()
    buffer.write(content)
    with SAMPLE_PATH.open("rb") as file:
        sources = [
            to_audio_source(value, sample_rate)
            for value, sample_rate in (
                (SPEECH.tolist(), 16_000.0),
                ((SPEECH * 2**15).astype(int).tolist(), np.int64(SAMPLE_RATE)),
                (np.stack([SPEECH, SPEECH], axis=1).tolist(), np.float32(SAMPLE_RATE)),
                (torch.tensor(SPEECH[None, None], requires_grad=True), torch.tensor(SAMPLE_RATE)),
                *((value, None) for value in (content, memoryview(content), file, buffer)),
            )
        ]
    assert [source.name for source in sources] == ["array 0"] * 4 + ["audio 0"] * 4
    for source in 2 * sources:
        assert np.array_equal(AudioReader(source).read_signal(), SPEECH)


def test_paths_and_collections_are_not_audio_objects():
    collections = ([SAMPLE_PATH], [SPEECH], [SPEECH.tolist()], [], np.array(["a.wav"]))
    for value in ("a.wav", SAMPLE_PATH, *collections):
        assert to_audio_source(value, SAMPLE_RATE) is None and not is_audio_object(value)


@pytest.mark.parametrize("sample_rate", [None, 16_000.5, 0, "16000", np.nan, np.inf, True])
def test_invalid_sample_rate_is_rejected(sample_rate):
    with pytest.raises(UsageError, match="sample_rate"):
        to_audio_source(SPEECH, sample_rate)


@pytest.mark.parametrize("cell", [SPEECH, {"array": SPEECH, "sampling_rate": SAMPLE_RATE}])
def test_dataset_row_is_rejected_with_its_audio_column(cell):
    with pytest.raises(UsageError, match=r'pass its audio: row\["speech"\]'):
        to_audio_source({"id": 1, "speech": cell}, SAMPLE_RATE)


def test_standard_input_has_no_path():
    for source in (AudioSource("-"), to_audio_source(sys.stdin.buffer, None)):
        assert source.is_stdin and source.path is None
    assert AudioSource("./-").path == Path("-")
    assert not AudioSource.from_bytes(b"", name="-").is_stdin


def test_sources_are_hashable_and_picklable():
    first, second = (AudioSource.from_array(SPEECH, SAMPLE_RATE) for _ in range(2))
    sources = [first, first, second, AudioSource("a.wav"), AudioSource("a.wav")]
    assert len(set(sources)) == len(set(pickle.loads(pickle.dumps(sources)))) == 3
