"""Finds the convolutions that are faster in float, because the conversions around them cost more than int8 saves.

Each op is int8 or float. A convolution in float costs its multiplications, and a value that crosses from one side to
the other costs a conversion. The cheapest choice is a minimum cut of the graph.

Costs are counted for one position of a feature map. So the plan does not depend on the example's size, which may differ
between ranks and between runs.
"""

import math
from collections import Counter

from qat.engine.planning.fusion import Dataflow
from qat.engine.planning.placement import Placement
from qat.engine.tracing.graph import Node

#: A model stays in int8 unless that saves converting this many channels. With fewer, they hardly matter.
_FEWEST_SAVED = 1000
#: The two sides of the cut. An op is its id, and all ops that have no int8 kernel are `_FLOAT`.
_INT8, _FLOAT = -1, -2


def _converted_channels(flow: Dataflow, with_kernel: set[Node]) -> Counter[frozenset[int]]:
    """For each pair of neighbouring ops: the channels that are converted if one is int8 and the other float."""
    producers = {flow.groups[head].tail: head.id for head in with_kernel}
    written: dict[Node, int] = {}
    pairs: Counter[frozenset[int]] = Counter()
    for head, group in flow.groups.items():
        origins = [origin for values in head.inputs for origin in flow.origins(values)]
        if head.weight is not None:
            read, written[group.tail] = head.weight.shape[1] * head.weight.groups, head.weight.shape[0]
        else:
            read = written[group.tail] = max((written.get(origin, 0) for origin in origins), default=0)
        if head in with_kernel:
            for source in {producers.get(origin, _FLOAT) for origin in origins} - {head.id}:
                pairs[frozenset((source, head.id))] += read
            if not with_kernel.issuperset(flow.consumers(group.tail)):
                pairs[frozenset((head.id, _FLOAT))] += written[group.tail]
    return pairs


def slower_in_int8(placement: Placement) -> list[Node]:
    """It picks only among the convolutions whose scheme is `auto`."""
    flow, cost = placement.flow, placement.flow.kernels.conversion_cost
    weights = {n: math.prod(n.weight.shape) for n in placement.static if n.weight and n.kind == "convolution"}
    pairs = _converted_channels(flow, {*weights, *(group.head for group in placement.optional)})
    if not (cost and weights) or sum(channels for pair, channels in pairs.items() if _FLOAT in pair) < _FEWEST_SAVED:
        return []
    import networkx

    def cut(may_be_float: list[Node]) -> tuple[float, set[int]]:
        graph = networkx.Graph([(*pair, {"capacity": cost * channels}) for pair, channels in pairs.items()])
        graph.add_edges_from((_INT8, node.id) for node in weights)  # No cut goes through an edge without a capacity.
        graph.add_edges_from((_INT8, node.id, {"capacity": weights[node]}) for node in may_be_float)
        total, (_, in_float) = networkx.minimum_cut(graph, _INT8, _FLOAT)
        return total, in_float

    free = [node for node in weights if flow.choices[node.id].is_auto]
    cheapest, in_float = cut(free)
    return [node for node in free if node.id in in_float] if cut([])[0] - cheapest >= cost * _FEWEST_SAVED else []
