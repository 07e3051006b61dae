"""The one definition of scale, zero point and rounding, which training and export share.

A grid is a scale, a zero point and an integer range: the affine scheme of Jacob et al. 2018 (arXiv:1712.05877). Here
the integers are counted from the zero point, so fake quantization is

    clamp(round(x / scale), lowest, highest) * scale

and the zero point of the unsigned integers in a file is `-lowest`.
"""

import torch
from torch import Tensor

#: An activation's grid is a tensor of these seven numbers. FLOOR and CEILING are the bounds of a fused ReLU or ReLU6.
#: Observers ignore what lies beyond USEFUL_LOW and USEFUL_HIGH, since it makes no difference to the next op.
SCALE, LOWEST, HIGHEST, FLOOR, CEILING, USEFUL_LOW, USEFUL_HIGH = range(7)

#: The product of two scales is a bias's scale, and must still be a normal fp32 number.
MIN_SCALE = 1e-18
#: The scale of a range that has seen no data: a power of two so small that rounding to it changes nothing.
PASS_THROUGH_SCALE = 2.0**-70
#: Half of the int32 range, which leaves the other half to the sum that the bias is added to.
BIAS_PEAK = 2.0**30


def affine_grid(low: Tensor, high: Tensor, intervals: Tensor | float) -> tuple[Tensor, Tensor, Tensor]:
    """(scale, lowest, highest) of an asymmetric grid that spans [low, high] and represents 0 exactly.

    It has `intervals + 1` levels, so `intervals` is 255 for uint8.
    """
    low, high = low.clamp(max=0), high.clamp(min=0)
    scale = ((high - low) / intervals).clamp(min=MIN_SCALE)
    lowest = torch.round(low / scale)
    return scale, lowest, lowest + intervals


def symmetric_scale(peak: Tensor, intervals: Tensor | float, smallest: float) -> Tensor:
    """The scale that divides ±`peak`, the absmax, into this many intervals. It is at least `smallest`."""
    return (peak / (intervals / 2)).clamp(min=smallest)


def unbounded_integers(x: Tensor, scale: Tensor | float) -> Tensor:
    return torch.round(x / scale)


def to_integers(x: Tensor, scale: Tensor | float, lowest: Tensor | float, highest: Tensor | float) -> Tensor:
    """Divides, rounds half to even and saturates, as ONNX QuantizeLinear does. The result is fp32."""
    return unbounded_integers(x, scale).clamp(lowest, highest)  # type: ignore[arg-type]
