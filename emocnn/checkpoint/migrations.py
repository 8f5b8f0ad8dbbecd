"""Support for files in formats 1 and 2: their metadata, graphs, chunker and feature sets."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from emocnn.audio.chunking import HOP_SAMPLES, Chunk, NormalizingChunker, compute_moving_mean
from emocnn.audio.vad import has_speech
from emocnn.config import RuntimeConfig
from emocnn.features.opensmile import OPENSMILE_TERMS
from emocnn.features.registry import FEATURE_SETS
from emocnn.features.whisper import WhisperFeatureSet
from emocnn.features.whisper_weights import WHISPER_VARIANTS
from emocnn.utils.onnx_graph import LOGITS_OUTPUT
from emocnn.utils.tensors import Floats

NON_COMMERCIAL_TERMS = (
    "CC BY-NC-SA 4.0, from RAVDESS: non-commercial use only, with credit to the training corpora "
    "in emocnn's model card, and adaptations shared alike"
)
FORMAT_1_SUFFIX = "@1"
FORMAT_1_VARIANTS = {
    name + FORMAT_1_SUFFIX: replace(
        WHISPER_VARIANTS[name],
        output_blocks=output_blocks,
        digest=digest,
        is_quantized=False,
        frame_stride=2,
        pooled_outputs=slice(1, None),
    )
    for name, output_blocks, digest in (
        ("whisper-tiny", (2, 3), "fc619eb236a269d9"),
        ("whisper-base", (2, 3), "780d0f61eb1230b9"),
        ("whisper-small", (6, 7), "d6dae4477a9ccb52"),
    )
}
_ACTIVATION_INPUT = "/Div_output_0"  # The logits, in every graph that ends in an activation.


@dataclass(frozen=True)
class TrimChunker(NormalizingChunker):
    """Format 1's preprocessing: one RMS-normalized chunk, without leading or trailing silence."""

    kind: ClassVar[str] = "trim"
    description: ClassVar[str] = "trimmed and RMS-normalized"

    def split_signal(self, signal: Floats) -> list[Chunk]:
        if not has_speech(signal):
            return []
        # A band-pass of about 200 to 1,800 Hz: within the telephone band, without hum and hiss.
        centered = signal - np.median(signal[::16])
        band = compute_moving_mean(centered, 4) - compute_moving_mean(centered, 64)
        envelope = compute_moving_mean(np.square(band), 800)
        active = np.flatnonzero(envelope >= envelope.max() * 10 ** (-self.trim_db / 10))
        # Smoothing extends the envelope into digital silence, so constant samples are excluded.
        changing = active[0] + np.flatnonzero(np.diff(signal[active[0] : active[-1] + 1]))
        start, end = changing[0], changing[-1] + 1
        return [Chunk(self.normalize_level(signal[start:end]), np.arange(start, end, HOP_SAMPLES))]


def _open_format_1_whisper(name: str, runtime: RuntimeConfig, _: int) -> WhisperFeatureSet:
    return WhisperFeatureSet(name, runtime, FORMAT_1_VARIANTS[name], TrimChunker())


FEATURE_SETS.update(dict.fromkeys(FORMAT_1_VARIANTS, _open_format_1_whisper))


def add_logits_output(graph: bytes) -> bytes:
    """Return ``graph`` with the output ``LOGITS_OUTPUT``, adding it after an activation's output.

    Concatenated protobuf messages are merged on parsing, which avoids the slow import of onnx.
    """
    output_name = _encode_field(1, LOGITS_OUTPUT.encode())  # ValueInfoProto.name
    if not graph or output_name in graph:
        return graph
    # NodeProto's input, output and op_type; GraphProto's node and output; ModelProto's graph.
    node_fields = {1: _ACTIVATION_INPUT, 2: LOGITS_OUTPUT, 4: "Identity"}
    node = b"".join(_encode_field(number, text.encode()) for number, text in node_fields.items())
    return graph + _encode_field(7, _encode_field(1, node) + _encode_field(12, output_name))


def remove_activation(graph: Any) -> None:
    """Remove the activation and its output from an ``onnx.GraphProto``, if it has them."""
    if len(graph.output) > 1:
        index = next(i for i, node in enumerate(graph.node) if _ACTIVATION_INPUT in node.output)
        del graph.node[index + 1 : -1], graph.output[0]


def _encode_field(field_number: int, payload: bytes) -> bytes:
    """Encode a length-delimited protobuf field of fewer than 128 bytes."""
    return bytes([field_number << 3 | 2, len(payload)]) + payload


def migrate_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return ``settings``, a checkpoint's JSON metadata, in the current format."""
    for migrate in (_migrate_format_1, _migrate_format_2)[settings["format_version"] - 1 :]:
        settings = migrate(settings)
    return settings


def _migrate_format_1(settings: dict[str, Any]) -> dict[str, Any]:
    network, provenance = settings["network"], dict(settings["provenance"])
    shape, digest, trim = network["shape"], settings["encoder"], settings["conditioning"]
    provenance["validation_score"] = provenance.pop("validation_uar")
    terms, base_model = [] if digest else [OPENSMILE_TERMS], provenance["started_from"] or ""
    if base_model.startswith("built-in") or {"ravdess", "banglaser"} <= set(provenance["data"]):
        terms.append(NON_COMMERCIAL_TERMS)
    elif base_model:
        terms.append(f"those of {base_model}, from which it was adapted")
    pooling = "prosody filters" if shape and shape["random_filters"] else "moments"
    return {
        "features": settings["features"] + FORMAT_1_SUFFIX * bool(digest),
        "digest": digest,
        "conditioning": {"kind": "trim", **trim} if trim else {"kind": "none"},
        "speaker_norm": settings["speaker_norm"],
        "network": {
            "architecture": network["architecture"],
            "inputs": network["inputs"],
            "outputs": network["classes"],
            "scaler": "standard" if shape else "quantile",
            "shape": {"stem": shape["stem"], "summary": pooling} if shape else {},
        },
        "head": {"kind": "classes", "names": settings["classes"]},
        "provenance": {**provenance, "recipe": "tuned", "interrupted": False},
        "terms": terms,
    }


def _migrate_format_2(settings: dict[str, Any]) -> dict[str, Any]:
    head = dict(settings["head"])
    if (neutral_logit := head.pop("neutral_odds", None)) is not None:
        head["everyday_logits"] = [neutral_logit * (name == "neutral") for name in head["names"]]
    return {**settings, "head": head, "provenance": {**settings["provenance"], "trained_at": None}}
