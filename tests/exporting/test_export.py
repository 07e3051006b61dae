import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy
import onnx
import onnxruntime
import pytest
import torch
import torch.ao.quantization as ao
import torchvision
from nets import Net, Wired, calibrated, exported, images, int8_share, relative_error
from torch import nn

import qat
from qat.exporting.check import latency
from qat.exporting.onnx import saturation
from qat.exporting.onnx.openvino import OpenVinoModel


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "convs", "adds", "target"), [("resnet18", 20, 8, "vnni"), ("mobilenet_v2", 52, 10, "x86")]
)
def test_torchvision_models_run_wholly_in_int8(name, convs, adds, target):
    model, x = torchvision.models.get_model(name), torch.randn(4, 3, 32, 32)
    report, _ = exported(calibrated(model, x, target=target), x, tolerance=0.05)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "optimized.onnx"
    onnxruntime.InferenceSession("model.onnx", options)
    ops = [node.op_type for node in onnx.load("optimized.onnx").graph.node]
    assert [ops.count(op) for op in ("QLinearConv", "QLinearAdd", "QGemm")] == [convs, adds, 1]
    assert report.ops["float"] == {}
    assert 4 * sum(p.numel() for p in model.parameters()) >= 3.5 * os.path.getsize("model.onnx")


def test_the_file_is_standard_onnx_and_names_no_path():
    exported(calibrated(Net(), images()), images())
    file = onnx.load("model.onnx")
    assert {node.domain for node in file.graph.node} == {entry.domain for entry in file.opset_import} == {""}
    assert int8_share() == 1
    assert b".py" not in Path("model.onnx").read_bytes()
    assert os.listdir() == ["model.onnx"]


def test_an_export_from_one_sample_runs_at_other_sizes():
    model = calibrated(Net(), images())
    report, run = exported(model, images(1))
    assert report.inputs["x"] == ["batch", 3, "x_2", "x_3"]
    for x in (images(1), images(3), images(64), torch.randn(2, 3, 11, 5)):
        assert relative_error(run(x), model(x)) < 0.02


@pytest.mark.parametrize("batch_first", [True, False])
def test_sequence_length_stays_free(batch_first):
    model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=batch_first)
    calibrated(model, torch.randn(6, 6, 16))
    _, run = exported(model, torch.randn(1, 5, 16) if batch_first else torch.randn(5, 1, 16))
    for shape in ((1, 1), (3, 9), (64, 2)):
        x = torch.randn(*shape, 16)
        assert relative_error(run(x), model(x)) < 0.02


class UsesLen(nn.Linear):
    def forward(self, x):
        return super().forward(x.view(len(x), -1))


def test_len_of_the_batch_does_not_fix_it():
    _, run = exported(calibrated(UsesLen(192, 3), images()), images())
    assert run(images(5)).shape == (5, 3)


def test_a_size_that_the_code_branches_on_is_fixed_and_not_silently_wrong():
    model = Wired(lambda m, x: m.conv(x) if x.shape[-1] % 2 == 0 else -m.conv(x), conv=nn.Conv2d(3, 3, 1))
    _, run = exported(calibrated(model, images()), images())
    with pytest.raises(qat.QatError, match="which takes"):
        run(torch.randn(2, 3, 8, 7))


def test_rounding_noise_on_a_single_output_does_not_fix_the_length():
    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 3)
    model = Wired(
        lambda m, ids: m.out(m.layers(m.embed(ids))[:, 0]),
        embed=nn.Embedding(99, 32),
        layers=layers,
        out=nn.Linear(32, 1),
    )
    ids = torch.randint(99, (1, 40))
    report = qat.export(calibrated(model, ids, mapping=qat.QConfig.dynamic()), "model.onnx", ids)
    assert all(isinstance(size, str) for (shape,) in [report.inputs.values()] for size in shape)


