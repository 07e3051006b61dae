"""The handler of training: fake quantization, and the observers."""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.config.schedule import Phase
from qat.engine.ops import constants
from qat.engine.ops.recurrent import RecurrentCall
from qat.engine.ops.weighted import LayerCall
from qat.engine.planning.plan import Site
from qat.engine.simulation import learned_ranges, recurrent, weighted
from qat.engine.simulation.handler import Handler, LayerOutput, Memory, Quantize
from qat.engine.simulation.rounded import Rounded, on_float_kernels, on_int8_kernels, round_operands
from qat.engine.simulation.state import QuantizationState
from qat.numerics.activations import (
    Factors,
    as_observed,
    extremes,
    fake_quantize,
    fake_quantize_dynamically,
    values_on_grid,
)
from qat.numerics.fast import integer_forward


def matrices_of(state: QuantizationState, site: Site | None, call: RecurrentCall) -> Iterator[tuple[Site, Tensor]]:
    """Each weight matrix of a quantized recurrent op, with its own site."""
    for sweep, tensors in zip(site.sweeps if site else (), call.sweeps, strict=False):
        for id, weight in zip(sweep.matrices, tensors.matrices, strict=True):
            yield state.index.active[id], weight


class Quantizing(Handler):
    """Fake-quantizes activations and weights, and observes them, as each module's phase says.

    It uses the ranges as they are when it is created.

    Args:
        state: The prepared model's state.
        observing: Whether this pass collects extremes, and gives learned ranges a gradient.
        fitted: Whether calibration's roundings and bias corrections apply.
    """

    def __init__(self, state: QuantizationState, observing: bool = False, fitted: bool = True) -> None:
        self.state, self.index, self.phases = state, state.index, state.phases
        self.refresh()
        self.factors = state.adjustments.factors
        self.corrections = state.adjustments.corrections if fitted else {}
        self.roundings = state.adjustments.roundings if fitted else {}
        #: These differ only when activation checkpointing recomputes: that observes nothing, but needs gradients.
        self.observing = self.learning = observing
        #: By range: the (-min, max) of this pass.
        self.found: dict[int, Tensor] = {}
        self.has_learned = False
        #: A cell in a loop rounds its weights once, and not at every time step.
        self.rounded_matrices: dict[tuple[int, bool], tuple[Tensor, Tensor]] = {}

    def refresh(self) -> None:
        """Reads each quantizer's grid and scale, and the ranges of the weights that have an observer."""
        ranges = self.state.ranges
        self.grids, self.scales = (each.unbind() for each in ranges.grids())
        self.peaks = ranges.peaks() if self.index.weight_entries else None

    def for_recomputation(self) -> "Quantizing":
        again = copy.copy(self)
        again.observing, again.rounded_matrices = False, {}
        return again

    def finish(self, output: Any) -> Any:
        if self.found:
            self.state.ranges.collect(self.found)
        updates = self.state.range_steps
        if updates is not None and self.observing and not self.has_learned and torch.is_grad_enabled():
            return learned_ranges.with_zero_gradient(output, updates)
        return output

    def _note(self, entry: int, found: Tensor) -> None:
        """Merges (-min, max) into what this pass has found for that range."""
        self.found[entry] = torch.maximum(self.found[entry], found) if entry in self.found else found

    def _learned_ends(self, entry: int | None, phase: Phase) -> Tensor | None:
        """The rows of the parameter that takes a learned range's gradient. None unless that range is learning."""
        if entry is None or entry not in self.index.learned or not (self.learning and phase.observe):
            return None
        updates: Any = self.state.range_steps
        self.has_learned = True
        return updates[self.state.ranges.rows(entry)].float() if torch.is_grad_enabled() else None

    # Activations

    def fuses_relu(self, quantizer: int) -> bool:
        return self.phases[self.index.quantizer_modules[quantizer]].fake_quant

    def activation(self, quantizer: int, x: Tensor, memory: Memory = "shared") -> Tensor:
        phase = self.phases[self.index.quantizer_modules[quantizer]]
        observes = self.observing and phase.observe
        if x.numel() == 0 or not (phase.fake_quant or observes):
            return x
        grid, factors = self.grids[quantizer], self.factors.get(quantizer)
        if not phase.fake_quant:
            self._note(quantizer, extremes(as_observed(x.detach(), grid, factors and factors.over(x))))
            return x
        if not (self.learning or x.requires_grad):
            return values_on_grid(x, grid, factors)
        ends = self._learned_ends(quantizer, phase)
        if ends is not None and memory != "fresh":
            x = x.clone()  # A learned range's backward reads it, and the model may go on to overwrite it.
        x, found = fake_quantize(
            x, grid, overwrite=memory != "shared", factors=factors, ends=None if ends is None else ends[0]
        )
        if observes:
            self._note(quantizer, found)
        return x

    # Layers

    def layer(self, site: Site, call: LayerCall, may_fold: bool) -> LayerOutput:
        layer, phase = site.layer, self.phases[site.module]
        assert layer is not None
        folds = may_fold and phase.fake_quant
        if self.observing and phase.observe and site.id in self.index.weight_entries:
            self._observe_weight(site, self.equalized(site, call.weight), self.batch_norm_affine(site, folds))
        if not phase.fake_quant:
            if call.unrounded_input is not None:  # The quantizer may be another module's, and drop the outliers.
                return LayerOutput(call.run(call.unrounded_input, call.weight, call.bias))
            return LayerOutput(call.run_in_float())
        if call.function is F.embedding and self._rounds_row_by_row(site, call):
            rows = call.run_in_float()
            return LayerOutput(self.rounded(site, rows.reshape(-1, rows.shape[-1])).weight.view_as(rows))
        operands = functools.partial(self.rounded, site, call.weight, call.bias, folds)
        output = None
        if self.suits_int8(site, call):
            grid = self.grids[site.inputs[0].quantizer] if site.inputs else None
            output = on_int8_kernels(layer, call, self.input_factors(site), grid, lambda: operands(as_integers=True))
        return LayerOutput(on_float_kernels(layer, call, operands()) if output is None else output, folds)

    def _rounds_row_by_row(self, site: Site, call: LayerCall) -> bool:
        """Whether a table's rows can be rounded after they are looked up, and are fewer then."""
        assert site.layer is not None
        spec, is_tied = site.layer.spec, self.state.adjustments.rounding_site(site.id) != site.id
        are_independent = spec.per_channel and spec.observer == "current" and not is_tied
        return are_independent and call.arguments.get("max_norm") is None and 0 < call.input.numel() < len(call.weight)

    def suits_int8(self, site: Site, call: LayerCall) -> bool:
        assert site.layer is not None
        return integer_forward.worthwhile(call.input, call.weight, site.layer.spec.peak)

    def _observe_weight(self, site: Site, weight: Tensor, affine: tuple[Tensor, Tensor] | None) -> None:
        assert site.layer is not None
        gain = affine[0] if affine else None
        self._note(self.index.weight_entries[site.id], weighted.weight_extremes(site.layer, weight, gain))

    def batch_norm_affine(self, site: Site, folds: bool) -> tuple[Tensor, Tensor] | None:
        """(gain, shift) of the batch norm after the layer. Per-channel scales need that only to fold it."""
        layer = site.layer
        if layer is None or layer.fold is None or (layer.spec.per_channel and not folds):
            return None
        if layer.fold.steps:
            return constants.as_affine(layer.fold.steps, self.state.root, layer.shape[0])
        return weighted.batch_norm_affine(layer.fold, self.state.scopes[layer.fold.module].module)

    def input_factors(self, site: Site) -> Factors | None:
        if site.inputs:
            return self.factors.get(site.inputs[0].quantizer)
        return self.state.adjustments.own_factors.get(site.id)

    def equalized(self, site: Site, weight: Tensor) -> Tensor:
        """The weight times the equalization factors of the layer's input."""
        return weighted.with_factors(weight, self.input_factors(site))

    def sources(self, site: Site, weight: Tensor, bias: Tensor | None = None, folds: bool = False) -> weighted.Sources:
        if self.roundings and (owner := self.state.adjustments.rounding_site(site.id)) != site.id:
            return self.sources(self.index.active[owner], weight)._replace(bias=None, input_scale=None)
        layer, observed, gain = site.layer, None, None
        assert layer is not None
        if self.peaks is not None and (entry := self.index.weight_entries.get(site.id)) is not None:
            observed = self.peaks[self.state.ranges.rows(entry)]
            observed = observed if layer.spec.per_channel else observed.repeat_interleave(len(weight) // layer.blocks)
        # With an input of more than 8 bits the layer runs in float, so its bias needs no int32 grid.
        has_int8_input = site.inputs and not self.state.plan.quantizers[site.inputs[0].quantizer].spec.wide
        input_scale = self.scales[site.inputs[0].quantizer] if has_int8_input else None
        if (correction := self.corrections.get(site.id)) is not None:
            bias = (correction if bias is None else bias + correction).to(weight.dtype)
        if (affine := self.batch_norm_affine(site, folds)) is not None:
            gain, shift = affine
            bias = (shift if bias is None else bias * gain + shift).to(weight.dtype) if folds else bias
        rounding, factors = self.roundings.get(site.id), self.input_factors(site)
        return weighted.Sources(layer, weight, bias, gain, folds, input_scale, observed, rounding, factors)

    def operands(
        self, site: Site, weight: Tensor, bias: Tensor | None = None, folds: bool = False
    ) -> weighted.Operands:
        """The layer's weight and bias as they are about to be rounded, with their scales."""
        return weighted.resolve(self.sources(site, weight, bias, folds))

    def rounded(
        self, site: Site, weight: Tensor, bias: Tensor | None = None, folds: bool = False, as_integers: bool = False
    ) -> Rounded:
        owner = self.state.adjustments.rounding_site(site.id) if self.roundings else site.id
        ends = self._learned_ends(self.index.weight_entries.get(owner), self.phases[self.index.active[owner].module])
        is_table = site.weighted is not None and site.weighted.kind == "lookup"
        return round_operands(self.sources(site, weight, bias, folds), ends, as_integers, is_table)

    # Recurrent layers

    def recurrent(self, site: Site | None, call: RecurrentCall, quantize: Quantize) -> Any:
        if site is None or call.input.numel() == 0:
            return call.function(*call.args)
        phase = self.phases[site.module]
        if not (phase.fake_quant or (self.observing and phase.observe)):
            return call.function(*call.args)
        pairs = zip(site.sweeps, call.sweeps, strict=True)
        matrices = [list(map(self._matrix, sweep.matrices, tensors.matrices)) for sweep, tensors in pairs]
        if site.status == "int8" or (site.status == "dynamic" and phase.fake_quant):
            return recurrent.simulate(site, call, matrices, quantize, functools.partial(self.matrix_input, quantize))
        return call.run_with(matrices)

    def _matrix(self, id: int, weight: Tensor) -> Tensor:
        site, key = self.index.active[id], (id, torch.is_grad_enabled())
        if key in self.rounded_matrices and self.rounded_matrices[key][0] is weight:
            return self.rounded_matrices[key][1]
        assert site.layer is not None
        phase = self.phases[site.module]
        if self.observing and phase.observe and id in self.index.weight_entries:
            self._observe_weight(site, weight, None)
        self.rounded_matrices[key] = weight, self.rounded(site, weight).weight if phase.fake_quant else weight
        return self.rounded_matrices[key][1]

    def matrix_input(self, quantize: Quantize, id: int, x: Tensor) -> Tensor:
        """What the recurrent matrix with this site id multiplies, given `x`."""
        site = self.index.active[id]
        if site.status == "dynamic":
            return fake_quantize_dynamically(x)
        return quantize(site.inputs[0].quantizer, x) if site.inputs[0].own else x
