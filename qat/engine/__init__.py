"""Tracing a model, planning its quantizers and running it with them."""