def test_a_model_that_cannot_be_exported_gets_a_short_error():
    model = calibrated(Wired(lambda m, x: m.fc(x) if x.sum() > 0 else -m.fc(x), fc=nn.Linear(8, 2)), images())
    with pytest.raises(qat.QatError, match="cannot be exported") as error:
        qat.export(model, "model.onnx", images())
    assert len(str(error.value)) < 600


def saturating(mapping=None, target="x86"):
    layer, x = nn.Linear(256, 4, bias=False), torch.ones(2, 256)
    nn.init.ones_(layer.weight)
    exported(calibrated(layer, x, mapping=mapping, target=target), x)
    return float(layer(x)[0, 0].detach())


FULL_RANGE = ao.QConfigMapping().set_global(ao.get_default_qat_qconfig("qnnpack"))


@pytest.mark.parametrize("mapping", [None, FULL_RANGE, qat.QConfig.dynamic()])
def test_default_target_weights_cannot_saturate_an_avx2_kernel(mapping):
    saturating(mapping)
    (weight,) = (onnx.numpy_helper.to_array(t) for t in onnx.load("model.onnx").graph.initializer if len(t.dims) == 2)
    assert weight.dtype == numpy.uint8 or 2 * 255 * int(abs(weight).max()) <= 32767


@pytest.mark.skipif(not shutil.which("qemu-x86_64") or os.uname().machine != "x86_64", reason="needs qemu-user")
def test_an_avx2_only_cpu_gives_the_same_result():
    expected = []
    for index, options in enumerate([{}, {"mapping": FULL_RANGE}, {"target": "vnni"}]):
        expected.append(saturating(**options))
        os.rename("model.onnx", f"{index}.onnx")
    code = (
        "import numpy, onnxruntime as o; x = {'input': numpy.ones((2, 256), 'f')};"
        "print([float(o.InferenceSession(f'{i}.onnx').run(None, x)[0][0, 0]) for i in range(3)])"
    )
    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", code]
    got = json.loads(subprocess.run(command, capture_output=True, check=True, timeout=200).stdout)
    assert got[:2] == pytest.approx(expected[:2])
    assert got[2] < 0.6 * expected[2]  # The emulated CPU does saturate, so the check above means something.


class EveryScheme(nn.Module):
    """Equal widths make the file share zero points, and a layer that runs twice shares its weight."""

    def __init__(self):
        super().__init__()
        self.words, self.conv = nn.Embedding(20, 16), nn.Conv1d(16, 16, 1)
        self.lstm, self.gru = nn.LSTM(16, 16, batch_first=True), nn.GRU(16, 16, batch_first=True)
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(5))

    def forward(self, ids):
        x = self.gru(self.lstm(self.conv(self.conv(self.words(ids).mT)).mT)[0])[0]
        for layer in (*self.layers, *self.layers[:2]):
            x = x + layer(x)
        return x


def every_scheme(target):
    schemes = {"gru": qat.QConfig.static(), "layers.1": qat.QConfig.dynamic(), "layers.2": qat.QConfig.weight_only()}
    schemes |= {"layers.3": qat.QConfig.float16(), "layers.4": qat.QConfig.static(weight_bits=4, group_size=4)}
    mapping = qat.QConfigMapping()
    for name, qconfig in schemes.items():
        mapping.set_module_name(name, qconfig)
    return calibrated(EveryScheme(), torch.randint(20, (32, 6)), mapping=mapping, target=target)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "runtime", "target"),
    [
        *(("model.onnx", "onnxruntime", target) for target in ("x86", "arm")),
        *(("model.onnx", "openvino", "x86"), ("model.pt2", "torch", "arm"), ("model.pt2", "inductor", "x86")),
    ],
)
def test_every_scheme_runs_in_every_runtime(file, runtime, target):
    model = every_scheme(target)
    # A check in Inductor would compile this model three more times. Smaller ones have that check.
    qat.export(model, file, torch.randint(20, (3, 5)), runtimes=runtime.replace("inductor", "torch"))
    ids, run = torch.randint(20, (4, 7)), qat.load(file, runtime)
    assert relative_error(run(ids), model(ids)) < 0.02
    assert run.kernels([ids])["int8"] or runtime == "torch"


