"""The part of an exported graph that leads from audio to logits, for Whisper models."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from emocnn.audio import SAMPLE_RATE
from emocnn.audio.chunking import Chunker
from emocnn.callbacks import Observer
from emocnn.checkpoint.onnx_chunking import split_signal
from emocnn.features import log_mel
from emocnn.features.extraction import get_post_filter_weights
from emocnn.features.log_mel import HOP_LENGTH, WINDOW_LENGTH
from emocnn.features.whisper import WhisperFeatureSet, count_silence_steps
from emocnn.features.whisper_weights import WhisperVariant
from emocnn.utils.onnx_builder import Symbol
from emocnn.utils.onnx_graph import LOGITS_OUTPUT

_FRAMES_PER_STEP = 2  # The stride of the encoder's stem.
_MAX_CHUNK_SAMPLES = 29 * SAMPLE_RATE  # With appended silence, within the position embedding.


def sum_chunk_logits(
    audio: Symbol,
    chunker: Chunker,
    feature_set: WhisperFeatureSet,
    network: Any,
    output_count: int,
    observer: Observer,
) -> tuple[Symbol, Symbol]:
    """Return the (1, outputs) duration-weighted sum of logits, and the (1, 1) seconds of speech.

    Args:
        network: The checkpoint's ``onnx.GraphProto``.
    """
    builder = audio.builder
    chunk_count, get_chunk = split_signal(audio, chunker, _MAX_CHUNK_SAMPLES)

    # A loop, not a padded batch: int8 scales must come from one chunk, as in ``predict``.
    def add_chunk(index: Symbol, sums: Symbol) -> Symbol:
        chunk = get_chunk(index)
        seconds, is_speech = chunk.signal.length.to_float() / float(SAMPLE_RATE), chunk.is_speech
        values, frames = compute_features(chunk.signal, feature_set, observer)
        if chunk.vad_logit is not None:
            weights = get_post_filter_weights(feature_set)
            log_seconds = seconds.at_most(1.0).apply("Log")
            inputs = chunk.vad_logit.pad(1, 0, 1.0).concat(log_seconds, values.apply("Asinh"))
            is_speech &= (inputs[: len(weights)] * weights).reduce("Sum") > 0.0
        if network.input[0].name == "values":
            network_inputs = {"values": values.reshape(1, -1)}
        else:
            network_inputs = {"frames": frames.apply("Unsqueeze", [0]), "lengths": frames.length}
        logits = builder.inline_graph(network, LOGITS_OUTPUT, **network_inputs).reshape(-1)
        return is_speech.apply("Where", sums + logits.pad(0, 1, 1.0) * seconds, sums)

    zeros = builder.apply("Identity", np.zeros(output_count + 1))
    sums = builder.add_loop(add_chunk, lambda i, _: i < chunk_count, zeros, TensorProto.FLOAT)
    return sums[:-1].reshape(1, output_count), sums[-1:].reshape(1, 1)


def compute_features(
    signal: Symbol, feature_set: WhisperFeatureSet, observer: Observer
) -> tuple[Symbol, Symbol]:
    """Return the pooled embedding and the (time, width) frames of one chunk."""
    variant = feature_set.variant
    mel = _compute_log_mel(signal, variant.model.band_count)
    return _pool_states(_encode_mel(mel, variant, _export_layers(feature_set, observer)), variant)


def _compute_log_mel(signal: Symbol, band_count: int) -> Symbol:
    """Mirror ``log_mel.compute_log_mel``."""
    padded = signal.pad(WINDOW_LENGTH // 2, WINDOW_LENGTH // 2, mode="reflect")
    frames = padded.split_frames(WINDOW_LENGTH, HOP_LENGTH)[:-1]
    power = frames.compute_power_spectra(log_mel.WINDOW)
    energies = (power @ log_mel.build_mel_filters(band_count).T).at_least(1e-10)
    scaled = (energies.apply("Log") / np.log(10) + 4.0) / float(log_mel.BELS_PER_UNIT)
    return scaled.at_least(scaled.apply("ReduceMax") - log_mel.DYNAMIC_RANGE)


def _export_layers(feature_set: WhisperFeatureSet, observer: Observer) -> Iterable[Any]:
    """Convert the encoder again, since the cached graphs have onnxruntime's own operators."""
    from emocnn.features.whisper_encoder import build_layers, export_layer

    variant, load_layer = feature_set.variant, feature_set.weights.load_layer
    layers = observer.track(build_layers(variant, load_layer), "Exporting", variant.block_count + 1)
    return (onnx.load_from_string(export_layer(layer, variant)).graph for layer in layers)


def _encode_mel(mel: Symbol, variant: WhisperVariant, layers: Iterable[Any]) -> Symbol:
    """Return the (time, output blocks, width) states of a (frames, bands) spectrogram."""
    if silence_steps := count_silence_steps(variant):
        silence = mel.apply("ReduceMax", keepdims=0) - log_mel.DYNAMIC_RANGE
        mel = mel.pad(0, silence_steps * _FRAMES_PER_STEP, silence, rank=2)
    states, outputs = mel.apply("Unsqueeze", [0]), []
    for index, layer in enumerate(layers):
        states = mel.builder.inline_graph(layer, "output", input=states)
        if index in variant.output_blocks:
            outputs.append(states.reshape(-1, 1, variant.model.width))
    return mel.builder.apply("Concat", *outputs, axis=1)[: -silence_steps or None]


def _pool_states(states: Symbol, variant: WhisperVariant) -> tuple[Symbol, Symbol]:
    """Mirror ``WhisperFeatureSet._pool_states``."""
    if variant.is_normalized:
        states = states.subtract_mean(2) / (states.compute_variance(2) + 1e-5).apply("Sqrt")
    output_indices = np.arange(len(variant.output_blocks))[variant.pooled_outputs]
    pooled = states.apply("Gather", output_indices, axis=1)
    values = pooled.reduce("Mean").concat(pooled.compute_variance().apply("Sqrt")).reshape(-1)
    stride = variant.frame_stride
    starts = ((states.length + (stride - 1)) // stride).to_range() * stride
    groups = (starts + np.arange(stride)[:, None]).at_most(states.length - 1)
    return values, states.apply("Flatten")[groups].reduce("Mean")[0]
