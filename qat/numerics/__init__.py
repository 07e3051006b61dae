"""The arithmetic of quantization: ranges, scales and rounding. It works on tensors, and knows no models."""
