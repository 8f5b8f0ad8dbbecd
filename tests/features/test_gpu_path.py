"""The code that a GPU runs, on a simulated one: half precision, sorted batches and workers."""

import os
import sys
import tempfile
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import emocnn
from emocnn.audio.chunking import SpeechChunker
from emocnn.audio.source import AudioSource
from emocnn.config import PredictionConfig, RuntimeConfig
from emocnn.data.types import Clip
from emocnn.errors import AudioError, DeviceMemoryError, InferenceError
from emocnn.features import reader, scheduling, whisper
from emocnn.features.whisper import WhisperFeatureSet
from emocnn.features.whisper_encoder import WhisperEncoder
from emocnn.features.whisper_weights import WHISPER_VARIANTS
from emocnn.inference.pipeline import LoadedClips
from emocnn.training import sampler
from emocnn.training.dataset import ExampleWriter
from emocnn.training.featurization import Featurizer, build_dataset_from_audio
from emocnn.utils import parallel
from emocnn.utils.device import run_on_device_thread
from tests.helpers import (
    EMODB,
    SAMPLE_RATE,
    read_audio,
    requires_corpora,
    stack_probabilities,
    synthesize_voice,
    write_audio,
)

GPU = "mps"


@pytest.fixture(scope="module")
def gpu_model(whisper_model):
    """The default model on a GPU whose tensors are CPU tensors. Workers have no such device."""
    move_tensor, linear = torch.Tensor.to, torch.nn.functional.linear

    def move_to_cpu(tensor, *arguments, **options):
        arguments = ("cpu" if str(value) == GPU else value for value in arguments)
        return move_tensor(tensor, *arguments, **options)

    def accumulate_in_float32(*tensors):
        """A GPU's half-precision product does this too, and a CPU's is many times slower."""
        return linear(*(t if t is None else t.float() for t in tensors)).type_as(tensors[0])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.nn.functional, "linear", accumulate_in_float32)
        patch.setattr(torch.Tensor, "to", move_to_cpu)
        patch.setattr(scheduling, "select_device", lambda name, _: GPU if name == GPU else "cpu")
        yield emocnn.load("whisper", device=GPU)


@pytest.fixture
def encoder_inputs(gpu_model, monkeypatch):
    """The ``mel`` and ``lengths`` of each call to the torch encoder."""
    calls, forward = [], WhisperEncoder.forward
    monkeypatch.setattr(WhisperEncoder, "forward", lambda *a: calls.append(a[1:]) or forward(*a))
    return calls


