"""Runs an ONNX file in OpenVINO."""

import functools
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor

from qat.config.targets import target_named
from qat.exporting.interface.loaded_model import METADATA_KEY, LoadedModel, OpCounts, counted
from qat.exporting.onnx import saturation
from qat.support.errors import ExportError

#: By default it would run float ops in bf16 on some CPUs, and quantize the inputs of weight-only layers.
_SETTINGS = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}


def _without_fused_lstm(path: Path) -> Path | bytes:
    """A dynamic LSTM has a kernel of ONNX Runtime's for one sample, and a loop for more. This takes the loop for all.

    OpenVINO cannot compile that kernel in a file that has static layers too.
    """
    if b"DynamicQuantizeLSTM" not in path.read_bytes():
        return path
    model = onnx.load(path, load_external_data=False)
    for node in (node for node in model.graph.node if node.op_type == "If"):
        branches = {attribute.name: attribute.g for attribute in node.attribute}
        if any(inner.op_type == "DynamicQuantizeLSTM" for inner in branches["then_branch"].node):
            branches["then_branch"].CopyFrom(branches["else_branch"])
    return model.SerializeToString()


@functools.cache
def _openvino() -> tuple[Any, str]:
    """The process's one OpenVINO core, and its version.

    Each core replaces the thread's signal stack, and puts the earlier one back when it is freed.
    Two that are freed out of order leave a stack that no longer exists, and the next signal crashes the process.
    """
    # Importing OpenVINO reports to its makers, unless it finds no telemetry package.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino.Core(), openvino.__version__.partition("-")[0]


@functools.cache
def _saturates() -> bool:
    """Whether OpenVINO gets a product of the largest uint8 and int8 values wrong on this CPU, as it does on AVX2."""
    core = _openvino()[0]
    return saturation.is_wrong_in(lambda model, x: core.compile_model(core.read_model(model), "CPU", _SETTINGS)(x)[0])


class OpenVinoModel(LoadedModel):
    """An ONNX file on OpenVINO's CPU device, in fp32 and int8 only."""

    def __init__(self, path: Path) -> None:
        core, self.version = _openvino()
        self.threads = torch.get_num_threads()
        try:
            model = core.read_model(_without_fused_lstm(path))
            self.compiled = core.compile_model(model, "CPU", {**_SETTINGS, "INFERENCE_NUM_THREADS": self.threads})
        except Exception as error:
            raise ExportError(f"OpenVINO cannot load {path} ({' '.join(str(error).split())[-300:]}).") from error
        place = ["framework", METADATA_KEY]
        super().__init__(path, model.get_rt_info(place).astype(str) if model.has_rt_info(place) else None)
        if not target_named(self.target).saturates and _saturates():
            raise ExportError(
                f"{path} is for target={self.target!r}, and its weights overflow OpenVINO's kernels on this CPU. "
                "Load it in onnxruntime, which has exact ones, or quantize for target='x86'."
            )
        self.per_thread = threading.local()

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if not hasattr(self.per_thread, "request"):
            self.per_thread.request = self.compiled.create_infer_request()
        request, arrays = self.per_thread.request, [x.numpy() for x in tensors]
        if self.threads > 1:
            outputs = request.infer(arrays, share_inputs=True)
        else:
            # On one thread, `infer` swallows an error and returns the outputs of the call before.
            request.start_async(arrays, share_inputs=True)
            request.wait()
            outputs = request.results
        return [torch.from_numpy(output) for output in outputs.to_tuple()]

    def kernels(self, tensors: Sequence[Tensor]) -> OpCounts:
        ops = []
        for node in self.compiled.get_runtime_model().get_ordered_ops():
            info: Any = node.get_rt_info()
            op, precision = info["layerType"].astype(str), info["runtimePrecision"].astype(str)
            if op in ("FakeQuantize", "Convert", "Reorder"):
                ops.append(("conversions", op))
            elif op not in ("Input", "Output", "Const", "ShapeOf") and precision in ("u8", "i8", "f32"):
                ops.append(("float" if precision == "f32" else "int8", op))
        return counted(ops)
