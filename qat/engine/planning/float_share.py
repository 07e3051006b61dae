"""How much of a model a plan leaves in float."""

import math

from qat.config.runtimes import Kernels
from qat.engine.planning.plan import FloatShare, Plan
from qat.engine.tracing.graph import Graph


def float_share(graph: Graph, plan: Plan, kernels: Kernels) -> FloatShare:
    statuses, in_float = {site.id: site.status for site in plan.sites}, plan.on_float_kernels(kernels)
    stored: dict[tuple[str, int], int] = {}
    filters: dict[tuple[str, int], int] = {}
    in_int8 = 0
    for node in (node for node in graph.nodes.values() if node.in_eval):
        weights = (
            [node.weight]
            if node.weight
            else [w for s in (node.recurrence.sweeps if node.recurrence else ()) for w in s]
        )
        status = statuses.get(node.id, "float")
        for weight in weights:
            key, size = (weight.name or str(node.id), weight.offset), math.prod(weight.shape)
            if status in ("int8", "dynamic", "weight_only"):
                stored[key] = max(size, stored.get(key, 0))
            if not weight.is_learned:
                filters[key] = size
        if status in ("int8", "dynamic") and node.id not in in_float and (weights or node.kind == "product"):
            in_int8 += node.multiplications
    all_weights = sum(graph.parameter_sizes.values()) + sum(filters.values())
    arithmetic = sum(node.multiplications for node in graph.nodes.values())
    return FloatShare(_rest(sum(stored.values()), all_weights), _rest(in_int8, arithmetic))


def _rest(part: int, whole: int) -> float:
    return round(max(1 - part / whole, 0.0), 6) if whole else 0.0
