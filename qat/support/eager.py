"""Keeps `torch.compile` out of passes that run once, such as tracing and calibration."""

import sys
from contextlib import AbstractContextManager, nullcontext

import torch


def eagerly() -> AbstractContextManager[object]:
    """A block in which compiled modules run as they were written."""
    # Without Dynamo nothing is compiled, and importing it takes a second.
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
