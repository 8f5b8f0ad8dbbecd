"""Batches, error isolation, timelines, channels and annotated segments."""

import json
import subprocess
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import emocnn
from emocnn.audio.decode import AudioReader
from emocnn.config import PredictionConfig
from emocnn.features import extraction
from tests.helpers import (
    COMMAND,
    EMODB,
    EVERYDAY,
    SAMPLE_PATH,
    SAMPLE_RATE,
    read_audio,
    requires_corpora,
    stack_probabilities,
    synthesize_voice,
    write_audio,
)
from tests.inference.helpers import FIRST_VOICE, SECOND_VOICE, VOICES, build_conversation, write_csv

CALLS = EVERYDAY / "calls"


def join_with_pauses(signals):
    return np.concatenate([np.pad(signal, SAMPLE_RATE // 2) for signal in signals])


def write_segments(intervals):
    rows = [(*interval, "AB"[index % 2]) for index, interval in enumerate(intervals)]
    return write_csv("segments.csv", "start,end,speaker", rows)


def compute_overlap(prediction, start, end):
    return max(0, min(prediction.end, end) - max(prediction.start, start))


def assert_same_probabilities(actual, expected):
    np.testing.assert_allclose(
        stack_probabilities(actual), stack_probabilities(expected), atol=1e-5
    )


def test_batch_of_files_matches_single_arrays(whisper_model, toy_corpus):
    files = sorted(toy_corpus.glob("*.wav"))
    batch = whisper_model.predict(files)
    singles = [whisper_model.predict(read_audio(file), SAMPLE_RATE)[0] for file in files]
    assert_same_probabilities(singles, batch)
    np.testing.assert_allclose(stack_probabilities(batch).sum(axis=1), 1, atol=1e-5)


def test_each_invalid_input_gives_one_failed_result(whisper_model):
    arrays = [np.zeros(SAMPLE_RATE), np.full(SAMPLE_RATE, np.nan), np.zeros(0)]
    results = whisper_model.predict([SAMPLE_PATH, "missing.wav", *arrays, SAMPLE_PATH], SAMPLE_RATE)
    assert [r.status for r in results] == ["ok", "error", "no_speech", "error", "error", "ok"]
    assert results[0] == results[-1]


def test_exception_in_a_batch_fails_only_its_clip(whisper_model, monkeypatch):
    chunk_speech = extraction.chunk_speech

    def fail_on_long_signal(signal, chunker):
        if len(signal) > 5 * SAMPLE_RATE:
            raise MemoryError
        return chunk_speech(signal, chunker)

    monkeypatch.setattr(extraction, "chunk_speech", fail_on_long_signal)
    monkeypatch.setattr(whisper_model.get_backend(), "batch_size", 3)
    results = whisper_model.predict(
        [FIRST_VOICE, np.tile(FIRST_VOICE, 2), FIRST_VOICE], SAMPLE_RATE
    )
    assert [result.status for result in results] == ["ok", "error", "ok"]
    assert "not enough memory" in results[1].message


def test_nan_logits_are_an_error(get_toy_model):
    checkpoint = get_toy_model("basic").checkpoint
    weights = {**checkpoint.weights, "temperature": np.full(1, np.nan, np.float32)}
    model = emocnn.Model(replace(checkpoint, weights=weights, graph=b""), Path("corrupt"))
    assert model.predict(SAMPLE_PATH)[0].status == "error"


def test_inspection_is_set_unless_the_clip_is_segmented(is09_model):
    signals, config = [FIRST_VOICE, np.pad(FIRST_VOICE, 15 * SAMPLE_RATE)], PredictionConfig()
    loaded = is09_model.load_clips(signals, config, SAMPLE_RATE)
    results = is09_model.predict_logits(loaded, config, inspect_signal=lambda _, s: len(s))
    assert [result.value.inspection for result in results] == [len(FIRST_VOICE), None]


def test_timeline_finds_each_utterance(get_toy_model):
    signals = [synthesize_voice(pitch, seed) for seed, pitch in enumerate([1.45, 0.9, 0.9, 1.45])]
    results = get_toy_model("dcnn").predict(join_with_pauses(signals), SAMPLE_RATE, timeline=True)
    assert [result.label for result in results] == ["high", "low", "low", "high"]
    starts = np.cumsum([0.5] + [1 + len(signal) / SAMPLE_RATE for signal in signals[:-1]])
    assert [result.start for result in results] == pytest.approx(starts, abs=0.35)


def test_long_recording_has_the_shares_of_its_timeline(get_toy_model):
    signal = join_with_pauses(
        synthesize_voice(0.9 if seed % 4 else 1.45, seed) for seed in range(20)
    )
    model = get_toy_model("dcnn")
    before, long, after = model.predict([SAMPLE_PATH, signal, SAMPLE_PATH], SAMPLE_RATE)
    timeline = model.predict(signal, SAMPLE_RATE, timeline=True)
    seconds = [result.end - result.start for result in timeline]
    expected = np.average(stack_probabilities(timeline), axis=0, weights=seconds)
    assert long.shares == pytest.approx(dict(zip(model.classes, expected, strict=True)))
    assert (long.label, before.shares, after.shares) == ("low", None, None)
    assert model.predict(np.zeros(40 * SAMPLE_RATE), SAMPLE_RATE)[0].status == "no_speech"


@requires_corpora
def test_conversation_keeps_the_speaker_and_label_of_each_clip(whisper_model):
    rng = np.random.default_rng(0)
    by_speaker = [rng.permutation(sorted(EMODB.glob(f"audio/{s}*")))[:20] for s in ("03", "16")]
    files = np.array(by_speaker).T.ravel().tolist()
    labels = [result.label for result in whisper_model.predict(files)]
    samples, intervals = build_conversation(list(map(read_audio, files)))
    by_channel = whisper_model.predict(samples, SAMPLE_RATE, timeline=True)
    by_segment = whisper_model.predict(
        samples.sum(1), SAMPLE_RATE, segments=write_segments(intervals)
    )
    for results, speakers in ((by_channel, "12"), (by_segment, "AB")):
        matches = [max(results, key=lambda r: compute_overlap(r, *times)) for times in intervals]
        is_correct = [
            (match.speaker, match.label) == (speakers[index % 2], labels[index])
            for index, match in enumerate(matches)
        ]
        assert np.mean(is_correct) >= 0.9, speakers


@pytest.mark.skipif(not CALLS.is_dir(), reason="../shared/everyday is missing")
def test_speech_in_real_calls_is_attributed_to_its_channel(is09_model):
    correct_seconds = 0
    results = is09_model.predict(CALLS, timeline=True)
    for result in results:
        for line in Path(result.file).with_suffix(".rttm").read_text().splitlines():
            start, duration, _, _, speaker = line.split()[3:8]
            if speaker == "AB"[int(result.speaker) - 1]:
                end = float(start) + float(duration)
                correct_seconds += compute_overlap(result, float(start), end)
    assert correct_seconds / sum(result.seconds for result in results) >= 0.9


def test_channels_are_split_for_a_timeline_or_on_request(is09_model):
    samples, intervals = build_conversation(VOICES * 2, gap_seconds=0.6)

    def predict_speakers(**options):
        return [result.speaker for result in is09_model.predict(samples, SAMPLE_RATE, **options)]

    assert predict_speakers() == [None]
    assert predict_speakers(channels="split") == predict_speakers(channels="auto") == ["1", "2"]
    assert predict_speakers(timeline=True, channels=2) == ["2", "2"]
    assert set(predict_speakers(timeline=True, channels="mix")) == {None}
    timeline = is09_model.predict(samples, SAMPLE_RATE, timeline=True)
    assert [result.speaker for result in timeline] == ["1", "2", "1", "2"]
    assert [result.start for result in timeline] == pytest.approx(intervals[:, 0], abs=0.35)
    assert "no channel 3" in is09_model.predict(samples, SAMPLE_RATE, channels=3)[0].message


def test_overlapping_utterances_are_ordered_by_start(is09_model):
    rate = SAMPLE_RATE
    samples = np.zeros((16 * rate, 2), np.float32)
    samples[4 * rate :, 1] = np.resize(SECOND_VOICE[rate // 4 : -rate // 4], 12 * rate)
    samples[5 * rate : 6 * rate, 0] = FIRST_VOICE[rate // 2 : 3 * rate // 2]
    first, second, *_ = results = is09_model.predict(samples, rate, timeline=True, channels="split")
    assert (first.speaker, second.speaker) == ("2", "1") and second.end < first.end
    assert [result.start for result in results] == sorted(result.start for result in results)


def test_live_call_is_split_and_predicted_before_it_ends():
    samples, _ = build_conversation(VOICES * 2, gap_seconds=1.5)
    header = write_audio(Path("call.wav"), samples).read_bytes()[:40] + b"\xff" * 4
    command = [*COMMAND, "predict", "-", "--model", "is09", "--timeline", "--format", "jsonl"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(header + (samples * 32767).astype("<i2").tobytes())
        process.stdin.flush()
        rows = [json.loads(process.stdout.readline()) for _ in range(4)]
        process.stdin.close()
        assert process.stdout.read() == b""
    assert [row["speaker"] for row in rows] == ["1", "2", "1", "2"]


@pytest.mark.parametrize("is_manifest", [False, True])
def test_segments_are_decoded_once_and_fail_individually(is_manifest, is09_model, monkeypatch):
    pause = np.zeros(SAMPLE_RATE, np.float32)
    signal = np.tile(np.concatenate([FIRST_VOICE, pause, SECOND_VOICE]), 6)
    path, seconds = (
        write_audio(Path("talk.wav"), signal, subtype="FLOAT"),
        len(signal) / SAMPLE_RATE,
    )
    intervals = [(20, 23), (0, 2.5), ("soon", 4), (1, 3), (5, 4), (900, 901)]
    intervals += [(seconds - 2, 900), (0, 40)]
    rows = [(path, *times, "Ann Lee", f"words {index}") for index, times in enumerate(intervals)]
    table = write_csv("segments.csv", "file,start,end,speaker,text", rows)
    calls, decode = [], AudioReader._decode_blocks
    monkeypatch.setattr(AudioReader, "_decode_blocks", lambda *a: calls.append(a) or decode(*a))
    results = is09_model.predict(table) if is_manifest else is09_model.predict(path, segments=table)
    assert len(calls) == 1
    assert [index for index, result in enumerate(results) if result.status == "error"] == [2, 4, 5]
    assert [(result.speaker, result.text) for result in results] == [row[3:] for row in rows]
    assert results[2].start is None and results[6].end == pytest.approx(seconds, abs=0.001)
    valid_indices = [0, 1, 3, 6, 7]
    slices = [slice(*(round(t * SAMPLE_RATE) for t in intervals[i])) for i in valid_indices]
    # A segment that names its speaker is not cut at speaker changes.
    expected = is09_model.predict([signal[s] for s in slices], SAMPLE_RATE, one_speaker=True)
    assert_same_probabilities([results[index] for index in valid_indices], expected)
    assert results[7].shares == pytest.approx(expected[-1].shares) and not results[0].shares


def test_interleaved_recordings_and_channels_keep_their_order(is09_model):
    stereo = np.stack([voice[: 2 * SAMPLE_RATE] for voice in VOICES], axis=1)
    write_audio(Path("a.wav"), stereo, subtype="FLOAT")
    write_audio(Path("b.wav"), stereo[:, ::-1], subtype="FLOAT")
    rows = [("a.wav", 0, 2, 2), ("b.wav", 0, 2, 2), ("a.wav", 0, 2, 3), ("a.wav", 0, 2, 1)]
    results = is09_model.predict(write_csv("rows.csv", "file,start,end,channel", rows))
    assert [(r.file, r.speaker) for r in results] == [(row[0], str(row[3])) for row in rows]
    assert "no channel 3" in results.pop(2).message
    expected = is09_model.predict([stereo[:, 1], stereo[:, 0], stereo[:, 0]], SAMPLE_RATE)
    assert_same_probabilities(results, expected)


def test_overlapping_segments_use_their_speakers_channels(is09_model):
    samples, intervals = build_conversation([FIRST_VOICE, 0.2 * SECOND_VOICE] * 3, gap_seconds=-0.8)
    expected = stack_probabilities(is09_model.predict(VOICES * 3, SAMPLE_RATE))

    def compute_max_error(**options):
        results = is09_model.predict(
            samples, SAMPLE_RATE, segments=write_segments(intervals), **options
        )
        return np.abs(stack_probabilities(results) - expected).max()

    assert compute_max_error() < 0.03 < compute_max_error(channels="mix")
    unnamed = write_csv("unnamed.csv", "start,end", intervals + np.array([0.8, -0.8]))
    results = is09_model.predict(samples, SAMPLE_RATE, segments=unnamed)
    assert [result.speaker for result in results] == ["1", "2"] * 3


def test_recording_without_segments_gives_one_failed_result(is09_model):
    for name in "abc":
        write_audio(Path(f"calls/{name}.wav"), FIRST_VOICE)
    Path("calls/a.rttm").write_text("SPEAKER a 1 0.0 2.0 <NA> <NA> A <NA> <NA>\n")
    Path("calls/c.rttm").touch()
    results = is09_model.predict("calls", segments="calls", timeline=True)
    assert [result.status for result in results] == ["ok", "error", "no_speech"]


@pytest.mark.parametrize("options", [{"timeline": True}, {"segments": "whole.csv"}], ids=str)
def test_memory_does_not_grow_with_call_duration(options, is09_model):
    samples = np.pad(build_conversation(VOICES)[0], ((0, 20 * SAMPLE_RATE), (0, 0)))
    write_csv("whole.csv", "start,end,speaker", [(0, 9999, "A")])

    def measure_peak_bytes(repeat_count):
        path = write_audio(Path("call.wav"), np.tile(samples, (repeat_count, 1)))
        tracemalloc.start()
        assert all(result.label for result in is09_model.stream(path, jobs=1, **options))
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    short_peak_bytes = measure_peak_bytes(3)
    assert measure_peak_bytes(12) < 1.2 * short_peak_bytes
