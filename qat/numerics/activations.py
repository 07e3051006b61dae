"""Fake quantization of activations (Jacob et al. 2018, arXiv:1712.05877), in one fused kernel.

The kernel applies the fused ReLU, rounds, clamps, and measures the extremes for the observer. Its gradient is the
straight-through estimator (Bengio et al. 2013, arXiv:1308.3432), set to zero where a value was clipped.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.numerics.fast import masks
from qat.numerics.fast.compiled import Kernel, flat, in_memory_order, shaped
from qat.numerics.grid import USEFUL_HIGH, USEFUL_LOW, affine_grid, to_integers, unbounded_integers
from qat.numerics.straight_through import straight_through
from qat.support.torch_private import is_view

#: The factor of a channel that bypasses the grid. It is so large that the channel rounds to 0, and sets no range.
BYPASSING = 2.0**40
#: The scale of a token that was divided by its absmax.
UNIT_SCALE = 1 / 127


class Factors(NamedTuple):
    """Equalization factors: per-channel multipliers of a grid's scale, each at most 1 or else `BYPASSING`.

    `values` has shape (channels,), and `axis` is the activation's channel axis. The range is that of `x / values`.
    """

    values: Tensor
    axis: int
    #: The indices of the channels that bypass the grid, if there are any. A layer multiplies those in float.
    outliers: Tensor | None = None
    #: For a dynamic layer: whether each token is divided by its absmax before it is rounded, and multiplied again.
    by_token: bool = False

    @classmethod
    def of(cls, values: Tensor, axis: int, by_token: bool = False) -> "Factors":
        outliers = (values > 2).nonzero()[:, 0]
        return cls(values.clone(), axis, outliers if len(outliers) else None, by_token)

    @property
    def on_weights(self) -> Tensor:
        """What the weights that read each channel are multiplied by."""
        return self.values if self.outliers is None else self.values.index_fill(0, self.outliers, 0)

    def over(self, x: Tensor) -> Tensor:
        """The factors, shaped to broadcast over `x`."""
        return self.values.view(-1, *[1] * (x.dim() - 1 - self.axis % x.dim()))


def extremes(x: Tensor) -> Tensor:
    """(-min, max) in fp32, so that merging batches or ranks is one maximum."""
    return torch.stack((-x.amin(), x.amax())).float()


def as_observed(x: Tensor, grid: Tensor, factors: Tensor | None) -> Tensor:
    """`x` as its observer sees it: clamped to the bounds that matter to the next op, and divided by the factors."""
    useful = x.clamp(grid[USEFUL_LOW], grid[USEFUL_HIGH])
    return useful if factors is None else useful / factors


def _rounding(x: Tensor, grid: Tensor, factors: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """(`x` after the fused ReLU, its fake-quantized values, where those are not clipped, where gradients pass)."""
    scale, lowest, highest, floor, ceiling, _, _ = grid.unbind()
    scale = scale if factors is None else scale * factors
    exact = x.float()
    active = exact.clamp(floor, ceiling)
    unsaturated = unbounded_integers(active, scale)
    integers = unsaturated.clamp(lowest, highest)
    within = integers == unsaturated
    return active, integers * scale, within, within & (exact > floor) & (exact < ceiling)


def _round_to_grid(x: Tensor, grid: Tensor, factors: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """ReLU, range, rounding and clamp. Returns the values, where gradients pass, and (-min, max)."""
    active, values, _, passes = _rounding(x, grid, factors)
    # `active - active` is NaN for an infinity, which saturation would otherwise hide from the loss.
    values = values + (active - active)
    # Without factors, clamping the minimum and the maximum gives the same extremes as clamping every value.
    seen = torch.stack((active.amin(), active.amax())) if factors is None else active
    return values.to(x.dtype), masks.as_bytes(passes), extremes(as_observed(seen, grid, factors))


def _round_to_grid_in_place(x: Tensor, grid: Tensor, factors: Tensor | None) -> tuple[Tensor, Tensor]:
    values, mask, found = _round_to_grid(x, grid, factors)
    x.copy_(values)
    return mask, found


def _values_on_grid(x: Tensor, grid: Tensor, factors: Tensor | None) -> Tensor:
    scale, lowest, highest, floor, ceiling, _, _ = grid.unbind()
    scale = scale if factors is None else scale * factors
    active = x.float().clamp(floor, ceiling)
    values = unbounded_integers(active, scale).clamp_(lowest, highest).mul_(scale)
    return values.add_(active.sub_(active)).to(x.dtype)  # As in `_round_to_grid`, an infinity gives a NaN.


def own_grid(x: Tensor, by_row: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The uint8 grid that spans the minimum and the maximum of `x`, or one such grid for each of its rows."""
    extremes = (x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)) if by_row else torch.aminmax(x)
    return affine_grid(*extremes, 255.0)


def token_peaks(x: Tensor) -> Tensor:
    return x.detach().abs().amax(-1, keepdim=True).clamp(min=torch.finfo(x.dtype).tiny)


def round_unit_range(x: Tensor) -> Tensor:
    """For tokens that were divided by their absmax. The grid is fixed, so that no token depends on another."""
    return (to_integers(x.float(), UNIT_SCALE, -128.0, 127.0) * UNIT_SCALE).to(x.dtype)


