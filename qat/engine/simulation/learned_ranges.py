"""Learned ranges (LSQ and LSQ+) in any optimizer.

One parameter holds, for each range, the step that the optimizer is about to make. It is zero going into every step
and is then folded into the ranges. So weight decay has nothing to act on, in whichever group it lands, and a
checkpoint needs nothing but the ranges.
"""

from typing import Any

import torch
from torch import Tensor, nn

from qat.support.pytree import map_tensors

PARAMETER = "_qat_range_steps"
#: A step of the parameter moves a range's logarithm by this many times as much: Adam's steps are sized for weights.
GAIN = 10.0


def join(optimizer: torch.optim.Optimizer, steps: nn.Parameter) -> None:
    """Into the first group, since a group of its own would upset the schedulers."""
    if not any(steps is parameter for group in optimizer.param_groups for parameter in group["params"]):
        group = optimizer.param_groups[0]
        group["params"].append(steps)
        if "param_names" in group:
            group["param_names"].append(PARAMETER)


class _Using(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, steps: Tensor) -> Tensor:
        ctx.zeros = torch.zeros_like(steps)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return gradient, ctx.zeros


def with_zero_gradient(output: Any, steps: nn.Parameter) -> Any:
    """DDP stops at a parameter that gets no gradient, as this one would in a float or a frozen phase."""
    return map_tensors(lambda x: _Using.apply(x, steps) if x.requires_grad else x, output)
