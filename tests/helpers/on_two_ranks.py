"""Scenarios that test_ranks.py runs in two real processes. Each returns what the test then judges."""

import copy
import os
import pickle
import sys
import time
import traceback
from contextlib import ExitStack
from datetime import timedelta
from unittest import mock

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from nets import Lit, Net, Wired, images, loader, ranges, snapshot, step, trainer, uneven
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import qat
from qat import QuantizationAwareTraining as Qat
from qat.callbacks import export as export_callback
from qat.cli.run.record import BestCheckpoint
from qat.exporting import pipeline

RANK = int(os.environ.get("RANK", 0))


def bare_ddp():
    model = qat.prepare(nn.Sequential(nn.Conv2d(3, 3, 1), Net()), qat.QConfig.static(observer="min_max"), images())
    x = images() * (10 if RANK else 1)
    qat.calibrate(model, [x] * (RANK + 1))
    after_calibration, wrapped = ranges(model), DistributedDataParallel(model)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce:
        for _ in range(3):
            step(wrapped, x * 2)
    step(qat.set_phase(wrapped, freeze_bn=True), x)
    if RANK == 0:
        qat.export(wrapped, "bare.onnx", images())
    return {
        "calibrated": after_calibration,
        "trained": ranges(model),
        "state": snapshot(model),
        "collectives": reduce.call_count,
    }


def calibration_and_learned_ranges():
    model = qat.prepare(uneven(), qat.QConfig.static(weight_bits=4, observer="learned"), images())
    qat.calibrate(model, [images(32, seed) * (1 + RANK) for seed in range(RANK + 1)])
    calibrated, wrapped = snapshot(model), DistributedDataParallel(model)
    optimizer = torch.optim.Adam(wrapped.parameters(), 1e-3)
    for frozen in (False, False, True, True):
        step(qat.set_phase(wrapped, observe=not frozen), images(seed=RANK), optimizer)
    return calibrated, snapshot(model)


def rare_peaks_and_a_rank_without_data():
    model, x = nn.Linear(64, 8), torch.randn(4096, 64) ** 3
    qat.calibrate(qat.prepare(model, None, x), [x] if RANK else [])
    return snapshot(model)


def distilled_with_few_bits():
    module = Lit()
    step(module, images())
    callback = Qat(qat.QConfig.static(weight_bits=4), distill=True, freeze_oscillations=True)
    trainer(callback, qat.Resumable(), devices=2, strategy="ddp").fit(module, loader(64))
    return snapshot(module)


def one_sided_branch():
    model = Wired(lambda m, x, extra: m.b(m.a(x)) if extra else m.b(x), a=nn.Linear(8, 8), b=nn.Linear(8, 2))
    qat.prepare(model, example_inputs=[(images(), True), (images(), False)])
    wrapped, optimizer = (
        DistributedDataParallel(model, find_unused_parameters=True),
        torch.optim.SGD(model.parameters(), 0.1),
    )
    for _ in range(2):
        step(lambda x: wrapped(x, RANK == 0), images(), optimizer)
    return ranges(model)


def sync_batch_norm():
    plain = Net()
    model = qat.set_phase(qat.prepare(copy.deepcopy(plain), None, images()), fake_quant=False)
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    whole = images() * torch.arange(1, 9).view(-1, 1, 1, 1)
    plain(whole).square().sum().backward()
    model(whole[:3] if RANK else whole[3:]).square().sum().backward()
    dist.all_reduce(model.stem.weight.grad)
    return [[m.stem.weight.grad, m.norm.running_var, m.lone.running_mean] for m in (model, plain)]


class Counting(Lit):
    def on_validation_epoch_start(self):
        self.seen = []

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.seen += batch[0][:, 0, 0, 0].tolist()
        self.log("mean", batch[0].mean(), sync_dist=True)

    def on_validation_epoch_end(self):
        dist.all_reduce(count := torch.tensor(float(len(self.seen))))
        self.log("count", count)

    def on_train_batch_end(self, *args):
        if self.global_step == 1:
            self.first_mean = self.net.lone.running_mean.clone()


def lightning_ddp():
    module, export = Counting(), qat.Int8Export("ddp")
    callbacks = Qat(freeze_bn_at=1, freeze_observers_at=9), export, qat.Resumable()
    trainer(*callbacks, devices=2, strategy="ddp", sync_batchnorm=True).fit(module, loader(33), loader(17))
    return {"state": snapshot(module), "seen": module.seen, "first": module.first_mean, "report": dict(export.report)}


