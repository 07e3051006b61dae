"""Writes a `.pte` file with ExecuTorch's converter."""

import json
from collections.abc import Sequence

import torch
from torch import Tensor, fx

from qat.exporting.capture.operands import FrozenLayer
from qat.exporting.interface.loaded_model import METADATA_KEY
from qat.exporting.mobile.executorch import KERNELS_METHOD
from qat.exporting.mobile.lowering import XnnpackLowering, has_kernel
from qat.exporting.mobile.writer import MobileWriter
from qat.exporting.pt2.lowering import FloatLowering

_aten, _ops = torch.ops.aten, torch.ops.quantized_decomposed
_AS_COPY = {_aten.permute.default: _aten.permute_copy.default, _aten.transpose.int: _aten.transpose_copy.int}


class _Lowering(XnnpackLowering):
    def arrange(self, marked: fx.GraphModule, grids: list[list[float]]) -> None:
        """A reshape after a permuted view would need a copy, which the delegate has only in float."""
        super().arrange(marked, grids)
        for node in marked.graph.nodes:
            node.target = _AS_COPY.get(node.target, node.target)

    def fence(self, x: Tensor, is_rounded_next: bool) -> Tensor:
        """This converter looks only at one op between two grids, so it needs few fences. They stay in the file."""
        return x.clamp(min=torch.finfo(x.dtype).min) if is_rounded_next else x

    def linear(self, layer: FrozenLayer, x: Tensor) -> Tensor:
        """The delegate takes any four dimensions for an image, and a change of its layout breaks a dynamic layer."""
        if x.dim() != 4 or layer.layer.scheme != "dynamic":
            return super().linear(layer, x)
        return super().linear(layer, x.flatten(0, 2)).unflatten(0, x.shape[:3])

    def on_own_grid(self, x: Tensor, layer: FrozenLayer) -> Tensor:
        """The delegate turns this pattern into its dynamic kernel, which takes a range for each row."""
        if not has_kernel(layer):
            return super().on_own_grid(x, layer)
        grid = (*_ops.choose_qparams.tensor(x, -128, 127, 2**-12, torch.int8), -128, 127, torch.int8)
        return _ops.dequantize_per_tensor.tensor(_ops.quantize_per_tensor.tensor(x, *grid), *grid)


class PteWriter(MobileWriter):
    """The `Writer` of `.pte` files."""

    lowering = _Lowering

    def convert(self, module: FloatLowering, inputs: Sequence[Tensor], metadata: str) -> bytes:
        from executorch import exir
        from executorch.exir.passes.constant_prop_pass import constant_prop_pass

        from qat.exporting.mobile.pte_partitions import Partitioner

        program = torch.export.export(module, tuple(inputs), strict=False)
        # This turns the weights into integers, and computes what depends on no input, such as positions.
        program = constant_prop_pass(program, {_ops.dequantize_per_tensor.default, _ops.dequantize_per_channel.default})
        partitioner, texts = Partitioner(), {METADATA_KEY: metadata}
        unchecked = exir.EdgeCompileConfig(_check_ir_validity=False)
        edge = exir.to_edge_transform_and_lower(
            program, partitioner=[partitioner], compile_config=unchecked, constant_methods=texts
        )
        dtypes = [str(x.numpy().dtype) for x in inputs]
        edge._config_methods[KERNELS_METHOD] = json.dumps({"ops": partitioner.kernels, "inputs": dtypes})
        return edge.to_executorch().buffer
