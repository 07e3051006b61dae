import json
import os
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import callbacks
from nets import HELPERS, Lit, Net, images, loader, ranges, relative_error, same_state, sites, snapshot, trainer
from torch import nn

import qat
from qat import Event, Int8Export
from qat import QuantizationAwareTraining as Qat
from qat.engine.simulation.simulation import simulation_of


class Phases(L.Callback):
    """One letter per batch: Float, Calibrating, Quantized, frozen BN, or X for observers off."""

    def __init__(self, module="net.stem"):
        self.module, self.seen = module, ""

    def on_train_batch_end(self, trainer, pl_module, *args):
        phase = simulation_of(pl_module).phases[self.module]
        quantized = "X" if not phase.observe else "B" if phase.freeze_bn else "Q"
        self.seen += quantized if phase.fake_quant else "C" if phase.observe else "F"


def report():
    return json.loads(Path("export/report.json").read_text())


@pytest.mark.parametrize(
    ("settings", "length", "expected"),
    [
        ({"quantize_at": 1, "freeze_bn_at": 2, "freeze_observers_at": 3}, {"max_epochs": 4}, "FFCCQQQQBBBBXXXX"),
        ({}, {"max_epochs": 2}, "QQQQQQBX"),
        ({}, {"max_epochs": -1, "max_steps": 10}, "QQQQQQQBBX"),
        ({"quantize_at": 1, "freeze_observers_at": 1}, {"max_epochs": 2}, "FFCCXXXX"),
        ({"quantize_at": 2}, {"max_epochs": 3, "accumulate_grad_batches": 2}, "FFFFCCCCQQQQ"),
        (
            {"events": [Event(step=3, fake_quant=True), Event(epoch=1.25, observe=False), Event(step=6, observe=True)]},
            {"max_epochs": 2},
            "FCCQQXQQ",
        ),
    ],
)
def test_the_phase_follows_the_schedule(settings, length, expected):
    phases = Phases()
    trainer(Qat(**settings, calibration_steps=2), phases, **length).fit(Lit(), loader())
    assert phases.seen == expected


def test_an_event_can_be_scoped():
    head, stem = Phases("net.head"), Phases()
    events = [Event(epoch=0, fake_quant=True, scope="net.head"), Event(epoch=1, fake_quant=True)]
    trainer(Qat(events=events, calibration_steps=1), head, stem).fit(Lit(), loader())
    assert (head.seen, stem.seen) == ("QQQQQQQQ", "FFFCQQQQ")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quantize_at": 2}, "never quantizes"),
        ({"freeze_observers_at": 0}, "before anything was seen"),
        ({"quantize_at": 1, "freeze_observers_at": 0}, "before anything was seen"),
        ({"events": [Event(epoch=1, freeze_bn=True, scope="net.nrom")]}, "Did you mean 'net.norm'"),
        ({"mapping": qat.QConfigMapping().set_module_name("head", None)}, "Did you mean 'net.head'"),
        ({"modules": "nte"}, "Did you mean 'net'"),
    ],
)
def test_an_impossible_setting_fails_before_training(settings, message):
    fitting = trainer(Qat(**settings))
    with pytest.raises(qat.QatError, match=message):
        fitting.fit(Lit(), loader())
    assert fitting.global_step == 0


@pytest.mark.slow
def test_a_checkpoint_opens_in_every_way():
    module, saving = Lit(), callbacks.ModelCheckpoint(".", "last")
    fitting = trainer(Qat(), saving)
    fitting.fit(module, loader(), loader())
    torch.load("last.ckpt", weights_only=True)
    expected = module.eval()(images())
    assert torch.equal(qat.restore(Lit(), "last.ckpt").eval()(images()), expected)
    scores = [
        t.test(m, loader(), verbose=False, **k)
        for t, m, k in [(fitting, module, {}), (trainer(Qat()), Lit(), {"ckpt_path": "last.ckpt"})]
    ]
    assert scores[0] == scores[1]
    code = "import nets; print(float(nets.Lit.load_from_checkpoint('last.ckpt').net.head.bias.detach()[0]))"
    env = {**os.environ, "PYTHONPATH": str(HELPERS)}
    printed = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, check=True).stdout
    assert float(printed) == float(module.net.head.bias.detach()[0])


@pytest.mark.slow
def test_fit_test_and_fit_again():
    module, shared = Lit(), [Qat(), Int8Export()]
    first = trainer(*shared)
    first.fit(module, loader(), loader())
    before = snapshot(module)
    first.test(module, loader(), verbose=False)
    assert same_state(before, snapshot(module))
    trainer(*shared).fit(module, loader(), loader())
    assert relative_error(qat.load("export/model.onnx")(images()), module.eval()(images())) < 0.02
    assert not same_state(before, snapshot(module))
    assert set(report()["metrics"]["int8"]) == {"val_loss"}


def test_validation_and_the_sanity_check_move_no_range():
    found = []
    for scale in (1, 100):
        torch.manual_seed(0)
        trainer(Qat(freeze_observers_at=9), num_sanity_val_steps=2).fit(module := Lit(), loader(), loader(scale=scale))
        found.append(ranges(module))
    assert found[0] == found[1]


def test_frozen_statistics_survive_validation_and_a_resume():
    trainer(Qat(freeze_bn_at=1), callbacks.ModelCheckpoint(".", "last"), max_epochs=1).fit(first := Lit(), loader())
    trainer(Qat(freeze_bn_at=1), max_epochs=3).fit(second := Lit(), loader(), loader(), ckpt_path="last.ckpt")
    for name in ("lone", "norm"):
        assert same_state(*(dict(module.net.get_submodule(name).named_buffers()) for module in (first, second)))


