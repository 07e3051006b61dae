"""Things that real models and LightningModules do."""

import copy
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from nets import Lit, Net, Wired, calibrated, exported, images, loader, relative_error, sites, step, trainer
from torch import nn
from torch.nn.utils import prune

import qat
from qat import Int8Export
from qat import QuantizationAwareTraining as Qat


class Closures(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.features = nn.Linear(8, 8), nn.Linear(8, 2), {}
        self.a.register_forward_hook(lambda module, args, output: self.features.update(a=output))
        self.first = lambda x: self.a(x).relu()

    def forward(self, x):
        return self.b(self.first(x) + self.features["a"])


def test_lambdas_and_hooks_that_hold_the_module():
    model = calibrated(Closures(), images())
    _, run = exported(model, images())
    assert relative_error(run(images(seed=5)), model(images(seed=5))) < 0.01


def features_then_bn(forward):
    model = Wired(forward, fc=nn.Linear(8, 8), norm=nn.BatchNorm1d(8))
    nn.init.constant_(model.norm.weight, 9)
    return model, torch.randn(4, 8)


def test_a_feature_that_the_model_keeps_is_not_folded():
    def forward(m, x):
        m.feature = m.fc(x)
        return m.norm(m.feature)

    model, x = features_then_bn(forward)
    calibrated(model, x)(x)
    assert relative_error(model.feature, F.linear(x, model.fc.weight, model.fc.bias)) < 0.05


def test_an_unseen_return_before_a_folded_bn_is_an_error():
    model, x = features_then_bn(lambda m, x, early=False: m.fc(x) if early else m.norm(m.fc(x)))
    with pytest.raises(qat.QatError, match="skipped 'norm:batch_norm'"):
        calibrated(model, x)(x, early=True)


def test_pruning_logging_hooks_and_a_loss_may_come_after_prepare():
    model = Wired(lambda m, x, y=None: m.net(x) if y is None else ((m.net(x) - y) ** 2).mean(), net=Net())
    calibrated(model, images()).train()
    prune.l1_unstructured(model.net.inner, "weight", 0.5)
    seen = []
    model.net.head.register_forward_hook(lambda module, args, output: seen.append(output.abs().mean()))
    model(images(), torch.zeros(8, 4)).backward()
    assert len(seen) == 1
    assert exported(model, images())[0].ops["int8"]["QLinearConv"] == 2


def test_a_fixed_matrix_is_not_a_weight():
    model = Wired(lambda m, x: m.fc(x).softmax(-1) @ m.pixels, fc=nn.Linear(8, 640))
    model.register_buffer("pixels", torch.arange(640.0)[:, None])
    assert sites(calibrated(model, images()))["matmul"].status == "float"


def test_prepare_does_not_trigger_an_initialisation_from_data():
    def forward(m, x):
        if m.training and not m.ready:
            m.shift.data.copy_(-x.mean())
            m.ready.fill_(1)
        return m.fc(x + m.shift)

    model = Wired(forward, shift=nn.Parameter(torch.zeros(())), fc=nn.Linear(8, 2))
    model.register_buffer("ready", torch.zeros(()))
    qat.prepare(model, None, images() + 3)
    assert (model.shift, model.ready) == (0, 0)
    step(model, images() + 7)
    assert model.shift < -6


def test_a_file_refuses_other_plain_arguments_and_sizes_past_a_branch():
    model = Wired(lambda m, x, gains: m.fc(x) * (gains[0] if x.shape[1] <= 40 else -1), fc=nn.Linear(8, 2))
    x = torch.randn(2, 5, 8)
    _, run = exported(calibrated(model, x, (1.0,)), x, (1.0,))
    for arguments in ((x, (5.0,)), (torch.randn(2, 50, 8), (1.0,))):
        with pytest.raises(qat.QatError):
            run(*arguments)


@pytest.mark.slow
def test_a_compiled_child():
    plain, x = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.ReLU()), nn.Linear(8, 2)), images()
    model = copy.deepcopy(plain)
    model[1] = torch.compile(model[1], backend="aot_eager")
    for each in (plain, model):
        step(calibrated(each, x).train(), x * 2)
    torch.testing.assert_close(model.eval()(x), plain.eval()(x))
    exported(model, x)


class TwoParts(Lit):
    def encode(self, x):
        return F.relu(self.net.stem(x))

    def decode(self, z):
        return self.net.head((self.net.inner(z) + z).mean((2, 3)))

    def forward(self, x):
        return self.decode(self.encode(x))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.decode(self.encode(batch[0])), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))


@pytest.mark.slow
def test_training_through_the_methods_that_forward_is_made_of():
    module, export = TwoParts(), Int8Export()
    trainer(Qat(), export, ModelCheckpoint(".", "last")).fit(module, loader(), loader())
    assert export.report.ops["int8"]["QLinearAdd"] == 1
    assert export.report.metrics["int8"] == pytest.approx(export.report.metrics["simulated"], rel=0.01)
    restored = qat.restore(TwoParts(), "last.ckpt").eval()
    assert torch.equal(restored.decode(restored.encode(images())), module.eval()(images()))


class Shifting(L.LightningDataModule):
    def train_dataloader(self):
        return loader()

    val_dataloader = train_dataloader

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * 5 + 3, batch[1]


class Busy(Lit):
    def __init__(self, folder=Path()):
        super().__init__()
        self.save_hyperparameters()

    def training_step(self, batch, batch_idx):
        self.log("train_step", float(self.global_step))
        return super().training_step(batch, batch_idx)

    def on_validation_epoch_end(self):
        self.log("lr", self.trainer.optimizers[0].param_groups[0]["lr"])
        Path(self.logger.log_dir, "notes.txt").touch()


def test_the_check_runs_validation_as_the_trainer_did():
    best, export = ModelCheckpoint(".", "best", monitor="train_step", mode="max", save_weights_only=True), Int8Export()
    fitting = trainer(Qat(), export, best, logger=CSVLogger("logs"))
    fitting.fit(Busy(), Shifting())
    assert export.report.checkpoint == "best.ckpt"
    assert export.report.metrics["simulated"]["val_loss"] == pytest.approx(float(fitting.callback_metrics["val_loss"]))
    restored, plain = qat.restore(Busy(), "best.ckpt"), Busy.load_from_checkpoint("best.ckpt", weights_only=False)
    assert torch.equal(restored.net.head.bias, plain.net.head.bias)
