"""Finds and reads the best checkpoint. Only a file that this run wrote is trusted to be unpickled."""

import os
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from qat.callbacks.internals import trainer as internals
from qat.engine import checkpoints
from qat.support.errors import ExportError


def selector_of(trainer: Trainer) -> ModelCheckpoint | None:
    """The ModelCheckpoint that picks the best model by a metric."""
    return next((c for c in trainer.checkpoint_callbacks if isinstance(c, ModelCheckpoint) and c.monitor), None)


def _stamp(path: str) -> int | None:
    return os.stat(path).st_mtime_ns if os.path.exists(path) else None


class Provenance:
    """Tells the checkpoints that this run has written from those that a loaded checkpoint merely names.

    Create it when training starts, because FSDP2 restores the callbacks later than the other strategies do.
    """

    def __init__(self, trainer: Trainer) -> None:
        selector = selector_of(trainer)
        named = [*selector.best_k_models, selector.best_model_path] if selector else []
        self.inherited = {path: _stamp(path) for path in named}

    def is_own(self, path: str) -> bool:
        return path not in self.inherited or _stamp(path) != self.inherited[path]


def read_best(path: str, is_own: bool) -> dict[str, Any]:
    """Reads a checkpoint. This run's own may hold any hyperparameters; any other only tensors and plain data."""
    if Path(path).is_dir():
        if not is_own:
            raise ExportError(
                f"The best checkpoint, {path}, is a folder of shards from an earlier run, and reading those can run "
                "code. Use ModelParallelStrategy(save_distributed_checkpoint=False)."
            )
        return internals.read_sharded_checkpoint(Path(path))
    if not is_own:
        return checkpoints.read_checkpoint(path)
    checkpoints.require_intact(path)
    return torch.load(path, map_location="cpu", weights_only=False)
