"""Gathers per-channel statistics over all the calibration data, and picks the factors from them."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from qat.engine.ops.weighted import LayerCall
from qat.engine.planning.plan import Plan, Site
from qat.engine.simulation.adjustments import plain_layers
from qat.engine.simulation.simulation import Simulation
from qat.numerics.activations import BYPASSING, Factors
from qat.numerics.fitting.equalization import Channels, Reader, best_factors, fires_rarely
from qat.numerics.gates import on_factor_grid
from qat.support.distributed import over_ranks
from qat.tuning.calibration.measuring import by_channel

#: With fewer values per channel, their extremes say too little about the data that is to come.
_ENOUGH_VALUES = 128


class _Tally:
    """The per-channel extremes and moments of one activation."""

    def __init__(self, like: Tensor, channels: int) -> None:
        #: (-min, max), and (count, sum, sum of squares).
        self.extremes, self.moments = like.new_zeros(2, channels), like.new_zeros(3, channels, dtype=torch.double)

    def add(self, rows: Tensor) -> None:
        """`rows` is (before, channels, after)."""
        first, second = (
            rows.sum((0, 2)),
            torch.linalg.vector_norm(rows, dim=2).square_().sum(0) if rows.shape[2] > 1 else rows.square().sum((0, 2)),
        )
        if float(second.sum()) < math.inf:
            self.extremes = torch.maximum(self.extremes, torch.stack((-rows.amin((0, 2)), rows.amax((0, 2)))))
            self.moments += torch.stack((torch.full_like(first, rows.numel() // len(first)), first, second))

    def channels(self, intervals: int, readers: Sequence[Reader]) -> Channels | None:
        count, first, second = self.moments
        variance = (second / count - (first / count) ** 2).clamp(min=0).float()
        found = Channels(-self.extremes[0], self.extremes[1], variance, intervals, readers)
        return found if count[0] >= _ENOUGH_VALUES else None


class ChannelStatistics:
    """Tallies each activation that can be equalized: those with a quantizer, and the inputs of dynamic layers."""

    def __init__(self, simulation: Simulation) -> None:
        self.plan, self.grids = simulation.plan, simulation.ranges.grids()[0]
        self.layouts = {i: q.factors for i, q in enumerate(self.plan.quantizers) if q.factors}
        self.by_quantizer = {i: _Tally(self.grids, self.plan.factor_groups[g]) for i, (g, _) in self.layouts.items()}
        self.by_site = {id: _Tally(self.grids, k.shape[1]) for id, k in plain_layers(self.plan).items() if k.equalize}
        self.weights: dict[int, Tensor] = {}
        #: The quantizers whose values `fires_rarely`. `factors` finds them.
        self.rarely_firing: set[int] = set()

    def activation(self, quantizer: int, x: Tensor) -> None:
        if quantizer in self.layouts:
            useful = self.plan.quantizers[quantizer].useful
            observed = x.float() if useful == (None, None) else x.float().clamp(*useful)
            self.by_quantizer[quantizer].add(by_channel(observed, self.layouts[quantizer][1]))

    def call(self, site: Site, call: LayerCall) -> None:
        if site.id in self.by_site and call.input.numel():
            self.by_site[site.id].add(by_channel(call.input.float(), -1))

    def weight(self, site: Site, weight: Tensor) -> None:
        self.weights[site.id] = weight

    def _reader(self, site: Site) -> Reader:
        assert site.layer is not None
        return Reader(self.weights[site.id], site.layer.spec.integer_range[1], site.layer.spec.per_channel)

    def factors(self) -> tuple[dict[int, Tensor], dict[int, Factors]]:
        """Those that gain enough: by group of quantizers, and by dynamic layer. All ranks get the same."""
        tallies = [*self.by_quantizer.values(), *self.by_site.values()]
        over_ranks([each.extremes for each in tallies], dist.ReduceOp.MAX)
        over_ranks([each.moments for each in tallies])
        known = [site for site in self.plan.sites if site.layer and site.id in self.weights]
        readers: dict[int, list[Reader]] = {}
        for site in (site for site in known if site.inputs):
            readers.setdefault(site.inputs[0].quantizer, []).append(self._reader(site))
        members: dict[int, list[Channels]] = {}
        is_rare = self.grids.new_zeros(len(self.plan.quantizers))
        for index, (group, _) in self.layouts.items():
            if channels := self.by_quantizer[index].channels(
                self.plan.quantizers[index].spec.steps, readers.get(index, ())
            ):
                members.setdefault(group, []).append(channels)
                is_rare[index] = fires_rarely(channels)
        shared = {group: self.grids.new_ones(size) for group, size in enumerate(self.plan.factor_groups)}
        has_gates, bypassable = any(site.gate for site in self.plan.sites), bypassable_groups(self.plan)
        for group, activations in members.items():
            factors = best_factors(activations, group in bypassable)
            shared[group] = on_factor_grid(factors) if has_gates else factors
        own = {id: torch.ones_like(tally.extremes[0]) for id, tally in self.by_site.items()}
        by_token = self.grids.new_zeros(len(self.plan.sites))
        for position, site in enumerate(self.plan.sites):
            if site.id not in own or site.layer is None or site.id not in self.weights:
                continue
            if channels := self.by_site[site.id].channels(255, [self._reader(site)]):
                by_token[position] = fires_rarely(channels) and may_bypass(site, self.plan)
                own[site.id] = best_factors([channels], may_bypass(site, self.plan))
        # A rank knows the weights of only the branches that it took.
        chosen = [*shared.values(), *own.values()]
        bypassing = [(factors >= BYPASSING).float() for factors in chosen]
        over_ranks(chosen, dist.ReduceOp.MIN)
        over_ranks([*bypassing, by_token, is_rare], dist.ReduceOp.MAX)
        self.rarely_firing = {index for index, flag in enumerate(is_rare.tolist()) if flag}
        for factors, bypasses in zip(chosen, bypassing, strict=True):
            factors.masked_fill_(bypasses > 0, BYPASSING)
        scaled = {site.id for site, flag in zip(self.plan.sites, by_token.tolist(), strict=True) if flag}
        changing = {id: Factors(own[id], -1, by_token=id in scaled) for id in {*_changing(own), *scaled}}
        return _changing(shared), changing

    def ends(self, quantizer: int, factors: Tensor) -> Tensor:
        """The quantizer's (-min, max) after dividing by these factors, or -inf if no data reached it."""
        tally = self.by_quantizer[quantizer]
        return torch.where(tally.moments[0, 0] > 0, (tally.extremes / factors).amax(dim=1), -math.inf)


def _changing(factors: dict[int, Tensor]) -> dict[int, Tensor]:
    return {key: values for key, values in factors.items() if (values != 1).any()}


def may_bypass(site: Site, plan: Plan) -> bool:
    """Whether a float product can be added to the layer's result: it is a linear layer that writes floats."""
    layer, row = site.layer, site.weighted
    is_linear = layer is not None and row is not None and row.kind == "product" and layer.fold is None
    is_by_row = layer is not None and layer.by_row
    return is_linear and not (is_by_row or plan.takes_gradients or site.id in plan.rounded_layers())


def bypassable_groups(plan: Plan) -> set[int]:
    """The groups of factors whose values arrive in float, and go only into layers that `may_bypass`."""
    barred = {site.output for site in plan.sites}
    barred |= {e.quantizer for site in plan.sites for e in site.inputs if not (e.own and may_bypass(site, plan))}
    groups = [(index, each.factors[0]) for index, each in enumerate(plan.quantizers) if each.factors]
    return {group for _, group in groups} - {group for index, group in groups if index in barred}