def test_full_range_weights_are_exact_on_a_cpu_that_would_saturate(monkeypatch):
    monkeypatch.setattr(saturation, "cpu_saturates", lambda: True)
    model, ids = every_scheme("vnni"), torch.randint(20, (4, 7))
    qat.export(model, "model.onnx", ids, runtimes="onnxruntime")
    assert relative_error(qat.load("model.onnx")(ids), model(ids)) < 0.02


def test_no_value_is_dequantized_twice_or_for_its_shape_alone():
    gated = nn.Sequential(nn.Conv2d(3, 8, 1), nn.SiLU(), nn.Conv2d(8, 8, 1), nn.Flatten(), nn.Linear(512, 2))
    assert exported(calibrated(gated, images()), images())[0].ops["conversions"]["DequantizeLinear"] == 1
    tokens = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8))
    assert "DequantizeLinear" not in exported(calibrated(tokens, images()), images())[0].ops["conversions"]


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
def test_a_linear_layer_stays_int8_in_front_of_a_float_activation(activation):
    model, x = nn.Sequential(nn.Linear(20, 8), activation(), nn.Linear(8, 2)), torch.randn(9, 20)
    report, _ = exported(calibrated(model, x, mapping=qat.QConfigMapping().set_module_name("2", None)), x)
    assert report.ops["int8"] == {"QGemm": 1}
    assert report.inputs == {"input": ["batch", 20]}


@pytest.mark.slow
def test_a_state_of_another_batch_size_is_an_error():
    x, state = torch.randn(2, 6, 5), torch.zeros(1, 2, 8)
    model = calibrated(nn.GRU(5, 8, batch_first=True), x, state, mapping=qat.QConfig.static())
    for path, runtime in (("model.onnx", "onnxruntime"), ("model.pt2", "torch")):
        qat.export(model, path, (x, state), runtimes=runtime)
        with pytest.raises(qat.QatError, match="failed on this input"):
            qat.load(path, runtime)(x[:1], state)


def test_a_slower_int8_model_is_reported_with_its_cause(monkeypatch):
    monkeypatch.setattr(latency, "median_ms", lambda runs: {"float": 1.0, "int8": 2.0})
    model = nn.Sequential(nn.Conv2d(3, 16, 1), *(nn.Conv2d(16, 16, 1) for _ in range(4)))
    (note,) = qat.export(calibrated(model, images()), "model.onnx", images()).notes
    assert "slower than float" in note
    assert "5 of 5 layers have under 32 channels" in note


def test_a_float_lstm_shows_in_the_report(monkeypatch):
    monkeypatch.setattr(latency, "median_ms", lambda runs: {"float": 1.0, "int8": 2.0})
    model = Wired(lambda m, x: m.fc(m.lstm(x)[0]), lstm=nn.LSTM(8, 50, batch_first=True), fc=nn.Linear(50, 40))
    x, mapping = torch.randn(2, 5, 8), qat.QConfigMapping().set_module_name("lstm", None)
    report, _ = exported(calibrated(model, x, mapping=mapping), x)
    assert "LSTM" in report.ops["float"]
    assert "LSTM" in report.notes[0]
    assert "a small recurrent layer" in exported(calibrated(model, x), x)[0].notes[0]


def test_the_int8_metric_comes_from_the_file():
    model, x = calibrated(Net(), images()), images(32, seed=3)
    report = qat.export(model, "model.onnx", images(), evaluate=lambda m: {"total": m(x).sum()})
    assert report.metrics["int8"]["total"] == float(qat.load("model.onnx")(x).sum())
    assert report.metrics["simulated"]["total"] == pytest.approx(float(model(x).sum().detach()))
    assert report.metrics["float"]["total"] == pytest.approx(
        float(qat.set_phase(model, fake_quant=False)(x).sum().detach())
    )


