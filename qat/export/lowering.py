"""Replaces the marker nodes: with quantize and dequantize nodes, or with plain float ops for the baseline."""

import numpy
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes

from qat.config.targets import target_named
from qat.engine.simulation import Simulation
from qat.export import patterns
from qat.export.builder import Builder, markers
from qat.export.capture import Captured
from qat.export.emit import DOMAIN, FrozenLayer
from qat.export.quiet import quietly
from qat.numerics.grid import HIGHEST, LOWEST, SCALE, to_integers
from qat.numerics.weights import bias_integers, per_row, to_float16

_FLOAT = ir.DataType.FLOAT


class FloatLowering:
    """The same graph with its float weights, BN folded: what int8 has to beat."""

    def __init__(self, captured: Captured) -> None:
        self.model, self.layers = captured.model.clone(), captured.layers

    def lower(self) -> ir.Model:
        graph = self.model.graph
        patterns.pool_globally(graph)
        for node in markers(graph, "Linear", "Embedding", "Weight", "Bias"):
            key = node.attributes["site"].as_int(), node.attributes["execution"].as_int()
            build = Builder(node)
            build.replace_anchor(getattr(self, node.op_type.lower())(build, self.layers[key], *node.inputs))
        self.arrange(graph)
        for node in markers(graph, "Activation"):
            build = Builder(node)
            build.replace_anchor(self.activation(build, node.attributes["quantizer"].as_int(), *node.inputs))
        graph.opset_imports.pop(DOMAIN, None)
        # The exporter's metadata holds source paths of the machine that trained.
        passes.ClearMetadataAndDocStringPass()(self.model)
        passes.RemoveUnusedNodesPass()(self.model)
        with quietly():
            passes.DeduplicateHashedInitializersPass()(self.model)
        return self.model

    def arrange(self, graph: ir.Graph) -> None:
        """A float graph is fine as it is."""

    def activation(self, build: Builder, quantizer: int, x: ir.Value | None) -> ir.Value:
        assert x is not None
        return x

    def weight(self, build: Builder, frozen: FrozenLayer) -> ir.Value:
        weight = frozen.operands.weight
        return build.constant(weight.transpose(0, 1) if frozen.swapped else weight)

    def bias(self, build: Builder, frozen: FrozenLayer) -> ir.Value:
        return build.constant(frozen.operands.bias, name="bias")

    def embedding(self, build: Builder, frozen: FrozenLayer, ids: ir.Value) -> ir.Value:
        return build("Gather", self.weight(build, frozen), ids)

    def linear(self, build: Builder, frozen: FrozenLayer, x: ir.Value) -> ir.Value:
        weight = self.weight(build, frozen)
        if x.shape is not None and len(x.shape) == 2:
            return self._gemm(build, frozen, x, weight)
        transposed = build("Transpose", weight, perm=[1, 0])
        transposed.meta[patterns.INT8] = False
        return self._biased(build, frozen, build("MatMul", x, transposed))

    def _gemm(self, build: Builder, frozen: FrozenLayer, x: ir.Value, weight: ir.Value) -> ir.Value:
        bias = () if frozen.operands.bias is None else (self.bias(build, frozen),)
        return build("Gemm", x, weight, *bias, transB=1)

    def _biased(self, build: Builder, frozen: FrozenLayer, product: ir.Value) -> ir.Value:
        return product if frozen.operands.bias is None else build("Add", product, self.bias(build, frozen))


