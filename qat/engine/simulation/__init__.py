"""Stage 5: running a model as its plan says, with fake quantization."""
