"""GPTQ for every layer, fitted one layer after another on recorded passes."""

import copy

import onnx
import pytest
import torch
import torch.nn.functional as F
from nets import PLAIN, Wired, calibrated, exported, images, relative_error, same_state, snapshot, uneven
from torch import nn

import qat
from qat.engine.simulation.simulation import simulation_of
from qat.numerics.fitting.rounding import Covariance, gptq
from qat.tuning.calibration import calibrate, layer_by_layer

FOUR_BITS = qat.QConfig.static(weight_bits=4)


def correlated(*shape, rank=12, seed=0):
    mixing = torch.randn(rank, shape[-1], generator=torch.Generator().manual_seed(99))
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(*shape[:-1], rank, generator=generator) @ mixing + 0.1 * torch.randn(shape, generator=generator)


@torch.no_grad()
def error(model, batches, x, qconfig):
    return relative_error(qat.calibrate(qat.prepare(copy.deepcopy(model), qconfig, x), batches).eval()(x), model(x))


def test_the_blocked_form_gives_the_integers_of_the_papers_algorithm():
    x, weight = correlated(4000, 150).double(), torch.randn(1, 9, 150).double()
    covariance, scales = Covariance((x.T @ x / len(x))[None], len(x)), weight.abs().amax(2, keepdim=True) / 7
    levels, losses = gptq(weight, scales, (-7, 7), covariance)

    # Algorithm 1 of the paper, on the same damped Hessian with the largest variance first.
    hessian = (covariance.factor @ covariance.factor.mT)[0].flip(0, 1)
    upper, order = torch.linalg.cholesky(hessian.inverse(), upper=True), covariance.order[0].flip(0)
    rest, integers = weight[0][:, order].clone(), torch.zeros(9, 150).double()
    for i in range(150):
        integers[:, i] = (rest[:, i] / scales[0, :, 0]).round().clamp(-7, 7)
        rest[:, i:] -= torch.outer((rest[:, i] - integers[:, i] * scales[0, :, 0]) / upper[i, i], upper[i, i:])
    assert torch.equal(levels[0].round().clamp(-7, 7)[:, order], integers)
    off = weight[0][:, order] - integers * scales[0]
    torch.testing.assert_close(losses[0], (off @ hessian * off).sum(1))


@pytest.mark.parametrize(
    ("layer", "shape", "settings"),
    [
        (lambda: nn.Linear(768, 96), (2048, 768), {}),
        (lambda: nn.Linear(200, 24), (2048, 200), {"group_size": 32}),
        (lambda: nn.Linear(64, 24), (2048, 64), {"per_channel": False}),
        (lambda: nn.Conv1d(48, 8, 3, dilation=2, groups=2), (32, 40, 48), {}),
        (lambda: nn.Conv2d(96, 8, 3, padding="same"), (64, 6, 6, 96), {"weight_bits": 5}),
        (lambda: nn.Conv3d(24, 8, (1, 2, 2), stride=2), (32, 4, 4, 4, 24), {}),
    ],
    ids=["wide", "groups", "per tensor", "1-d", "in blocks", "3-d"],
)
def test_each_kind_of_layer_gains_on_new_inputs_and_exports(layer, shape, settings):
    seen, unseen = (correlated(*shape, rank=4, seed=seed).movedim(-1, 1) for seed in range(2))
    layer, settings = layer(), {"weight_bits": 4, **settings}
    plain, tuned = (qat.QConfig.static(**settings, tune_rounding=on) for on in (False, True))
    assert error(layer, seen.chunk(4), unseen, tuned) < 0.5 * error(layer, seen.chunk(4), unseen, plain)
    exported(calibrated(layer, seen, mapping=tuned), unseen[:4], tolerance=0.005)


def test_a_layer_makes_up_for_the_error_of_the_one_before():
    model = nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 8))
    seen, unseen = torch.randn(2, 2048, 8)

    def with_second(**settings):
        mapping = qat.QConfigMapping().set_global(qat.QConfig.weight_only(**settings))
        return mapping.set_module_name("0", qat.QConfig.weight_only(weight_bits=4, tune_rounding=False))

    assert error(model, [seen], unseen, with_second()) < 0.3 * error(
        model, [seen], unseen, with_second(tune_rounding=False)
    )


def test_few_samples_do_no_harm():
    layer, (seen, unseen) = nn.Linear(512, 64), torch.randn(2, 64, 512)
    plain = qat.QConfig.weight_only(weight_bits=4, tune_rounding=False, correct_bias=False)
    assert error(layer, [seen], unseen, qat.QConfig.weight_only(weight_bits=4)) < 1.03 * error(
        layer, [seen], unseen, plain
    )


def test_small_optimizer_steps_keep_the_gain():
    layer, x = nn.Linear(128, 32), correlated(2048, 128, rank=4)
    expected, model = layer(x).detach(), calibrated(copy.deepcopy(layer), x, mapping=FOUR_BITS)
    before = relative_error(model(x), expected)
    level = simulation_of(model).ranges.peaks()[-32:, None] / FOUR_BITS.weights.reach
    with torch.no_grad():
        model.weight += 0.2 * level * torch.empty_like(model.weight).uniform_(-1, 1)
    assert relative_error(model(x), expected) < 1.05 * before


