"""Live audio: pushed chunks, open pipes and headerless samples."""

import asyncio
import gc
import io
import json
import re
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import cycle, repeat
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import soxr
from websockets.asyncio.client import connect

from emocnn import AudioError, UsageError
from tests.helpers import (
    ROOT,
    SAMPLE_PATH,
    SAMPLE_RATE,
    parse_json_lines,
    run_cli,
    stack_probabilities,
    write_audio,
)
from tests.inference.helpers import FIRST_VOICE, SECOND_VOICE, VOICES, build_conversation

# The second utterance is still in progress when the audio ends.
MONOLOG = np.concatenate([np.pad(FIRST_VOICE, (4000, SAMPLE_RATE)), FIRST_VOICE[:28_000]])
SUBTYPES = {"s16le": "PCM_16", "f32le": "FLOAT", "mulaw": "ULAW", "alaw": "ALAW"}


def split_chunks(samples, sizes):
    start = 0
    for size in cycle(sizes):
        if start >= len(samples):
            return
        yield samples[start : (start := start + size)]


def push_chunks(stream, chunks):
    return [result for chunk in chunks for result in stream.push(chunk)] + stream.close()


def drop_file_names(results):
    return [replace(result, file="") for result in results]


def encode_samples(samples, sample_rate, encoding, format="RAW"):
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, sample_rate, SUBTYPES[encoding], "LITTLE", format)
    return buffer.getvalue()


