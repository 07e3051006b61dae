"""Runs PEFT's LoRA layers as they will ship: as one layer, with the adapters merged into its weight."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from torch.func import functional_call

from qat.support.errors import ConfigError


def lora_layers(modules: Mapping[str, nn.Module]) -> tuple[str, ...]:
    """The names of the LoRA layers that wrap a plain layer. PEFT itself merges the others."""
    if (lora := sys.modules.get("peft.tuners.lora.layer")) is None:
        return ()
    plain = (lora.Linear, lora.Embedding, lora.Conv1d, lora.Conv2d, lora.Conv3d)
    found: dict[str, Any] = {name: module for name, module in modules.items() if isinstance(module, plain)}
    for name, layer in found.items():
        if layer.lora_variant or any(layer.lora_bias.values()):
            raise ConfigError(
                f"The adapter of {name!r} does more than add to the weight, as DoRA and lora_bias do, so it cannot be "
                "trained merged. Use plain LoRA, or call merge_and_unload() first."
            )
    return tuple(found)


class _Merged:
    """Stands in for one LoRA layer's `forward`, on the instance."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer = self.layer
        if "adapter_names" in kwargs:
            raise ConfigError("A prepared model has one merged weight for a whole batch. Leave out adapter_names=.")
        if layer.merged or layer.disable_adapters:
            return type(layer).forward(layer, *args, **kwargs)
        base = layer.get_base_layer()
        weight = base.weight
        for adapter in (each for each in layer.active_adapters if each in layer.scaling):
            # The adapter has no input of its own to drop values of. Dropping entries adds noise of the same variance.
            weight = weight + layer.lora_dropout[adapter](layer.get_delta_weight(adapter)).to(weight.dtype)
        return functional_call(base, {"weight": weight}, args, kwargs)


class MergedAdapters:
    """The named LoRA layers run merged from now on, until `remove`."""

    def __init__(self, root: nn.Module, names: Iterable[str]) -> None:
        self.layers = [root.get_submodule(name) for name in names]
        for layer in self.layers:
            vars(layer)["forward"] = _Merged(layer)

    def remove(self) -> None:
        for layer in self.layers:
            del vars(layer)["forward"]
