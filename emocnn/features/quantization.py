"""int8 quantization of an encoder's linear layers, for onnxruntime's dynamic quantization."""

import logging
import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

_WEIGHT_LEVELS = 64  # Seven bits: with eight, sums saturate on processors without VNNI.


class QuantizableLinear(nn.Linear):
    """A linear layer whose weights can be rounded to the values that int8 will hold.

    Attributes:
        input_scales: (in_features,) SmoothQuant scales that multiply the input, or None.
        has_frame_scales: Whether each frame is scaled to a peak of 1 before the product.
            onnxruntime has one scale per tensor, which is too imprecise for a deep encoder.
    """

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__(in_features, out_features, bias)
        self.has_frame_scales = False
        self.input_scales: Tensor | None
        self.register_buffer("input_scales", None, persistent=False)

    def round_weights(self, calibration_input: Tensor) -> None:
        """Round the weights in place, given a (1, time, in_features) sample of the layer's input.

        Outlier channels would occupy the input's whole int8 range, so part of their magnitude
        moves into the weights, after Xiao et al.'s SmoothQuant (2023).
        """
        peaks = calibration_input[0].abs().amax(0)
        self.input_scales = 2 ** -((peaks / peaks.median()).clamp(min=1).log2() / 2).round()
        weight = self.weight / self.input_scales
        step_sizes = weight.abs().amax(1, keepdim=True).clamp(min=1e-20) / _WEIGHT_LEVELS
        self.weight.copy_((weight / step_sizes).round() * step_sizes)

    def forward(self, input: Tensor) -> Tensor:
        input = input if self.input_scales is None else input * self.input_scales
        if not (self.has_frame_scales and torch.onnx.is_in_onnx_export()):
            return super().forward(input)
        peaks = input.abs().amax(-1, keepdim=True) + 1e-12
        output = functional.linear(input / peaks, self.weight) * peaks
        return output if self.bias is None else output + self.bias


def round_linear_layers(module: nn.Module, calibration_input: Tensor) -> Tensor:
    """Round every ``QuantizableLinear`` of ``module`` in order; return the module's output."""
    hooks = [
        layer.register_forward_pre_hook(lambda layer, inputs: layer.round_weights(inputs[0]))
        for layer in module.modules()
        if isinstance(layer, QuantizableLinear)
    ]
    output: Tensor = module(calibration_input)
    for hook in hooks:
        hook.remove()
    return output


def quantize_graph(graph: bytes) -> bytes:
    """Return the ONNX ``graph`` with each product by a constant matrix in int8."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    # It logs advice to the root logger, which would then install a handler in the caller's process.
    logging.root.addHandler(null_handler := logging.NullHandler())
    try:
        with tempfile.TemporaryDirectory(prefix="emocnn-") as directory:
            quantize_dynamic(
                onnx.load_from_string(graph),
                path := Path(directory, "encoder.onnx"),
                op_types_to_quantize=["MatMul"],
                per_channel=True,
                reduce_range=True,
            )
            return path.read_bytes()
    finally:
        logging.root.removeHandler(null_handler)
