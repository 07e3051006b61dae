"""Simulates an op with a weight: folds batch norm, and fake-quantizes the weight and the bias."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qat.engine.ops.weighted import LayerCall
from qat.engine.planning.plan import Fold, Layer
from qat.engine.simulation.adjustments import Rounding
from qat.numerics import weights
from qat.numerics.activations import Factors, fake_quantize_dynamically, round_unit_range, token_peaks
from qat.numerics.batch_norm import as_affine
from qat.numerics.fast import integer_forward
from qat.numerics.grid import MIN_SCALE, affine_grid
from qat.numerics.straight_through import straight_through


class Operands(NamedTuple):
    """A layer's float weight and bias just before rounding, with BN folded in where that applies, and their scales."""

    weight: Tensor
    bias: Tensor | None
    scale: Tensor | None = None
    bias_scale: Tensor | None = None
    #: The factors of the input's channels, which `weight` has been multiplied by.
    factors: Factors | None = None
    #: The tensor that receives the gradient of learned scales.
    ends: Tensor | None = None
    #: Each group's scale as a multiple of its row's, if calibration chose those.
    multiples: Tensor | None = None
    #: The float columns of the weight for the input's outlier channels, for which `weight` has zeros.
    outlier_weight: Tensor | None = None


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
    return weight if factors is None else weight * weights.per_input(factors.on_weights, weight).to(weight.dtype)


def without_factors(weight: Tensor, factors: Factors | None) -> Tensor:
    return with_factors(weight, factors and factors._replace(values=1 / factors.values))


def without_outliers(weight: Tensor, factors: Factors | None) -> Tensor:
    """The weight with zeros for the channels that bypass the input's grid."""
    return weight if factors is None or factors.outliers is None else weight.index_fill(1, factors.outliers, 0)


def entry_scales(layer: Layer, operands: Operands) -> Tensor:
    """The scale of each entry of the weight, shaped to broadcast over it."""
    assert operands.scale is not None
    return weights.entry_scales(operands.weight, operands.scale, layer.spec, operands.multiples)


def resolve(
    layer: Layer,
    weight: Tensor,
    bias: Tensor | None,
    affine: tuple[Tensor, Tensor] | None,
    folds: bool,
    input_scale: Tensor | None,
    observed: tuple[Tensor, Tensor, Tensor] | None,
    rounding: Rounding | None,
) -> Operands:
    """Applies the nudge and BN folding to a layer's weight and bias, and computes their scales.

    BN folding (Jacob et al. 2018, arXiv:1712.05877) gives `weight * gain` and `bias * gain + shift`. The paper folds
    throughout training. We fold only once BN uses its running statistics. Until then BN runs as usual, which rounds
    alike because per-channel quantization commutes with BN's gain.

    Args:
        layer: The layer's entry in the plan.
        weight: Output channels first, and already multiplied by the equalization factors.
        bias: Shape (output channels,), with its bias correction.
        affine: (gain, shift) of the batch norm that follows.
        folds: Whether to fold that batch norm in this call.
        input_scale: The scale of the layer's int8 input. With it, the bias gets an int32 grid.
        observed: (low, high, seen) from the weight's observer. Without it, the scale comes from the present absmax.
        rounding: What calibration chose for this weight.
    """
    unfolded, multiples = weight, None
    if rounding is not None:
        weight, multiples = rounding.applied_to(weight), rounding.multiples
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
        rows_per_range = len(peaks) // len(seen)
        observed_peaks = torch.maximum(-low, high).repeat_interleave(rows_per_range)
        if magnitude is not None and layer.spec.per_channel:
            observed_peaks = observed_peaks * magnitude  # A per-channel observer sees the unfolded weight.
        peaks = torch.where(seen.repeat_interleave(rows_per_range), observed_peaks, peaks)
    if layer.fold is not None and not folds:
        # BN still runs separately, so this is not the bias that is exported, and it stays in float.
        scale = weights.weight_scale(peaks, layer.spec, layer.blocks, None, None)
        if magnitude is not None:
            # Divide by BN's gain, so that rounding here equals rounding the folded weight. The cap keeps a channel
            # whose gamma is near 0 from rounding to all zeros, so that it can still learn.
            scale = torch.minimum(scale / magnitude, own_peaks).clamp(min=MIN_SCALE)
        return Operands(weight, bias, scale, multiples=multiples)
    scale = weights.weight_scale(peaks, layer.spec, layer.blocks, bias, input_scale)
    return Operands(weight, bias, scale, None if input_scale is None else scale * input_scale, multiples=multiples)


