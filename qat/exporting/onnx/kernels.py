"""Which kernels are in a graph that ONNX Runtime has optimized."""

from collections import Counter
from pathlib import Path

import onnx

from qat.exporting.interface.loaded_model import Kernels

_INTEGER_PRODUCTS = {
    *("QGemm", "MatMulInteger", "MatMulIntegerToFloat", "ConvInteger"),
    *("DynamicQuantizeMatMul", "DynamicQuantizeLSTM"),
}
_CONVERSIONS = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"}


def count_kernels(path: Path) -> Kernels:
    """Arithmetic on shapes is left out."""
    counts: dict[str, Counter[str]] = {"int8": Counter(), "float": Counter(), "conversions": Counter()}
    _count(onnx.load(path, load_external_data=False).graph, {}, counts)
    return {kind: dict(counter.most_common()) for kind, counter in counts.items()}


def _count(graph: onnx.GraphProto, kinds: dict[str, str], counts: dict[str, Counter[str]]) -> None:
    """A loop's body counts once, and both branches count."""
    bytes_ = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)
    kinds.update({t.name: "int8" if t.data_type in bytes_ else "shape" for t in graph.initializer})
    for node in graph.node:
        if bodies := [attribute.g for attribute in node.attribute if attribute.HasField("g")]:
            for body in bodies:
                _count(body, kinds, counts)
            continue
        op, inputs = node.op_type, [kinds.get(name, "float") for name in node.input if name]
        if op in _CONVERSIONS or (op == "Cast" and inputs[0] == "int8"):
            runs, gives = "conversions", "int8" if op.endswith("QuantizeLinear") else "float"
        elif op in _INTEGER_PRODUCTS:
            runs, gives = "int8", "int8" if op == "QGemm" and len(node.input) > 7 else "float"
        elif op in ("Shape", "Size") or set(inputs) <= {"shape"}:
            runs = gives = "shape"
        else:
            runs = gives = "int8" if op.startswith("QLinear") or inputs[0] == "int8" else "float"
        kinds.update(
            {name: gives if i == 0 or op not in _CONVERSIONS else "shape" for i, name in enumerate(node.output)}
        )
        if runs != "shape":
            counts[runs][op] += 1
