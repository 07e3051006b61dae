"""A weight's integers, as the file stores them."""

import onnx_ir as ir
import torch

from qat.config.targets import target_named
from qat.engine.planning.plan import Plan
from qat.exporting.capture.operands import FrozenLayer
from qat.exporting.onnx.builder import Builder
from qat.numerics.weights import per_row

_FLOAT = ir.DataType.FLOAT


class StoredWeight:
    """The weight is `(integers - zero) * scale`, with one scale for each output channel."""

    def __init__(self, frozen: FrozenLayer, plan: Plan) -> None:
        layer, scale = frozen.layer, frozen.operands.scale
        assert scale is not None
        self.name, self.spec, self.scale = layer.weight, layer.spec, scale / frozen.divisors
        self.values, self.multiples = frozen.integers()
        grid = plan.quantizers[frozen.site.inputs[0].quantizer].spec if frozen.site.inputs else None
        #: Whether the runtime multiplies these integers by those of an activation.
        self.on_int8_kernel = layer.scheme == "dynamic" or (grid is not None and not grid.wide)
        # uint8 x uint8 kernels never saturate.
        peak = max(map(abs, layer.spec.integer_range))
        unsigned = self.on_int8_kernel and target_named(plan.target).overflows(grid.steps if grid else 255, peak)
        self.dtype, self.zero = (torch.uint8, 128) if unsigned else (torch.int8, 0)

    def integers(self, build: Builder, axis: int = 0) -> ir.Value:
        """In 8 bits, with the output channels on that axis. A runtime unpacks fewer bits once, as it loads the file."""
        values = (self.values + self.zero).to(self.dtype).transpose(0, axis)
        lowest, highest = self.spec.integer_range
        packs = lowest >= -8 and highest <= 7
        stored = build.constant(values, ir.DataType.INT4.numpy() if packs else None, self.name)
        if self.multiples is not None:
            group_of = build.indices(torch.arange(self.values.shape[1]) // (self.spec.group_size or 1))
            multiples = self.multiples.view(*self.multiples.shape, *[1] * (values.dim() - 2)).transpose(0, axis)
            small = build("Cast", build.constant(multiples.to(torch.int8), name="multiples"), to=_FLOAT)
            stored = build(
                "Mul", build("Cast", stored, to=_FLOAT), build("Gather", small, group_of, axis=int(axis != 1))
            )
        return build("Cast", stored, to=ir.DataType.INT8) if packs or self.multiples is not None else stored

    def floats(self, build: Builder, axis: int = 0) -> ir.Value:
        """A runtime folds these two nodes once, where it would run a dequantize node on every call."""
        floats = build("Cast", self.integers(build, axis), to=_FLOAT)
        return build("Mul", floats, build.constant(per_row(self.scale, self.values).transpose(0, axis)))
