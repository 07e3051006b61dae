"""Symmetric fake quantization of weights and biases.

A weight here has its output channels in dimension 0, and a row is one output channel. A peak is an absmax.
"""

import torch
from torch import Tensor

from qat.config.qconfig import Weights
from qat.numerics.fast import masks
from qat.numerics.fast.compiled import Kernel, flat, in_memory_order, shaped
from qat.numerics.grid import BIAS_PEAK, MIN_SCALE, symmetric_scale, to_integers
from qat.numerics.straight_through import straight_through


def per_row(values: Tensor, weight: Tensor) -> Tensor:
    """One value per output channel, shaped to broadcast over `weight`."""
    return values.reshape(-1, *[1] * (weight.dim() - 1))


def per_input(values: Tensor, weight: Tensor) -> Tensor:
    """One value per input channel, shaped to broadcast over `weight`, which may be a grouped convolution's."""
    grouped = values.view(-1, weight.shape[1])
    rows = grouped if len(grouped) == 1 else grouped.repeat_interleave(len(weight) // len(grouped), dim=0)
    return rows.view(*rows.shape, *[1] * (weight.dim() - 2))


def as_rows(weight: Tensor) -> Tensor:
    """A row per output channel, in the order of memory."""
    ordered = in_memory_order(weight)
    return (weight if ordered is None else ordered).reshape(weight.shape[0], -1).detach()


def _row_peaks(rows: Tensor) -> Tensor:
    return rows.abs().amax(dim=1).float()


def _round_rows(rows: Tensor, scale: Tensor, lowest: Tensor, highest: Tensor) -> Tensor:
    scale = scale[:, None]
    return (to_integers(rows.float(), scale, lowest, highest) * scale).to(rows.dtype)


def _is_unclipped(exact: Tensor, rounded: Tensor, scales: Tensor) -> Tensor:
    return (rounded.float() - exact.float()).abs() <= scales * 0.501


def _round_and_mask_rows(rows: Tensor, scale: Tensor, lowest: Tensor, highest: Tensor) -> tuple[Tensor, Tensor]:
    rounded = _round_rows(rows.float(), scale, lowest, highest)
    return rounded.to(rows.dtype), torch.where(_is_unclipped(rows, rounded, scale[:, None]), 1.0, 0.0).to(torch.uint8)


_round_and_mask = Kernel(_round_and_mask_rows)
_peaks = Kernel(_row_peaks)
_round = Kernel(_round_rows)


def channel_peaks(weight: Tensor) -> Tensor:
    """The absmax of each output channel, in fp32."""
    return _peaks(as_rows(weight))


def weight_scale(peaks: Tensor, spec: Weights, blocks: int, bias: Tensor | None, input_scale: Tensor | None) -> Tensor:
    """The scale of each output channel, `absmax / highest integer`, raised where the int32 bias would overflow.

    Without `spec.per_channel`, each of the `blocks` equal blocks of rows shares its largest scale.
    """
    lowest, highest = spec.integer_range
    scale = symmetric_scale(peaks, (highest - lowest) * spec.multiples, MIN_SCALE)
    if bias is not None and input_scale is not None:
        scale = torch.maximum(scale, bias.detach().float().abs() / (input_scale * BIAS_PEAK))
    return scale if spec.per_channel else scale.view(blocks, -1).amax(1).repeat_interleave(len(scale) // blocks)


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


def fake_quantize_weight(
    weight: Tensor, scale: Tensor, spec: Weights, ends: Tensor | None = None, multiples: Tensor | None = None
) -> Tensor:
    """Rounds a weight to its grid, with a straight-through gradient. `scale` has shape (output channels,).

    `ends` is (ranges, 2), and receives the gradient of learned scales as in LSQ (Esser et al. 2020, arXiv:1902.08153).
    Unlike the paper, we learn the scale's logarithm, and do not rescale its gradient by the layer's size.
    """
    # The kernels take rows with one scale each. Whole groups of a matrix are such rows.
    has_rows = spec.group_size is None or (weight.dim() == 2 and not weight.shape[1] % spec.group_size)
    if ends is not None or not has_rows or torch.compiler.is_compiling():
        scales, exact = entry_scales(weight, scale, spec, multiples), weight.detach().float()
        values = to_integers(exact, scales, *spec.integer_range) * scales
        if spec.observer == "learned":
            weight = weight * _is_unclipped(exact, values, scales)  # A clipped weight passes no gradient.
        if ends is not None:
            learned = per_row(ends[:, 1].repeat_interleave(len(weight) // len(ends)), weight)
            weight = weight + (learned * (values - weight.detach())).to(weight.dtype)
        return straight_through(weight, values.to(weight.dtype))
    if in_memory_order(weight) is None:
        weight = weight.contiguous()
    rows, limits = as_rows(weight), [scale.new_full((), limit) for limit in spec.integer_range]
    if spec.group_size is not None:
        multiples = group_multiples(weight, scale, spec) if multiples is None else multiples
        rows, scale = rows.view(-1, spec.group_size).detach(), (multiples * scale[:, None]).flatten().detach()
    if spec.observer != "learned" or not (weight.requires_grad and torch.is_grad_enabled()):
        return straight_through(weight, shaped(_round(rows, scale, *limits), weight))
    values, unclipped = _round_and_mask(rows, scale, *limits)
    return masks.straight_through_where(weight, flat(unclipped), shaped(values, weight))


def bias_integers(bias: Tensor, bias_scale: Tensor) -> Tensor:
    return to_integers(bias.detach().float(), bias_scale, -BIAS_PEAK, BIAS_PEAK)


def fake_quantize_bias(bias: Tensor, bias_scale: Tensor) -> Tensor:
    """Rounds the bias to int32, with `bias_scale = input scale * weight scale`.

    An infinite scale means that the input's range has seen no data, and leaves the bias as it is.
    """
    rounded = (bias_integers(bias, bias_scale) * bias_scale).to(bias.dtype)
    return straight_through(bias, torch.where(bias_scale.isinf(), bias.detach(), rounded))


def to_float16(weight: Tensor) -> Tensor:
    largest = torch.finfo(torch.float16).max
    return weight.detach().float().clamp(-largest, largest).half()


def fake_float16(weight: Tensor) -> Tensor:
    return straight_through(weight, to_float16(weight).to(weight.dtype))
