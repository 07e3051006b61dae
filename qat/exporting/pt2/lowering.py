"""Replaces the marker nodes with torch's own ops, so that the program needs no other package."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from qat.engine.ops.weighted import stacked_linear
from qat.engine.simulation.simulation import Simulation
from qat.engine.simulation.weighted import simulated_bias
from qat.exporting.capture.capture import Captured
from qat.exporting.capture.markers import read_marker
from qat.exporting.capture.operands import FrozenLayer
from qat.exporting.pt2.equalization import Execution, absorb_factors
from qat.exporting.pt2.marked import copy_of
from qat.exporting.pt2.recurrent import run_recurrence
from qat.exporting.pt2.taps import tap
from qat.numerics.activations import round_to_own_grid, round_unit_range, token_peaks
from qat.numerics.grid import HIGHEST, to_integers
from qat.numerics.weights import per_row, to_float16

Layers = dict[Execution, FrozenLayer]


class _Walk(fx.Interpreter):
    def __init__(self, marked: fx.GraphModule, lowering: "FloatLowering") -> None:
        super().__init__(marked)
        self.lowering = lowering

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        return self.lowering.kept(target) if target in self.lowering.names else super().get_attr(target, args, kwargs)

    def run_node(self, node: fx.Node) -> Any:
        if (marker := read_marker(node)) is None:
            return self.lowering.after(node, super().run_node(node))
        (kind, attributes), lowering = marker, self.lowering
        inputs: Any = self.map_nodes_to_values(node.args[0], node)
        if kind == "Activation":
            return lowering.activation(inputs[0], attributes["quantizer"])
        if kind == "Recurrent":
            return run_recurrence(lowering, attributes["execution"], inputs)
        if kind == "Tap":
            return lowering.tap(inputs[0], lowering.taps[attributes["index"]])
        return getattr(lowering, kind.lower())(lowering.layers[attributes["site"], attributes["execution"]], *inputs)


class FloatLowering(nn.Module):
    """Holds the tensors of the file, and runs the marked graph on them. This one is the baseline."""

    quantizes = False

    def __init__(self, marked: fx.GraphModule, captured: Captured, layers: Layers | None = None) -> None:
        super().__init__()
        frozen = self.frozen = captured.frozen
        self.layers = layers or frozen.layers
        #: By id, for a tensor that is known to lie on a grid: itself, the quantizer, and what stands for its integers.
        self.rounded: dict[int, tuple[Tensor, int, Tensor]] = {}
        self.taps, self.walk = captured.taps, _Walk(marked, self)
        self.names: dict[Any, str] = {}
        for node in marked.graph.find_nodes(op="get_attr"):
            if isinstance(value := self.walk.fetch_attr(node.target), Tensor):
                self.keep(node.target, value)
        for layer in self.layers.values():
            self.keep_layer(layer)
        for recurrence in frozen.recurrences:
            for layer in recurrence.matrices.values():
                self.keep_layer(layer)
            for sweep in recurrence.call.sweeps:
                for tensor in (*sweep.biases, *(() if recurrence.matrices else sweep.matrices)):
                    self.keep(id(tensor), tensor)

    def keep(self, key: Any, tensor: Tensor | None) -> None:
        """Equal tensors are stored once, so that tied weights stay one."""
        if tensor is None:
            return
        alike = (
            name for name, held in self.named_buffers() if (held.shape, held.dtype) == (tensor.shape, tensor.dtype)
        )
        name = next((name for name in alike if torch.equal(self.get_buffer(name), tensor)), None)
        if name is None:
            name = f"tensor_{len(self.names)}"
            self.register_buffer(name, tensor.detach().clone(memory_format=torch.contiguous_format))
        self.names[key] = name

    def kept(self, key: Any) -> Any:
        return self.get_buffer(self.names[key]) if key in self.names else None

    def keep_layer(self, layer: FrozenLayer) -> None:
        self.keep((id(layer), "weight"), layer.float_weight)
        self.keep((id(layer), "bias"), layer.operands.bias)

    def forward(self, *tensors: Tensor) -> Sequence[Tensor]:
        try:
            return self.walk.run(*tensors, enable_io_processing=False)
        finally:
            self.rounded.clear()

    def activation(self, x: Tensor, quantizer: int) -> Tensor:
        return x

    def tap(self, x: Tensor, key: str) -> Tensor:
        return x

    def after(self, node: fx.Node, result: Any) -> Any:
        """What stands for the result of a node that is no marker."""
        return result

    def weight(self, layer: FrozenLayer) -> Tensor:
        weight, scale = self.kept((id(layer), "weight")).float(), self.kept((id(layer), "scale"))
        weight = weight if scale is None else weight * scale
        return weight.transpose(0, layer.axis) if layer.axis else weight

    def bias(self, layer: FrozenLayer) -> Tensor | None:
        return self.kept((id(layer), "bias"))

    def embedding(self, layer: FrozenLayer, ids: Tensor) -> Tensor:
        rows, scale = F.embedding(ids, self.kept((id(layer), "weight"))).float(), self.kept((id(layer), "scale"))
        return rows if scale is None else rows * F.embedding(ids, scale)

    def on_own_grid(self, x: Tensor, layer: FrozenLayer) -> Tensor:
        return round_to_own_grid(x, layer.layer.by_row)

    def equalized(self, layer: FrozenLayer, x: Tensor) -> Tensor:
        """A dynamic layer's weight holds the factors of its input."""
        inverse_factors = self.kept((id(layer), "inverse factors"))
        return x if inverse_factors is None else x * inverse_factors

    def linear(self, layer: FrozenLayer, x: Tensor) -> Tensor:
        dynamic = self.quantizes and layer.layer.scheme == "dynamic"
        x = self.equalized(layer, x)
        if dynamic and layer.operands.factors is not None and layer.operands.factors.by_token:
            peaks, bias = token_peaks(x), self.bias(layer)
            product = F.linear(round_unit_range(x / peaks), self.weight(layer)) * peaks
            return product if bias is None else product + bias
        x, weight = self.on_own_grid(x, layer) if dynamic else x, self.weight(layer)
        return F.linear(x, weight, self.bias(layer)) if layer.layer.groups == 1 else stacked_linear(x, weight)


