"""Chooses where to clip a range. A narrower range rounds more finely, and clips more values."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.config.qconfig import Activations, Weights
from qat.numerics import weights
from qat.numerics.grid import to_integers

BINS = 2048
#: The share of the values that percentile calibration clips at each end.
PERCENTILE_TAIL = 1e-4
_GROUPED_PEAK = 0.95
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


def _squared_errors(weight: Tensor, scales: Tensor, spec: Weights, importance: Tensor | float) -> Tensor:
    return to_integers(weight, scales, *spec.integer_range).mul_(scales).sub_(weight).square_().mul_(importance)


def weight_peaks(rows: Tensor, spec: Weights, importance: Tensor | float = 1.0, cautious: bool = False) -> Tensor:
    """For each row, the clipping threshold with the least squared error, between 30% and 100% of its absmax.

    `importance` weighs each entry's error. A row in groups loses a fixed share, as `group_multiples` does the rest.
    `cautious` takes the error's fourth power, which clips less.
    """
    rows = rows.detach().float()
    peaks = rows.abs().amax(dim=1)
    if spec.group_size:
        return _GROUPED_PEAK * spec.reach / spec.peak * peaks
    # A lopsided grid must be wider than the absmax to hold a positive one. Over many layers, that loss would add up.
    tried = peaks * torch.linspace(1, 0.3, 15, device=rows.device)[:, None] * (spec.reach / spec.integer_range[1])
    scales = (tried / spec.reach).clamp(min=1e-30)[..., None]
    errors = torch.stack([_squared_errors(rows, s, spec, importance).pow_(1 + cautious).sum(1) for s in scales])
    return tried.gather(0, errors.argmin(dim=0, keepdim=True))[0]


def group_multiples(weight: Tensor, scale: Tensor, spec: Weights, importance: Tensor) -> Tensor:
    """For each group, the multiple of its row's scale with the least weighted squared error.

    A negative multiple mirrors a lopsided grid, so that its extra level is on the side that needs it.
    """
    size = spec.group_size
    assert size is not None
    stretch = spec.reach / spec.multiples / spec.integer_range[1]  # A lopsided grid reaches further on one side.
    unclipped = weights.group_multiples(weight, scale * stretch, spec)
    steps = range(-1, spec.multiples // 4 + 1)
    tried = torch.stack([(unclipped - step).clamp(1, spec.multiples) for step in steps])
    tried = torch.cat((tried, -tried)) if spec.is_lopsided else tried

    def by_group(multiples: Tensor) -> Tensor:
        errors = _squared_errors(weight, weights.entry_scales(weight, scale, spec, multiples), spec, importance)
        return F.avg_pool1d(errors.reshape(*weight.shape[:2], -1).sum(2), size, ceil_mode=True)

    return tried.gather(0, torch.stack(list(map(by_group, tried))).argmin(dim=0, keepdim=True))[0]
