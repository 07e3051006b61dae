"""Makes the program itself fail where a condition on its sizes is false, so that plain torch refuses that too."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from qat.exporting.capture.capture import Captured
from qat.exporting.interface import conditions

_FUNCTIONS: dict[str, Any] = {**conditions.FUNCTIONS, "min": torch.sym_min, "max": torch.sym_max}


def enforce(program: torch.export.ExportedProgram, captured: Captured) -> None:
    exact = [guard.condition for guard in captured.enforced if conditions.is_on_integers(guard.condition)]
    if not exact:
        return
    graph, placeholders = program.graph, program.graph.find_nodes(op="placeholder")
    inputs = [node for node in placeholders if node.name in program.graph_signature.user_inputs]

    def call(function: Callable[..., Any], *args: Any) -> Any:
        """A node, or the number itself if this program has fixed the size."""
        value = function(*fx.node.map_arg(args, lambda node: node.meta["val"]))
        if isinstance(value, int):
            return value
        node = graph.call_function(function, args)
        node.meta["val"] = value
        return node

    functions = {name: functools.partial(call, function) for name, function in _FUNCTIONS.items()}
    with graph.inserting_before(placeholders[-1].next):
        sizes = {name: call(torch.ops.aten.sym_size.int, inputs[i], axis) for (i, axis), name in captured.free.items()}
        for condition in exact:
            if isinstance(holds := conditions.evaluate(condition, sizes, functions), fx.Node):
                message = f"This file holds only where {conditions.text(condition)}"
                graph.call_function(torch.ops.aten._assert_scalar.default, (holds, message)).meta["val"] = None
    program.graph_module.recompile()
