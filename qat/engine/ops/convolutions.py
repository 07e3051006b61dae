"""How a convolution's kernel lies over the pixels, which decides whether it can be written as another layer."""

import math
from typing import Any, Literal, NamedTuple

from qat.engine.ops.weighted import LayerCall

#: `patches`: each input pixel is read once. `tiles`: a transposed convolution that writes each output pixel once.
#: `overlaps`: any other transposed one. Each is 1-d or 2-d, with one group and no dilation.
Coverage = Literal["patches", "tiles", "overlaps"]


class Layout(NamedTuple):
    """The same op as a convolution whose output channels are then spread over `strides` neighbouring pixels.

    For a transposed convolution, see Shi et al. 2016, arXiv:1609.07009. Each list has an entry per spatial axis.
    """

    coverage: Coverage
    strides: list[int]
    kernel: list[int]
    #: What is cut from both ends of the result.
    crops: list[tuple[int, int]]


def layout_of(call: LayerCall) -> Layout | None:
    kernel, name = list(call.weight.shape[2:]), call.arguments.op.name
    is_known = name in ("conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d")
    if not is_known or call.groups > 1 or call.input.dim() != call.weight.dim():
        return None

    def setting(key: str, default: int, position: int) -> list[Any]:
        arguments = call.arguments
        value = arguments.args[position] if position < len(arguments.args) else arguments.kwargs.get(key, default)
        values = list(value) if isinstance(value, tuple | list) else [value]
        return values * (len(kernel) // len(values))

    strides, paddings = setting("stride", 1, 3), setting("padding", 0, 4)
    if name in ("conv1d", "conv2d"):
        is_tiled = kernel == strides and set(paddings) <= {0, "same", "valid"} and set(setting("dilation", 1, 5)) == {1}
        return Layout("patches", [1] * len(kernel), kernel, []) if is_tiled else None
    if set(setting("dilation", 1, 7)) != {1}:
        return None
    reaches = [k + more - p for k, more, p in zip(kernel, setting("output_padding", 0, 5), paddings, strict=True)]
    taps = [math.ceil(max(k, reach) / s) for k, reach, s in zip(kernel, reaches, strides, strict=True)]
    crops = [(p, n * s - reach) for p, n, s, reach in zip(paddings, taps, strides, reaches, strict=True)]
    return Layout("tiles" if set(taps) == {1} else "overlaps", strides, taps, crops)
