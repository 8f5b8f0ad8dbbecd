"""End-to-end accuracy and robustness on real corpora."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
import soxr

import emocnn
from benchmarks.faithfulness import compute_log_odds_drops
from benchmarks.perturbations import insert_pauses, predict_timeline_labels
from emocnn.audio.decode import AudioReader
from emocnn.audio.source import AudioSource
from tests.evaluation.synthetic_data import read_csv
from tests.helpers import (
    CASES,
    CORPORA,
    EMODB,
    EVERYDAY,
    SAMPLE_RATE,
    encode_audio,
    parse_json_lines,
    read_audio,
    requires_corpora,
    run_cli,
    write_audio,
)

pytestmark = requires_corpora
TEST_SPEAKERS = ("03", "08")


def list_emodb_files(condition):
    return [EMODB / row["file"] for row in read_csv(EMODB / "labels.csv") if condition(row)]


def decode_file(path):
    return AudioReader(AudioSource(str(path))).read_signal()


def predict_labels(model, inputs):
    return np.array([prediction.label for prediction in model.predict(inputs, SAMPLE_RATE)])


def assert_faithful_explanations(model, signals):
    """Assert that the top attributions matter more than random ones, by an independent measure."""
    drops = compute_log_odds_drops(model, list(signals))
    assert drops
    for pairs in drops.values():
        differences = np.subtract(*np.transpose(pairs))
        assert np.mean(differences) > 0.02 and np.median(differences) > 0


@pytest.fixture(scope="module")
def signals():
    """25 clips of each corpus."""
    paths = []
    for name in ("emodb", "ravdess", "crema-d", "banglaser"):
        files = sorted(path for path in (CORPORA / name).rglob("*.*") if path.suffix != ".csv")
        paths += files[7 :: len(files) // 25][:25]
    return list(map(decode_file, paths))


@pytest.fixture(scope="module")
def get_unperturbed_labels(signals):
    return cache(lambda model: predict_labels(model, signals))


@pytest.fixture(scope="module")
def emodb_training_features(tmp_path_factory):
    path = tmp_path_factory.mktemp("emodb") / "feats.npy"
    emocnn.extract(list_emodb_files(lambda row: row["speaker"] not in TEST_SPEAKERS), path)
    return path


def test_extract_train_and_predict_commands_without_a_manifest():
    Path("audio").mkdir()
    for row in read_csv(EMODB / "labels.csv")[::3]:
        if row["speaker"] not in TEST_SPEAKERS:
            Path("audio", Path(row["file"]).name).symlink_to(EMODB / row["file"])
    write_audio(Path("clip.wav"), read_audio(EMODB / "audio" / "03a01Wa.flac"))
    extraction = run_cli("extract", "audio/", "-o", "feats.npy")
    assert "Labels from EmoDB's file names" in extraction.stderr
    training = run_cli("train", "--arch", "attention")
    assert "Validation UAR" in training.stdout and "Saved models" in training.stdout
    prediction = run_cli("predict", "clip.wav")
    assert "attention.safetensors" in prediction.stderr
    assert prediction.stdout.startswith("clip.wav: anger")
    (result,) = parse_json_lines(run_cli("predict", "clip.wav", "--format", "jsonl").stdout)
    assert result["status"] == "ok"


@pytest.mark.parametrize(
    ("arch", "epochs"),
    [
        pytest.param("basic", 40, marks=pytest.mark.slow),
        pytest.param("multiscale", 10, marks=pytest.mark.slow),
        pytest.param("attention", 10, marks=pytest.mark.slow),
        ("dcnn", 15),
    ],
)
def test_architecture_generalizes_to_unseen_speakers(arch, epochs, emodb_training_features):
    test_files = list_emodb_files(lambda row: row["speaker"] in TEST_SPEAKERS)
    options = {"arch": arch, "epochs": epochs, "plain": True, "jobs": 1}
    model = emocnn.train(emodb_training_features, **options).model
    evaluation = emocnn.evaluate(test_files, model=model)
    assert evaluation.uar > 0.5  # Chance is 0.14.
    assert not any("Warning" in note for note in evaluation.notes)
    assert_faithful_explanations(model, map(read_audio, test_files[::15]))


@pytest.mark.slow
def test_built_in_explanations_are_faithful(built_in_model, signals):
    assert_faithful_explanations(built_in_model, signals[::5])


def test_labels_are_robust_to_format_gain_offset_and_padding(
    whisper_model, signals, get_unperturbed_labels
):
    def write_stereo(index, signal):
        resampled = soxr.resample(signal, SAMPLE_RATE, 44_100)
        return write_audio(Path(f"{index}.wav"), np.tile(resampled, (2, 1)).T * 0.8, 44_100)

    expected = get_unperturbed_labels(whisper_model)
    for min_agreement, perturb in (
        (0.95, write_stereo),
        (0.95, lambda _, signal: signal / 20),
        (0.95, lambda _, signal: signal + 0.1),
        (0.95, lambda _, signal: np.pad(signal, (3 * SAMPLE_RATE + 77, SAMPLE_RATE))),
        (0.90, lambda index, signal: encode_audio(Path(f"{index}.m4a"), signal, "aac", 44_100)),
    ):
        perturbed = [perturb(index, signal) for index, signal in enumerate(signals)]
        assert (predict_labels(whisper_model, perturbed) == expected).mean() >= min_agreement
    assert None not in expected


def test_timeline_labels_agree_with_clip_labels(whisper_model, signals, get_unperturbed_labels):
    actual = predict_timeline_labels(whisper_model, signals)
    assert (actual == get_unperturbed_labels(whisper_model)).mean() >= 0.9


def test_labels_are_robust_to_pauses_repetition_and_music(
    built_in_model, signals, get_unperturbed_labels
):
    rng, music = np.random.default_rng(0), decode_file(CASES / "not-speech/notes.flac")
    expected = get_unperturbed_labels(built_in_model)[::2]
    for min_agreement, perturb in (
        (1.0, lambda signal: np.insert(signal, np.full(2 * SAMPLE_RATE, len(signal) // 2), 0)),
        (0.8, lambda signal: insert_pauses(signal, rng)),
        (0.85, lambda signal: np.tile(signal, 3)),
        (0.85, lambda signal: np.concatenate([music * signal.std() / music.std(), signal])),
    ):
        actual = predict_labels(built_in_model, list(map(perturb, signals[::2])))
        assert (actual == expected).mean() >= min_agreement


def test_everyday_speech_is_neutral_and_acted_anger_is_detected(built_in_model):
    audiobooks = sorted((EVERYDAY / "librispeech" / "audio").iterdir())[::4]
    assert (predict_labels(built_in_model, audiobooks) == "neutral").mean() >= 0.9
    utterances = built_in_model.predict(EVERYDAY / "calls" / "SNG0072.opus", timeline=True)
    assert np.mean([utterance.label == "neutral" for utterance in utterances]) >= 0.85
    angry_files = list_emodb_files(lambda row: row["label"] == "anger")[::5]
    assert (predict_labels(built_in_model, angry_files) == "anger").mean() >= 0.8


def test_long_pauses_are_neutral_and_music_is_not_speech(built_in_model):
    predictions = built_in_model.predict([CASES / "pauses", CASES / "not-speech"])
    assert [p.label or p.status for p in predictions] == ["neutral", "neutral", "no_speech"]


def test_subsecond_clips_have_low_confidence(built_in_model):
    def compute_confidences(signals):
        predictions = built_in_model.predict(signals, SAMPLE_RATE, prior="balanced")
        return [max(p.probabilities.values()) for p in predictions if p.label]

    def crop_around_peak(signal):
        peak_index = np.abs(signal).argmax()
        return signal[max(0, peak_index - 3200) : peak_index + 3200]

    angry = list(map(read_audio, list_emodb_files(lambda row: row["label"] == "anger")[::8]))
    assert np.median(compute_confidences(angry)) > 0.7
    assert max(compute_confidences(list(map(crop_around_peak, angry)))) < 0.5