def test_a_failed_check_or_a_full_disk_keeps_the_earlier_file(monkeypatch):
    model = calibrated(Net(), images())
    qat.export(model, "model.onnx", images())
    good, scores = Path("model.onnx").read_bytes(), iter([0.9, 0.9, 0.2])
    calibrated(model, images() * 2)

    def evaluate(variant):
        variant(images(100))
        return {"accuracy": next(scores)}

    with pytest.raises(qat.QatError, match=r"accuracy is 0\.2 in int8"):
        qat.export(model, "model.onnx", images(), evaluate=evaluate, monitor="accuracy")

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(qat.QatError, match="No space left"):
        qat.export(model, "model.onnx", images())
    assert Path("model.onnx").read_bytes() == good
    assert os.listdir() == ["model.onnx"]


def test_a_file_that_computes_something_else_fails_the_check():
    model = Wired(lambda m, x: m.fc(x) * (2 if torch.compiler.is_exporting() else 1), fc=nn.Linear(8, 4))
    with pytest.raises(qat.QatError, match="differ from the simulation"):
        qat.export(calibrated(model, images()), "model.onnx", images())


def test_openvino_runs_the_same_file_without_its_telemetry():
    model = calibrated(Net(), images())
    qat.export(model, "model.onnx", images())
    assert relative_error(qat.load("model.onnx", runtime="openvino")(images(3)), model(images(3))) < 0.02
    assert sys.modules["openvino_telemetry"] is None


@pytest.mark.slow
@pytest.mark.every_runtime
def test_each_runtime_is_checked_and_only_one_that_passes_is_named_fastest(monkeypatch):
    model, x, times = calibrated(Net(), images()), images(32, 3), iter([2.0, 1.0, 2.0, 1.0, 1.0])
    monkeypatch.setattr(latency, "median_ms", lambda runs: {"float": 4.0, "int8": next(times)})
    report = qat.export(model, "model.onnx", images(), evaluate=lambda m: {"total": m(x).sum()})
    assert report.runtimes["openvino"]["metrics"]["total"] == float(qat.load("model.onnx", "openvino")(x).sum())
    assert report.runtimes["openvino"]["ops"]["int8"]["Convolution"] == 2
    assert report.fastest_runtime == "openvino"

    run = OpenVinoModel.run
    monkeypatch.setattr(OpenVinoModel, "run", lambda self, tensors: [2 * y for y in run(self, tensors)])
    report = qat.export(model, "model.onnx", images())
    assert (report.passed, report.fastest_runtime) == (True, "onnxruntime")
    assert "Do not run this file in openvino" in report.notes[0]
    with pytest.raises(qat.QatError, match="differ from the simulation"):
        qat.export(model, "model.onnx", images(), runtimes="openvino")


def test_bad_files_and_names():
    model = calibrated(nn.Linear(8, 2), images())
    with pytest.raises(qat.QatError, match=r"\.onnx"):
        qat.export(model, "model.mlmodel", images())
    qat.export(model, "model.onnx", images())
    file = onnx.load("model.onnx")
    file.metadata_props[0].value = json.dumps({"format_version": 99})
    onnx.save(file, "newer.onnx")
    Path("cut.onnx").write_bytes(Path("model.onnx").read_bytes()[:99])
    for name, message in (("newer", "Upgrade"), ("cut", "cannot load"), ("absent", "no file")):
        with pytest.raises(qat.QatError, match=message):
            qat.load(f"{name}.onnx")


@pytest.mark.slow
def test_a_signal_is_safe_after_openvino_models_are_freed_in_any_order():
    x = torch.randn(4, 8)
    exported(calibrated(nn.Linear(8, 8), x), x)
    program = (
        "import gc, signal, qat; first, second = (qat.load('model.onnx', 'openvino') for _ in 'ab'); "
        "del first; gc.collect(); del second; gc.collect(); "
        "signal.signal(signal.SIGUSR1, lambda *_: print('handled')); signal.raise_signal(signal.SIGUSR1)"
    )
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (0, "handled\n")
