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

from qat.config.runtimes import Kernels
from qat.engine.ops.weighted import LayerCall
from qat.engine.planning.plan import Layer
from qat.engine.simulation.weighted import Operands

_CONVOLUTIONS = {1: F.conv1d, 2: F.conv2d}


#: A convolution over patches of at least this many pixels that do not overlap is a transformer's patch embedding.
_PATCH_PIXELS = 64


@dataclass(frozen=True)
class Rewrite:
    """A convolution with a stride of 1, whose output channels are then spread over `strides` neighbouring pixels.

    That is a transposed convolution (Shi et al. 2016, arXiv:1609.07009). Each list has an entry per spatial axis.
    """

    strides: list[int]
    kernel: list[int]
    #: What is cut from both ends of the result.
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
            return None if rows is None else rows.repeat_interleave(math.prod(self.strides))

        rows: Any = {name: repeated(getattr(operands, name)) for name in ("bias", "scale", "bias_scale")}
        return operands._replace(weight=weight.flatten(1) if self.as_product else weight, **rows)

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


def rewrite_of(call: LayerCall, layer: Layer, is_rounded: bool, kernels: Kernels) -> Rewrite | None:
    """For an int8 layer. `is_rounded`: whether its result goes into a quantizer."""
    kernel, name = list(call.weight.shape[2:]), call.arguments.op.name
    if call.groups > 1 or call.input.dim() != call.weight.dim() or len(kernel) not in _CONVOLUTIONS:
        return None

    def setting(key: str, default: int, position: int) -> list[Any]:
        arguments = call.arguments
        value = arguments.args[position] if position < len(arguments.args) else arguments.kwargs.get(key, default)
        values = list(value) if isinstance(value, tuple | list) else [value]
        return values * (len(kernel) // len(values))

    strides, paddings = setting("stride", 1, 3), setting("padding", 0, 4)
    if name in ("conv1d", "conv2d"):
        is_tiled = kernel == strides and set(paddings) <= {0, "same", "valid"} and set(setting("dilation", 1, 5)) == {1}
        lacks_kernel = max(kernel) == 1 and not is_rounded and "convolution" not in kernels.write_floats
        # OpenVINO runs a patch embedding in float, and with a free batch size gives all its channels one bias.
        is_embedding = math.prod(kernel) >= _PATCH_PIXELS and not kernels.rounds_outputs and not layer.spec.group_size
        return Rewrite([1] * len(kernel), kernel, [], True) if is_tiled and (lacks_kernel or is_embedding) else None
    if not name.startswith("conv_transpose") or set(setting("dilation", 1, 7)) != {1}:
        return None
    reaches = [k + more - p for k, more, p in zip(kernel, setting("output_padding", 0, 5), paddings, strict=True)]
    taps = [math.ceil(max(k, reach) / s) for k, reach, s in zip(kernel, reaches, strides, strict=True)]
    crops = [(p, n * s - reach) for p, n, s, reach in zip(paddings, taps, strides, reaches, strict=True)]
    return Rewrite(strides, taps, crops, as_product=not is_rounded) if is_rounded or set(taps) == {1} else None
