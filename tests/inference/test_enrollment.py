"""Speaker enrollment, on synthetic logits and on audio."""

import os
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import emocnn
from emocnn import UsageError
from emocnn.callbacks import NULL_OBSERVER, CollectingObserver
from emocnn.config import RuntimeConfig
from emocnn.data.types import Clip, ClipResult
from emocnn.inference.enrollment import SpeakerEnrollment, compute_speaker_offset
from emocnn.inference.results import ClipLogits, pool_utterances
from tests.helpers import SAMPLE_PATH, SAMPLE_RATE, stack_probabilities, write_audio
from tests.inference.helpers import FIRST_VOICE, SECOND_VOICE, VOICES, build_conversation, write_csv

ANGER, NEUTRAL, SADNESS = range(3)


def make_utterances(emotion, margins):
    """Return utterances whose log-odds of ``emotion`` over neutral are ``margins``."""
    logits = np.tile(np.float32([-2, 0, -2]), (len(margins), 1))
    logits[:, emotion] = margins
    return [ClipLogits(row - row.mean(), speech_seconds=2.0) for row in logits]


def apply_auto_enrollment(values, file="call.wav"):
    clip, observer = Clip.from_file(file), CollectingObserver(NULL_OBSERVER)
    enrollment = SpeakerEnrollment(np.float32([-0.5, 1, -0.5]), 1.2, observer)
    results = enrollment.enroll_from_speech([ClipResult(clip, value) for value in values], [clip])
    return [result.value for result in results], observer.messages


def stack_logits(values):
    return np.array([value.logits for value in values])


def replace_neutral_logits(model, neutral_logits, observer=NULL_OBSERVER):
    head = replace(model.checkpoint.head, neutral_logits=neutral_logits)
    checkpoint = replace(model.checkpoint, head=head, enrollment_head=None)
    return emocnn.Model(checkpoint, model.path, RuntimeConfig(observer=observer))


def predict_centered_logits(model, *arguments, **options):
    logits = np.log(stack_probabilities(model.predict(*arguments, prior="balanced", **options)))
    return logits - logits.mean(axis=1, keepdims=True)


def test_offset_is_shrunk_for_few_clips_and_robust_to_an_outlier():
    target, logits = np.float32([1, -1]), np.float32([3, 0])
    one, three = (
        compute_speaker_offset(np.tile(logits, (count, 1)), target) / (logits - target)
        for count in (1, 3)
    )
    assert 0 < one[0] < three[0] < 1 and three == pytest.approx(three[0])
    with_outlier = np.vstack([np.tile(target, (9, 1)), 100 * logits])
    assert not compute_speaker_offset(with_outlier, target, is_robust=True).any()


@pytest.mark.parametrize("file", ["call.wav", "-"])
@pytest.mark.parametrize("emotion", [ANGER, SADNESS])
def test_auto_keeps_a_sustained_emotion(emotion, file):
    utterances = make_utterances(emotion, [8, 2, 6, 3, 9, 1.5] * 4)
    values, _ = apply_auto_enrollment(utterances, file)
    np.testing.assert_allclose(stack_logits(values), stack_logits(utterances))


def test_auto_warns_when_all_speech_is_emotional():
    _, messages = apply_auto_enrollment(make_utterances(ANGER, [8] * 10))
    assert len(messages) == 1 and "speech without a confident emotion" in messages[0]


def test_auto_removes_a_mild_bias_and_keeps_a_confident_utterance():
    (confident,) = make_utterances(SADNESS, [4.5])
    biased = make_utterances(SADNESS, [1.5, 2, 2.5] * 5)
    values, messages = apply_auto_enrollment([*biased, confident])
    assert (stack_logits(values[:-1]).argmax(axis=1) == NEUTRAL).all() and not messages
    np.testing.assert_allclose(values[-1].logits, confident.logits, atol=1e-6)


def test_auto_enrolls_a_mostly_angry_speaker_on_the_calm_utterances():
    angry = make_utterances(ANGER, [8, 7, 6, 2] * 4)
    values, _ = apply_auto_enrollment([*angry, *make_utterances(SADNESS, [1] * 8)])
    assert stack_logits(values).argmax(axis=1).tolist() == [ANGER] * 16 + [NEUTRAL] * 8


def test_auto_keeps_the_emotion_of_a_pooled_long_recording():
    utterances = make_utterances(ANGER, [9] * 12) + make_utterances(SADNESS, [1] * 6)
    (value,), _ = apply_auto_enrollment([pool_utterances(utterances)])
    np.testing.assert_allclose(value.logits, stack_logits(value.utterances).mean(axis=0), atol=1e-5)
    assert value.logits[ANGER] - value.logits[NEUTRAL] > 4


