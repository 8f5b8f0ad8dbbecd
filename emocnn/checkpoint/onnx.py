"""Export of a checkpoint as a standalone ONNX model."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
from onnx import TensorProto, helper

from emocnn.audio import SAMPLE_RATE
from emocnn.audio.chunking import SpeechChunker
from emocnn.checkpoint.format import Checkpoint
from emocnn.checkpoint.migrations import remove_activation
from emocnn.checkpoint.onnx_audio import sum_chunk_logits
from emocnn.checkpoint.onnx_credits import build_credits, describe_terms
from emocnn.config import Prior, RuntimeConfig
from emocnn.data.output_paths import validate_output
from emocnn.errors import CheckpointError, NoSpeechError, UsageError
from emocnn.features.whisper import WhisperFeatureSet
from emocnn.nets.heads import Head
from emocnn.utils.atomic_io import write_atomically
from emocnn.utils.onnx_builder import GraphBuilder, Symbol, create_model
from emocnn.utils.onnx_graph import LOGITS_OUTPUT
from emocnn.utils.options import validate_choice
from emocnn.utils.text import describe_error

GraphInput = Literal["features", "audio"]


def validate_onnx_output(path: Path, checkpoint_path: Path, *, overwrite: bool) -> None:
    """Raise ``UsageError`` unless ``path`` ends in .onnx and may be written."""
    if path.suffix.lower() != ".onnx":
        raise UsageError(f"{path} must end in .onnx")
    validate_output(path, [checkpoint_path], "onnx", overwrite=overwrite)


def write_onnx(
    checkpoint: Checkpoint,
    path: Path,
    prior: Prior | None,
    input: GraphInput,
    runtime: RuntimeConfig,
) -> None:
    """Write the graph from ``input`` to the prediction, including logit pooling and ``prior``."""
    validate_choice("input", input, GraphInput)
    validate_choice("prior", prior, Prior)
    prior_offsets = checkpoint.head.get_prior_offsets(prior)
    model = onnx.load_from_string(_get_graph(checkpoint))
    remove_activation(model.graph)
    metadata = {
        "classes": json.dumps(checkpoint.head.names),
        "architecture": checkpoint.architecture,
        "features": checkpoint.feature_set_name,
        "conditioning": json.dumps(checkpoint.chunker.to_settings()),
        "terms": checkpoint.licence_text,
    }
    # Opened first, so that an unwritable path fails before the encoder's slow conversion.
    with write_atomically(path) as temporary_path:
        if input == "audio":
            feature_set = _open_whisper(checkpoint, runtime)
            model = _build_audio_model(model.graph, checkpoint, feature_set, prior_offsets, runtime)
            metadata["terms"] += f"; {describe_terms(feature_set.variant.model)}"
            metadata["credits"] = build_credits(feature_set.variant.model)
            metadata["sample_rate"] = str(SAMPLE_RATE)
        else:
            _complete_feature_graph(model.graph, checkpoint, prior_offsets)
        helper.set_model_props(model, metadata)
        temporary_path.write_bytes(model.SerializeToString())


def _complete_feature_graph(graph: Any, checkpoint: Checkpoint, prior_offsets: np.ndarray) -> None:
    builder = GraphBuilder(graph)
    logits, row_axis = Symbol(builder, LOGITS_OUTPUT), "batch"
    if isinstance(checkpoint.chunker, SpeechChunker):
        seconds, row_axis = Symbol(builder, "seconds"), "clips"
        shape = [row_axis, "batch"]
        graph.input.append(helper.make_tensor_value_info(seconds.name, TensorProto.FLOAT, shape))
        logits = _pool_logits(seconds @ logits, seconds.reduce("Sum", 1), checkpoint)
    del graph.output[:]
    _add_outputs(graph, logits + prior_offsets, checkpoint.head, row_axis)


def _open_whisper(checkpoint: Checkpoint, runtime: RuntimeConfig) -> WhisperFeatureSet:
    if not checkpoint.feature_set_name.startswith("whisper"):
        raise UsageError(
            f"--input audio needs a model on Whisper features, not {checkpoint.feature_set_name}; "
            "use --model whisper, a model trained with --features whisper-base, or --input features"
        )
    feature_set = checkpoint.open_feature_set(replace(runtime, device="cpu"))
    assert isinstance(feature_set, WhisperFeatureSet)
    return feature_set


def _build_audio_model(
    network: Any,
    checkpoint: Checkpoint,
    feature_set: WhisperFeatureSet,
    prior_offsets: np.ndarray,
    runtime: RuntimeConfig,
) -> Any:
    audio = helper.make_tensor_value_info("audio", TensorProto.FLOAT, ["samples"])
    model, head = create_model(helper.make_graph([], "emocnn", [audio], [])), checkpoint.head
    builder = GraphBuilder(model.graph)
    weighted_sum, seconds = sum_chunk_logits(
        Symbol(builder, audio.name),
        checkpoint.chunker,
        feature_set,
        network,
        len(head.names),
        runtime.observer,
    )
    logits, has_speech = _pool_logits(weighted_sum, seconds, checkpoint), seconds > 0.0
    # Without speech, the probabilities are the prior. Ratings have no label to flag that case.
    logits = has_speech.apply("Where", logits, 0.0 if head.is_categorical else np.nan)
    _add_outputs(model.graph, logits + prior_offsets, head, 1)
    if head.is_categorical:
        _override_label(model.graph, has_speech)
    return model


def _pool_logits(weighted_sum: Symbol, seconds: Symbol, checkpoint: Checkpoint) -> Symbol:
    """Mirror ``heads.pool_logits``."""
    clamped = seconds.at_least(float(checkpoint.chunker.shrinkage_seconds))
    return weighted_sum * (seconds / (clamped * clamped))


def _add_outputs(graph: Any, logits: Symbol, head: Head, row_axis: str | int) -> None:
    shape = [row_axis, len(head.names)]
    graph.output.append(helper.make_tensor_value_info(head.output_name, TensorProto.FLOAT, shape))
    for name in head.add_onnx_activation(logits.builder.add_node, logits.name):
        graph.output.append(helper.make_tensor_value_info(name, TensorProto.STRING, [row_axis]))


def _override_label(graph: Any, has_speech: Symbol) -> None:
    """Make the label, which is the output of the last node, ``no_speech`` unless ``has_speech``."""
    builder, outputs = has_speech.builder, graph.node[-1].output
    output_name, outputs[0] = outputs[0], "class_name"
    status = np.array([NoSpeechError.status.encode()], object)
    labels = builder.apply("Concat", status, "class_name", axis=0)
    builder.add_node("Gather", labels, has_speech.to_int().reshape(1), name=output_name)


def _get_graph(checkpoint: Checkpoint) -> bytes:
    if checkpoint.graph:
        return checkpoint.graph
    from emocnn.nets.predictor import Predictor

    try:
        config, head = checkpoint.network_config, checkpoint.head
        return Predictor.restore(config, head, checkpoint.weights).export_onnx()
    except Exception as error:  # The exporter's errors have no narrower base class.
        cause = describe_error(error)
        raise CheckpointError(f"the network could not be exported to ONNX: {cause}") from error
