"""The built-in models on audio outside their training data: ordinary speech, music and sounds."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import get_args

import numpy as np
import soundfile
import soxr

import emocnn
from benchmarks.perturbations import encode_audio, insert_pauses, predict_timeline_labels
from emocnn.audio import SAMPLE_RATE
from emocnn.audio.augment import mix_at_snr
from emocnn.config import Prior, RuntimeConfig
from emocnn.data.annotations import read_segments
from emocnn.data.paths import find_audio_files
from emocnn.features.extraction import ChunkFeatures
from emocnn.features.whisper import WhisperFeatureSet
from emocnn.inference.backend import Backend
from emocnn.utils.device import enable_fast_matmul
from emocnn.utils.tensors import Floats
from models.data import ACTED, DataRoot, read_audio

_SCRATCH_DIRECTORY, _TYPING_DIRECTORY = "usr/share/scratch/Media/Sounds", "usr/share/buckle/wav"
_HOLD_MUSIC_DIRECTORY = "usr/share/asterisk/moh"
_IS09_TRAINING_ARTIST = "macroform"
_CLIPS_PER_CORPUS = 100
_MUSIC_PIECE_SAMPLES = 5 * SAMPLE_RATE
_CALL_CHANNELS = {"A": 1, "B": 2}


def load_scratch_sounds(data_root: DataRoot, *patterns: str) -> list[Floats]:
    directory = data_root.debian_root / _SCRATCH_DIRECTORY
    return [read_audio(path) for pattern in patterns for path in sorted(directory.glob(pattern))]


def load_hold_music(data_root: DataRoot) -> list[Floats]:
    """Return pieces of five seconds, by artists that no built-in model was trained on."""
    files = find_audio_files(data_root.debian_root / _HOLD_MUSIC_DIRECTORY)
    tracks = (read_audio(file) for file in files if _IS09_TRAINING_ARTIST not in Path(file).name)
    return [
        piece
        for track in tracks
        for piece in np.split(track, range(0, len(track), _MUSIC_PIECE_SAMPLES))[1:-1]
    ]


def load_non_speech(data_root: DataRoot) -> dict[str, list[Floats]]:
    load_sounds = partial(load_scratch_sounds, data_root)
    return {
        "music": load_hold_music(data_root) + load_sounds("Music Loops/*", "Instruments/*"),
        "sounds": load_sounds("Animal/*", "Effects/*", "Electronic/*", "Percussion/*"),
        "coughs and sneezes": load_sounds("Human/Cough*", "Human/Sneeze*"),
        "laughs, screams and cries": load_sounds("Human/Laugh*", "Human/Scream*", "Human/Baby*"),
    }


def load_ordinary_speech(data_root: DataRoot) -> dict[str, list[Floats]]:
    """Return LibriSpeech's clips, and the reference segments of the calls and the meetings."""
    signals = {"librispeech": [read_audio(c.file) for c in data_root.load_clips("librispeech")]}
    for name in ("calls", "meetings"):
        clips = (
            result.clip
            for file in find_audio_files(data_root.get_corpus_directory(name))
            for result in read_segments(Path(file).with_suffix(".rttm"), file)
        )
        signals[name] = [
            read_audio(clip.file, replace(clip.segment, channel=_CALL_CHANNELS.get(clip.speaker)))
            for clip in clips
        ]
    return signals


def measure_neutrality(name: str, data_root: DataRoot) -> Iterator[str]:
    model = emocnn.load(name)
    predictions_by_title = {
        title: model.predict(signals, SAMPLE_RATE)
        for title, signals in load_ordinary_speech(data_root).items()
    }
    for corpus in ("calls", "meetings"):
        directory = data_root.get_corpus_directory(corpus)
        predictions_by_title[f"{corpus} as timelines"] = model.predict(directory, timeline=True)
    for title, predictions in predictions_by_title.items():
        labeled = [row for row in predictions if row.label]
        emotional = [row for row in labeled if row.label != "neutral"]
        confident_count = sum(row.probabilities[row.label] > 0.7 for row in emotional)
        yield (
            f"{title}: {1 - len(emotional) / len(labeled):.1%} neutral, "
            f"{confident_count / len(labeled):.1%} an emotion at over 70%; "
            f"no_speech in {len(predictions) - len(labeled)} of {len(predictions)}"
        )


def measure_non_speech_rejection(name: str, data_root: DataRoot) -> Iterator[str]:
    model, signals_by_title = emocnn.load(name), load_non_speech(data_root)
    keystrokes = list(map(read_audio, find_audio_files(data_root.debian_root / _TYPING_DIRECTORY)))
    signals_by_title["sounds"] += [np.concatenate(keystrokes[start::10]) for start in range(10)]
    for title, signals in signals_by_title.items():
        rate = _compute_rejection_rate(model, signals)
        yield f"{title}: no_speech in {rate:.1%} of {len(signals)}"


