"""Scores a LightningModule with its own validation code: in this process alone, on the CPU, on all the data."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import RichProgressBar
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from torchmetrics import Metric


@contextmanager
def _quietly() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.INFO)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


class _Borrowing(Callback):
    """Lends validation code the data module that it may read, without having it set up or torn down again."""

    def __init__(self, datamodule: Any) -> None:
        self.datamodule = datamodule

    def on_validation_start(self, trainer: Any, pl_module: LightningModule) -> None:
        trainer.datamodule = self.datamodule

    def on_validation_end(self, trainer: Any, pl_module: LightningModule) -> None:
        trainer.datamodule = None


def _nothing(*args: Any, **kwargs: Any) -> None:
    """Stands in for a hook that must not run again."""


def validate(module: LightningModule, loaders: Any, like: Any = None) -> dict[str, float]:
    """`like` is the trainer whose batch limit, data module and taste for progress bars carry over."""
    progress = sys.stdout.isatty() and (like is None or like.progress_bar_callback is not None)
    for metric in module.modules():
        if isinstance(metric, Metric):
            metric.reset()
    module._metric_attributes = None  # Lightning keeps them by id, and this module may be a copy.
    # The module is set up already: doing so again could replace its trained layers.
    skipped = dict.fromkeys(("prepare_data", "setup", "configure_model", "teardown"), _nothing)
    with (
        _quietly(),
        mock.patch.dict(os.environ),
        # The other ranks are waiting, and would never answer a collective of Lightning's or a metric's.
        mock.patch("torch.distributed.is_initialized", lambda: False),
        mock.patch.multiple(module, **skipped, configure_callbacks=list),  # type: ignore[call-overload]
    ):
        trainer = Trainer(
            accelerator="cpu",
            devices=1,
            plugins=[LightningEnvironment()],
            logger=DummyLogger(),
            callbacks=[_Borrowing(like and like.datamodule), *([RichProgressBar()] if progress else [])],
            enable_progress_bar=progress,
            enable_checkpointing=False,
            inference_mode=False,
            limit_val_batches=like and like.limit_val_batches,
        )
        results = trainer.validate(module, loaders, verbose=False)
    return {name: value for result in results for name, value in result.items()}
