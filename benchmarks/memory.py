"""What a ResNet-50 step saves for backward, and its peak memory, beside float and torch.ao FX."""

import argparse
import warnings

import torch
from contest import build
from timing import machine
from torch import Tensor, nn
from training_step import CONTENDERS


def saved_bytes(model: nn.Module, x: Tensor) -> int:
    """Each storage counts once. Parameters do not count, but their quantized copies do."""
    weights = {tensor.untyped_storage().data_ptr() for tensor in (*model.parameters(), *model.buffers())}
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = model(x)
    output.sum().backward()
    return sum(size for address, size in storages.items() if address not in weights)


def peak_bytes(model: nn.Module, x: Tensor) -> int:
    """Of all that torch allocates in forward and backward, on top of the weights."""
    model.zero_grad()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        model(x).sum().backward()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return int(torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--contenders", nargs="*", default=["qat", "qat, BN frozen", "FX"], choices=CONTENDERS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print(f"{machine()}; batch {options.batch}, {options.size} px\n\n| | saved for backward | peak |\n|{' --- |' * 3}")
    sizes = {}
    for contender in ("float", *options.contenders):
        model, x = build(options.model, options.batch, options.size)
        x = x.contiguous(memory_format=torch.channels_last)
        model = CONTENDERS[contender](model.to(memory_format=torch.channels_last), x)
        model(x[:2])  # Sets the ranges.
        sizes[contender] = saved_bytes(model, x), peak_bytes(model, x)
        cells = (
            f"{size / 1e6:.0f} MB ({size / plain:.2f})"
            for size, plain in zip(sizes[contender], sizes["float"], strict=True)
        )
        print(f"| {contender} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
