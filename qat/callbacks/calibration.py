"""Calibration and BN re-estimation, on the inputs that `training_step` passes to the network."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn

from qat.callbacks.data.batches import more_batches
from qat.callbacks.data.dry_runs import DryRuns, copy_of, largest_over_ranks, replay, run_like_lightning, run_step
from qat.callbacks.internals import trainer as internals
from qat.engine.intercept.scope import Scope
from qat.engine.simulation.simulation import Simulation
from qat.support.examples import Example
from qat.support.preserve import keeping_random_state
from qat.tuning import batch_norm
from qat.tuning.calibration.calibrate import calibrate_on

#: Statistics from fewer batches would be worse than the running averages that they replace.
_FEWEST_FOR_STATISTICS = 2


class StepSample:
    """Collects the network's inputs from dry runs of `training_step`, on the current batch and on others.

    Args:
        trainer: The trainer, while it runs `training_step`.
        simulation: The simulation of the module's network.
        step: The module's own `training_step`.
        args: The arguments of `training_step`: the batch, and perhaps its index.
    """

    def __init__(self, trainer: Trainer, simulation: Simulation, step: Callable[..., Any], args: tuple[Any, ...]):
        self.trainer, self.simulation, self.step = trainer, simulation, step
        self.fetches_itself = "dataloader_iter" in inspect.signature(step).parameters
        self.batch = None if self.fetches_itself else copy_of(args[0])  # `training_step` may change it.
        self.index = internals.batches_done(trainer)
        self.dry_runs = DryRuns(trainer.lightning_module, simulation, self._run)
        self.replay = functools.partial(replay, simulation)

    def _run(self, batch: Any, number: int) -> None:
        """Runs `training_step`. Batch 0 skips Lightning's hooks, because it has been through them already."""
        run = run_like_lightning if number else run_step
        run(self.trainer, self.step, batch, self.index + number)

    def examples(self, count: int) -> Iterator[Example]:
        if self.fetches_itself:
            self.dry_runs.failure = "it fetches its own batches"
            return
        yield from self.dry_runs.examples(itertools.chain([self.batch], more_batches(self.trainer)), count)


class Calibrator:
    """Calibrates once, and records for the log and the report how many batches it used.

    Args:
        batches: How many training batches each rank takes.
    """

    def __init__(self, batches: int) -> None:
        self.batches = batches
        #: `batches` is how many were used. `note` says why calibration was left out or cut short, or is None.
        self.record: dict[str, Any] | None = None

    def _conclude(self, batches: int, note: str | None = None) -> None:
        self.record = {"batches": batches, "note": note}
        if note is not None:
            rank_zero_warn(note)

    def _leave_out(self, cause: str) -> None:
        self._conclude(0, f"The model was not calibrated: {cause}. Its ranges come from the training steps alone.")

    def applies(self, simulation: Simulation, sharded: bool) -> bool:
        """Whether to calibrate at the first quantized step. All ranks get the same answer."""
        device = simulation.ranges.state.device
        if simulation.adjustments.calibrated:
            return False
        if sharded:
            self._leave_out("FSDP2 shards its weights (call qat.calibrate before the fit)")
        elif device.type == "mps":
            self._leave_out("MPS lacks float64 (call qat.calibrate on the CPU before the fit)")
        elif largest_over_ranks(batch_norm.has_untrained_statistics(simulation), device):
            self._leave_out("its batch norms are untrained (quantize_at=1 trains them first)")
        else:
            return True
        return False

    def calibrate(self, sample: StepSample) -> bool:
        """Calibrates on dry runs. Returns False if none reached the network; `calibrate_on_call` is the fallback."""
        simulation = sample.simulation
        with keeping_random_state(simulation.root):
            examples = sample.examples(self.batches)
            if (first := next(examples, None)) is None:
                self._cause = f"training_step cannot be run ahead, as {sample.dry_runs.failure}"
                self._leave_out(self._cause)
                return False
            simulation.share_statistics(simulation.phases)
            calibrate_on(simulation, itertools.chain([first], examples), sample.replay)
        self._conclude(sample.dry_runs.successes)
        return True

    def calibrate_on_call(self, simulation: Simulation, scope: Scope, arguments: Example) -> None:
        """Calibrates on the first real call of the network."""
        # Ranges that earlier float steps have collected are better than those from a single call.
        unfit = not simulation.ranges.none_seen() or scope.name not in simulation.plan.roots
        if not largest_over_ranks(unfit, simulation.ranges.state.device):
            simulation.share_statistics(simulation.phases)
            with keeping_random_state(simulation.root):
                calibrate_on(simulation, [arguments], scope)
            self._conclude(1, f"The model was calibrated on its first batch alone: {self._cause}.")

    def reestimate(self, sample: StepSample) -> None:
        """Measures again the statistics of the batch norms that are not frozen."""
        simulation = sample.simulation
        norms = batch_norm.batch_norms(simulation).items()
        live = [module for name, module in norms if module.training and not simulation.phases[name].freeze_bn]
        if not live:
            return
        with keeping_random_state(simulation.root):
            examples = sample.examples(self.batches)
            first = list(itertools.islice(examples, _FEWEST_FOR_STATISTICS))
            if len(first) < min(_FEWEST_FOR_STATISTICS, self.batches):
                rank_zero_warn("BN statistics were not re-estimated: the loader has no more batches in this epoch.")
                return
            batch_norm.reestimate_on(simulation, live, itertools.chain(first, examples), sample.replay)
