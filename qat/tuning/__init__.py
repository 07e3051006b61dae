"""What makes an int8 model more accurate: calibration, distillation and the care of low-bit weights."""
