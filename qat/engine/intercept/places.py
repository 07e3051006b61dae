"""Says where in the user's model something happened: the op, the module and the line. Error messages use it."""

import linecache
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from qat.engine.intercept.scope import Scope
from qat.support.errors import printable
from qat.support.torch_private import name_of

#: Frames of these packages are never the model's own code.
_MACHINERY = {"qat", "torch", "sympy", "onnxscript", "onnx_ir", "lightning", *sys.stdlib_module_names}
_LONGEST_CODE = 100


class Place(NamedTuple):
    """Any part may be unknown, and is then None."""

    op: str | None = None
    module: str | None = None
    file: str | None = None
    line: int = 0

    def __str__(self) -> str:
        parts = [f"the op {self.op!r}"] if self.op else []
        if self.module is not None:
            parts.append(f"in module {self.module!r}" if self.module else "in the top-level forward")
        if self.file is not None:
            code = linecache.getline(self.file, self.line).strip()[:_LONGEST_CODE]
            parts.append(f"at {Path(self.file).name}:{self.line}" + (f" (`{printable(code)}`)" if code else ""))
        return " ".join(parts)


def _place_of(innermost_first: Iterable[tuple[FrameType, int]]) -> Place:
    op = module = file = None
    line = 0
    for frame, number in innermost_first:
        code, package = frame.f_code, frame.f_globals.get("__name__", "").partition(".")[0]
        # Modes call each other, and the outermost has the function that the model called.
        if code.co_name == "__torch_function__" and file is None and module is None and "func" in code.co_varnames:
            op = name_of(frame.f_locals["func"]).strip("_")
        elif code is Scope.forward.__code__ and module is None:
            module = frame.f_locals["self"].name
        elif file is None and package not in _MACHINERY and not code.co_filename.startswith("<eval"):
            file, line = code.co_filename, number
        if file is not None and module is not None:
            break
    return Place(op, module, file, line)


def here() -> Place:
    """Where the running forward pass is."""
    return _place_of(traceback.walk_stack(sys._getframe(1)))


def in_kv_cache() -> bool:
    """Whether the running op is one of transformers' caches'. Those join the new keys and values to the old."""
    return Path(here().file or "").match("transformers/cache_utils.py")


def place_of(error: BaseException) -> Place:
    """Where a forward pass was when it raised this error, or the one that caused it."""
    inner = error.__cause__ and place_of(error.__cause__)
    return (
        inner if inner and inner.module is not None else _place_of(list(traceback.walk_tb(error.__traceback__))[::-1])
    )
