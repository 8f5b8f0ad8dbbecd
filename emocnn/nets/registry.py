"""The architecture registry. It does not import torch, so reading a checkpoint does not either."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

InputKind = Literal["values", "frames"]  # One vector for each chunk, or one for each frame.

_STORED_KEYS = {"input_size": "inputs", "output_size": "outputs", "hyperparameters": "shape"}


@dataclass(frozen=True)
class Architecture:
    """``class_path`` is relative to this package. ``needs_grid`` restricts the features to IS09."""

    class_path: str
    input_kind: InputKind = "values"
    needs_grid: bool = False
    has_attention_mask: bool = False


ARCHITECTURES = {
    "basic": Architecture("cnn:BasicCnn", needs_grid=True),
    "multiscale": Architecture("cnn:MultiscaleCnn", needs_grid=True),
    "attention": Architecture("cnn:AttentionCnn", needs_grid=True, has_attention_mask=True),
    "dcnn": Architecture("dcnn:DynamicCnn", input_kind="frames"),
    "linear": Architecture("baselines:LinearModel"),
    "svm": Architecture("baselines:KernelSvm"),
}


@dataclass(frozen=True)
class NetworkConfig:
    """The arguments that rebuild a network. ``hyperparameters`` are its module's keywords."""

    architecture: str
    input_size: int
    output_size: int
    scaler: str
    hyperparameters: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> NetworkConfig:
        field_names = {key: name for name, key in _STORED_KEYS.items()}
        return cls(**{field_names.get(key, key): value for key, value in settings.items()})

    def to_settings(self) -> dict[str, Any]:
        return {_STORED_KEYS.get(name, name): value for name, value in vars(self).items()}

    @property
    def spec(self) -> Architecture:
        return ARCHITECTURES[self.architecture]

    @property
    def input_kind(self) -> InputKind:
        return self.spec.input_kind