class Int8Lowering(FloatLowering):
    def __init__(self, captured: Captured, simulation: Simulation) -> None:
        super().__init__(captured)
        self.plan, self.grids = simulation.plan, simulation.ranges.grids()[0]

    def arrange(self, graph: ir.Graph) -> None:
        patterns.spread_grids(graph)
        patterns.shield(graph)

    def activation(self, build: Builder, quantizer: int, x: ir.Value | None) -> ir.Value:
        grid = self.grids[quantizer]
        parameters = (build.constant(grid[SCALE], name="scale"), build.constant(-grid[LOWEST], numpy.uint8, "zero"))
        integers = build("QuantizeLinear", x, *parameters)
        if (steps := int(grid[HIGHEST] - grid[LOWEST])) < 255:
            integers = build("Clip", integers, None, build.constant(steps, numpy.uint8))
        return build("DequantizeLinear", integers, *parameters)

    def _integers(self, frozen: FrozenLayer) -> tuple[torch.Tensor, torch.Tensor, int]:
        """(integers with output channels first, their scales, their zero point)."""
        weight, _, scale, _ = frozen.operands
        assert scale is not None
        lowest, highest = frozen.layer.spec.integer_range
        integers = to_integers(weight.detach().float(), per_row(scale, weight), lowest, highest)
        inputs = frozen.site.inputs
        steps = self.plan.quantizers[inputs[0].quantizer].spec.steps if inputs else 255
        multiplies = frozen.layer.scheme in ("static", "dynamic")
        if multiplies and target_named(self.plan.target).overflows(steps, max(-lowest, highest)):
            return (integers + 128).to(torch.uint8), scale, 128  # uint8 x uint8 kernels never saturate.
        return integers.to(torch.int8), scale, 0

    def weight(self, build: Builder, frozen: FrozenLayer) -> ir.Value:
        axis, name = int(frozen.swapped), frozen.layer.weight
        if frozen.layer.scheme == "float16":
            halves = to_float16(frozen.operands.weight).transpose(0, axis)
            weight = build("Cast", build.constant(halves, name=name), to=_FLOAT)
        elif frozen.layer.scheme == "weight_only":
            # A runtime folds these two once, where it would run a dequantize node on every call.
            integers, scale, _ = self._integers(frozen)
            floats = build("Cast", build.constant(integers.transpose(0, axis), name=name), to=_FLOAT)
            weight = build("Mul", floats, build.constant(per_row(scale, integers).transpose(0, axis)))
        else:
            integers, scale, zero = self._integers(frozen)
            stored = build.constant(integers.transpose(0, axis), name=name)
            weight = self._dequantized(build, frozen, stored, scale, zero, axis)
        weight.meta[patterns.INT8] = frozen.layer.scheme == "static"
        return weight

    def _dequantized(
        self, build: Builder, frozen: FrozenLayer, stored: ir.Value, scale: torch.Tensor, zero: int, axis: int
    ) -> ir.Value:
        assert stored.dtype is not None
        scale = scale if frozen.layer.spec.per_channel and len(scale) > 1 else scale[0]
        zeros = build.constant(numpy.full(scale.shape, zero), stored.dtype.numpy(), "zero")
        return build("DequantizeLinear", stored, build.constant(scale, name="scale"), zeros, axis=axis)

    def bias(self, build: Builder, frozen: FrozenLayer) -> ir.Value:
        _, bias, _, scale = frozen.operands
        if bias is None or scale is None:
            return super().bias(build, frozen)
        stored = build.constant(bias_integers(bias, scale), numpy.int32, "bias")
        return self._dequantized(build, frozen, stored, scale, 0, 0)

    def embedding(self, build: Builder, frozen: FrozenLayer, ids: ir.Value) -> ir.Value:
        """Looks rows up before converting them, so that the table stays small in memory too."""
        if frozen.layer.scheme == "float16":
            table = build.constant(to_float16(frozen.operands.weight), name=frozen.layer.weight)
            return build("Cast", build("Gather", table, ids), to=_FLOAT)
        integers, scale, _ = self._integers(frozen)
        rows = build("Cast", build("Gather", build.constant(integers, name=frozen.layer.weight), ids), to=_FLOAT)
        return build("Mul", rows, build("Gather", build.constant(scale[:, None], name="scale"), ids))

    def linear(self, build: Builder, frozen: FrozenLayer, x: ir.Value) -> ir.Value:
        if frozen.layer.scheme == "dynamic":
            return self._dynamic_linear(build, frozen, x)
        if frozen.layer.scheme != "static" or (x.shape is not None and len(x.shape) == 2):
            return super().linear(build, frozen, x)
        # Only Gemm adds an int32 bias inside the int8 kernel, and it takes two dimensions.
        outputs, features = frozen.operands.weight.shape
        rows = build("Reshape", x, build.constant([-1, features], numpy.int64))
        rows = build.activation(rows, frozen.site.inputs[0].quantizer)
        product = self._gemm(build, frozen, rows, self.weight(build, frozen))
        shape = build("Concat", build("Shape", x, end=-1), build.constant([outputs], numpy.int64), axis=0)
        return build("Reshape", product, shape)

    def _dynamic_linear(self, build: Builder, frozen: FrozenLayer, x: ir.Value) -> ir.Value:
        """Each consumer gets its own chain from the float input, so that each fuses into an int8 kernel."""
        integers, scale, zero = self._integers(frozen)
        quantized, input_scale, input_zero = build.many("DynamicQuantizeLinear", [x], 3)
        weight = build("Transpose", build.constant(integers, name=frozen.layer.weight), perm=[1, 0])
        weight_zero = build.constant(zero, integers.numpy().dtype, "zero")
        sums = build("Cast", build("MatMulInteger", quantized, weight, input_zero, weight_zero), to=_FLOAT)
        scales = build("Mul", input_scale, build.constant(scale, name="scale"))
        return self._biased(build, frozen, build("Mul", sums, scales))
