"""Keeps track of the taps while the graph is rewritten, and makes them outputs for the check."""

import json
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
import onnx_ir as ir
from onnx import external_data_helper

from qat.exporting.interface.loaded_model import METADATA_KEY, LoadedModel, Tapped
from qat.exporting.onnx.builder import TAPS, markers


def tap(value: ir.Value, key: str) -> None:
    value.meta[TAPS] = [*value.meta.get(TAPS, ()), key]


def take_markers(graph: ir.Graph, keys: list[str]) -> None:
    """Replaces each `Tap` marker by a note on the value that it reads."""
    found = list(markers(graph, "Tap"))
    del graph.outputs[len(graph.outputs) - len(found) :]
    for node in found:
        assert node.inputs[0] is not None
        tap(node.inputs[0], keys[node.attributes["index"].as_int()])
    graph.remove(found, safe=True)


def move_rounded(old: ir.Value, new: ir.Value) -> None:
    """Moves the taps of quantizers, which leave out the equalization factors, and keeps those of float values."""
    keys = old.meta.get(TAPS, ())
    old.meta[TAPS], new.meta[TAPS] = [key for key in keys if key[0] != "q"], [key for key in keys if key[0] == "q"]


def names(graph: ir.Graph) -> dict[str, str]:
    values = (output for node in graph for output in node.outputs)
    return {key: str(value.name) for value in values for key in value.meta.get(TAPS, ())}


def open_tapped(runtime: Callable[[Path], LoadedModel], path: Path) -> Tapped:
    model = onnx.load(path, load_external_data=False)
    is_large = any(map(external_data_helper.uses_external_data, model.graph.initializer))
    external_data_helper.load_external_data_for_model(model, str(path.parent))
    stored = next(entry.value for entry in model.metadata_props if entry.key == METADATA_KEY)
    computed = {name for node in model.graph.node for name in node.output}
    steps = {key: name for key, name in json.loads(stored).get("steps", {}).items() if name in computed}
    for key, name in steps.items():
        model.graph.node.append(onnx.helper.make_node("Identity", [name], [f"tap {key}"]))
        model.graph.output.append(onnx.helper.make_tensor_value_info(f"tap {key}", onnx.TensorProto.FLOAT, None))
    with TemporaryDirectory() as folder:
        onnx.save(model, copy := Path(folder, "tapped.onnx"), save_as_external_data=is_large)
        del model
        return Tapped(runtime(copy), list(steps))
