"""Runs an exported file on tensors, with the signature of the model that it came from."""

import functools
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnxruntime
import torch

from qat.engine.examples import Example
from qat.errors import ExportError, first_line, require_one_of
from qat.export.packing import packed
from qat.export.signature import Signature

FORMAT_VERSION = 1
METADATA_KEY = "qat"

onnxruntime.disable_telemetry_events()  # In case it was imported before our switch was set.


def open_session(path: Path, options: onnxruntime.SessionOptions | None = None) -> onnxruntime.InferenceSession:
    options = options or onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4
    try:
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # The runtime's exception classes share no other base.
        raise ExportError(f"ONNX Runtime cannot load {path} ({first_line(error)}).") from error


def _openvino(path: Path) -> Callable[[dict[str, Any]], Any]:
    # Importing OpenVINO reports to its makers, unless it finds no telemetry package.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    try:
        import openvino
    except ModuleNotFoundError as error:
        raise ExportError("This needs the `openvino` extra. Install it with: pip install openvino") from error
    # On some CPUs it would otherwise run the float ops in bf16.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    compiled = openvino.Core().compile_model(path, "CPU", settings)
    return lambda arrays: compiled(arrays).to_tuple()


class ExportedModel:
    def __init__(self, path: Path, runtime: str = "onnxruntime") -> None:
        self.session = open_session(path)
        metadata = self.session.get_modelmeta().custom_metadata_map
        if METADATA_KEY not in metadata:
            raise ExportError(f"{path} was not written by qat.export. Open it with onnxruntime instead.")
        stored = json.loads(metadata[METADATA_KEY])
        if stored["format_version"] > FORMAT_VERSION:
            raise ExportError(
                f"{path} has format version {stored['format_version']}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade lightning-qat."
            )
        self.signature = Signature(**stored["signature"])
        self.input_types = {entry.name: entry.type for entry in self.session.get_inputs()}
        self.run = _openvino(path) if runtime == "openvino" else functools.partial(self.session.run, None)

    def arrays(self, example: Example) -> dict[str, Any]:
        feeds = self.signature.feeds(example)
        return {
            name: (feeds[name].float() if kind == "tensor(float)" else feeds[name]).numpy(force=True)
            for name, kind in self.input_types.items()
        }

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arrays = self.arrays(Example(args, kwargs))
        try:
            outputs = self.run(arrays)
        except Exception as error:
            shapes = {entry.name: entry.shape for entry in self.session.get_inputs()}
            raise ExportError(f"The file, which takes {shapes}, failed on this input: {error}") from error
        return packed(self.signature.result([torch.from_numpy(output) for output in outputs]))


def load(path: str | os.PathLike[str], runtime: str = "onnxruntime") -> ExportedModel:
    """Opens an exported file. The result takes and returns tensors as the model did."""
    require_one_of("runtime", runtime, ["onnxruntime", "openvino"])
    if not Path(path).is_file():
        raise ExportError(f"There is no file at {path}.")
    return ExportedModel(Path(path), runtime)
