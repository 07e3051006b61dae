"""A training step beside float, torch.ao FX, torchao PT2E and NNCF, each in its better memory format."""

import argparse
import contextlib
import copy
import io
import statistics
import warnings
from collections.abc import Callable

import peers
import torch
from contest import TRANSFORMERS, build
from timing import compile_early, interleaved_seconds, machine, training_step
from torch import Tensor, nn

import qat


def ours(model: nn.Module, x: Tensor, freeze_bn: bool = False) -> nn.Module:
    return qat.set_phase(qat.prepare(model, qat.QConfig.static(), x[:2]), freeze_bn=freeze_bn)


def _nncf(model: nn.Module, x: Tensor) -> nn.Module:
    transformer = any(isinstance(module, nn.LayerNorm) for module in model.modules())
    return peers.nncf_quantized(model, [x[:2]], transformer).train()


MODELS = ["resnet18", "mobilenet_v2", "efficientnet_b0", "regnet_y_400mf", *TRANSFORMERS[:2]]
PEERS = {"FX": peers.fx_training, "PT2E": peers.pt2e_training, "NNCF": _nncf}
CONTENDERS = {"float": lambda model, x: model, "qat": ours, "qat, BN frozen": lambda *both: ours(*both, True), **PEERS}


def _better_step(contender: str, model: nn.Module, x: Tensor, options: argparse.Namespace) -> Callable[[], None] | None:
    """None if a peer cannot train this model."""
    steps = {}
    layouts = [torch.contiguous_format, torch.channels_last][: 1 + any(map(_is_batch_norm, model.modules()))]
    for layout in layouts[-1:] if options.channels_last else layouts:
        laid_out = x.contiguous(memory_format=layout)
        with contextlib.suppress(*[Exception] * (contender in PEERS)), contextlib.redirect_stdout(io.StringIO()):
            prepared = CONTENDERS[contender](copy.deepcopy(model).to(memory_format=layout), laid_out)
            prepared = torch.compile(prepared, dynamic=False) if options.compile else prepared
            step = training_step(prepared, laid_out, options.bf16)
            step()
            steps[layout] = step
    seconds = interleaved_seconds(steps, rounds=2, warmup=0) if len(steps) > 1 else dict.fromkeys(steps, 0.0)
    return steps[min(seconds, key=seconds.get)] if steps else None


def _is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.BatchNorm2d)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--channels-last", action="store_true", help="try no other memory format for a CNN")
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=PEERS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    compile_early()
    columns = [name for name in CONTENDERS if name not in PEERS or name in options.peers]
    precision = "bf16" if options.bf16 else "fp32"
    print(
        f"{machine(options.device)}; batch {options.batch}, {options.size} px, {options.tokens} tokens, {precision}\n"
    )
    print(f"| model | {' | '.join(columns)} | lead over the fastest peer |\n|{' --- |' * (len(columns) + 2)}")
    costs, leads = [], []
    for name in options.models:
        torch.compiler.reset()  # Past its limit of recompilations, Dynamo would run the later models uncompiled.
        model, x = (each.to(options.device) for each in build(name, options.batch, options.size, options.tokens))
        wanted = [contender for contender in columns if name not in TRANSFORMERS or "BN" not in contender]
        steps = {contender: step for contender in wanted if (step := _better_step(contender, model, x, options))}
        seconds = interleaved_seconds(steps, options.rounds, warmup=1)
        ratios = {contender: time / seconds["float"] for contender, time in seconds.items()}
        cells = [f"{ratios[c]:.2f}" if c in ratios else "fails" * (c in wanted) for c in columns[1:]]
        costs.append(ratios["qat"])
        leads += sorted(ratios[peer] / ratios["qat"] for peer in PEERS if peer in ratios)[:1]
        lead = f"{leads[-1]:.2f}x" if ratios.keys() & PEERS.keys() else ""
        print(f"| {name} | {1000 * seconds['float']:.0f} ms | {' | '.join(cells)} | {lead} |", flush=True)
    lead = f", {statistics.geometric_mean(leads):.2f}x the fastest peer" if leads else ""
    print(f"\nGeometric means: {statistics.geometric_mean(costs):.2f} float steps{lead}\n")


if __name__ == "__main__":
    main()
