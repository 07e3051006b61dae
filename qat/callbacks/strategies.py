"""What Lightning's strategies mean for quantization."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Trainer, strategies
from lightning.pytorch.plugins import TorchSyncBatchNorm
from torch import nn

from qat.engine.simulation import simulation_of
from qat.errors import ConfigError, ExportError, first_line
from qat.numerics.ranges import many_ranks


def is_sharded(trainer: Trainer) -> bool:
    return isinstance(trainer.strategy, strategies.ModelParallelStrategy)


def gathered_state(module: nn.Module) -> dict[str, Any]:
    """A sharded module's whole state dict, on rank 0's CPU. All ranks must call this."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    return get_model_state_dict(module, options=StateDictOptions(full_state_dict=True, cpu_offload=True))


def require_supported(trainer: Trainer) -> None:
    strategy = trainer.strategy
    known = (strategies.SingleDeviceStrategy, strategies.DDPStrategy, strategies.ModelParallelStrategy)
    if isinstance(strategy, strategies.DeepSpeedStrategy | strategies.FSDPStrategy):
        cause = "it flattens and partitions weights, so scales would not come from whole ones"
    elif not isinstance(strategy, known) or isinstance(strategy, strategies.SingleDeviceXLAStrategy):
        cause = "its ranks would not agree on their ranges"
    elif isinstance(strategy, strategies.ModelParallelStrategy) and strategy.device_mesh["tensor_parallel"].size() > 1:
        cause = "with tensor_parallel_size above 1, each rank sees only a part of each channel"
    else:
        return
    raise ConfigError(
        f"{type(strategy).__name__} is not supported: {cause}. Use DDP, or FSDP2 through "
        "ModelParallelStrategy(tensor_parallel_size=1)."
    )


class _SyncInSimulation(TorchSyncBatchNorm):
    """Keeps the quantized model's BN modules, which the simulation synchronises on any device."""

    def apply(self, model: nn.Module) -> nn.Module:
        simulation = simulation_of(model)
        simulation.sync_batch_norm = True
        traced = {simulation.scopes[name].module for name in simulation.index.entries}
        for parent in list(model.modules()):
            for name, child in parent.named_children():
                if isinstance(child, nn.modules.batchnorm._BatchNorm) and child not in traced:
                    setattr(parent, name, super().apply(child))
        return model

    def revert(self, model: nn.Module) -> nn.Module:
        simulation_of(model).sync_batch_norm = False
        return TorchSyncBatchNorm().revert(model)  # It recurses through `self`.


def take_over_batch_norm_sync(trainer: Trainer) -> None:
    if type(getattr(trainer.strategy, "_layer_sync", None)) is TorchSyncBatchNorm:
        trainer.strategy._layer_sync = _SyncInSimulation()  # type: ignore[attr-defined]


def on_rank_zero(trainer: Trainer, work: Callable[[], Any]) -> Any:
    """Runs `work` on rank 0 while the others wait, however long. All get its result, or all fail."""
    if not many_ranks():
        return work()
    # A group of its own: the default one gives up after minutes, and NCCL would keep the GPUs spinning.
    group: Any = dist.new_group(backend="gloo", timeout=timedelta(days=30))
    alone: Any = dist.new_group([0], backend="gloo")
    everyone = dist.GroupMember.WORLD
    outcome: list[Any] = [None, "it was interrupted"]
    try:
        if trainer.is_global_zero:
            dist.GroupMember.WORLD = alone  # A collective in the user's code must not wait for the others.
            outcome = [work(), None]
    except Exception as error:
        outcome = [None, first_line(error)]
        raise
    finally:
        dist.GroupMember.WORLD = everyone
        dist.broadcast_object_list(outcome, src=0, group=group)
        dist.destroy_process_group(group)
        dist.destroy_process_group(alone)
    if outcome[1] is not None:
        raise ExportError(f"The export failed on rank 0: {outcome[1]}")
    return outcome[0]
