"""Compiles small kernels with Inductor, once enough data has passed to repay the compile time."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qat.support.errors import first_line
from qat.support.quiet import quietly

#: In training, the first tensor of this many elements starts the compiler.
WORTH_COMPILING = 1 << 19
#: In evaluation, or with smaller tensors, a kernel is compiled after about 2 billion elements, when compiling starts to
#: pay.
WORTH_COMPILING_IN_ALL = 1 << 31
#: From this size on, an already compiled kernel beats the separate ops.
WORTH_CALLING = 1 << 11
_REMEMBERED_SHAPES = 4096


class _Build:
    """A function compiled for all sizes that meet its guards.

    `torch.compile` would check them in every call, which takes longer than most of these kernels run.
    """

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]) -> None:
        import torch._inductor
        from torch._subclasses import FakeTensorMode
        from torch.fx.experimental.proxy_tensor import make_fx
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        def on_tensors(*tensors: Tensor) -> Any:
            rest = iter(tensors)
            return function(*(None if each is None else next(rest) for each in arguments))

        self.kinds, self.sizes = self._kinds(arguments), ShapeEnv(duck_shape=False)
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(arguments[0].device.type, enabled=False):
            mode = FakeTensorMode(shape_env=self.sizes)
            self.fakes = [mode.from_tensor(blank, static_shapes=False) for blank in self._blanks(arguments)]
            graph = make_fx(on_tensors, tracing_mode="symbolic")(*self.fakes)
            with quietly():  # torch 2.11 logs a traceback about its cache key, and carries on.
                self.run: Any = torch._inductor.compile(graph, self.fakes, {**options, **_exact_division()})  # type: ignore[arg-type]

    @staticmethod
    def _kinds(arguments: Sequence[Any]) -> list[Any]:
        return [x if x is None else (x.dtype, x.device, x.dim()) for x in arguments]

    @staticmethod
    def _blanks(arguments: Sequence[Any]) -> list[Tensor]:
        return [x.new_empty_strided(x.shape, x.stride()) for x in arguments if x is not None]

    def takes(self, arguments: Sequence[Any]) -> bool:
        if self._kinds(arguments) != self.kinds:
            return False
        return self.sizes.evaluate_guards_for_args(self.fakes, self._blanks(arguments), ignore_static=False)


class Kernel:
    """A function of tensors that runs compiled when that pays, and eagerly otherwise, with the same results.

    The arguments take no gradient, and the size of the first one decides. Set `reads_bytes` if one is uint8 or int8.
    """

    compiler_works = True
    #: Whether the latest forward pass was a training step, of which many more will follow.
    training = False

    def __init__(self, function: Callable[..., Any], reads_bytes: bool = False) -> None:
        # Inductor's own vector loads of bytes are half as fast as those that the C++ compiler finds.
        self.function, self.options = function, {"cpp.simdlen": 1} if reads_bytes else {}
        self.builds: list[_Build] = []
        self.by_shapes: dict[Any, Callable[..., Any]] = {}
        self.elements = 0

    def _worth_compiling(self, x: Tensor) -> bool:
        self.elements += x.numel()
        return self.elements > WORTH_COMPILING_IN_ALL or (Kernel.training and x.numel() >= WORTH_COMPILING)

    def _build_for(self, arguments: Sequence[Any]) -> _Build | None:
        build = next((each for each in self.builds if each.takes(arguments)), None)
        if build is None and self._worth_compiling(arguments[0]):
            try:
                self.builds.append(build := _Build(self.function, arguments, self.options))
            except RuntimeError as error:
                Kernel.compiler_works = False
                warnings.warn(
                    f"Fake-quant runs uncompiled, with the same results but slower ({first_line(error)}). "
                    "Install a C++ compiler to speed it up.",
                    stacklevel=3,
                )
        return build

    def __call__(self, *arguments: Any) -> Any:
        x = arguments[0]
        if torch.compiler.is_compiling() or x.numel() < WORTH_CALLING or not Kernel.compiler_works:
            return self.function(*arguments)
        if type(x) is not Tensor or x.is_meta or torch._C._len_torch_dispatch_stack():
            return self.function(*arguments)
        key = (x.device, *(each if each is None else (each.dtype, each.shape, each.stride()) for each in arguments))
        if key not in self.by_shapes:
            if (build := self._build_for(arguments)) is None:
                return self.function(*arguments)
            if len(self.by_shapes) >= _REMEMBERED_SHAPES:
                self.by_shapes.clear()
            self.by_shapes[key] = build.run
        return self.by_shapes[key](*(each for each in arguments if each is not None))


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
    """A detached 1-d view of a tensor that has no gaps in memory, in memory order."""
    return dense.detach().as_strided((dense.numel(),), (1,)).detach()


def shaped(values: Tensor, like: Tensor) -> Tensor:
    """The inverse of `flat`: gives `values` the shape and the strides of `like`.

    The result is detached, so autograd does not treat it as a view, and it may be changed in place.
    """
    return values.as_strided(like.shape, like.stride()).detach()