def in_place_and_views(m, x):
    kept = x.new_zeros(len(x), 2, 8)
    kept[:, 0] = m.a(x).relu_()
    mask = kept[:, 0] > 0.1
    kept[:, 1] += m.b(torch.where(mask, kept[:, 0], x.mul_(2)))
    mask.logical_not_()
    return m.c(kept.transpose(0, 1)[1] * mask)


def on_the_module(m, x):
    m.saved = m.a(x)
    return m.c(m.b(x) + m.saved)


def into_a_buffer(m, x):
    m.cache[: len(x)] = m.a(x)
    return m.c(m.b(x) + m.cache[: len(x)])


def by_value(m, x):
    y = m.a(x)
    chosen = y[y[:, 0] > 0]
    return m.c(m.b(chosen) * float(chosen.abs().mean()))


def with_cond(m, x):
    return m.c(torch.cond(x.sum() > 0, torch.sin, torch.cos, (m.b(m.a(x)),)))


def on_a_constant(m, x):
    gains = torch.tensor([1.0] * 8)
    gains[:4] *= 3
    return m.c(m.b(m.a(x)) * gains)


def sampling(m, x):
    return m.c(m.b(torch.fft.irfft(torch.fft.rfft(m.a(x)))) + torch.randn_like(x))


@pytest.mark.parametrize(
    "forward", [in_place_and_views, on_the_module, into_a_buffer, by_value, with_cond, on_a_constant, sampling]
)
def test_both_sides_of_a_replay_follow_the_model(forward, monkeypatch):
    model = Wired(forward, **{name: nn.Linear(8, 8) for name in "abc"})
    model.register_buffer("cache", torch.zeros(300, 8))
    batches, real, replayed = list(torch.randn(700, 8).split(300)), [], []
    with torch.no_grad(), model.c.register_forward_pre_hook(lambda _, args: real.append(args[0].clone())):
        for x in batches:
            model(x.clone())
    fit = layer_by_layer._fit

    def looking(quantizing, site, sides, runs_once):
        replayed.extend((a.input.clone(), b.input.clone()) for a, b in sides if site.module == "c")
        return fit(quantizing, site, sides, runs_once)

    monkeypatch.setattr(layer_by_layer, "_fit", looking)
    qat.calibrate(qat.prepare(model, None, batches[0]), batches)
    for expected, (exact, quantized) in zip(real, replayed, strict=True):
        assert 0 < relative_error(quantized, exact) < 0.05
        assert forward is sampling or torch.allclose(exact, expected, atol=1e-6)


def test_only_as_many_batches_are_held_as_fit_into_memory(monkeypatch):
    held = []
    monkeypatch.setattr(calibrate, "fit_layers", lambda simulation, tapes: held.append(len(tapes)))
    largest = uneven()[0](images(32)).nbytes
    for room in (1, 10 * largest, 1 << 30):
        monkeypatch.setattr(calibrate, "HELD_BYTES", room)
        qat.calibrate(qat.prepare(uneven(), None, images()), [images(32, seed) for seed in range(20)])
    assert held[0] == 1 < held[1] <= 5 < held[2] == 20


def test_a_tied_table_rounds_as_its_layer_does_and_is_stored_once():
    table = nn.Embedding(300, 64)
    table.weight.data = correlated(300, 64)
    model = Wired(lambda m, ids: F.linear(m.table(ids).tanh(), m.table.weight), table=table)
    ids = torch.randint(300, (16, 64))
    calibrated(model, ids, mapping=qat.QConfig.weight_only(weight_bits=4, group_size=32))
    assert simulation_of(model).adjustments.roundings
    exported(model, ids, tolerance=1e-4)
    assert sum(torch.Size(t.dims).numel() >= 300 * 32 for t in onnx.load("model.onnx").graph.initializer) == 1


def test_the_nudges_take_a_byte_each_and_an_average_that_began_before_them_gets_them():
    layer, x = nn.Linear(128, 400), correlated(1024, 128)
    model = qat.prepare(layer, qat.QConfig.static(**PLAIN | {"tune_rounding": True, "weight_bits": 4}), x)
    average = torch.optim.swa_utils.AveragedModel(
        model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.9), use_buffers=True
    )
    average.update_parameters(model)
    average.update_parameters(qat.calibrate(model, [x]))
    assert model.state_dict()["_qat.nudges"].nbytes == 128 * 400
    for each in (copy.deepcopy(average.module), qat.restore(nn.Linear(128, 400), average.module.state_dict())):
        assert relative_error(each.eval()(x), model.eval()(x)) < 1e-3


def test_an_interrupted_fit_changes_nothing(monkeypatch):
    model = calibrated(uneven(), images(32), mapping=FOUR_BITS)
    before = snapshot(model)

    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(layer_by_layer, "bias_correction", interrupt)
    with pytest.raises(KeyboardInterrupt):
        qat.calibrate(model, [images(32, seed=4)])
    assert same_state(before, snapshot(model))


def test_a_copy_keeps_its_rounding_when_the_model_is_calibrated_again():
    model = calibrated(uneven(), x := images(32), mapping=FOUR_BITS)
    expected, copied = model(x), copy.deepcopy(model)
    qat.calibrate(model, [images(32, seed=4).abs()])
    assert torch.equal(copied(x), expected)
