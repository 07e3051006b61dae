"""The callback that prepares a LightningModule for QAT, and switches its phases on a schedule."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from qat.callbacks.internals import other_callbacks, strategies
from qat.callbacks.internals import trainer as internals
from qat.callbacks.internals.look_ahead import LookAhead
from qat.callbacks.network import choose_network, network_examples, once_built
from qat.callbacks.training_aids import Tuner
from qat.config.mapping import as_mapping
from qat.config.runtimes import DEFAULT_RUNTIME, target_for
from qat.config.schedule import FLOAT, Event, Phase, Position, RunLength, Schedule, standard_events
from qat.engine import checkpoints, stored_state
from qat.engine.prepare import prepare
from qat.engine.simulation.simulation import Simulation, hide_ranges_from_ddp, simulation_of, simulations_in
from qat.support.errors import ConfigError
from qat.support.examples import Example


class QuantizationAwareTraining(Callback):
    """A Lightning callback that trains the module with fake quantization, as its int8 form will run.

    It prepares the module in place, calibrates it at the first quantized step, and later freezes BN statistics and
    ranges. Each `*_at` argument is a zero-based epoch, and may be a fraction.

    Args:
        mapping: A `QConfigMapping` (ours or torch.ao's) or one qconfig. The default is int8. A module that is already
            prepared keeps its plan if this, `runtime` and `target` are left out.
        quantize_at: When fake quantization starts. The default is at once.
        freeze_bn_at: When BN statistics stop moving. The default is 70% into the quantized part of the run.
        freeze_observers_at: When ranges stop moving. The default is 85% into the quantized part of the run.
        events: More phase switches. If one starts fake quantization and `quantize_at` is left out, the three
            defaults above are not added.
        calibration_steps: How many training batches each rank calibrates on. Ranges also only widen for this many
            steps after quantization starts, and again after BN freezes.
        distill: The share of the loss that comes from matching the float model. True is 0.5, and 1 needs no labels.
        reestimate_bn: Whether to measure BN statistics again just before they freeze. The default is to do so if any
            weights have 4 bits or fewer.
        freeze_oscillations: Whether to freeze weights of up to 4 bits that keep flipping between two values.
        modules: The submodule to quantize and export. With several names, those are quantized and the whole `forward`
            is exported. Everything else stays untouched.
        example_inputs: Example arguments of the exported module. The default comes from `example_input_array`.
        example_kwargs: Example keyword arguments of the exported module.
        runtime: The runtime that the file is for, as in `qat.prepare`. The default is `onnxruntime`, or that of a
            module that is prepared already.
        target: The CPUs that the file is for: `x86` (every CPU), `vnni` or `arm`. The default follows the runtime.

    Example:
        >>> callback = qat.QuantizationAwareTraining(quantize_at=1, freeze_bn_at=4, freeze_observers_at=5)
        >>> L.Trainer(max_epochs=6, callbacks=[callback]).fit(module, datamodule)
    """

    def __init__(
        self,
        mapping: Any = None,
        *,
        quantize_at: float | None = None,
        freeze_bn_at: float | None = None,
        freeze_observers_at: float | None = None,
        events: Sequence[Event] = (),
        calibration_steps: int = 16,
        distill: bool | float = False,
        reestimate_bn: bool | None = None,
        freeze_oscillations: bool = False,
        modules: str | Sequence[str] = (),
        example_inputs: Any = None,
        example_kwargs: Any = None,
        runtime: str | None = None,
        target: str | None = None,
    ) -> None:
        target_for(runtime or DEFAULT_RUNTIME, target)
        epochs = {"quantize_at": quantize_at, "freeze_bn_at": freeze_bn_at, "freeze_observers_at": freeze_observers_at}
        for name, value in {**epochs, "calibration_steps": calibration_steps}.items():
            if value is not None and not (isinstance(value, int | float) and value >= 0):
                raise ConfigError(f"{name}={value!r} is not allowed. Use a number from 0 up.")
        self.mapping = None if mapping is None else as_mapping(mapping)
        self.runtime, self.target = runtime, target
        self.epochs, self.events, self.calibration_steps = epochs, list(events), calibration_steps
        self.modules = [modules] if isinstance(modules, str) else list(modules)
        self.example_inputs, self.example_kwargs = example_inputs, example_kwargs
        self._tuner = Tuner(calibration_steps, distill, reestimate_bn, freeze_oscillations)
        #: The name of the submodule that is prepared and exported, and its example input.
        self.network = ""
        self.example: Example | None = None
        self._simulation: Simulation | None = None
        #: Called just before the first quantized step, if the weights are trained ones. `Int8Export` sets it.
        self.before_quantizing: Callable[[Trainer, LightningModule], None] | None = None

    @property
    def simulation(self) -> Simulation:
        assert self._simulation is not None
        return self._simulation

    @property
    def calibration(self) -> dict[str, Any] | None:
        """How many `batches` each rank calibrated on, and a `note` if that fell short. None if it was never due."""
        return self._tuner.calibrator.record

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        strategies.require_supported(trainer)
        strategies.take_over_batch_norm_sync(trainer)
        if sum(isinstance(callback, type(self)) for callback in trainer.callbacks) > 1:  # type: ignore[attr-defined]
            raise ConfigError("Use one QuantizationAwareTraining callback. Its modules= takes several names.")
        if stage == "fit":
            strategies.require_prepared_for_spawn(trainer, pl_module)
        self._simulation = None
        once_built(pl_module, strategies.is_sharded(trainer), lambda: self.prepare(trainer, pl_module))

    def prepare(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Prepares the module, once per `setup`. `Int8Export` calls this too, as its hooks may run first."""
        if self._simulation is not None:
            return
        prepared = simulations_in(pl_module)
        plan = simulation_of(pl_module).plan if len(prepared) == 1 else None
        runtime = self.runtime or (plan.runtime if plan else DEFAULT_RUNTIME)
        is_same = plan is not None and runtime == plan.runtime and self.target in (None, plan.target)
        keeps_plan = is_same and self.mapping is None
        names = list(prepared) if keeps_plan and not self.modules else self.modules
        keeps_plan = keeps_plan and not simulation_of(pl_module).has_new_layers()  # `setup` may build them again.
        self.network, parts = choose_network(pl_module, names)
        network = pl_module.get_submodule(self.network)
        with strategies.runnable(trainer, pl_module):
            examples = network_examples(pl_module, self.network, self.example_inputs, self.example_kwargs)
            if not (keeps_plan and self.network in prepared):
                prepare(network, self.mapping, examples, runtime=runtime, target=self.target, modules=parts)
        self.example, self._simulation = examples[0], simulation_of(network)
        if trainer.state.fn == "fit":
            strategies.require_same_plan_for_spawn(trainer, prepared.get(self.network), self.simulation)
        if not prepared:
            self.simulation.load_phases(dict.fromkeys(self.simulation.phases, FLOAT))
        hide_ranges_from_ddp(pl_module, self.network)
        vars(pl_module)["on_save_checkpoint"] = functools.partial(_save_apart, pl_module, self.network)
        other_callbacks.align_weight_averaging(trainer, pl_module)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._tuner.start(trainer, pl_module, self.simulation)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        length = RunLength(
            epochs=math.inf if trainer.max_epochs in (None, -1) else trainer.max_epochs or 0,
            steps=math.inf if trainer.max_steps == -1 else trainer.max_steps,
            steps_per_epoch=_steps_per_epoch(trainer),
        )
        events = self.events
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            events = [Event(step=0, fake_quant=True)]
        else:
            own_start = any(event.fake_quant for event in events) and self.epochs["quantize_at"] is None
            events = [*standard_events(length, **self.epochs, fill_in=not own_start), *events]
        self.schedule = Schedule(events, length, self.calibration_steps)
        self.schedule.check(dict(self.simulation.root.named_modules()), self.simulation.quantized_modules)
        self.simulation.set_scheduled(True)
        self._step_before = trainer.global_step
        self._scopes = sorted({"", *(event.scope for event in events)}, key=len)
        self._applied: list[Phase] = []
        self._warned: set[str] = set()
        # A float checkpoint may resume past the point where the observers stop.
        late = trainer.global_step > 0 and self.simulation.ranges.none_seen()
        unseen = trainer.global_step == 0 and self.simulation.ranges.none_seen()
        self._was_quantized = self.simulation.quantizes and not unseen
        self._observe_until = trainer.global_step + max(self.calibration_steps, 1) if late else 0

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._applied = []  # So that each epoch logs its phase.
        self._apply_phase(trainer, internals.batches_done(trainer))

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._apply_phase(trainer, batch_idx)
        # Lightning leaves modules in the mode it found them in, and pretrained ones often come in eval.
        self.simulation.observe_in_eval(True)
        quantized = any(phase.fake_quant for phase in self._applied)
        starts = quantized and not self._was_quantized
        self._was_quantized = quantized
        original = self.simulation.original
        if quantized and (notify := self.before_quantizing) is not None and not original.was_trained:
            self.before_quantizing = None
            if trainer.global_step > 0 or original.has_trained_weights(self.simulation.root):
                notify(trainer, pl_module)
        following = self._position(trainer, batch_idx + trainer.accumulate_grad_batches, trainer.global_step + 1)
        length = self.schedule.length
        ends = following.epoch >= length.epochs or following.step >= length.steps
        last_bn_update = not self._applied[0].freeze_bn and (ends or self._phase(trainer, "", following).freeze_bn)
        self._tuner.before_step(trainer, quantized, starts, last_bn_update)

    def _position(self, trainer: Trainer, batches_done: int, step: int) -> Position:
        done = batches_done // trainer.accumulate_grad_batches / self.schedule.length.steps_per_epoch
        return Position(trainer.current_epoch + done, step)

    def _apply_phase(self, trainer: Trainer, batches_done: int) -> None:
        at = self._position(trainer, batches_done, trainer.global_step)
        phases = [self._phase(trainer, scope, at) for scope in self._scopes]
        # A moving average would take dozens of steps to follow a sudden change, and clip until then.
        self._calibrating = self.schedule.settling(at) or not any(phase.fake_quant for phase in phases)
        if phases == self._applied:
            return
        self._applied = phases
        simulation = self.simulation
        simulation.set_phases({name: self._phase(trainer, name, at) for name in simulation.phases})
        quantized = all(simulation.phases[name].fake_quant for name in simulation.quantized_modules)
        other_callbacks.pause_model_selection(trainer, not quantized)
        switches = {
            "/".join(filter(None, ("qat", scope, name))): float(on)
            for scope, phase in zip(self._scopes, phases, strict=True)
            for name, on in asdict(phase).items()
        }
        for logger in trainer.loggers:
            logger.log_metrics({**switches, "epoch": trainer.current_epoch}, step=trainer.global_step)

    def _phase(self, trainer: Trainer, module: str, at: Position) -> Phase:
        phase = self.schedule.phase(module, at)
        if other_callbacks.refits_statistics(trainer):
            return replace(phase, observe=True, freeze_bn=False)
        return replace(phase, observe=True) if phase.fake_quant and at.step < self._observe_until else phase

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # Lightning calls this for a batch of None too, which it skips without on_train_batch_start.
        self.simulation.observe_in_eval(False)
        stepped = trainer.global_step != self._step_before or other_callbacks.refits_statistics(trainer)
        self._step_before = trainer.global_step
        if stepped and any(phase.observe for phase in self._applied):
            self.simulation.range_updates.commit(widen=self._calibrating)
        if stepped:
            self._tuner.after_update()
        self._tuner.end_step()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if all(phase.fake_quant for phase in self._applied) and (unseen := self.simulation.unseen()):
            rank_zero_warn(
                f"Training has not reached {unseen[0]} ({len(unseen)} such ranges), and an export that needs it "
                "will fail. Does training_step run the same code as forward?"
            )
        skipped = self.simulation.skipped_updates()
        if names := [name for name in skipped if name not in self._warned]:
            self._warned.update(names)
            rank_zero_warn(
                f"An inf or a NaN reached {names[0]} and {len(names) - 1} more ranges, which left those batches "
                f"out (skipped updates: {skipped[names[0]]}). qat.describe lists them all."
            )

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._tuner.end_step()
        self.simulation.set_scheduled(False)
        other_callbacks.pause_model_selection(trainer, False)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._simulation is not None:
            self.on_train_end(trainer, pl_module)

    def state_dict(self) -> dict[str, Any]:
        return self._tuner.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._tuner.load_state_dict(state_dict)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if (look_ahead := LookAhead.installed_in(trainer)) is not None:
            look_ahead.rewind_in(checkpoint)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.ckpt_path is not None:
            checkpoints.require_intact(trainer.ckpt_path)
        if checkpoints.KEY not in checkpoint:
            return
        average = other_callbacks.averaged_module(trainer) if "current_model_state" in checkpoint else None
        stored_state.load(simulation_of(average) if average else self.simulation, checkpoint[checkpoints.KEY]["state"])


def _save_apart(module: LightningModule, network: str, checkpoint: dict[str, Any]) -> None:
    """Moves our entries out of `state_dict`, so that the unprepared module can load it.

    It replaces the module's `on_save_checkpoint`, as Lightning skips the callbacks' hook when it saves only weights.
    """
    if stored := stored_state.take(checkpoint["state_dict"], f"{network}." if network else ""):
        stored["phases"] = stored_state.phases_tensor(simulation_of(module))  # Those of averaged weights are stale.
        checkpoint[checkpoints.KEY] = {"module": network, "state": stored}
    type(module).on_save_checkpoint(module, checkpoint)


def _steps_per_epoch(trainer: Trainer) -> float:
    batches = trainer.num_training_batches
    return batches if math.isinf(batches) else max(math.ceil(batches / trainer.accumulate_grad_batches), 1)
