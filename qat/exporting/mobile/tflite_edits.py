"""The last edits to what LiteRT's converter wrote: dynamic layers, float inputs and outputs, names and metadata."""

import copy
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

from qat.exporting.interface.loaded_model import METADATA_KEY
from qat.exporting.interface.signature import Signature

_OPS, _TYPES = schema.BuiltinOperator, schema.TensorType
#: A fence is an ATAN2, which has no int8 form, with this second operand. It is taken out again here.
FENCE_OPERAND = 1.2345678e-30


class _Editor:
    def __init__(self, content: bytes) -> None:
        self.model = flatbuffer_utils.convert_bytearray_to_object(content)
        self.graph = self.model.subgraphs[0]

    def is_quantized(self, tensor: int) -> bool:
        found = self.graph.tensors[tensor]
        return found.type == _TYPES.INT8 and found.quantization is not None and found.quantization.scale is not None

    def float_twin(self, tensor: int) -> int:
        twin = copy.copy(self.graph.tensors[tensor])
        twin.type, twin.quantization, twin.buffer = _TYPES.FLOAT32, None, 0
        self.graph.tensors.append(twin)
        return len(self.graph.tensors) - 1

    def conversion(self, code: int, source: int, target: int) -> Any:
        codes = self.model.operatorCodes
        if code not in (known := [each.builtinCode for each in codes]):
            # Version 2 of these ops is the one for int8.
            codes.append(schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code, version=2))
        return schema.OperatorT(opcodeIndex=[*known, code].index(code), inputs=[source], outputs=[target])

    def _is_fence(self, op: Any) -> bool:
        if self.model.operatorCodes[op.opcodeIndex].builtinCode != _OPS.ATAN2:
            return False
        stored = self.model.buffers[self.graph.tensors[op.inputs[1]].buffer].data
        return stored is not None and bytes(stored[:4]) == numpy.float32(FENCE_OPERAND).tobytes()

    def drop_fences(self) -> None:
        kept, sources = [], dict[int, int]()
        for op in self.graph.operators:
            op.inputs = [sources.get(each, each) for each in op.inputs]
            if self._is_fence(op):
                sources[op.outputs[0]] = op.inputs[0]
            else:
                kept.append(op)
        self.graph.operators = kept
        for entry in self.model.signatureDefs[0].outputs:
            entry.tensorIndex = sources.get(entry.tensorIndex, entry.tensorIndex)

    def make_dynamic(self, weights: Sequence[tuple[numpy.ndarray, numpy.ndarray]]) -> None:
        """Finds these float weights by their bytes, and stores their integers.

        A fully connected layer with int8 weights and a float input quantizes that input as it runs, row by row.
        """
        by_digest = {hashlib.sha256(weight.data).digest(): (weight, scales) for weight, scales in weights}
        for op in self.graph.operators if weights else ():
            if self.model.operatorCodes[op.opcodeIndex].builtinCode != _OPS.FULLY_CONNECTED:
                continue
            stored = self.model.buffers[self.graph.tensors[op.inputs[1]].buffer].data
            if stored is None or (found := by_digest.get(hashlib.sha256(stored).digest())) is None:
                continue
            (floats, scales), tensor = found, copy.copy(self.graph.tensors[op.inputs[1]])
            tensor.type, tensor.buffer = _TYPES.INT8, len(self.model.buffers)
            tensor.quantization = schema.QuantizationParametersT(scale=scales, zeroPoint=[0] * len(scales))
            integers = (floats / scales[:, None]).round().astype(numpy.int8)
            self.model.buffers.append(schema.BufferT(data=integers.view(numpy.uint8).ravel()))
            op.inputs = [op.inputs[0], len(self.graph.tensors), *op.inputs[2:]]
            op.builtinOptions.asymmetricQuantizeInputs = True
            self.graph.tensors.append(tensor)

    def drop_unread_weights(self) -> None:
        graphs = self.model.subgraphs
        read = {graph.tensors[tensor].buffer for graph in graphs for op in graph.operators for tensor in op.inputs}
        read |= {graph.tensors[tensor].buffer for graph in graphs for tensor in graph.outputs}
        for tensor in (each for each in self.graph.tensors if each.buffer not in read):
            self.model.buffers[tensor.buffer].data, tensor.buffer = None, 0

    def make_interface_float(self) -> None:
        """The converter leaves the first and the last rounding to the caller."""
        graph, signature = self.graph, self.model.signatureDefs[0]
        for entry in (each for each in signature.inputs if self.is_quantized(each.tensorIndex)):
            rounded, entry.tensorIndex = entry.tensorIndex, self.float_twin(entry.tensorIndex)
            graph.operators.insert(0, self.conversion(_OPS.QUANTIZE, entry.tensorIndex, rounded))
        for entry in (each for each in signature.outputs if self.is_quantized(each.tensorIndex)):
            rounded, entry.tensorIndex = entry.tensorIndex, self.float_twin(entry.tensorIndex)
            graph.operators.append(self.conversion(_OPS.DEQUANTIZE, rounded, entry.tensorIndex))

    def name_tensors(self, inputs: list[str], outputs: list[str]) -> None:
        """The converter numbers the inputs and outputs, and names other tensors after the modules that traced them."""
        for index, tensor in enumerate(self.graph.tensors):
            tensor.name = f"tensor_{index}"
        signature = self.model.signatureDefs[0]
        for entries, names in ((signature.inputs, inputs), (signature.outputs, outputs)):
            entries.sort(key=lambda entry: int(entry.name.rpartition(b"_")[2]))
            for entry, name in zip(entries, names, strict=False):
                entry.name = self.graph.tensors[entry.tensorIndex].name = name
        self.graph.inputs = [entry.tensorIndex for entry in signature.inputs]
        self.graph.outputs = [entry.tensorIndex for entry in signature.outputs]

    def store(self, metadata: str) -> None:
        self.model.metadata = [*(self.model.metadata or ()), schema.MetadataT(METADATA_KEY, len(self.model.buffers))]
        self.model.buffers.append(schema.BufferT(data=bytearray(metadata.encode())))


def finished(
    content: bytes, dynamic: Sequence[tuple[numpy.ndarray, numpy.ndarray]], signature: Signature, metadata: str
) -> bytes:
    editor = _Editor(content)
    editor.drop_fences()
    editor.make_dynamic(dynamic)
    editor.drop_unread_weights()
    editor.make_interface_float()
    editor.name_tensors(signature.inputs, signature.outputs)
    editor.store(metadata)
    return bytes(flatbuffer_utils.convert_object_to_bytearray(editor.model))
