"""Finds out what `training_step` passes to the network, by running it on other batches without any effect."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from torch import Tensor

from qat.engine.intercept.scope import Scope
from qat.engine.simulation.simulation import Simulation
from qat.support.distributed import over_ranks
from qat.support.errors import first_line
from qat.support.examples import Example
from qat.support.overriding import overriding
from qat.support.preserve import leaving_no_mark
from qat.support.pytree import map_tensors

#: A call of the network or of a part of it: the scope's key, and the arguments.
Call = tuple[str, Example]
#: A loader may give None, and a step may skip the network.
TRIES_PER_BATCH = 4


def replay(simulation: Simulation, calls: list[Call]) -> list[Any]:
    """Makes one step's calls. An `Example((calls,), {})` stands for that step in calibration."""
    return [arguments(simulation.scopes[key]) for key, arguments in calls]


def largest_over_ranks(value: int, device: torch.device) -> int:
    holder = torch.tensor([float(value)], device=device)
    over_ranks([holder], dist.ReduceOp.MAX)
    return int(holder)


class _Enough(BaseException):
    """Ends a dry run. It is no Exception, so that the user's own handlers let it through."""


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class _Inert:
    """An optimizer or a scheduler whose steps change nothing."""

    zero_grad = staticmethod(_nothing)

    def __init__(self, real: Any) -> None:
        self.real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def step(self, closure: Any = None, *args: Any, **kwargs: Any) -> Any:
        return closure() if callable(closure) else None


def _inert(getter: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    found = getter(*args, **kwargs)
    return [_Inert(each) for each in found] if isinstance(found, list) else found and _Inert(found)


def _without_effects(module: LightningModule) -> Any:
    getters = {name: functools.partial(_inert, getattr(module, name)) for name in ("optimizers", "lr_schedulers")}
    actions = dict.fromkeys(("log", "log_dict", "print", "manual_backward", "clip_gradients"), _nothing)
    return overriding(module, **getters, **actions)


class DryRuns:
    """Runs a step with no gradients, logging or optimizers, and then puts the module back as it was.

    The first run goes to the step's end, to count its calls of the network. Later ones stop at the last call.

    Args:
        module: The LightningModule, in the modes that the step expects.
        simulation: That of its network.
        step: Runs the step on a batch and on its number, counted from 0.
    """

    def __init__(self, module: LightningModule, simulation: Simulation, step: Callable[[Any, int], Any]) -> None:
        self.module, self.simulation, self.step = module, simulation, step
        self.modes = [(each, each.training) for each in module.modules()]
        self.calls_per_step = 0
        #: How many of the runs have reached the network, and why the latest one that did not has ended.
        self.successes = 0
        self.failure = "it does not call the network"

    def _calls(self, batch: Any, number: int) -> list[Call]:
        calls: list[Call] = []

        def record(scope: Scope, arguments: Example, run: Callable[[], Any]) -> Any:
            calls.append((scope.key, map_tensors(Tensor.clone, arguments)))
            if len(calls) == self.calls_per_step:
                raise _Enough
            return run()

        with (
            leaving_no_mark(self.module),
            _without_effects(self.module),
            self.simulation.intercepting(record),
            self.simulation.switched(observe=False),
            torch.no_grad(),
        ):
            for each, training in self.modes:
                each.training = training
            try:
                self.step(map_tensors(Tensor.clone, batch), number)
            except _Enough:
                pass
            except Exception as error:  # Such as a backward pass. If the fault is real, the real step raises it.
                self.failure = first_line(error)
        torch.clear_autocast_cache()  # It would hand weights without gradients to the real step.
        return calls

    def examples(self, batches: Iterable[Any], count: int) -> Iterator[Example]:
        """The calls of up to `count` steps, for `replay`. All ranks run as many, since a step may have collectives."""
        device = self.simulation.ranges.state.device
        usable = (batch for batch in itertools.islice(batches, TRIES_PER_BATCH * count) if batch is not None)
        for number in itertools.count():
            batch = next(usable, None) if self.successes < count else None
            if largest_over_ranks(batch is None, device):
                return
            calls = self._calls(batch, number)
            if most_calls := largest_over_ranks(len(calls), device):
                self.calls_per_step = self.calls_per_step or most_calls
                self.successes += 1
                yield Example((calls,), {})
