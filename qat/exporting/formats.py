"""The file formats, and opening a file in one of its runtimes. Writers and runtimes are imported only when used."""

import importlib.util
import os
import pkgutil
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from qat.config.runtimes import RUNTIMES, kernels_of
from qat.engine.planning.plan import Plan
from qat.exporting.interface.loaded_model import LoadedModel, Tapped
from qat.support.errors import ConfigError, ExportError, require_one_of

#: After a file's name: the file beside it that holds its weights, if they are too large for it.
DATA_SUFFIX = "_data"
NO_KERNELS = "Plain torch computes a .pt2 file in float. The inductor runtime, with torchao, has int8 kernels."


class Writer(Protocol):
    """Writes one captured network in one format."""

    def write(self, path: Path) -> None:
        """The int8 file."""

    def write_float(self, path: Path) -> None:
        """The same graph with float weights, to compare size and speed with. It may put other files beside it."""

    def explaining(self) -> AbstractContextManager[None]:
        """A block in which a runtime's error about a node of the file gets that node's place in the model."""


def _installed(runtime: str) -> bool:
    return importlib.util.find_spec(RUNTIMES[runtime].package) is not None


def _not_installed(runtime: str) -> ExportError:
    extra = RUNTIMES[runtime].extra or RUNTIMES[runtime].package
    return ExportError(
        f"{runtime} needs the `{extra}` extra. Install it in the project's folder: pip install '.[{extra}]'"
    )


@dataclass(frozen=True)
class Format:
    """A kind of file. Its runtimes are the rows of `RUNTIMES` that have its suffix."""

    suffix: str
    #: `module:function` that makes a `Writer` from a `Captured` network and its simulation.
    writer: str
    #: The runtime that every export opens the file in. It takes any size that the file allows at no cost.
    reference: str
    #: `module:function` that takes a runtime's class and a path, and returns the file as `Tapped`.
    #: Without one, the writer has `write_tapped`, and all sizes in a file are fixed.
    tapping: str | None

    @property
    def fixes_sizes(self) -> bool:
        return self.tapping is None

    @property
    def runtimes(self) -> list[str]:
        return [name for name, runtime in RUNTIMES.items() if runtime.suffix == self.suffix]

    def make_writer(self, captured: Any, simulation: Any) -> Writer:
        return pkgutil.resolve_name(self.writer)(captured, simulation)

    def chosen(self, runtimes: Sequence[str] | None, planned_for: str = "") -> list[str]:
        """The runtimes that were asked for, or else the installed ones that have int8 kernels, the plan's first."""
        for name in runtimes or ():
            require_one_of(f"For a {self.suffix} file, runtime", name, self.runtimes)
            if not _installed(name):
                raise _not_installed(name)
        with_kernels = [name for name in self.runtimes if RUNTIMES[name].kernels and _installed(name)]
        for name in self.runtimes:
            if name in (self.reference, None if runtimes else planned_for) and not _installed(name):
                raise _not_installed(name)
        with_kernels.sort(key=lambda name: name != planned_for)
        return list(dict.fromkeys(runtimes or with_kernels or [self.reference]))

    def require_fitting_plan(self, plan: Plan) -> None:
        """Raises if the format's runtimes would compute something else than the plan simulates."""
        planned = kernels_of(plan.runtime)
        by_row = any(site.layer and site.layer.by_row for site in plan.sites)
        if (self.fixes_sizes and planned != kernels_of(self.reference)) or (by_row and not self.fixes_sizes):
            own = next(name for name in self.runtimes if RUNTIMES[name].kernels)
            raise ExportError(
                f"The model is prepared for runtime={plan.runtime!r}, and a {self.suffix} file would compute something "
                f"else. Export it to {RUNTIMES[plan.runtime].suffix}, or prepare it with runtime={own!r}."
            )


FORMATS = (
    Format(".onnx", "qat.exporting.onnx.writer:make_writer", "onnxruntime", "qat.exporting.onnx.taps:open_tapped"),
    Format(".pt2", "qat.exporting.pt2.writer:make_writer", "torch", "qat.exporting.pt2.taps:open_tapped"),
    Format(".tflite", "qat.exporting.mobile.tflite:TfliteWriter", "litert", None),
    Format(".pte", "qat.exporting.mobile.pte:PteWriter", "executorch", None),
)


def format_of(path: str | os.PathLike[str]) -> Format:
    for each in FORMATS:
        if Path(path).suffix.lower() == each.suffix:
            return each
    suffixes = ", ".join(each.suffix for each in FORMATS)
    raise ConfigError(f"{path} does not end in one of {suffixes}. The suffix picks the format.")


def open_in(runtime: str, path: Path) -> LoadedModel:
    return pkgutil.resolve_name(RUNTIMES[runtime].loader)(path)


def open_tapped_in(runtime: str, path: Path) -> Tapped:
    """For a format with no `tapping`, the file is one from `write_tapped`."""
    if (tapping := format_of(path).tapping) is None:
        return Tapped(loaded := open_in(runtime, path), list(loaded.steps))
    return pkgutil.resolve_name(tapping)(pkgutil.resolve_name(RUNTIMES[runtime].loader), path)


def load(path: str | os.PathLike[str], runtime: str | None = None) -> Any:
    """Opens an exported file. The result takes and returns tensors as the model did.

    Args:
        path: A file that `qat.export`, `Int8Export` or the `qat` command wrote.
        runtime: `onnxruntime` or `openvino` for `.onnx`, and `inductor` or `torch` for `.pt2`. The default is the
            one that the file was planned for, or else the first that is installed. `.tflite` runs in `litert`, and
            `.pte` in `executorch`.

    Returns:
        A callable that runs the file on the CPU. It raises a `QatError` for a call that the file does not hold for.
        If the file was exported with `generate=True`, it also has transformers' `generate`.

    Example:
        >>> logits = qat.load("model.onnx")(images)
    """
    loaded = load_file(path, runtime)
    if loaded.generation is None:
        return loaded
    if importlib.util.find_spec("transformers") is None:
        raise ExportError(f"{path} generates with transformers' loop. Install it: pip install '.[transformers]'")
    running: Any = importlib.import_module("qat.exporting.generation.running")
    encoder = None
    if "past_key_values.0.encoder.key" in loaded.shapes:
        encoder = load_file(running.encoder_beside(Path(path)), runtime)
        if encoder.weights != loaded.weights:
            raise ExportError(f"{encoder.path} is from another export than {path}. Copy both files again.")
    return running.GeneratingModel(loaded, encoder)


def load_file(path: str | os.PathLike[str], runtime: str | None = None) -> LoadedModel:
    """`load` for the one file alone."""
    if not Path(path).is_file():
        raise ExportError(f"There is no file at {path}.")
    name = format_of(path).chosen(None if runtime is None else [runtime])[0]
    if RUNTIMES[name].kernels is None and runtime is None:
        warnings.warn(NO_KERNELS, stacklevel=3)
    loaded = open_in(name, Path(path))
    planned = loaded.planned_for
    if runtime is None and planned != name and planned in format_of(path).runtimes and _installed(planned):
        loaded = open_in(name := planned, Path(path))
    if name in loaded.wrong_in:
        others = " or ".join(each for each in format_of(path).runtimes if each not in loaded.wrong_in)
        raise ExportError(f"The export's check found that {name} computes {path} wrongly. Load it in {others}.")
    return loaded
