"""Restates a program's rounding in the quantize and dequantize ops that torchao lowers to int8 kernels."""

from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # Defines those ops.
from torch import fx
from torch._prims_common import is_contiguous_or_false

from qat.numerics.fast.onednn import exact_peak

_aten, _quantized = torch.ops.aten, torch.ops.quantized_decomposed
_LAYERS = (_aten.linear.default, _aten.conv1d.default, _aten.conv2d.default)


def _chain(node: Any, *targets: Any) -> list[Any]:
    """The node, its first argument, and so on, if they are calls of these ops. Otherwise empty."""
    found = []
    for target in targets:
        if not isinstance(node, fx.Node) or getattr(node.target, "overloadpacket", None) is not target:
            return []
        found.append(node)
        node = node.args[0]
    return found


def _restate_rounding(node: fx.Node) -> None:
    """`clamp(round(x / scale), lowest, highest) * scale`."""
    chain = _chain(node, _aten.mul, _aten.clamp, _aten.round, _aten.div)
    if not chain or len(chain[1].args) != 3 or chain[3].args[1] != node.args[1]:
        return
    (x, scale), (_, lowest, highest), call = chain[3].args, chain[1].args, node.graph.call_function
    zero: Any
    with node.graph.inserting_before(node):
        if isinstance(scale, fx.Node):
            if not (_chain(highest, _aten.add) and highest.args == (lowest, 255) and scale.meta["val"].dim() == 0):
                return
            zero, overload = call(_aten.to.dtype, (call(_aten.neg.default, (lowest,)), torch.int64)), "tensor"
        elif isinstance(lowest, float) and isinstance(highest, float) and 0 <= -lowest <= highest - lowest <= 255:
            if lowest % 1 or highest % 1:
                return
            if highest - lowest < 255:  # A fused kernel saturates only at the end of uint8.
                x = call(_aten.clamp_max.default, (x, highest * scale))
            zero, overload = int(-lowest), "default"
        else:
            return
        grid = (scale, zero, 0, 255, torch.uint8)
        integers = call(getattr(_quantized.quantize_per_tensor, overload), (x, *grid))
        node.replace_all_uses_with(call(getattr(_quantized.dequantize_per_tensor, overload), (integers, *grid)))


def _restate_weight(module: fx.GraphModule, layer: Any) -> None:
    """`integers.float() * scale`, where the input is quantized too. Inductor folds any other weight into floats."""
    chain = _chain(layer.args[1], _aten.mul, _aten.to)
    if not chain or not _chain(layer.args[0], _quantized.dequantize_per_tensor):
        return
    nodes = chain[1].args[0], chain[0].args[1]
    if any(getattr(node, "op", None) != "get_attr" for node in nodes):
        return
    integers, scale = (module.get_buffer(node.target) for node in nodes)
    if integers.dtype != torch.int8 or integers.int().abs().max() > exact_peak():
        return
    module.register_buffer(f"{layer.name}_scale", scale.flatten())
    module.register_buffer(f"{layer.name}_zero", torch.zeros(len(scale), dtype=torch.int64))
    with module.graph.inserting_before(layer):
        grid = (module.graph.get_attr(f"{layer.name}_{part}") for part in ("scale", "zero"))
        arguments = (nodes[0], *grid, 0, -128, 127, torch.int8)
        layer.update_arg(1, module.graph.call_function(_quantized.dequantize_per_channel.default, arguments))


def _reads_transposed_input(layer: Any) -> bool:
    x = layer.args[0].meta["val"]
    return x.dim() > 2 and not is_contiguous_or_false(x)


def _flatten_rows(layer: Any) -> None:
    """A linear layer on a transposed input becomes a batched product, which torchao lowers only at fixed sizes."""
    x, graph = layer.args[0], layer.graph
    rank = layer.meta["val"].dim()
    if not _chain(layer.args[1], _quantized.dequantize_per_channel):
        return
    outputs, features = layer.args[1].args[0].meta["val"].shape
    quantize = x.args[0]
    with graph.inserting_before(layer):
        unquantized = quantize.args[0]
        leading = [graph.call_function(_aten.sym_size.int, (unquantized, axis)) for axis in range(rank - 1)]
        rows = graph.call_function(_aten.reshape.default, (unquantized, [-1, features]))
        rows = graph.call_function(quantize.target, (rows, *quantize.args[1:]))
        rows = graph.call_function(x.target, (rows, *x.args[1:]))
        product = graph.call_function(layer.target, (rows, *layer.args[1:]), layer.kwargs)
        layer.replace_all_uses_with(graph.call_function(_aten.reshape.default, (product, [*leading, outputs])))


def restate(module: fx.GraphModule) -> None:
    linears = module.graph.find_nodes(op="call_function", target=_aten.linear.default)
    transposed = {layer for layer in linears if _reads_transposed_input(layer)}
    for node in list(module.graph.nodes):
        if _chain(node, _aten.to, _quantized.dequantize_per_tensor) and node.args[1:] == (torch.float32,):
            node.replace_all_uses_with(node.all_input_nodes[0])
        _restate_rounding(node)
        if node.target in _LAYERS:
            _restate_weight(module, node)
        if node in transposed:
            _flatten_rows(node)
    module.graph.eliminate_dead_code()
    module.recompile()
