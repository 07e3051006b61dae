"""Examples at other sizes, to export with free dimensions and to check that they really are free."""

import itertools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from qat.support.examples import Example
from qat.support.pytree import map_tensors, tensors_in

#: (which of the example's tensors, axis)
Dimension = tuple[int, int]
_MOST_TRIES = 32


def sizes(example: Example) -> dict[Dimension, int]:
    return {(i, axis): n for i, x in enumerate(tensors_in(example)) for axis, n in enumerate(x.shape)}


def resized(example: Example, dimensions: Collection[Dimension], size: int) -> Example:
    """Repeats or drops entries in order, so that token ids, masks and offsets stay valid."""
    position = iter(range(len(tensors_in(example))))

    def resize(x: Tensor) -> Tensor:
        index = next(position)
        for axis in (axis for tensor, axis in dimensions if tensor == index):
            x = x.index_select(axis, torch.arange(size) * x.shape[axis] // size)
        return x

    return map_tensors(resize, example)


def fresh(example: Example) -> Example:
    """A copy for a model that may change its inputs in place."""
    return map_tensors(torch.clone, example)


def enlivened(example: Example) -> Example:
    """Noise in place of each float tensor that is all zeros, at which a wrong weight would not show."""
    generator = torch.Generator().manual_seed(0)

    def enliven(x: Tensor) -> Tensor:
        return torch.rand(x.shape, generator=generator, dtype=x.dtype) if x.is_floating_point() and not x.any() else x

    return map_tensors(enliven, example)


def runs(model: Callable[..., Any], example: Example) -> bool:
    try:
        fresh(example)(model)
    except Exception:  # Any failure means the same: the model does not take this size.
        return False
    return True


def without_unit_batch(model: Callable[..., Any], example: Example) -> Example:
    """Export treats a size of 1 as fixed, so grow the first two axes from 1 where the model allows."""
    for axis in (0, 1):
        ones = [dimension for dimension, n in sizes(example).items() if dimension[1] < 2 and n == 1]
        # A recurrent state has its batch on axis 1, whichever axis the input has it on.
        per_tensor = (list(group) for _, group in itertools.groupby(ones, key=lambda dimension: dimension[0]))
        mixed = itertools.islice(itertools.product(*per_tensor), _MOST_TRIES) if axis == 0 else [ones[:1]]
        for chosen in ([dimension for dimension in ones if dimension[1] == axis], *mixed):
            if chosen and runs(model, grown := resized(example, chosen, 2 + axis)):
                example = grown
                break
    return example


def groups_of(example: Example, free: Collection[Dimension]) -> dict[tuple[int, bool], list[Dimension]]:
    """The free dimensions that probably have to change together, by their size and whether they come first."""
    groups: dict[tuple[int, bool], list[Dimension]] = {}
    for dimension, size in sizes(example).items():
        if dimension in free:
            groups.setdefault((size, dimension[1] == 0), []).append(dimension)
    return groups
