"""Per-channel constants that a model computes from its own tensors, such as a frozen batch norm's scale and shift.

The model computes them only after the layer that they fold into. So the plan stores how, as a formula in postfix:
`("@bn.weight", "@bn.running_var", 1e-05, "add", "rsqrt", "mul")`.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

Formula = tuple[str | float, ...]
#: An op of `BINARY`, and the constant that is its second operand.
AffineStep = tuple[str, Formula]
BINARY: dict[str, Callable[[Any, Any], Any]] = {
    **{"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv, "pow": operator.pow}
}
UNARY = {name: getattr(torch, name) for name in ("sqrt", "rsqrt", "reciprocal", "exp", "neg", "abs", "sigmoid", "tanh")}
#: The spellings of the two affine ops that are never sites.
UNPLANNED = {
    **{getattr(home, name): "sub" for home in (torch, Tensor) for name in ("sub", "subtract")},
    **{getattr(home, name): "div" for home in (torch, Tensor) for name in ("div", "divide", "true_divide")},
    **{Tensor.sub_: "sub", Tensor.__sub__: "sub", Tensor.__isub__: "sub"},
    **{Tensor.div_: "div", Tensor.__truediv__: "div", Tensor.__itruediv__: "div"},
}


def _tensor(token: str, root: nn.Module) -> Any:
    module, _, name = token[1:].rpartition(".")
    return getattr(root.get_submodule(module), name)


def tensors_of(steps: Sequence[AffineStep], root: nn.Module) -> list[Tensor]:
    """The model's tensors that the steps read."""
    return [_tensor(str(token), root) for _, formula in steps for token in formula if str(token).startswith("@")]


def evaluate(formula: Formula, root: nn.Module) -> Tensor:
    """The constant as a vector in fp32."""
    stack: list[Any] = []
    for token in formula:
        if not isinstance(token, str):
            stack.append(token)
        elif token in UNARY:
            stack.append(UNARY[token](stack.pop()))
        elif token in BINARY:
            second = stack.pop()
            stack.append(BINARY[token](stack.pop(), second))
        else:
            tensor = _tensor(token, root)
            # A sharded module gathers its parameters only once it runs, which is after the layer.
            stack.append((tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).flatten().float())
    return stack.pop()


def as_affine(steps: Sequence[AffineStep], root: nn.Module, channels: int) -> tuple[Tensor, Tensor]:
    """(gain, shift), each (channels,), such that the steps in turn compute `x * gain + shift`."""
    gain: Any = None
    for op, formula in steps:
        constant = evaluate(formula, root)
        if gain is None:
            gain, shift = constant.new_ones(channels), constant.new_zeros(channels)
        shift = BINARY[op](shift, constant)
        gain = BINARY[op](gain, constant) if op in ("mul", "div") else gain
    return gain, shift