class ReadbackCounter(TorchDispatchMode):
    """Counts the operations that make the host wait for a GPU to return a value or a shape."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += operation.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero")
        return operation(*args, **(kwargs or {}))


def create_short_signals(count):
    return [synthesize_voice(1, seed)[: SAMPLE_RATE * 3 // 4] for seed in range(count)]


def compute_relative_error(actual, expected):
    return np.linalg.norm(np.float32(actual) - expected) / np.linalg.norm(np.float32(expected))


@requires_corpora
def test_real_speech_runs_in_sorted_half_precision_batches(gpu_model, encoder_inputs):
    files = sorted(EMODB.glob("audio/*"))[::27]
    actual = gpu_model.predict(files)
    expected = emocnn.load("whisper", device="cpu").predict(files)
    assert [result.file for result in actual] == list(map(str, files))
    assert np.abs(stack_probabilities(actual) - stack_probabilities(expected)).mean() < 0.01
    assert {mel.dtype for mel, _ in encoder_inputs} == {torch.float16}
    lengths = torch.cat([lengths for _, lengths in encoder_inputs]).tolist()
    assert lengths == sorted(lengths) and len(encoder_inputs) <= len(lengths) / 3
    assert sum(mel[..., 0].numel() for mel, _ in encoder_inputs) <= 1.25 * sum(lengths)


def test_workers_prepare_clips_without_torch(gpu_model, monkeypatch, tmp_path):
    monkeypatch.setattr(scheduling, "_SHARD_CLIP_COUNT", 1)
    monkeypatch.setattr(scheduling, "_MIN_SHARD_COUNT", 4)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    Path("corrupt.wav").write_bytes(b"RIFF")
    signals = create_short_signals(3)
    signals += [np.zeros(SAMPLE_RATE), np.tile(np.pad(signals[0], 8 * SAMPLE_RATE), 2)]
    files = [write_audio(Path(f"{index}.wav"), signal) for index, signal in enumerate(signals)]
    loaded = LoadedClips(list(map(Clip.from_file, ["corrupt.wav", *files])))

    def predict_logits(jobs):
        def inspect_process(*_):
            return os.getpid(), "torch" in sys.modules

        config = PredictionConfig(jobs=jobs)
        return list(gpu_model.predict_logits(loaded, config, inspect_signal=inspect_process))

    actual, expected = predict_logits(2), predict_logits(1)
    assert [result.status for result in actual] == ["error", "ok", "ok", "ok", "no_speech", "ok"]
    for index in (1, 2, 3, 5):
        np.testing.assert_array_equal(actual[index].value.logits, expected[index].value.logits)
    for result in actual[1:4]:
        pid, has_torch = result.value.inspection
        assert pid != os.getpid() and not has_torch
    assert not list(tmp_path.glob("emocnn-*"))


def test_training_and_extraction_batch_across_clips(gpu_model, encoder_inputs):
    gpu_set = gpu_model.get_backend().feature_set
    cpu_set = WhisperFeatureSet("whisper-base", RuntimeConfig("cpu"))
    signals = enumerate(create_short_signals(4))
    files = [write_audio(Path(f"{index}.wav"), signal) for index, signal in signals]

    def read_examples(feature_set):
        clips, featurizer = (
            list(map(Clip.from_file, files)),
            Featurizer(feature_set, SpeechChunker(), 2),
        )
        dataset = build_dataset_from_audio(clips, featurizer, ["frames"], Path(), RuntimeConfig())
        return np.concatenate(list(dataset.store.iter_examples(dataset.get_example_indices())))

    assert compute_relative_error(read_examples(gpu_set), read_examples(cpu_set)) < 0.05
    assert max(len(mel) for mel, _ in encoder_inputs) > 2
    encoder_inputs.clear()
    actual, expected = (
        emocnn.extract(files, features="whisper-base", device=d) for d in (GPU, "cpu")
    )
    assert compute_relative_error(actual.values, expected.values) < 0.05
    assert max(len(mel) for mel, _ in encoder_inputs) > 1


def test_pooling_on_the_device_matches_numpy_without_readbacks(whisper_model, monkeypatch):
    """Every option of whisper-large, on the first two blocks of whisper-base's weights."""
    model = replace(WHISPER_VARIANTS["whisper-base"].model, needs_padding=True)
    variant = replace(
        WHISPER_VARIANTS["whisper-large"], model=model, output_blocks=(1, 2), is_quantized=False
    )
    runtime = RuntimeConfig("cpu", encoder=whisper_model.get_backend().feature_set.weights.path)
    feature_set = WhisperFeatureSet("test", runtime, variant)
    feature_set._encode = feature_set.load_torch_encoder()
    signals = [read_audio()[:size] for size in (400, 16_160, 16_000, 17_000, 19_000)]
    run_on_device_thread((counter := ReadbackCounter()).__enter__)
    try:
        on_device = feature_set.compute_features(signals, with_frames=True)
    finally:
        run_on_device_thread(lambda: counter.__exit__(None, None, None))
    assert counter.count == 0
    # A signal of several parts makes the whole call pool in numpy.
    monkeypatch.setattr(whisper, "_MAX_STEPS", 80)
    *in_numpy, long = feature_set.compute_features([*signals, read_audio()], with_frames=True)
    assert abs(len(long.frames) - len(read_audio()) / SAMPLE_RATE / 0.08) <= 1
    for actual, expected in zip(on_device, in_numpy, strict=True):
        np.testing.assert_allclose(actual.values, expected.values, atol=1e-4)
        np.testing.assert_allclose(actual.frames, expected.frames, atol=1e-3, rtol=2e-3)
    assert feature_set.compute_features(signals[:1], with_frames=False)[0].frames.shape == (0, 1024)


