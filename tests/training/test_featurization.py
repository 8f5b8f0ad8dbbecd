"""Building a dataset from audio, and reusing the feature cache."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import emocnn
from emocnn.audio.chunking import SpeechChunker
from emocnn.config import RuntimeConfig
from emocnn.data.types import Clip
from emocnn.features.registry import open_feature_set
from emocnn.training.featurization import Featurizer, build_dataset_from_audio
from tests.helpers import SAMPLE_RATE, synthesize_voice, write_audio

CLIP_COUNT = 12


@pytest.fixture(autouse=True)
def audio_files(toy_corpus, tmp_path, monkeypatch):
    """Copy a part of the toy corpus to ./audio, and enable an empty feature cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("EMOCNN_CACHE_GB", "1")
    Path("audio").mkdir()
    return [Path(shutil.copy(file, "audio")) for file in sorted(toy_corpus.glob("*.wav"))[1:36:3]]


@pytest.fixture
def view_counts(monkeypatch):
    """The ``view_count`` argument of each call to a ``Featurizer``."""
    counts, featurize = [], Featurizer.__call__
    monkeypatch.setattr(
        Featurizer, "__call__", lambda *args: counts.append(args[-1]) or featurize(*args)
    )
    return counts


def train_model(**options):
    return emocnn.train("audio", pattern="{speaker}_*_{label}", jobs=1, **options)


def build_dataset(clips, *, with_raw_baseline):
    feature_set = open_feature_set("is09")
    featurizer = Featurizer(feature_set, SpeechChunker(), 3, with_raw_baseline=with_raw_baseline)
    return build_dataset_from_audio(clips, featurizer, ["values"], Path(), RuntimeConfig(jobs=1))


def read_examples(dataset):
    return np.array(list(dataset.store.iter_examples(dataset.get_example_indices())))


@pytest.mark.usefixtures("fixed_training_time")
def test_only_uncached_or_changed_clips_are_featurized(audio_files, view_counts, monkeypatch):
    def run_training(arch="linear"):
        view_counts.clear()
        path = train_model(arch=arch, epochs=1).path
        return len(view_counts), path.read_bytes()

    call_count, checkpoint = run_training()
    assert call_count == CLIP_COUNT and run_training() == (0, checkpoint)
    assert run_training("dcnn")[0] == 0
    cache_directory = Path("emocnn/features")
    deleted, corrupted, *_ = sorted(cache_directory.rglob("*.val"))
    deleted.unlink()
    corrupted.write_bytes(corrupted.read_bytes()[:-8] + b"????????")
    assert run_training() == (2, checkpoint)
    entries = sorted(cache_directory.rglob("*.val"))
    monkeypatch.setenv("EMOCNN_CACHE_GB", "0")
    assert run_training() == (CLIP_COUNT, checkpoint) and all(map(Path.exists, entries))
    write_audio(audio_files[0], synthesize_voice(0.9, 999))
    assert sum(path.stat().st_size for path in entries) > 5e5
    monkeypatch.setenv("EMOCNN_CACHE_GB", "0.0005")
    assert run_training()[0] == 1
    assert sum(path.stat().st_size for path in cache_directory.rglob("*.val")) <= 5e5


def test_no_speech_result_is_cached(audio_files, monkeypatch):
    write_audio(audio_files[0], np.zeros(SAMPLE_RATE))
    (skipped,) = train_model(arch="linear", recipe="paper").skipped
    monkeypatch.delattr(Featurizer, "__call__")
    assert skipped.status == "no_speech"
    assert train_model(arch="linear", recipe="paper").skipped == [skipped]


def test_raw_baseline_reuses_cached_augmentations(audio_files, view_counts, monkeypatch):
    # The last two clips are segments of one file, of which only one is cached.
    clips = [Clip.from_file(audio_files[0])]
    clips += [Clip.from_file(audio_files[2], start=start) for start in (0.0, 0.1)]
    without_raw = build_dataset(clips[:2], with_raw_baseline=False)
    assert without_raw.raw_store is None
    view_counts.clear()
    actual = build_dataset(clips, with_raw_baseline=True)
    assert view_counts == [1, 1, 1, 3]
    view_counts.clear()
    build_dataset(clips, with_raw_baseline=True)
    rebuilt = build_dataset(clips[:2], with_raw_baseline=False)
    assert not view_counts and np.array_equal(rebuilt.hashes, without_raw.hashes)
    monkeypatch.setenv("EMOCNN_CACHE_GB", "0")
    expected = build_dataset(clips, with_raw_baseline=True)
    assert np.array_equal(actual.hashes, expected.hashes)
    assert np.array_equal(read_examples(actual), read_examples(expected))
    assert np.array_equal(*(read_examples(x.to_raw_baseline()) for x in (actual, expected)))
