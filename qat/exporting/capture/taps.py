"""Taps: the values that the check compares with the simulation's. A step leads from some taps to the next one."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor

from qat.engine.ops.recurrent import RecurrentCall
from qat.engine.ops.weighted import LayerCall
from qat.engine.planning.plan import Plan, Site
from qat.engine.simulation.handler import Handler, LayerOutput, Memory, Quantize, Wrapper
from qat.support.pytree import map_tensors
from qat.support.torch_private import name_of

#: A detector's choices turn on the last bit of a score, and change the order and the number of all that follows. So
#: what these ops read is tapped too, and the simulation then makes the file's choices.
_CHOOSING = {"nms", "topk", "sort", "argsort", "gt", "ge", "lt", "le"}
CHOICE = "r"


def sweep_key(execution: int, index: int) -> str:
    """The key of the hidden states of one sweep. A format taps those itself, as they lie inside one marker."""
    return f"s{execution}.{index}"


class Taps:
    """What to do at each tap. The same model run in the same way gives the same keys, in the capture and in the check.

    Each method returns the value that the model goes on with.
    """

    def __init__(self, plan: Plan, at_choices: bool) -> None:
        self.at_choices = at_choices
        #: The layers whose result is tapped only behind its quantizer, so that the runtime can fuse the two.
        self.rounded_layers = plan.rounded_layers()
        self.counts: Counter[str] = Counter()

    def key(self, stem: str) -> str:
        self.counts[stem] += 1
        return f"{stem}.{self.counts[stem] - 1}"

    def rounded(self, key: str, quantizer: int, x: Tensor, inner: Handler) -> Tensor:
        """`x` has reached a quantizer. The tap is its rounded value, without equalization factors."""
        raise NotImplementedError

    def input(self, key: str, site: Site, x: Tensor) -> Tensor:
        """The float input of a layer."""
        raise NotImplementedError

    def output(self, key: str, site: Site, x: Tensor, call: LayerCall | None) -> Tensor:
        """The float result of a layer. That of a recurrent one has no `call`."""
        raise NotImplementedError

    def choose(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs an op that ranks or thresholds floats, and taps those."""
        raise NotImplementedError


class Tapping(Wrapper):
    """A handler that passes each tap to `taps`."""

    def __init__(self, inner: Handler, taps: Taps) -> None:
        super().__init__(inner)
        self.taps, self.sees_other_ops = taps, taps.at_choices

    def other_op(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        name = name_of(function).partition(".")[0].strip("_")
        if name in _CHOOSING and args and isinstance(args[0], Tensor) and args[0].is_floating_point():
            return self.taps.choose(name, function, args, kwargs)
        return function(*args, **kwargs)

    def fuses_relu(self, quantizer: int) -> bool:
        return False

    def activation(self, quantizer: int, x: Tensor, memory: Memory = "shared") -> Tensor:
        return self.taps.rounded(self.taps.key(f"q{quantizer}"), quantizer, x, self.inner)

    def layer(self, site: Site, call: LayerCall, may_fold: bool) -> LayerOutput:
        if not site.inputs and call.input.is_floating_point():
            call.input = self.taps.input(self.taps.key(f"i{site.id}"), site, call.input)
        value, folded = self.inner.layer(site, call, may_fold)
        if site.id not in self.taps.rounded_layers:
            value = self.taps.output(self.taps.key(f"o{site.id}"), site, value, call)
        return LayerOutput(value, folded)

    def recurrent(self, site: Site | None, call: RecurrentCall, quantize: Quantize) -> Any:
        if site is None:
            return self.inner.recurrent(site, call, quantize)
        taps = self.taps
        call.input, call.state = map_tensors(
            lambda x: taps.input(taps.key(f"i{site.id}"), site, x), (call.input, call.state)
        )
        # The quantizers inside the op are not taps: a file has them in a loop.
        result = self.inner.recurrent(site, call, self.inner.activation)
        return map_tensors(lambda x: taps.output(taps.key(f"o{site.id}"), site, x, None), result)
