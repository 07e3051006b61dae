"""Takes each model of the zoo through prepare, training and export, and prints the coverage table."""

import argparse
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from timing import machine
from zoo import MODELS

import qat
from qat.support.examples import as_example
from qat.support.pytree import tensors_in


def cover(name: str, path: Path, seed: int) -> list[str]:
    build, inputs = MODELS[name]
    torch.manual_seed(seed)
    model = build().train()
    torch.optim.swa_utils.update_bn([inputs(8, False)], model)  # Real BN statistics, as a pretrained model has.
    qat.prepare(model, example_inputs=inputs(1, False))
    qat.calibrate(model, [inputs(4, False), inputs(4, False)])
    optimizer = torch.optim.SGD(model.parameters(), 1e-5)
    for _ in range(2):
        tensors_in(as_example(inputs(2, False))(model))[0].square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    report = qat.export(model, path, inputs(1, False))

    run, example = qat.load(path), as_example(inputs(5, True))
    with torch.no_grad():
        got, simulated = tensors_in(example(run))[0], tensors_in(example(model.eval()))[0]
        plain = tensors_in(example(qat.set_phase(model, fake_quant=False)))[0]
    error, noise = (float((other - simulated).norm() / simulated.norm()) for other in (got, plain))
    free = sum(isinstance(size, str) for size in next(iter(report.inputs.values())))
    speedup = report.latency_ms["float"] / report.latency_ms["int8"]
    shares = [f"{1 - report.float_share[part]:.0%}" for part in ("weights", "arithmetic")]
    passing = " and ".join(runtime for runtime, checked in report.runtimes.items() if checked["passed"])
    steps = f"{report.steps['checked']} in {passing}"
    return [*shares, steps, f"{error:.1%}", f"{noise:.1%}", str(free), f"{speedup:.1f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--seed", type=int, default=0)
    warnings.simplefilter("ignore")
    options = parser.parse_args()
    print(f"{machine()}\n")
    columns = ("weights in int8", "arithmetic in int8", "steps that agree", "file vs simulation", "simulation vs float")
    print(f"| model | {' | '.join(columns)} | free axes | speed vs float |")
    print("|" + " --- |" * 8)
    for name in options.models:
        with TemporaryDirectory() as folder:
            try:
                cells = cover(name, Path(folder, "model.onnx"), options.seed)
            except qat.QatError as error:
                cells = [f"fails: {error}"]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
