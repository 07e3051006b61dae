"""Weight-only layers of up to 4 bits, which stay packed in memory.

At one token a linear layer waits for its weight to be read, so ONNX Runtime's MatMulNBits beats a float product.
"""

import onnx_ir as ir
import torch

from qat.engine.planning.plan import Layer, Plan
from qat.exporting.onnx.builder import CONTRIB, Builder
from qat.exporting.onnx.weights import StoredWeight

_FLOAT = ir.DataType.FLOAT
#: The kernel has a scale for each block of this many inputs, or of 16 where groups are smaller.
_BLOCK = 32
#: What the kernel subtracts from each half of a byte.
_ZERO = 8
#: This `accuracy_level` keeps the input in fp32. A higher one would round it, which was never trained.
_IN_FP32 = 1


def block_of(layer: Layer) -> int | None:
    """None if the kernel cannot hold this weight."""
    (lowest, highest), group_size = layer.spec.integer_range, layer.spec.group_size or _BLOCK
    if layer.scheme != "weight_only" or layer.groups > 1 or lowest < -_ZERO or highest >= _ZERO:
        return None
    return next((size for size in (_BLOCK, 16) if not group_size % size and not layer.shape[1] % size), None)


def packed_weights(plan: Plan) -> set[str]:
    """The names of the weights that a product reads packed. A table that is tied to one reads the same bytes."""
    products = (site.layer for site in plan.sites if site.weighted and site.weighted.kind == "product")
    return {layer.weight for layer in products if layer and block_of(layer)}


def _packed(build: Builder, stored: StoredWeight, block: int) -> tuple[ir.Value, ir.Value]:
    """The bytes, as (outputs, blocks, block / 2), and the scales, as (outputs, blocks)."""
    halves = (stored.values + _ZERO).to(torch.uint8).view(len(stored.values), -1, block // 2, 2)
    scales = build.constant(stored.scale[:, None], name="scale")
    if stored.multiples is None:
        scales = build("Expand", scales, build.indices(list(halves.shape[:2])))
    else:
        multiples = stored.multiples.repeat_interleave((stored.spec.group_size or block) // block, dim=1)
        small = build.constant(multiples[:, : halves.shape[1]].to(torch.int8), name="multiples")
        scales = build("Mul", build("Cast", small, to=_FLOAT), scales)
    return build.constant(halves[..., 0] + 16 * halves[..., 1], name=stored.name), scales


def product(build: Builder, stored: StoredWeight, block: int, x: ir.Value) -> ir.Value:
    outputs, inputs = stored.values.shape
    settings = {"K": inputs, "N": outputs, "bits": 4, "block_size": block, "accuracy_level": _IN_FP32}
    return build.node_outputs("MatMulNBits", [x, *_packed(build, stored, block)], 1, CONTRIB, **settings)[0]


def rows(build: Builder, stored: StoredWeight, block: int, ids: ir.Value) -> ir.Value:
    pairs, scales = (build("Gather", table, ids) for table in _packed(build, stored, block))
    pairs, sixteen = build("Unsqueeze", build("Cast", pairs, to=_FLOAT), build.indices([-1])), build.constant(16, "f4")
    high = build("Floor", build("Div", pairs, sixteen))
    halves = build("Concat", build("Sub", pairs, build("Mul", high, sixteen)), high, axis=-1)
    scales = build("Unsqueeze", scales, build.indices([-2, -1]))
    values = build("Mul", build("Sub", halves, build.constant(_ZERO, "f4")), scales)
    shape = build("Concat", build("Shape", ids), build.indices([stored.values.shape[1]]), axis=0)
    return build("Reshape", values, shape, allowzero=1)