class Int8Lowering(FloatLowering):
    """Holds the integers, and spells all rounding in arithmetic."""

    quantizes = True

    def __init__(self, marked: fx.GraphModule, captured: Captured, simulation: Simulation) -> None:
        grids = simulation.ranges.grids()[0][:, : HIGHEST + 1].tolist()
        divisors = absorb_factors(marked := copy_of(marked), simulation)
        self.arrange(marked, grids)
        layers = {key: replace(each, divisors=divisors.get(key, 1.0)) for key, each in captured.frozen.layers.items()}
        super().__init__(marked, captured, layers)
        self.grids = grids
        for layer in layers.values():
            if layer.layer.scheme == "dynamic" and layer.operands.factors is not None:
                self.keep((id(layer), "inverse factors"), 1 / layer.operands.factors.values)

    def arrange(self, marked: fx.GraphModule, grids: list[list[float]]) -> None:
        """Rewrites the graph into the patterns that a runtime fuses. Inductor needs none."""

    def keep_layer(self, layer: FrozenLayer) -> None:
        weight, scale, bias = layer.operands.weight, layer.operands.scale, simulated_bias(layer.operands)
        if scale is None:
            self.keep((id(layer), "weight"), to_float16(weight))
        else:
            self.keep((id(layer), "weight"), layer.row_integers().to(torch.int8))
            self.keep((id(layer), "scale"), per_row(scale / layer.divisors, weight))
        self.keep((id(layer), "bias"), None if bias is None else bias / layer.divisors)

    def on_grid(self, x: Tensor, quantizer: int) -> Tensor:
        scale, lowest, highest = self.grids[quantizer]
        return to_integers(x, scale, lowest, highest) * scale

    def activation(self, x: Tensor, quantizer: int) -> Tensor:
        if self.rounded.get(id(x), (x, None))[1] != quantizer:
            x = self.on_grid(x, quantizer)
            self.rounded[id(x)] = x, quantizer, x
        return x

    def tap(self, x: Tensor, key: str) -> Tensor:
        tap(x, key)
        return x
