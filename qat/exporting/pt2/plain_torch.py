"""A `.pt2` file in plain torch, which computes its numbers in float arithmetic."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from qat.exporting.interface.loaded_model import METADATA_KEY, LoadedModel, OpCounts, counted
from qat.exporting.pt2.vetting import vetted
from qat.support.errors import ExportError, first_line
from qat.support.quiet import quietly

_PRODUCT = re.compile(r"conv|linear|(^|add|b|_int_)mm$")


def count_products(targets: Iterable[Any]) -> OpCounts:
    """Counts only convolutions and matrix products, since Inductor fuses the ops between them."""
    names = (getattr(target, "__name__", "").partition(".")[0] for target in targets)
    products = (name for name in names if _PRODUCT.search(name) and "convert" not in name)
    return counted(("int8" if name.startswith(("q", "_int")) else "float", name) for name in products)


class TorchModel(LoadedModel):
    """Opens the file only after `vetted` has found nothing in it that could run code.

    With `tapped`, the values that the check compares are further outputs.
    """

    version = str(torch.__version__)

    def __init__(self, path: Path, tapped: bool = False) -> None:
        archive, extra = vetted(path.read_bytes(), str(path)), {METADATA_KEY: ""}
        try:
            with quietly():
                loaded = torch.export.load(archive, extra_files=extra).module(check_guards=False)
        except Exception as error:
            raise ExportError(f"torch {self.version} cannot load {path} ({first_line(error)}).") from error
        super().__init__(path, extra[METADATA_KEY])
        loaded.graph.set_codegen(fx.graph.CodeGen())  # Flat inputs and outputs.
        nodes = {node.name: node for node in loaded.graph.nodes}
        self.tapped_keys = [key for key, name in self.steps.items() if tapped and name in nodes]
        output: Any = loaded.graph.output_node()
        output.args = ((*output.args[0], *(nodes[self.steps[key]] for key in self.tapped_keys)),)
        self.module = fx.GraphModule(loaded, loaded.graph)

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        with torch.no_grad():
            return self.module(*(x.clone() for x in tensors))

    def kernels(self, tensors: Sequence[Tensor]) -> OpCounts:
        graphs = (part.graph for part in self.module.modules() if isinstance(part, fx.GraphModule))
        return count_products(node.target for graph in graphs for node in graph.nodes)
