"""Compiles small kernels with Inductor, once enough data has passed to repay the compile time."""

import operator
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qat.support.errors import first_line
from qat.support.pytree import tensors_in
from qat.support.quiet import quietly
from qat.support.torch_private import is_plain

#: A kernel is compiled once it has run on this many elements, which takes about as long as compiling does. So a short
#: job never waits for the compiler, and a long one loses at most twice what it must.
WORTH_COMPILING = 1 << 30
#: The host's work in one uncompiled call, as a number of elements.
_CALL = 1 << 16
_REMEMBERED_SHAPES = 4096


def _kinds(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """Calls of two kinds cannot share a build. A size of 1 is compiled in."""
    return tuple(x if x is None else (x.dtype, x.device, *[size == 1 for size in x.shape]) for x in arguments)


def _packer(result: Tensor | tuple[Tensor, ...] | dict[str, Tensor]) -> Callable[[Sequence[Tensor]], Any]:
    """A function that gives flat outputs the form of `result`."""
    if isinstance(result, dict):
        names = list(result)
        return lambda outputs: dict(zip(names, outputs, strict=True))
    return operator.itemgetter(0) if isinstance(result, Tensor) else tuple


class _Build:
    """A function compiled for all sizes that meet its guards.

    `run` is Inductor's own code. `torch.compile` would check the guards in every call, and go through four wrappers,
    which takes longer than most of these kernels run.
    """

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]) -> None:
        from torch._functorch import config
        from torch._inductor.compile_fx import compile_fx, compile_fx_inner
        from torch._subclasses import FakeTensorMode
        from torch.fx.experimental.proxy_tensor import make_fx
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        def on_tensors(*tensors: Tensor) -> list[Tensor]:
            rest = iter(tensors)
            result = function(*(None if each is None else next(rest) for each in arguments))
            self.pack = _packer(result)
            return tensors_in(result)

        def keep(*args: Any, **kwargs: Any) -> Any:
            self.compiled: Any = compile_fx_inner(*args, **kwargs)
            return self.compiled

        self.kinds, self.sizes = _kinds(arguments), ShapeEnv(duck_shape=False)
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(arguments[0].device.type, enabled=False):
            mode = FakeTensorMode(shape_env=self.sizes)
            self.fakes = [mode.from_tensor(blank, static_shapes=False) for blank in self._blanks(arguments)]
            graph = make_fx(on_tensors, tracing_mode="symbolic")(*self.fakes)
            # torch 2.11 logs a traceback about its cache key, and carries on. The outer cache would skip `keep`.
            with quietly(), config.patch(enable_autograd_cache=False):
                compile_fx(graph, self.fakes, keep, {**options, **_exact_arithmetic()})

    def run(self, tensors: list[Tensor]) -> Any:
        return self.pack(self.compiled.current_callable(tensors))

    @staticmethod
    def _blanks(arguments: Sequence[Any]) -> list[Tensor]:
        return [x.new_empty_strided(x.shape, x.stride()) for x in arguments if x is not None]

    def takes(self, arguments: Sequence[Any]) -> bool:
        if _kinds(arguments) != self.kinds:
            return False
        return self.sizes.evaluate_guards_for_args(self.fakes, self._blanks(arguments), ignore_static=False)


class Kernel:
    """A function of tensors that runs compiled when that pays, and eagerly otherwise.

    The results must have the same bits either way, or a resumed run would differ from an unbroken one. So it may sum
    only integers or in float64. The arguments take no gradient, and the size of the first one decides. Set
    `reads_bytes` if one is uint8 or int8.
    """

    compiler_works = True

    def __init__(self, function: Callable[..., Any], reads_bytes: bool = False) -> None:
        # Inductor's own vector loads of bytes are half as fast as those that the C++ compiler finds.
        self.function, self.options = function, {"cpp.simdlen": 1} if reads_bytes else {}
        self.builds: list[_Build] = []
        #: The build for these sizes. Until there is one: the number of builds that were found not to fit.
        self.by_shapes: dict[Any, Any] = {}
        #: What has run uncompiled since the latest build, by the kind of the arguments.
        self.elements = Counter[Any]()

    def _build_for(self, arguments: Sequence[Any], tried: int) -> Any:
        if build := next((each for each in self.builds[tried:] if each.takes(arguments)), None):
            return build.run
        kinds = _kinds(arguments)
        self.elements[kinds] += arguments[0].numel() + _CALL
        if self.elements[kinds] < WORTH_COMPILING:
            return len(self.builds)
        del self.elements[kinds]
        try:
            self.builds.append(_Build(self.function, arguments, self.options))
        except RuntimeError as error:
            Kernel.compiler_works = False
            warnings.warn(
                f"Fake-quant runs uncompiled, with the same results but slower ({first_line(error)}). "
                "Install a C++ compiler to speed it up.",
                stacklevel=3,
            )
            return len(self.builds)
        return self.builds[-1].run

    def __call__(self, *arguments: Any) -> Any:
        x = arguments[0]
        if torch.compiler.is_compiling() or not (Kernel.compiler_works and is_plain(x)):
            return self.function(*arguments)
        key = (x.device, *[each if each is None else (each.dtype, each.shape, each.stride()) for each in arguments])
        if type(run := self.by_shapes.get(key, 0)) is int:
            if len(self.by_shapes) >= _REMEMBERED_SHAPES:
                self.by_shapes.clear()
            run = self.by_shapes[key] = self._build_for(arguments, run)
            if type(run) is int:
                return self.function(*arguments)
        return run([each for each in arguments if each is not None])


def _exact_arithmetic() -> dict[str, Any]:
    """On GPUs Inductor divides approximately and fuses products into sums, which would round ties otherwise."""
    import torch._inductor

    names = ("division_rounding", "emulate_precision_casts")
    return {option: True for option in torch._inductor.list_options() if option.endswith(names)}


def in_memory_order(x: Tensor) -> Tensor | None:
    """A contiguous view of `x` with dimension 0 first, for either memory format. None if there is none."""
    if x.is_contiguous():
        return x
    if x.dim() > 2 and (channels_last := x.movedim(1, -1)).is_contiguous():
        return channels_last
    return None


def flat(dense: Tensor) -> Tensor:
    """A detached 1-d view of a tensor that has no gaps in memory, in memory order."""
    return dense.detach().as_strided((dense.numel(),), (1,))


def shaped(values: Tensor, like: Tensor) -> Tensor:
    """The inverse of `flat`: gives `values` the shape and the strides of `like`.

    The result is detached, so autograd does not treat it as a view, and it may be changed in place.
    """
    return values.as_strided(like.shape, like.stride()).detach()
