"""The scales and grids of weights and biases, which are symmetric.

A weight here has its output channels in dimension 0, and a row is one output channel. A peak is an absmax.
"""

import torch
from torch import Tensor

from qat.config.qconfig import Weights
from qat.numerics.grid import BIAS_PEAK, MIN_SCALE, symmetric_scale, to_integers


def per_row(values: Tensor, weight: Tensor) -> Tensor:
    """One value per output channel, shaped to broadcast over `weight`."""
    return values.reshape(-1, *[1] * (weight.dim() - 1))


def per_input(values: Tensor, weight: Tensor) -> Tensor:
    """One value per input channel, shaped to broadcast over `weight`, which may be a grouped convolution's."""
    grouped = values.view(-1, weight.shape[1])
    groups, outputs = grouped.shape[0], weight.shape[0]
    rows = grouped if groups in (1, outputs) else grouped.repeat_interleave(outputs // groups, dim=0)
    return rows.view(*rows.shape, *[1] * (weight.dim() - 2))


def as_rows(x: Tensor, weight: Tensor) -> Tensor:
    """`x`, which broadcasts over a dense `weight`, with a row per output channel in the weight's memory order."""
    if x.dim() == 2:
        return x
    if weight.shape[1] > 1 and x.shape[2:] != weight.shape[2:]:
        x = x.expand(-1, *weight.shape[1:])
    return (x if weight.is_contiguous() else x.movedim(1, -1)).flatten(1)


def channel_peaks(weight: Tensor) -> Tensor:
    """The absmax of each output channel, in fp32."""
    return weight.detach().abs().amax(dim=tuple(range(1, weight.dim()))).float()


def weight_scale(peaks: Tensor, spec: Weights, blocks: int, bias: Tensor | None, input_scale: Tensor | None) -> Tensor:
    """The scale of each output channel, `absmax / spec.reach`, raised where the int32 bias would overflow.

    Without `spec.per_channel`, each of the `blocks` equal blocks of rows shares its largest scale.
    """
    scale = symmetric_scale(peaks, 2 * spec.reach, MIN_SCALE)
    if bias is not None and input_scale is not None:
        scale = torch.maximum(scale, bias.detach().float().abs() / (input_scale * BIAS_PEAK))
    return scale if spec.per_channel else scale.view(blocks, -1).amax(1).repeat_interleave(scale.shape[0] // blocks)


def group_multiples(weight: Tensor, scale: Tensor, spec: Weights) -> Tensor:
    """Each group's scale as a whole multiple of its row's scale. The shape is (output channels, groups)."""
    assert spec.group_size is not None
    peaks = weight.detach().float().abs().reshape(*weight.shape[:2], -1).amax(2)
    peaks = torch.nn.functional.max_pool1d(peaks, spec.group_size, ceil_mode=True)
    # Without the margin, float error could round an exact multiple up to the next one.
    return (peaks / (scale[:, None] * spec.integer_range[1]) - 1e-3).ceil().clamp(1, spec.multiples)


def per_group(values: Tensor, weight: Tensor, spec: Weights) -> Tensor:
    """One value per output channel and group of inputs, shaped to broadcast over `weight`."""
    assert spec.group_size is not None
    per_input_channel = values.repeat_interleave(spec.group_size, dim=1)[:, : weight.shape[1]]
    return per_input_channel.reshape(*weight.shape[:2], *[1] * (weight.dim() - 2))


def entry_scales(weight: Tensor, scale: Tensor, spec: Weights, multiples: Tensor | None = None) -> Tensor:
    """The scale of each entry of the weight, shaped to broadcast over it. By default no group is clipped."""
    if spec.group_size is None:
        return per_row(scale, weight)
    multiples = group_multiples(weight, scale, spec) if multiples is None else multiples
    return per_group(multiples * scale[:, None], weight, spec)


def is_unclipped(exact: Tensor, rounded: Tensor, scales: Tensor) -> Tensor:
    return (rounded - exact).abs() <= scales.abs() * 0.501


def bias_integers(bias: Tensor, bias_scale: Tensor) -> Tensor:
    return to_integers(bias.detach().float(), bias_scale, -BIAS_PEAK, BIAS_PEAK)


def rounded_bias(bias: Tensor, bias_scale: Tensor) -> Tensor:
    """The bias on the int32 grid of `bias_scale = input scale * weight scale`.

    An infinite scale means that the input's range has seen no data, and leaves the bias as it is.
    """
    rounded = (bias_integers(bias, bias_scale) * bias_scale).to(bias.dtype)
    return torch.where(bias_scale.isinf(), bias.detach(), rounded)


def to_float16(weight: Tensor) -> Tensor:
    largest = torch.finfo(torch.float16).max
    return weight.detach().float().clamp(-largest, largest).half()
