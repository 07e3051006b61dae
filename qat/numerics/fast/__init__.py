"""Faster ways to the same numbers: compiled kernels, and real int8 products in training."""
