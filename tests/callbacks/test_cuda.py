"""On a real GPU, against the CPU's result or the file in its runtime."""

import copy
import os
import subprocess
import sys

import gpu_kernel_checks as checks
import lightning as L
import pytest
import torch
import torch.nn.functional as F
from commands import report_in
from lightning.pytorch.callbacks import ModelCheckpoint
from nets import (
    HELPERS,
    Lit,
    Net,
    Wired,
    calibrated,
    images,
    loader,
    ranges,
    relative_error,
    same_state,
    snapshot,
    step,
    trainer,
    uneven,
)
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import qat
from qat import Int8Export, QConfig
from qat import QuantizationAwareTraining as Qat
from qat.callbacks.resume import LastCheckpoint
from qat.cli.run.ranks import free_port
from qat.numerics import activations
from qat.numerics.fast import compiled

cuda = pytest.mark.cuda
pytestmark = pytest.mark.slow

GPU = torch.device("cuda")
ON_GPU = {"accelerator": "gpu", "devices": 1}
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture
def no_tf32(monkeypatch):
    """cuDNN uses TF32 by default, which would hide small differences from the CPU."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def run(*command):
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-6000:]


def gradients(model):
    return torch.cat([p.grad.flatten().cpu() for p in model.parameters() if p.grad is not None])


def outputs_of(folder):
    """Those of the run's last checkpoint on the CPU, which its file must give too."""
    expected = qat.restore(Lit(), f"{folder}/last.ckpt").eval()(images(64))
    assert relative_error(qat.load(f"{folder}/model.onnx")(images(64)), expected) < 0.01
    return expected


# Kernels


@cuda
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_inductors_kernels_and_the_uncompiled_ops_give_the_cpus_bits(dtype, compiles, monkeypatch):
    monkeypatch.setattr(compiled, "WORTH_COMPILING", 0)
    monkeypatch.setattr(compiled.Kernel, "compiler_works", compiles)
    for name in ("_round", "_round_dynamically"):
        monkeypatch.setattr(activations, name, compiled.Kernel(getattr(activations, name).function))

    def rounded(x, grid):
        values, found = activations.fake_quantize(leaf := x.clone().requires_grad_(), grid)
        return values, found, torch.autograd.grad(values, leaf, x), activations.fake_quantize_dynamically(x)

    for shape in ((1024, 1024), (999, 77), (64, 64)):
        checks.assert_same_bits(
            rounded, GPU, checks.with_ties(shape, 0.013).to(dtype), torch.tensor(checks.GRIDS["plain"])
        )
    assert bool(activations._round.builds) == bool(activations._round_dynamically.builds) == compiles


