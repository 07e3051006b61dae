"""Between transformers' cache objects and the tensors that a file has for them."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

#: For each layer its `key` and its `value`, each of (batch, heads, tokens, features).
Layers = list[dict[str, Tensor]]


def filled(cache: Any, layers: Iterable[Mapping[str, Tensor]]) -> Any:
    """Makes the cache hold these tensors, without a copy. It keeps all tokens: a sliding window is left to the mask."""
    cache.layers = []
    for tensors in layers:
        cache.layers.append(layer := DynamicLayer())
        layer.keys, layer.values = tensors["key"], tensors["value"]
        layer.device, layer.is_initialized = layer.keys.device, True
    return cache


def cache_of(layers: Iterable[Mapping[str, Tensor]]) -> Any:
    return filled(DynamicCache(), layers)


def layers_of(cache: Any) -> Layers:
    return [{"key": layer.keys, "value": layer.values} for layer in cache.layers]
