"""Ranges, scales and rounding: tensors in, tensors out."""
