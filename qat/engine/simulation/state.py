"""The numbers and switches of a prepared model. Forward passes read them, and only methods change them."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch.distributed as dist
from torch import nn

from qat.config.schedule import Phase
from qat.engine.intercept.scope import Scope
from qat.engine.planning.plan import Plan
from qat.engine.simulation import learned_ranges
from qat.engine.simulation.adjustments import Adjustments
from qat.engine.simulation.plan_index import PlanIndex
from qat.numerics.ranges import SKIPPED, Ranges
from qat.support.distributed import many_ranks
from qat.support.torch_private import own_parameters


class QuantizationState:
    """The plan, the ranges, what calibration found, and each module's phase.

    Args:
        root: The prepared module.
        plan: Its plan.
        scopes: The scopes of its modules and of their helper methods, by key.
    """

    def __init__(self, root: nn.Module, plan: Plan, scopes: dict[str, Scope]) -> None:
        self.root, self.plan, self.scopes = root, plan, scopes
        self.index = PlanIndex(plan)
        self.ranges = Ranges(self.index.observed)
        self.adjustments = Adjustments(plan)
        self._phases = {key: Phase() for key, scope in scopes.items() if scope.method == "forward"}
        self._syncs_batch_norm = False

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
    def observes(self) -> bool:
        return any(phase.observe for phase in self._phases.values())

    @functools.cached_property
    def quantized_modules(self) -> list[str]:
        return list(dict.fromkeys(site.module for site in self.index.active.values()))

    def has_new_layers(self) -> bool:
        """Whether a quantized layer has been replaced since `prepare`."""
        modules = dict(self.root.named_modules())
        return any(modules.get(s.module) is not self.scopes[s.module].module for s in self.plan.sites if s.layer)

    def unseen(self) -> list[str]:
        """The names of the quantizers that no data has reached."""
        seen = self.ranges.bounds(slice(self.ranges.activations))[2].tolist()
        return [quantizer.name for quantizer, known in zip(self.plan.quantizers, seen, strict=True) if not known]

    def skipped_updates(self) -> dict[str, int]:
        """For each range that has met an inf or a NaN, the number of updates that it left out."""
        counts = self.ranges.state[:, SKIPPED].cpu()
        most = (round(float(counts[self.ranges.rows(i)].max())) for i in range(len(self.index.observed)))
        return {name: count for name, count in zip(self.index.observed_names, most, strict=True) if count}
