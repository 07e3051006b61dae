"""Lookup tables for a plan."""

import math
from collections import Counter
from typing import Any

from qat.engine.intercept.scope import scope_key
from qat.engine.intercept.site_lookup import Flow, module_label
from qat.engine.ops.op import Op
from qat.engine.planning.plan import Plan
from qat.numerics.ranges import Observed


def _bounds(low: float | None, high: float | None) -> tuple[float, float]:
    return -math.inf if low is None else low, math.inf if high is None else high


class PlanIndex:
    """The plan, rearranged once into the dicts and lists that a forward pass reads at every op."""

    def __init__(self, plan: Plan) -> None:
        self.flow = Flow(plan.edges, plan.unrolled)
        #: The edges into the calls of modules, with the scope's key in place of the label.
        self.calls: dict[tuple[int | None, bool, str], int] = {
            (state, training, label[1:]): id
            for state, training, label, id in plan.edges
            if label == module_label(label[1:])
        }
        #: The sites that a handler has work at, by id.
        self.active = {site.id: site for site in plan.sites if site.status not in ("float", "keeps_range")}
        #: A module that is called directly runs as its first traced call.
        self.entries = {scope_key(call.module, call.method): call.id for call in reversed(plan.calls)}
        counts = Counter(call.module for call in plan.calls if call.method == "forward")
        #: For each module that is called from several places: how many.
        self.shared = {module: count for module, count in counts.items() if count > 1}
        wholes: dict[str, Any] = {call.module: call.whole for call in plan.calls if call.whole}
        self.wholes = {module: Op(name, role, operands=None) for module, (name, role) in wholes.items()}
        self.lenient, self.traced_in_eval = frozenset(plan.lenient), frozenset(plan.traced_in_eval)
        #: The states of `flow` from which their call can still get to a quantized site.
        self.before_quantized = self.flow.leading_to(self.active)
        self.quantizer_modules = [quantizer.module for quantizer in plan.quantizers]

        #: Everything that has a range, and its name: the quantizers, then the weights that have an observer.
        self.observed: list[Observed] = []
        self.observed_names = [quantizer.name for quantizer in plan.quantizers]
        #: By site id: the index of its weight in `observed`.
        self.weight_entries: dict[int, int] = {}
        for quantizer in plan.quantizers:
            clamp, useful = _bounds(quantizer.floor, quantizer.ceiling), _bounds(*quantizer.useful)
            self.observed.append(Observed(quantizer.spec, clamp=clamp, useful=useful))
        for site in plan.sites:
            if site.layer and site.layer.spec.observer != "current":
                self.weight_entries[site.id] = len(self.observed)
                rows = site.layer.shape[0] if site.layer.spec.per_channel else site.layer.blocks
                self.observed.append(Observed(site.layer.spec, rows))
                self.observed_names.append(f"{site.name} weight")
        self.learned = {index for index, entry in enumerate(self.observed) if entry.spec.observer == "learned"}
