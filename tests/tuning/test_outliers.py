"""A decoder's huge channels and tokens must not set everyone's range."""

import copy

import pytest
import torch
import torch.nn.functional as F
from nets import relative_error, sites
from torch import nn

import qat
from qat.engine.simulation.simulation import simulation_of

SCHEMES = {"static": qat.QConfig.static, "dynamic": qat.QConfig.dynamic}


class Block(nn.Module):
    """Two layers share an input, as attention's do, and a gated MLP follows."""

    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(64, 128), nn.Linear(64, 128), nn.Linear(128, 64)
        with torch.no_grad():
            for layer in (self.gate, self.up):
                layer.weight[:, 5] *= 1e-2

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


def sentences(count=16, seed=0):
    """One channel of the first token is thousands of times larger than all else."""
    x = torch.randn(count, 32, 64, generator=torch.Generator().manual_seed(seed))
    x[:, 0, 5] = 3000
    return x


def quantized(plain, qconfig, **options):
    model = qat.prepare(copy.deepcopy(plain), qconfig, sentences(2), **options)
    return qat.calibrate(model, [sentences(seed=seed) for seed in range(4)]).eval()


@torch.no_grad()
def error(model, plain):
    x = sentences(seed=9)
    return relative_error(model(x)[:, 1:], plain(x)[:, 1:])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_huge_channel_bypasses_the_grid(scheme):
    plain = nn.Linear(64, 32)
    model = quantized(plain, SCHEMES[scheme]())
    assert error(model, plain) < 0.02 < 0.5 < error(quantized(plain, SCHEMES[scheme](equalize=False)), plain)
    assert "1 outlier in float" in qat.describe(model)
    x = sentences(seed=9)
    assert relative_error(model(x)[:, 0], plain(x)[:, 0]) < 1e-3
    assert torch.equal(qat.restore(nn.Linear(64, 32), model.state_dict()).eval()(x), model(x))
    for each in (model.train(), plain):
        each(x).sum().backward()
    assert relative_error(model.weight.grad[:, 5], plain.weight.grad[:, 5]) < 1e-4
    assert relative_error(model.weight.grad[:, 6:], plain.weight.grad[:, 6:]) < 0.05


def test_the_default_gives_each_token_a_range_behind_a_gate():
    plain = Block()
    model = quantized(plain, None)
    assert [sites(model)[f"{name}:linear"].status for name in ("gate", "up", "down")] == ["int8", "int8", "dynamic"]
    assert "by token" in qat.describe(model)
    x = sentences(seed=9)
    assert relative_error(model(x[:1, 3:5]), model(x)[:1, 3:5]) < 1e-3
    assert error(model, plain) < 0.04 < 0.08 < error(quantized(plain, qat.QConfig.static()), plain)


def test_a_layer_that_is_switched_to_float_still_gets_the_outliers():
    plain = Block()
    model, seen, x = quantized(plain, None), [], sentences(2)
    qat.set_phase(model, fake_quant=False, scope="up")
    model.up.register_forward_hook(lambda module, args, output: seen.append(output))
    model(x)
    torch.testing.assert_close(seen[0], plain.up(x))


@pytest.mark.parametrize("qconfig", [None, qat.QConfig.dynamic()], ids=["default", "dynamic"])
@pytest.mark.parametrize(
    ("file", "runtime"),
    [
        *(("model.onnx", "onnxruntime"), ("model.onnx", "openvino"), ("model.pt2", "torch")),
        *(
            pytest.param(*pair, marks=pytest.mark.slow)
            for pair in [("model.pt2", "inductor"), ("model.pte", "executorch"), ("model.tflite", "litert")]
        ),
    ],
)
def test_files_have_the_factors_the_bypass_and_the_tokens_ranges(file, runtime, qconfig):
    model, x = quantized(Block(), qconfig, runtime="inductor" if runtime == "torch" else runtime), sentences(2, seed=9)
    assert simulation_of(model).adjustments.own_factors
    assert runtime != "litert" or {site.status for site in sites(model).values() if site.layer} == {"dynamic"}
    report = qat.export(
        model, file, x, runtimes=runtime, max_error=None if runtime in ("executorch", "litert") else 0.1
    )
    with torch.no_grad():
        assert relative_error(qat.load(file, runtime)(x)[:, 1:], model(x)[:, 1:]) < 0.01
    assert runtime != "onnxruntime" or sum(report.ops["int8"].values()) >= 3


def test_weight_only_layers_have_nothing_to_equalize():
    with pytest.raises(qat.QatError, match="Leave equalize out"):
        qat.QConfig.weight_only(equalize=False)
