"""Trains a causal language model to predict the next token, and scores it by perplexity."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics import MeanMetric

from qat.tasks.huggingface import load_config, with_generation_config
from qat.tasks.libraries import loading_failed, optional_library
from qat.tasks.task import Decay, MakeOptimizer, RecipeTask


def huggingface_language_model(name: str, pretrained: bool = True) -> nn.Module:
    """A Hugging Face causal language model. Code that comes with a model is never run.

    Args:
        name: A model on the Hub, or a folder.
        pretrained: Whether to load its weights.
    """
    library, config = optional_library("transformers"), load_config(name)
    config.use_cache = False
    settings = {"dtype": torch.float32, "trust_remote_code": False}
    try:
        if pretrained:
            return library.AutoModelForCausalLM.from_pretrained(
                name, use_kernels=False, config=config, **settings
            ).train()
        model = library.AutoModelForCausalLM.from_config(config, **settings)
    except (OSError, ValueError) as error:
        raise loading_failed(name, error) from error
    return with_generation_config(model, name)


class _Perplexity(MeanMetric):
    """From each token's loss. torchmetrics' own would take a second softmax over the vocabulary."""

    higher_is_better: Any = False

    def compute(self) -> Tensor:
        return super().compute().exp()


class LanguageModeling(RecipeTask):
    """A batch is a dict with `input_ids`, in which no token is padding."""

    monitor = "val/perplexity"

    def __init__(
        self, model: nn.Module, optimizer: MakeOptimizer, warmup_share: float = 0.05, lr_decay: Decay = "cosine"
    ) -> None:
        super().__init__(model, optimizer, warmup_share, lr_decay)
        self.perplexity = _Perplexity(nan_strategy="disable")

    def _losses(self, batch: Any) -> Tensor:
        logits = self.model(**batch)[0].float()
        # The last token has no next one. Cutting it from the logits would copy them.
        following = F.pad(batch["input_ids"][:, 1:], (0, 1), value=-100)
        return F.cross_entropy(logits.flatten(0, 1), following.flatten(), reduction="none").view_as(following)[:, :-1]

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        loss = self._losses(batch).mean()
        self.log("train/loss", loss, prog_bar=True, batch_size=len(batch["input_ids"]))
        return loss

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self.perplexity.update(self._losses(batch))
        self.log("val/perplexity", self.perplexity, prog_bar=True, batch_size=len(batch["input_ids"]))
