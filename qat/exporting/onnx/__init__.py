"""Stage 2 of an export, for `.onnx`: the writer and the runtimes."""
