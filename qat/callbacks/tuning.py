"""What the training callback does around a step for accuracy: calibration, distillation and low-bit care."""

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any
from unittest import mock

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from qat.callbacks import strategies
from qat.callbacks.sampling import StepInputs, on_all_ranks
from qat.config.qconfig import FEW_BITS
from qat.engine import learning
from qat.engine.examples import Example
from qat.engine.scope import Scope
from qat.engine.simulation import Simulation
from qat.engine.stepping import stepped_by
from qat.errors import ConfigError
from qat.tuning import statistics
from qat.tuning.calibration import calibrate_on
from qat.tuning.distillation import Teacher, distance, looks_untrained
from qat.tuning.oscillation import OscillationFreezer


class _Distilled(Exception):
    """Ends a training step before it needs its labels."""


class Tuner:
    def __init__(self, batches: int, distill: float, reestimate_bn: bool | None, freeze_oscillations: bool) -> None:
        if not (isinstance(distill, int | float) and 0 <= distill <= 1):
            raise ConfigError(f"distill={distill!r} is not allowed. Use True, or the teacher's share, from 0 to 1.")
        self.batches, self.share = max(int(batches), 1), 0.5 if distill is True else float(distill)
        self.reestimate_bn, self.freeze_oscillations = reestimate_bn, freeze_oscillations
        self.teacher: Teacher | None = None
        self.freezer: OscillationFreezer | None = None
        self.loaded: dict[str, Any] = {}
        self.in_step: ExitStack | None = None

    def start(self, trainer: Trainer, module: LightningModule, simulation: Simulation) -> None:
        """After the optimizers are built, and before their state is loaded."""
        self.simulation, self.sharded = simulation, strategies.is_sharded(trainer)
        self.teacher, self.freezer = None, OscillationFreezer(simulation.root) if self.freeze_oscillations else None
        if self.sharded and (self.share or self.freezer or simulation.index.learned):
            raise ConfigError(
                "FSDP2 does not work with distillation, frozen oscillations or learned ranges. Use DDP, or set "
                "observer='moving_average' and weight_observer='current'."
            )
        if self.share and not module.automatic_optimization:
            raise ConfigError("distill needs automatic optimization. Add qat.Teacher(model).loss to your own loss.")
        if (steps := simulation.range_steps) is not None:
            for optimizer in [each for each in trainer.optimizers if stepped_by(each, [simulation.stepping])][:1]:
                learning.join(optimizer, steps)

    @property
    def _reestimates(self) -> bool:
        few_bits = any(site.layer and site.layer.spec.bits <= FEW_BITS for site in self.simulation.plan.sites)
        return not self.sharded and (few_bits if self.reestimate_bn is None else self.reestimate_bn)

    def before_step(self, trainer: Trainer, batch: Any, quantized: bool, starts: bool, last_live: bool) -> None:
        """`starts`: this is the first quantized step. `last_live`: BN statistics stop moving after it."""
        simulation, self.in_step = self.simulation, ExitStack()
        self.inputs: StepInputs | None = None
        self.losses: list[Tensor] = []
        self.calibrates = starts and not (
            self.sharded or simulation.adjustments.calibrated or simulation.ranges.state.is_mps
        )
        self.wants_inputs = self.calibrates or (last_live and quantized and self._reestimates)
        self.last_live, self.distills = last_live, bool(self.share and quantized)
        if self.distills and self.teacher is None:
            if trainer.global_step == 0 and looks_untrained(simulation.root):
                raise ConfigError(
                    "distill would learn from a float model that has not been trained. Start from trained weights, "
                    "or train in float first with quantize_at=1 or later."
                )
            simulation.share_statistics(simulation.phases)
            self.teacher = Teacher(simulation.root)
            self.teacher.model.load_state_dict(self.loaded.pop("teacher", None) or self.teacher.model.state_dict())
        if self.wants_inputs:
            self.in_step.enter_context(torch.compiler.set_stance("force_eager"))
        if self.wants_inputs or self.distills:
            self.in_step.enter_context(
                mock.patch.object(simulation, "around", functools.partial(self._around, trainer, batch))
            )
        if self.distills:
            module = trainer.lightning_module
            step = functools.wraps(module.training_step)(
                functools.partial(self._distilling, module, module.training_step)
            )
            self.in_step.enter_context(mock.patch.object(module, "training_step", step))

    def _around(self, trainer: Trainer, batch: Any, scope: Scope, call: Example, run: Callable[[], Any]) -> Any:
        if self.wants_inputs:
            self.wants_inputs = False
            if on_all_ranks(scope.key == "", trainer):
                self.inputs = StepInputs(trainer, batch, call)
                self._calibrate(self.inputs)
        if not (self.distills and self.teacher and torch.is_grad_enabled()):
            return run()
        target, output = self.teacher.predict(call, scope.name, scope.method), run()
        self.losses.append(distance(output, target))
        if self.share == 1 and scope.key == "":
            raise _Distilled
        return output

    def _calibrate(self, inputs: StepInputs) -> None:
        simulation = self.simulation
        # One batch is no match for the extremes that the float steps before it have collected.
        better = inputs.found or simulation.ranges.none_seen()
        if self.calibrates and on_all_ranks(
            better and not statistics.has_untrained_statistics(simulation), inputs.trainer
        ):
            simulation.share_statistics(simulation.phases)
            calibrate_on(simulation, inputs.examples(self.batches), simulation.scopes[""])

    def _distilling(self, module: LightningModule, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result: Any = 0.0
        with suppress(_Distilled):
            result = step(*args, **kwargs)
        self.distills = False  # Backward may call parts again, for activation checkpointing.
        if result is None:
            return None
        if not self.losses:
            raise ConfigError("distill has nothing to compare: training_step never calls the quantized module.")
        taught = torch.stack(self.losses).mean()
        module.log("qat/distillation", taught, batch_size=1)
        own = result["loss"] if isinstance(result, Mapping) else result
        loss = (1 - self.share) * own + self.share * taught
        return {**result, "loss": loss} if isinstance(result, Mapping) else loss

    def end_step(self) -> None:
        if self.in_step is not None:
            self.in_step.close()
        self.in_step, self.losses = None, []

    def after_update(self) -> None:
        """After the optimizer has stepped and the ranges have moved."""
        simulation, inputs, self.inputs = self.simulation, self.inputs, None
        if self.freezer is not None:
            self.freezer.state = self.loaded.pop("oscillations", self.freezer.state)
            self.freezer.step()
        if self.last_live and self._reestimates and inputs is not None and inputs.found:
            modules = statistics.batch_norms(simulation).items()
            live = [m for name, m in modules if m.training and not simulation.phases[name].freeze_bn]
            if live:
                statistics.reestimate_on(simulation, live, inputs.examples(self.batches), simulation.scopes[""])

    def state_dict(self) -> dict[str, Any]:
        state = {"teacher": self.teacher.model.state_dict()} if self.teacher else {}
        return {**state, **({"oscillations": self.freezer.state} if self.freezer else {}), **self.loaded}
