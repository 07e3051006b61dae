"""Calibration, distillation, BN re-estimation and oscillation freezing, as the training callback runs them."""

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from qat.callbacks.calibration import Calibrator, StepSample
from qat.callbacks.internals import strategies
from qat.config.qconfig import FEW_BITS
from qat.engine.intercept.scope import Scope
from qat.engine.simulation import learned_ranges
from qat.engine.simulation.original import looks_untrained
from qat.engine.simulation.simulation import Simulation
from qat.support.eager import eagerly
from qat.support.errors import ConfigError
from qat.support.examples import Example
from qat.support.overriding import overriding
from qat.support.preserve import RandomState
from qat.tuning.distillation import Teacher
from qat.tuning.oscillation import OscillationFreezer


class _Distilled(Exception):
    """Ends `training_step` before it needs its labels, when the whole loss comes from the teacher."""


class Tuner:
    """Runs the training aids for `QuantizationAwareTraining`, by wrapping `training_step` when one needs it."""

    def __init__(self, batches: int, distill: float, reestimate_bn: bool | None, freeze_oscillations: bool) -> None:
        if not (isinstance(distill, int | float) and 0 <= distill <= 1):
            raise ConfigError(f"distill={distill!r} is not allowed. Use True, or the teacher's share, from 0 to 1.")
        self.calibrator = Calibrator(max(int(batches), 1))
        self.share = 0.5 if distill is True else float(distill)
        self.reestimate_bn, self.freeze_oscillations = reestimate_bn, freeze_oscillations
        self.teacher: Teacher | None = None
        self.freezer: OscillationFreezer | None = None
        self.loaded: dict[str, Any] = {}
        self.in_step: ExitStack | None = None
        self.calibrates = False
        self.sample: StepSample | None = None

    def start(self, trainer: Trainer, module: LightningModule, simulation: Simulation) -> None:
        """Call this after the optimizers are built, and before their state is loaded."""
        self.simulation, self.sharded = simulation, strategies.is_sharded(trainer)
        self.teacher = None
        self.freezer = OscillationFreezer(simulation.root) if self.freeze_oscillations else None
        if self.sharded and (self.share or self.freezer or simulation.index.learned):
            raise ConfigError(
                "FSDP2 does not work with distillation, frozen oscillations or learned ranges. Use DDP, or set "
                "observer='moving_average' and weight_observer='current'."
            )
        if self.share and not module.automatic_optimization:
            raise ConfigError("distill needs automatic optimization. Add qat.Teacher(model).loss to your own loss.")
        if (steps := simulation.range_steps) is not None:
            optimizers = [each for each in trainer.optimizers if simulation.range_updates.is_trained_by(each)]
            if optimizers:
                learned_ranges.join(optimizers[0], steps)

    @property
    def _reestimates(self) -> bool:
        few_bits = any(site.layer and site.layer.spec.bits <= FEW_BITS for site in self.simulation.plan.sites)
        return not self.sharded and (few_bits if self.reestimate_bn is None else self.reestimate_bn)

    def before_step(self, trainer: Trainer, quantized: bool, starts: bool, last_bn_update: bool) -> None:
        """Decides which aids this batch needs, and wraps `training_step` if any does.

        `starts` marks the first quantized step, and `last_bn_update` the last step in which BN statistics move.
        """
        self.end_step()  # A hook may have skipped the previous batch, and so its clean-up.
        simulation, self.in_step = self.simulation, ExitStack()
        self.losses: list[Tensor] = []
        self.calibrates = self.calibrates or (starts and self.calibrator.applies(simulation, self.sharded))
        self.reestimates = last_bn_update and quantized and self._reestimates
        self.distills = bool(self.share and quantized)
        if self.distills and self.teacher is None:
            self._make_teacher(trainer)
        if self.calibrates or self.reestimates:
            self.in_step.enter_context(eagerly())
        if self.calibrates or self.reestimates or self.distills:
            module = trainer.lightning_module
            step = functools.partial(self._step, trainer, module.training_step)
            self.in_step.enter_context(overriding(module, training_step=functools.wraps(module.training_step)(step)))

    def _make_teacher(self, trainer: Trainer) -> None:
        simulation = self.simulation
        if trainer.global_step == 0 and looks_untrained(simulation.root):
            raise ConfigError(
                "distill would learn from a float model that has not been trained. Start from trained weights, "
                "or train in float first with quantize_at=1 or later."
            )
        simulation.share_statistics(simulation.phases)
        self.teacher = Teacher(simulation.root)
        simulation.original.was_distilled &= self.share == 1
        if stored := self.loaded.pop("teacher", None):
            self.teacher.model.load_state_dict(stored)

    def _step(self, trainer: Trainer, step: Callable[..., Any], /, *args: Any) -> Any:
        """Replaces `training_step` on the batches that calibrate, re-estimate BN or distill."""
        if (self.calibrates or self.reestimates) and self.sample is None:
            self.sample = StepSample(trainer, self.simulation, step, args)
        if self.calibrates and self.sample is not None:
            self.calibrates = not self.calibrator.calibrate(self.sample)
        if not (self.calibrates or self.distills):
            return step(*args)
        result: Any = 0.0
        with self.simulation.intercepting(self._around), suppress(_Distilled):
            result = step(*args)
        self.calibrates = False
        return self._with_distillation(trainer.lightning_module, result) if self.distills else result

    def _around(self, scope: Scope, call: Example, run: Callable[[], Any]) -> Any:
        """Wraps each call that `training_step` makes of the network."""
        if self.calibrates:
            self.calibrates = False
            self.calibrator.calibrate_on_call(self.simulation, scope, call)
        if not (self.distills and self.teacher and torch.is_grad_enabled()):
            return run()
        with self.teacher.like_student(RandomState(self.simulation.root)):
            target = self.teacher.predict(call, scope.name, scope.method)
        output = run()
        self.losses.append(self.teacher.between(output, target, call, scope.name))
        if self.share == 1 and scope.key == "":
            raise _Distilled
        return output

    def _with_distillation(self, module: LightningModule, result: Any) -> Any:
        losses, self.losses = self.losses, []
        if result is None:
            return None
        if not losses:
            raise ConfigError("distill has nothing to compare: training_step never calls the quantized module.")
        taught = torch.stack(losses).mean()
        module.log("qat/distillation", taught, batch_size=1)
        own = result["loss"] if isinstance(result, Mapping) else result
        loss = (1 - self.share) * own + self.share * taught
        return {**result, "loss": loss} if isinstance(result, Mapping) else loss

    def after_update(self) -> None:
        """Call this after the optimizer has stepped and the ranges have moved."""
        if self.freezer is not None:
            self.freezer.state = self.loaded.pop("oscillations", self.freezer.state)
            self.freezer.step()
        if self.reestimates and self.sample is not None:
            self.calibrator.reestimate(self.sample)

    def end_step(self) -> None:
        if self.in_step is not None:
            self.in_step.close()
        self.in_step, self.sample = None, None

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"calibration": self.calibrator.record}
        if self.teacher is not None:
            state["teacher"] = self.teacher.model.state_dict()
        if self.freezer is not None:
            state["oscillations"] = self.freezer.state
        return {**state, **self.loaded}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loaded = dict(state)
        self.calibrator.record = self.loaded.pop("calibration", None)
