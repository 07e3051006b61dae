"""Finds and replaces the tensors in a model's inputs and outputs.

torch's pytree treats an unregistered dataclass as one leaf, and models return those all the time.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

PLAIN = (type(None), bool, int, float, str)


def members(value: Any) -> dict[Any, Any] | None:
    """A container's items by key, field name or position. None for anything else."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def named_tensors(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
        return
    for key, member in (members(value) or {}).items():
        if not isinstance(member, PLAIN):
            yield from named_tensors(member, (*path, key))


def plain_values(value: Any, path: tuple[Any, ...] = ()) -> dict[str, Any]:
    """The numbers, strings and Nones in a structure, by their dotted paths."""
    if isinstance(value, PLAIN):
        return {".".join(map(str, path)): value}
    items = (members(value) or {}).items()
    return {name: plain for key, item in items for name, plain in plain_values(item, (*path, key)).items()}


def tensors_in(value: Any) -> list[Tensor]:
    return [tensor for _, tensor in named_tensors(value)]


def map_tensors(function: Callable[[Any], Any], value: Any, kind: type = Tensor) -> Any:
    """A copy of the structure with each tensor, or each holder of that `kind`, replaced in order."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, Tensor) or not tensors_in(value):
        return value
    mapped = {key: map_tensors(function, member, kind) for key, member in (members(value) or {}).items()}
    if isinstance(value, tuple | list):
        build: Any = getattr(value, "_make", type(value))
        return build(mapped.values())
    result = copy.copy(value)
    for key, member in mapped.items():
        if isinstance(value, Mapping):
            result[key] = member
        else:
            object.__setattr__(result, key, member)
    return result
