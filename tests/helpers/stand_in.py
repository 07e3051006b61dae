"""An accelerator without a GPU: torch's spare device type, with real values.

Like a GPU it refuses an op on mixed devices, and it counts the times that the host waits for a value.
Importing this changes torch for the whole process, so only a test's subprocess does.
"""

import collections
import traceback

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils import _pytree as pytree
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing

NAME = "standin"
aten = torch.ops.aten
#: By the line of Python that caused them.
host_reads = collections.Counter()


class _Backend(backend_registration._DummyBackendModule):
    """It draws from the CPU's generator."""

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
DEVICE = torch.device(NAME, 0)

#: A GPU takes CPU tensors in these too: as the other side of a copy, as indices, or as the lengths of sequences.
_MAY_MIX = {aten.copy_, aten.index, aten.index_put, aten.index_put_, aten._pack_padded_sequence}
#: Their results' values or sizes are needed on the host.
_READS = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select, aten.bincount}


def _note_read():
    frames = [frame for frame in traceback.extract_stack() if "/torch/" not in frame.filename]
    caller = next(frame for frame in reversed(frames) if frame.filename != __file__)
    host_reads[f"{caller.filename}:{caller.lineno}"] += 1


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, **layout, dtype=values.dtype, device=DEVICE)
        tensor.held = values
        return tensor

    def __repr__(self):
        return f"OnDevice({self.held})"

    def __reduce_ex__(self, protocol):
        return self.held.detach().clone().__reduce_ex__(protocol)  # As `map_location="cpu"` would give it back.

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self):
        raise TypeError(f"can't convert {DEVICE} device type tensor to numpy")

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs, packet = kwargs or {}, func.overloadpacket
        tensors = [each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if packet not in _MAY_MIX and any(not isinstance(each, cls) and each.dim() for each in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {func} found {DEVICE} and cpu")
        if packet is aten.index and not isinstance(args[0], cls):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        target = kwargs.get("device")
        leaves = target is not None and target.type != NAME
        copies_to_host = packet is aten.copy_ and not isinstance(args[0], cls)
        by_mask = packet is aten.index and any(each.dtype == torch.bool for each in tensors[1:])
        if packet in _READS or copies_to_host or by_mask or (leaves and packet is aten._to_copy):
            _note_read()

        held_args, held_kwargs = pytree.tree_map_only(cls, lambda each: each.held, (args, kwargs))
        if target is not None and not leaves:
            held_kwargs["device"] = torch.device("cpu")
        result = func(*held_args, **held_kwargs)
        if leaves or copies_to_host:
            return result
        wrapped = pytree.tree_map_only(torch.Tensor, cls, result)
        if packet is aten._pack_padded_sequence:
            return wrapped[0], result[1]
        return return_and_correct_aliasing(func, args, kwargs, wrapped)


def _on_cpu(op):
    def create(*args, **kwargs):
        return OnDevice(op(*args, **{**kwargs, "device": torch.device("cpu")}))

    return create


_library = torch.library.Library("aten", "IMPL")
for _op in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.start_step, aten.eye.default):
    _library.impl(_op, _on_cpu(_op), "PrivateUse1")


def _copy_from(source, target, non_blocking=False):
    """`torch.tensor(..., device=...)` copies with Python's dispatch switched off."""
    getattr(target, "held", target).copy_(getattr(source, "held", source))
    return target


_library.impl("_copy_from", _copy_from, "PrivateUse1")


class _Accelerator(CPUAccelerator):
    def setup_device(self, device):
        assert device == DEVICE


def settings():
    """Arguments for Lightning's Trainer."""
    return {"accelerator": "auto", "devices": 1, "strategy": SingleDeviceStrategy(DEVICE, _Accelerator())}
