"""Models that torch's exporters stumble over either ship, or are refused with the op, the module and the line."""

import pytest
import torch
import torch.nn.functional as F
from nets import Wired, calibrated, relative_error, sites, step
from torch import nn
from torch.jit._script import script  # These two were public before torch 2.16.
from torch.jit._trace import trace

import qat

FORMATS = pytest.mark.parametrize(("file", "runtime"), [("model.onnx", "onnxruntime"), ("model.pt2", "torch")])


def assert_ships(model, x, other=None, file="model.onnx", runtime="onnxruntime"):
    plain = model.eval()(x).detach()
    assert 1e-5 < relative_error(calibrated(model, x)(x), plain) < 0.1
    step(model.train(), x, torch.optim.SGD(model.parameters(), 1e-4))
    report = qat.export(model, file, x, runtimes=runtime)
    other = x if other is None else other
    assert relative_error(qat.load(file, runtime)(other), model.eval()(other)) < 0.02
    return report


@pytest.mark.parametrize("shape", [(6, 8), (4, 6, 8), (2, 3, 2, 6, 8)])
def test_attention_of_any_rank(shape):
    def forward(m, x):
        return m.out(F.scaled_dot_product_attention(*m.qkv(x).chunk(3, -1), is_causal=True))

    model = Wired(forward, qkv=nn.Linear(8, 24), out=nn.Linear(8, 4))
    assert_ships(model, torch.randn(shape), torch.randn(*shape[:-2], 9, 8))


class Modulated(nn.Module):
    """Each sample gets its own kernel, through one group per sample, as in StyleGAN 2."""

    def __init__(self):
        super().__init__()
        self.style, self.kernel = nn.Linear(3, 3), nn.Parameter(torch.randn(4, 3, 3, 3))

    def forward(self, x):
        batch, channels, height, width = x.shape
        kernels = self.kernel * self.style(x.mean((2, 3)))[:, None, :, None, None]
        y = F.conv2d(x.reshape(1, batch * channels, height, width), kernels.flatten(0, 1), padding=1, groups=batch)
        return y.view(batch, 4, height, width)


@FORMATS
@pytest.mark.parametrize("batch", [1, 3])
def test_a_convolution_with_a_group_for_each_sample(batch, file, runtime):
    report = assert_ships(Modulated(), torch.randn(batch, 3, 6, 6), torch.randn(batch, 3, 7, 5), file, runtime)
    assert report.inputs["x"][0] == batch
    assert "conv2d" in report.fixed_axes["x"]["0"] or batch == 1


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)

    def forward(self, x):
        return x * self.fc(x).sigmoid()


@FORMATS
@pytest.mark.parametrize("compile_child", [script, lambda child: trace(child, torch.ones(2, 8))])
def test_a_torchscript_child(compile_child, file, runtime):
    model = nn.Sequential(nn.Linear(8, 8), compile_child(Gate()), nn.Linear(8, 4))
    report = assert_ships(model, torch.randn(16, 8), torch.randn(5, 8), file, runtime)
    assert [sites(model)[name].status for name in ("0:linear", "2:linear")] == ["int8", "int8"]
    assert report.float_share["arithmetic"] == pytest.approx(64 / 160)


class Forces(nn.Module):
    def __init__(self, enables_grad):
        super().__init__()
        self.enables_grad = enables_grad
        self.energy = nn.Sequential(nn.Linear(3, 32), nn.SiLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, positions):
        with torch.set_grad_enabled(self.enables_grad or torch.is_grad_enabled()):
            positions = positions.requires_grad_()
            energy = self.energy(positions)
            (gradient,) = torch.autograd.grad(energy.sum(), positions, create_graph=self.training)
        return torch.cat((energy, -gradient), dim=1)


@FORMATS
@pytest.mark.parametrize("enables_grad", [True, False])
def test_a_gradient_inside_forward(enables_grad, file, runtime):
    model = Forces(enables_grad)
    assert_ships(model, torch.randn(64, 3), torch.randn(9, 3), file, runtime)
    assert sites(model)["energy.2:linear"].status == "int8"
    model.train()(torch.randn(8, 3))[:, 1:].square().sum().backward()
    assert model.energy[0].weight.grad.any(), "a loss on the forces trains the weights"


@FORMATS
@pytest.mark.parametrize("options", [{}, {"normalized": True, "win_length": 24}])
def test_a_masked_spectrum_goes_back_to_a_waveform(options, file, runtime):
    def forward(m, x):
        spectrum = torch.stft(x, 32, 8, window=m.window, return_complex=True, **options)
        mask = m.mask(spectrum.abs().mT).sigmoid().mT
        return torch.istft(spectrum * mask, 32, 8, window=m.window, length=x.shape[1], **options)

    model = Wired(forward, mask=nn.Linear(17, 17))
    model.register_buffer("window", torch.hann_window(options.get("win_length", 32)))
    assert_ships(model, torch.randn(4, 200), torch.randn(2, 333), file, runtime)


