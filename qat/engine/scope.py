"""Following a forward pass: which module is running, and which ops it calls."""

import inspect
import threading
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from torch import nn
from torch.overrides import TorchFunctionMode

from qat.engine.op import Arguments, Op
from qat.engine.table import look_up


class _Thread(threading.local):
    walker: "Walker | None" = None


current = _Thread()


class Owner(Protocol):
    def begin(self, scope: "Scope", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs a module that was called from outside any of the owner's modules."""


class Scope:
    """Stands in for one module's `forward`, on the instance.

    Hooks would miss `self.forward(x)`, which LightningModules often call, and would stay open after Ctrl-C.
    """

    def __init__(self, owner: Owner, name: str, module: nn.Module) -> None:
        self.owner, self.name, self.module = owner, name, module
        self.replaced: Callable[..., Any] | None = module.__dict__.get("forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        walker = current.walker
        if walker is not None and walker.owner is self.owner:
            return walker.enter(self, args, kwargs)
        return self.owner.begin(self, args, kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        if isinstance(self.module, nn.SyncBatchNorm):
            # Its own forward hides the op in an autograd function. The run synchronises it instead.
            return nn.modules.batchnorm._BatchNorm.forward(self.module, *args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.replaced or type(self.module).forward.__get__(self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    @property
    def __code__(self) -> Any:
        return inspect.unwrap(self.__wrapped__).__code__

    def install(self) -> None:
        self.module.__dict__["forward"] = self

    def remove(self) -> None:
        if self.replaced is None:
            self.module.__dict__.pop("forward", None)
        else:
            self.module.__dict__["forward"] = self.replaced


def scopes_for(owner: Owner, modules: Iterable[tuple[str, nn.Module]]) -> dict[str, Scope]:
    """TorchScript modules get none: their ops cannot be seen, so they run in float."""
    return {name: Scope(owner, name, module) for name, module in modules if not hasattr(module, "_c")}


class Frame:
    """One call of a module. `state` is its place in the plan's flow."""

    def __init__(self, scope: Scope, call: int | None, parent: "Frame | None") -> None:
        self.scope, self.call, self.parent = scope, call, parent
        self.state = None if call is None else ~call
        self.training = scope.module.training
        self.hidden = False


class Walker(TorchFunctionMode):
    """The mode of one forward pass. Tracing and running share it, so they see the same sites."""

    def __init__(self, owner: Owner) -> None:
        super().__init__()
        self.owner = owner
        self.frame: Frame | None = None

    def open(self, scope: Scope) -> tuple[int | None, Op | None]:
        """The id of this call of the module, and the op that stands for all of it, if any."""
        raise NotImplementedError

    def site(self, function: Callable[..., Any], arguments: Arguments, label: str) -> Any:
        """Runs an op that may be quantized."""
        raise NotImplementedError

    def passing(self, function: Callable[..., Any], op: Op | None, args: Any, kwargs: Any) -> Any:
        """Runs an op that never is."""
        return function(*args, **kwargs)

    def within(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outer = current.walker
        current.walker = self
        try:
            with self:
                return function(*args, **kwargs)
        finally:
            current.walker = outer

    def enter(self, scope: Scope, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer = self.frame
        if outer is not None and outer.hidden:
            return scope.forward(*args, **kwargs)
        call, whole = self.open(scope)
        self.frame = Frame(scope, call, outer)
        try:
            if whole is None:
                return scope.forward(*args, **kwargs)
            return self._dispatch(self.frame, scope.forward, whole, args, kwargs)
        finally:
            self.frame = outer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        frame = self.frame
        if frame is None or frame.hidden:
            return func(*args, **kwargs)
        op = look_up(func, args, kwargs)
        if op is not None and op.decomposition is not None:
            return self.within(op.decomposition, *args, **kwargs)
        return self._dispatch(frame, func, op, args, kwargs)

    def _dispatch(self, frame: Frame, function: Any, op: Op | None, args: Any, kwargs: Any) -> Any:
        frame.hidden = True
        try:
            if op is not None and op.role not in ("keeps_range", "float"):
                arguments = Arguments(op, args, kwargs)
                if op.role == "weighted":
                    return self.site(function, arguments, _weighted_label(frame.scope.module, arguments))
                # Arithmetic on scalars, as on losses, and on integers is never a site.
                if any(operand.dim() > 0 for operand in arguments.operands()):
                    return self.site(function, arguments, op.name)
            return self.passing(function, op, args, kwargs)
        finally:
            frame.hidden = False


def _weighted_label(module: nn.Module, arguments: Arguments) -> str:
    """Tells apart the branches of a module that apply the same function to different parameters."""
    for name, parameter in module._parameters.items():
        if name not in ("weight", "bias") and any(parameter is argument for argument in arguments.args):
            return f"{arguments.op.name}:{name}"
    return arguments.op.name
