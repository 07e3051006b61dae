"""What calibration finds besides ranges: equalization factors, bias corrections, and how each weight rounds."""

import copy
import math
import weakref
from collections import Counter
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from qat.engine.planning.plan import BESIDE_A_GATE, Layer, Plan, Site
from qat.numerics.activations import Factors
from qat.numerics.weights import per_row
from qat.support.torch_private import version_of

#: Columns of the state. As with ranges, dividing by IS_SET undoes what weight averaging does before it is set.
VALUE, IS_SET = range(2)
#: `factors` are by group of quantizers. The others are by site, and `own_factors` are those of a dynamic layer's input.
Part = Literal["factors", "corrections", "nudge_units", "multiples", "own_factors", "by_token"]
_LARGEST_NUDGE = 127


class Rounding(NamedTuple):
    """How calibration chose to round a weight."""

    #: Whole numbers in the weight's shape. Times the unit of its row, each is what to add to a weight before rounding.
    nudges: Tensor
    units: Tensor
    #: For a weight in groups: each group's scale, as a multiple of its row's.
    multiples: Tensor | None

    def applied_to(self, weight: Tensor) -> Tensor:
        # Not `addcmul`, which rounds once where a compiled kernel rounds twice.
        return (weight + self.nudges * per_row(self.units, weight)).to(weight.dtype)


def _multiplying(plan: Plan) -> dict[int, Layer]:
    inner = plan.recurrent_matrices()
    sites = (s for s in plan.sites if s.weighted and s.weighted.kind != "lookup" and s.id not in inner)
    return {site.id: site.layer for site in sites if site.layer}


def plain_layers(plan: Plan) -> dict[int, Layer]:
    """By site: the rounded layers that multiply, have their channels in the usual place and are not in a cell."""
    return {id: k for id, k in _multiplying(plan).items() if k.scheme != "float16" and not k.moves_channels}


def tunable_sites(plan: Plan) -> list[Site]:
    """A weight that several layers multiply by keeps plain rounding, so that the file stores it once."""
    layers, users = plain_layers(plan), Counter(layer.weight for layer in _multiplying(plan).values())
    return [
        site
        for site in plan.sites
        if (layer := layers.get(site.id)) and layer.spec.tune_rounding and users[layer.weight] == 1
        if site.weighted and (site.weighted.kind == "product" or site.weighted.is_usual_convolution)
    ]


def _spans[Key](sizes: dict[Key, int], start: int = 0) -> dict[Key, slice]:
    return {key: slice(start, start := start + size) for key, size in sizes.items()}