def measure_false_rejection(name: str, data_root: DataRoot, stride: int = 1) -> Iterator[str]:
    """Of every ``stride``-th acted clip, and of a quarter of those under hold music."""
    model, rng, music = emocnn.load(name), np.random.default_rng(0), load_hold_music(data_root)
    for corpus in ACTED:
        files = [clip.file for clip in data_root.load_clips(corpus)][::stride]
        mixed = [
            mix_at_snr(read_audio(file), music[rng.integers(len(music))], rng, 15)
            for file in files[::4]
        ]
        rates = (_compute_rejection_rate(model, clips) for clips in (files, mixed))
        yield "{}: {:.2%} rejected, {:.2%} under music at 15 dB SNR".format(corpus, *rates)


def measure_invariance(name: str, data_root: DataRoot) -> Iterator[str]:
    """The fraction of 400 acted clips whose label survives each perturbation."""
    model, rng = emocnn.load(name), np.random.default_rng(0)
    clips = _sample_acted_clips(data_root, rng, _CLIPS_PER_CORPUS)
    music = load_hold_music(data_root)

    def predict_labels(inputs: list[Floats] | list[Path]) -> np.ndarray:
        return np.array([row.label for row in model.predict(inputs, SAMPLE_RATE)])

    def prepend_music(clip: Floats) -> Floats:
        piece = music[rng.integers(len(music))]
        return np.concatenate([piece * clip.std() / piece.std(), clip])

    def write_encoded(suffix: str, codec: str, clip: Floats) -> Path:
        return encode_audio(Path(directory, f"{id(clip)}{suffix}"), clip, codec)

    def write_stereo(clip: Floats) -> Path:
        path = Path(directory, f"{id(clip)}.wav")
        samples = 0.8 * soxr.resample(clip, SAMPLE_RATE, 44_100)
        soundfile.write(path, np.column_stack([samples, samples]), 44_100)
        return path

    perturbations: dict[str, Callable] = {
        "pauses of 2 s": partial(insert_pauses, rng=rng),
        "repeated three times": lambda clip: np.tile(clip, 3),
        "after 5 s of music": prepend_music,
        "26 dB quieter": lambda clip: clip / 20,
        "DC offset": lambda clip: clip + 0.1,
        "padded with silence": lambda clip: np.pad(clip, rng.integers(1, 3 * SAMPLE_RATE, 2)),
        "44.1 kHz stereo WAV": write_stereo,
        "AAC, 64 kbit/s": partial(write_encoded, ".m4a", "aac"),
        "MP3, 64 kbit/s": partial(write_encoded, ".mp3", "mp3"),
        "Opus, 64 kbit/s": partial(write_encoded, ".webm", "libopus"),
    }
    expected = predict_labels(clips)
    with tempfile.TemporaryDirectory() as directory:
        for title, perturb in perturbations.items():
            yield f"{title}: {(predict_labels(list(map(perturb, clips))) == expected).mean():.1%}"
    yield f"in a timeline: {(predict_timeline_labels(model, clips) == expected).mean():.1%}"


def measure_device_agreement(name: str, data_root: DataRoot) -> Iterator[str]:
    """The ONNX graphs against the torch modules that a GPU runs, here both on the CPU."""
    clips = _sample_acted_clips(data_root, np.random.default_rng(0), 4 * _CLIPS_PER_CORPUS)
    checkpoint, runtime = emocnn.load(name).checkpoint, RuntimeConfig("cpu")
    backends = Backend(checkpoint, runtime), Backend(replace(checkpoint, graph=b""), runtime)
    if isinstance(feature_set := backends[1].feature_set, WhisperFeatureSet):
        feature_set._encode = feature_set.load_torch_encoder()
    with enable_fast_matmul():
        logits = np.array([[compute_signal_logits(b, clip) for clip in clips] for b in backends])
    logits = logits[:, np.isfinite(logits).all(axis=(0, 2))]
    for prior in get_args(Prior):
        onnx_labels, torch_labels = (logits + checkpoint.head.get_prior_offsets(prior)).argmax(2)
        mismatch = (onnx_labels != torch_labels).mean()
        yield f"{prior}: {mismatch:.2%} of {len(onnx_labels)} labels differ"


def compute_signal_logits(backend: Backend, signal: Floats) -> Floats:
    return compute_pooled_logits(backend, backend.extract_features([signal])[0])


def compute_pooled_logits(backend: Backend, chunks: list[ChunkFeatures]) -> Floats:
    """Return a clip's logits, or NaN if it has no speech."""
    if not chunks:
        return np.full(len(backend.checkpoint.head.names), np.nan, np.float32)
    return backend.pool_logits(backend.compute_logits(backend.get_inputs(chunks)), chunks)


def _compute_rejection_rate(model: emocnn.Model, inputs: list[Floats] | list[str]) -> float:
    return float(np.mean([row.status == "no_speech" for row in model.predict(inputs, SAMPLE_RATE)]))


def _sample_acted_clips(
    data_root: DataRoot, rng: np.random.Generator, clips_per_corpus: int
) -> list[Floats]:
    return [
        read_audio(clips[index].file)
        for clips in map(data_root.load_clips, ACTED)
        for index in rng.permutation(len(clips))[:clips_per_corpus]
    ]
