"""The mask of where gradients pass through fake quantization. A large one is saved as one bit per value."""

from typing import Any

import torch
from torch import Tensor

from qat.numerics.fast.compiled import Kernel, flat, shaped

#: A smaller mask is not worth the extra ops.
_WORTH_PACKING = 1 << 20


def _apply_bits(gradient: Tensor, packed: Tensor, bits: Tensor) -> Tensor:
    return gradient * (packed & bits).clamp(max=1)


def _apply_bytes(gradient: Tensor, mask: Tensor) -> Tensor:
    return gradient * mask


_by_bits, _by_bytes = Kernel(_apply_bits, reads_bytes=True), Kernel(_apply_bytes, reads_bytes=True)


def compact(mask: Tensor) -> Tensor:
    """Packs a large flat uint8 mask of 0 and 1 into an eighth of its size. Bit k of the bytes holds the k-th eighth."""
    if len(mask) < _WORTH_PACKING or len(mask) % 64:
        return mask
    eighths = mask.view(torch.int64).view(8, -1)  # Eight bytes at a time, and no carry crosses from one to the next.
    packed = eighths[0].clone()
    for bit in range(1, 8):
        packed.add_(eighths[bit], alpha=1 << bit)
    return packed.view(torch.uint8)


def masked(gradient: Tensor, mask: Tensor, strides: tuple[int, ...]) -> Tensor:
    """The gradient, zeroed where the mask is. `mask` comes from `compact`, and `strides` give its memory order."""
    ordinary = gradient.stride() == strides and not torch.is_grad_enabled()
    values = flat(gradient) if ordinary else torch.ones(gradient.numel(), dtype=torch.uint8, device=mask.device)
    if len(mask) == len(values):
        passed = _by_bytes(values, mask) if ordinary else mask
    else:
        bits = 1 << torch.arange(8, dtype=torch.uint8, device=mask.device)[:, None]
        passed = (_by_bits if ordinary else _apply_bits)(values.view(8, -1), mask, bits)
    return shaped(passed, gradient) if ordinary else gradient * passed.as_strided(gradient.shape, strides)


class _StraightThrough(torch.autograd.Function):
    """Gives already computed values the gradient of `x`, wherever the mask is set."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor, values: list[Tensor]) -> Tensor:
        ctx.save_for_backward(compact(mask))
        ctx.strides = x.stride()
        if values:
            return values[0]
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return masked(gradient, ctx.saved_tensors[0], ctx.strides), None, None


def straight_through_where(x: Tensor, mask: Tensor, values: Tensor | None) -> Tensor:
    """`mask` is flat, in the order of the memory of `x`. Without `values`, `x` has been overwritten with them."""
    return _StraightThrough.apply(x, mask, [] if values is None else [values])
