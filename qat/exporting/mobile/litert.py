"""Runs a `.tflite` file in LiteRT."""

import threading
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from torch import Tensor

from qat.exporting.interface.loaded_model import METADATA_KEY, UNDELEGATED, OpCounts, counted
from qat.exporting.mobile.fixed_size import FixedSizeModel
from qat.support.errors import ExportError, first_line
from qat.support.quiet import without_native_logs


def _metadata(content: bytes) -> str | None:
    model = schema.Model.GetRootAs(content)
    entries = (model.Metadata(index) for index in range(model.MetadataLength()))
    found = next((each for each in entries if each.Name() == METADATA_KEY.encode()), None)
    return found and model.Buffers(found.Buffer()).DataAsNumpy().tobytes().decode()


class LiteRtModel(FixedSizeModel):
    """A `.tflite` file in LiteRT's interpreter, with its default delegate, XNNPACK."""

    version = version("ai-edge-litert")

    def __init__(self, path: Path) -> None:
        content = path.read_bytes()
        try:
            with without_native_logs():
                self.interpreter = Interpreter(model_content=content, num_threads=torch.get_num_threads())
                self.interpreter.allocate_tensors()
        except (ValueError, RuntimeError) as error:
            raise ExportError(f"LiteRT cannot load {path} ({first_line(error)}).") from error
        super().__init__(path, _metadata(content))
        self.feeds = [(each["index"], each["dtype"]) for each in self.interpreter.get_input_details()]
        self.results = [each["index"] for each in self.interpreter.get_output_details()]
        self.lock = threading.Lock()  # An interpreter has one set of buffers.

    def run_once(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        with self.lock:
            for (index, dtype), x in zip(self.feeds, tensors, strict=True):
                self.interpreter.set_tensor(index, numpy.asarray(x.numpy(), dtype, order="C"))
            self.interpreter.invoke()
            return [torch.from_numpy(numpy.asarray(self.interpreter.get_tensor(index))) for index in self.results]

    def kernels(self, tensors: Sequence[Tensor]) -> OpCounts:
        return counted(self._kernels(self.interpreter._get_ops_details()))

    def _kernels(self, ops: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
        """The list has the file's own ops, and then one for each part that the delegate runs in their place."""
        own = [op for op in ops if op["op_name"] != "DELEGATE"]
        producers, delegated = {output: op for op in own for output in op["outputs"]}, set()
        for part in (op for op in ops if op["op_name"] == "DELEGATE"):
            pending = list(part["outputs"])
            while pending:
                op = producers.get(tensor := pending.pop())
                if op is not None and tensor not in part["inputs"] and op["index"] not in delegated:
                    delegated.add(op["index"])
                    pending += list(op["inputs"])
        for op in own:
            name, in_int8 = op["op_name"], numpy.int8 in op["operand_types"][:3]
            yield "conversions" if name.endswith("QUANTIZE") else "int8" if in_int8 else "float", name
            if op["index"] not in delegated:
                yield UNDELEGATED, name
