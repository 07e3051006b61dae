"""Working across ranks. Everything here uses the default process group, and makes no other."""

import time
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from qat.support.errors import RankError, first_line

_POLL_SECONDS = 0.05


def many_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def over_ranks(tensors: Iterable[Tensor], op: Any = dist.ReduceOp.SUM) -> None:
    """Reduces all the tensors in place, with one collective."""
    if many_ranks() and (tensors := list(tensors)):
        joined = torch.cat([tensor.flatten() for tensor in tensors])
        dist.all_reduce(joined, op)
        for tensor, piece in zip(tensors, joined.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(piece.view_as(tensor))


def from_first_rank(tensors: Iterable[Tensor]) -> None:
    """Overwrites the tensors with rank 0's, where other hardware might have computed other last bits."""
    for tensor in tensors if many_ranks() else ():
        dist.broadcast(shared := tensor.contiguous(), src=0)
        tensor.copy_(shared)


@dataclass(frozen=True)
class Ranks:
    """The processes that do a job together. Each must call the same methods in the same order.

    The default is one process that works alone, even inside a process group.
    """

    rank: int = 0
    count: int = 1

    @classmethod
    def all(cls) -> "Ranks":
        return cls(dist.get_rank(), dist.get_world_size()) if many_ranks() else cls()

    def gather[Result](self, value: Result) -> list[Result]:
        """Every rank's value, on every rank."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    def share(self, value: Any) -> Any:
        """Rank 0's value, on every rank."""
        holder = [value]
        if self.count > 1:
            dist.broadcast_object_list(holder, src=0)
        return holder[0]

    def on_each[Result](self, work: Callable[[], Result]) -> Result:
        """Runs `work`, which may take any time and must make no collective. If it fails on one rank, all raise."""
        if self.count == 1:
            return work()
        meeting = f"qat/{self.share(uuid.uuid4().hex)}"
        try:
            result = work()
        except Exception as error:
            self._meet(meeting, first_line(error))
            raise
        for rank, failure in enumerate(self._meet(meeting, None)):
            if failure is not None:
                raise RankError(f"Rank {rank} failed: {failure}")
        return result

    def on_first[Result](self, work: Callable[[], Result]) -> Result | None:
        """`on_each` for work that only rank 0 does. The others get None."""
        return self.on_each(work if self.rank == 0 else lambda: None)

    def _meet(self, meeting: str, failure: str | None) -> list[str | None]:
        """Waits for all ranks by polling the process group's store, and returns each rank's failure or None.

        Waiting in a collective would time out, and NCCL would keep the GPUs spinning. A separate gloo group would need
        its own network setup.
        """
        group: Any = dist.group.WORLD
        store = group.get_group_store()
        store.add(meeting, 1)
        while store.add(meeting, 0) < self.count:
            time.sleep(_POLL_SECONDS)
        return self.gather(failure)


ALONE = Ranks()
