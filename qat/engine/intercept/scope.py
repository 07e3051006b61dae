"""Following a forward pass: which module is running, and which ops it calls."""

import inspect
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qat.engine.ops.op import Arguments, Op
from qat.engine.ops.table import look_up, tensors_read
from qat.support.pytree import tensors_in


class _Thread(threading.local):
    walker: "Walker | None" = None


current = _Thread()


class Owner(Protocol):
    def begin(self, scope: "Scope", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs a module that was called from outside any of the owner's modules."""


def scope_key(module: str, method: str) -> str:
    return module if method == "forward" else f"{module}.{method}()"


class Scope:
    """Stands in for one module's `forward`, or for a method that `forward` calls, on the instance.

    Hooks would miss `self.forward(x)` and `self.encode(x)`, which LightningModules often call, and would stay
    open after Ctrl-C.
    """

    def __init__(self, owner: Owner, name: str, module: nn.Module, method: str = "forward") -> None:
        self.owner, self.name, self.module, self.method = owner, name, module, method
        self.key = scope_key(name, method)
        self.replaced: Callable[..., Any] | None = module.__dict__.get(method)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        walker = current.walker
        if walker is not None and walker.owner is self.owner:
            return walker.enter(self, args, kwargs)
        return self.owner.begin(self, args, kwargs)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        if isinstance(self.module, nn.SyncBatchNorm):
            # Its own forward hides the op in an autograd function. The run synchronises it instead.
            return nn.modules.batchnorm._BatchNorm.forward(self.module, *args, **kwargs)
        return getattr(type(self.module), self.method)(self.module, *args, **kwargs)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.replaced or getattr(type(self.module), self.method).__get__(self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    @property
    def __code__(self) -> Any:
        return inspect.unwrap(self.__wrapped__).__code__

    def install(self) -> None:
        self.module.__dict__[self.method] = self

    def remove(self) -> None:
        if self.replaced is None:
            self.module.__dict__.pop(self.method, None)
        else:
            self.module.__dict__[self.method] = self.replaced


def scopes_for(owner: Owner, modules: Iterable[tuple[str, nn.Module]]) -> dict[str, Scope]:
    """A TorchScript module gets none, as its ops cannot be seen. Nor does the shell of `torch.compile`."""
    visible = ((n, m) for n, m in modules if not isinstance(m, torch.jit.ScriptModule) and not is_compile_shell(m))
    return {name: Scope(owner, name, module) for name, module in visible}


@contextmanager
def following(owner: Owner, modules: dict[str, nn.Module]) -> Iterator[None]:
    """Sends the calls of the modules and of their helper methods to `owner`, for the length of the block."""
    scopes = list(scopes_for(owner, modules.items()).values())
    scopes += [Scope(owner, s.name, s.module, method) for s in scopes for method in helper_methods(s.module)]
    try:
        for scope in scopes:
            scope.install()
        yield
    finally:
        for scope in scopes:
            scope.remove()


def is_compile_shell(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules


def helper_methods(module: nn.Module) -> list[str]:
    """The public methods that are written beside the module's `forward`, and so may be parts of it."""
    home = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    if not module._modules or home.__module__.startswith("torch."):
        return []
    functions = (name for name, member in vars(home).items() if inspect.isfunction(member))
    return [name for name in functions if not name.startswith("_") and not hasattr(nn.Module, name)]


class Frame:
    """One call of a module. `state` is its place in the plan's flow."""

    def __init__(self, scope: Scope, call: int | None, parent: "Frame | None") -> None:
        self.scope, self.call, self.parent = scope, call, parent
        self.state = None if call is None else ~call
        self.training = scope.module.training
        self.hidden = False
        #: In a module that caches a table: the tensors that come from this call's arguments. Otherwise None.
        self.from_input: list[Tensor] | None = None

    def note_from_input(self, value: Any) -> None:
        if self.from_input is not None:
            self.from_input.extend(tensors_in(value))

    def builds_table(self, function: Any, op: Op | None, args: Any, kwargs: Any) -> bool:
        """Whether the op reads nothing of the call's arguments, in a module that caches a table.

        Such an op may run in the first call only. It is never a site, so that all calls have the same sites.
        """
        if self.from_input is None:
            return False
        tensors = tensors_read(op.name if op else getattr(function, "__name__", ""), args, kwargs)
        if (
            op is not None
            and op.role in ("weighted", "recurrent")
            and any(isinstance(t, nn.Parameter) for t in tensors)
        ):
            return False
        return not any(tensor is known for tensor in tensors for known in self.from_input)


class Walker(TorchFunctionMode):
    """The mode of one forward pass. Tracing and running share it, so they see the same sites."""

    def __init__(self, owner: Owner, caching: Collection[str] = ()) -> None:
        super().__init__()
        self.owner = owner
        #: The scopes whose first call runs other ops than later ones, to fill a cache.
        self.caching = caching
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

    def within(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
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
        if scope.key in self.caching:
            self.frame.from_input = tensors_in((args, kwargs))
        try:
            if whole is None:
                result = scope.forward(*args, **kwargs)
            else:
                result = self._dispatch(self.frame, scope.forward, whole, args, kwargs)
        finally:
            self.frame = outer
        if outer is not None:
            outer.note_from_input(result)
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        frame = self.frame
        if frame is None or frame.hidden:
            return func(*args, **kwargs)
        op = look_up(func, args, kwargs)
        if op is not None and op.decomposition is not None:
            return self.within(op.decomposition, *args, **kwargs)
        if frame.from_input is None:
            return self._dispatch(frame, func, op, args, kwargs)
        if frame.builds_table(func, op, args, kwargs):
            return self._dispatch(frame, func, None, args, kwargs)
        result = self._dispatch(frame, func, op, args, kwargs)
        frame.note_from_input(args[0] if func is Tensor.__setitem__ else result)
        return result

    def _dispatch(self, frame: Frame, function: Any, op: Op | None, args: Any, kwargs: Any) -> Any:
        frame.hidden = True
        try:
            if op is not None and op.role not in ("keeps_range", "float"):
                arguments = Arguments(op, args, kwargs)
                # Arithmetic on scalars, as on losses, and on integers is never a site.
                if op.role == "weighted" or any(operand.dim() > 0 for operand in arguments.operands()):
                    return self.site(function, arguments, _label(frame.scope.module, arguments))
            return self.passing(function, op, args, kwargs)
        finally:
            frame.hidden = False


#: Ends the label of arithmetic on another module's parameter, as pruning and weight hooks do it.
ON_PARAMETER = ":a parameter"


def _label(module: nn.Module, arguments: Arguments) -> str:
    """Tells apart the branches of a module that apply the same function to different parameters."""
    op = arguments.op
    if op.role == "own_range" or op.role == "weighted":
        for name, parameter in module._parameters.items():
            if parameter is not None and any(parameter is argument for argument in arguments.args):
                return op.name if name in ("weight", "bias") else f"{op.name}:{name}"
    if op.name in ("add", "mul") and any(isinstance(argument, nn.Parameter) for argument in arguments.args):
        return op.name + ON_PARAMETER
    return op.name
