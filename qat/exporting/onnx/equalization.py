"""Moves per-channel factors out of the graph and into the weights.

A quantizer with factors `e` rounds `x / e`. Each such division is pushed up through the ops that commute with it,
until it meets a layer, which absorbs it, or an earlier multiplication by `e`, which cancels it. Only next to a
float op does a Mul node stay.
"""

import onnx_ir as ir

from qat.engine.simulation.simulation import Simulation
from qat.exporting.capture.markers import DOMAIN
from qat.exporting.onnx import taps
from qat.exporting.onnx.builder import Builder, has_one_use, markers
from qat.numerics.activations import Factors

#: Names the quantizer whose factors a layer's marker is to divide its output channels by.
DIVIDED_BY = "divided_by"
_COMMUTING = {
    *("Relu", "LeakyRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "ReduceMean", "Resize", "Identity"),
    *("Reshape", "Flatten", "Squeeze", "Add", "Mul"),
}
_RESHAPING = ("Reshape", "Flatten", "Squeeze", "ReduceMean")


class _Absorber:
    def __init__(self, simulation: Simulation) -> None:
        self.plan, self.factors = simulation.plan, simulation.adjustments.factors
        self.outputs = {site.output for site in self.plan.sites}
        #: For a real value and a group of factors, the value divided by them.
        self.divided: dict[tuple[ir.Value, int], ir.Value] = {}

    def _group(self, quantizer: int) -> int:
        return (self.plan.quantizers[quantizer].factors or (0,))[0]

    def _times(self, build: Builder, x: ir.Value, like: ir.Value, factors: Factors, power: int) -> ir.Value:
        assert like.shape is not None
        shape = (-1, *[1] * (len(like.shape) - 1 - factors.axis % len(like.shape)))
        return _like(build("Mul", x, build.constant(factors.values.view(shape) ** power, name="factors")), like)

    def _divided_without_mul(self, x: ir.Value | None, quantizer: int, sole_reader: bool) -> ir.Value | None:
        """`x / e` with no new multiplication, if there is such a value.

        `sole_reader` says that nothing else reads `x`. Then the layer that makes `x` may divide its own outputs.
        """
        if x is None or (node := x.producer()) is None:
            return None
        if (key := (x, self._group(quantizer))) in self.divided:
            return self.divided[key]
        sole_reader = sole_reader and has_one_use(x)
        # The only Clip here is a fused ReLU6, for which the end of the quantizer's range stands in.
        if sole_reader and node.op_type == "Clip" and self.plan.quantizers[quantizer].ceiling is not None:
            return self._divided_without_mul(node.inputs[0], quantizer, sole_reader)
        if sole_reader and self._absorbs(node, quantizer):
            return x
        if node.op_type not in _COMMUTING or (node.op_type in _RESHAPING and not _keeps_channels(node)):
            return None
        inputs = list(node.inputs)
        if node.op_type in ("Add", "Mul"):
            known = [self.divided.get((each, key[1])) if each else None for each in inputs]
            if sum(each is not None for each in known) != (2 if node.op_type == "Add" else 1):
                return None
            inputs = [new or old for new, old in zip(known, inputs, strict=True)]
        elif (
            first := self._divided_without_mul(inputs[0], quantizer, sole_reader and node.op_type == "Relu")
        ) is not None:
            inputs[0] = first
        else:
            return None
        self.divided[key] = _like(Builder(node)(node.op_type, *inputs, **node.attributes), x)
        return self.divided[key]

    def _absorbs(self, node: ir.Node, quantizer: int) -> bool:
        """Only a layer's own output quantizer is known to have the layer's output channels as its channels."""
        if quantizer not in self.outputs:
            return False
        parts = [each.producer() for each in node.inputs[1:] if each] if node.op_type == "Conv" else [node]
        if not all(part and part.domain == DOMAIN and part.op_type in ("Linear", "Weight", "Bias") for part in parts):
            return False
        for part in parts:
            assert part is not None
            part.attributes[DIVIDED_BY] = ir.AttrInt64(DIVIDED_BY, quantizer)
        return True

    def rewrite(self, graph: ir.Graph) -> None:
        for node in markers(graph, "Activation"):
            quantizer, x, real = node.attributes["quantizer"].as_int(), node.inputs[0], node.outputs[0]
            if x is None or (factors := self.factors.get(quantizer)) is None:
                continue
            build = Builder(node)
            scaled = build.activation(
                self._divided_without_mul(x, quantizer, True) or self._times(build, x, real, factors, -1), quantizer
            )
            taps.move_rounded(real, scaled)
            # An `absorbed` marker feeds a layer whose weight holds `e`, so `x / e` is not multiplied back.
            if node.attributes.get_int("absorbed", 0):
                build.replace_anchor(scaled)
                continue
            restored = self._times(build, scaled, real, factors, 1)
            self.divided[restored, self._group(quantizer)] = scaled
            build.replace_anchor(restored)


def _like(value: ir.Value, other: ir.Value) -> ir.Value:
    value.shape, value.type = other.shape, other.type
    return value


def _keeps_channels(node: ir.Node) -> bool:
    before, after = node.inputs[0].shape if node.inputs[0] else None, node.outputs[0].shape
    return before is not None and after is not None and list(before)[:2] == list(after)[:2]


def absorb_factors(graph: ir.Graph, simulation: Simulation) -> None:
    _Absorber(simulation).rewrite(graph)