class Adjustments:
    """The factors, bias corrections and nudges of one model.

    They apply only while fake quantization is on, so the model's weights and its float function stay as they are.
    There is a nudge for each weight, so those are bytes in a tensor of their own. All else is in `state`.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan, layers = plan, plain_layers(plan)
        self.correctable = {id: layer.shape[0] for id, layer in layers.items() if layer.spec.correct_bias}
        self.tunable = {site.id: layers[site.id] for site in tunable_sites(plan)}
        dynamic = {id: layer.shape[1] for id, layer in layers.items() if layer.scheme == "dynamic"}
        groups = {
            id: layer.shape[0] * math.ceil(layer.shape[1] / layer.spec.group_size)
            for id, layer in self.tunable.items()
            if layer.spec.group_size
        }
        parts: dict[Part, dict[int, int]] = {
            "factors": dict(enumerate(plan.factor_groups)),
            "corrections": self.correctable,
            "nudge_units": {id: layer.shape[0] for id, layer in self.tunable.items()},
            "multiples": groups,
            "own_factors": dynamic,
            "by_token": dict.fromkeys(dynamic, 1),
        }
        sizes = {(part, key): size for part, each in parts.items() for key, size in each.items()}
        #: The first row of `state` says whether the model was calibrated at all.
        self.rows = _spans(sizes, start=1)
        self.state = torch.zeros(1 + sum(sizes.values()), 2, dtype=torch.float32)
        counts = {id: math.prod(layer.shape) for id, layer in self.tunable.items()}
        self.nudge_spans, self.nudges = _spans(counts), torch.zeros(sum(counts.values()), dtype=torch.int8)
        owners = {layer.weight: id for id, layer in self.tunable.items()}
        #: A lookup whose table is a tunable layer's weight, and that layer's site.
        self._tables = {
            site.id: owner
            for site in plan.sites
            if site.layer and (owner := owners.get(site.layer.weight, site.id)) != site.id
            if site.layer.shape == self.tunable[owner].shape
        }
        #: The layers that only `auto` made dynamic, with their inputs. Their results must not depend on the batch.
        self._always_by_token = {
            site.id: dynamic[site.id]
            for site in plan.sites
            if site.id in dynamic and site.note == BESIDE_A_GATE and not layers[site.id].by_row
        }
        self._inputs = {site.id: site.inputs for site in plan.sites if site.id in self.tunable}
        self._copied_from: weakref.ref[Adjustments] | None = None
        self.read()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_copied_from": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Adjustments":
        self.catch_up()
        copied = memo[id(self)] = object.__new__(Adjustments)
        vars(copied).update(copy.deepcopy(self.__getstate__(), memo), _copied_from=weakref.ref(self))
        return copied

    def to(self, device: torch.device) -> None:
        self.catch_up()
        self.state = self.state.to(device)
        self.read()

    def catch_up(self) -> None:
        """Weight averaging writes to `state`. It would ruin bytes, so its copy takes those from the model."""
        if self.version == version_of(self.state):
            return
        before = self.roundings
        self.read()
        is_same = before.keys() == self.roundings.keys() and all(
            torch.allclose(before[id].units, each.units, rtol=1e-3, atol=0) for id, each in self.roundings.items()
        )
        source = self._copied_from and self._copied_from()
        if not is_same and source and source.nudges.shape == self.nudges.shape:
            self.load(self.state, source.nudges)

    def read(self) -> None:
        """Unpacks the state into dicts, so that a forward pass knows what applies without waiting for the device."""
        firsts = [0, *(rows.start for rows in self.rows.values())]
        self.calibrated, *is_set = (self.state[firsts, IS_SET] > 0).tolist()
        with torch.inference_mode(False):
            values = self.state[:, VALUE] / self.state[:, IS_SET]
            found = {key: values[rows] for (key, rows), known in zip(self.rows.items(), is_set, strict=True) if known}
            # Until some are set they wait on the CPU, as a sharded model could not spare a byte for each weight.
            self.nudges = self.nudges.to(values.device if any(part == "nudge_units" for part, _ in found) else "cpu")
            #: By quantizer index. The other dicts are by site id.
            self.factors = {
                index: Factors.of(found["factors", quantizer.factors[0]], quantizer.factors[1])
                for index, quantizer in enumerate(self.plan.quantizers)
                if quantizer.factors and ("factors", quantizer.factors[0]) in found
            }
            for id in self._always_by_token:
                found.setdefault(("own_factors", id), values.new_ones(self._always_by_token[id]))
            self.own_factors = {
                id: Factors.of(x, -1, ("by_token", id) in found or id in self._always_by_token)
                for (part, id), x in found.items()
                if part == "own_factors"
            }
            self.corrections = {id: x.clone() for (part, id), x in found.items() if part == "corrections"}
            self.roundings = {
                id: self._rounding(id, units, found.get(("multiples", id)))
                for (part, id), units in found.items()
                if part == "nudge_units"
            }
        self.version = version_of(self.state)

    def shares_rounding(self, site: int) -> bool:
        """Whether a table that is tied to this layer rounds as the layer does, so that the file stores it once.

        It cannot if the layer's weight holds factors. It did not before format version 5, whose nudges are floats.
        """
        has_factors = site in self.own_factors or any(e.quantizer in self.factors for e in self._inputs[site])
        return site in self._tables.values() and not has_factors and self.nudges.dtype == torch.int8

    def rounding_site(self, site: int) -> int:
        """The site whose rounding this one takes. That is itself, except for a table."""
        owner = self._tables.get(site, site)
        return owner if owner != site and owner in self.roundings and self.shares_rounding(owner) else site

    def _rounding(self, site: int, units: Tensor, multiples: Tensor | None) -> Rounding:
        nudges = self.nudges[self.nudge_spans[site]].view(self.tunable[site].shape)
        return Rounding(nudges, units.clone(), None if multiples is None else multiples.view(len(units), -1).round())

    def _put(self, part: Part, key: int, values: Tensor) -> None:
        rows = self.state[self.rows[part, key]]
        rows[:, VALUE], rows[:, IS_SET] = values.flatten(), 1.0
        self.version = version_of(self.state)

    def restart(self, factors: dict[int, Tensor], own_factors: dict[int, Factors]) -> None:
        """Drops everything, and takes these factors: by group of quantizers, and by the site of a dynamic layer."""
        self.state.zero_()
        self.state[0] = 1.0
        with torch.inference_mode(False):
            self.nudges = torch.zeros_like(self.nudges, dtype=torch.int8)
        for group, values in factors.items():
            self._put("factors", group, values)
        for site, each in own_factors.items():
            self._put("own_factors", site, each.values)
            if each.by_token:
                self._put("by_token", site, self.state.new_ones(1))
        self.read()

    def set_correction(self, site: int, correction: Tensor) -> None:
        self._put("corrections", site, correction)
        self.corrections[site] = correction

    def set_rounding(self, site: int, offsets: Tensor, multiples: Tensor | None) -> None:
        """`offsets` are what to add to the weight, with a row for each output channel."""
        units = (offsets.abs().amax(1) / _LARGEST_NUDGE).clamp(min=1e-30)
        with torch.inference_mode(False):
            self.nudges = self.nudges.to(units.device)
        self.nudges[self.nudge_spans[site]] = (offsets / units[:, None]).round_().flatten()
        self._put("nudge_units", site, units)
        if multiples is not None:
            self._put("multiples", site, multiples)
        self.roundings[site] = self._rounding(site, units, multiples)

    def load(self, state: Tensor, nudges: Tensor) -> None:
        """The nudges keep their type, as those from before format version 5 are floats."""
        with torch.inference_mode(False), torch.no_grad():
            self.state.copy_(state)
            self.nudges = nudges.clone()
        self.read()
