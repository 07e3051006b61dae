"""Updates the ranges once per optimizer step, through optimizer hooks, so that the user has nothing to call."""

import functools
import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from qat.engine.simulation import learned_ranges
from qat.engine.simulation.state import QuantizationState
from qat.support.distributed import many_ranks
from qat.support.torch_private import in_backward, version_of

# In order of creation, so that all ranks run their collectives in the same order.
_living: "weakref.WeakValueDictionary[int, RangeUpdates]" = weakref.WeakValueDictionary()
_serial = itertools.count()


@functools.cache
def _watch_optimizers() -> None:
    """The hooks are on every optimizer, since the model's own may be built before or after `prepare`."""
    register_optimizer_step_pre_hook(lambda optimizer, *_: _tell_all(RangeUpdates.before_step, optimizer))
    register_optimizer_step_post_hook(lambda optimizer, *_: _tell_all(RangeUpdates.after_step, optimizer))


def _tell_all(method: Any, optimizer: Optimizer) -> None:
    for updates in list(_living.values()):
        method(updates, optimizer)


class RangeUpdates:
    """Decides when the extremes that a model's forward passes have collected are applied to its ranges."""

    def __init__(self, state: QuantizationState) -> None:
        self.state = state
        self._start()

    def __getstate__(self) -> dict[str, Any]:
        return {"state": self.state}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """A copy of the model starts afresh, since the original's optimizer or callback does not train it."""
        self.state = attributes["state"]
        self._start()

    def _start(self) -> None:
        self._manual = self._has_optimizer = False
        self._weights_version = 0
        self._optimizers = weakref.WeakKeyDictionary[Optimizer, tuple[int, bool]]()
        _watch_optimizers()
        _living[next(_serial)] = self

    def set_manual(self, manual: bool) -> None:
        """While it is manual, the ranges move only when someone calls `commit`, as the callback does."""
        self._manual = manual

    @contextmanager
    def manually(self) -> Iterator[None]:
        before, self._manual = self._manual, True
        try:
            yield
        finally:
            self._manual = before

    def commit(self, *, widen: bool = False, restart: bool = False) -> None:
        """Moves the ranges now. See `Ranges.commit` for the arguments."""
        updates, moves = self.state.range_steps, None
        if updates is not None:
            moves = learned_ranges.GAIN * updates.detach().float()
            updates.data.zero_()
        if self.state.index.observed:
            self.state.ranges.commit(widen=widen, restart=restart, moves=moves)

    def is_trained_by(self, optimizer: Optimizer) -> bool:
        """Every step of every optimizer asks, so the answer is kept until it gets more parameters."""
        count = sum(len(group["params"]) for group in optimizer.param_groups)
        if (known := self._optimizers.get(optimizer)) is None or known[0] != count:
            held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
            known = self._optimizers[optimizer] = count, any(id(p) in held for p in self.state.root.parameters())
        return known[1]

    def before_step(self, optimizer: Optimizer) -> None:
        updates, original = self.state.range_steps, self.state.original
        if not original.was_trained and self.is_trained_by(optimizer):
            original.before_step(self.state.root, self.state.quantizes)
        if updates is None or not self.is_trained_by(optimizer):
            return
        if not self._manual:
            learned_ranges.join(optimizer, updates)
        if not self.state.observes:
            updates.data.zero_()

    def after_step(self, optimizer: Optimizer) -> None:
        if not self._manual and self.state.observes and self.is_trained_by(optimizer):
            self._has_optimizer = True
            self.commit()

    def settle(self) -> None:
        """For loops with no optimizer: commits after each forward pass, unless gradients are being accumulated.

        With many ranks only an optimizer's step counts, since one rank alone may be evaluating.
        """
        if self._manual or self._has_optimizer or many_ranks() or in_backward():
            return
        weights = [p for p in self.state.root.parameters() if p.requires_grad]
        version = sum(version_of(p) for p in weights)
        accumulating = version == self._weights_version and any(p.grad is not None for p in weights)
        self._weights_version = version
        if self.state.ranges.has_collected and not accumulating:
            with torch.inference_mode(False):
                self.commit()
