"""Reshapes the marked graph, without changing what it computes, into the patterns that runtimes fuse."""

import itertools

import onnx_ir as ir

from qat.exporting.capture.markers import DOMAIN
from qat.exporting.onnx.builder import TAPS, Builder, has_one_use

#: Ops that only move or select values, so quantizing before them is the same as quantizing after.
_MOVING = {
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Identity", "Expand", "Tile", "Slice"),
    *("Gather", "Split", "MaxPool", "DepthToSpace", "SpaceToDepth", "Resize", "Pad", "Relu"),
}
_GEMM_ACTIVATIONS = {"Relu", "LeakyRelu", "Elu", "Selu", "Sigmoid", "HardSigmoid", "Tanh", "Softplus", "Softsign"}
#: Says of a weight whether its layer is meant to run on an int8 kernel.
INT8 = "qat_int8"


def _quantizer(node: ir.Node | None) -> int | None:
    if node is None or (node.domain, node.op_type) != (DOMAIN, "Activation"):
        return None
    return node.attributes.get_int("quantizer")


def _source(node: ir.Node) -> ir.Node | None:
    return node.inputs[0].producer() if node.inputs and node.inputs[0] is not None else None


def _moves(node: ir.Node) -> bool:
    if node.op_type == "Resize":
        return node.attributes.get_string("mode", "nearest") == "nearest"
    if node.op_type == "Pad" and len(node.inputs) > 2 and node.inputs[2] is not None:
        fill = ir.convenience.get_const_tensor(node.inputs[2])
        return fill is not None and not fill.numpy().any()
    return node.op_type in _MOVING


def _upstream(node: ir.Node, also: tuple[str, ...] = ()) -> tuple[list[ir.Node], ir.Node | None]:
    """The moving ops that lead to the node's first input, nearest first, and the node before them."""
    chain = []
    source = _source(node)
    while source is not None and (_moves(source) or source.op_type in also):
        chain.append(source)
        source = _source(source)
    return chain, source


def _mark_input(node: ir.Node, quantizer: int) -> None:
    if _quantizer(_source(node)) is None and node.inputs[0] is not None:
        node.replace_input_with(0, Builder(node).activation(node.inputs[0], quantizer))


def pool_globally(graph: ir.Graph) -> None:
    """A mean over all spatial axes has an int8 kernel only as GlobalAveragePool."""
    for node in [node for node in graph if node.op_type == "ReduceMean" and len(node.inputs) == 2]:
        x, axes = node.inputs[0], ir.convenience.get_const_tensor(node.inputs[1]) if node.inputs[1] else None
        if x is None or x.shape is None or axes is None or (rank := len(x.shape)) <= 3:
            continue
        if sorted(axes.numpy().ravel() % rank) == list(range(2, rank)):
            build = Builder(node)
            pooled = build("GlobalAveragePool", x)
            pooled.shape, pooled.type = ir.Shape([*x.shape[:2], *[1] * (rank - 2)]), x.type
            build.replace_anchor(pooled if node.attributes.get_int("keepdims", 1) else build("Flatten", pooled))


def divide_by_roots(graph: ir.Graph) -> None:
    """ONNX Runtime fuses the seven nodes of an RMS norm only if it divides, and torch's `rsqrt` multiplies."""
    for node in [node for node in graph if node.op_type == "Mul"]:
        inverse = node.inputs[1] and node.inputs[1].producer()
        root = inverse and inverse.op_type == "Reciprocal" and _source(inverse)
        if inverse and root and root.op_type == "Sqrt" and has_one_use(node.inputs[1]):
            node.op_type = "Div"
            node.replace_input_with(1, inverse.inputs[0])


def spread_grids(graph: ir.Graph) -> None:
    """Repeats a quantizer's marker between the ops that only move its values, so that those run in int8.

    A marker also goes directly after the Conv, Gemm or pool that computes the values, so that the two fuse.
    """
    for node in list(graph):
        if (quantizer := _quantizer(node)) is None:
            continue
        chain, source = _upstream(node)
        if _quantizer(source) == quantizer:
            for link in chain:
                _mark_input(link, quantizer)
            continue
        chain, source = _upstream(node, also=("Clip",))
        reshaped = any(link.op_type in ("Reshape", "Flatten") for link in chain)
        private = all(has_one_use(link.inputs[0]) for link in (node, *chain))
        behind_kernel = source is not None and source.op_type in ("Gemm", "GlobalAveragePool") and reshaped
        if private and (behind_kernel or _is_int8_convolution(source)):
            for link in chain:
                _mark_input(link, quantizer)
                link.outputs[0].meta.pop(TAPS, None)  # It is rounded now, and the quantizer's own tap checks it.
    for node in list(graph):
        if _quantizer(node) is not None and _quantizer(_source(node)) == _quantizer(node) and node.inputs[0]:
            Builder(node).replace_anchor(node.inputs[0])


