"""The host's work in a training step, on models so thin that arithmetic is free. A fast GPU would wait for just this.

Launches and host reads are counted on the tests' stand-in accelerator, where no kernel is compiled.
"""

import argparse
import copy
import functools
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import timm
import torch
import torchvision
import transformers
from contest import Logits
from timing import compile_early, interleaved_seconds, machine, training_step
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import qat

sys.path.append(str(Path(__file__).parents[1] / "tests" / "helpers"))
import stand_in


def _mobilenet() -> nn.Module:
    model = torchvision.models.mobilenet_v2(width_mult=0.05, round_nearest=2)
    model.features[-1] = torchvision.ops.Conv2dNormActivation(16, 16, 1, activation_layer=nn.ReLU6)
    model.classifier[-1] = nn.Linear(16, 10)
    return model


def _bert() -> nn.Module:
    sizes = {"vocab_size": 64, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 64}
    return Logits(transformers.BertForSequenceClassification(transformers.BertConfig(**sizes, num_labels=10)))


_timm = functools.partial(timm.create_model, num_classes=10)
#: Each has the layers of the real model.
MODELS: dict[str, Callable[[], nn.Module]] = {
    "resnet50": lambda: _timm("resnet50", channels=(2, 4, 6, 8)),
    "mobilenet_v2": _mobilenet,
    "vit": lambda: _timm("vit_base_patch16_224", img_size=16, patch_size=8, embed_dim=16, num_heads=2),
    "bert": _bert,
}


def build(name: str) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    model = MODELS[name]().train()
    x = torch.randint(64, (2, 4)) if name == "bert" else torch.randn(2, 3, *[16 if name == "vit" else 8] * 2)
    torch.optim.swa_utils.update_bn([torch.randn(64, *x.shape[1:])], model)
    return model, x


def pair(model: nn.Module, x: Tensor, frozen: bool, calibrated: bool) -> dict[str, nn.Module]:
    """The float model and the prepared one, whose batch norms are in the same state."""
    plain, prepared = copy.deepcopy(model), qat.prepare(copy.deepcopy(model), qat.QConfig.static(), x)
    if calibrated:
        qat.calibrate(
            prepared, [x.repeat_interleave(32, 0) if x.dtype == torch.long else torch.randn(64, *x.shape[1:])]
        )
    for module in plain.modules():
        if frozen and isinstance(module, nn.BatchNorm2d):
            module.training = False
    return {"float": plain, "qat": qat.set_phase(prepared, freeze_bn=frozen)}


class Launches(TorchDispatchMode):
    """Counts the ops that start a kernel. Views and allocations do not."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not (func.is_view or "empty" in func.__name__ or "_unsafe_view" in func.__name__)
        return func(*args, **(kwargs or {}))


def on_stand_in(model: nn.Module, x: Tensor) -> tuple[int, int]:
    """(launches, host reads) of one step."""
    step = training_step(model.to(stand_in.DEVICE), x.to(stand_in.DEVICE), foreach=True)
    for _ in range(5):
        step()
    stand_in.host_reads.clear()
    with Launches() as launches:
        step()
    return launches.count, stand_in.host_reads.total()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--calibrated", action="store_true", help="with calibration's factors, nudges and corrections")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    compile_early()
    torch.set_num_threads(1)
    torch.backends.mkldnn.enabled = False  # Its set-up would count as float's host time, and a GPU has none of it.
    print(f"{machine()}\n\n| model | float | fp32 | bf16 | launches | host reads |\n|{' --- |' * 6}")
    for name in options.models:
        model, x = build(name)
        for frozen in (False, True)[: 1 + any(isinstance(module, nn.BatchNorm2d) for module in model.modules())]:
            models = pair(model, x, frozen, options.calibrated)
            steps = {
                (who, bf16): training_step(m, x, bf16, foreach=True) for who, m in models.items() for bf16 in (0, 1)
            }
            seconds = interleaved_seconds(steps, options.rounds, warmup=5)
            ratios = " | ".join(f"{seconds['qat', bf16] / seconds['float', bf16]:.2f}" for bf16 in (0, 1))
            (plain, _), (launches, reads) = (on_stand_in(each, x) for each in models.values())
            cells = f"{1000 * seconds['float', 0]:.0f} ms | {ratios} | {launches / plain:.2f} | {reads}"
            print(f"| {name}{', BN frozen' * frozen} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
