"""What the benchmarks share."""

import platform
import statistics
import time
from collections.abc import Callable, Hashable
from pathlib import Path

import torch

from qat.numerics.fast import compiled


def interleaved_seconds[Key: Hashable](
    steps: dict[Key, Callable[[], object]], rounds: int, warmup: int = 3, repeats: int = 1
) -> dict[Key, float]:
    """The median time of each step. They take turns, so that a busy moment hits them alike.

    Short steps need `repeats` in a row, after a pause: the threads of one runtime spin for a while, and slow the next.
    """
    times: dict[Key, list[float]] = {key: [] for key in steps}
    for key, step in list(steps.items()) * (warmup + rounds):
        time.sleep(0.15 * (repeats > 1))
        for _ in range(repeats):
            start = time.perf_counter()
            step()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            times[key].append(time.perf_counter() - start)
    return {key: statistics.median(samples[warmup * repeats :]) for key, samples in times.items()}


def training_step(
    model: torch.nn.Module, x: torch.Tensor, bf16: bool = False, foreach: bool | None = None
) -> Callable[[], None]:
    """`foreach` is torch's default on a GPU."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, foreach=foreach)
    labels = torch.randint(10, x.shape[:1], device=x.device)

    def step() -> None:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=bool(bf16)):
            loss = torch.nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def compile_early() -> None:
    """A long job compiles its kernels within the first seconds. A benchmark cannot wait for that in every row."""
    compiled.WORTH_COMPILING = 1 << 20


def machine(device: str = "cpu") -> str:
    info = Path("/proc/cpuinfo")
    names = (
        [line.split(":")[1] for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    )
    name = torch.cuda.get_device_name() if device == "cuda" else (names or [platform.processor()])[0].strip()
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}"
