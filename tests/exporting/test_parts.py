"""Parts and methods of a model, declared axes, and weights beside the file."""

from pathlib import Path

import onnxruntime
import pytest
import torch
from nets import Net, Wired, calibrated, images, relative_error
from torch import nn
from torch.export import Dim

import qat
from qat.exporting.onnx import writer


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.middle = Net(), nn.Linear(4, 6)
        self.decoder = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 5))

    def encode(self, pixels, gain=1.0):
        return self.middle(self.encoder(pixels)) * gain

    def forward(self, x):
        return self.decoder(self.encode(x))


def test_a_submodule_and_a_method_export_on_their_own():
    model, x = calibrated(Autoencoder(), images(64)).eval(), images(5, seed=1)
    code = model.encode(x).detach()

    def evaluate(decoder):
        return {"error": float((decoder(code) - 1).square().mean())}

    report = qat.export(model.decoder, "decoder.onnx", code, evaluate=evaluate, reports=True)
    qat.export(model, "encoder.onnx", x, method="encode")
    encode, decode = qat.load("encoder.onnx"), qat.load("decoder.onnx")
    assert relative_error(decode(encode(pixels=x)), model(x)) < 0.01
    assert report.metrics["int8"] == pytest.approx(evaluate(decode))
    assert report.ops["int8"] == {"QGemm": 2}
    assert "Sequential</b>: 6 layers static" in Path("decoder.report.html").read_text()
    assert "steps agree" in str(report)
    with pytest.raises(qat.QatError, match="Did you mean 'encode'"):
        qat.export(model, "other.onnx", x, method="encoder_")


def attends(m, new, past, mask):
    keys = torch.cat((past, m.key(new)), dim=1)
    scores = (m.query(new) @ keys.mT).masked_fill(mask[:, None] == 0, -1e4)
    return scores.softmax(-1) @ keys


def step_of(new, past):
    return torch.randn(2, new, 8), torch.randn(2, past, 8), torch.ones(2, new + past, dtype=torch.long)


def test_a_size_that_is_the_sum_of_two_others_stays_free():
    model = calibrated(Wired(attends, key=nn.Linear(8, 8), query=nn.Linear(8, 8)), *step_of(30, 5)).eval()
    qat.export(model, "model.onnx", step_of(3, 5))
    for call in (step_of(1, 9), step_of(6, 2)):
        assert relative_error(qat.load("model.onnx")(*call), model(*call)) < 0.02


def test_declared_axes_are_free_named_and_bounded_and_all_others_fixed():
    model = calibrated(Net(), images(64)).eval()
    side = Dim("side", min=4, max=20)
    report = qat.export(model, "model.onnx", torch.randn(1, 3, 12, 6), dynamic_shapes={"x": {2: 2 * side, 3: side}})
    assert report.inputs == {"x": [1, 3, "2*side", "side"]}
    x = torch.randn(1, 3, 18, 9)
    assert relative_error(qat.load("model.onnx")(x), model(x)) < 0.02
    for shape in ((2, 3, 12, 6), (1, 3, 12, 7), (1, 3, 42, 21)):
        with pytest.raises(qat.QatError, match="failed on this input"):
            qat.load("model.onnx")(torch.randn(shape))
        with pytest.raises(Exception, match=r"holds only where|invalid dimensions"):
            onnxruntime.InferenceSession("model.onnx").run(None, {"x": torch.randn(shape).numpy()})
    report = qat.export(model, "batch.onnx", torch.randn(1, 3, 18, 15), dynamic_shapes=({0: Dim.DYNAMIC, 3: 3 * side},))
    assert report.inputs == {"x": ["batch", 3, 18, "3*side"]}
    assert qat.load("batch.onnx")(torch.randn(2, 3, 18, 12)).shape == (2, 4)
    with pytest.raises(qat.QatError, match="% 3"):
        qat.load("batch.onnx")(torch.randn(2, 3, 18, 13))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"y": {0: Dim.AUTO}}, "names 'y'"),
        ({"x": {7: Dim.AUTO}}, "names 7"),
        ({"x": {0: "batch"}}, "Use a torch.export.Dim"),
        ({"x": {0: Dim("batch", max=4)}}, "does not allow"),
        ({"x": {1: Dim("channels")}}, "Axis 1 of 'x' must be free"),
    ],
)
def test_axes_that_cannot_be_as_declared_are_refused(shapes, message):
    with pytest.raises(qat.QatError, match=message):
        qat.export(calibrated(Net(), images()), "model.onnx", images(), dynamic_shapes=shapes)


@pytest.mark.every_runtime
@pytest.mark.parametrize("target", ["x86", "vnni"])
def test_large_weights_go_into_a_file_beside_the_model(target, monkeypatch):
    monkeypatch.setattr(writer, "LARGEST_FILE", 1000)
    x = torch.randn(16, 128)
    model = calibrated(nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 64)), x, target=target).eval()
    report = qat.export(model, "out/model.onnx", x)
    sizes = {each.name: each.stat().st_size for each in Path("out").iterdir()}
    assert sorted(sizes) == report.files == ["model.onnx", "model.onnx_data"]
    assert sizes["model.onnx"] < 10_000 < sum(sizes.values()) == report.size_bytes["int8"]
    Path("out").rename("moved")
    assert relative_error(qat.load("moved/model.onnx")(x), model(x)) < 0.01
    monkeypatch.setattr(writer, "LARGEST_FILE", 2**30)
    qat.export(model, "moved/model.onnx", x, runtimes="onnxruntime")
    assert [each.name for each in Path("moved").iterdir()] == ["model.onnx"]
