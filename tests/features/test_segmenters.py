"""Speaker changes and ``--diarize`` with the real models, on real calls."""

from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants

from benchmarks.diarization import (
    compute_errors,
    count_mixed_utterances,
    find_segments,
    load_call_sides,
    load_conversation,
)
from emocnn.audio.source import Segment
from emocnn.errors import EncoderUnavailableError
from emocnn.features import segmenters
from emocnn.features.speaker_embedding import embed_speaker
from models.data import DataRoot
from tests.helpers import (
    EVERYDAY,
    SAMPLE_RATE,
    parse_json_lines,
    read_audio,
    requires_corpora,
    run_cli,
    write_audio,
)

SPEECH = read_audio()


@pytest.fixture(scope="module")
def call():
    return load_conversation(EVERYDAY / "calls" / "SNG0480.opus")


@pytest.fixture
def offline_hub(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(segmenters, "_loader", segmenters._ModelLoader())


@requires_corpora
def test_command_diarizes_a_mono_call(call):
    path = write_audio(Path("call.wav"), call.signal[: 60 * SAMPLE_RATE])
    process = run_cli("predict", path, "--timeline", "--diarize", "--format", "jsonl")
    rows = parse_json_lines(process.stdout)
    output = [Segment(row["start"], row["end"], speaker=row["speaker"]) for row in rows]
    assert list(dict.fromkeys(segment.speaker for segment in output)) == ["1", "2"]
    errors = compute_errors(call.reference, output)
    assert errors.accuracy > 0.96 and errors.attributed > 40


@requires_corpora
def test_utterances_end_at_speaker_changes_without_diarization(call):
    signal = call.signal[: 60 * SAMPLE_RATE]
    at_pauses, at_changes = find_segments(signal, has_one_speaker=True), find_segments(signal)
    mixed_count = count_mixed_utterances(call.reference, at_pauses)
    assert count_mixed_utterances(call.reference, at_changes) <= mixed_count / 3 > 0
    assert {segment.speaker for segment in at_changes} == {None}
    durations = [sum(s.end - s.start for s in output) for output in (at_pauses, at_changes)]
    assert durations[0] == pytest.approx(durations[1])


@requires_corpora
def test_one_side_of_a_call_is_one_speaker():
    side = next(load_call_sides(DataRoot(EVERYDAY.parent)))
    assert {segment.speaker for segment in find_segments(side.signal, diarize=True)} == {"1"}


@requires_corpora
@pytest.mark.parametrize("corpus", ["emodb", "ravdess", "banglaser"])
def test_emotional_sentences_of_one_speaker_are_not_cut(corpus):
    clips = DataRoot(EVERYDAY.parent).load_clips(corpus)
    signals = [read_audio(clip.file) for clip in clips[5 :: len(clips) // 15]]
    extra_counts = [
        len(find_segments(signal)) - len(find_segments(signal, has_one_speaker=True))
        for signal in signals
    ]
    assert sum(extra_counts) <= 1


@requires_corpora
def test_quantized_segmentation_agrees_with_the_published_model(call, monkeypatch):
    def classify_frames():
        session, signals = segmenters._open_segmentation_model(), np.array_split(call.signal, 30)
        return np.concatenate([segmenters._classify_frames(session, x) for x in signals[:8]])

    actual = classify_frames()
    monkeypatch.setattr(segmenters, "_load_quantized_graph", bytes)
    assert (actual == classify_frames()).mean() > 0.98


def test_embedding_is_independent_of_level_and_finite_for_any_signal():
    assert embed_speaker(SPEECH * 1e-4) == pytest.approx(embed_speaker(SPEECH), abs=0.01)
    for signal in (np.zeros(SAMPLE_RATE, np.float32), SPEECH[8000:8500]):
        assert np.isfinite(embed_speaker(signal)).all()


def test_silence_has_no_speakers():
    assert find_segments(np.zeros(SAMPLE_RATE, np.float32), diarize=True) == []


def test_offline_timeline_says_that_speakers_are_mixed(offline_hub, is09_model):
    (result,) = is09_model.predict(SPEECH, SAMPLE_RATE, timeline=True)
    assert result.status == "ok"
    assert "speakers are mixed" in result.message and "--diarize" in result.message
    with pytest.raises(EncoderUnavailableError, match=r"--diarize .* HF_HUB_OFFLINE"):
        is09_model.predict(SPEECH, SAMPLE_RATE, timeline=True, diarize=True)


def test_corrupt_model_is_named(offline_hub, monkeypatch, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(b"truncated")
    monkeypatch.setattr(segmenters, "fetch_file", lambda *_: path)
    with pytest.raises(EncoderUnavailableError, match=r"model\.onnx is corrupt"):
        find_segments(SPEECH, diarize=True)
