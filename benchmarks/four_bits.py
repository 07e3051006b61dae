"""Linear layers with 4-bit weights beside 8-bit ones, in ONNX Runtime."""

import copy
import functools
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from timing import interleaved_seconds, machine
from torch import nn

import qat

WIDTH = 768


@torch.no_grad()
def main() -> None:
    blocks = [(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)) for _ in range(8)]
    model, x, runs = nn.Sequential(*(layer for block in blocks for layer in block)), torch.randn(4, WIDTH), {}
    for scheme in (qat.QConfig.weight_only, qat.QConfig.dynamic):
        for qconfig in (scheme(), scheme(weight_bits=4, group_size=32)):
            with TemporaryDirectory() as folder:
                prepared, path = qat.prepare(copy.deepcopy(model), qconfig, x), Path(folder, "model.onnx")
                qat.export(prepared, path, x, runtimes="onnxruntime", max_error=None)
                runs[f"{qconfig.scheme}, {qconfig.weights.bits} bits"] = qat.load(path)
    print(f"{machine()}; ms\n\n| tokens | {' | '.join(runs)} |\n|{' --- |' * (len(runs) + 1)}")
    for tokens in (1, 64):
        steps = {name: functools.partial(run, torch.randn(tokens, WIDTH)) for name, run in runs.items()}
        seconds = interleaved_seconds(steps, 6, 1, repeats=6)
        print(f"| {tokens} | {' | '.join(f'{1000 * each:.3g}' for each in seconds.values())} |")


if __name__ == "__main__":
    main()
