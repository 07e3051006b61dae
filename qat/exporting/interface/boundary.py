"""A file takes and returns only real, dense tensors. This converts a model's arguments and results to those."""

import hashlib
from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn

from qat.exporting.interface.packed_sequences import packed, padded
from qat.support.examples import Example
from qat.support.pytree import PLAIN, closed, map_tensors, opened


class Complex(NamedTuple):
    """A complex tensor as a file has it, with the real and the imaginary part along one more axis."""

    pairs: Tensor


def as_in_file(value: Any) -> Any:
    """Opens plain objects, pads packed sequences, and splits complex numbers."""
    return map_tensors(lambda x: Complex(torch.view_as_real(x)) if x.is_complex() else x, padded(opened(value)))


def as_in_model(value: Any) -> Any:
    """The inverse of `as_in_file`."""
    return closed(packed(map_tensors(lambda each: torch.view_as_complex(each.pairs.contiguous()), value, Complex)))


def like_a_file(network: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a network so that its arguments and its result are `as_in_file`."""
    return lambda *args, **kwargs: as_in_file(as_in_model(Example(args, kwargs))(network))


def as_constant(value: Any) -> Any:
    """A value that is not a tensor, as JSON that tells it from other values."""
    if isinstance(value, numpy.generic):
        value = value.item()
    if isinstance(value, PLAIN):
        return value if value == value else "nan"
    if isinstance(value, Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, numpy.ndarray):
        return f"an array of shape {value.shape} ({hashlib.sha256(value.tobytes()).hexdigest()[:12]})"
    if isinstance(value, set | frozenset):
        return str(sorted(map(str, value)))
    if isinstance(value, torch.device):
        return "a device"  # The file runs on the CPU, wherever the model was.
    if isinstance(value, nn.Module):  # Its weights are in the file.
        sums = (
            float(tensor.double().abs().sum()) for tensor in value.state_dict().values() if isinstance(tensor, Tensor)
        )
        return f"{type(value).__name__} ({sum(sums):.10g})"
    if hasattr(value, "__qualname__"):
        return value.__qualname__
    # The default repr holds an address, which differs in every process.
    return type(value).__name__ if type(value).__repr__ is object.__repr__ else repr(value)
