"""Turns a captured model into an ONNX file."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from qat.engine.simulation.simulation import Simulation
from qat.exporting.capture.capture import Captured
from qat.exporting.capture.failures import OTHER_REMEDY, cannot_export, exporting, place_of_node
from qat.exporting.formats import DATA_SUFFIX
from qat.exporting.onnx import nms, sizes
from qat.exporting.onnx.attention import attention
from qat.exporting.onnx.decompositions import decomposed
from qat.exporting.onnx.lowering import FloatLowering, Int8Lowering
from qat.support.errors import ExportError

OPSET = 21
#: Protocol buffers, and so a single ONNX file, end at 2 GiB. Larger weights go into a file beside it.
LARGEST_FILE = 2**31 - 2**24
#: For an op that torch's exporter does not know: a function that builds it in float from onnxscript's ops.
LOWERINGS: dict[Any, Callable[..., Any]] = {torch.ops.aten.scaled_dot_product_attention.default: attention}


def _name_dimensions(model: ir.Model, captured: Captured) -> None:
    """Readable names in place of export's `s95`, and numbers for the sizes that it fixed, which it calls `"3"`."""
    pairs = zip(model.graph.inputs, captured.shapes.values(), strict=True)
    names = {str(old): new for value, shape in pairs for old, new in zip(value.shape or (), shape, strict=True)}
    for value in (*model.graph.inputs, *(output for node in model.graph for output in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape([int(str(n)) if str(n).isdigit() else names.get(str(n), n) for n in value.shape])


def make_writer(captured: Captured, simulation: Simulation) -> "OnnxWriter":
    """Runs torch's ONNX exporter, which keeps the markers as they are."""
    signature = captured.signature
    with exporting():
        exported = torch.onnx.export(
            decomposed(captured.program),
            dynamo=True,
            opset_version=OPSET,
            verbose=False,
            input_names=signature.inputs,
            output_names=signature.outputs,
            custom_translation_table={**nms.lowerings(), **LOWERINGS},
        )
    assert exported is not None and exported.exported_program is not None
    _name_dimensions(exported.model, captured)
    sizes.compute_exactly(exported.model.graph)
    nms.stop_early(exported.model.graph)
    places = {node.name: place_of_node(node) for node in exported.exported_program.graph.nodes}
    return OnnxWriter(exported.model, captured, simulation, places)


@dataclass
class OnnxWriter:
    """The `Writer` of ONNX files."""

    marked: ir.Model
    captured: Captured
    simulation: Simulation
    #: By the name of a node of torch's graph: its place in the model.
    places: dict[str, str | None]

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except ExportError as error:
            words = set(re.findall(r"\w+", str(error)))
            named = (node for node in self.marked.graph.all_nodes() if node.name in words)
            origins = (re.match(r"%?(\w*)", node.metadata_props.get("pkg.torch.onnx.fx_node", "")) for node in named)
            if place := next(filter(None, (self.places.get(origin[1]) for origin in origins if origin)), None):
                raise cannot_export(str(error).rstrip("."), place, OTHER_REMEDY) from error
            raise

    def write(self, path: Path) -> None:
        model = Int8Lowering(self.marked, self.captured, self.simulation).lower()
        size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
        data = path.with_name(path.name + DATA_SUFFIX)
        data.unlink(missing_ok=True)
        ir.save(model, path, format="protobuf", external_data=data.name if size > LARGEST_FILE else None)

    def write_float(self, path: Path) -> None:
        ir.save(FloatLowering(self.marked, self.captured).lower(), path, external_data=path.name + DATA_SUFFIX)
