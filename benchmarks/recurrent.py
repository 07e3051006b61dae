"""Two recurrent layers of 512 units over 100 steps: the file and the training step, beside the peers."""

import argparse
import copy
import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from timing import interleaved_seconds, machine
from torch import Tensor, nn

import qat

UNITS, STEPS = 512, 100
SCHEMES = {"dynamic": qat.QConfig.dynamic(), "static": qat.QConfig.static()}


def prepared(layer: nn.Module, scheme: str, x: Tensor) -> nn.Module:
    return qat.calibrate(qat.prepare(copy.deepcopy(layer), SCHEMES[scheme], (x,)), [(x,)])


@torch.no_grad()
def inference(layer: nn.Module) -> None:
    x = torch.randn(STEPS, 1, UNITS)
    peer = torch.ao.quantization.quantize_dynamic(nn.Sequential(layer).eval(), {type(layer)})
    for scheme in SCHEMES:
        with TemporaryDirectory() as folder:
            report = qat.export(prepared(layer, scheme, x), path := Path(folder, "model.onnx"), (x,))
            runs = {"ours": qat.load(path), "torch.ao": peer}
        seconds = interleaved_seconds({name: functools.partial(run, x) for name, run in runs.items()}, 10, repeats=10)
        size, latency = report.size_bytes, report.latency_ms
        print(
            f"| {type(layer).__name__} {scheme} | {size['float'] / size['int8']:.2f}x | {latency['float']:.2f} ms | "
            f"{latency['int8']:.2f} ms ({latency['float'] / latency['int8']:.1f}x) | "
            f"{1000 * seconds['torch.ao']:.2f} ms |",
            flush=True,
        )


def _step(model: nn.Module, x: Tensor) -> Callable[[], None]:
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)

    def step() -> None:
        model(x)[0].square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def training(layer: nn.Module, batch: int) -> None:
    x = torch.randn(STEPS, batch, UNITS)
    models = {"float": layer.train(), **{scheme: prepared(layer, scheme, x) for scheme in SCHEMES}}
    if isinstance(layer, nn.LSTM):
        from brevitas.nn import QuantLSTM

        models["Brevitas"] = QuantLSTM(UNITS, UNITS, num_layers=2)
    seconds = interleaved_seconds({name: _step(model, x) for name, model in models.items()}, 5, warmup=2)
    cells = (f"{1000 * time:.0f} ms ({time / seconds['float']:.2f})" for time in seconds.values())
    print(f"| {type(layer).__name__}, batch {batch} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="*", default=[8, 32])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    layers = [kind(UNITS, UNITS, 2) for kind in (nn.LSTM, nn.GRU)]
    print(f"{machine()}\n\n| batch 1 | smaller | float file | int8 file | torch.ao quantize_dynamic |\n|{' --- |' * 5}")
    for layer in layers:
        inference(layer)
    print(f"\n| training step | float | dynamic | static | Brevitas QuantLSTM |\n|{' --- |' * 5}")
    for layer in layers:
        for batch in options.batches:
            training(layer, batch)


if __name__ == "__main__":
    main()
