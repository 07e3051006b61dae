"""How much of the loss that calibration leaves at 4 bits QAT wins back, and torchao's QAT on the same batches.

Both learn from the float model with no labels, with the same loss, schedule and number of steps.
"""

import argparse
import copy
import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import scoring
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import qat
from qat.support.examples import as_example
from qat.tuning.label_free import distill

GROUP_SIZE = 32


def ours(subject: scoring.Subject, steps: int, rate: float | None, in_groups: bool) -> None:
    qconfig = replace(qat.QConfig.static(weight_bits=4, group_size=GROUP_SIZE if in_groups else None), scheme="auto")
    model = qat.prepare(copy.deepcopy(subject.model), qconfig, subject.calibration[0][:1])
    teacher = qat.Teacher(model)
    print(f"| qat | 0 | {subject.score(qat.calibrate(model, subject.calibration).eval())} |", flush=True)
    *calls, first, second = map(as_example, subject.training)
    distill(model, teacher, calls, [first, second], steps, rate)  # What `qat quantize steps=N` runs.
    print(f"| qat | {steps} | {subject.score(model)} |", flush=True)


def _with_linear_layers(model: nn.Module) -> nn.Module:
    """torchao knows only `nn.Linear`, and GPT-2 has a class of its own."""
    from transformers.pytorch_utils import Conv1D

    for name, module in list(model.named_modules()):
        if isinstance(module, Conv1D):
            linear = nn.Linear(*module.weight.shape)
            linear.load_state_dict({"weight": module.weight.T, "bias": module.bias})
            model.set_submodule(name, linear)
    return model


def torchao(subject: scoring.Subject, steps: int, rate: float) -> None:
    """Its int8 per-token activations and int4 weights in groups, for the linear layers and the tables."""
    from torchao.quantization import quantize_
    from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

    model = _with_linear_layers(copy.deepcopy(subject.model))
    weights = IntxFakeQuantizeConfig(torch.int4, group_size=GROUP_SIZE)
    activations = IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False)
    quantize_(model, QATConfig(activation_config=activations, weight_config=weights))
    quantize_(model, QATConfig(weight_config=weights), lambda module, name: isinstance(module, nn.Embedding))
    print(f"| torchao | 0 | {subject.score(model)} |", flush=True)
    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (0.1 * steps), (1 + math.cos(math.pi * step / steps)) / 2)
    )
    batches = subject.training[:-2]
    generator, epochs = torch.Generator().manual_seed(0), math.ceil(steps / len(batches))
    for index in torch.cat([torch.randperm(len(batches), generator=generator) for _ in range(epochs)])[:steps]:
        with torch.no_grad():
            target = _log_chances(subject.model, batches[index])
        F.kl_div(_log_chances(model, batches[index]), target, reduction="batchmean", log_target=True).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    print(f"| torchao | {steps} | {subject.score(model)} |", flush=True)


def _log_chances(model: Callable[[Tensor], dict[str, Tensor]], ids: Tensor) -> Tensor:
    return model(ids)["logits"].flatten(0, 1).log_softmax(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=[*scoring.IMAGE_MODELS, *scoring.LANGUAGE_MODELS])
    parser.add_argument("--images", type=Path, help="a folder of ImageNet photos, each named after its class's index")
    parser.add_argument("--texts", type=Path, nargs="+", help="the text to train on, and then those to score on")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rate", type=float, help="Adam's. By default ours follows each weight, and torchao's is 1e-4")
    parser.add_argument("--methods", nargs="+", default=["qat", "torchao"], choices=["qat", "torchao"])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if reads_text := options.model in scoring.LANGUAGE_MODELS:
        subject = scoring.language_model(options.model, options.texts[0], options.texts[1:])
    else:
        subject = scoring.classifier(options.model, options.images, unscored=250)
    if "qat" in options.methods:
        ours(subject, options.steps, options.rate, in_groups=reads_text)
    if "torchao" in options.methods and reads_text:
        torchao(subject, options.steps, options.rate or 1e-4)


if __name__ == "__main__":
    main()
