"""Attention in as few nodes as it takes. torch's exporter spends a dozen on transposing the keys and on NaNs."""

import math
from typing import Any

import numpy
import onnx_ir as ir
from onnxscript import opset21 as op
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention

_MASKED = -1e30


def _sizes(*sizes: int) -> Any:
    return op.Constant(value=ir.tensor(numpy.array(sizes, numpy.int64)))


def _number(value: float) -> Any:
    return op.Constant(value=ir.tensor(numpy.float32(value)))


def _before_repeating(x: Any) -> Any:
    """Models repeat shared heads as (batch, groups, 1 to n, tokens, features). This finds that input, or gives None."""
    node = x.producer()
    if node is None or node.op_type != "Reshape":
        return None
    while (node := node.inputs[0].producer()) is not None and node.op_type == "Identity":
        pass
    if node is None or node.op_type != "Expand" or (source := node.inputs[0]).shape is None or len(source.shape) != 5:
        return None
    batch, groups, one, *rest = source.shape
    is_repeat = one == 1 and isinstance(groups, int) and isinstance(x.shape[1], int)
    return source if is_repeat and [batch, *rest] == [x.shape[0], *x.shape[2:]] else None


def _product(by_head: Any, shared: Any, groups: int | None, heads: int) -> Any:
    """With `groups`, several heads share each matrix. Their rows are stacked, so that no cache is copied."""
    if groups is None:
        return op.MatMul(by_head, shared)
    stacked = op.Reshape(by_head, op.Concat(_sizes(0, groups, -1), op.Shape(by_head, start=3), axis=0))
    product = op.MatMul(stacked, shared)
    return op.Reshape(product, op.Concat(_sizes(0, heads, -1), op.Shape(shared, start=3), axis=0))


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
        or (enable_gqa and not all(isinstance(x.shape[1], int) for x in (query, key)))
    ):
        return aten_scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    scaled = op.Mul(query, _number(1 / math.sqrt(query.shape[-1]) if scale is None else scale))
    groups = key.shape[1] if enable_gqa and key.shape[1] != query.shape[1] else None
    once = [_before_repeating(x) for x in (key, value)] if groups is None and key.shape[1] == query.shape[1] else []
    if once and all(x is not None for x in once) and once[0].shape[1] == once[1].shape[1]:
        groups, (key, value) = once[0].shape[1], (op.Squeeze(x, _sizes(2)) for x in once)
    scores = _product(scaled, op.Transpose(key, perm=[0, 1, 3, 2]), groups, query.shape[1])
    if attn_mask is None:
        return _product(op.Softmax(scores, axis=-1), value, groups, query.shape[1])
    if attn_mask.dtype == ir.DataType.BOOL:
        # Not as arithmetic on the mask: OpenVINO would reorder that, and lose the scores beside 1e30.
        allowed, bias = attn_mask, op.Where(attn_mask, _number(0), _number(_MASKED))
    else:
        allowed, bias = op.Greater(attn_mask, _number(-math.inf)), op.Max(attn_mask, _number(_MASKED))
    # A query that may attend to nothing gets zeros.
    attends = op.ReduceMax(op.Cast(allowed, to=ir.DataType.FLOAT), [-1], keepdims=1)
    return op.Mul(_product(op.Softmax(op.Add(scores, bias), axis=-1), value, groups, query.shape[1]), attends)
