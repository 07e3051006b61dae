"""SiLU, Hardswish and Hardsigmoid as the int8 ops that XNNPACK has kernels for.

    silu(x)      = x * sigmoid(x)
    hardswish(x) = x * clamp(x / 6 + 0.5, 0, 1)

The second factor is the gate. It is constant outside a small range, so its input and its output get fixed grids.
Equalization survives this form, as `silu(x) / e = (x / e) * gate(x)`: only the gate's input is multiplied by `e`.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

#: A factor is a multiple of 1 / FACTOR_LEVELS, so that the multiplication by `e` is exact in int8.
FACTOR_LEVELS = 255
#: From 0 to 1, in the steps of 1/256 that int8 kernels write.
GATE_RANGE = (0.0, 255 / 256)


class Gate(NamedTuple):
    """`function(x * slope)`, whose argument matters only within `input_range`."""

    slope: float
    input_range: tuple[float, float]
    function: Callable[[Tensor], Tensor]
    #: Whether the op is `x * gate`, and not the gate alone.
    multiplies: bool = True


_HARD = Gate(1 / 6, (-0.5, 127 / 256), lambda x: (x + 0.5).clamp(0.0, 1.0))
GATED_OPS = {
    "silu": Gate(1.0, (-8.0, 127 / 16), torch.sigmoid),
    "hardswish": _HARD,
    "hardsigmoid": _HARD._replace(multiplies=False),
}


def gated(
    op: str,
    x: Tensor,
    is_equalized: bool,
    round_input: Callable[[Tensor], Tensor],
    round_gate: Callable[[Tensor], Tensor],
) -> Tensor:
    """The op, with its gate rounded unless that is the result. So is the gate's input, if it takes a multiplication."""
    gate = GATED_OPS[op]
    if gate.slope != 1:
        values = gate.function(round_input(x * gate.slope))
    else:
        values = gate.function(round_input(x) if is_equalized else x)
    return x * round_gate(values) if gate.multiplies else values


def on_factor_grid(factors: Tensor) -> Tensor:
    return (factors * FACTOR_LEVELS).ceil() / FACTOR_LEVELS
