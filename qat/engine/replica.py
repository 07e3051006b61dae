"""The copy that export, analysis and distillation work on, so that the user's model is never touched."""

import copy
import functools
from types import CellType, FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from qat.engine.scope import Scope, is_compile_shell
from qat.engine.simulation import simulation_of
from qat.engine.structure import tensors_in
from qat.errors import ExportError, first_line

Model = TypeVar("Model", bound=nn.Module)


def _on_cpu(tensor: Tensor) -> Tensor:
    """A model on the meta device gets its values later, from a checkpoint."""
    return torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor.detach().to("cpu", copy=True)


def _shortcuts(model: nn.Module) -> dict[int, Any]:
    """A memo for deepcopy: weights go straight to the CPU, and what cannot be copied is stood in for."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        for tensor in tensors_in({name: value for name, value in vars(module).items() if name != "_modules"}):
            if type(tensor) is nn.Parameter:
                memo[id(tensor)] = nn.Parameter(_on_cpu(tensor), tensor.requires_grad)
            elif tensor.is_meta or not tensor.is_leaf:
                memo[id(tensor)] = _on_cpu(tensor)
        if isinstance(module, nn.SyncBatchNorm):
            memo[id(module.process_group)] = None
    return memo


def _uncompile(module: nn.Module) -> None:
    """A compiled method is a closure over the original module, so a copy must do without it."""
    vars(module).pop("_compiled_call_impl", None)
    if is_compile_shell(module):
        vars(module)["forward"] = module.get_submodule("_orig_mod")
    for name, value in list(vars(module).items()):
        if isinstance(value, Scope) and hasattr(value.replaced, "_torchdynamo_orig_callable"):
            value.replaced = None
        elif hasattr(type(module), name) and hasattr(value, "_torchdynamo_orig_callable"):
            del vars(module)[name]


def _rebound(value: Any, copies: dict[int, Any], depth: int = 4) -> Any:
    """The copy of `value`; for a function, one whose closure and defaults hold the copies."""
    if not isinstance(value, FunctionType) or depth == 0:
        return copies.get(id(value), value)
    try:
        held = [cell.cell_contents for cell in value.__closure__ or ()]
    except ValueError:  # A variable that was never assigned.
        return value
    inner, defaults = ([_rebound(x, copies, depth - 1) for x in xs] for xs in (held, value.__defaults__ or ()))
    if all(new is old for new, old in zip([*inner, *defaults], [*held, *(value.__defaults__ or ())], strict=True)):
        return value
    function = FunctionType(value.__code__, value.__globals__, None, tuple(defaults), tuple(map(CellType, inner)))
    function.__kwdefaults__ = value.__kwdefaults__
    return functools.update_wrapper(function, value)


def _rebind_closures(module: nn.Module, copies: dict[int, Any]) -> None:
    """deepcopy leaves a lambda or a hook pointing at the original module, whose tensors would become constants."""
    for holder in (vars(module), module._forward_hooks, module._forward_pre_hooks):
        for key, value in list(holder.items()):
            if isinstance(value, FunctionType):
                holder[key] = _rebound(value, copies)  # type: ignore[index]


def cpu_replica(model: Model) -> Model:
    """In fp32 and eval mode, with fake-quant on and the observers off."""
    simulation_of(model).stepping.settle()
    try:
        with torch.inference_mode(False):
            copies = _shortcuts(model)
            replica = copy.deepcopy(model, copies).cpu().float()
    except (TypeError, RuntimeError) as error:
        raise ExportError(
            f"Export and distillation need a copy of the model, and copying failed ({first_line(error)}). "
            "Keep open files, locks and the like out of the module's attributes."
        ) from error
    for module in replica.modules():
        _uncompile(module)
        _rebind_closures(module, copies)
    switch_to_int8(replica)
    return replica


def switch_to_int8(replica: nn.Module) -> None:
    replica.eval()
    simulation = simulation_of(replica)
    simulation.stepping.manual, simulation.observes_in_eval = True, False
    simulation.phases = {name: phase.updated(False, True, True) for name, phase in simulation.phases.items()}
