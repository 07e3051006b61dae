"""A training step beside float and torch.ao's FX QAT, each in its better memory format."""

import argparse
import copy
import warnings

import torch
import torchvision
from timing import interleaved_seconds, machine, training_step
from torch import nn
from torch.ao.quantization import get_default_qat_qconfig_mapping
from torch.ao.quantization.quantize_fx import prepare_qat_fx

import qat


def ours(model: nn.Module, x: torch.Tensor, freeze_bn: bool = False) -> nn.Module:
    qat.prepare(model, example_inputs=(x,))
    return qat.set_phase(model, freeze_bn=freeze_bn)


CONTENDERS = {
    "float": lambda model, x: model,
    "qat": ours,
    "qat, BN frozen": lambda model, x: ours(model, x, freeze_bn=True),
    "torch.ao FX": lambda model, x: prepare_qat_fx(model, get_default_qat_qconfig_mapping("x86"), (x,)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet18", "mobilenet_v2"])
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print(f"{machine(options.device)}; batch {options.batch}, {options.size} px, fp32\n")
    print(f"| model | {' | '.join(CONTENDERS)} |\n|{' --- |' * (len(CONTENDERS) + 1)}")
    for name in options.models:
        model = torchvision.models.get_model(name).to(options.device)
        x = torch.randn(options.batch, 3, options.size, options.size, device=options.device)
        with torch.no_grad():
            for _ in range(30):  # Frozen BN needs real statistics, or the activations decay to denormals.
                model(x[:4])
        steps = {}
        for layout in (torch.contiguous_format, torch.channels_last):
            laid_out = x.contiguous(memory_format=layout)
            for contender, prepare in CONTENDERS.items():
                prepared = prepare(copy.deepcopy(model).to(memory_format=layout), laid_out)
                steps[contender, layout] = training_step(prepared, laid_out)
        seconds = interleaved_seconds(steps, options.rounds)
        best = {c: min(time for (contender, _), time in seconds.items() if contender == c) for c in CONTENDERS}
        cells = (f"{1000 * time:.0f} ms ({time / best['float']:.2f})" for time in best.values())
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
