"""The file formats and their runtimes. Each is imported only when it is used."""

import importlib.util
import os
import pkgutil
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qat.exporting.interface.loaded_model import ExportedModel
from qat.support.errors import ConfigError, ExportError, require_one_of

#: Each runtime's class, and the package that it needs, which is also the name of our extra.
RUNTIMES = {
    "onnxruntime": ("qat.exporting.onnx.runtimes:OnnxRuntimeModel", "onnxruntime"),
    "openvino": ("qat.exporting.onnx.runtimes:OpenVinoModel", "openvino"),
    "inductor": ("qat.exporting.pt2.runtimes:InductorModel", "torchao"),
    "torch": ("qat.exporting.pt2.runtimes:TorchModel", "torch"),
}
NO_KERNELS = "Plain torch computes a .pt2 file in float. The inductor runtime, with torchao, has int8 kernels."


def _installed(runtime: str) -> bool:
    return importlib.util.find_spec(RUNTIMES[runtime][1]) is not None


@dataclass(frozen=True)
class Format:
    suffix: str
    #: The first that is installed is the default.
    runtimes: tuple[str, ...]
    #: The one that is always installed, and takes any size of input at no cost.
    reference: str

    @property
    def writer(self) -> Callable[..., Any]:
        return pkgutil.resolve_name(f"qat.exporting{self.suffix}.writer:Writer")

    def chosen(self, runtimes: Sequence[str] | None) -> list[str]:
        """Those that were asked for, or else the installed ones that have int8 kernels."""
        for name in runtimes or ():
            require_one_of(f"For a {self.suffix} file, runtime", name, self.runtimes)
            if not _installed(name):
                package = RUNTIMES[name][1]
                raise ExportError(f"{name} needs the `{package}` extra. Install it with: pip install {package}")
        with_kernels = [name for name in self.runtimes if name != "torch" and _installed(name)]
        return list(dict.fromkeys(runtimes or with_kernels or [self.reference]))


ONNX = Format(".onnx", ("onnxruntime", "openvino"), "onnxruntime")
PT2 = Format(".pt2", ("inductor", "torch"), "torch")
FORMATS = (ONNX, PT2)


def format_of(path: str | os.PathLike[str]) -> Format:
    for each in FORMATS:
        if Path(path).suffix.lower() == each.suffix:
            return each
    raise ConfigError(f"{path} does not end in .onnx or .pt2. The suffix picks the format.")


def open_in(runtime: str, path: Path) -> ExportedModel:
    return pkgutil.resolve_name(RUNTIMES[runtime][0])(path)


def load(path: str | os.PathLike[str], runtime: str | None = None) -> ExportedModel:
    """Opens an exported file. The result takes and returns tensors as the model did."""
    if not Path(path).is_file():
        raise ExportError(f"There is no file at {path}.")
    name = format_of(path).chosen(None if runtime is None else [runtime])[0]
    if name == "torch" and runtime is None:
        warnings.warn(NO_KERNELS, stacklevel=2)
    return open_in(name, Path(path))
