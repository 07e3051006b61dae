"""Captures a prepared model as a graph with marker nodes."""

import functools
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from qat.engine.intercept.places import Place
from qat.engine.planning.plan import Plan
from qat.engine.simulation.simulation import Simulation
from qat.exporting.capture import flat_call, hidden_inputs, input_uses
from qat.exporting.capture.declared_axes import Axes, assume_relations
from qat.exporting.capture.detection import traceable_detection
from qat.exporting.capture.dynamic_shapes import Dimension, fresh
from qat.exporting.capture.failures import exporting
from qat.exporting.capture.free_len import keeping_len_free
from qat.exporting.capture.guards import Guard, Guards, as_expression
from qat.exporting.capture.markers import MarkedTaps, Marking, read_marker
from qat.exporting.capture.operands import Freezing, Frozen
from qat.exporting.capture.rewrites import Rewriting, with_backward_inlined
from qat.exporting.capture.taps import Tapping
from qat.exporting.interface.loaded_model import FORMAT_VERSION, Shapes, weights_digest
from qat.exporting.interface.packed_sequences import packing_symbolically
from qat.exporting.interface.signature import Signature, layout_of
from qat.exporting.interface.view import View
from qat.support.errors import ExportError
from qat.support.examples import Example
from qat.support.pytree import SYMBOLIC, leaves, map_tensors, tensors_in


@dataclass
class Captured:
    """A network as one graph with markers, and all else that a writer needs."""

    #: It takes flat tensors, and returns the signature's outputs and then a marker for each tap.
    program: torch.export.ExportedProgram
    frozen: Frozen
    signature: Signature
    example: Example
    output: Any
    #: The key of each `Tap` marker, by its index.
    taps: list[str]
    plan: Plan
    weights: str
    shapes: Shapes = field(default_factory=dict)
    #: The name of each dimension that came out free.
    free: dict[Dimension, str] = field(default_factory=dict)
    #: Where the model's code has fixed the others.
    fixed_at: dict[Dimension, Place] = field(default_factory=dict)
    #: The guards that the file enforces, and those that it may not need to. Their conditions are expressions.
    enforced: list[Guard] = field(default_factory=list)
    doubtful: list[Guard] = field(default_factory=list)
    #: The dimensions in a guard that cannot be written as an expression. The file is right only with these fixed.
    inexpressible: dict[Dimension, Place] = field(default_factory=dict)
    #: For a format with fixed sizes: whether `qat.load` may run a larger batch piece by piece.
    samples_are_independent: bool = False
    #: The runtimes that the check has found wrong.
    wrong_in: list[str] = field(default_factory=list)
    #: What was asked of each dimension that was to be free.
    declared: Axes = field(default_factory=dict)
    more_metadata: dict[str, Any] = field(default_factory=dict)

    def metadata(self, steps: dict[str, str]) -> str:
        """What the file stores about itself. `steps` has each tap's name in the file."""
        stored = {"format_version": FORMAT_VERSION, "signature": asdict(self.signature), "shapes": self.shapes}
        stored |= {"target": self.plan.target, "planned_for": self.plan.runtime}
        stored |= {"weights": self.weights, "steps": steps, "wrong_in": self.wrong_in, **self.more_metadata}
        stored |= {"samples_are_independent": True} if self.samples_are_independent else {}
        return json.dumps({**stored, "conditions": [guard.condition for guard in self.enforced]}, separators=(",", ":"))

    def placeholders(self) -> dict[str, torch.fx.Node]:
        """By the name of each input: its node."""
        by_name = {node.name: node for node in self.program.graph.find_nodes(op="placeholder")}
        nodes = (by_name[str(name)] for name in self.program.graph_signature.user_inputs)
        return dict(zip(self.signature.inputs, nodes, strict=True))

    def fixed_since(self) -> list[Dimension]:
        """The free dimensions that a writer has fixed, as it traced the graph again and learned more of its sizes."""
        shapes = [node.meta["val"].shape for node in self.placeholders().values()]
        return [(index, axis) for index, axis in self.free if shapes[index][axis].node.expr.is_number]

    def quantizers(self) -> set[int]:
        graphs = (each.graph for each in self.program.graph_module.modules() if isinstance(each, torch.fx.GraphModule))
        markers = filter(None, (read_marker(node) for graph in graphs for node in graph.nodes))
        marked = {attributes["quantizer"] for kind, attributes in markers if kind == "Activation"}
        return marked.union(*(recurrence.quantizers() for recurrence in self.frozen.recurrences))


class _Flat(nn.Module):
    """Wraps the network so that it takes and returns a flat tuple of tensors."""

    def __init__(self, network: nn.Module, run: Any) -> None:
        super().__init__()
        self.network, self.run = network, run

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return self.run(tensors)


def _numbers(network: nn.Module, simulation: Simulation, example: Example) -> tuple[Frozen, flat_call.Called]:
    frozen = Frozen(simulation.ranges.grids()[0].tolist(), simulation.adjustments.factors)
    state = hidden_inputs.state_of(network)
    with simulation.handled_by(functools.partial(Freezing, simulation, frozen, Counter())):
        called = flat_call.call(network, fresh(example))
    with simulation.switched(fake_quant=False):
        hidden_inputs.require_none(network, state, lambda: flat_call.call(network, fresh(example)).result)
    return frozen, called


