"""What `qat train` leaves in its folder and its checkpoints."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from qat.cli import ranks, run_folder, stored
from qat.engine.examples import Example
from qat.engine.structure import map_tensors
from qat.errors import ConfigError, nearest


class RunRecord(Callback):
    """Writes the config, and puts into each checkpoint what `qat convert` needs to rebuild the model."""

    def __init__(self, config: dict[str, Any], folder: Path, facts: dict[str, Any], example: Example | None) -> None:
        self.config, self.folder = config, folder
        self.run_id = (folder / run_folder.ID_FILE).read_text()
        # Only the example's shapes are kept: a checkpoint should carry no training data.
        blank = None if example is None else tuple(map_tensors(torch.ones_like, example))
        self.entry = {"config": config, "facts": facts, "example": blank, "wandb_run_id": self.run_id}
        if not (folder / "checkpoints" / "last.ckpt").exists():
            self._write()

    def _write(self) -> None:
        if (cluster := ranks.cluster()) is None or cluster.rank == 0:
            run_folder.write_config(self.folder, self.config)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._write()  # A resume replaces the config only now, when it has proved to fit the checkpoint.
        for logger in trainer.loggers:
            logger.log_hyperparams(self.config)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[stored.CHECKPOINT_KEY] = self.entry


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
        ties = current is not None and self.best_model_score is not None and bool(current == self.best_model_score)
        return super().check_monitor_top_k(trainer, current) or ties

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The run's folder may have moved, and Lightning would then forget the best score."""
        old, new = str(state_dict["dirpath"]), str(self.dirpath)
        paths = {key: value.replace(old, new) for key, value in state_dict.items() if isinstance(value, str)}
        scores = {path.replace(old, new): score for path, score in state_dict["best_k_models"].items()}
        super().load_state_dict({**state_dict, **paths, "best_k_models": scores})
