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


def _noise(activation: Channels, tried: Tensor) -> Tensor:
    """For each row of factors: expected noise over signal at the readers' outputs, with independent rounding errors."""
    steps = ((activation.high / tried).amax(1) - (activation.low / tried).amin(1)) / activation.steps
    rounding = (steps[:, None] * tried) ** 2 / 12
    if not activation.readers:
        return torch.stack([_relative(each, activation.variance) for each in rounding])
    total = tried.new_zeros(len(tried))
    for weight, peak, per_channel in activation.readers:
        # (convolution groups, outputs of a group, inputs of a group, taps)
        groups, inputs, taps = tried.shape[1] // weight.shape[1], weight.shape[1], weight[0, 0].numel()
        weight = weight.detach().float().reshape(groups, -1, inputs, taps)
        power, sizes, variance = weight.square().sum(3), weight.abs().amax(3), activation.variance.view(groups, -1, 1)
        signal, from_inputs = (power @ variance)[..., 0], power @ rounding.view(-1, groups, inputs).permute(1, 2, 0)
        for index, e in enumerate(tried.view(-1, groups, 1, inputs)):
            peaks = (sizes * e).amax(2)
            weight_rounding = ((peaks if per_channel else peaks.max()) / peak) ** 2 / 12 * taps
            total[index] += _relative(from_inputs[..., index] + weight_rounding * (variance.mT / e**2).sum(2), signal)
    return total


def best_factors(activations: Sequence[Channels]) -> Tensor | None:
    """The factors for activations that must share them, or None if those gain too little."""
    tried = [torch.ones_like(activations[0].high)]
    for weight in _NEGATIVE_WEIGHTS:
        widths = torch.stack([torch.maximum(each.high, -weight * each.low) for each in activations])
        shares = (widths / widths.amax(dim=1, keepdim=True).clamp(min=1e-30)).amax(dim=0)
        tried += [(shares**strength).clamp(min=SMALLEST_FACTOR ** max(strength, 0.5)) for strength in _STRENGTHS]
    noise = torch.stack([_noise(each, torch.stack(tried)) for each in activations]).sum(0)
    return tried[int(noise.argmin())] if noise[0] - noise.min() > WORTH_SAVING else None
