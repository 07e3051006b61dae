"""Evaluation keeps its rounded weights, and must notice every way in which they go out of date."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from nets import Net, calibrated, images, step
from torch import nn
from transformer_nets import gpt2

import qat
from qat.engine.simulation import quantizing


def first(model, kind):
    return next(module for module in model.modules() if isinstance(module, kind))


def fused_step(model):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.Adam(model.parameters(), 0.05, fused=True).step()


def swap_rows(model):
    weight = first(model, nn.Linear).weight.data
    weight[[0, 1]] = weight[[1, 0]]


CHANGES = {
    "one value, through data": lambda m: first(m, nn.Conv2d).weight.data[0, 0, 0].__setitem__(0, 1.5),
    "numpy": lambda m: first(m, nn.Linear).weight.detach().numpy().__imul__(2),
    "new data": lambda m: setattr(first(m, nn.Linear).weight, "data", -first(m, nn.Linear).weight.data),
    "new parameter": lambda m: setattr(first(m, nn.Linear), "bias", nn.Parameter(first(m, nn.Linear).bias + 1)),
    "rows swapped": swap_rows,
    "fused optimizer": fused_step,
    "statistics": lambda m: first(m, nn.BatchNorm2d).running_mean.data.add_(0.5),
    "gamma": lambda m: first(m, nn.BatchNorm2d).weight.data.mul_(0.5),
    "ranges": lambda m: m._qat_ranges.data[:, :2].mul_(0.5),
    "state dict": lambda m: m.load_state_dict(calibrated(Net(), images(seed=3)).state_dict()),
    "calibration": lambda m: qat.calibrate(m, [images(seed=4) * 0.3]),
    "training": lambda m: step(m.train(), images(seed=5) * 3),
}


@pytest.fixture
def roundings():
    with mock.patch.object(quantizing, "round_operands", wraps=quantizing.round_operands) as spy:
        yield spy


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_any_change_is_noticed(change, mode, roundings):
    model, x = calibrated(Net(), images()).eval(), images(seed=1)
    with mode():
        before, count = model(x), roundings.call_count
        assert torch.equal(model(x), before)
    assert roundings.call_count == count > 0
    CHANGES[change](model)
    with mode():
        after = model.eval()(x)
    assert not torch.equal(after, before)
    assert torch.equal(after, model(x))  # With gradients, nothing is kept.


def test_memory_that_numpy_holds_is_never_trusted():
    model, x = calibrated(Net(), images()).eval(), images(seed=1)
    held = first(model, nn.Linear).weight.detach().numpy()
    with torch.no_grad():
        before = model(x)
        held *= 2
        after = model(x)
    assert not torch.equal(after, before)
    assert torch.equal(after, model(x))


def test_two_layers_with_one_weight_both_notice_and_copies_keep_nothing():
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)), torch.randn(8, 64)
    model[2].weight = model[0].weight
    size = len(pickle.dumps(calibrated(model, x).eval()))
    with torch.no_grad():
        model(x)
        assert len(pickle.dumps(model)) == size
        model[0].weight.data.mul_(0.5)
        assert torch.equal(model(x), copy.deepcopy(model)(x))


def test_a_pretrained_decoder_rounds_once_for_all_tokens(roundings):
    gpt2().save_pretrained("saved")
    model, ids = type(gpt2()).from_pretrained("saved"), torch.randint(3, 30, (2, 6))
    qat.calibrate(qat.prepare(model, example_inputs=(ids,)), [ids]).eval()
    model.generate(ids, max_new_tokens=1, pad_token_id=0)
    roundings.reset_mock()
    assert model.generate(ids, min_new_tokens=4, max_new_tokens=4, pad_token_id=0).shape == (2, 10)
    assert {call.args[0].layer.weight for call in roundings.call_args_list} == {
        f"transformer.{table}.weight" for table in ("wte", "wpe")
    }
    assert max(len(call.args[0].weight) for call in roundings.call_args_list) == 12  # Only the rows of the tokens.


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("size", [5000, 5])
def test_a_large_table_rounds_only_the_rows_that_are_looked_up(sparse, size, roundings):
    table, ids = nn.Embedding(size, 16, padding_idx=0, sparse=sparse), torch.tensor([[0, 2, 2], [size - 1, 3, 0]])
    plain, weights = copy.deepcopy(table), torch.randn(2, 3, 16)
    rows = qat.prepare(table, qat.QConfig.weight_only(), (ids,))(ids)
    assert roundings.call_args.args[0].weight.shape == (min(size, 6), 16)
    scales = (plain.weight.detach().abs().amax(1) / 127).clamp(min=1e-9)
    expected = torch.fake_quantize_per_channel_affine(plain.weight, scales, torch.zeros(size).int(), 0, -127, 127)
    torch.testing.assert_close(rows, expected[ids])
    for output in (rows, plain(ids)):
        (output * weights).sum().backward()
    torch.testing.assert_close(table.weight.grad, plain.weight.grad)


def test_a_kernel_that_asks_for_writable_memory_does_not_count_as_a_write(roundings):
    """Compiled ones do."""

    def touching(sources, *settings):
        sources.weight.data_ptr(), sources.rounding.nudges.data_ptr()
        return mock.DEFAULT

    x = torch.randn(64, 16)
    model, roundings.side_effect = calibrated(nn.Sequential(nn.Linear(16, 8), nn.Linear(8, 8)), x).eval(), touching
    with torch.no_grad():
        model(x), model(x), model(x)
    assert roundings.call_count == 2


def test_a_table_over_a_numpy_array_stays_tied_to_it():
    array, ids = torch.randn(4, 8).numpy(), torch.arange(4)
    table = qat.prepare(nn.Embedding.from_pretrained(torch.from_numpy(array)), qat.QConfig.weight_only(), (ids,)).eval()
    with torch.no_grad():
        before = table(ids)
        array *= 2
        assert torch.equal(table(ids), 2 * before)


@pytest.mark.parametrize("qconfig", [qat.QConfig.static(), qat.QConfig.dynamic()])
def test_derivatives_that_would_come_out_as_zero_are_refused(qconfig):
    x = torch.randn(8, 4)
    model = calibrated(nn.Linear(4, 4), x, mapping=qconfig).eval().requires_grad_(False)
    with pytest.raises(qat.QatError, match="transforms"):
        torch.func.jacfwd(model)(x)
    with pytest.raises(qat.QatError, match="forward-mode"), torch.autograd.forward_ad.dual_level():
        model(torch.autograd.forward_ad.make_dual(x, x))
    torch.testing.assert_close(torch.func.jacfwd(qat.set_phase(model, fake_quant=False))(x[0]), model.weight)
