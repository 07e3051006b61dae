"""Chooses where to clip a range. A narrower range rounds more finely, and clips more values."""

import torch
from torch import Tensor

from qat.config.qconfig import Activations, Weights
from qat.numerics.grid import to_integers

BINS = 2048
#: The share of the values that percentile calibration clips at each end.
PERCENTILE_TAIL = 1e-4
_TRIED = 64  # Candidates for each end of a range.


def histogram(x: Tensor, low: float, high: float) -> Tensor:
    """Counts over [low, high], without the zeros, which every grid holds exactly."""
    # Not `histc`, which a GPU refuses in deterministic mode. Zeros go into a bin past the last.
    bins = ((x.float() - low) / (high - low) * BINS).clamp(0, BINS - 1).masked_fill(x == 0, BINS)
    return torch.bincount(bins.flatten().int(), minlength=BINS + 1)[:BINS].double()


def activation_ends(counts: Tensor, low: float, high: float, spec: Activations) -> Tensor:
    """The best (-low, high) by `spec.calibration`, from a histogram over [low, high], which must include 0."""
    edges = torch.linspace(low, high, BINS + 1, dtype=torch.double, device=counts.device)
    if spec.calibration == "percentile":
        below = counts.cumsum(0) / counts.sum()
        first, last = torch.searchsorted(below, below.new_tensor([PERCENTILE_TAIL, 1 - PERCENTILE_TAIL]))
        return torch.stack((-edges[first], edges[last + 1])).clamp(min=0).float()
    centres = (edges[1:] + edges[:-1]) / 2
    shares = torch.linspace(1, 0, _TRIED + 1, dtype=torch.double, device=counts.device)[:-1] ** 2
    lows, highs = low * shares, high * shares
    # The squared error of each pair of ends is what each end clips, plus scale² / 12 of rounding for every value.
    clipped = [(beyond.clamp(min=0) ** 2) @ counts for beyond in (lows[:, None] - centres, centres - highs[:, None])]
    width = 2 * torch.maximum(-lows[:, None], highs) if spec.symmetric else highs - lows[:, None]
    error = clipped[0][:, None] + clipped[1] + counts.sum() * (width / spec.steps) ** 2 / 12
    best = error.argmin()
    return torch.stack((-lows[best // _TRIED], highs[best % _TRIED])).float()


def weight_peaks(rows: Tensor, spec: Weights) -> Tensor:
    """For each row, the clipping threshold with the least squared error, between 30% and 100% of its absmax."""
    rows = rows.detach().float()
    lowest, highest = spec.integer_range
    tried = rows.abs().amax(dim=1) * torch.linspace(1, 0.3, 15, device=rows.device)[:, None]
    scales = (tried / highest).clamp(min=1e-30)[..., None]
    rounded = (to_integers(rows, scale, lowest, highest) * scale for scale in scales)
    errors = torch.stack([(each - rows).square().sum(1) for each in rounded])
    return tried.gather(0, errors.argmin(dim=0, keepdim=True))[0]
