"""Scenarios that test_devices.py runs on the stand-in accelerator. Each returns what the test then judges."""

import sys
import traceback
from types import SimpleNamespace

import lightning as L
import stand_in
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from nets import Lit, Rotary, images, loader, step, trainer, uneven
from stand_in import DEVICE, host_reads
from torch import nn

import qat
from qat import QuantizationAwareTraining as Qat


def on_cpu(state):
    return {key: value.cpu().clone() for key, value in state.items()}


def refuses_and_counts():
    x = torch.ones(3, device=DEVICE)
    host_reads.clear()
    total = float((x + 1).sum())
    try:
        x + torch.ones(3)
    except RuntimeError as error:
        return total, sum(host_reads.values()), str(error)


class Habits(Lit):
    """What modules that are written for a GPU do, and what a CPU forgives."""

    def __init__(self):
        super().__init__()
        self.rotary = Rotary()
        self.devices = []

    def forward(self, x):
        return self.net(self.rotary(x) - torch.zeros(3, 1, 1, device=self.device))

    def setup(self, stage):
        self.class_weights = torch.tensor([1.0, 2.0, 1.0, 1.0], device=self.device)
        self.helper = SimpleNamespace(offsets=torch.zeros(4, device=self.device))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0].flip(-1)) + self.helper.offsets, batch[1], self.class_weights)

    def validation_step(self, batch, batch_idx):
        VALIDATED_ON.add(batch[0].device.type)
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1], self.class_weights))


VALIDATED_ON = set()


class ReadsPerStep(L.Callback):
    def __init__(self):
        self.reads = []

    def on_train_batch_start(self, *args):
        host_reads.clear()

    def on_train_batch_end(self, *args):
        self.reads.append({line: count for line, count in host_reads.items() if "/qat/" in line})


def whole_path():
    """Float epochs, calibration, quantized epochs, a save, a resume and the export."""

    def fit(epochs, *extra, **options):
        torch.manual_seed(0)
        module, quantizing = Habits(), Qat(quantize_at=1, freeze_bn_at=3, freeze_observers_at=3.5, calibration_steps=3)
        saving = ModelCheckpoint(".", f"after{epochs}", enable_version_counter=False)
        fitting = trainer(*extra, quantizing, qat.Resumable(), saving, max_epochs=epochs, **stand_in.settings())
        fitting.fit(module, loader(shuffle=True), loader(), **options)
        return module, quantizing

    class Start(ReadsPerStep):
        on_train_batch_end = L.Callback.on_train_batch_end

    class End(ReadsPerStep, L.pytorch.callbacks.Checkpoint):
        on_train_batch_start = L.Callback.on_train_batch_start

    unbroken, _ = fit(4, Start(), counting := End())
    fit(2)
    VALIDATED_ON.clear()
    resumed, quantizing = fit(4, export := qat.Int8Export("export"), ckpt_path="after2.ckpt")
    return {
        "unbroken": on_cpu(unbroken.state_dict()),
        "resumed": on_cpu(resumed.state_dict()),
        "reads": counting.reads,
        "calibration": quantizing.calibration,
        "report": dict(export.report),
        "validated_on": VALIDATED_ON,
        "simulated": resumed.to(DEVICE).eval()(images().to(DEVICE)).detach().cpu(),
    }


def few_bits_and_distillation():
    module = Habits()
    # The teacher's BN statistics need some epochs to catch up with its batches.
    callback = Qat(qat.QConfig.static(weight_bits=4), quantize_at=5, distill=True, freeze_oscillations=True)
    trainer(callback, export := qat.Int8Export("few"), max_epochs=7, **stand_in.settings()).fit(
        module, loader(), loader()
    )
    return dict(export.report)


class Weighted(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.net, self.place = uneven().to(device), device
        self.gains, self.nested = (
            torch.arange(10.0, device=device),
            SimpleNamespace(shift=[torch.ones(10, device=device)]),
        )

    def forward(self, x):
        return self.net(x) * self.gains + self.nested.shift[0] + torch.ones(10, device=self.place)


def plain_api():
    """The same model, calibrated and trained on the CPU and on the device."""
    results = []
    for device in (torch.device("cpu"), DEVICE):
        torch.manual_seed(0)
        model = qat.calibrate(qat.prepare(Weighted(device), None, images()), [images(64)])
        step(model, images().to(device), torch.optim.SGD(model.parameters(), 1e-4))
        qat.describe(model)
        qat.export(model, f"{device.type}.onnx", images(), runtimes="onnxruntime")
        results.append((model.eval()(images().to(device)).detach().cpu(), model.gains.device.type))
    return results


if __name__ == "__main__":
    results = {}
    for name in sys.argv[1:]:
        try:
            results[name] = globals()[name]()
        except Exception:
            traceback.print_exc()
            sys.exit(1)
    torch.save(results, "results.pt")
