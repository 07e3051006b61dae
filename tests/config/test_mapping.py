import operator

import pytest
import torch
import torch.ao.quantization as ao
import torch.nn.functional as F
from nets import Net, Wired, calibrated, exported, images, sites, step
from torch import nn

import qat
from qat.engine.simulation.simulation import simulation_of


def bits(n):
    return qat.QConfig.static(weight_bits=n)


def weight_peaks(model):
    return {s.module: s.layer.spec.integer_range[1] for s in sites(model).values() if s.layer}


def nested():
    def block():
        return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))

    return nn.Sequential(nn.Conv1d(2, 2, 1), nn.Linear(4, 4), block(), block())


def test_each_level_beats_the_one_before_whatever_the_order_of_the_calls():
    mapping = (
        qat.QConfigMapping()
        .set_module_name_object_type_order("3", nn.Linear, 1, bits(6))
        .set_module_name("3", bits(5))
        .set_module_name_regex("[23]", bits(4))
        .set_object_type(nn.Linear, bits(3))
        .set_global(bits(2))
    )
    model = qat.prepare(nested(), mapping, torch.randn(1, 2, 4))
    assert weight_peaks(model) == {"0": 1, "1": 3, "2.0": 7, "2.1": 7, "3.0": 15, "3.1": 31}
    assert "name '3'" in qat.describe(model)


def test_a_name_covers_its_children_but_not_its_namesakes():
    model = nn.Sequential(*[nn.Sequential(nn.Linear(2, 2)) for _ in range(11)])
    qat.prepare(model, qat.QConfigMapping().set_module_name("1", None), torch.randn(1, 2))
    assert {f"{i}.0" for i in range(11)} - weight_peaks(model).keys() == {"1.0"}


def test_an_unset_global_is_float_in_a_torch_mapping():
    mapping = ao.QConfigMapping().set_module_name("head", ao.get_default_qat_qconfig("x86"))
    assert weight_peaks(qat.prepare(Net(), mapping, images())) == {"head": 127}


@pytest.mark.parametrize("add", [torch.add, operator.add, "add"])
def test_a_function_rule_matches_however_the_op_is_spelt(add):
    model = qat.prepare(Net(), qat.QConfigMapping().set_object_type(add, None), images())
    assert sites(model)["add"].status == "float"


def test_an_order_rule_picks_one_functional_call():
    parts = {name: nn.Parameter(torch.randn(4, 4)) for name in "ab"}
    model = Wired(lambda m, x: F.linear(F.linear(x, m.a), m.b), **parts)
    mapping = qat.QConfigMapping().set_module_name_object_type_order("", F.linear, 1, None)
    assert [site.status for site in sites(qat.prepare(model, mapping, torch.randn(1, 4))).values()] == ["int8", "float"]


@pytest.mark.parametrize("backend", ["x86", "qnnpack"])
def test_torchs_default_mappings_train_and_export(backend):
    model = qat.prepare(Net(), ao.get_default_qat_qconfig_mapping(backend), images())
    for seed in range(3):
        step(model, images(seed=seed))
    report, _ = exported(model, images())
    assert report.ops["int8"]["QLinearConv"] == 2


@pytest.mark.parametrize("backend", ["x86", "qnnpack"])
def test_a_torch_qconfig_gives_torchs_scales(backend):
    qconfig, layer = ao.get_default_qat_qconfig(backend, version=0), nn.Linear(6, 5, bias=False)
    activation, weight = qconfig.activation(), qconfig.weight()
    qat.prepare(layer, ao.QConfigMapping().set_global(qconfig), torch.randn(1, 6))
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    for seed in range(4):
        x = images(seed=seed).view(-1, 6)
        activation(x), weight(layer.weight)
        step(layer, x, optimizer)
    for fake_quant in (activation, weight):
        fake_quant.disable_observer()
    got, expected = layer.eval()(x), F.linear(activation(x), weight(layer.weight))
    assert torch.isclose(got, expected, atol=1e-5).float().mean() > 0.95  # A tie may round the other way.
    assert float(simulation_of(layer).ranges.grids()[1][0]) == pytest.approx(float(activation.scale))


@pytest.mark.parametrize(
    ("qconfig", "status"), [(ao.default_dynamic_qconfig, "dynamic"), (ao.float16_dynamic_qconfig, "float16")]
)
def test_torchs_other_schemes_translate(qconfig, status):
    model = calibrated(nn.Linear(4, 4), torch.randn(2, 4), mapping=ao.QConfigMapping().set_global(qconfig))
    assert sites(model)["linear"].status == status


def test_an_observer_that_cannot_be_translated_is_refused_by_name():
    with pytest.raises(qat.QatError, match="HistogramObserver"):
        qat.prepare(Net(), ao.get_default_qconfig_mapping("x86"), images())


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda m: m.set_module_name("haed", None), "'haed'.*Did you mean 'head'"),
        (lambda m: m.set_module_name_regex("iner.*", None), "Did you mean 'inner'"),
        (lambda m: m.set_module_name_regex("(", None), "not a regular expression"),
        (lambda m: m.set_object_type(nn.Conv1d, None), "'Conv1d'.*Did you mean 'Conv2d'"),
        (lambda m: m.set_module_name_object_type_order("", nn.Conv2d, 2, None), "makes 2 such calls"),
        (lambda m: m.set_global("int8"), "not a qconfig"),
        (lambda m: m.set_global(bits(9)), "weight_bits=9"),
    ],
)
def test_a_rule_that_cannot_apply_is_an_error_and_leaves_the_model_alone(rule, message):
    model = Net()
    with pytest.raises(qat.QatError, match=message):
        qat.prepare(model, rule(qat.QConfigMapping()), images())
    assert model.state_dict().keys() == Net().state_dict().keys()
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_module_whose_qconfig_attribute_is_none_stays_float():
    model = Net()
    model.head.qconfig = None
    assert sites(qat.prepare(model, example_inputs=images()))["head:linear"].status == "float"
