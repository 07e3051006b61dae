"""The model as a list of steps to compare, and as units that a mapping can leave in float."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

from torch import Tensor

from qat.config.names import lineage
from qat.engine.planning.plan import Plan, Site
from qat.engine.simulation.simulation import Simulation
from qat.support.pytree import tensors_in


@dataclass
class Step:
    """A quantized op with what is fused into it."""

    head: Site
    tail: Site
    #: The sites that hold its weights: itself, or a recurrent layer's matrices.
    layers: list[Site]

    @property
    def quantizers(self) -> list[int]:
        """Those that round what it reads, what it holds inside and what it gives."""
        inputs = (entry.quantizer for site in (self.head, *self.layers) for entry in site.inputs)
        inner = (quantizer for sweep in self.head.sweeps for _, quantizer in sweep.points)
        return list(dict.fromkeys([*inputs, *inner, *([] if self.tail.output is None else [self.tail.output])]))

    @property
    def weights(self) -> int:
        return sum(math.prod(site.layer.shape) for site in self.layers if site.layer)


def steps_of(plan: Plan) -> list[Step]:
    by_id = {site.id: site for site in plan.sites}
    inner = plan.recurrent_matrices()
    tails = {site.note.removeprefix("into "): site for site in plan.sites if site.status == "fused"}
    steps = []
    for site in plan.sites:
        if site.status not in ("float", "keeps_range", "fused") and site.id not in inner:
            matrices = [by_id[matrix] for sweep in site.sweeps for matrix in sweep.matrices]
            steps.append(Step(site, tails.get(site.name, site), [site] if site.layer else matrices))
    return steps


def float_rules(plan: Plan) -> dict[int, str | tuple[str, str, int]]:
    """For each site, what leaves it in float: its module's name, or (module, op, index) if that would take more."""
    parents = {above for site in plan.sites if site.layer for above in list(lineage(site.module))[1:]}
    counts: Counter[tuple[str, str]] = Counter()
    rules: dict[int, str | tuple[str, str, int]] = {}
    for site in plan.sites:
        whole = site.module and site.module not in parents
        rules[site.id] = site.module if whole else (site.module, site.op, counts[site.module, site.op])
        counts[site.module, site.op] += 1
    return rules


@contextmanager
def tapping(simulation: Simulation, steps: list[Step]) -> Iterator[dict[int, Tensor]]:
    """Yields the first result of each step, by its head's id, as the model runs."""
    heads, found = {step.tail.id: step.head.id for step in steps}, {}

    def keep(site: Site, result: Any) -> None:
        if site.id in heads and heads[site.id] not in found:
            found[heads[site.id]] = tensors_in(result)[0].clone()

    with mock.patch.object(simulation, "on_site", keep):
        yield found
