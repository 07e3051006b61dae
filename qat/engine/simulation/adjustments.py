"""What calibration finds besides ranges: equalization factors, bias corrections, and GPTQ's nudges to weights."""

import math
from collections import Counter

import torch
from torch import Tensor

from qat.engine.planning.plan import Layer, Plan, Site
from qat.numerics.activations import Factors
from qat.support.torch_private import version_of

#: Columns of the state. As with ranges, dividing by IS_SET undoes what weight averaging does before it is set.
VALUE, IS_SET = range(2)
#: A nudge takes as much memory as its weight, so only small layers get one. They are also the ones that rounding hurts
#: most.
MOST_NUDGED_WEIGHTS, MOST_NUDGED_INPUTS = 40_000, 512


def _tunes_rounding(site: Site, layer: Layer) -> bool:
    row, spec = site.weighted, layer.spec
    assert row is not None
    has_known_layout = row.kind == "product" or (row.is_usual_convolution and len(layer.shape) == 4)
    is_small = math.prod(layer.shape) <= MOST_NUDGED_WEIGHTS and math.prod(layer.shape[1:]) <= MOST_NUDGED_INPUTS
    return has_known_layout and is_small and spec.tune_rounding and spec.per_channel and spec.group_size is None


class Adjustments:
    """The factors, bias corrections and nudges of one model, stored in one flat tensor.

    They apply only while fake quantization is on, so the model's weights and its float function stay as they are.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        inner = plan.recurrent_matrices()
        sites = [s for s in plan.sites if s.weighted and s.weighted.kind != "lookup" and s.id not in inner]
        layers = {site.id: site.layer for site in sites if site.layer and site.layer.scheme != "float16"}
        layers = {id: layer for id, layer in layers.items() if not layer.moves_channels}
        #: By site: the size of its bias correction, and below, that of its nudge.
        self.correctable = {id: layer.shape[0] for id, layer in layers.items() if layer.spec.correct_bias}
        users = Counter(site.layer.weight for site in sites if site.layer)
        self.nudgeable = {
            site.id: math.prod(layer.shape)
            for site in sites
            if (layer := layers.get(site.id)) and users[layer.weight] == 1 and _tunes_rounding(site, layer)
        }
        #: The first row says whether the model was calibrated at all.
        self.sizes = [1, *plan.factor_groups, *self.correctable.values(), *self.nudgeable.values()]
        self.state = torch.zeros(sum(self.sizes), 2, dtype=torch.float32)
        self.read()

    def to(self, device: torch.device) -> None:
        self.state = self.state.to(device)
        self.read()

    def read(self) -> None:
        """Unpacks the state into dicts, so that a forward pass knows what applies without waiting for the device."""
        firsts = torch.tensor([0, *self.sizes[:-1]]).cumsum(0).to(self.state.device)
        self.calibrated, *is_set = (self.state[firsts, IS_SET] > 0).tolist()
        with torch.inference_mode(False):
            pieces = (self.state[:, VALUE] / self.state[:, IS_SET]).split(self.sizes)[1:]
            values = [piece.clone() if known else None for piece, known in zip(pieces, is_set, strict=True)]
        #: Factors are by quantizer index. Corrections and nudges are by site id.
        self.factors: dict[int, Factors] = {}
        for index, quantizer in enumerate(self.plan.quantizers):
            if quantizer.factors and (factors := values[quantizer.factors[0]]) is not None:
                self.factors[index] = Factors(factors, quantizer.factors[1])
        rest = iter(values[len(self.plan.factor_groups) :])
        self.corrections = {site: each for site in self.correctable if (each := next(rest)) is not None}
        self.nudges = {site: each for site in self.nudgeable if (each := next(rest)) is not None}
        self.version = version_of(self.state)

    def set(self, factors: dict[int, Tensor], nudges: dict[int, Tensor], corrections: dict[int, Tensor]) -> None:
        """Replaces everything. `factors` is by group, and the others by site."""
        groups = (factors.get(group) for group in range(len(self.plan.factor_groups)))
        self.state.zero_()
        values = (
            self.state.new_ones(1),
            *groups,
            *map(corrections.get, self.correctable),
            *map(nudges.get, self.nudgeable),
        )
        for rows, each in zip(self.state.split(self.sizes), values, strict=True):
            if each is not None:
                rows[:, VALUE], rows[:, IS_SET] = each, 1.0
        self.read()
