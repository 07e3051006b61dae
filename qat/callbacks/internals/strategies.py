"""Refuses the Lightning strategies that quantization cannot use, and adapts to the others."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import LightningModule, Trainer, strategies
from lightning.pytorch.plugins import TorchSyncBatchNorm
from torch import nn

from qat.engine.simulation.simulation import Simulation, simulation_of, simulations_in
from qat.support.errors import ConfigError
from qat.support.torch_private import BatchNorm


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
        simulation.sync_batch_norm(True)
        traced = {simulation.scopes[name].module for name in simulation.index.entries}
        for parent in list(model.modules()):
            for name, child in parent.named_children():
                if isinstance(child, BatchNorm) and child not in traced:
                    setattr(parent, name, super().apply(child))
        return model

    def revert(self, model: nn.Module) -> nn.Module:
        simulation_of(model).sync_batch_norm(False)
        return TorchSyncBatchNorm().revert(model)  # It recurses through `self`.


def take_over_batch_norm_sync(trainer: Trainer) -> None:
    if type(getattr(trainer.strategy, "_layer_sync", None)) is TorchSyncBatchNorm:
        trainer.strategy._layer_sync = _SyncInSimulation()  # type: ignore[attr-defined]


@contextmanager
def runnable(trainer: Trainer, module: LightningModule) -> Iterator[None]:
    """Lets the module run during `setup`, where `self.device` names the training device but no weight is there yet."""
    if not is_sharded(trainer):
        module.to(trainer.strategy.root_device)  # Lightning is about to do that anyway.
        yield
        return
    # The whole model may not fit on the device, so `self.device` briefly names the weights' device instead.
    aware = [each for each in module.modules() if isinstance(each, LightningModule)]
    for each in aware:
        each._device = next(module.parameters()).device
    try:
        yield
    finally:
        for each in aware:
            each._device = trainer.strategy.root_device


def _spawns(trainer: Trainer) -> bool:
    return getattr(trainer.strategy, "_start_method", "popen") != "popen"


def require_prepared_for_spawn(trainer: Trainer, module: LightningModule) -> None:
    """Lightning hands the main process a state dict, and only a prepared module takes the quantization out of it."""
    if _spawns(trainer) and not simulations_in(module):
        raise ConfigError(
            "With ddp_spawn, ddp_fork or ddp_notebook, the main process would get the weights back without their "
            "quantization. Call qat.prepare(module, mapping, example_inputs=...) before fit, or use strategy='ddp'."
        )


def require_same_plan_for_spawn(trainer: Trainer, before: Simulation | None, now: Simulation) -> None:
    if _spawns(trainer) and (before is None or before.plan.quantization() != now.plan.quantization()):
        raise ConfigError(
            "With ddp_spawn, ddp_fork or ddp_notebook, the callback must keep the plan that the main process has. "
            "Give mapping, runtime, target and modules to qat.prepare alone."
        )
