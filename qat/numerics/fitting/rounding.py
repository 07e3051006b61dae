"""GPTQ (Frantar et al. 2022, arXiv:2210.17323): rounds weights so that their errors cancel on correlated inputs.

It is written with one Cholesky factor and no inverse, as LDLQ in QuIP (Chee et al. 2023, arXiv:2307.13304).
A weight is (groups, outputs, inputs) here, and each group has inputs of its own.
"""

import torch
from torch import Tensor

from qat.numerics.grid import to_integers

#: The share of each input's variance that is added to it: this, plus this times the inputs for each vector.
_DAMPING, _DAMPING_PER_INPUT = 0.005, 0.5
#: Columns that are rounded one by one, between two matrix products.
_BLOCK = 64


class Covariance:
    """That of a layer's inputs, damped and factored. It is GPTQ's Hessian.

    Args:
        products: (groups, inputs, inputs), the mean products of the inputs.
        count: How many input vectors those are from.
    """

    def __init__(self, products: Tensor, count: float) -> None:
        self.variances = variances = products.diagonal(dim1=1, dim2=2)
        size = variances.shape[1]
        # A few huge channels must not set the floor, which keeps a channel that was almost dead from being trusted.
        usual = variances.minimum(variances.kthvalue(max(size * 9 // 10, 1), dim=1, keepdim=True).values).mean(
            1, keepdim=True
        )
        floor = 0.01 * usual + 1e-5 * usual.mean() + 1e-30
        deviations = (variances + floor).sqrt()
        correlations = products / deviations[:, :, None] / deviations[:, None]
        correlations.diagonal(dim1=1, dim2=2).zero_()
        # The fewer vectors there are for each input, the more of a correlation is chance. Weak ones may be all chance.
        chance = size * (size - 1) / count
        noise_to_signal = chance / (correlations.square().sum((1, 2)) - chance).clamp(min=1e-30)
        least = _DAMPING + _DAMPING_PER_INPUT * size / count
        damped = 1 + noise_to_signal.clamp(least, 4 * least)[:, None]
        correlations.diagonal(dim1=1, dim2=2).copy_(damped)
        self.order = variances.argsort(dim=1, stable=True)
        correlations = self.sorted(self.sorted(correlations).mT)
        #: Lower triangular, with the inputs sorted by variance.
        self.factor = torch.linalg.cholesky(correlations).mul_(self.sorted(deviations[:, None]).mT)

    def sorted(self, weight: Tensor) -> Tensor:
        return weight.gather(2, self.order[:, None].expand_as(weight))

    def unsorted(self, weight: Tensor) -> Tensor:
        return torch.empty_like(weight).scatter_(2, self.order[:, None].expand_as(weight), weight)


def refit(covariance: Covariance, first: Tensor, second: Tensor) -> Tensor:
    """What to add to a weight so that it undoes the error that its inputs have already, by least squares.

    `first` and `second` are each half of the samples' share of the mean of `output error x input`. What they do not
    agree on is chance, so the result is shrunk by how much of it that is.
    """
    lower = covariance.factor
    halves = (torch.linalg.solve_triangular(lower, covariance.sorted(each).mT, upper=False) for each in (first, second))
    whitened = agreed(*halves)
    return covariance.unsorted(torch.linalg.solve_triangular(lower.mT, whitened, upper=True).mT)


def agreed(first: Tensor, second: Tensor) -> Tensor:
    """The sum of two independent estimates of half of a value, shrunk to the least expected squared error."""
    total = first + second
    trust = (4 * (first * second).sum() / total.square().sum().clamp(min=1e-30)).clamp(0, 1)
    return total.mul_(trust)


def gptq(weight: Tensor, scales: Tensor, limits: tuple[int, int], covariance: Covariance) -> tuple[Tensor, Tensor]:
    """Rounds the columns in turn, from the input with the most variance. Each makes up for the errors before it.

    Returns:
        The value that each weight was rounded from, in units of its scale, and each row's squared output error.
    """
    lower = covariance.factor
    pivots = lower.diagonal(dim1=1, dim2=2)
    shares = (lower / pivots[:, None]).mT.contiguous()
    # With the inputs first, each column is contiguous.
    weight, scales = (covariance.sorted(each).mT.contiguous() for each in (weight, scales.expand_as(weight)))
    moved, errors = weight.clone(), torch.zeros_like(weight)
    for end in range(weight.shape[1], 0, -_BLOCK):
        block = slice(max(end - _BLOCK, 0), end)
        moved[:, block] += shares[:, block, end:] @ errors[:, end:]
        recent = errors[:, block]
        columns = zip(
            *(x[:, block].split(1, dim=1) for x in (weight, scales, moved, errors, shares[..., block])), strict=True
        )
        for exact, scale, value, error, share in reversed(list(columns)):
            value += share @ recent
            torch.addcmul(exact, to_integers(value, scale, *limits), scale, value=-1, out=error)
    loss = (moved - weight).add_(errors).mul_(pivots[..., None]).square_().sum(1)
    return covariance.unsorted(moved.div_(scales).mT), loss
