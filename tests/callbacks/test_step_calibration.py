"""The callback calibrates on what the network receives in `training_step`, with any loader and no other effect."""

import copy
import random

import lightning as L
import numpy
import pytest
import torch
import torchmetrics
from lightning.pytorch.utilities import CombinedLoader
from nets import Lit, images, loader, ranges, relative_error, same_state, snapshot, trainer, uneven
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import qat
from qat import QuantizationAwareTraining as Qat
from qat.callbacks.resume import LastCheckpoint

EXTREMES = qat.QConfig.static(calibration="min_max", equalize=False)
DATA = loader(64).dataset.tensors[0]


class Frozen(Lit):
    """Trained weights that stay as they are. `feed` is how its step calls the network."""

    def __init__(self, feed=lambda m, x: m(x)):
        super().__init__()
        self.net, self.feed, self.seen = uneven(), feed, []

    def training_step(self, batch, batch_idx):
        x = batch["a"][0] if isinstance(batch, dict) else batch[0]
        self.seen += x[:, 0, 0, 0].tolist()
        return self.feed(self, x).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


class AtFirstStep(L.Callback):
    def on_before_backward(self, trainer, pl_module, loss):
        self.ranges = getattr(self, "ranges", None) or ranges(pl_module)


def input_range(module, data, **options):
    callback, first = Qat(EXTREMES), AtFirstStep()
    trainer(callback, first, **{"max_epochs": 1, **options}).fit(module, data)
    return first.ranges["net.0:conv2d input"], callback.calibration


def in_place(m, x):
    x -= 3
    return m(x)


@pytest.mark.parametrize(
    ("feed", "received"),
    [
        (lambda m, x: m.net(x), DATA),
        (lambda m, x: m.forward(x.flip(-1) * 5 + 2), DATA * 5 + 2),
        (in_place, DATA - 3),
        (lambda m, x: m.net[7](m.net[1:7](m.net[0](x))), DATA),
        (lambda m, x: m.net(x) + m.net(x * 4), DATA * 4),
    ],
    ids=["submodule", "normalised", "in place", "parts", "two views"],
)
def test_the_range_is_that_of_what_the_network_received(feed, received):
    found, calibration = input_range(Frozen(feed), loader(64))
    assert found == pytest.approx((float(received.min()), float(received.max())))
    assert calibration == {"batches": 9, "note": None}


def test_a_step_that_calls_a_submodule_on_a_changed_batch_gets_the_accuracy_of_calibration():
    module = Frozen(lambda m, x: m.net(0.7 * x + 0.3 * x.flip(0)))
    expected = module.net(images(16, 9))
    trainer(Qat(), max_epochs=1, limit_train_batches=1).fit(module, loader(256))
    assert relative_error(module.eval()(images(16, 9)), expected) < 0.03


class Stream(IterableDataset):
    def __iter__(self):
        return iter(loader(64).dataset)


class OwnLoader(DataLoader):
    pass


LOADERS = {
    "iterable": lambda: DataLoader(Stream(), 8),
    "persistent workers": lambda: DataLoader(Stream(), 8, num_workers=1, persistent_workers=True),
    "generator": lambda: (batch for batch in loader(64)),
    "subclass": lambda: OwnLoader(loader(64).dataset, 8),
    "stateful": lambda: StatefulDataLoader(loader(64).dataset, 8),
    "dict": lambda: {"a": loader(64), "b": loader(64)},
    "combined": lambda: CombinedLoader({"a": DataLoader(Stream(), 8), "b": loader(16)}, "max_size_cycle"),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_any_loader_gives_all_its_batches_to_calibration_and_still_to_training(kind):
    found, calibration = input_range(module := Frozen(), LOADERS[kind]())
    assert found == pytest.approx((float(DATA.min()), float(DATA.max())))
    assert calibration["batches"] >= 8
    assert module.seen == DATA[:, 0, 0, 0].tolist()


def test_a_stateful_loader_resumes_at_the_batch_that_training_has_reached():
    stopping = {"max_steps": 3, "max_epochs": 1}
    trainer(Qat(), LastCheckpoint("last.ckpt", 3), **stopping).fit(Frozen(), LOADERS["stateful"]())
    state = torch.load("last.ckpt")["loops"]["fit_loop"]["state_dict"]["combined_loader"][0]
    resumed = LOADERS["stateful"]()
    resumed.load_state_dict(state)
    assert torch.equal(next(iter(resumed))[0], DATA[24:32])


def test_a_first_batch_of_none_is_skipped():
    module, saving = Frozen(), LastCheckpoint("last.ckpt", 1)
    callback = Qat()
    trainer(callback, qat.Int8Export(), saving, max_epochs=1).fit(module, (b for b in [None, *loader(), None]))
    assert (len(module.seen), callback.calibration["batches"]) == (32, 4)


class Busy(Lit):
    """Its step logs, counts, keeps a queue and a moving average, and draws random numbers."""

    def __init__(self):
        super().__init__()
        self.net, self.mean, self.steps = uneven(), torchmetrics.MeanMetric(), 0
        self.register_buffer("queue", torch.zeros(8))

    def training_step(self, batch, batch_idx):
        self.steps += 1
        self.queue.mul_(0.5).add_(batch[0].mean((1, 2, 3)))
        noise = torch.rand(())
        output = self.net(batch[0] + noise)
        self.mean.update(noise)
        self.log("noise", noise, on_step=False, on_epoch=True)
        return output.square().mean()


def test_calibration_leaves_the_steps_own_state_as_a_float_run_has_it():
    found = []
    for callbacks in ([], [Qat()]):
        torch.manual_seed(0)
        fitting = trainer(*callbacks, max_epochs=1)
        fitting.fit(module := Busy(), loader())
        found.append((module.steps, module.queue, module.mean.compute(), fitting.callback_metrics["noise"]))
    torch.testing.assert_close(*found, rtol=0, atol=0)


class Adversarial(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = uneven(), nn.Linear(10, 1)
        self.example_input_array = images(1)

    def forward(self, x):
        return self.generator(x)

    def training_step(self, batch, batch_idx):
        for sign, optimizer, scheduler in zip((1, -1), self.optimizers(), self.lr_schedulers(), strict=True):
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(sign * self.critic(self.generator(batch[0] * (2 - sign))).mean())
            optimizer.step()
            scheduler.step()
            self.untoggle_optimizer(optimizer)

    def validation_step(self, batch, batch_idx):
        self.log("score", self.critic(self(batch[0])).mean())

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(part.parameters(), 1e-4) for part in (self.critic, self.generator)]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(each, 0.9) for each in optimizers]


