"""The marked graph in functional form, from which the formats of aten ops start, and small steps for editing it."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from qat.exporting.capture.capture import Captured
from qat.exporting.capture.failures import exporting
from qat.exporting.capture.markers import read_marker


def drop_dead_code(module: fx.GraphModule) -> None:
    """Removes unused nodes and assertions, which would keep the original float weights in the file."""
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_tensor_metadata.default):
        module.graph.erase_node(node)
    module.graph.eliminate_dead_code()
    module.recompile()


def marked_module(captured: Captured, lowerings: dict[Any, Callable[..., Any]]) -> fx.GraphModule:
    with exporting():
        # Besides the lowerings, this only removes in-place ops and inlines no_grad and autocast blocks.
        marked = captured.program.run_decompositions(dict(lowerings)).module(check_guards=False)
    drop_dead_code(marked)
    return marked


def copy_of(marked: fx.GraphModule) -> fx.GraphModule:
    """It has a graph of its own, and shares the tensors."""
    return fx.GraphModule(marked, copy.deepcopy(marked.graph))


def without_taps(marked: fx.GraphModule, captured: Captured) -> fx.GraphModule:
    output: Any = (marked := copy_of(marked)).graph.output_node()
    output.args = (output.args[0][: len(captured.signature.outputs)],)
    drop_dead_code(marked)
    return marked


def op_name(node: Any) -> str:
    """Without its namespace and overload, or a marker's kind. Empty for anything but a call."""
    if not isinstance(node, fx.Node) or node.op != "call_function":
        return ""
    return marker[0] if (marker := read_marker(node)) else getattr(node.target, "__name__", "").partition(".")[0]


def quantizer_of(node: Any) -> int | None:
    marker = read_marker(node) if isinstance(node, fx.Node) else None
    return marker[1]["quantizer"] if marker and marker[0] == "Activation" else None


def source(node: fx.Node) -> Any:
    """The first operand, of an op or of a marker."""
    first: Any = node.args[0]
    return first[0] if isinstance(first, list | tuple) else first


def readers(node: fx.Node) -> list[fx.Node]:
    """The users that read its values, and not only its sizes."""
    return [user for user in node.users if not op_name(user).startswith("sym_")]


def constant(module: fx.GraphModule, value: Tensor) -> fx.Node:
    """Adds a node for the tensor where the graph is inserting."""
    name = f"constant_{len(module._buffers)}"
    module.register_buffer(name, value)
    return module.graph.get_attr(name)
