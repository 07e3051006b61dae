"""Tells the int8 ops of a marked graph from the float ones, and puts a fence where they meet.

Left alone, a converter spreads a grid to the float ops near it, and so rounds values that training never rounded.
"""

from typing import Any

from torch import Tensor, fx

from qat.exporting.capture.markers import read_marker
from qat.exporting.mobile.patterns import CONSTANT_SCALE, MOVING
from qat.exporting.pt2.equalization import Execution
from qat.exporting.pt2.marked import op_name, quantizer_of, readers, source

#: The key in a node's `meta` that makes it a fence. The lowering turns it into something that its converter stops at.
#: The value says whether a quantizer follows directly behind an op that reads the fence.
FENCE = "qat_fence"
_WITHOUT_WEIGHT = {"add", "mul", "cat", "mean", "adaptive_avg_pool2d", "sigmoid"}
_CLAMPS = {"relu", "relu6", "hardtanh", "clamp"}


def _execution(node: fx.Node) -> Execution | None:
    """That of the layer which this node computes."""
    marked: Any = node.args[1] if op_name(node) in ("conv1d", "conv2d") else node
    if op_name(marked) != ("Linear" if marked is node else "Weight") or not (marker := read_marker(marked)):
        return None
    return marker[1]["site"], marker[1]["execution"]


def _int8_group(node: fx.Node, with_kernel: set[Execution]) -> list[fx.Node]:
    """The op and any ReLU that fuses into it, if it reads only rounded values and its result is rounded at once."""
    name, group = op_name(node), [node]
    operands = [
        x for x in node.all_input_nodes if op_name(x) not in ("Weight", "Bias") and CONSTANT_SCALE not in x.meta
    ]
    grids = set(map(quantizer_of, operands))
    is_layer, moves = _execution(node) in with_kernel, name.removesuffix("_copy") in (*MOVING, "constant_pad_nd")
    if (is_layer or name == "add") and len(after := readers(node)) == 1 and op_name(after[0]) in _CLAMPS:
        group += after
    written = set(map(quantizer_of, readers(group[-1])))
    if not grids or None in grids | written or len(written) != 1:
        return []
    has_number = name in ("add", "mul") and not all(isinstance(each, fx.Node) for each in node.args[:2])
    return group if is_layer or (name in _WITHOUT_WEIGHT and not has_number) or (moves and grids == written) else []


def _same(x: Tensor) -> Tensor:
    return x


def _fence_off(x: fx.Node, fenced: list[fx.Node]) -> None:
    with x.graph.inserting_before(min(fenced)):
        fence = x.graph.call_function(_same, (x,))
    fence.meta[FENCE] = any(quantizer_of(after) is not None for each in fenced for after in readers(each))
    for reader in fenced:
        reader.replace_input_with(x, fence)


def put_up(graph: fx.Graph, with_kernel: set[Execution]) -> set[Execution]:
    """`with_kernel` are the static layers that XNNPACK has a kernel for. Returns those that can really use it."""
    nodes = list(graph.nodes)
    int8 = {each for node in nodes for each in _int8_group(node, with_kernel)}
    from_input = {node for node in nodes if node.op == "placeholder"}
    for node in nodes:
        if not from_input.isdisjoint(node.all_input_nodes):
            from_input.add(node)
    for node in (node for node in nodes if node in from_input and node not in int8):
        rounding = [each for each in readers(node) if quantizer_of(each) is not None and source(each) is node]
        if quantizer_of(node) is not None:
            others = (each for each in readers(node) if each not in int8 and each not in rounding)
            fenced = [each for each in others if each.op != "output" and op_name(each) != "Tap"]
        else:
            fenced = [] if node.op == "placeholder" and len(node.users) == 1 else rounding
        if fenced:
            _fence_off(node, fenced)
    return {execution for node in int8 if (execution := _execution(node))}
