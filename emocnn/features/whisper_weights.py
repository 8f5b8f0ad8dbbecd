"""The table of Whisper variants, and layer-by-layer loading of their published weights."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from emocnn.callbacks import Observer
from emocnn.errors import CheckpointError, EncoderUnavailableError
from emocnn.features.huggingface import fetch_file
from emocnn.utils.atomic_io import PathLike
from emocnn.utils.tensors import Floats

_FILE_NAME = "model.safetensors"
_TENSOR_KEY = re.compile(r"(?:model\.)?encoder\.((?:conv.|embed_positions|layers\.(\d+))\..+)")


@dataclass(frozen=True)
class PublishedModel:
    """A Whisper checkpoint on Hugging Face."""

    repository: str
    revision: str
    width: int
    band_count: int = 80
    needs_padding: bool = False  # The encoder fails without the silence that pads a clip to 30 s.
    licence: str = "Apache-2.0"  # The SPDX identifier from its model card.


@dataclass(frozen=True)
class WhisperVariant:
    """A feature set: which blocks of an encoder are run, and how their outputs are pooled.

    Attributes:
        output_blocks: The blocks, counted from 1, whose outputs are concatenated into frames.
            Later blocks encode more lexical and less paralinguistic content.
        digest: The hash of the published weights, up to the last output block.
        is_normalized: Whether each output is layer-normalized, without a learned scale.
        is_quantized: Whether the linear layers run in int8 on a CPU.
        has_frame_scales: Whether int8 inputs have a scale for each frame, not one for each clip.
        frame_stride: The number of 20 ms steps that are averaged into one frame.
        pooled_outputs: The outputs whose mean and standard deviation are the pooled embedding.
    """

    model: PublishedModel
    output_blocks: tuple[int, ...]
    digest: str
    is_normalized: bool = False
    is_quantized: bool = True
    has_frame_scales: bool = False
    frame_stride: int = 4
    pooled_outputs: slice = slice(None)

    @property
    def block_count(self) -> int:
        return self.output_blocks[-1]

    @property
    def pooled_width(self) -> int:
        return len(self.output_blocks[self.pooled_outputs]) * self.model.width


_TINY = PublishedModel("openai/whisper-tiny", "169d4a4341b33bc18d8881c4b69c2e104e1cc0af", 384)
_BASE = PublishedModel("openai/whisper-base", "e37978b90ca9030d5170a5c07aadb050351a65bb", 512)
_SMALL = PublishedModel("openai/whisper-small", "973afd24965f72e36ca33b3055d56a652f456b4d", 768)
_LARGE = PublishedModel(
    "openai/whisper-large-v3-turbo",
    "41f01f3fe87f28c78e2fbf8b568835947dd65ed9",
    width=1280,
    band_count=128,
    needs_padding=True,
    licence="MIT",
)
WHISPER_VARIANTS = {
    "whisper-tiny": WhisperVariant(_TINY, (2, 3, 4), "10a914dc107d8c49"),
    "whisper-base": WhisperVariant(_BASE, (2, 3, 4), "2b294cf7c50dfae2"),
    "whisper-small": WhisperVariant(_SMALL, (4, 5, 6, 7), "d6dae4477a9ccb52"),
    "whisper-large": WhisperVariant(
        _LARGE, (12, 16, 20, 24), "c6cffa59f5b1c040", is_normalized=True, has_frame_scales=True
    ),
}


class EncoderWeights:
    """The tensors that ``variant`` needs from ``path``: a checkpoint, or its directory.

    Raises:
        CheckpointError: If the file is missing or corrupt, or contains another model.
    """

    def __init__(self, variant: WhisperVariant, path: PathLike) -> None:
        self.path = Path(path, _FILE_NAME) if Path(path).is_dir() else Path(path)
        repository = variant.model.repository
        if not self.path.is_file():
            raise CheckpointError(
                f"{self.path} does not exist; it should be {repository}'s {_FILE_NAME}"
            )
        try:
            with safe_open(self.path, "np") as file:
                matches = filter(None, map(_TENSOR_KEY.fullmatch, file.keys()))
                self._keys = {m[1]: m[0] for m in matches if int(m[2] or 0) < variant.block_count}
                last_key = self._keys.get(f"layers.{variant.block_count - 1}.fc2.bias")
                width = last_key and len(file.get_tensor(last_key))
        except (SafetensorError, TypeError) as error:
            raise CheckpointError(
                f"{self.path.resolve()} cannot be read ({error}); delete it and download it again"
            ) from None
        if width != variant.model.width:
            raise CheckpointError(f"{self.path} does not contain the encoder of {repository}")

    @cached_property
    def digest(self) -> str:
        hasher = hashlib.sha256()
        for tensor in self._read_tensors(sorted(self._keys)):
            hasher.update(tensor.data)
        return hasher.hexdigest()[:16]

    def load_layer(self, index: int) -> dict[str, Floats]:
        """Return the float32 tensors of the stem (``index`` 0), or of a block counted from 1."""
        prefix = f"layers.{index - 1}." if index else ""
        names = [
            name
            for name in self._keys
            if (name.startswith(prefix) if index else not name.startswith("layers."))
        ]
        short_names = (name.removeprefix(prefix) for name in names)
        return dict(zip(short_names, self._read_tensors(names), strict=True))

    def _read_tensors(self, names: Iterable[str]) -> Iterator[Floats]:
        for name in names:
            # Opened for each tensor: mapped pages count as resident until the file is closed.
            with safe_open(self.path, "np") as file:
                yield file.get_tensor(self._keys[name]).astype(np.float32, copy=False)


def fetch_published_weights(variant: WhisperVariant, observer: Observer) -> EncoderWeights:
    """Return the weights from Hugging Face's cache, downloading them first if necessary."""
    model = variant.model
    path = fetch_file(model.repository, _FILE_NAME, model.revision, observer)
    if path is None:
        raise EncoderUnavailableError(f"the server has no {_FILE_NAME} of {model.repository}")
    weights = EncoderWeights(variant, path)
    if weights.digest != variant.digest:
        raise CheckpointError(
            f"{path.resolve()} is corrupt: its digest is {weights.digest}, not {variant.digest}; "
            "delete it and retry"
        )
    return weights
