"""A weight's integers, as the file stores them."""

import onnx_ir as ir
import torch

from qat.config.targets import target_named
from qat.engine.plan import Plan
from qat.export.builder import Builder
from qat.export.frozen import FrozenLayer
from qat.numerics.grid import to_integers
from qat.numerics.weights import per_row


class StoredWeight:
    """The weight is `(values - zero) * scale`, with one scale for each output channel."""

    def __init__(self, frozen: FrozenLayer, plan: Plan) -> None:
        layer, (weight, _, scale, _) = frozen.layer, frozen.operands
        assert scale is not None
        self.name, self.scale = layer.weight, scale
        lowest, highest = layer.spec.integer_range
        self.values = to_integers(weight.detach().float(), per_row(scale, weight), lowest, highest)
        grid = plan.quantizers[frozen.site.inputs[0].quantizer].spec if frozen.site.inputs else None
        #: Whether the runtime multiplies these integers by those of an activation.
        self.multiplied = layer.scheme == "dynamic" or (grid is not None and not grid.wide)
        peak = max(-lowest, highest)
        # uint8 x uint8 kernels never saturate.
        unsigned = self.multiplied and target_named(plan.target).overflows(grid.steps if grid else 255, peak)
        self.dtype, self.zero = (torch.uint8, 128) if unsigned else (torch.int8, 0)

    def integers(self, build: Builder, axis: int = 0) -> ir.Value:
        """With the output channels on that axis."""
        return build.constant((self.values + self.zero).to(self.dtype).transpose(0, axis), name=self.name)

    def floats(self, build: Builder, axis: int = 0) -> ir.Value:
        """A runtime folds these two nodes once, where it would run a dequantize node on every call."""
        floats = build("Cast", self.integers(build, axis), to=ir.DataType.FLOAT)
        return build("Mul", floats, build.constant(per_row(self.scale, self.values).transpose(0, axis)))
