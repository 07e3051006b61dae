"""Rebuilds a plain DataLoader so that its batches depend on the position in the run, and on nothing else."""

import copy
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler, IterableDataset

from qat.engine.untouched import keeping_random_state

#: (a seed for the batch's augmentations, its samples)
Batch = tuple[int, Sequence[Any]]


def batches_done(trainer: Any) -> int:
    """In the current epoch, those before a resume included."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.processed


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
        and (type(_sampler(loader)) is DistributedSampler or not isinstance(_sampler(loader), DistributedSampler))
    )


def _sampler(loader: Any) -> Any:
    """The order of all the samples, even if the loader's own sampler takes only one rank's share."""
    sampler = loader.batch_sampler.sampler
    if type(sampler) is DistributedSampler:
        return DistributedSampler(loader.dataset, 1, 0, sampler.shuffle, sampler.seed)
    return sampler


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
    """No DataLoader, so Lightning adds no sampler of its own. Other attributes are the original's."""

    def __init__(self, original: DataLoader[Any], length: int, batches: Callable[[], list[Batch]]) -> None:
        self.original, self.length = original, length
        copied = ("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "prefetch_factor")
        self.loader = DataLoader(
            _Batches(original.dataset),
            batch_size=None,
            sampler=_Listing(batches),
            persistent_workers=original.persistent_workers,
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
    loader: Any, global_batch: int, rank: int, ranks: int, seed: int, position: Callable[[], tuple[int, int]]
) -> Rebatched:
    """Cuts each epoch into global batches and deals them out, so the steps are the same on any number of ranks."""
    sampler = _sampler(loader)
    length = (math.floor if loader.batch_sampler.drop_last else math.ceil)(len(sampler) / global_batch)

    def remaining() -> list[Batch]:
        epoch, done = position()
        seed_host(derived_seed(seed, epoch))
        if getattr(sampler, "generator", None) is not None:
            sampler.generator.manual_seed(derived_seed(seed, epoch))
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
        order = list(sampler)
        wholes = ((i, order[i * global_batch : (i + 1) * global_batch]) for i in range(done, length))
        # A rank with no sample would miss the step's collectives, so it repeats one.
        return [(derived_seed(seed, epoch, i, rank), whole[rank::ranks] or whole[:1]) for i, whole in wholes]

    return Rebatched(loader, length, remaining)


def for_evaluation(loader: Any, rank: int, ranks: int) -> Rebatched:
    """Each sample goes to one rank, and all ranks get the same number of batches, so that none waits."""
    with keeping_random_state(torch.nn.Module()):
        seed_host(0)  # A shuffled order must be the same on all ranks.
        order, size = list(_sampler(loader)), loader.batch_sampler.batch_size
    share = order[rank::ranks] or order[:1]
    count = min(math.ceil(len(order) / (size * ranks)), max(len(order) // ranks, 1))
    cuts = [min(i * size, len(share) - (count - i)) for i in range(count)] + [len(share)]
    batches: list[Batch] = [(i, share[cuts[i] : cuts[i + 1]]) for i in range(count)]
    return Rebatched(loader, count, lambda: batches)


def sample_of(loader: Any, count: int, rank: int, ranks: int) -> Iterator[Any]:
    """Up to `count` shuffled batches for this rank, with the loader itself left as it is. None from a custom one."""
    loader = loader.original if isinstance(loader, Rebatched) else loader
    if not is_plain(loader):
        return
    sampler, size = _sampler(loader), loader.batch_sampler.batch_size
    if getattr(sampler, "generator", None) is not None:
        sampler = copy.copy(sampler)
        sampler.generator = torch.Generator().manual_seed(0)
    seed_host(0)
    order = list(sampler)
    random.shuffle(order)
    share = order[rank::ranks]
    for index in range(min(count, len(order) // (size * ranks))):
        yield loader.collate_fn(
            _Batches(loader.dataset)[derived_seed(index, rank), share[index * size : (index + 1) * size]]
        )


def each_plain(loaders: Any, rebuild: Callable[[Any], Any]) -> Any:
    if type(loaders) in (list, tuple):
        return type(loaders)(each_plain(loader, rebuild) for loader in loaders)
    if type(loaders) is dict:
        return {name: each_plain(loader, rebuild) for name, loader in loaders.items()}
    return rebuild(loaders) if is_plain(loaders) else loaders
