"""Chooses how one layer's weight rounds: its ranges, and the nudges that give GPTQ's integers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qat.engine.planning.plan import Layer, Site
from qat.engine.simulation.quantizing import Quantizing
from qat.numerics import weights
from qat.numerics.fitting import clipping
from qat.numerics.fitting.rounding import Covariance, gptq, refit
from qat.numerics.grid import MIN_SCALE
from qat.support.distributed import from_first_rank
from qat.tuning.calibration.layer_inputs import InputMoments, from_blocks, in_blocks
from qat.tuning.calibration.tape import Sides

#: With fewer input vectors, a layer keeps plain rounding.
_FEWEST_VECTORS = 32
#: A refit moves a weight by at most this many levels, so that its nudge fits into a byte.
_FARTHEST_MOVE = 32
#: The most by which one layer gets its spread back. A larger ratio is mostly chance, or noise that it would amplify.
_LARGEST_GAIN = 1.05
#: The shares of each row's best range under plain rounding to try. GPTQ often does better with another.
_TRIED_RANGES = (1.0, 0.9, 1.1, 0.8, 1.25)
#: A nudged weight lies this share as far from its level as GPTQ left it. On a boundary, the first optimizer step would
#: flip it and undo the errors' cancelling. In the middle, training would take long to flip any.
_KEPT_OFFSET = 0.5
#: GPTQ takes this many weights at a time, and tries no more ranges than fit.
_WEIGHTS_AT_ONCE = 1 << 23


def _best_of(target: Tensor, tried: Sequence[Tensor], layer: Layer, covariance: Covariance) -> tuple[Tensor, Tensor]:
    """Runs GPTQ with each of the tried scales. Returns each row's best levels, and which of the tried those have."""
    stacked = torch.cat([in_blocks(scales.expand(layer.shape), layer) for scales in tried], dim=1)
    rows = max(_WEIGHTS_AT_ONCE // target[:, 0].numel(), 1)
    pieces = zip(target.repeat(1, len(tried), 1).split(rows, dim=1), stacked.split(rows, dim=1), strict=True)
    results = [gptq(weight, scales, layer.spec.integer_range, covariance) for weight, scales in pieces]
    levels, losses = (torch.cat(each, dim=1).chunk(len(tried), dim=1) for each in zip(*results, strict=True))
    best = torch.stack([from_blocks(loss[..., None], layer).sum(1) for loss in losses]).argmin(0)
    return torch.stack([from_blocks(each, layer) for each in levels])[best, torch.arange(len(best))], best


def _refitted(exact: Tensor, layer: Layer, moments: InputMoments, covariance: Covariance) -> Tensor:
    """The weight that best gives the float model's outputs from the quantized model's inputs.

    Least squares shrinks what it cannot predict. Over many layers the model would lose its confidence, so each output
    gets its variance back.
    """
    fitted = exact + refit(covariance, *moments.drifts)
    wanted, got = (from_blocks(each[..., None], layer).sum(1) for each in moments.output_variances(exact, fitted))
    gains = (wanted / got).sqrt().nan_to_num(1).clamp(1, _LARGEST_GAIN)
    return in_blocks(from_blocks(fitted, layer) * gains[:, None], layer)


def tune_rounding(quantizing: Quantizing, site: Site, weight: Tensor, sides: Sequence[Sides], refits: bool) -> None:
    """Stores the result in the model's adjustments and ranges. All ranks call it, and get the same.

    With `refits`, the weight also makes up for the error that its inputs have already.
    """
    state, layer = quantizing.state, site.layer
    assert layer is not None
    spec, operands = layer.spec, quantizing.operands(site, weight.float())
    assert operands.scale is not None
    exact = in_blocks(operands.weight, layer)
    moments = InputMoments(layer, sides, exact, operands.factors)
    if moments.count < _FEWEST_VECTORS or not exact.isfinite().all():
        return
    covariance, target = Covariance(moments.products, moments.count), exact
    if refits:
        farthest = _FARTHEST_MOVE * in_blocks(weights.per_row(operands.scale, weight).expand(layer.shape), layer)
        target = _refitted(exact, layer, moments, covariance).sub_(exact).clamp_(-farthest, farthest).add_(exact)
    # With fewer vectors than inputs, the samples miss what the largest weights are for, as in most of a head's classes.
    is_starved = moments.count < exact.shape[2]
    del moments
    rows = from_blocks(target, layer).view(layer.shape)
    importance = from_blocks(covariance.variances[:, None], layer).view(layer.groups, *layer.shape[1:])
    importance = importance.repeat_interleave(len(rows) // layer.groups, dim=0) if layer.groups > 1 else importance

    entry = state.index.weight_entries.get(site.id)
    searches = entry in state.index.learned and spec.per_channel
    scales, multiples = [operands.scale], None
    if searches:
        weighing = 1.0 if is_starved else importance.flatten(1)
        scale = clipping.weight_peaks(rows.flatten(1), spec, weighing, cautious=is_starved) / spec.reach
        count = 1 if spec.group_size or is_starved else max(_WEIGHTS_AT_ONCE // rows.numel(), 1)
        scales = [(share * scale).clamp(min=MIN_SCALE) for share in _TRIED_RANGES[:count]]
    if spec.group_size:
        multiples = clipping.group_multiples(rows, scales[0], spec, importance)
    levels, best = _best_of(target, [weights.entry_scales(rows, s, spec, multiples) for s in scales], layer, covariance)
    scale = torch.stack(scales).gather(0, best[None])[0]

    integers = levels.round().clamp_(*spec.integer_range)
    placed = levels.sub_(integers).clamp_(-0.5, 0.5).mul_(_KEPT_OFFSET).add_(integers).view(layer.shape)
    offsets = placed.mul_(weights.entry_scales(rows, scale, spec, multiples)).sub_(operands.weight).flatten(1)
    from_first_rank([offsets, scale, *([] if multiples is None else [multiples])])
    if searches and entry is not None:
        state.ranges.set_peaks(entry, scale * spec.reach)
    state.adjustments.set_rounding(site.id, offsets, multiples)
