"""Runs an ONNX file in OpenVINO."""

import copy
import functools
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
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
#: A caller that has kept to one size for this many calls is likely to go on, so compiling for it will pay.
_REPEATS_TO_COMPILE = 200
Sizes = tuple[torch.Size, ...]


@contextmanager
def _loading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ExportError(f"OpenVINO cannot load {path} ({' '.join(str(error).split())[-300:]}).") from error


def _without_fused_lstm(path: Path) -> Path | bytes:
    """A dynamic LSTM has a kernel of ONNX Runtime's for one sample, and a loop for more. This takes the loop for all.

    OpenVINO cannot compile that kernel in a file that has static layers too. And with the loop inside an `If`, each
    call that is larger than all before it comes out wrong.
    """
    if b"DynamicQuantizeLSTM" not in path.read_bytes():
        return path
    model, nodes = onnx.load(path, load_external_data=False), []
    for node in model.graph.node:
        branches = {attribute.name: attribute.g for attribute in node.attribute}
        if node.op_type == "If" and any(each.op_type == "DynamicQuantizeLSTM" for each in branches["then_branch"].node):
            results = zip(branches["else_branch"].output, node.output, strict=True)
            nodes += branches["else_branch"].node
            nodes += [onnx.helper.make_node("Identity", [inner.name], [outer]) for inner, outer in results]
        else:
            nodes.append(node)
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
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
    """An ONNX file on OpenVINO's CPU device, in fp32 and int8 only.

    The first call compiles the file for that call's sizes, which runs faster. Other sizes share a second compilation,
    until one of them has come so often in a row that it takes the first one's place.
    """

    def __init__(self, path: Path) -> None:
        core, self.version = _openvino()
        self.threads = torch.get_num_threads()
        with _loading(path):
            self.model = core.read_model(_without_fused_lstm(path))
        place = ["framework", METADATA_KEY]
        super().__init__(path, self.model.get_rt_info(place).astype(str) if self.model.has_rt_info(place) else None)
        if not target_named(self.target).saturates and _saturates():
            raise ExportError(
                f"{path} is for target={self.target!r}, and its weights overflow OpenVINO's kernels on this CPU. "
                "Load it in onnxruntime, which has exact ones, or quantize for target='x86'."
            )
        self.lock = threading.Lock()
        #: By the sizes that it is for, or None for any: the compiled model, and each thread's request.
        self.compiled: dict[Sizes | None, tuple[Any, threading.local]] = {}
        self.latest: Sizes | None = None
        self.repeats = 0

    def _compile(self, sizes: Sizes | None) -> tuple[Any, threading.local]:
        model = self.model.clone()
        with _loading(self.path):
            if sizes is not None:
                model.reshape({index: list(shape) for index, shape in enumerate(sizes)})
            settings = {**_SETTINGS, "INFERENCE_NUM_THREADS": self.threads}
            if not model.is_dynamic() and any(op.get_type_name() == "GroupNormalization" for op in model.get_ops()):
                settings["SNIPPETS_MODE"] = "DISABLE"  # Fusing it with a multiplication crashes the process.
            return _openvino()[0].compile_model(model, "CPU", settings), threading.local()

    def _compiled_for(self, tensors: Sequence[Tensor]) -> tuple[Any, threading.local]:
        sizes = tuple(x.shape for x in tensors)
        with self.lock:
            self.latest, self.repeats = sizes, self.repeats + 1 if sizes == self.latest else 1
            if sizes not in self.compiled and (not self.compiled or self.repeats == _REPEATS_TO_COMPILE):
                with suppress(ExportError):  # If the file is at fault, the compilation for any size says so.
                    self.compiled[sizes] = self._compile(sizes)
                    self.compiled = {key: each for key, each in self.compiled.items() if key in (None, sizes)}
            if sizes not in self.compiled and None not in self.compiled:
                self.compiled[None] = self._compile(None)
            return self.compiled.get(sizes) or self.compiled[None]

    def builds(self) -> list[LoadedModel]:
        if not self.model.is_dynamic():
            return [self]
        for_any_size = copy.copy(self)
        for_any_size.compiled, for_any_size.repeats = {None: self.compiled.get(None) or self._compile(None)}, 0
        return [self, for_any_size]

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        compiled, per_thread = self._compiled_for(tensors)
        if not hasattr(per_thread, "request"):
            per_thread.request = compiled.create_infer_request()
        request, arrays = per_thread.request, [x.numpy() for x in tensors]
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
        for node in self._compiled_for(tensors)[0].get_runtime_model().get_ordered_ops():
            info: Any = node.get_rt_info()
            op, precision = info["layerType"].astype(str), info["runtimePrecision"].astype(str)
            if op in ("FakeQuantize", "Convert", "Reorder"):
                ops.append(("conversions", op))
            elif op not in ("Input", "Output", "Const", "ShapeOf") and precision in ("u8", "i8", "f32"):
                ops.append(("float" if precision == "f32" else "int8", op))
        return counted(ops)
