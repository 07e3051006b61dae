"""The models that the speed comparisons use, with random weights."""

import timm
import torch
import torchvision
import transformers
from torch import Tensor, nn

TRANSFORMERS = ("vit_tiny", "distilbert", "bert_base")


class Logits(nn.Module):
    """One tensor in and one out, as the peers' tracers need."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(ids).logits


def build(name: str, batch: int, size: int, tokens: int = 64) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    if "bert" in name:
        config = transformers.DistilBertConfig if name == "distilbert" else transformers.BertConfig
        model = transformers.AutoModelForSequenceClassification.from_config(config(num_labels=10))
        return Logits(model).train(), torch.randint(1000, (batch, tokens))
    x = torch.randn(batch, 3, size, size)
    if name == "vit_tiny":
        return timm.create_model("vit_tiny_patch16_224", img_size=size), x
    model = torchvision.models.get_model(name)
    # Frozen BN needs real statistics, or the activations decay to denormals.
    torch.optim.swa_utils.update_bn([torch.randn(8, 3, size, size)], model)
    return model, x
