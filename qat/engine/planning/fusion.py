"""Analyses the traced graph: which ops fuse, and where each value comes from and goes."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from qat.config.runtimes import Kernels
from qat.engine.planning.off_limits import post_processed
from qat.engine.planning.rules import Choice
from qat.engine.tracing.graph import Graph, Node, Value, reach

_MASKING = {"add", "sub", "rsub", "masked_fill", "where", "max", "maximum"}
_RESCALING = {"mul", "div", "truediv", "neg", "clamp", "cat"}
_ATTENTION = "scaled_dot_product_attention"


@dataclass(eq=False)
class Group:
    """An op with the batch norm and ReLU that fuse into it."""

    head: Node
    batch_norm: Node | None = None
    #: Scales and shifts by constants, which fold as a batch norm does.
    affine: list[Node] = field(default_factory=list)
    clamp: Node | None = None

    @property
    def folded(self) -> list[Node]:
        return [self.batch_norm] if self.batch_norm else self.affine

    @property
    def tail(self) -> Node:
        return self.clamp or (self.folded or [self.head])[-1]


class Dataflow:
    """The graph with its fused groups. The rest of the planner asks it where values come from and go."""

    def __init__(self, graph: Graph, choices: dict[int, Choice], kernels: Kernels) -> None:
        self.graph, self.choices, self.kernels = graph, choices, kernels
        self.fused: set[Node] = set()
        self.groups: dict[Node, Group] = {}
        for node in graph.nodes.values():
            heads = node.role in ("weighted", "own_range", "batch_norm", "clamp") or node.recurrence
            # A table of positions is looked up with constant ids, and the file holds all of it.
            is_table = node.kind == "lookup" and node.weight is not None
            if heads and node.in_eval and (is_table or not node.constant) and node not in self.fused:
                self.groups[node] = self._group(node)
        self.group_ending = {group.tail: group for group in self.groups.values()}
        self.masked = self._masked()
        outputs = [node for node in graph.nodes.values() if node.is_output]
        #: The nodes whose values the model returns, possibly reshaped or concatenated, or post-processes.
        self.unrounded = {*reach(outputs, self._copied_from), *post_processed(graph)}

    def _sole_user(self, node: Node) -> Node | None:
        """The node's only user, if nothing else sees the node's value and no rule keeps the two apart."""
        users = self.graph.users(node)
        if len(users) != 1 or node.is_output or node.is_read_unseen or users[0].call is None:
            return None
        return (
            None
            if self.choices[users[0].id].excludes or users[0] in self.groups or users[0] in self.fused
            else users[0]
        )

    def _only_user(self, node: Node, role: str) -> Node | None:
        user = self._sole_user(node)
        return user if user and user.role == role and user.inputs == [{(node.id, 0)}] else None

    def _affine_chain(self, layer: Node) -> list[Node]:
        assert layer.weighted is not None and layer.weight is not None
        axis, chain, node = layer.weighted.channels_at(len(layer.weight.shape)), [], layer
        while not node.kept and (user := self._sole_user(node)) and len(user.affine) == 1:
            (affine,) = user.affine
            only_from_layer = all(source is node or source.constant for source in self.graph.sources(user))
            if (
                affine is None
                or affine.axis not in (None, axis)
                or not only_from_layer
                or self.choices[user.id].specific
            ):
                break
            chain.append(node := user)
        # The last must be a site, since a forward pass has to find it.
        while chain and chain[-1].op is None:
            chain.pop()
        return chain

    def _group(self, head: Node) -> Group:
        group = Group(head)
        weight = head.weight
        if weight and head.kind != "lookup" and not (head.kept or weight.left or weight.moves_channels):
            follower = self._only_user(head, "batch_norm")
            group.affine = self._affine_chain(head) if self.choices[head.id].qconfig else []
            if follower and follower.batch_norm and head.weighted:
                # BN works on axis 1, which must be where the layer has its channels.
                channel_axis = follower.batch_norm.dimensions + head.weighted.channels_at(len(weight.shape))
                group.batch_norm = follower if channel_axis == 1 else None
        if head.role in ("weighted", "batch_norm") or head.name in self.kernels.fuse_relu:
            follower = self._only_user(group.tail, "clamp")
            if follower and follower.clamp and follower.clamp[0] <= 0 < follower.clamp[1]:
                group.clamp = follower
        self.fused.update(node for node in (*group.folded, group.clamp) if node)
        return group

    def keeps_range(self, node: Node) -> bool:
        """Whether the node's output stays on its input's grid, as after a reshape or an unfused ReLU."""
        if node.call is None or not node.inputs or self.choices[node.id].excludes:
            return False
        lone_relu = node.clamp == (0.0, float("inf")) and node in self.groups
        return node.role == "keeps_range" or (lone_relu and not self.choices[node.id].specific)

    def producers(self, values: Iterable[Value]) -> list[Node]:
        return [self.graph.nodes[node] for node, _ in sorted(values)]

    def _kept_from(self, node: Node) -> list[Node]:
        return self.producers(node.inputs[0]) if self.keeps_range(node) else []

    def _copied_from(self, node: Node) -> list[Node]:
        if node.name in ("cat", "stack"):
            return [self.graph.nodes[source] for source in node.sources]
        return self._kept_from(node)

    def origins(self, values: Iterable[Value]) -> list[Node]:
        """The ops that computed these values, looking through those that only move them."""
        return [n for n in reach(self.producers(values), self._kept_from) if not self.keeps_range(n)]

    def consumers(self, node: Node) -> list[Node]:
        """The ops that compute with the node's value, looking through those that only move it."""
        reached = reach(self.graph.users(node), lambda n: self.graph.users(n) if self.keeps_range(n) else ())
        return [user for user in reached if not self.keeps_range(user)]

    def useful_range(self, node: Node) -> tuple[float | None, float | None]:
        """The bounds beyond which every consumer's result is constant, such as -8 before SiLU. None means no bound."""
        ops = [user.op for user in self.consumers(node)]
        if not ops or node.kept or node in self.unrounded:
            return None, None
        lows: list[Any] = [op and op.flat_below for op in ops]
        highs: list[Any] = [op and op.flat_above for op in ops]
        low = None if None in lows else min(lows)
        high = None if None in highs else max(highs)
        return low, high

    def _masked(self) -> set[Node]:
        """The nodes that hold attention masks or masked scores, whose huge negative values would ruin a range.

        They are also found by their position in the graph, since the example may happen to mask nothing.
        """

        def elementwise(nodes: Iterable[int]) -> list[Node]:
            found = (self.graph.nodes[node] for node in nodes)
            return [n for n in found if n.name in _MASKING or n.name in _RESCALING or n.role == "keeps_range"]

        nodes = self.graph.nodes.values()
        masked = set(reach((n for n in nodes if n.masking), lambda n: elementwise(n.users)))
        for node in nodes:
            if node.name in ("softmax", "log_softmax", _ATTENTION):
                operands = {source for values in node.inputs for source, _ in values}
                sources = node.sources - operands if node.name == _ATTENTION else node.sources
                chain = reach(elementwise(sources), lambda n: elementwise(n.sources))
                if node.name == _ATTENTION or any(link.name in _MASKING for link in chain):
                    masked.update(chain)
        return masked
