"""A linear layer that is applied step by step, with one weight gradient for all the steps."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class _Offsets(torch.autograd.Function):
    """Gives each row its bias. The gradient of those rows is the outputs', which is all that the weight's needs."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor, inputs: list[Tensor], rows: int) -> Tensor:
        ctx.inputs = inputs
        return bias.expand(rows, -1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, None, None]:  # type: ignore[override]
        weight = gradient.t() @ torch.cat(ctx.inputs).to(gradient.dtype) if ctx.needs_input_grad[0] else None
        return weight, gradient.sum(0), None, None


class StepwiseLinear:
    """Autograd would build and add a whole weight gradient at every step, which costs more than the step."""

    def __init__(self, weight: Tensor, bias: Tensor | None, rows_per_step: Sequence[int]) -> None:
        self.weight, self.bias = weight, bias
        self.inputs: list[Tensor] = []
        self.offsets: Sequence[Tensor] = ()
        if len(rows_per_step) > 1 and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            bias = weight.new_zeros(len(weight)) if bias is None else bias
            self.offsets = _Offsets.apply(weight, bias, self.inputs, sum(rows_per_step)).split(list(rows_per_step))
            self.transposed = weight.detach().t()

    def __call__(self, x: Tensor) -> Tensor:
        if not self.offsets:
            return torch.nn.functional.linear(x, self.weight, self.bias)
        self.inputs.append(x.detach())
        return torch.addmm(self.offsets[len(self.inputs) - 1], x, self.transposed)
