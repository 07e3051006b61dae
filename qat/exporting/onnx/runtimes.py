"""ONNX Runtime and OpenVINO."""

import sys
import threading
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
import onnxruntime
import torch
from torch import Tensor

from qat.config.targets import target_named
from qat.exporting.interface.loaded_model import METADATA_KEY, ExportedModel, Kernels
from qat.exporting.onnx import saturation
from qat.support.errors import ExportError, first_line

onnxruntime.disable_telemetry_events()  # In case it was imported before our switch was set.


def _session(model: Path | bytes, options: onnxruntime.SessionOptions, name: object) -> onnxruntime.InferenceSession:
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4
    try:
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # The runtime's exception classes share no other base.
        raise ExportError(f"ONNX Runtime cannot load {name} ({first_line(error)}).") from error


class OnnxRuntimeModel(ExportedModel):
    """An ONNX file in ONNX Runtime's CPU provider."""

    version = onnxruntime.__version__

    def __init__(self, path: Path) -> None:
        self.session = _session(path, onnxruntime.SessionOptions(), path)
        super().__init__(path, self.session.get_modelmeta().custom_metadata_map.get(METADATA_KEY))
        self.would_saturate = not target_named(self.target).saturates and saturation.cpu_saturates()
        if self.would_saturate:
            self.session = self._exact_session(onnxruntime.SessionOptions())

    def _exact_session(self, options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
        if not self.would_saturate:
            return _session(self.path, options, self.path)
        # The kernels that this switch picks are about half as fast, so a CPU that is exact without it goes without.
        options.add_session_config_entry("session.x64quantprecision", "1")
        return _session(saturation.with_private_weights(self.path), options, self.path)

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        arrays = {name: x.numpy() for name, x in zip(self.signature.inputs, tensors, strict=True)}
        return [torch.from_numpy(output) for output in self.session.run(None, arrays)]

    def kernels(self, tensors: Sequence[Tensor]) -> Kernels:
        from qat.exporting.onnx.kernels import count_kernels

        with TemporaryDirectory() as folder:
            options = onnxruntime.SessionOptions()
            options.optimized_model_filepath = f"{folder}/optimized.onnx"
            options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
            self._exact_session(options)
            return count_kernels(Path(options.optimized_model_filepath))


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


class OpenVinoModel(ExportedModel):
    def __init__(self, path: Path) -> None:
        # Importing OpenVINO reports to its makers, unless it finds no telemetry package.
        sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
        import openvino

        # By default it would run float ops in bf16 on some CPUs, and quantize the inputs of weight-only layers.
        settings = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
        try:
            model = openvino.Core().read_model(_without_fused_lstm(path))
            self.compiled = openvino.compile_model(
                model, "CPU", {**settings, "INFERENCE_NUM_THREADS": torch.get_num_threads()}
            )
        except Exception as error:
            raise ExportError(f"OpenVINO cannot load {path} ({' '.join(str(error).split())[-300:]}).") from error
        place = ["framework", METADATA_KEY]
        super().__init__(path, model.get_rt_info(place).astype(str) if model.has_rt_info(place) else None)
        self.version, self.per_thread = openvino.__version__.partition("-")[0], threading.local()

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if not hasattr(self.per_thread, "request"):
            self.per_thread.request = self.compiled.create_infer_request()
        outputs = self.per_thread.request.infer([x.numpy() for x in tensors], share_inputs=True)
        return [torch.from_numpy(output) for output in outputs.to_tuple()]

    def kernels(self, tensors: Sequence[Tensor]) -> Kernels:
        counts: dict[str, Counter[str]] = {"int8": Counter(), "float": Counter(), "conversions": Counter()}
        for node in self.compiled.get_runtime_model().get_ordered_ops():
            info: Any = node.get_rt_info()
            op, precision = info["layerType"].astype(str), info["runtimePrecision"].astype(str)
            if op in ("FakeQuantize", "Convert", "Reorder"):
                counts["conversions"][op] += 1
            elif op not in ("Input", "Output", "Const", "ShapeOf") and precision in ("u8", "i8", "f32"):
                counts["float" if precision == "f32" else "int8"][op] += 1
        return {kind: dict(counter.most_common()) for kind, counter in counts.items()}
