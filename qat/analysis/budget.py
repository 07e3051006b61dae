"""Finds few layers to leave in float, so that the loss in a metric stays within a budget."""

import bisect
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from qat.analysis.fused_ops import float_rules, fused_ops_of
from qat.engine.planning.plan import Plan

#: A module's name, or (module, op, index).
Rule = str | tuple[str, str, int]
#: After the search, this many of the chosen units get a second chance in int8, the largest first.
_SECOND_CHANCES = 12


@dataclass(frozen=True)
class Unit:
    """Layers that go to float together: one module's, and those that share their weights."""

    rules: tuple[Rule, ...]
    weights: int
    #: The names of its ops.
    ops: tuple[str, ...] = ()


def ranked_units(plan: Plan, ranking: Sequence[str]) -> list[Unit]:
    """Groups the named ops that share a rule or a weight into units, in the order of their first."""
    rules, by_name = float_rules(plan), {op.head.name: op for op in fused_ops_of(plan)}
    ops = [by_name[name] for name in ranking]
    names = {op.head.id: {site.layer.weight or site.name for site in op.layers if site.layer} for op in ops}
    units = []
    while ops:
        members, ops = ops[:1], ops[1:]
        for member in members:
            id = member.head.id
            linked = [s for s in ops if rules[s.head.id] == rules[id] or names[s.head.id] & names[id]]
            members += linked
            ops = [op for op in ops if op not in linked]
        sizes = {site.layer.weight: math.prod(site.layer.shape) for m in members for site in m.layers if site.layer}
        own_rules = tuple(dict.fromkeys(rules[m.head.id] for m in members))
        units.append(Unit(own_rules, sum(sizes.values()), tuple(m.head.name for m in members)))
    return units


def least_in_float(units: Sequence[Unit], meets: Callable[[tuple[Unit, ...]], bool]) -> tuple[Unit, ...]:
    """Picks the units to leave in float. `units` come most sensitive first.

    `meets` says whether the model is within the budget with the given units in float. It is slow, so the number of
    units is found by doubling and then bisecting.
    """
    meets = functools.cache(meets)
    count = 0
    while count < len(units) and not meets(tuple(units[:count])):
        count = min(max(2 * count, 1), len(units))
    count = bisect.bisect_left(range(count), True, count // 2, key=lambda n: meets(tuple(units[:n])))
    chosen = tuple(units[:count])
    for unit in sorted(chosen[:-1], key=lambda unit: -unit.weights)[:_SECOND_CHANCES]:
        without = tuple(other for other in chosen if other is not unit)
        if meets(without):
            chosen = without
    return chosen
