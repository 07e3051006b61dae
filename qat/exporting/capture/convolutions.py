"""Writes the convolutions that runtimes have no int8 kernel for as layers that they have one for.

The integers and the scales stay the same, and so does the result.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from qat.config.runtimes import Kind
from qat.engine.ops.convolutions import layout_of
from qat.engine.ops.weighted import LayerCall
from qat.engine.planning.plan import Layer
from qat.engine.simulation.weighted import Operands

_CONVOLUTIONS = {1: F.conv1d, 2: F.conv2d}


@dataclass(frozen=True)
class Rewrite:
    """The first three fields are those of the convolution's `Layout`."""

    strides: list[int]
    kernel: list[int]
    crops: list[tuple[int, int]]
    #: Whether it runs as a linear layer, which can write floats. It then reads patches of the kernel's size.
    as_product: bool

    def operands(self, operands: Operands) -> Operands:
        weight, rank = operands.weight, len(self.strides)
        missing = (s * k - n for s, k, n in zip(self.strides, self.kernel, weight.shape[2:], strict=True))
        weight = F.pad(weight, [end for count in reversed(list(missing)) for end in (0, count)])
        weight = weight.reshape(*weight.shape[:2], *_interleaved(self.kernel, self.strides))
        taps, phases = range(2, 2 + 2 * rank, 2), range(3, 2 + 2 * rank, 2)
        weight = (weight if self.as_product else weight.flip(*taps)).permute(0, *phases, 1, *taps).flatten(0, rank)

        def repeated(rows: Tensor | None) -> Tensor | None:
            return None if rows is None else rows.repeat_interleave(math.prod(self.strides), dim=0)

        rows: Any = {name: repeated(getattr(operands, name)) for name in ("bias", "scale", "bias_scale", "multiples")}
        factors = operands.factors
        if factors is not None and self.as_product:
            factors = factors._replace(values=factors.values.repeat_interleave(math.prod(self.kernel)))
        return operands._replace(weight=weight.flatten(1) if self.as_product else weight, factors=factors, **rows)

    def multiply(self, x: Tensor, linear: Callable[[Tensor], Tensor]) -> Tensor:
        """The convolution, from a linear layer that gets a row for each patch."""
        rank, counts = len(self.kernel), [size // k for size, k in zip(x.shape[2:], self.kernel, strict=True)]
        batch, channels = x.shape[:2]
        if max(self.kernel) == 1:
            x = x.movedim(1, -1)
        else:
            for axis, (count, k) in enumerate(zip(counts, self.kernel, strict=True), 2):
                x = x if statically_known_true(x.shape[axis] == count * k) else x.narrow(axis, 0, count * k)
            x = x.reshape(batch, channels, *_interleaved(counts, self.kernel))
            x = x.permute(0, *range(2, 2 + 2 * rank, 2), 1, *range(3, 2 + 2 * rank, 2))
        y = linear(x.reshape(-1, channels * math.prod(self.kernel)))
        return y.reshape(batch, *counts, y.shape[1]).movedim(-1, 1)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _CONVOLUTIONS[len(self.kernel)](x, weight, bias, padding=[size - 1 for size in self.kernel])

    def spread(self, y: Tensor, x: Tensor, channels: int) -> Tensor:
        """`y` is the convolution's result on `x`. Sizes come from `x`, so that only one op reads `y`."""
        rank = len(self.strides)
        if max(self.strides) > 1:
            sizes = [size + kernel - 1 for size, kernel in zip(x.shape[2:], self.kernel, strict=True)]
            y = y.reshape(x.shape[0], channels, *self.strides, *sizes)
            y = y.permute(0, 1, *_interleaved(range(2 + rank, 2 + 2 * rank), range(2, 2 + rank)))
            y = y.reshape(x.shape[0], channels, *(size * s for size, s in zip(sizes, self.strides, strict=True)))
        for axis, (start, end) in enumerate(self.crops, 2):
            y = y[(slice(None),) * axis + (slice(start, -end or None),)] if start or end else y
        return y


def _interleaved(first: Any, second: Any) -> list[int]:
    return [each for pair in zip(first, second, strict=True) for each in pair]


def rewrite_of(call: LayerCall, layer: Layer, written_as: Kind | None) -> Rewrite | None:
    """`written_as` is the plan's choice. It holds only if this call has the settings that tracing saw."""
    if written_as is None or (layout := layout_of(call)) is None or layout.coverage != layer.coverage:
        return None
    return Rewrite(layout.strides, layout.kernel, layout.crops, as_product=written_as == "product")
