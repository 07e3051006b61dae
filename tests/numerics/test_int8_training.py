"""The forward pass on real int8 kernels gives what the float simulation gives, and keeps less for backward."""

import copy
from unittest import mock

import pytest
import torch
from nets import calibrated, relative_error
from torch import nn

import qat
from qat.engine.simulation import rounded
from qat.engine.simulation.simulation import simulation_of
from qat.numerics.fast import compiled, integer_forward, onednn

pytestmark = pytest.mark.skipif(not onednn.kernels_work(), reason="needs an x86 CPU")

LAYERS = {
    "linear": (lambda: nn.Linear(128, 96), (8, 50, 128)),
    "no bias": (lambda: nn.Linear(256, 64, bias=False), (300, 256)),
    "3x3": (lambda: nn.Conv2d(16, 32, 3, padding=1), (4, 16, 20, 20)),
    "1x1": (lambda: nn.Conv2d(64, 96, 1), (4, 64, 16, 16)),
    "few positions": (lambda: nn.Conv2d(64, 128, 3, 2, (1, 2), (1, 2)), (2, 64, 9, 11)),
}
QCONFIGS = {
    "static": qat.QConfig.static(),
    "dynamic": qat.QConfig.dynamic(),
    "learned": qat.QConfig.static(weight_bits=4, activation_bits=4),
    "groups": qat.QConfig.static(weight_bits=4, group_size=8),
}


def outputs_and_gradients(model, x):
    x = x.clone().requires_grad_()
    y = model.train()(x)
    (y * torch.linspace(-1, 1, y.numel()).view(y.shape)).sum().backward()
    return [y, x.grad, *(p.grad for p in model.parameters())]


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(onednn, "WORTH_A_KERNEL", 1)
    monkeypatch.setattr(integer_forward, "POSITIONS_FOR_PACKING", 1)


@pytest.fixture(params=[False, True], ids=["avx2", "vnni"])
def each_kind_of_cpu(request, monkeypatch):
    """Both sets of kernels are right for the default target on any x86 CPU."""
    for name in ("has_vnni", "beats_mkl"):
        monkeypatch.setattr(onednn, name, lambda: request.param)


@pytest.mark.usefixtures("each_kind_of_cpu")
@pytest.mark.parametrize("scheme", QCONFIGS)
@pytest.mark.parametrize("kind", LAYERS)
def test_outputs_and_gradients_equal_the_simulation(kind, scheme):
    build, shape = LAYERS[kind]
    if scheme == "dynamic" and len(shape) == 4:
        pytest.skip("a convolution is never dynamic")
    x = torch.randn(shape) * torch.logspace(-1, 0.5, shape[-1])
    for layout in (torch.contiguous_format, torch.channels_last)[: 1 + (len(shape) == 4)]:
        model = calibrated(build().to(memory_format=layout), x, mapping=QCONFIGS[scheme])
        twin, laid_out = copy.deepcopy(model), x.contiguous(memory_format=layout)
        with mock.patch.object(integer_forward, "integer_layer", wraps=integer_forward.integer_layer) as used:
            fast = outputs_and_gradients(model, laid_out)
            with torch.backends.mkldnn.flags(enabled=False):
                simulated = outputs_and_gradients(twin, laid_out)
        assert used.call_count == 1
        assert fast[0].stride() == simulated[0].stride()
        for got, expected in zip(fast, simulated, strict=True):
            assert relative_error(got, expected) < 1e-3
        # In evaluation the packed weight is kept, and must serve other sizes too.
        for batch in (laid_out, laid_out[:2], laid_out):
            with torch.no_grad():
                fast = model.eval()(batch)
            with torch.backends.mkldnn.flags(enabled=False):
                assert relative_error(fast, twin.eval()(batch)) < 1e-3


def test_full_range_weights_never_overflow():
    layer, x = nn.Linear(256, 64, bias=False), torch.ones(300, 256)
    nn.init.ones_(layer.weight)
    torch.testing.assert_close(calibrated(layer, x, target="vnni")(x), torch.full((300, 64), 256.0), rtol=0.01, atol=0)


