"""Full-range int8 weights on a CPU whose kernels sum pairs of products in 16 bits (AVX2 without VNNI)."""

import functools
from collections.abc import Callable
from pathlib import Path

import numpy
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

_PROBE_SIZE = 64
#: The positions of these ops' weights and zero points.
_SIGNED_INPUTS = {"MatMulInteger": (1, 3), "DynamicQuantizeLSTM": (1, 2, 9, 11)}


def is_wrong_in(run: Callable[[bytes, numpy.ndarray], numpy.ndarray]) -> bool:
    """Whether a runtime gets a layer of the largest uint8 and int8 values wrong. `run` takes a file and its input."""
    shape = (_PROBE_SIZE, _PROBE_SIZE)
    constants: dict[str, object] = {"one": numpy.float32(1), "zero": numpy.uint8(0), "signed_zero": numpy.int8(0)}
    constants |= {"integers": numpy.full(shape, 127, numpy.int8)}
    graph = helper.make_graph(
        [
            helper.make_node("QuantizeLinear", ["x", "one", "zero"], ["quantized"]),
            helper.make_node("DequantizeLinear", ["quantized", "one", "zero"], ["rounded"]),
            helper.make_node("DequantizeLinear", ["integers", "one", "signed_zero"], ["weight"]),
            helper.make_node("Gemm", ["rounded", "weight"], ["y"], transB=1),
        ],
        "probe",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, shape)],
        [numpy_helper.from_array(numpy.asarray(value), name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    sums = run(model.SerializeToString(), numpy.full(shape, 255, numpy.float32))
    return bool((sums != 255 * 127 * _PROBE_SIZE).any())


@functools.cache
def cpu_saturates() -> bool:
    """Whether that is so in ONNX Runtime on this CPU."""

    def run(model: bytes, x: numpy.ndarray) -> numpy.ndarray:
        return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"]).run(None, {"x": x})[0]

    return is_wrong_in(run)


def _make_unsigned(graph: onnx.GraphProto, offset: str) -> None:
    """Adds 128 to the weights and zero points that the runtime's own switch would miss, as in a loop's body."""
    nodes = []
    for node in graph.node:
        for slot in _SIGNED_INPUTS.get(node.op_type, ()):
            wide, shifted, unsigned = (f"{node.output[0]}_{slot}_{step}" for step in ("wide", "shifted", "unsigned"))
            nodes.append(helper.make_node("Cast", [node.input[slot]], [wide], to=TensorProto.INT32))
            nodes.append(helper.make_node("Add", [wide, offset], [shifted]))
            nodes.append(helper.make_node("Cast", [shifted], [unsigned], to=TensorProto.UINT8))
            node.input[slot] = unsigned
        for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
            _make_unsigned(body, offset)
        nodes.append(node)
    graph.ClearField("node")
    graph.node.extend(nodes)


def for_exact_kernels(path: Path) -> Path | bytes:
    """The file, ready for the uint8 kernels of `session.x64quantprecision`.

    That switch converts int8 tensors reader by reader, and fails on one that is shared. So each reader gets a copy.
    """
    model = onnx.load(path, load_external_data=False)
    tensors = {tensor.name: tensor for tensor in model.graph.initializer if tensor.data_type == TensorProto.INT8}
    if not tensors:
        return path  # A float file, whose weights may lie beside it.
    model.graph.initializer.append(offset := numpy_helper.from_array(numpy.asarray(128, numpy.int32), "to_unsigned"))
    _make_unsigned(model.graph, offset.name)
    read: set[str] = set()
    graphs = [model.graph]
    for graph in graphs:
        for node in graph.node:
            graphs += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
            for slot, name in enumerate(node.input):
                if name in tensors and name in read:
                    private = model.graph.initializer.add()
                    private.CopyFrom(tensors[name])
                    private.name = node.input[slot] = f"{name}_copy_{len(model.graph.initializer)}"
                read.add(name)
    return model.SerializeToString()
