"""Properties that hold for any network.

`QAT_GRAPHS=100:2000` runs those seeds in place of the usual few, and `QAT_GRAPHS_RUNTIME=litert` plans them for that.
"""

import copy
import os
import random

import pytest
import torch
from nets import ranges
from random_graphs import CHANNELS, RandomGraph

import qat
from qat.config.runtimes import RUNTIMES

SEEDS = range(*map(int, os.environ.get("QAT_GRAPHS", "0:12").split(":")))
PLANNED_FOR = os.environ.get("QAT_GRAPHS_RUNTIME", "onnxruntime")
QCONFIGS = [None, None, None, qat.QConfig.static(per_channel=False), qat.QConfig.dynamic(), qat.QConfig.weight_only()]


def distance(got, expected):
    return max(float((a - b).norm() / (b.norm() + 1e-6)) for a, b in zip(got, expected, strict=True))


@pytest.mark.parametrize("seed", SEEDS)
@torch.no_grad()
def test_a_random_graph_is_float_without_fake_quant_and_its_file_is_its_simulation(seed):
    model, draw = RandomGraph(seed).eval(), random.Random(seed)
    plain, story = copy.deepcopy(model), (model.program, model.outputs)

    def sample(batch):
        return torch.randn(batch, CHANNELS, draw.randint(2, 9), draw.randint(3, 9))

    x, qconfig = sample(32), draw.choice(QCONFIGS)
    if PLANNED_FOR in ("litert", "executorch") and qconfig is QCONFIGS[-1]:
        qconfig = None
    qat.calibrate(qat.prepare(model, qconfig, x[:2], runtime=PLANNED_FOR), [x])
    for training in (False, True):
        floating = qat.set_phase(copy.deepcopy(model), fake_quant=False).train(training)
        assert distance(floating(x), copy.deepcopy(plain).train(training)(x)) < 1e-5, story
    noise = distance(model(x), plain(x))
    assert noise < 0.25, story

    if any(0 < high - low < 1e-6 for low, high in ranges(model).values()):
        return  # A layer reads nothing but float's own noise, such as the mean of a centred value.

    file, runtime = ("model.pt2", "torch") if seed % 4 == 3 else ("model.onnx", "onnxruntime")
    if PLANNED_FOR != "onnxruntime":
        file, runtime = f"model{RUNTIMES[PLANNED_FOR].suffix}", PLANNED_FOR
    with torch.enable_grad():
        has_only_dead_layers = not any(output.requires_grad for output in plain(x))
    if has_only_dead_layers:
        with pytest.raises(qat.QatError, match="no quantized op leads to its outputs"):
            qat.export(model, file, x, runtimes=runtime)
        return
    report = qat.export(model, file, x[: draw.randint(1, 3)], runtimes=runtime)
    run = qat.load(file, runtime)
    for other in (x, sample(1), sample(5), sample(16)):
        try:
            got = run(other)
        except qat.QatError:
            assert other is not x, story
            assert report.conditions or len(report.fixed_axes["x"]) > 1, story
        else:
            assert distance(got, model(other)) < 0.002 + noise, story
