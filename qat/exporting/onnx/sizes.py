"""Fractions of sizes in float64, as Python has them.

torch's exporter uses float32, in which `int(427 * (800 / 427))` and its like can be one more or less.
"""

from collections.abc import Callable
from typing import Any

import numpy
import onnx_ir as ir
from onnxscript import opset21 as op

_DOUBLE, _INT64 = ir.DataType.DOUBLE, ir.DataType.INT64


def _as(dtype: ir.DataType, x: Any) -> Any:
    if isinstance(x, int | float):
        return op.Constant(value=ir.tensor(numpy.array(x, dtype.numpy())))
    return x if x.dtype == dtype else op.Cast(x, to=dtype)


def _is_whole(x: Any) -> bool:
    return isinstance(x, int) if isinstance(x, int | float) else x.dtype == _INT64


def _of_two(name: str) -> Callable[..., Any]:
    def lowering(a: Any, b: Any) -> Any:
        dtype = _INT64 if _is_whole(a) and _is_whole(b) and name != "Div" else _DOUBLE
        return getattr(op, name)(_as(dtype, a), _as(dtype, b))

    return lowering


IN_FLOAT64: dict[Any, Callable[..., Any]] = {}
