"""Whisper's embeddings as a feature set."""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from emocnn.audio import SAMPLE_RATE
from emocnn.audio.chunking import Chunker, SpeechChunker
from emocnn.config import RuntimeConfig
from emocnn.errors import AudioError
from emocnn.features.base import GPU_BATCH_SIZE, EncoderFeatureSet, Features, build_pooled_columns
from emocnn.features.cache import get_cache_directory, read_cache_file, write_cache_file
from emocnn.features.log_mel import DYNAMIC_RANGE, HOP_LENGTH, WINDOW_LENGTH, compute_log_mel
from emocnn.features.scheduling import resolve_device
from emocnn.features.whisper_weights import (
    WHISPER_VARIANTS,
    EncoderWeights,
    WhisperVariant,
    fetch_published_weights,
)
from emocnn.utils.device import run_on_device_thread, translate_model_errors
from emocnn.utils.onnx_graph import open_session, optimize_graph
from emocnn.utils.tensors import Floats

if TYPE_CHECKING:
    from emocnn.features.whisper_encoder import Block, Stem

_STEP_SECONDS = 0.02
_MAX_STEPS = 1500  # The length of Whisper's position embedding.
_SILENCE_STEPS = 6  # Appended for an encoder that needs its padding.
_GRAPH_VERSION = 5  # Increment when whisper_encoder.py's output changes, to invalidate the cache.
_LOADER_THREAD_COUNT = 2
_THREADS_PER_WORKER = 3  # The encoder is large, and releases the GIL.
_MAX_WORKER_BLOCKS = 8  # A deeper encoder takes too much memory to copy into worker processes.

type _Spectrograms = Sequence[Sequence[Floats]]  # The log-mel spectrograms of each clip.
type Encode = Callable[[_Spectrograms, bool], list[Features]]  # Also takes ``with_frames``.


