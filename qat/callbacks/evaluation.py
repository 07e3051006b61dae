"""Scores a LightningModule with its own validation code: in this process alone, on the CPU, on all the data."""

import copy
import math
import os
import sys
from contextlib import nullcontext
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from rich.console import Console
from rich.progress import Progress
from torchmetrics import Metric

from qat.errors import ExportError, QatError, first_line
from qat.export.quiet import quietly


class _ScratchLogger(DummyLogger):
    """Takes whatever validation code logs or writes beside its logs, which the run has had once already."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self.folder = folder

    @property
    def save_dir(self) -> str:
        return self.folder

    log_dir = save_dir


class _LendingOptimizers(Callback):
    """Validation code often reads the learning rate."""

    def __init__(self, optimizers: list[Any]) -> None:
        self.optimizers = optimizers

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.optimizers = self.optimizers

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.optimizers = []


class _Bar(Callback):
    def __init__(self, progress: Progress) -> None:
        self.progress = progress

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        total = sum(trainer.num_val_batches)
        self.task = self.progress.add_task("Checking", total=None if math.isinf(total) else total)

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self.progress.advance(self.task)


def _nothing(*args: Any, **kwargs: Any) -> None:
    """Stands in for a hook that has run already. Running it again could replace trained layers, or free data."""


def validate(module: LightningModule, loaders: Any, datamodule: Any, like: Trainer | None = None) -> dict[str, float]:
    """`like` is the trainer whose batch limit, optimizers and taste for progress bars carry over."""
    progress = sys.stdout.isatty() and (like is None or like.progress_bar_callback is not None)
    bar = Progress(console=Console(), transient=True)
    for metric in module.modules():
        if isinstance(metric, Metric):
            metric.reset()
    module._metric_attributes = None  # Lightning keeps them by id, and this module may be a copy.
    skipped = dict.fromkeys(("prepare_data", "setup", "teardown"), _nothing)
    # The data module stays for its batch hooks.
    data = LightningDataModule() if datamodule is None else copy.copy(datamodule)
    vars(data).update(skipped, val_dataloader=lambda: loaders)
    with (
        quietly(),
        bar if progress else nullcontext(),
        TemporaryDirectory() as scratch,
        mock.patch.dict(os.environ),
        # The other ranks are waiting, and would never answer a collective of Lightning's or a metric's.
        mock.patch("torch.distributed.is_initialized", lambda: False),
        mock.patch.multiple(module, **skipped, configure_model=_nothing, configure_callbacks=list),  # type: ignore[call-overload]
    ):
        trainer = Trainer(
            accelerator="cpu",
            devices=1,
            plugins=[LightningEnvironment()],
            logger=_ScratchLogger(scratch),
            callbacks=[_LendingOptimizers(like.optimizers if like else []), _Bar(bar)],
            enable_progress_bar=False,
            enable_checkpointing=False,
            inference_mode=False,
            limit_val_batches=like.limit_val_batches if like else None,
        )
        try:
            results = trainer.validate(module, datamodule=data, verbose=False)
        except QatError:
            raise
        except Exception as error:
            raise ExportError(
                "The module's validation code failed in the check, which runs it alone on the CPU "
                f"({first_line(error)}). Mend it, or export the checkpoint with qat.restore and qat.export."
            ) from error
    return {name: value for result in results for name, value in result.items()}
