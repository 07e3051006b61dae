"""Methods that make a quantized model more accurate: calibration, distillation and aids for low-bit weights."""