def find_speech_end(signal):
    """Return the end in seconds of the last 10 ms within 30 dB of the peak."""
    levels = signal[: len(signal) // 160 * 160].reshape(-1, 160).std(axis=1)
    return (np.flatnonzero(levels > levels.max() / 10**1.5)[-1] + 1) / 100


class Pipe(io.RawIOBase):
    """Unseekable, and returns at most 20 ms of 16-bit audio for each read."""

    def __init__(self, content):
        self.buffer = io.BytesIO(content)

    def read(self, size=-1):
        return self.buffer.read(size if size < 0 else min(size, 640))


@pytest.mark.parametrize(
    ("sample_rate", "sizes"),
    [
        (16_000, [320]),
        (16_000, [1, 0, 511, 4097]),
        (16_000, [10**7]),
        (44_100, [882, 7001]),
        (8000, [160]),
    ],
)
def test_stream_equals_the_timeline(sample_rate, sizes, whisper_model):
    signal = soxr.resample(MONOLOG, SAMPLE_RATE, sample_rate)
    path = write_audio(Path("talk.wav"), signal, sample_rate, subtype="FLOAT")
    options = {"prior": "balanced", "classes": ["anger", "neutral"]}
    expected = whisper_model.predict(path, timeline=True, **options)
    stream = whisper_model.open_stream(sample_rate, name="talk.wav", **options)
    assert push_chunks(stream, split_chunks(signal, sizes)) == expected
    assert len(expected) >= 2 and expected[-1].end == pytest.approx(len(MONOLOG) / 16_000, abs=0.01)


def test_caller_may_reuse_its_buffer(is09_model):
    # At this scale the start is buffered, until the scale is certain.
    signal, buffer = np.round(MONOLOG * 2**15)[: len(MONOLOG) // 800 * 800], np.empty(800)

    def fill_buffer(chunk):
        buffer[:] = chunk
        return buffer

    chunks = map(fill_buffer, split_chunks(signal, [800]))
    results = push_chunks(is09_model.open_stream(SAMPLE_RATE), chunks)
    expected = is09_model.predict(signal, SAMPLE_RATE, timeline=True)
    assert drop_file_names(results) == drop_file_names(expected)


@pytest.mark.parametrize("channel_count", [1, 2])
def test_result_follows_the_end_of_speech_within_the_target(channel_count, is09_model):
    samples, intervals = build_conversation(VOICES, gap_seconds=1.5)
    samples = samples if channel_count == 2 else samples.sum(axis=1)
    stream, speakers, delays = is09_model.open_stream(SAMPLE_RATE), [], []
    ends = intervals[:, 0] + list(map(find_speech_end, VOICES))
    for index, chunk in enumerate(split_chunks(samples, [320]), start=1):
        if results := stream.push(chunk):
            speakers.append(results[-1].speaker)
            delays.append(index * 0.02 - ends[len(delays)])
    assert speakers == (["1", "2"] if channel_count == 2 else [None, None])
    assert min(delays) > 0.3 and np.median(delays) < 0.65


@pytest.mark.parametrize(("channel_count", "max_added_seconds"), [(1, 0), (2, 0.02)])
def test_resampler_buffer_does_not_delay_results(channel_count, max_added_seconds, is09_model):
    samples = soxr.resample(np.pad(FIRST_VOICE[:24_000], (0, SAMPLE_RATE)), SAMPLE_RATE, 8000)

    def count_chunks_until_result(signal, sample_rate):
        stream = is09_model.open_stream(sample_rate, one_speaker=True)
        chunks = split_chunks(
            np.pad(signal[:, None], ((0, 0), (0, channel_count - 1))), [sample_rate // 50]
        )
        return next(count for count, chunk in enumerate(chunks) if stream.push(chunk))

    for offset in (0, 256, 512):  # The pause ends at different points of soxr's FFT block.
        signal = np.pad(samples, (offset, 0))
        expected = count_chunks_until_result(soxr.resample(signal, 8000, SAMPLE_RATE), SAMPLE_RATE)
        assert 0 <= (count_chunks_until_result(signal, 8000) - expected) / 50 <= max_added_seconds


def test_stereo_results_do_not_depend_on_chunk_size_or_layout(is09_model):
    samples, _ = build_conversation(VOICES)

    def predict_chunks(chunks):
        stream = is09_model.open_stream(SAMPLE_RATE, speaker_names=["agent", "customer"])
        return push_chunks(stream, chunks)

    expected = predict_chunks([samples])
    assert [result.speaker for result in expected] == ["agent", "customer"]
    assert predict_chunks(split_chunks(samples, [1, 700, 3])) == expected
    assert predict_chunks(chunk.T for chunk in split_chunks(samples, [5000, 1])) == expected


def test_utterance_does_not_wait_for_the_other_channel(is09_model):
    rate, samples = SAMPLE_RATE, np.zeros((6 * SAMPLE_RATE, 2), np.float32)
    samples[:, 1] = np.resize(SECOND_VOICE[rate // 4 : -rate // 4], len(samples))
    samples[rate : 2 * rate, 0] = FIRST_VOICE[rate // 2 : 3 * rate // 2]
    stream = is09_model.open_stream(rate, channels="split")
    assert [result.speaker for result in stream.push(samples)] == ["1"]
    assert [result.speaker for result in stream.close()] == ["2"]


def test_concurrent_streams_share_one_model(whisper_model):
    def predict_prefix(index):
        stream = whisper_model.open_stream(SAMPLE_RATE, one_speaker=True)
        return push_chunks(stream, split_chunks(VOICES[index % 2][:SAMPLE_RATE], [4000]))

    expected = [predict_prefix(0), predict_prefix(1)]
    assert expected[0] and expected[1] and expected[0] != expected[1]
    with ThreadPoolExecutor(50) as pool:
        assert list(pool.map(predict_prefix, range(50))) == expected * 25


def test_memory_does_not_grow_with_duration(is09_model):
    signal = np.pad(FIRST_VOICE[:SAMPLE_RATE], (0, 10 * SAMPLE_RATE + 128))
    stream, sizes = is09_model.open_stream(SAMPLE_RATE, one_speaker=True), []
    tracemalloc.start()
    for count in (2, 8):
        assert sum(len(stream.push(signal)) for _ in range(count)) == count
        gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 64_000  # One second of audio.


def test_rejected_chunk_leaves_the_stream_usable(is09_model):
    stream = is09_model.open_stream(SAMPLE_RATE)
    results = stream.push(MONOLOG[:20_000])
    for chunk, error_type, message in [
        (np.full(10, np.nan), AudioError, "not finite"),
        (np.zeros(10, np.int16), UsageError, "int16, but the first was float32"),
        (np.zeros((10, 2)), UsageError, "2 channels, but the first had 1"),
        (np.zeros((2, 2, 2)), UsageError, "not audio"),
        (b"\0\0", UsageError, "pcm="),
        (None, UsageError, "not NoneType"),
    ]:
        with pytest.raises(error_type, match=message):
            stream.push(chunk)
    results += push_chunks(stream, [[], MONOLOG[20_000:]])
    assert results == push_chunks(is09_model.open_stream(SAMPLE_RATE), [MONOLOG])
    assert stream.close() == is09_model.open_stream(SAMPLE_RATE).close() == []
    with pytest.raises(UsageError, match="closed"):
        stream.push(MONOLOG)


@pytest.mark.parametrize(
    ("options", "chunk", "message"),
    [
        ({"sample_rate": 16}, MONOLOG, "supported range"),
        ({"pcm": "s24"}, b"", "unknown pcm"),
        ({"pcm_channels": 2}, b"", "needs --pcm"),
        ({"channels": 2}, MONOLOG, "selects one channel"),
        ({"pcm": "s16le"}, MONOLOG, "must be bytes"),
        ({"pcm": "s16le"}, SAMPLE_PATH.read_bytes(), "file header"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_stream_format_is_rejected(options, chunk, message, is09_model):
    with pytest.raises(UsageError, match=message):
        is09_model.open_stream(**{"sample_rate": SAMPLE_RATE, **options}).push(chunk)


@pytest.mark.parametrize("encoding", SUBTYPES)
def test_headerless_samples_equal_a_wav_file(encoding, is09_model):
    signal = soxr.resample(FIRST_VOICE, SAMPLE_RATE, 8000)
    content, wav = (encode_samples(signal, 8000, encoding, format) for format in ("RAW", "WAV"))
    Path("call.raw").write_bytes(content)
    expected = drop_file_names(is09_model.predict(wav, timeline=True))
    results = is09_model.predict(["call.raw", wav], 8000, pcm=encoding, timeline=True)
    assert expected[0].label and drop_file_names(results) == 2 * expected
    stream = is09_model.open_stream(8000, pcm=encoding)
    assert drop_file_names(push_chunks(stream, split_chunks(content, [1001]))) == expected


def test_invalid_headerless_input_names_its_cause(is09_model):
    Path("call.raw").write_bytes(content := encode_samples(FIRST_VOICE, SAMPLE_RATE, "s16le"))
    assert "--pcm" in is09_model.predict("call.raw")[0].message
    with pytest.raises(UsageError, match="--sample-rate"):
        is09_model.predict("call.raw", pcm="s16le")
    empty, truncated = is09_model.predict([b"", content[:-1]], SAMPLE_RATE, pcm="s16le")
    assert "empty" in empty.message and truncated.label and "inside a sample" in truncated.message
    assert "check that it is f32le" in is09_model.predict(content, 8000, pcm="f32le")[0].message


def test_command_reads_interleaved_samples_from_a_pipe():
    content = encode_samples(build_conversation(VOICES)[0], SAMPLE_RATE, "s16le")
    options = "--pcm s16le --sample-rate 16000 --pcm-channels 2 --timeline --format jsonl"
    process = run_cli("predict", "-", "--model", "is09", *options.split(), stdin=content)
    assert [row["speaker"] for row in parse_json_lines(process.stdout)] == ["1", "2"]


@pytest.mark.parametrize("format", ["WAV", "RAW"])
def test_open_pipe_is_predicted_as_it_arrives(format, is09_model):
    pipe = Pipe(content := encode_samples(MONOLOG, SAMPLE_RATE, "s16le", format))
    options = {"timeline": True, "pcm": "s16le" if format == "RAW" else None}
    first = next(results := is09_model.stream(pipe, SAMPLE_RATE, **options))
    assert pipe.buffer.tell() / 2 / SAMPLE_RATE - find_speech_end(MONOLOG[:50_000]) < 0.7
    assert [first, *results] == is09_model.predict(content, SAMPLE_RATE, **options)
    assert not pipe.closed


@pytest.mark.parametrize(
    ("chunks", "options"),
    [
        ([FIRST_VOICE[:320]], {"timeline": True}),
        ([FIRST_VOICE[:1600, None]], {"timeline": True}),
        ([FIRST_VOICE[:SAMPLE_RATE]], {"timeline": True}),
        ([bytes(640)], {"timeline": True}),
        ([bytes(640), bytes(642)], {"pcm": "s16le"}),
        ([bytes(12_800)], {"pcm": "f32le", "pcm_channels": 2}),
        ([{"raw": FIRST_VOICE[:320], "sampling_rate": SAMPLE_RATE}], {"sample_rate": None}),
    ],
)
def test_chunks_passed_to_predict_are_an_error(chunks, options, is09_model):
    for inputs in (cycle(chunks), chunks * 1200):  # The first never ends.
        with pytest.raises(UsageError, match="open_stream"):
            is09_model.predict(inputs, **{"sample_rate": SAMPLE_RATE, **options})


def test_chunks_without_a_sample_rate_or_of_an_encoded_file_are_an_error(is09_model):
    with pytest.raises(UsageError, match="sample_rate is required"):
        is09_model.predict(repeat(FIRST_VOICE[:320]))
    with pytest.raises(UsageError, match="concatenate them"):
        is09_model.predict(split_chunks(SAMPLE_PATH.read_bytes(), [4096]))


def test_generator_of_clips_is_not_mistaken_for_chunks(is09_model):
    clips = [*[np.zeros(100)] * 7, FIRST_VOICE, np.zeros(100)]
    statuses = [result.status for result in is09_model.predict(iter(clips), SAMPLE_RATE)]
    assert statuses == [*["no_speech"] * 7, "ok", "no_speech"]


def test_generator_of_clips_is_read_in_batches(is09_model):
    references, counts = [], []

    def generate_rows():
        for index in range(250):
            array = FIRST_VOICE.copy() if index == 200 else np.zeros(SAMPLE_RATE // 2)
            references.append(weakref.ref(array))
            yield {"array": array, "sampling_rate": SAMPLE_RATE}

    for index, result in enumerate(is09_model.stream(generate_rows())):
        assert (result.file, result.status == "ok") == (f"array {index}", index == 200)
        counts.append(sum(reference() is not None for reference in references))
    assert len(counts) == 250 and max(counts) < 150


def test_hugging_face_audio_has_its_own_sample_rate(is09_model):
    decoded = SimpleNamespace(data=FIRST_VOICE[None], sample_rate=SAMPLE_RATE)
    values = [
        {"path": "gone.wav", "array": FIRST_VOICE.astype(float), "sampling_rate": SAMPLE_RATE},
        {"bytes": SAMPLE_PATH.read_bytes(), "path": None},
        {"bytes": None, "path": str(SAMPLE_PATH)},
        SimpleNamespace(get_all_samples=lambda: decoded),
    ]
    results = [*is09_model.predict(values, 8000), *is09_model.predict(values[0])]
    expected = stack_probabilities(is09_model.predict(SAMPLE_PATH))
    np.testing.assert_allclose(stack_probabilities(results), expected.repeat(5, axis=0), atol=1e-6)
    with pytest.raises(UsageError, match=r'row\["audio"\]'):
        is09_model.predict({"audio": values[0], "label": 3})
    with pytest.raises(UsageError, match="sample_rate is required"):
        is09_model.predict([{"array": FIRST_VOICE}])


def test_documented_examples_run(whisper_model, monkeypatch, capsys):
    monkeypatch.setattr("emocnn.load", lambda name: whisper_model)
    page = (ROOT / "docs/streaming.md").read_text("utf-8")
    loop_code, server_code = re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)
    content = encode_samples(MONOLOG, SAMPLE_RATE, "s16le")
    signal = np.frombuffer(content, np.int16)
    expected = whisper_model.predict(signal, SAMPLE_RATE, timeline=True)
    exec(loop_code, {"microphone": split_chunks(signal, [1600])})
    assert capsys.readouterr().out.startswith(f"{expected[0].start} {expected[0].end} ")
    exec(server_code, namespace := {"__name__": "recipe"})

    async def run_client():
        server = asyncio.create_task(namespace["run_server"](port=0))
        while not (output := capsys.readouterr().out):
            assert not server.done()
            await asyncio.sleep(0.01)
        async with connect(output.split()[-1], proxy=None) as websocket:
            for chunk in split_chunks(content, [3201]):
                await websocket.send(chunk)
            first = await websocket.recv()  # It arrives before the stream ends.
            await websocket.send("end")
            messages = [first] + [message async for message in websocket]
        server.cancel()
        await asyncio.wait([server])
        return list(map(json.loads, messages))

    rows = asyncio.run(asyncio.wait_for(run_client(), 60))
    assert [(row["start"], row["probabilities"]) for row in rows] == [
        (result.start, result.probabilities) for result in expected
    ]
