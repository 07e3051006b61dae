"""The numbers and switches of a prepared model. Forward passes read them, and only methods change them."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from qat.config.names import covers
from qat.config.schedule import Phase
from qat.engine.intercept.scope import Scope
from qat.engine.planning.plan import Plan
from qat.engine.simulation import learned_ranges
from qat.engine.simulation.adjustments import Adjustments
from qat.engine.simulation.original import Original
from qat.engine.simulation.plan_index import PlanIndex
from qat.engine.simulation.samples import Samples
from qat.numerics.ranges import SKIPPED, Ranges
from qat.support.distributed import many_ranks
from qat.support.errors import UnknownSiteError
from qat.support.torch_private import compiled_inside, own_parameters, version_of

#: A range this many times too wide costs 2 of its 8 bits.
_MOST_UNLIKE = 4


class QuantizationState:
    """The plan, the ranges, what calibration found, and each module's phase.

    Args:
        root: The prepared module.
        plan: Its plan.
        scopes: The scopes of its modules and of their helper methods, by key.
    """

    def __init__(self, root: nn.Module, plan: Plan, scopes: dict[str, Scope]) -> None:
        self.root, self.scopes = root, scopes
        self._take(plan)
        self.original, self.samples = Original(), Samples()
        self._phases = {key: Phase() for key, scope in scopes.items() if scope.method == "forward"}
        self._syncs_batch_norm = False

    def _take(self, plan: Plan) -> None:
        self.plan, self.index = plan, PlanIndex(plan)
        self.ranges = Ranges(self.index.observed)
        self.adjustments = Adjustments(plan)
        self._alike_at: dict[str, int] = {}
        vars(self).pop("quantized_modules", None)

    @property
    def phases(self) -> Mapping[str, Phase]:
        """Each module's phase, by name. Every change makes a new mapping, so `is` tells whether it has changed."""
        return self._phases

    def load_phases(self, phases: Mapping[str, Phase]) -> None:
        """Sets these phases on this rank alone, with no collective."""
        self._phases = {**self._phases, **phases}

    def set_phases(self, phases: Mapping[str, Phase]) -> None:
        """Sets these phases. Freezing BN is a collective: all ranks take rank 0's statistics, as under DDP."""
        freezing = [name for name, phase in phases.items() if not self._phases[name].freeze_bn and phase.freeze_bn]
        self.load_phases(phases)
        self.share_statistics(freezing)

    @contextmanager
    def switched(self, **switches: bool) -> Iterator[None]:
        """Sets switches of every module's phase for the length of the block."""
        before = self._phases
        self._phases = {name: phase.updated(**switches) for name, phase in before.items()}
        try:
            yield
        finally:
            self._phases = before

    @property
    def syncs_batch_norm(self) -> bool:
        return self._syncs_batch_norm

    def sync_batch_norm(self, on: bool) -> None:
        """Makes every batch norm take its statistics over all ranks, as `nn.SyncBatchNorm` does."""
        self._syncs_batch_norm = on

    def share_statistics(self, names: Iterable[str]) -> None:
        """Gives all ranks rank 0's statistics, in the batch norms among the named modules."""
        if not many_ranks():
            return
        normalizing = {site.module for site in self.plan.sites if site.op == "batch_norm"}
        for name in (name for name in names if name in normalizing):
            for buffer in self.scopes[name].module.buffers(recurse=False):
                dist.broadcast(buffer, src=0)

    @property
    def range_steps(self) -> nn.Parameter | None:
        """The parameter that holds the next optimizer step of the learned ranges. None if no range is learned."""
        return own_parameters(self.root).get(learned_ranges.PARAMETER) if self.index.learned else None

    @property
    def nudges(self) -> Tensor:
        return self.adjustments.nudges

    @property
    def observes(self) -> bool:
        return any(phase.observe for phase in self._phases.values())

    @property
    def quantizes(self) -> bool:
        return any(phase.fake_quant for phase in self._phases.values())

    @functools.cached_property
    def quantized_modules(self) -> list[str]:
        return list(dict.fromkeys(site.module for site in self.index.active.values()))

    def has_new_layers(self) -> bool:
        """Whether a quantized layer has been replaced since `prepare`."""
        modules = dict(self.root.named_modules())
        return any(modules.get(s.module) is not self.scopes[s.module].module for s in self.plan.sites if s.layer)

    def require_same_layers(self) -> None:
        """Call this on meeting an op that the plan lacks, for which a new module is the likelier cause."""
        known = {id(scope.module) for scope in self.scopes.values()}
        for name, module in self.root.named_modules():
            is_hidden = isinstance(module, torch.jit.ScriptModule | ParametrizationList) or compiled_inside(module)
            is_prepared = any(covers(root, name) for root in self.plan.roots) and "parametrizations" not in name
            if id(module) not in known and is_prepared and not is_hidden:
                raise UnknownSiteError(
                    f"The module {name!r} was replaced or added after qat.prepare, so the plan does not fit. "
                    "Call qat.prepare again, and calibrate or train again."
                )

    def require_alike_calls(self, module: str) -> None:
        """A module that the model calls from several places runs alone with the ranges of the first.

        That is right only if the others are similar, as in a Siamese network.
        """
        version = version_of(self.ranges.state)
        if self._alike_at.get(module) == version:
            return
        inputs = [s.inputs[0].quantizer for s in self.plan.sites if s.layer and s.inputs and covers(module, s.module)]
        calls, scales = self.index.shared[module], self.ranges.grids()[1][inputs]
        if inputs and not len(inputs) % calls and scales.isfinite().all():
            by_call = scales.view(calls, -1)
            if (ratio := float((by_call.amax(0) / by_call.amin(0)).max())) > _MOST_UNLIKE:
                raise UnknownSiteError(
                    f"The model calls {module!r} from {calls} places, whose ranges differ {ratio:.0f}-fold, so it is "
                    "not known which of them this call of it alone needs. Call the model, or the part around it."
                )
        self._alike_at[module] = version

    def unseen(self) -> list[str]:
        """The names of the quantizers that no data has reached."""
        seen = self.ranges.bounds(slice(self.ranges.activations))[2].tolist()
        return [quantizer.name for quantizer, known in zip(self.plan.quantizers, seen, strict=True) if not known]

    def skipped_updates(self) -> dict[str, int]:
        """For each range that has met an inf or a NaN, the number of updates that it left out."""
        counts = self.ranges.state[:, SKIPPED].cpu()
        most = (round(float(counts[self.ranges.rows(i)].max())) for i in range(len(self.index.observed)))
        return {name: count for name, count in zip(self.index.observed_names, most, strict=True) if count}