def test_a_nan_and_dropout_fall_back_to_float():
    x = torch.randn(300, 128)
    model = calibrated(nn.Sequential(nn.Linear(128, 128), nn.Dropout(0.3), nn.Linear(128, 128)), x).train()
    twin = copy.deepcopy(model)
    torch.manual_seed(1)
    fast = model(x)
    with torch.backends.mkldnn.flags(enabled=False):
        torch.manual_seed(1)
        assert relative_error(fast, twin(x)) < 2e-3
    x[0, 0] = torch.nan
    assert model(x)[0].isnan().all()


def test_a_gradient_penalty_has_the_simulations_gradient():
    x = torch.randn(300, 128, requires_grad=True)
    model, found = calibrated(nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 128)), x.detach()), []
    for enabled in (True, False):
        with torch.backends.mkldnn.flags(enabled=enabled):
            (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
            found.append(torch.autograd.grad(slope.square().sum(), model[0].weight)[0])
    assert relative_error(*found) < 5e-3


@pytest.mark.slow
@pytest.mark.parametrize("bits", [8, 4])
def test_compiled_weight_kernels_give_the_same_bits(bits, monkeypatch):
    """A resumed run compiles at another step than an unbroken one."""
    convolutions = nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 8, 3), nn.Flatten()
    model, x = nn.Sequential(*convolutions, nn.Linear(128, 32)), torch.randn(64, 8, 8, 8) * torch.rand(8, 1, 1)
    model[1].running_var.uniform_(0.5, 2)
    mapping = qat.QConfigMapping().set_global(qat.QConfig.static(weight_bits=bits))
    mapping.set_module_name("5", qat.QConfig.static(weight_bits=4, group_size=32) if bits == 4 else None)
    model = calibrated(model.to(memory_format=torch.channels_last), x, mapping=mapping)
    twin = copy.deepcopy(qat.set_phase(model, freeze_bn=True))
    expected = outputs_and_gradients(model, x)
    monkeypatch.setattr(rounded, "_kernels", {})
    monkeypatch.setattr(rounded, "Kernel", CompilingAtOnce)
    torch.testing.assert_close(outputs_and_gradients(twin, x), expected, rtol=0, atol=0)
    assert compiled.Kernel.compiler_works
    assert rounded._kernels and all(kernel.builds for kernel in rounded._kernels.values())


class CompilingAtOnce(compiled.Kernel):
    def __call__(self, *arguments):
        with mock.patch.object(compiled, "WORTH_COMPILING", 0):
            return super().__call__(*arguments)


@pytest.mark.parametrize("frozen", [False, True])
def test_weights_and_learned_scales_get_the_gradients_of_torchs_learnable_fake_quant(frozen):
    model, x = nn.Sequential(nn.Conv2d(4, 8, 3, bias=False), nn.BatchNorm2d(8)), torch.randn(64, 4, 6, 6)
    nn.init.normal_(model[0].weight)
    nn.init.uniform_(model[1].weight, 0.5, 2)
    plain = copy.deepcopy(model).train(not frozen)
    qconfig = qat.QConfig.weight_only(weight_bits=4, tune_rounding=False, correct_bias=False)
    qat.set_phase(calibrated(model, x, mapping=qconfig), freeze_bn=frozen)
    model._qat_ranges[:, :2] *= 0.9  # The largest weight of a row may lie exactly on the last tie.
    scale = (simulation_of(model).ranges.peaks() / 7.5).requires_grad_()
    ours, target = model.train()(x), torch.randn(64, 8, 4, 4)
    weight = torch._fake_quantize_learnable_per_channel_affine(plain[0].weight, scale, torch.zeros(8), 0, -8, 7)
    theirs = plain[1](nn.functional.conv2d(x, weight))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    got = torch.autograd.grad((ours * target).sum(), (model[0].weight, model._qat_range_steps))
    expected = torch.autograd.grad((theirs * target).sum(), (plain[0].weight, scale))
    assert (expected[0] == 0).any()
    assert relative_error(got[0], expected[0]) < 1e-3
    assert relative_error(got[1][:, 1], expected[1] * scale) < 1e-3
