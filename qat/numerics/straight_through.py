"""The straight-through estimator (Bengio et al. 2013, arXiv:1308.3432): backward treats rounding as the identity."""

from typing import Any

import torch
from torch import Tensor

from qat.support.torch_private import is_plain, with_history_of


class _Substitute(torch.autograd.Function):
    """Stands `values` in for `x`, and passes the gradient straight to `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, values: list[Tensor]) -> Tensor:
        return values[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return gradient, None


def straight_through(x: Tensor, values: Tensor, may_be_sparse: bool = False) -> Tensor:
    """Returns `values`, the rounded form of `x`, and passes their gradient to `x` unchanged."""
    if torch.compiler.is_compiling():
        return values + (x - x.detach())
    if not (x.requires_grad and torch.is_grad_enabled()):
        return values
    return with_history_of(x, values) if is_plain(x) and not may_be_sparse else _Substitute.apply(x, [values])
