"""Full-range int8 weights on a CPU whose kernels sum pairs of products in 16 bits (AVX2 without VNNI)."""

import functools
from pathlib import Path

import numpy
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

_PROBE_SIZE = 64


@functools.cache
def cpu_saturates() -> bool:
    """Whether ONNX Runtime gets a product of the largest uint8 and int8 values wrong on this CPU."""
    shape = (_PROBE_SIZE, _PROBE_SIZE)
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["x", "weight"], ["y"])],
        "probe",
        [helper.make_tensor_value_info("x", TensorProto.UINT8, shape)],
        [helper.make_tensor_value_info("y", TensorProto.INT32, shape)],
        [numpy_helper.from_array(numpy.full(shape, 127, numpy.int8), "weight")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    (sums,) = session.run(None, {"x": numpy.full(shape, 255, numpy.uint8)})
    return bool((sums != 255 * 127 * _PROBE_SIZE).any())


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
