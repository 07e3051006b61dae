"""`budget=`: 4 bits, 8 bits or float for each layer."""

import numpy
import pytest
import torch
from commands import error_of, report_in
from nets import relative_error
from torch import nn

import qat
from qat.cli.main import main


def lopsided():
    """Its wide side branch hardly matters. Its first layer reads a difference that 8 bits cannot resolve."""
    torch.manual_seed(0)
    return Lopsided().eval()


class Lopsided(nn.Module):
    def __init__(self):
        super().__init__()
        self.fine, self.main, self.side = nn.Linear(16, 16, bias=False), nn.Linear(16, 16), nn.Linear(16, 512)
        self.back = nn.Linear(512, 16)
        self.fine.weight.data -= self.fine.weight.data.mean(1, keepdim=True)

    def forward(self, x):
        common = 30 * x[:, :1]
        return self.fine(x + common) + self.main(x.tanh()) + 0.02 * self.back(self.side(x).tanh())


X = torch.randn(1000, 16, generator=torch.Generator().manual_seed(0))


@pytest.mark.slow
def test_a_tighter_budget_takes_more_bits_where_they_count():
    plain, sizes, unseen = lopsided(), [], torch.randn(500, 16)
    for budget, in_float, at_4_bits in [
        (0.5, [], ["back", "fine", "main", "side"]),
        (3e-4, ["fine"], ["back", "side"]),
    ]:
        report = qat.quantize(plain, X, "model.onnx", budget=budget)
        layers = {
            kind: sorted(name.partition(":")[0] for name in names) for kind, names in report["budget"]["layers"].items()
        }
        assert (layers["float"], layers["4 bits"]) == (in_float, at_4_bits)
        lost = 1 - torch.cosine_similarity(qat.load("model.onnx")(unseen), plain(unseen)).mean()
        assert report["budget"]["lost"] <= budget
        assert lost <= 1.5 * budget
        sizes.append(report["budget"]["share_of_weights"]["4 bits"])
    assert sizes[0] == 1 > sizes[1] > 0.9


@pytest.mark.slow
def test_the_command_counts_a_classifiers_lost_accuracy_and_distils_after(capsys, monkeypatch):
    monkeypatch.setattr(Lopsided, "num_classes", 16, raising=False)
    numpy.savez("x.npz", X.numpy())
    main(
        [
            "quantize",
            f"model._target_={__name__}.lopsided",
            "samples=x.npz",
            "budget=0.001",
            "steps=2",
            "output=out/model.onnx",
        ]
    )
    found = report_in("out")
    assert found["samples"]["held_out"] == 200
    assert found["distillation"]["steps"] == 2
    assert "of a budget of 0.001" in " ".join(capsys.readouterr().out.split())
    chances, chosen = lopsided()(X).softmax(1), qat.load("out/model.onnx")(X).argmax(1)
    assert (chances.amax(1) - chances[range(len(X)), chosen]).mean() < 0.002
    assert relative_error(qat.load("out/model.onnx")(X), lopsided()(X)) < 0.3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"budget": 1}, "such as 0.01"),
        ({"budget": "1%"}, "such as 0.01"),
        ({"budget": 0.1, "mapping": qat.QConfig.static(weight_bits=4)}, "Leave weight_bits out"),
        ({"budget": 0.1, "mapping": qat.QConfigMapping().set_module_name("main", qat.QConfig.dynamic())}, "say float"),
    ],
)
def test_what_it_cannot_do_is_refused(settings, message):
    with pytest.raises(qat.QatError, match=message):
        qat.quantize(lopsided(), X, "model.onnx", **settings)


def test_the_command_refuses_bits_beside_a_budget():
    arguments = [f"model._target_={__name__}.lopsided", "samples=x.npz", "budget=0.01", "qconfig.weight_bits=4"]
    assert "Leave weight_bits out" in error_of("quantize", *arguments)


def test_a_budget_that_only_float_meets_is_refused():
    with pytest.raises(qat.QatError, match="Only the float model meets budget=1e-07"):
        qat.quantize(nn.Linear(16, 16), X, "model.onnx", budget=1e-7)
