"""Builds a kernel with `torch.compile` once a tensor is large enough to repay the wait."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qat.errors import first_line

#: In training, the first tensor of this many elements starts the compiler.
WORTH_COMPILING = 1 << 19
#: Otherwise it starts after this many in all, when going without has cost about as long as compiling takes.
WORTH_COMPILING_IN_ALL = 1 << 31
#: From this size on, an already compiled kernel beats the separate ops despite its guards.
WORTH_CALLING = 1 << 13


class Kernel:
    """A function of tensors that take no gradient. The first decides whether it runs compiled."""

    compiler_works = True
    #: Whether the latest forward pass was a training step, of which many more will follow.
    training = False

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.compiled: Callable[..., Any] | None = None
        self.elements = 0

    def _worth_compiling(self, x: Tensor) -> bool:
        self.elements += x.numel()
        return self.elements > WORTH_COMPILING_IN_ALL or (Kernel.training and x.numel() >= WORTH_COMPILING)

    def __call__(self, x: Tensor, *others: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.function(x, *others)
        if x.numel() < WORTH_CALLING or x.is_meta or not Kernel.compiler_works:
            return self.function(x, *others)
        if self.compiled is None:
            if not self._worth_compiling(x):
                return self.function(x, *others)
            self.compiled = torch.compile(self.function, dynamic=True, options=_exact_division())
        try:
            # One autocast and grad state, or each combination would be compiled anew.
            with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
                return self.compiled(x.detach(), *others)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            Kernel.compiler_works = False
            warnings.warn(
                f"Fake-quant runs uncompiled, with the same results but slower ({first_line(error)}). "
                "Install a C++ compiler to speed it up.",
                stacklevel=2,
            )
            return self.function(x, *others)


def _exact_division() -> dict[str, Any]:
    """On GPUs Inductor divides approximately by default, which would round ties unlike the runtime."""
    import torch._inductor

    return {option: True for option in torch._inductor.list_options() if option.endswith("division_rounding")}


def in_memory_order(x: Tensor) -> Tensor | None:
    """A contiguous view of `x` with dimension 0 first, for either memory format. None if there is none."""
    if x.is_contiguous():
        return x
    if x.dim() > 2 and (channels_last := x.movedim(1, -1)).is_contiguous():
        return channels_last
    return None


def flat(dense: Tensor) -> Tensor:
    return dense.detach().as_strided((dense.numel(),), (1,)).detach()


def shaped(values: Tensor, like: Tensor) -> Tensor:
    """Values in the memory order of `like`. Detached, it is no view to autograd, so it may be changed in place."""
    return values.as_strided(like.shape, like.stride()).detach()
