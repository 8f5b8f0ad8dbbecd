"""The ``hf:NAME`` feature set: a wav2vec 2.0, HuBERT or WavLM encoder, run by transformers.

Only JSON and safetensors files are read, so no code from a model repository is executed.
"""

import hashlib
import importlib.util
import json
import os
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from emocnn.audio import SAMPLE_RATE
from emocnn.audio.chunking import SpeechChunker
from emocnn.config import RuntimeConfig
from emocnn.errors import AudioError, CheckpointError, UsageError
from emocnn.features.base import GPU_BATCH_SIZE, EncoderFeatureSet, Features, build_pooled_columns
from emocnn.features.huggingface import fetch_file, is_commit_hash
from emocnn.features.scheduling import resolve_device
from emocnn.utils.device import run_on_device_thread, translate_model_errors
from emocnn.utils.tensors import Floats
from emocnn.utils.text import describe_error

HF_PREFIX = "hf:"

_MODEL_CLASSES = {"wav2vec2": "Wav2Vec2Model", "hubert": "HubertModel", "wavlm": "WavLMModel"}
_CONFIG_FILE, _PREPROCESSOR_FILE = "config.json", "preprocessor_config.json"
_WEIGHTS_FILE, _INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_REPOSITORY_AND_REVISION = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\S+))?")
_SHA256 = re.compile(r"[0-9a-f]{64}")
_MAX_GROUP_COUNT = 4
_MIN_SAMPLES, _MAX_SAMPLES = 400, 20 * SAMPLE_RATE  # Attention's memory is quadratic in length.


