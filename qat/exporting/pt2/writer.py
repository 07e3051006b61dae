"""Turns a captured model into a `.pt2` file."""

import inspect
import io
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

from qat.engine.simulation.simulation import Simulation
from qat.exporting.capture.capture import Captured
from qat.exporting.capture.dynamic_shapes import fresh
from qat.exporting.capture.failures import exporting
from qat.exporting.interface.loaded_model import METADATA_KEY
from qat.exporting.pt2 import guards, taps
from qat.exporting.pt2.lowering import FloatLowering, Int8Lowering
from qat.exporting.pt2.marked import drop_dead_code, marked_module
from qat.support.pytree import map_tensors, members, tensors_in

#: For an op outside `torch.ops.aten`, which is all that a file may hold: a function that computes it from those.
LOWERINGS: dict[Any, Callable[..., Any]] = {}


def _plain(value: Any) -> Any:
    """The tensors alone, in tuples, lists and dicts: other classes would have to be there when the file is loaded."""
    if isinstance(value, Tensor):
        return value
    items = {str(key): _plain(item) for key, item in (members(value) or {}).items() if tensors_in(item)}
    kind = next((each for each in (tuple, list) if isinstance(value, each)), None)
    return kind(items.values()) if kind else items


class _Structured(nn.Module):
    def __init__(self, flat: nn.Module, names: list[str], output: Any) -> None:
        super().__init__()
        self.flat = flat

        def forward(*args: Any, **kwargs: Any) -> Any:
            results = iter(self.flat(*tensors_in((args, kwargs))))
            return map_tensors(lambda _: next(results), output)

        # Releases of torch differ in how they match free sizes to variadic arguments.
        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        self.forward = forward


def make_writer(captured: Captured, simulation: Simulation) -> "Pt2Writer":
    return Pt2Writer(marked_module(captured, LOWERINGS), captured, simulation)


@dataclass
class Pt2Writer:
    """The `Writer` of `.pt2` files."""

    marked: fx.GraphModule
    captured: Captured
    simulation: Simulation

    def write(self, path: Path) -> None:
        self._save(Int8Lowering(self.marked, self.captured, self.simulation), path)

    def write_float(self, path: Path) -> None:
        self._save(FloatLowering(self.marked, self.captured), path)

    def explaining(self) -> AbstractContextManager[None]:
        return nullcontext()  # torch runs whatever it has exported.

    def _save(self, lowering: nn.Module, path: Path) -> None:
        captured, free = self.captured, torch.export.ShapesCollection()
        args, kwargs = map(_plain, fresh(captured.example))
        for index, tensor in enumerate(tensors_in((args, kwargs))):
            free[tensor] = {axis: torch.export.Dim.AUTO for which, axis in captured.free if which == index}
        result = _plain(captured.output)
        if written := len(captured.signature.outputs) - len(tensors_in(result)):
            result = result, *(torch.empty(0) for _ in range(written))  # The new values of inputs follow the result.
        with exporting():
            module = _Structured(lowering, [*(f"input_{i}" for i in range(len(args))), *kwargs], result).eval()
            program = torch.export.export(module, args, kwargs, dynamic_shapes=free, strict=False)
            steps = taps.take_notes(program.graph)
            drop_dead_code(program.graph_module)
            computed = {node.name for node in program.graph.nodes if node.op != "placeholder"}
            metadata = captured.metadata({key: name for key, name in steps.items() if name in computed})
            guards.enforce(program, captured)
            # These would carry training data and source paths, and the guards are code that loading would run.
            program.example_inputs, program._guards_code = None, []
            for part in program.graph_module.modules():
                for node in part.graph.nodes:
                    node.meta = {key: value for key, value in node.meta.items() if key in ("val", "unbacked_bindings")}
            torch.export.save(program, archive := io.BytesIO(), extra_files={METADATA_KEY: metadata})
        path.write_bytes(archive.getbuffer())
