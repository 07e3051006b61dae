"""`runtime=`: the plan for each runtime, and what ONNX Runtime and OpenVINO are given to run fast."""

import copy

import pytest
import torch
import torch.nn.functional as F
from nets import (
    Lit,
    Net,
    Wired,
    calibrated,
    exported,
    images,
    int8_share,
    loader,
    ranges,
    relative_error,
    sites,
    trainer,
    uneven,
)
from torch import nn

import qat
from qat.engine.simulation.simulation import simulation_of
from qat.exporting.onnx import openvino


def test_each_runtime_gets_its_own_plan():
    plans = {
        name: sites(qat.prepare(uneven(nn.SiLU), None, images(), runtime=name))
        for name in ("onnxruntime", "openvino", "litert")
    }
    # OpenVINO fuses the SiLU into the convolution, ONNX Runtime computes it in float, and XNNPACK in int8.
    assert [plan["0:conv2d"].output is not None for plan in plans.values()] == [True, False, True]
    assert [plan["1:silu"].status for plan in plans.values()] == ["float", "float", "int8"]
    assert [plan["7:linear"].output is not None for plan in plans.values()] == [False, False, True]
    assert [plan["7:linear"].layer.spec.peak for plan in plans.values()] == [63, 63, 127]
    assert (
        sites(qat.prepare(Net(), None, images(), runtime="litert", target="x86"))["head:linear"].layer.spec.peak == 63
    )


@pytest.mark.parametrize("activation", [nn.SiLU, nn.Hardswish])
def test_a_gated_activation_is_float_without_fake_quant_and_keeps_its_equalization(activation):
    plain, x = uneven(activation), images(64)
    model = calibrated(copy.deepcopy(plain), x, runtime="litert")
    unequalized = calibrated(copy.deepcopy(plain), x, runtime="litert", mapping=qat.QConfig.static(equalize=False))
    assert relative_error(model(x), plain(x)) < 0.6 * relative_error(unequalized(x), plain(x))
    exported(model, x, tolerance=0.005)

    def gradients(each):
        return torch.autograd.grad(each.train()(x).square().sum(), each[0].weight)[0]

    assert relative_error(gradients(model), gradients(plain)) < 0.2
    torch.testing.assert_close(qat.set_phase(model, fake_quant=False)(x), plain(x))


def test_xnnpack_gives_each_row_of_a_dynamic_layer_its_own_range():
    layer, x = nn.Linear(32, 8, bias=False), torch.randn(2, 32) * torch.tensor([[1.0], [1000.0]])
    errors = {
        name: relative_error(
            qat.prepare(copy.deepcopy(layer), qat.QConfig.dynamic(), x, runtime=name)(x)[0], layer(x)[0]
        )
        for name in ("onnxruntime", "executorch")
    }
    assert errors["executorch"] < 0.02 < 0.5 < errors["onnxruntime"]


def test_a_checkpoint_keeps_its_runtime_and_is_refused_by_a_plan_for_another():
    model = calibrated(uneven(nn.Hardswish), images(), runtime="executorch")
    restored = qat.restore(uneven(nn.Hardswish), model.state_dict()).eval()
    assert (ranges(restored), simulation_of(restored).plan.runtime) == (ranges(model), "executorch")
    assert torch.equal(restored(images()), model(images()))
    with pytest.raises(qat.QatError, match="they differ at the runtime"):
        qat.prepare(uneven(nn.Hardswish), None, images(), runtime="litert").load_state_dict(model.state_dict())


@pytest.mark.parametrize(
    ("model", "mapping", "message"),
    [
        (nn.LSTM(8, 4), None, "the recurrent layer"),
        (nn.Linear(8, 4), qat.QConfig.static(activation_bits=16), "more than 8 bits"),
        (nn.Linear(8, 4), qat.QConfig.weight_only(), "the scheme weight_only. Make it dynamic"),
    ],
)
def test_what_a_phones_format_cannot_hold_is_refused_by_prepare(model, mapping, message):
    with pytest.raises(qat.QatError, match=f"runtime='litert' cannot hold .*{message}"):
        qat.prepare(model, mapping, torch.randn(4, 8), runtime="litert")


