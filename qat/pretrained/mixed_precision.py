"""Finds a small file within a budget of accuracy, by giving each layer 4 bits, 8 bits or float.

Each layer's error alone, at 4 and at 8 bits, says which step up in precision buys the most for its bytes. Taking the
steps in that order leads from the smallest model to the float one. Real calibrations then bisect that path.
"""

import bisect
import copy
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import nn

from qat.analysis.budget import Unit, ranked_units
from qat.analysis.fused_ops import fused_ops_of
from qat.analysis.sensitivity import sensitivities
from qat.config.mapping import QConfigMapping, as_mapping
from qat.config.qconfig import FEW_BITS, QConfig, all_levels
from qat.engine.simulation.simulation import simulation_of
from qat.support.distributed import Ranks
from qat.support.errors import ConfigError
from qat.support.examples import Example
from qat.support.progress import stage
from qat.tuning.calibration.calibrate import undisturbed

FLOAT_BITS = 32
#: A linear layer with at least this many groups of this size gets a scale for each at 4 bits.
_GROUP_SIZE, _FEWEST_GROUPS = 32, 4
#: The path is tried at this many places at most, which takes five calibrations.
_STOPS = 31

#: The bits of each unit, in the order of the units.
Choice = tuple[int, ...]


class _Step(NamedTuple):
    #: The squared error that it removes, for each bit that it adds.
    gain: float
    removed: float
    unit: int
    bits: int


def base_mapping(mapping: Any) -> QConfigMapping:
    """The user's mapping, unless it sets what the search is to choose."""
    base = as_mapping(mapping)
    rules = (base.object_types, base.name_regexes, base.names, base.call_orders)
    everywhere = base.global_qconfig
    if everywhere is None or everywhere.scheme == "float16" or everywhere.weights.bits != 8:
        raise ConfigError(
            "budget chooses the bits itself, starting from 8. Leave weight_bits out, and use an int8 scheme."
        )
    if any(qconfig is not None for each in rules for qconfig in each.values()):
        raise ConfigError("budget chooses each layer's qconfig. Keep only the global one, and rules that say float.")
    return base


def _path(start: Choice, units: Sequence[Unit], errors: dict[int, list[float]]) -> list[Choice]:
    """From `start` towards float, at stops between which the predicted error falls by like factors."""
    steps = []
    for index, unit in enumerate(units):
        levels, gain = [*sorted(errors), FLOAT_BITS], math.inf
        for lower, higher in itertools.pairwise(levels):
            removed = max(errors[lower][index] - (errors[higher][index] if higher in errors else 0.0), 0.0)
            gain = min(gain, removed / (unit.weights * (higher - lower)))  # A unit's steps stay in order.
            steps.append(_Step(gain, removed, index, higher))
    choices, left = [start], [sum(step.removed for step in steps)]
    for step in sorted(steps, key=lambda step: -step.gain)[:-1]:
        choices.append((*choices[-1][: step.unit], step.bits, *choices[-1][step.unit + 1 :]))
        left.append(left[-1] - step.removed)
    if len(choices) <= _STOPS or left[0] <= 0:
        return choices
    # Far below its first value the prediction is only noise.
    ratio = max(left[-1] / left[0], 1e-4) ** (1 / (_STOPS - 2))
    stops = (bisect.bisect_left(left, -left[0] * ratio**n, key=lambda error: -error) for n in range(_STOPS - 1))
    return [choices[index] for index in sorted({min(stop, len(choices) - 1) for stop in stops} | {len(choices) - 1})]


