"""Tells whether a tensor has been written to, without reading it.

A tensor's version would not do: writes through `.data`, and fused optimizers, leave that as it is.
"""

import itertools
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qat.support.torch_private import is_plain, is_watched, version_of, watch_writes

#: By storage: a number that changes whenever it is found written to.
_epochs: "weakref.WeakKeyDictionary[torch.UntypedStorage, int]" = weakref.WeakKeyDictionary()
_serial, _lock = itertools.count(), threading.Lock()


def can_stamp(x: Tensor) -> bool:
    """A write by NumPy, by another process, to a mapped file or from a CUDA graph would not be seen."""
    return x.is_cpu and is_plain(x) and (memory := x.untyped_storage()).resizable() and not memory.is_shared()


def stamps(tensors: Sequence[Tensor]) -> list[Any] | None:
    """Equal to an earlier result only if the tensors have the same values. None if that cannot be known."""
    found = []
    for x in tensors:
        if not x.numel():
            continue
        if not can_stamp(x):
            return None
        memory = x.untyped_storage()
        if not is_watched(x) or memory not in _epochs:
            _epochs[memory] = next(_serial)
            watch([x])
        found.append((_epochs[memory], version_of(x), x.storage_offset(), x.shape, x.stride(), x.dtype))
    return found


def watch(tensors: Iterable[Tensor]) -> None:
    """Call it after ops that only read these stamped tensors. Some ask for writable memory all the same."""
    with _lock:
        for x in tensors:
            if x.numel() and can_stamp(x) and not is_watched(x):
                watch_writes(x)


def own_memory(module: nn.Module) -> None:
    """Copies the tensors that are still mapped from a file, as Hugging Face loads them, so that they can be stamped."""
    for x in (*module.parameters(), *module.buffers()):
        if x.is_cpu and is_plain(x) and not x.is_inference() and not (x.untyped_storage().resizable() or x.is_shared()):
            x.data = x.data.clone()
