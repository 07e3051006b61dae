"""One forward pass of a prepared model: finds each op's site in the plan, and gives the work to a handler."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qat.engine.intercept.mode import ON_A_PARAMETER, Frame, Walker
from qat.engine.intercept.places import here, in_kv_cache
from qat.engine.intercept.scope import Scope
from qat.engine.intercept.site_lookup import module_label
from qat.engine.ops.constants import UNPLANNED
from qat.engine.ops.op import Arguments, Op
from qat.engine.ops.recurrent import RecurrentCall
from qat.engine.ops.table import IN_PLACE
from qat.engine.ops.weighted import LayerCall
from qat.engine.planning.plan import Fold, Site
from qat.engine.simulation.handler import Handler, Memory
from qat.engine.simulation.state import QuantizationState
from qat.numerics.batch_norm import synchronized_batch_norm
from qat.numerics.gates import gated
from qat.support.distributed import many_ranks
from qat.support.errors import UnknownSiteError
from qat.support.torch_private import BatchNorm, forward_hooks, forward_pre_hooks

_WEIGHTLESS = ("own_range", "clamp")


class ForwardPass(Walker):
    """One call of a prepared model. It does what all handlers share: site lookup, in-place ops and batch norm."""

    def __init__(self, state: QuantizationState, handler: Handler) -> None:
        super().__init__(state, state.plan.caching, state.plan.passing_ops)
        self.state, self.index, self.phases = state, state.index, state.phases
        self.handler = handler
        #: The site ids of the batch norms that were folded into their layer, and that the pass has yet to skip.
        self.folded: set[int] = set()
        #: Those of them whose input a checkpointed function may have saved, so that it must not be overwritten.
        self.checkpointed: frozenset[int] = frozenset()
        #: The results of layers that have constant scales and shifts folded in, which the pass has yet to skip.
        self.carried: list[Tensor] = []
        #: In a call of a part of the model: the quantizers that have run. The others lie outside, or are yet to come.
        self.reached: set[int] | None = None

    def run(self, scope: Scope, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if scope.key not in self.state.plan.roots:
            self.reached = set()
        output = self.within(self.enter, scope, args, kwargs)
        for site in self.folded:
            self.state.require_same_layers()
            raise UnknownSiteError(
                f"This call skipped {self.index.active[site].name!r}, which every example ran right after its "
                "layer. Add an example that takes this branch (example_inputs=[(a,), (b,)])."
            )
        return self.handler.finish(output)

    def for_recomputation(self) -> "ForwardPass":
        """A pass that carries on from this point, for activation checkpointing."""
        again = copy.copy(self)
        again.handler = self.handler.for_recomputation()
        again.folded, again.frame = set(self.folded), copy.copy(self.frame)
        again.reached, again.carried = copy.copy(self.reached), list(self.carried)
        return again

    def open(self, scope: Scope) -> tuple[int | None, Op | None]:
        frame = self.frame
        if frame is not None and (call := self.index.calls.get((frame.state, frame.training, scope.key))) is not None:
            frame.state = call  # As it was traced, which is the usual case.
            return call, self.index.wholes.get(scope.key)
        call = self.index.entries.get(scope.key)
        is_idle = call is not None and ~call not in self.index.before_quantized
        if self.frame is not None and not (is_idle and self._is_untraced(self.frame, module_label(scope.key))):
            call = self.frame.advance(self.index.flow, module_label(scope.key))
            if call is None and isinstance(scope.module, nn.RNNCellBase):
                call = self.index.entries.get(scope.key)  # The example may have run its loop only once.
        return call, self.index.wholes.get(scope.key)

    def _is_untraced(self, frame: Frame, label: str) -> bool:
        """Whether this comes from the train mode of a module that was traced in eval mode.

        Looking ahead for it would take work on the targets for the post-processing, and skip the layers in between.
        """
        is_traced = not (frame.training and frame.scope.name in self.index.traced_in_eval)
        return not is_traced and (frame.state, False, label) not in self.index.flow.edges

    def enter(self, scope: Scope, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = scope.module
        if not (isinstance(module, BatchNorm) and module.training and self.phases[scope.name].freeze_bn):
            return super().enter(scope, args, kwargs)
        # This also stops `num_batches_tracked`, which the op never sees. A module's own `setattr` is slow.
        module.__dict__["training"] = False
        try:
            return super().enter(scope, args, kwargs)
        finally:
            module.__dict__["training"] = True

    def site(self, function: Callable[..., Any], arguments: Arguments, label: str) -> Any:
        frame = self.frame
        assert frame is not None
        if arguments.op.role in _WEIGHTLESS and self._is_untraced(frame, label):
            id = None
        elif (id := frame.advance(self.index.flow, label)) is None:
            self._require_harmless(frame.scope.name, arguments, label)
        site = None if id is None else self.index.active.get(id)
        if site is None:
            return self._compute(None, function, arguments)
        return self._quantized(site, function, arguments)

    def passing(self, function: Callable[..., Any], op: Op | None, args: Any, kwargs: Any) -> Any:
        if self.carried and function in UNPLANNED and any(args[0] is x for x in self.carried):
            return args[0]
        if self.handler.sees_other_ops:
            return self.handler.other_op(function, args, kwargs)
        return function(*args, **kwargs)

    def watches_other_ops(self) -> bool:
        return self.handler.sees_other_ops or bool(self.carried)

    def _is_outside_network(self) -> bool:
        """Whether the pass is behind its last quantized op, as a loss is, or in a method that has none."""
        frame, before = self.frame, self.index.before_quantized
        assert frame is not None
        if frame.scope.method != "forward" and frame.call is not None and ~frame.call not in before:
            return True
        while frame is not None and frame.state is not None and frame.state not in before:
            frame = frame.parent
        return frame is None

    def _require_harmless(self, module: str, arguments: Arguments, label: str) -> None:
        """Raises for an op that is not in the plan, unless it may safely run in float."""
        op = arguments.op
        if module in self.index.lenient or label == ON_A_PARAMETER.get(op.name) or self.handler.allows_unknown(op):
            return
        reads_positions = any(isinstance(x, Tensor) and x.dtype == torch.long for x in arguments.args)
        if op.role in _WEIGHTLESS and (
            reads_positions or self._is_outside_network() or (op.name == "cat" and in_kv_cache())
        ):
            return
        self.state.require_same_layers()
        remedy = f"exclude the module with mapping.set_module_name({module!r}, None)"
        if not module:
            remedy = "move it into a submodule and exclude that with set_module_name(name, None)"
        raise UnknownSiteError(
            f"The op {op.name!r} {here()._replace(op=None, module=module)} is not in the plan: no example reached it. "
            f"Add an example that takes this branch (example_inputs=[(a,), (b,)]), or {remedy}."
        )

    def _quantized(self, site: Site, function: Callable[..., Any], arguments: Arguments) -> Any:
        """Runs a quantized site: its input quantizers, the op, and its output quantizer."""
        op, handler = arguments.op, self.handler
        in_place = function in IN_PLACE or arguments.get("inplace") is True
        target = arguments.get("input") if in_place else None

        slots = arguments.slots() if site.inputs else []
        unrounded = None
        for entry in site.inputs:
            if entry.slot < len(slots):
                holder, key = slots[entry.slot]
                factors = self.state.adjustments.factors.get(entry.quantizer)
                unrounded = None if factors is None or factors.outliers is None else holder[key]
                # A part's input comes from the caller, and not from the op that rounds it in the whole model.
                rounds = entry.own or (self.reached is not None and entry.quantizer not in self.reached)
                holder[key] = (handler.activation if rounds else handler.already_rounded)(entry.quantizer, holder[key])
        if self.reached is not None and site.output is not None:
            self.reached.add(site.output)

        if site.output is not None and op.role == "clamp" and handler.fuses_relu(site.output):
            result = handler.activation(site.output, arguments.get("input"), "target" if in_place else "shared")
        else:
            if in_place and not op.fresh:
                arguments.set("input", arguments.get("input").clone())  # The op's backward reads its result.
            result = self._gated(site, arguments) if site.gate else self._compute(site, function, arguments, unrounded)
            if site.output is not None:
                memory: Memory = "shared"
                if op.fresh:
                    memory = "target" if in_place else "fresh"
                result = handler.activation(site.output, result, memory)

        handler.after_site(site, result)
        return result if target is None or result is target else handler.write_back(target, result)

    def _gated(self, site: Site, arguments: Arguments) -> Tensor:
        first, last = (functools.partial(self.handler.activation, site.gate[end]) for end in (0, -1))
        is_equalized = site.inputs[0].quantizer in self.state.adjustments.factors
        return gated(site.op, arguments.get("input"), is_equalized, first, last)

    def _compute(
        self, site: Site | None, function: Callable[..., Any], arguments: Arguments, unrounded: Tensor | None = None
    ) -> Any:
        if arguments.op.role == "batch_norm":
            return self._batch_norm(site, function, arguments)
        if arguments.op.role == "recurrent":
            return self.handler.recurrent(site, RecurrentCall(function, arguments), self.handler.activation)
        if site is None or site.layer is None:
            return self._unless_folded(site, function, arguments) if self.carried else arguments.call(function)
        fold = site.layer.fold
        call = LayerCall(function, arguments, site.layer.left)
        call.unrounded_input = unrounded
        output, folded = self.handler.layer(site, call, may_fold=fold is not None and self._may_fold(fold))
        if folded and fold is not None:
            self.folded.add(fold.site)
            self.carried += [output] if fold.steps else []
        return output

    def _unless_folded(self, site: Site | None, function: Callable[..., Any], arguments: Arguments) -> Any:
        """Skips a scale or a shift that the layer before it has applied already."""
        operands = arguments.operands() if site is not None and site.fused_into is not None else []
        carried = next((x for x in self.carried if any(x is operand for operand in operands)), None)
        if carried is None or site is None:
            return arguments.call(function)
        if site.id not in self.folded:
            return carried
        self.carried = [x for x in self.carried if x is not carried]
        return self._skipped(site, carried)

    def _skipped(self, site: Site, x: Tensor) -> Tensor:
        """The result of the last op of a fold, whose input `x` is that result already."""
        self.folded.remove(site.id)
        return x.clone() if site.id in self.checkpointed else x

    def _may_fold(self, fold: Fold) -> bool:
        """Whether this call can fold the batch norm into the layer, which needs it to use its running statistics."""
        norm, frame = self.state.scopes[fold.module].module, self.frame
        assert frame is not None
        if fold.live and norm.training and not self.phases[fold.module].freeze_bn:
            return False
        # A hook between the two would be shown folded values.
        if forward_hooks(frame.scope.module) or forward_pre_hooks(norm):
            return False
        # Called from anywhere else, the layer runs without its batch norm.
        while frame is not None and frame.call != fold.within:
            frame = frame.parent
        return frame is not None

    def _batch_norm(self, site: Site | None, function: Callable[..., Any], arguments: Arguments) -> Tensor:
        assert self.frame is not None
        if site is not None and site.id in self.folded:
            return self._skipped(site, arguments.get("input"))
        module = self.frame.scope.module
        if self.phases[self.frame.scope.name].freeze_bn:
            arguments.use_running_statistics()
        wants_sync = self.state.syncs_batch_norm or isinstance(module, nn.SyncBatchNorm)
        if not (wants_sync and module.training and arguments.get("training") and many_ranks()):
            return arguments.call(function)
        tensors = [arguments.get(name) for name in arguments.op.parameters[:5]]
        settings = arguments.get("momentum", 0.1), arguments.get("eps", 1e-5)
        return synchronized_batch_norm(*tensors, *settings, getattr(module, "process_group", None))  # type: ignore[call-arg]
