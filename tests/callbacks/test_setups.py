"""Ordinary set-ups beside the usual one."""

import gc
import json
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.ao.quantization as ao
import torchvision
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.utilities import CombinedLoader
from nets import (
    HELPERS,
    Lit,
    Net,
    Rotary,
    Wired,
    calibrated,
    exported,
    images,
    loader,
    ranges,
    relative_error,
    step,
    trainer,
)
from torch import nn
from torch.ao.nn.intrinsic.qat import freeze_bn_stats
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset

import qat
from qat import Int8Export
from qat import QuantizationAwareTraining as Qat
from qat.callbacks.resume import LastCheckpoint


class WithData(Lit):
    def train_dataloader(self):
        return loader()

    def val_dataloader(self):
        return loader()


def test_lightning_cli(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["program"])
    callbacks = [
        {"class_path": "qat.QuantizationAwareTraining", "init_args": {"quantize_at": 1, "modules": "net"}},
        {"class_path": "qat.Int8Export", "init_args": {"directory": "out"}, "dict_kwargs": {"max_drop": 0.5}},
        {"class_path": "qat.Resumable", "init_args": {"seed": 3}},
    ]
    Path("config.yaml").write_text(
        json.dumps({"trainer": {"max_epochs": 2, "accelerator": "cpu", "callbacks": callbacks}})
    )
    cli = LightningCLI(WithData, args=["fit", "--config", "config.yaml"], seed_everything_default=0)
    assert relative_error(qat.load("out/model.onnx")(images()), cli.model.eval()(images())) < 0.02
    (saved,) = Path().glob("lightning_logs/*/config.yaml")
    again = LightningCLI(
        WithData,
        args=["validate", "--config", str(saved), "--ckpt_path", str(cli.trainer.checkpoint_callback.best_model_path)],
    )
    assert torch.equal(again.model.eval()(images()), cli.model(images()))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(loader(40).dataset)


def test_an_iterable_data_set_trains_and_its_check_is_bounded():
    module, export = Lit(), Int8Export(max_samples=16)
    with pytest.warns(UserWarning, match="cannot resume in mid-epoch"):
        trainer(Qat(quantize_at=1), qat.Resumable(), export).fit(
            module, DataLoader(Stream(), 8), DataLoader(Stream(), 8)
        )
    x, labels = loader(40).dataset.tensors
    losses = [float(nn.functional.cross_entropy(qat.load("export/model.onnx")(x[:n]), labels[:n])) for n in (16, 40)]
    assert export.report.metrics["int8"]["val_loss"] == pytest.approx(losses[0], rel=1e-5)
    assert export.report.validation["metrics"]["simulated"]["val_loss"] == pytest.approx(losses[1], rel=1e-3)


class CountsLabels(Lit):
    def validation_step(self, batch, batch_idx):
        self(batch[0])
        self.log("label", batch[1].float().mean())


def test_the_bounded_check_draws_from_all_over_sorted_data():
    data = torch.utils.data.TensorDataset(images(400), torch.arange(400) // 100)
    export = Int8Export(max_samples=100, runtimes="onnxruntime")
    trainer(Qat(), export, max_epochs=1).fit(CountsLabels(), loader(), DataLoader(data, 16))
    assert export.report.validation["checked_samples"] == 100
    assert export.report.metrics["int8"]["label"] == pytest.approx(1.5, abs=0.3)


def test_the_drop_on_all_the_data_counts_when_the_file_runs_on_a_part():
    class WorseLater(Lit):
        def validation_step(self, batch, batch_idx):
            error = (self(batch[0]) - self.reference(batch[0])).abs().mean()
            self.log("score", 1.0 - float(batch_idx > 0 and error > 1e-5))

        def reference(self, x):
            with self._qat.switched(fake_quant=False):
                return self(x)

    export = Int8Export(max_samples=8, monitor="score", max_drop=0.05, metric_tolerance=1)
    with pytest.raises(qat.QatError, match=r"on all the validation samples, score is 0\.2 simulated and 1 in float"):
        trainer(Qat(), export, max_epochs=1).fit(WorseLater(), loader(), DataLoader(Stream(), 8))


class TwoSets(Lit):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        batch = batch["a"] if isinstance(batch, dict) else batch
        super().validation_step(batch, batch_idx)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [None, "sequential", "min_size"])
