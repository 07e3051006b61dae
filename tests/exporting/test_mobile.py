"""`.tflite` and `.pte` files, in LiteRT and ExecuTorch."""

import importlib.util
from pathlib import Path

import numpy
import pytest
import torch
import torch.nn.functional as F
from commands import SHORT, report_in
from nets import Wired, calibrated, images, relative_error, sites, uneven
from torch import nn
from torchvision.ops import SqueezeExcitation

import qat
from qat.cli.main import main
from qat.engine.simulation.simulation import simulation_of
from qat.exporting.capture.batching import are_independent
from qat.exporting.capture.operands import FrozenLayer
from qat.support.examples import Example

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("litert_torch"), reason="needs the litert and executorch extras"),
]
BOTH = pytest.mark.parametrize(("runtime", "file"), [("litert", "model.tflite"), ("executorch", "model.pte")])


def mobile_net():
    """Equalized gates and an in-place ReLU, a padded pool, a concatenation, a transposed convolution and a mean."""
    joined = Wired(lambda m, x: torch.cat((m.side(x), x), 1), side=nn.Conv2d(16, 8, 1))
    stem = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Conv2d(8, 3, 1))
    stem[1].weight.data = torch.logspace(-2, 0, 8)
    stem[3].weight.data /= stem[1].weight.data.view(-1, 1, 1)
    return nn.Sequential(
        stem,
        *uneven(nn.Hardswish)[:3],
        *(
            nn.SiLU(),
            SqueezeExcitation(16, 4, scale_activation=nn.Hardsigmoid),
            joined,
            nn.ConvTranspose2d(24, 8, 3, 2),
        ),
        *(nn.ReLU6(), nn.MaxPool2d(3, 2, 1), Wired(lambda m, x: m.head(x.mean((2, 3))), head=nn.Linear(8, 10))),
    )


@BOTH
def test_a_cnn_runs_wholly_in_int8_under_the_delegate_and_equals_its_simulation(runtime, file):
    model = calibrated(mobile_net(), images(64), runtime=runtime)
    assert simulation_of(model).adjustments.factors
    report = qat.export(model, file, images(2))
    assert (report.ops["float"], report.ops.get("undelegated")) == ({}, None)
    assert sum(report.ops["conversions"].values()) == 2
    assert report.inputs == {"input": [2, 3, 8, 8]}
    run, x = qat.load(file), images(5, seed=3)
    assert relative_error(run(x.contiguous(memory_format=torch.channels_last)), model(x)) < 0.005
    assert run(x[:0]).shape == (0, 10)
    with pytest.raises(qat.QatError, match="Export it with an example of that shape"):
        run(torch.randn(2, 3, 9, 9))
    assert b".py" not in Path(file).read_bytes()


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.mix = nn.Embedding(50, 16), nn.LayerNorm(16), nn.Linear(16, 48)
        self.up, self.down, self.head = nn.Linear(16, 32), nn.Linear(32, 16), nn.Linear(16, 3)

    def forward(self, ids, mask):
        x = self.norm(self.table(ids))
        q, k, v = (self.mix(x) * 0.5).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v, mask[:, None, None]).transpose(1, 2).flatten(2)
        return {"hidden": x, "logits": self.head(self.down(F.gelu(self.up(x))))}


@BOTH
def test_a_transformer_with_static_dynamic_and_float_layers(runtime, file):
    ids, mask = torch.randint(50, (16, 6)), torch.arange(6) < torch.randint(1, 7, (16, 1))
    mapping = qat.QConfigMapping().set_module_name("up", qat.QConfig.static()).set_module_name("head", None)
    model = calibrated(Encoder(), ids, mask, runtime=runtime, mapping=mapping)
    assert [sites(model)[f"{name}:linear"].status for name in ("mix", "up", "down")] == ["dynamic", "int8", "dynamic"]
    report = qat.export(model, file, (ids[:1], mask[:1]))
    product = "FULLY_CONNECTED" if runtime == "litert" else "linear"
    assert (report.ops["int8"][product], report.ops["float"][product]) == (3, 1)
    assert "embedding" in next(note for note in report.notes if "XNNPACK does not take" in note).lower()
    got, expected = qat.load(file)(mask=mask, ids=ids.int()), model(ids, mask)
    assert max(relative_error(got[key], expected[key]) for key in expected) < 0.005


def test_the_check_names_a_layer_whose_scales_are_two_percent_off(monkeypatch):
    x, integers = torch.randn(64, 16), FrozenLayer.row_integers
    model = calibrated(nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8)), x, runtime="litert")
    monkeypatch.setattr(
        FrozenLayer, "row_integers", lambda self: integers(self) * (0.98 if self.site.module == "0" else 1)
    )
    with pytest.raises(qat.QatError, match="differ from the simulation's at 0:linear output"):
        qat.export(model, "model.tflite", x[:4])


def test_the_command_ships_a_tflite_file_that_litert_alone_runs():
    from ai_edge_litert.interpreter import Interpreter

    main(["train", *SHORT, "qconfig.runtime=litert", "schedule.calibration_steps=2", "run_dir=a"])
    report = report_in("a/export")
    assert (report["file"], report["planned_for"], report["target"]) == ("model.tflite", "litert", "arm")
    assert report["metrics"]["int8"]["val/loss"] == pytest.approx(report["metrics"]["simulated"]["val/loss"], rel=1e-3)
    main(["evaluate", "run_dir=a", "file=a/export/model.tflite"])

    ((name, shape),) = report["inputs"].items()
    x = torch.rand(shape)
    alone = Interpreter("a/export/model.tflite").get_signature_runner()(**{name: x.numpy()})["output"]
    numpy.testing.assert_array_equal(alone, qat.load("a/export/model.tflite")(x))


def test_a_missing_converter_is_named(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *more: None if name == "litert_torch" else find(name, *more)
    )
    with pytest.raises(qat.QatError, match=r"pip install --no-deps -r litert-converter\.txt"):
        qat.export(calibrated(uneven(), images(), runtime="litert"), "model.tflite", images())


def test_a_plan_for_another_runtime_is_refused():
    with pytest.raises(qat.QatError, match="prepare it with runtime='executorch'"):
        qat.export(calibrated(uneven(), images()), "model.pte", images())


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda m, x: m.layer(x).softmax(-1), True),
        (lambda m, x: m.layer(x - 0.1 * x.mean(0)), False),
        (lambda m, x: m.layer(x) / len(x), False),
        (lambda m, x: m.layer(x).cumsum(0), False),
        (lambda m, x: (m.layer(x), x.sum()), False),
        (lambda m, x: (m.layer(x), len(x)), False),
    ],
)
@pytest.mark.parametrize("batch", [1, 3])
def test_only_independent_samples_are_run_piece_by_piece(function, expected, batch):
    example = Example((torch.randn(batch, 8),), {})
    assert are_independent(Wired(function, layer=nn.Linear(8, 4)), example) == expected


@pytest.mark.parametrize("ids", [torch.tensor([[7, 3, 9]]), torch.zeros(1, 3, dtype=torch.long)])
def test_mixing_is_found_behind_a_mean_over_tokens(ids):
    def pooled(m, ids, mixes):
        return (h := m.table(ids).mean(1)) - 0.5 * mixes * h.mean(0)

    for mixes in (False, True):
        model = Wired(lambda m, ids, mixes=mixes: pooled(m, ids, mixes), table=nn.Embedding(10, 4))
        assert are_independent(model, Example((ids,), {})) == (ids.any() and not mixes)
