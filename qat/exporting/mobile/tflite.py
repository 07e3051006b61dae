"""Writes a `.tflite` file with LiteRT's converter."""

import importlib.util
import os
from collections.abc import Sequence

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor, fx

from qat.engine.simulation.simulation import Simulation
from qat.exporting.capture.capture import Captured
from qat.exporting.capture.operands import FrozenLayer
from qat.exporting.mobile import patterns, tflite_edits
from qat.exporting.mobile.lowering import XnnpackLowering, has_kernel
from qat.exporting.mobile.writer import MobileWriter
from qat.exporting.pt2.lowering import FloatLowering
from qat.support.errors import ExportError


class _Lowering(XnnpackLowering):
    def arrange(self, marked: fx.GraphModule, grids: list[list[float]]) -> None:
        super().arrange(marked, grids)
        patterns.pad_pools_with_zeros(marked, grids)
        patterns.resize_by_picking(marked)

    def fence(self, x: Tensor, is_rounded_next: bool) -> Tensor:
        """`tflite_edits` takes this op out again."""
        return torch.atan2(x, x.new_full((), tflite_edits.FENCE_OPERAND))

    def linear(self, layer: FrozenLayer, x: Tensor) -> Tensor:
        """A dynamic layer goes through the converter in float, and `tflite_edits` gives it its integers.

        The converter's own dynamic mode would quantize the float layers too. The barriers keep it from folding a
        neighbouring multiplication into the weight.
        """
        if not _is_dynamic(layer):
            return super().linear(layer, x)
        from litert_torch.backend.optimization_barrier import optimization_barrier

        def apart(value: Tensor) -> Tensor:
            return optimization_barrier(value, value)[0]  # Its lowering fails on a single tensor.

        return apart(F.linear(apart(self.equalized(layer, x)), self.kept((id(layer), "floats")), self.bias(layer)))

    def dynamic_weights(self) -> list[tuple[numpy.ndarray, numpy.ndarray]]:
        """Each with the scales of its rows."""
        layers = filter(_is_dynamic, self.layers.values())
        return [(self.kept((id(each), "floats")).numpy(), self.kept((id(each), "scales")).numpy()) for each in layers]


def _is_dynamic(layer: FrozenLayer) -> bool:
    return layer.layer.scheme == "dynamic" and has_kernel(layer)


class TfliteWriter(MobileWriter):
    """The `Writer` of `.tflite` files."""

    lowering = _Lowering

    def __init__(self, captured: Captured, simulation: Simulation) -> None:
        if importlib.util.find_spec("litert_torch") is None:
            raise ExportError(
                "Writing a .tflite file needs LiteRT's converter. Install it in the project's folder: "
                "pip install --no-deps -r litert-converter.txt"
            )
        super().__init__(captured, simulation)

    def convert(self, module: FloatLowering, inputs: Sequence[Tensor], metadata: str) -> bytes:
        os.environ.setdefault("LITERT_TORCH_SHOW_PROGRESS", "no")
        import litert_torch
        from litert_torch.quantize import pt2e_quantizer, quant_config

        config = None
        if module.quantizes:
            # This quantizer never runs. It only tells the converter to fuse the quantize ops.
            scheme = pt2e_quantizer.get_symmetric_quantization_config(is_per_channel=True)
            config = quant_config.QuantConfig(pt2e_quantizer.PT2EQuantizer().set_global(scheme))
        converted = litert_torch.convert(module, tuple(inputs), quant_config=config, enable_x64=True)
        dynamic = module.dynamic_weights() if isinstance(module, _Lowering) else []
        return tflite_edits.finished(converted.model_content(), dynamic, self.captured.signature, metadata)
