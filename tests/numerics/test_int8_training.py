"""The forward pass on real int8 kernels gives what the float simulation gives, and keeps less for backward."""

import copy
from unittest import mock

import pytest
import torch
from nets import calibrated, relative_error
from torch import nn

import qat
from qat.numerics.fast import integer_forward, onednn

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
