"""A better start: clipping, equalization, bias correction and tuned rounding."""

import copy
import weakref

import pytest
import torch
from nets import (
    PLAIN,
    Lit,
    Wired,
    exported,
    images,
    loader,
    ranges,
    relative_error,
    same_state,
    snapshot,
    trainer,
    uneven,
)
from torch import nn

import qat
from qat.engine.simulation.simulation import simulation_of
from qat.tuning.calibration import calibrate


def quantized(model, batches, **settings):
    prepared = qat.prepare(copy.deepcopy(model), qat.QConfig.static(**settings), batches[0])
    return qat.calibrate(prepared, batches).eval()


def error(model, batches, x, **settings):
    with torch.no_grad():
        return relative_error(quantized(model, batches, **settings)(x), model.eval()(x))


@pytest.mark.slow
@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish])
def test_equalization_helps_keeps_the_float_function_and_exports(activation):
    model, batches, x = uneven(activation), [images(32, seed) for seed in range(4)], images(16, 9)
    assert error(model, batches, x, **PLAIN | {"equalize": True}) < 0.7 * error(model, batches, x, **PLAIN)

    prepared = quantized(model, batches)
    assert "equalized" in qat.describe(prepared)
    report, _ = exported(prepared, x, tolerance=0.01)
    assert report.ops["int8"]["QLinearConv"] == 3
    assert activation is not nn.ReLU or not report.ops["float"]
    assert torch.equal(qat.restore(uneven(activation), prepared.state_dict()).eval()(x), prepared(x))
    assert torch.equal(qat.set_phase(prepared, fake_quant=False)(x), model(x))
    assert all(torch.equal(value, prepared.state_dict()[key]) for key, value in model.state_dict().items())


def test_factors_pass_through_pooling_and_leave_no_float_op():
    pooling = Wired(lambda m, x: x.mean((2, 3)))
    model = nn.Sequential(*uneven()[:2], pooling, nn.Linear(16, 8))
    model[3].weight.data /= torch.logspace(-1, 1, 16)
    prepared = quantized(model, [images(256)])
    assert qat.describe(prepared).count("equalized") == 2
    assert exported(prepared, images())[0].ops["float"] == {}


def test_ranges_clip_rare_outliers():
    x = torch.randn(40000, 4)
    x[0, 0] = 60
    highs = {}
    for method in ("min_max", "mse", "percentile"):
        model = quantized(nn.Linear(4, 2), [x], **PLAIN | {"calibration": method, "activation_bits": 5})
        highs[method] = ranges(model)["linear input"][1]
    assert highs["min_max"] == 60
    assert highs["percentile"] == pytest.approx(float(x.quantile(1 - 1e-4)), abs=0.05)

    def squared_error(high):
        scale = (high - float(x.min())) / 31
        return (
            (torch.fake_quantize_per_tensor_affine(x, scale, round(-float(x.min()) / scale), 0, 31) - x).square().sum()
        )

    assert squared_error(highs["mse"]) < 1.2 * min(squared_error(high) for high in range(2, 61))


def test_bias_correction_takes_out_the_mean_error():
    layer, x = nn.Linear(64, 8, bias=False), torch.rand(2048, 64) + 1

    def shift(**settings):
        return (quantized(layer, [x], **PLAIN | settings, weight_bits=5)(x) - layer(x)).mean(0).norm()

    assert shift(correct_bias=True) < 0.1 * shift()


def test_tuned_rounding_helps_where_inputs_are_correlated():
    layer, mixing = nn.Linear(32, 16), torch.randn(4, 32)
    seen, unseen = (torch.randn(1024, 4) @ mixing + 0.05 * torch.randn(1024, 32) for _ in range(2))
    settings = PLAIN | {"weight_bits": 5}
    assert error(layer, [seen], unseen, **settings | {"tune_rounding": True}) < 0.6 * error(
        layer, [seen], unseen, **settings
    )
    exported(quantized(layer, [seen], weight_bits=5), unseen, tolerance=1e-3)