def slow_then_failing_export():
    def fail(*args):
        time.sleep(4)
        raise OSError("the disk is gone")

    group = dist.group.WORLD
    with mock.patch.object(pipeline, "write_candidate", fail), mock.patch.object(export_callback, "rehearse"):
        callbacks = Qat(), qat.Int8Export("failing"), Impatient(group), ModelCheckpoint("failing")
        fitting = trainer(*callbacks, devices=2, strategy=DDPStrategy())
        try:
            fitting.fit(Lit(), loader())
        except (OSError, qat.QatError) as error:
            return str(error)
        finally:
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=120), group)


class Impatient(L.Callback):
    """Makes the default group give up sooner than the export takes."""

    def __init__(self, group):
        self.group = group

    def on_train_end(self, *args):
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2), self.group)


class Sharded(Lit):
    def configure_model(self):
        for module in (self.net.norm, self.net.inner, self.net):
            fully_shard(module, mesh=self.device_mesh["data_parallel"])


def fsdp2():
    def fit(kind, name, epochs, whole=True, **options):
        torch.manual_seed(0)
        sharding = ModelParallelStrategy(
            data_parallel_size=2, tensor_parallel_size=1, save_distributed_checkpoint=not whole
        )
        saving = ModelCheckpoint(name, "last", monitor=None if whole else "val_loss", enable_version_counter=False)
        exports = [qat.Int8Export(name)] if epochs == 2 else []
        fitting = trainer(
            Qat(freeze_bn_at=1, freeze_observers_at=9),
            *exports,
            saving,
            devices=2,
            max_epochs=epochs,
            strategy=sharding if kind is Sharded else "ddp",
        )
        fitting.fit(kind(), loader(), loader(), **options)

    fit(Lit, "reference", 2)
    fit(Sharded, "unbroken", 2)
    fit(Sharded, "half", 1)
    fit(Sharded, "resumed", 2, ckpt_path="half/last.ckpt")
    fit(Sharded, "shards", 2, whole=False)


def tensor_parallel():
    try:
        trainer(Qat(), devices=2, strategy=ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)).fit(
            Sharded(), loader()
        )
    except qat.QatError as error:
        return str(error)


class Collecting(Counting):
    """Its steps have collectives of their own, and one metric that only rank 0 logs."""

    def training_step(self, batch, batch_idx):
        calls = 1 if hasattr(self.net, "unshard") else 1 + (batch_idx + RANK) % 2  # FSDP needs equally many.
        shifted = batch[0] - self.all_gather(batch[0]).mean()
        loss = sum(Lit.training_step(self, (shifted, batch[1]), batch_idx) for _ in range(calls))
        return loss + 0 * self.all_gather(loss.detach()).mean()

    def on_validation_epoch_end(self):
        super().on_validation_epoch_end()
        if self.trainer.is_global_zero:
            self.log("first_rank", 7.0, rank_zero_only=True)


class CollectingSharded(Collecting):
    configure_model = Sharded.configure_model


def group_calls():
    """For DDP and FSDP2: the calls that make or end a group, and the collectives, with a group bound to a device."""
    c10d, results = dist.distributed_c10d, {}
    world = dist.group.WORLD

    class Binding(L.Callback):
        """As Lightning binds NCCL's group, where `new_group` then splits it. Here, `new_group` would raise."""

        def setup(self, *args, **kwargs):
            world.bound_device_id = torch.device("cpu", 0)

        def teardown(self, *args, **kwargs):
            world.bound_device_id = None

    def collectives():
        entries = pickle.loads(torch._C._distributed_c10d._dump_fr_trace())["entries"]
        return [(each["record_id"], each["profiling_name"], each["input_sizes"]) for each in entries]

    sharding = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1, save_distributed_checkpoint=False)
    for name, kind, strategy in (("ddp", Collecting, "ddp"), ("fsdp2", CollectingSharded, sharding)):
        calls, defaults, before = [], set(), len(collectives())

        def recording(function, calls=calls):
            def record(*args, **kwargs):
                calls.append((function.__name__, any("/qat/" in frame.filename for frame in traceback.extract_stack())))
                return function(*args, **kwargs)

            return record

        class Watching(kind):
            def validation_step(self, batch, batch_idx, defaults=defaults):
                defaults.add(dist.group.WORLD is world and dist.is_initialized())
                super().validation_step(batch, batch_idx)

        export = qat.Int8Export(f"bound_{name}", max_samples=10)
        best = ModelCheckpoint(f"bound_{name}", monitor="mean")
        with ExitStack() as patches:
            for home in (dist, c10d):
                for function in ("new_group", "split_group", "destroy_process_group"):
                    patches.enter_context(mock.patch.object(home, function, recording(getattr(c10d, function))))
            callbacks = Binding(), Qat(quantize_at=1), export, qat.Resumable(), best
            fitting = trainer(*callbacks, devices=2, strategy=strategy)
            fitting.fit(Watching(), loader(), loader(17))
        made = [each[1:] for each in collectives()[before:]]
        results[name] = {"groups": calls, "collectives": made, "defaults": defaults, "report": dict(export.report)}
    return results


