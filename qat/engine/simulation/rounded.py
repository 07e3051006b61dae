"""A layer's rounded weight and bias, from one fused kernel, and the layer's output from those."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.engine.ops.weighted import LayerCall
from qat.engine.planning.plan import Layer
from qat.engine.simulation import weighted
from qat.engine.simulation.adjustments import Rounding
from qat.engine.simulation.weighted import Sources
from qat.numerics import weights
from qat.numerics.activations import Factors, fake_quantize_dynamically
from qat.numerics.fast import integer_forward, masks
from qat.numerics.fast.compiled import Kernel, in_memory_order, shaped
from qat.numerics.fast.integer_forward import IntegerWeight
from qat.numerics.grid import affine_grid
from qat.numerics.straight_through import straight_through


class Rounded(NamedTuple):
    """Its tensors pass their gradients straight through to the model's parameters."""

    #: For the unscaled input. With `integers` it is for the input over its factors, and has no values.
    weight: Tensor
    bias: Tensor | None
    factors: Factors | None = None
    outlier_weight: Tensor | None = None
    integers: IntegerWeight | None = None


class _Form(NamedTuple):
    """What a kernel is built for."""

    folds: bool
    as_integers: bool
    #: Whether the gradient must know which weights are clipped, and how each moves with its learned scale.
    marks_clipped: bool
    gives_slopes: bool


def _values(layer: Layer, form: _Form, weight: Tensor, *tensors: Any) -> dict[str, Tensor]:
    bias, gain, input_scale, observed, multiplier, nudges, units, multiples = tensors
    rounding = None if nudges is None else Rounding(nudges, units, multiples)
    equalized = weight if multiplier is None else weight * multiplier
    operands = weighted.resolve(
        Sources(layer, equalized, bias, gain, form.folds, input_scale, observed, rounding, None)
    )
    if operands.scale is None:
        return {"weight": weighted.simulated_weight(layer, operands)}
    results = {}
    if bias is not None and operands.bias_scale is not None:
        results["bias"] = weights.rounded_bias(bias, operands.bias_scale)
    integers, scales = weighted.weight_integers(layer, operands)
    values = integers * scales
    if form.marks_clipped:
        unclipped = weights.is_unclipped(operands.weight, values, scales)
        results["unclipped"] = masks.as_bytes(unclipped)
        if form.gives_slopes:
            results["slopes"] = torch.where(unclipped, values - operands.weight, values).to(weight.dtype)
    if form.as_integers:
        integers = (values / weights.per_row(operands.scale, values)).round() if layer.spec.group_size else integers
        totals = integers.sum(tuple(range(1, integers.dim())))
        return {**results, "integers": integers.to(torch.int8), "totals": totals, "scale": operands.scale}
    results["weight"] = values.to(weight.dtype)
    if multiplier is not None:
        inverse = torch.where(multiplier > 0, 1 / multiplier, 0)
        results.update({name: results[name] * inverse for name in ("weight", "slopes") if name in results})
    return results


_kernels: dict[Any, Kernel] = {}


def _kernel(layer: Layer, form: _Form) -> Kernel:
    """Layers that differ only in their names and sizes share one."""
    key = (layer.scheme, layer.spec, layer.blocks, layer.fold is None, form)
    if (kernel := _kernels.get(key)) is None:
        kernel = _kernels[key] = Kernel(functools.partial(_values, layer, form))
    return kernel


def _compute(sources: Sources, form: _Form) -> dict[str, Tensor]:
    layer, weight, bias, gain, _, input_scale, observed, rounding, factors = sources
    weight, (nudges, units, multiples) = weight.detach(), rounding or (None, None, None)
    multiplier = None if factors is None else weights.per_input(factors.on_weights, weight).to(weight.dtype)
    vectors = bias if bias is None else bias.detach(), gain if gain is None else gain.detach(), input_scale, observed
    # A convolution's groups of inputs are not runs of a row.
    if torch.compiler.is_compiling() or weight.dtype != torch.float32 or (layer.spec.group_size and weight.dim() > 2):
        return _values(layer, form, weight, *vectors, multiplier, nudges, units, multiples)
    if weight.dim() == 2 and not form.as_integers:
        return _kernel(layer, form)(weight, *vectors, multiplier, nudges, units, multiples)
    weight = weight if in_memory_order(weight) is not None else weight.contiguous()
    rows, multiplier, nudges = (x if x is None else weights.as_rows(x, weight) for x in (weight, multiplier, nudges))
    results = _kernel(layer, form)(rows, *vectors, multiplier, nudges, units, multiples)
    return {name: shaped(x, weight) if x.dim() == 2 else x for name, x in results.items()}


