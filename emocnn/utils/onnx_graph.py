"""Export of torch modules to ONNX, and onnxruntime sessions that run them without torch."""

import io
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn

LOGITS_OUTPUT = "logits"  # The output name of a checkpoint's graph.
OPSET_VERSION = 17


def open_session(graph: bytes, *, is_optimized: bool = False) -> Any:
    """Return a single-threaded CPU session. Callers parallelize over clips, not operators."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_mem_pattern = False  # Shapes change with every clip.
    options.log_severity_level = 4
    if is_optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    # The session would keep a second copy of the weights, only to fall back to another provider.
    session.disable_fallback()
    session._model_bytes = None
    return session


def optimize_graph(graph: bytes) -> bytes:
    """Optimize offline, for any CPU but only this onnxruntime version. It loads 3 times as fast."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    with tempfile.TemporaryDirectory(prefix="emocnn-") as directory:
        options.optimized_model_filepath = str(path := Path(directory, "optimized.onnx"))
        onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        return path.read_bytes()


def quantize_lstm_layers(graph: bytes) -> bytes:
    """Return ``graph`` with int8 LSTM weights, of 7 bits so that no AVX2 product saturates."""
    import onnx
    from onnxruntime.quantization import quant_utils, quantize_dynamic

    model = onnx.load_from_string(graph)
    quant_utils.add_pre_process_metadata(model)  # Otherwise it warns through the root logger.
    with tempfile.TemporaryDirectory(prefix="emocnn-") as directory:
        path = Path(directory, "quantized.onnx")
        quantize_dynamic(model, path, ["LSTM"], per_channel=True, reduce_range=True)
        return path.read_bytes()


def export_graph(
    module: nn.Module, inputs: Mapping[str, Tensor], dynamic_axes: Mapping[str, Mapping[int, str]]
) -> bytes:
    """Trace ``module`` on ``inputs``. ``dynamic_axes`` has each input's and output's, by name."""
    import torch

    graph = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        # The tracing exporter takes a fraction of a second; the dynamo exporter takes several.
        # It is deprecated, which is why pyproject.toml has an upper bound for torch.
        torch.onnx.export(
            module,
            tuple(inputs.values()),
            graph,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=[name for name in dynamic_axes if name not in inputs],
            dynamic_axes=dynamic_axes,
            opset_version=OPSET_VERSION,
            dynamo=False,
        )
    return graph.getvalue()
