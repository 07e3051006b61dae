"""Builds the LightningModule and the data that a config describes."""

import functools
import inspect
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any

import torch
import yaml
from lightning.pytorch import LightningDataModule, LightningModule
from torch import nn

from qat.cli import targets
from qat.cli.schema import Config, Grid, QConfigs, Rule
from qat.config.mapping import QConfigMapping
from qat.config.qconfig import PARTS, QConfig
from qat.engine.examples import Example
from qat.engine.structure import map_tensors
from qat.errors import ConfigError, DataError
from qat.tasks.classification import Classification, split_batch

#: What a data module may tell a model's constructor.
_DATA_FACTS = ("num_classes", "in_channels")


@dataclass
class Experiment:
    module: LightningModule
    #: The submodules to quantize, as the callback takes them.
    modules: list[str]
    #: The model that the config names, which `module` may wrap.
    model: nn.Module


def _qconfig(rule: Rule, defaults: Rule) -> QConfig | None:
    inherited, own = (each.model_dump(include=set(Rule.model_fields), exclude_unset=True) for each in (defaults, rule))
    if inherited.get("scheme") == "float":
        del inherited["scheme"]
    settings = inherited | own
    scheme = settings.pop("scheme", "auto")
    if scheme in ("float", "float16"):
        return None if scheme == "float" else QConfig.float16()
    layer = {key: value for key, value in settings.items() if key in Grid.model_fields and key != "fixed_range"}
    for name in settings.keys() & PARTS:
        settings[name] = None if settings[name] is None else QConfig.static(**(layer | settings[name]))
    if scheme in ("auto", "static"):
        # Only a static recurrent layer has parts, so naming one asks for that.
        return replace(QConfig.static(**settings), scheme="static" if settings.keys() & PARTS else scheme)
    for_weights = settings.keys() & inspect.signature(QConfig.dynamic).parameters.keys()
    return getattr(QConfig, scheme)(**{key: settings[key] for key in for_weights})


def mapping_from(section: QConfigs) -> QConfigMapping:
    mapping = QConfigMapping().set_global(_qconfig(section, section))
    setters = (mapping.set_object_type, mapping.set_module_name_regex, mapping.set_module_name)
    for setter, rules in zip(setters, (section.types, section.patterns, section.modules), strict=True):
        for name, rule in rules.items():
            setter(name, _qconfig(rule, section))
    for call in section.calls:
        mapping.set_module_name_object_type_order(call.module, call.type, call.index, _qconfig(call.qconfig, section))
    return mapping


def build_data(config: Config) -> LightningDataModule | None:
    if not config.data:
        return None
    data = targets.build("data", config.data)
    if not isinstance(data, LightningDataModule):
        raise ConfigError(f"data._target_ gives a {type(data).__name__}. It must give a LightningDataModule.")
    return data


def set_up(data: LightningDataModule | None) -> dict[str, Any]:
    """Loads the data, and returns what a model may want to know about it."""
    if data is not None:
        data.prepare_data()
        data.setup("fit")
    return {name: int(getattr(data, name)) for name in _DATA_FACTS if getattr(data, name, None) is not None}


def build_experiment(config: Config, facts: dict[str, Any], with_weights: bool) -> Experiment:
    """Without `with_weights` a checkpoint will supply them, so none are downloaded."""
    section = config.model
    if not with_weights and section.get("pretrained") is True and section["_target_"].startswith("qat.tasks."):
        section = {**section, "pretrained": False}
    optimizer = functools.partial(_optimizer, config.optimizer)
    optimizer([torch.zeros(1, requires_grad=True)])  # A wrong setting shows now, and not once all is loaded.
    model = targets.build("model", section, {**facts, "optimizer": optimizer})
    if isinstance(model, LightningModule):
        default = yaml.safe_load((resources.files("qat.conf") / "optimizer" / "adamw.yaml").read_bytes())
        if config.optimizer != default and "optimizer" not in inspect.signature(type(model)).parameters:
            warnings.warn(f"optimizer.* has no effect: {type(model).__name__} configures its own.", stacklevel=1)
        return Experiment(model, config.qconfig.only, model)
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model._target_ gives a {type(model).__name__}. It must give a torch.nn.Module.")
    if config.qconfig.only:
        raise ConfigError("qconfig.only is for a LightningModule. Use qconfig.modules.NAME=float to leave parts out.")
    return Experiment(targets.build("task", config.task, model=model, optimizer=optimizer), ["model"], model)


def _optimizer(section: dict[str, Any], params: Any) -> torch.optim.Optimizer:
    return targets.build("optimizer", section, params=list(params))


def example_for(experiment: Experiment, data: LightningDataModule | None) -> Example | None:
    """One sample of the training data, or None if the module brings its own example."""
    if experiment.module.example_input_array is not None:
        return None
    if data is None:
        raise ConfigError("With data=none, the LightningModule needs an example_input_array.")
    loader: Any = data.train_dataloader()
    if (batch := next(iter(loader), None)) is None:
        raise DataError("The training data is empty, or smaller than one batch. Lower data.batch_size.")
    if experiment.model is not experiment.module or isinstance(batch, Mapping):
        example = split_batch(batch)[0]
    else:
        example = Example((batch[0] if isinstance(batch, tuple | list) else batch,), {})
    return map_tensors(lambda x: x[:1].clone() if x.dim() else x, example)


def monitored(config: Config, experiment: Experiment) -> tuple[str | None, str]:
    """The metric that picks the best checkpoint, and whether its `max` or `min` is best."""
    monitor = config.export.monitor or ("val/accuracy" if isinstance(experiment.module, Classification) else None)
    if monitor is not None and config.export.mode is None and not re.search("acc|loss", monitor):
        raise ConfigError(f"Is a higher {monitor} better? Add export.mode=max or export.mode=min.")
    return monitor, config.export.mode or ("min" if "loss" in (monitor or "") else "max")


def export_limits(config: Config, experiment: Experiment) -> dict[str, Any]:
    monitor, mode = monitored(config, experiment)
    limits = config.export.model_dump(include={"tolerance", "metric_tolerance", "max_drop", "runtimes"})
    return {**limits, "monitor": monitor, "higher_is_better": mode == "max"}
