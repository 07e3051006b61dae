"""The arithmetic of calibration: where to clip, how to equalize, and which way to round."""
