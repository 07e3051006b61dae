"""Finds out what `training_step` passes to the network, by running it on other batches without any effect."""

import copy
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from qat.callbacks.data.side_effects import keeping_iterators, users_callbacks, without_effects
from qat.callbacks.internals import trainer as internals
from qat.engine.intercept.scope import Scope
from qat.engine.simulation.simulation import Simulation
from qat.support.distributed import many_ranks, over_ranks
from qat.support.errors import first_line
from qat.support.examples import Example
from qat.support.preserve import leaving_no_mark
from qat.support.pytree import map_tensors, tensors_in

#: A call of the network or of a part of it: the scope's key, and the arguments.
Call = tuple[str, Example]
#: Spare batches are needed, because a loader may give None and `training_step` may skip the network.
_TRIES_PER_BATCH = 4


def replay(simulation: Simulation, calls: list[Call]) -> list[Any]:
    """Repeats the network calls of one `training_step`. Calibration gets them as `Example((calls,), {})`."""
    return [arguments(simulation.scopes[key]) for key, arguments in calls]


def largest_over_ranks(value: int, device: torch.device) -> int:
    holder = torch.tensor([float(value)], device=device)
    over_ranks([holder], dist.ReduceOp.MAX)
    return int(holder)


class _Enough(BaseException):
    """Ends a dry run. It is a BaseException, so that the user's `except Exception` does not catch it."""


def copy_of(batch: Any) -> Any:
    """A deep copy, because `training_step` and hooks may change a batch of any class in place."""
    return copy.deepcopy(batch, {id(tensor): tensor.detach().clone() for tensor in tensors_in(batch)})


def run_like_lightning(trainer: Trainer, step: Callable[..., Any], batch: Any, index: int) -> None:
    """Runs Lightning's batch hooks on a loader's batch, and then `step`, which is the `training_step`."""
    module, batch = trainer.lightning_module, internals.batch_for_step(trainer, batch)
    for callback in users_callbacks(trainer):
        callback.on_train_batch_start(trainer, module, batch, index)
    if module.on_train_batch_start(batch, index) != -1:
        run_step(trainer, step, batch, index)


def run_step(trainer: Trainer, step: Callable[..., Any], batch: Any, index: int) -> None:
    takes_index = len(inspect.signature(step).parameters) > 1
    with trainer.precision_plugin.train_step_context():
        if takes_index:
            step(batch, index)
        else:
            step(batch)


class DryRuns:
    """Runs `training_step` with no gradients, logging or optimizers, and then puts the module back as it was.

    In one process, the first run goes to the end, to count the calls of the network, and later runs stop at the last
    call. With many ranks every run goes to the end, since other ranks may be waiting in a collective there.

    Args:
        module: The LightningModule, attached to a trainer and in the modes that `training_step` expects.
        simulation: The simulation of its network.
        step: Runs `training_step`, given a copy of a batch and that batch's number, counted from 0.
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
            if len(calls) == self.calls_per_step and not many_ranks():
                raise _Enough
            return run()

        with (
            leaving_no_mark(self.module),
            without_effects(self.module),
            self.simulation.intercepting(record),
            self.simulation.switched(observe=False),
            torch.no_grad(),
        ):
            for each, training in self.modes:
                each.training = training
            try:
                self.step(copy_of(batch), number)
            except _Enough:
                pass
            except Exception as error:  # Such as a backward pass. A real fault is raised again in training.
                self.failure = first_line(error)
        torch.clear_autocast_cache()  # Training would otherwise reuse cached weights that have no gradients.
        return calls

    def examples(self, batches: Iterable[Any], count: int) -> Iterator[Example]:
        """Yields the network calls of up to `count` dry runs, for `replay`.

        All ranks make the same number of runs, since `training_step` may contain collectives.
        """
        device = self.simulation.ranges.state.device
        usable = (batch for batch in itertools.islice(batches, _TRIES_PER_BATCH * count) if batch is not None)
        with keeping_iterators(self.module):
            for number in itertools.count():
                batch = next(usable, None) if self.successes < count else None
                if largest_over_ranks(batch is None, device):
                    return
                calls = self._calls(batch, number)
                if most_calls := largest_over_ranks(len(calls), device):
                    self.calls_per_step = self.calls_per_step or most_calls
                    self.successes += 1
                    yield Example((calls,), {})
