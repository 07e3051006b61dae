"""The `qconfig` section, as a `QConfigMapping`."""

import inspect
from dataclasses import replace

from torch import nn

from qat.cli.config import effects
from qat.cli.config.schema import Grid, QConfigs, Rule
from qat.config.mapping import QConfigMapping
from qat.config.qconfig import PARTS, QConfig
from qat.support.errors import ConfigError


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
    for_weights -= {"equalize"} if scheme == "weight_only" else set()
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


def require_recurrent_layers(section: QConfigs, model: nn.Module) -> None:
    if not any(isinstance(module, nn.RNNBase | nn.RNNCellBase) for module in model.modules()):
        for key, rule in (("qconfig", section), *effects.rules_in(section)):
            if recurrent_settings := rule.model_fields_set & {*PARTS, "split_gates"}:
                name = min(recurrent_settings)
                raise ConfigError(f"{key}.{name} has no effect here: the model has no recurrent layer. Leave it out.")
