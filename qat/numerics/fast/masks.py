"""The mask of where gradients pass through fake quantization. A large one is saved as one bit per value."""

import functools
from typing import Any

import torch
from torch import Tensor

from qat.numerics.fast.compiled import Kernel, flat, shaped

#: A smaller mask is not worth the extra ops.
_WORTH_PACKING, _WORTH_A_KERNEL = 1 << 20, 1 << 15


def as_bytes(condition: Tensor) -> Tensor:
    """Inductor vectorizes float-to-uint8 stores, but not stores of bool."""
    return torch.where(condition, 1.0, 0.0).to(torch.uint8)


def _apply_bits(gradient: Tensor, packed: Tensor, bits: Tensor) -> Tensor:
    return gradient * (packed & bits).clamp(max=1)


def _apply_bytes(gradient: Tensor, mask: Tensor) -> Tensor:
    return gradient * mask


def _pack(eighths: Tensor) -> Tensor:
    packed = eighths[0].clone()
    for bit in range(1, 8):
        packed.add_(eighths[bit], alpha=1 << bit)
    return packed


_by_bits, _by_bytes = Kernel(_apply_bits, reads_bytes=True), Kernel(_apply_bytes, reads_bytes=True)
_packed = Kernel(_pack)


def compact(mask: Tensor) -> Tensor:
    """Packs a large uint8 mask of 0 and 1 into an eighth of its size. Bit k of the bytes holds the k-th eighth."""
    if (size := mask.numel()) < _WORTH_PACKING or size % 64:
        return mask
    # Eight bytes at a time, and no carry crosses from one to the next.
    return _packed(mask.view(-1).view(torch.int64).view(8, -1)).view(torch.uint8)


@functools.cache
def _bits(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return 1 << torch.arange(8, dtype=torch.uint8, device=device)[:, None]


def masked(gradient: Tensor, mask: Tensor, strides: tuple[int, ...]) -> Tensor:
    """The gradient, zeroed where the mask is. `mask` comes from `compact`, and `strides` give its memory order."""
    size = gradient.numel()
    is_packed = mask.numel() != size
    # Only a CPU converts all of the bytes before it multiplies.
    gains = is_packed or (size >= _WORTH_A_KERNEL and gradient.is_cpu)
    if gains and gradient.stride() == strides and not torch.is_grad_enabled():
        values = flat(gradient)
        passed = _by_bits(values.view(8, -1), mask, _bits(mask.device)) if is_packed else _by_bytes(values, flat(mask))
        return shaped(passed, gradient)
    if is_packed:
        mask = (mask & _bits(mask.device)).clamp(max=1)
    return gradient * mask.as_strided(gradient.shape, strides)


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
    """`mask` is contiguous, in the order of the memory of `x`. Without `values`, `x` has been overwritten with them."""
    return _StraightThrough.apply(x, mask, [] if values is None else [values])
