"""Compares a file with its simulation step by step.

End to end, one tie that rounds the other way changes all later rounding, so no tolerance is both safe and tight. Here
the file runs once with its taps as outputs. The simulation then goes on from the file's value at each tap, so that
each of its steps starts from what the file's did.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qat.config.limits import Limits
from qat.engine.intercept.places import here
from qat.engine.ops.recurrent import RecurrentCall
from qat.engine.ops.weighted import LayerCall
from qat.engine.planning.plan import Layer, Site
from qat.engine.simulation.handler import Handler, Quantize
from qat.engine.simulation.quantizing import Quantizing
from qat.engine.simulation.remembering import Remembering, Results
from qat.engine.simulation.simulation import Simulation
from qat.engine.simulation.weighted import equalized_input, with_factors
from qat.engine.tracing.op_facts import MASK_LEVEL
from qat.exporting.capture import flat_call
from qat.exporting.capture.detection import traceable_detection
from qat.exporting.capture.dynamic_shapes import fresh
from qat.exporting.capture.taps import CHOICE, Tapping, Taps, sweep_key
from qat.exporting.interface.loaded_model import Tapped
from qat.exporting.interface.packed_sequences import NotingBatchSizes
from qat.numerics.activations import UNIT_SCALE, Factors, own_grid, token_peaks
from qat.numerics.grid import FLOOR, USEFUL_LOW
from qat.numerics.straight_through import straight_through
from qat.support.examples import Example
from qat.support.pytree import map_tensors

#: A value may round the other way if it lies this close to a tie, in levels. Wide grids add float's own error.
_NEAR_TIE, _PER_LEVEL = 0.005, 5e-5
#: The relative error of a float value: after one layer, after any float ops, and after one step of a recurrent cell.
_AFTER_LAYER, _AFTER_FLOAT_OPS, _AFTER_CELL = 1e-4, 1e-3, 3e-4
#: A cell's inner values are no taps, so a tie there does change some of its results, and the cell state keeps that.
#: The first time steps count, and in a typical one this share of the units may be off.
_TIME_STEPS, _UNITS_OFF = 12, 0.01
#: What a quantized recurrent op returns has gone through all its time steps.
_AFTER_SEQUENCE = 0.25


class Steps:
    """For each step, the largest share of its values that was off in any comparison."""

    def __init__(self, tolerance: float = Limits.step_tolerance) -> None:
        self.tolerance = tolerance
        self.shares: dict[str, float] = {}

    def add(self, name: str, share: float) -> None:
        self.shares[name] = max(self.shares.get(name, 0.0), share)

    @property
    def failing(self) -> dict[str, float]:
        """In the model's order."""
        return {name: share for name, share in self.shares.items() if share > self.tolerance}

    def failures(self) -> list[str]:
        if not (failing := self.failing):
            return []
        (name, share), *others = failing.items()
        more = f", as are those of {len(others)} later steps" if others else ""
        return [
            f"its values differ from the simulation's at {name}: {share:.2%} of them are off{more} "
            "(leave that layer in float, or use another runtime or format; step_tolerance=1 would accept it)"
        ]

    def summary(self) -> dict[str, Any]:
        largest = max(self.shares.values(), default=0.0)
        return {"checked": len(self.shares), "share_off": largest, "tolerance": self.tolerance, "failing": self.failing}


def _off(got: Tensor, expected: Tensor, relative: float, more: Tensor | float = 0.0) -> Tensor:
    """Where `got` is further off than `relative` times the value and the tensor's typical size, plus `more`."""
    if not expected.is_floating_point():
        return got != expected
    ordinary = torch.where(expected.abs() < -MASK_LEVEL, expected, 0)
    allowed = relative * (expected.abs().nan_to_num(0, 0, 0) + ordinary.square().mean().sqrt()) + more + 1e-30
    return ~(((got - expected).abs() <= allowed) | (got == expected) | (got.isnan() & expected.isnan()))


def _share(off: Tensor) -> float:
    return int(off.count_nonzero()) / max(off.numel(), 1)


def _beyond_ties(shares_by_row: Tensor, site: Site) -> float:
    """A tie changes one unit of a static cell, and a whole row of a dynamic one. So the worst rows are left out."""
    ordered = shares_by_row.sort().values
    share = ordered.median() if site.status == "dynamic" else ordered[: math.ceil(0.85 * len(ordered))].mean()
    return float(share) if share > _UNITS_OFF else 0.0


