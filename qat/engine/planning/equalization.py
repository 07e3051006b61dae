"""Finds the quantizers that can be equalized, and which of them must share their factors to stay in int8.

The factors themselves are chosen in calibration; see `numerics.fitting.equalization`.
"""

from dataclasses import replace

from qat.engine.planning.fusion import Dataflow
from qat.engine.planning.plan import Quantizer, Site
from qat.engine.tracing.graph import Node, Value, reach

#: (the number of channels, their axis: 1 or -1)
Layout = tuple[int, int]


def _layout(node: Node, channels: int) -> Layout | None:
    if node.weighted is None or node.weight is None or node.weight.left or node.weight.moves_channels:
        return None
    if node.weighted.is_usual_convolution:
        return (channels, 1) if len(node.shape) == len(node.weight.shape) else None
    return (channels, 1 if len(node.shape) == 2 else -1) if node.kind == "product" else None


class _Finder:
    """A union-find over the quantizers. Each set shares its factors, and a `barred` quantizer can have none."""

    def __init__(self, flow: Dataflow, sites: dict[Node, Site], quantizers: list[Quantizer]) -> None:
        self.flow, self.sites = flow, sites
        self.layouts: dict[int, Layout | None] = {}
        self.leaders = list(range(len(quantizers)))
        self.barred = {i for i, q in enumerate(quantizers) if not q.spec.equalize or q.spec.fixed_range or q.floor}
        # With factors, the grid's ends do the clamping of a fused ReLU6, and a symmetric grid does not end at 0.
        self.barred |= {i for i, q in enumerate(quantizers) if q.spec.symmetric and q.ceiling is not None}
        #: The quantizers that an op other than a product touches.
        self.spatial: set[int] = set()
        for head, group in flow.groups.items():
            if head in sites and sites[head].status == "int8":
                self._visit(head, sites[group.tail].output if group.tail in sites else None)

    def leader(self, quantizer: int) -> int:
        while self.leaders[quantizer] != quantizer:
            self.leaders[quantizer] = self.leaders[self.leaders[quantizer]]
            quantizer = self.leaders[quantizer]
        return quantizer

    def _lay_out(self, quantizer: int, layout: Layout | None) -> None:
        """Records where the quantizer has its channels, and bars it if that is unknown or its ops disagree."""
        if layout is None or self.layouts.setdefault(quantizer, layout) != layout:
            self.barred.add(quantizer)

    def _arrives_in_channel(self, values: set[Value]) -> bool:
        """Whether the ops that only move these values leave them in their channels."""
        flow = self.flow
        moving = reach(flow.producers(values), lambda n: flow.producers(n.inputs[0]) if flow.keeps_range(n) else ())
        return all(
            node.op and node.op.keeps_channels and source.shape[:2] == node.shape[:2]
            for node in filter(flow.keeps_range, moving)
            for source in flow.producers(node.inputs[0])
        )

    def _visit(self, node: Node, output: int | None) -> None:
        """Applies one int8 op's constraints to the quantizers of its inputs and its output."""
        inputs = self.sites[node].inputs
        written = [] if output is None else [output]
        if node.kind != "product":
            self.spatial.update((*(entry.quantizer for entry in inputs), *written))
        self.barred.update(
            e.quantizer for e in inputs if not e.own and not self._arrives_in_channel(node.inputs[e.slot])
        )
        if node.weight is not None:
            # A reshape that keeps the first two sizes may still mix up the last axis.
            moved = any(self.flow.keeps_range(source) for source in self.flow.producers(node.inputs[inputs[0].slot]))
            if moved and not inputs[0].own and node.kind == "product" and len(node.shape) != 2:
                self.barred.add(inputs[0].quantizer)
            outputs, per_group = node.weight.shape[:2]
            self._lay_out(inputs[0].quantizer, _layout(node, per_group * node.weight.groups))
            if output is not None:
                self._lay_out(output, _layout(node, outputs))
            return
        carried = [entry.quantizer for entry in inputs]
        if node.name == "mul":  # Only as in squeeze-and-excite, where one operand is a gate.
            origins = [self.flow.origins(node.inputs[entry.slot]) for entry in inputs]
            gates = [all(origin.op is not None and origin.op.is_gate for origin in each) for each in origins]
            self.barred.update(
                quantizer for quantizer, gate in zip(carried, gates, strict=True) if gate or not any(gates)
            )
            carried = [quantizer for quantizer, gate in zip(carried, gates, strict=True) if not gate]
        sources = [source for entry in inputs for source in self.flow.producers(node.inputs[entry.slot])]
        alike = all(s.shape[1:2] == node.shape[1:2] and len(s.shape) > 2 for s in sources)
        alike &= len({len(source.shape) for source in sources}) == 1
        commutes = node.spatial or (node.op is not None and node.op.commutes_with_factors)
        commutes |= len(self.sites[node].gate) == 2  # `x * gate(x)`, where the gate reads `x` without factors.
        linear = commutes and alike and len(inputs) == len(node.inputs)
        linear &= node.name != "add" or len(inputs) == 2
        for quantizer in (*carried, *written):
            self._lay_out(quantizer, (node.shape[1], 1) if linear and carried else None)
            if linear and carried:
                self.leaders[self.leader(quantizer)] = self.leader(carried[0])


def with_factors(
    flow: Dataflow, sites: dict[Node, Site], quantizers: list[Quantizer], barred: set[int]
) -> tuple[tuple[Quantizer, ...], tuple[int, ...]]:
    """The quantizers with their `factors` set, and the number of channels of each group of them."""
    finder = _Finder(flow, sites, quantizers)
    barred = {finder.leader(quantizer) for quantizer in finder.barred | barred}
    groups: dict[int, tuple[int, int]] = {}
    result = list(quantizers)
    for quantizer, layout in finder.layouts.items():
        if layout is not None and layout[0] > 1 and (leader := finder.leader(quantizer)) not in barred:
            group, _ = groups.setdefault(leader, (len(groups), layout[0]))
            # A linear layer that was traced on two dimensions may later be given more.
            axis = layout[1] if quantizer in finder.spatial else -1
            result[quantizer] = replace(quantizers[quantizer], factors=(group, axis))
    return tuple(result), tuple(channels for _, channels in groups.values())
