"""The interface of a feature set, which maps signals to feature vectors and frame sequences."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from emocnn.audio.chunking import Chunker
from emocnn.utils.tensors import Floats

FeatureFamily = Literal["is09", "descriptors", "embeddings"]

GPU_BATCH_SIZE = 256  # Enough clips to fill several batches of similar lengths.


@dataclass(frozen=True, eq=False)
class Features:
    """(columns,) functionals or pooled embedding, and (time, width) frames if requested."""

    values: Floats
    frames: np.ndarray


class FeatureSet:
    """A feature extractor. Construction is cheap, since encoder weights are loaded lazily.

    Attributes:
        family: Selects the training recipes. Only ``is09`` has the grid that the CNNs need.
        frame_seconds: The hop between frames.
        file_chunker: The chunking that precedes extraction to a feature file.
        batch_size: The preferred number of clips in one ``encode_inputs`` call. It is final after
            ``load_encoder``, and above 1 only on a GPU.
        threads_per_worker: The minimum thread count of a worker process, or None if the encoder
            must not be loaded in worker processes.
    """

    licence_terms: ClassVar[tuple[str, ...]] = ()
    name: str
    family: FeatureFamily
    frame_seconds: float
    file_chunker: Chunker
    batch_size: int = 1
    threads_per_worker: int | None = 1

    @property
    def columns(self) -> Sequence[str]:
        raise NotImplementedError

    @property
    def digest(self) -> str | None:
        """The hash of the pretrained encoder's weights, or None without an encoder."""
        return None

    def load_encoder(self) -> None:
        """Load the encoder, if any, so that a missing one fails before any clip is processed."""

    def compute_features(self, signals: Sequence[Floats], *, with_frames: bool) -> list[Features]:
        """Return each mono signal's features. Raise ``AudioError`` if one is too short."""
        raise NotImplementedError

    def prepare_input(self, signal: Floats, *, with_frames: bool) -> Any:
        """Do the part of ``compute_features`` that needs neither the encoder nor a GPU."""
        return self.compute_features([signal], with_frames=with_frames)[0]

    def encode_inputs(self, inputs: Sequence[Any], *, with_frames: bool) -> list[Features]:
        """Complete ``compute_features`` for results of ``prepare_input``."""
        return list(inputs)


class EncoderFeatureSet(FeatureSet):
    """Embeddings of a pretrained encoder. A subclass implements the two steps separately."""

    family = "embeddings"

    def compute_features(self, signals: Sequence[Floats], *, with_frames: bool) -> list[Features]:
        inputs = [self.prepare_input(signal, with_frames=with_frames) for signal in signals]
        return self.encode_inputs(inputs, with_frames=with_frames)


def build_pooled_columns(prefix: str, width: int) -> list[str]:
    """Return the column names of a ``width``-dimensional embedding after statistics pooling."""
    return [f"{prefix}_{name}[{index}]" for name in ("mean", "stddev") for index in range(width)]
