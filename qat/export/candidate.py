"""Writes one module of a prepared model as an int8 file, with as many free dimensions as hold up."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qat.engine.examples import Example
from qat.engine.simulation import Simulation
from qat.engine.structure import map_tensors, tensors_in
from qat.errors import ExportError
from qat.export import shapes
from qat.export.agreement import Agreement, default_tolerance
from qat.export.capture import capture
from qat.export.formats import format_of, open_in
from qat.export.packing import padded, taking_lengths

ENOUGH_VALUES = 256
PROBE_MARGIN = 0.02


class Candidate:
    """`network` is on the CPU, in eval mode, with fake-quant on."""

    def __init__(
        self, network: nn.Module, simulation: Simulation, example: Example, path: Path, only_batch: bool = False
    ) -> None:
        self.network, self.simulation, self.path = network, simulation, path
        self.format = format_of(path)
        self.probes: list[Example] = []
        self.simulate = taking_lengths(network)
        self.example = shapes.without_unit_batch(self.simulate, padded(example))
        free = {dimension for dimension, size in shapes.sizes(self.example).items() if size > 1}
        free = {dimension for dimension in free if dimension[1] == 0 or not only_batch}
        while True:
            try:
                self.captured = capture(network, simulation, self.example, free)
                self.writer = self.format.writer(self.captured, simulation)
                self.writer.write(path)
                self.runtime, self.runtime_name = open_in(self.format.reference, path), self.format.reference
                failing = self._failing_dimensions()
            except ExportError:
                if not (failing := {dimension for dimension in free if dimension[1] > 0}):
                    raise
            if not failing:
                return
            free -= failing

    def switch_to(self, runtime: str) -> None:
        if runtime != self.runtime_name:
            self.runtime, self.runtime_name = open_in(runtime, self.path), runtime

    def compare(self, agreement: Agreement, example: Example, source: str = "") -> Any:
        """Adds the example to the agreement, and returns the runtime's result."""
        example = padded(example)
        result = example(self.runtime)
        simulated = shapes.fresh(example)(self.simulate)
        with self.simulation.switched(fake_quant=False):
            agreement.add(padded(result), simulated, shapes.fresh(example)(self.simulate), source)
        return result

    def compare_around(self, agreement: Agreement, example: Example) -> None:
        """With other inputs too, where a model's few outputs give too little to judge by."""
        generator = torch.Generator().manual_seed(0)

        def jitter(x: torch.Tensor) -> torch.Tensor:
            return x * (1 - 0.1 * torch.rand(x.shape, generator=generator)) if x.is_floating_point() else x

        self.compare(agreement, example)
        jittered = 8 * any(x.is_floating_point() for x in tensors_in(example))
        for other in (*self.probes, *(map_tensors(jitter, example) for _ in range(jittered))):
            if agreement.values < ENOUGH_VALUES:
                self.compare(agreement, other)

    def _errors(self, example: Example) -> tuple[float, float]:
        """The relative errors of the file and of quantization itself."""
        agreement = Agreement(None)
        try:
            self.compare(agreement, example)
        except ExportError:
            return math.inf, 0.0
        summary = agreement.summary()
        return summary["relative_error"], summary["quantization_error"]

    def _failing_dimensions(self) -> set[shapes.Dimension]:
        """Export drops the conditions under which it traced, such as an even size, so try other sizes."""
        others = shapes.other_sizes(self.example, self.captured.free)
        probes = [(group, example) for group, example in others if shapes.runs(self.simulate, example)]
        self.probes = [example for _, example in probes]
        traced, *errors = map(self._errors, (self.example, *self.probes))
        # One probe's noise may be small by chance, and a wrong branch is off by far more than rounding.
        allowed = default_tolerance(PROBE_MARGIN + max(noise for _, noise in (traced, *errors)))
        if traced[0] > allowed:
            return set()  # The sizes are not to blame, and the check will say so.
        failed = (group for (group, _), (error, _) in zip(probes, errors, strict=True) if error > allowed)
        return {dimension for group in failed for dimension in group}