def test_dead_and_constant_channels_calibrate():
    x = images(32)
    x[:, 0], x[:, 1] = 0, 0.7
    layer = nn.Conv2d(3, 3, 1, groups=3)
    assert error(nn.Sequential(layer, nn.Conv2d(3, 3, 1)), [x], x) < 0.02


def uneven_linear():
    model = nn.Sequential(nn.Linear(8, 16, bias=False), nn.ReLU(), nn.Linear(16, 4))
    model[0].weight.data *= torch.logspace(-1, 1, 16)[:, None]
    model[2].weight.data /= torch.logspace(-1, 1, 16)
    return model


def test_a_linear_layer_that_was_calibrated_on_rows_takes_sequences():
    model, x = quantized(uneven_linear(), [torch.randn(256, 8)]), torch.randn(16, 16, 8)
    assert "equalized" in qat.describe(model)
    torch.testing.assert_close(model(x), model(x.flatten(0, 1)).view(16, 16, 4))


def test_symmetric_activations_keep_their_relu6():
    exported(quantized(uneven(nn.ReLU6), [images(64)], symmetric=True), images(), tolerance=0.01)


def test_a_branch_that_calibration_never_took_has_no_range():
    def forward(self, x, coarse=False):
        return self.aux(nn.functional.avg_pool2d(self.stem(x), 2)) if coarse else self.main(self.stem(x))

    first = uneven()
    model = Wired(forward, stem=first[:2], main=first[2], aux=copy.deepcopy(first[2]))
    qat.calibrate(qat.prepare(model, None, [(images(), False), (images(), True)]), [images(32)])
    assert "avg_pool2d output" in simulation_of(model).unseen()


def test_copies_and_averages_use_what_calibration_found():
    model, x = qat.prepare(uneven(), None, images()), images(32)
    average = torch.optim.swa_utils.AveragedModel(model, use_buffers=True)
    average.update_parameters(qat.calibrate(model, [x]))
    assert torch.equal(average.train()(x), model.eval()(x))
    with torch.inference_mode():
        assert torch.equal(copy.deepcopy(model)(x), model(x))


def test_the_callback_never_mixes_one_batchs_tensors_with_anothers_sizes():
    module = Lit()
    module.net = Wired(lambda m, x, sizes: torch.stack([p.mean(0) for p in m.fc(x).split(sizes)]), fc=uneven_linear())
    module.training_step = lambda batch, batch_idx=0: module.net(*batch).square().mean()
    sets = [torch.randn(n, 8) for n in range(1, 17)]
    data = torch.utils.data.DataLoader(sets, 2, collate_fn=lambda items: (torch.cat(items), [len(i) for i in items]))
    fitting = trainer(qat.QuantizationAwareTraining(modules="net", example_inputs=(sets[2], [1, 2])), max_epochs=1)
    fitting.fit(module, data)
    assert (fitting.global_step, simulation_of(module).unseen()) == (8, [])


def test_a_long_stream_is_read_once_and_only_a_sample_is_kept(monkeypatch):
    monkeypatch.setattr(calibrate, "KEPT_BYTES", 8 * images().nbytes)
    model, alive, most = qat.prepare(uneven(), None, images()), weakref.WeakSet(), []
    add = calibrate.Sample.add

    def counting(sample, example):
        add(sample, example)
        alive.add(example.args[0])
        most.append(len(alive))

    monkeypatch.setattr(calibrate.Sample, "add", counting)
    qat.calibrate(model, (images(seed=seed) for seed in range(100)))
    assert len(most) == 100
    assert max(most) <= 10


def test_a_failed_calibration_changes_nothing():
    model = quantized(uneven(), [images(32)])
    before = snapshot(model)
    with pytest.raises(RuntimeError):
        qat.calibrate(model, [images(32) * 9, torch.ones(1, 5, 8, 8)])
    assert same_state(before, snapshot(model))


def test_the_callback_calibrates_a_trained_model_on_many_batches():
    module = Lit()
    module.net = uneven()
    x, expected = images(16, 9), module.net(images(16, 9))
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 0.0)
    trainer(qat.QuantizationAwareTraining(), max_epochs=1, limit_train_batches=1).fit(module, loader(256))
    assert "equalized" in qat.describe(module)
    assert relative_error(module.eval()(x), expected) < 0.03
