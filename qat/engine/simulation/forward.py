"""One forward pass of a prepared model."""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from qat.config.schedule import FLOAT, Phase
from qat.engine.intercept.scope import ON_PARAMETER, Frame, Scope, Walker
from qat.engine.intercept.site_lookup import module_label
from qat.engine.ops.op import Arguments, Op
from qat.engine.ops.recurrent import RecurrentCall
from qat.engine.ops.table import IN_PLACE
from qat.engine.ops.weighted import LayerCall
from qat.engine.planning.plan import Fold, Layer, Site
from qat.engine.simulation import recurrent, weighted
from qat.numerics.activations import (
    Factors,
    as_observed,
    extremes,
    fake_quantize,
    fake_quantize_dynamically,
    is_compiled,
    values_on_grid,
)
from qat.numerics.batch_norm import synchronized_batch_norm
from qat.support.distributed import many_ranks
from qat.support.errors import UnknownSiteError

if TYPE_CHECKING:
    from qat.engine.simulation.simulation import Simulation


class Run(Walker):
    #: Whether to quantize an input that is already on its grid, which changes no value.
    requantizes = False
    #: Whether the op at hand works in place.
    writes_back = False

    def __init__(self, simulation: "Simulation", observing: bool) -> None:
        super().__init__(simulation, simulation.plan.caching)
        self.simulation, self.index, self.phases = simulation, simulation.index, simulation.phases
        self.observing = observing
        self.found: dict[int, Tensor] = {}
        self.folded: set[int] = set()
        self.matrices: dict[tuple[int, bool], tuple[Tensor, Tensor]] = {}
        self.factors, self.corrections = simulation.adjustments.factors, simulation.adjustments.corrections
        #: Whether any learned range takes a gradient from this pass.
        self.learned = False
        self.learns = observing
        self._read_ranges()

    def _read_ranges(self) -> None:
        self.grids, self.scales = self.simulation.ranges.grids()

    def snapshot(self) -> "Run":
        """A run that carries on from this point, without observing."""
        resumed = copy.copy(self)
        resumed.observing, resumed.folded, resumed.frame = False, set(self.folded), copy.copy(self.frame)
        resumed.matrices = {}
        return resumed

    def require_folds_finished(self) -> None:
        """A layer has taken in its batch norm, so its output is wrong if the model then skipped that."""
        for site in self.folded:
            raise UnknownSiteError(
                f"This call skipped {self.index.active[site].name!r}, which every example ran right after its "
                "layer. Add an example that takes this branch (example_inputs=[(a,), (b,)])."
            )

    def _advance(self, frame: Frame, label: str) -> int | None:
        step = None if frame.state is None else self.index.flow.follow(frame.state, frame.training, label)
        if step is not None:
            frame.state = step
        return step

    def open(self, scope: Scope) -> tuple[int | None, Op | None]:
        if self.frame is None:
            call = self.index.entries.get(scope.key)
        else:
            call = self._advance(self.frame, module_label(scope.key))
            if call is None and isinstance(scope.module, nn.RNNCellBase):
                call = self.index.entries.get(scope.key)  # The example may have run its loop only once.
        return call, self.index.wholes.get(scope.key)

    def enter(self, scope: Scope, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = scope.module
        is_live_batch_norm = module.training and isinstance(module, nn.modules.batchnorm._BatchNorm)
        if not (is_live_batch_norm and self.phases[scope.name].freeze_bn):
            return super().enter(scope, args, kwargs)
        module.training = False  # Also holds `num_batches_tracked`, which the op never sees.
        try:
            return super().enter(scope, args, kwargs)
        finally:
            module.training = True

    def site(self, function: Callable[..., Any], arguments: Arguments, label: str) -> Any:
        frame, op = self.frame, arguments.op
        assert frame is not None
        step = self._advance(frame, label)
        if step is None and not label.endswith(ON_PARAMETER) and not self._allows_unknown(frame.scope.name, op):
            raise _unknown_site(frame.scope.name, op.name)
        site = None if step is None else self.index.active.get(step)
        if site is None:
            return self._compute(None, function, arguments)

        target = arguments.get("input") if function in IN_PLACE or arguments.get("inplace") is True else None
        self.writes_back = target is not None
        slots = arguments.slots() if site.inputs else []
        for entry in site.inputs:
            if (entry.own or self.requantizes) and entry.slot < len(slots):
                holder, key = slots[entry.slot]
                holder[key] = self.quantize(entry.quantizer, holder[key])
        if site.output is not None and op.role == "clamp" and self._fuses_clamp(site.output):
            result = self.quantize(site.output, arguments.get("input"), overwrite=target is not None)
        else:
            if target is not None and not op.fresh:
                arguments.set("input", arguments.get("input").clone())  # Its backward reads its result.
            result = self._compute(site, function, arguments)
            if site.output is not None:
                result = self.quantize(site.output, result, overwrite=op.fresh)
        if self.simulation.on_site is not None:
            self.simulation.on_site(site, result)
        return result if target is None or result is target else self._write_back(target, result)

    def _allows_unknown(self, module: str, op: Op) -> bool:
        return module in self.index.lenient

    def _write_back(self, target: Tensor, result: Tensor) -> Tensor:
        return target.copy_(result)

    def _fuses_clamp(self, quantizer: int) -> bool:
        return self.phases[self.index.quantizer_modules[quantizer]].fake_quant

    def _compute(self, site: Site | None, function: Callable[..., Any], arguments: Arguments) -> Any:
        if arguments.op.role == "batch_norm":
            return self._batch_norm(site, function, arguments)
        if arguments.op.role == "recurrent":
            return self._recurrent(site, RecurrentCall(function, arguments))
        if site is None or site.layer is None:
            return arguments.call(function)
        return self._layer(site, site.layer, function, arguments)

    def quantize(self, quantizer: int, x: Tensor, overwrite: bool = False) -> Tensor:
        phase = self.phases[self.index.quantizer_modules[quantizer]]
        observes = self.observing and phase.observe
        if x.numel() == 0 or not (phase.fake_quant or observes):
            return x
        grid, factors = self.grids[quantizer], self.factors.get(quantizer)
        if phase.fake_quant and not (self.learns or x.requires_grad or is_compiled()):
            return values_on_grid(x, grid, factors)
        if phase.fake_quant:
            ends = self._ends(quantizer, phase)
            if ends is not None and (not overwrite or self.writes_back):
                x = x.clone()  # Its backward reads it, and the model may go on to overwrite it.
            x, found = fake_quantize(
                x, grid, overwrite=overwrite, factors=factors, ends=None if ends is None else ends[0]
            )
        else:
            found = extremes(as_observed(x.detach(), grid, factors and factors.over(x)))
        if observes:
            self._note(quantizer, found)
        return x

    def _ends(self, entry: int | None, phase: Phase) -> Tensor | None:
        """The rows that take a learned range's gradient, while it learns."""
        if entry is None or entry not in self.index.learned or not (self.learns and phase.observe):
            return None
        steps: Any = self.simulation.range_steps
        self.learned = True
        return steps[self.simulation.ranges.rows(entry)].float() if torch.is_grad_enabled() else None

    def _note(self, entry: int, found: Tensor) -> None:
        self.found[entry] = torch.maximum(self.found[entry], found) if entry in self.found else found

    def _layer(self, site: Site, layer: Layer, function: Callable[..., Any], arguments: Arguments) -> Tensor:
        phase, entry = self.phases[site.module], self.index.weight_entries.get(site.id)
        observes = entry is not None and self.observing and phase.observe
        if not (phase.fake_quant or observes):
            return arguments.call(function)
        call, fold = LayerCall(function, arguments, layer.left), layer.fold
        folds = fold is not None and phase.fake_quant and self._can_fold(fold)
        affine = self.affine(layer, folds)
        if entry is not None and observes:
            self._note(
                entry, weighted.weight_extremes(layer, self.equalized(site, call.weight), affine[0] if affine else None)
            )
        if not phase.fake_quant:
            return arguments.call(function)
        if fold is not None and folds:
            self.folded.add(fold.site)
        return self.apply_layer(site, layer, call, affine, folds)

    def affine(self, layer: Layer, folds: bool) -> tuple[Tensor, Tensor] | None:
        """Per-channel scales commute with batch norm, so they need its gain only to fold it."""
        if layer.fold is None or (layer.spec.per_channel and not folds):
            return None
        return weighted.batch_norm_affine(layer.fold, self.simulation.scopes[layer.fold.module].module)

    def resolve(
        self, site: Site, layer: Layer, weight: Tensor, bias: Any, affine: Any, folds: bool
    ) -> weighted.Operands:
        ranges, entry = self.simulation.ranges, self.index.weight_entries.get(site.id)
        observed = None if entry is None else ranges.bounds(ranges.rows(entry))
        # With a wide input the layer runs in float, so its bias needs no int32 grid.
        narrow = site.inputs and not self.simulation.plan.quantizers[site.inputs[0].quantizer].spec.wide
        input_scale = self.scales[site.inputs[0].quantizer] if narrow else None
        nudge = self.simulation.adjustments.nudges.get(site.id)
        if (correction := self.corrections.get(site.id)) is not None:
            bias = (correction if bias is None else bias + correction).to(weight.dtype)
        operands = weighted.resolve(
            layer, self.equalized(site, weight), bias, affine, folds, input_scale, observed, nudge
        )
        return operands._replace(factors=self._input_factors(site), ends=self._ends(entry, self.phases[site.module]))

    def _input_factors(self, site: Site) -> Factors | None:
        return self.factors.get(site.inputs[0].quantizer) if site.inputs else None

    def equalized(self, site: Site, weight: Tensor) -> Tensor:
        return weighted.with_factors(weight, self._input_factors(site))

    def apply_layer(self, site: Site, layer: Layer, call: LayerCall, affine: Any, folds: bool) -> Tensor:
        operands = self.resolve(site, layer, call.weight, call.bias, affine, folds)
        grid = self.grids[site.inputs[0].quantizer] if site.inputs else None
        output = weighted.on_int8_kernels(layer, call, operands, grid)
        return weighted.simulate(layer, call, operands) if output is None else output

    def _recurrent(self, site: Site | None, call: RecurrentCall) -> Any:
        phase = FLOAT if site is None or call.input.numel() == 0 else self.phases[site.module]
        if site is None or not (phase.fake_quant or (self.observing and phase.observe)):
            return call.function(*call.args)
        pairs = zip(site.sweeps, call.sweeps, strict=True)
        matrices = [list(map(self._matrix, sweep.matrices, tensors.matrices)) for sweep, tensors in pairs]
        if site.status == "int8" or (site.status == "dynamic" and phase.fake_quant):
            return recurrent.simulate(site, call, matrices, self.quantize, self._feed)
        return call.run_with(matrices)

    def _matrix(self, id: int, weight: Tensor) -> Tensor:
        """A recurrent layer's weight on its grid. A cell in a loop rounds it once, and not at every step."""
        site, key = self.index.active[id], (id, torch.is_grad_enabled())
        if key in self.matrices and self.matrices[key][0] is weight:
            return self.matrices[key][1]
        layer, phase, result = site.layer, self.phases[site.module], weight
        assert layer is not None
        if self.observing and phase.observe and id in self.index.weight_entries:
            self._note(self.index.weight_entries[id], weighted.weight_extremes(layer, weight, None))
        if phase.fake_quant:
            result = weighted.simulated_weight(layer, self.resolve(site, layer, weight, None, None, False))
        self.matrices[key] = weight, result
        return result

    def _feed(self, id: int, x: Tensor) -> Tensor:
        site = self.index.active[id]
        if site.status == "dynamic":
            return fake_quantize_dynamically(x)
        return self.quantize(site.inputs[0].quantizer, x) if site.inputs[0].own else x

    def _can_fold(self, fold: Fold) -> bool:
        module, frame = self.simulation.scopes[fold.module].module, self.frame
        assert frame is not None
        if fold.live and module.training and not self.phases[fold.module].freeze_bn:
            return False
        # A hook between the two would be shown folded values.
        if frame.scope.module._forward_hooks or module._forward_pre_hooks:
            return False
        while frame is not None and frame.call != fold.within:
            frame = frame.parent
        return frame is not None

    def _batch_norm(self, site: Site | None, function: Callable[..., Any], arguments: Arguments) -> Tensor:
        assert self.frame is not None
        if site is not None and site.id in self.folded:
            self.folded.remove(site.id)
            return arguments.get("input")
        module = self.frame.scope.module
        if self.phases[self.frame.scope.name].freeze_bn and arguments.get("running_mean") is not None:
            arguments.set("training", False)
        wants_sync = self.simulation.sync_batch_norm or isinstance(module, nn.SyncBatchNorm)
        if not (wants_sync and module.training and arguments.get("training") and many_ranks()):
            return arguments.call(function)
        tensors = [arguments.get(name) for name in arguments.op.parameters[:5]]
        settings = arguments.get("momentum", 0.1), arguments.get("eps", 1e-5)
        return synchronized_batch_norm(*tensors, *settings, getattr(module, "process_group", None))  # type: ignore[call-arg]


def _unknown_site(module: str, op: str) -> UnknownSiteError:
    exclusion = f"exclude the module with mapping.set_module_name({module!r}, None)"
    return UnknownSiteError(
        f"The op {op!r} in {f'module {module!r}' if module else 'the top-level forward'} is not in the plan: "
        "no example reached it. Add an example that takes this branch (example_inputs=[(a,), (b,)]), or "
        f"{exclusion if module else 'move it into a submodule and exclude that with set_module_name(name, None)'}."
    )
