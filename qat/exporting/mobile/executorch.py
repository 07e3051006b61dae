"""Runs a `.pte` file in ExecuTorch."""

import json
import threading
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import numpy
import torch
from torch import Tensor

from qat.exporting.interface.loaded_model import METADATA_KEY, OpCounts
from qat.exporting.mobile.fixed_size import FixedSizeModel
from qat.support.errors import ExportError, first_line
from qat.support.quiet import quietly, without_native_logs

#: The method that returns the file's `OpCounts` and input types. The delegate's part is opaque once it is written.
KERNELS_METHOD = "qat_kernels"


class ExecuTorchModel(FixedSizeModel):
    """A `.pte` file in ExecuTorch's runtime, which picks its own number of threads."""

    version = version("executorch")

    def __init__(self, path: Path) -> None:
        try:
            with quietly(), without_native_logs():
                from executorch.runtime import Runtime

                self.program = Runtime.get().load_program(path.read_bytes())
                self.forward = self.program.load_method("forward")
        except (RuntimeError, KeyError) as error:
            raise ExportError(f"ExecuTorch cannot load {path} ({first_line(error)}).") from error
        super().__init__(path, self._text(METADATA_KEY) if METADATA_KEY in self.program.method_names else None)
        self.dtypes = json.loads(self._text(KERNELS_METHOD))["inputs"]
        self.lock = threading.Lock()  # A method has one set of buffers.

    def _text(self, method: str) -> str:
        with without_native_logs():
            return self.program.load_method(method).execute([])[0]

    def run_once(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        # The runtime reads a tensor's memory in the order that the file was written for, whatever its strides.
        arrays = (numpy.asarray(x.numpy(), dtype, order="C") for x, dtype in zip(tensors, self.dtypes, strict=True))
        inputs = [torch.from_numpy(array) for array in arrays]
        with self.lock:
            return self.forward.execute(inputs)

    def kernels(self, tensors: Sequence[Tensor]) -> OpCounts:
        return json.loads(self._text(KERNELS_METHOD))["ops"]
