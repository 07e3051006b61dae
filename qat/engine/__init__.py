"""Traces a model, plans where its quantizers go, and runs it with fake quantization.

The five stages are the subpackages `ops`, `intercept`, `tracing`, `planning` and `simulation`, in that order.
"""
