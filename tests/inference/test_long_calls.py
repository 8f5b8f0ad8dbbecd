"""The one result of a call is pooled from the utterances of each speaker's channel."""

import numpy as np
import pytest

from emocnn.audio.source import AudioSource, OpenPipe
from tests.helpers import SAMPLE_RATE, stack_probabilities, write_audio
from tests.inference.helpers import VOICES, build_conversation

SHORT_CALL, INTERVALS = build_conversation(VOICES * 2)
LONG_CALL = np.pad(SHORT_CALL, ((0, 31 * SAMPLE_RATE - len(SHORT_CALL)), (0, 0)))


def get_speakers(result):
    return [utterance.speaker for utterance in result.utterances]


def test_long_call_has_one_result_with_the_utterances_of_its_timeline(is09_model):
    (result,) = is09_model.predict(LONG_CALL, SAMPLE_RATE)
    timeline = is09_model.predict(LONG_CALL, SAMPLE_RATE, timeline=True)
    assert list(result.utterances) == timeline and get_speakers(result) == ["1", "2", "1", "2"]
    assert result.speaker is None and result.peak_speaker in ("1", "2")
    shares = np.average(stack_probabilities(timeline), 0, [item.seconds for item in timeline])
    assert list(result.shares.values()) == pytest.approx(shares)


def test_long_call_in_a_pipe_has_one_result(is09_model, tmp_path):
    with write_audio(tmp_path / "call.wav", LONG_CALL).open("rb") as file:
        (result,) = is09_model.predict(AudioSource("pipe", OpenPipe(file)))
    assert get_speakers(result) == ["1", "2", "1", "2"]


def test_ordinary_stereo_and_an_explicit_mix_have_no_speakers(is09_model):
    (mixed,) = is09_model.predict(LONG_CALL, SAMPLE_RATE, channels="mix")
    (stereo,) = is09_model.predict(LONG_CALL.mean(axis=1, keepdims=True)[:, [0, 0]], SAMPLE_RATE)
    assert set(get_speakers(mixed)) == {None} and stereo == mixed


def test_short_call_is_split_only_if_its_speakers_are_requested(is09_model):
    assert not is09_model.predict(SHORT_CALL, SAMPLE_RATE)[0].utterances
    inputs = [SHORT_CALL, VOICES[0]]
    call, mono = is09_model.predict(inputs, SAMPLE_RATE, speaker_names=["agent", "customer"])
    assert get_speakers(call) == ["agent", "customer"] * 2 and not mono.utterances
    assert [item.start for item in call.utterances] == pytest.approx(INTERVALS[:, 0], abs=0.35)


def test_baseline_of_a_long_call_is_estimated_for_each_channel(is09_model):
    samples, _ = build_conversation(VOICES * 7)
    (result,) = is09_model.predict(samples, SAMPLE_RATE, baseline="auto")
    timeline = is09_model.predict(samples, SAMPLE_RATE, baseline="auto", timeline=True)
    assert list(result.utterances) == timeline
