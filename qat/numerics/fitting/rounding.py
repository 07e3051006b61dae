"""Rounding that makes up for its own errors, where a layer's inputs are correlated."""

import torch
from torch import Tensor

from qat.numerics.grid import to_integers

#: Added to the covariance's diagonal, as a share of its mean, so that a small sample is not trusted too far.
_DAMPING = 0.01


def nudges(rows: Tensor, steps: Tensor, limits: tuple[int, int], covariance: Tensor) -> Tensor:
    """What to add to the weights so that plain rounding gives a small error in the layer's output.

    The inputs are rounded one after the other, and each error goes into the weights of those still to come, as far
    as they can predict that input. `rows` and `steps` are (groups, outputs, inputs); `covariance` is per group.
    """
    size = covariance.shape[-1]
    level = covariance.diagonal(dim1=1, dim2=2).mean(1).clamp(min=1e-30)[:, None, None]
    damped = covariance / level + _DAMPING * torch.eye(size, device=rows.device)
    upper = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(damped)), upper=True)
    shares = (upper / upper.diagonal(dim1=1, dim2=2)[..., None]).float()
    moved = rows.clone()
    for i in range(size - 1):
        column, step = moved[..., i : i + 1], steps[..., i : i + 1]
        error = column - to_integers(column, step, *limits) * step
        moved[..., i + 1 :] -= error * shares[:, None, i, i + 1 :]
    return moved - rows
