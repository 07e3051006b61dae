"""Rebuilds a plain DataLoader so that its batches depend on the position in the run, and on nothing else."""

import copy
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler, IterableDataset, SequentialSampler

from qat.callbacks.internals import trainer as internals
from qat.support.preserve import keeping_random_state

#: (a seed for the batch's augmentations, its samples)
Batch = tuple[int, Sequence[Any]]


class Sharding(NamedTuple):
    """The trainer's settings that decide which samples a rank gets."""

    rank: int = 0
    ranks: int = 1
    #: Lightning's `use_distributed_sampler`. Without it, each rank's loader holds that rank's share already.
    automatic: bool = True
    #: `overfit_batches` asks for the same batches in every epoch.
    sequential: bool = False

    @classmethod
    def of(cls, trainer: Trainer) -> "Sharding":
        automatic = internals.uses_distributed_sampler(trainer)
        return cls(trainer.global_rank, trainer.world_size, automatic, trainer.overfit_batches > 0)  # type: ignore[attr-defined]


class Order(NamedTuple):
    """A sampler, of whose samples this rank takes those at `start`, `start + stride` and so on."""

    sampler: Any
    start: int
    stride: int


def order_of(loader: Any, sharding: Sharding) -> Order:
    """The samples of a plain loader, and this rank's share of them, as Lightning would choose it."""
    sampler = loader.batch_sampler.sampler
    dealt = (sharding.rank, sharding.ranks)
    if sharding.sequential:
        return Order(SequentialSampler(loader.dataset), *(dealt if sharding.automatic else (0, 1)))
    if type(sampler) is DistributedSampler and (sampler.rank, sampler.num_replicas) == dealt:
        return Order(DistributedSampler(loader.dataset, 1, 0, sampler.shuffle, sampler.seed), *dealt)
    if isinstance(sampler, DistributedSampler) or not sharding.automatic:
        return Order(sampler, 0, 1)
    return Order(sampler, *dealt)


def derived_seed(*keys: int) -> int:
    return int(numpy.random.SeedSequence(keys).generate_state(1)[0])


def seed_host(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def is_plain(loader: Any) -> bool:
    """Whether the loader only batches an indexed data set, so that we may choose its batches."""
    return (
        type(loader) is DataLoader
        and not isinstance(loader.dataset, IterableDataset)
        and type(loader.batch_sampler) is BatchSampler
        and hasattr(loader.batch_sampler.sampler, "__len__")
    )


class _Batches(Dataset[Any]):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, batch: Batch) -> Any:
        seed, indices = batch
        seed_host(seed)
        fetch = getattr(self.dataset, "__getitems__", None)
        return fetch(list(indices)) if fetch else [self.dataset[index] for index in indices]


class _Listing:
    def __init__(self, batches: Callable[[], list[Batch]]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.batches())


