"""Batch norm as a per-channel affine map, for folding, and batch norm with statistics over all ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def as_affine(
    mean: Tensor, variance: Tensor, gamma: Tensor | None, beta: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """(gain, shift), each (channels,) in fp32, such that frozen batch norm is `x * gain + shift`.

    That is `gain = gamma / sqrt(variance + eps)` and `shift = beta - mean * gain`.
    """
    gain = torch.rsqrt(variance.float() + eps)
    if gamma is not None:
        gain = gain * gamma.float()
    shift = -mean.float() * gain
    return gain, shift if beta is None else shift + beta.float()


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = x.contiguous().clone()
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _SumOverRanks.apply(gradient, ctx.group), None


def synchronized_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
    group: Any,
) -> Tensor:
    """`F.batch_norm` in training, over the batches of all ranks. Unlike torch's, it also runs on CPUs."""
    x = input.float()
    variance, mean = torch.var_mean(x, dim=[0, *range(2, x.dim())], correction=0)
    # The moments are in float64, because E[x²] - E[x]² loses the variance to cancellation in fp32.
    mean, local_count = mean.double(), x.numel() // x.shape[1]
    moments = torch.stack((torch.ones_like(mean), mean, variance + mean**2)) * local_count
    count, first, second = _SumOverRanks.apply(moments, group)
    mean = first / count
    variance = (second / count - mean**2).clamp(min=0)
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((variance * count / (count - 1)).to(running_var.dtype), momentum)
    gain, shift = as_affine(mean, variance, weight, bias, eps)
    shape = (-1, *[1] * (x.dim() - 2))
    return torch.addcmul(shift.view(shape), x, gain.view(shape)).to(input.dtype)
