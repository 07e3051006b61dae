"""Top-1 of converted models after calibration and after QAT, beside torch.ao FX and NNCF.

All get the same float model, calibration batches, training steps and schedule. Results are kept in --cache, so
a run that is stopped carries on.
"""

import argparse
import functools
import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import peers
import torch
from fine_tuning import MODELS, Images, accuracy, fine_tuned, train
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.ao import quantization

import qat
from qat.config.schedule import FREEZE_BN_SHARE, FREEZE_OBSERVERS_SHARE

CALIBRATION_BATCHES = 8
Run = Callable[[Tensor], Tensor]


@dataclass
class Task:
    images: Images
    batches: list[Tensor]
    epochs: int
    lr: float
    seed: int

    def train(self, model: nn.Module, freeze_bn: Callable[[], object], freeze_ranges: Callable[[], object]) -> None:
        pending = [(FREEZE_BN_SHARE, freeze_bn), (FREEZE_OBSERVERS_SHARE, freeze_ranges)]

        def at(done: float) -> None:
            if pending and done >= pending[0][0]:
                pending.pop(0)[1]()

        if self.epochs:
            torch.manual_seed(self.seed)  # The same batches, whatever the preparation has drawn.
            train(model, self.images, self.epochs, self.lr, at)


def _hold_statistics(model: nn.Module) -> None:
    for module in model.modules():
        module.training &= not isinstance(module, nn.BatchNorm2d)


def in_float(model: nn.Module, task: Task) -> Run:
    task.train(model, lambda: _hold_statistics(model), list)
    return model.eval()


def ours(model: nn.Module, task: Task, **settings: object) -> Run:
    example = task.batches[0][:2]
    qat.calibrate(qat.prepare(model, qat.QConfig.static(**settings), example), task.batches)

    def freeze_bn() -> None:
        if settings.get("weight_bits") == 4:  # As the callback does.
            qat.reestimate_batch_norm(model, task.batches)
        qat.set_phase(model, freeze_bn=True)

    task.train(model, freeze_bn, lambda: qat.set_phase(model, observe=False))
    with TemporaryDirectory() as folder:
        qat.export(model, path := Path(folder, "model.onnx"), example, runtimes="onnxruntime")
        return qat.load(path)


def _with_plain_batch_norm(model: nn.Module) -> nn.Module:
    """FX traces into timm's own BN class and bakes its train mode in, which leaves the converted model at chance."""
    for name, module in list(model.named_modules()):
        if isinstance(module, BatchNormAct2d):
            plain = nn.BatchNorm2d(module.num_features, module.eps, module.momentum)
            plain.load_state_dict(module.state_dict())
            model.set_submodule(name, nn.Sequential(plain, module.act))
    return model


def fx(model: nn.Module, task: Task) -> Run:
    if not task.epochs:
        return peers.fx_calibrated(model, task.batches)
    model = peers.fx_training(_with_plain_batch_norm(model), task.batches[0])

    def freeze_bn() -> None:
        _hold_statistics(model.apply(torch.ao.nn.intrinsic.qat.freeze_bn_stats))

    task.train(model, freeze_bn, lambda: model.apply(quantization.disable_observer))
    return quantization.quantize_fx.convert_fx(model.eval())


def nncf(model: nn.Module, task: Task) -> Run:
    model = peers.nncf_quantized(model, task.batches)
    task.train(model, lambda: _hold_statistics(model), list)
    return peers.in_openvino(model, task.batches[0])


METHODS = {
    "float": in_float,
    "qat": ours,
    "fx": fx,
    "nncf": nncf,
    "4-bit": functools.partial(ours, weight_bits=4),
    "no-equalize": functools.partial(ours, equalize=False),
    "no-bias-correction": functools.partial(ours, correct_bias=False),
    "no-rounding": functools.partial(ours, tune_rounding=False),
    "min-max": functools.partial(ours, calibration="min_max"),
    "percentile": functools.partial(ours, calibration="percentile"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="a folder with train/CLASS/ and val/CLASS/")
    parser.add_argument("--models", nargs="*", default=list(MODELS), choices=MODELS)
    parser.add_argument("--methods", nargs="*", default=["float", "qat", "fx", "nncf"], choices=METHODS)
    parser.add_argument("--epochs", type=int, nargs="*", default=[0, 1], help="0 is calibration alone")
    parser.add_argument("--seeds", type=int, nargs="*", default=[0])
    parser.add_argument("--lr", type=float, default=2e-4)
    parser.add_argument("--size", type=int, default=96)
    parser.add_argument("--cache", type=Path, default=Path("runs/accuracy"))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    images, held_out = (Images(options.root / part, options.size, part == "train") for part in ("train", "val"))

    def score(name: str, method: str, epochs: int, seed: int) -> str:
        file = options.cache / f"{name}-{options.size}-{method}-{epochs}-{options.lr}-{seed}.json"
        if not file.exists():
            model = fine_tuned(name, images, options.cache)
            torch.manual_seed(seed)
            task = Task(images, list(images.inputs(CALIBRATION_BATCHES)), epochs, options.lr, seed)
            file.write_text(json.dumps(accuracy(METHODS[method](model, task), held_out)))
        return f"{json.loads(file.read_text()):.2f}"

    print(f"| model | epochs | {' | '.join(options.methods)} |\n|{' --- |' * (len(options.methods) + 2)}")
    for epochs in options.epochs:
        for name in options.models:
            cells = (", ".join(score(name, m, epochs, seed) for seed in options.seeds) for m in options.methods)
            print(f"| {name} | {epochs} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
