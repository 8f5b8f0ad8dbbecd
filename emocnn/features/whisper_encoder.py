"""The first blocks of OpenAI's Whisper encoder in torch, run without padding to 30 s.

Parameter names are those of the published checkpoints, so their tensors load unchanged.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from emocnn.features.log_mel import DYNAMIC_RANGE
from emocnn.features.quantization import QuantizableLinear, quantize_graph, round_linear_layers
from emocnn.features.whisper_weights import WhisperVariant
from emocnn.utils.onnx_graph import export_graph
from emocnn.utils.tensors import Floats

_HEAD_WIDTH = 64
_CALIBRATION_FRAMES, _PADDED_FRAMES = 600, 3000
_CONTEXT_SIGNAL_FRAMES, _CONTEXT_PEAK = 200, 1.17  # A typical chunk of RMS-normalized speech.
_CONTEXT_START, _CONTEXT_STRIDE = 160, 16  # In positions of 20 ms.
_SINK_NORM_RATIO = 4


class Stem(nn.Module):
    """The two convolutions and the position embedding."""

    def __init__(self, width: int, band_count: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv1d(band_count, width, 3, padding=1)
        self.conv2 = QuantizableLinear(3 * width, width)  # A convolution would not be quantized.
        self.embed_positions = nn.Embedding(_PADDED_FRAMES // 2, width)

    def forward(self, mel: Tensor, is_valid: Tensor | None = None) -> Tensor:
        """(batch, time, bands) -> (batch, time / 2, width); ``is_valid`` is (batch, time)."""
        # cuDNN would search for an algorithm again for each length.
        with torch.backends.cudnn.flags(enabled=False):
            states = functional.gelu(self.conv1(mel.transpose(1, 2))).transpose(1, 2)
        states = states if is_valid is None else states * is_valid[..., None]
        padded = functional.pad(states, (0, 0, 1, 1))
        taps = torch.cat([padded[:, :-2:2], padded[:, 1:-1:2], padded[:, 2::2]], dim=2)
        states = functional.gelu(self.conv2(taps))
        return states + self.embed_positions.weight[: states.shape[1]]


class Attention(nn.Module):
    """Self-attention, optionally also over the constant keys and values of a padding context."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.head_count = width // _HEAD_WIDTH
        self.q_proj = QuantizableLinear(width, width)
        self.k_proj = QuantizableLinear(width, width, bias=False)
        self.v_proj = QuantizableLinear(width, width)
        self.out_proj = QuantizableLinear(width, width)
        self.context_states: Tensor | None
        self.context_bias: Tensor
        self.register_buffer("context_states", None)  # (2, positions, width): keys and values.
        self.register_buffer("context_bias", None)  # (positions,)

    def forward(self, states: Tensor, is_valid: Tensor | None) -> Tensor:
        queries, keys, values = self.q_proj(states), self.k_proj(states), self.v_proj(states)
        bias = None if is_valid is None else is_valid.to(keys.dtype).log()
        if self.context_states is not None:
            context = self.context_states[:, None].expand(-1, states.shape[0], -1, -1)
            bias = torch.zeros_like(keys[:, :, 0]) if bias is None else bias
            bias = torch.cat([bias, self.context_bias.expand(states.shape[0], -1)], dim=1)
            keys, values = torch.cat([keys, context[0]], 1), torch.cat([values, context[1]], 1)
        heads = [
            part.reshape(states.shape[0], -1, self.head_count, _HEAD_WIDTH).transpose(1, 2)
            for part in (queries, keys, values)
        ]
        mask = None if bias is None else bias[:, None, None]
        attended = functional.scaled_dot_product_attention(heads[0], heads[1], heads[2], mask)
        output: Tensor = self.out_proj(attended.transpose(1, 2).flatten(2))
        return output


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.self_attn_layer_norm = nn.LayerNorm(width)
        self.self_attn = Attention(width)
        self.final_layer_norm = nn.LayerNorm(width)
        self.fc1 = QuantizableLinear(width, 4 * width)
        self.fc2 = QuantizableLinear(4 * width, width)

    def forward(self, states: Tensor, is_valid: Tensor | None = None) -> Tensor:
        """(batch, time, width) -> the same; ``is_valid`` is (batch, time)."""
        states = states + self.self_attn(self.self_attn_layer_norm(states), is_valid)
        output: Tensor = states + self.fc2(functional.gelu(self.fc1(self.final_layer_norm(states))))
        return output

    def attach_padding_context(self, padded_states: Tensor) -> Tensor:
        """Store keys and values of the silence in (1, 1500, width) states; return their output.

        Whisper large attends to the silence that pads a clip to 30 s, mainly to a few attention
        sinks in it, and its late blocks fail without them. The silence hardly depends on the clip.
        So the sinks and every 16th other position are kept, the latter with 16 times the weight.
        """
        output: Tensor = self(padded_states)
        silence, attention = padded_states[0, _CONTEXT_START:], self.self_attn
        norms = silence.norm(dim=1)
        is_sink = norms > _SINK_NORM_RATIO * norms.median()
        is_kept = is_sink.clone()
        is_kept[_CONTEXT_STRIDE // 2 :: _CONTEXT_STRIDE] = True
        states = self.self_attn_layer_norm(silence[is_kept])
        attention.context_states = torch.stack([attention.k_proj(states), attention.v_proj(states)])
        attention.context_bias = ~is_sink[is_kept] * math.log(_CONTEXT_STRIDE)
        return output

    def fold_input_scales(self) -> None:
        """Move SmoothQuant scales into the preceding layers. Powers of two lose no precision."""
        attention = self.self_attn
        if attention.context_states is not None:
            assert attention.out_proj.input_scales is not None
            attention.context_states[1] *= attention.out_proj.input_scales
        for producer, consumers in (
            (self.self_attn_layer_norm, [attention.q_proj, attention.k_proj, attention.v_proj]),
            (attention.v_proj, [attention.out_proj]),
            (self.final_layer_norm, [self.fc1]),
        ):
            scales = consumers[0].input_scales
            assert scales is not None
            for parameter in producer.parameters():
                parameter.movedim(0, -1).mul_(scales)
            for consumer in consumers:
                consumer.input_scales = None


class WhisperEncoder(nn.Module):
    """All layers of a variant, for padded batches on any device."""

    def __init__(self, variant: WhisperVariant, layers: Iterable[Stem | Block]) -> None:
        super().__init__()
        self.variant, self.layers = variant, nn.ModuleList(layers)

    def forward(self, mel: Tensor, lengths: Tensor) -> Tensor:
        """(batch, time, bands), zero past ``lengths`` -> (batch, time / 2, outputs, width)"""
        is_valid = torch.arange(mel.shape[1], device=mel.device) < lengths[:, None]
        stem, *blocks = self.layers
        states, outputs = stem(mel, is_valid), []
        for block_number, block in enumerate(blocks, start=1):
            states = block(states, is_valid[:, ::2])
            if block_number in self.variant.output_blocks:
                outputs.append(states)
        return torch.stack(outputs, dim=2)

    @torch.no_grad()
    def encode_batch(self, inputs: Mapping[str, np.ndarray]) -> list[Floats]:
        """Return each clip's (time / 2, outputs, width) states, from ``collate_batch``."""
        parameter = next(self.parameters())
        lengths = torch.from_numpy(inputs["lengths"]).to(parameter.device)
        batch = self(torch.from_numpy(inputs["frames"]).to(parameter), lengths).float().cpu()
        return [
            states[: (length + 1) // 2]
            for states, length in zip(batch.numpy(), inputs["lengths"], strict=True)
        ]


def build_layers(
    variant: WhisperVariant,
    load_tensors: Callable[[int], Mapping[str, Floats]],
    device: str = "cpu",
) -> Iterator[Stem | Block]:
    """Yield the stem and then each block, so that only one layer is in memory at a time.

    Args:
        load_tensors: Returns the tensors of a layer: 0 is the stem, and blocks count from 1.
    """
    model = variant.model
    calibration_states = _make_calibration_mel(model.band_count).to(device)
    padded_states = _make_padded_mel(calibration_states)
    for index in range(variant.block_count + 1):
        tensors = {name: torch.tensor(array) for name, array in load_tensors(index).items()}
        with torch.device("meta"):
            layer = Block(model.width) if index else Stem(model.width, model.band_count)
        if isinstance(layer, Stem):
            tensors["conv2.weight"] = tensors["conv2.weight"].transpose(1, 2).flatten(1)
        layer.load_state_dict(tensors, assign=True)
        layer.to(device).eval().requires_grad_(False)
        if model.needs_padding:
            run_layer = layer.attach_padding_context if isinstance(layer, Block) else layer
            padded_states = run_layer(padded_states)
        if variant.is_quantized:
            calibration_states = round_linear_layers(layer, calibration_states)
            if isinstance(layer, Block):
                layer.fold_input_scales()
        yield layer


def export_layer(layer: Stem | Block, variant: WhisperVariant) -> bytes:
    """Return the ONNX graph of one layer, from ``input`` to ``output``.

    It takes one clip at a time, so that a clip's int8 rounding does not depend on another's.
    """
    for linear in layer.modules():
        if isinstance(linear, QuantizableLinear):
            linear.has_frame_scales = variant.has_frame_scales
    width = variant.model.band_count if isinstance(layer, Stem) else variant.model.width
    axes = {"input": {1: "input_time"}, "output": {1: "output_time"}}
    graph = export_graph(layer, {"input": torch.zeros(1, 20, width)}, axes)
    return quantize_graph(graph) if variant.is_quantized else graph


def _make_calibration_mel(band_count: int) -> Tensor:
    """Return a random spectrogram with structure at several scales, to reveal outlier channels."""
    rng = np.random.RandomState(0)  # Its stream is stable across numpy versions.
    shapes = ((1, 1, _CALIBRATION_FRAMES // n, band_count // n) for n in (2, 8, 20))
    resize = partial(
        functional.interpolate, size=(_CALIBRATION_FRAMES, band_count), mode="bilinear"
    )
    grids = [resize(torch.tensor(rng.uniform(-0.5, 0.5, shape))) for shape in shapes]
    return torch.cat(grids, dim=1).sum(1).float()


def _make_padded_mel(calibration_mel: Tensor) -> Tensor:
    """Return a short signal followed by digital silence up to 30 s."""
    signal = calibration_mel[:, :_CONTEXT_SIGNAL_FRAMES].clamp(max=_CONTEXT_PEAK)
    padding = (0, 0, 0, _PADDED_FRAMES - _CONTEXT_SIGNAL_FRAMES)
    return functional.pad(signal, padding, value=_CONTEXT_PEAK - DYNAMIC_RANGE)
