"""The LightningModule that recipes train a plain classifier with."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import MeanMetric

from qat.support.errors import DataError
from qat.support.examples import Example, as_example
from qat.support.pytree import tensors_in
from qat.tasks.sharding import shard

_LABEL_KEYS = ("labels", "label")


def split_batch(batch: Any) -> tuple[Example, Tensor | None]:
    """A batch is (inputs..., labels), a mapping of keyword inputs with `labels` or `label`, or inputs alone."""
    if isinstance(batch, Mapping) and (key := next((k for k in _LABEL_KEYS if k in batch), None)):
        return Example((), {name: value for name, value in batch.items() if name != key}), batch[key]
    if isinstance(batch, tuple | list) and len(batch) > 1:
        return Example(tuple(batch[:-1]), {}), batch[-1]
    return as_example(batch), None


class Classification(LightningModule):
    def __init__(
        self,
        model: nn.Module,
        optimizer: Callable[..., torch.optim.Optimizer],
        label_smoothing: float = 0.0,
        warmup_share: float = 0.05,
        lr_decay: Literal["cosine", "none"] = "cosine",
        channels_last: bool = False,
    ) -> None:
        super().__init__()
        self.model = model
        for module in model.modules() if channels_last else ():
            if isinstance(module, nn.Conv2d):
                module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.make_optimizer, self.label_smoothing = optimizer, label_smoothing
        self.warmup_share, self.lr_decay = warmup_share, lr_decay
        self.accuracy, self.loss = MeanMetric(), MeanMetric(nan_strategy="disable")

    def configure_model(self) -> None:
        if (mesh := self.device_mesh) is not None:
            shard(self.model, mesh["data_parallel"])

    def _logits(self, batch: Any) -> tuple[Tensor, Tensor]:
        inputs, labels = split_batch(batch)
        logits = tensors_in(inputs(self.model))[0].float()
        if labels is None:
            raise DataError(
                f"A batch of type {type(batch).__name__} has no labels. Yield (inputs, labels) or a dict with "
                "'labels', train without them with distill=1, or bring your own LightningModule as the model."
            )
        if labels.is_floating_point() or labels.shape != logits.shape[:1] + logits.shape[2:]:
            raise DataError(
                f"An nn.Module is trained as a classifier, and these labels ({labels.dtype}, {list(labels.shape)}) "
                f"are no class indices for outputs of {list(logits.shape)}. For other tasks, give a LightningModule."
            )
        return logits, labels.long()

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        logits, labels = self._logits(batch)
        loss = F.cross_entropy(logits, labels, label_smoothing=self.label_smoothing)
        self.log("train/loss", loss, prog_bar=True, batch_size=len(labels))
        return loss

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        logits, labels = self._logits(batch)
        self.accuracy.update((logits.argmax(dim=1) == labels).float())
        self.loss.update(F.cross_entropy(logits, labels, reduction="none"))
        self.log("val/accuracy", self.accuracy, prog_bar=True, batch_size=len(labels))
        self.log("val/loss", self.loss, batch_size=len(labels))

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
