"""A plan's lookups, as a forward pass needs them."""

import math
from typing import Any

from qat.engine.flow import Flow
from qat.engine.op import Op
from qat.engine.plan import Plan
from qat.engine.scope import scope_key
from qat.numerics.ranges import Observed


class PlanIndex:
    def __init__(self, plan: Plan) -> None:
        self.flow = Flow(plan.edges, plan.unrolled)
        self.active = {site.id: site for site in plan.sites if site.status not in ("float", "keeps_range")}
        #: A module that is called directly runs as its first traced call.
        self.entries = {scope_key(call.module, call.method): call.id for call in reversed(plan.calls)}
        wholes: dict[str, Any] = {call.module: call.whole for call in plan.calls if call.whole}
        self.wholes = {module: Op(name, role, operands=None) for module, (name, role) in wholes.items()}
        self.lenient = frozenset(plan.lenient)
        self.quantizer_modules = [quantizer.module for quantizer in plan.quantizers]

        #: What has a range, and under which name: the quantizers, then the weights that have an observer.
        self.observed: list[Observed] = []
        self.observed_names = [quantizer.name for quantizer in plan.quantizers]
        self.weight_entries: dict[int, int] = {}
        for quantizer in plan.quantizers:
            floor = -math.inf if quantizer.floor is None else quantizer.floor
            ceiling = math.inf if quantizer.ceiling is None else quantizer.ceiling
            self.observed.append(Observed(quantizer.spec, clamp=(floor, ceiling)))
        for site in plan.sites:
            if site.layer and site.layer.spec.observer != "current":
                self.weight_entries[site.id] = len(self.observed)
                self.observed.append(
                    Observed(site.layer.spec, site.layer.shape[0] if site.layer.spec.per_channel else 1)
                )
                self.observed_names.append(f"{site.name} weight")
