"""Two things that slow down the tracing of a graph, and have nothing to do with it."""

import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from qat.support.overriding import overriding


@contextmanager
def garbage_collector_paused() -> Iterator[None]:
    """A graph's many small objects would set off full collections, which take a third of the time on deep models."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def cuda_looked_for_once() -> AbstractContextManager[Any]:
    """torch asks at every traced op. Once Lightning is imported, it searches for the driver's library each time."""
    found = torch.cuda.is_available()
    return overriding(torch.cuda, is_available=lambda: found)
