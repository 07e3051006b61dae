"""Equalization: per-channel factors that let small channels use more of a per-tensor grid.

An activation is quantized as `x / e`, and a layer that reads it has its weight quantized as `W * e`. So the float
function is the same whatever `e` is, and the choice only moves rounding noise between activations and weights.

This is the rescaling of SmoothQuant (Xiao et al. 2022, arXiv:2211.10438) and of cross-layer equalization (Nagel et al.
2019, arXiv:1906.04721). Both compute the factors by a formula that includes the weights' ranges, and rewrite the
weights. We derive several candidates from the activations' ranges, keep the one with the least expected noise, and
leave the model's weights as they are.

Factors cannot tame a channel that is hundreds of times larger than the rest, as some are at a decoder's first token:
its column would then set the weights' range. Such a channel bypasses the grid and is multiplied in float, as in
LLM.int8() (Dettmers et al. 2022, arXiv:2208.07339).
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qat.numerics.activations import BYPASSING

#: A channel that was small in calibration may grow later. With a tiny factor, it would then dominate the range.
SMALLEST_FACTOR = 1 / 64
#: Factors can cost a multiplication at run time. They must lower the noise-to-signal power ratio by this much.
WORTH_SAVING = 5e-4
#: How far to go from no factors (0) towards equal ranges (1).
_STRENGTHS = (0.25, 0.5, 0.75, 1.0)
#: All channels share a zero point. The more their negative ends count, the more of the grid positive values get.
_NEGATIVE_WEIGHTS = (1, 3, 8)
#: In standard deviations. The largest of a million normal values is at 5.
_RARE_PEAK = 7
#: At most this many channels, and one in 32, are outliers. Each is this many times larger than the largest of the rest.
_MOST_OUTLIERS, _OUTLIER_RATIO = 16, 3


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
    on_weights = torch.where(tried < BYPASSING, tried, 0)
    rounding = (scales[:, None] * on_weights) ** 2 / 12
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
        for index, (e, on_weight) in enumerate(torch.stack((tried, on_weights), 1).view(-1, 2, groups, 1, inputs)):
            peaks = (absmax * on_weight).amax(2)
            weight_rounding = ((peaks if per_channel else peaks.max()) / peak) ** 2 / 12 * taps
            total[index] += _relative(from_inputs[..., index] + weight_rounding * (variance.mT / e**2).sum(2), signal)
    return total


def fires_rarely(activation: Channels) -> bool:
    """Whether it feeds linear layers, and a typical channel's peak lies far out, as in a transformer's MLP.

    Such peaks carry the meaning, and other text sets off other channels. So its range is not clipped, its channels
    are not all stretched to the grid's ends, and in a dynamic layer each token gets its own range.
    """
    crests = torch.maximum(activation.high, -activation.low) / activation.variance.sqrt()
    is_linear = bool(activation.readers) and all(reader.weight.dim() == 2 for reader in activation.readers)
    return is_linear and bool(crests.nanmedian() > _RARE_PEAK)


def _best(activations: Sequence[Channels], bypassing: Tensor) -> tuple[Tensor, float]:
    """The factors that are worth their cost, with these channels bypassing the grid, and their noise."""
    tried = [torch.ones_like(activations[0].high)]
    strengths = _STRENGTHS[:2] if any(map(fires_rarely, activations)) else _STRENGTHS
    for weight in _NEGATIVE_WEIGHTS:
        widths = torch.stack([torch.maximum(each.high, -weight * each.low) for each in activations]) * ~bypassing
        shares = widths / widths.amax(dim=1, keepdim=True).clamp(min=1e-30)
        # A channel may be small in one tensor and large in another, such as its mean.
        for merged in (shares.amax(0), shares.amin(0))[: len(activations)]:
            merged = merged / merged.max().clamp(min=1e-30)
            tried += [(merged**strength).clamp(min=SMALLEST_FACTOR ** max(strength, 0.5)) for strength in strengths]
        if all(each.low.min() == 0 for each in activations):
            break
    stacked = torch.stack(tried).masked_fill(bypassing, BYPASSING)
    noise = torch.stack([_noise(each, stacked) for each in activations]).sum(0)
    best = int(noise.argmin()) if bypassing.any() or noise[0] - noise.min() > WORTH_SAVING else 0
    return stacked[best], float(noise[best])


def _outliers(activations: Sequence[Channels]) -> Tensor:
    peaks = torch.stack([torch.maximum(each.high, -each.low) for each in activations]).amax(0)
    largest_of_rest = peaks.topk(min(_MOST_OUTLIERS, len(peaks) // 32) + 1).values[-1]
    return (peaks > _OUTLIER_RATIO * largest_of_rest) & (largest_of_rest > 0)


def best_factors(activations: Sequence[Channels], may_bypass: bool) -> Tensor:
    """The factors for activations that must share them. They are all 1 if others gain too little."""
    outliers = _outliers(activations)
    if not (may_bypass and outliers.any()):
        return _best(activations, torch.zeros_like(outliers))[0]
    # The signal of one huge token would hide how much noise all the others get.
    usual = [each._replace(variance=each.variance.clamp(max=each.variance[~outliers].max())) for each in activations]
    (plain, noise), (bypassed, less) = _best(usual, torch.zeros_like(outliers)), _best(usual, outliers)
    return bypassed if noise - less > WORTH_SAVING else plain
