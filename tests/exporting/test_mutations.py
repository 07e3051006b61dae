"""The check fails every damaged file, and names the layer."""

import os
import subprocess
import sys
from pathlib import Path

import numpy
import onnx
import pytest
import torch
from nets import Wired, calibrated, relative_error, uneven
from onnx import numpy_helper
from torch import nn

import qat
from qat.engine.copies import cpu_replica
from qat.engine.simulation.simulation import simulation_of
from qat.exporting.onnx.openvino import OpenVinoModel
from qat.exporting.onnx.writer import OnnxWriter
from qat.exporting.open_file import OpenFile
from qat.exporting.pt2.lowering import Int8Lowering
from qat.exporting.steps import Steps


def cnn():
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.SiLU()

    model = nn.Sequential(
        *block(3, 8), *block(8, 12), *block(12, 16), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)
    )
    model[1].weight.data = torch.logspace(-1, 0.5, 8)
    for norm in model[1:8:3]:
        norm.bias.data = norm.weight.data * torch.randn_like(norm.bias)
    x = torch.randn(16, 3, 8, 8) + torch.randn(16, 3, 1, 1)
    torch.optim.swa_utils.update_bn([x], model)
    return model, x, {"0:conv2d": (8, 3, 3, 3), "3:conv2d": (12, 8, 3, 3), "11:linear": (10, 16)}


def transformer():
    layer = nn.TransformerEncoderLayer(16, 2, 40, batch_first=True, activation="gelu")
    model = nn.Sequential(nn.Linear(6, 16), layer, nn.Linear(16, 5))
    return model, torch.randn(16, 9, 6), {"0:linear": (16, 6), "1.linear1:linear": (40, 16), "2:linear": (5, 16)}


def lstm():
    parts = {"lstm": nn.LSTM(6, 10, 2, batch_first=True, bidirectional=True), "head": nn.Linear(20, 5)}
    layers = {"lstm:lstm l0": (40, 6), "lstm:lstm l": (40, 10), "head:linear": (5, 20)}
    return Wired(lambda m, x: m.head(m.lstm(x)[0]), **parts), torch.randn(16, 9, 6), layers


#: Each builds (the model, its input, the weight's shape of its first, a middle and its last layer).
MODELS = {
    "cnn": (cnn, None),
    "cnn, 4 bits": (cnn, qat.QConfig.static(weight_bits=4)),
    "cnn, 4-bit activations": (cnn, qat.QConfig.static(weight_bits=4, activation_bits=4)),
    "transformer": (transformer, None),
    "transformer, 4 bits": (transformer, qat.QConfig.static(weight_bits=4)),
    "transformer, dynamic": (transformer, qat.QConfig.dynamic()),
    "transformer, weights only": (transformer, qat.QConfig.weight_only()),
    "lstm": (lstm, None),
    "lstm, static": (lstm, qat.QConfig.static()),
}


class Layer:
    """One layer's parts in an ONNX file. They are found by following the graph, not by what the export says."""

    def __init__(self, file, shape):
        self.file, self.nodes = file, list(nodes_in(file.graph))
        self.tensors = {tensor.name: tensor for tensor in file.graph.initializer}
        self.weight = next(t for t in file.graph.initializer if tuple(t.dims) == shape)
        self.rows = shape[0]

    def after(self, name, most=6):
        """The nodes that follow a value, the nearest first."""
        readers = [node for node in self.nodes if name in node.input]
        return readers + [later for node in readers if most for later in self.after(node.output[0], most - 1)]

    def before(self, name, most=5):
        node = next((node for node in self.nodes if name in node.output), None)
        return [node, *(self.before(node.input[0], most - 1) if most and node.input else ())] if node else []

    def change(self, node, slot, function):
        """Gives the node a changed copy of a constant, since others may share that."""
        array = numpy_helper.to_array(self.tensors[node.input[slot]])
        node.input[slot] = f"damaged_{len(self.file.graph.initializer)}"
        self.file.graph.initializer.append(
            numpy_helper.from_array(function(array).astype(array.dtype), node.input[slot])
        )

    def constants(self, nodes, wanted):
        return [
            (n, i)
            for n in nodes
            for i, name in enumerate(n.input)
            if name in self.tensors and wanted(self.tensors[name])
        ]

    @property
    def product(self):
        kinds = ("Conv", "Gemm", "MatMul", "MatMulInteger")
        return next(node for node in self.after(self.weight.name) if node.op_type in kinds)

    def scales(self):
        following = [node for node in self.after(self.weight.name) if node.op_type in ("DequantizeLinear", "Mul")]
        nodes = [each for node in following for each in (node, *self.before(node.input[1], 0))]
        return self.constants(nodes, lambda t: t.data_type == t.FLOAT and numpy.prod(t.dims) == self.rows)[0]

    def bias(self):
        if len(self.product.input) == 3:
            return (self.before(self.product.input[2], 0) or [self.product])[0], 2 * (
                self.product.input[2] in self.tensors
            )
        adds = [node for node in self.after(self.product.output[0]) if node.op_type == "Add"]
        return self.constants(adds, lambda t: list(t.dims) == [self.rows])[0]

    def input_quantizers(self):
        """The nodes that round its input, the nearest first."""
        kinds = ("QuantizeLinear", "DequantizeLinear", "Clip", "Reshape")
        chain = self.before(self.product.input[0], 9)
        return chain[: next((i for i, node in enumerate(chain) if node.op_type not in kinds), None)]


