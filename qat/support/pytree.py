"""Finds and replaces the tensors in a model's inputs and outputs.

torch's pytree treats an unregistered dataclass as one leaf, and models return those all the time.
"""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from types import MappingProxyType, ModuleType
from typing import Any

from torch import SymBool, SymFloat, SymInt, Tensor, nn
from torch.nn.utils.rnn import PackedSequence

PLAIN = (type(None), bool, int, float, str)
#: What numbers become under `torch.export`.
SYMBOLIC = (SymInt, SymFloat, SymBool)
#: How many plain objects may lie inside each other. Anything deeper is taken as one value.
_DEEPEST_OBJECT = 8
_CODE = (type, ModuleType, nn.Module, functools.partial)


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


def leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Everything in a structure that is no container, with its path."""
    if isinstance(value, Tensor) or (items := members(value)) is None:
        yield path, value
        return
    for key, item in items.items():
        yield from leaves(item, (*path, key))


def tensors_in(value: Any) -> list[Tensor]:
    return [tensor for _, tensor in named_tensors(value)]


def map_tensors(function: Callable[[Any], Any], value: Any, kind: type = Tensor) -> Any:
    """A copy of the structure with each tensor, or each holder of that `kind`, replaced in order."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, Tensor) or not tensors_in(value):
        return value
    items = (members(value) or {}).items()
    return _rebuilt(value, {key: map_tensors(function, member, kind) for key, member in items})


def _rebuilt(container: Any, items: dict[Any, Any]) -> Any:
    if isinstance(container, tuple | list):
        build: Any = getattr(container, "_make", type(container))
        return build(items.values())
    result = dict(container) if isinstance(container, MappingProxyType) else copy.copy(container)
    for key, member in items.items():
        assign(result, key, member)
    return result


def assign(holder: Any, key: Any, value: Any) -> None:
    """Sets an item of a mapping or a list, or an attribute of anything else."""
    if isinstance(holder, Mapping | list):
        holder[key] = value  # type: ignore[index]
    else:
        object.__setattr__(holder, key, value)


class Opened(dict[str, Any]):
    """The attributes of a plain object, such as a KV cache, so that the functions above see its tensors."""

    original: Any


def attributes(value: Any) -> dict[str, Any]:
    """A plain object's attributes, in slots too. Code, modules and enum members have none."""
    if isinstance(value, (*PLAIN, Tensor, Enum, *SYMBOLIC, *_CODE)) or inspect.isroutine(value):
        return {}
    slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
    in_slots = {name: getattr(value, name) for name in slots if not name.startswith("__") and hasattr(value, name)}
    return {**in_slots, **getattr(value, "__dict__", {})}


def _with_members(function: Callable[[Any], Any], container: Any, items: dict[Any, Any]) -> Any:
    """Lists and dicts are always copied, since a model may add to them."""
    mapped = {key: function(member) for key, member in items.items()}
    same = type(container) not in (list, dict) and all(mapped[key] is member for key, member in items.items())
    return container if same else _rebuilt(container, mapped)


def opened(value: Any, outer: tuple[int, ...] = ()) -> Any:
    """The structure with an `Opened` in place of each plain object. `outer` has the ids of the objects around it."""
    if isinstance(value, PackedSequence) or id(value) in outer:
        return value
    if (items := members(value)) is not None:
        return _with_members(lambda member: opened(member, outer), value, items)
    if len(outer) >= _DEEPEST_OBJECT or not (items := attributes(value)):
        return value
    result = Opened({name: opened(member, (*outer, id(value))) for name, member in items.items()})
    result.original = value
    return result


def closed(value: Any) -> Any:
    """The inverse of `opened`. The objects are copies, which a model may change."""
    if isinstance(value, Opened):
        return _rebuilt(value.original, {name: closed(member) for name, member in value.items()})
    return value if (items := members(value)) is None else _with_members(closed, value, items)
