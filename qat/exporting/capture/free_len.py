"""Keeps `len(x)` from fixing a size under `torch.export`.

Python's `len` must give an int, so `x.view(len(x), -1)` would fix the batch size. No public hook changes that.
While the model is captured, the files that define its `forward` methods get a global `len` of ours.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, jit, nn


def _symbolic_len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, Tensor) and value.dim() else len(value)


def namespaces_of(network: nn.Module) -> list[dict[str, Any]]:
    """The globals of the files that define the model's `forward` methods."""
    in_python = (module for module in network.modules() if not isinstance(module, jit.ScriptModule))
    forwards = (inspect.unwrap(type(module).forward) for module in in_python)
    return list({id(space): space for f in forwards if (space := getattr(f, "__globals__", None))}.values())


@contextmanager
def keeping_len_free(network: nn.Module) -> Iterator[None]:
    with ExitStack() as undo:
        for space in namespaces_of(network):
            if "len" not in space and not space.get("__name__", "").startswith("torch."):
                space["len"] = _symbolic_len
                undo.callback(space.pop, "len")
        yield
