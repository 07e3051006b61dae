"""Writing a prepared model as ONNX, running the file, and checking it."""
