"""Captures a prepared model as an ONNX graph with marker nodes."""

import inspect
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stderr
from dataclasses import dataclass
from io import StringIO
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from qat.engine.examples import Example
from qat.engine.simulation import Simulation
from qat.engine.structure import map_tensors, tensors_in
from qat.errors import ExportError, QatError, first_line
from qat.export.emit import Emitting
from qat.export.frozen import Freezing, Frozen
from qat.export.packing import packing_symbolically, taking_lengths
from qat.export.quiet import quietly
from qat.export.shapes import Dimension, fresh
from qat.export.signature import Signature

OPSET = 21
_LARGEST_PROBE = 1025


@dataclass
class Captured:
    model: ir.Model
    frozen: Frozen
    signature: Signature
    #: The dimensions that came out free.
    free: set[Dimension]
    #: Sizes just outside the bounds that export traced a free dimension under.
    beyond: dict[Dimension, list[int]]


class _Flat(nn.Module):
    def __init__(self, network: nn.Module, example: Example) -> None:
        super().__init__()
        self.network = network
        self.fill = lambda tensors: map_tensors(lambda _: next(tensors), example)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        with packing_symbolically():
            return tuple(tensors_in(self.fill(iter(tensors))(taking_lengths(self.network))))


def _running_as(simulation: Simulation, kind: Any, frozen: Frozen) -> AbstractContextManager[None]:
    executions: Counter[int] = Counter()
    return simulation.running_as(lambda owner, _: kind(owner, frozen, executions))


def _symbolic_len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, Tensor) and value.dim() else len(value)


@contextmanager
def _keeping_len_free(network: nn.Module) -> Iterator[None]:
    """Python's `len(x)` must give an int, which would fix the batch size of `x.view(len(x), -1)`."""
    forwards = (inspect.unwrap(type(module).forward) for module in network.modules())
    namespaces = {id(space): space for f in forwards if (space := getattr(f, "__globals__", None))}
    with ExitStack() as undo:
        for space in namespaces.values():
            if "len" not in space and not space.get("__name__", "").startswith("torch."):
                space["len"] = _symbolic_len
                undo.callback(space.pop, "len")
        yield


def _root_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else _root_cause(error.__cause__)


def _name_dimensions(model: ir.Model, inputs: list[str]) -> None:
    """Readable names in place of export's `s95`, and numbers for the sizes that it fixed, which it calls `"3"`."""
    names: dict[str, str] = {}
    for name, value in zip(inputs, model.graph.inputs, strict=True):
        for axis, size in enumerate(value.shape or ()):
            names.setdefault(str(size), "batch" if (name, axis) == (inputs[0], 0) else f"{name}_{axis}")
    for value in (*model.graph.inputs, *(output for node in model.graph for output in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape([int(str(n)) if str(n).isdigit() else names.get(str(n), n) for n in value.shape])


def _beyond_bounds(program: torch.export.ExportedProgram, free: set[Dimension]) -> dict[Dimension, list[int]]:
    placeholders = {node.name: node.meta["val"] for node in program.graph.nodes if node.op == "placeholder"}
    inputs = [placeholders[str(name)] for name in program.graph_signature.user_inputs]
    beyond = {}
    for tensor, axis in free:
        size = inputs[tensor].shape[axis]
        if isinstance(size, torch.SymInt) and (bounds := program.range_constraints.get(size.node.expr)):
            beyond[tensor, axis] = [int(n) for n in (bounds.lower - 1, bounds.upper + 1) if 1 < n <= _LARGEST_PROBE]
    return beyond


def capture(network: nn.Module, simulation: Simulation, example: Example, free: Collection[Dimension]) -> Captured:
    """Export fixes those of the `free` dimensions that the model itself fixes."""
    frozen = Frozen()
    with _running_as(simulation, Freezing, frozen):
        signature = Signature.of(network.forward, example, fresh(example)(taking_lengths(network)))
    tensors = tuple(tensors_in(fresh(example)))
    auto = torch.export.Dim.AUTO
    dynamic = tuple({axis: auto for tensor, axis in free if tensor == i} for i in range(len(tensors)))
    try:
        with quietly(), redirect_stderr(StringIO()):
            with _running_as(simulation, Emitting, frozen), _keeping_len_free(network):
                flat = _Flat(network, example).eval()
                program = torch.export.export(flat, tensors, dynamic_shapes=(dynamic,), strict=False)
            names: dict[str, Any] = {"input_names": signature.inputs, "output_names": signature.outputs}
            exported = torch.onnx.export(program, dynamo=True, opset_version=OPSET, verbose=False, **names)
    except QatError:
        raise
    except Exception as error:
        raise ExportError(
            f"The model cannot be exported to ONNX ({first_line(_root_cause(error))}). Branches on a "
            "tensor's values, and ops that ONNX lacks, are the usual causes: move them out of the exported "
            "module, or name a submodule to quantize."
        ) from error
    assert exported is not None
    _name_dimensions(exported.model, signature.inputs)
    shapes = [value.shape or () for value in exported.model.graph.inputs]
    found = {(i, axis) for i, shape in enumerate(shapes) for axis, n in enumerate(shape) if not isinstance(n, int)}
    return Captured(exported.model, frozen, signature, found, _beyond_bounds(program, found))