def round_operands(
    sources: Sources, ends: Tensor | None = None, as_integers: bool = False, is_table: bool = False
) -> Rounded:
    """`ends` is (ranges, 2), and receives the gradient of learned scales as in LSQ (Esser et al. 2020).

    Unlike the paper, we learn the scale's logarithm, and do not rescale its gradient by the layer's size.
    """
    layer, weight, bias, gain = sources[:4]
    marks_clipped = layer.spec.observer == "learned" and layer.scheme != "float16" and torch.is_grad_enabled()
    marks_clipped = marks_clipped and any(x is not None and x.requires_grad for x in (weight, gain, ends))
    results = _compute(sources, _Form(sources.folds, as_integers, marks_clipped, marks_clipped and ends is not None))

    # Backward takes this for the rounded weight, so it sees neither the nudge nor the rounding.
    # The factors cancel, unless the layer reads its input over them.
    if torch.is_grad_enabled():
        weight = weighted.with_factors(weight, sources.factors) if as_integers else weight
        weight = weighted.folded(weight, gain) if gain is not None and sources.folds else weight
    if marks_clipped:
        weight = weight * results["unclipped"]
        if ends is not None:
            logarithms = ends[:, 1].repeat_interleave(weight.shape[0] // ends.shape[0]).to(weight.dtype)
            weight = torch.addcmul(weight, weights.per_row(logarithms, weight), results["slopes"])
    if bias is not None and "bias" in results:
        bias = straight_through(bias, results["bias"])
    if not as_integers:
        weight = straight_through(weight, results["weight"], may_be_sparse=is_table)
        return Rounded(weight, bias, sources.factors, sources.outlier_weight)
    integers = IntegerWeight(results["integers"], results["totals"], results["scale"])
    return Rounded(integer_forward.handle(weight), bias, sources.factors, sources.outlier_weight, integers)


def simulated(layer: Layer, operands: weighted.Operands) -> Rounded:
    """The values of `round_operands`, for a caller that has resolved them already."""
    weight, bias = weighted.simulated_weight(layer, operands), weighted.simulated_bias(operands)
    return Rounded(weight, bias, operands.factors, operands.outlier_weight)


def on_float_kernels(layer: Layer, call: LayerCall, operands: Rounded) -> Tensor:
    """The layer's output, computed in float from fake-quantized operands."""
    output = call.run(weighted.simulated_input(layer, call.input, operands.factors), operands.weight, operands.bias)
    return weighted.with_outliers(output, call, operands.factors, operands.outlier_weight)


def on_int8_kernels(
    layer: Layer, call: LayerCall, factors: Factors | None, grid: Tensor | None, operands: Callable[[], Rounded]
) -> Tensor | None:
    """The same from real int8 kernels, which are faster and save less for backward. None where they do not apply.

    `grid` is that of a static layer's input, and None for a dynamic layer. `operands` gives those as integers.
    """
    x = call.input
    if layer.scheme not in ("static", "dynamic") or call.groups > 1 or layer.by_row or (factors and factors.by_token):
        return None
    if (geometry := call.geometry()) is None and not call.is_product:
        return None
    if grid is None:
        x = weighted.equalized_input(x, factors)
        grid = torch.stack(affine_grid(*torch.aminmax(x.detach()), 255.0))
        x = fake_quantize_dynamically(x)
    elif factors is not None:
        x = x / factors.over(x)
    if (codes := integer_forward.encode(x, grid)) is None:
        return None
    weight, bias, _, outlier_weight, integers = operands()
    if integers is None or not (integers.scale.sum() < math.inf):
        return None
    output = integer_forward.integer_layer(x, codes, weight, integers, bias, geometry)
    return weighted.with_outliers(call.finish_product(output), call, factors, outlier_weight)
