"""Reads `dynamic_shapes=`, in the form that `torch.export` takes it."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.export import Dim

from qat.exporting.capture.dynamic_shapes import Dimension, resized, sizes
from qat.exporting.interface.signature import by_name
from qat.support.errors import ConfigError, nearest
from qat.support.examples import Example
from qat.support.pytree import members, tensors_in
from qat.support.torch_private import assume

_UNBOUNDED = 2**62


class Axis(NamedTuple):
    """A dimension that is declared free."""

    #: Dimensions of one name are equal.
    name: str | None = None
    #: Whether the export fails if the model fixes it.
    is_required: bool = True
    least: int = 0
    most: int = _UNBOUNDED
    #: If it follows from others: its size, given theirs by name.
    formula: Callable[[Mapping[str, Any]], Any] | None = None
    #: What it leaves over when it is divided by the first number, as `32 * Dim(...)` says.
    remainder: tuple[int, int] = (1, 0)

    def bounds(self, name: str) -> Iterator[Any]:
        """What was declared of the size called `name`, as conditions for the file."""
        if self.least > 1:
            yield ["ge", name, self.least]
        if self.most < _UNBOUNDED:
            yield ["le", name, self.most]
        if self.remainder[0] > 1:
            yield ["eq", ["mod", name, self.remainder[0]], self.remainder[1]]


Axes = Mapping[Dimension, Axis]


def _derived(dim: Any, named: Mapping[str, Any]) -> Any:
    return dim.fn(named[dim.root.__name__]) if dim.root.__name__ in named else None


def _remainder(dim: Any) -> tuple[int, int]:
    """Of a derived size such as 4 * n + 1: the divisor, and what the division leaves."""
    factor = int(dim.fn(1) - dim.fn(0))
    return factor, int(dim.fn(0)) % factor


def _axis(dim: Any, size: int, where: str) -> Axis | None:
    if dim is None or dim is Dim.STATIC or (type(dim) is int and dim == size):
        return None
    if not isinstance(dim, Dim | type(Dim.AUTO)):
        raise ConfigError(f"dynamic_shapes has {dim!r} for {where}, of size {size}. Use a torch.export.Dim, or None.")
    axis = Axis(least=int(dim.min or 0), most=int(min(dim.max or _UNBOUNDED, _UNBOUNDED)))
    if isinstance(dim, Dim):
        formula = functools.partial(_derived, dim) if hasattr(dim, "root") else None
        axis = axis._replace(name=dim.__name__, formula=formula)
        if formula:
            axis = axis._replace(remainder=_remainder(dim))
    else:
        axis = axis._replace(is_required=dim.type != Dim.AUTO.type)
    if not axis.least <= size <= axis.most or size % axis.remainder[0] != axis.remainder[1]:
        raise ConfigError(f"In the example, {where} has size {size}, which its Dim does not allow. Change either.")
    return axis


def _per_tensor(value: Any, declared: Any, name: str) -> Iterator[dict[int, Axis]]:
    """The free axes of each tensor in `value`, in order."""
    if declared is None or not tensors_in(value):
        yield from ({} for _ in tensors_in(value))
        return
    is_tensor = isinstance(value, Tensor)
    items = dict(enumerate(value.shape)) if is_tensor else members(value) or {}
    if isinstance(declared, list | tuple) and len(declared) == len(items):
        declared = dict(zip(items, declared, strict=True))
    if not isinstance(declared, Mapping):
        raise ConfigError(f"dynamic_shapes has {declared!r} for {name}. Give a dict, or {len(items)} entries.")
    for key in declared.keys() - items.keys():
        raise ConfigError(f"dynamic_shapes names {key!r}, which {name} lacks. {nearest(str(key), map(str, items))}")
    if is_tensor:
        yield {i: axis for i, dim in declared.items() if (axis := _axis(dim, items[i], f"axis {i} of {name}"))}
        return
    for key, item in items.items():
        yield from _per_tensor(item, declared.get(key), repr(key))


def declared_axes(dynamic_shapes: Any, parameters: list[str], example: Example) -> Axes:
    """`example` is `as_in_file`, and `parameters` are those of the `forward` that it calls."""
    found = _per_tensor(by_name(parameters, example), dynamic_shapes, "the example")
    return {(index, position): axis for index, axes in enumerate(found) for position, axis in axes.items()}


def without_unit_sizes(example: Example, axes: Axes) -> Example:
    """Export treats a size of 1 as fixed, so those that must be free are grown."""
    return resized(
        example, [at for at, size in sizes(example).items() if size == 1 and at in axes and axes[at].is_required], 2
    )


def assume_relations(axes: Axes, tensors: Sequence[Tensor]) -> None:
    """Tells the exporter which sizes are equal, and which follow from others."""
    named: dict[str, Any] = {}
    for (index, position), axis in sorted(axes.items(), key=lambda item: item[1].formula is not None):
        size = tensors[index].shape[position]
        if (expected := axis.formula and axis.formula(named)) is None:
            expected = named.setdefault(axis.name, size) if axis.name else size
        assume(size == expected, functools.partial("the example's sizes do not fit the Dim {!r}".format, axis.name))
