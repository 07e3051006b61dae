"""A linear layer that is applied step by step, with one weight gradient for all the steps."""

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
    """Gives each row its bias. The gradient of those rows is the outputs', which is all that the weight's needs."""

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
    """Autograd would build and add a whole weight gradient at every step, which costs more than the step."""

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
