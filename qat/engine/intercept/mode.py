"""The `TorchFunctionMode` that sees every op of a forward pass, and tracks which module call it belongs to."""

from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qat.engine.intercept.scope import Scope, current
from qat.engine.intercept.site_lookup import Flow
from qat.engine.ops.op import Arguments, Op
from qat.engine.ops.table import BY_FUNCTION, look_up, tensors_read
from qat.support.pytree import tensors_in
from qat.support.torch_private import own_parameters

#: The labels of arithmetic on another module's parameter, as pruning and weight hooks do it.
ON_A_PARAMETER = {"add": "add:a parameter", "mul": "mul:a parameter"}


class Frame:
    """One running call of a module. `call` is its id in the plan, and `state` its position in `site_lookup.Flow`."""

    def __init__(self, scope: Scope, call: int | None, parent: "Frame | None") -> None:
        self.scope, self.call, self.parent = scope, call, parent
        self.state = None if call is None else ~call
        self.training = scope.module.training
        #: Set while an op runs, so that the ops inside it are not taken for sites.
        self.hidden = False
        #: In a module that caches a table: the tensors that come from this call's arguments. Otherwise None.
        self.from_input: list[Tensor] | None = None

    def advance(self, flow: Flow, label: str) -> int | None:
        """The id of the site or call that comes next under that label. None if there is none."""
        found = None if self.state is None else flow.follow(self.state, self.training, label)
        if found is not None:
            self.state = found
        return found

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
    """Follows one forward pass, op by op. Tracing and simulation both subclass it, so they see the same sites.

    Args:
        owner: Only the scopes with this owner are part of the pass.
        caching: The keys of the scopes whose first call fills a cache, and so runs other ops than later calls.
        passing_ops: The ops of the table that are no sites in this pass.
    """

    def __init__(self, owner: object, caching: Collection[str] = (), passing_ops: Collection[str] = ()) -> None:
        super().__init__()
        self.owner = owner
        self.caching, self.passing_ops = caching, passing_ops
        self.frame: Frame | None = None

    def open(self, scope: Scope) -> tuple[int | None, Op | None]:
        """Called on entering a module. Returns the call's id, and the op that stands for the whole module, if any."""
        raise NotImplementedError

    def site(self, function: Callable[..., Any], arguments: Arguments, label: str) -> Any:
        """Runs an op that may be quantized."""
        raise NotImplementedError

    def passing(self, function: Callable[..., Any], op: Op | None, args: Any, kwargs: Any) -> Any:
        """Runs an op that is never quantized."""
        return function(*args, **kwargs)

    def watches_other_ops(self) -> bool:
        """Whether `passing` must see the functions that are not in the table."""
        return True

    def within(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls the function as a part of this pass."""
        outer = current.walker
        current.walker = self
        try:
            with self:
                return function(*args, **kwargs)
        finally:
            current.walker = outer

    def enter(self, scope: Scope, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs a module's method in a new frame."""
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
        if func not in BY_FUNCTION and frame.from_input is None and not self.watches_other_ops():
            return func(*args, **kwargs)  # Most calls end here, such as those of `x.shape`.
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
            if op is not None and op.role not in ("keeps_range", "float") and op.name not in self.passing_ops:
                arguments = Arguments(op, args, kwargs)
                if op.role == "weighted" or arguments.has_activation():
                    return self.site(function, arguments, _label(frame.scope.module, arguments))
            return self.passing(function, op, args, kwargs)
        finally:
            frame.hidden = False


def _label(module: nn.Module, arguments: Arguments) -> str:
    """What a site is looked up by: the op's name, and which parameter it reads if the module has several."""
    op = arguments.op
    if op.role == "own_range" or op.role == "weighted":
        for name, parameter in own_parameters(module).items():
            for argument in arguments.args:
                if argument is parameter and parameter is not None:
                    return op.name if name in ("weight", "bias") else f"{op.name}:{name}"
    if op.name in ON_A_PARAMETER and any(isinstance(argument, nn.Parameter) for argument in arguments.args):
        return ON_A_PARAMETER[op.name]
    return op.name
