"""Where quantizers go in awkward graphs."""

import copy
from dataclasses import dataclass
from typing import NamedTuple

import onnx
import pytest
import torch
import torch.nn.functional as F
from nets import Net, Wired, calibrated, exported, images, ranges, relative_error, sites, step
from torch import nn

import qat


def close_to_float(model, *inputs, within=0.05, **options):
    plain = copy.deepcopy(model).eval()
    calibrated(model, *inputs, **options)
    assert relative_error(model(*inputs), plain(*inputs)) < within
    return model


def convs(*names):
    return {name: nn.Conv2d(3, 3, 1) for name in names}


def test_one_relu_module_gets_a_range_for_each_call():
    def forward(m, x):
        return m.c(m.act(m.a(x))), m.d(m.act(m.b(x * 1000)))

    plain = Wired(forward, act=nn.ReLU(), **convs(*"abcd"))
    model = calibrated(copy.deepcopy(plain), images())
    assert ranges(model)["b:conv2d output"][1] > 100 * ranges(model)["a:conv2d output"][1]
    assert relative_error(model(images())[0], plain(images())[0]) < 0.05


def test_a_conv_that_feeds_a_relu_and_a_skip_keeps_its_negative_values():
    model = Wired(lambda m, x: m.b(F.relu(y := m.a(x)) + y), **convs(*"ab"))
    close_to_float(model, images())
    assert ranges(model)["a:conv2d output"][0] < 0
    exported(model, images())


def test_a_conv_whose_output_is_used_beside_its_bn_is_not_folded():
    model = Wired(lambda m, x: m.b(m.norm(y := m.a(x)) + y), norm=nn.BatchNorm2d(3), **convs(*"ab"))
    nn.init.constant_(model.norm.weight, 5)
    assert sites(close_to_float(model, images()))["norm:batch_norm"].status == "float"


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("per_channel", [False, True])
def test_gamma_at_and_below_zero(per_channel, frozen):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 1))
    model[1].weight.data = torch.tensor([0.0, 1e-12, -0.7, 1.0])
    close_to_float(model, images(), mapping=qat.QConfig.static(per_channel=per_channel))
    qat.set_phase(model.train(), freeze_bn=frozen)(images()).square().mean().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert (model[1].weight.grad.abs() > 1e-6).all()
    exported(model, images())


def test_per_tensor_weights_train_on_the_folded_grid():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, momentum=1.0))
    model[1].weight.data = torch.tensor([0.3, 1.0, -2.0, 3.0])
    model(images(64))
    plain = copy.deepcopy(model).eval()
    calibrated(model, images(64), mapping=qat.QConfig.static(per_channel=False, weight_bits=4))
    shipped = model(images(64))
    assert relative_error(model.train()(images(64)), shipped) < relative_error(plain(images(64)), shipped) / 2


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_large_bias_beside_tiny_weights_fits_int32(per_channel):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Flatten(), nn.Linear(256, 3))
    for layer in (model[0], model[2]):
        layer.weight.data[0], layer.bias.data[0] = 1e-7, 5.0
    close_to_float(model, images(), mapping=qat.QConfig.static(per_channel=per_channel))
    _, run = exported(model, images())
    torch.testing.assert_close(run(images())[:, 0], torch.full((8,), 5.0), atol=1e-3, rtol=0)


def test_probabilities_survive_beside_pixel_coordinates():
    def forward(m, x):
        features = m.a(x).relu()
        return torch.cat([m.b(features).sigmoid() * 640, m.c(features).sigmoid()], dim=1).flatten(2)

    plain = Wired(forward, **convs(*"abc"))
    _, run = exported(calibrated(copy.deepcopy(plain), images()), images())
    torch.testing.assert_close(run(images())[:, 3:], plain(images())[:, 3:], atol=0.01, rtol=0)


@dataclass
class Detections:
    scores: torch.Tensor
    extra: dict
    label: str


class Pair(NamedTuple):
    first: torch.Tensor
    second: torch.Tensor


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.fc = nn.Embedding(300, 8), nn.Linear(8, 3)

    def forward(self, ids, *, features, gain=1.0):
        scores = self.fc(self.embed(ids + 1).mean(1) + features["dense"]) * gain
        return Detections(scores, {"best": scores.argmax(1), "pair": Pair(ids * 2, scores)}, "text")


def test_signature_and_structure_are_kept():
    kwargs = {"ids": torch.randint(290, (4, 5)), "features": {"dense": torch.randn(4, 8)}}
    model = qat.calibrate(qat.prepare(Keywords(), example_kwargs=kwargs), [kwargs]).eval()
    qat.export(model, "model.onnx", example_kwargs=kwargs)
    run = qat.load("model.onnx")
    got, expected = run(kwargs["ids"], features=kwargs["features"]), model(**kwargs)
    assert (type(got), type(got.extra["pair"]), got.label) == (Detections, Pair, "text")
    torch.testing.assert_close(got.scores, expected.scores)
    assert torch.equal(got.extra["pair"].first, kwargs["ids"] * 2)
    with pytest.raises(qat.QatError, match=r"gain=1\.0"):
        run(**kwargs, gain=2.0)


@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(3, 8, 1), (4, 4, 1), (4, 6, 2), (4, 4, 4)])
def test_transposed_conv_scales_follow_output_channels(inputs, outputs, groups):
    layer = nn.ConvTranspose2d(inputs, outputs, 3, stride=2, groups=groups, bias=False)
    gains = 10.0 ** torch.arange(outputs).view(groups, 1, -1, 1, 1)
    layer.weight.data = (layer.weight.data.unflatten(0, (groups, -1)) * gains).flatten(0, 1)
    plain, x = nn.Sequential(layer, nn.BatchNorm2d(outputs)).eval(), torch.randn(2, inputs, 5, 5)
    _, run = exported(calibrated(copy.deepcopy(plain), x), x)
    assert all(relative_error(run(x)[:, c], plain(x)[:, c]) < 0.03 for c in range(outputs))
    scales = [t for t in onnx.load("model.onnx").graph.initializer if t.name.startswith("scale") and t.dims]
    assert [list(t.dims) for t in scales] == [[outputs]] * 2  # The weight's and the folded bias's.


