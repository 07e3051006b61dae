"""`--multirun`: Hydra's sweepers and launchers."""

import functools
from collections.abc import Callable
from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig

from qat.cli.config.job import is_under
from qat.cli.config.overrides import Override, as_typed
from qat.support.errors import ConfigError, QatError
from qat.support.tables import size_in_words, table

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


def _outcome(task: Callable[[DictConfig], Any], config: DictConfig) -> dict[str, Any] | QatError:
    """What a job returns, or its error. Hydra would raise that, and lose the results of the other jobs."""
    try:
        return dict(task(config) or {})
    except QatError as error:
        return error


def _figures(outcome: dict[str, Any] | QatError) -> dict[str, Any]:
    """`outcome` has a report, or the metrics of a run that exports nothing."""
    report: Any = getattr(outcome, "report", {}) if isinstance(outcome, QatError) else outcome
    metrics = report.get("metrics", {})
    figures = dict(metrics.get("int8") or metrics.get("last epoch") or {})
    if "size_bytes" in report:
        figures |= {"size": size_in_words(report["size_bytes"]["int8"]), "ms": report["latency_ms"]["int8"]}
    return {**figures, "result": "failed" if isinstance(outcome, QatError) else "done"}


def run(hydra: Any, config_name: str, overrides: list[str], task: Callable[[DictConfig], Any]) -> None:
    """Ends with a table of the jobs. One that fails does not stop the others, and its error is raised after that."""
    _require_usable_launcher(hydra.compose_config(config_name, overrides, RunMode.MULTIRUN))
    batches = hydra.multirun(config_name, functools.partial(_outcome, task), overrides)
    jobs = [job for batch in batches or () for job in batch]
    rows = [(_varied(job.overrides, jobs), _figures(job.return_value)) for job in jobs]
    columns = sorted(dict.fromkeys(name for _, figures in rows for name in figures), key=lambda name: name == "result")
    print(table(columns, ((f"{n}: {what}", *map(figures.get, columns)) for n, (what, figures) in enumerate(rows))))
    for error in (job.return_value for job in jobs if isinstance(job.return_value, QatError)):
        raise error


def _varied(overrides: list[str], jobs: list[Any]) -> str:
    """The overrides that not all jobs have, as they were typed."""
    own = (each for each in overrides if not all(each in job.overrides for job in jobs))
    return " ".join(map(as_typed, own))
