"""A common view of every op with a weight: an input, a weight with its output channels first, and a bias."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from qat.engine.ops.contraction import Contraction, labels_of
from qat.engine.ops.op import Arguments, Weighted


def stored_operands(arguments: Arguments, left: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """(input, weight, bias) as the model passed them. `left`: the weight is the first operand of a product."""
    row = arguments.op.weighted
    assert row is not None
    input, weight = arguments.get(row.input), arguments.get(row.weight)
    return (weight, input, None) if left else (input, weight, arguments.get(row.bias))


def contraction_of(arguments: Arguments, left: bool) -> Contraction | None:
    """None for an op that is no such product, and for `matmul` with a matrix, which needs no rearranging."""
    row = arguments.op.weighted
    if row is None or not row.contracts:
        return None
    input, weight, _ = stored_operands(arguments, left)
    if arguments.op.name == "matmul" and weight.dim() == 2:
        return None
    return Contraction(labels_of(arguments, arguments.get(row.input), arguments.get(row.weight)), input, weight, left)


def stacked_linear(input: Tensor, weight: Tensor) -> Tensor:
    """(groups, rows, inputs) times (groups * outputs, inputs), group by group."""
    return input @ weight.unflatten(0, (input.shape[0], -1)).mT


def swap_output_axis(weight: Tensor, axis: int, groups: int = 1) -> Tensor:
    """Moves the output channels from `axis` to the front, or back. Swapping twice gives the weight again."""
    if axis == 0:
        return weight
    if groups == 1:
        return weight.transpose(0, axis)
    # A grouped transposed convolution: (in, out / groups, ...) becomes (out, in / groups, ...).
    return weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)


class LayerCall:
    """One call of an op with a weight.

    Args:
        function: The torch function that the model called.
        arguments: Its arguments.
        left: Whether the weight is the first operand of a product.
    """

    def __init__(self, function: Callable[..., Any], arguments: Arguments, left: bool) -> None:
        assert arguments.op.weighted is not None
        self.function, self.arguments = function, arguments
        self.row: Weighted = arguments.op.weighted
        self.is_product = self.row.kind == "product"
        self.groups = arguments.get("groups", 1)
        self.input, stored, self.bias = stored_operands(arguments, left)
        #: The input from before its quantizer, where some of its channels bypass that.
        self.unrounded_input: Tensor | None = None
        self.contraction = contraction_of(arguments, left) if self.row.contracts else None
        if self.contraction is not None:
            self.input, self.weight, self.groups = (
                self.contraction.input(),
                self.contraction.weight(),
                self.contraction.groups,
            )
            self.weight_axis, self.flipped = 0, False
            return
        self.weight_axis = 0 if left else self.row.weight_axis
        self.weight = swap_output_axis(stored, self.weight_axis, self.groups)
        # W @ x is computed as (x.mT @ W.T).mT.
        self.flipped = left and self.input.dim() > 1
        if self.flipped:
            self.input = self.input.mT

    @property
    def output_channel_axis(self) -> int:
        """The output's channel axis, counted from the end."""
        return -2 if self.flipped else self.row.channels_at(self.weight.dim())

    @property
    def is_conv2d(self) -> bool:
        return self.row.is_usual_convolution and self.weight.dim() == 4

    def pair(self, setting: str, default: int) -> list[int]:
        """A 2-d convolution's setting, for height and width."""
        value = self.arguments.get(setting, default)
        return [value] * 2 if isinstance(value, int) else [value[0], value[-1]]

    def geometry(self) -> tuple[list[int], list[int], list[int]] | None:
        """Stride, padding and dilation, if this is `F.conv2d` on a batch, with one group."""
        named_padding = isinstance(self.arguments.get("padding"), str)
        if self.function is not F.conv2d or self.groups != 1 or self.input.dim() != 4 or named_padding:
            return None
        return self.pair("stride", 1), self.pair("padding", 0), self.pair("dilation", 1)

    def finish_product(self, output: Tensor) -> Tensor:
        if self.contraction is None:
            return output.mT.contiguous() if self.flipped else output
        result = self.contraction.result(output)
        return result if self.row.addend is None else result + self.arguments.get(self.row.addend)

    def run_in_float(self) -> Tensor:
        """The op as the model called it."""
        return self.arguments.call(self.function)

    def run(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The op on other operands. `weight` has its output channels first."""
        if self.is_product:
            return self.finish_product(
                F.linear(input, weight, bias) if self.groups == 1 else stacked_linear(input, weight)
            )
        return self.run_stored(input, swap_output_axis(weight, self.weight_axis, self.groups), bias)

    def run_stored(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """A convolution or a lookup on other operands. `weight` is in the op's own layout."""
        self.arguments.set(self.row.input, input)
        self.arguments.set(self.row.weight, weight)
        if bias is not None:
            self.arguments.set(self.row.bias, bias)
        return self.arguments.call(self.function)