class TiesOnOneRank(Lit):
    def validation_step(self, batch, batch_idx):
        self.log("score", [[0.5, 0.5, 0.5], [0.5, 0.4, 0.6]][RANK][self.current_epoch])


def a_tie_on_one_rank():
    best = BestCheckpoint("tie", "score", "max")
    trainer(best, devices=2, strategy="ddp", max_epochs=3).fit(TiesOnOneRank(), loader(), loader())
    dist.barrier()
    return torch.load("tie/best.ckpt")["epoch"]


class Numbers(L.LightningModule):
    """Its samples are their own numbers, and it remembers its batches."""

    def __init__(self, make_loader):
        super().__init__()
        self.weight, self.make_loader = nn.Parameter(torch.ones(1)), make_loader
        self.trained, self.validated = [], []

    def train_dataloader(self):
        return self.make_loader(self)

    val_dataloader = train_dataloader

    def training_step(self, batch, batch_idx):
        self.trained.append((self.current_epoch, batch[0].tolist()))
        return self.weight.sum()

    def validation_step(self, batch, batch_idx):
        self.validated += batch[0].tolist() if self.current_epoch == 0 else []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def loader_settings():
    """The batches of each setting, with `Resumable` and with Lightning alone."""
    numbers = TensorDataset(torch.arange(16))
    own_shard = TensorDataset(torch.arange(8) + 8 * RANK)
    settings = {
        "own shards": (lambda m: DataLoader(own_shard, 4), {"use_distributed_sampler": False}),
        "own sampler": (lambda m: DataLoader(numbers, 2, sampler=DistributedSampler(numbers, 4, RANK, False)), {}),
        "overfit": (lambda m: DataLoader(numbers, 2, shuffle=True), {"overfit_batches": 2}),
        "growing": (lambda m: DataLoader(numbers, 2 << m.current_epoch), {"reload_dataloaders_every_n_epochs": 1}),
    }
    results = {}
    for name, (make_loader, options) in settings.items():
        for callbacks in ([qat.Resumable()], []):
            fitting = trainer(*callbacks, devices=2, strategy="ddp", num_sanity_val_steps=0, **options)
            fitting.fit(module := Numbers(make_loader))
            results.setdefault(name, []).append((module.trained, module.validated))
    return results


class Planted:
    def __reduce__(self):
        return os.mkdir, (f"exploited{RANK}",)


def an_inherited_best_checkpoint():
    """The loaded checkpoint names a best one, which no later epoch beats."""

    def fit(epochs, *extra, **options):
        sharding = ModelParallelStrategy(
            data_parallel_size=2, tensor_parallel_size=1, save_distributed_checkpoint=False
        )
        best = ModelCheckpoint("inherited", "best", monitor="step", enable_version_counter=False)
        fitting = trainer(Qat(), *extra, best, devices=2, strategy=sharding, max_epochs=epochs)
        fitting.fit(Sharded(), loader(), loader(), **options)
        return fitting

    fit(1).save_checkpoint("start.ckpt")
    if RANK == 0:
        torch.save({**torch.load("inherited/best.ckpt"), "extra": Planted()}, "inherited/best.ckpt")
    dist.barrier()
    try:
        fit(2, qat.Int8Export("inherited"), ckpt_path="start.ckpt")
    except qat.QatError as error:
        return str(error)


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    results = {}
    for name in sys.argv[1:]:
        torch.manual_seed(0)
        try:
            results[name] = globals()[name]()
        except Exception:
            traceback.print_exc()
            os._exit(1)
    torch.save(results, f"rank{RANK}.pt")
    # Gloo's threads abort the process if they still free a collective's tensors when Python shuts down.
    dist.barrier()
    os._exit(0)