class Rebatched:
    """A loader whose batches we choose. Other attributes come from the original loader.

    It is not a DataLoader, so that Lightning adds no sampler of its own.
    One that is read only `once` keeps no workers: they would live on until the garbage collector finds it.
    """

    def __init__(
        self,
        original: DataLoader[Any],
        order: Order,
        length: int,
        batches: Callable[[], list[Batch]],
        once: bool = False,
    ) -> None:
        self.original, self.sampler, self.length = original, order.sampler, length
        copied = ("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "prefetch_factor")
        self.loader = DataLoader(
            _Batches(original.dataset),
            batch_size=None,
            sampler=_Listing(batches),
            persistent_workers=original.persistent_workers and not once,
            multiprocessing_context=original.multiprocessing_context,
            **{name: getattr(original, name) for name in copied},
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("original"), name)

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        # A generator, since Lightning makes the iterator before it has restored its position.
        yield from self.loader

    def state_dict(self) -> dict[str, Any]:
        """Tells Lightning that this loader resumes. It needs no state: the trainer's position is enough."""
        return {"resumes": True}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """See `state_dict`."""


def for_training(
    loader: Any, sharding: Sharding, global_batch: int, seed: int, position: Callable[[], tuple[int, int]]
) -> Rebatched:
    """Cuts each epoch into global batches and deals them out, so the steps are the same on any number of ranks."""
    sampler, start, stride = order = order_of(loader, sharding)
    length = (math.floor if loader.batch_sampler.drop_last else math.ceil)(len(sampler) / global_batch)

    def remaining() -> list[Batch]:
        epoch, done = position()
        seed_host(derived_seed(seed, epoch))
        if getattr(sampler, "generator", None) is not None:
            sampler.generator.manual_seed(derived_seed(seed, epoch))
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
        samples = list(sampler)
        wholes = ((i, samples[i * global_batch : (i + 1) * global_batch]) for i in range(done, length))
        # A rank with no sample would miss the step's collectives, so it repeats one.
        return [(derived_seed(seed, epoch, i, sharding.rank), whole[start::stride] or whole[:1]) for i, whole in wholes]

    return Rebatched(loader, order, length, remaining)


def for_evaluation(loader: Any, sharding: Sharding, fraction: float = 1.0, once: bool = False) -> Rebatched:
    """Each sample goes to one rank, and all ranks get the same number of batches, so that none waits.

    With a `fraction` below 1, that share of the samples is drawn from all over the data.
    """
    sampler, start, stride = order = order_of(loader, sharding)
    with keeping_random_state():
        seed_host(0)  # A shuffled order must be the same on all ranks.
        samples, size = list(sampler), loader.batch_sampler.batch_size
    if fraction < 1 and samples:
        drawn = random.Random(0).sample(range(len(samples)), max(int(len(samples) * fraction + 1e-6), 1))
        samples = [samples[position] for position in sorted(drawn)]
    if loader.batch_sampler.drop_last and len(samples) >= size * stride:
        samples = samples[: len(samples) - len(samples) % (size * stride)]
    share = samples[start::stride] or samples[:1]
    count = min(math.ceil(len(samples) / (size * stride)), max(len(samples) // stride, 1))
    cuts = [min(i * size, len(share) - (count - i)) for i in range(count)] + [len(share)]
    batches: list[Batch] = [(i, share[cuts[i] : cuts[i + 1]]) for i in range(count)]
    return Rebatched(loader, order, count, lambda: batches, once)


def sample_of(loader: Any, sharding: Sharding) -> Iterator[Any]:
    """This rank's batches of a plain loader in a shuffled order, with the loader itself left as it is."""
    sampler, start, stride = order_of(loader, sharding)
    size = loader.batch_sampler.batch_size
    if getattr(sampler, "generator", None) is not None:
        sampler = copy.copy(sampler)
        sampler.generator = torch.Generator().manual_seed(0)
    seed_host(0)
    samples = list(sampler)
    random.shuffle(samples)
    share = samples[start::stride]
    for index in range(len(samples) // (size * stride)):
        batch = derived_seed(index, sharding.rank), share[index * size : (index + 1) * size]
        yield loader.collate_fn(_Batches(loader.dataset)[batch])


def map_loaders(loaders: Any, function: Callable[[Any], Any]) -> Any:
    """The same arrangement of one or several loaders, with each replaced."""
    if type(loaders) in (list, tuple):
        return type(loaders)(map_loaders(loader, function) for loader in loaders)
    if type(loaders) is dict:
        return {name: map_loaders(loader, function) for name, loader in loaders.items()}
    if isinstance(loaders, CombinedLoader):
        combined = copy.copy(loaders)
        combined.flattened = [function(loader) for loader in loaders.flattened]
        return combined
    return function(loaders)


def each_plain(loaders: Any, rebuild: Callable[[Any], Any]) -> Any:
    return map_loaders(loaders, lambda loader: rebuild(loader) if is_plain(loader) else loader)


def flattened(loaders: Any) -> list[Any]:
    found: list[Any] = []
    map_loaders(loaders, found.append)
    return found
