"""Runs a model and then undoes the side effects: on its attributes, buffers, modes and the random state."""

import functools
import operator
import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from qat.support.pytree import PLAIN
from qat.support.torch_private import own_buffers, own_children, own_parameters, version_of

#: A snapshot looks into a module's attributes, into the containers and objects among them, and one level further.
_DEPTH = 3
#: Anything larger is a data set, and not something that a call writes to.
_LONGEST_SEARCHED, _LARGEST_ATTRIBUTE = 10_000, 1 << 24
#: Objects from these packages, such as the trainer and FSDP's state, are no part of the model.
_LIBRARIES = ("torch", "lightning", "qat", "builtins")
_CONTAINERS = (dict, list, set, deque)


@contextmanager
def keeping_modes(model: nn.Module) -> Iterator[None]:
    """Restores each module's train or eval mode when the block ends."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


class RandomState:
    """The present random state of Python, numpy, and torch on the CPU and on the model's devices."""

    def __init__(self, model: nn.Module | None = None) -> None:
        self.python, self.numpy, self.cpu = random.getstate(), numpy.random.get_state(), torch.get_rng_state()
        devices = {p.device for p in (model.parameters() if model is not None else ()) if not (p.is_cpu or p.is_meta)}
        self.devices = {device: torch.get_device_module(device).get_rng_state(device) for device in devices}

    def restore(self) -> None:
        random.setstate(self.python)
        numpy.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        for device, state in self.devices.items():
            torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def keeping_random_state(model: nn.Module | None = None) -> Iterator[None]:
    """Restores the `RandomState` when the block ends."""
    state = RandomState(model)
    try:
        yield
    finally:
        state.restore()


def _layers(module: nn.Module) -> set[str]:
    """The names of the module's children and of its parameters that have a shape."""
    members: Any = (*own_children(module).items(), *own_parameters(module).items(), *own_buffers(module).items())
    lazy = {f"lazy {name}" for name, member in members if nn.parameter.is_lazy(member)}
    return lazy | {name for name, member in members if isinstance(member, nn.Module | nn.Parameter)}


class _ModuleSnapshot:
    """The state of one module, without that of its children."""

    def __init__(self, module: nn.Module) -> None:
        self.layers = _layers(module)
        self.containers: list[tuple[Any, Any]] = []
        #: A module has a dozen empty dicts for its hooks. Listing them apart saves two objects for each.
        self.empty: list[Any] = []
        #: By id: the tensor, its values, and its version counter. That is None where the counter can miss a change.
        self.tensors: dict[int, tuple[Tensor, Tensor, int | None]] = {}
        #: Each puts back one array or one random generator.
        self.others: list[Callable[[], Any]] = []
        self.trainable = [(p, p.requires_grad) for p in module.parameters(recurse=False)]
        # Batch norm and writes through `.data` leave a tensor's version as it is.
        for tensor in (*own_parameters(module).values(), *own_buffers(module).values()):
            self._save_tensor(tensor, versioned=False)
        self._save(vars(module), _DEPTH)

    def _save_tensor(self, tensor: Tensor | None, versioned: bool) -> None:
        if tensor is None or id(tensor) in self.tensors or nn.parameter.is_lazy(tensor) or tensor.is_inference():
            return
        is_expanded = tensor.layout == torch.strided and 0 in tensor.stride() and not tensor.is_contiguous()
        if not is_expanded:
            self.tensors[id(tensor)] = tensor, tensor.detach().clone(), version_of(tensor) if versioned else None

    def _save(self, value: Any, depth: int) -> None:
        if isinstance(value, PLAIN):
            return
        if depth and isinstance(value, _CONTAINERS) and not value:
            self.empty.append(value)
        elif isinstance(value, Tensor):
            if not nn.parameter.is_lazy(value) and value.numel() <= _LARGEST_ATTRIBUTE:
                self._save_tensor(value, versioned=True)
        elif isinstance(value, numpy.ndarray):
            if value.flags.writeable and value.size <= _LARGEST_ATTRIBUTE:
                self.others.append(functools.partial(numpy.copyto, value, value.copy()))
        elif (undo := _generator_undo(value)) is not None:
            self.others.append(undo)
        elif depth and isinstance(value, tuple):
            for member in value[:_LONGEST_SEARCHED]:
                self._save(member, depth - 1)
        elif depth and isinstance(value, _CONTAINERS):
            self.containers.append((value, list(value.items() if isinstance(value, dict) else value)))
            if len(value) <= _LONGEST_SEARCHED:
                for member in value.values() if isinstance(value, dict) else value:
                    self._save(member, depth - 1)
        elif depth and _is_users_object(value):
            self._save(vars(value), depth)

    def restore(self) -> None:
        for container, members in self.containers:
            _refill(container, members)
        for container in filter(None, self.empty):
            container.clear()
        for undo in self.others:
            undo()
        for parameter, trainable in self.trainable:
            parameter.requires_grad = trainable
        for tensor, values, version in self.tensors.values():
            if tensor.shape != values.shape:
                tensor.data = values.clone()
            elif version is None or version_of(tensor) != version:
                tensor.data.copy_(values)  # Through `data`, so that a backward pass still to come sees no change.


def _generator_undo(value: Any) -> Callable[[], Any] | None:
    """If the value is a random generator, a function that gives it back the state that it has now."""
    if isinstance(value, torch.Generator | numpy.random.RandomState):
        return functools.partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    if isinstance(value, numpy.random.Generator):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return functools.partial(value.setstate, value.getstate()) if type(value) is random.Random else None


def _is_users_object(value: Any) -> bool:
    is_code = isinstance(value, nn.Module | type | ModuleType) or callable(value)
    return hasattr(value, "__dict__") and not is_code and type(value).__module__.partition(".")[0] not in _LIBRARIES


def _refill(container: Any, members: list[Any]) -> None:
    """Puts the saved members back. An unchanged container is left alone, since some are read-only."""
    is_dict = isinstance(container, dict)
    now, before = (container.values(), [value for _, value in members]) if is_dict else (container, members)
    if len(now) == len(before) and all(map(operator.is_, now, before)):
        return
    container.clear()
    if isinstance(container, list | deque):
        container.extend(members)
    else:
        container.update(dict(members) if is_dict else members)


class Snapshot:
    """A model's attributes, buffers and parameters, to go back to after a call that must leave no mark."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.modules = {id(module): _ModuleSnapshot(module) for module in model.modules()}

    def keep_new_layers(self) -> None:
        """Takes a new snapshot of each module that has built its layers since the last one, as lazy modules do."""
        for module in self.model.modules():
            saved = self.modules.get(id(module))
            if saved is None or saved.layers != _layers(module):
                self.modules[id(module)] = _ModuleSnapshot(module)

    def restore(self) -> None:
        for saved in self.modules.values():
            saved.restore()


@contextmanager
def leaving_no_mark(model: nn.Module) -> Iterator[Snapshot]:
    """Undoes what calls of the model do to it: tables that it caches, buffers that it writes, and its modes."""
    snapshot = Snapshot(model)
    with keeping_modes(model), keeping_random_state(model):
        try:
            yield snapshot
        finally:
            snapshot.keep_new_layers()
            snapshot.restore()
