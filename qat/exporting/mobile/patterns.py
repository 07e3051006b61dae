"""Reshapes a marked graph, without changing what it computes, into the patterns that XNNPACK runs in int8.

Both converters take an op as int8 only if each of its operands comes from a dequantize op, and its result goes
straight into a quantize op.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from qat.exporting.pt2.marked import constant, copy_of, op_name, quantizer_of, readers, source
from qat.numerics.batch_norm import as_affine
from qat.numerics.gates import FACTOR_LEVELS, GATED_OPS

_aten = torch.ops.aten
#: Ops that only move or select values, so quantizing before them is the same as quantizing after.
MOVING = {
    *("view", "_unsafe_view", "reshape", "flatten", "squeeze", "unsqueeze", "permute", "transpose", "slice"),
    *("max_pool1d", "max_pool2d", "relu"),
}
_IDENTITIES = {"clone", "alias", "contiguous", "dropout"}
_KERNELS = {"mean", "Linear", "conv1d", "conv2d"}
#: The key in a constant node's `meta` of the scale at which int8 holds it exactly.
CONSTANT_SCALE = "qat_scale"


def _nodes(module: fx.GraphModule, *names: str) -> list[Any]:
    return [node for node in module.graph.nodes if op_name(node) in names]


def _constant_operand(module: fx.GraphModule, node: Any) -> Tensor | None:
    """The second operand of an add or a mul, if it is a number or a stored tensor."""
    other = node.args[1] if op_name(node) in ("add", "mul") and len(node.args) == 2 and not node.kwargs else None
    if isinstance(other, fx.Node):
        return operator.attrgetter(str(other.target))(module) if other.op == "get_attr" else None
    return torch.tensor(float(other)) if isinstance(other, int | float) else None


def _drop_copies(module: fx.GraphModule) -> None:
    for node in _nodes(module, *_IDENTITIES):
        if op_name(node) != "dropout" or not node.args[2]:
            node.replace_all_uses_with(source(node))
    for node in _nodes(module, "view", "_unsafe_view"):
        if isinstance(node.args[1], list):
            node.target = _aten.reshape.default  # A view may have relied on a copy.


def _spell_out_for_converters(module: fx.GraphModule) -> None:
    """LiteRT's converter knows no `alpha`, and ExecuTorch's fails on a batch norm whose tensors are constants."""
    call = module.graph.call_function
    for node in (node for node in _nodes(module, "add", "sub") if node.kwargs.get("alpha", 1) != 1):
        with module.graph.inserting_before(node):
            node.update_arg(1, call(operator.mul, (node.args[1], node.kwargs["alpha"])))
        node.args[1].meta["val"], node.kwargs = node.meta["val"], {}
    for node in _nodes(module, "_native_batch_norm_legit_no_training"):
        node.target = _batch_norm


def _batch_norm(x: Tensor, gamma: Any, beta: Any, mean: Any, variance: Any, _: float, eps: float) -> tuple[Tensor]:
    gain, shift = (each.view(-1, *[1] * (x.dim() - 2)) for each in as_affine(mean, variance, gamma, beta, eps))
    return (x * gain + shift,)


def _drop_clamps_that_the_grid_does(module: fx.GraphModule, grids: list[list[float]]) -> None:
    for node in _nodes(module, "Activation"):
        clamp, (scale, lowest, highest) = source(node), grids[quantizer_of(node) or 0]
        fixed = {"relu": (0.0, None), "relu6": (0.0, 6.0)}
        bounds = (*clamp.args[1:], None)[:2] if op_name(clamp) in ("clamp", "hardtanh") else fixed.get(op_name(clamp))
        if not bounds or not isinstance(bounds[0], int | float) or isinstance(bounds[-1], fx.Node):
            continue
        # Half a level past a bound rounds to the same integer.
        if bounds[0] < (lowest + 0.5) * scale and (bounds[-1] is None or bounds[-1] > (highest - 0.5) * scale):
            node.replace_input_with(clamp, source(clamp))


def _requantize_by_multiplying(module: fx.GraphModule) -> None:
    """From one grid to another, a multiplication by 1 is exact where XNNPACK's own conversion is not.

    Its concatenation needs all inputs on the grid of the output.
    """
    for node in _nodes(module, "Activation"):
        if op_name(joined := source(node)) == "cat" and len(readers(joined)) == 1:
            joined.update_arg(0, [_marked_again(node, x, joined) for x in joined.args[0]])
    for node in _nodes(module, "Activation"):
        if quantizer_of(x := source(node)) not in (None, quantizer_of(node)):
            with module.graph.inserting_before(node):
                product = module.graph.call_function(_aten.mul.Tensor, (x, 1.0))
            product.meta["val"] = x.meta["val"]
            node.replace_input_with(x, product)


def _read_once(module: fx.GraphModule) -> None:
    """Gives each reader of a marker a marker of its own, and so its own dequantize op."""
    for node in _nodes(module, "Activation"):
        for reader in [each for each in readers(node) if op_name(each) not in ("Activation", "Tap")][1:]:
            reader.replace_input_with(node, _marked_again(node, node, reader))


def _quantize_constants(module: fx.GraphModule) -> None:
    """An add or a mul by a constant between two quantizers is int8, if int8 holds the constant exactly."""
    for node in _nodes(module, "add", "mul"):
        value, x = _constant_operand(module, node), node.args[0]
        if value is None or any(quantizer_of(each) is None for each in readers(node)):
            continue
        if op_name(node) == op_name(x) == "mul" and (earlier := _constant_operand(module, x)) is not None:
            value, x = value * earlier, source(x)
        scale, rank = float(value.max()) / FACTOR_LEVELS, node.meta["val"].dim()
        if quantizer_of(x) is None or value.min() <= 0 or not (value / scale).allclose((value / scale).round(), 1e-5):
            continue
        with module.graph.inserting_before(node):
            # LiteRT turns a constant to channels-last only if it has all dimensions.
            stored = constant(module, value.detach().float().view(*[1] * (rank - value.dim()), *value.shape))
        stored.meta[CONSTANT_SCALE] = scale
        node.args, node.target = (_marked_again(x, x, node), stored), getattr(_aten, op_name(node)).Tensor


def _marked_again(marker: fx.Node, x: fx.Node, reader: fx.Node) -> fx.Node:
    """A marker of the same quantizer on `x`, in front of its reader."""
    with reader.graph.inserting_before(reader):
        again = reader.graph.node_copy(marker)
    again.update_arg(0, [x])
    again.meta["val"] = x.meta.get("val")
    return again


def _spread_grids(module: fx.GraphModule) -> None:
    """Repeats a quantizer's marker around the ops that only move its values, so that those run in int8."""
    for node in _nodes(module, "Activation"):
        chain, x = [], source(node)
        while op_name(x) in MOVING:
            chain.append(x)
            x = source(x)
        private = all(len(readers(each)) == 1 for each in (*chain, x))
        if quantizer_of(x) == quantizer_of(node) or (private and op_name(x) in _KERNELS):
            for link in chain:
                link.update_arg(0, _marked_again(node, source(link), link))


