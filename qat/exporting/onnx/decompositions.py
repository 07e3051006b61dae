"""The ops that torch's ONNX exporter gets wrong or cannot write, in terms of ops that it can.

Each function takes the op's arguments, and returns NotImplemented for a call that the exporter handles.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

_aten = torch.ops.aten


def _scatter_mean(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True) -> Any:
    """The exporter keeps the last value in place of the mean."""
    if reduce != "mean":
        return NotImplemented
    total = (x if include_self else torch.zeros_like(x)).scatter_add(dim, index, source)
    count = torch.full_like(x, int(include_self)).scatter_add(dim, index, torch.ones_like(source))
    mean = total.div(count.clamp(min=1), rounding_mode=None if x.is_floating_point() else "floor")
    return torch.where(count > 0, mean, x)


def _attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Any:
    """The exporter takes only (batch, heads, length, features)."""
    if query.dim() == key.dim() == value.dim() == 4:
        return NotImplemented
    rank = max(x.dim() for x in (query, key, value))
    if rank < 4:
        query, key, value = (x[(None,) * (4 - x.dim())] for x in (query, key, value))
        return F.scaled_dot_product_attention(query, key, value, attn_mask, *args, **kwargs)[(0,) * (4 - rank)]
    leading = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])

    def merged(x: Any) -> Any:
        return x if x is None or x.dim() < 4 else x.expand(*leading, *x.shape[-3:]).flatten(0, -4)

    return F.scaled_dot_product_attention(*map(merged, (query, key, value, attn_mask)), *args, **kwargs).unflatten(
        0, leading
    )


def _average_pool(rank: int) -> Callable[..., Any]:
    def pool(
        x: Tensor,
        kernel_size: Sequence[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] = (0,),
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Any:
        """The exporter ignores the divisor. ONNX Runtime's int8 kernel counts what `ceil_mode` adds as padding."""
        op, geometry = getattr(F, f"avg_pool{rank}d"), (kernel_size, stride or kernel_size, padding, ceil_mode)
        if divisor_override is None and not (ceil_mode and count_include_pad):
            return NotImplemented
        mean = op(x, *geometry, False)
        if divisor_override is None and not any(padding):
            return mean
        # A window's share of real values follows from the sizes. It is the same for every sample and channel.
        sizes, strides, pads = (list(each) * (rank // len(each)) for each in geometry[:3])
        for axis, size, step, pad in zip(range(-rank, 0), sizes, strides, pads, strict=True):
            starts = torch.arange(mean.shape[axis]) * step - pad
            real = (starts + size).clamp(max=x.shape[axis]) - starts.clamp(min=0)
            counted = 1 if divisor_override else (starts + size).clamp(max=x.shape[axis] + pad) - starts
            mean = mean * (real / counted).view(-1, *[1] * (-1 - axis))
        return mean / (divisor_override or 1)

    return pool


def _broadcast_copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    """The exporter takes the source as it is, without broadcasting it."""
    if source.dim() == target.dim() and all(map(statically_known_true, map(operator.eq, source.shape, target.shape))):
        return NotImplemented
    return source.to(target.dtype).expand_as(target).clone()


def _smoothed_cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Any = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0,
) -> Any:
    """The exporter ignores the smoothing."""
    if not label_smoothing:
        return NotImplemented
    axis = min(1, x.dim() - 1)
    losses = -x.log_softmax(axis).movedim(axis, -1) * (1 if weight is None else weight)
    if target.is_floating_point():
        shares, counts = target.movedim(axis, -1), torch.ones_like(losses[..., 0])
        total = (losses * ((1 - label_smoothing) * shares + label_smoothing / losses.shape[-1])).sum(-1)
    else:
        kept = target != ignore_index
        classes = target * kept
        counts = kept * (1.0 if weight is None else weight[classes])
        own = losses.gather(-1, classes[..., None])[..., 0]
        total = kept * ((1 - label_smoothing) * own + label_smoothing * losses.mean(-1))
    return total if reduction == 0 else total.sum() / (counts.sum() if reduction == 1 else 1)


def _bag_with_padding(
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None,
) -> Any:
    """The exporter counts the padding in a mean, and takes its row into a maximum."""
    if padding_idx is None:
        return NotImplemented
    starts, rows = offsets[:-1] if include_last_offset else offsets, F.embedding(ids, weight)
    bags = ((torch.arange(ids.shape[0])[:, None] >= starts).sum(1) - 1)[:, None]
    kept, empty = (ids != padding_idx)[:, None], rows.new_zeros(starts.shape[0], rows.shape[1])
    counts = empty[:, :1].scatter_add(0, bags, kept.to(rows.dtype))
    if mode == 2:
        lowest = torch.finfo(rows.dtype).min
        largest = (empty + lowest).scatter_reduce(0, bags.expand_as(rows), torch.where(kept, rows, lowest), "amax")
        result = torch.where(counts > 0, largest, 0)
    else:
        rows = rows * kept if per_sample_weights is None else rows * kept * per_sample_weights[:, None]
        result = empty.scatter_add(0, bags.expand_as(rows), rows) / (counts.clamp(min=1) if mode == 1 else 1)
    return result, *(offsets.clone() for _ in range(3))  # The rest is for the backward pass.


_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    _aten.scatter_reduce.two: _scatter_mean,
    _aten.scaled_dot_product_attention.default: _attention,
    _aten.copy.default: _broadcast_copy,
    _aten.cross_entropy_loss.default: _smoothed_cross_entropy,
    _aten.embedding_bag.padding_idx: _bag_with_padding,
    **{getattr(_aten, f"avg_pool{rank}d").default: _average_pool(rank) for rank in (1, 2, 3)},
}


#: An op in place becomes its plain form when the program is traced again.
_PLAIN_FORMS: dict[Any, Any] = {
    _aten.scatter_reduce_.two: _aten.scatter_reduce.two,
    _aten.copy_.default: _aten.copy.default,
}


def _is_affected(node: fx.Node) -> bool:
    """Runs the decomposition on the node's fake tensors, which computes nothing."""
    if (function := _DECOMPOSITIONS.get(_PLAIN_FORMS.get(node.target, node.target))) is None:
        return False
    call: Any = fx.node.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
    with call[0][0].fake_mode:
        return function(*call[0], **call[1]) is not NotImplemented


def decomposed(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """The program without those ops. It is traced again only if it has one."""
    graphs = (part.graph for part in program.graph_module.modules() if isinstance(part, fx.GraphModule))
    if not any(_is_affected(node) for graph in graphs for node in graph.nodes):
        return program
    return program.run_decompositions(dict(_DECOMPOSITIONS))
