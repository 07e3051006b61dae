"""More batches of the training data, from any kind of loader, without taking them from the training."""

import copy
import itertools
import math
from collections import deque
from collections.abc import Iterator
from typing import Any, cast

from lightning.pytorch import Trainer

from qat.callbacks.data import loaders


class LookAhead:
    """Reads batches before Lightning does, and hands them to it later in their order."""

    def __init__(self, trainer: Trainer) -> None:
        self.fetcher = cast(Any, trainer.fit_loop._data_fetcher)
        self.source = self.fetcher.iterator
        #: What the source gave, each with the states that stateful loaders had before it.
        self.waiting: deque[tuple[Any, list[Any]]] = deque()
        self.fetcher.iterator = self

    @classmethod
    def installed_in(cls, trainer: Trainer) -> "LookAhead | None":
        iterator = getattr(trainer.fit_loop._data_fetcher, "iterator", None)
        return iterator if isinstance(iterator, cls) else None

    def __next__(self) -> Any:
        return self.waiting.popleft()[0] if self.waiting else next(self.source)

    def upcoming(self) -> Iterator[Any]:
        """The batches that follow the current one in this epoch."""
        for batch, _, _ in (*self.fetcher.batches, *(item for item, _ in self.waiting)):
            yield batch
        while True:
            states = copy.deepcopy(self.fetcher.combined_loader._state_dicts())
            if (item := next(self.source, None)) is None:
                return
            self.waiting.append((item, states))
            yield item[0]

    def rewind_in(self, checkpoint: dict[str, Any]) -> None:
        """A stateful loader must resume at the first batch that training has not had."""
        if self.waiting and (states := self.waiting[0][1]):
            checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = states


def sampled_batches(data: Any, sharding: loaders.Sharding) -> Iterator[Any] | None:
    """Batches from all over the data, if it is one plain loader or a combination of them. Otherwise None."""
    data = loaders.map_loaders(data, lambda each: each.original if isinstance(each, loaders.Rebatched) else each)
    if not all(map(loaders.is_plain, loaders.flattened(data))):
        return None
    streams = [loaders.sample_of(each, sharding) for each in loaders.flattened(data)]

    def arranged(batches: tuple[Any, ...]) -> Any:
        parts = iter(batches)
        return loaders.map_loaders(getattr(data, "iterables", data), lambda _: next(parts))

    return map(arranged, zip(*streams, strict=False))


def more_batches(trainer: Trainer) -> Iterator[Any]:
    """During a training step: other batches for this rank, as its loaders give them."""
    sampled = sampled_batches(trainer.train_dataloader, loaders.Sharding.of(trainer))
    if sampled is not None:
        return sampled
    upcoming = (LookAhead.installed_in(trainer) or LookAhead(trainer)).upcoming()
    reads_once = any(isinstance(each, Iterator) for each in loaders.flattened(trainer.train_dataloader))
    if reads_once and math.isfinite(trainer.num_training_batches):
        # What is read past the epoch's limit would be missing from the next epoch.
        return itertools.islice(upcoming, max(int(trainer.num_training_batches) - loaders.batches_done(trainer) - 1, 0))
    return upcoming
