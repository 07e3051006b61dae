"""What `prepare` attaches to a model: the plan, the ranges and each module's phase."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qat.config.names import covers, join, parent
from qat.config.schedule import Phase
from qat.engine.intercept.scope import Scope, scopes_for
from qat.engine.planning.plan import Plan, Site
from qat.engine.simulation import activation_checkpointing, learned_ranges
from qat.engine.simulation.adjustments import Adjustments
from qat.engine.simulation.forward import Run
from qat.engine.simulation.plan_index import PlanIndex
from qat.engine.simulation.range_updates import Stepping
from qat.engine.simulation.torch_ao_switches import SwitchingApply
from qat.engine.tracing.origins import version_of
from qat.numerics.fast.compiled import Kernel
from qat.numerics.ranges import SKIPPED, Ranges
from qat.support.distributed import many_ranks
from qat.support.errors import ConfigError
from qat.support.examples import Example

ATTRIBUTE = "_qat"
#: The ranges and the adjustments are buffers too, so that weight averaging takes them along.
BUFFERS = ("_qat_ranges", "_qat_adjustments")
#: Gets the scope and the arguments of a call from outside, and a function that runs it.
Around = Callable[[Scope, Example, Callable[[], Any]], Any]


def modules_under(root: nn.Module, roots: tuple[str, ...]) -> dict[str, nn.Module]:
    return {name: m for name, m in root.named_modules() if any(covers(scope, name) for scope in roots)}


class Simulation:
    def __init__(self, root: nn.Module, plan: Plan) -> None:
        self.root, self.plan, self.index = root, plan, PlanIndex(plan)
        self.scopes = scopes_for(self, modules_under(root, plan.roots).items())
        self.phases = dict.fromkeys(self.scopes, Phase())
        for module, method in dict.fromkeys((c.module, c.method) for c in plan.calls if c.method != "forward"):
            helper = Scope(self, module, self.scopes[module].module, method)
            self.scopes[helper.key] = helper
        self.ranges = Ranges(self.index.observed)
        self.adjustments = Adjustments(plan)
        self.stepping = Stepping(self)
        self.around: Around | None = None
        #: Is shown the result of every quantized site.
        self.on_site: Callable[[Site, Any], None] | None = None
        self.sync_batch_norm = False
        #: Whether to observe although the model is in eval mode.
        self.observes_in_eval = False
        #: Whether a callback sets the phases, and would undo anyone else's change.
        self.scheduled = False
        self.make_run: Callable[[Simulation, bool], Run] = Run
        self.hooks: list[Any] = []
        self.batch_norms = [
            (root.get_submodule(parent(name)), name)
            for name, scope in self.scopes.items()
            if isinstance(scope.module, nn.modules.batchnorm._BatchNorm) and name not in plan.roots
        ]

    def attach(self) -> None:
        for name in self.phases:
            self.hooks.append(SwitchingApply(self.scopes[name].module, functools.partial(self._torch_ao_switch, name)))
            self.hooks[-1].install()
        for scope in self.scopes.values():
            scope.install()
        self.root.__dict__[ATTRIBUTE] = self
        self.root.__dict__["_apply"] = self._apply
        self.root._non_persistent_buffers_set.update(BUFFERS)
        self._move_ranges(next((p.device for p in self.root.parameters()), torch.device("cpu")))
        hide_ranges_from_ddp(self.root, "")
        if self.index.learned:
            self.root.register_parameter(
                learned_ranges.PARAMETER, nn.Parameter(torch.zeros_like(self.ranges.state[:, :2]))
            )

    @property
    def range_steps(self) -> nn.Parameter | None:
        return self.root._parameters.get(learned_ranges.PARAMETER) if self.index.learned else None

    def detach(self) -> None:
        for removable in (*self.scopes.values(), *self.hooks):
            removable.remove()
        for name in (ATTRIBUTE, "_apply", *BUFFERS):
            delattr(self.root, name)
        self.root._parameters.pop(learned_ranges.PARAMETER, None)

    def _apply(self, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> nn.Module:
        """`.to()`, `.half()` and the like: the ranges follow the device, and stay fp32."""
        type(self.root)._apply(self.root, convert, *args, **kwargs)
        self._move_ranges(self.root.get_buffer(BUFFERS[0]).device)
        return self.root

    def _move_ranges(self, device: torch.device) -> None:
        if device.type != "meta":
            self.ranges.to(device)
            self.adjustments.state = self.adjustments.state.to(device)
            self.adjustments.read()
        self.root._buffers.update(zip(BUFFERS, (self.ranges.state, self.adjustments.state), strict=True))

    def begin(self, scope: Scope, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if scope.key not in self.index.entries:
            return scope.forward(*args, **kwargs)  # No part of the traced model: a loss network, say.
        if self.around is not None:
            return self.around(scope, Example(args, kwargs), lambda: self._run(scope, args, kwargs))
        return self._run(scope, args, kwargs)

    def _run(self, scope: Scope, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not torch.compiler.is_compiling():
            self._before_eager_run(scope.module.training)
        run = self.make_run(self, scope.module.training or self.observes_in_eval)
        output = run.within(run.enter, scope, args, kwargs)
        run.require_folds_finished()
        if run.found:
            self.ranges.collect(run.found)
            self.stepping.collected = True
        if (steps := self.range_steps) is not None and run.observing and not run.learned and torch.is_grad_enabled():
            return learned_ranges.with_zero_gradient(output, steps)
        return output

    def _before_eager_run(self, training: bool) -> None:
        activation_checkpointing.install()
        Kernel.training = torch.is_grad_enabled() and (training or self.observes_in_eval)
        if self.adjustments.version != version_of(self.adjustments.state):
            self.adjustments.read()  # Weight averaging writes to the buffer.
        self.stepping.settle()
        if self.ranges.state.device != self.ranges.pending.device:
            self._move_ranges(self.ranges.state.device)  # FSDP moves buffers without `_apply`.
        # `convert_sync_batchnorm` replaces modules, and is often called after `prepare`.
        for owner, name in self.batch_norms:
            module = owner._modules[name.rpartition(".")[2]]
            if isinstance(module, nn.modules.batchnorm._BatchNorm) and module is not self.scopes[name].module:
                self.scopes[name] = Scope(self, name, module)
                self.scopes[name].install()

    def switch(self, scope: str, **switches: bool | None) -> None:
        """Sets the given switches for the named module and its children."""
        self.stepping.settle()
        self.set_phases({name: p.updated(**switches) for name, p in self.phases.items() if covers(scope, name)})
        if not self.observes:
            self.ranges.discard()

    def _torch_ao_switch(self, scope: str, function: str, switches: dict[str, bool]) -> None:
        if self.scheduled:
            raise ConfigError(
                f"QuantizationAwareTraining would undo {function} at its next switch. Give it quantize_at=, "
                "freeze_bn_at=, freeze_observers_at= or events= instead."
            )
        self.switch(scope, **switches)

    def set_phases(self, phases: dict[str, Phase]) -> None:
        """With many ranks, freezing BN is a collective: all take rank 0's statistics, as DDP has them."""
        freezing = [name for name, phase in phases.items() if phase.freeze_bn > self.phases[name].freeze_bn]
        self.phases = {**self.phases, **phases}
        self.share_statistics(freezing)

    def share_statistics(self, names: Iterable[str]) -> None:
        if many_ranks():
            normalizing = {site.module for site in self.plan.sites if site.op == "batch_norm"}
            modules = [self.scopes[name].module for name in names if name in normalizing]
            for buffer in (b for module in modules for b in module.buffers(recurse=False)):
                dist.broadcast(buffer, src=0)

    @contextmanager
    def switched(self, **switches: bool) -> Iterator[None]:
        """Sets switches of every module's phase for the length of the block."""
        before = self.phases
        self.phases = {name: Phase(**{**vars(phase), **switches}) for name, phase in before.items()}
        try:
            yield
        finally:
            self.phases = before

    @contextmanager
    def intercepting(self, around: Around | None) -> Iterator[None]:
        """Hands each call from outside the model to `around`, for the length of the block."""
        before, self.around = self.around, around
        try:
            yield
        finally:
            self.around = before

    @contextmanager
    def running_as(self, make_run: Callable[["Simulation", bool], Run]) -> Iterator[None]:
        before, self.make_run = self.make_run, make_run
        try:
            yield
        finally:
            self.make_run = before

    @property
    def observes(self) -> bool:
        return any(phase.observe for phase in self.phases.values())

    @functools.cached_property
    def quantized_modules(self) -> list[str]:
        return list(dict.fromkeys(site.module for site in self.index.active.values()))

    def has_new_layers(self) -> bool:
        modules = dict(self.root.named_modules())
        return any(modules.get(s.module) is not self.scopes[s.module].module for s in self.plan.sites if s.layer)

    def unseen(self) -> list[str]:
        seen = self.ranges.bounds(slice(self.ranges.activations))[2].tolist()
        return [quantizer.name for quantizer, known in zip(self.plan.quantizers, seen, strict=True) if not known]

    def skipped_updates(self) -> dict[str, int]:
        """For each range that has met an inf or a NaN, the number of steps that it sat out."""
        counts = self.ranges.state[:, SKIPPED].cpu()
        most = (round(float(counts[self.ranges.rows(i)].max())) for i in range(len(self.index.observed)))
        return {name: count for name, count in zip(self.index.observed_names, most, strict=True) if count}


def hide_ranges_from_ddp(wrapped: nn.Module, path: str) -> None:
    """Ranks agree on the ranges already, so DDP need not broadcast them before each forward pass."""
    ignored = {*getattr(wrapped, "_ddp_params_and_buffers_to_ignore", ()), *(join(path, name) for name in BUFFERS)}
    wrapped.__dict__["_ddp_params_and_buffers_to_ignore"] = sorted(ignored)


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