def capture(network: nn.Module, simulation: Simulation, example: Example, free: Axes) -> Captured:
    """Runs the network once for its numbers, and once under `torch.export` for its graph.

    `free` lists the dimensions to keep dynamic. One that the model's own code fixes still comes out fixed.
    """
    with traceable_detection(network):
        frozen, called = _numbers(network, simulation, example)
    signature, taps, guards = flat_call.signature_of(network, called), MarkedTaps(simulation.plan, frozen), Guards()
    executions: Counter[int] = Counter()
    symbolic: dict[tuple[Any, ...], Any] = {}

    def call(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        rest = iter(tensors)
        assume_relations(free, tensors)
        with guards.watching(tensors), Rewriting(), packing_symbolically(network), traceable_detection(network):
            traced = flat_call.call(network, map_tensors(lambda _: next(rest), example))
        symbolic.update({path: leaf.node for path, leaf in leaves(traced.result) if isinstance(leaf, SYMBOLIC)})
        return (*traced.outputs(signature.written), *taps.markers.values())

    run = functools.partial(with_backward_inlined, call) if simulation.plan.takes_gradients else call
    tensors, auto = tuple(tensors_in(fresh(example))), torch.export.Dim.AUTO
    dynamic = tuple({axis: auto for tensor, axis in free if tensor == i} for i in range(len(tensors)))
    marking = simulation.handled_by(lambda: Tapping(Marking(frozen, executions), taps))
    with exporting(guards), marking, keeping_len_free(network):
        program = torch.export.export(_Flat(network, run).eval(), tensors, dynamic_shapes=(dynamic,), strict=False)
    keys, digest = list(taps.markers), weights_digest(network)
    captured = Captured(program, frozen, signature, example, called.result, keys, simulation.plan, digest)
    captured.declared = free
    captured.more_metadata = network.metadata() if isinstance(network, View) else {}
    _read_interface(captured, guards, symbolic)
    return captured


def _read_interface(captured: Captured, guards: Guards, numbers: dict[tuple[Any, ...], Any]) -> None:
    """Fills in what the graph shows about the inputs. `numbers` are the result's symbolic ones, by path."""
    inputs = captured.placeholders()
    names = _name_sizes(captured, {name: node.meta["val"].shape for name, node in inputs.items()})
    captured.fixed_at = guards.fixed_at
    _sort_guards(captured, guards.remaining(), names)
    try:
        sizes = {path: as_expression(node.expr, names) for path, node in numbers.items()}
    except KeyError:
        raise ExportError(
            "The model returns a Python number that it takes from a tensor, as with .item(). Return the tensor."
        ) from None
    floats = {name: node for name, node in inputs.items() if node.meta["val"].is_floating_point()}
    captured.signature = replace(
        captured.signature,
        layout=layout_of(captured.output, sizes),
        cast_late=[name for name, node in floats.items() if input_uses.is_cast_late(node)],
        without_nan=[name for name, node in floats.items() if input_uses.hides_nan(node)],
    )


def _name_sizes(captured: Captured, shapes: dict[str, torch.Size]) -> dict[Any, str]:
    """Sets `shapes` and `free`, and returns the name of each free size by its formula."""
    names: dict[Any, str] = {}
    for index, (name, shape) in enumerate(shapes.items()):
        for axis, size in enumerate(shape):
            if isinstance(size, torch.SymInt) and not size.node.expr.is_number:
                own_name = captured.declared[index, axis].name or (f"{name}_{axis}" if index or axis else "batch")
                captured.free[index, axis] = names.setdefault(size.node.expr, own_name)
        captured.shapes[name] = [captured.free.get((index, axis)) or int(size) for axis, size in enumerate(shape)]
    return names


def _sort_guards(captured: Captured, guards: list[Guard], names: dict[Any, str]) -> None:
    symbols = {symbol for formula in names for symbol in formula.free_symbols}

    def add(guard: Guard, formula: Any, equals: str | None = None) -> None:
        try:
            expression = as_expression(formula, names)
        except KeyError:
            involved = {name for each, name in names.items() if each.free_symbols & formula.free_symbols}
            captured.inexpressible |= {at: guard.place for at, name in captured.free.items() if name in involved}
            return
        guard = guard._replace(condition=["eq", equals, expression] if equals else expression)
        if all(guard.condition != other.condition for other in (*captured.enforced, *captured.doubtful)):
            (captured.enforced if guard.is_branch else captured.doubtful).append(guard)

    for formula, name in names.items():
        if not formula.is_Symbol:  # One input's size follows from others, as a mask's does from past and new tokens.
            add(Guard(None, Place(), is_branch=True), formula, name)
    for at, name in captured.free.items():
        bounds = (Guard(bound, Place(), True) for bound in captured.declared[at].bounds(name))
        captured.enforced += [each for each in bounds if each not in captured.enforced]
    # The other guards are about sizes that come from values, which the graph checks as it runs.
    for guard in sorted(guards, key=lambda guard: not guard.is_branch):
        if guard.condition.free_symbols <= symbols:
            add(guard, guard.condition)