def _keep_dimensions_of_means(module: fx.GraphModule) -> None:
    """ExecuTorch delegates a mean over an image only with `keepdim`."""
    for node in _nodes(module, "mean"):
        arguments: list[Any] = [*node.args, None, None]
        x, axes, keeps = arguments[:3]
        if keeps or node.kwargs or x.meta["val"].dim() != 4 or sorted(axis % 4 for axis in axes or ()) != [2, 3]:
            continue
        with module.graph.inserting_before(node):
            pooled = module.graph.call_function(_aten.mean.dim, (x, [2, 3], True))
        pooled.meta["val"] = node.meta["val"][..., None, None]
        node.target, node.args = _aten.view.default, (pooled, list(node.meta["val"].shape))


def pad_pools_with_zeros(module: fx.GraphModule, grids: list[list[float]]) -> None:
    """LiteRT pads a max pool with an op that XNNPACK lacks. Zeros do as well where no value is negative."""
    for node in _nodes(module, "max_pool2d"):
        x, padding = source(node), node.args[3] if len(node.args) in (4, 5) else None
        if not padding or not any(padding) or (quantizer := quantizer_of(x)) is None or grids[quantizer][1] < 0:
            continue
        with module.graph.inserting_before(node):
            sides = [padding[-1]] * 2 + [padding[0]] * 2
            padded = module.graph.call_function(_aten.constant_pad_nd.default, (x, sides, 0.0))
        node.args = (_marked_again(x, padded, node), *node.args[1:3], [0, 0], *node.args[4:])


def resize_by_picking(module: fx.GraphModule) -> None:
    """LiteRT's nearest resize picks other pixels than torch's, unless it enlarges by whole factors."""
    for node in _nodes(module, "upsample_nearest2d"):
        before, after = source(node).meta["val"].shape[2:], node.meta["val"].shape[2:]
        if any(new % old for old, new in zip(before, after, strict=True)):
            # torch's own op says which row and column each pixel comes from.
            grids = torch.stack(torch.meshgrid(*map(torch.arange, before), indexing="ij")).float()[None]
            rows, columns = node.target(grids, *node.args[1:], **node.kwargs)[0].int()
            with module.graph.inserting_before(node):
                picked = constant(module, rows[:, 0].contiguous()), constant(module, columns[0].contiguous())
            node.target, node.args, node.kwargs = _pick, (source(node), *picked), {}


def _pick(x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return x.index_select(2, rows).index_select(3, columns)


def for_float_baseline(marked: fx.GraphModule) -> fx.GraphModule:
    """A copy with Hardswish and Hardsigmoid as single ops again, as the float model has them."""

    def unmarked(node: Any) -> Any:
        return unmarked(source(node)) if op_name(node) == "Activation" else node

    _spell_out_for_converters(marked := copy_of(marked))
    for clamp in _nodes(marked, "clamp"):
        shifted = source(clamp)
        scaled: Any = unmarked(source(shifted)) if op_name(shifted) == "add" and shifted.args[1] == 0.5 else None
        if clamp.args[1:] == (0.0, 1.0) and op_name(scaled) == "mul" and scaled.args[1] == GATED_OPS["hardswish"].slope:
            clamp.target, clamp.args = _aten.hardsigmoid.default, (source(scaled),)
    for product in _nodes(marked, "mul"):
        gate = unmarked(product.args[1])
        if op_name(gate) == "hardsigmoid" and unmarked(source(gate)) is unmarked(source(product)):
            product.target, product.args = _aten.hardswish.default, (source(product),)
    marked.graph.eliminate_dead_code()
    return marked


def arrange(module: fx.GraphModule, grids: list[list[float]]) -> None:
    _drop_copies(module)
    _spell_out_for_converters(module)
    _keep_dimensions_of_means(module)
    _drop_clamps_that_the_grid_does(module, grids)
    module.graph.eliminate_dead_code()
    _requantize_by_multiplying(module)
    _quantize_constants(module)
    module.graph.eliminate_dead_code()
    _spread_grids(module)
    _read_once(module)
