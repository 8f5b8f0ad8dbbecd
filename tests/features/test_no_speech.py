"""``keep_no_speech`` gives every decodable clip features, and leaves those of speech unchanged."""

from pathlib import Path

import numpy as np
import pytest

from emocnn.audio.chunking import SpeechChunker, WholeClipChunker
from emocnn.checkpoint.migrations import TrimChunker
from emocnn.config import RuntimeConfig
from emocnn.data.types import Clip
from emocnn.features import extraction
from emocnn.features.extraction import FeatureExtractor, get_durations, pool_features
from emocnn.features.registry import open_feature_set
from emocnn.training.featurization import Featurizer, build_dataset_from_audio
from tests.helpers import SAMPLE_RATE, synthesize_voice, write_audio

NOISE = np.random.default_rng(0).normal(0, 0.1, 4 * SAMPLE_RATE).astype(np.float32)
SIGNALS_WITHOUT_SPEECH = [np.zeros(SAMPLE_RATE // 2, np.float32), NOISE[:1], NOISE[:320], NOISE]


@pytest.mark.parametrize(
    ("name", "chunker"),
    [
        ("is09", SpeechChunker()),
        ("is09", TrimChunker()),
        ("is09", WholeClipChunker()),
        ("egemaps", WholeClipChunker()),
        ("compare", WholeClipChunker()),
    ],
)
def test_signal_without_speech_is_covered_by_chunks(name, chunker):
    feature_set = open_feature_set(name)
    assert not any(FeatureExtractor(feature_set, chunker)(SIGNALS_WITHOUT_SPEECH, with_frames=True))
    extractor = FeatureExtractor(feature_set, chunker, keep_no_speech=True)
    results = extractor(SIGNALS_WITHOUT_SPEECH, with_frames=True)
    assert [get_durations(c).sum() for c in results] == pytest.approx([0.5, 0.1, 0.1, 4])
    assert len(results[-1]) == (2 if isinstance(chunker, SpeechChunker) else 1)
    for chunks in results:
        assert np.isfinite(pool_features(chunks)).all() and len(chunks[0].features.frames)


def test_chunks_that_the_post_filter_rejects_are_kept(monkeypatch):
    arguments, signals = (open_feature_set("is09"), SpeechChunker()), [synthesize_voice(1, 0)]
    (expected,) = FeatureExtractor(*arguments)(signals, with_frames=False)
    monkeypatch.setattr(extraction, "get_post_filter_weights", lambda _: np.array([-1.0]))
    assert FeatureExtractor(*arguments)(signals, with_frames=False) == [[]]
    (actual,) = FeatureExtractor(*arguments, keep_no_speech=True)(signals, with_frames=False)
    assert np.array_equal(pool_features(actual), pool_features(expected))


def test_only_predictions_without_speech_change(built_in_model):
    speech = synthesize_voice(1, 0)
    signals = [
        speech,
        np.pad(speech, 15 * SAMPLE_RATE),
        np.full(400, np.nan),
        *SIGNALS_WITHOUT_SPEECH,
    ]
    expected = built_in_model.predict(signals, SAMPLE_RATE)
    actual = built_in_model.predict(signals, SAMPLE_RATE, keep_no_speech=True)
    assert [result.status for result in expected] == ["ok", "ok", "error"] + 4 * ["no_speech"]
    assert actual[:3] == expected[:3] and all(result.label for result in actual[3:])


def test_long_clip_without_an_utterance_is_predicted(is09_model):
    (result,) = is09_model.predict(np.zeros(31 * SAMPLE_RATE), SAMPLE_RATE, keep_no_speech=True)
    assert result.status == "ok"


def test_cache_serves_both_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    signals = enumerate([synthesize_voice(1, 0), *SIGNALS_WITHOUT_SPEECH[:3]])
    clips = [Clip.from_file(write_audio(Path(f"{index}.wav"), signal)) for index, signal in signals]

    def read_rows(keep_no_speech):
        options = {"with_raw_baseline": True, "keep_no_speech": keep_no_speech}
        featurizer = Featurizer(open_feature_set("is09"), SpeechChunker(), 2, **options)
        dataset = build_dataset_from_audio(clips, featurizer, ["values"], Path(), RuntimeConfig())
        return [
            [row.tolist() for row in part.store.iter_examples(part.get_example_indices())]
            for part in (dataset, dataset.to_raw_baseline())
        ]

    dropped, kept = read_rows(False), read_rows(True)
    assert [len(rows) for rows in (*dropped, *kept)] == [2, 1, 5, 4]
    assert dropped == [kept[0][:2], kept[1][:1]]
    monkeypatch.setenv("EMOCNN_CACHE_GB", "1")
    assert [read_rows(False), read_rows(True)] == [dropped, kept]
    monkeypatch.delattr(Featurizer, "__call__")
    assert [read_rows(False), read_rows(True)] == [dropped, kept]
