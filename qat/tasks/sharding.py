"""FSDP2 for a model of unknown structure."""

from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard

#: Smaller blocks cost more in collectives than they save in memory.
SMALLEST_BLOCK = 1_000_000


def shard(model: nn.Module, mesh: Any) -> None:
    """Shards each large block of the model's lists and sequences as a unit, and then the rest."""
    if isinstance(model, FSDPModule):
        return
    for container in reversed(list(model.modules())):
        for block in container.children() if isinstance(container, nn.ModuleList | nn.Sequential) else ():
            runs_whole = next(block.children(), None) is not None and not isinstance(block, nn.ModuleList)
            large = sum(p.numel() for p in block.parameters()) >= SMALLEST_BLOCK
            if runs_whole and large and not isinstance(block, FSDPModule):
                fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
