"""Unmodified models of many kinds, with random weights, and a batch of inputs for each."""

from collections.abc import Callable
from typing import Any

import timm
import torch
import torchvision
import transformers
from torch import Tensor, nn

#: Keyword inputs, or one tensor, for a batch size and a flag that asks for another length.
Inputs = Callable[[int, bool], Any]


def _block(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList([_block(3, 32), _block(32, 64), _block(64, 128)])
        self.up = nn.ModuleList([nn.ConvTranspose2d(128, 64, 2, 2), nn.ConvTranspose2d(64, 32, 2, 2)])
        self.merge = nn.ModuleList([_block(128, 64), _block(64, 32)])
        self.head = nn.Conv2d(32, 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block in self.down:
            x = block(nn.functional.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1], strict=True):
            x = merge(torch.cat([up(x), skip], dim=1))
        return self.head(x)


class Recommender(nn.Module):
    """Bags of ids and dense features, with their pairwise products."""

    def __init__(self) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(5000, 64, mode="sum") for _ in range(3))
        self.bottom = nn.Sequential(nn.Linear(13, 256), nn.ReLU(), nn.Linear(256, 64), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(80, 512), nn.ReLU(), nn.Linear(512, 1), nn.Sigmoid())

    def forward(self, dense: Tensor, ids: Tensor) -> Tensor:
        features = torch.stack([self.bottom(dense), *(bag(ids[:, i]) for i, bag in enumerate(self.bags))], dim=1)
        return self.top(torch.cat([features[:, 0], torch.bmm(features, features.mT).flatten(1)], dim=1))


def _tensor(*shape: int) -> Inputs:
    return lambda batch, longer: torch.randn(batch, *shape)


def _tokens(batch: int, longer: bool) -> dict[str, Tensor]:
    ids = torch.randint(5, 1000, (batch, 37 if longer else 24))
    mask = torch.ones_like(ids)
    mask[1:, -5:] = 0
    return {"input_ids": ids, "attention_mask": mask}


def _with_decoder(inputs: Inputs) -> Inputs:
    return lambda batch, longer: {**inputs(batch, longer), "decoder_input_ids": torch.randint(5, 1000, (batch, 6))}


def _hugging_face(kind: str, **settings: Any) -> Callable[[], nn.Module]:
    model = getattr(transformers, kind)
    return lambda: model(model.config_class(**settings))


def _torchvision(name: str, size: int = 128, **options: Any) -> tuple[Callable[[], nn.Module], Inputs]:
    return lambda: torchvision.models.get_model(name, **options), _tensor(3, size, size)


def _timm(name: str, size: int = 224) -> tuple[Callable[[], nn.Module], Inputs]:
    return lambda: timm.create_model(name), _tensor(3, size, size)


def _encoder() -> nn.Module:
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), 4)


_LLAMA = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 3, "num_attention_heads": 4}

MODELS: dict[str, tuple[Callable[[], nn.Module], Inputs]] = {
    "ResNet-18": _torchvision("resnet18"),
    "MobileNetV2": _torchvision("mobilenet_v2"),
    "MobileNetV3-Small": _torchvision("mobilenet_v3_small"),
    "EfficientNet-B0": _torchvision("efficientnet_b0"),
    "ViT-Tiny": _timm("vit_tiny_patch16_224"),
    "U-Net": (UNet, _tensor(3, 64, 64)),
    "DistilBERT": (_hugging_face("DistilBertForSequenceClassification"), _tokens),
    "GPT-2": (_hugging_face("GPT2LMHeadModel"), _tokens),
    "nn.TransformerEncoder": (_encoder, lambda batch, longer: torch.randn(batch, 37 if longer else 24, 256)),
    "ShuffleNetV2": _torchvision("shufflenet_v2_x0_5"),
    "SqueezeNet": _torchvision("squeezenet1_1"),
    "GoogLeNet": _torchvision("googlenet", init_weights=True),
    "RegNetY-400MF": _torchvision("regnet_y_400mf"),
    "LR-ASPP": _torchvision("lraspp_mobilenet_v3_large", weights_backbone=None),
    "R3D-18": (lambda: torchvision.models.get_model("r3d_18"), _tensor(3, 4, 32, 32)),
    "ConvNeXt-Atto": _timm("convnext_atto", 128),
    "Swin-Tiny": _timm("swin_tiny_patch4_window7_224"),
    "MobileViT-XXS": _timm("mobilevit_xxs", 128),
    "BERT, 3 layers": (_hugging_face("BertForMaskedLM", num_hidden_layers=3), _tokens),
    "Llama, 3 layers": (_hugging_face("LlamaForCausalLM", **_LLAMA), _tokens),
    "T5, 2 + 2 layers": (_hugging_face("T5ForConditionalGeneration", num_layers=2), _with_decoder(_tokens)),
    "wav2vec 2.0, 3 layers": (
        _hugging_face("Wav2Vec2ForCTC", num_hidden_layers=3),
        lambda batch, longer: torch.randn(batch, 11000 if longer else 8000),
    ),
    "Whisper-Tiny": (
        _hugging_face("WhisperForConditionalGeneration", max_source_positions=100),
        _with_decoder(lambda batch, longer: {"input_features": torch.randn(batch, 80, 200)}),
    ),
    "Recommender": (
        Recommender,
        lambda batch, longer: {"dense": torch.randn(batch, 13), "ids": torch.randint(5000, (batch, 3, 4))},
    ),
}
