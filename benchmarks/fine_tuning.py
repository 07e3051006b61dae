"""Pretrained timm models, fine-tuned in float on a folder of small images: the start of every accuracy run."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

BATCH = 64
MODELS = {
    "MobileNetV2": "mobilenetv2_100.ra_in1k",
    "EfficientNet-B0": "efficientnet_b0.ra_in1k",
    "MobileNetV3-Small": "mobilenetv3_small_100.lamb_in1k",
    "ResNet-18": "resnet18.a1_in1k",
}
_MEAN, _STD = (torch.tensor(v).view(3, 1, 1) for v in (timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD))


class Images(torch.utils.data.Dataset):
    """A folder of class folders, held in memory and enlarged batch by batch."""

    def __init__(self, folder: Path, size: int, flips: bool) -> None:
        files = torchvision.datasets.ImageFolder(folder, torchvision.transforms.PILToTensor())
        self.pixels = torch.stack([image for image, _ in files])
        self.labels, self.classes, self.size, self.flips = torch.tensor(files.targets), files.classes, size, flips

    def __len__(self) -> int:
        return len(self.labels)

    def __getitems__(self, indices: list[int]) -> tuple[Tensor, Tensor]:
        x = (self.pixels[indices] / 255 - _MEAN) / _STD
        if self.flips:
            x = torch.where(torch.rand(len(x), 1, 1, 1) < 0.5, x.flip(3), x)
        x = F.interpolate(x.contiguous(memory_format=torch.channels_last), self.size, mode="bilinear")
        return x, self.labels[indices]

    def loader(self) -> torch.utils.data.DataLoader:
        return torch.utils.data.DataLoader(self, BATCH, shuffle=self.flips, drop_last=self.flips, collate_fn=tuple)

    def inputs(self, batches: int) -> Iterator[Tensor]:
        return (x for _, (x, _) in zip(range(batches), self.loader(), strict=False))


@torch.no_grad()
def accuracy(run: Callable[[Tensor], Tensor], images: Images) -> float:
    return 100 * sum(int((run(x).argmax(1) == y).sum()) for x, y in images.loader()) / len(images)


def train(model: nn.Module, images: Images, epochs: int, lr: float, at: Callable[[float], object] = float) -> nn.Module:
    """AdamW with warm-up and cosine decay, as the classification task has them. `at` gets the share done."""
    steps = epochs * len(images.loader())
    optimizer, warmup = torch.optim.AdamW(model.parameters(), lr, weight_decay=0.01), 0.05 * steps
    model.train()
    for step, (x, y) in enumerate(batch for _ in range(epochs) for batch in images.loader()):
        at(step / steps)
        decayed = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
        optimizer.param_groups[0]["lr"] = lr * (min((step + 1) / warmup, 1) if step < warmup else decayed)
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def fine_tuned(name: str, images: Images, cache: Path, epochs: int = 3, lr: float = 1e-3) -> nn.Module:
    file = cache / f"{name}-{images.size}.pt"
    torch.manual_seed(0)
    model = timm.create_model(MODELS[name], pretrained=not file.exists(), num_classes=len(images.classes))
    model.to(memory_format=torch.channels_last)
    if not file.exists():
        nn.init.zeros_(model.get_classifier().weight)  # A random head's first gradients damage the features.
        cache.mkdir(parents=True, exist_ok=True)
        torch.save(train(model, images, epochs, lr).state_dict(), file)
    model.load_state_dict(torch.load(file))
    return model.eval()
