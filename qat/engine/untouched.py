"""Running a model without leaving a mark on it."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy
import torch
from torch import nn


@contextmanager
def keeping_modes(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def keeping_random_state(model: nn.Module) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    gpus = sorted({p.device.index for p in model.parameters() if p.is_cuda})
    try:
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)


@contextmanager
def keeping_tensors(model: nn.Module) -> Iterator[None]:
    """Buffers, and parameters too, since some layers initialise theirs from the first batch."""
    saved = [
        (tensors, name, tensor, tensor.detach().clone())
        for module in model.modules()
        for tensors in (module._buffers, module._parameters)
        for name, tensor in tensors.items()
        if tensor is not None and not nn.parameter.is_lazy(tensor)
    ]
    try:
        yield
    finally:
        for tensors, name, tensor, contents in saved:
            # Through `data`, so that a backward pass that is still to come sees no change.
            tensor.data.copy_(contents)
            tensors[name] = tensor  # type: ignore[assignment]
