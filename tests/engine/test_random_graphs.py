"""Properties that hold for any network.

`QAT_GRAPHS=100:2000` runs those seeds in place of the usual few, and `QAT_GRAPHS_RUNTIME=litert` plans them for that.
"""

import copy
import importlib.util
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


#: Each of these once went wrong in that runtime's converter.
ON_PHONES = [*((seed, "litert") for seed in (3, 17, 23, 31)), *((seed, "executorch") for seed in (47, 49, 54, 61))]
needs_converters = pytest.mark.skipif(not importlib.util.find_spec("litert_torch"), reason="needs LiteRT's converter")


@pytest.mark.slow
@needs_converters
@pytest.mark.parametrize(("seed", "planned_for"), ON_PHONES)
def test_a_random_graph_that_once_failed_on_a_phone(seed, planned_for):
    check_graph(seed, planned_for)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_is_float_without_fake_quant_and_its_file_is_its_simulation(seed):
    check_graph(seed, PLANNED_FOR)


@torch.no_grad()
def check_graph(seed, planned_for):
    model, draw = RandomGraph(seed).eval(), random.Random(seed)
    plain, story = copy.deepcopy(model), (model.program, model.outputs)

    def sample(batch):
        return torch.randn(batch, CHANNELS, draw.randint(2, 9), draw.randint(3, 9))

    x, qconfig = sample(32), draw.choice(QCONFIGS)
    if planned_for in ("litert", "executorch") and qconfig is QCONFIGS[-1]:
        qconfig = None
    qat.calibrate(qat.prepare(model, qconfig, x[:2], runtime=planned_for), [x])
    for training in (False, True):
        floating = qat.set_phase(copy.deepcopy(model), fake_quant=False).train(training)
        assert distance(floating(x), copy.deepcopy(plain).train(training)(x)) < 1e-5, story
    noise = distance(model(x), plain(x))
    assert noise < 0.25, story

    if any(0 < high - low < 1e-6 for low, high in ranges(model).values()):
        return  # A layer reads nothing but float's own noise, such as the mean of a centred value.

    file, runtime = ("model.pt2", "torch") if seed % 4 == 3 else ("model.onnx", "onnxruntime")
    if planned_for != "onnxruntime":
        file, runtime = f"model{RUNTIMES[planned_for].suffix}", planned_for
    with torch.enable_grad():
        for parameter in plain.parameters():
            parameter.requires_grad_(parameter.dim() in (2, 4))  # The layers' weights, and not those of norms.
        has_only_dead_layers = not any(output.requires_grad for output in plain(x))
    if has_only_dead_layers:
        with pytest.raises(qat.QatError, match="no quantized op leads to its outputs"):
            qat.export(model, file, x, runtimes=runtime)
        return
    report = qat.export(model, file, first := x[: draw.randint(1, 3)], runtimes=runtime)
    run = qat.load(file, runtime)
    assert distance(run(first), model(first)) < 0.002 + noise, story
    for other in (x, sample(1), sample(5), sample(16)):
        try:
            got = run(other)
        except qat.QatError:
            # A file of fixed sizes takes no other batch if the samples' results do not differ.
            assert other is not x or planned_for in ("litert", "executorch"), story
            assert report.conditions or len(report.fixed_axes["x"]) > 1, story
        else:
            assert distance(got, model(other)) < 0.002 + noise, story
