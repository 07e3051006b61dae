"""Small models and steps that many tests share."""

from pathlib import Path

import lightning as L
import onnx
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import qat
from qat.engine.simulation.simulation import simulation_of

#: For the PYTHONPATH of a subprocess.
HELPERS = Path(__file__).parent
#: Calibration that only takes the extremes.
PLAIN = {"calibration": "min_max", "equalize": False, "correct_bias": False, "tune_rounding": False}


class Net(nn.Module):
    """A fused BN, a lone BN, a residual add and a ReLU module that is used twice."""

    def __init__(self):
        super().__init__()
        self.lone = nn.BatchNorm2d(3)
        self.stem, self.norm = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.inner = nn.Conv2d(8, 8, 3, padding=1)
        self.act = nn.ReLU(inplace=True)
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        x = self.act(self.norm(self.stem(self.lone(x))))
        y = self.inner(x)
        y += x
        return self.head(F.adaptive_avg_pool2d(self.act(y), 1).flatten(1))


class Wired(nn.Module):
    """A model from its parts and a function of (self, *inputs)."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Rotary(nn.Module):
    """Builds its table at the first call, on that call's device, as rotary embeddings do."""

    def __init__(self):
        super().__init__()
        self.table, self.mix = None, nn.Linear(8, 8)

    def forward(self, x):
        if self.table is None:
            angles = torch.arange(8, device=x.device).type_as(x)[:, None] @ torch.ones(1, 4, device=x.device) * 0.1
            self.table = torch.cat((angles, angles), 1).cos() * 3
        return self.mix(self.mix(x) * self.mix(x) * self.table)


class Lit(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()
        self.example_input_array = images(1)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)


def uneven(activation=nn.ReLU):
    """Its channels differ in size a hundredfold, as those of trained depthwise networks do."""
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 1), activation(), nn.Conv2d(16, 16, 3, groups=16), activation(), nn.Conv2d(16, 16, 1)),
        *(activation(), nn.Flatten(), nn.Linear(16 * 36, 10)),
    )
    with torch.no_grad():
        gains = torch.logspace(-1, 1, 16)
        model[0].weight *= gains.view(-1, 1, 1, 1)
        model[0].bias *= gains
        model[2].weight /= gains.view(-1, 1, 1, 1)
    return model


def wide():
    """Without tuned rounding, its wide layers leave training something to gain."""
    layers = nn.Linear(48, 900), nn.ReLU(), nn.Linear(900, 64), nn.ReLU(), nn.Linear(64, 10)
    return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Upsample(4, mode="bilinear"), nn.Flatten(), *layers)


def images(count=8, seed=0):
    return torch.randn(count, 3, 8, 8, generator=torch.Generator().manual_seed(seed))


def loader(count=32, scale=1.0, batch_size=8, **options):
    x = images(count, seed=1)
    return DataLoader(TensorDataset(x * scale, (x.mean((1, 2, 3)) > 0).long()), batch_size, **options)


def trainer(*callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saves = any(isinstance(callback, L.pytorch.callbacks.Checkpoint) for callback in callbacks)
    defaults = {"accelerator": "cpu", "max_epochs": 2, "enable_checkpointing": saves, **quiet}
    return L.Trainer(callbacks=list(callbacks), **{**defaults, **options})


def calibrated(model, *inputs, mapping=None, **options):
    qat.prepare(model, mapping, inputs, **options)
    return qat.calibrate(model, [inputs]).eval()


def step(model, x, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.01)
    loss = model(x).float().square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def ranges(model):
    """Each activation's (low, high), by name."""
    simulation = simulation_of(model)
    low, high, _ = simulation.ranges.bounds(slice(None))
    return {q.name: (float(low[i]), float(high[i])) for i, q in enumerate(simulation.plan.quantizers)}


def sites(model):
    return {site.name: site for site in simulation_of(model).plan.sites}


def snapshot(model):
    return {key: value.clone() for key, value in model.state_dict().items()}


def same_state(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def relative_error(got, expected):
    return float(((got - expected).norm() / expected.norm()).detach())


def exported(model, *inputs, tolerance=0.02):
    """Exports, and checks the file against the simulation without relying on the export's own check."""
    report = qat.export(model, "model.onnx", inputs)
    onnx.checker.check_model("model.onnx", full_check=True)
    run = qat.load("model.onnx")
    with torch.no_grad():
        assert relative_error(run(*inputs), model.eval()(*inputs)) <= tolerance
    return report, run


def int8_share(path="model.onnx"):
    """The share of the file's matrix and kernel weights that are stored in 8 bits."""
    tensors = [t for t in onnx.load(path).graph.initializer if sum(n > 1 for n in t.dims) > 1]
    sizes = [(t.data_type in (t.INT8, t.UINT8), torch.Size(t.dims).numel()) for t in tensors]
    return sum(n for small, n in sizes if small) / sum(n for _, n in sizes)
