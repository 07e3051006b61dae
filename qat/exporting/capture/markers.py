"""Runs of a prepared model that turn its quantizers and layers into marker nodes for `torch.export`.

The markers carry no numbers. Each format makes both the int8 file and its float baseline out of them.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qat.engine.ops.op import Arguments, Op
from qat.engine.ops.recurrent import RecurrentCall
from qat.engine.ops.weighted import PRODUCTS, LayerCall, swap_channels
from qat.engine.planning.plan import Layer, Site
from qat.engine.simulation.forward import Run
from qat.engine.simulation.simulation import Simulation
from qat.exporting.capture.operands import Frozen

DOMAIN = "qat"
#: Counts the recurrent calls among the executions, as those in float have no site.
_RECURRENCES = -1


def _marker(kind: str, inputs: list[Tensor], shape: Any, **attributes: int) -> Tensor:
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::{kind}", inputs, dict(attributes), dtype=torch.float32, shape=list(shape), version=1
    )


def read_marker(node: torch.fx.Node) -> tuple[str, dict[str, int]] | None:
    """A marker's kind and attributes. None for any other node."""
    if getattr(node.target, "namespace", "") != "onnx_symbolic" or node.kwargs.get("domain") != DOMAIN:
        return None
    settings: Any = node.kwargs
    return str(node.args[1]), dict(zip(settings["attr_keys"], settings["attr_ints"], strict=True))


class Emitting(Run):
    # The runtime picks an int8 kernel only where it sees each input's grid.
    requantizes = True

    def __init__(self, simulation: Simulation, frozen: Frozen, executions: Counter[int]) -> None:
        super().__init__(simulation, observing=False)
        self.frozen, self.executions = frozen, executions

    def _read_ranges(self) -> None:
        """The markers need no ranges."""

    def _allows_unknown(self, module: str, op: Op) -> bool:
        # Libraries build their masks differently under export. The file is checked afterwards.
        return op.role != "weighted" or super()._allows_unknown(module, op)

    def _fuses_clamp(self, quantizer: int) -> bool:
        return False

    def _write_back(self, target: Tensor, result: Tensor) -> Tensor:
        target.copy_(result)
        return result

    def quantize(self, quantizer: int, x: Tensor, overwrite: bool = False) -> Tensor:
        return _marker("Activation", [x], x.shape, quantizer=quantizer)

    def _layer(self, site: Site, layer: Layer, function: Callable[..., Any], arguments: Arguments) -> Tensor:
        key = {"site": site.id, "execution": self.executions[site.id]}
        frozen = self.frozen.layers[site.id, self.executions[site.id]]
        self.executions[site.id] += 1
        if frozen.folded and layer.fold is not None:
            self.folded.add(layer.fold.site)
        call, shape = LayerCall(function, arguments, layer.left), frozen.operands.weight.shape
        if frozen.operands.factors is not None:
            quantizer = site.inputs[0].quantizer
            call.input = _marker("Activation", [call.input], call.input.shape, quantizer=quantizer, absorbed=1)
        if call.name in PRODUCTS:
            torch._check(call.input.shape[-1] == shape[1])
            output = _marker("Linear", [call.input], (*call.input.shape[:-1], shape[0]), **key)
            return call.finish_product(output)
        if call.name == "embedding":
            return _marker("Embedding", [call.input], (*call.input.shape, shape[1]), **key)
        weight = _marker("Weight", [], (shape[1], shape[0], *shape[2:]) if frozen.swapped else shape, **key)
        if call.transposed and not frozen.swapped:
            weight = swap_channels(weight, call.groups)
        bias = None if frozen.operands.bias is None else _marker("Bias", [], shape[:1], **key)
        return call.run_stored(call.input, weight, bias)

    def _recurrent(self, site: Site | None, call: RecurrentCall) -> Any:
        """One marker for the whole op, in float too: torch would unroll it over the example's length."""
        x, lengths = call.input, call.batch_sizes
        x = lengths.unpacked(x) if lengths else x.transpose(0, 1) if call.batch_first else x
        for each in call.state:
            torch._check(each.shape[-2] == x.shape[-2])
        shapes: list[Any] = [[*x.shape[:-1], call.directions * call.sweeps[0].matrices[1].shape[1]]] * (
            not call.is_cell
        )
        shapes += [list(each.shape) for each in call.state]
        outputs = torch.onnx.ops.symbolic_multi_out(
            f"{DOMAIN}::Recurrent",
            [x, *call.state, *([lengths.lengths] if lengths else [])],
            {"execution": self.executions[_RECURRENCES]},
            dtypes=[torch.float32] * len(shapes),
            shapes=shapes,
            version=1,
        )
        self.executions[_RECURRENCES] += 1
        if call.is_cell:
            return tuple(outputs) if call.kind == "lstm" else outputs[0]
        y = outputs[0]
        return y.flatten(0, 1) if lengths else y.transpose(0, 1) if call.batch_first else y, *outputs[1:]
