"""Writes the files of tests/stored/version_N into the current folder. Run it with that version's release, and N.

The tests import its models and images. The files were written once, and are never written again.
"""

import shutil
import sys
from pathlib import Path

import lightning as L
import numpy
import torch
import yaml
from PIL import Image
from torch import nn

import qat
from qat.cli.main import main
from qat.config.qconfig import Weights


class Tagger(nn.Module):
    """An embedding, attention and a recurrent layer: the parts that the recipes' CNN lacks."""

    def __init__(self):
        super().__init__()
        self.words, self.mix = nn.Embedding(20, 8), nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
        self.rnn, self.head = nn.LSTM(8, 8, batch_first=True), nn.Linear(8, 3)

    def forward(self, ids):
        return self.head(self.rnn(self.mix(self.words(ids)))[0])


class Regressor(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))
        self.example_input_array = torch.ones(1, 6)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return (self(batch) - batch[:, :2]).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def regressor_callbacks():
    training = qat.QuantizationAwareTraining(qat.QConfig.static(weight_bits=4), quantize_at=1, distill=True)
    return [training, qat.Resumable(3), qat.Int8Export("regressor")]


def regressor_data():
    return torch.utils.data.DataLoader(torch.linspace(-9, 9, 32 * 6).view(32, 6).sin(), 8, shuffle=True)


def write_images(root="images"):
    for index in range(24):
        name = ("dark", "light")[index % 2]
        pixels = (numpy.arange(300) * (index + 7) % 90 + 150 * (index % 2)).astype(numpy.uint8)
        Path(root, name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.reshape(10, 10, 3)).save(Path(root, name, f"{index}.png"))


def without_paths(value):
    """Runs record their own folder."""
    if isinstance(value, str):
        return value.replace(str(Path.cwd()), "/elsewhere")
    if type(value) is dict:
        return {without_paths(key): without_paths(item) for key, item in value.items()}
    return [without_paths(item) for item in value] if type(value) is list else value


def write_all():
    torch.manual_seed(0)
    ids, expected = torch.randint(20, (4, 5)), {}
    tagger = qat.calibrate(qat.prepare(Tagger(), None, ids), [ids]).eval()
    torch.save(tagger.state_dict(), "tagger.pt")
    qat.export(tagger, "tagger.onnx", ids)
    qat.export(tagger, "tagger.pt2", ids, runtimes="torch")
    expected["tagger"] = ids, tagger(ids).detach()

    fitting = L.Trainer(max_epochs=3, callbacks=regressor_callbacks(), logger=False, enable_checkpointing=False)
    fitting.fit(regressor := Regressor(), regressor_data())
    fitting.save_checkpoint("regressor.ckpt")
    expected["regressor"] = (x := regressor_data().dataset[:4].clone()), regressor.eval()(x).detach()
    Path("regressor/model.onnx").rename("regressor.onnx")

    write_images()
    run = ["recipe=image_folder", "model=small_resnet", "model.width=4", "model.depth=1", "data.root=images"]
    run += ["data.image_size=8", "data.batch_size=4", "data.num_workers=0", "optimizer.lr=0.02", "logger=csv"]
    main(["train", *run, "trainer.max_epochs=4", "logger.name=\\${text}", "run_dir=run"])
    expected["run"] = (x := torch.randn(4, 3, 8, 8)), qat.load("run/export/model.onnx")(x)
    torch.save(expected, "expected.pt")

    for path in Path().glob("**/*.ckpt"):
        torch.save(without_paths(torch.load(path)), path)
    config = Path("run/config.yaml")
    config.write_text(yaml.safe_dump(without_paths(yaml.safe_load(config.read_text())), sort_keys=False))
    for folder in ("images", "regressor", "run/logs"):
        shutil.rmtree(folder)
    for path in (*Path().glob("run/.*lock"), Path("run/export/report.html")):
        path.unlink()


