"""The checkpoint format: one safetensors file with JSON metadata. Nothing is unpickled."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from emocnn.audio.chunking import Chunker, restore_chunker
from emocnn.checkpoint.migrations import TrimChunker, add_logits_output, migrate_settings
from emocnn.config import RuntimeConfig
from emocnn.errors import CheckpointError
from emocnn.features.base import FeatureSet
from emocnn.features.normalization import SpeakerNormalizer
from emocnn.features.registry import open_feature_set
from emocnn.nets.heads import Head, restore_head
from emocnn.nets.registry import ARCHITECTURES, NetworkConfig
from emocnn.utils.atomic_io import write_atomically
from emocnn.utils.tensors import Ints

type Tensors = Mapping[str, np.ndarray]

FORMAT_VERSION = 3
METADATA_KEY = "emocnn"

_ENROLLMENT_PREFIX = "relative."
# The fields of Provenance whose stored keys differ from their names.
_PROVENANCE_KEYS = {
    "input_names": "data",
    "clip_counts": "clips",
    "confusion_matrix": "confusion",
    "decay_epoch_count": "finishing_epochs",
    "base_model": "started_from",
    "is_interrupted": "interrupted",
}
_PROVENANCE_FIELDS = {key: name for name, key in _PROVENANCE_KEYS.items()}


@dataclass(frozen=True)
class Provenance:
    """A model's training and validation data.

    Attributes:
        clip_counts: The number of training clips for each class or rating.
        speakers: All training speakers, including those of ``base_model``.
        validated_on: Held-out ``speakers``; a ``dev`` split; ``clips`` whose speakers may overlap
            with training; or ``heard``, for speakers that ``base_model`` was trained on.
        validation_score: The head's primary metric at ``validated_epoch``.
        confusion_matrix: On the validation clips; rows are true classes. Empty for ratings.
        decay_epoch_count: The final epochs, which were repeated with the validation clips added.
        base_model: The model that was fine-tuned, if any.
        trained_at: The end of training, in ISO 8601 and UTC. None in formats 1 and 2.
        hyperparameters: The optimizer, peak learning rate, weight decay, dropout and batch size.
            None in formats 1 and 2, and for a model that gradient descent did not train.
    """

    input_names: list[str]
    clip_counts: dict[str, int]
    speakers: list[str]
    validated_on: Literal["speakers", "dev", "clips", "heard"]
    validation_speakers: list[str]
    validation_score: float
    confusion_matrix: list[list[int]]
    validated_epoch: int
    decay_epoch_count: int
    seed: int
    base_model: str | None
    emocnn_version: str
    recipe: str
    is_interrupted: bool
    trained_at: str | None
    hyperparameters: Mapping[str, Any] | None = None


@dataclass(frozen=True, eq=False)
class EnrollmentHead:
    """A speaker-normalized head for enrolled speakers. ``weights`` override the checkpoint's."""

    weights: Tensors
    graph: bytes
    neutral_logits: tuple[float, ...]


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """Everything that inference needs, except a pretrained encoder's weights.

    Attributes:
        licence_terms: Known restrictions, from the feature set and from any base model.
        weights: The predictor's state dict, including the input scaler and the temperature.
        graph: The predictor in ONNX, for CPU inference without torch. It has the output
            ``LOGITS_OUTPUT``, or is empty if the export failed.
        training_hashes: Hashes of the training clips, for leakage detection.
    """

    feature_set_name: str
    encoder_digest: str | None
    chunker: Chunker
    speaker_normalizer: SpeakerNormalizer | None
    network_config: NetworkConfig
    head: Head
    provenance: Provenance
    licence_terms: tuple[str, ...]
    weights: Tensors
    graph: bytes
    training_hashes: Ints
    enrollment_head: EnrollmentHead | None = None

    @property
    def architecture(self) -> str:
        return self.network_config.architecture

    @property
    def parameter_count(self) -> int:
        suffixes = (".weight", ".bias", ".filters")
        return sum(array.size for name, array in self.weights.items() if name.endswith(suffixes))

    @property
    def licence_text(self) -> str:
        if self.provenance.recipe == "built-in":  # Its terms already cover its data.
            return "; ".join(self.licence_terms)
        return "; ".join([*self.licence_terms, "those of its training data"])

    def with_enrollment_head(self) -> Checkpoint:
        """Return the checkpoint for enrolled speakers, which is ``self`` without such a head."""
        if not (enrollment := self.enrollment_head):
            return self
        head = replace(self.head, neutral_logits=enrollment.neutral_logits)
        weights, graph = {**self.weights, **enrollment.weights}, enrollment.graph
        return replace(self, head=head, weights=weights, graph=graph, enrollment_head=None)

    def open_feature_set(self, runtime: RuntimeConfig) -> FeatureSet:
        """Return the model's feature set. Raise ``CheckpointError`` if its encoder differs."""
        feature_set = open_feature_set(self.feature_set_name, runtime, self.chunker.sample_rate)
        if feature_set.digest != self.encoder_digest:
            raise CheckpointError(
                f"this model needs the {self.feature_set_name} weights with digest "
                f"{self.encoder_digest}, not {feature_set.digest}; pass --encoder the directory "
                "that it was trained with"
            )
        return feature_set


