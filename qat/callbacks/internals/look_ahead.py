"""Reads ahead in the training loader's own iterator, which Lightning keeps in its private data fetcher."""

import copy
from collections import deque
from collections.abc import Iterator
from typing import Any, cast

from lightning.pytorch import Trainer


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
