"""The `trainer` and `logger` sections, as Lightning's objects."""

import logging
import os
import sys
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger, Logger, WandbLogger
from lightning.pytorch.plugins import environments
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from qat.callbacks.internals import trainer as internals
from qat.cli.build import targets
from qat.cli.build.cluster import Cluster, local_ranks
from qat.cli.build.progress_bars import EpochLines, LiveBar
from qat.cli.config import schema
from qat.cli.config.job import Job
from qat.support.errors import ConfigError, first_line, nearest, printable

_SET_BY_US = {"logger": "the logger group", "default_root_dir": "run_dir", "enable_checkpointing": "run_dir"}
_STRATEGIES = ("auto", "ddp", "ddp_find_unused_parameters_true", "ddp_find_unused_parameters_false", "fsdp2")


def check_settings(settings: dict[str, Any]) -> None:
    targets.check_arguments("trainer", Trainer, settings)
    if reserved := settings.keys() & _SET_BY_US.keys():
        key = next(iter(reserved))
        raise ConfigError(f"trainer.{key} is set by the command itself. Use {_SET_BY_US[key]}.")
    for key in ("max_epochs", "accumulate_grad_batches", "log_every_n_steps", "num_nodes"):
        if isinstance(value := settings.get(key), int) and value < 1 and (key, value) != ("max_epochs", -1):
            raise ConfigError(f"trainer.{key}={value} is not allowed. Use 1 or more.")
    if isinstance(strategy := settings.get("strategy", "auto"), str) and strategy not in _STRATEGIES:
        raise ConfigError(
            f"trainer.strategy={strategy} is not supported: scales need whole weights, and ranks need their own "
            f"processes. {nearest(strategy, _STRATEGIES)}"
        )


def as_launched(job: Job, settings: dict[str, Any], cluster: Cluster | None) -> dict[str, Any]:
    """The settings with the numbers of devices and nodes that really run."""
    nodes = settings.get("num_nodes", 1)
    if cluster is None:
        if nodes > 1 and (job.given_under("trainer.num_nodes") or not job.from_stored):
            raise ConfigError("Several nodes need a launcher. Start each with NNODES=N ./launch.sh, torchrun or srun.")
        return {**settings, "num_nodes": 1} if nodes > 1 else settings
    devices = settings.get("devices", 1)
    fits = devices in ("auto", -1) or local_ranks(settings) == cluster.per_node
    started = f"{cluster.launcher} has started {cluster.per_node} ranks on each of {cluster.nodes} nodes. Leave it out."
    conflicts = {"trainer.devices": not fits, "trainer.num_nodes": nodes != cluster.nodes}
    job.refuse(tuple(key for key, conflicting in conflicts.items() if conflicting), started)
    devices = devices if fits and isinstance(devices, list) else cluster.per_node
    return {**settings, "devices": devices, "num_nodes": cluster.nodes}


def cluster_environment(cluster: Cluster | None) -> environments.ClusterEnvironment:
    if cluster is None or cluster.launcher == "qat":
        return environments.LightningEnvironment()
    if cluster.launcher == "torchrun":
        return environments.TorchElasticEnvironment()
    # Lightning asks for --ntasks-per-node, although `srun -n 8` says as much.
    os.environ.update(SLURM_NTASKS=str(cluster.size), SLURM_NTASKS_PER_NODE=str(cluster.per_node))
    # Lightning's requeueing keeps checkpoints of its own. `resume=auto` does that job here.
    return environments.SLURMEnvironment(auto_requeue=False)


def _strategy(name: Any, ranks: int) -> Any:
    if isinstance(name, dict):
        return targets.build("trainer.strategy", name)
    if name == "fsdp2":
        return ModelParallelStrategy(
            data_parallel_size=ranks, tensor_parallel_size=1, save_distributed_checkpoint=False
        )
    if ranks == 1 and name == "auto":
        return "auto"
    # Models with branches or unused heads are common, and would otherwise stop at the second step.
    return DDPStrategy(find_unused_parameters=not name.endswith("_false"))


def build_trainer(settings: dict[str, Any], cluster: Cluster | None, callbacks: list[Any], **own: Any) -> Trainer:
    settings = dict(settings)
    ranks = cluster.size if cluster else 1
    settings["strategy"] = _strategy(settings.get("strategy", "auto"), ranks)
    extra = settings.pop("callbacks", None) or []
    extra = [
        targets.build("trainer.callbacks", each) for each in (extra.values() if isinstance(extra, dict) else extra)
    ]
    plugins = [targets.build("trainer.plugins", each) for each in settings.pop("plugins", None) or []]
    if isinstance(profiler := settings.get("profiler"), dict):
        settings["profiler"] = targets.build("trainer.profiler", profiler)
    if settings.get("enable_progress_bar", True):
        extra.append(LiveBar() if sys.stdout.isatty() else EpochLines())
    # Lightning announces its devices and advertises its services at this level.
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    try:
        return Trainer(
            **{**settings, **own}, callbacks=[*extra, *callbacks], plugins=[*plugins, cluster_environment(cluster)]
        )
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise ConfigError(
            f"The trainer cannot be built ({first_line(error)}). Check the settings under trainer."
        ) from None


def on_the_cpu() -> Trainer:
    """A trainer for the data and the module of a command that trains nothing."""
    settings = {"accelerator": "cpu", "devices": 1, "max_epochs": 1, "enable_progress_bar": False}
    return build_trainer(settings, None, [], logger=False, enable_checkpointing=False)


def _csv_header(name: str) -> str:
    is_formula = name.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{printable(name)}" if is_formula else printable(name)


class _SafeCSVLogger(CSVLogger):
    """Escapes the metric names that a spreadsheet would run as formulas."""

    def log_metrics(self, metrics: Any, step: int | None = None) -> None:
        names = map(_csv_header, metrics)
        super().log_metrics(dict(zip(names, metrics.values(), strict=True)), step)


def build_loggers(section: schema.Logger, folder: Path, run_id: str) -> list[Logger]:
    loggers: list[Logger] = [_SafeCSVLogger(folder, name="logs")]
    if section.wandb == "disabled":
        return loggers
    import wandb

    # An offline run keeps its artifacts in its own folder, so that it can be synced from anywhere.
    os.environ["WANDB_DATA_DIR"] = os.environ["WANDB_CACHE_DIR"] = str(folder / "wandb")
    options: dict[str, Any] = {"mode": section.wandb, "entity": section.entity, "tags": section.tags}
    options["settings"] = wandb.Settings(console="off", silent=section.wandb == "offline")
    name = section.name or folder.name
    logger = WandbLogger(name=name, save_dir=folder, id=run_id, project=section.project, **options)
    internals.drop_wandb_option(logger, "anonymous")  # W&B has dropped this option, and warns when it is passed.
    return [*loggers, logger]


def finish_loggers(loggers: list[Logger], status: int) -> None:
    """Lightning leaves a W&B run open, and a sweep's next job would log into it."""
    for logger in loggers:
        if isinstance(logger, WandbLogger) and internals.has_started(logger):
            logger.experiment.finish(status)
