"""Gathers per-channel statistics over all the calibration data, and picks the factors from them."""

import math

import torch
import torch.distributed as dist
from torch import Tensor

from qat.engine.planning.plan import Site
from qat.engine.simulation.simulation import Simulation
from qat.numerics.activations import as_observed
from qat.numerics.fitting.equalization import Channels, Reader, best_factors
from qat.numerics.gates import on_factor_grid
from qat.support.distributed import over_ranks
from qat.tuning.calibration.measuring import by_channel

#: With fewer values per channel, their extremes say too little about the data that is to come.
_ENOUGH_VALUES = 128


class ChannelStatistics:
    """The per-channel extremes and moments of each activation that can be equalized."""

    def __init__(self, simulation: Simulation) -> None:
        self.plan, self.grids = simulation.plan, simulation.ranges.grids()[0]
        self.layouts = {i: q.factors for i, q in enumerate(self.plan.quantizers) if q.factors}
        sizes = {index: self.plan.factor_groups[group] for index, (group, _) in self.layouts.items()}
        #: By quantizer: (-min, max), and (count, sum, sum of squares).
        self.extremes = {index: self.grids.new_zeros(2, size) for index, size in sizes.items()}
        self.moments = {index: self.grids.new_zeros(3, size, dtype=torch.double) for index, size in sizes.items()}
        self.weights: dict[int, Tensor] = {}

    def activation(self, quantizer: int, x: Tensor) -> None:
        if quantizer not in self.layouts:
            return
        rows = by_channel(as_observed(x.float(), self.grids[quantizer], None), self.layouts[quantizer][1])
        count = rows.numel() // rows.shape[1]
        first, second = rows.sum((0, 2)), rows.square().sum((0, 2))
        if float(second.sum()) < math.inf:
            found = torch.stack((-rows.amin((0, 2)), rows.amax((0, 2))))
            self.extremes[quantizer] = torch.maximum(self.extremes[quantizer], found)
            self.moments[quantizer] += torch.stack((torch.full_like(first, count), first, second))

    def weight(self, site: Site, weight: Tensor) -> None:
        self.weights[site.id] = weight

    def factors(self) -> dict[int, Tensor]:
        """The factors of each group of quantizers that gains from them. All ranks get the same."""
        over_ranks(self.extremes.values(), dist.ReduceOp.MAX)
        over_ranks(self.moments.values())
        readers: dict[int, list[Reader]] = {}
        for site in self.plan.sites:
            if site.layer and site.inputs and site.id in self.weights:
                spec = site.layer.spec
                reader = Reader(self.weights[site.id], spec.integer_range[1], spec.per_channel)
                readers.setdefault(site.inputs[0].quantizer, []).append(reader)
        members: dict[int, list[Channels]] = {}
        for index, (group, _) in self.layouts.items():
            negated_low, high = self.extremes[index]
            count, first, second = self.moments[index]
            if count[0] >= _ENOUGH_VALUES:
                variance = (second / count - (first / count) ** 2).clamp(min=0).float()
                intervals = self.plan.quantizers[index].spec.steps
                members.setdefault(group, []).append(
                    Channels(-negated_low, high, variance, intervals, readers.get(index, ()))
                )
        chosen = [self.grids.new_ones(size) for size in self.plan.factor_groups]
        has_gates = any(site.gate for site in self.plan.sites)
        for group, activations in members.items():
            if (factors := best_factors(activations)) is not None:
                chosen[group] = on_factor_grid(factors) if has_gates else factors
        over_ranks(chosen, dist.ReduceOp.MIN)  # A rank knows the weights of only the branches that it took.
        return {group: factors for group, factors in enumerate(chosen) if factors.min() < 1}

    def ends(self, quantizer: int, factors: Tensor) -> Tensor:
        """The quantizer's (-min, max) after dividing by these factors, or -inf if no data reached it."""
        return torch.where(
            self.moments[quantizer][0, 0] > 0, (self.extremes[quantizer] / factors).amax(dim=1), -math.inf
        )
