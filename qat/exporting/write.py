"""Writes one module of a prepared model as an int8 file, with every dimension free (dynamic) that can be."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from qat.engine.simulation.simulation import Simulation
from qat.exporting.capture import dynamic_shapes
from qat.exporting.capture.batching import are_independent
from qat.exporting.capture.capture import Captured, capture
from qat.exporting.capture.declared_axes import Axes, Axis, without_unit_sizes
from qat.exporting.capture.dynamic_shapes import Dimension
from qat.exporting.formats import Writer, format_of
from qat.exporting.interface import conditions, detections
from qat.exporting.interface.boundary import as_in_file, like_a_file
from qat.exporting.open_file import OpenFile
from qat.exporting.probing import Probing
from qat.support.errors import ExportError
from qat.support.examples import Example


class Part(NamedTuple):
    """What goes into one file."""

    name: str
    network: nn.Module
    example: Example
    #: The dimensions that are to be free. None leaves the choice to the export.
    axes: Axes | None
    #: The call that the check times the file on.
    timed: Example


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
    network: nn.Module,
    simulation: Simulation,
    example: Example,
    path: Path,
    axes: Axes | None = None,
    only_batch: bool = False,
) -> Candidate:
    """Starts with every dimension free, and fixes those at which the file is wrong or cannot be written.

    `network` is on the CPU, in eval mode, with fake-quant on. With `axes`, it starts with only those free, and with
    `only_batch`, with only the first of each input.
    """
    given, file_format = as_in_file(example), format_of(path)
    file_format.require_fitting_plan(simulation.plan)
    if file_format.fixes_sizes:
        if any(axis.is_required for axis in (axes or {}).values()):
            raise ExportError(f"A {path.suffix} file has fixed sizes. Leave dynamic_shapes out, or export to .onnx.")
        return _write_fixed(network, simulation, given, path)
    if axes is not None:
        return _write_most_free(network, simulation, without_unit_sizes(given, axes), path, axes)

    def write(example: Example) -> Candidate:
        free = (at for at, size in dynamic_shapes.sizes(example).items() if size > 1 and not (only_batch and at[1]))
        return _write_most_free(network, simulation, example, path, dict.fromkeys(free, Axis(is_required=False)))

    candidate = write(grown := dynamic_shapes.without_unit_batch(like_a_file(network), given))
    return candidate if grown is given or candidate.file.takes(given) else write(given)


def _write_fixed(network: nn.Module, simulation: Simulation, example: Example, path: Path) -> Candidate:
    captured = capture(network, simulation, example, free={})
    with simulation.switched(fake_quant=False):
        captured.samples_are_independent = not captured.signature.written and are_independent(network, example)
    writer: Any = format_of(path).make_writer(captured, simulation)
    writer.write(path)
    reasons = dict.fromkeys(dynamic_shapes.sizes(example), f"a {path.suffix} file has the example's sizes")
    candidate = Candidate(OpenFile(network, simulation, path), captured, writer, reasons)
    candidate.file.write_twin = writer.write_tapped
    return candidate


def _write_most_free(network: nn.Module, simulation: Simulation, example: Example, path: Path, free: Axes) -> Candidate:
    reasons: dict[Dimension, str] = {}
    required = [at for at, axis in free.items() if axis.is_required]
    while True:
        try:
            candidate, wrong = _write(network, simulation, example, path, free)
        except ExportError as error:
            # The batch size is the last to give up.
            optional = free.keys() - required
            blamed = {dimension for dimension in optional if dimension[1] > 0} or optional
            if not blamed:
                raise
            wrong = dict.fromkeys(blamed, f"the export fails with free sizes ({error})")
        else:
            candidate.reasons = reasons
            _require_free(candidate, required, wrong)
            if not wrong:
                return candidate
        free = {at: axis for at, axis in free.items() if at not in wrong}
        reasons |= wrong


def _require_free(candidate: Candidate, required: list[Dimension], wrong: dict[Dimension, str]) -> None:
    for index, axis in (at for at in required if at in wrong or at not in candidate.captured.free):
        name = candidate.captured.signature.inputs[index]
        reason = wrong.get((index, axis)) or candidate.fixed_axes()[name][str(axis)]
        raise ExportError(
            f"Axis {axis} of {name!r} must be free, and cannot be: {reason}. Declare the axes that must match it too, "
            "or export it at one size."
        )


def _write(
    network: nn.Module, simulation: Simulation, example: Example, path: Path, free: Axes
) -> tuple[Candidate, dict[Dimension, str]]:
    """The file, and the dimensions that must not stay free in it."""
    captured = capture(network, simulation, example, free)
    if detections.takes_one_image(example, captured.output):
        captured.more_metadata["image_by_image"] = True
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
