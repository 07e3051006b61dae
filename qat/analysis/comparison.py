"""Compares the float model, its simulation and the real runtime, layer by layer."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

from qat.analysis.fused_ops import FusedOp, fused_ops_of, tapping
from qat.analysis.sensitivity import sensitivities
from qat.config.runtimes import RUNTIMES
from qat.engine.copies import cpu_replica
from qat.engine.describe import as_table, how_sites_run
from qat.engine.ops.recurrent import RecurrentCall
from qat.engine.ops.weighted import LayerCall
from qat.engine.planning.plan import Site
from qat.engine.prepare import unwrapped
from qat.engine.simulation.handler import LayerOutput, Memory, Quantize, Wrapper
from qat.engine.simulation.quantizing import Quantizing, matrices_of
from qat.engine.simulation.simulation import Simulation, simulation_of
from qat.engine.simulation.weighted import entry_scales, simulated_weight
from qat.exporting.capture.dynamic_shapes import fresh
from qat.exporting.interface.signature import Record
from qat.exporting.write import write_candidate
from qat.numerics.activations import as_observed
from qat.numerics.grid import SCALE
from qat.numerics.weights import per_row
from qat.support.errors import ConfigError
from qat.support.examples import Example
from qat.support.preserve import keeping_random_state
from qat.tuning.calibration.calibrate import examples_in
from qat.tuning.noise import Noise

COLUMNS = {
    "site": "site",
    "runs_as": "runs as",
    "sensitivity": "sensitivity",
    "weight_snr_db": "weight dB",
    "weight_clipped": "clipped",
    "activation_snr_db": "activation dB",
    "activation_clipped": "clipped",
    "simulated_snr_db": "simulated vs float dB",
    "runtime_snr_db": "runtime vs simulated dB",
}


def shown(key: str, value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return f"{value:.1f}" if key.endswith("_db") else f"{value:.2%}"


class Comparison(Record):
    """The result of `qat.compare`: a dict whose items are also attributes. It prints as a table.

    Args:
        layers: A row for each quantized op, in the model's order. A row has the keys of `COLUMNS`, such as `site`,
            `sensitivity` and `weight_snr_db`, and its number of `weights`. A figure that does not apply is None.
        ranking: The names of the ops that have weights, the most sensitive first.

    Example:
        >>> comparison = qat.compare(model, [(x,)])
        >>> weight_snr = {row.site: row.weight_snr_db for row in comparison.layers}
    """

    def __str__(self) -> str:
        rows = [tuple(shown(key, row[key]) for key in COLUMNS) for row in self.layers]
        return as_table([tuple(COLUMNS.values()), *rows])


class _Probing(Wrapper):
    """A handler that measures the error of each quantizer and each weight on its own."""

    def __init__(self, noises: dict[Any, Noise], simulation: Simulation) -> None:
        self.quantizing, self.noises = Quantizing(simulation), noises
        super().__init__(self.quantizing)

    def fuses_relu(self, quantizer: int) -> bool:
        return False  # The values that a ReLU cuts off must not count as quantization error.

    def activation(self, quantizer: int, x: Tensor, memory: Memory = "shared") -> Tensor:
        grid, factors = self.quantizing.grids[quantizer], self.quantizing.factors.get(quantizer)
        rounded = self.inner.activation(quantizer, x)
        scale = grid[SCALE] * (factors.over(x) if factors else 1)
        self.noises["activation", quantizer].add(as_observed(rounded, grid, None), as_observed(x, grid, None), scale)
        return rounded

    def layer(self, site: Site, call: LayerCall, may_fold: bool) -> LayerOutput:
        self._measure_weight(site, call.weight, call.bias, may_fold)
        return self.inner.layer(site, call, may_fold)

    def recurrent(self, site: Site | None, call: RecurrentCall, quantize: Quantize) -> Any:
        for matrix, weight in matrices_of(self.quantizing.state, site, call):
            self._measure_weight(matrix, weight, None, False)
        return self.inner.recurrent(site, call, quantize)

    def _measure_weight(self, site: Site, weight: Tensor, bias: Tensor | None, folds: bool) -> None:
        noise = self.noises["weight", site.id]
        if noise.values or site.layer is None:
            return
        operands = self.quantizing.operands(site, weight, bias, folds)
        # Against the model's own weight, as a nudged one lies close to the grid by design.
        exact = self.quantizing.equalized(site, weight)
        if folds and (affine := self.quantizing.batch_norm_affine(site, folds)) is not None:
            exact = exact * per_row(affine[0], exact)
        rounded = simulated_weight(site.layer, operands._replace(factors=None))
        noise.add(rounded, exact)
        if operands.scale is not None:
            noise.add_clipped(rounded, operands.weight, entry_scales(site.layer, operands))


class _Tapped(nn.Module):
    """Wraps the network so that it returns the output of every fused op."""

    def __init__(self, simulation: Simulation, ops: list[FusedOp], network: nn.Module) -> None:
        super().__init__()
        self.network, self.tap = network, functools.partial(tapping, simulation, ops)

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        with self.tap() as found:
            self.network(*args, **kwargs)
        return {f"site_{id}": result for id, result in found.items()}


def _worst(noises: Iterable[Noise]) -> Noise:
    return max(noises, key=lambda noise: noise.relative if noise.values else -1, default=Noise())


def compare_replica(
    simulation: Simulation,
    examples: Sequence[Example],
    in_depth: bool = True,
    runtime_name: str | None = None,
    network: nn.Module | None = None,
) -> Comparison:
    """`compare` for the simulation of a `cpu_replica`. Without `in_depth`, it skips the runtime and sensitivities.

    The examples are calls of `network`, which is the prepared model unless given.
    """
    ops, noises = fused_ops_of(simulation.plan), defaultdict[Any, Noise](Noise)
    tapped = _Tapped(simulation, ops, simulation.root if network is None else network).eval()
    grids, outputs = simulation.ranges.grids()[0], {f"site_{op.head.id}": op.tail.output for op in ops}

    def useful(name: str, x: Tensor | None) -> Tensor | None:
        """Clamps away the values that the next op ignores, since clipping those is not an error."""
        return x if x is None or outputs[name] is None else as_observed(x, grids[outputs[name]], None)

    with torch.no_grad(), keeping_random_state(tapped), TemporaryDirectory() as folder:
        file = None
        if in_depth:
            suffix = RUNTIMES[simulation.plan.runtime].suffix
            file = write_candidate(tapped, simulation, examples[0], Path(folder, f"taps{suffix}")).file
            file.switch_to(file.format.chosen(None, simulation.plan.runtime)[0])
        for example in examples:
            with simulation.switched(fake_quant=False):
                plain = fresh(example)(tapped)
            with simulation.handled_by(functools.partial(_Probing, noises, simulation)):
                simulated = fresh(example)(tapped)
            real = example(file.runtime) if file and (file.takes(example) or not file.format.fixes_sizes) else {}
            for name, result in simulated.items():
                noises["simulated", name].add(*(useful(name, each) for each in (result, plain.get(name))))
                noises["runtime", name].add(real.get(name), result)
        sensitivity = sensitivities(simulation, ops, examples) if in_depth else {}
    rows, runs_as = [], how_sites_run(simulation.plan, runtime_name or simulation.plan.runtime)
    for op in ops:
        weight = _worst(noises["weight", site.id] for site in op.layers)
        activation = _worst(noises["activation", quantizer] for quantizer in op.quantizers)
        figures = (
            *(op.head.name, runs_as[op.head.id], sensitivity.get(op.head.id)),
            *(weight.decibels, weight.clipped_share, activation.decibels, activation.clipped_share),
            *(noises[kind, f"site_{op.head.id}"].decibels for kind in ("simulated", "runtime")),
        )
        rows.append(Record(zip(COLUMNS, figures, strict=True), weights=op.weights))
    ranked = sorted((row for row in rows if row.sensitivity is not None), key=lambda row: -row.sensitivity)
    return Comparison(layers=rows, ranking=[row.site for row in ranked])


def compare(model: nn.Module, batches: Iterable[Any]) -> Comparison:
    """Compares a prepared model in float, simulated and in its runtime, and ranks its layers by sensitivity.

    A layer's sensitivity is the relative error of the model's outputs when that layer alone is quantized.

    Args:
        model: A prepared model that has been calibrated or trained. It is not changed.
        batches: The model's arguments for each batch, without labels.

    Returns:
        A `Comparison`, with a row for each quantized op.

    Example:
        >>> comparison = qat.compare(model, [(x1,), (x2,)])
        >>> most_sensitive = comparison.ranking[0]
    """
    simulation = simulation_of(cpu_replica(unwrapped(model)))
    if simulation.ranges.activations and simulation.unseen() and simulation.ranges.none_seen():
        raise ConfigError("The model has no ranges to compare yet. Train it, or call qat.calibrate, first.")
    simulation.ranges.assume_unit_range()  # For the branches that no data took.
    examples = examples_in(batches, simulation.root, "compare")
    return compare_replica(simulation, [example.for_fp32_copy_of(model) for example in examples])
