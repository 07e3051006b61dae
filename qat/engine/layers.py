"""Simulates a weighted op: folds batch norm, and puts the weight and the bias on their grids."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qat.engine.layer_call import LayerCall
from qat.engine.plan import Fold, Layer
from qat.numerics import weights
from qat.numerics.activations import fake_quantize_dynamically
from qat.numerics.batch_norm import as_affine
from qat.numerics.grid import MIN_SCALE


class Operands(NamedTuple):
    """A layer's float weight and bias, folded if they are to be, with their scales."""

    weight: Tensor
    bias: Tensor | None
    scale: Tensor | None = None
    bias_scale: Tensor | None = None


def batch_norm_affine(fold: Fold, module: nn.Module) -> tuple[Tensor, Tensor]:
    tensors: list[Any] = [None if name is None else getattr(module, name) for name in fold.tensors]
    # A sharded batch norm gathers its parameters only once it runs, which is after the layer.
    mean, variance, gamma, beta = (t.full_tensor() if hasattr(t, "full_tensor") else t for t in tensors)
    return as_affine(mean, variance, gamma, beta, fold.eps)


def weight_extremes(layer: Layer, weight: Tensor, gain: Tensor | None) -> Tensor:
    """What a weight's observer collects: (-min, max) of each channel, or of the whole folded weight."""
    rows = weight.detach().flatten(1).float()
    if not layer.spec.per_channel:
        rows = (rows if gain is None else rows * gain.detach()[:, None]).reshape(layer.blocks, -1)
    return torch.stack((-rows.amin(dim=1), rows.amax(dim=1)), dim=1).flatten()


def resolve(
    layer: Layer,
    weight: Tensor,
    bias: Tensor | None,
    affine: tuple[Tensor, Tensor] | None,
    folds: bool,
    input_scale: Tensor | None,
    observed: tuple[Tensor, Tensor, Tensor] | None,
) -> Operands:
    """`affine` is the batch norm that follows, and `observed` the bounds from the weight's observer."""
    unfolded = weight
    if affine is not None and folds:
        gain, shift = affine
        bias = (shift if bias is None else bias * gain + shift).to(weight.dtype)
        weight = (weight * weights.per_row(gain, weight)).to(weight.dtype)
    if layer.scheme == "float16":
        return Operands(weight, bias)

    own_peaks = weights.channel_peaks(unfolded)
    magnitude = None if affine is None else affine[0].detach().abs()
    peaks = own_peaks if magnitude is None else own_peaks * magnitude
    if observed is not None:
        low, high, seen = observed
        kept, seen = (each.repeat_interleave(len(peaks) // len(seen)) for each in (torch.maximum(-low, high), seen))
        peaks = torch.where(seen, kept * magnitude if magnitude is not None and layer.spec.per_channel else kept, peaks)
    if layer.fold is not None and not folds:
        # The batch norm runs after us, so the bias is not yet the one that is exported.
        scale = weights.weight_scale(peaks, layer.spec, layer.blocks, None, None)
        if magnitude is not None:
            # The folded grid, seen from before the fold. The cap keeps a channel with gamma near 0 learning.
            scale = torch.minimum(scale / magnitude, own_peaks).clamp(min=MIN_SCALE)
        return Operands(weight, bias, scale)
    scale = weights.weight_scale(peaks, layer.spec, layer.blocks, bias, input_scale)
    return Operands(weight, bias, scale, None if input_scale is None else scale * input_scale)


def simulated_weight(layer: Layer, operands: Operands) -> Tensor:
    if operands.scale is None:
        return weights.fake_float16(operands.weight)
    return weights.fake_quantize_weight(operands.weight, operands.scale, layer.spec)


def simulate(layer: Layer, call: LayerCall, operands: Operands) -> Tensor:
    bias, bias_scale = operands.bias, operands.bias_scale
    if bias is not None and bias_scale is not None:
        bias = weights.fake_quantize_bias(bias, bias_scale)
    dynamic = layer.scheme == "dynamic" and call.input.numel() > 0
    input = fake_quantize_dynamically(call.input) if dynamic else call.input
    return call.run(input, simulated_weight(layer, operands), bias)
