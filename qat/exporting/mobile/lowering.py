"""Replaces the markers with torch's quantize and dequantize ops, which both converters read."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # Defines those ops.
import torch.nn.functional as F
from torch import Tensor, fx

from qat.config.runtimes import XNNPACK_KERNELS
from qat.engine.simulation.simulation import Simulation
from qat.engine.simulation.weighted import simulated_bias
from qat.exporting.capture.capture import Captured
from qat.exporting.capture.operands import FrozenLayer
from qat.exporting.mobile import fences, patterns
from qat.exporting.pt2.lowering import Int8Lowering
from qat.numerics.weights import per_row

_ops = torch.ops.quantized_decomposed
_INT8, _WEIGHTS = (-128, 127, torch.int8), (-127, 127, torch.int8)


class XnnpackLowering(Int8Lowering):
    """Activations are int8 here: the simulation's uint8 integers less 128. It returns the outputs, then the taps."""

    def __init__(self, marked: fx.GraphModule, captured: Captured, simulation: Simulation) -> None:
        super().__init__(marked, captured, simulation)
        static = {key for key, each in self.layers.items() if each.layer.scheme == "static" and has_kernel(each)}
        #: By id: the layers that compute in float after all, as a float op reads their result before it is rounded.
        self.in_float = {id(self.layers[key]) for key in static - fences.put_up(self.walk.graph, static)}

    @abstractmethod
    def fence(self, x: Tensor, is_rounded_next: bool) -> Tensor:
        """The same values, in a form that keeps the converter from making the ops around it int8."""

    def forward(self, *tensors: Tensor) -> Sequence[Tensor]:
        #: Like `rounded`, for the tensors that went into a quantize op.
        self.before_rounding: dict[int, tuple[Tensor, int, Tensor]] = {}
        try:
            return super().forward(*tensors)
        finally:
            del self.before_rounding

    def arrange(self, marked: fx.GraphModule, grids: list[list[float]]) -> None:
        patterns.arrange(marked, grids)

    def keep_layer(self, layer: FrozenLayer) -> None:
        """The weight is kept in float, on its grid. LiteRT's converter takes integers only from a quantize op."""
        scale, bias = layer.operands.scale, simulated_bias(layer.operands)
        if scale is None or layer.site.weighted is None or layer.site.weighted.kind == "lookup":
            return super().keep_layer(layer)
        weight = layer.row_integers() * per_row(scale / layer.divisors, layer.operands.weight)
        self.keep((id(layer), "floats"), weight.transpose(0, layer.axis))
        self.keep((id(layer), "bias"), None if bias is None else bias / layer.divisors)
        self.keep((id(layer), "scales"), scale / layer.divisors)
        self.keep((id(layer), "zeros"), torch.zeros(len(scale), dtype=torch.int64))

    def activation(self, x: Tensor, quantizer: int) -> Tensor:
        """Each marker dequantizes anew, since a converter wants a dequantize op for each reader."""
        scale, lowest, highest = self.grids[quantizer]
        grid = (scale, int(-lowest) - 128, *_INT8)
        _, known, integers = self.rounded.get(id(x), (x, None, x))
        if known != quantizer:
            _, known, integers = self.before_rounding.get(id(x), (x, None, x))
        if known != quantizer:
            # A kernel saturates only at the end of int8.
            clamped = x if highest - lowest == 255 else F.hardtanh(x, lowest * scale, highest * scale)
            integers = _ops.quantize_per_tensor(clamped, *grid)
            self.before_rounding[id(x)] = x, quantizer, integers
        result = _ops.dequantize_per_tensor(integers, *grid)
        self.rounded[id(result)] = result, quantizer, integers
        return result

    def tap(self, x: Tensor, key: str) -> Tensor:
        return self.activation(x, self.rounded[id(x)][1]) if id(x) in self.rounded else x

    def after(self, node: fx.Node, result: Any) -> Any:
        if fences.FENCE in node.meta:
            return self.fence(result, node.meta[fences.FENCE])
        if (scale := node.meta.get(patterns.CONSTANT_SCALE)) is None:
            return result
        return _ops.dequantize_per_tensor(_ops.quantize_per_tensor(result, scale, -128, *_INT8), scale, -128, *_INT8)

    def weight(self, layer: FrozenLayer) -> Tensor:
        if (floats := self.kept((id(layer), "floats"))) is None:
            return super().weight(layer)
        if not has_kernel(layer) or id(layer) in self.in_float:
            return floats
        grid = (self.kept((id(layer), "scales")), self.kept((id(layer), "zeros")), layer.axis, *_WEIGHTS)
        return _ops.dequantize_per_channel(_ops.quantize_per_channel(floats, *grid), *grid)


def has_kernel(layer: FrozenLayer) -> bool:
    """Any other layer computes in float, on its rounded values."""
    row, rank = layer.site.weighted, len(layer.layer.shape)
    is_plain = row is not None and (row.is_usual_convolution or (row.kind == "product" and layer.layer.groups == 1))
    is_plain |= layer.rewrite is not None
    return layer.layer.scheme in ("static", "dynamic") and is_plain and rank <= XNNPACK_KERNELS.largest_rank
