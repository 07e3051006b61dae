"""Makes the file itself fail where a condition on its sizes is false, so that a bare runtime refuses that too."""

import functools
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from qat.exporting.capture.capture import Captured
from qat.exporting.interface import conditions
from qat.exporting.onnx.builder import Builder

_OPS = {
    **{"add": "Add", "mul": "Mul", "mod": "Mod", "min": "Min", "max": "Max", "and": "And", "or": "Or"},
    **{"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"},
}


def _functions(build: Builder) -> dict[str, Callable[..., Any]]:
    return {
        **{name: functools.partial(build, op) for name, op in _OPS.items()},
        "ne": lambda a, b: build("Not", build("Equal", a, b)),
        # Div rounds towards zero, and Python down.
        "floordiv": lambda a, b: build("Div", build("Sub", a, build("Mod", a, b)), b),
    }


def enforce(graph: ir.Graph, captured: Captured) -> None:
    """ONNX has no assertion. So the range [0], or else [0, 1], is reshaped to one value, and added to an input."""
    exact = [guard.condition for guard in captured.enforced if conditions.is_on_integers(guard.condition)]
    carrier = next((x for x in graph.inputs if x.dtype != ir.DataType.BOOL and x.uses()), None)
    if not exact or carrier is None:
        return
    build, readers = Builder(graph[0]), list(carrier.uses())
    sizes = {
        name: build("Shape", graph.inputs[index], start=axis, end=axis + 1)
        for (index, axis), name in captured.free.items()
    }
    zero, one = build.indices([0]), build.indices([1])
    for condition in exact:
        holds = conditions.evaluate(condition, sizes, _functions(build), lambda number: build.indices([number]))
        # OpenVINO would optimize a constant's Expand or Reshape away.
        count = build("Squeeze", build("Where", holds, one, build.indices([2])), build.indices([0]))
        checked = build("Reshape", build("Range", build.indices(0), count, build.indices(1)), one)
        zero = build("Add", zero, checked)
        node = checked.producer()
        assert node is not None
        node.name = f"This file holds only where {conditions.text(condition)}"  # The runtime's error quotes the name.
    guarded = build("Add", carrier, build("Cast", build("Squeeze", zero, build.indices([0])), to=carrier.dtype))
    for reader, slot in readers:
        reader.replace_input_with(slot, guarded)