@FORMATS
def test_complex_inputs_and_outputs(file, runtime):
    model = Wired(lambda m, z: z * m.gain(torch.cat((z.real, z.imag), 1)), gain=nn.Linear(16, 8))
    z = torch.randn(32, 8, dtype=torch.complex64)
    qat.export(calibrated(model, z), file, z, runtimes=runtime)
    assert relative_error(qat.load(file, runtime)(z[:5]), model(z[:5])) < 1e-3


class Sampling(nn.Module):
    def forward(self, mean):
        return mean + torch.randn_like(mean)


class Branching(nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            return x.tanh()
        return x.sin()


class Bessel(nn.Module):
    def forward(self, x):
        return torch.special.bessel_j0(x)


class ThroughNumpy(nn.Module):
    def forward(self, x):
        return torch.from_numpy(x.detach().numpy().clip(-1, 1))


class NoKernel(nn.Module):
    def forward(self, x):
        return x.double().erf().float() + x.to(torch.int16).relu().cumsum(1, dtype=torch.int16)


@pytest.mark.parametrize(
    ("kind", "cause", "op", "code"),
    [
        (Sampling, "random numbers in eval mode", "randn_like", "return mean + torch.randn_like(mean)"),
        (Branching, "branches on a tensor's values", "bool", "if x.sum() > 0:"),
        (Bessel, "ONNX has no such op", "special_bessel_j0", "return torch.special.bessel_j0(x)"),
        (ThroughNumpy, "numpy", "numpy", "x.detach().numpy()"),
        (NoKernel, "ONNX Runtime cannot load", "", "x.double().erf()"),
    ],
)
def test_a_refusal_names_the_op_the_module_and_the_line(kind, cause, op, code):
    model, x = nn.Sequential(nn.Linear(8, 8), kind(), nn.Linear(8, 2)), torch.randn(4, 8)
    with pytest.raises(qat.QatError, match=cause) as error:
        qat.export(calibrated(model, x), "model.onnx", x)
    for part in (f"the op '{op}", "in module '1'", "test_unusual_ops.py:", code):
        assert part in str(error.value)
    assert len(str(error.value)) < 700


def test_the_remedies_for_those_work():
    x = torch.randn(16, 8)
    assert_ships(nn.Sequential(nn.Linear(8, 8), Bessel(), nn.Linear(8, 2)), x, x[:3], "model.pt2", "torch")
    for choose in (torch.where, lambda flag, a, b: torch.cond(flag, lambda: a.clone(), lambda: b.clone())):
        model = Wired(
            lambda m, x, choose=choose: choose((y := m.fc(x)).sum() > 0, y.tanh(), y.sin()), fc=nn.Linear(8, 8)
        )
        assert_ships(model, x, -x[:3])


def test_layers_under_torch_func_inside_the_model_stay_float():
    def forward(m, x):
        return m.head(torch.func.vmap(torch.func.grad(lambda row: (m.energy(row).tanh() * row + row).sum()))(x))

    model, x = Wired(forward, energy=nn.Linear(8, 8), head=nn.Linear(8, 2)), torch.randn(16, 8)
    plain = model(x)
    assert 1e-5 < relative_error(calibrated(model, x)(x), plain) < 0.03
    assert sites(model)["energy:linear"].note == "runs under torch.func"
    try:
        qat.export(model, "model.onnx", x)
    except qat.QatError as error:
        assert "test_unusual_ops.py:" in str(error)
    else:
        assert relative_error(qat.load("model.onnx")(x), model(x)) < 0.01


def test_per_sample_gradients_of_a_prepared_model_are_refused_with_the_place():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(4, 8)
    calibrated(model, x).train()

    def loss(parameters, row):
        return torch.func.functional_call(model, parameters, row[None]).sum()

    per_sample = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))
    with pytest.raises(qat.QatError, match=r"torch\.func's transforms.*module '0'"):
        per_sample(dict(model.named_parameters()), x)
    qat.set_phase(model, fake_quant=False, observe=False)
    assert per_sample(dict(model.named_parameters()), x)["0.weight"].shape == (4, 8, 8)


@pytest.mark.parametrize("new", [nn.Linear(8, 3), nn.Sequential(nn.Linear(8, 2)), nn.Identity()], ids=str)
def test_a_layer_that_was_swapped_after_prepare_is_named(new):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(4, 8)
    calibrated(model, x)[2] = new
    with pytest.raises(qat.QatError, match=r"'2' was replaced or added after qat\.prepare"):
        qat.export(model, "model.onnx", x)
    assert qat.export(calibrated(model, x), "model.onnx", x).passed
