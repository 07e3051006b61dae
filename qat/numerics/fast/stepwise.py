"""A linear layer that runs once per time step, and computes one weight gradient for all the time steps."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.numerics.fast import onednn


def _is_fast(x: Tensor, weight: Tensor) -> bool:
    large = len(x) * weight.numel() >= onednn.WORTH_A_KERNEL
    return large and x.dtype == weight.dtype and onednn.applies(x) and onednn.beats_mkl()


class _Offsets(torch.autograd.Function):
    """Expands the bias to one row for each output row of all time steps.

    Each time step adds its rows to its output, so backward receives the gradients of all the outputs at once. With the
    saved inputs, the weight's gradient is then a single product.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor, inputs: list[Tensor], rows: int) -> Tensor:
        ctx.inputs, ctx.weight = inputs, weight.detach()
        return bias.expand(rows, -1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, None, None]:  # type: ignore[override]
        if torch.is_grad_enabled():
            raise NotImplementedError("A quantized recurrent layer has no second derivative. Map it to None.")
        weight = None
        if ctx.needs_input_grad[0]:
            x = torch.cat(ctx.inputs).to(gradient.dtype)
            weight = onednn.weight_gradient(gradient, x) if _is_fast(x, ctx.weight) else gradient.t() @ x
        return weight, gradient.sum(0), None, None


class _FastStep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, offsets: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return onednn.float_product(x, weight, offsets[0])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, None]:  # type: ignore[override]
        return onednn.float_product(gradient, ctx.weight.t()) if ctx.needs_input_grad[0] else None, gradient, None


class StepwiseLinear:
    """A linear layer to call once per time step, in order. `rows_per_step` holds each time step's batch size.

    Plain autograd would build and add a whole weight gradient for each time step, which costs more than the rest of it.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, rows_per_step: Sequence[int]) -> None:
        self.weight, self.bias = weight, bias
        self.inputs: list[Tensor] = []
        self.offsets: Sequence[Tensor] = ()
        if not torch.compiler.is_compiling():
            bias = weight.new_zeros(len(weight)) if bias is None else bias
            offsets = _Offsets.apply(weight, bias, self.inputs, sum(rows_per_step))
            self.offsets = offsets.split(list(rows_per_step)) if len(rows_per_step) > 1 else [offsets]
            self.weight = weight.detach()

    def __call__(self, x: Tensor) -> Tensor:
        if not self.offsets:
            return F.linear(x, self.weight, self.bias)
        offsets = self.offsets[len(self.inputs)]
        self.inputs.append(x.detach())
        if _is_fast(x, self.weight):
            return _FastStep.apply(x, offsets, self.weight)
        return torch.addmm(offsets, x, self.weight.t())
