"""Replaces the marker nodes: with quantize and dequantize nodes, or with plain float ops for the baseline."""

from dataclasses import replace
from typing import Any

import numpy
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor

from qat.engine.simulation.simulation import Simulation
from qat.exporting.capture.capture import Captured
from qat.exporting.capture.markers import DOMAIN
from qat.exporting.capture.operands import FrozenLayer
from qat.exporting.interface.loaded_model import METADATA_KEY
from qat.exporting.onnx import four_bits, guards, patterns, taps
from qat.exporting.onnx.builder import CONTRIB, Builder, markers
from qat.exporting.onnx.equalization import DIVIDED_BY, absorb_factors
from qat.exporting.onnx.recurrent import lower_recurrence
from qat.exporting.onnx.weights import StoredWeight
from qat.numerics.activations import UNIT_SCALE
from qat.numerics.grid import HIGHEST, LOWEST, SCALE
from qat.numerics.weights import bias_integers, to_float16
from qat.support.quiet import quietly

_FLOAT = ir.DataType.FLOAT


def _transposed(build: Builder, frozen: FrozenLayer, weight: ir.Value) -> ir.Value:
    """A product's weight as MatMul's second operand: (inputs, outputs), or a stack of those."""
    if (groups := frozen.layer.groups) == 1:
        return build("Transpose", weight, perm=[1, 0])
    return build(
        "Transpose", build("Reshape", weight, build.indices([groups, -1, frozen.layer.shape[1]])), perm=[0, 2, 1]
    )


class FloatLowering:
    """The same graph with its float weights, BN folded: what int8 has to beat."""

    quantizes = False

    def __init__(self, marked: ir.Model, captured: Captured) -> None:
        self.model, self.captured, self.frozen = marked.clone(), captured, captured.frozen

    def lower(self) -> ir.Model:
        graph = self.model.graph
        taps.take_markers(graph, self.captured.taps)
        passes.RemoveUnusedNodesPass()(self.model)
        patterns.pool_globally(graph)
        patterns.divide_by_roots(graph)
        self.absorb(graph)
        for node in markers(graph, "Linear", "Embedding", "Weight", "Bias"):
            key = node.attributes["site"].as_int(), node.attributes["execution"].as_int()
            build = Builder(node)
            frozen = self.adjusted(self.frozen.layers[key], node)
            build.replace_anchor(getattr(self, node.op_type.lower())(build, frozen, *node.inputs))
        for node in markers(graph, "Recurrent"):
            build, recurrence = Builder(node), self.frozen.recurrences[node.attributes["execution"].as_int()]
            build.replace_anchor(*lower_recurrence(self, build, recurrence))
        for each in (graph, *graph.subgraphs()):
            self.arrange(each)
        for node in markers(graph, "Activation"):
            build = Builder(node)
            build.replace_anchor(self.activation(build, node.attributes["quantizer"].as_int(), *node.inputs))
        guards.enforce(graph, self.captured)
        graph.opset_imports.pop(DOMAIN, None)
        if any(node.domain == CONTRIB for node in graph.all_nodes()):
            graph.opset_imports[CONTRIB] = 1
        # The exporter's metadata holds source paths of the machine that trained.
        passes.ClearMetadataAndDocStringPass()(self.model)
        passes.RemoveUnusedNodesPass()(self.model)
        with quietly():
            passes.DeduplicateHashedInitializersPass()(self.model)
        self.model.metadata_props[METADATA_KEY] = self.captured.metadata(taps.names(graph) if self.quantizes else {})
        return self.model

    def absorb(self, graph: ir.Graph) -> None:
        """Moves equalization factors into the weights. The float baseline has none, so this does nothing."""

    def adjusted(self, frozen: FrozenLayer, marker: ir.Node) -> FrozenLayer:
        return replace(frozen, operands=frozen.operands._replace(weight=frozen.float_weight))

    def arrange(self, graph: ir.Graph) -> None:
        """Rewrites the graph into the patterns that runtimes fuse into int8 kernels. The float baseline needs none."""

    def activation(self, build: Builder, quantizer: int, x: ir.Value | None) -> ir.Value:
        assert x is not None
        return x

    def weight(self, build: Builder, frozen: FrozenLayer) -> ir.Value:
        weight = frozen.operands.weight
        return build.constant(weight.transpose(0, frozen.axis))

    def bias(self, build: Builder, frozen: FrozenLayer) -> ir.Value:
        return build.constant(frozen.operands.bias, name="bias")

    def embedding(self, build: Builder, frozen: FrozenLayer, ids: ir.Value) -> ir.Value:
        return build("Gather", self.weight(build, frozen), ids)

    def linear(self, build: Builder, frozen: FrozenLayer, x: ir.Value) -> ir.Value:
        weight = self.weight(build, frozen)
        if x.shape is not None and len(x.shape) == 2:
            return self._gemm(build, frozen, x, weight)
        transposed = _transposed(build, frozen, weight)
        transposed.meta[patterns.INT8] = False
        return self._biased(build, frozen, build("MatMul", x, transposed))

    def _gemm(self, build: Builder, frozen: FrozenLayer, x: ir.Value, weight: ir.Value) -> ir.Value:
        bias = () if frozen.operands.bias is None else (self.bias(build, frozen),)
        return build("Gemm", x, weight, *bias, transB=1)

    def _biased(self, build: Builder, frozen: FrozenLayer, product: ir.Value) -> ir.Value:
        return product if frozen.operands.bias is None else build("Add", product, self.bias(build, frozen))


