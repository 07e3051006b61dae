"""Fits the layers' roundings and bias corrections in order, each to what the fitted layers before it really give."""

from collections import Counter
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from qat.engine.ops.weighted import LayerCall
from qat.engine.planning.plan import Site
from qat.engine.simulation import weighted
from qat.engine.simulation.quantizing import Quantizing
from qat.engine.simulation.rounded import on_float_kernels, simulated
from qat.engine.simulation.simulation import Simulation
from qat.support.distributed import many_ranks, over_ranks
from qat.support.progress import stage
from qat.tuning.calibration.bias_correction import bias_correction
from qat.tuning.calibration.rounding import tune_rounding
from qat.tuning.calibration.tape import Sides, Tape


class _Replay:
    """A tape that waits at a layer that is yet to be fitted. `site` is None once it has ended."""

    def __init__(self, tape: Tape, quantizing: Quantizing, unfitted: set[int]) -> None:
        self.quantizing, self.unfitted = quantizing, unfitted
        self.executions = Counter(entry.what.id for entry in tape.entries if isinstance(entry.what, Site))
        self.steps = tape.replay(quantizing.activation)
        self.resume(None)

    def resume(self, output: Tensor | None) -> None:
        self.site: Site | None = None
        self.sides: Sides | None = None
        try:
            site, sides = self.steps.send(output)  # type: ignore[arg-type]
            while site.id not in self.unfitted:
                site, sides = self.steps.send(self.quantizing.layer(site, sides.quantized, may_fold=False).value)
            self.site, self.sides = site, sides
        except StopIteration:
            pass


def _weight_on_all_ranks(site: Site, sides: Sequence[Sides], like: Tensor) -> Tensor:
    """A rank knows the weights of only the branches that it took."""
    assert site.layer is not None
    weight = sides[0].exact.weight.detach() if sides else like.new_full(site.layer.shape, -torch.inf)
    if many_ranks():
        shared = weight.to(torch.float32, copy=True)
        over_ranks([shared], dist.ReduceOp.MAX)
        return shared.to(weight.dtype)
    return weight


def _fit(quantizing: Quantizing, site: Site, sides: Sequence[Sides], runs_once: bool) -> Callable[[LayerCall], Tensor]:
    """Returns the fitted layer, as a function of a call."""
    adjustments, layer = quantizing.state.adjustments, site.layer
    assert layer is not None
    weight = _weight_on_all_ranks(site, sides, adjustments.state)
    filled = [each for each in sides if each.exact.input.numel()]
    if site.id in adjustments.tunable:
        tune_rounding(quantizing, site, weight, filled, refits=runs_once and not adjustments.shares_rounding(site.id))
    bias = sides[0].exact.bias if sides else None
    quantizing.refresh()  # The search has moved the weight's range.
    operands = quantizing.operands(site, weight, bias)
    fitted = simulated(layer, operands)
    corrects = site.id in adjustments.correctable
    if corrects and (correction := bias_correction(layer, filled, operands, weight, fitted.weight)) is not None:
        adjustments.set_correction(site.id, correction)
        operands = operands._replace(bias=quantizing.sources(site, weight, bias).bias)
        fitted = fitted._replace(bias=weighted.simulated_bias(operands))
    return lambda call: on_float_kernels(layer, call, fitted)


def fit_layers(simulation: Simulation, tapes: Sequence[Tape]) -> None:
    """Call it on every rank, with fake quantization on."""
    adjustments, quantizing = simulation.adjustments, Quantizing(simulation)
    sites = [s for s in simulation.plan.sites if s.id in adjustments.tunable or s.id in adjustments.correctable]
    unfitted, positions = {site.id for site in sites}, {site.id: index for index, site in enumerate(sites)}
    replays = [_Replay(tape, quantizing, unfitted) for tape in tapes]
    with stage("  fitting the layers", len(sites), outermost=False) as advance:
        while True:
            # Batches and ranks may take different branches. All go on with the earliest layer that any waits at.
            first = min((positions[each.site.id] for each in replays if each.site), default=len(sites))
            over_ranks([position := adjustments.state.new_tensor(first)], dist.ReduceOp.MIN)
            if position == len(sites):
                return
            site = sites[int(position)]
            waiting = [each for each in replays if each.site is site]
            repeats = adjustments.state.new_tensor(max((each.executions[site.id] for each in waiting), default=0))
            over_ranks([repeats], dist.ReduceOp.MAX)
            fitted = _fit(
                quantizing, site, [each.sides for each in waiting if each.sides], runs_once=bool(repeats == 1)
            )
            unfitted.remove(site.id)
            for replay in waiting:
                assert replay.sides is not None
                replay.resume(fitted(replay.sides.quantized))
            advance()
