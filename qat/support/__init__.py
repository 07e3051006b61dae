"""Small helpers that all the other packages use. They know nothing about quantization."""
