"""Examples at other sizes, to export with free dimensions and to check that they really are free."""

import itertools
from collections.abc import Callable, Collection, Iterator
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


def other_sizes(example: Example, free: dict[Dimension, list[int]]) -> Iterator[tuple[list[Dimension], Example]]:
    """The example with one group of free dimensions changed, for each group of equal size. `free` adds sizes."""
    groups: dict[tuple[int, bool], list[Dimension]] = {}
    for dimension, size in sizes(example).items():
        if dimension in free:
            groups.setdefault((size, dimension[1] == 0), []).append(dimension)
    for (size, leading), group in groups.items():
        # Odd, even and smaller sizes take different branches of padding and pooling code.
        usual = (1, 3 if size != 3 else 4) if leading else (size + 1, size + size // 2, (size + 1) // 2)
        for other in sorted({*usual, *(n for dimension in group for n in free[dimension])}):
            yield group, resized(example, group, other)
        # Sizes that must agree may sit on different axes, as a length does in an input and its square mask.
        if leading and (size, False) in groups:
            yield groups[size, False], resized(example, group + groups[size, False], size + 1)