def test_manual_optimization_with_two_optimizers():
    module, first, export = Adversarial(), AtFirstStep(), qat.Int8Export()
    before = copy.deepcopy(module)
    fitting = trainer(Qat(EXTREMES), first, export, max_epochs=1)
    fitting.fit(module, loader(64), loader())
    assert first.ranges["generator.0:conv2d input"][1] == pytest.approx(3 * float(DATA.max()))
    assert [config.scheduler.last_epoch for config in fitting.lr_scheduler_configs] == [8, 8]
    assert fitting.global_step == 16
    assert all(parameter.requires_grad for parameter in module.parameters())
    assert not same_state(snapshot(before.critic), snapshot(module.critic))
    assert relative_error(qat.load("export/model.onnx")(images()), module.eval()(images())) < 0.02


class FetchesItself(Frozen):
    def training_step(self, dataloader_iter):
        return self(next(dataloader_iter)[0][0]).square().mean()


def with_a_gradient_first(m, x):
    x = x.clone().requires_grad_()
    return m(x + torch.autograd.grad(x.square().sum(), x)[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (FetchesItself, "first batch alone.*fetches its own batches"),
        (lambda: Frozen(with_a_gradient_first), "first batch alone.*does not require grad"),
        (Lit, "not calibrated: its batch norms are untrained"),
    ],
)
def test_the_log_and_the_report_say_where_calibration_falls_short(make, message):
    export = qat.Int8Export(runtimes="onnxruntime")
    with pytest.warns(UserWarning, match=message):
        trainer(Qat(), export, max_epochs=1).fit(make(), loader())
    assert export.report.calibration["note"] in export.report.notes
    assert export.report.calibration["batches"] == int("first batch" in message)


def test_the_real_step_has_its_gradients_under_autocast():
    module = Frozen(lambda m, x: m.net(x))
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 0.1)
    before = snapshot(module.net)
    trainer(Qat(), max_steps=1, precision="bf16-mixed").fit(module, loader())
    assert not any(torch.equal(before[key], value) for key, value in module.net.state_dict().items())


class Holder:
    def __init__(self, samples):
        self.x = torch.stack([x for x, _ in samples])


class Meddling(Frozen):
    """Its step changes things that lie outside the module's tensors."""

    def __init__(self):
        super().__init__()
        self.second, self.counts, self.held = iter(range(100)), numpy.zeros(1), (torch.zeros(1),)
        self.generators = torch.Generator().manual_seed(0), numpy.random.default_rng(0), random.Random(0)

    def training_step(self, batch, batch_idx):
        batch.x = batch.x - 1
        self.counts += 1
        self.held[0].add_(1)
        (group,) = self.optimizers().param_groups
        group["momentum"] += 0.01
        drawn = float(torch.rand(1, generator=self.generators[0])), *(each.random() for each in self.generators[1:])
        self.seen.append(
            (next(self.second), float(batch.x.mean()), drawn, group["momentum"], *self.counts, *self.held[0].tolist())
        )
        self.trainer.should_stop = self.trainer.should_stop or batch_idx == 5
        return self(batch.x).square().mean()


@pytest.mark.parametrize("kind", [DataLoader, OwnLoader])
def test_running_ahead_changes_nothing_that_training_sees(kind):
    seen = []
    for callbacks in ([], [Qat()]):
        trainer(*callbacks).fit(module := Meddling(), kind(loader(64).dataset, 8, collate_fn=Holder))
        seen.append(module.seen)
    assert len(seen[0]) == 6
    assert seen[0] == seen[1]


class Shifting(L.Callback):
    calls = 0

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.calls += 1
        batch[0] = batch[0] + 10


class ScalesInAHook(Frozen):
    def on_train_batch_start(self, batch, batch_idx):
        batch[0].mul_(0.1)


def test_hooks_that_change_the_batch_before_the_step_count():
    first, shifting = AtFirstStep(), Shifting()
    trainer(shifting, Qat(EXTREMES), first, max_epochs=1).fit(ScalesInAHook(), loader(64))
    assert first.ranges["net.0:conv2d input"][1] == pytest.approx(0.1 * (float(DATA.max()) + 10))
    assert shifting.calls == 8
