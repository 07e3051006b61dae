"""The numbers of one eval run of a prepared model, which the file will store."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from qat.engine.ops.recurrent import RecurrentCall
from qat.engine.ops.weighted import LayerCall
from qat.engine.planning.plan import Layer, Site, Sweep
from qat.engine.simulation.forward import Run
from qat.engine.simulation.simulation import Simulation
from qat.engine.simulation.weighted import Operands, simulate, without_factors


@dataclass
class FrozenLayer:
    """One execution of a weighted site, with the numbers that the simulation used."""

    site: Site
    layer: Layer
    operands: Operands
    folded: bool = False
    #: Whether the op takes its output channels in dimension 1, as a transposed conv with one group does.
    swapped: bool = False
    #: The factors of its output's channels, which its scales absorb.
    divisors: Tensor | float = 1.0

    @property
    def float_weight(self) -> Tensor:
        """For an input that has no factors."""
        return without_factors(self.operands.weight, self.operands.factors)


@dataclass
class FrozenRecurrence:
    """One call of a recurrent op. One that stays in float has no sweeps and no matrices."""

    call: RecurrentCall
    sweeps: tuple[Sweep, ...]
    matrices: dict[int, FrozenLayer]

    def quantizers(self) -> set[int]:
        inputs = (entry.quantizer for matrix in self.matrices.values() for entry in matrix.site.inputs)
        return {*inputs, *(quantizer for sweep in self.sweeps for _, quantizer in sweep.points)}


@dataclass
class Frozen:
    #: By site and by how often that site had run before.
    layers: dict[tuple[int, int], FrozenLayer] = field(default_factory=dict)
    recurrences: list[FrozenRecurrence] = field(default_factory=list)


class Freezing(Run):
    """An ordinary eval run that keeps each layer's operands, however the model computed its weight."""

    def __init__(self, simulation: Simulation, frozen: Frozen, executions: Counter[int]) -> None:
        super().__init__(simulation, observing=False)
        self.frozen, self.executions = frozen, executions

    def apply_layer(self, site: Site, layer: Layer, call: LayerCall, affine: Any, folds: bool) -> Tensor:
        operands = self.resolve(site, layer, call.weight, call.bias, affine, folds)
        swapped = call.transposed and call.groups == 1
        self.frozen.layers[site.id, self.executions[site.id]] = FrozenLayer(site, layer, operands, folds, swapped)
        self.executions[site.id] += 1
        return simulate(layer, call, operands)

    def _recurrent(self, site: Site | None, call: RecurrentCall) -> Any:
        sweeps, matrices = site.sweeps if site else (), {}
        for sweep, tensors in zip(sweeps, call.sweeps, strict=False):
            for id, weight in zip(sweep.matrices, tensors.matrices, strict=True):
                matrix = self.index.active[id]
                assert matrix.layer is not None
                operands = self.resolve(matrix, matrix.layer, weight, None, None, False)
                matrices[id] = FrozenLayer(matrix, matrix.layer, operands)
        self.frozen.recurrences.append(FrozenRecurrence(call, sweeps, matrices))
        return super()._recurrent(site, call)