class Int8Lowering(FloatLowering):
    quantizes = True

    def __init__(self, marked: ir.Model, captured: Captured, simulation: Simulation) -> None:
        super().__init__(marked, captured)
        self.simulation, self.plan, self.grids = simulation, simulation.plan, simulation.ranges.grids()[0]
        self.shapes: dict[Any, ir.Value] = {}
        self.packed = four_bits.packed_weights(self.plan)

    def absorb(self, graph: ir.Graph) -> None:
        absorb_factors(graph, self.simulation)
        passes.RemoveUnusedNodesPass()(self.model)

    def adjusted(self, frozen: FrozenLayer, marker: ir.Node) -> FrozenLayer:
        if (quantizer := marker.attributes.get_int(DIVIDED_BY)) is None:
            return frozen
        return replace(frozen, divisors=self.simulation.adjustments.factors[quantizer].values)

    def arrange(self, graph: ir.Graph) -> None:
        patterns.spread_grids(graph)
        patterns.block_rewrites(graph)
        patterns.block_moves_into_subgraphs(graph)
        patterns.dequantize_once(graph)
        patterns.keep_adds_out_of_norms(graph)

    def stored(self, frozen: FrozenLayer) -> StoredWeight:
        return StoredWeight(frozen, self.plan)

    def _quantized(self, build: Builder, quantizer: int, x: ir.Value | None) -> tuple[ir.Value, ir.Value, ir.Value]:
        """(integers, scale, zero point)."""
        grid, spec = self.grids[quantizer], self.plan.quantizers[quantizer].spec
        dtype = numpy.uint16 if spec.wide else numpy.uint8
        scale, zero = build.constant(grid[SCALE], name="scale"), build.constant(-grid[LOWEST], dtype, "zero")
        if spec.wide and spec.steps < numpy.iinfo(dtype).max:
            x = build("Min", x, build.constant(grid[HIGHEST] * grid[SCALE]))
        integers = build("QuantizeLinear", x, scale, zero)
        if spec.steps < 255:
            integers = build("Clip", integers, None, build.constant(spec.steps, dtype))
        return integers, scale, zero

    def activation(self, build: Builder, quantizer: int, x: ir.Value | None) -> ir.Value:
        return build("DequantizeLinear", *self._quantized(build, quantizer, x))

    def weight(self, build: Builder, frozen: FrozenLayer) -> ir.Value:
        axis, on_kernel = frozen.axis, False
        if frozen.layer.scheme == "float16":
            halves = to_float16(frozen.operands.weight).transpose(0, axis)
            weight = build("Cast", build.constant(halves, name=frozen.layer.weight), to=_FLOAT)
        elif on_kernel := (stored := self.stored(frozen)).on_int8_kernel:
            zero = torch.tensor(stored.zero, dtype=stored.dtype)
            weight = self._dequantized(build, stored.integers(build, axis), stored.scale, zero, axis)
        else:
            weight = stored.floats(build, axis)
        weight.meta[patterns.INT8] = on_kernel
        return weight

    def _dequantized(self, build: Builder, integers: ir.Value, scale: Tensor, zero: Tensor, axis: int) -> ir.Value:
        scale = scale if (scale != scale[0]).any() else scale[0]
        zeros = build.constant(zero.expand(scale.shape), name="zero")
        return build("DequantizeLinear", integers, build.constant(scale, name="scale"), zeros, axis=axis)

    def bias(self, build: Builder, frozen: FrozenLayer) -> ir.Value:
        bias, scale = frozen.operands.bias, frozen.operands.bias_scale
        assert bias is not None
        if scale is None:
            return build.constant(bias / frozen.divisors, name="bias")
        integers = build.constant(bias_integers(bias, scale), numpy.int32, "bias")
        return self._dequantized(build, integers, scale / frozen.divisors, torch.tensor(0, dtype=torch.int32), 0)

    def embedding(self, build: Builder, frozen: FrozenLayer, ids: ir.Value) -> ir.Value:
        """Looks rows up before converting them, so that the table stays small in memory too."""
        if frozen.layer.scheme == "float16":
            table = build.constant(to_float16(frozen.operands.weight), name=frozen.layer.weight)
            return build("Cast", build("Gather", table, ids), to=_FLOAT)
        stored = self.stored(frozen)
        if frozen.layer.weight in self.packed and (block := four_bits.block_of(frozen.layer)):
            return four_bits.rows(build, stored, block, ids)
        rows = build("Cast", build("Gather", stored.integers(build), ids), to=_FLOAT)
        return build("Mul", rows, build("Gather", build.constant(stored.scale[:, None], name="scale"), ids))

    def linear(self, build: Builder, frozen: FrozenLayer, x: ir.Value) -> ir.Value:
        if block := four_bits.block_of(frozen.layer):
            return self._biased(build, frozen, four_bits.product(build, self.stored(frozen), block, x))
        if frozen.layer.scheme == "dynamic" or (frozen.layer.scheme == "static" and frozen.layer.groups > 1):
            return self._biased(build, frozen, self.integer_product(build, frozen, x))
        if frozen.layer.scheme != "static" or (x.shape is not None and len(x.shape) == 2):
            return super().linear(build, frozen, x)
        # Only Gemm adds an int32 bias inside the int8 kernel, and it takes two dimensions.
        outputs, features = frozen.operands.weight.shape
        rows = build.activation(build("Reshape", x, build.indices([-1, features])), frozen.site.inputs[0].quantizer)
        product = self._gemm(build, frozen, rows, self.weight(build, frozen))
        return build("Reshape", product, self._shape_like(build, x, outputs))

    def _shape_like(self, build: Builder, x: ir.Value, last: int) -> ir.Value:
        """Layers share it where their sizes have the same names. At one token, each such node counts."""
        leading = None if x.shape is None or x.shape.has_unknown_dim() else tuple(map(str, x.shape[:-1]))
        if leading is None or (key := (id(build.graph), leading, last)) not in self.shapes:
            shape = build("Concat", build("Shape", x, end=-1), build.indices([last]), axis=0)
            return shape if leading is None else self.shapes.setdefault(key, shape)
        return self.shapes[key]

    def integer_product(self, build: Builder, frozen: FrozenLayer, x: ir.Value) -> ir.Value:
        """`x @ weight.T` as MatMulInteger, or in float if the input has more than 8 bits.

        Each call quantizes `x` anew, so that the runtime can fuse each product into a kernel of its own.
        """
        stored = self.stored(frozen)
        if not stored.on_int8_kernel:
            weight = _transposed(build, frozen, stored.floats(build))
            weight.meta[patterns.INT8] = False
            return build("MatMul", build.activation(x, frozen.site.inputs[0].quantizer), weight)
        peaks = None
        if frozen.layer.scheme == "dynamic":
            if (factors := frozen.operands.factors) is not None:
                x = build("Mul", x, build.constant(1 / factors.values, name="factors"))
            if factors is not None and factors.by_token:
                peaks = build("ReduceMax", build("Abs", x), build.indices([-1]))
                x = build("Div", x, peaks := build("Max", peaks, build.constant(torch.finfo().tiny, "f4")))
                input_scale, input_zero = build.constant(UNIT_SCALE, "f4"), build.constant(128, numpy.uint8)
                quantized = build("QuantizeLinear", x, input_scale, input_zero)
            else:
                quantized, input_scale, input_zero = build.node_outputs("DynamicQuantizeLinear", [x], 3)
        else:
            quantized, input_scale, input_zero = self._quantized(build, frozen.site.inputs[0].quantizer, x)
        weight = _transposed(build, frozen, stored.integers(build))
        weight_zero = build.constant(torch.tensor(stored.zero, dtype=stored.dtype), name="zero")
        sums = build("Cast", build("MatMulInteger", quantized, weight, input_zero, weight_zero), to=_FLOAT)
        scale = stored.scale if frozen.layer.groups == 1 else stored.scale.view(frozen.layer.groups, 1, -1)
        product = build("Mul", sums, build("Mul", input_scale, build.constant(scale, name="scale")))
        return product if peaks is None else build("Mul", product, peaks)
