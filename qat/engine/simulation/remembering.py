"""Evaluation that rounds each weight only once, for as long as nothing that it is made from changes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qat.engine.ops import constants
from qat.engine.ops.weighted import LayerCall
from qat.engine.planning.plan import Site
from qat.engine.simulation.quantizing import Quantizing
from qat.engine.simulation.rounded import Rounded
from qat.engine.simulation.state import QuantizationState
from qat.numerics.fast.integer_forward import worthwhile
from qat.support import unchanged
from qat.support.torch_private import base_of

_RANGES = "ranges"


class Results:
    """Results, each with the stamps of the tensors that it was computed from. Copies of a model start without any."""

    def __init__(self) -> None:
        self.entries: dict[Any, tuple[list[Any], Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def stamps(self, tensors: Sequence[Tensor]) -> list[Any] | None:
        return unchanged.stamps(tensors)

    def after_reading(self, tensors: Sequence[Tensor]) -> None:
        unchanged.watch(tensors)

    def get[Result](self, key: Any, tensors: Sequence[Tensor], compute: Callable[[], Result]) -> Result:
        stamps, entry = self.stamps(tensors), self.entries.get(key)
        if entry is not None and entry[0] == stamps:
            return entry[1]
        self.entries.pop(key, None)
        result = compute()
        if stamps is not None:
            self.entries[key] = stamps, result
            self.after_reading(tensors)
        return result


class ReplicaResults(Results):
    """For a replica, which nothing writes to. The exporters have handed its memory to NumPy."""

    def stamps(self, tensors: Sequence[Tensor]) -> list[Any]:
        return [(x.data_ptr(), x.shape, x.stride()) for x in tensors]

    def after_reading(self, tensors: Sequence[Tensor]) -> None:
        pass


class Remembering(Quantizing):
    """A pass that neither observes nor takes gradients. It takes its weights from `memory`, or adds them there."""

    def __init__(self, state: QuantizationState, memory: Results) -> None:
        self.memory = memory
        super().__init__(state)

    def refresh(self) -> None:
        """New ranges or adjustments come with an empty memory of the weights."""

        def read() -> tuple[Any, ...]:
            Quantizing.refresh(self)
            return self.grids, self.scales, self.peaks, type(self.memory)()

        adjustments = self.state.adjustments
        numbers = [self.state.ranges.state, adjustments.state, adjustments.nudges]
        self.grids, self.scales, self.peaks, self.weights = self.memory.get(_RANGES, numbers, read)

    def finish(self, output: Any) -> Any:
        self.memory.after_reading([self.state.adjustments.nudges])
        return super().finish(output)

    def _made_from(self, site: Site, weight: Tensor, bias: Tensor | None) -> list[Tensor] | None:
        """The model's tensors behind a layer. None if it computes those in each call, or wants their gradients."""
        own = [weight] if bias is None else [weight, bias]
        if torch.is_grad_enabled() or not all(isinstance(base_of(x), nn.Parameter) for x in own):
            return None
        if site.layer is None or (fold := site.layer.fold) is None:
            return own
        if fold.steps:
            return own + constants.tensors_of(fold.steps, self.state.root)
        module = self.state.scopes[fold.module].module
        return own + [getattr(module, name) for name in fold.tensors if name is not None]

    def suits_int8(self, site: Site, call: LayerCall) -> bool:
        assert site.layer is not None
        if isinstance(self.memory, ReplicaResults):
            return False  # The check's few passes would not repay the packing.
        if _RANGES in self.memory.entries and worthwhile(call.input, call.weight, site.layer.spec.peak, is_kept=True):
            tensors = self._made_from(site, call.weight, call.bias)
            if tensors is not None and all(map(unchanged.can_stamp, tensors)):
                return True
        return super().suits_int8(site, call)

    def rounded(
        self, site: Site, weight: Tensor, bias: Tensor | None = None, folds: bool = False, as_integers: bool = False
    ) -> Rounded:
        def compute() -> Rounded:
            result = Quantizing.rounded(self, site, weight, bias, folds, as_integers)
            # oneDNN would take the model's own bias as writable, and so end the watch on it.
            bias_copy = result.bias if result.bias is None else result.bias.clone()
            return result._replace(bias=bias_copy, integers=result.integers and result.integers._replace(packed={}))

        if (tensors := self._made_from(site, weight, bias)) is None:
            return super().rounded(site, weight, bias, folds, as_integers)
        return self.weights.get((site.id, folds, as_integers), tensors, compute)
