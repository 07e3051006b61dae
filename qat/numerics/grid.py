"""The one definition of scale and zero point, for training and export."""

import torch
from torch import Tensor

#: Columns of a grid row. The integers count from the zero point, so `value = integer * SCALE`.
#: Then come the bounds of a fused ReLU or ReLU6, and those past which values are not worth observing.
SCALE, LOWEST, HIGHEST, FLOOR, CEILING, USEFUL_LOW, USEFUL_HIGH = range(7)

#: The product of two scales is a bias's scale, and must still be a normal fp32 number.
MIN_SCALE = 1e-18
#: A power of two so fine that rounding to it changes nothing: the grid of a range not yet seen.
PASS_THROUGH_SCALE = 2.0**-70
#: Half of the int32 range, which leaves the other half to the sum that the bias is added to.
BIAS_PEAK = 2.0**30


def affine_grid(low: Tensor, high: Tensor, steps: Tensor | float) -> tuple[Tensor, Tensor, Tensor]:
    """(scale, lowest, highest) of `steps + 1` integers that span [low, high] and hold 0 exactly."""
    low, high = low.clamp(max=0), high.clamp(min=0)
    scale = ((high - low) / steps).clamp(min=MIN_SCALE)
    lowest = torch.round(low / scale)
    return scale, lowest, lowest + steps


def symmetric_scale(peak: Tensor, steps: Tensor | float, smallest: float) -> Tensor:
    return (peak / (steps / 2)).clamp(min=smallest)


def unbounded_integers(x: Tensor, scale: Tensor | float) -> Tensor:
    return torch.round(x / scale)


def to_integers(x: Tensor, scale: Tensor | float, lowest: Tensor | float, highest: Tensor | float) -> Tensor:
    """Divides, rounds half to even and saturates, as ONNX QuantizeLinear does. The result is fp32."""
    return unbounded_integers(x, scale).clamp(lowest, highest)  # type: ignore[arg-type]
