"""What the recipes' LightningModules share: the optimizer with its schedule, and sharding."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from torch import nn

from qat.tasks.sharding import shard

MakeOptimizer = Callable[..., torch.optim.Optimizer]
Decay = Literal["cosine", "none"]


class RecipeTask(LightningModule):
    """The learning rate rises over `warmup_share` of the steps, and then falls by `lr_decay`."""

    #: The metric that picks the best checkpoint.
    monitor: str

    def __init__(self, model: nn.Module, optimizer: MakeOptimizer, warmup_share: float, lr_decay: Decay) -> None:
        super().__init__()
        self.model, self.make_optimizer = model, optimizer
        self.warmup_share, self.lr_decay = warmup_share, lr_decay

    def configure_model(self) -> None:
        if (mesh := self.device_mesh) is not None:
            shard(self.model, mesh["data_parallel"])

    def configure_optimizers(self) -> Any:
        optimizer = self.make_optimizer([p for p in self.parameters() if p.requires_grad])
        steps = self.trainer.estimated_stepping_batches
        if steps in (-1, math.inf):
            return optimizer
        warmup = self.warmup_share * steps

        def factor(step: int) -> float:
            if step < warmup:
                return min((step + 1) / warmup, 1.0)
            done = min((step - warmup) / max(steps - warmup, 1), 1.0)
            return (1 + math.cos(math.pi * done)) / 2 if self.lr_decay == "cosine" else 1.0

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}
