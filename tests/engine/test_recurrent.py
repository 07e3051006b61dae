"""Recurrent layers, against torch's float modules and the real runtime."""

import copy

import pytest
import torch
from nets import Wired, calibrated, int8_share, ranges, relative_error, sites
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import qat
from qat import QConfig
from qat.support.pytree import tensors_in

SCHEMES = {"dynamic": None, "static": QConfig.static(), "float16": QConfig.float16()}
FINE = QConfig.static(activation_bits=16)
LAYERS = {
    "lstm": lambda: nn.LSTM(6, 10, 2, bidirectional=True, batch_first=True, dropout=0.2),
    "projected": lambda: nn.LSTM(6, 10, 2, proj_size=4, bidirectional=True),
    "no bias": lambda: nn.LSTM(6, 10, bias=False),
    "gru": lambda: nn.GRU(6, 10, 2, bidirectional=True, batch_first=True),
    "tanh": lambda: nn.RNN(6, 10, 2, bias=False),
    "relu": lambda: nn.RNN(6, 10, nonlinearity="relu", bidirectional=True),
}


def close(got, expected, tolerance):
    pairs = list(zip(tensors_in(got), tensors_in(expected), strict=True))
    assert all(a.shape == b.shape for a, b in pairs)
    return max(relative_error(a.float(), b.float()) for a, b in pairs) <= tolerance


def random_state(layer, x):
    state = layer(x)[1]
    return tuple(torch.rand_like(s) - 0.5 for s in state) if isinstance(state, tuple) else torch.rand_like(state) - 0.5


def takes_lengths(m, x, lengths):
    output, state = m.rnn(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
    return pad_packed_sequence(output, batch_first=True, padding_value=-1.0)[0], state


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("shape", [(5, 3, 6), (5, 6)])
def test_the_stepwise_equations_are_torchs(kind, shape):
    """Observing with fake-quant off runs our loop in float, so outputs and gradients must be the module's own."""
    reference, x = LAYERS[kind](), torch.randn(shape)
    reference.dropout, state = 0.0, random_state(reference, x)
    model = qat.set_phase(qat.prepare(copy.deepcopy(reference), QConfig.static(), (x, state)), fake_quant=False)
    outputs = [each(x, state) for each in (model, reference)]
    assert close(*outputs, 1e-5)
    for output in outputs:
        sum(tensor.square().sum() for tensor in tensors_in(output)).backward()
    assert close(*([p.grad for p in each.parameters()] for each in (model, reference)), 1e-4)


@pytest.mark.parametrize("kind", ["lstm", "projected", "gru"])
def test_padding_touches_neither_ranges_nor_states(kind):
    reference = Wired(takes_lengths, rnn=LAYERS[kind]()).eval()
    x, lengths = torch.randn(3, 5, 6), torch.tensor([2, 5, 3])
    noisy = torch.where((torch.arange(5) < lengths[:, None])[..., None], x, 1000.0)
    models = [calibrated(copy.deepcopy(reference), each, lengths, mapping=FINE) for each in (x, noisy)]
    assert ranges(models[0]) == ranges(models[1])
    assert close(models[1](noisy, lengths), reference(x, lengths), 0.03)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "scheme"), [(k, s) for k in LAYERS for s in SCHEMES if s != "float16" or k == "gru"])
def test_the_file_follows_the_simulation_at_any_batch_and_length(kind, scheme):
    model = LAYERS[kind]().eval()
    x = torch.randn(4, 4, 6)
    calibrated(model, x, random_state(model, x), mapping=SCHEMES[scheme])
    small = x[:1, :1]
    report = qat.export(model, "model.onnx", (small, random_state(model, small)))
    run = qat.load("model.onnx")
    for shape in ((1, 9, 6), (9, 1, 6), (7, 3, 6)):
        x = torch.randn(shape)
        state = random_state(model, x)
        assert close(run(x, state), model(x, state), 0.01 if scheme == "static" else 2e-3)
    if scheme != "float16":
        assert int8_share() > 0.99
        assert not {"LSTM", "GRU", "RNN", "MatMul", "FusedMatMul", "Gemm"} & report.ops["float"].keys()
    assert ("DynamicQuantizeLSTM" in report.ops["int8"]) == (scheme == "dynamic" and kind in ("lstm", "no bias"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "scheme"), [("lstm", "dynamic"), ("projected", "dynamic"), ("gru", "static"), ("lstm", "float")]
)
def test_the_file_takes_lengths(kind, scheme):
    rnn = LAYERS[kind]()
    model = Wired(lambda m, x, lengths: takes_lengths(m, m.fc(x), lengths), fc=nn.Linear(6, 6), rnn=rnn)
    mapping = qat.QConfigMapping().set_module_name("rnn", {**SCHEMES, "dynamic": QConfig.dynamic()}.get(scheme))
    x, lengths = torch.randn(3, 5, 6), torch.tensor([2, 5, 3])
    qat.export(calibrated(model, x, lengths, mapping=mapping), "model.onnx", (x, lengths))
    run = qat.load("model.onnx")
    for lengths in ([4], [7, 1, 3, 7, 2], [2, 3]):
        inputs = torch.randn(len(lengths), 7, 6), torch.tensor(lengths)
        assert close(run(*inputs), model(*inputs), 0.01)