class _Comparing(Taps):
    """Compares each tap with the file's value, and goes on from that. Gradients pass, as `forward` may take some."""

    def __init__(self, simulation: Simulation, values: dict[str, Tensor | None], steps: Steps) -> None:
        super().__init__(simulation.plan, at_choices=any(key.startswith(CHOICE) for key in values))
        self.plan, self.values, self.steps = simulation.plan, values, steps
        self.quantizing, self.packing = Quantizing(simulation), NotingBatchSizes()

    def _files(self, key: str, name: str, like: Tensor) -> Tensor | None:
        """The file's value in the layout of `like`. None where there is none to compare with."""
        if self.values and key not in self.values:
            return None  # Nothing depends on it, so the file leaves it out.
        value, rows = self.values.get(key), self.packing.batch_sizes
        if value is not None and value.shape != like.shape and rows is not None and not len(value) % rows[0]:
            # A file keeps the padding of a packed sequence.
            value = value.unflatten(0, (-1, int(rows[0])))[: len(rows)][torch.arange(int(rows[0])) < rows[:, None]]
        if value is None or value.shape != like.shape:
            self.steps.add(name, 1.0)
            return None
        return torch.empty_like(like).copy_(value)

    def rounded(self, key: str, quantizer: int, x: Tensor, inner: Handler) -> Tensor:
        planned = self.plan.quantizers[quantizer]
        if (got := self._files(key, planned.name, x)) is None:
            return inner.activation(quantizer, x)
        grid, factors = self.quantizing.grids[quantizer], self.quantizing.factors.get(quantizer)
        scale, lowest, highest = grid[:FLOOR]
        own_scale = scale * factors.over(x) if factors else scale
        exact = x.detach().clamp(*grid[FLOOR:USEFUL_LOW]).div_(own_scale).clamp_(lowest, highest)
        levels, slack = got.div_(scale), _NEAR_TIE + _PER_LEVEL * planned.spec.steps
        # OpenVINO only clamps a value of more than 8 bits, which is finer still.
        integers = levels.clone() if planned.spec.wide else levels.round()
        off = (exact.sub_(levels).abs_() > 0.5 + slack) | ~(levels.sub_(integers).abs_() <= slack)
        self.steps.add(planned.name, _share(off))
        return straight_through(inner.activation(quantizer, x) if x.requires_grad else x, integers.mul_(own_scale))

    def input(self, key: str, site: Site, x: Tensor) -> Tensor:
        if (got := self._files(key, f"{site.name} input", x)) is not None:
            self.steps.add(f"{site.name} input", _share(_off(got, x, _AFTER_FLOAT_OPS)))
        return x if got is None else straight_through(x, got)

    def output(self, key: str, site: Site, x: Tensor, call: LayerCall | None) -> Tensor:
        if (got := self._files(key, site.name, x)) is None:
            return x
        if call is not None:
            off = _off(got, x, _AFTER_LAYER)
            if site.layer and site.status == "dynamic" and off.any():
                off = _off(got, x, _AFTER_LAYER, _effect_of_ties(call, site.layer, self.quantizing.input_factors(site)))
            share = _share(off)
        elif site.status not in ("int8", "dynamic"):
            share = _share(_off(got, x, _AFTER_FLOAT_OPS))
        elif site.op.endswith("_cell"):
            share = _beyond_ties(_off(got, x, _AFTER_CELL).float().mean(-1).flatten(), site)
        else:
            share = float(bool((got - x).norm() > _AFTER_SEQUENCE * x.norm()))
        self.steps.add(site.name, share)
        return straight_through(x, got)

    def choose(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        step = f"what {name} reads {here()._replace(op=None, file=None)}"

        def follow(x: Tensor) -> Tensor:
            if x.dtype != torch.float32 or (got := self._files(self.key(CHOICE), step, x)) is None:
                return x
            self.steps.add(step, _share(_off(got, x, _AFTER_FLOAT_OPS)))
            return got

        args = map_tensors(follow, args)
        if name == "topk":
            return _stable_topk(*args, **kwargs)
        return function(*args, **kwargs)


def _stable_topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """Of equal values, ONNX takes the first, and torch any."""
    values, indices = x.sort(dim=dim, descending=largest, stable=True)
    return torch.return_types.topk((values.narrow(dim, 0, k), indices.narrow(dim, 0, k)))


def _effect_of_ties(call: LayerCall, layer: Layer, factors: Factors | None) -> Tensor:
    """How far each result of a dynamic layer moves if the inputs that lie on a tie round the other way."""
    x, weight = equalized_input(call.input, factors), with_factors(call.weight, factors)
    by_token = factors is not None and factors.by_token
    scale = token_peaks(x) * UNIT_SCALE if by_token else own_grid(x, layer.by_row)[0]
    on_tie = ((x / scale).frac().abs() - 0.5).abs() < 2e-4
    # Rounding may raise a weight by half a level, which is at most half of its row's absmax.
    bound = weight.abs() + weight.abs().amax(1, keepdim=True) / 2
    return (call.run(on_tie * scale, bound, None) - call.run(0 * call.input, bound, None)).abs()


class _Following(Remembering):
    """Inside a quantized recurrent op, each time step starts from the hidden state that the file had."""

    def __init__(self, simulation: Simulation, weights: Results, taps: _Comparing) -> None:
        super().__init__(simulation, weights)
        self.taps = taps

    def recurrent(self, site: Site | None, call: RecurrentCall, quantize: Quantize) -> Any:
        execution = self.taps.counts["recurrences"]
        self.taps.counts["recurrences"] += 1
        keys = [sweep_key(execution, index) for index in range(len(site.sweeps) if site else 0)]
        found = [self.taps.values.get(key) for key in keys]
        #: By the site of a sweep's matrix: the sweep's index, and which of its matrices that is.
        self.matrices: dict[int, tuple[int, int]] = {}
        if site is None or any(value is None for value in found):
            return super().recurrent(site, call, quantize)
        self.call, self.sequences = call, [value for value in found if value is not None]
        self.matrices = {
            id: (i, which) for i, sweep in enumerate(site.sweeps) for which, id in enumerate(sweep.matrices)
        }
        times, batch = self.sequences[0].shape[:2]
        rows = torch.full((times,), batch) if call.batch_sizes is None else call.batch_sizes
        self.running, self.time = torch.arange(batch) < rows[:, None], Counter[int]()
        self.units_off: dict[int, list[Tensor]] = {index: [] for index in range(len(keys))}
        result = super().recurrent(site, call, quantize)
        for index, shares in self.units_off.items():
            name = self.index.active[site.sweeps[index].matrices[0]].name.removesuffix(" ih")
            self.taps.steps.add(name, _beyond_ties(torch.cat(shares), site) if shares else 0.0)
        return result

    def matrix_input(self, quantize: Quantize, id: int, x: Tensor) -> Tensor:
        index, which = self.matrices.get(id, (0, 0))
        if which == 0 and index:
            below = torch.cat(self.sequences[index - self.call.directions : index], dim=2)
            x = below[: len(self.running)][self.running]
        elif which == 1:
            x = self._hidden_state(index, x)
        return super().matrix_input(quantize, id, x)

    def _hidden_state(self, index: int, simulated: Tensor) -> Tensor:
        before, rows = self.time[index] - 1, torch.arange(len(simulated))
        self.time[index] += 1
        if before < 0:
            return simulated
        times = self.running.sum(0)[rows] - 1 - before if index % self.call.directions else before
        got = self.sequences[index][times, rows]
        if before < _TIME_STEPS:
            self.units_off[index].append(_off(got, simulated, _AFTER_CELL).float().mean(1))
        return got


def compare_steps(
    steps: Steps, network: nn.Module, simulation: Simulation, weights: Results, tapped: Tapped, example: Example
) -> Sequence[Tensor]:
    """Adds one call to `steps`, and returns the file's outputs. `example` is `as_in_file`."""
    runtime, signature = tapped.runtime, tapped.runtime.signature
    results = runtime.outputs(runtime.inputs(example))
    outputs = results[: len(signature.outputs)]
    found = dict(zip(tapped.keys, results[len(outputs) :], strict=True))
    taps = _Comparing(simulation, {key: found.get(key) for key in runtime.steps}, steps)
    with (
        simulation.handled_by(lambda: Tapping(_Following(simulation, weights, taps), taps)),
        taps.packing,
        traceable_detection(network),
    ):
        expected = flat_call.call(network, fresh(example)).outputs(signature.written)
    for name, got, simulated in zip(signature.outputs, outputs, expected, strict=True):
        share = _share(_off(got, simulated, _AFTER_FLOAT_OPS)) if got.shape == simulated.shape else 1.0
        steps.add(f"the float ops that give {name!r}", share)
    return outputs


def compare_with_twin(steps: Steps, outputs: Sequence[Tensor], twins: Sequence[Tensor]) -> None:
    """Where the taps are those of a second file, the steps say something only if the first gives the same outputs."""
    for got, expected in zip(outputs, twins, strict=True):
        steps.add("its outputs, against those of its copy with taps", _share(_off(got, expected, _AFTER_FLOAT_OPS)))