class WhisperFeatureSet(EncoderFeatureSet):
    """Encoder states and their statistics pooling. ``variant`` defaults to that of ``name``."""

    def __init__(
        self,
        name: str,
        runtime: RuntimeConfig,
        variant: WhisperVariant | None = None,
        file_chunker: Chunker | None = None,
    ) -> None:
        # ``load_encoder`` checks a named GPU, so that a copy in a worker process never opens it.
        self._runtime = resolve_device(runtime) if runtime.device == "auto" else runtime
        self.name = name
        self.variant = variant or WHISPER_VARIANTS[name]
        self.frame_seconds = _STEP_SECONDS * self.variant.frame_stride
        self.file_chunker = file_chunker or SpeechChunker()
        is_on_cpu = self._runtime.device == "cpu"
        self.batch_size = 1 if is_on_cpu else GPU_BATCH_SIZE
        has_workers = is_on_cpu and self.variant.block_count <= _MAX_WORKER_BLOCKS
        self.threads_per_worker = _THREADS_PER_WORKER if has_workers else None
        self._encode: Encode | None = None
        self._load_lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return WhisperFeatureSet, (self.name, self._runtime, self.variant, self.file_chunker)

    @cached_property
    def columns(self) -> Sequence[str]:
        return build_pooled_columns(self.name, self.variant.pooled_width)

    @cached_property
    def digest(self) -> str:
        return self.variant.digest if self._runtime.encoder is None else self.weights.digest

    @cached_property
    def weights(self) -> EncoderWeights:
        if self._runtime.encoder is not None:
            return EncoderWeights(self.variant, self._runtime.encoder)
        return fetch_published_weights(self.variant, self._runtime.observer)

    def load_encoder(self) -> None:
        with self._load_lock:
            if self._encode is None:
                is_on_cpu = self._runtime.device == "cpu"
                self._encode = self._load_graphs() if is_on_cpu else self.load_torch_encoder()

    def prepare_input(self, signal: Floats, *, with_frames: bool) -> list[Floats]:
        if len(signal) < WINDOW_LENGTH:
            raise AudioError("the audio is shorter than one frame of 25 ms")
        max_steps = _MAX_STEPS - count_silence_steps(self.variant)
        max_samples = max_steps * round(_STEP_SECONDS * SAMPLE_RATE)
        parts = np.array_split(signal, -(-len(signal) // max_samples))
        return [compute_log_mel(part, self.variant.model.band_count) for part in parts]

    def encode_inputs(self, inputs: _Spectrograms, *, with_frames: bool) -> list[Features]:
        return self.embed_spectrograms(inputs, with_frames=with_frames)

    def embed_spectrograms(self, clips: _Spectrograms, *, with_frames: bool) -> list[Features]:
        """Return the features of clips, each given as log-mel spectrograms of at most 30 s."""
        self.load_encoder()
        assert self._encode
        inputs = [[append_silence(mel, self.variant) for mel in clip] for clip in clips]
        with translate_model_errors(f"the {self.name} encoder", self._runtime.device):
            return self._encode(inputs, with_frames)

    def load_torch_encoder(self) -> Encode:
        """Return the encoder that a GPU runs: padded batches, in half precision."""
        device = resolve_device(self._runtime).device
        layers = self._build_layers()
        from torch.nn import Module

        from emocnn.features.whisper_batches import BatchedEncoder
        from emocnn.features.whisper_encoder import WhisperEncoder

        def build_module() -> WhisperEncoder:
            is_half = device != "cpu" and self.variant.is_quantized
            return WhisperEncoder(self.variant, map(Module.half, layers) if is_half else layers)

        def encode_clips(clips: _Spectrograms, with_frames: bool) -> list[Features]:
            mels = [mel for clip in clips for mel in clip]
            if len(mels) == len(clips):
                return encoder.compute_features(mels, with_frames=with_frames)
            # Only format 1's chunks exceed 30 s. Their parts are joined before pooling.
            states = iter(encoder.compute_states(mels))
            return [self._pool_states([next(states) for _ in clip], with_frames) for clip in clips]

        with translate_model_errors(f"the {self.name} encoder", device):
            module = run_on_device_thread(build_module)
        encoder = BatchedEncoder(module, count_silence_steps(self.variant))
        return encode_clips

    def _build_layers(self) -> Iterable[Stem | Block]:
        load_layer = self.weights.load_layer  # Before torch's slow import, since it may fail.
        from emocnn.features.whisper_encoder import build_layers

        return build_layers(self.variant, load_layer, self._runtime.device)

    def _load_graphs(self) -> Encode:
        """Open a graph for each layer. They are cached, so that later runs start without torch."""
        from onnxruntime import __version__

        prefix = f"{self.name}-{self.digest}-{_GRAPH_VERSION}-{__version__}"
        paths = [
            get_cache_directory() / "encoders" / f"{prefix}-{index}.graph"
            for index in range(self.variant.block_count + 1)
        ]
        with ThreadPoolExecutor(_LOADER_THREAD_COUNT) as executor:
            sessions = list(executor.map(_open_cached_graph, paths))
        sessions = sessions if all(sessions) else self._convert_layers(paths)
        return partial(self._run_graphs, sessions)

    def _convert_layers(self, cache_paths: Sequence[Path]) -> list[Any]:
        layers = zip(self._build_layers(), cache_paths, strict=True)
        from emocnn.features.whisper_encoder import export_layer

        sessions = []
        for layer, path in self._runtime.observer.track(layers, "Quantizing", len(cache_paths)):
            write_cache_file(path, graph := optimize_graph(export_layer(layer, self.variant)))
            sessions.append(open_session(graph, is_optimized=True))
        return sessions

    def _run_graphs(
        self, sessions: Sequence[Any], clips: _Spectrograms, with_frames: bool
    ) -> list[Features]:
        def encode_mel(mel: Floats) -> Floats:
            states, outputs = mel[None], []
            for index, session in enumerate(sessions):
                (states,) = session.run(None, {"input": states})
                if index in self.variant.output_blocks:
                    outputs.append(states[0])
            return np.stack(outputs, axis=1)

        return [self._pool_states(list(map(encode_mel, clip)), with_frames) for clip in clips]

    def _pool_states(self, parts: Sequence[Floats], with_frames: bool) -> Features:
        """Return the values and frames of a clip's consecutive (time, blocks, width) states."""
        variant, silence_steps = self.variant, count_silence_steps(self.variant)
        states = np.concatenate([part[: len(part) - silence_steps] for part in parts])
        if variant.is_normalized:
            states = states - states.mean(axis=2, keepdims=True)
            states /= np.sqrt(np.square(states).mean(axis=2, keepdims=True) + 1e-5)
        pooled = states[:, variant.pooled_outputs].reshape(len(states), -1)
        mean = pooled.mean(axis=0)
        variance = np.einsum("ij,ij->j", centered := pooled - mean, centered) / len(pooled)
        starts = np.arange(0, len(states) * with_frames, variant.frame_stride)
        offsets: np.ndarray = np.arange(variant.frame_stride)[:, None]
        groups = (starts + offsets).clip(max=len(states) - 1)
        frames = states.reshape(len(states), -1)[groups].mean(axis=0)
        # Half precision, because training keeps the frames of a whole corpus.
        return Features(np.concatenate([mean, np.sqrt(variance)]), frames.astype(np.float16))


def _open_cached_graph(path: Path) -> Any:
    """Return a session, or None if the cache entry is missing or corrupt."""
    return (graph := read_cache_file(path)) and open_session(graph, is_optimized=True)


def count_silence_steps(variant: WhisperVariant) -> int:
    """Return the number of trailing output steps that belong to appended silence."""
    return _SILENCE_STEPS * variant.model.needs_padding


def append_silence(mel: Floats, variant: WhisperVariant) -> Floats:
    """Return the (time, bands) spectrogram ``mel``, followed by silence if the encoder needs it."""
    if not (silence_steps := count_silence_steps(variant)):
        return mel
    frame_count = silence_steps * round(_STEP_SECONDS * SAMPLE_RATE / HOP_LENGTH)
    return np.pad(mel, ((0, frame_count), (0, 0)), constant_values=mel.max() - DYNAMIC_RANGE)
