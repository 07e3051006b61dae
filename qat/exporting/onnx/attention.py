"""Attention in as few nodes as it takes. torch's exporter spends a dozen on transposing the keys and on NaNs."""

import math
from typing import Any

import numpy
import onnx_ir as ir
from onnxscript import opset21 as op
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention


def _number(value: float) -> Any:
    return op.Constant(value=ir.tensor(numpy.float32(value)))


def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Takes the arguments of `aten.scaled_dot_product_attention`, as values of the graph that is being built."""
    is_usual = query.dtype == ir.DataType.FLOAT and isinstance(query.shape[-1], int) and isinstance(scale, float | None)
    if (
        not is_usual
        or dropout_p
        or is_causal
        or enable_gqa
        or (attn_mask is not None and attn_mask.dtype != ir.DataType.BOOL)
    ):
        return aten_scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    scaled = op.Mul(query, _number(1 / math.sqrt(query.shape[-1]) if scale is None else scale))
    scores = op.MatMul(scaled, op.Transpose(key, perm=[0, 1, 3, 2]))
    if attn_mask is None:
        return op.MatMul(op.Softmax(scores, axis=-1), value)
    # Not as arithmetic on the mask: OpenVINO would reorder that, and lose the scores beside 1e30.
    scores = op.Add(scores, op.Where(attn_mask, _number(0), _number(-1e30)))
    # A query that may attend to nothing gets zeros.
    attends = op.ReduceMax(op.Cast(attn_mask, to=ir.DataType.FLOAT), [-1], keepdims=1)
    return op.Mul(op.MatMul(op.Softmax(scores, axis=-1), value), attends)
