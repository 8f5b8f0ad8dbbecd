"""The built-in model ``large``. Its encoder is downloaded and quantized once, in a few minutes."""

import numpy as np
import onnxruntime
import pytest

import emocnn
from emocnn.audio.decode import AudioReader
from emocnn.audio.source import AudioSource
from tests.helpers import CORPORA, EVERYDAY, SAMPLE_RATE, requires_corpora, stack_probabilities

pytestmark = requires_corpora


def decode_file(path):
    return AudioReader(AudioSource(str(path))).read_signal()


@pytest.fixture(scope="module")
def large_model():
    return emocnn.load("large", device="cpu")


@pytest.fixture(scope="module")
def angry_signals():
    """Strong anger by RAVDESS actors, none of whom the model was trained on."""
    files = sorted((CORPORA / "ravdess").rglob("03-01-05-02-01-01-0[1-4].*"))
    return [decode_file(file) for file in files]


@pytest.mark.slow
def test_unseen_angry_speech_is_anger_and_read_speech_is_neutral(large_model, angry_signals):
    assert [result.label for result in large_model.predict(angry_signals, SAMPLE_RATE)] == [
        "anger"
    ] * 4
    audiobook = decode_file(min((EVERYDAY / "librispeech" / "audio").iterdir()))
    results = large_model.predict(
        [audiobook[: 3 * SAMPLE_RATE], np.zeros(SAMPLE_RATE)], SAMPLE_RATE
    )
    assert [result.label or result.status for result in results] == ["neutral", "no_speech"]


@pytest.mark.slow
def test_exported_graph_reproduces_the_prediction(large_model, angry_signals):
    large_model.export("large.onnx")
    outputs = onnxruntime.InferenceSession("large.onnx").run(
        ["probabilities"], large_model.inputs(angry_signals[0], SAMPLE_RATE)
    )
    expected = stack_probabilities(large_model.predict(angry_signals[0], SAMPLE_RATE))
    np.testing.assert_allclose(outputs[0], expected, atol=1e-4)


@pytest.mark.parametrize("name", ["whisper", "large"])
def test_commercial_model_records_its_licence_and_no_restricted_data(name):
    checkpoint = emocnn.load(name).checkpoint
    assert "commercial use is allowed" in checkpoint.licence_text
    assert "ODbL" in checkpoint.licence_text and "openSMILE" not in checkpoint.licence_text
    corpora = {speaker.partition("/")[0] for speaker in checkpoint.provenance.speakers}
    assert corpora == {"banglaser", "crema-d", "emodb"}
