"""Writes one module of a prepared model as an int8 file, with as many free dimensions as hold up."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import nn

from qat.engine.examples import Example
from qat.engine.simulation import Simulation
from qat.engine.structure import map_tensors
from qat.errors import ExportError
from qat.export import shapes
from qat.export.agreement import Agreement, default_tolerance
from qat.export.builder import markers
from qat.export.capture import Captured, capture
from qat.export.lowering import FloatLowering, Int8Lowering
from qat.export.packing import padded, taking_lengths
from qat.export.runtime import FORMAT_VERSION, METADATA_KEY, ExportedModel

#: Protocol buffers, and so a single ONNX file, end at 2 GiB.
LARGEST_FILE = 2**31 - 2**24
ENOUGH_VALUES = 256
PROBE_MARGIN = 0.02


class Candidate:
    """`network` is on the CPU, in eval mode, with fake-quant on."""

    def __init__(
        self, network: nn.Module, simulation: Simulation, example: Example, path: Path, only_batch: bool = False
    ) -> None:
        self.network, self.simulation, self.path = network, simulation, path
        self.probes: list[Example] = []
        self.simulate = taking_lengths(network)
        self.example = shapes.without_unit_batch(self.simulate, padded(example))
        free = {dimension for dimension, size in shapes.sizes(self.example).items() if size > 1}
        free = {dimension for dimension in free if dimension[1] == 0 or not only_batch}
        while True:
            try:
                self.captured = capture(network, simulation, self.example, free)
                self._write(self.captured)
                failing = self._failing_dimensions()
            except ExportError:
                if not (failing := {dimension for dimension in free if dimension[1] > 0}):
                    raise
            if not failing:
                return
            free -= failing

    def quantizers(self) -> set[int]:
        marked = {node.attributes["quantizer"].as_int() for node in markers(self.captured.model.graph, "Activation")}
        return marked.union(*(recurrence.quantizers() for recurrence in self.captured.frozen.recurrences))

    def _write(self, captured: Captured) -> None:
        model = self._described(Int8Lowering(captured, self.simulation).lower())
        size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
        if size > LARGEST_FILE:
            raise ExportError(f"The weights take {size / 2**30:.1f} GiB, and an ONNX file holds 2. Export it in parts.")
        ir.save(model, self.path, format="protobuf")
        self.runtime = ExportedModel(self.path)

    def _described(self, model: ir.Model) -> ir.Model:
        stored = {"format_version": FORMAT_VERSION, "signature": asdict(self.captured.signature)}
        model.metadata_props[METADATA_KEY] = json.dumps({**stored, "target": self.simulation.plan.target})
        return model

    def write_float(self, folder: Path) -> Path:
        path = folder / "float.onnx"
        ir.save(self._described(FloatLowering(self.captured).lower()), path, external_data="float.data")
        return path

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
        for other in (*self.probes, *(map_tensors(jitter, example) for _ in range(8))):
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
        others = shapes.other_sizes(self.example, self.captured.free, self.captured.beyond)
        probes = [(group, example) for group, example in others if shapes.runs(self.simulate, example)]
        self.probes = [example for _, example in probes]
        traced, *errors = map(self._errors, (self.example, *self.probes))
        # One probe's noise may be small by chance, and a wrong branch is off by far more than rounding.
        allowed = default_tolerance(PROBE_MARGIN + max(noise for _, noise in (traced, *errors)))
        if traced[0] > allowed:
            return set()  # The sizes are not to blame, and the check will say so.
        failed = (group for (group, _), (error, _) in zip(probes, errors, strict=True) if error > allowed)
        return {dimension for group in failed for dimension in group}
