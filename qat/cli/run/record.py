"""What `qat train` leaves in its folder and its checkpoints."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from qat.cli.config import resuming, stored
from qat.cli.config.job import is_under
from qat.cli.run import run_folder
from qat.support.errors import ConfigError, nearest
from qat.support.examples import Example
from qat.support.pytree import map_tensors


class RunRecord(Callback):
    """Writes the config, and puts into each checkpoint what `qat convert` needs to rebuild the model.

    Args:
        config: The config to store.
        folder: The run's folder.
        changed: The keys that a resumed run has changed. None for a new run.
    """

    def __init__(self, config: dict[str, Any], folder: Path, changed: list[str] | None) -> None:
        self.config, self.folder, self.changed = config, folder, changed
        self.run_id = run_folder.run_id(folder)
        self.facts: dict[str, Any] = {}
        self.example: tuple[Any, ...] | None = None
        self._trained = False

    def keep_shapes_of(self, example: Example) -> None:
        """Stores the example with all its values set to 1, so that no checkpoint carries training data."""
        self.example = tuple(map_tensors(torch.ones_like, example))

    def _write(self, trainer: Trainer) -> None:
        if trainer.is_global_zero:
            run_folder.write_config(self.folder, self.config)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.changed is None:
            self._write(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trained = True
        self._write(trainer)  # A resume replaces the config only now, when it has proved to fit the checkpoint.
        for logger in trainer.loggers:
            logger.log_hyperparams(self.config)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._trained:
            return
        for key in self.changed or ():
            if not is_under(key, *resuming.CIRCUMSTANCES):
                raise ConfigError(f"{key} has no effect here: the run has ended. Raise trainer.max_epochs to train on.")
        self._write(trainer)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        entry = {"config": self.config, "facts": self.facts, "example": self.example, "wandb_run_id": self.run_id}
        checkpoint[stored.CHECKPOINT_KEY] = entry


class BestCheckpoint(ModelCheckpoint):
    """`best.ckpt`: the best epoch by `monitor`, or the latest if there is none."""

    def __init__(self, folder: Path, monitor: str | None, mode: str) -> None:
        super().__init__(folder, "best", monitor=monitor, mode=mode, enable_version_counter=False)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.enable_validation:
            self.monitor = None
        super().on_train_start(trainer, pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.monitor is not None and self.monitor not in trainer.callback_metrics:
            hint = nearest(self.monitor, trainer.callback_metrics)
            raise ConfigError(f"export.monitor={self.monitor} is not a metric that validation logs. {hint}")
        super().on_validation_end(trainer, pl_module)

    def check_monitor_top_k(self, trainer: Trainer, current: torch.Tensor | None = None) -> bool:
        """A tie goes to the later epoch, which has trained for longer as int8."""
        if current is None or self.best_model_score is None:
            return super().check_monitor_top_k(trainer, current)
        best = self.best_model_score.to(current.device)
        as_good = current >= best if self.mode == "max" else current <= best
        # Saving is a collective, and a metric that is logged without `sync_dist` differs between ranks.
        return trainer.strategy.reduce_boolean_decision(bool(as_good))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The run's folder may have moved, and Lightning would then forget the best score."""
        old, new = str(state_dict["dirpath"]), str(self.dirpath)
        paths = {key: value.replace(old, new) for key, value in state_dict.items() if isinstance(value, str)}
        scores = {path.replace(old, new): score for path, score in state_dict["best_k_models"].items()}
        super().load_state_dict({**state_dict, **paths, "best_k_models": scores})
