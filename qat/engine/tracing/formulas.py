"""While tracing: follows how per-channel constants are computed, and finds the ops that scale or shift by one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qat.engine.ops import constants
from qat.engine.ops.constants import Formula
from qat.engine.tracing.graph import TracedAffine
from qat.engine.tracing.origins import Origins

_RESHAPING = {"view", "reshape", "unsqueeze", "squeeze", "flatten", "getitem", "contiguous", "to", "type_as", "float"}
_LONGEST = 40


def _is_vector(x: Tensor) -> bool:
    return x.is_floating_point() and x.layout == torch.strided and sum(size != 1 for size in x.shape) <= 1


def _as_tuple(index: Any) -> tuple[Any, ...]:
    indices = index if isinstance(index, tuple) else (index,)
    return tuple(0 if isinstance(each, Tensor) else each for each in indices)


def formula_of(name: str, function: Callable[..., Any], args: Any, kwargs: Any, origins: Origins) -> Formula | None:
    """The formula of this op's result. Call it before the op, which may work in place."""
    if not args or not isinstance(args[0], Tensor) or (first := origins.of(args[0]).formula) is None:
        return None
    name = constants.UNPLANNED.get(function, name.strip("_"))
    if name == "getitem" and not all(i is None or i is ... or i == slice(None) for i in _as_tuple(args[1])):
        return None
    if name in _RESHAPING or (name in constants.UNARY and not kwargs):
        return first if name in _RESHAPING else (*first, name)
    if name not in constants.BINARY or len(args) != 2 or kwargs or len(first) > _LONGEST:
        return None
    if isinstance(args[1], Tensor):
        second = origins.of(args[1]).formula
        return second and (*first, *second, name)
    # An epsilon or an exponent stays as it is, but a Python factor may follow a schedule or a size.
    return (*first, float(args[1]), name) if name in ("add", "pow") and isinstance(args[1], int | float) else None


def affine_of(name: str, function: Callable[..., Any], args: Any, kwargs: Any, origins: Origins) -> TracedAffine | None:
    """The op as a scale or a shift of an activation, if it is one. Call it before the op too."""
    op = name if name in ("add", "mul") else constants.UNPLANNED.get(function)
    if op is None or kwargs or len(args) != 2 or not all(isinstance(each, Tensor) for each in args):
        return None
    is_first = origins.of(args[0]).weight is not None and op in ("add", "mul")
    x, constant = reversed(args) if is_first else args
    formula = origins.of(constant).formula
    if formula is None or origins.of(x).weight is not None or not _is_vector(constant) or constant.is_meta:
        return None
    axis = next((axis for axis in range(-constant.dim(), 0) if constant.shape[axis] != 1), None)
    if constant.dim() > x.dim() or (axis is not None and constant.shape[axis] != x.shape[axis]):
        return None
    try:
        value = constants.evaluate(formula, origins.root)
    except RuntimeError:  # Its parts are no vectors of one length.
        return None
    matches = value.numel() == constant.numel() and torch.allclose(value, constant.flatten().float(), rtol=0.02)
    return TracedAffine((op, formula), axis) if matches else None
