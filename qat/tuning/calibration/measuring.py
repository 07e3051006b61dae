"""The handler of calibration's forward passes, each of which measures one thing."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from qat.engine.ops.recurrent import RecurrentCall
from qat.engine.ops.weighted import LayerCall
from qat.engine.planning.plan import Site
from qat.engine.simulation.handler import LayerOutput, Memory, Quantize, Wrapper
from qat.engine.simulation.quantizing import Quantizing, matrices_of


def by_channel(x: Tensor, axis: int) -> Tensor:
    """`x` as (before, channels, after), where `axis` has the channels. It is a view in either memory format."""
    last = x.movedim(axis, -1)
    if last.is_contiguous():
        return last.view(-1, x.shape[axis], 1)
    return x.reshape(x.shape[: axis % x.dim()].numel(), x.shape[axis], -1)


class Measuring(Wrapper):
    """A handler that passes the tensors of a forward pass to the given functions, for them to measure.

    Args:
        inner: The handler that does the computing.
        activation: Gets each quantizer's index and input.
        weight: Gets each layer's site and weight, including the matrices of recurrent layers.
        call: Gets each layer's site and call.
    """

    def __init__(
        self,
        inner: Quantizing,
        activation: Callable[[int, Tensor], object] | None = None,
        weight: Callable[[Site, Tensor], object] | None = None,
        call: Callable[[Site, LayerCall], object] | None = None,
    ) -> None:
        super().__init__(inner)
        self.state = inner.state
        self.on_activation, self.on_weight, self.on_call = activation, weight, call

    def activation(self, quantizer: int, x: Tensor, memory: Memory = "shared") -> Tensor:
        if self.on_activation is not None and x.numel():
            self.on_activation(quantizer, x)
        return self.inner.activation(quantizer, x, memory)

    def layer(self, site: Site, call: LayerCall, may_fold: bool) -> LayerOutput:
        if self.on_weight is not None:
            self.on_weight(site, call.weight)
        if self.on_call is not None:
            self.on_call(site, call)
        return self.inner.layer(site, call, may_fold)

    def recurrent(self, site: Site | None, call: RecurrentCall, quantize: Quantize) -> Any:
        if self.on_weight is not None:
            for matrix, weight in matrices_of(self.state, site, call):
                self.on_weight(matrix, weight)
        return self.inner.recurrent(site, call, quantize)
