"""The forward passes of calibration, each of which measures one thing."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from qat.engine.ops.op import Arguments
from qat.engine.ops.weighted import PRODUCTS, LayerCall
from qat.engine.planning.plan import Fold, Layer, Site
from qat.engine.simulation.forward import Run
from qat.engine.simulation.simulation import Simulation


def by_channel(x: Tensor, axis: int) -> Tensor:
    """(before, channels, after), as a view in either memory format."""
    last = x.movedim(axis, -1)
    if last.is_contiguous():
        return last.view(-1, x.shape[axis], 1)
    return x.reshape(x.shape[: axis % x.dim()].numel(), x.shape[axis], -1)


class Measuring(Run):
    """Shows each quantizer's input and each layer's weight and output to the functions that it is given."""

    def __init__(
        self,
        simulation: Simulation,
        observing: bool,
        activation: Callable[[int, Tensor], object] | None = None,
        weight: Callable[[Site, Tensor], object] | None = None,
        call: Callable[[Site, LayerCall], object] | None = None,
        output: Callable[[Site, Tensor, int], Tensor] | None = None,
    ) -> None:
        super().__init__(simulation, observing)
        self.on_activation, self.on_weight, self.on_call, self.on_output = activation, weight, call, output

    def quantize(self, quantizer: int, x: Tensor, overwrite: bool = False) -> Tensor:
        if self.on_activation is not None and x.numel():
            self.on_activation(quantizer, x)
        return super().quantize(quantizer, x, overwrite)

    def _can_fold(self, fold: Fold) -> bool:
        """A layer's output is then the same thing in float and quantized."""
        return False

    def _matrix(self, id: int, weight: Tensor) -> Tensor:
        if self.on_weight is not None:
            self.on_weight(self.index.active[id], weight)
        return super()._matrix(id, weight)

    def _layer(self, site: Site, layer: Layer, function: Callable[..., Any], arguments: Arguments) -> Tensor:
        call = LayerCall(function, arguments, layer.left)
        if self.on_weight is not None:
            self.on_weight(site, call.weight)
        if self.on_call is not None:
            self.on_call(site, call)
        output = super()._layer(site, layer, function, arguments)
        if self.on_output is None or not output.numel():
            return output
        channels = -1 - call.flipped if call.name in PRODUCTS else 1 - len(layer.shape)
        return self.on_output(site, output, channels)
