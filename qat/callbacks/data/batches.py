"""More batches of the training data, from any kind of loader, without taking them from the training."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer

from qat.callbacks.data import loaders
from qat.callbacks.internals import trainer as internals
from qat.callbacks.internals.look_ahead import LookAhead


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
    """Other batches for this rank, as its loaders give them. Call it during `training_step`."""
    sampled = sampled_batches(trainer.train_dataloader, loaders.Sharding.of(trainer))
    if sampled is not None:
        return sampled
    upcoming = (LookAhead.installed_in(trainer) or LookAhead(trainer)).upcoming()
    reads_once = any(isinstance(each, Iterator) for each in loaders.flattened(trainer.train_dataloader))
    if reads_once and math.isfinite(trainer.num_training_batches):
        # What is read past the epoch's limit would be missing from the next epoch.
        return itertools.islice(
            upcoming, max(int(trainer.num_training_batches) - internals.batches_done(trainer) - 1, 0)
        )
    return upcoming
