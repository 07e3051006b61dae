"""The private torch APIs that the engine needs, each behind a name that says what it is for.

The compiler's and oneDNN's are in `numerics/fast/`, and those for `.pt2` files in `exporting/pt2/`.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

#: The base of all of torch's batch norms.
BatchNorm = nn.modules.batchnorm._BatchNorm
#: The functions that `torch.nn.functional` hands some of its calls on to.
NN_FUNCTIONS = torch._C._nn
#: The ops inside `pack_padded_sequence` and `pad_packed_sequence`.
PACK, PAD = torch._pack_padded_sequence, torch._pad_packed_sequence
#: Tells `torch.export` that a condition on sizes holds.
assume = torch._check


def version_of(tensor: Tensor) -> int:
    """A number that grows with each change in place."""
    return 0 if tensor.is_inference() else tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it is of a subclass that runs its own ops, and so may have no memory of its own."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_plain(tensor: Tensor) -> bool:
    """Whether it has memory of its own, and no dispatch mode is watching the ops."""
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_meta
    return is_dense and not torch._C._len_torch_dispatch_stack()


def with_history_of(x: Tensor, values: Tensor) -> Tensor:
    """`values`, which autograd takes for an alias of the plain tensor `x`. A Python function would be slower.

    Its gradient must be dense.
    """
    alias = torch.ops.aten._unsafe_view.default(x, x.shape)
    alias.data = values
    return alias


def watch_writes(tensor: Tensor) -> None:
    """Marks its memory as copy-on-write with no other owner. The next write removes the mark, and copies nothing."""
    with suppress(RuntimeError):  # Some allocators' memory cannot be marked. It then always counts as written to.
        torch._lazy_clone(tensor.detach())


def is_watched(tensor: Tensor) -> bool:
    return torch._C._is_cow_tensor(tensor)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_func_transform() -> bool:
    """Whether this runs under `vmap`, `grad` or another of `torch.func`'s transforms, or in forward-mode autograd."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def overloads_of(op: Any) -> list[Any]:
    """A custom op reaches a mode as its packet or as one overload, depending on how it is called."""
    packet = getattr(getattr(op, "_opoverload", op), "overloadpacket", op)
    return [packet, *(getattr(packet, name) for name in packet.overloads())] if hasattr(packet, "overloads") else [op]


def written_by(op: Any, args: Any, kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that an aten op changes in place."""
    if not (hasattr(op, "_schema") and op._schema.is_mutable):
        return []
    passed = {**dict(zip((each.name for each in op._schema.arguments), args, strict=False)), **kwargs}
    return [passed.get(each.name) for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]


def name_of(function: Any) -> str:
    return getattr(function, "__name__", None) or getattr(function, "_name", str(function))


# A module's own dicts. The public iterators are too slow for every op, and leave out what is None.


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def forward_hooks(module: nn.Module) -> dict[Any, Any]:
    return module._forward_hooks


def forward_pre_hooks(module: nn.Module) -> dict[Any, Any]:
    return module._forward_pre_hooks


# `torch.compile`


def compiled_inside(module: nn.Module) -> nn.Module | None:
    """The real module, if this one is the shell that `torch.compile` puts around it."""
    return module._modules["_orig_mod"] if "_orig_mod" in module._modules else None  # TorchScript's has no get.


def is_compiled_function(function: Any) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


def undo_module_compile(module: nn.Module) -> None:
    vars(module).pop("_compiled_call_impl", None)


# State dicts, conversions and DDP


def module_versions(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """By module name: the version that each was saved in. Some modules refuse to load without theirs."""
    return getattr(state_dict, "_metadata", {})


def with_module_versions(entries: Mapping[str, Any], versions: dict[str, Any]) -> dict[str, Any]:
    state_dict: Any = OrderedDict(entries)
    state_dict._metadata = versions
    return state_dict


def before_loading(module: nn.Module, hook: Callable[..., None]) -> Any:
    """Registers a hook that runs before `load_state_dict`.

    torch's public hook holds its module weakly, so in a deep copy it would act on the original.
    """
    return module._register_load_state_dict_pre_hook(functools.partial(hook, module))


class AfterConversion:
    """Calls `action` after the module's `.to()`, `.half()` and the like, which have no hook. Has `remove`."""

    def __init__(self, module: nn.Module, action: Callable[[], None]) -> None:
        self.module, self.action = module, action
        vars(module)["_apply"] = self

    def __call__(self, *args: Any, **kwargs: Any) -> nn.Module:
        type(self.module)._apply(self.module, *args, **kwargs)
        self.action()
        return self.module

    def remove(self) -> None:
        del vars(self.module)["_apply"]


def hide_from_ddp(module: nn.Module, buffers: Iterable[str]) -> None:
    """DDP around this module will not broadcast those buffers before each forward pass."""
    ignored = {*getattr(module, "_ddp_params_and_buffers_to_ignore", ()), *buffers}
    vars(module)["_ddp_params_and_buffers_to_ignore"] = sorted(ignored)


def show_to_ddp(module: nn.Module, buffers: Iterable[str]) -> None:
    """Undoes `hide_from_ddp`."""
    if others := {*vars(module).pop("_ddp_params_and_buffers_to_ignore", ())}.difference(buffers):
        hide_from_ddp(module, others)


def wrap_recomputation(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Patches both kinds of activation checkpointing, for the whole process.

    `wrap(function)` is called in the forward pass, and its result is what backward then runs again.
    """
    reentrant_forward = checkpoint.CheckpointFunction.forward
    frame_init = checkpoint._CheckpointFrame.__init__

    @functools.wraps(reentrant_forward)
    def forward(ctx: Any, run_function: Callable[..., Any], *args: Any) -> Any:
        wrapped = wrap(run_function)
        outputs = reentrant_forward(ctx, run_function, *args)
        ctx.run_function = wrapped
        return outputs

    @functools.wraps(frame_init)
    def init(self: Any, recompute_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        frame_init(self, wrap(recompute_fn), *args, **kwargs)

    checkpoint.CheckpointFunction.forward = staticmethod(forward)  # type: ignore[method-assign]
    checkpoint._CheckpointFrame.__init__ = init  # type: ignore[method-assign]
