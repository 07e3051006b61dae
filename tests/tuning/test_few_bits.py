"""Better training: learned ranges, few bits, distillation, oscillations and BN statistics."""

import copy

import onnx
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from nets import (
    Lit,
    Net,
    calibrated,
    exported,
    images,
    loader,
    ranges,
    relative_error,
    same_state,
    snapshot,
    step,
    trainer,
)
from torch import nn
from torch.utils.data import DataLoader

import qat
from qat.engine.simulation.simulation import simulation_of
from qat.numerics.activations import fake_quantize
from qat.tuning.losses import distance

FOUR_BITS = qat.QConfig.static(weight_bits=4)


def test_a_learned_range_has_the_gradient_of_torchs_learnable_fake_quant():
    x, weights = torch.randn(4000).requires_grad_(), torch.randn(4000)
    scale, ends, inf = torch.tensor([0.2], requires_grad=True), torch.zeros(2, requires_grad=True), float("inf")
    theirs = torch._fake_quantize_learnable_per_tensor_affine(x, scale, torch.tensor([5.0]), 0, 15, 1.0)
    expected = torch.autograd.grad(theirs @ weights, (x, scale))
    ours, _ = fake_quantize(x, torch.tensor([0.2, -5, 10, -inf, inf, -inf, inf]), ends=ends)
    got = torch.autograd.grad(ours @ weights, (x, ends))
    torch.testing.assert_close(got[0], expected[0])
    # Moving the logarithms of both ends together is moving that of the scale.
    assert float(got[1].sum()) == pytest.approx(float(0.2 * expected[1]), rel=1e-3)


def test_ranges_learn_in_an_optimizer_that_was_built_first_and_take_no_weight_decay():
    layer, x = nn.Linear(16, 4), torch.randn(512, 16) ** 3
    target, optimizer = layer(x).detach(), torch.optim.AdamW(layer.parameters(), 3e-3, weight_decay=0)
    calibrated(layer, x, mapping=qat.QConfig.static(activation_bits=3, calibration="min_max", equalize=False)).train()
    start, first = ranges(layer)["linear input"], F.mse_loss(layer(x), target)
    for _ in range(60):
        step(lambda x: layer(x) - target, x, optimizer)
    assert ranges(layer)["linear input"][1] < 0.9 * start[1]
    assert F.mse_loss(layer(x), target) < 0.9 * first

    before, decaying = ranges(layer), torch.optim.SGD(layer.parameters(), 0.1, weight_decay=0.5)
    for _ in range(3):
        step(lambda x: layer(x) * 0, x, decaying)
    assert ranges(layer) == before


@pytest.mark.parametrize("scheme", ["static", "dynamic", "weight_only"])
@pytest.mark.parametrize("group_size", [None, 32])
@pytest.mark.every_runtime
def test_four_bit_weights_are_packed_and_run_on_int8_kernels(scheme, group_size):
    model, x = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 64)), torch.randn(16, 256)
    calibrated(model, x, mapping=getattr(qat.QConfig, scheme)(weight_bits=4, group_size=group_size))
    assert ("-8..7 per group of 32" if group_size else "-8..7 per channel") in qat.describe(model)
    step(model.train(), x)
    report, _ = exported(model, x, tolerance=0.005)
    as_int4 = sum(t.data_type == t.INT4 for t in onnx.load("model.onnx").graph.initializer)
    assert (report.ops["float"]["MatMulNBits"] if scheme == "weight_only" else as_int4) == 2
    assert report.size_bytes["float"] / report.size_bytes["int8"] > 6
    assert bool(report.ops["int8"]) == (scheme != "weight_only")
    assert report.runtimes["openvino"]["passed"]


def test_groups_follow_inputs_of_different_size():
    layer, x = nn.Linear(128, 32), torch.randn(64, 128)
    layer.weight.data[:, :16] *= 8
    x[:, :16] /= 8
    plain = {"weight_bits": 4, "tune_rounding": False}
    rows, groups = (
        calibrated(copy.deepcopy(layer), x, mapping=qat.QConfig.weight_only(**plain, group_size=n)) for n in (None, 16)
    )
    assert relative_error(groups(x), layer(x)) < 0.4 * relative_error(rows(x), layer(x))


@pytest.mark.slow
@pytest.mark.every_runtime
def test_activations_from_4_to_16_bits():
    model, x, errors = Net().eval(), images(32), []
    for bits in (4, 6, 12, 16):
        prepared = calibrated(copy.deepcopy(model), x, mapping=qat.QConfig.static(activation_bits=bits))
        report, run = exported(prepared, x, tolerance=0.01)
        errors.append(relative_error(run(x), model(x)))
        assert report.runtimes["openvino"]["passed"]
    assert errors[0] > errors[1] > errors[2]


@pytest.mark.parametrize("labelled", [True, False])
def test_distillation_brings_the_model_closer_to_its_float_self(labelled):
    start, x = Lit(), images(64, 5)
    with pytest.raises(qat.QatError, match="has not been trained"):
        trainer(qat.QuantizationAwareTraining(distill=True)).fit(Lit(), loader())
    step(start, x)
    torch.optim.swa_utils.update_bn([images(64)], start)
    expected, distances = start.eval()(x), []
    unlabelled = DataLoader([(each,) for each in images(64, 1)], 8)
    for distill, data in ((False, loader(64)), (0.9, loader(64)) if labelled else (1, unlabelled)):
        module = copy.deepcopy(start).train()
        module.configure_optimizers = lambda m=module: torch.optim.Adam(m.parameters(), 3e-3)
        trainer(qat.QuantizationAwareTraining(FOUR_BITS, distill=distill, freeze_bn_at=0)).fit(module, data)
        distances.append(relative_error(module.eval()(x), expected))
    assert distances[1] < 0.3 * distances[0]


