"""The check's simulation passes, which round each weight only once."""

from typing import Any

from torch import Tensor

from qat.engine.ops.weighted import LayerCall
from qat.engine.planning.plan import Site
from qat.engine.simulation import weighted
from qat.engine.simulation.handler import LayerOutput
from qat.engine.simulation.quantizing import Quantizing
from qat.engine.simulation.simulation import Simulation


class RoundedWeights:
    """The rounded weights and biases of a replica, whose parameters and ranges do not change."""

    def __init__(self, simulation: Simulation) -> None:
        self.memory = {parameter.untyped_storage().data_ptr() for parameter in simulation.root.parameters()}
        self.kept: dict[Any, tuple[weighted.Operands, Tensor, Tensor | None]] = {}

    def key(self, site: Site, call: LayerCall, folds: bool) -> Any:
        """None if the model computes the weight or the bias anew in each call."""
        tensors = [x for x in (call.weight, call.bias) if x is not None]
        if any(x.untyped_storage().data_ptr() not in self.memory for x in tensors):
            return None
        return site.id, folds, *(x.data_ptr() for x in tensors)


class Remembering(Quantizing):
    """An eval-mode pass with fake quantization on, which takes its weights from `weights` or adds them there."""

    def __init__(self, simulation: Simulation, weights: RoundedWeights) -> None:
        super().__init__(simulation)
        self.weights = weights

    def layer(self, site: Site, call: LayerCall, may_fold: bool) -> LayerOutput:
        if site.layer is None or (key := self.weights.key(site, call, may_fold)) is None:
            return super().layer(site, call, may_fold)
        if key not in self.weights.kept:
            operands = self.operands(site, call.weight, call.bias, may_fold)
            weight, bias = weighted.simulated_weight(site.layer, operands), weighted.simulated_bias(operands)
            self.weights.kept[key] = (
                operands._replace(weight=weight),
                weight.detach(),
                bias if bias is None else bias.detach(),
            )
        return LayerOutput(weighted.run_rounded(site.layer, call, *self.weights.kept[key]), may_fold)
