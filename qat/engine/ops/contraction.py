"""A product of an input and a weight over any axes, as `einsum` writes it, rearranged into a linear layer."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from qat.engine.ops.op import Arguments

#: A label for each axis of the first operand, of the second, and of the result.
Labels = tuple[list[Any], list[Any], list[Any]]


def _of_einsum(equation: str, ranks: Sequence[int]) -> Labels:
    operands, arrow, result = equation.replace(" ", "").replace("...", ".").partition("->")
    terms = operands.split(",")
    widths = [rank - len(term) + 1 if "." in term else 0 for term, rank in zip(terms, ranks, strict=True)]
    if not arrow:
        result = "." + "".join(
            sorted(letter for letter in operands if letter.isalpha() and operands.count(letter) == 1)
        )

    def labels(term: str, width: int) -> list[Any]:
        return [label for letter in term for label in (range(-width, 0) if letter == "." else [letter])]

    return labels(terms[0], widths[0]), labels(terms[1], widths[1]), labels(result, max(widths))


def _of_tensordot(dims: Any, ranks: Sequence[int]) -> Labels:
    summed = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    first, second = list(range(ranks[0])), list(range(ranks[0], sum(ranks)))
    for left, right in zip(*summed, strict=True):
        second[right] = first[left]
    return first, second, [label for label in first + second if (label in first) != (label in second)]


def labels_of(arguments: Arguments, first: Tensor, second: Tensor) -> Labels:
    ranks = (first.dim(), second.dim())
    if arguments.op.name == "tensordot":
        return _of_tensordot(arguments.get("dims", 2), ranks)
    if arguments.op.name == "einsum":
        return _of_einsum(arguments.get("equation"), ranks)
    left, right = "...mk" if ranks[0] > 1 else "k", "...kn" if ranks[1] > 1 else "k"
    return _of_einsum(f"{left},{right}->...{'m' * (ranks[0] > 1)}{'n' * (ranks[1] > 1)}", ranks)


def multiplications(labels: Labels, first: Tensor, second: Tensor) -> int:
    sizes: dict[Any, int] = {}
    for label, size in zip(labels[0] + labels[1], (*first.shape, *second.shape), strict=True):
        sizes[label] = max(size, sizes.get(label, 0))
    return math.prod(sizes.values())


class Contraction:
    """The weight becomes (groups * outputs, inputs). A group is one matrix of a stack, such as one expert.

    With one group, the input becomes (..., inputs). With more, it becomes (groups, rows, inputs).
    """

    def __init__(self, labels: Labels, input: Tensor, weight: Tensor, left: bool) -> None:
        self.of_input, of_weight = (labels[1], labels[0]) if left else labels[:2]
        self.of_result, self.stored_input = labels[2], input
        # A weight's axis of size 1 is only there to broadcast over the input's.
        broadcast = [
            i for i, a in enumerate(of_weight) if weight.shape[i] == 1 and a in self.of_input and a in labels[2]
        ]
        self.of_weight = [label for axis, label in enumerate(of_weight) if axis not in broadcast]
        self.stored_weight = weight.squeeze(broadcast) if broadcast else weight
        self.sizes = dict(zip(self.of_weight, self.stored_weight.shape, strict=True))
        self.stacked = [a for a in self.of_weight if a in self.of_input and a in self.of_result]
        self.summed = [a for a in self.of_input if a in self.of_weight and a not in self.of_result]
        self.outputs = [a for a in self.of_result if a in self.of_weight and a not in self.of_input]
        self.rows = [a for a in self.of_input if a in self.of_result and a not in self.of_weight]
        self.groups = math.prod(self.sizes[label] for label in self.stacked)

    @property
    def is_linear_layer(self) -> bool:
        """Whether it is one at all. A diagonal, a sum over one operand, or a product with nothing to sum is not."""
        shared = len(self.stacked) + len(self.summed)
        complete = (shared + len(self.rows), shared + len(self.outputs)) == (len(self.of_input), len(self.of_weight))
        distinct = all(len(set(labels)) == len(labels) for labels in (self.of_input, self.of_weight))
        sizes = dict(zip(self.of_input, self.stored_input.shape, strict=True))
        fits = all(sizes[label] == self.sizes[label] for label in self.summed)
        return bool(complete and distinct and fits and self.summed and self.outputs)

    @property
    def moves_channels(self) -> bool:
        """Whether the input's or the result's channels are anywhere else than on its last axis."""
        plain = self.of_input == self.rows + self.summed and self.of_result == self.rows + self.outputs
        return not (plain and len(self.summed) == len(self.outputs) == 1)

    def weight(self) -> Tensor:
        ordered = self.stored_weight.permute(
            [self.of_weight.index(a) for a in self.stacked + self.outputs + self.summed]
        )
        return ordered.reshape(-1, math.prod(self.sizes[label] for label in self.summed))

    def input(self) -> Tensor:
        x = self.stored_input.permute([self.of_input.index(a) for a in self.stacked + self.rows + self.summed])
        x = x.flatten(-len(self.summed))
        self.row_sizes = x.shape[len(self.stacked) : -1]
        if not self.stacked:
            return x
        x = x.expand(*(self.sizes[label] for label in self.stacked), *x.shape[len(self.stacked) :])
        return x.reshape(self.groups, math.prod(self.row_sizes), x.shape[-1])

    def result(self, output: Tensor) -> Tensor:
        """Takes the linear layer's output for `input()`."""
        stacked, outputs = ([self.sizes[label] for label in labels] for labels in (self.stacked, self.outputs))
        order = self.stacked + self.rows + self.outputs
        output = output.reshape(*stacked, *self.row_sizes, *outputs)
        return output.permute([order.index(label) for label in self.of_result]).contiguous()
