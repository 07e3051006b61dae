"""What keeping the ranges equal costs in a DDP step of MobileNetV2.

Run it with: torchrun --standalone --nproc-per-node 2 benchmarks/range_sync.py
"""

import time
from unittest import mock

import torch
import torch.distributed as dist
import torchvision
from timing import machine, training_step

import qat
from qat.engine.simulation.simulation import simulation_of

STEPS = 20


def main() -> None:
    dist.init_process_group("gloo")
    x = torch.randn(16, 3, 128, 128).contiguous(memory_format=torch.channels_last)
    model = qat.prepare(torchvision.models.mobilenet_v2().to(memory_format=torch.channels_last), None, (x,))
    step = training_step(torch.nn.parallel.DistributedDataParallel(model), x)
    for _ in range(3):
        step()

    ranges, spent = simulation_of(model).ranges, []
    commit = ranges.commit

    def timed_commit(**options: bool) -> None:
        start = time.perf_counter()
        commit(**options)
        spent.append(time.perf_counter() - start)

    with (
        mock.patch.object(ranges, "commit", timed_commit),
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce,
    ):
        start = time.perf_counter()
        for _ in range(STEPS):
            step()
        total = time.perf_counter() - start
    # The mean over ranks, waiting for the slower one included.
    mean = torch.tensor(sum(spent)) / dist.get_world_size()
    dist.all_reduce(mean)
    if dist.get_rank() == 0:
        gradients = sum(parameter.nbytes for parameter in model.parameters())
        print(f"{machine()}; {dist.get_world_size()} ranks, gloo, batch 16 per rank, 128 px")
        print(f"step {1000 * total / STEPS:.0f} ms, of which ranges {1000 * mean / STEPS:.2f} ms ({mean / total:.2%})")
        count, size = reduce.call_count / STEPS, reduce.call_args.args[0].nbytes
        print(f"{count:g} collective of {size} bytes per step, beside {gradients} bytes of gradients")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
