"""Runs an ONNX file in ONNX Runtime."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import onnxruntime
import torch
from torch import Tensor

from qat.config.targets import target_named
from qat.exporting.interface.loaded_model import METADATA_KEY, LoadedModel, OpCounts
from qat.exporting.onnx import saturation
from qat.exporting.onnx.kernels import count_kernels
from qat.support.errors import ExportError, first_line

# In case onnxruntime was imported before `qat/__init__.py` set ORT_DISABLE_TELEMETRY.
onnxruntime.disable_telemetry_events()


def _session(model: Path | bytes, options: onnxruntime.SessionOptions, name: object) -> onnxruntime.InferenceSession:
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4
    try:
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # The runtime's exception classes share no other base.
        raise ExportError(f"ONNX Runtime cannot load {name} ({first_line(error)}).") from error


class OnnxRuntimeModel(LoadedModel):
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
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(self.path.parent))
        return _session(saturation.for_exact_kernels(self.path), options, self.path)

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        arrays = {name: x.numpy() for name, x in zip(self.signature.inputs, tensors, strict=True)}
        return [torch.from_numpy(output) for output in self.session.run(None, arrays)]

    def kernels(self, tensors: Sequence[Tensor]) -> OpCounts:
        with TemporaryDirectory() as folder:
            options = onnxruntime.SessionOptions()
            options.optimized_model_filepath = f"{folder}/optimized.onnx"
            options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
            self._exact_session(options)
            return count_kernels(Path(options.optimized_model_filepath))
