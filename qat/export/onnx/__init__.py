"""The ONNX format, and its two runtimes."""