@dataclass
class Search:
    """All ranks run it together.

    Args:
        base: What `base_mapping` returned.
        packs: Whether the file stores 4-bit weights in half the space. If not, they are not tried.
        calibrated: Makes a calibrated copy of the float model with a mapping.
        loss_of: What such a copy loses against float.
        examples: Calls on which to measure each layer's error.
    """

    base: QConfigMapping
    packs: bool
    calibrated: Callable[[QConfigMapping], nn.Module]
    loss_of: Callable[[nn.Module], float]
    examples: Sequence[Example]
    #: What each choice that was tried lost, and the smallest of them within the budget.
    losses: dict[Choice, float] = field(default_factory=dict, init=False)
    best: tuple[Choice, nn.Module] | None = field(default=None, init=False)

    def _mapping(self, choice: Choice) -> QConfigMapping:
        mapping = copy.deepcopy(self.base)
        for unit, bits in zip(self.units, choice, strict=True):
            qconfig = self._four_bits(unit) if bits == FEW_BITS else None
            for rule in unit.rules if bits != 8 else ():
                if isinstance(rule, str):
                    mapping.set_module_name(rule, qconfig)
                else:
                    mapping.set_module_name_object_type_order(*rule, qconfig)
        return mapping

    def _four_bits(self, unit: Unit) -> QConfig:
        base = self.base.global_qconfig
        assert base is not None
        has_groups = base.weights.per_channel and self.wide_products.issuperset(unit.ops)
        group_size = _GROUP_SIZE if has_groups else None
        weights = replace(
            base.weights, bits=FEW_BITS, observer="learned", limits=all_levels(FEW_BITS), group_size=group_size
        )
        return replace(base, weights=weights)

    def _errors(self, model: nn.Module) -> list[float]:
        """Each unit's squared error in the outputs, with all others in float."""
        simulation = simulation_of(model)
        ops = fused_ops_of(simulation.plan)
        with stage("Measuring each layer's error"), undisturbed(simulation):
            calls = [call.placed_like(model) for call in self.examples]
            found = Ranks.all().share(Ranks.all().on_first(lambda: sensitivities(simulation, ops, calls)))
        by_name = {op.head.name: found.get(op.head.id, 0.0) ** 2 for op in ops}
        return [sum(by_name.get(name, 0.0) for name in unit.ops) for unit in self.units]

    def _bytes(self, choice: Choice) -> int:
        return sum(unit.weights * bits for unit, bits in zip(self.units, choice, strict=True)) // 8

    def _judge(self, choice: Choice, model: nn.Module) -> bool:
        """Keeps the model if it is the smallest within the budget so far."""
        loss = self.losses[choice] = Ranks.all().share(self.loss_of(model))
        if loss <= self.budget and (self.best is None or self._bytes(choice) < self._bytes(self.best[0])):
            self.best = choice, model
        return loss <= self.budget

    def _meets(self, choice: Choice) -> bool:
        if choice in self.losses:
            return self.losses[choice] <= self.budget
        return self._judge(choice, self.calibrated(self._mapping(choice)))

    def run(self, budget: float) -> tuple[nn.Module, dict[str, Any]]:
        """The calibrated model, and what the report says about it."""
        self.budget = budget
        model = self.calibrated(self.base)
        plan = simulation_of(model).plan
        ops = [op for op in fused_ops_of(plan) if op.layers]
        self.units = ranked_units(plan, [op.head.name for op in ops])
        shapes = {op.head.name: op.head.layer.shape for op in ops if op.head.layer}
        self.wide_products = {
            name for name, s in shapes.items() if len(s) == 2 and s[1] >= _GROUP_SIZE * _FEWEST_GROUPS
        }
        errors = {}
        for bits in (8, FEW_BITS) if self.packs else (8,):
            start = (bits,) * len(self.units)
            model = model if bits == 8 else self.calibrated(self._mapping(start))
            if self._judge(start, model) and (bits == FEW_BITS or not self.packs):
                break
            errors[bits] = self._errors(model)
        else:
            del model
            bisect.bisect_left(_path(start, self.units, errors), True, lo=1, key=self._is_enough)
        if self.best is None:
            raise ConfigError(
                f"Only the float model meets budget={budget:g}. The best that was tried loses "
                f"{min(self.losses.values()):.2g}. Allow a larger one."
            )
        return self.best[1], self._summary(self.best[0])

    def _is_enough(self, choice: Choice) -> bool:
        """A choice that is no smaller than the best so far needs no trial."""
        return (self.best is not None and self._bytes(choice) >= self._bytes(self.best[0])) or self._meets(choice)

    def _summary(self, choice: Choice) -> dict[str, Any]:
        layers: dict[str, list[str]] = {"4 bits": [], "8 bits": [], "float": []}
        weights = dict.fromkeys(layers, 0)
        for unit, bits in zip(self.units, choice, strict=True):
            kind = "float" if bits == FLOAT_BITS else f"{bits} bits"
            layers[kind] += unit.ops
            weights[kind] += unit.weights
        shares = {kind: count / sum(weights.values()) for kind, count in weights.items()}
        figures = {"allowed": self.budget, "lost": self.losses[choice], "calibrations": len(self.losses)}
        return {**figures, "share_of_weights": shares, "layers": layers}