def test_unknown_runtimes_and_formats_that_would_compute_something_else_are_refused():
    for name in ("tflite", "torch"):
        with pytest.raises(qat.QatError, match=f"runtime='{name}' is not allowed"):
            qat.QuantizationAwareTraining(runtime=name)
    x = torch.randn(4, 8)
    with pytest.raises(qat.QatError, match=r"Export it to \.tflite, or prepare it with runtime='onnxruntime'"):
        qat.export(calibrated(nn.Linear(8, 4), x, runtime="litert", mapping=qat.QConfig.dynamic()), "model.onnx", x)


@pytest.mark.every_runtime
def test_the_callback_plans_for_openvino_and_takes_its_verdict():
    export = qat.Int8Export()
    trainer(qat.QuantizationAwareTraining(runtime="openvino"), export).fit(Lit(), loader(), loader())
    assert list(export.report.runtimes) == ["openvino", "onnxruntime"]
    assert export.report.planned_for == "openvino"
    assert export.report.runtimes["onnxruntime"]["passed"]
    assert isinstance(qat.load(export.path), openvino.OpenVinoModel)


def test_the_callback_keeps_a_prepared_modules_plan_and_runtime():
    module = Lit()
    plan = simulation_of(qat.prepare(module, qat.QConfig.dynamic(), images(), runtime="openvino")).plan
    trainer(qat.QuantizationAwareTraining(target="x86"), max_epochs=1).fit(module, loader())
    assert simulation_of(module).plan is plan
    trainer(qat.QuantizationAwareTraining(qat.QConfig.static()), max_epochs=1).fit(module, loader())
    assert simulation_of(module).plan.runtime == "openvino"


@pytest.mark.every_runtime
def test_the_check_tries_openvinos_compilation_for_any_size(monkeypatch):
    def run(self, tensors, right=openvino.OpenVinoModel.run):
        outputs = right(self, tensors)
        return outputs if tuple(x.shape for x in tensors) in self.compiled else [y.flip(1) for y in outputs]

    monkeypatch.setattr(openvino.OpenVinoModel, "run", run)
    model = calibrated(Net(), images(1))
    assert not qat.export(model, "model.onnx", images(1)).runtimes["openvino"]["passed"]


def test_xnnpack_gets_no_weight_of_minus_128_and_no_rounded_divisor():
    mapping = torch.ao.quantization.get_default_qat_qconfig_mapping("qnnpack")
    layer = sites(qat.prepare(Net(), mapping, images(), runtime="litert"))["head:linear"].layer
    assert layer.spec.integer_range == (-127, 127)
    model, x = (Wired(lambda m, x: 1 / m.b(m.a(x)), a=nn.Linear(8, 8), b=nn.Linear(8, 8)), torch.randn(256, 8))
    assert calibrated(model, x, runtime="litert")(x).isfinite().all()
    assert [sites(model)[f"{name}:linear"].status for name in "ab"] == ["int8", "dynamic"]


def gated_blocks(kernel=1, width=320):
    """As in EfficientNet, or with a larger kernel as in YOLO."""
    layers = [nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Conv2d(64, 48, 3)]
    for _ in range(2):
        layers += [nn.Conv2d(48, width, kernel, padding="same"), nn.SiLU()]
        layers += [nn.Conv2d(width, width, 3, padding=1, groups=width if kernel == 1 else 1), nn.SiLU()]
        layers += [nn.Conv2d(width, 48, kernel, padding="same")]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(48 * 4, 4))


