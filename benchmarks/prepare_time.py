"""How long `prepare` takes, on two common models and as depth grows."""

import time

import torch
import torchvision
import transformers
from timing import machine
from torch import nn

import qat
from qat.tasks.models import ResidualBlock


def main() -> None:
    ids, image = torch.randint(1000, (1, 128)), torch.randn(1, 3, 224, 224)
    cases = {
        "ResNet-50, 224 px": (torchvision.models.resnet50(), image),
        "BERT-base, 128 tokens": (transformers.BertModel(transformers.BertConfig()), ids),
    }
    for depth in (10, 100, 1000):
        blocks = nn.Sequential(*(ResidualBlock(8, 8, 1) for _ in range(depth)))
        cases[f"{depth} residual blocks"] = blocks, torch.randn(1, 8, 8, 8)
    qat.prepare(nn.Linear(2, 2), example_inputs=torch.ones(1, 2))  # Leaves imports out.
    print(machine())
    for name, (model, x) in cases.items():
        start = time.perf_counter()
        qat.prepare(model, example_inputs=(x,))
        print(f"{name}: {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    main()
