"""The `.pt2` format: in plain torch, on Inductor's int8 kernels, and when the file is not ours."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import transformers
from nets import Lit, Net, Wired, calibrated, images, loader, relative_error, trainer, uneven
from torch import nn

import qat

pytestmark = pytest.mark.slow


def in_plain_torch(model, *inputs):
    report = qat.export(model, "model.pt2", inputs, runtimes="torch")
    return report, qat.load("model.pt2", "torch")


def test_torch_alone_loads_it_and_it_holds_int8_weights_but_no_data_or_paths():
    model, x = calibrated(uneven(), images(32)), images(5, 3)
    in_plain_torch(model, images(1))
    torch.save(x, "x.pt")
    program = (
        "import sys, torch; sys.modules['qat'] = sys.modules['torchao'] = None; "
        "torch.save(torch.export.load('model.pt2').module()(torch.load('x.pt')), 'y.pt')"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    assert relative_error(torch.load("y.pt"), model(x)) < 0.01
    loaded = torch.export.load("model.pt2")
    weights = [t for t in (*loaded.state_dict.values(), *loaded.constants.values()) if t.numel() > len(t)]
    assert [t.dtype for t in weights] == [torch.int8] * 4
    assert loaded.example_inputs is None
    assert str(Path(qat.__file__).parent).encode() not in Path("model.pt2").read_bytes()
    with pytest.raises(qat.QatError, match="has the shape"):
        qat.load("model.pt2", "torch")(torch.ones(1, 4, 8, 8))


def test_inductor_runs_static_and_dynamic_layers_on_int8_kernels():
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(1152, 64), nn.Linear(64, 64))
    calibrated(model, images(32), mapping=qat.QConfigMapping().set_module_name("4", qat.QConfig.dynamic()))
    in_plain_torch(model, images())
    run = qat.load("model.pt2")
    for x in (images(4), images(7, 1)):
        assert relative_error(run(x), model(x)) < 0.01
        ops = run.kernels([x])
        assert (sum(ops["int8"].values()), ops["float"]) == (3, {})


def test_a_transformer_keeps_its_keywords_its_tie_and_its_length():
    config = transformers.BertConfig(vocab_size=500, hidden_size=48, num_hidden_layers=1, intermediate_size=64)
    model, ids = transformers.BertForMaskedLM(config).eval(), torch.randint(500, (3, 9))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    qat.calibrate(qat.prepare(model, None, inputs), [inputs])
    qat.export(model, "model.pt2", inputs, runtimes="torch")
    longer = {name: torch.cat((value, value), 1)[:2] for name, value in inputs.items()}
    program, expected = torch.export.load("model.pt2"), model(**longer).logits
    assert relative_error(program.module()(**longer)["logits"], expected) < 0.02
    assert relative_error(qat.load("model.pt2", "torch")(**longer).logits, expected) < 0.02
    assert sum(t.shape == (500, 48) for t in program.state_dict.values()) == 1


@pytest.mark.parametrize(
    "qconfig",
    [qat.QConfig.float16(), qat.QConfig.static(weight_bits=4, group_size=2, activation_bits=12)],
    ids=["fp16", "groups"],
)
def test_other_schemes_and_transposed_convolutions(qconfig):
    model = nn.Sequential(nn.ConvTranspose2d(3, 6, 2), nn.ConvTranspose2d(6, 3, 2, groups=3), Net())
    _, run = in_plain_torch(calibrated(model, images(), mapping=qconfig), images())
    assert relative_error(run(images(3)), model(images(3))) < 0.005


@pytest.mark.parametrize(("kind", "scheme"), [(nn.LSTM, "dynamic"), (nn.GRU, "static")])
def test_recurrent_layers_keep_their_length_free(kind, scheme):
    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return self.rnn(packed)[1][0]

    model, inputs = Wired(forward, rnn=kind(6, 8, bidirectional=True)), (torch.randn(3, 5, 6), torch.tensor([2, 5, 3]))
    _, run = in_plain_torch(calibrated(model, *inputs, mapping=getattr(qat.QConfig, scheme)()), *inputs)
    longer = torch.randn(2, 9, 6), torch.tensor([4, 9])
    assert relative_error(run(*longer), model(*longer)) < 0.02


def test_infinite_masks_odd_keys_and_inputs_that_are_changed_in_place():
    def forward(self, x):
        x -= 0.5
        return {"class-logits": self.fc(x).masked_fill(x[..., :4] > 1, -torch.inf)}

    model, x = calibrated(Wired(forward, fc=nn.Linear(8, 4)), images()), images()
    torch.testing.assert_close(in_plain_torch(model, x)[1](x), model(images()))
    assert torch.equal(x, images())


def test_the_callback_writes_and_checks_it():
    export = qat.Int8Export("export", "pt2", runtimes="torch")
    trainer(qat.QuantizationAwareTraining(), export).fit(Lit(), loader(), loader())
    metrics = json.loads(Path("export/report.json").read_text())["metrics"]
    assert metrics["int8"]["val_loss"] == pytest.approx(metrics["simulated"]["val_loss"], rel=1e-3)
    assert qat.load("export/model.pt2", "torch")(images(3)).shape == (3, 4)


def test_a_file_that_could_run_code_is_refused():
    in_plain_torch(calibrated(nn.Linear(4, 4), torch.randn(3, 4)), torch.randn(3, 4))
    with zipfile.ZipFile("model.pt2") as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    changes = [
        ("weights_config.json", b'"use_pickle": false', b'"use_pickle": true'),
        ("sample_inputs/model.pt", b"", b"a pickle"),
        ("model.json", b"Symbol(", b"open("),
        ("model.json", b'"guards_code": []', b'"guards_code": ["print(1)"]'),
        ("model.json", b"torch.ops.aten.round.default", b"torch.hub.load"),
        ("model.json", b'"round_1"', b'"a = print(1); b"'),
    ]
    for entry, old, new in changes:
        with zipfile.ZipFile("other.pt2", "w") as other:
            for name, content in entries.items():
                other.writestr(name, content.replace(old, new) if name.endswith(entry) else content)
        with pytest.raises(qat.QatError, match="could run code"):
            qat.load("other.pt2", "torch")
    Path("other.pt2").write_bytes(Path("model.pt2").read_bytes()[:500])
    with pytest.raises(qat.QatError, match="damaged"):
        qat.load("other.pt2", "torch")