def test_the_teacher_is_the_float_model():
    plain, x = Net().eval(), images()
    model = calibrated(copy.deepcopy(plain), x, mapping=FOUR_BITS)
    teacher, output = qat.Teacher(model), model(x)
    assert teacher.loss(output, x).item() == pytest.approx(
        (F.mse_loss(output, plain(x)) / plain(x).var(correction=0)).item()
    )


@pytest.mark.parametrize("mask", [-1e4, torch.finfo().min, -torch.inf])
def test_masked_logits_do_not_weaken_distillation(mask):
    got, expected = torch.randn(8, 5, requires_grad=True), torch.randn(8, 5)
    torch.testing.assert_close(
        distance(*(F.pad(x, (0, 2), value=mask) for x in (got, expected))), distance(got, expected)
    )


def test_a_resume_with_everything_on_equals_an_unbroken_run():
    def fit(name, epochs, **options):
        torch.manual_seed(0)
        module, mapping = Lit(), qat.QConfig.static(weight_bits=4, observer="learned")
        module.configure_optimizers = lambda: torch.optim.AdamW(module.parameters(), 3e-3)
        times = {"quantize_at": 1, "freeze_bn_at": 3, "freeze_observers_at": 3.5}
        callback = qat.QuantizationAwareTraining(mapping, **times, distill=True, freeze_oscillations=True)
        fitting = trainer(callback, qat.Resumable(), ModelCheckpoint(name, "last"), max_epochs=epochs)
        fitting.fit(module, loader(), **options)
        return snapshot(module)

    fit("half", 2)
    assert same_state(fit("resumed", 4, ckpt_path="half/last.ckpt", weights_only=True), fit("unbroken", 4))
    assert Lit.load_from_checkpoint("resumed/last.ckpt").net.head.bias.equal(
        snapshot(qat.restore(Lit(), "unbroken/last.ckpt"))["net.head.bias"]
    )


@pytest.mark.parametrize("freezes", [False, True])
def test_weights_whose_best_value_lies_between_two_steps_stop_flipping(freezes):
    layer, x = nn.Linear(32, 32, bias=False), torch.eye(32)
    target, optimizer = layer(x).detach(), torch.optim.SGD(layer.parameters(), 20.0)
    calibrated(layer, x, mapping=qat.QConfig.weight_only(weight_bits=3, correct_bias=False))
    freezer, seen = qat.OscillationFreezer(qat.set_phase(layer.train(), observe=False)), []
    for _ in range(150):
        step(lambda x: layer(x) - target, x, optimizer)
        if freezes:
            freezer.step()
        seen.append(layer(x).detach())
    flips = (torch.stack(seen[-20:]).diff(dim=0) != 0).float().mean()
    assert flips < 0.005 if freezes else flips > 0.02


def test_batch_norm_statistics_are_measured_anew():
    model, batches = calibrated(Net(), images(), mapping=FOUR_BITS), [images(16, seed) * 2 + 1 for seed in range(3)]
    before = simulation_of(model).ranges.state.clone()
    qat.reestimate_batch_norm(model, batches)
    torch.testing.assert_close(model.lone.running_mean, torch.cat(batches).mean((0, 2, 3)))
    assert torch.equal(before, simulation_of(model).ranges.state)
    assert (model.training, model.lone.momentum) == (False, 0.1)

    module = Lit()
    trainer(qat.QuantizationAwareTraining(FOUR_BITS), max_epochs=1).fit(module, loader(scale=10))
    assert module.net.lone.running_var.tolist() == pytest.approx([100] * 3, rel=0.15)


def test_a_mirrored_group_is_not_reported_as_clipped():
    x = torch.randn(256, 64)
    layer = calibrated(nn.Linear(64, 32), x, mapping=qat.QConfig.weight_only(weight_bits=4, group_size=16))
    (rounding,) = simulation_of(layer).adjustments.roundings.values()
    assert 0.3 < (rounding.multiples < 0).float().mean() < 0.7
    assert qat.compare(layer, [x])["layers"][0]["weight_clipped"] < 0.01


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("tune_rounding", [False, True])
def test_a_stack_of_filters_with_one_large_tap_keeps_its_gain(sign, tune_rounding):
    """As MobileNet's are. The grid has one level less above zero than below."""
    model = nn.Sequential(*(nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False) for _ in range(12)))
    for layer in model:
        layer.weight.data.mul_(0.003)[:, 0, 1, 1] = sign
    x = torch.randn(16, 8, 8, 8)
    expected, qconfig = model(x), qat.QConfig.weight_only(weight_bits=4, tune_rounding=tune_rounding)
    assert relative_error(calibrated(model, x, mapping=qconfig)(x), expected) < 0.1


def test_plain_rounding_to_few_bits_corrects_only_each_layers_own_bias():
    model, x = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32)), torch.randn(512, 32)
    plain, seen = copy.deepcopy(model), []
    calibrated(model, x, mapping=qat.QConfig.weight_only(weight_bits=4, tune_rounding=False))
    model[2].register_forward_pre_hook(lambda module, args: seen.append(args[0]))
    torch.testing.assert_close(model(x).mean(0), plain[2](seen[0]).mean(0), rtol=0, atol=1e-5)