class TransformersFeatureSet(EncoderFeatureSet):
    """Hidden states, averaged within groups of adjacent blocks and concatenated across groups.

    ``name`` contains the commit hash, or the directory's absolute path.
    """

    licence_terms = ("those of its pretrained encoder",)
    frame_seconds = 0.08
    file_chunker = SpeechChunker()
    threads_per_worker = None  # The encoder is large, and torch already uses every core.

    def __init__(self, name: str, runtime: RuntimeConfig) -> None:
        self._runtime, self._load_lock = runtime, threading.Lock()
        self._model: Any = None
        self._location, self._revision = _parse_location(name.removeprefix(HF_PREFIX))
        if self._revision and not is_commit_hash(self._revision):
            if runtime.encoder is not None:
                raise UsageError(
                    f"--encoder needs a commit hash in {name}; use --features hf:{runtime.encoder}"
                )
            self._revision = self._require_file(_CONFIG_FILE).parent.name
        self.name = HF_PREFIX + "@".join(filter(None, [self._location, self._revision]))

    def __reduce__(self) -> tuple[Any, ...]:
        return TransformersFeatureSet, (self.name, self._runtime)

    @cached_property
    def columns(self) -> Sequence[str]:
        group_count = min(_MAX_GROUP_COUNT, self._config["num_hidden_layers"])
        return build_pooled_columns("hf", group_count * self._config["hidden_size"])

    @cached_property
    def digest(self) -> str:
        """The hash of the weights and the config. Computing it verifies cached weights."""
        hasher = hashlib.sha256(json.dumps([self._config, self._is_input_normalized]).encode())
        for path in self._weight_paths:
            with path.open("rb") as file:
                actual = hashlib.file_digest(file, "sha256").hexdigest()
            # Hugging Face's cache links to a blob named by its SHA-256. After a Xet download, that
            # blob is itself a link, to a file named by another kind of hash.
            expected = path.readlink().name if path.is_symlink() else ""
            if _SHA256.fullmatch(expected) and expected != actual:
                raise CheckpointError(f"{path.resolve()} is corrupt; delete it and retry")
            hasher.update(actual.encode())
        return hasher.hexdigest()[:16]

    def load_encoder(self) -> None:
        with self._load_lock:
            if self._model is None:
                _ = self.digest
                # Outside the device thread, which the device probe needs.
                device = resolve_device(self._runtime).device
                self.batch_size = 1 if device == "cpu" else GPU_BATCH_SIZE
                self._model = run_on_device_thread(partial(self._load_model, device))

    def prepare_input(self, signal: Floats, *, with_frames: bool) -> Floats:
        if len(signal) < _MIN_SAMPLES:
            raise AudioError("the audio is shorter than one frame of 25 ms")
        return signal

    def encode_inputs(self, inputs: Sequence[Floats], *, with_frames: bool) -> list[Features]:
        self.load_encoder()
        with translate_model_errors(f"the {self.name} encoder", self._model.device.type):
            # Unbatched, because padding changes the output of most of these encoders.
            return [self._embed_signal(signal, with_frames) for signal in inputs]

    def _embed_signal(self, signal: Floats, with_frames: bool) -> Features:
        if self._is_input_normalized:
            signal = (signal - signal.mean()) / np.sqrt(signal.var() + 1e-7)
        parts = np.array_split(signal, -(-len(signal) // _MAX_SAMPLES))
        outputs = [run_on_device_thread(partial(self._run_model, part)) for part in parts]
        states = np.concatenate(outputs)
        step_seconds = np.prod(self._config["conv_stride"]) / SAMPLE_RATE
        starts = np.arange(0, len(states), max(1, round(self.frame_seconds / step_seconds)))
        frames = np.add.reduceat(states, starts) / np.diff(starts, append=len(states))[:, None]
        values = np.concatenate([states.mean(axis=0), states.std(axis=0)])
        return Features(values, frames[: len(frames) * with_frames].astype(np.float16))

    def _run_model(self, signal: Floats) -> Floats:
        """Return the (time, groups * width) states of ``signal``."""
        import torch

        previous_thread_count = torch.get_num_threads()
        torch.set_num_threads(self._runtime.jobs or previous_thread_count)
        try:
            with torch.inference_mode():
                batch = torch.tensor(signal[None], dtype=torch.float32, device=self._model.device)
                blocks = torch.cat(self._model(batch, output_hidden_states=True).hidden_states[1:])
                # Blocks differ widely in scale, and the largest would dominate its group's mean.
                blocks = torch.nn.functional.layer_norm(blocks, blocks.shape[-1:])
                groups = blocks.tensor_split(min(_MAX_GROUP_COUNT, len(blocks)))
                return np.asarray(torch.cat([group.mean(0) for group in groups], dim=1).cpu())
        finally:
            torch.set_num_threads(previous_thread_count)

    def _load_model(self, device: str) -> Any:
        import torch
        import transformers
        from safetensors.torch import load_file

        model_class = getattr(transformers, _MODEL_CLASSES[self._config["model_type"]])
        # Only architecture-specific keys: generic ones can name code for transformers to fetch.
        generic_keys = transformers.PretrainedConfig().to_dict().keys()
        keys = (model_class.config_class().to_dict().keys() - generic_keys) & self._config.keys()
        try:
            with _suppress_output(transformers.utils.logging):
                config = model_class.config_class(**{key: self._config[key] for key in keys})
                weights = {k: v for path in self._weight_paths for k, v in load_file(path).items()}
                model, loading_info = model_class.from_pretrained(
                    None, config=config, state_dict=weights, output_loading_info=True
                )
        except Exception as error:  # transformers' validation errors have no narrower base class.
            cause = describe_error(error)
            raise CheckpointError(f"{self.name} cannot be loaded ({cause})") from None
        if missing_keys := set(loading_info["missing_keys"]) - {"masked_spec_embed"}:
            raise CheckpointError(f"{self.name} lacks weights, such as {min(missing_keys)}")
        return model.to(device, torch.float32).eval()

    @cached_property
    def _config(self) -> dict[str, Any]:
        if not importlib.util.find_spec("transformers"):
            raise UsageError(f"{self.name} needs transformers: pip install transformers")
        config = _read_json(self._require_file(_CONFIG_FILE))
        if (model_type := str(config.get("model_type"))) not in _MODEL_CLASSES:
            raise UsageError(f"{self.name} is a {model_type} model, not wav2vec2, hubert or wavlm")
        if missing_keys := {"num_hidden_layers", "hidden_size", "conv_stride"} - config.keys():
            raise CheckpointError(f"the {_CONFIG_FILE} of {self.name} lacks {min(missing_keys)}")
        return config

    @cached_property
    def _is_input_normalized(self) -> bool:
        settings = _read_json(path) if (path := self._find_file(_PREPROCESSOR_FILE)) else {}
        if (rate := settings.get("sampling_rate", SAMPLE_RATE)) != SAMPLE_RATE:
            raise UsageError(f"{self.name} expects audio at {rate} Hz; only 16 kHz is supported")
        return bool(settings.get("do_normalize", True))

    @cached_property
    def _weight_paths(self) -> list[Path]:
        if path := self._find_file(_WEIGHTS_FILE):
            return [path]
        if index_path := self._find_file(_INDEX_FILE):
            shards = _read_json(index_path).get("weight_map", {}).values()
            return list(map(self._require_file, sorted(set(map(os.path.basename, shards)))))
        raise CheckpointError(
            f"{self.name} has no {_WEIGHTS_FILE}, and pickled weights are never loaded; pass a "
            "revision that has one, as in hf:NAME@refs/pr/1, or a directory"
        )

    def _require_file(self, name: str) -> Path:
        if path := self._find_file(name):
            return path
        location = self._runtime.encoder or self._location
        raise CheckpointError(f"{location} has no {name}; pass --encoder the encoder's directory")

    def _find_file(self, name: str) -> Path | None:
        if self._runtime.encoder is not None or not self._revision:
            path = Path(self._runtime.encoder or self._location, name)
            return path if path.is_file() else None
        return fetch_file(self._location, name, self._revision, self._runtime.observer)


def _parse_location(name: str) -> tuple[str, str | None]:
    """Return (a directory's absolute path, None), or (a repository, its revision)."""
    path = os.path.expanduser(name)
    if os.path.isabs(path) or os.path.isdir(path):
        return os.path.abspath(path), None
    if not (match := _REPOSITORY_AND_REVISION.fullmatch(name)):
        raise UsageError(f"{HF_PREFIX}{name} is neither a directory nor a Hugging Face repository")
    return match[1], match[2] or "main"


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"{path} cannot be read ({error})") from None


@contextmanager
def _suppress_output(logging: Any) -> Iterator[None]:
    """Disable transformers' progress bar, and its report of unused weights."""
    verbosity, has_progress_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_progress_bar:
            logging.enable_progress_bar()
