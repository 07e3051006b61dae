"""A prepared model's state: copies, checkpoints, modes and bad batches."""

import copy
import inspect
import io
import json
import os
import pickle
import random
import subprocess
import sys

import pytest
import torch
from nets import Net, Wired, calibrated, exported, images, ranges, same_state, snapshot, step
from torch import nn

import qat


def test_prepare_leaves_no_mark():
    model, x = Net(), images(1)
    model.norm.eval()
    before, parameters, modules = snapshot(model), list(model.parameters()), list(model.modules())
    states = torch.get_rng_state(), random.getstate()
    assert qat.prepare(model, example_inputs=(x,)) is model
    assert type(model) is Net
    assert list(model.modules()) == modules
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert same_state(before, {key: value for key, value in snapshot(model).items() if "_qat" not in key})
    assert model.training
    assert not model.norm.training
    assert torch.equal(states[0], torch.get_rng_state())
    assert states[1] == random.getstate()
    assert list(inspect.signature(model.forward).parameters) == ["x"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_works_and_is_independent(duplicate):
    model = calibrated(Net(), images())
    twin, before = duplicate(model), snapshot(model)
    assert torch.equal(twin(images()), model(images()))
    step(twin.train(), images() * 10)
    qat.set_phase(twin, fake_quant=False)
    twin.half().float().load_state_dict(snapshot(twin))
    assert ranges(twin) != ranges(model)
    assert same_state(before, snapshot(model))


def test_a_state_dict_is_plain_and_restores_a_fresh_model():
    model = qat.set_phase(calibrated(Net(), images()), freeze_bn=True)
    torch.save(model.state_dict(), "model.pt")
    restored = qat.restore(Net(), "model.pt")
    reloaded = qat.prepare(Net(), example_inputs=images())
    reloaded.load_state_dict(torch.load("model.pt", weights_only=True))
    for other in (restored, reloaded):
        assert same_state(snapshot(model), snapshot(other))
        assert torch.equal(other.eval()(images()), model(images()))


def test_a_float_state_dict_loads_into_a_prepared_model():
    source, model = Net(), qat.prepare(Net(), example_inputs=images())
    model.load_state_dict(source.state_dict())
    assert torch.equal(model.stem.weight, source.stem.weight)


def test_preparing_twice_keeps_the_ranges_unless_the_mapping_changes():
    model = calibrated(Net(), images())
    expected = model(images())
    assert torch.equal(qat.prepare(model, example_inputs=images())(images()), expected)
    with pytest.raises(qat.QatError):
        qat.prepare(model, qat.QConfigMapping().set_module_name("typo", None), images())
    assert torch.equal(model(images()), expected)
    qat.prepare(model, qat.QConfig.dynamic(), images())
    assert ranges(model) == {}


class Exploit:
    def __reduce__(self):
        return os.mkdir, ("exploited",)


def newer(state):
    plan = json.loads(bytes(state["_qat.plan"].tolist())) | {"format_version": 99}
    return state | {"_qat.plan": torch.tensor(list(json.dumps(plan).encode()), dtype=torch.uint8)}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state | {"extra": Exploit()}, "could run code"),
        (newer, "format version 99.*Upgrade"),
        (lambda state: state | {"head.weight": torch.zeros(2, 2)}, "another model.*head.weight"),
        (lambda state: Net().state_dict(), "no quantization"),
        (lambda state: state | {"_qat.plan": state["_qat.plan"][:50]}, "damaged"),
    ],
)
def test_a_bad_checkpoint_is_refused_and_changes_nothing(spoil, message):
    torch.save(spoil(dict(calibrated(Net(), images()).state_dict())), "bad.pt")
    model = Net()
    before = snapshot(model)
    with pytest.raises(qat.QatError, match=message):
        qat.restore(model, "bad.pt")
    assert same_state(before, snapshot(model))
    assert not os.path.exists("exploited")


def test_a_truncated_checkpoint_is_named(tmp_path):
    torch.save(calibrated(Net(), images()).state_dict(), whole := io.BytesIO())
    (tmp_path / "cut.pt").write_bytes(whole.getvalue()[:3000])
    with pytest.raises(qat.QatError, match=r"cut\.pt is truncated"):
        qat.restore(Net(), "cut.pt")


def test_a_state_dict_of_another_mapping_is_refused():
    other = qat.prepare(Net(), qat.QConfigMapping().set_module_name("inner", None), images())
    with pytest.raises(qat.QatError, match=r"mapping.*inner"):
        other.load_state_dict(calibrated(Net(), images()).state_dict())


def test_evaluation_never_moves_a_range():
    model = qat.prepare(Net(), example_inputs=images())
    step(model, images())
    before = snapshot(model)
    model.eval()(images() * 100)
    torch.optim.SGD(model.parameters(), 0.0).step()
    assert same_state(before, snapshot(model))