def test_padding_and_dilation_mean_what_they_do_in_float():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 4, padding="same"),
        nn.Conv2d(4, 4, 3, padding=2, padding_mode="reflect"),
        nn.Conv2d(4, 4, 3, padding=2, dilation=2, groups=4),
        nn.Conv2d(4, 2, 1),
    )
    report, _ = exported(close_to_float(model, images()), images())
    assert report.ops["int8"]["QLinearConv"] == 3


def tied():
    model = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 50, bias=False))
    model[1].weight = model[0].weight
    return model


def test_a_tied_weight_stays_one_tensor():
    ids = torch.randint(50, (2, 7))
    model = close_to_float(tied(), ids)
    step(model.train(), ids)
    exported(model, ids)
    assert model[0].weight is model[1].weight
    assert [list(t.dims) for t in onnx.load("model.onnx").graph.initializer].count([50, 16]) == 1


def test_conflicting_rules_for_a_tied_weight_are_an_error():
    with pytest.raises(qat.QatError, match="tied between 0:embedding"):
        qat.prepare(tied(), qat.QConfigMapping().set_module_name("1", None), torch.randint(50, (2, 7)))


@pytest.mark.parametrize("level", [-torch.inf, torch.finfo(torch.float32).min, -10000.0])
def test_masks_and_masked_scores_are_never_quantized_even_on_request(level):
    def forward(m, x, mask):
        scores = m.q(x) @ m.k(x).mT * 0.3 + mask
        return m.out(scores.softmax(-1).nan_to_num() @ x)

    plain, x = Wired(forward, **{name: nn.Linear(8, 8) for name in ("q", "k", "out")}), torch.randn(2, 5, 8)
    mapping = qat.QConfigMapping()
    for op in (torch.add, torch.mul, torch.matmul, torch.softmax):
        mapping.set_object_type(op, qat.QConfig.static())
    mask = torch.full((5, 5), level).triu(1)
    mask[2] = level
    model = qat.prepare(copy.deepcopy(plain), mapping, (x, torch.zeros(5, 5)))  # An example that masks nothing.
    qat.calibrate(model, [(x, mask)]).eval()
    assert max(abs(bound) for bounds in ranges(model).values() for bound in bounds) < 100
    assert relative_error(model(x, mask), plain(x, mask)) < 0.05
    exported(model, x, mask)


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"batch_first": True, "kdim": 6, "vdim": 4}, {"bias": False, "add_bias_kv": True, "add_zero_attn": True}],
)
def test_multihead_attention(options, need_weights):
    plain = nn.MultiheadAttention(8, 2, **options).eval()
    inputs = [torch.randn(3, 3, options.get(size, 8)) for size in ("", "kdim", "vdim")]
    masks = {"key_padding_mask": torch.eye(3).bool().flip(0) & (torch.arange(3) > 0), "need_weights": need_weights}
    masks["attn_mask"] = torch.ones(6, 3, 3).triu(1).bool()
    model = qat.prepare(copy.deepcopy(plain), None, tuple(inputs), example_kwargs={"need_weights": need_weights})
    assert sum(site.layer is not None for site in sites(model).values()) == 4
    qat.set_phase(model, fake_quant=False)
    torch.testing.assert_close(model(*inputs, **masks), plain(*inputs, **masks))
    unbatched = [x[0] for x in inputs]
    torch.testing.assert_close(
        model(*unbatched, need_weights=need_weights), plain(*unbatched, need_weights=need_weights)
    )


def test_the_transformer_fast_path_never_bypasses_the_quantizers():
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), torch.randn(2, 5, 16)
    plain = copy.deepcopy(layer).eval()
    calibrated(layer, x, mapping=qat.QConfig.static(weight_bits=3))
    with torch.no_grad():
        quick = layer(x)
    assert torch.equal(quick, layer(x))
    assert relative_error(quick, plain(x)) > 0.01
    assert exported(layer, x)[0].ops["int8"]["QGemm"] == 6


def test_calling_forward_or_a_submodule_directly_quantizes_too():
    plain = Net().eval()
    nn.init.constant_(plain.norm.weight, 3)
    model = calibrated(copy.deepcopy(plain), images())
    assert torch.equal(model.forward(images()), model(images()))
    assert 0 < relative_error(model.stem(images()), plain.stem(images())) < 0.05


def test_a_hook_on_a_conv_sees_its_output_and_not_the_folded_one():
    model, seen = Net(), []
    nn.init.constant_(model.norm.weight, 3)
    model.stem.register_forward_hook(lambda module, args, output: seen.append(output.clone()))
    model.eval()(images())
    calibrated(model, images())(images())
    assert relative_error(seen[-1], seen[0]) < 0.05


def test_in_place_ops_whose_result_is_ignored():
    def forward(m, x):
        y, z = m.a(x), m.b(x)
        y.add_(z)
        y.relu_()
        z[:, :1] *= 50
        return m.c(y), m.d(z)

    plain = Wired(forward, **convs(*"abcd"))
    model = calibrated(copy.deepcopy(plain), images())
    qat.export(model, "model.onnx", images())
    for got, expected in zip(qat.load("model.onnx")(images()), plain(images()), strict=True):
        assert relative_error(got, expected) < 0.06