def test_several_and_combined_validation_loaders(mode):
    sets = {"a": loader(), "b": loader(16, scale=0.5)}
    fitting = trainer(Qat(), export := Int8Export(), qat.Resumable())
    fitting.fit(TwoSets(), loader(), CombinedLoader(sets, mode) if mode else list(sets.values()))
    logged = {name: float(value) for name, value in fitting.callback_metrics.items()}
    assert len(logged) == (1 if mode == "min_size" else 2)
    assert export.report.metrics["simulated"] == pytest.approx(logged)
    assert export.report.metrics["int8"] == pytest.approx(logged, rel=0.01)


@pytest.mark.slow
def test_without_a_cpp_compiler_it_trains_to_the_same_bits_and_exports():
    program = """
import sys, torch, qat
from unittest import mock
from nets import Net, calibrated, step
torch.manual_seed(0)
x = torch.randn(16, 3, 64, 64)
model = calibrated(Net(), x).train()
with mock.patch("qat.numerics.fast.compiled.WORTH_COMPILING", 1 << 20):
    step(model, x)
qat.export(model, "model.onnx", x, runtimes="onnxruntime")
torch.save(model.state_dict(), sys.argv[1])
"""
    env = {**os.environ, "PYTHONPATH": str(HELPERS)}
    bare = {"CXX": "absent", "PATH": "/nonexistent", "TORCHINDUCTOR_CACHE_DIR": str(Path("cache").resolve())}
    for name, variables in (("with.pt", env), ("without.pt", {**env, **bare})):
        done = subprocess.run([sys.executable, "-c", program, name], env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        assert ("Install a C++ compiler" in done.stderr) == (name == "without.pt")
    torch.testing.assert_close(torch.load("with.pt"), torch.load("without.pt"), rtol=0, atol=0)


class Growing(Rotary):
    """Keeps its table in a buffer, and its length beside that."""

    def __init__(self):
        super().__init__()
        self.length, self.tables = 0, {}

    def forward(self, x):
        if x.shape[-2] > self.length:
            self.length = x.shape[-2]
            self.register_buffer("cached", torch.arange(float(self.length))[:, None] * 0.1 + 1, persistent=False)
        gain = self.tables["gain"] if "gain" in self.tables else self._gain()
        return self.mix(self.mix(x) * self.mix(x) * self.cached[: x.shape[-2]] * gain)

    def _gain(self):
        self.tables["gain"] = torch.linspace(0, 1, 8) * 2 + 1
        return self.tables["gain"]


@pytest.mark.parametrize("kind", [Rotary, Growing])
def test_the_example_leaves_no_cached_table_and_the_first_call_is_like_later_ones(kind):
    model, plain = kind(), kind()
    plain.load_state_dict(model.state_dict())
    qat.prepare(model, None, images())
    assert (model.table, dict(model.named_buffers(recurse=False)).keys() - {"_qat_ranges", "_qat_adjustments"}) == (
        None,
        set(),
    )
    assert not getattr(model, "length", 0) and not getattr(model, "tables", None)
    qat.calibrate(model, [images()]).eval()
    assert relative_error(model(images()), plain(images())) < 0.05
    restored = qat.restore(kind(), model.state_dict()).eval()
    assert torch.equal(restored(images()), model(images()))
    torch.testing.assert_close(
        restored.table if kind is Rotary else restored.cached,
        plain.table if kind is Rotary else plain.cached,
        rtol=0,
        atol=0,
    )
    exported(restored, images())


def test_a_caching_module_compiles_and_checkpoints():
    def forward(m, x):
        if m.table is None:
            m.table = torch.arange(8.0) * 0.5 + 1
        block = lambda y: m.b(m.a(y) * m.a(y)) * m.table  # noqa: E731
        return checkpoint(block, m.a(x), use_reentrant=True) if m.recomputes else block(m.a(x))

    gradients = []
    for recomputes, compiles in ((False, False), (True, False), (False, True)):
        torch.manual_seed(0)
        model = calibrated(
            Wired(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 8), table=None, recomputes=recomputes), images()
        )
        run = torch.compile(model, backend="aot_eager", fullgraph=True) if compiles else model
        run.train()(images()).square().sum().backward()
        gradients.append(model.a.weight.grad)
    torch.testing.assert_close(gradients[1:], [gradients[0]] * 2, rtol=1e-4, atol=1e-4)


def test_a_pretrained_hugging_face_model_stays_quantized_through_train_and_eval():
    sizes = {
        "vocab_size": 30,
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, use_cache=False)).save_pretrained("tiny")
    model, ids = transformers.AutoModelForCausalLM.from_pretrained("tiny"), torch.randint(30, (2, 6))
    before = calibrated(model, ids)(ids).logits
    assert torch.equal(model.train().eval()(ids).logits, before)
    assert relative_error(qat.set_phase(model, fake_quant=False)(ids).logits, before) > 1e-3


