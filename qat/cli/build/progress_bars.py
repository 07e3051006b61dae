"""What `qat train` shows while it trains."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar, RichProgressBar

from qat.support.errors import printable


class LiveBar(RichProgressBar):
    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        """Without the logger's version, to fit 80 columns."""
        metrics = super().get_metrics(trainer, pl_module)
        return {printable(name): value for name, value in metrics.items() if name != "v_num"}


class EpochLines(ProgressBar):
    """A line per epoch, for output that goes to a file, where a live bar would show nothing until the end."""

    def enable(self) -> None:
        """It prints on rank 0 only, whatever Lightning asks."""

    disable = enable

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        logged = {name: x for name, x in trainer.callback_metrics.items() if torch.as_tensor(x).numel() == 1}
        # A metric that is logged both per step and per epoch has two more names.
        repeats = {f"{name}_{kind}" for name in logged for kind in ("step", "epoch")}
        metrics = "  ".join(f"{printable(name)} {float(x):.4g}" for name, x in logged.items() if name not in repeats)
        if trainer.is_global_zero:
            print(f"epoch {trainer.current_epoch}  {metrics}", flush=True)
