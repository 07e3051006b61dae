"""When the ranges move: once per optimizer step, with no call from the user."""

import functools
import itertools
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from qat.engine.simulation import learned_ranges
from qat.engine.tracing.origins import version_of
from qat.support.distributed import many_ranks

if TYPE_CHECKING:
    from qat.engine.simulation.simulation import Simulation

# In order of creation, so that all ranks run their collectives in the same order.
_living: "weakref.WeakValueDictionary[int, Stepping]" = weakref.WeakValueDictionary()
_serial = itertools.count()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_optimizer_step)
    register_optimizer_step_post_hook(_after_optimizer_step)


def stepped_by(optimizer: torch.optim.Optimizer, candidates: "list[Stepping]") -> "list[Stepping]":
    stepped = {id(p) for group in optimizer.param_groups for p in group["params"]} if candidates else set()
    return [each for each in candidates if any(id(p) in stepped for p in each.simulation.root.parameters())]


def _before_optimizer_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    for stepping in stepped_by(optimizer, [s for s in _living.values() if s.simulation.range_steps is not None]):
        steps: Any = stepping.simulation.range_steps
        if not stepping.manual:
            learned_ranges.join(optimizer, steps)
        if not stepping.simulation.observes:
            steps.data.zero_()


def _after_optimizer_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    for stepping in stepped_by(optimizer, [s for s in _living.values() if not s.manual and s.simulation.observes]):
        stepping.has_optimizer = True
        stepping.commit()


class Stepping:
    def __init__(self, simulation: "Simulation") -> None:
        self.simulation = simulation
        #: Whether someone else, as the callback does, calls `commit`.
        self.manual = False
        self.has_optimizer = False
        self.collected = False
        self.weights_version = 0
        self._register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, manual=False, has_optimizer=False, collected=False)
        self._register()

    def _register(self) -> None:
        _watch_optimizers()
        _living[next(_serial)] = self

    def commit(self, *, widen: bool = False, restart: bool = False) -> None:
        self.collected = False
        steps, moves = self.simulation.range_steps, None
        if steps is not None:
            moves = learned_ranges.GAIN * steps.detach().float()
            steps.data.zero_()
        if self.simulation.index.observed:
            self.simulation.ranges.commit(widen=widen, restart=restart, moves=moves)

    def settle(self) -> None:
        """For loops with no optimizer: a step ends with each forward pass, unless gradients are piling up.

        With many ranks only an optimizer's step counts, since one rank alone may be evaluating.
        """
        in_backward = torch._C._current_graph_task_id() != -1
        if self.manual or self.has_optimizer or many_ranks() or in_backward:
            return
        weights = [p for p in self.simulation.root.parameters() if p.requires_grad]
        version = sum(version_of(p) for p in weights)
        accumulating = version == self.weights_version and any(p.grad is not None for p in weights)
        self.weights_version = version
        if self.collected and not accumulating:
            with torch.inference_mode(False):
                self.commit()
