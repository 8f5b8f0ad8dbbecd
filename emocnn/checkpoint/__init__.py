"""The checkpoint format, its migrations, and ONNX export."""
