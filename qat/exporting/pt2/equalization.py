"""Moves per-channel factors out of a marked graph and into the weights.

A quantizer with factors `e` rounds `x / e`. The layer in front of it absorbs that division, and the value stays divided
through the ops that commute with it. Only an op that needs the real value gets a multiplication by `e`.
"""

import re
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from qat.engine.simulation.simulation import Simulation
from qat.exporting.capture.markers import read_marker
from qat.exporting.pt2.marked import constant, op_name, quantizer_of, readers, source

_ELEMENTWISE = {"relu", "leaky_relu", "clone", "alias", "contiguous", "dropout"}
_RESHAPING = {"view", "_unsafe_view", "reshape", "flatten", "squeeze"}
_SPATIAL = re.compile(r"(?:max_pool|avg_pool|adaptive_avg_pool|upsample_nearest)(\d)d")
#: A layer's site, and how often that had run before.
Execution = tuple[int, int]


class _Absorber:
    def __init__(self, module: fx.GraphModule, simulation: Simulation) -> None:
        self.module, self.plan, self.factors = module, simulation.plan, simulation.adjustments.factors
        self.outputs = {site.output for site in self.plan.sites}
        #: The nodes whose values are divided, each with a quantizer that has those factors.
        self.divided: dict[fx.Node, int] = {}
        self.restored: dict[fx.Node, fx.Node] = {}
        self.divisors: dict[Execution, Tensor] = {}

    def _layout(self, node: Any) -> tuple[int, int] | None:
        return self.plan.quantizers[self.divided[node]].factors if node in self.divided else None

    def _times(self, x: fx.Node, quantizer: int, power: int) -> fx.Node:
        factors, like = self.factors[quantizer], x.meta["val"]
        shape = [-1 if axis == factors.axis % like.dim() else 1 for axis in range(like.dim())]
        with self.module.graph.inserting_before(x.next):
            values = constant(self.module, factors.values.view(shape) ** power)
            product = self.module.graph.call_function(torch.ops.aten.mul.Tensor, (x, values))
        product.meta["val"] = like
        return product

    def _real(self, x: fx.Node) -> fx.Node:
        if x in self.divided and x not in self.restored:
            self.restored[x] = self._times(x, self.divided[x], 1)
        return self.restored.get(x, x)

    def _absorbed(self, x: fx.Node, quantizer: int) -> fx.Node | None:
        """`x / e`, if the layer that computes `x` can divide its own outputs."""
        if len(readers(x)) != 1 or quantizer not in self.outputs:
            return None
        if op_name(x) in ("hardtanh", "relu6") and self.plan.quantizers[quantizer].ceiling is not None:
            return self._absorbed(source(x), quantizer)  # The end of the quantizer's range stands in for the ReLU6.
        if op_name(x) in ("relu", "clone"):  # A ReLU that works in place reads a copy.
            return self._absorbed(source(x), quantizer) and x
        marked: Any = x.args[1] if op_name(x) in ("conv1d", "conv2d", "conv3d") else x
        if op_name(marked) != ("Linear" if marked is x else "Weight") or not (marker := read_marker(marked)):
            return None
        self.divisors[marker[1]["site"], marker[1]["execution"]] = self.factors[quantizer].values
        return x

    def _divide_input(self, node: fx.Node, quantizer: int) -> None:
        x = source(node)
        if op_name(x) in ("hardtanh", "relu6") and source(x) in self.restored.values():
            x = source(source(x)) if self.plan.quantizers[quantizer].ceiling is not None else x
        if self._layout(x) != self.plan.quantizers[quantizer].factors:
            x = self._absorbed(x, quantizer) or self._times(self._real(x), quantizer, -1)
        node.replace_input_with(source(node), x)

    def _commutes(self, node: fx.Node, x: fx.Node) -> bool:
        """Whether the op of `x / e` is its result divided by `e`."""
        name, before, after = op_name(node), x.meta["val"], node.meta.get("val")
        if not isinstance(after, Tensor) or name in _ELEMENTWISE:
            return name in _ELEMENTWISE
        axis = self.factors[self.divided[x]].axis
        if name in ("add", "mul"):
            alike = name == "mul" or all(self._layout(each) == self._layout(x) for each in node.args[:2])
            ranks = {each.meta["val"].dim() for each in node.all_input_nodes if each in self.divided}
            return alike and ranks == {after.dim()}
        sizes = zip(before.shape[:2], after.shape[:2], strict=False)
        if axis != 1 or after.dim() < 2 or not all(statically_known_true(a == b) for a, b in sizes):
            return False
        if name == "mean" and len(node.args) > 1 and node.args[1]:
            return all(each % before.dim() > 1 for each in node.args[1])  # type: ignore[union-attr, operator]
        return before.dim() == int(spatial[1]) + 2 if (spatial := _SPATIAL.fullmatch(name)) else name in _RESHAPING

    def visit(self, node: fx.Node) -> None:
        kind, attributes = read_marker(node) or ("", {})
        if (quantizer := quantizer_of(node)) in self.factors:
            assert quantizer is not None
            self._divide_input(node, quantizer)
            # An `absorbed` marker feeds a layer whose weight holds `e`, so `x / e` is not multiplied back.
            if not attributes.get("absorbed"):
                self.divided[node] = quantizer
            return
        inputs = [each for each in node.all_input_nodes if each in self.divided]
        if not inputs or (kind == "Tap" and attributes["rounded"]) or op_name(node).startswith("sym_"):
            return
        if kind or inputs[0] not in node.args or not self._commutes(node, inputs[0]):
            for x in inputs:
                node.replace_input_with(x, self._real(x))
            return
        self.divided[node] = self.divided[inputs[0]]
        if op_name(node) == "mul" and all(each in self.divided for each in node.args):
            node.update_arg(1, self._real(node.args[1]))  # type: ignore[arg-type]


def absorb_factors(module: fx.GraphModule, simulation: Simulation) -> dict[Execution, Tensor]:
    """Edits the graph, so that its markers round divided values. Returns what layers must divide their outputs by."""
    absorber = _Absorber(module, simulation)
    for node in list(module.graph.nodes):
        absorber.visit(node)
    module.graph.eliminate_dead_code()
    return absorber.divisors
