"""Speech next to a masker: a loud channel without speech."""

from pathlib import Path

import av
import numpy as np
import pytest
import soxr

import emocnn
from emocnn import AudioError
from emocnn.audio.masking import mute_maskers
from tests.helpers import SAMPLE_RATE, read_audio, stack_probabilities, write_audio

SPEECH = read_audio()


def make_masker(kind, sample_count):
    time, rng = np.arange(sample_count) / SAMPLE_RATE, np.random.default_rng(0)
    if kind == "noise":
        return rng.normal(size=sample_count)
    if kind == "hum":
        return sum(np.sin(2 * np.pi * 120 * n * time) / n for n in range(1, 6))
    if kind == "beeps":
        return np.sin(2 * np.pi * 1000 * time) * (time % 1 < 0.2)
    pitches = 220 * 2 ** (rng.integers(12, size=200) / 12)[(time / 0.4).astype(int)]
    notes = sum(np.sin(2 * np.pi * pitches * n * time) / n for n in range(1, 6))
    return notes * np.exp(-3 * (time % 0.4))


def add_masker(signal, kind, level_db=25):
    """Return shape (samples, 2), with the masker on the first channel."""
    masker = make_masker(kind, len(signal))
    masker *= SPEECH.std() / masker.std() * 10 ** (level_db / 20)
    samples = np.column_stack([masker, signal])
    return (samples / np.abs(samples).max()).astype(np.float32)


def apply_gate(samples, is_causal=False):
    offsets = range(SAMPLE_RATE // 10, len(samples), SAMPLE_RATE // 10)
    blocks = [(block, SAMPLE_RATE) for block in np.split(samples, offsets)]
    return np.concatenate([block for block, _ in mute_maskers(blocks, is_causal=is_causal)])


@pytest.mark.parametrize("level_db", [5, 30])
@pytest.mark.parametrize("kind", ["noise", "hum", "beeps", "music"])
def test_prediction_ignores_a_masker(kind, level_db, is09_model):
    results = is09_model.predict([SPEECH, add_masker(SPEECH, kind, level_db)], SAMPLE_RATE)
    np.testing.assert_allclose(*stack_probabilities(results), atol=0.01)


@pytest.mark.parametrize("channels", ["auto", "mix", "split"])
def test_timeline_ignores_a_masker(channels, is09_model):
    signal = np.tile(np.pad(SPEECH, (7 * SAMPLE_RATE, 0)), 2)
    samples = add_masker(signal, "music")
    rows = is09_model.predict(samples, SAMPLE_RATE, timeline=True, channels=channels)
    expected = is09_model.predict(signal, SAMPLE_RATE, timeline=True)
    assert [row.start for row in rows] == pytest.approx([row.start for row in expected], abs=0.1)


def test_extraction_ignores_a_masker_in_files_and_segments():
    samples = soxr.resample(add_masker(SPEECH, "noise"), SAMPLE_RATE, 44_100)
    write_audio(Path("call.wav"), samples, 44_100, subtype="FLOAT")
    write_audio(Path("speech.wav"), samples * [0, 1], 44_100, subtype="FLOAT")
    rows = [f"{name}.wav,{times}" for times in (",", "0.5,2") for name in ("call", "speech")]
    Path("clips.csv").write_text("\n".join(["file,start,end", *rows]))
    values = emocnn.extract("clips.csv").values
    assert len(values) == 4
    np.testing.assert_allclose(values[::2], values[1::2], rtol=1e-3, atol=1e-3)


def test_masker_alone_is_no_speech(is09_model):
    samples = add_masker(np.zeros(len(SPEECH)), "noise")
    assert is09_model.predict(samples, SAMPLE_RATE)[0].status == "no_speech"


def test_speaker_after_hold_music_is_unmuted():
    on_hold = add_masker(np.resize(np.pad(SPEECH, SAMPLE_RATE), 12 * SAMPLE_RATE), "music", 10)
    reply = np.column_stack([SPEECH, np.zeros_like(SPEECH)])
    gated = apply_gate(np.concatenate([on_hold, reply]))
    assert not gated[: 6 * SAMPLE_RATE, 0].any()
    assert np.array_equal(gated[len(on_hold) + SAMPLE_RATE // 10 :], reply[SAMPLE_RATE // 10 :])


def test_one_word_on_a_noisy_channel_is_not_muted():
    samples = np.column_stack([np.tile(SPEECH, 2), np.zeros(2 * len(SPEECH), np.float32)])
    samples[2 * SAMPLE_RATE : 5 * SAMPLE_RATE // 2, 1] = SPEECH[SAMPLE_RATE // 2 : SAMPLE_RATE]
    samples += np.random.default_rng(0).normal(0, SPEECH.std() / 4, samples.shape)
    assert np.array_equal(apply_gate(samples), samples)


def test_causal_gate_mutes_within_a_second_without_lookahead():
    samples = add_masker(np.pad(SPEECH, (2 * SAMPLE_RATE, 0)), "noise")
    blocks = iter([(block, SAMPLE_RATE) for block in np.array_split(samples, 50)])
    next(mute_maskers(blocks, is_causal=True))
    assert len(list(blocks)) == 49
    gated = apply_gate(samples, is_causal=True)
    assert not gated[7 * SAMPLE_RATE // 2 :, 0].any()
    assert np.array_equal(gated[:, 1], samples[:, 1])


def test_audio_before_a_decoding_error_is_yielded():
    def generate_blocks():
        yield np.column_stack([SPEECH, SPEECH]), SAMPLE_RATE
        raise AudioError("corrupt")

    blocks = mute_maskers(generate_blocks(), is_causal=False)
    assert len(next(blocks)[0]) == len(SPEECH)
    with pytest.raises(AudioError, match="corrupt"):
        next(blocks)


def test_track_selection_finds_masked_speech(is09_model):
    masked = add_masker(SPEECH, "noise", level_db=30)
    with av.open("tracks.mkv", "w") as container:
        streams = [
            container.add_stream("pcm_f32le", SAMPLE_RATE, layout="stereo") for _ in range(2)
        ]
        for stream, samples in zip(streams, (masked[:, [0, 0]], masked), strict=True):
            interleaved = np.ascontiguousarray(samples, np.float32).reshape(1, -1)
            frame = av.AudioFrame.from_ndarray(interleaved, format="flt", layout="stereo")
            frame.rate, frame.pts = SAMPLE_RATE, 0
            container.mux([*stream.encode(frame), *stream.encode(None)])
    (result,) = is09_model.predict("tracks.mkv")
    assert result.status == "ok" and "track 2 was used" in result.message
