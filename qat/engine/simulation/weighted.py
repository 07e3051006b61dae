"""The arithmetic of an op with a weight: batch norm's fold, the scales, and what happens to its input."""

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
from qat.numerics.grid import MIN_SCALE, to_integers
from qat.numerics.straight_through import straight_through


class Operands(NamedTuple):
    """A layer's float weight and bias just before rounding, with BN folded in where that applies, and their scales."""

    weight: Tensor
    bias: Tensor | None
    scale: Tensor | None = None
    bias_scale: Tensor | None = None
    #: The factors of the input's channels, which `weight` has been multiplied by.
    factors: Factors | None = None
    #: Each group's scale as a multiple of its row's, if calibration chose those.
    multiples: Tensor | None = None
    #: The float columns of the weight for the input's outlier channels, for which `weight` has zeros.
    outlier_weight: Tensor | None = None


class Sources(NamedTuple):
    """All that a layer's rounded weight and bias are made from."""

    layer: Layer
    #: Output channels first.
    weight: Tensor
    #: With its correction, and with the batch norm if that folds.
    bias: Tensor | None
    #: That of the batch norm which follows.
    gain: Tensor | None
    #: Whether this call folds that batch norm.
    folds: bool
    #: The scale of the layer's int8 input. With it, the bias gets an int32 grid.
    input_scale: Tensor | None
    #: The absmax that the weight's observer holds for each row, or -1. Without it, the present absmax counts.
    observed: Tensor | None
    #: What calibration chose for this weight.
    rounding: Rounding | None
    factors: Factors | None

    @property
    def outlier_weight(self) -> Tensor | None:
        outliers = self.factors and self.factors.outliers
        return None if outliers is None else self.weight.index_select(1, outliers)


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


def resolve(sources: Sources) -> Operands:
    """Applies the factors, the nudge and BN folding to a layer's weight, and computes the scales.

    BN folding (Jacob et al. 2018, arXiv:1712.05877) gives `weight * gain` and `bias * gain + shift`. The paper folds
    throughout training. We fold only once BN uses its running statistics. Until then BN runs as usual, which rounds
    alike because per-channel quantization commutes with BN's gain.
    """
    layer, weight, bias, gain, folds, input_scale, observed, rounding, factors = sources
    weight = with_factors(weight, factors)
    unfolded, multiples = weight, None
    if rounding is not None:
        weight, multiples = rounding.applied_to(weight), rounding.multiples
    if gain is not None and folds:
        weight = folded(weight, gain)
    operands = Operands(weight, bias, factors=factors, multiples=multiples, outlier_weight=sources.outlier_weight)
    if layer.scheme == "float16":
        return operands

    own_peaks = weights.channel_peaks(unfolded)
    magnitude = None if gain is None else gain.detach().abs()
    peaks = own_peaks if magnitude is None else own_peaks * magnitude
    if observed is not None:
        # A per-channel observer sees the unfolded weight.
        scaled = observed * magnitude if magnitude is not None and layer.spec.per_channel else observed
        peaks = torch.where(observed >= 0, scaled, peaks)
    if layer.fold is not None and not folds:
        # BN still runs separately, so this is not the bias that is exported, and it stays in float.
        scale = weights.weight_scale(peaks, layer.spec, layer.blocks, None, None)
        if magnitude is not None:
            # Divide by BN's gain, so that rounding here equals rounding the folded weight. The cap keeps a channel
            # whose gamma is near 0 from rounding to all zeros, so that it can still learn.
            scale = torch.minimum(scale / magnitude, own_peaks).clamp(min=MIN_SCALE)
        return operands._replace(scale=scale)
    scale = weights.weight_scale(peaks, layer.spec, layer.blocks, bias, input_scale)
    return operands._replace(scale=scale, bias_scale=None if input_scale is None else scale * input_scale)


def folded(weight: Tensor, gain: Tensor) -> Tensor:
    return (weight * weights.per_row(gain, weight)).to(weight.dtype)


def weight_integers(layer: Layer, operands: Operands) -> tuple[Tensor, Tensor]:
    """(The weight's integers, the scale of each), both in fp32."""
    scales = entry_scales(layer, operands)
    return to_integers(operands.weight.detach().float(), scales, *layer.spec.integer_range), scales


def simulated_weight(layer: Layer, operands: Operands) -> Tensor:
    """The rounded weight, divided by the equalization factors again so that it fits the unscaled input."""
    if operands.scale is None:
        return weights.to_float16(operands.weight).to(operands.weight.dtype)
    integers, scales = weight_integers(layer, operands)
    return without_factors(integers.mul_(scales).to(operands.weight.dtype), operands.factors)


def simulated_bias(operands: Operands) -> Tensor | None:
    bias, scale = operands.bias, operands.bias_scale
    return bias if bias is None or scale is None else weights.rounded_bias(bias, scale)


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


def with_outliers(output: Tensor, call: LayerCall, factors: Factors | None, outlier_weight: Tensor | None) -> Tensor:
    """Adds the float product of the channels that bypass the input's grid."""
    if outlier_weight is None or factors is None or factors.outliers is None:
        return output
    x = call.input if call.unrounded_input is None else call.unrounded_input
    return output + F.linear(x.index_select(-1, factors.outliers), outlier_weight)
