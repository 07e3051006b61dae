"""The fused fake-quant kernel for activations, and its straight-through gradient."""

import math
from typing import Any

import torch
from torch import Tensor

from qat.numerics.compiled import Kernel, in_memory_order
from qat.numerics.grid import affine_grid, to_integers
from qat.numerics.straight_through import straight_through


def _round_to_grid(x: Tensor, grid: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """ReLU, range, rounding and clamp. Returns the values, where gradients pass, and (-min, max)."""
    scale, lowest, highest, floor, ceiling = grid.unbind()
    exact = x.float()
    active = exact.clamp(floor, ceiling)
    unsaturated = to_integers(active, scale, -math.inf, math.inf)
    integers = unsaturated.clamp(lowest, highest)
    passes = (integers == unsaturated) & (exact > floor) & (exact < ceiling)
    # `active - active` is NaN for an infinity, which saturation would otherwise hide from the loss.
    values = integers * scale + (active - active)
    # Inductor vectorizes float-to-uint8 stores, but not stores of bool.
    mask = torch.where(passes, 1.0, 0.0).to(torch.uint8)
    return values.to(x.dtype), mask, extremes(active)


def _round_to_grid_in_place(x: Tensor, grid: Tensor) -> tuple[Tensor, Tensor]:
    values, mask, found = _round_to_grid(x, grid)
    x.copy_(values)
    return mask, found


def _round_to_own_grid(x: Tensor) -> Tensor:
    exact = x.float()
    scale, lowest, highest = affine_grid(*torch.aminmax(exact), 255.0)
    return (to_integers(exact, scale, lowest, highest) * scale).to(x.dtype)


def _masked(gradient: Tensor, mask: Tensor) -> Tensor:
    return gradient * mask


_round = Kernel(_round_to_grid)
_round_in_place = Kernel(_round_to_grid_in_place)
_round_dynamically = Kernel(_round_to_own_grid)
_mask_gradient = Kernel(_masked)


def extremes(x: Tensor) -> Tensor:
    """(-min, max) in fp32, so that merging batches or ranks is one maximum."""
    return torch.stack((-x.amin(), x.amax())).float()


class _StraightThrough(torch.autograd.Function):
    """Gives already computed values the gradient of `x`, wherever the mask is set."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor, values: list[Tensor]) -> Tensor:
        ctx.save_for_backward(mask)
        if values:
            return values[0]
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        (mask,) = ctx.saved_tensors
        if gradient.stride() != mask.stride() or torch.is_grad_enabled():
            return _masked(gradient, mask), None, None
        return _shaped(_mask_gradient(_flat(gradient), _flat(mask)), mask), None, None


def _flat(dense: Tensor) -> Tensor:
    return dense.as_strided((dense.numel(),), (1,)).detach()


def _shaped(flat: Tensor, like: Tensor) -> Tensor:
    # Detached, it is no view to autograd, so the model may still change it in place.
    return flat.as_strided(like.shape, like.stride()).detach()


def fake_quantize(x: Tensor, grid: Tensor, *, overwrite: bool = False) -> tuple[Tensor, Tensor]:
    """`x` on the grid (a row as `numerics.grid` describes), in its own dtype, and its extremes.

    With `overwrite` the result may take the memory of `x`, which no one else may still need.
    """
    if torch.compiler.is_compiling():
        values, mask, found = _round_to_grid(x.detach(), grid)
        return values + torch.where(mask.bool(), x - x.detach(), 0), found
    if in_memory_order(x) is None:
        x = x.contiguous()
    grid = grid.detach()
    if overwrite and not x._is_view():
        mask, found = _round_in_place(_flat(x.detach()), grid)
        return _StraightThrough.apply(x, _shaped(mask, x), []), found
    values, mask, found = _round(_flat(x.detach()), grid)
    return _StraightThrough.apply(x, _shaped(mask, x), [_shaped(values, x)]), found


def fake_quantize_dynamically(x: Tensor) -> Tensor:
    """`x` on the uint8 grid of its own range, as ONNX DynamicQuantizeLinear puts it."""
    x = x.contiguous()
    return straight_through(x, _round_dynamically(x.detach().view(-1)).view_as(x).detach())
