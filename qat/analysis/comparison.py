"""Float, simulated and the real runtime, layer by layer."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

from qat.analysis.fused_ops import Step, steps_of, tapping
from qat.analysis.sensitivity import sensitivities
from qat.engine.copies import cpu_replica
from qat.engine.describe import as_table
from qat.engine.planning.plan import Layer, Site
from qat.engine.prepare import unwrapped
from qat.engine.simulation import weighted
from qat.engine.simulation.forward import Run
from qat.engine.simulation.simulation import Simulation, simulation_of
from qat.exporting.candidate import write_candidate
from qat.exporting.capture.dynamic_shapes import fresh
from qat.exporting.interface.signature import Record
from qat.numerics.activations import as_observed
from qat.numerics.grid import SCALE
from qat.numerics.weights import fake_float16, fake_quantize_weight, weight_steps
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
    """`layers` has a row for each quantized op, in the model's order. `ranking` has their names, worst first."""

    def __str__(self) -> str:
        rows = [tuple(shown(key, row[key]) for key in COLUMNS) for row in self.layers]
        return as_table([tuple(COLUMNS.values()), *rows])


class _Probing(Run):
    """Measures what each rounding does to the very values that it gets."""

    def __init__(self, noises: dict[Any, Noise], simulation: Simulation, observing: bool) -> None:
        super().__init__(simulation, observing=False)
        self.noises = noises

    def _fuses_clamp(self, quantizer: int) -> bool:
        return False

    def quantize(self, quantizer: int, x: Tensor, overwrite: bool = False) -> Tensor:
        grid, factors, rounded = self.grids[quantizer], self.factors.get(quantizer), super().quantize(quantizer, x)
        step = grid[SCALE] * (factors.over(x) if factors else 1)
        self.noises["activation", quantizer].add(as_observed(rounded, grid, None), as_observed(x, grid, None), step)
        return rounded

    def resolve(
        self, site: Site, layer: Layer, weight: Tensor, bias: Any, affine: Any, folds: bool
    ) -> weighted.Operands:
        operands = super().resolve(site, layer, weight, bias, affine, folds)
        weight, scale, noise = operands.weight, operands.scale, self.noises["weight", site.id]
        if not noise.values and scale is None:
            noise.add(fake_float16(weight), weight)
        elif not noise.values and scale is not None:
            noise.add(fake_quantize_weight(weight, scale, layer.spec), weight, weight_steps(weight, scale, layer.spec))
        return operands


class _Tapped(nn.Module):
    def __init__(self, simulation: Simulation, steps: list[Step]) -> None:
        super().__init__()
        self.network, self.tap = simulation.root, functools.partial(tapping, simulation, steps)

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        with self.tap() as found:
            self.network(*args, **kwargs)
        return {f"site_{id}": result for id, result in found.items()}


def _worst(noises: Iterable[Noise]) -> Noise:
    return max(noises, key=lambda noise: noise.relative if noise.values else -1, default=Noise())


def compare_replica(simulation: Simulation, examples: Sequence[Example], in_depth: bool = True) -> Comparison:
    """For the simulation of a `cpu_replica`. Without `in_depth` it leaves out the runtime and the sensitivities."""
    steps, noises = steps_of(simulation.plan), defaultdict[Any, Noise](Noise)
    tapped = _Tapped(simulation, steps).eval()
    grids, outputs = simulation.ranges.grids()[0], {f"site_{step.head.id}": step.tail.output for step in steps}

    def useful(name: str, x: Tensor | None) -> Tensor | None:
        """What a range leaves out because the next op ignores it is no error."""
        return x if x is None or outputs[name] is None else as_observed(x, grids[outputs[name]], None)

    with torch.no_grad(), keeping_random_state(tapped), TemporaryDirectory() as folder:
        runtime = None
        if in_depth:
            runtime = write_candidate(tapped, simulation, examples[0], Path(folder, "taps.onnx")).file.runtime
        for example in examples:
            with simulation.switched(fake_quant=False):
                plain = fresh(example)(tapped)
            with simulation.running_as(functools.partial(_Probing, noises)):
                simulated = fresh(example)(tapped)
            real = example(runtime) if runtime else {}
            for name, result in simulated.items():
                noises["simulated", name].add(*(useful(name, each) for each in (result, plain.get(name))))
                noises["runtime", name].add(real.get(name), result)
        sensitivity = sensitivities(simulation, steps, examples) if in_depth else {}
    rows = []
    for step in steps:
        weight = _worst(noises["weight", site.id] for site in step.layers)
        activation = _worst(noises["activation", quantizer] for quantizer in step.quantizers)
        figures = (
            *(step.head.name, step.head.status, sensitivity.get(step.head.id)),
            *(weight.decibels, weight.clipped_share, activation.decibels, activation.clipped_share),
            *(noises[kind, f"site_{step.head.id}"].decibels for kind in ("simulated", "runtime")),
        )
        rows.append(Record(zip(COLUMNS, figures, strict=True), weights=step.weights))
    ranked = sorted((row for row in rows if row.sensitivity is not None), key=lambda row: -row.sensitivity)
    return Comparison(layers=rows, ranking=[row.site for row in ranked])


def compare(model: nn.Module, batches: Iterable[Any]) -> Comparison:
    """Compares a prepared model in float, simulated and in ONNX Runtime, and ranks its layers by sensitivity.

    Each batch holds the model's arguments. The model is not changed.
    """
    simulation = simulation_of(cpu_replica(unwrapped(model)))
    if simulation.ranges.activations and simulation.unseen() and simulation.ranges.none_seen():
        raise ConfigError("The model has no ranges to compare yet. Train it, or call qat.calibrate, first.")
    simulation.ranges.assume_unit_range()  # For the branches that no data took.
    return compare_replica(simulation, list(examples_in(batches, simulation.root, "compare")))
