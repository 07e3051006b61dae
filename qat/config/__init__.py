"""Settings that say what to quantize and when. They are plain data, and hold no tensors."""
