"""Runs a `.pt2` file on int8 kernels, compiled by Inductor with torchao's lowering."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from qat.exporting.interface.loaded_model import OpCounts
from qat.exporting.pt2.kernels import restate
from qat.exporting.pt2.plain_torch import TorchModel, count_products
from qat.support.quiet import quietly


class InductorModel(TorchModel):
    """The first call compiles, and the first with other sizes compiles once more, for all sizes."""

    def __init__(self, path: Path, tapped: bool = False) -> None:
        super().__init__(path, tapped)
        with quietly():
            import torchao.quantization.pt2e.quantizer.x86_inductor_quantizer  # noqa: F401  (registers the lowering)

        restate(self.module)
        self.compiled = torch.compile(self.module.forward, backend=self._compile)
        self.targets: list[Any] = []

    def _compile(self, module: fx.GraphModule, inputs: list[Any]) -> Any:
        self.targets = []
        with quietly():
            return torch._inductor.compile(module, inputs, {"post_grad_custom_post_pass": self._note})

    def _note(self, graph: fx.Graph) -> None:
        self.targets += [node.target for node in graph.nodes]

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        # Freezing makes the weights constants, which the lowering needs. Dynamo reads the setting too.
        freezing = torch._inductor.config.patch(freezing=True)
        # Inductor turns a recurrent layer's scan into a loop that reads its counter from a tensor.
        reading_scalars = torch._dynamo.config.patch(capture_scalar_outputs=True)
        with torch.no_grad(), freezing, reading_scalars:
            return self.compiled(*(x.clone() for x in tensors))

    def kernels(self, tensors: Sequence[Tensor]) -> OpCounts:
        self.run(tensors)
        return count_products(self.targets)