def simulated_weight(layer: Layer, operands: Operands) -> Tensor:
    """The fake-quantized weight, divided by the equalization factors again so that it fits the unscaled input."""
    if operands.scale is None:
        return weights.fake_float16(operands.weight)
    weight = weights.fake_quantize_weight(
        operands.weight, operands.scale, layer.spec, operands.ends, operands.multiples
    )
    return without_factors(weight, operands.factors)


def simulated_bias(operands: Operands) -> Tensor | None:
    bias, scale = operands.bias, operands.bias_scale
    return bias if bias is None or scale is None else weights.fake_quantize_bias(bias, scale)


def equalized_input(x: Tensor, factors: Factors | None) -> Tensor:
    """What a dynamic layer rounds. Files multiply, and so does this, to round the same way."""
    return x if factors is None else x * (1 / factors.values).to(x.dtype)


def simulated_input(layer: Layer, x: Tensor, factors: Factors | None) -> Tensor:
    """A dynamic layer rounds its input itself."""
    if layer.scheme != "dynamic" or not x.numel():
        return x
    if factors is None:
        return fake_quantize_dynamically(x, layer.by_row)
    x = equalized_input(x, factors)
    if not factors.by_token:
        return fake_quantize_dynamically(x, layer.by_row) * factors.on_weights.to(x.dtype)
    peaks = token_peaks(x)
    return straight_through(x, round_unit_range(x.detach() / peaks) * peaks) * factors.on_weights.to(x.dtype)


def with_outliers(output: Tensor, call: LayerCall, operands: Operands) -> Tensor:
    """Adds the float product of the channels that bypass the input's grid."""
    if operands.outlier_weight is None or operands.factors is None or operands.factors.outliers is None:
        return output
    x = call.input if call.unrounded_input is None else call.unrounded_input
    return output + F.linear(x.index_select(-1, operands.factors.outliers), operands.outlier_weight)


def simulate(layer: Layer, call: LayerCall, operands: Operands) -> Tensor:
    """The layer's output, computed in float from fake-quantized operands."""
    return run_rounded(layer, call, operands, simulated_weight(layer, operands), simulated_bias(operands))


def run_rounded(layer: Layer, call: LayerCall, operands: Operands, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`simulate`, given the results of `simulated_weight` and `simulated_bias`."""
    return with_outliers(call.run(simulated_input(layer, call.input, operands.factors), weight, bias), call, operands)


def on_int8_kernels(layer: Layer, call: LayerCall, operands: Operands, grid: Tensor | None) -> Tensor | None:
    """The result of `simulate` from real int8 kernels, which are faster and save less for backward.

    Returns None where they do not apply. `grid` is that of a static layer's input, and None for a dynamic layer.
    """
    x, weight, scale = call.input, operands.weight, operands.scale
    geometry = call.geometry()
    if (
        layer.scheme not in ("static", "dynamic")
        or scale is None
        or not (call.is_product or geometry)
        or call.groups > 1
        or layer.by_row
        or (operands.factors is not None and operands.factors.by_token)
    ):
        return None
    if not integer_forward.worthwhile(x, weight, layer.spec.peak) or not (scale.sum() < math.inf):
        return None
    if grid is None:
        x = equalized_input(x, operands.factors)
        grid = torch.stack(affine_grid(*torch.aminmax(x.detach()), 255.0))
        x = fake_quantize_dynamically(x)
    elif operands.factors is not None:
        x = x / operands.factors.over(x)
    if (codes := integer_forward.encode(x, grid)) is None:
        return None
    spec, limits = layer.spec, layer.spec.integer_range
    if spec.observer == "learned" or spec.group_size is not None:
        weight = weights.fake_quantize_weight(weight, scale, spec, operands.ends, operands.multiples)
        limits = (-128, 127)
    output = integer_forward.integer_layer(x, codes, weight, scale, limits, simulated_bias(operands), geometry)
    return with_outliers(call.finish_product(output), call, operands)
