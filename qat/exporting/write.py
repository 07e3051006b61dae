"""Writes one module of a prepared model as an int8 file, with every dimension free (dynamic) that can be."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from qat.engine.simulation.simulation import Simulation
from qat.exporting.capture import dynamic_shapes
from qat.exporting.capture.batching import are_independent
from qat.exporting.capture.capture import Captured, capture
from qat.exporting.capture.dynamic_shapes import Dimension
from qat.exporting.formats import Writer, format_of
from qat.exporting.interface import conditions
from qat.exporting.interface.boundary import as_in_file, like_a_file
from qat.exporting.open_file import OpenFile
from qat.exporting.probing import Probing
from qat.support.errors import ExportError
from qat.support.examples import Example


@dataclass
class Candidate:
    """A file that is written, and not yet checked."""

    file: OpenFile
    captured: Captured
    writer: Writer
    #: Why each dimension was fixed that the model's own code would leave free.
    reasons: dict[Dimension, str] = field(default_factory=dict)
    steps_on_example: dict[str, float] = field(default_factory=dict)

    def fixed_axes(self) -> dict[str, dict[str, str]]:
        """By input and axis: why that size is fixed."""
        reasons = {at: f"the model needs this size: {place}" for at, place in self.captured.fixed_at.items()}
        reasons |= self.reasons
        return {
            name: {
                str(axis): reasons.get((index, axis), f"it is {size} in the example")
                for axis, size in enumerate(shape)
                if isinstance(size, int)
            }
            for index, (name, shape) in enumerate(self.captured.shapes.items())
        }

    def conditions(self) -> list[dict[str, Any]]:
        """What the free sizes must meet, and where in the model that comes from."""
        guards = self.captured.enforced
        return [{"condition": conditions.text(each.condition), "from": str(each.place) or None} for each in guards]


def write_candidate(
    network: nn.Module, simulation: Simulation, example: Example, path: Path, only_batch: bool = False
) -> Candidate:
    """Starts with every dimension free, and fixes those at which the file is wrong or cannot be written.

    `network` is on the CPU, in eval mode, with fake-quant on. `only_batch` fixes all but the first from the start.
    """
    given = as_in_file(example)
    format_of(path).require_fitting_plan(simulation.plan)
    if format_of(path).fixes_sizes:
        return _write_fixed(network, simulation, given, path)
    grown = dynamic_shapes.without_unit_batch(like_a_file(network), given)
    candidate = _write_most_free(network, simulation, grown, path, only_batch)
    if grown is given or candidate.file.takes(given):
        return candidate
    return _write_most_free(network, simulation, given, path, only_batch)


def _write_fixed(network: nn.Module, simulation: Simulation, example: Example, path: Path) -> Candidate:
    captured = capture(network, simulation, example, free=())
    with simulation.switched(fake_quant=False):
        captured.samples_are_independent = not captured.signature.written and are_independent(network, example)
    writer: Any = format_of(path).make_writer(captured, simulation)
    writer.write(path)
    reasons = dict.fromkeys(dynamic_shapes.sizes(example), f"a {path.suffix} file has the example's sizes")
    candidate = Candidate(OpenFile(network, simulation, path), captured, writer, reasons)
    candidate.file.write_twin = writer.write_tapped
    return candidate


def _write_most_free(
    network: nn.Module, simulation: Simulation, example: Example, path: Path, only_batch: bool
) -> Candidate:
    free = {at for at, size in dynamic_shapes.sizes(example).items() if size > 1 and (at[1] == 0 or not only_batch)}
    reasons: dict[Dimension, str] = {}
    while True:
        try:
            candidate, wrong = _write(network, simulation, example, path, free)
        except ExportError as error:
            # The batch size is the last to give up.
            blamed = {dimension for dimension in free if dimension[1] > 0} or free
            if not blamed:
                raise
            wrong = dict.fromkeys(blamed, f"the export fails with free sizes ({error})")
        else:
            if not wrong:
                candidate.reasons = reasons
                return candidate
        free = free - wrong.keys()
        reasons |= wrong


def _write(
    network: nn.Module, simulation: Simulation, example: Example, path: Path, free: set[Dimension]
) -> tuple[Candidate, dict[Dimension, str]]:
    """The file, and the dimensions that must not stay free in it."""
    captured = capture(network, simulation, example, free)
    writer = format_of(path).make_writer(captured, simulation)

    def written() -> Candidate:
        writer.write(path)
        with writer.explaining():
            return Candidate(OpenFile(network, simulation, path), captured, writer)

    candidate = written()
    if inexpressible := captured.inexpressible:
        return candidate, {at: f"the model's code depends on it: {place}" for at, place in inexpressible.items()}
    if fixed := captured.fixed_since():
        return candidate, dict.fromkeys(fixed, "the model's reshapes allow no other size")
    found = Probing(candidate.file, captured).findings()
    captured.enforced += found.guards
    candidate = written() if found.guards and not found.wrong else candidate
    candidate.steps_on_example = found.steps
    return candidate, found.wrong
