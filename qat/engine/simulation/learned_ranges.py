"""Trains learned ranges with the model's own optimizer, whichever that is.

The methods are LSQ for weights (Esser et al. 2020, arXiv:1902.08153) and LSQ+ for activations (Bhalgat et al. 2020,
arXiv:2004.09576). Their gradients are in `rounded.py` and `numerics/activations.py`.

The papers make each scale a parameter. Here one parameter holds the pending update of every range's logarithm. It is
zero before each optimizer step, and is moved into the ranges after it. So weight decay has nothing to act on, in
whichever parameter group it lands, and a checkpoint needs only the ranges.
"""

from typing import Any

import torch
from torch import Tensor, nn

from qat.support.pytree import map_tensors

PARAMETER = "_qat_range_steps"
#: The parameter's update is multiplied by this, since a learning rate that suits weights moves ranges too slowly.
GAIN = 10.0


def join(optimizer: torch.optim.Optimizer, updates: nn.Parameter) -> None:
    """Adds the parameter to the optimizer's first group. A group of its own would break learning-rate schedulers."""
    if not any(updates is parameter for group in optimizer.param_groups for parameter in group["params"]):
        group = optimizer.param_groups[0]
        group["params"].append(updates)
        if "param_names" in group:
            group["param_names"].append(PARAMETER)


class _ZeroGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, updates: Tensor) -> Tensor:
        ctx.zeros = torch.zeros_like(updates)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return gradient, ctx.zeros


def with_zero_gradient(output: Any, updates: nn.Parameter) -> Any:
    """Makes the output depend on the parameter, with a gradient of zero.

    DDP fails on a parameter that gets no gradient, as this one would in a float or a frozen phase.
    """
    return map_tensors(lambda x: _ZeroGradient.apply(x, updates) if x.requires_grad else x, output)
