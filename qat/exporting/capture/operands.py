"""The weights, biases and scales that one eval-mode pass uses, which the file will store."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from qat.engine.ops.recurrent import RecurrentCall, SweepTensors
from qat.engine.ops.weighted import LayerCall
from qat.engine.planning.plan import Layer, Site, Sweep
from qat.engine.simulation.handler import LayerOutput, Quantize, Wrapper
from qat.engine.simulation.quantizing import Quantizing, matrices_of
from qat.engine.simulation.rounded import on_float_kernels, simulated
from qat.engine.simulation.simulation import Simulation
from qat.engine.simulation.weighted import Operands, weight_integers, without_factors, without_outliers
from qat.exporting.capture.convolutions import Rewrite, rewrite_of
from qat.numerics.activations import Factors
from qat.numerics.weights import group_multiples, per_group
from qat.support.torch_private import name_of


@dataclass
class FrozenLayer:
    """One execution of a weighted site, with the numbers that the simulation used."""

    site: Site
    layer: Layer
    operands: Operands
    folded: bool = False
    #: Where the file's weight has its output channels. The operands' weight has them first.
    axis: int = 0
    #: The equalization factors of its output's channels, which its scales absorb.
    divisors: Tensor | float = 1.0
    #: How a convolution is written as another layer. The operands are then that layer's.
    rewrite: Rewrite | None = None
    #: The model's own weight, unless it is folded or rewritten. Tied weights then stay equal in the float file.
    plain: Tensor | None = None

    @property
    def float_weight(self) -> Tensor:
        """For an input that has no factors."""
        return without_factors(self.operands.weight, self.operands.factors) if self.plain is None else self.plain

    def integers(self) -> tuple[Tensor, Tensor | None]:
        """(the weight's integers, each group's multiple of its row's scale if there are groups). Both are fp32."""
        weight, scale, spec = self.operands.weight.detach().float(), self.operands.scale, self.layer.spec
        assert scale is not None
        integers, _ = weight_integers(self.layer, self.operands)
        if spec.group_size is None or self.operands.multiples is not None:
            return integers, self.operands.multiples
        return integers, group_multiples(weight, scale, spec)

    def row_integers(self) -> Tensor:
        """The weight in units of its row's scale."""
        integers, multiples = self.integers()
        return integers if multiples is None else integers * per_group(multiples, integers, self.layer.spec)


@dataclass
class FrozenSweep:
    """One direction of one layer of a recurrent op, as a file's lowering needs it."""

    tensors: SweepTensors
    backward: bool
    #: Its matrices. There are none if the op stays in float.
    layers: list[FrozenLayer]
    #: How it multiplies: a scheme's name, or `float`.
    scheme: str
    #: By the name of a point in the cell: its quantizer.
    quantizers: dict[str, int]
    split_gates: bool

    @property
    def projects(self) -> bool:
        return len(self.tensors.matrices) > 2


@dataclass
class FrozenRecurrence:
    """One call of a recurrent op. One that stays in float has no sweeps and no matrices."""

    call: RecurrentCall
    sweeps: tuple[Sweep, ...]
    matrices: dict[int, FrozenLayer]

    def quantizers(self) -> set[int]:
        inputs = (entry.quantizer for matrix in self.matrices.values() for entry in matrix.site.inputs)
        return {*inputs, *(quantizer for sweep in self.sweeps for _, quantizer in sweep.points)}

    def sweep(self, index: int, quantized: bool) -> FrozenSweep:
        """Without `quantized`, it is the sweep of the float baseline."""
        plan = self.sweeps[index] if self.sweeps else None
        layers = [self.matrices[id] for id in plan.matrices] if plan else []
        return FrozenSweep(
            self.call.sweeps[index],
            backward=index % self.call.directions == 1,
            layers=layers,
            scheme=layers[0].layer.scheme if layers and quantized else "float",
            quantizers=dict(plan.points) if plan and quantized else {},
            split_gates=plan is not None and plan.split_gates,
        )


@dataclass
class Frozen:
    """Everything that one call of the network used."""

    #: Each quantizer's grid, and the equalization factors of those that have some.
    grids: list[list[float]]
    factors: dict[int, Factors]
    #: By site and by how often that site had run before.
    layers: dict[tuple[int, int], FrozenLayer] = field(default_factory=dict)
    recurrences: list[FrozenRecurrence] = field(default_factory=list)
    #: Whether it ran non-maximum suppression.
    selects_boxes: bool = False


class Freezing(Wrapper):
    """An ordinary eval-mode pass that keeps each layer's operands, however the model computed its weight.

    `executions` counts how often each site has run. One call of the network may be several passes, which share it.
    """

    sees_other_ops = True

    def __init__(self, simulation: Simulation, frozen: Frozen, executions: Counter[int]) -> None:
        self.quantizing, self.frozen, self.executions = Quantizing(simulation), frozen, executions
        self.written_as = simulation.plan.rewritten_convolutions()
        super().__init__(self.quantizing)

    def layer(self, site: Site, call: LayerCall, may_fold: bool) -> LayerOutput:
        assert site.layer is not None
        operands = self.quantizing.operands(site, call.weight, call.bias, may_fold)
        # A product is rebuilt as a linear layer, and a grouped weight's own layout has no axis of output channels.
        axis = 0 if call.is_product or call.groups > 1 else call.weight_axis
        plain = None if may_fold else without_outliers(call.weight.detach(), operands.factors)
        frozen = FrozenLayer(site, site.layer, operands, may_fold, axis, plain=plain)
        if (rewrite := rewrite_of(call, site.layer, self.written_as.get(site.id))) is not None:
            frozen = replace(frozen, operands=rewrite.operands(operands), axis=0, rewrite=rewrite, plain=None)
        self.frozen.layers[site.id, self.executions[site.id]] = frozen
        self.executions[site.id] += 1
        if call.row.kind == "lookup":
            return self.quantizing.layer(site, call, may_fold)  # That rounds only the rows that it needs.
        return LayerOutput(on_float_kernels(site.layer, call, simulated(site.layer, operands)), may_fold)

    def recurrent(self, site: Site | None, call: RecurrentCall, quantize: Quantize) -> Any:
        matrices = {
            matrix.id: FrozenLayer(matrix, matrix.layer, self.quantizing.operands(matrix, weight))
            for matrix, weight in matrices_of(self.quantizing.state, site, call)
            if matrix.layer is not None
        }
        self.frozen.recurrences.append(FrozenRecurrence(call, site.sweeps if site else (), matrices))
        return self.inner.recurrent(site, call, quantize)

    def other_op(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.frozen.selects_boxes |= name_of(function).partition(".")[0] == "nms"
        return function(*args, **kwargs)