def write_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """Write ``checkpoint`` atomically, in the current format."""
    tensors = _pack_network(checkpoint) | {"seen": checkpoint.training_hashes}
    if normalizer := checkpoint.speaker_normalizer:
        tensors["speaker_reference"] = normalizer.reference
    if enrollment := checkpoint.enrollment_head:
        packed = _pack_network(enrollment) | {"usual_scores": np.array(enrollment.neutral_logits)}
        tensors |= {_ENROLLMENT_PREFIX + name: array for name, array in packed.items()}
    tensors = {name: np.array(array, order="C") for name, array in tensors.items()}
    settings = {
        "format_version": FORMAT_VERSION,
        "features": checkpoint.feature_set_name,
        "digest": checkpoint.encoder_digest,
        "conditioning": checkpoint.chunker.to_settings(),
        "speaker_norm": normalizer and normalizer.method,
        "network": checkpoint.network_config.to_settings(),
        "head": checkpoint.head.to_settings(),
        "provenance": _rename_keys(asdict(checkpoint.provenance), _PROVENANCE_KEYS),
        "terms": checkpoint.licence_terms,
    }
    settings["checksum"] = _compute_checksum(settings, tensors)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(tensors, {METADATA_KEY: json.dumps(settings)}))


def read_checkpoint(path: Path) -> Checkpoint:
    """Read any released format. Raise ``CheckpointError`` if ``path`` is corrupt or too new."""
    path.open("rb").close()  # safetensors reports every OSError as a missing file.
    try:
        with safe_open(path, "np") as file:
            settings = _parse_settings(path, file.metadata() or {})
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if settings.pop("checksum") != _compute_checksum(settings, tensors):
            raise CheckpointError(f"{path} is corrupt: checksum mismatch; copy it again")
        settings = migrate_settings(settings)
        if (name := settings["network"]["architecture"]) not in ARCHITECTURES:
            raise CheckpointError(f"{path} has the unknown architecture {name!r}; upgrade emocnn")
        return _build_checkpoint(settings, tensors)
    except SafetensorError, ValueError, KeyError, TypeError:
        raise CheckpointError(f"{path} is corrupt, truncated, or not a checkpoint") from None


def _parse_settings(path: Path, metadata: Mapping[str, str]) -> dict[str, Any]:
    if METADATA_KEY not in metadata:
        raise CheckpointError(f"{path} is a safetensors file, but not an emocnn checkpoint")
    settings: dict[str, Any] = json.loads(metadata[METADATA_KEY])
    if settings["format_version"] > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} is in format {settings['format_version']}, newer than the "
            f"{FORMAT_VERSION} that this emocnn reads; upgrade emocnn"
        )
    return settings


def _build_checkpoint(settings: Mapping[str, Any], tensors: Tensors) -> Checkpoint:
    method, enrollment_head = settings["speaker_norm"], None
    if packed := _select_prefix(_ENROLLMENT_PREFIX, tensors):
        neutral_logits = tuple(packed["usual_scores"].tolist())
        enrollment_head = EnrollmentHead(**_unpack_network(packed), neutral_logits=neutral_logits)
    return Checkpoint(
        feature_set_name=settings["features"],
        encoder_digest=settings["digest"],
        chunker=restore_chunker(settings["conditioning"], [TrimChunker]),
        speaker_normalizer=method and SpeakerNormalizer(method, tensors["speaker_reference"]),
        network_config=NetworkConfig.from_settings(settings["network"]),
        head=restore_head(settings["head"]),
        provenance=Provenance(**_rename_keys(settings["provenance"], _PROVENANCE_FIELDS)),
        licence_terms=tuple(settings["terms"]),
        training_hashes=tensors["seen"],
        enrollment_head=enrollment_head,
        **_unpack_network(tensors),
    )


def _pack_network(network: Checkpoint | EnrollmentHead) -> dict[str, np.ndarray]:
    tensors = {f"weights.{name}": array for name, array in network.weights.items()}
    return tensors | {"graph": np.frombuffer(network.graph, np.uint8)}


def _unpack_network(tensors: Tensors) -> dict[str, Any]:
    graph = add_logits_output(tensors["graph"].tobytes())
    return {"weights": _select_prefix("weights.", tensors), "graph": graph}


def _select_prefix(prefix: str, tensors: Tensors) -> Tensors:
    return {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)}


def _rename_keys(values: Mapping[str, Any], new_keys: Mapping[str, str]) -> dict[str, Any]:
    return {new_keys.get(key, key): value for key, value in values.items()}


def _compute_checksum(settings: Mapping[str, Any], tensors: Tensors) -> int:
    checksum = zlib.crc32(json.dumps(settings).encode())
    for name, array in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name}{array.shape}".encode() + array.tobytes(), checksum)
    return checksum
