"""A checkpoint's feature set and network, loaded on a device."""

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from emocnn.checkpoint.format import Checkpoint
from emocnn.config import RuntimeConfig
from emocnn.features.base import GPU_BATCH_SIZE
from emocnn.features.extraction import ChunkFeatures, FeatureExtractor, get_durations
from emocnn.nets.heads import pool_logits
from emocnn.utils.device import run_on_device_thread, translate_model_errors
from emocnn.utils.onnx_graph import LOGITS_OUTPUT, open_session
from emocnn.utils.tensors import Floats, run_batched

_MAX_ONNX_FRAMES, _MAX_TORCH_FRAMES = 4096, 2**17  # In one batch.


class Backend:
    """Thread-safe and picklable. ``batch_size`` is the best number of clips for one call."""

    def __init__(self, checkpoint: Checkpoint, runtime: RuntimeConfig) -> None:
        self.checkpoint, self.device = checkpoint, runtime.device
        self.feature_set = checkpoint.open_feature_set(runtime)
        self.feature_set.load_encoder()
        self.uses_frames = checkpoint.network_config.input_kind == "frames"
        self.batch_size = 1 if runtime.device == "cpu" else GPU_BATCH_SIZE
        self._networks = [_Network(checkpoint, self.device)]

    @cached_property
    def with_enrollment_head(self) -> Backend:
        """A backend that appends the logits of the checkpoint's enrollment head, if it has one."""
        backend = copy.copy(self)
        if self.checkpoint.enrollment_head:
            network = _Network(self.checkpoint.with_enrollment_head(), self.device)
            backend._networks = [*self._networks, network]
        return backend

    @property
    def extractor(self) -> FeatureExtractor:
        return FeatureExtractor(self.feature_set, self.checkpoint.chunker)

    def extract_features(self, signals: Sequence[Floats]) -> list[list[ChunkFeatures]]:
        """Return the speech chunks of each signal, which is at the chunker's sample rate."""
        return self.extractor(signals, with_frames=self.uses_frames)

    def get_inputs(self, chunks: Iterable[ChunkFeatures]) -> list[np.ndarray]:
        """Return each chunk's network input: (features,) values or (time, features) frames."""
        return [c.features.frames if self.uses_frames else c.features.values for c in chunks]

    def compute_logits(self, inputs: Sequence[np.ndarray]) -> Floats:
        """Return (chunks, outputs) calibrated logits, without a prior."""
        head = self.checkpoint.head
        with translate_model_errors("the network", self.device):
            outputs = [np.array(network.run(inputs), np.float32) for network in self._networks]
        return np.hstack([head.center_logits(o.reshape(-1, len(head.names))) for o in outputs])

    def pool_logits(self, logits: Floats, chunks: Sequence[ChunkFeatures]) -> Floats:
        """Return a clip's (outputs,) logits from the (chunks, outputs) logits of its chunks."""
        return pool_logits(logits, get_durations(chunks), self.checkpoint.chunker.shrinkage_seconds)


class _Network:
    """Runs the ONNX graph on a CPU, else the torch module. Unlike a session, it is picklable."""

    run: Callable[[Sequence[np.ndarray]], list[np.ndarray]]

    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        self._arguments = checkpoint, device
        if device == "cpu" and checkpoint.graph:
            session = open_session(checkpoint.graph)
            self.run = lambda inputs: run_batched(
                lambda batch: session.run([LOGITS_OUTPUT], batch)[0], inputs, _MAX_ONNX_FRAMES
            )
            return
        from emocnn.nets.predictor import Predictor

        module = Predictor.restore(checkpoint.network_config, checkpoint.head, checkpoint.weights)
        with translate_model_errors("the network", device):
            run_on_device_thread(partial(module.to, device))
        self.run = lambda inputs: run_on_device_thread(
            partial(run_batched, module.compute_logits, inputs, _MAX_TORCH_FRAMES, keep_half=True)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _Network, self._arguments
