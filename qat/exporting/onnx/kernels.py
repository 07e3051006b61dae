"""Which kernels are in a graph that ONNX Runtime has optimized."""

from collections.abc import Iterator
from pathlib import Path

import onnx

from qat.exporting.interface.loaded_model import OpCounts, counted

_INTEGER_PRODUCTS = {
    *("QGemm", "MatMulInteger", "MatMulIntegerToFloat", "ConvInteger"),
    *("DynamicQuantizeMatMul", "DynamicQuantizeLSTM"),
}
_CONVERSIONS = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"}


def count_kernels(path: Path) -> OpCounts:
    """Arithmetic on shapes is left out."""
    return counted(_kernels_in(onnx.load(path, load_external_data=False).graph, {}))


def _kernels_in(graph: onnx.GraphProto, kinds: dict[str, str]) -> Iterator[tuple[str, str]]:
    """`kinds` says of each value whether it is `int8`, `float` or a `shape`. A loop's body counts once."""
    bytes_ = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)
    kinds.update({t.name: "int8" if t.data_type in bytes_ else "shape" for t in graph.initializer})
    for node in graph.node:
        if bodies := [attribute.g for attribute in node.attribute if attribute.HasField("g")]:
            for body in bodies:
                yield from _kernels_in(body, kinds)
            continue
        op, inputs = node.op_type, [kinds.get(name, "float") for name in node.input if name]
        if op in _CONVERSIONS or (op == "Cast" and inputs[0] == "int8"):
            runs, gives = "conversions", "int8" if op.endswith("QuantizeLinear") else "float"
        elif op in _INTEGER_PRODUCTS:
            has_output_scale = op == "QGemm" and len(node.input) > 7  # That is its eighth input.
            runs, gives = "int8", "int8" if has_output_scale else "float"
        elif op in ("Shape", "Size") or set(inputs) <= {"shape"}:
            runs = gives = "shape"
        else:
            runs = gives = "int8" if op.startswith("QLinear") or inputs[0] == "int8" else "float"
        kinds.update(
            {name: gives if i == 0 or op not in _CONVERSIONS else "shape" for i, name in enumerate(node.output)}
        )
        if runs != "shape":
            yield runs, op
