"""Refuses a model whose result depends on more than its arguments: on earlier calls, or on chance."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qat.config.names import join
from qat.engine.intercept.places import Place, here
from qat.engine.ops.table import tensors_read
from qat.engine.simulation.simulation import ATTRIBUTE
from qat.support.errors import ExportError
from qat.support.pytree import PLAIN, attributes, members, tensors_in
from qat.support.torch_private import name_of, own_buffers, version_of

_OVERWRITING = ("copy_", "zero_", "fill_")
_CHANCE = "chance"
#: How far into containers and objects state is looked for. A longer container is a vocabulary or a data set.
_DEPTH, _LARGEST_STATE = 4, 10_000
#: By attribute: its value, and a tensor's version.
State = dict[str, tuple[Any, int]]


def _inside(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    is_models_own = type(value).__module__.partition(".")[0] not in ("torch", "lightning", "qat")
    items = members(value) or (attributes(value) if is_models_own else {})
    if not (depth and 0 < len(items) <= _LARGEST_STATE):
        yield name, value
        return
    for key, item in items.items():
        yield from _inside(f"{name}.{key}", item, depth - 1)


def _attributes(network: nn.Module) -> Iterator[tuple[str, Any]]:
    torchs_own = vars(nn.Module())
    for name, module in network.named_modules():
        for attribute, value in {**own_buffers(module), **vars(module)}.items():
            if attribute not in torchs_own and not attribute.startswith(ATTRIBUTE):
                yield from _inside(join(name, attribute), value, _DEPTH)


def state_of(network: nn.Module) -> State:
    state: State = {_CHANCE: (torch.get_rng_state().numpy().tobytes(), 0)}
    for name, value in _attributes(network):
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter) and value.layout == torch.strided:
            state[name] = value, version_of(value)
        elif isinstance(value, PLAIN):
            state[name] = value, 0
        elif isinstance(value, torch.Generator):
            state[name] = value.get_state().numpy().tobytes(), 0
    return state


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first is second or (first.shape == second.shape and bool(first.isclose(second, 0, 0, True).all()))
    return first is second or (type(first) is type(second) and first == second)


def _changes(before: State, after: State) -> list[str]:
    return [
        name
        for name, (value, version) in after.items()
        if name not in before
        or not _same(before[name][0], value)
        or (before[name][0] is value and before[name][1] != version)
    ]


class _Following(TorchFunctionMode):
    """Follows values from the state and from random ops. It goes by memory, so that views count too."""

    def __init__(self, state: dict[str, Tensor]) -> None:
        super().__init__()
        #: By address: a tensor that keeps that memory in use, its source, and where that was first read.
        self.marked: dict[int, tuple[Tensor, str, Place | None]] = {}
        for name, tensor in state.items():
            self._mark(tensor, name, None)

    def _mark(self, tensor: Tensor, source: str, place: Place | None) -> None:
        if tensor.layout == torch.strided and tensor.numel():
            self.marked[tensor.untyped_storage().data_ptr()] = tensor, source, place

    def source_of(self, tensors: list[Tensor]) -> tuple[str, Place | None] | None:
        addresses = (x.untyped_storage().data_ptr() for x in tensors if x.layout == torch.strided)
        return next((self.marked[address][1:] for address in addresses if address in self.marked), None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, random_state = name_of(func), kwargs or {}, torch.get_rng_state()
        read = tensors_read(name, args, kwargs)
        if name in _OVERWRITING and args[0].nbytes == args[0].untyped_storage().nbytes():
            self.marked.pop(read.pop(0).untyped_storage().data_ptr(), None)
        found, result = self.source_of(read), func(*args, **kwargs)
        if kwargs.get("generator") is not None or not torch.equal(random_state, torch.get_rng_state()):
            found = _CHANCE, None
        for tensor in tensors_in(args[0] if name == "__setitem__" else result) if found else ():
            assert found is not None
            self._mark(tensor, found[0], found[1] or here())
        return result


def require_none(network: nn.Module, before: State, run: Callable[[], Any]) -> None:
    """Call this after one call of the network. `before` is from before that, and `run` makes the call again."""
    after = state_of(network)
    if not _changes(before, after):
        return
    first = run()  # The call before may only have filled a cache.
    state = state_of(network)
    if not (changed := _changes(after, state)):
        return
    with _Following({name: x for name in changed if isinstance(x := state[name][0], Tensor)}) as following:
        second = run()
    source, place = following.source_of(tensors_in(second)) or (None, None)
    if source == _CHANCE:
        raise ExportError(
            f"The model draws random numbers in eval mode, with {place}, so no file can be checked against it. "
            "Draw them in train mode only, or pass them as an argument."
        )
    if source is not None or not all(map(_same, tensors_in(first), tensors_in(second))):
        raise ExportError(
            f"The model keeps state between calls in {source or changed[0]!r}{f', which {place} reads' * bool(place)}. "
            "A file keeps none. Pass the state as an argument, or export the submodule that has no state."
        )
