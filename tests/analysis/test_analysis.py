"""`qat.compare`, `qat analyze` and the report's page."""

import json
import math
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
import yaml
from nets import Lit, Net, calibrated, images, loader, same_state, snapshot, trainer
from torch import nn

import qat
from qat.analysis.budget import Unit, least_in_float
from qat.cli.main import main


def test_the_figures_are_those_of_torchs_own_fake_quant():
    layer, x = nn.Linear(16, 8), torch.rand(64, 16)
    plain = layer(2 * x).detach()
    settings = {"calibration": "min_max", "equalize": False, "tune_rounding": False}
    calibrated(layer, x, mapping=qat.QConfig.static(**settings))
    (row,) = qat.compare(layer, [2 * x]).layers

    def decibels(got, expected):
        return pytest.approx(20 * math.log10((expected.norm() / (got - expected).norm()).item()), abs=0.05)

    scales, zeros = layer.weight.detach().abs().amax(1) / 63, torch.zeros(8, dtype=torch.int32)
    weight = torch.fake_quantize_per_channel_affine(layer.weight, scales, zeros, 0, -63, 63)
    assert row.weight_snr_db == decibels(weight, layer.weight)
    assert row.activation_snr_db == decibels(
        torch.fake_quantize_per_tensor_affine(2 * x, x.max().item() / 255, 0, 0, 255), 2 * x
    )
    assert row.activation_clipped == pytest.approx(0.5, abs=0.05)
    assert row.simulated_snr_db == decibels(layer(2 * x), plain)
    assert row.runtime_snr_db > 60


def test_compare_covers_fused_and_recurrent_ops_and_leaves_the_model_alone():
    model = calibrated(Net(), images())
    before, comparison = snapshot(model), qat.compare(model, [images(), images(3)])
    assert sorted(comparison.ranking) == ["head:linear", "inner:conv2d", "stem:conv2d"]
    assert all(row.runtime_snr_db > 40 for row in comparison.layers)
    assert "stem:conv2d" in str(comparison)
    assert same_state(before, snapshot(model))
    x = torch.randn(5, 2, 4)
    assert qat.compare(calibrated(nn.GRU(4, 8), x), [x]).ranking == ["gru"]


def test_the_search_leaves_only_what_is_needed_in_float():
    units = [Unit((str(i),), 10 + i) for i in range(40)]
    assert least_in_float(units, lambda chosen: {units[1], units[6]} <= set(chosen)) == (units[1], units[6])
    assert least_in_float(units, lambda chosen: True) == ()


HARD = """
from torch import nn

def net():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
"""


@pytest.mark.slow
def test_analyze_finds_a_hard_layer_and_its_yaml_restores_the_metric(capsys):
    Path("hard_net.py").write_text(HARD)
    settings = ["model=custom", "model._target_=hard_net.net", "logger=csv"]
    main(["train", *settings, "qconfig=float", "trainer.max_epochs=8", "run_dir=float"])
    weights = torch.load("float/checkpoints/last.ckpt")["state_dict"]
    # Huge opposite weights on two inputs that are equal: harmless in float, and they take over each row's scale.
    for name in ("weight", "bias"):
        weights[f"model.1.{name}"][1] = weights[f"model.1.{name}"][0]
    weights["model.3.weight"][:, :2] += torch.tensor([600.0, -600.0])
    weights["model.1.bias"][:2] += 2
    torch.save(weights, "hard.pt")

    main(["analyze", *settings, "checkpoint=hard.pt", "budget=0.01", "output=found"])
    analysis = json.loads(Path("found/analysis.json").read_text())
    in_float = analysis["metrics"]["float"]["val/accuracy"]
    assert analysis["metrics"]["int8"]["val/accuracy"] < in_float - 0.1
    assert analysis["ranking"][0] == "3:linear"
    assert yaml.safe_load(Path("found/qconfig/analyzed.yaml").read_text())["modules"] == {"3": "float"}
    assert "--config-dir found qconfig=analyzed init_from=hard.pt" in capsys.readouterr().out

    Path("mine").mkdir()
    again = [
        "--config-dir",
        "mine",
        "--config-dir",
        "found",
        "qconfig=analyzed",
        "init_from=hard.pt",
        "optimizer.lr=1e-6",
    ]
    main(["train", *again, *settings, "trainer.max_epochs=1", "run_dir=mixed"])
    assert (
        json.loads(Path("mixed/export/report.json").read_text())["metrics"]["int8"]["val/accuracy"] > in_float - 0.012
    )


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text.append(data)


def test_the_page_stands_alone_puts_the_verdict_first_and_keeps_names_as_text():
    name = "<script>$x$</script>"

    class Named(Lit):
        def validation_step(self, batch, batch_idx):
            self.log(name, self(batch[0]).mean())

    module = Named()
    module.net = nn.Sequential()
    module.net.add_module("<img src=x>", Net())
    callbacks = (
        qat.QuantizationAwareTraining(quantize_at=1, freeze_bn_at=2, freeze_observers_at=3),
        qat.Int8Export(max_drop=None),
    )
    trainer(*callbacks, max_epochs=4).fit(module, loader(), loader())
    page = Page(Path("export/report.html").read_text())
    text = " ".join(page.text)
    assert not {"script", "img", "link"} & set(page.tags)
    assert all(link.startswith("#") for link in page.links)
    order = [
        "passed its check",
        name,
        "Metrics by epoch",
        "BN frozen",
        "Error by layer",
        "<img src=x>",
        "Ranges over time",
    ]
    places = [text.index(part) for part in (*order, "Size and latency")]
    assert places == sorted(places)


def test_the_page_says_of_each_layer_what_the_runtime_really_does():
    module = Lit()
    layers = (nn.Conv2d(3, 8, 1), nn.ConvTranspose2d(8, 8, 2, 2, groups=2), nn.Conv2d(8, 8, 1), nn.AdaptiveAvgPool2d(1))
    module.net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 4))
    export = qat.Int8Export(runtimes="onnxruntime")
    trainer(qat.QuantizationAwareTraining(), export, max_epochs=1).fit(module, loader(), loader())
    text = " ".join(" ".join(Page(Path("export/report.html").read_text("utf-8")).text).split())
    assert export.report.ops["float"]["ConvTranspose"] == 1
    assert "net.1:conv_transpose2d float kernel" in text
    assert "net.2:conv2d int8" in text
    # Per pixel of the input: 24 in the first layer, 128 and 256 in the next two, and half a one in the head.
    assert export.report.float_share["arithmetic"] == pytest.approx(128 / 408.5, abs=1e-4)
