"""Simulates a weighted op: folds batch norm, and puts the weight and the bias on their grids."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qat.engine.ops.weighted import LayerCall
from qat.engine.planning.plan import Fold, Layer
from qat.numerics import weights
from qat.numerics.activations import Factors, fake_quantize_dynamically
from qat.numerics.batch_norm import as_affine
from qat.numerics.fast import integer_forward
from qat.numerics.grid import MIN_SCALE, affine_grid


class Operands(NamedTuple):
    """A layer's float weight and bias, folded if they are to be, with their scales."""

    weight: Tensor
    bias: Tensor | None
    scale: Tensor | None = None
    bias_scale: Tensor | None = None
    #: The factors of the input's channels, which `weight` has been multiplied by.
    factors: Factors | None = None
    #: What takes the gradient of learned scales.
    ends: Tensor | None = None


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


def with_factors(weight: Tensor, factors: Factors | None) -> Tensor:
    return weight if factors is None else weight * weights.per_input(factors.values, weight).to(weight.dtype)


def without_factors(weight: Tensor, factors: Factors | None) -> Tensor:
    return with_factors(weight, factors and factors._replace(values=1 / factors.values))


def resolve(
    layer: Layer,
    weight: Tensor,
    bias: Tensor | None,
    affine: tuple[Tensor, Tensor] | None,
    folds: bool,
    input_scale: Tensor | None,
    observed: tuple[Tensor, Tensor, Tensor] | None,
    nudge: Tensor | None,
) -> Operands:
    """`affine` is the batch norm that follows, and `observed` the bounds from the weight's observer."""
    unfolded = weight
    if nudge is not None:
        weight = weight + nudge.view(layer.shape).to(weight.dtype)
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
    weight = weights.fake_quantize_weight(operands.weight, operands.scale, layer.spec, operands.ends)
    return without_factors(weight, operands.factors)


def simulated_bias(operands: Operands) -> Tensor | None:
    bias, scale = operands.bias, operands.bias_scale
    return bias if bias is None or scale is None else weights.fake_quantize_bias(bias, scale)


def simulate(layer: Layer, call: LayerCall, operands: Operands) -> Tensor:
    dynamic = layer.scheme == "dynamic" and call.input.numel() > 0
    input = fake_quantize_dynamically(call.input) if dynamic else call.input
    return call.run(input, simulated_weight(layer, operands), simulated_bias(operands))


def on_int8_kernels(layer: Layer, call: LayerCall, operands: Operands, grid: Tensor | None) -> Tensor | None:
    """What `simulate` gives, sooner and keeping less for backward. None where that does not apply.

    `grid` is that of a static layer's input.
    """
    x, weight, scale, geometry = call.input, operands.weight, operands.scale, call.geometry()
    if layer.scheme not in ("static", "dynamic") or scale is None or not (call.is_product or geometry):
        return None
    if not integer_forward.worthwhile(x, weight, layer.spec.peak) or not (scale.sum() < math.inf):
        return None
    if grid is None:
        x, grid = fake_quantize_dynamically(x), torch.stack(affine_grid(*torch.aminmax(x.detach()), 255.0))
    elif operands.factors is not None:
        x = x / operands.factors.over(x)
    if (codes := integer_forward.encode(x, grid)) is None:
        return None
    spec, limits = layer.spec, layer.spec.integer_range
    if spec.observer == "learned" or spec.group_size is not None:
        weight, limits = weights.fake_quantize_weight(weight, scale, spec, operands.ends), (-128, 127)
    output = integer_forward.integer_layer(x, codes, weight, scale, limits, simulated_bias(operands), geometry)
    return call.finish_product(output)
