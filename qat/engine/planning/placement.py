"""Decides which ops run quantized, and which values get a range."""

from qat.config.qconfig import QConfig
from qat.engine.planning.fusion import Dataflow, Group
from qat.engine.tracing.graph import Node


def _fits_one_range(flow: Dataflow, node: Node) -> bool:
    return node.single_output and not node.is_transformed and not flow.graph.is_merged(node)


class Placement:
    """Chooses the ops that run in static int8, and keeps them in `static`.

    Ops with a weight follow the mapping. Any other op is int8 if a rule names it, or if it sits between int8 ops and
    the runtime has a kernel for it, so that quantizing it saves two conversions.
    """

    def __init__(self, flow: Dataflow) -> None:
        self.flow = flow
        self.static: set[Node] = set()
        self.optional: list[Group] = []
        for head, group in flow.groups.items():
            qconfig = self.qconfig(head)
            if qconfig is None or qconfig.scheme != "static" or head.kind == "lookup" or head.op is None:
                continue
            if head.role == "weighted" or head.recurrence:
                self.static.add(head)
            elif head in flow.masked or flow.keeps_range(head) or not _fits_one_range(flow, head):
                continue
            elif flow.choices[head.id].specific or head.op.operands is None:
                self.static.add(head)
            elif self._has_kernel(head):
                self.static.add(head)
                self.optional.append(group)
        self._consumers = {
            node: flow.consumers(node) for node in flow.graph.nodes.values() if self._computes_values(node)
        }
        self._drop_isolated()

    def _computes_values(self, node: Node) -> bool:
        return not self.flow.keeps_range(node) and not node.constant

    def _has_kernel(self, node: Node) -> bool:
        return node.name in self.flow.kernels.int8_ops or node.name in self.flow.kernels.gated

    def qconfig(self, node: Node) -> QConfig | None:
        return self.flow.choices[node.id].qconfig

    def _drop_isolated(self) -> None:
        """Moves the optional ops that are not between int8 ops back to float, until nothing changes."""
        remaining = self.optional
        while True:
            # Go through them in both directions, since an op that turns float can isolate either neighbour.
            for group in (*remaining, *reversed(remaining)):
                if group.head in self.static and not self._between_int8_ops(group):
                    self.static.remove(group.head)
            kept = [group for group in remaining if group.head in self.static]
            if len(kept) == len(remaining):
                return
            remaining = kept

    def _between_int8_ops(self, group: Group) -> bool:
        head = group.head
        if head.name in ("add", "mul") and len(head.inputs) < 2:
            return False
        origins = [origin for values in head.inputs for origin in self.flow.origins(values)]
        return self._wanted(group.tail) and all(self._quantized_anyway(origin) for origin in origins)

    def _wanted(self, node: Node) -> bool:
        """Whether an int8 op reads the node's value, and that may be rounded."""
        return node not in self.flow.unrounded and any(user in self.static for user in self._consumers[node])

    def _quantized_anyway(self, node: Node) -> bool:
        """Whether the node's value is quantized already: as an int8 op's output, or as a layer's input."""
        group = self.flow.group_ending.get(node)
        if group is not None and group.head in self.static and node not in self.flow.unrounded:
            return True
        return any(user in self.static and user.role == "weighted" for user in self._consumers.get(node, ()))

    def stands_alone(self, group: Group) -> bool:
        """Whether no int8 op writes the layer's input or reads its result."""
        writers = (self.flow.group_ending.get(origin) for origin in self.flow.origins(group.head.inputs[0]))
        return not self._wanted(group.tail) and not any(each and each.head in self.static for each in writers)

    def has_output_range(self, group: Group) -> bool:
        head = group.head
        if head not in self.static or head.recurrence:
            return False
        if group.tail in self.flow.unrounded:
            return head.role == "weighted" and self.flow.kernels.rounds_outputs
        may_give_floats = head.role == "weighted" and head.kind in self.flow.kernels.write_floats
        qconfig = self.qconfig(head)
        fixed = qconfig is not None and qconfig.activations.fixed_range is not None
        return self._wanted(group.tail) if may_give_floats and not fixed else True

    def why_float(self, node: Node) -> str:
        """The reason that `describe` gives for an op that stays in float."""
        if node.constant:
            return "computes a constant"
        if not node.in_eval:
            return "runs in training only"
        if self.qconfig(node) is None:
            return self.flow.choices[node.id].reason
        if node.is_transformed:
            return "runs under torch.func"
        if node.op is None:
            return "opaque" if node.name == "opaque" else "not in the op table"
        if node in self.flow.masked:
            return "an attention mask or masked scores"
        if node.op.role in ("weighted", "recurrent") and node.weight is None:
            return "has no weight matrix that a file could store"
        if self.flow.graph.is_merged(node):
            return "several branches run it, and no one range would fit"
        if node.role == "keeps_range" or self.flow.keeps_range(node):
            return "its input is float"
        return "its neighbours are float" if self._has_kernel(node) else "int8 only on request"
