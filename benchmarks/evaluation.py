"""A calibrated model in evaluation, in float passes: a batch, a single sample, and generation."""

import argparse
import copy
import functools
import warnings
from collections.abc import Callable

import torch
import transformers
from contest import build
from timing import compile_early, interleaved_seconds, machine
from torch import Tensor, nn

import qat
from qat.config.qconfig import Weights

DECODERS = {"distilgpt2": "distilbert/distilgpt2", "SmolLM2": "HuggingFaceTB/SmolLM2-135M"}
#: Tuned rounding would take minutes, and costs nothing once the weights are kept.
QCONFIG = qat.QConfig(weights=Weights(tune_rounding=False))


def row(name: str, models: dict[str, nn.Module], run: Callable[[nn.Module], object], rounds: int) -> None:
    seconds = interleaved_seconds({who: functools.partial(run, model) for who, model in models.items()}, rounds)
    print(f"| {name} | {1000 * seconds['float']:.0f} ms | {seconds['qat'] / seconds['float']:.2f} |", flush=True)


def beside(model: nn.Module, x: Tensor) -> dict[str, nn.Module]:
    prepared = qat.calibrate(qat.prepare(copy.deepcopy(model), QCONFIG, x[:2]), [x])
    return {"float": model.eval(), "qat": prepared.eval()}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet18", "mobilenet_v2", "distilbert", "distilgpt2"])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    compile_early()
    print(f"{machine()}\n\n| model | float | qat |\n| --- | --- | --- |")
    for name in options.models:
        if name in DECODERS:
            model = transformers.AutoModelForCausalLM.from_pretrained(DECODERS[name], dtype=torch.float32)
            x, settings = torch.randint(1000, (4, 16)), {"min_new_tokens": 16, "max_new_tokens": 16, "pad_token_id": 0}
            generate = functools.partial(type(model).generate, inputs=x[:1], **settings)
            row(f"{name}, 16 new tokens", beside(model, x), generate, options.rounds)
            continue
        model, x = build(name, 16, 128)
        models = beside(model, x)
        for batch in (x, x[:1]):
            row(f"{name}, batch {len(batch)}", models, lambda model, batch=batch: model(batch), options.rounds)


if __name__ == "__main__":
    main()
