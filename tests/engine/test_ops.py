"""Every row of the op table: trained, exported and checked in the runtime."""

import copy

import pytest
import torch
import torch.ao.nn.quantized as nnq
import torch.ao.quantization as ao
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from nets import Wired, calibrated, exported, images, int8_share, relative_error, sites, step
from torch import nn
from torch.nn.utils import parametrizations

import qat

STATIC = qat.QConfig.static()


def trained_and_shipped(plain, x, mapping=None):
    model = calibrated(copy.deepcopy(plain), x, mapping=mapping)
    assert 0 < relative_error(model(x), plain.eval()(x)) < 0.1
    model.train()(x).square().mean().backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())
    step(model, x)
    return model, exported(model, x)[0]


@pytest.mark.parametrize("dimensions", [1, 2, 3])
def test_convs_with_bn_and_relu(dimensions):
    conv, up, norm = (getattr(nn, f"{kind}{dimensions}d") for kind in ("Conv", "ConvTranspose", "BatchNorm"))
    plain = nn.Sequential(conv(3, 4, 3), norm(4), nn.ReLU6(), up(4, 4, 2, 2), norm(4), nn.ReLU(), conv(4, 2, 1))
    _, report = trained_and_shipped(plain, torch.randn(4, 3, *[5] * dimensions))
    assert report.ops["int8"]["QLinearConv"] == (1 if dimensions == 3 else 2)
    assert not {"BatchNormalization", "Relu", "Clip"} & {*report.ops["float"], *report.ops["int8"]}
    assert int8_share() == 1


PRODUCTS = {
    "keywords": lambda m, x: F.linear(input=x, weight=m.w, bias=m.b),
    "addmm": lambda m, x: torch.addmm(m.b, x, m.w.t()),
    "matmul": lambda m, x: x.view(2, 3, 8) @ m.w.T + m.b,
    "weight first": lambda m, x: (m.w @ x.T).T + m.b,
    "computed weight": lambda m, x: F.linear(x, F.normalize(m.w) * 2, m.b),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_matrix_products(name):
    plain = Wired(PRODUCTS[name], w=nn.Parameter(torch.randn(5, 8)), b=nn.Parameter(torch.randn(5)))
    assert trained_and_shipped(plain, torch.randn(6, 8))[1].ops["int8"]["QGemm"] == 1


def test_parametrized_weights_and_bn_after_linear():
    first, last = (parametrizations.weight_norm(nn.Linear(8, 8)), parametrizations.spectral_norm(nn.Linear(8, 3)))
    _, report = trained_and_shipped(nn.Sequential(first, nn.BatchNorm1d(8), nn.ReLU(), last), torch.randn(6, 8))
    assert (report.ops["int8"], report.ops["float"]) == ({"QGemm": 2}, {})


def test_bn_over_another_axis_than_a_linears_channels_is_not_folded():
    plain = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    plain[1].weight.data = torch.tensor([1.0, 2, 3, 4])
    assert sites(trained_and_shipped(plain, torch.randn(6, 4, 4))[0])["1:batch_norm"].status == "float"


@pytest.mark.parametrize("lookup", [nn.Embedding(40, 8, padding_idx=0), nn.EmbeddingBag(40, 8)])
def test_lookups(lookup):
    trained_and_shipped(nn.Sequential(lookup, nn.Linear(8, 3)), torch.randint(40, (4, 5)))
    assert int8_share() == 1


MODULES = [
    *(nn.BatchNorm2d(4), nn.LayerNorm(8), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True), nn.RMSNorm(8)),
    *(nn.ELU(inplace=True), nn.LeakyReLU(0.1, True), nn.ReLU6(), nn.Hardswish(), nn.SiLU(True), nn.GELU()),
    *(nn.Sigmoid(), nn.Hardsigmoid(), nn.Tanh(), nn.Softmax(1), nn.AvgPool2d(2)),
    nn.Upsample(scale_factor=2, mode="bilinear"),
]


@pytest.mark.slow
@pytest.mark.parametrize("module", MODULES, ids=lambda module: type(module).__name__)
def test_modules_on_request(module):
    plain = nn.Sequential(nn.Conv2d(3, 4, 1), nn.MaxPool2d(1), module, nn.Conv2d(4, 2, 1))
    model, _ = trained_and_shipped(plain, images(), qat.QConfigMapping().set_object_type(type(module), STATIC))
    (site,) = (site for site in sites(model).values() if site.module == "2")
    assert (site.status, site.output is not None) == ("int8", True)


