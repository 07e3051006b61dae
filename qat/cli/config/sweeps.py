"""`--multirun`: Hydra's sweepers and launchers."""

from collections.abc import Callable
from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig

from qat.cli.config.job import is_under
from qat.cli.config.overrides import Override
from qat.support.errors import ConfigError

_FOR_SWEEPS = ("hydra/launcher", "hydra/sweeper", "hydra.launcher", "hydra.sweeper", "hydra.sweep", "hydra.job")


def require_effect(overrides: list[Override], is_sweep: bool) -> None:
    for override in (each for each in overrides if each.key.startswith(("hydra.", "hydra/"))):
        if not is_under(override.key, *_FOR_SWEEPS):
            raise ConfigError(f"{override.key} has no effect here: a run manages its own folder and logs. See run_dir.")
        if not is_sweep:
            raise ConfigError(f"{override.key} has no effect here: it is for sweeps. Add --multirun.")


def _require_usable_launcher(config: DictConfig) -> None:
    launcher = config.hydra.launcher
    if not launcher._target_.endswith("submitit_launcher.LocalLauncher"):
        return
    if launcher.tasks_per_node > 1:
        raise ConfigError("submitit_local would start each job several times. Use trainer.devices for several ranks.")
    if not launcher.gpus_per_node and config.get("trainer", {}).get("accelerator") != "cpu" and _has_gpus():
        raise ConfigError(
            "submitit_local hides this machine's GPUs from its jobs unless it is told to use them. "
            "Add hydra.launcher.gpus_per_node=N, or trainer=cpu."
        )


def _has_gpus() -> bool:
    import torch

    return torch.cuda.device_count() > 0


def run(hydra: Any, config_name: str, overrides: list[str], task: Callable[[DictConfig], None]) -> None:
    """A job that fails does not stop the others. Its error is raised at the end."""
    _require_usable_launcher(hydra.compose_config(config_name, overrides, RunMode.MULTIRUN))
    hydra.multirun(config_name, task, overrides)
