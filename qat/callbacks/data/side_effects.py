"""Keeps a dry run of `training_step` from changing the training."""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule

from qat.support.overriding import overriding
from qat.support.preserve import leaving_no_mark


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
    if isinstance(found, list):
        return [_Inert(each) for each in found]
    return _Inert(found) if found else found


class _Rewindable:
    """An iterator that repeats, after `rewind`, the items that it has given so far."""

    def __init__(self, source: Iterator[Any]) -> None:
        self.source = source
        self.given: deque[Any] | None = deque()
        self.waiting: deque[Any] = deque()

    def __iter__(self) -> "_Rewindable":
        return self

    def __next__(self) -> Any:
        item = self.waiting.popleft() if self.waiting else next(self.source)
        if self.given is not None:
            self.given.append(item)
        return item

    def rewind(self) -> None:
        self.waiting, self.given = self.given or deque(), None


@contextmanager
def keeping_iterators(module: LightningModule) -> Iterator[None]:
    """Rewinds the module's iterators afterwards, so that training gets the batches that dry runs drew from them."""
    held = {name: _Rewindable(value) for name, value in vars(module).items() if isinstance(value, Iterator)}
    vars(module).update(held)
    try:
        yield
    finally:
        for name, iterator in held.items():
            iterator.rewind()
            if not iterator.waiting:
                vars(module)[name] = iterator.source


@contextmanager
def without_effects(module: LightningModule) -> Iterator[None]:
    """Keeps the block from changing the logs, the optimizers, the trainer and the user's callbacks."""
    trainer = module.trainer
    should_stop = trainer.should_stop
    groups = [(group, dict(group)) for optimizer in trainer.optimizers for group in optimizer.param_groups]
    callbacks = torch.nn.Module()
    callbacks.states = [vars(callback) for callback in users_callbacks(trainer)]  # type: ignore[assignment]
    getters = {name: functools.partial(_inert, getattr(module, name)) for name in ("optimizers", "lr_schedulers")}
    actions = dict.fromkeys(("log", "log_dict", "print", "manual_backward", "clip_gradients"), _nothing)
    try:
        with leaving_no_mark(callbacks), overriding(module, **getters, **actions):
            yield
    finally:
        trainer.should_stop = should_stop
        for group, settings in groups:
            group.update(settings)


def users_callbacks(trainer: Any) -> list[Callback]:
    """The callbacks with an `on_train_batch_start` of the user's own, which may change a batch."""
    libraries = ("lightning", "qat")
    return [
        each for each in trainer.callbacks if each.on_train_batch_start.__module__.partition(".")[0] not in libraries
    ]