FUNCTIONS = {
    "add": lambda a, b: torch.add(input=a, other=b, alpha=2) + 1.5,
    "mul": lambda a, b: 0.5 * a.mul_(b),
    "cat": lambda a, b: torch.cat(tensors=(a, b), dim=2),
    "matmul": lambda a, b: a @ b,
    "bmm": lambda a, b: a.flatten(0, 1).bmm(b.flatten(0, 1)).view_as(a),
    "sigmoid": lambda a, b: a.sigmoid_() * b,
    "scaled_dot_product_attention": lambda a, b: F.scaled_dot_product_attention(a, b, b, is_causal=True),
    "instance_norm": lambda a, b: F.instance_norm(a.flatten(2)).view_as(a) + F.instance_norm(b[..., None])[..., 0],
}


def between_convs(function):
    parts = {"a": nn.Conv2d(3, 4, 1), "b": nn.Conv2d(3, 4, 1), "out": nn.Conv2d(4, 2, 1)}
    return Wired(lambda m, x: m.out(function(m.a(x), m.b(x))), **parts)


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_on_request(name):
    mapping = qat.QConfigMapping().set_object_type(name, STATIC)
    model, _ = trained_and_shipped(between_convs(FUNCTIONS[name]), images(), mapping)
    assert {site.status for site in sites(model).values() if site.op == name} == {"int8"}


def test_ops_between_convs_need_no_conversion():
    def function(a, b):
        a = F.leaky_relu(F.pad(F.max_pool2d(a, 2), (1, 1, 1, 1)))[..., 1:-1, 1:-1]
        a = F.interpolate(F.dropout(a, 0.1, training=False), scale_factor=2.0)
        return F.avg_pool2d(torch.cat([a * b.sigmoid(), a + b], dim=2), 2).transpose(2, 3)

    _, report = trained_and_shipped(between_convs(function), images())
    assert {"QLinearMul", "QLinearAdd", "QLinearConcat", "QLinearSigmoid", "QLinearLeakyRelu"} <= set(
        report.ops["int8"]
    )
    assert report.ops["conversions"]["QuantizeLinear"] <= 2


def test_an_unknown_op_runs_in_float_and_shows_in_the_plan():
    model, _ = trained_and_shipped(between_convs(lambda a, b: a.erf() + b), images())
    assert any("erf" in line and "not in the op table" in line for line in qat.describe(model).splitlines())


@pytest.mark.parametrize("qconfig", [None, qat.QConfig.weight_only(), qat.QConfig.float16()])
def test_a_layer_left_out_of_int8_is_not_quantized_by_the_runtime(qconfig):
    plain = nn.Sequential(*(nn.Conv2d(3, 3, 1) for _ in range(4)))
    _, report = trained_and_shipped(plain, images(), qat.QConfigMapping().set_module_name("1", qconfig))
    assert report.ops["int8"]["QLinearConv"] == 2


def test_a_layer_with_fewer_activation_bits_than_the_one_before():
    plain = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    _, report = trained_and_shipped(
        plain, images(), qat.QConfigMapping().set_module_name("1", qat.QConfig.static(activation_bits=6))
    )
    assert report.agreement["relative_error"] < 1e-3


def test_schemes_mix_freely():
    plain, mapping = nn.Sequential(*(nn.Linear(16, 16) for _ in range(4))), qat.QConfigMapping()
    for name, qconfig in enumerate(
        [qat.QConfig.dynamic(), qat.QConfig.weight_only(weight_bits=6), qat.QConfig.float16()]
    ):
        mapping.set_module_name(str(name), qconfig)
    model, report = trained_and_shipped(plain, torch.randn(2, 5, 16), mapping)
    assert [site.status for site in sites(model).values()] == ["dynamic", "weight_only", "float16", "int8"]
    assert (report.ops["int8"]["DynamicQuantizeMatMul"], report.ops["int8"]["QGemm"]) == (1, 1)