def test_auto_enrolls_each_speaker_with_enough_speech(is09_model):
    model = replace_neutral_logits(
        is09_model, (0,) * 6, observer := CollectingObserver(NULL_OBSERVER)
    )
    samples, intervals = build_conversation([*VOICES * 8, FIRST_VOICE])
    rows = [(*times, speaker) for times, speaker in zip(intervals, "AB" * 8 + "C", strict=True)]
    path, signal = write_csv("segments.csv", "start,end,speaker", rows), samples.sum(1)
    logits = [
        predict_centered_logits(model, signal, SAMPLE_RATE, segments=path, baseline=baseline)
        for baseline in (None, "auto")
    ]
    before, after = np.linalg.norm(logits, axis=2)
    assert (after[:-1] < 0.4 * before[:-1]).all() and after[-1] == pytest.approx(before[-1])
    assert len(observer.messages) == 1 and "speaker C" in observer.messages[0]


@pytest.mark.skipif(os.name != "posix", reason="needs a named pipe")
def test_auto_on_a_pipe_uses_only_past_speech(is09_model):
    model = replace_neutral_logits(is09_model, (0,) * 6)
    signal = np.tile(np.pad(FIRST_VOICE, SAMPLE_RATE), 10)
    content = write_audio(Path("talk.wav"), signal).read_bytes()
    os.mkfifo("pipe.wav")
    threading.Thread(target=Path("pipe.wav").write_bytes, args=[content], daemon=True).start()
    before, after = (
        np.linalg.norm(predict_centered_logits(model, path, timeline=True, baseline=mode), axis=1)
        for path, mode in (("talk.wav", None), ("pipe.wav", "auto"))
    )
    assert after[0] == pytest.approx(before[0], abs=0.01) and after[-1] < 0.5 * before[-1]


def test_manifest_shifts_only_its_speakers(is09_model):
    model = replace_neutral_logits(
        is09_model, (0,) * 6, observer := CollectingObserver(NULL_OBSERVER)
    )
    rows = [(SAMPLE_PATH, "Agent 07")] * 3 + [(SAMPLE_PATH, "x")]
    manifest, speakers = write_csv("neutral.csv", "file,speaker", rows), ["agent 7", "bob", "bob"]
    before, after = (
        predict_centered_logits(model, [SAMPLE_PATH] * 3, baseline=baseline, speakers=speakers)
        for baseline in (None, manifest)
    )
    np.testing.assert_allclose(after[1:], before[1:], atol=1e-5)
    assert 0 < after[0] @ before[0] < 0.5 * before[0] @ before[0]
    cause = "the baseline manifest has no clip of that speaker"
    assert observer.messages == [f"Warning: no baseline for speaker bob, because {cause}"]
    with pytest.raises(UsageError, match="none of the baseline's speakers"):
        model.predict(SAMPLE_PATH, baseline=manifest)
    with pytest.raises(UsageError, match="has no logits of neutral speech"):
        replace_neutral_logits(model, None).predict(SAMPLE_PATH, baseline="auto")


def test_enrollment_head_scores_only_enrolled_speakers(built_in_model):
    model, speakers = built_in_model, ["ann", "unenrolled"]
    head_only_model = emocnn.Model(model.checkpoint.with_enrollment_head(), model.path)
    rows = [(SAMPLE_PATH, "ann")] * 3 + [(SAMPLE_PATH, "ben")]
    manifest = write_csv("neutral.csv", "file,speaker", rows)
    files = [write_audio(Path("second.wav"), SECOND_VOICE)] * 2
    actual, from_enrollment_head, from_main_head = (
        predict_centered_logits(variant, files, baseline=baseline, speakers=speakers)
        for variant, baseline in ((model, manifest), (head_only_model, manifest), (model, None))
    )
    np.testing.assert_allclose(actual, [from_enrollment_head[0], from_main_head[1]], atol=1e-4)
    assert np.abs(from_enrollment_head[1] - from_main_head[1]).max() > 0.1


@pytest.mark.parametrize(
    ("header", "names", "expected"),
    [
        ("name", ["1", "2"], "no speaker column.*--column speaker=NAME"),
        ("speaker", ["", ""], "no speaker column"),
        ("speaker", ["1", ""], "empty speaker cell for .*clip.wav"),
    ],
)
@pytest.mark.parametrize("channels", [None, "split"])
def test_manifest_must_name_every_speaker(header, names, expected, channels, is09_model):
    manifest = write_csv("neutral.csv", f"file,{header}", [(SAMPLE_PATH, name) for name in names])
    with pytest.raises(UsageError, match=expected):
        is09_model.predict(SAMPLE_PATH, baseline=manifest, channels=channels)
