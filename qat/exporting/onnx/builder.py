"""Small steps for editing an ONNX graph."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy
import onnx_ir as ir
from torch import Tensor

from qat.exporting.capture.markers import DOMAIN

#: The key in a value's `meta` of the taps that it is the value of.
TAPS = "qat_taps"
#: The domain of ONNX Runtime's own ops.
CONTRIB = "com.microsoft"
_serial = itertools.count()


def markers(graph: ir.Graph, *kinds: str) -> Iterator[ir.Node]:
    return (node for node in list(graph.all_nodes()) if node.domain == DOMAIN and node.op_type in kinds)


def has_one_use(value: ir.Value | None) -> bool:
    return value is not None and len(value.uses()) == 1 and not value.is_graph_output()


class Builder:
    """Adds nodes in front of `anchor`, or at the end of a `body` inside the anchor's graph."""

    def __init__(self, anchor: ir.Node, body: ir.Graph | None = None) -> None:
        assert anchor.graph is not None
        self.anchor, self.graph, self.body = anchor, anchor.graph, body

    def constant(self, value: Any, dtype: Any = None, name: str = "c") -> ir.Value:
        array = numpy.array(value.detach().numpy() if isinstance(value, Tensor) else value, dtype, order="C")
        tensor = ir.tensor(array, name=f"{name}_{next(_serial)}")
        constant = ir.val(tensor.name, tensor.dtype, ir.Shape(array.shape), const_value=tensor)
        self.graph.register_initializer(constant)
        return constant

    def indices(self, value: Any) -> ir.Value:
        return self.constant(value, numpy.int64)

    def node_outputs(
        self, op_type: str, inputs: Sequence[Any], outputs: int, domain: str = "", **attributes: Any
    ) -> Any:
        """Adds a node, and returns all its outputs."""
        node = ir.node(op_type, inputs, attributes, domain=domain, num_outputs=outputs)
        for output in node.outputs:
            output.name = f"v_{next(_serial)}"
        if self.body is None:
            self.graph.insert_before(self.anchor, node)
        else:
            self.body.append(node)
        return node.outputs

    def __call__(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.node_outputs(op_type, inputs, 1, **attributes)[0]

    def subgraph(self, fill: Callable[..., Sequence[ir.Value]], *types: ir.DataType) -> ir.Graph:
        """The body of a loop or a branch. `fill(builder, *matrices)` builds it, and returns its float results."""
        inputs = [ir.val(f"v_{next(_serial)}", dtype, [None, None]) for dtype in types]
        body = ir.Graph(inputs, [], nodes=[], name=f"body_{next(_serial)}")
        build = Builder(self.anchor, body)
        for result in fill(build, *inputs):
            body.outputs.append(build("Identity", result))  # Each output needs a value of its own.
            body.outputs[-1].dtype = ir.DataType.FLOAT
        return body

    def activation(self, x: ir.Value, quantizer: int) -> ir.Value:
        marked = self.node_outputs("Activation", [x], 1, DOMAIN, quantizer=quantizer)[0]
        marked.shape, marked.type = x.shape, x.type
        return marked

    def replace_anchor(self, *values: ir.Value) -> None:
        for old, value in zip(self.anchor.outputs, values, strict=True):
            if old.is_graph_output():
                value = self("Identity", value)
                value.name, old.name = old.name, None
            if value.shape is None:
                value.shape, value.type = old.shape, old.type
            value.meta[TAPS] = [*value.meta.get(TAPS, ()), *old.meta.get(TAPS, ())]
            old.replace_all_uses_with(value, replace_graph_outputs=True)
        self.graph.remove(self.anchor, safe=True)
