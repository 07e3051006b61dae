"""Convolutions that are written as other layers, to get an int8 kernel."""

import pytest
import torch
from nets import Wired, calibrated, exported, relative_error
from torch import nn

import qat

TRANSPOSED = {
    "tiles": lambda: nn.ConvTranspose2d(8, 6, 2, 2),
    "overlaps": lambda: nn.ConvTranspose2d(8, 6, (3, 4), 2, 1, (1, 0), bias=False),
    "leaves gaps": lambda: nn.ConvTranspose2d(8, 6, 2, (3, 1), output_padding=(2, 0)),
    "1-d": lambda: nn.ConvTranspose1d(8, 6, 7, 3, 2),
}


@pytest.mark.parametrize("name", TRANSPOSED)
def test_a_transposed_convolution_and_a_last_pointwise_one_run_in_int8(name):
    conv, rank = (nn.Conv1d, 1) if name == "1-d" else (nn.Conv2d, 2)
    plain = nn.Sequential(conv(3, 8, 3), nn.ReLU(), TRANSPOSED[name](), nn.ReLU(), conv(6, 4, 1))
    x, other = torch.randn(8, 3, *[9] * rank), torch.randn(3, 3, *(12, 7)[:rank])
    expected = plain(other)
    report, run = exported(calibrated(plain, x), x, tolerance=0.005)
    assert (report.ops["int8"]["QLinearConv"], report.ops["int8"]["QGemm"]) == (2, 1)
    assert not any("Conv" in op for op in report.ops["float"])
    assert "float kernel" not in qat.describe(plain)
    assert relative_error(run(other), expected) < 0.05


def test_a_last_transposed_convolution_that_tiles_runs_in_int8_and_can_be_viewed():
    parts = {"stem": nn.Conv2d(3, 8, 3), "up": nn.ConvTranspose2d(8, 2, 2, 2)}
    model, x = Wired(lambda m, x: m.up(m.stem(x)).view(len(x), -1), **parts), torch.randn(8, 3, 6, 6)
    report, _ = exported(calibrated(model, x), x, tolerance=0.005)
    assert report.ops["int8"]["QGemm"] == 1


@pytest.mark.every_runtime
def test_a_patch_embedding_is_right_in_openvino_at_any_batch_size():
    def forward(m, x):
        patches = m.embed(x).flatten(2).transpose(1, 2)
        return m.head(torch.cat((m.token.expand(x.shape[0], -1, -1), patches), 1))

    parts = {"embed": nn.Conv2d(3, 32, 8, 8), "token": nn.Parameter(torch.randn(1, 1, 32)), "head": nn.Linear(32, 4)}
    nn.init.normal_(parts["embed"].bias)
    model, x = Wired(forward, **parts), torch.randn(8, 3, 34, 32)
    assert exported(calibrated(model, x), x)[0].runtimes["openvino"]["passed"]
    run = qat.load("model.onnx", "openvino")
    for batch in (x[:1], x[:5], x[:2, :, :17]):
        assert relative_error(run(batch), model(batch)) < 0.01


def test_an_equalized_patch_embedding_exports():
    x = torch.randn(16, 3, 16, 16) * torch.tensor([1, 0.02, 0.02])[:, None, None]
    model = nn.Sequential(nn.Conv2d(3, 32, 8, 8))
    model[0].weight.data[:, 1:] *= 50
    assert "equalized" in qat.describe(calibrated(model, x))
    assert exported(model, x, tolerance=0.005)[0].ops["int8"]["QGemm"] == 1


@pytest.mark.parametrize(
    ("last", "qconfig", "in_int8"),
    [
        (nn.ConvTranspose2d(32, 8, 2, 2), None, True),
        (nn.ConvTranspose2d(32, 8, 2, 2), qat.QConfig.static(weight_bits=4, group_size=8), False),
        (nn.ConvTranspose2d(32, 8, 3, 2), None, False),
        (nn.Conv2d(32, 8, 1, 2), None, False),
    ],
)
def test_describe_says_which_last_convolutions_run_in_float(last, qconfig, in_int8):
    model = calibrated(
        nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), last), x := torch.randn(8, 3, 8, 8), mapping=qconfig
    )
    report, _ = exported(model, x, tolerance=0.005)
    assert ("float kernel" not in qat.describe(model)) == in_int8 == all("Conv" not in op for op in report.ops["float"])
