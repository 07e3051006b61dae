"""The ways to extend the package that docs/architecture.md describes, each done here as it says."""

import dataclasses
from pathlib import Path

import onnxscript
import pytest
import torch
import torch.nn.functional as F
from nets import Net, Wired, calibrated, images, int8_share, relative_error, sites, step
from torch import nn

import qat
from qat.config.runtimes import ONNX_RUNTIME_KERNELS, RUNTIMES, Runtime
from qat.engine.ops import table
from qat.engine.ops.op import Op, Weighted
from qat.exporting.onnx import writer as onnx_writer
from qat.exporting.pt2 import writer as pt2_writer


def in_aten_ops(signal, kernel, shift):
    """A 1-d convolution of (batch, time, channels), with a kernel of (width, inputs, outputs)."""
    return F.conv1d(signal.mT, kernel.permute(2, 1, 0), shift).mT.contiguous()


def in_onnx_ops(signal, kernel, shift):
    op = onnxscript.opset21
    convolved = op.Conv(op.Transpose(signal, perm=[0, 2, 1]), op.Transpose(kernel, perm=[2, 1, 0]), shift)
    return op.Transpose(convolved, perm=[0, 2, 1])


def gradients(context, gradient):
    operands = [each.detach().requires_grad_() for each in context.saved_tensors]
    with torch.enable_grad():
        return torch.autograd.grad(in_aten_ops(*operands), operands, gradient)


SCHEMA = "(Tensor signal, Tensor kernel, Tensor shift) -> Tensor"
_defined = torch.library.custom_op("tests::conv_last", in_aten_ops, mutates_args=(), schema=SCHEMA)
_defined.register_fake(in_aten_ops)
_defined.register_autograd(gradients, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
conv_last = torch.ops.tests.conv_last.default


@pytest.fixture
def new_op(monkeypatch):
    """One row, and one lowering for each format."""
    weighted = Weighted("convolution", "signal", "kernel", "shift", weight_axis=2, channel_axis=-1)
    table.add_row(Op("conv_last", "weighted", (conv_last,), ("signal", "kernel", "shift"), ("signal",), weighted))
    monkeypatch.setitem(onnx_writer.LOWERINGS, conv_last, in_onnx_ops)
    monkeypatch.setitem(pt2_writer.LOWERINGS, conv_last, in_aten_ops)
    yield
    del table.BY_FUNCTION[conv_last], table.WEIGHTED_BY_NAME["conv_last"]


def with_the_new_op():
    def forward(m, x):
        return m.head(F.relu(conv_last(m.stem(x), m.kernel, m.shift)))

    # Output channels of very different size show a scale on the wrong axis.
    kernel = nn.Parameter(torch.randn(3, 8, 12) * torch.logspace(-2, 0, 12))
    return Wired(
        forward, stem=nn.Linear(5, 8), kernel=kernel, shift=nn.Parameter(torch.randn(12) / 10), head=nn.Linear(12, 4)
    )


@pytest.mark.parametrize(("file", "runtime"), [("model.onnx", "onnxruntime"), ("model.pt2", "torch")])
def test_a_new_op_with_a_weight_calibrates_trains_restores_and_exports(new_op, file, runtime):
    model, x = with_the_new_op(), torch.randn(16, 9, 5)
    expected = model(x)
    calibrated(model, x)
    assert (sites(model)["conv_last"].status, sites(model)["conv_last"].layer.shape) == ("int8", (12, 8, 3))
    assert sites(model)["relu"].status == "fused"
    assert 1e-4 < relative_error(model(x), expected) < 0.03
    before = model.kernel.detach().clone()
    step(model.train(), x)
    assert not torch.equal(model.kernel, before)

    restored, longer = qat.restore(with_the_new_op(), model.state_dict()).eval(), torch.randn(3, 14, 5)
    report = qat.export(restored, file, x, runtimes=runtime)
    assert relative_error(qat.load(file, runtime)(longer), model.eval()(longer)) < 0.01
    if runtime == "onnxruntime":
        assert int8_share() == 1
        assert not any("Conv" in op for op in report.ops["float"])


NEW_RUNTIME = """
import onnx, torch
from onnx.reference import ReferenceEvaluator
from qat.exporting.interface.loaded_model import METADATA_KEY, LoadedModel, counted

class Reference(LoadedModel):
    version = onnx.__version__

    def __init__(self, path):
        self.model = onnx.load(path)
        super().__init__(path, {entry.key: entry.value for entry in self.model.metadata_props}.get(METADATA_KEY))
        self.evaluator = ReferenceEvaluator(self.model)

    def run(self, tensors):
        feeds = {name: x.numpy() for name, x in zip(self.signature.inputs, tensors)}
        return [torch.tensor(output) for output in self.evaluator.run(None, feeds)]

    def kernels(self, tensors):
        return counted(("float", node.op_type) for node in self.model.graph.node)
"""


def test_a_new_runtime_is_one_file_and_one_row(monkeypatch):
    Path("reference_runtime.py").write_text(NEW_RUNTIME)
    monkeypatch.syspath_prepend(".")
    monkeypatch.setitem(RUNTIMES, "reference", Runtime(".onnx", "reference_runtime:Reference", "onnx", kernels=None))
    model = calibrated(Net(), images())
    report = qat.export(model, "model.onnx", images(2), runtimes=["onnxruntime", "reference"])
    assert report.runtimes["reference"]["passed"]
    assert report.runtimes["reference"]["ops"]["float"]["Conv"] == 2
    assert relative_error(qat.load("model.onnx", "reference")(images(3)), model(images(3))) < 0.01


def test_the_plan_follows_the_runtimes_kernels(monkeypatch):
    assert sites(qat.prepare(Net(), None, images()))["add"].status == "int8"
    kernels = dataclasses.replace(ONNX_RUNTIME_KERNELS, int8_ops=frozenset(), write_floats=frozenset({"convolution"}))
    monkeypatch.setitem(RUNTIMES, "onnxruntime", dataclasses.replace(RUNTIMES["onnxruntime"], kernels=kernels))
    planned = sites(qat.prepare(Net(), None, images()))
    assert (planned["add"].status, planned["inner:conv2d"].output) == ("float", None)
