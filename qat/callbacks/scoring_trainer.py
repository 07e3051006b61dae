"""The strategy, logger and callbacks of the temporary Trainer that runs validation for the export's check."""

import math
from collections import Counter
from contextlib import ExitStack
from typing import Any, NamedTuple

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.strategies import SingleDeviceStrategy, Strategy
from torch import Tensor

from qat.callbacks.internals import trainer as internals
from qat.support.distributed import Ranks
from qat.support.examples import Example, batch_size
from qat.support.progress import stage


class _AmongRanks(SingleDeviceStrategy):
    """Runs a whole copy of the module on this rank's device, with the training strategy's collectives."""

    is_distributed = True

    def __init__(self, trainer: Trainer) -> None:
        self.training_strategy = trainer.strategy
        super().__init__(trainer.strategy.root_device, trainer.accelerator)
        self.global_rank, self.local_rank, self.world_size = trainer.global_rank, trainer.local_rank, trainer.world_size
        self.node_rank = trainer.node_rank
        self.distributed_sampler_kwargs = trainer.distributed_sampler_kwargs

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        # Lightning divides a logged mean by the ranks' mean number of samples, which as an integer is rounded down.
        if reduce_op in ("mean", "avg") and isinstance(tensor, Tensor) and not tensor.is_floating_point():
            tensor = tensor.float()
        return self.training_strategy.reduce(tensor, group, reduce_op)

    def all_gather(self, *args: Any, **kwargs: Any) -> Any:
        return self.training_strategy.all_gather(*args, **kwargs)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self.training_strategy.barrier(*args, **kwargs)

    def broadcast(self, *args: Any, **kwargs: Any) -> Any:
        return self.training_strategy.broadcast(*args, **kwargs)


def strategy_like(trainer: Trainer | None) -> Strategy:
    if trainer is None:
        return SingleDeviceStrategy("cpu", CPUAccelerator())
    if trainer.world_size > 1:
        return _AmongRanks(trainer)
    return SingleDeviceStrategy(trainer.strategy.root_device, trainer.accelerator)


class ScratchLogger(DummyLogger):
    """Discards what validation logs, and gives it a temporary folder. The run has that output already."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self.folder = folder

    @property
    def save_dir(self) -> str:
        return self.folder

    log_dir = save_dir


class LendingOptimizers(Callback):
    """Lends the fit's optimizers to the trainer, because validation code often reads the learning rate."""

    def __init__(self, optimizers: list[Any]) -> None:
        self.optimizers = optimizers

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.optimizers = self.optimizers

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.optimizers = []


class Bar(Callback):
    """Counts the validation batches in a line of the export's progress, until `shown` closes."""

    def __init__(self, shown: ExitStack) -> None:
        self.shown = shown

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        total = sum(trainer.num_val_batches)
        self.advance = self.shown.enter_context(stage("  validating", None if math.isinf(total) else total, False))

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self.advance()


class _Share(NamedTuple):
    """How to combine one rank's value with the others', for a metric that was logged without `sync_dist`."""

    reduction: str
    weight: float


class Tally(Callback):
    """Counts the samples, and combines the metrics that each rank has logged for its own data only."""

    def __init__(self) -> None:
        self.samples = 0
        self.batches: Counter[int] = Counter()
        self.shares: dict[str, _Share] = {}
        self.directions: dict[str, bool] = {}

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self.samples += batch_size(Example((batch,), {}))
        self.batches[dataloader_idx] += 1

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.shares = {name: _Share(how, weight) for name, how, weight in internals.unsynced_metrics(trainer)}
        self.directions = internals.metric_directions(trainer)

    def over(self, ranks: Ranks, scores: dict[str, float]) -> tuple[dict[str, float], int, int]:
        """Returns the scores over all ranks, the number of samples, and the most batches that any loader gave."""
        parts = ranks.gather((scores, self.shares, self.samples, max(self.batches.values(), default=0)))
        names = dict.fromkeys(name for each, *_ in parts for name in each)
        joined = {
            name: _joined([(each[name], shares.get(name)) for each, shares, *_ in parts if name in each])
            for name in names
        }
        return joined, sum(part[2] for part in parts), max(part[3] for part in parts)


def _joined(entries: list[tuple[float, _Share | None]]) -> float:
    values, first_share = [value for value, _ in entries], entries[0][1]
    if first_share is None or len(entries) == 1:
        return values[0]
    if first_share.reduction != "mean":
        return {"sum": sum, "max": max, "min": min}[first_share.reduction](values)  # type: ignore[operator]
    weights = [share.weight if share else 1.0 for _, share in entries]
    return sum(value * weight for value, weight in zip(values, weights, strict=True)) / (sum(weights) or math.nan)
