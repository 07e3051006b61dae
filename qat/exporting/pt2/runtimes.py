"""A `.pt2` file in plain torch, and compiled by Inductor."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from qat.exporting.interface.loaded_model import METADATA_KEY, ExportedModel, Kernels
from qat.exporting.pt2.vetting import vetted
from qat.support.errors import ExportError, first_line
from qat.support.quiet import quietly

_PRODUCT = re.compile(r"conv|linear|(^|add|b|_int_)mm$")


def _products(targets: Iterable[Any]) -> Kernels:
    """Only these count: once compiled, the ops between them are no kernels of their own."""
    counts: dict[str, Counter[str]] = {"int8": Counter(), "float": Counter(), "conversions": Counter()}
    for target in targets:
        name = getattr(target, "__name__", "").partition(".")[0]
        if _PRODUCT.search(name) and "convert" not in name:
            counts["int8" if name.startswith(("q", "_int")) else "float"][name] += 1
    return {kind: dict(counter.most_common()) for kind, counter in counts.items()}


class TorchModel(ExportedModel):
    version = str(torch.__version__)

    def __init__(self, path: Path) -> None:
        archive, extra = vetted(path.read_bytes(), str(path)), {METADATA_KEY: ""}
        try:
            with quietly():
                loaded = torch.export.load(archive, extra_files=extra).module(check_guards=False)
        except Exception as error:
            raise ExportError(f"torch {self.version} cannot load {path} ({first_line(error)}).") from error
        super().__init__(path, extra[METADATA_KEY])
        self.checks_sizes = True  # The graph has its fixed and its equal sizes built in.
        loaded.graph.set_codegen(fx.graph.CodeGen())  # Flat inputs and outputs.
        self.module = fx.GraphModule(loaded, loaded.graph)

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        with torch.no_grad():
            return self.module(*(x.clone() for x in tensors))

    def kernels(self, tensors: Sequence[Tensor]) -> Kernels:
        graphs = (part.graph for part in self.module.modules() if isinstance(part, fx.GraphModule))
        return _products(node.target for graph in graphs for node in graph.nodes)


class InductorModel(TorchModel):
    """The first call compiles, and the first with other sizes compiles once more, for all sizes."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with quietly():
            import torchao.quantization.pt2e.quantizer.x86_inductor_quantizer  # noqa: F401  (registers the lowering)

        from qat.exporting.pt2.kernels import restate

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

    def kernels(self, tensors: Sequence[Tensor]) -> Kernels:
        self.run(tensors)
        return _products(self.targets)
