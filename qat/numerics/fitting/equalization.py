"""Equalization: per-channel factors that let small channels use more of a per-tensor grid.

An activation is quantized as `x / e`, and a layer that reads it has its weight quantized as `W * e`. So the float
function is the same whatever `e` is, and the choice only moves rounding noise between activations and weights.

This is the rescaling of SmoothQuant (Xiao et al. 2022, arXiv:2211.10438) and of cross-layer equalization (Nagel et al.
2019, arXiv:1906.04721). Both compute the factors by a formula that includes the weights' ranges, and rewrite the
weights. We derive several candidates from the activations' ranges, keep the one with the least expected noise, and
leave the model's weights as they are.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

#: A channel that was small in calibration may grow later. With a tiny factor, it would then dominate the range.
SMALLEST_FACTOR = 1 / 64
#: Factors can cost a multiplication at run time. They must lower the noise-to-signal power ratio by this much.
WORTH_SAVING = 5e-4
#: How far to go from no factors (0) towards equal ranges (1).
_STRENGTHS = (0.25, 0.5, 0.75, 1.0)
#: All channels share a zero point. The more their negative ends count, the more of the grid positive values get.
_NEGATIVE_WEIGHTS = (1, 3, 8)


class Reader(NamedTuple):
    """The weight of a layer that reads the activation."""

    #: Output channels first.
    weight: Tensor
    #: The largest integer of the weight's grid.
    peak: int
    per_channel: bool


class Channels(NamedTuple):
    """The statistics of one activation, each of shape (channels,), and the layers that read it."""

    low: Tensor
    high: Tensor
    variance: Tensor
    #: The number of intervals on its grid.
    intervals: int
    readers: Sequence[Reader]


def _relative(noise: Tensor, signal: Tensor) -> Tensor:
    """The mean of noise / (noise + signal) over the channels. A channel with no signal counts as 0."""
    alive = signal > 1e-8 * signal.max()
    return torch.where(alive, noise / (noise + signal), 0).mean()


def _noise(activation: Channels, tried: Tensor) -> Tensor:
    """The expected relative noise at the readers' outputs, for each row of `tried` (candidates, channels).

    Rounding errors are taken to be independent, with a variance of scale² / 12.
    """
    scales = ((activation.high / tried).amax(1) - (activation.low / tried).amin(1)) / activation.intervals
    rounding = (scales[:, None] * tried) ** 2 / 12
    if not activation.readers:
        return torch.stack([_relative(each, activation.variance) for each in rounding])
    total = tried.new_zeros(len(tried))
    for weight, peak, per_channel in activation.readers:
        # (convolution groups, outputs of a group, inputs of a group, taps)
        inputs, taps = weight.shape[1], weight[0, 0].numel()
        groups = tried.shape[1] // inputs
        weight = weight.detach().float().reshape(groups, -1, inputs, taps)
        power = weight.square().sum(3)
        absmax = weight.abs().amax(3)
        variance = activation.variance.view(groups, -1, 1)
        signal = (power @ variance)[..., 0]
        from_inputs = power @ rounding.view(-1, groups, inputs).permute(1, 2, 0)
        for index, e in enumerate(tried.view(-1, groups, 1, inputs)):
            peaks = (absmax * e).amax(2)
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
