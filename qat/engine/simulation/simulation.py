"""`Simulation`: the object that `prepare` attaches to a model to run it with fake quantization."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from qat.config.names import covers, join, parent
from qat.engine.intercept.scope import Scope, scopes_for
from qat.engine.intercept.torch_ao_switches import SwitchingApply
from qat.engine.planning.plan import Plan
from qat.engine.simulation import activation_checkpointing, learned_ranges
from qat.engine.simulation.draws import Draws
from qat.engine.simulation.forward import ForwardPass
from qat.engine.simulation.handler import Handler
from qat.engine.simulation.quantizing import Quantizing
from qat.engine.simulation.range_updates import RangeUpdates
from qat.engine.simulation.remembering import Remembering, Results
from qat.engine.simulation.state import QuantizationState
from qat.support.errors import ConfigError
from qat.support.examples import Example
from qat.support.gradients import differentiably
from qat.support.preserve import RandomState
from qat.support.torch_private import (
    AfterConversion,
    BatchNorm,
    hide_from_ddp,
    in_func_transform,
    own_children,
    own_parameters,
    show_to_ddp,
)

ATTRIBUTE = "_qat"
#: The ranges and the adjustments are buffers too, so that weight averaging includes them.
BUFFERS = ("_qat_ranges", "_qat_adjustments")
#: Gets the scope and the arguments of a call from outside the model, and a function that runs that call.
Interceptor = Callable[[Scope, Example, Callable[[], Any]], Any]


def modules_under(root: nn.Module, roots: tuple[str, ...]) -> dict[str, nn.Module]:
    return {name: m for name, m in root.named_modules() if any(covers(scope, name) for scope in roots)}


class Simulation(QuantizationState):
    """Makes a model run as its plan says. Each call from outside the model becomes a `ForwardPass` with a handler.

    Args:
        root: The model. It is not changed until `attach`.
        plan: Its plan.
    """

    def __init__(self, root: nn.Module, plan: Plan) -> None:
        scopes = scopes_for(self, modules_under(root, plan.roots).items())
        for module, method in dict.fromkeys((c.module, c.method) for c in plan.calls if c.method != "forward"):
            helper = Scope(self, module, scopes[module].module, method)
            scopes[helper.key] = helper
        super().__init__(root, plan, scopes)
        self.range_updates, self.draws, self._memory = RangeUpdates(self), Draws(), Results()
        self._make_handler: Callable[[], Handler] | None = None
        self._interceptor: Interceptor | None = None
        self._scheduled = self._observes_in_eval = False
        self._removables: list[Any] = []
        #: Each batch norm's name, with the module that holds it.
        self._batch_norms = [
            (name, root.get_submodule(parent(name)))
            for name, scope in scopes.items()
            if isinstance(scope.module, BatchNorm) and name not in plan.roots
        ]

    # Attaching to the model

    def attach(self) -> None:
        for name in self.phases:
            apply = SwitchingApply(self.scopes[name].module, functools.partial(self._torch_ao_switch, name))
            apply.install()
            self.remove_on_detach(apply)
        for scope in self.scopes.values():
            scope.install()
        vars(self.root)[ATTRIBUTE] = self
        self.remove_on_detach(AfterConversion(self.root, self._follow_buffers))
        self._move_to(next((p.device for p in self.root.parameters()), torch.device("cpu")))
        hide_ranges_from_ddp(self.root, "")
        if self.index.learned:
            updates = nn.Parameter(torch.zeros_like(self.ranges.state[:, :2]))
            self.root.register_parameter(learned_ranges.PARAMETER, updates)

    def replace_plan(self, plan: Plan) -> None:
        """Takes another plan for the same calls of the same model, with ranges that are not yet set."""
        device, steps = self.ranges.state.device, self.range_steps
        with torch.inference_mode(False):
            self._take(plan)
            self._move_to(device)
            if steps is not None:
                steps.data = torch.zeros_like(self.ranges.state[:, :2])  # An optimizer may hold the parameter.

    def remove_on_detach(self, removable: Any) -> None:
        """Takes a hook's handle, or anything else that has `remove`."""
        self._removables.append(removable)

    def detach(self) -> None:
        """Undoes `attach`, which leaves the plain float model."""
        for removable in (*self.scopes.values(), *self._removables):
            removable.remove()
        for name in (ATTRIBUTE, *BUFFERS):
            delattr(self.root, name)
        show_to_ddp(self.root, BUFFERS)
        own_parameters(self.root).pop(learned_ranges.PARAMETER, None)

    def _follow_buffers(self) -> None:
        """After `.to()`, `.half()` and the like: the ranges take the new device, and stay fp32."""
        self._move_to(self.root.get_buffer(BUFFERS[0]).device)

    def _move_to(self, device: torch.device) -> None:
        if device.type != "meta":
            self.ranges.to(device)
            self.adjustments.to(device)
        for name, tensor in zip(BUFFERS, (self.ranges.state, self.adjustments.state), strict=True):
            self.root.register_buffer(name, tensor, persistent=False)

    # Running

    def begin(self, scope: Scope, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A scope calls this when its module is called from outside the model."""
        if scope.key not in self.index.entries:
            return scope.forward(*args, **kwargs)  # Not part of the traced model, such as a loss network.
        if self._interceptor is not None:
            return self._interceptor(scope, Example(args, kwargs), lambda: self._run(scope, args, kwargs))
        return self._run(scope, args, kwargs)

    def _run(self, scope: Scope, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        observing = scope.module.training or self._observes_in_eval
        random_state = None
        if torch.compiler.is_compiling():
            pass
        elif in_func_transform():
            self._require_float(scope.name, observing)
        else:
            random_state = RandomState(self.root) if self.draws.are_wanted and torch.is_grad_enabled() else None
            self._catch_up()
            if not self.samples.is_full and (observing or self.samples.is_calibrating) and scope.key == "":
                self.samples.add(Example(args, kwargs))
            if scope.key in self.index.shared and not observing and self.phases[scope.name].fake_quant:
                self.require_alike_calls(scope.name)
        handler = self._usual_handler(observing) if self._make_handler is None else self._make_handler()
        run = functools.partial(ForwardPass(self, handler).run, scope)
        output = differentiably(run, args, kwargs) if self.plan.takes_gradients else run(args, kwargs)
        if random_state is not None:
            self.draws.add(random_state, output, args, kwargs)
        return output

    def _require_float(self, module: str, observing: bool) -> None:
        """The kernels detach their inputs, so a transform would silently get derivatives of zero."""
        for name in self.quantized_modules:
            phase = self.phases[name]
            if covers(module, name) and (phase.fake_quant or (observing and phase.observe)):
                raise ConfigError(
                    f"Quantization fails under torch.func's transforms and forward-mode autograd: module {name!r} has "
                    "it on. Loop over the samples with torch.autograd.grad, or switch it off with qat.set_phase."
                )

    def _usual_handler(self, observing: bool) -> Handler:
        if torch.compiler.is_compiling() or in_func_transform():
            return Quantizing(self, observing)
        if observing or torch.is_grad_enabled():
            self._memory.entries.clear()  # Training needs the room.
            return Quantizing(self, observing)
        return Remembering(self, self._memory)

    def _catch_up(self) -> None:
        """Reacts to what has happened to the model since its last forward pass."""
        activation_checkpointing.install()
        self.adjustments.catch_up()
        self.range_updates.settle()
        if self.original.is_waiting and torch.is_grad_enabled() and self.quantizes:
            self.original.keep(self.root)
        if self.ranges.state.device != self.ranges.pending.device:
            self._move_to(self.ranges.state.device)  # FSDP moves buffers without calling `.to()`.
        # `convert_sync_batchnorm` replaces modules, and is often called after `prepare`.
        for name, holder in self._batch_norms:
            module = own_children(holder)[name.rpartition(".")[2]]
            if isinstance(module, BatchNorm) and module is not self.scopes[name].module:
                self.scopes[name] = Scope(self, name, module)
                self.scopes[name].install()

    @contextmanager
    def handled_by(self, make_handler: Callable[[], Handler]) -> Iterator[None]:
        """Each forward pass in the block gets its handler from `make_handler`."""
        before, self._make_handler = self._make_handler, make_handler
        try:
            yield
        finally:
            self._make_handler = before

    def wrapped_by(self, wrap: Callable[[Handler], Handler]) -> Any:
        """Like `handled_by`, with a wrapper around whichever handler an eval-mode pass would get now."""
        make_inner = self._make_handler or functools.partial(Quantizing, self)
        return self.handled_by(lambda: wrap(make_inner()))

    @contextmanager
    def intercepting(self, interceptor: Interceptor | None) -> Iterator[None]:
        """Each call from outside the model in the block goes to `interceptor`, which decides whether to run it."""
        before, self._interceptor = self._interceptor, interceptor
        try:
            yield
        finally:
            self._interceptor = before

    # Switches

    def switch(self, scope: str, **switches: bool | None) -> None:
        """Sets the given switches of the phase, for the named module and its children."""
        self.range_updates.settle()
        self.set_phases({name: p.updated(**switches) for name, p in self.phases.items() if covers(scope, name)})
        if not self.observes:
            self.ranges.discard()

    def _torch_ao_switch(self, scope: str, function: str, switches: dict[str, bool]) -> None:
        if self._scheduled:
            raise ConfigError(
                f"QuantizationAwareTraining would undo {function} at its next switch. Give it quantize_at=, "
                "freeze_bn_at=, freeze_observers_at= or events= instead."
            )
        self.switch(scope, **switches)

    def set_scheduled(self, scheduled: bool) -> None:
        """While it is scheduled, a callback sets the phases and moves the ranges, and nothing else does."""
        self._scheduled, self._observes_in_eval = scheduled, False
        self.range_updates.set_manual(scheduled)

    def observe_in_eval(self, on: bool) -> None:
        """Lets eval mode observe, for training a model that is in eval mode, as pretrained ones often are."""
        self._observes_in_eval = on

    def freeze(self) -> None:
        """Fake-quant on, observers off and BN frozen, with nothing left that could move a range."""
        self.set_scheduled(False)
        self.range_updates.set_manual(True)
        self.load_phases({name: phase.updated(False, True, True) for name, phase in self.phases.items()})


def hide_ranges_from_ddp(wrapped: nn.Module, path: str) -> None:
    """Stops DDP from broadcasting the ranges and the adjustments, on which the ranks agree already.

    `path` is the prepared module's name inside `wrapped`, the module that DDP wraps.
    """
    hide_from_ddp(wrapped, (join(path, name) for name in BUFFERS))


def simulations_in(model: nn.Module) -> dict[str, Simulation]:
    return {name: vars(m)[ATTRIBUTE] for name, m in model.named_modules() if ATTRIBUTE in vars(m)}


def simulation_of(model: nn.Module) -> Simulation:
    """The simulation of a prepared model, or of the prepared model inside a wrapper such as DDP."""
    found = simulations_in(model)
    if not found:
        raise ConfigError("This model is not prepared. Call qat.prepare(model, example_inputs=...) first.")
    if len(found) > 1:
        raise ConfigError(f"This model holds several prepared models ({list(found)}). Pass one of them.")
    return next(iter(found.values()))
