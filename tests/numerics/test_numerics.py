"""The kernels against torch's own fake-quantize ops and observers."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nets import PLAIN, calibrated, ranges, step
from torch import nn
from torch.ao.quantization import observer

import qat
from qat.config.qconfig import Activations
from qat.numerics import activations
from qat.numerics.fast import compiled
from qat.numerics.ranges import Observed, Ranges


def grid(scale, zero, floor=-math.inf, ceiling=math.inf):
    return torch.tensor([scale, -zero, 255 - zero, floor, ceiling, -math.inf, math.inf])


def with_gradient(function, x):
    leaf = x.clone().requires_grad_()
    y = function(leaf * 1)
    y.backward(x.cos())
    return y.detach(), leaf.grad


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(-8, 2), st.integers(0, 255), st.booleans(), st.booleans())
def test_values_and_gradients_match_torch(exponent, zero, overwrite, channels_last):
    scale = 2.0**exponent  # torch multiplies by the reciprocal, which is exact only for these.
    x = (torch.randn(2, 3, 4, 5, generator=torch.Generator().manual_seed(zero)) * 300).round() * scale / 2
    x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
    ours = with_gradient(lambda t: activations.fake_quantize(t, grid(scale, zero), overwrite=overwrite)[0], x)
    theirs = with_gradient(lambda t: torch.fake_quantize_per_tensor_affine(t, scale, zero, 0, 255), x)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert ours[0].stride() == x.stride()


def test_a_large_mask_takes_one_bit_per_value():
    x, saved = torch.randn(32, 32, 32, 40).contiguous(memory_format=torch.channels_last) * 3, []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
        ours = with_gradient(lambda t: activations.fake_quantize(t, grid(1 / 64, 100))[0], x)
    theirs = with_gradient(lambda t: torch.fake_quantize_per_tensor_affine(t, 1 / 64, 100, 0, 255), x)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert sum(saved) == x.numel() // 8
    leaf = x.clone().requires_grad_()
    activations.fake_quantize(leaf, grid(1 / 64, 100))[0].backward(x.cos().contiguous())
    assert torch.equal(leaf.grad, theirs[1])


def test_fused_relu6_matches_the_separate_ops():
    x = torch.randn(1000) * 5
    ours = with_gradient(lambda t: activations.fake_quantize(t, grid(1 / 32, 0, 0, 6))[0], x)
    theirs = with_gradient(lambda t: torch.fake_quantize_per_tensor_affine(nn.ReLU6()(t), 1 / 32, 0, 0, 255), x)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_compiled_kernels_equal_the_uncompiled_ones_for_every_shape(monkeypatch):
    monkeypatch.setattr(compiled, "WORTH_COMPILING", 0)

    def run(x):
        quantize, values = activations.fake_quantize, activations.values_on_grid(x, grid(0.013, 9), None)
        return values, [with_gradient(lambda t, o=o: quantize(t, grid(0.013, 9), overwrite=o)[0], x) for o in (0, 1)]

    inputs = [torch.randn(32, 32, 32, 33), torch.randn(9, 7, 31, 31).contiguous(memory_format=torch.channels_last)]
    monkeypatch.setattr(activations, "_round", compiled.Kernel(activations._round.function))
    results = [run(x) for x in inputs]
    assert (len(activations._round.builds), len(activations._round.by_shapes)) == (1, 2)
    assert compiled.Kernel.compiler_works
    monkeypatch.setattr(compiled.Kernel, "compiler_works", False)
    torch.testing.assert_close(results, [run(x) for x in inputs], rtol=0, atol=0)


def test_a_compiled_kernel_is_never_used_for_a_layout_that_it_was_not_built_for(monkeypatch):
    monkeypatch.setattr(compiled, "WORTH_COMPILING", 0)
    kernel, x = compiled.Kernel(lambda x, y: x * y), torch.randn(1024, 512)
    kernel(x, x[1])
    monkeypatch.setattr(compiled, "WORTH_COMPILING", 1 << 30)
    for other, factor in ((x[:8], x[2]), (x[:9, ::2], x[3, :256]), (x[:8], x[0, :1]), (x[:8].half(), x[2])):
        assert torch.equal(kernel(other, factor), other * factor)
    assert sum(map(callable, kernel.by_shapes.values())) == 2


def test_a_kernel_is_compiled_only_once_that_has_begun_to_pay(monkeypatch):
    monkeypatch.setattr(compiled, "WORTH_COMPILING", 10 << 20)
    kernel, x, builds = compiled.Kernel(lambda x, y: x * y), torch.randn(2048, 512), []
    for _ in range(12):
        assert torch.equal(kernel(x, x[1]), x * x[1])
        builds.append(len(kernel.builds))
    assert builds == [0] * 9 + [1] * 3


def test_a_machine_without_a_compiler_gets_the_same_result(monkeypatch):
    monkeypatch.setattr(compiled.Kernel, "compiler_works", True)
    monkeypatch.setattr(compiled, "WORTH_COMPILING", 0)
    kernel, x = compiled.Kernel(lambda x: x * 3.25), torch.randn(1 << 19)
    broken = {"cpp.cxx": (None, "no-such-compiler"), "fx_graph_cache": False}
    with torch._inductor.config.patch(broken), pytest.warns(UserWarning, match="uncompiled"):
        assert torch.equal(kernel(x), x * 3.25)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("name", ["min_max", "moving_average"])
def test_observers_match_torch(name, symmetric):
    scheme = {"qscheme": torch.per_tensor_symmetric if symmetric else torch.per_tensor_affine}
    moving = observer.MovingAverageMinMaxObserver(averaging_constant=0.1, **scheme)
    theirs = observer.MinMaxObserver(**scheme) if name == "min_max" else moving
    ours = Ranges([Observed(Activations(name, symmetric=symmetric))])
    for size in (1, 5, 2, 0.3):
        x = torch.randn(50) * size + 1
        theirs(x)
        ours.collect({0: activations.extremes(x)})
        ours.commit()
    scale, zero = theirs.calculate_qparams()
    torch.testing.assert_close(ours.grids()[0][0, :3], grid(float(scale), int(zero))[:3])


@pytest.mark.parametrize(("target", "peak"), [("x86", 63), ("vnni", 127), ("arm", 127)])
def test_a_layer_computes_what_torchs_ops_do(target, peak):
    x, layer = torch.randn(16, 12), nn.Linear(12, 5)
    weight, bias = layer.weight.detach(), layer.bias.detach()
    watcher = observer.MinMaxObserver()
    watcher(x)
    scale, zero = watcher.calculate_qparams()
    scales = weight.abs().amax(1) / peak
    expected = nn.functional.linear(
        torch.fake_quantize_per_tensor_affine(x, float(scale), int(zero), 0, 255),
        torch.fake_quantize_per_channel_affine(weight, scales, torch.zeros(5, dtype=torch.int32), 0, -peak, peak),
        (bias / (scale * scales)).round() * scale * scales,
    )
    torch.testing.assert_close(calibrated(layer, x, mapping=qat.QConfig.static(**PLAIN), target=target)(x), expected)


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_weight_observer_remembers_a_weight_that_has_shrunk(per_channel):
    x, qconfig = torch.randn(8, 4), qat.QConfig.static(**PLAIN, weight_observer="min_max", per_channel=per_channel)
    layer = calibrated(nn.Linear(4, 3, bias=False), x, mapping=qconfig)
    with torch.no_grad():
        layer.weight /= 1000
    assert not layer(x).any()


def test_ranges_lag_one_step_and_need_no_call():
    layer = qat.prepare(nn.Linear(4, 4), example_inputs=torch.ones(1, 4))
    optimizer = torch.optim.SGD(layer.parameters(), 0.0)
    step(layer, torch.ones(2, 4), optimizer)
    layer(torch.full((2, 4), 11.0)).sum().backward()
    assert ranges(layer)["linear input"][1] == 1
    optimizer.step()
    assert ranges(layer)["linear input"][1] == pytest.approx(2)


def test_ranges_move_in_a_loop_with_no_optimizer():
    layer = qat.prepare(nn.Linear(4, 4), example_inputs=torch.ones(1, 4))
    for size in (1.0, 11.0):
        layer(torch.full((2, 4), size))
    layer.eval()(torch.full((2, 4), 1000.0))
    assert ranges(layer)["linear input"][1] == pytest.approx(2)
