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
def keeping_buffers(model: nn.Module) -> Iterator[None]:
    saved = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if not nn.parameter.is_lazy(buffer)
    ]
    try:
        yield
    finally:
        for module, name, buffer, contents in saved:
            # Through `data`, so that a backward pass that is still to come sees no change.
            buffer.data.copy_(contents)
            module._buffers[name] = buffer
