"""The model as a list of fused ops to compare, and the rules that leave each of them in float."""

import functools
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from qat.config.names import lineage
from qat.engine.planning.plan import Plan, Site
from qat.engine.simulation.handler import Handler, Wrapper
from qat.engine.simulation.simulation import Simulation
from qat.support.pytree import tensors_in


@dataclass
class FusedOp:
    """A quantized op (`head`) and the ops that are fused into it, of which `tail` is the last."""

    head: Site
    tail: Site
    #: The sites that hold its weights: itself, or a recurrent layer's matrices.
    layers: list[Site]

    @property
    def quantizers(self) -> list[int]:
        """The quantizers of its inputs, of its inner values if it is recurrent, and of its output."""
        inputs = (entry.quantizer for site in (self.head, *self.layers) for entry in site.inputs)
        inner = (quantizer for sweep in self.head.sweeps for _, quantizer in sweep.points)
        return list(
            dict.fromkeys([*inputs, *inner, *self.head.gate, *([] if self.tail.output is None else [self.tail.output])])
        )

    @property
    def weights(self) -> int:
        return sum(math.prod(site.layer.shape) for site in self.layers if site.layer)


def fused_ops_of(plan: Plan) -> list[FusedOp]:
    by_id = {site.id: site for site in plan.sites}
    inner = plan.recurrent_matrices()
    tails = {site.fused_into: site for site in plan.sites if site.fused_into is not None}
    ops = []
    for site in plan.sites:
        if site.status not in ("float", "keeps_range", "fused") and site.id not in inner:
            matrices = [by_id[matrix] for sweep in site.sweeps for matrix in sweep.matrices]
            ops.append(FusedOp(site, tails.get(site.id, site), [site] if site.layer else matrices))
    return ops


def float_rules(plan: Plan) -> dict[int, str | tuple[str, str, int]]:
    """For each site, the rule that leaves it in float.

    That is its module's name, or (module, op, index) where the name would cover other modules' layers too.
    """
    parents = {above for site in plan.sites if site.layer for above in list(lineage(site.module))[1:]}
    counts: Counter[tuple[str, str]] = Counter()
    rules: dict[int, str | tuple[str, str, int]] = {}
    for site in plan.sites:
        whole = site.module and site.module not in parents
        rules[site.id] = site.module if whole else (site.module, site.op, counts[site.module, site.op])
        counts[site.module, site.op] += 1
    return rules


class _Tap(Wrapper):
    def __init__(self, heads: dict[int, int], found: dict[int, Tensor], inner: Handler) -> None:
        super().__init__(inner)
        self.heads, self.found = heads, found

    def after_site(self, site: Site, result: Any) -> None:
        if site.id in self.heads and self.heads[site.id] not in self.found:
            self.found[self.heads[site.id]] = tensors_in(result)[0].clone()


@contextmanager
def tapping(simulation: Simulation, ops: list[FusedOp]) -> Iterator[dict[int, Tensor]]:
    """Yields a dict that gets the first result of each op, by its head's id, as the model runs."""
    heads = {op.tail.id: op.head.id for op in ops}
    found: dict[int, Tensor] = {}
    with simulation.wrapped_by(functools.partial(_Tap, heads, found)):
        yield found