class Mnas(Lit):
    def __init__(self):
        super().__init__()
        self.net = torchvision.models.mnasnet0_5(num_classes=4)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-8)


@pytest.mark.slow
def test_a_module_that_reads_its_version_restores_and_exports():
    saving = ModelCheckpoint(".", "best", monitor="val_loss")
    module = Mnas()
    trainer(Qat(), Int8Export(runtimes="onnxruntime"), saving, max_epochs=1).fit(module, loader(16), loader(8))
    expected = module.eval()(images())
    assert torch.equal(qat.restore(Mnas(), "best.ckpt").eval()(images()), expected)
    assert torch.equal(qat.restore(Mnas(), dict(module.state_dict())).eval()(images()), expected)


def test_a_stored_module_version_reaches_the_module():
    class Versioned(nn.Linear):
        def _load_from_state_dict(self, state, prefix, metadata, *args):
            self.loaded_version = metadata.get("version")
            super()._load_from_state_dict(state, prefix, metadata, *args)

    state = calibrated(nn.Sequential(Versioned(8, 2)), images()).state_dict()
    Versioned._version = 5
    assert qat.restore(nn.Sequential(Versioned(8, 2)), state)[0].loaded_version == 1


def zero_a_block(path):
    content = bytearray(Path(path).read_bytes())
    start = content.index(torch.load(path)["state_dict"]["net.inner.weight"].numpy().tobytes())
    content[start : start + 512] = bytes(512)
    Path(path).write_bytes(content)


def test_a_checkpoint_with_a_zeroed_block_is_refused():
    trainer(Qat(), ModelCheckpoint(".", "last"), max_epochs=1).fit(Lit(), loader())
    zero_a_block("last.ckpt")
    with pytest.raises(qat.QatError, match="fails its CRC"):
        qat.restore(Lit(), "last.ckpt")
    with pytest.raises(qat.QatError, match="fails its CRC"):
        trainer(Qat()).fit(Lit(), loader(), ckpt_path="last.ckpt")


def test_torch_aos_switches_work():
    model, plain = Net(), Net()
    plain.load_state_dict(model.state_dict())
    calibrated(model, images())
    assert not torch.allclose(model(images()), plain.eval()(images()), atol=1e-5)
    torch.testing.assert_close(model.apply(ao.disable_fake_quant)(images()), plain(images()))
    model.apply(ao.enable_fake_quant).apply(ao.disable_observer).train().norm.apply(freeze_bn_stats)
    before = ranges(model)
    step(model, images() * 9)
    assert ranges(model) == before
    assert (model.norm.num_batches_tracked, model.lone.num_batches_tracked) == (0, 1)
    visited = []
    model.apply(visited.append)
    assert set(visited) == set(model.modules())


def test_torch_aos_switches_are_refused_under_the_callbacks_schedule():
    class Switching(Lit):
        def on_train_epoch_start(self):
            self.apply(ao.disable_observer)

    with pytest.raises(qat.QatError, match="would undo disable_observer"):
        trainer(Qat()).fit(Switching(), loader())


def test_a_resume_takes_another_batch_size_only_between_epochs():
    def fit(size, **options):
        fitting = trainer(qat.Resumable(), LastCheckpoint("last.ckpt", 1), **options.pop("length"))
        fitting.fit(Lit(), loader(batch_size=size), **options)
        return fitting.global_step

    fit(8, length={"max_epochs": 1})
    assert fit(4, length={"max_epochs": 2}, ckpt_path="last.ckpt") == 4 + 8

    class Crash(Exception):
        pass

    def crash(self, *args):
        if self.global_step == 2:
            raise Crash

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Lit, "on_train_batch_start", crash)
        fit(8, length={"max_epochs": 1})
    with pytest.raises(qat.QatError, match="middle of an epoch with batch_size=8"):
        fit(4, length={"max_epochs": 2}, ckpt_path="last.ckpt")


def test_the_check_leaves_no_loader_workers_behind():
    class Counting(Lit):
        def on_validation_end(self):
            workers.append(len(set(multiprocessing.active_children()) - earlier))

    workers, earlier = [], set(multiprocessing.active_children())
    validation = DataLoader(loader().dataset, 8, num_workers=1, persistent_workers=True)
    gc.disable()
    try:
        trainer(Qat(), qat.Int8Export(), max_epochs=1).fit(Counting(), loader(), validation)
    finally:
        gc.enable()
    assert len(workers) >= 4
    assert max(workers) == 1  # The trainer's own.