def round_to_own_grid(x: Tensor, by_row: bool = False) -> Tensor:
    """Dynamic quantization."""
    exact = x.float()
    scale, lowest, highest = own_grid(exact, by_row)
    return (to_integers(exact, scale, lowest, highest) * scale).to(x.dtype)


def _range_gradients(gradient: Tensor, x: Tensor, grid: Tensor, factors: Tensor | None) -> tuple[Tensor, Tensor]:
    """The gradients of `x` and of a learned range, as in LSQ+ (Bhalgat et al. 2020, arXiv:2004.09576).

    The paper learns a scale and an offset. We learn the logarithms of the range's two ends, so the second result has
    shape (2,). A clipped value moves with the end that clips it. Any other value has a rounding error that grows with
    the range's width.
    """
    active, values, within, passes = _rounding(x, grid, factors)
    rounding, clipped = torch.where(within, gradient * (values - active), 0), torch.where(within, 0, gradient * values)
    terms = (torch.where(values < 0, clipped, 0), torch.where(values > 0, clipped, 0), rounding)
    sums = torch.stack([each.sum(dtype=torch.float32 if x.is_mps else torch.float64) for each in terms]).float()
    shares = grid[1:3].abs() / (grid[2] - grid[1])
    return torch.where(passes, gradient, 0), sums[:2] + sums[2] * shares.nan_to_num(0)


_values = Kernel(_values_on_grid)
_round = Kernel(_round_to_grid)
_round_in_place = Kernel(_round_to_grid_in_place)
_round_dynamically = Kernel(round_to_own_grid)
_learn = Kernel(_range_gradients)


def _by_channel(x: Tensor, factors: Factors | None) -> tuple[Tensor, Tensor | None]:
    """Views a dense `x` as (n,), (n, channels) or (n, channels, inner), with factors that broadcast over the view.

    Most shapes then share one compiled kernel.
    """
    if factors is None:
        return flat(x), None
    channels, inner = factors.values.shape[0], x.stride(factors.axis)
    if inner == 1 or channels == 1:
        return flat(x).view(-1, channels), factors.values
    return flat(x).view(-1, channels, inner), factors.values[:, None]


class _Learned(torch.autograd.Function):
    """Like `masks.straight_through_where`, and also gives `ends` the gradient of a learned range."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, ends: Tensor, grid: Tensor, factors: Any, values: list[Tensor]) -> Tensor:
        ctx.save_for_backward(x, grid)
        ctx.factors = factors
        return values[0].clone() if torch.compiler.is_compiling() else values[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (x, grid), factors = ctx.saved_tensors, ctx.factors
        if torch.compiler.is_compiling() or gradient.stride() != x.stride() or torch.is_grad_enabled():
            return *_range_gradients(gradient, x, grid, factors and factors.over(x)), None, None, None
        viewed, per_channel = _by_channel(x, factors)
        passed, ends = _learn(_by_channel(gradient, factors)[0], viewed, grid, per_channel)
        return shaped(passed, x), ends, None, None, None


def fake_quantize(
    x: Tensor, grid: Tensor, *, overwrite: bool = False, factors: Factors | None = None, ends: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Rounds an activation to its grid, with a straight-through gradient.

    Args:
        x: The activation, of any shape.
        grid: Shape (7,), with the columns that `numerics.grid` names.
        overwrite: Whether the result may reuse the memory of `x`. Nothing else may still need `x` then.
        factors: The equalization factors of its channels, if it has any.
        ends: Shape (2,). It receives the gradient of a learned range, and its values are not read.

    Returns:
        The rounded values in the dtype of `x`, and (-min, max) for the observer.
    """
    if torch.compiler.is_compiling():
        values, mask, found = _round_to_grid(x.detach(), grid, factors and factors.over(x))
        if ends is not None:
            return _Learned.apply(x, ends, grid, factors, [values]), found
        return values + torch.where(mask.bool(), x - x.detach(), 0), found
    if in_memory_order(x) is None:
        x = x.contiguous()
    viewed, per_channel = _by_channel(x, factors)
    if overwrite and ends is None and not is_view(x):
        mask, found = _round_in_place(viewed, grid, per_channel)
        return masks.straight_through_where(x, mask, None), found
    values, mask, found = _round(viewed, grid, per_channel)
    if ends is not None:
        return _Learned.apply(x, ends, grid, factors, [shaped(values, x)]), found
    return masks.straight_through_where(x, mask, shaped(values, x)), found


def values_on_grid(x: Tensor, grid: Tensor, factors: Factors | None) -> Tensor:
    """The values of `fake_quantize`, with no gradient and no extremes."""
    if torch.compiler.is_compiling() or in_memory_order(x) is None:
        return _values_on_grid(x, grid, factors and factors.over(x))
    viewed, per_channel = _by_channel(x, factors)
    return shaped(_values(viewed, grid, per_channel), x)


def fake_quantize_dynamically(x: Tensor, by_row: bool = False) -> Tensor:
    """`x` on the uint8 grid of its own range, as ONNX DynamicQuantizeLinear puts it, or XNNPACK row by row."""
    if by_row:
        return straight_through(x, round_to_own_grid(x.detach(), by_row=True))
    x = x.contiguous()
    return straight_through(x, _round_dynamically(x.detach().view(-1)).view_as(x).detach())
