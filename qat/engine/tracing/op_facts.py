"""While tracing: what the planner needs to know about one call of an op."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qat.engine.ops import contraction
from qat.engine.ops.convolutions import layout_of
from qat.engine.ops.op import Arguments
from qat.engine.ops.recurrent import RecurrentCall
from qat.engine.ops.table import clamp_bounds
from qat.engine.ops.weighted import LayerCall, contraction_of, stored_operands
from qat.engine.tracing.graph import Node, TracedBatchNorm, TracedRecurrence, TracedWeight
from qat.engine.tracing.origins import Origins
from qat.support.pytree import tensors_in
from qat.support.torch_private import BatchNorm, in_func_transform, own_buffers, own_parameters

#: Attention masks use -inf, the float minimum or -10000.
MASK_LEVEL = -9000.0


def inspect_site(
    node: Node, function: Callable[..., Any], arguments: Arguments, origins: Origins, module: nn.Module, in_eval: bool
) -> None:
    """Records on the node what this call shows about the op's weight, bounds or batch norm."""
    role = arguments.op.role
    node.is_transformed |= in_func_transform()
    if node.is_transformed:
        node.weight = None
    elif role == "weighted" and (in_eval or not node.in_eval):
        node.weight = _weight(function, arguments, origins)
    elif role == "recurrent":
        node.recurrence = _recurrence(RecurrentCall(function, arguments), origins)
    elif role == "clamp":
        node.clamp = clamp_bounds(arguments)
    elif role == "batch_norm" and in_eval:
        node.batch_norm = _batch_norm(arguments, module)
    elif role == "batch_norm" and node.batch_norm is not None:
        node.batch_norm.live |= bool(arguments.get("training"))
    elif node.name == "mean":
        axes = arguments.get("dim", arguments.get("axis"))
        rank = arguments.get("input").dim()
        node.spatial = all(axis % rank > 1 for axis in (axes if isinstance(axes, tuple | list) else [axes]))
    elif role == "own_range" and node.name in ("add", "mul", "cat"):
        node.masking |= any(_holds_mask(operand) for operand in arguments.operands())


def _holds_mask(x: Tensor) -> bool:
    return x.numel() > 0 and not x.is_meta and float(x.amin()) <= MASK_LEVEL


def _weight(function: Callable[..., Any], arguments: Arguments, origins: Origins) -> TracedWeight | None:
    """The op's weight, if it has one that the export can store: computed from no input."""
    row = arguments.op.weighted
    assert row is not None
    left = row.either_side and origins.of(arguments.get(row.weight)).weight is None
    input, weight, bias = stored_operands(arguments, left)
    weight_name = origins.of(weight).weight
    if weight_name is None or not weight.is_floating_point() or weight.numel() == 0:
        return None
    if input.layout != torch.strided or weight.layout != torch.strided:
        return None
    rearranged = contraction_of(arguments, left)
    is_matrix = weight.dim() == 2 if rearranged is None else rearranged.is_linear_layer
    if row.kind == "product" and (not is_matrix or origins.of(input).weight is not None):
        return None
    call = LayerCall(function, arguments, left)
    shape = tuple(call.weight.shape)
    if bias is not None and (origins.of(bias).weight is None or bias.shape != shape[:1]):
        return None
    if arguments.get("alpha", 1) != 1 or arguments.get("beta", 1) != 1 or arguments.get("max_norm"):
        return None
    parameter = origins.parameters.get(weight_name)
    return TracedWeight(
        *(weight_name, shape, left, call.groups, int(weight.storage_offset())),
        moves_channels=rearranged is not None and (rearranged.moves_channels or row.addend is not None),
        coverage=layout.coverage if (layout := layout_of(call)) else None,
        is_learned=parameter is not None,
        is_frozen=parameter is None or not parameter.requires_grad,
        is_nonnegative=not weight.is_meta and _is_nonnegative(weight),
        has_bias=bias is not None,
    )


def _is_nonnegative(weight: Tensor) -> bool:
    """The first row settles it for nearly every layer. One that starts at zero does not count."""
    return bool(weight[0].amin() >= 0 and weight.amin() >= 0 and weight.amax() > 0)


def multiplications(function: Callable[..., Any], arguments: Arguments, result: Any) -> int:
    """How many a product, a convolution, a recurrent op or attention has made. Any other op makes few."""
    op, row = arguments.op, arguments.op.weighted
    if op.role == "recurrent":
        call = RecurrentCall(function, arguments)
        return call.input.shape[:-1].numel() * sum(w.numel() for sweep in call.sweeps for w in sweep.matrices)
    if op.name == "scaled_dot_product_attention" and not result.is_nested:
        return (arguments.get("query").numel() + result.numel()) * arguments.get("key").shape[-2]
    if row is None or row.kind == "lookup" or result.is_nested:
        return 0
    input, weight, _ = stored_operands(arguments, left=False)
    if row.contracts:
        return contraction.multiplications(contraction.labels_of(arguments, input, weight), input, weight)
    if row.kind == "product":
        return result.numel() * input.shape[-1]
    axis = 0 if row.kind == "transposed_convolution" else row.weight_axis
    return (
        (input if row.kind == "transposed_convolution" else result).numel()
        * weight.numel()
        // max(weight.shape[axis], 1)
    )


def _recurrence(call: RecurrentCall, origins: Origins) -> TracedRecurrence | None:
    if any(origins.of(tensor).weight is None for tensor in tensors_in(call.sweeps)):
        return None
    sweeps = [
        [TracedWeight(origins.of(w).weight or "", tuple(w.shape), False) for w in s.matrices] for s in call.sweeps
    ]
    return TracedRecurrence(call.kind, call.directions, sweeps)


def _batch_norm(arguments: Arguments, module: nn.Module) -> TracedBatchNorm | None:
    """Where the op's tensors are, if it can fold: they are its module's, and fixed in eval mode."""
    owned = {id(tensor): name for name, tensor in (*own_parameters(module).items(), *own_buffers(module).items())}
    tensors = [arguments.get(name) for name in ("running_mean", "running_var", "weight", "bias")]
    if arguments.get("training") or any(t is not None and id(t) not in owned for t in tensors):
        return None
    names = tuple(None if tensor is None else owned[id(tensor)] for tensor in tensors)
    # A BN module that the model keeps in eval mode now may be put in train mode later.
    live = isinstance(module, BatchNorm)
    return TracedBatchNorm(names, float(arguments.get("eps", 1e-5)), arguments.get("input").dim(), live)
