"""With mixed precision, checkpointing, accumulation, compilation, averaging and resuming."""

import copy

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import callbacks
from nets import (
    Lit,
    Net,
    Wired,
    calibrated,
    exported,
    images,
    loader,
    ranges,
    relative_error,
    same_state,
    snapshot,
    step,
    trainer,
)
from torch import nn
from torch.optim import swa_utils
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torchdata.stateful_dataloader import StatefulDataLoader

import qat
from qat import Int8Export
from qat import QuantizationAwareTraining as Qat


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed", "bf16-true"])
def test_precision_settings_train_and_export(precision):
    module = Lit()
    trainer(Qat(), Int8Export(), precision=precision).fit(module, loader(), loader())
    assert module.state_dict()["_qat.ranges"].dtype == torch.float32
    assert relative_error(qat.load("export/model.onnx")(images()), module.float().eval()(images())) < 0.02


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_scales_stay_fp32_and_outputs_keep_their_dtype(dtype):
    model = calibrated(Net(), images())
    before, expected = ranges(model), model(images())
    with torch.autocast("cpu", dtype):
        assert model(images()).dtype == dtype
    output = model.to(dtype)(images().to(dtype))
    assert (output.dtype, ranges(model)) == (dtype, before)
    assert relative_error(output.float(), expected) < 0.05


def checkpointed(how):
    def forward(m, x):
        def block(y):
            return F.relu(m.norm(m.a(y))) + y

        x = m.first(x)
        if how is None:
            return m.last(m.norm2(m.b(block(x))))
        x = checkpoint(block, x, use_reentrant=how)
        return m.last(m.norm2(checkpoint(m.b, x, use_reentrant=how)))  # Cut between a conv and its BN.

    torch.manual_seed(0)
    parts = {name: nn.Conv2d(3, 3, 1) for name in ("first", "a", "b", "last")}
    return calibrated(Wired(forward, **parts, norm=nn.BatchNorm2d(3), norm2=nn.BatchNorm2d(3)), images()).train()


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_neither_gradients_nor_ranges(reentrant, frozen):
    results = []
    for model in (checkpointed(None), checkpointed(reentrant)):
        qat.set_phase(model, freeze_bn=frozen)(images(seed=1) * 2).square().mean().backward()
        torch.optim.SGD(model.parameters(), 0.0).step()
        results.append(([p.grad for p in model.parameters()], ranges(model)))
    torch.testing.assert_close(*results)


def test_accumulation_moves_the_ranges_once_per_step():
    layer = calibrated(nn.Linear(2, 2), torch.ones(1, 2)).train()
    optimizer = torch.optim.SGD(layer.parameters(), 0.0)
    for size in (21.0, 3.0, 5.0):
        layer(torch.full((1, 2), size)).sum().backward()
    optimizer.step()
    assert ranges(layer)["linear input"][1] == pytest.approx(3)


@pytest.mark.slow
def test_compile_has_no_graph_break_and_one_graph_per_phase():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    eager = calibrated(Net(), images()).train()
    inner = copy.deepcopy(eager)
    compiled = torch.compile(inner, backend=backend, fullgraph=True)
    optimizers = [torch.optim.SGD(model.parameters(), 0.01) for model in (eager, compiled)]
    for phase in ({}, {"freeze_bn": True}, {"observe": False}):
        for seed in range(3):
            losses = [
                step(qat.set_phase(m, **phase), images(seed=seed), o)
                for m, o in zip((eager, compiled), optimizers, strict=True)
            ]
            torch.testing.assert_close(*losses, rtol=1e-3, atol=1e-5)
    assert len(graphs) == 3
    torch.testing.assert_close(snapshot(inner), snapshot(eager), rtol=1e-3, atol=1e-4)
    exported(compiled, images())