def nodes_in(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_in(attribute.g)


def weight_scales(layer):
    layer.change(*layer.scales(), lambda scales: scales * 1.02)


def one_channels_scale(layer):
    layer.change(*layer.scales(), lambda scales: scales * (1 + (numpy.arange(scales.size) == 1).reshape(scales.shape)))


def swapped_rows(layer):
    rows = numpy_helper.to_array(layer.weight)
    layer.weight.CopyFrom(numpy_helper.from_array(rows[[1, 0, *range(2, len(rows))]], layer.weight.name))


def one_weight(layer):
    values = numpy_helper.to_array(layer.weight)
    changed = values.astype(numpy.int8).reshape(-1)
    changed[numpy.abs(changed).argmax()] ^= -1  # Not its negative, which for -8 in four bits is -8 again.
    layer.weight.CopyFrom(
        numpy_helper.from_array(changed.reshape(values.shape).astype(values.dtype), layer.weight.name)
    )


def lost_bias(layer):
    layer.change(*layer.bias(), numpy.zeros_like)


def bias_a_tenth_off(layer):
    layer.change(*layer.bias(), lambda bias: bias * 1.1)


def grid_of_input(layer, slot, function, kinds):
    found = [node for node in layer.input_quantizers() if node.op_type in kinds]
    if not found:
        return NotImplemented
    for node in found:
        layer.change(node, slot, function)


def input_scale(layer):
    return grid_of_input(layer, 1, lambda scale: scale * 1.02, ("QuantizeLinear", "DequantizeLinear"))


def input_zero_point(layer):
    return grid_of_input(layer, 2, lambda zero: zero + 1, ("QuantizeLinear",))


def dropped_quantizer(layer):
    chain = layer.input_quantizers()
    if not any(node.op_type == "DequantizeLinear" for node in chain):
        return NotImplemented
    for node in (node for node in chain if node.op_type != "Reshape"):
        node.op_type = "Identity"
        del node.input[1:], node.attribute[:]


def lost_factors(layer):
    found = layer.constants(layer.before(layer.product.input[0], 7), lambda t: t.name.startswith("factors"))
    if not found:
        return NotImplemented
    layer.change(*found[0], numpy.ones_like)


DAMAGES = [weight_scales, one_channels_scale, swapped_rows, one_weight, lost_bias, bias_a_tenth_off]
DAMAGES += [input_scale, input_zero_point, dropped_quantizer, lost_factors]


@pytest.mark.parametrize(
    ("name", "runtime"),
    [*((name, "onnxruntime") for name in MODELS), *((name, "openvino") for name in ("cnn", "transformer", "lstm"))],
)
def test_every_damage_to_the_first_a_middle_and_the_last_layer_shows_at_that_layer(name, runtime):
    build, qconfig = MODELS[name]
    model, x, layers = build()
    assert qat.export(calibrated(model, x, mapping=qconfig), "model.onnx", x, runtimes=runtime).steps["share_off"] == 0
    replica, done = cpu_replica(model), set()
    for site, shape in layers.items():
        for damage in DAMAGES:
            file = onnx.load("model.onnx")
            if damage(Layer(file, shape)) is NotImplemented:
                continue
            onnx.save(file, "damaged.onnx")
            damaged = OpenFile(replica, simulation_of(replica), Path("damaged.onnx"))
            damaged.switch_to(runtime)
            with torch.no_grad():
                damaged.compare_steps(steps := Steps(), qat.support.examples.Example((x[:4],), {}))
            assert steps.failing, f"{damage.__name__} in {site} went unnoticed"
            # A layer's input may be the output of the op before it, and is then named after that.
            assert damage in DAMAGES[6:] or next(iter(steps.failing)).startswith(site), (damage.__name__, steps.failing)
            done.add(damage)
    assert len(done) >= (10 if name == "cnn" else 6)


def damaging(monkeypatch, damage):
    """Every ONNX file gets damaged on disk as soon as it is written."""
    write = OnnxWriter.write

    def write_and_damage(self, path):
        write(self, path)
        damage(file := onnx.load(path))
        onnx.save(file, path)

    monkeypatch.setattr(OnnxWriter, "write", write_and_damage)


@pytest.mark.parametrize("name", ["cnn", "cnn, 4 bits", "transformer", "transformer, 4 bits", "lstm", "lstm, static"])
def test_the_export_fails_on_scales_that_are_two_percent_off(name, monkeypatch):
    build, qconfig = MODELS[name]
    model, x, layers = build()
    site, shape = list(layers.items())[1]
    damaging(monkeypatch, lambda file: weight_scales(Layer(file, shape)))
    with pytest.raises(qat.QatError, match=f"differ from the simulation's at {site}"):
        qat.export(calibrated(model, x, mapping=qconfig), "model.onnx", torch.zeros_like(x[:2]))
    assert os.listdir() == []


@pytest.mark.parametrize("keeps_metadata", [False, True])
@pytest.mark.parametrize("bits", [8, 4])
def test_a_file_with_no_quantization_at_all_fails(bits, keeps_metadata, monkeypatch):
    write = OnnxWriter.write

    def write_float(self, path):
        write(self, path)
        metadata = onnx.load(path).metadata_props
        self.write_float(Path("float.onnx"))
        file = onnx.load("float.onnx")
        if keeps_metadata:
            onnx.helper.set_model_props(file, {entry.key: entry.value for entry in metadata})
        onnx.save(file, path)

    monkeypatch.setattr(OnnxWriter, "write", write_float)
    model, x = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)), torch.randn(64, 16)
    with pytest.raises(qat.QatError, match="differ from the simulation's at 0:linear"):
        qat.export(calibrated(model, x, mapping=qat.QConfig.static(weight_bits=bits)), "model.onnx", x)