def test_convolutions_stay_in_float_arithmetic_where_conversions_would_cost_more():
    def schemes(model, *arguments, x=None, **options):
        found = sites(qat.prepare(model, *arguments, example_inputs=images() if x is None else x, **options))
        return "".join(site.status[0] for site in found.values() if site.op == "conv2d")

    assert schemes(gated_blocks()) == "iiiwwwwww" == schemes(gated_blocks()[:-1], x=torch.randn(1, 3, 40, 24))
    assert schemes(gated_blocks(3)) == schemes(gated_blocks(width=32)) == "i" * 9
    assert schemes(gated_blocks(), qat.QConfig.static()) == schemes(gated_blocks(), runtime="openvino") == "i" * 9
    report, _ = exported(model := calibrated(gated_blocks(), images()), images(), tolerance=0.005)
    assert (report.ops["int8"]["QLinearConv"], int8_share()) == (3, 1)
    assert "int8 would be slower" in qat.describe(model)


def test_openvino_compiles_for_the_sizes_that_the_caller_keeps_to(monkeypatch):
    monkeypatch.setattr(openvino, "_REPEATS_TO_COMPILE", 3)
    model = calibrated(Net(), images())
    qat.export(model, "model.onnx", images())
    run, kept = qat.load("model.onnx", "openvino"), []
    for count in (1, 1, 2, 3, 3, 3, 1):
        assert relative_error(run(images(count)), model(images(count))) < 0.01
        kept.append({sizes and sizes[0][0] for sizes in run.compiled})
    assert kept == [{1}, {1}, {1, None}, {1, None}, {1, None}, {3, None}, {3, None}]


@pytest.mark.every_runtime
def test_attention_with_a_query_that_may_attend_to_nothing():
    def forward(m, x, mask):
        q, k, v = m.mix(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return m.norm(m.head(F.scaled_dot_product_attention(q, k, v, mask[:, None]).transpose(1, 2).flatten(2)) + x)

    model = Wired(forward, mix=nn.Linear(8, 24), head=nn.Linear(8, 8), norm=nn.LayerNorm(8))
    x, mask = torch.randn(4, 5, 8), torch.rand(4, 5, 5) > 0.5
    mask[0, 1] = False
    report, _ = exported(calibrated(model, x, mask), x, mask, tolerance=0.005)
    assert "LayerNormalization" in report.ops["float"]
    assert report.runtimes["openvino"]["passed"]


@pytest.mark.every_runtime
@pytest.mark.parametrize(
    ("bits", "group_size", "packed"), [(4, None, 3), (4, 64, 3), (3, 16, 3), (4, 8, 0), (5, 32, 0)]
)
def test_weights_of_four_bits_stay_packed_and_a_tied_table_shares_them(bits, group_size, packed):
    parts = {"table": nn.Embedding(2000, 96), "up": nn.Linear(96, 128), "down": nn.Linear(128, 96)}
    model = Wired(lambda m, ids: F.linear(m.down(m.up(m.table(ids)).relu()), m.table.weight), **parts)
    ids, qconfig = torch.randint(2000, (2, 5)), qat.QConfig.weight_only(weight_bits=bits, group_size=group_size)
    report, run = exported(calibrated(model, ids, mapping=qconfig), ids, tolerance=1e-5)
    assert report.ops["float"].get("MatMulNBits", 0) == packed
    assert report.runtimes["openvino"]["passed"]
    assert relative_error(run(ids[:1, :1]), model(ids[:1, :1])) < 1e-5
    assert report.size_bytes["int8"] < (0.8 if bits <= 4 else 1.2) * sum(p.numel() for p in model.parameters())


@pytest.mark.every_runtime
def test_openvino_survives_a_group_norm_in_front_of_a_multiplication():
    model = Wired(lambda m, x: m.conv(m.norm(x) * x.tanh()), norm=nn.GroupNorm(2, 6), conv=nn.Conv2d(6, 6, 3))
    x = torch.randn(2, 6, 6, 7)
    assert exported(calibrated(model, x), x)[0].runtimes["openvino"]["passed"]