def test_a_model_that_takes_and_returns_packed_sequences():
    def sequences(*lengths):
        return torch.nn.utils.rnn.pack_sequence([torch.randn(n, 6) for n in lengths], enforce_sorted=False)

    model = calibrated(nn.GRU(6, 10), sequences(2, 5, 3))
    report = qat.export(model, "model.onnx", sequences(2, 5, 3))
    assert list(report.inputs) == ["input.data", "input.lengths"]
    result, expected = qat.load("model.onnx")(x := sequences(1, 8, 4, 6)), model(x)
    assert isinstance(result[0], PackedSequence)
    assert close(result, expected, 2e-3)


def in_a_loop(m, x):
    state = None
    for step in x.unbind(1):
        state = m.cell(step, state)
    return state


@pytest.mark.slow
@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
@pytest.mark.parametrize("scheme", ["dynamic", "static"])
def test_a_cell_in_a_loop_longer_than_the_example(cell, scheme):
    reference = Wired(in_a_loop, cell=cell(6, 10))
    model, x = copy.deepcopy(reference), torch.randn(4, 9, 6)
    x[:, 7] *= 2
    qat.calibrate(qat.prepare(model, SCHEMES[scheme], (x[:, : 1 + (cell is nn.GRUCell)],)), [(x,)])
    assert close(model(x), reference(x), 0.06)
    if scheme == "static":
        (input_range,) = (bounds for name, bounds in ranges(model).items() if name.endswith("input"))
        assert input_range == pytest.approx((x.min().item(), x.max().item()), rel=0.05)
    qat.export(model, "model.onnx", (x[:, :3],))
    assert close(qat.load("model.onnx")(x[:2, :3]), model.eval()(x[:2, :3]), 0.01)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_streaming_in_chunks_equals_one_call(layer):
    model, x = layer(6, 10, 2), torch.randn(12, 2, 6)
    state = random_state(model, x)
    qat.export(calibrated(model, x, state, mapping=QConfig.static()), "model.onnx", (x, state))
    for run in (qat.load("model.onnx"), model):
        whole, carried, pieces = run(x, state), state, []
        for chunk in x.split([5, 1, 6]):
            output, carried = run(chunk, carried)
            pieces.append(output)
        assert close((torch.cat(pieces), carried), whole, 0.0)


def test_each_part_takes_its_own_qconfig_in_every_layer_and_direction():
    fixed = QConfig.static(activation_bits=16, fixed_range=(-4, 4))
    qconfig = QConfig.static(
        activation_bits=7, per_channel=False, split_gates=True, cell_state=fixed, hidden_state=FINE, tanh=None
    )
    model, x = nn.LSTM(6, 10, 2, bidirectional=True), torch.randn(5, 3, 6)
    model.weight_hh_l1_reverse.data[10:20] *= 0.01
    calibrated(model, x, mapping=qconfig)
    found, described = ranges(model), qat.describe(model)
    for sweep in ("l0", "l0 reverse", "l1", "l1 reverse"):
        assert found[f"lstm {sweep} cell_state"] == (-4, 4)
        assert len({found[f"lstm {sweep} linear_output.{gate}"] for gate in "ifgo"}) == 4
    assert not any("tanh" in name for name in found)
    assert all(("16 bit" in line) == ("_state" in line) for line in described.splitlines() if "  out " in line)
    assert sites(model)["lstm l1 reverse hh"].layer.blocks == 4
    qat.export(model, "model.onnx", (x,))
    assert close(qat.load("model.onnx")(x), model(x), 0.01)


def test_parts_are_checked():
    with pytest.raises(qat.QatError, match="cell_state"):
        QConfig.static(cell=FINE)
    with pytest.raises(qat.QatError, match="cannot be float"):
        QConfig.static(hidden_state=None)


@pytest.mark.parametrize("scheme", ["dynamic", "static"])
def test_it_learns_and_restores(scheme):
    def build():
        return Wired(lambda m, x: m.fc(m.rnn(x)[0][-1]), rnn=nn.LSTM(2, 16), fc=nn.Linear(16, 1))

    x = torch.randn(6, 64, 2)
    model = qat.prepare(build(), SCHEMES[scheme], (x,))
    optimizer, target = torch.optim.Adam(model.parameters(), 0.03), x[:, :, :1].mean(0)
    for _ in range(40):
        optimizer.zero_grad()
        (loss := (model(x) - target).square().mean()).backward()
        optimizer.step()
    assert loss < 0.1 * target.var()
    assert torch.equal(qat.restore(build(), model.state_dict()).eval()(x), model.eval()(x))
    with torch.autocast("cpu", torch.bfloat16):
        model.train()(x).sum().backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())
