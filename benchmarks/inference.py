"""The exported file beside torch.ao's fastest int8 (converted, traced and frozen), and beside float in its runtime."""

import argparse
import contextlib
import functools
import statistics
import warnings
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import peers
import torch
from contest import CNNS, TRANSFORMERS, build
from timing import interleaved_seconds, machine
from torch import Tensor, nn

import qat

Run = Callable[[Tensor], object]


def torch_ao(model: nn.Module, x: Tensor) -> dict[tuple[str, str], Run]:
    """Each flow that works on the model, as it is converted and then frozen."""
    runs: dict[tuple[str, str], Run] = {}
    has_convolutions = any(isinstance(module, nn.BatchNorm2d) for module in model.modules())
    for convert in (peers.fx_calibrated, *[peers.ao_dynamic] * (not has_convolutions)):
        with contextlib.suppress(Exception):
            converted = convert(model, [x])
            converted(x)
            runs["torch.ao", convert.__name__] = converted
            runs["frozen", convert.__name__] = torch.jit.freeze(torch.jit.trace(converted, x, check_trace=False).eval())
    return runs


@torch.no_grad()
def measure(name: str, folder: Path, options: argparse.Namespace) -> dict[int, dict[str, float]]:
    """Milliseconds by batch size and contender."""
    model, x = build(name, max(*options.batches, 4), options.size, options.tokens)
    runs, path = torch_ao(model.eval(), x[:1]), folder / f"model.{options.format}"
    qat.calibrate(qat.prepare(model, getattr(qat.QConfig, options.scheme)(), x[:1]), [x[:4]])
    report = qat.export(model, path, x[:1], runtimes="torch" if options.format == "pt2" else None)
    runtimes = ["inductor"] if options.format == "pt2" else [n for n, each in report.runtimes.items() if each["passed"]]
    runs |= {(runtime, ""): qat.load(path, runtime) for runtime in runtimes}
    found = {}
    for batch in options.batches:
        plain = x[:batch]
        # torch's kernels get whichever memory format they prefer.
        layouts = [plain, plain.contiguous(memory_format=torch.channels_last)] if x.dim() == 4 else [plain]
        steps = {
            (*key, index): functools.partial(run, each)
            for key, run in runs.items()
            for index, each in enumerate(layouts if key[1] else layouts[:1])
        }
        seconds = interleaved_seconds(steps, 3, 1, repeats=10) if batch == 1 else interleaved_seconds(steps, 2, 1)
        found[batch] = {who: 1000 * min(t for key, t in seconds.items() if key[0] == who) for who, *_ in seconds}
    found[1] |= {f"{name} gain": each["float"] / each["int8"] for name, each in report.latencies().items()}
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*CNNS, *TRANSFORMERS[:2]])
    parser.add_argument("--batches", type=int, nargs="*", default=[32], help="besides 1")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--format", default="onnx", choices=["onnx", "pt2"])
    parser.add_argument("--scheme", default="static", choices=["static", "dynamic"])
    options = parser.parse_args()
    options.batches = [1, *options.batches]
    warnings.simplefilter("ignore")
    ours = ["inductor"] if options.format == "pt2" else ["onnxruntime", "openvino"]
    print(f"{machine()}; {options.size} px, {options.tokens} tokens; ms, and in brackets the gain over float\n")
    print(f"| model | batch | torch.ao | frozen | {' | '.join(ours)} | lead |\n|{' --- |' * (len(ours) + 5)}")
    leads: dict[int, list[float]] = {batch: [] for batch in options.batches}
    for name in options.models:
        with TemporaryDirectory() as folder:
            found = measure(name, Path(folder), options)
        for batch, ms in found.items():
            cells = [f"{ms[who]:.3g}" if who in ms else "fails" for who in ("torch.ao", "frozen", *ours)]
            gains = ["", "", *(f" ({ms[f'{who} gain']:.1f}x)" if f"{who} gain" in ms else "" for who in ours)]
            theirs, best = (min(ms[who] for who in side if who in ms) for side in (("torch.ao", "frozen"), ours))
            leads[batch].append(theirs / best)
            print(
                f"| {name} | {batch} | {' | '.join(map(str.__add__, cells, gains))} | {theirs / best:.2f}x |",
                flush=True,
            )
    for batch, each in leads.items():
        print(f"\nGeometric mean of the lead at batch {batch}: {statistics.geometric_mean(each):.2f}x")


if __name__ == "__main__":
    main()