class Scripted(Lit):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.log("score", [0.9, 0.8, 0.7, 0.2, 0.5, 0.4, 0.3, 0.3][self.current_epoch])


def test_float_epochs_count_for_neither_the_best_checkpoint_nor_early_stopping():
    best = callbacks.ModelCheckpoint(".", "{epoch}", monitor="score", mode="max")
    stopping = callbacks.EarlyStopping("score", patience=2, mode="max")
    fitting = trainer(stopping, Qat(quantize_at=3), Int8Export(), best, max_epochs=8)
    fitting.fit(Scripted(), loader(), loader())
    assert (stopping.stopped_epoch, report()["checkpoint"]) == (6, "epoch=4.ckpt")
    expected = qat.restore(Scripted(), best.best_model_path).eval()(images())
    assert relative_error(qat.load("export/model.onnx")(images()), expected) < 0.005


class Distilling(Lit):
    def __init__(self):
        super().__init__()
        self.teacher = Net().requires_grad_(False).eval()

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.net(batch[0]), self.teacher(batch[0]))

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))


@pytest.mark.slow
@pytest.mark.parametrize("modules", ["net", ()])
def test_a_teacher_stays_untouched_and_is_not_shipped(modules):
    module = Distilling()
    expected = module.teacher(images())
    trainer(Qat(modules=modules), Int8Export()).fit(module, loader(), loader())
    assert torch.equal(module.teacher(images()), expected)
    assert report()["ops"]["int8"]["QLinearConv"] == 2
    metrics = report()["metrics"]
    assert metrics["int8"]["val_loss"] == pytest.approx(metrics["simulated"]["val_loss"], rel=0.05)


def test_several_named_submodules():
    module = Lit()
    trainer(Qat(modules=["net.stem", "net.head"]), Int8Export()).fit(module, loader(), loader())
    assert set(sites(module)) == {"net.stem:conv2d", "net.head:linear"}
    assert report()["passed"]


class BuildsLate(Lit):
    def setup(self, stage):
        self.net.head = nn.Linear(8, 2)

    def configure_optimizers(self):
        assert "head:linear" in qat.describe(self)
        return super().configure_optimizers()


class ConfiguresLate(BuildsLate):
    def configure_model(self):
        self.net.inner = nn.Conv2d(8, 8, 1)


class ComesInEval(Lit):
    def __init__(self):
        super().__init__()
        self.eval()


class StepsItself(Lit):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(F.cross_entropy(self.forward(batch[0]), batch[1]))
        self.optimizers().step()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [BuildsLate, ConfiguresLate, ComesInEval, StepsItself])
def test_other_kinds_of_module(kind):
    trainer(Int8Export(), Qat()).fit(module := kind(), loader(), loader())
    assert relative_error(qat.load("export/model.onnx")(images()), module.eval()(images())) < 0.02


def test_a_module_whose_setup_rebuilds_its_layers_validates_after_fit():
    fitting, module = trainer(Qat(), callbacks.ModelCheckpoint(".", "last")), BuildsLate()
    fitting.fit(module, loader(), loader())
    expected = float(fitting.callback_metrics["val_loss"])
    assert fitting.validate(module, loader(), "last.ckpt", verbose=False) == [{"val_loss": expected}]


def test_a_short_runs_ranges_follow_the_shift_when_bn_freezes():
    export = Int8Export()
    trainer(Qat(), export, max_epochs=3).fit(Lit(), loader(scale=20), loader(scale=20))
    assert export.report.agreement["quantization_error"] < 0.1


def test_a_misspelt_monitor_fails_in_the_first_epoch():
    fitting = trainer(Qat(), Int8Export(monitor="val_los"), max_epochs=5)
    with pytest.raises(qat.QatError, match="Did you mean 'val_loss'"):
        fitting.fit(Lit(), loader(), loader())
    assert fitting.current_epoch == 0


def test_a_float_checkpoint_resumes_past_the_freezes():
    trainer(callbacks.ModelCheckpoint(".", "float")).fit(Lit(), loader())
    trainer(Qat(freeze_observers_at=1), Int8Export(), max_epochs=3).fit(Lit(), loader(), ckpt_path="float.ckpt")
    assert report()["passed"]


class Unexportable(Lit):
    def forward(self, x):
        return self.net(x if x.sum() > 0 else -x)


def test_a_model_that_cannot_be_exported_fails_before_the_first_epoch():
    fitting = trainer(Qat(), Int8Export())
    with pytest.raises(qat.QatError, match="cannot be exported"):
        fitting.fit(Unexportable(), loader())
    assert fitting.global_step == 0


def test_a_failed_check_keeps_the_weights_even_with_checkpointing_off():
    with pytest.raises(qat.QatError, match="failed its check"):
        trainer(Qat(), Int8Export(tolerance=0)).fit(module := Lit(), loader(), loader())
    assert sorted(os.listdir("export")) == ["failed_report.html", "failed_report.json", "unexported.ckpt"]
    assert torch.equal(qat.restore(Lit(), "export/unexported.ckpt").net.head.bias, module.net.head.bias)


def test_a_broken_batch_is_warned_about_by_site():
    data = loader()
    data.dataset.tensors[0][-1, 0, 0, 0] = torch.nan
    with pytest.warns(UserWarning, match="NaN reached net.stem:conv2d"):
        trainer(Qat(freeze_observers_at=9), max_epochs=1).fit(Lit(), data)