@pytest.mark.parametrize("file", ["model.onnx", "model.pt2"])
@pytest.mark.parametrize("lost", ["corrections", "roundings"])
def test_a_file_that_has_lost_what_calibration_found_fails(lost, file, monkeypatch):
    from qat.exporting.capture.operands import Freezing

    start = Freezing.layer

    def without(self, site, call, may_fold):
        with monkeypatch.context() as patch:
            patch.setattr(self.quantizing, lost, {})
            return start(self, site, call, may_fold)

    monkeypatch.setattr(Freezing, "layer", without)
    model, x = uneven(), torch.randn(32, 3, 8, 8) + 1
    calibrated(model, x, mapping=qat.QConfig.static(weight_bits=4))
    with pytest.raises(qat.QatError, match=r"differ from the simulation's at \d:"):
        qat.export(model, file, x, runtimes="torch" if file.endswith("pt2") else "onnxruntime")


@pytest.mark.parametrize(
    ("name", "runtime"),
    [
        *((name, "torch") for name in ("cnn", "transformer, 4 bits", "lstm")),
        pytest.param("transformer", "inductor", marks=pytest.mark.slow),
    ],
)
def test_a_pt2_file_with_scales_two_percent_off_fails(name, runtime, monkeypatch):
    build, qconfig = MODELS[name]
    model, x, layers = build()
    (site, shape), keep = list(layers.items())[1], Int8Lowering.keep_layer

    def keep_damaged(self, layer):
        keep(self, layer)
        if layer.layer.shape == shape:
            self.kept((id(layer), "scale")).mul_(1.02)

    monkeypatch.setattr(Int8Lowering, "keep_layer", keep_damaged)
    with pytest.raises(qat.QatError, match=f"differ from the simulation's at {site}") as error:
        qat.export(calibrated(model, x, mapping=qconfig), "model.pt2", x[:2], runtimes=runtime)
    assert name == "lstm" or len(error.value.report.steps["failing"]) == 1


@pytest.mark.every_runtime
def test_a_runtime_that_the_check_found_wrong_is_refused_by_load(monkeypatch):
    model, x, _ = transformer()
    with monkeypatch.context() as patch:
        run = OpenVinoModel.run
        patch.setattr(OpenVinoModel, "run", lambda self, tensors: [1.5 * y for y in run(self, tensors)])
        assert qat.export(calibrated(model, x), "model.onnx", x).passed
    assert relative_error(qat.load("model.onnx")(x), model(x)) < 0.01
    with pytest.raises(qat.QatError, match=r"openvino computes model\.onnx wrongly\. Load it in onnxruntime"):
        qat.load("model.onnx", "openvino")


@pytest.mark.slow
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="AVX2 is x86's")
def test_full_range_weights_in_openvino_on_avx2_are_right_or_refused():
    layer, x = nn.Linear(256, 4, bias=False), torch.ones(2, 256)
    nn.init.ones_(layer.weight)
    for target in ("x86", "vnni"):
        qat.export(calibrated(layer, x, target=target), f"{target}.onnx", x, runtimes="onnxruntime")
    code = "import qat, torch\nfor name in ('x86', 'vnni'):\n"
    code += "    print(qat.load(f'{name}.onnx', 'openvino')(torch.ones(2, 256))[0, 0].item())"
    limited = {**os.environ, "ONEDNN_MAX_CPU_ISA": "AVX2"}
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=limited)
    assert list(map(float, done.stdout.split())) == [pytest.approx(256, rel=0.01)]
    assert "overflow OpenVINO's kernels" in done.stderr
