"""Analyses the traced graph: which ops fuse, and where each value comes from and goes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from qat.config.runtimes import Kernels
from qat.engine.planning.rules import Choice
from qat.engine.tracing.graph import Graph, Node, Value

_MASKING = {"add", "sub", "rsub", "masked_fill", "where", "max", "maximum"}
_RESCALING = {"mul", "div", "truediv", "neg", "clamp", "cat"}
_ATTENTION = "scaled_dot_product_attention"


@dataclass(eq=False)
class Group:
    """An op with the batch norm and ReLU that fuse into it."""

    head: Node
    batch_norm: Node | None = None
    clamp: Node | None = None

    @property
    def tail(self) -> Node:
        return self.clamp or self.batch_norm or self.head


def _reach(start: Iterable[Node], onward: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """`start`, and every node that is reachable from it through `onward`, in breadth-first order."""
    found = list(dict.fromkeys(start))
    visited = set(found)
    for node in found:
        for other in onward(node):
            if other not in visited:
                visited.add(other)
                found.append(other)
    return found


class Dataflow:
    """The graph with its fused groups. The rest of the planner asks it where values come from and go."""

    def __init__(self, graph: Graph, choices: dict[int, Choice], kernels: Kernels) -> None:
        self.graph, self.choices, self.kernels = graph, choices, kernels
        self.fused: set[Node] = set()
        self.groups: dict[Node, Group] = {}
        for node in graph.nodes.values():
            heads = node.role in ("weighted", "own_range", "batch_norm", "clamp") or node.recurrence
            if heads and node.in_eval and not node.constant and node not in self.fused:
                self.groups[node] = self._group(node)
        self.group_ending = {group.tail: group for group in self.groups.values()}
        self.masked = self._masked()
        outputs = [node for node in graph.nodes.values() if node.is_output]
        #: The nodes whose values the model returns, possibly reshaped or concatenated.
        self.returned = set(_reach(outputs, self._copied_from))

    def _only_user(self, node: Node, role: str) -> Node | None:
        """The node's only user, if that has this role and can be fused into it."""
        users = self.graph.users(node)
        if len(users) != 1 or node.is_output or users[0].role != role or self.choices[users[0].id].excludes:
            return None
        return users[0] if users[0].inputs == [{(node.id, 0)}] and users[0] not in self.groups else None

    def _group(self, head: Node) -> Group:
        group = Group(head)
        if head.role == "weighted" and head.kind != "lookup" and not head.kept:
            follower = self._only_user(head, "batch_norm")
            if follower and follower.batch_norm and head.weighted and head.weight and not head.weight.left:
                # BN works on axis 1, which must be where the layer has its channels.
                channel_axis = follower.batch_norm.dimensions + head.weighted.channels_at(len(head.weight.shape))
                group.batch_norm = follower if channel_axis == 1 else None
        if head.role in ("weighted", "batch_norm") or head.name in self.kernels.fuse_relu:
            follower = self._only_user(group.tail, "clamp")
            if follower and follower.clamp and follower.clamp[0] <= 0 < follower.clamp[1]:
                group.clamp = follower
        self.fused.update(node for node in (group.batch_norm, group.clamp) if node)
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
        return [n for n in _reach(self.producers(values), self._kept_from) if not self.keeps_range(n)]

    def consumers(self, node: Node) -> list[Node]:
        """The ops that compute with the node's value, looking through those that only move it."""
        reached = _reach(self.graph.users(node), lambda n: self.graph.users(n) if self.keeps_range(n) else ())
        return [user for user in reached if not self.keeps_range(user)]

    def useful_range(self, node: Node) -> tuple[float | None, float | None]:
        """The bounds beyond which every consumer's result is constant, such as -8 before SiLU. None means no bound."""
        ops = [user.op for user in self.consumers(node)]
        if not ops or node.kept or node in self.returned:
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
        masked = set(_reach((n for n in nodes if n.masking), lambda n: elementwise(n.users)))
        for node in nodes:
            if node.name in ("softmax", "log_softmax", _ATTENTION):
                operands = {source for values in node.inputs for source, _ in values}
                sources = node.sources - operands if node.name == _ATTENTION else node.sources
                chain = _reach(elementwise(sources), lambda n: elementwise(n.sources))
                if node.name == _ATTENTION or any(link.name in _MASKING for link in chain):
                    masked.update(chain)
        return masked