class Mixer(nn.Module):
    """Version 2 left its einsum, its filter's output and its scale and shift as later plans do not."""

    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv1d(3, 4, 1), nn.Linear(4, 2)
        self.mix, self.gain = nn.Parameter(torch.randn(4, 4)), nn.Parameter(torch.randn(4, 1))
        self.register_buffer("blur", torch.ones(4, 1, 2) / 2)

    def forward(self, x):
        x = nn.functional.conv1d((self.conv(x) * self.gain).relu(), self.blur, groups=4)
        return self.head(torch.einsum("bct,cd->btd", x, self.mix))


def write_version_2():
    """Only checkpoints changed in it."""
    torch.manual_seed(0)
    x = torch.randn(16, 3, 5)
    mixer = qat.calibrate(qat.prepare(Mixer(), qat.QConfig.static(weight_bits=4), x), [x]).eval()
    torch.save({"state": mixer.state_dict(), "x": x, "y": mixer(x).detach()}, "mixer.pt")


def write_version_3():
    """Its exports have format version 2."""
    torch.manual_seed(0)
    ids = torch.randint(20, (4, 5))
    tagger = qat.calibrate(qat.prepare(Tagger(), None, ids), [ids]).eval()
    torch.save({"state": tagger.state_dict(), "x": ids, "y": tagger(ids).detach()}, "tagger.pt")
    qat.export(tagger, "tagger.onnx", ids)
    x = torch.randn(16, 3, 5)
    for runtime, suffix in (("litert", "tflite"), ("executorch", "pte")):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Conv1d(3, 4, 1), nn.ReLU(), nn.Flatten(), nn.Linear(20, 2))
        qat.export(qat.calibrate(qat.prepare(net, None, x, runtime=runtime), [x]), f"net.{suffix}", x)
    torch.save((x, net.eval()(x).detach()), "net.pt")


def nudged_net():
    """Its first layer has nudges, and its last is too wide for them in version 4."""
    return nn.Sequential(nn.Conv2d(3, 33, 3), nn.BatchNorm2d(33), nn.ReLU(), nn.Flatten(), nn.Linear(528, 2))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 16), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(20, 8), nn.Linear(8, 20)
        self.head.weight = self.words.weight

    def forward(self, ids):
        return self.head(self.words(ids).cumsum(1))


LOPSIDED = qat.QConfig("static", weights=Weights("learned", bits=4, limits=(-8, 7), group_size=16))


def write_version_4():
    """Only checkpoints changed in it."""
    x, stored = torch.randn(64, 3, 6, 6).cumsum(2), {}
    for name, settings in {"rows": {}, "groups": {"group_size": 32}}.items():
        torch.manual_seed(0)
        net = qat.prepare(nudged_net(), qat.QConfig.static(weight_bits=4, **settings), x)
        stored[name] = qat.calibrate(net, [x]).state_dict(), x[:8].clone(), net.eval()(x[:8]).detach()
    torch.save(stored, "nudged.pt")
    x = torch.randn(8, 16, 8)
    gated = qat.calibrate(qat.prepare(Gated(), None, x), [x]).eval()
    torch.save((gated.state_dict(), x, gated(x).detach()), "gated.pt")
    ids = torch.randint(20, (16, 8))
    tied = qat.calibrate(qat.prepare(Tied(), qat.QConfig.weight_only(weight_bits=4), ids), [ids]).eval()
    torch.save((tied.state_dict(), ids, tied(ids).detach()), "tied.pt")
    x = torch.randn(8, 64)
    layer = qat.calibrate(qat.prepare(torch.nn.Linear(64, 8), LOPSIDED, x), [x]).eval()
    torch.save((layer.state_dict(), x, layer(x).detach()), "lopsided.pt")


if __name__ == "__main__":
    {"1": write_all, "2": write_version_2, "3": write_version_3, "4": write_version_4}[sys.argv[1]]()
