"""Computes the fractions that lead to a size in float64, as Python does.

torch's exporter uses float32, in which `int(427 * (800 / 427))` and its like can be one more or less.
"""

import re

import numpy
import onnx_ir as ir

from qat.exporting.onnx.builder import Builder

_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Min", "Max", "Floor", "Ceil"}
_TO_WHOLE = re.compile(r"target=(math\.(trunc|floor|ceil)|torch\.sym_int)\]")


def _in_float64(build: Builder, value: ir.Value | None) -> ir.Value:
    assert value is not None
    if (constant := ir.convenience.get_const_tensor(value)) is not None:
        return build.constant(constant.numpy().astype(str), numpy.float64)  # By its digits, so that 0.7 is 0.7 again.
    node = value.producer()
    if node is not None and value.dtype == ir.DataType.FLOAT:
        if node.op_type == "Cast":
            return _in_float64(build, node.inputs[0])
        if node.op_type in _ARITHMETIC:
            return build(node.op_type, *(_in_float64(build, each) for each in node.inputs))
    return build("Cast", value, to=ir.DataType.DOUBLE)


def compute_exactly(graph: ir.Graph) -> None:
    for node in [node for node in graph if node.op_type == "Cast"]:
        if _TO_WHOLE.search(node.metadata_props.get("pkg.torch.onnx.fx_node", "")):
            node.replace_input_with(0, _in_float64(Builder(node), node.inputs[0]))
