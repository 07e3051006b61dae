"""Handlers, which decide what happens at the sites of a forward pass.

`forward.py` finds the sites, and a handler does the work there. Training uses `Quantizing`, and evaluation
`Remembering`. Calibration, analysis and export each bring a handler of their own, through `Simulation.handled_by`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from torch import Tensor

from qat.engine.ops.op import Op
from qat.engine.ops.recurrent import RecurrentCall
from qat.engine.ops.weighted import LayerCall
from qat.engine.planning.plan import Site

#: Whether an activation's memory may be overwritten. `shared`: no, since the model may still use it. `fresh`: yes,
#: nothing else has it. `target`: yes, it is the operand of an in-place op, which gets the result anyway.
Memory = Literal["shared", "fresh", "target"]
#: Takes a quantizer's index and a tensor, and returns the tensor on that quantizer's grid.
Quantize = Callable[[int, Tensor], Tensor]


class LayerOutput(NamedTuple):
    value: Tensor
    #: Whether the batch norm after the layer is included, and so must not run again.
    folded: bool = False


class Handler(ABC):
    """The interface for the work at each site. Each forward pass gets a new handler.

    A subclass implements `activation`, `layer` and `recurrent`. The other methods have defaults.
    """

    #: Whether the ops that are no sites go through `other_op`.
    sees_other_ops = False

    @abstractmethod
    def activation(self, quantizer: int, x: Tensor, memory: Memory = "shared") -> Tensor:
        """`x` has reached the quantizer with this index in the plan. Returns what the model goes on with."""

    @abstractmethod
    def layer(self, site: Site, call: LayerCall, may_fold: bool) -> LayerOutput:
        """Computes an op with a weight. `may_fold`: the batch norm after it could be folded in, in this call."""

    @abstractmethod
    def recurrent(self, site: Site | None, call: RecurrentCall, quantize: Quantize) -> Any:
        """Computes a recurrent op, which has no site if it stays float. `quantize` is for the values inside it."""

    def already_rounded(self, quantizer: int, x: Tensor) -> Tensor:
        """`x` is an input of an int8 op, and lies on this quantizer's grid already."""
        return x

    def fuses_relu(self, quantizer: int) -> bool:
        """Whether `activation` applies the ReLU or ReLU6 in front of this quantizer. If not, that op runs."""
        return False

    def after_site(self, site: Site, result: Any) -> None:  # noqa: B027
        """Called with the result of every quantized site."""

    def write_back(self, target: Tensor, result: Tensor) -> Tensor:
        """Ends an in-place op whose result was computed elsewhere."""
        return target.copy_(result)

    def other_op(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs an op that is never quantized."""
        return function(*args, **kwargs)

    def allows_unknown(self, op: Op) -> bool:
        """Whether an op that no example reached may run in float."""
        return False

    def finish(self, output: Any) -> Any:
        """Called with the model's output when the pass ends. Returns the output that the caller gets."""
        return output

    def for_recomputation(self) -> "Handler":
        """The handler for activation checkpointing, which runs a part of this pass again in backward."""
        return self


class Wrapper(Handler):
    """A handler that delegates to another. A subclass overrides what it wants to see or change."""

    def __init__(self, inner: Handler) -> None:
        self.inner = inner

    def activation(self, quantizer: int, x: Tensor, memory: Memory = "shared") -> Tensor:
        return self.inner.activation(quantizer, x, memory)

    def layer(self, site: Site, call: LayerCall, may_fold: bool) -> LayerOutput:
        return self.inner.layer(site, call, may_fold)

    def recurrent(self, site: Site | None, call: RecurrentCall, quantize: Quantize) -> Any:
        return self.inner.recurrent(site, call, quantize)

    def already_rounded(self, quantizer: int, x: Tensor) -> Tensor:
        return self.inner.already_rounded(quantizer, x)

    def fuses_relu(self, quantizer: int) -> bool:
        return self.inner.fuses_relu(quantizer)

    def after_site(self, site: Site, result: Any) -> None:
        self.inner.after_site(site, result)

    def write_back(self, target: Tensor, result: Tensor) -> Tensor:
        return self.inner.write_back(target, result)

    def allows_unknown(self, op: Op) -> bool:
        return self.inner.allows_unknown(op)

    def finish(self, output: Any) -> Any:
        return self.inner.finish(output)