def _is_int8_convolution(node: ir.Node | None) -> bool:
    """Whether it is a Conv whose weight is marked for an int8 kernel. A lowering may have transposed that weight."""
    if node is None or node.op_type != "Conv" or (weight := node.inputs[1]) is None:
        return False
    while (producer := weight.producer()) is not None and producer.op_type == "Transpose" and producer.inputs[0]:
        weight = producer.inputs[0]
    return bool(weight.meta.get(INT8))


def dequantize_once(graph: ir.Graph) -> None:
    """ONNX Runtime gives each reader of a dequantize node its own copy, which only an int8 kernel makes free.

    It then also misses the SiLU in a Sigmoid and a Mul. A one-input Sum keeps the readers together.
    """
    for node in list(graph):
        if _quantizer(node) is None:
            continue
        for reader in [each for each in node.outputs[0].consumers() if each.op_type == "Shape"]:
            reader.replace_input_with(0, node.inputs[0])
        in_float = [use for use in node.outputs[0].uses() if use.node.graph is graph and _reads_floats(use.node)]
        if len(in_float) > 1:
            first = next(each for each in graph if any(each is use.node for use in in_float))
            shared = Builder(first)("Sum", node.outputs[0])
            for reader, slot in in_float:
                reader.replace_input_with(slot, shared)


def _reads_floats(node: ir.Node) -> bool:
    quantized = all(_quantizer(each.producer()) is not None for each in node.inputs if each is not None)
    ranged = any(_quantizer(reader) is not None for reader in node.outputs[0].consumers())
    return node.op_type in ("Sigmoid", "Mul") and not (quantized and ranged)


def block_rewrites(graph: ir.Graph) -> None:
    """Puts a one-input Sum where ONNX Runtime would otherwise compute something that was never trained.

    Such a Sum is an identity that the optimizer leaves in place.
    Without it, the runtime quantizes the weight of any float layer between a dequantize and a quantize node.
    It merges two grids in a row into a third, which no longer fits the next layer's int32 bias.
    And it would rather fuse an activation into a float Gemm than run that Gemm in int8.
    """
    for node in list(graph):
        arriving = _quantizer(_upstream(node, also=("Clip",))[1])
        requantizes = arriving is not None and (_is_float_layer(node) or _quantizer(node) not in (None, arriving))
        if requantizes or _would_fuse_in_float(node):
            node.replace_input_with(0, Builder(node)("Sum", node.inputs[0]))


def block_moves_into_subgraphs(graph: ir.Graph) -> None:
    """ONNX Runtime moves a dequantize node down through moving ops, and aborts where a subgraph reads the result."""
    for node, following in itertools.pairwise(list(graph)):
        if not (_moves(node) and _quantizer(_upstream(node)[1]) is not None):
            continue
        for value in node.outputs:
            if inside := [use for use in value.uses() if use.node.graph is not graph]:
                blocked = Builder(following)("Sum", value)
                for reader, slot in inside:
                    reader.replace_input_with(slot, blocked)


def _would_fuse_in_float(node: ir.Node) -> bool:
    gemm = _source(node)
    if node.op_type not in _GEMM_ACTIVATIONS or gemm is None or gemm.op_type != "Gemm" or _is_float_layer(gemm):
        return False
    # A ReLU in front of a quantizer just disappears into it.
    return node.op_type != "Relu" or any(_quantizer(reader) is None for reader in node.outputs[0].consumers())


def _is_float_layer(node: ir.Node) -> bool:
    weight = node.inputs[1] if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul") else None
    return weight is not None and (weight.is_initializer() or weight.meta.get(INT8) is False)


def keep_adds_out_of_norms(graph: ir.Graph) -> None:
    """ONNX Runtime fuses an Add into the layer norm after it, and that kernel takes three times as long as the two."""
    for node in [node for node in graph if node.op_type == "LayerNormalization"]:
        if (source := _source(node)) is not None and source.op_type == "Add":
            source.op_type = "Sum"