@pytest.mark.slow
@pytest.mark.parametrize("whole", [False, True])
def test_a_compiled_module_trains_and_exports(whole):
    module = Lit()
    if not whole:
        module.net.compile(backend="aot_eager")
    fitted = torch.compile(module, backend="aot_eager") if whole else module
    trainer(Qat(freeze_bn_at=9, freeze_observers_at=9), Int8Export(), callbacks.ModelCheckpoint(".", "last")).fit(
        fitted, loader()
    )
    expected = qat.restore(Lit(), "last.ckpt").eval()(images())
    assert relative_error(qat.load("export/model.onnx")(images()), expected) < 0.02


class HostReads(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(name in str(func) for name in ("_local_scalar_dense", "nonzero", "lift_fresh", "aten.equal")):
            self.found.append(func)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("frozen", [False, True])
def test_a_step_neither_reads_a_tensor_on_the_host_nor_uploads_one(frozen):
    model, x = qat.set_phase(calibrated(Net(), images()).train(), freeze_bn=frozen), images()
    with HostReads() as reads:
        step(model, x)
    assert reads.found == []


@pytest.mark.parametrize("use_buffers", [False, True])
def test_an_averaged_copy_has_ranges_and_scales_that_fit(use_buffers):
    model = qat.prepare(Net(), example_inputs=images())
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.8), use_buffers=use_buffers)
    for seed in range(6):
        average.update_parameters(model)
        step(model, images(seed=seed))
    assert ranges(average)["stem:conv2d input"] == pytest.approx(ranges(model)["stem:conv2d input"], rel=0.2)
    report, _ = exported(average, images())
    assert report.agreement["quantization_error"] < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("first", [False, True])
def test_lightnings_weight_averaging_saves_resumes_and_exports(first):
    def fit(epochs, **options):
        torch.manual_seed(0)
        pair = [callbacks.WeightAveraging(), Qat(freeze_bn_at=9, freeze_observers_at=9)]
        saving = callbacks.ModelCheckpoint(".", f"after{epochs}", enable_version_counter=False)
        extra = [Int8Export()] if options else []
        trainer(*(pair if first else pair[::-1]), *extra, saving, max_epochs=epochs).fit(
            module := Lit(), loader(), loader(), **options
        )
        return module.eval()

    fit(1)
    unbroken, resumed = fit(2), fit(2, ckpt_path="after1.ckpt")
    assert same_state(snapshot(unbroken), snapshot(resumed))
    assert torch.equal(qat.restore(Lit(), "after2.ckpt").eval()(images()), resumed(images()))
    assert relative_error(qat.load("export/model.onnx")(images()), resumed(images())) < 0.02
    Lit.load_from_checkpoint("after2.ckpt")


def test_stochastic_weight_averaging_measures_bn_and_ranges_anew():
    module, export = Lit(), Int8Export()
    averaging = callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=1)
    trainer(averaging, Qat(freeze_bn_at=1, freeze_observers_at=2), export, max_epochs=3).fit(module, loader(scale=5))
    assert module.net.lone.running_var.mean() > 15
    assert export.report.agreement["quantization_error"] < 0.1


class Noisy(Lit):
    def training_step(self, batch, batch_idx):
        return super().training_step((F.dropout(batch[0], 0.2), batch[1]), batch_idx)


class Crash(L.Callback):
    def __init__(self, at):
        self.at = at

    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step == self.at:
            raise RuntimeError("preempted")


@pytest.mark.parametrize("stop", [2, 4, 5, 8, 10])
@pytest.mark.parametrize("stateful", [False, True])
def test_a_resumed_run_equals_an_unbroken_one(stop, stateful):
    from qat.callbacks.resume import LastCheckpoint

    def fit(*extra, **options):
        torch.manual_seed(0)
        schedule = Qat(quantize_at=1, freeze_bn_at=2, freeze_observers_at=2.5, calibration_steps=3)
        data = StatefulDataLoader(loader().dataset, 8) if stateful else loader(shuffle=True)
        trainer(schedule, qat.Resumable(), *extra, max_epochs=3).fit(module := Noisy(), data, loader(), **options)
        return snapshot(module)

    with pytest.raises(RuntimeError, match="preempted"):
        fit(Crash(stop), LastCheckpoint("last.ckpt", 1))
    assert same_state(fit(ckpt_path="last.ckpt"), fit())
