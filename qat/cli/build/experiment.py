"""Builds the LightningModule and the data that a config describes."""

import functools
from dataclasses import dataclass
from importlib import resources
from typing import Any

import torch
import yaml
from lightning.pytorch import LightningModule
from torch import nn

from qat.callbacks.validation import MAX_SAMPLES
from qat.cli.build import targets
from qat.cli.build.mapping import require_recurrent_layers
from qat.cli.config.job import Job
from qat.cli.config.schema import Config
from qat.config.directions import higher_is_better
from qat.config.limits import ON_A_METRIC, Limits
from qat.support.errors import ConfigError
from qat.support.preserve import keeping_random_state
from qat.tasks.task import RecipeTask


@dataclass
class Experiment:
    """The LightningModule that a config describes, and which parts of it to quantize."""

    module: LightningModule
    #: The submodules to quantize, as the callback takes them.
    modules: list[str]
    #: The model that the config names, which `module` may wrap.
    model: nn.Module
    #: The config's sections that the module has no use for.
    unused: tuple[str, ...] = ()


def build_experiment(job: Job, config: Config, facts: dict[str, Any], with_weights: bool) -> Experiment:
    """Without `with_weights` a checkpoint will supply them, so none are downloaded."""
    section = config.model
    if not with_weights and section.get("pretrained") is True and section["_target_"].startswith("qat.tasks."):
        section = {**section, "pretrained": False}
    optimizer = functools.partial(_optimizer, config.optimizer)
    if config.optimizer:
        optimizer([torch.zeros(1, requires_grad=True)])  # A wrong setting shows now, and not once all is loaded.
    with keeping_random_state():  # A `setup` that comes after this may draw a split.
        model = targets.build("model", section, {**facts, "optimizer": optimizer})
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model._target_ gives a {type(model).__name__}. It must give a torch.nn.Module.")
    if not job.from_stored or job.given_under("qconfig"):
        require_recurrent_layers(config.qconfig, model)
    if isinstance(model, LightningModule):
        built = Experiment(model, config.qconfig.only, model, _unused_sections(job, config, type(model).__name__))
    elif config.qconfig.only:
        raise ConfigError("qconfig.only is for a LightningModule. Use qconfig.modules.NAME=float to leave parts out.")
    else:
        built = Experiment(targets.build("task", config.task, model=model, optimizer=optimizer), ["model"], model)
    if monitored(config, built)[0] is None:
        job.refuse(("export.mode",), "no metric is monitored. Add export.monitor=NAME.")
    return built


def _unused_sections(job: Job, config: Config, name: str) -> tuple[str, ...]:
    job.refuse(("task",), f"{name} is a LightningModule, and has its own steps. Leave it out.")
    if "optimizer" in targets.parameters_of("model", config.model) and "optimizer" not in config.model:
        return ("task",)
    remedy = "Set it in the module, or give its constructor an `optimizer` argument."
    job.refuse(("optimizer",), f"{name} configures its own optimizer. {remedy}")
    default = yaml.safe_load((resources.files("qat.conf") / "optimizer" / "adamw.yaml").read_bytes())
    if job.command == "train" and not job.from_stored and config.optimizer != default:
        raise ConfigError(f"The recipe's optimizer has no effect here: {name} configures its own. {remedy}")
    return ("task", "optimizer")


def _optimizer(section: dict[str, Any], params: Any) -> torch.optim.Optimizer:
    return targets.build("optimizer", section, params=list(params))


def monitored(config: Config, experiment: Experiment) -> tuple[str | None, str]:
    """The metric that picks the best checkpoint, and whether its `max` or `min` is best."""
    monitor = config.export.monitor or (
        experiment.module.monitor if isinstance(experiment.module, RecipeTask) else None
    )
    if monitor is None or config.export.mode is not None:
        return monitor, config.export.mode or "max"
    if (higher := higher_is_better(monitor)) is None:
        raise ConfigError(f"Is a higher {monitor} better? Add export.mode=max or export.mode=min.")
    return monitor, "max" if higher else "min"


def export_limits(job: Job, config: Config, experiment: Experiment, has_validation: bool = True) -> dict[str, Any]:
    """The limits that were typed, or that differ from their defaults.

    A checkpoint can be exported without its data. Its stored limits on the metric are then left out.
    """
    monitor, mode = monitored(config, experiment)
    names = {"step_tolerance", "tolerance", "metric_tolerance", "max_drop", "max_error", "runtimes"}
    values = config.export.model_dump(include=names)
    if config.export.monitor is not None or config.export.mode is not None:
        values.update(monitor=monitor, higher_is_better=mode == "max")

    def applies(name: str, value: Any) -> bool:
        if f"export.{'mode' if name == 'higher_is_better' else name}" in job.given:
            return True
        is_chosen = name == "max_drop" and value is None
        return value != getattr(Limits, name) and (has_validation or is_chosen or name not in ON_A_METRIC)

    return {name: value for name, value in values.items() if applies(name, value)}


def max_samples(job: Job, config: Config) -> int | None:
    """`qat evaluate` is there to score the whole validation set."""
    if job.command == "evaluate":
        return config.export.max_samples if "export.max_samples" in job.given else None
    return config.export.max_samples if "max_samples" in config.export.model_fields_set else MAX_SAMPLES
