"""One shape for every weighted op: an input, a weight with output channels first, and a bias."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from qat.engine.ops.op import Arguments

PRODUCTS = ("linear", "addmm", "matmul")
LOOKUPS = ("embedding", "embedding_bag")


def stored_operands(arguments: Arguments, left: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """(input, weight, bias) as the model passed them."""
    if arguments.op.name == "addmm":
        return arguments.get("mat1"), arguments.get("mat2"), arguments.get("input")
    if arguments.op.name == "matmul":
        first, second = arguments.get("input"), arguments.get("other")
        return (second, first, None) if left else (first, second, None)
    return arguments.get("input"), arguments.get("weight"), arguments.get("bias")


def swap_channels(weight: Tensor, groups: int) -> Tensor:
    """Between a transposed conv's (in, out / groups, ...) and (out, in / groups, ...), either way."""
    if groups == 1:
        return weight.transpose(0, 1)
    return weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)


class LayerCall:
    def __init__(self, function: Callable[..., Any], arguments: Arguments, left: bool) -> None:
        self.function, self.arguments, self.name = function, arguments, arguments.op.name
        self.input, self.weight, self.bias = stored_operands(arguments, left)
        self.transposed = self.name.startswith("conv_transpose")
        self.groups = arguments.get("groups", 1)
        # W @ x is computed as (x.mT @ W.T).mT.
        self.flipped = left and self.input.dim() > 1
        if self.flipped:
            self.input = self.input.mT
        if self.transposed:
            self.weight = swap_channels(self.weight, self.groups)
        elif self.name in ("addmm", "matmul") and not left:
            self.weight = self.weight.t()

    def pair(self, setting: str, default: int) -> list[int]:
        """A 2-d convolution's setting, for height and width."""
        value = self.arguments.get(setting, default)
        return [value] * 2 if isinstance(value, int) else [value[0], value[-1]]

    def geometry(self) -> tuple[list[int], list[int], list[int]] | None:
        """Stride, padding and dilation, if this is a 2-d convolution of a batch with one group."""
        named_padding = isinstance(self.arguments.get("padding"), str)
        if self.name != "conv2d" or self.groups != 1 or self.input.dim() != 4 or named_padding:
            return None
        return self.pair("stride", 1), self.pair("padding", 0), self.pair("dilation", 1)

    def finish_product(self, output: Tensor) -> Tensor:
        return output.mT.contiguous() if self.flipped else output

    def run(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.name in PRODUCTS:
            return self.finish_product(F.linear(input, weight, bias))
        return self.run_stored(input, swap_channels(weight, self.groups) if self.transposed else weight, bias)

    def run_stored(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Runs a convolution or a lookup on a weight in the op's own layout."""
        self.arguments.set("input", input)
        self.arguments.set("weight", weight)
        if bias is not None:
            self.arguments.set("bias", bias)
        return self.arguments.call(self.function)
