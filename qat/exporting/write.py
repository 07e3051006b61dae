"""Writes one module of a prepared model as an int8 file, with every dimension free (dynamic) that can be."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from qat.engine.simulation.simulation import Simulation
from qat.exporting.agreement import Agreement, default_tolerance
from qat.exporting.capture import dynamic_shapes
from qat.exporting.capture.capture import Captured, capture
from qat.exporting.formats import Writer, format_of
from qat.exporting.interface.packed_sequences import padded, taking_lengths
from qat.exporting.open_file import OpenFile
from qat.support.errors import ExportError
from qat.support.examples import Example
from qat.support.pytree import map_tensors, tensors_in

#: With fewer output values than this, a comparison is mostly chance.
ENOUGH_VALUES = 256
PROBE_MARGIN = 0.02
_JITTERED_COPIES = 8


@dataclass
class Candidate:
    """A file that is written, and not yet checked."""

    file: OpenFile
    captured: Captured
    writer: Writer
    #: The example at other sizes, each with the dimensions that were changed.
    probes: list[tuple[list[dynamic_shapes.Dimension], Example]]

    def compare_around(self, agreement: Agreement, example: Example) -> None:
        """Compares on the example, and on others too where a model's few outputs give too little to judge by."""
        generator = torch.Generator().manual_seed(0)

        def jitter(x: torch.Tensor) -> torch.Tensor:
            return x * (1 - 0.1 * torch.rand(x.shape, generator=generator)) if x.is_floating_point() else x

        others = [probe for _, probe in self.probes]
        if any(x.is_floating_point() for x in tensors_in(example)):
            others += [map_tensors(jitter, example) for _ in range(_JITTERED_COPIES)]
        self.file.compare(agreement, example)
        for other in others:
            if agreement.values < ENOUGH_VALUES:
                self.file.compare(agreement, other)


def write_candidate(
    network: nn.Module, simulation: Simulation, example: Example, path: Path, only_batch: bool = False
) -> Candidate:
    """Starts with every dimension free, and fixes those at which the file is wrong or cannot be written.

    `network` is on the CPU, in eval mode, with fake-quant on. `only_batch` fixes all but the first from the start.
    """
    example = dynamic_shapes.without_unit_batch(taking_lengths(network), padded(example))
    free = {dimension for dimension, size in dynamic_shapes.sizes(example).items() if size > 1}
    free = {dimension for dimension in free if dimension[1] == 0 or not only_batch}
    while True:
        try:
            candidate = _write(network, simulation, example, path, free)
            failing = _failing_dimensions(candidate)
        except ExportError:
            failing = {dimension for dimension in free if dimension[1] > 0}
            if not failing:
                raise
        if not failing:
            return candidate
        free -= failing


def _write(
    network: nn.Module, simulation: Simulation, example: Example, path: Path, free: set[dynamic_shapes.Dimension]
) -> Candidate:
    captured = capture(network, simulation, example, free)
    writer = format_of(path).make_writer(captured, simulation)
    writer.write(path)
    others = dynamic_shapes.other_sizes(example, captured.free)
    probes = [(group, other) for group, other in others if dynamic_shapes.runs(taking_lengths(network), other)]
    return Candidate(OpenFile(network, simulation, path), captured, writer, probes)


def _errors(file: OpenFile, example: Example) -> tuple[float, float]:
    """The relative errors of the file and of quantization itself."""
    agreement = Agreement(None)
    try:
        file.compare(agreement, example)
    except ExportError:
        return math.inf, 0.0
    summary = agreement.summary()
    return summary["relative_error"], summary["quantization_error"]


def _failing_dimensions(candidate: Candidate) -> set[dynamic_shapes.Dimension]:
    """The free dimensions at which the file is wrong. Export drops conditions such as an even size, so try others."""
    traced = _errors(candidate.file, candidate.captured.example)
    errors = [_errors(candidate.file, probe) for _, probe in candidate.probes]
    # One probe's noise may be small by chance, and a wrong branch is off by far more than rounding.
    allowed = default_tolerance(PROBE_MARGIN + max(noise for _, noise in (traced, *errors)))
    if traced[0] > allowed:
        return set()  # The sizes are not to blame, and the check will say so.
    failed = (group for (group, _), (error, _) in zip(candidate.probes, errors, strict=True) if error > allowed)
    return {dimension for group in failed for dimension in group}
