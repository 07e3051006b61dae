"""Finds the taps in the program that is saved, and makes them outputs for the check."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, fx

from qat.exporting.interface.loaded_model import Tapped
from qat.exporting.pt2.plain_torch import TorchModel

#: The exporter keeps this op although nothing reads it, and it carries a text. It never gets into a file.
_NOTE = torch.ops.aten._assert_async.msg
_PREFIX = "qat tap "


def tap(x: Tensor, key: str) -> None:
    """Call this under `torch.export`."""
    _NOTE(x, _PREFIX + key)


def take_notes(graph: fx.Graph) -> dict[str, str]:
    """Removes what `tap` has put into the graph, and returns the name of each tap's node."""
    names = {}
    for node in graph.find_nodes(op="call_function", target=_NOTE):
        if (text := str(node.args[1])).startswith(_PREFIX):
            names[text.removeprefix(_PREFIX)] = node.all_input_nodes[0].name
            graph.erase_node(node)
    return names


def open_tapped(runtime: Callable[..., TorchModel], path: Path) -> Tapped:
    loaded = runtime(path, tapped=True)
    return Tapped(loaded, loaded.tapped_keys)
