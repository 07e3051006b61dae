"""GPTQ (Frantar et al. 2022, arXiv:2210.17323): rounds weights so that their errors cancel on correlated inputs.

GPTQ replaces the weights with their rounded values. We return a nudge instead: an offset that is added to the float
weight before plain rounding, so that the weight itself is unchanged and can go on training.
"""

import torch
from torch import Tensor

from qat.numerics.grid import to_integers

#: GPTQ's dampening. It is added to the covariance's diagonal, as a share of its mean, so that a small sample is not
#: trusted too far.
_DAMPING = 0.01


def nudges(rows: Tensor, scales: Tensor, limits: tuple[int, int], covariance: Tensor) -> Tensor:
    """What to add to the weights so that plain rounding gives a small error in the layer's output.

    The columns are rounded in order. Each one's error is spread over the later columns, as far as their inputs can
    predict its input.

    Args:
        rows: The weight, as (groups, outputs, inputs). The groups are those of a convolution.
        scales: The scale of each entry, in the same shape.
        limits: The lowest and the highest integer.
        covariance: That of the inputs, as (groups, inputs, inputs). It is GPTQ's Hessian.
    """
    size = covariance.shape[-1]
    mean_variance = covariance.diagonal(dim1=1, dim2=2).mean(1).clamp(min=1e-30)[:, None, None]
    damped = covariance / mean_variance + _DAMPING * torch.eye(size, device=rows.device)
    upper = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(damped)), upper=True)
    shares = (upper / upper.diagonal(dim1=1, dim2=2)[..., None]).float()
    moved = rows.clone()
    for i in range(size - 1):
        column, scale = moved[..., i : i + 1], scales[..., i : i + 1]
        error = column - to_integers(column, scale, *limits) * scale
        moved[..., i + 1 :] -= error * shares[:, None, i, i + 1 :]
    return moved - rows
