"""Replicas: the copies of a prepared model that export, analysis and distillation use, to leave the original alone."""

import copy
import functools
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qat.engine.intercept.scope import Scope
from qat.engine.simulation.simulation import simulation_of
from qat.support.errors import ExportError, first_line
from qat.support.torch_private import (
    compiled_inside,
    forward_hooks,
    forward_pre_hooks,
    is_compiled_function,
    undo_module_compile,
)

#: Copies a tensor's values, and decides which device the copy is on.
Place = Callable[[Tensor], Tensor]


def _on_cpu(tensor: Tensor) -> Tensor:
    """A CPU copy. A meta tensor becomes zeros, since its values come later from a checkpoint."""
    return torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor.detach().to("cpu", copy=True)


def _on_same_device(tensor: Tensor) -> Tensor:
    return _on_cpu(tensor) if tensor.is_meta else tensor.detach().clone()


def _without_weights(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device="meta") if isinstance(tensor, nn.Parameter) else _on_same_device(tensor)


def _copied(tensor: Tensor, place: Place) -> Tensor:
    values = place(tensor)
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values


class _Placing(TorchFunctionMode):
    """Applies `place` to the tensors that deepcopy reaches, whichever object holds them."""

    def __init__(self, place: Place) -> None:
        super().__init__()
        self.place = place

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not (args[0].is_cpu and args[0].is_leaf):
            return _copied(args[0], self.place)
        return func(*args, **(kwargs or {}))


def _initial_memo(model: nn.Module, place: Place) -> dict[int, Any]:
    """A memo for deepcopy. It covers parameters, which bypass `_Placing`, devices, and uncopyable process groups."""
    memo: dict[int, Any] = {id(p): _copied(p, place) for p in model.parameters() if type(p) is nn.Parameter}
    for module in model.modules():
        if isinstance(module, nn.SyncBatchNorm):
            memo[id(module.process_group)] = None
        if place is _on_cpu:
            devices = (value for value in vars(module).values() if isinstance(value, torch.device))
            memo.update({id(device): torch.device("cpu") for device in devices})
    return memo


def _uncompile(module: nn.Module) -> None:
    """Removes `torch.compile` from a copy, because a compiled method is a closure over the original module."""
    undo_module_compile(module)
    if (inner := compiled_inside(module)) is not None:
        vars(module)["forward"] = inner
    for name, value in list(vars(module).items()):
        if isinstance(value, Scope) and is_compiled_function(value.replaced):
            value.replaced = None
        elif hasattr(type(module), name) and is_compiled_function(value):
            del vars(module)[name]


def _rebound(value: Any, copies: dict[int, Any], depth: int = 4) -> Any:
    """The copy of `value`; for a function, one whose closure and defaults hold the copies."""
    if not isinstance(value, FunctionType) or depth == 0:
        return copies.get(id(value), value)
    try:
        held = [cell.cell_contents for cell in value.__closure__ or ()]
    except ValueError:  # A variable that was never assigned.
        return value
    old_defaults = value.__defaults__ or ()
    inner = [_rebound(each, copies, depth - 1) for each in held]
    defaults = [_rebound(each, copies, depth - 1) for each in old_defaults]
    if all(new is old for new, old in zip([*inner, *defaults], [*held, *old_defaults], strict=True)):
        return value
    function = FunctionType(value.__code__, value.__globals__, None, tuple(defaults), tuple(map(CellType, inner)))
    function.__kwdefaults__ = value.__kwdefaults__
    return functools.update_wrapper(function, value)


def _rebind_closures(module: nn.Module, copies: dict[int, Any]) -> None:
    """Points the module's lambdas and hooks at the copy.

    deepcopy leaves them pointing at the original module, whose tensors would then be exported as constants.
    """
    for holder in (vars(module), forward_hooks(module), forward_pre_hooks(module)):
        for key, value in list(holder.items()):
            if isinstance(value, FunctionType):
                holder[key] = _rebound(value, copies)  # type: ignore[index]


def _restore_scripted_parameters(module: nn.Module) -> None:
    """In the copy of a TorchScript module, the parameters have become plain tensors, which cannot be exported."""
    if isinstance(module, torch.jit.ScriptModule):
        for name, tensor in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(tensor.detach(), tensor.requires_grad))


def plain_copy[Model: nn.Module](model: Model, place: Place = _on_same_device) -> Model:
    """A copy of any model, prepared or not, that shares nothing with it."""
    try:
        with torch.inference_mode(False):
            copies = _initial_memo(model, place)
            with _Placing(place):
                replica = copy.deepcopy(model, copies)
    except (TypeError, RuntimeError) as error:
        raise ExportError(
            f"Export and distillation need a copy of the model, and copying failed ({first_line(error)}). "
            "Keep open files, locks and the like out of the module's attributes."
        ) from error
    for module in replica.modules():
        _uncompile(module)
        _rebind_closures(module, copies)
        _restore_scripted_parameters(module)
    return replica


def _copy[Model: nn.Module](model: Model, place: Place) -> Model:
    simulation_of(model).range_updates.settle()
    switch_to_int8(replica := plain_copy(model, place))
    return replica


def cpu_replica[Model: nn.Module](model: Model) -> Model:
    """A copy with all its tensors on the CPU: in fp32 and eval mode, with fake-quant on and the observers off."""
    replica = _copy(model, _on_cpu)
    with torch.inference_mode(False):
        return replica.cpu().float()


def device_replica[Model: nn.Module](model: Model) -> Model:
    """A copy whose tensors are where the model's are: in eval mode, with fake-quant on and the observers off."""
    return _copy(model, _on_same_device)


def weightless_replica[Model: nn.Module](model: Model) -> Model:
    """A copy whose parameters take no memory. Replicas of it have zeros for weights."""
    return _copy(model, _without_weights)


def switch_to_int8(replica: nn.Module) -> None:
    """Makes a copy compute what the exported file will: eval mode, fake quantization on, and frozen ranges."""
    replica.eval()
    simulation_of(replica).freeze()
