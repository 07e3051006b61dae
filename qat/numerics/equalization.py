"""Per-channel factors that let small channels use more of a per-tensor grid.

An activation is quantized as `x / e`, and a layer that reads it has its weight quantized as `W * e`. So the float
function is the same whatever `e` is, and the choice only moves rounding noise between activations and weights.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

#: A channel that was quiet in calibration may wake up later, and must not then take over the range.
SMALLEST_FACTOR = 1 / 64
#: Factors can cost a multiplication at run time. They are kept if they save this much noise power, by signal power.
WORTH_SAVING = 5e-4
#: How far to go from no factors (0) towards equal ranges (1).
_STRENGTHS = (0.25, 0.5, 0.75, 1.0)
#: All channels share a zero point. The more their negative ends count, the more of the grid positive values get.
_NEGATIVE_WEIGHTS = (1, 3, 8)


class Reader(NamedTuple):
    #: Output channels first.
    weight: Tensor
    #: The largest integer of the weight's grid.
    peak: int
    per_channel: bool


class Channels(NamedTuple):
    """One quantized activation, channel by channel, and the layers that read it."""

    low: Tensor
    high: Tensor
    variance: Tensor
    steps: int
    readers: Sequence[Reader]


def _relative(noise: Tensor, signal: Tensor) -> Tensor:
    """The mean over the channels that carry anything."""
    alive = signal > 1e-8 * signal.max()
    return torch.where(alive, noise / (noise + signal), 0).mean()


def _noise(activation: Channels, factors: Tensor) -> Tensor:
    """Expected noise over signal at the outputs of the readers, if rounding errors are uniform and independent."""
    step = ((activation.high / factors).max() - (activation.low / factors).min()) / activation.steps
    rounding, total = (step * factors) ** 2 / 12, factors.new_zeros(())
    for weight, peak, per_channel in activation.readers:
        # (convolution groups, outputs of a group, inputs of a group, taps)
        weight = (
            weight.detach().float().reshape(len(factors) // weight.shape[1], -1, weight.shape[1], weight[0, 0].numel())
        )
        e, noise, signal = (each.view(len(weight), 1, -1) for each in (factors, rounding, activation.variance))
        power, peaks = weight.square().sum(3), (weight.abs().amax(3) * e).amax(2)
        weight_rounding = ((peaks if per_channel else peaks.max()) / peak) ** 2 / 12 * weight.shape[3]
        total += _relative((power * noise).sum(2) + weight_rounding * (signal / e**2).sum(2), (power * signal).sum(2))
    return total if activation.readers else _relative(rounding, activation.variance)


def best_factors(activations: Sequence[Channels]) -> Tensor | None:
    """The factors for activations that must share them, or None if those gain too little."""
    tried = [torch.ones_like(activations[0].high)]
    for weight in _NEGATIVE_WEIGHTS:
        widths = torch.stack([torch.maximum(each.high, -weight * each.low) for each in activations])
        shares = (widths / widths.amax(dim=1, keepdim=True).clamp(min=1e-30)).amax(dim=0)
        tried += [(shares**strength).clamp(min=SMALLEST_FACTOR ** max(strength, 0.5)) for strength in _STRENGTHS]
    noise = torch.stack([sum((_noise(each, e) for each in activations), shares.new_zeros(())) for e in tried])
    return tried[int(noise.argmin())] if noise[0] - noise.min() > WORTH_SAVING else None