def test_frozen_statistics_stay_fixed_and_bn_still_learns():
    model = qat.prepare(Net(), example_inputs=images())
    step(model, images())
    before = snapshot(qat.set_phase(model, freeze_bn=True))
    step(model.eval().train(), images(seed=1) * 3)
    changed = {key for key, value in snapshot(model).items() if not torch.equal(value, before[key])}
    assert not [key for key in changed if "running" in key or "tracked" in key]
    assert {"norm.weight", "norm.bias", "lone.weight"} <= changed
    assert model.norm.training


@pytest.mark.parametrize("training", [True, False])
def test_with_fake_quant_off_it_is_the_float_model(training):
    def forward(m, x):
        x = m.drop(m.norm(m.conv(x)).relu())
        return m.last(x * 2 if m.training else x + 1)

    parts = {"conv": nn.Conv2d(3, 4, 1), "norm": nn.BatchNorm2d(4, eps=0.1, momentum=0.5), "drop": nn.Dropout()}
    plain = Wired(forward, **parts, last=nn.Conv2d(4, 2, 1))
    model = qat.set_phase(calibrated(copy.deepcopy(plain), images()), fake_quant=False)
    outputs = []
    for each in (plain, model):
        torch.manual_seed(1)
        outputs.append(each.train(training)(images()))
    assert torch.equal(*outputs)
    assert torch.equal(plain.norm.running_var, model.norm.running_var)


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf")])
def test_a_broken_batch_is_skipped_counted_and_shows_in_the_loss(bad):
    model = calibrated(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2)), images()).train()
    before, x = ranges(model), images()
    x[0, 0, 0, 0] = bad
    loss = model(x).sum()
    torch.optim.SGD(model.parameters(), 0.0).step()
    assert loss.isnan()
    assert ranges(model) == before
    assert "1 updates skipped" in qat.describe(model).splitlines()[1]


def test_a_broken_calibration_batch_does_not_spoil_the_others():
    model = qat.prepare(nn.Linear(2, 2), example_inputs=torch.ones(1, 2))
    qat.calibrate(model, [torch.tensor([[-1.0, 2.0]]), torch.tensor([[9.0, torch.nan]]), torch.tensor([[0.0, 3.0]])])
    assert ranges(model) == {"linear input": (-1, 3)}


@pytest.mark.parametrize("x", [torch.zeros(0, 8), torch.zeros(4, 8), torch.full((4, 8), 3.0)])
def test_empty_and_constant_tensors(x):
    plain = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))
    model = qat.prepare(copy.deepcopy(plain), example_inputs=torch.randn(1, 8))
    model(x)
    torch.testing.assert_close(model.eval()(x), plain(x), atol=0.05, rtol=0)
    assert torch.tensor(list(ranges(model).values())).isfinite().all()


def test_a_quantizer_that_never_saw_data_is_named():
    with pytest.raises(qat.QatError, match="never saw data: stem:conv2d output"):
        qat.export(qat.prepare(Net(), example_inputs=images()), "model.onnx", images())
    assert not os.listdir()


def test_export_never_alters_the_model():
    model = qat.set_phase(calibrated(Net(), images()).train(), fake_quant=False)
    before, generator = snapshot(model), torch.get_rng_state()
    qat.export(model, "model.onnx", images())
    assert same_state(before, snapshot(model))
    assert all(module.training for module in model.modules())
    assert torch.equal(generator, torch.get_rng_state())
    exported(qat.set_phase(model, fake_quant=True), images())


def test_an_interrupt_leaves_no_mode_behind():
    def forward(m, x):
        if len(x) == 3:
            raise KeyboardInterrupt
        return m.fc(x)

    model = calibrated(Wired(forward, fc=nn.Linear(2, 2)), torch.ones(1, 2))
    with pytest.raises(KeyboardInterrupt):
        model(torch.ones(3, 2))
    assert torch._C._len_torch_function_stack() == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: qat.prepare(Net()), "example"),
        (lambda: qat.prepare(Net(), example_inputs=torch.ones(2)), "fails on the example"),
        (lambda: qat.prepare(Net(), example_inputs=images(), target="avx"), "target='avx'"),
        (lambda: qat.describe(Net()), "not prepared"),
        (lambda: qat.calibrate(calibrated(Net(), images()), []), "no batches"),
        (lambda: qat.calibrate(calibrated(Net(), images()), [(images(), 1)]), "without the labels"),
        (lambda: qat.set_phase(calibrated(Net(), images()), observe=True, scope="stm"), "'stem'"),
        (lambda: qat.prepare(nn.Sequential(calibrated(Net(), images())), None, images()), "another prepared"),
    ],
)
def test_misuse_names_its_remedy(call, message):
    with pytest.raises(qat.QatError, match=message):
        call()


def test_imports_stay_light():
    code = (
        "import sys, qat; assert 'torch' not in sys.modules; qat.prepare, qat.QConfigMapping;"
        "assert not {'lightning', 'onnxruntime', 'wandb', 'hydra'} & set(sys.modules);"
        "import qat.exporting.pipeline; assert callable(qat.export)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
