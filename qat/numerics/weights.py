"""Symmetric quantization of weights and biases. A weight here has its output channels in dimension 0."""

import torch
from torch import Tensor

from qat.config.qconfig import Weights
from qat.numerics.compiled import Kernel, in_memory_order
from qat.numerics.grid import BIAS_PEAK, MIN_SCALE, symmetric_scale, to_integers
from qat.numerics.straight_through import straight_through


def per_row(values: Tensor, weight: Tensor) -> Tensor:
    """One value per output channel, shaped to broadcast over `weight`."""
    return values.reshape(-1, *[1] * (weight.dim() - 1))


def _rows(weight: Tensor) -> Tensor:
    ordered = in_memory_order(weight)
    return (weight if ordered is None else ordered).reshape(weight.shape[0], -1).detach()


def _row_peaks(rows: Tensor) -> Tensor:
    return rows.abs().amax(dim=1).float()


def _round_rows(rows: Tensor, scale: Tensor, lowest: Tensor, highest: Tensor) -> Tensor:
    scale = scale[:, None]
    return (to_integers(rows.float(), scale, lowest, highest) * scale).to(rows.dtype)


_peaks = Kernel(_row_peaks)
_round = Kernel(_round_rows)


def channel_peaks(weight: Tensor) -> Tensor:
    """The largest magnitude of each output channel, in fp32."""
    return _peaks(_rows(weight))


def weight_scale(peaks: Tensor, spec: Weights, blocks: int, bias: Tensor | None, input_scale: Tensor | None) -> Tensor:
    """One scale per channel (or per block of channels), raised where the int32 bias would overflow."""
    lowest, highest = spec.integer_range
    scale = symmetric_scale(peaks, highest - lowest, MIN_SCALE)
    if bias is not None and input_scale is not None:
        scale = torch.maximum(scale, bias.detach().float().abs() / (input_scale * BIAS_PEAK))
    return scale if spec.per_channel else scale.view(blocks, -1).amax(1).repeat_interleave(len(scale) // blocks)


def fake_quantize_weight(weight: Tensor, scale: Tensor, spec: Weights) -> Tensor:
    if in_memory_order(weight) is None:
        weight = weight.contiguous()
    lowest, highest = (scale.new_full((), limit) for limit in spec.integer_range)
    rounded = _round(_rows(weight), scale, lowest, highest)
    if torch.compiler.is_compiling() and not weight.is_contiguous():
        return straight_through(weight, rounded.view(weight.movedim(1, -1).shape).movedim(-1, 1))
    return straight_through(weight, rounded.as_strided(weight.shape, weight.stride()).detach())


def bias_integers(bias: Tensor, bias_scale: Tensor) -> Tensor:
    return to_integers(bias.detach().float(), bias_scale, -BIAS_PEAK, BIAS_PEAK)


def fake_quantize_bias(bias: Tensor, bias_scale: Tensor) -> Tensor:
    """The bias on its int32 grid. An infinite scale stands for an input range not yet seen."""
    rounded = (bias_integers(bias, bias_scale) * bias_scale).to(bias.dtype)
    return straight_through(bias, torch.where(bias_scale.isinf(), bias.detach(), rounded))


def to_float16(weight: Tensor) -> Tensor:
    largest = torch.finfo(torch.float16).max
    return weight.detach().float().clamp(-largest, largest).half()


def fake_float16(weight: Tensor) -> Tensor:
    return straight_through(weight, to_float16(weight).to(weight.dtype))
