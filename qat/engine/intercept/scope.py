"""Scopes: wrappers around each module's `forward`, which tell a forward pass what module is running."""

import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import nn

from qat.support.torch_private import BatchNorm, compiled_inside, own_children


class _Thread(threading.local):
    def __init__(self) -> None:
        #: The `Walker` of the forward pass that this thread is in, if any.
        #: It has no default on the class: `torch.compile` in torch 2.11 would read that, not the thread's value.
        self.walker: Any = None


current = _Thread()


class Owner(Protocol):
    """What a scope reports to: the tracer while tracing, and the simulation afterwards."""

    def begin(self, scope: "Scope", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs a module that was called from outside any of the owner's modules."""


def scope_key(module: str, method: str) -> str:
    return module if method == "forward" else f"{module}.{method}()"


class Scope:
    """Replaces one module's `forward`, or a method that `forward` calls, on the instance.

    Forward hooks would miss `self.forward(x)` and `self.encode(x)`, which LightningModules often call. After Ctrl-C,
    they would also never report that the module was left.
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
            # Its own forward hides the op in an autograd function. `ForwardPass` synchronizes it instead.
            return BatchNorm.forward(self.module, *args, **kwargs)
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
    """A scope for each module, except TorchScript ones, whose ops cannot be seen, and `torch.compile` wrappers."""
    return {
        name: Scope(owner, name, module)
        for name, module in modules
        if not isinstance(module, torch.jit.ScriptModule) and compiled_inside(module) is None
    }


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


def helper_methods(module: nn.Module) -> list[str]:
    """The public methods of the class that defines the module's `forward`, since `forward` may be made of them."""
    home = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    if not own_children(module) or home.__module__.startswith("torch."):
        return []
    functions = (name for name, member in vars(home).items() if inspect.isfunction(member))
    return [name for name in functions if not name.startswith("_") and not hasattr(nn.Module, name)]
