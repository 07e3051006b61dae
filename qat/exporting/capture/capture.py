"""Captures a prepared model as a graph with marker nodes."""

import functools
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from io import StringIO
from typing import Any

import torch
from torch import Tensor, nn

from qat.engine.simulation.simulation import Simulation
from qat.exporting.capture.dynamic_shapes import Dimension, fresh
from qat.exporting.capture.free_len import keeping_len_free
from qat.exporting.capture.markers import Marking, read_marker
from qat.exporting.capture.operands import Freezing, Frozen
from qat.exporting.interface.loaded_model import Shapes, metadata, weights_digest
from qat.exporting.interface.packed_sequences import packing_symbolically, taking_lengths
from qat.exporting.interface.signature import Signature
from qat.support.errors import ExportError, QatError, first_line
from qat.support.examples import Example
from qat.support.pytree import map_tensors, tensors_in
from qat.support.quiet import quietly

_LARGEST_PROBE = 1025


@dataclass
class Captured:
    """A network as one graph with markers, and all else that a writer needs."""

    #: It takes and returns flat tensors.
    program: torch.export.ExportedProgram
    frozen: Frozen
    signature: Signature
    example: Example
    output: Any
    target: str
    weights: str

    def __post_init__(self) -> None:
        placeholders = {node.name: node.meta["val"] for node in self.program.graph.find_nodes(op="placeholder")}
        self.shapes: Shapes = {name: [] for name in self.signature.inputs}
        #: The dimensions that came out free, each with the sizes just outside the bounds it was traced under.
        self.free: dict[Dimension, list[int]] = {}
        names: dict[Any, str] = {}
        inputs = zip(self.signature.inputs, self.program.graph_signature.user_inputs, strict=True)
        for index, (name, placeholder) in enumerate(inputs):
            for axis, size in enumerate(placeholders[str(placeholder)].shape):
                if not isinstance(size, torch.SymInt) or size.node.expr.is_number:
                    self.shapes[name].append(int(size))
                    continue
                symbol = size.node.expr
                self.shapes[name].append(names.setdefault(symbol, f"{name}_{axis}" if index or axis else "batch"))
                bounds = self.program.range_constraints.get(symbol)
                outside = (bounds.lower - 1, bounds.upper + 1) if bounds else ()
                self.free[index, axis] = [int(n) for n in outside if 1 < n <= _LARGEST_PROBE]

    @property
    def metadata(self) -> str:
        return metadata(self.signature, self.shapes, self.target, bool(self.frozen.recurrences), self.weights)

    def quantizers(self) -> set[int]:
        graphs = (each.graph for each in self.program.graph_module.modules() if isinstance(each, torch.fx.GraphModule))
        markers = filter(None, (read_marker(node) for graph in graphs for node in graph.nodes))
        marked = {attributes["quantizer"] for kind, attributes in markers if kind == "Activation"}
        return marked.union(*(recurrence.quantizers() for recurrence in self.frozen.recurrences))


class _Flat(nn.Module):
    """Wraps the network so that it takes and returns a flat tuple of tensors."""

    def __init__(self, network: nn.Module, example: Example) -> None:
        super().__init__()
        self.network = network
        self.fill = lambda tensors: map_tensors(lambda _: next(tensors), example)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        with packing_symbolically(self.network):
            return tuple(tensors_in(self.fill(iter(tensors))(taking_lengths(self.network))))


def _root_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else _root_cause(error.__cause__)


@contextmanager
def exporting() -> Iterator[None]:
    """Silences torch's exporters, and turns their pages of errors into one short ExportError."""
    try:
        with quietly(), redirect_stderr(StringIO()):
            yield
    except QatError:
        raise
    except Exception as error:
        raise ExportError(
            f"The model cannot be exported ({first_line(_root_cause(error))}). Branches on a tensor's values, and "
            "ops that the format lacks, are the usual causes: move them out of the exported module, or name a "
            "submodule to quantize."
        ) from error


def capture(network: nn.Module, simulation: Simulation, example: Example, free: Collection[Dimension]) -> Captured:
    """Runs the network once for its numbers, and once under `torch.export` for its graph.

    `free` lists the dimensions to keep dynamic. One that the model's own code fixes still comes out fixed.
    """
    frozen = Frozen()
    with simulation.handled_by(functools.partial(Freezing, simulation, frozen, Counter())):
        output = fresh(example)(taking_lengths(network))
    signature, tensors = Signature.of(network.forward, example, output), tuple(tensors_in(fresh(example)))
    auto = torch.export.Dim.AUTO
    dynamic = tuple({axis: auto for tensor, axis in free if tensor == i} for i in range(len(tensors)))
    marking = simulation.handled_by(functools.partial(Marking, frozen, Counter()))
    with exporting(), marking, keeping_len_free(network):
        program = torch.export.export(_Flat(network, example).eval(), tensors, dynamic_shapes=(dynamic,), strict=False)
    return Captured(program, frozen, signature, example, output, simulation.plan.target, weights_digest(network))
