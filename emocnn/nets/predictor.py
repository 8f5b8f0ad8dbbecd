"""An input scaler, a network and a temperature: from features to calibrated logits."""

import copy
from collections.abc import Mapping
from pkgutil import resolve_name

import numpy as np
import torch
from torch import Tensor, nn

from emocnn.nets.cnn import AttentionCnn
from emocnn.nets.heads import Head
from emocnn.nets.registry import NetworkConfig
from emocnn.utils.device import copy_to_device
from emocnn.utils.onnx_graph import LOGITS_OUTPUT, export_graph
from emocnn.utils.tensors import Batch, Floats

_KNOT_COUNT = 17


class Predictor(nn.Module):
    temperature: Tensor

    def __init__(self, config: NetworkConfig, head: Head, dropout: float = 0.0) -> None:
        super().__init__()
        self.config, self.head = config, head
        self.scaler = SCALERS[config.scaler](config.input_size)
        self.network: nn.Module = resolve_name(f"{__package__}.{config.spec.class_path}")(
            config.input_size, config.output_size, dropout, **config.hyperparameters
        )
        self.register_buffer("temperature", torch.ones(1))

    @classmethod
    def restore(
        cls, config: NetworkConfig, head: Head, weights: Mapping[str, Floats], dropout: float = 0.0
    ) -> Predictor:
        """Return a predictor in evaluation mode, with the state dict ``weights``."""
        with torch.random.fork_rng(devices=[]):  # Initialization would advance the caller's RNG.
            predictor = cls(config, head, dropout)
        predictor.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
        return predictor.eval()

    def forward(self, features: Tensor, *lengths: Tensor) -> Tensor:
        """Map (batch, inputs) values, or (batch, time, inputs) frames and lengths, to logits."""
        logits: Tensor = self.network(self.scaler(features), *lengths)
        return logits / self.temperature

    @torch.no_grad()
    def compute_logits(self, batch: Batch) -> Floats:
        return np.asarray(self(*self.to_tensors(batch)).cpu())

    @torch.no_grad()
    def compute_attention_mask(self, values: Floats) -> Floats:
        """Return the (batch, 10, 8, 6) mask of the attention CNN for (batch, 384) ``values``."""
        assert isinstance(self.network, AttentionCnn)
        scaled = self.scaler(*self.to_tensors({"values": values}))
        return np.asarray(self.network.compute_mask(scaled).cpu())

    def to_tensors(self, batch: Batch) -> list[Tensor]:
        tensors = (copy_to_device(array, self.temperature.device) for array in batch.values())
        return [tensor.float() if tensor.dtype == torch.float16 else tensor for tensor in tensors]

    def get_weights(self) -> dict[str, np.ndarray]:
        return {name: tensor.cpu().numpy().copy() for name, tensor in self.state_dict().items()}

    def export_onnx(self) -> bytes:
        """Return ``forward`` as a serialized ONNX graph with dynamic batch and time axes."""
        inputs = {"values": torch.zeros(2, self.config.input_size)}
        if self.config.input_kind == "frames":
            frames = torch.zeros(2, 90, self.config.input_size)
            inputs = {"frames": frames, "lengths": torch.tensor([90, 50])}
        axes = {name: {0: "batch"} for name in (*inputs, LOGITS_OUTPUT)}
        if "frames" in axes:
            axes["frames"][1] = "time"
        return export_graph(copy.deepcopy(self).cpu().eval(), inputs, axes)


class QuantileScaler(nn.Module):
    """A piecewise linear map to a normal distribution, for the heavy-tailed IS09 functionals."""

    knots: Tensor
    slopes: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("knots", torch.zeros(_KNOT_COUNT, size))
        self.register_buffer("slopes", torch.zeros(_KNOT_COUNT - 1, size))

    def fit(self, rows: Tensor) -> None:
        z_scores = torch.linspace(-2.4, 2.4, _KNOT_COUNT)
        ranks = (torch.special.ndtr(z_scores) * (len(rows) - 1)).round().long()
        self.knots.copy_(rows.sort(dim=0).values[ranks])
        widths = self.knots.diff(dim=0)
        self.slopes.copy_(torch.where(widths > 0, z_scores.diff()[:, None] / widths, 0))

    def forward(self, values: Tensor) -> Tensor:
        low, high, median = self.knots[:-1], self.knots[1:], self.knots[_KNOT_COUNT // 2]
        clamped = torch.minimum(torch.maximum(values[:, None], low), high)
        return ((clamped - median.clamp(low, high)) * self.slopes).sum(1)


class StandardScaler(nn.Module):
    typical: Tensor  # The mean. Buffer names are checkpoint keys.
    gain: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("typical", torch.zeros(size))
        self.register_buffer("gain", torch.ones(size))

    def fit(self, rows: Tensor) -> None:
        self.typical.copy_(rows.mean(0))
        self.gain.copy_(1 / rows.std(0, correction=0).clamp(min=1e-4))

    def forward(self, rows: Tensor) -> Tensor:
        return torch.addcmul(-self.typical * self.gain, rows, self.gain)


SCALERS: dict[str, type[QuantileScaler | StandardScaler]] = {
    "quantile": QuantileScaler,
    "standard": StandardScaler,
}