def test_each_consumer_of_a_dynamic_tensor_gets_an_int8_kernel():
    plain = Wired(lambda m, x: m.q(x) * m.k(x) + m.v(x), **{name: nn.Linear(16, 16) for name in "qkv"})
    model, report = trained_and_shipped(plain, torch.randn(2, 5, 16), qat.QConfig.dynamic())
    assert sum(report.ops["int8"].get(op, 0) for op in ("DynamicQuantizeMatMul", "MatMulIntegerToFloat")) == 3
    x = torch.randn(3, 7, 16) * 100
    assert relative_error(qat.load("model.onnx")(x), model(x)) < 1e-4


class Snake(nn.Module):
    def forward(self, x):
        return x + torch.sin(x) * torch.sin(x)


def test_a_registered_module_and_function_are_single_ops():
    qat.register_op(Snake)
    wave = qat.register_op(lambda x: torch.cos(x * 2), fixed_range=(-1, 1))
    plain = Wired(lambda m, x: m.b(wave(m.snake(m.a(x)))), a=nn.Linear(8, 8), snake=Snake(), b=nn.Linear(8, 2))
    model, _ = trained_and_shipped(plain, torch.randn(6, 8))
    assert [(site.op, site.status) for site in sites(model).values()][1:3] == [("Snake", "int8"), ("<lambda>", "int8")]


def test_an_opaque_module_runs_in_float_and_stays_so_after_a_restore():
    def build():
        return nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.ReLU()), nn.Linear(8, 2))

    plain, x = build(), torch.randn(6, 8)
    qat.mark_opaque(plain[1])
    model, report = trained_and_shipped(plain, x)
    assert report.ops["int8"]["QGemm"] == 2
    assert torch.equal(qat.restore(build(), model.state_dict()).eval()(x), model(x))


def test_a_model_written_for_the_eager_flow():
    def forward(m, x):
        x = m.a(m.quant(x))
        return m.dequant(m.c(m.skip.add_relu(x, m.b(x))))

    stubs = {"quant": ao.QuantStub(), "dequant": ao.DeQuantStub(), "skip": nnq.FloatFunctional()}
    _, report = trained_and_shipped(Wired(forward, **stubs, **{n: nn.Conv2d(3, 3, 1) for n in "abc"}), images())
    assert report.ops["int8"]["QLinearAdd"] == 1


LAYERS = [
    lambda: nn.Conv2d(4, 4, 3, padding=1),
    lambda: nn.Sequential(nn.Conv2d(4, 4, 1, groups=2), nn.BatchNorm2d(4)),
    lambda: nn.ConvTranspose2d(4, 4, 3, padding=1),
    lambda: nn.Linear(8, 8),
    lambda: nn.BatchNorm2d(4),
    lambda: nn.GroupNorm(2, 4),
    lambda: nn.MaxPool2d(3, 1, 1),
    lambda: nn.AvgPool2d(3, 1, 1),
    *(nn.ReLU, nn.ReLU6, nn.SiLU, nn.Sigmoid, nn.Tanh, nn.LeakyReLU, nn.Dropout),
]
JOINS = [lambda a, b: a, torch.add, torch.mul, lambda a, b: torch.cat([a[:, :2], b[:, 2:].mT], 1)]
SCHEMES = [STATIC, STATIC, qat.QConfig.static(per_channel=False, activation_bits=7), qat.QConfig.dynamic(), None]
STEPS = st.tuples(*map(st.sampled_from, (LAYERS, JOINS, SCHEMES)), st.integers(0, 9))


@pytest.mark.slow
@settings(derandomize=True, max_examples=12, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(STEPS, min_size=3, max_size=7))
def test_random_graphs(steps):
    def forward(m, x):
        values = [m.first(x)]
        for layer, (_, join, _, other) in zip(m.layers, steps, strict=True):
            values.append(join(layer(values[-1]), values[other % len(values)]))
        return m.last(values[-1])

    torch.manual_seed(len(steps))
    layers = nn.ModuleList(build() for build, *_ in steps)
    plain = Wired(forward, first=nn.Conv2d(3, 4, 1), layers=layers, last=nn.Linear(8, 3)).eval()
    mapping = qat.QConfigMapping()
    for index, (_, _, qconfig, _) in enumerate(steps):
        mapping.set_module_name(f"layers.{index}", qconfig)
    model = calibrated(copy.deepcopy(plain), images(), mapping=mapping)
    exported(model, images())
    assert torch.equal(qat.set_phase(model, fake_quant=False)(images()), plain(images()))