@cuda
def test_a_learned_ranges_gradient_is_the_cpus(monkeypatch):
    monkeypatch.setattr(compiled, "WORTH_COMPILING", 0)
    x, results = torch.randn(1024, 1024), []
    for device, compiles in (("cpu", False), (GPU, True)):
        monkeypatch.setattr(compiled.Kernel, "compiler_works", compiles)
        leaves = [each.to(device, copy=True).requires_grad_() for each in (x, torch.zeros(2))]
        grid = torch.tensor(checks.GRIDS["plain"], device=device)
        values, _ = activations.fake_quantize(leaves[0], grid, ends=leaves[1])
        results.append(torch.autograd.grad(values, leaves, x.to(device)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=0, check_device=False)


# The plain API


@cuda
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_step_is_the_cpus(layout, frozen, no_tf32):
    reference = qat.set_phase(calibrated(Net(), images(64)).train(), freeze_bn=frozen)
    model, x = copy.deepcopy(reference).to(GPU, memory_format=layout), images(64, seed=1)
    outputs = model(x.to(GPU, memory_format=layout)), reference(x)
    for each, output in zip((model, reference), outputs, strict=True):
        output.square().mean().backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    assert relative_error(outputs[0].cpu(), outputs[1]) < 2e-3
    assert relative_error(gradients(model), gradients(reference)) < 2e-3
    torch.testing.assert_close(ranges(model), ranges(reference), rtol=2e-3, atol=1e-4)


@cuda
@pytest.mark.parametrize("qconfig", [QConfig.static(), QConfig.static(weight_bits=4, group_size=8)], ids=["8", "4"])
def test_calibration_finds_what_it_finds_on_the_cpu(qconfig, no_tf32):
    plain, batches, x = uneven().eval(), [images(64, seed) for seed in range(3)], images(256, seed=9)
    reference, model = (
        qat.calibrate(qat.prepare(copy.deepcopy(plain).to(device), qconfig, images()), batches)
        for device in ("cpu", GPU)
    )
    torch.testing.assert_close(ranges(model), ranges(reference), rtol=0.01, atol=1e-4)
    errors = relative_error(model(x.to(GPU)).cpu(), plain(x)), relative_error(reference(x), plain(x))
    assert errors[0] == pytest.approx(errors[1], rel=0.1)


@cuda
@pytest.mark.parametrize("kind", ["conv", "linear"])
def test_tf32_moves_few_outputs_and_none_by_more_than_one_level(kind):
    first = nn.Conv2d(64, 64, 3, padding=1) if kind == "conv" else nn.Linear(64, 64)
    model, x, seen = nn.Sequential(first, nn.Linear(64, 4)), torch.randn(2, 64, 16, 64), []
    calibrated(model, x, mapping=QConfig.static(equalize=False))
    first.register_forward_hook(lambda module, args, output: seen.append(output.detach().cpu()))
    model(x)
    torch.set_float32_matmul_precision("high")  # Convolutions use TF32 by default.
    try:
        model.to(GPU)(x.to(GPU))
    finally:
        torch.set_float32_matmul_precision("highest")
    levels = (seen[1] - seen[0]).abs() / seen[0].unique().diff().min()
    assert len(seen[1].unique()) <= 256
    assert levels.max() < 1.01
    assert (levels > 0).float().mean() < 0.02


@cuda
@pytest.mark.parametrize("phase", [{}, {"freeze_bn": True}, {"fake_quant": False}], ids=str)
@pytest.mark.parametrize("qconfig", [None, QConfig.static(weight_bits=4), QConfig.dynamic()], ids=["8", "4", "dynamic"])
def test_a_step_never_waits_for_the_device(qconfig, phase):
    x = torch.randn(64, 3, 64, 64, device=GPU)
    model = qat.set_phase(calibrated(Net().to(GPU), x, mapping=qconfig).train(), **phase)
    assert_never_waits(lambda: step(model, x))


def assert_never_waits(work):
    work()
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = work()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@cuda
@pytest.mark.parametrize("qconfig", [QConfig.dynamic(), QConfig.static()], ids=["dynamic", "static"])
def test_a_recurrent_step_never_waits_for_the_device(qconfig):
    x, model = torch.randn(5, 3, 6, device=GPU), Wired(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(6, 8, bidirectional=True))
    calibrated(model.to(GPU), x, mapping=qconfig).train()
    assert_never_waits(lambda: step(model, x))


def takes_lengths(m, x, lengths):
    packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    return pad_packed_sequence(m.rnn(packed)[0], batch_first=True)[0]


@cuda
@pytest.mark.parametrize("scheme", ["dynamic", "static", "float16"])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_train_as_on_the_cpu_and_export(kind, scheme, no_tf32, recwarn):
    plain = Wired(takes_lengths, rnn=kind(6, 16, 2, bidirectional=True, batch_first=True))
    x, lengths, qconfig = torch.randn(4, 7, 6), torch.tensor([3, 7, 1, 5]), getattr(QConfig, scheme)()
    reference = calibrated(copy.deepcopy(plain), x, lengths, mapping=qconfig).train()
    model = calibrated(plain.to(GPU), x.to(GPU), lengths, mapping=qconfig).train()
    outputs = model(x.to(GPU), lengths), reference(x, lengths)
    for output in outputs:
        output.square().sum().backward()
    assert relative_error(outputs[0].cpu(), outputs[1]) < 0.02
    assert relative_error(gradients(model), gradients(reference)) < 0.02
    for dtype in DTYPES[1:]:
        model.zero_grad()
        with torch.autocast(GPU.type, dtype):
            output = model(x.to(GPU), lengths)
        output.float().square().sum().backward()
        assert relative_error(gradients(model), gradients(reference)) < 0.05
    qat.export(model, "model.onnx", (x.to(GPU), lengths))
    assert relative_error(qat.load("model.onnx")(x, lengths), model.eval()(x.to(GPU), lengths).cpu()) < 0.02
    assert not [each for each in recwarn if "flatten_parameters" in str(each.message)], "that advice could not help"


@cuda
@pytest.mark.parametrize("qconfig", [QConfig.dynamic(), QConfig.static()], ids=["dynamic", "static"])
def test_a_hugging_face_transformer_trains_in_bf16_and_exports(qconfig):
    import transformers

    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=100, **sizes)).to(GPU)
    ids = torch.randint(100, (32, 12))
    on_cpu = {"input_ids": ids, "attention_mask": (torch.arange(12) < torch.randint(4, 13, (32, 1))).long()}
    inputs, labels = {name: value.to(GPU) for name, value in on_cpu.items()}, (ids[:, 0] % 2).to(GPU)
    qat.calibrate(qat.prepare(model, qconfig, inputs), [inputs]).train()
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, fused=True)
    for _ in range(40):
        with torch.autocast(GPU.type, torch.bfloat16):
            loss = F.cross_entropy(model(**inputs).logits, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    qat.export(model, "model.onnx", inputs)
    logits = qat.load("model.onnx")(**on_cpu)["logits"]
    assert relative_error(logits, model.eval()(**inputs).logits.cpu()) < 0.02
    assert torch.equal(logits.argmax(1), labels.cpu())


@cuda
@pytest.mark.parametrize("frozen", [False, True])
def test_torch_compile_takes_the_eager_step(frozen, no_tf32):
    eager = qat.set_phase(calibrated(Net().to(GPU), images(64)).train(), freeze_bn=frozen)
    inner, x = copy.deepcopy(eager), images(64, seed=1).to(GPU)
    outputs = torch.compile(inner, fullgraph=True)(x), eager(x)
    for each, output in zip((inner, eager), outputs, strict=True):
        output.square().mean().backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    assert relative_error(*outputs) < 5e-3
    assert relative_error(gradients(inner), gradients(eager)) < 5e-3
    torch.testing.assert_close(ranges(inner), ranges(eager), rtol=2e-3, atol=1e-4)


@cuda
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_neither_gradients_nor_ranges(reentrant, frozen, no_tf32):
    """On a GPU, backward and so the recomputation run in another thread."""
    results = []
    for call in (lambda block, x: block(x), lambda block, x: checkpoint(block, x, use_reentrant=reentrant)):
        torch.manual_seed(0)
        model = Wired(lambda m, x, call=call: call(m.net, m.first(x)), first=nn.Conv2d(3, 3, 1), net=Net())
        qat.set_phase(calibrated(model.to(GPU), images()).train(), freeze_bn=frozen)
        model(images(seed=1).to(GPU) * 2).square().mean().backward()
        torch.optim.SGD(model.parameters(), 0.0).step()
        results.append((gradients(model), ranges(model)))
    torch.testing.assert_close(*results)


# The callbacks


def fit(folder, quantizing, *callbacks, **options):
    torch.manual_seed(0)
    callbacks = quantizing, Int8Export(folder), ModelCheckpoint(folder, "last"), *callbacks
    trainer(*callbacks, max_epochs=3, **options).fit(Lit(), loader(64), loader())
    return outputs_of(folder)


@cuda
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed", "bf16-true"])
def test_a_fit_ends_where_the_cpus_does_and_exports(precision):
    expected = fit("cpu", Qat(quantize_at=1, freeze_bn_at=2))
    got = fit("gpu", Qat(quantize_at=1, freeze_bn_at=2), precision=precision, **ON_GPU)
    assert relative_error(got, expected) < 0.05
    assert report_in("gpu")["ops"] == report_in("cpu")["ops"]


@cuda
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_four_bits_with_learned_ranges_distillation_and_oscillation_freezing(precision):
    qconfig = QConfig.static(weight_bits=4, observer="learned", weight_observer="learned")
    aids = {"quantize_at": 1, "distill": True, "freeze_oscillations": True}
    expected = fit("cpu", Qat(qconfig, **aids))
    got = fit("gpu", Qat(qconfig, **aids), precision=precision, **ON_GPU)
    assert relative_error(got, expected) < 0.1


class Noisy(Lit):
    def training_step(self, batch, batch_idx):
        return super().training_step((F.dropout(batch[0], 0.2), batch[1]), batch_idx)


class Crash(L.Callback):
    def __init__(self, at):
        self.at = at

    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step == self.at:
            raise RuntimeError("preempted")


@cuda
@pytest.mark.parametrize("stop", [2, 5, 10])
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_a_resumed_deterministic_run_equals_an_unbroken_one(precision, stop):
    def state_after(*extra, **options):
        torch.manual_seed(0)
        schedule = Qat(quantize_at=1, freeze_bn_at=2, freeze_observers_at=2.5, calibration_steps=3)
        settings = {"max_epochs": 3, "precision": precision, "deterministic": True, **ON_GPU}
        fitting = trainer(schedule, qat.Resumable(), *extra, **settings)
        fitting.fit(module := Noisy(), loader(shuffle=True), loader(), **options)
        return snapshot(module)

    try:
        with pytest.raises(RuntimeError, match="preempted"):
            state_after(Crash(stop), LastCheckpoint("last.ckpt", 1))
        assert same_state(state_after(ckpt_path="last.ckpt"), state_after())
    finally:
        torch.use_deterministic_algorithms(False)


# Ranks and the command


def on_ranks(count, backend, *scenarios):
    launch = ["-m", "torch.distributed.run", f"--nproc-per-node={count}", "--master-addr=127.0.0.1"]
    run(*launch, f"--master-port={free_port()}", HELPERS / "on_gpu_ranks.py", backend, *scenarios)
    return [torch.load(f"rank{rank}.pt") for rank in range(count)]


@cuda
def test_ddp_on_nccl_ends_where_the_cpu_does():
    ((backend, reductions),) = on_ranks(1, "nccl", "ddp", "collectives")
    assert backend == "nccl"
    assert reductions > 24, "more than one for each step"
    torch.manual_seed(0)
    quantizing = Qat(quantize_at=1, freeze_bn_at=2, calibration_steps=3)
    trainer(quantizing, qat.Resumable(), max_epochs=3).fit(module := Lit(), loader(64))
    for folder in ("ddp", "collectives"):
        assert relative_error(outputs_of(folder), module.eval()(images(64))) < 0.02


@cuda
def test_fsdp2_ends_where_an_unsharded_run_does():
    on_ranks(1, "nccl", "fsdp2")
    assert relative_error(outputs_of("fsdp2"), outputs_of("unsharded")) < 0.02


@cuda
def test_two_ranks_on_one_gpu_agree_and_end_where_two_cpu_ranks_do():
    (first,), (second,) = on_ranks(2, "gloo", "shared_gpu")
    assert same_state(first, second)
    assert relative_error(outputs_of("gpu"), outputs_of("cpu")) < 0.02


@cuda
@pytest.mark.parametrize("settings", [[], ["trainer=gpus"], ["trainer.strategy=fsdp2"]], ids=str)
def test_the_command_trains_on_the_gpu_and_a_machine_without_one_converts(settings):
    run("-m", "qat.cli", "train", *settings, "trainer.devices=1", "logger=csv", "run_dir=a")
    places = set()
    torch.load("a/checkpoints/last.ckpt", map_location=lambda storage, place: places.add(place) or storage)
    assert "cuda:0" in places
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    run("-m", "qat.cli", "convert", "run_dir=a")
    trained, converted = (report_in(folder)["metrics"]["int8"]["val/accuracy"] for folder in ("a/export", "."))
    assert trained >= 0.97
    assert converted == pytest.approx(trained, abs=0.005)