def test_batch_is_halved_until_it_fits_in_memory(gpu_model, monkeypatch):
    signals, forward, max_batch_size = create_short_signals(1) * 3, WhisperEncoder.forward, 1

    def forward_with_limit(module, mel, lengths):
        if len(mel) > max_batch_size:
            raise RuntimeError("CUDA out of memory")
        return forward(module, mel, lengths)

    monkeypatch.setattr(WhisperEncoder, "forward", forward_with_limit)
    assert [result.status for result in gpu_model.predict(signals, SAMPLE_RATE)] == ["ok"] * 3
    max_batch_size = 0
    with pytest.raises(DeviceMemoryError, match="--device cpu"):
        gpu_model.predict(signals, SAMPLE_RATE)


def test_broken_device_ends_the_run(gpu_model, monkeypatch):
    def raise_cuda_error(*_):
        raise RuntimeError("CUDA error: unspecified launch failure\nMore advice")

    gpu_model.get_backend()
    monkeypatch.setattr(WhisperEncoder, "forward", raise_cuda_error)
    with pytest.raises(InferenceError, match=r"encoder failed.*failure\); use --device cpu$"):
        gpu_model.predict(create_short_signals(3), SAMPLE_RATE)


def create_clips(count, seconds):
    signal = np.zeros(seconds * SAMPLE_RATE, np.float32)
    return [Clip(AudioSource.from_array(signal, SAMPLE_RATE, str(n))) for n in range(count)]


def test_invalid_clip_in_a_batch_is_isolated_by_bisection():
    batch_sizes, clips = [], create_clips(64, 1)

    def finish_batch(names):
        batch_sizes.append(len(names))
        if "17" in names:
            raise AudioError("invalid")
        return names

    results = reader.map_clips(clips, lambda clip, _: clip.file, finish_batch, batch_size=64)
    assert [name for _, name in results] == [str(index) for index in range(64) if index != 17]
    assert len(batch_sizes) == 1 + 2 * 6


def test_batches_and_read_ahead_are_bounded_by_duration():
    prepared = []
    results = reader.map_clips(
        create_clips(500, 60),
        lambda clip, _: prepared.append(clip) or clip,
        lambda batch: [len(batch)] * len(batch),
        jobs=2,
        batch_size=256,
    )
    assert next(results)[1] * 60 == 600 and len(prepared) < 50


def test_spooled_results_are_not_held_in_memory():
    def generate_blocks(shard):
        return (bytes([shard]) * 2**20 for _ in range(20))

    results = parallel.map_in_processes_spooled(generate_blocks, [1, 2], 1)
    first_bytes = [next(results)[0]]
    tracemalloc.start()
    first_bytes += [block[0] for block in results]
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert first_bytes == [1] * 20 + [2] * 20 and peak_bytes < 5 * 2**20


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_training_frames_are_copied_to_the_device_if_they_fit(dtype, monkeypatch):
    frames = np.random.default_rng(0).normal(size=(50, 7)).astype(dtype)
    (writer := ExampleWriter(Path(), has_frames=True)).append(frames, [20, 30])
    store, device = writer.finish(), torch.device("cpu")
    monkeypatch.setattr(sampler, "_COPY_BLOCK_BYTES", 99)
    np.testing.assert_array_equal(sampler._copy_store_to_device(store, device), frames)
    monkeypatch.setattr(sampler, "_MAX_SHARED_MEMORY_BYTES", frames.nbytes - 1)
    assert sampler._copy_store_to_device(store, device) is None
