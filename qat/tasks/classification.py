"""The LightningModule that recipes train a plain classifier with."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics import MeanMetric

from qat.support.errors import DataError
from qat.support.examples import Example, as_example
from qat.support.pytree import tensors_in
from qat.tasks.task import Decay, MakeOptimizer, RecipeTask

_LABEL_KEYS = ("labels", "label")


def split_batch(batch: Any) -> tuple[Example, Tensor | None]:
    """A batch is (inputs..., labels), a mapping of keyword inputs with `labels` or `label`, or inputs alone."""
    if isinstance(batch, Mapping) and (key := next((k for k in _LABEL_KEYS if k in batch), None)):
        return Example((), {name: value for name, value in batch.items() if name != key}), batch[key]
    if isinstance(batch, tuple | list) and len(batch) > 1:
        return Example(tuple(batch[:-1]), {}), batch[-1]
    return as_example(batch), None


class Classification(RecipeTask):
    monitor = "val/accuracy"

    def __init__(
        self,
        model: nn.Module,
        optimizer: MakeOptimizer,
        label_smoothing: float = 0.0,
        warmup_share: float = 0.05,
        lr_decay: Decay = "cosine",
        channels_last: bool = False,
    ) -> None:
        super().__init__(model, optimizer, warmup_share, lr_decay)
        for module in model.modules() if channels_last else ():
            if isinstance(module, nn.Conv2d):
                module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.label_smoothing = label_smoothing
        self.accuracy, self.loss = MeanMetric(), MeanMetric(nan_strategy="disable")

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
