"""Chooses what ExecuTorch gives to XNNPACK."""

from collections import defaultdict
from collections.abc import Iterator
from graphlib import TopologicalSorter
from typing import Any

from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS, SigmoidConfig
from executorch.backends.xnnpack.partition.config.xnnpack_config import ConfigPrecisionType
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch import fx
from torch.fx.passes.infra.partitioner import Partition

from qat.exporting.interface.loaded_model import UNDELEGATED, OpCounts, counted


class _Int8Sigmoid(SigmoidConfig):
    """XNNPACK has this kernel, which ExecuTorch does not ask for by itself."""

    def supported_precision_types(self) -> list[Any]:
        return [ConfigPrecisionType.FP32, ConfigPrecisionType.STATIC_QUANT]


def _name(node: fx.Node) -> str:
    parts = getattr(node.target, "__name__", "").split(".")
    return parts[min(1, len(parts) - 1)]


def _kernels(graph: fx.Graph, groups: dict[fx.Node, fx.Node]) -> Iterator[tuple[str, str]]:
    """`groups` has the first node of each delegated node's group, which is an op with its quantize ops."""
    converts = {node: "quantize" in _name(node) or "qparams" in _name(node) for node in graph.nodes}
    calls = [node for node in graph.nodes if node.op == "call_function" and _name(node) != "getitem"]
    computing = {groups[node] for node in calls if node in groups and not converts[node]}
    rounded = {groups[node] for node in calls if node in groups and converts[node]}
    for node in calls:
        if not converts[node]:
            yield "int8" if groups.get(node) in rounded else "float", _name(node)
        elif groups.get(node) not in computing:
            yield "conversions", _name(node)
        if node not in groups:
            yield UNDELEGATED, _name(node)


class Partitioner(XnnpackPartitioner):
    """Takes the ops that ExecuTorch's own partitioner takes, and notes in `kernels` how they run.

    That one merges them into parts in quadratic time, and fails on a cycle where branches have undelegated ops.
    Here a part is all that lies behind the same number of such ops.
    """

    kernels: OpCounts

    def __init__(self) -> None:
        super().__init__([_Int8Sigmoid if each is SigmoidConfig else each for each in ALL_PARTITIONER_CONFIGS])

    def generate_partitions(self, ep: Any) -> list[Partition]:
        groups = {node: group[0] for group in self.get_matched_nodes_from_configs(ep) for node in group}
        for node in ep.graph.nodes:
            if _name(node) == "getitem" and node.args[0] in groups:
                groups.setdefault(node, groups[node.args[0]])
        self.kernels = counted(_kernels(ep.graph, groups))
        sources: dict[fx.Node, set[fx.Node]] = defaultdict(set)
        for node in ep.graph.nodes:
            # Each part gets its own copy of a constant, so sharing one links nothing.
            inputs = {groups.get(each, each) for each in node.all_input_nodes if each.op != "placeholder"}
            sources[groups.get(node, node)] |= inputs - {groups.get(node)}
        depths: dict[fx.Node, int] = {}
        for unit in TopologicalSorter(sources).static_order():
            depths[unit] = max((depths[each] + (each not in groups) for each in sources[unit]), default=0)
        parts = defaultdict(list)
        for node in (node for node in ep.graph.nodes if node in groups):
            parts[depths[groups[node]]].append(node)
        return [Partition(id, nodes) for id, nodes in enumerate(parts.values())]
