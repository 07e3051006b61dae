"""Full-range int8 weights on a CPU whose kernels sum pairs of products in 16 bits (AVX2 without VNNI)."""

import functools
from collections.abc import Callable
from pathlib import Path

import numpy
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

_PROBE_SIZE = 64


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


def with_private_weights(path: Path) -> Path | bytes:
    """The file with a copy of each int8 tensor for each of its readers.

    ONNX Runtime converts int8 weights and zero points to uint8 reader by reader, and fails on one that is shared.
    """
    model = onnx.load(path, load_external_data=False)
    tensors = {tensor.name: tensor for tensor in model.graph.initializer if tensor.data_type == TensorProto.INT8}
    if not tensors:
        return path  # A float file, whose weights may lie beside it.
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
