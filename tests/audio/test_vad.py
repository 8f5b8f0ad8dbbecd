"""Voice activity detection in whole signals and in streams."""

import numpy as np
import pytest

from benchmarks.timeline_recall import CALL_RATE, CallConfig, simulate_call
from emocnn.audio.chunking import SpeechChunker, chunk_speech
from emocnn.audio.decode import AudioReader
from emocnn.audio.segmentation import Segmenter
from emocnn.audio.source import AudioSource
from emocnn.audio.vad import FRAME_SAMPLES, SileroVad, StreamingVad, has_speech
from emocnn.utils.onnx_graph import open_session
from emocnn.utils.resources import get_package_directory
from tests.helpers import CASES, SAMPLE_RATE, read_audio

SPEECH = read_audio()

requires_cases = pytest.mark.skipif(not CASES.is_dir(), reason="../shared/cases is missing")


def read_case(name):
    return AudioReader(AudioSource(str(CASES / name))).read_signal()


def run_streaming_vad(signal, block_size):
    vad = StreamingVad()
    blocks = np.split(signal, range(block_size, len(signal), block_size))
    return [frame for block in blocks for frame in vad.feed(block)] + list(vad.finish())


def generate_non_speech():
    time, rng = np.arange(2 * SAMPLE_RATE) / SAMPLE_RATE, np.random.default_rng(0)
    yield from (np.zeros(SAMPLE_RATE), np.full(SAMPLE_RATE, 0.3), rng.normal(0, 0.1, len(time)))
    yield np.cumsum(rng.normal(0, 1e-3, len(time)))
    yield from (0.3 * np.sin(2 * np.pi * hertz * time) for hertz in (50, 180, 220, 440, 3000))
    for hertz in (120, 180, 240):
        note = sum(np.sin(2 * np.pi * n * hertz * time) / n**2 for n in range(1, 6)) / 4
        yield from (note, note * np.exp(-4 * (time % 0.5)))
    yield 0.3 * np.sin(2 * np.pi * 700 * time) * (time % 0.4 < 0.2)


def test_silence_noise_and_tones_are_not_speech():
    for signal in map(np.float32, generate_non_speech()):
        segmenter = Segmenter()
        assert not has_speech(signal)
        assert not chunk_speech(signal, SpeechChunker())
        assert not [*segmenter.feed(signal), *segmenter.finish()]


def test_speech_is_detected_at_a_low_level_and_under_hum():
    assert has_speech(SPEECH) and has_speech(SPEECH / 1000)
    hum = 2 * SPEECH.std() * np.sin(2 * np.pi * 120 * np.arange(len(SPEECH)) / SAMPLE_RATE)
    assert has_speech(SPEECH + hum.astype(np.float32))


def test_signal_of_one_quantization_step_is_not_speech():
    signal = np.round(SPEECH / np.abs(SPEECH).max()) / 32768
    assert not has_speech(signal) and not chunk_speech(signal, SpeechChunker())


def test_incremental_model_matches_one_call_of_the_published_graph():
    signal = np.pad(SPEECH, SAMPLE_RATE)
    frames = signal[: len(signal) // FRAME_SAMPLES * FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES)
    with_context = np.hstack([np.roll(frames[:, -64:], 1, axis=0), frames])
    graph = get_package_directory("silero_vad") / "data" / "silero_vad_16k_sequence.onnx"
    state = np.zeros((1, 1, 128), np.float32)
    inputs = {"input": with_context, "h": state, "c": state}
    expected = open_session(graph.read_bytes()).run(None, inputs)[0]
    assert expected.min() < 0.1 < 0.9 < expected.max()
    model = SileroVad()
    actual = np.concatenate([model.feed(block) for block in np.array_split(frames, 3)])
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@requires_cases
@pytest.mark.parametrize(("name", "start", "end"), [("one", 24.2, 26.1), ("two", 88.3, 89.6)])
def test_timeline_covers_a_raised_voice_after_a_pause(name, start, end, is09_model):
    rows = is09_model.predict(CASES / f"raised-voices/{name}.flac", timeline=True)
    assert any(row.label and row.start <= start and end <= row.end for row in rows)


@requires_cases
@pytest.mark.parametrize("block_size", [333, 7 * SAMPLE_RATE])
def test_stream_keeps_every_sample_and_is_independent_of_block_size(block_size):
    signal = read_case("raised-voices/one.flac")
    frames, expected = run_streaming_vad(signal, block_size), run_streaming_vad(signal, len(signal))
    assert np.array_equal(np.concatenate([frame.samples for frame in frames]), signal)
    assert [frame.probability for frame in frames] == pytest.approx(
        [frame.probability for frame in expected], abs=1e-3
    )


def test_continuous_sound_is_buffered_for_at_most_three_seconds():
    time = np.arange(20 * SAMPLE_RATE) / SAMPLE_RATE
    pulses = np.random.default_rng(0).normal(0, 0.1, len(time)) * (time % 0.3 < 0.1)
    vad, buffered_count = StreamingVad(), 0
    for block in pulses.astype(np.float32).reshape(-1, FRAME_SAMPLES):
        buffered_count += len(block) - sum(len(frame.samples) for frame in vad.feed(block))
        assert buffered_count <= 3 * SAMPLE_RATE


@requires_cases
def test_second_pass_finds_no_speech_in_music(is09_model):
    music = read_case("not-speech/notes.flac")
    call = simulate_call([music] * 3, CallConfig(30, 5), np.random.default_rng(0))
    rows = is09_model.predict(call.samples, CALL_RATE, timeline=True)
    assert [row.status for row in rows] == ["no_speech"]
