"""Opens a checkpoint as a quantized model on the CPU, for the commands that train nothing."""

import functools
import itertools
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn

from qat.callbacks.data.dry_runs import DryRuns, replay, run_like_lightning
from qat.callbacks.export import Int8Export
from qat.callbacks.internals import trainer as internals
from qat.callbacks.network import choose_network, network_examples
from qat.callbacks.training import QuantizationAwareTraining
from qat.callbacks.validation import Original, Validation
from qat.cli.build import data as data_module
from qat.cli.build import experiment, trainer
from qat.cli.build.cluster import limit_threads
from qat.cli.build.mapping import mapping_from
from qat.cli.config import effects, stored
from qat.cli.config.job import Job
from qat.cli.config.schema import Config, QConfigs
from qat.config.limits import Limits
from qat.config.runtimes import target_for
from qat.engine import checkpoints, stored_state
from qat.engine.copies import switch_to_int8
from qat.engine.prepare import prepare
from qat.engine.simulation.simulation import simulation_of, simulations_in
from qat.exporting.destination import Destination
from qat.exporting.pipeline import Export, Interface, write_and_check
from qat.exporting.report import Report
from qat.support.errors import DataError, printable
from qat.support.examples import Example
from qat.support.preserve import keeping_random_state
from qat.tasks.data import SplitData
from qat.tasks.defaults import completed
from qat.tuning.calibration.calibrate import calibrate_on

_NOTHING = "a model that is all in float has nothing to export. Name a scheme, such as qconfig=static."


@dataclass
class Opened:
    """The model in int8 mode, with its data and the settings that it is checked by."""

    job: Job
    config: Config
    built: experiment.Experiment
    #: None if there is no data module, or if its data is not here.
    data: LightningDataModule | None
    network: str
    example: Example
    #: The parts of the network that are quantized, and how.
    parts: tuple[str, ...]
    qconfig: QConfigs
    #: For the report: the classes, the preprocessing and what the model was calibrated on.
    entries: dict[str, Any]
    original: Original

    def validation(self) -> Validation | None:
        source = self.data or self.built.module
        if not (is_overridden("val_dataloader", source) and is_overridden("validation_step", self.built.module)):
            return None
        return Validation(source.val_dataloader(), self.data)

    def export(self) -> Export:
        validation = self.validation()
        limits = Limits.named(experiment.export_limits(self.job, self.config, self.built, validation is not None))
        if validation is None:
            limits.require_no_metric("there is no validation data. Add it, or use export.max_error")
        task = validation.task(experiment.max_samples(self.job, self.config), self.original) if validation else None
        interface = Interface(generate=bool(self.config.export.generate))
        return Export(self.built.module, self.network, self.example, limits, task, interface=interface)

    def scratch_report(self) -> Report:
        """The report of an export that is not kept."""
        with TemporaryDirectory() as folder:
            path = Path(folder, f"model.{self.config.file_format}")
            with closing(Destination(path)) as destination:
                return write_and_check(self.export(), path.name, destination)[0]

    def prepare(self, module: nn.Module, qconfig: QConfigs) -> nn.Module:
        mapping, network = mapping_from(qconfig), module.get_submodule(self.network)
        return prepare(
            network, mapping, self.example, runtime=qconfig.runtime, target=qconfig.target, modules=self.parts
        )

    def training_steps(self) -> list[Example]:
        """The calls that `training_step` makes of the network on batches of the training data, for `calibrate`."""
        module, source = self.built.module, self.data or self.built.module
        if not is_overridden("train_dataloader", source):
            raise DataError("Calibration needs training data. Add data=NAME.")

        step = functools.partial(run_like_lightning, module.trainer, module.training_step)
        simulation, count = simulation_of(module), max(self.config.schedule.calibration_steps, 1)
        dry_runs = DryRuns(module.train(), simulation, step)
        module.eval()
        with keeping_random_state(), simulation.switched(fake_quant=False):
            steps = list(dry_runs.examples(data_module.training_batches(source.train_dataloader()), count))
        if not steps:
            raise DataError(
                f"Calibration cannot run the module's training_step, as {dry_runs.failure}. "
                "Use qat train init_from=FILE, or qat.calibrate in Python."
            )
        return steps

    def network_calls(self, steps: list[Example], count: int) -> list[Example]:
        """Up to `count` calls of the whole network in the result of `training_steps`, or else the example."""
        calls = (arguments for step in steps for key, arguments in step.args[0] if key == "")
        return list(itertools.islice(calls, count)) or [self.example.placed_like(self.built.module)]


def calibrate(module: nn.Module, steps: list[Example]) -> None:
    simulation = simulation_of(module)
    calibrate_on(simulation, steps, functools.partial(replay, simulation))


@contextmanager
def open_checkpoint(job: Job, config: Config, needs_data: bool, calibrates: bool = True) -> Iterator[Opened]:
    """Yields the quantized model. A float checkpoint, or a model built from the config, is prepared and calibrated."""
    limit_threads(None)
    with nullcontext() if stored.has_own_code_only(job.values) else data_module.group_of_one():
        yield _open(job, config, needs_data, calibrates)


def _set_up(data: LightningDataModule | None, lightning: Trainer, missing: str | None, optional: bool) -> bool:
    """Sets the data module up, and returns whether its data is available."""
    try:
        if missing is not None:
            raise DataError(missing)
        if data is not None:
            data_module.set_up(data, lightning)
    except (DataError, FileNotFoundError) as error:
        # Data that is there but does not fit the checkpoint is an error.
        if not optional or not (missing or isinstance(error, FileNotFoundError) or _is_absent(data)):
            raise
        print(printable(f"Note: the data is not here, so the check has no task metric. {error}"), file=sys.stderr)
        return False
    return True


def _is_absent(data: Any) -> bool:
    if not isinstance(data, SplitData):
        return True
    paths = [path for name in ("root", "train", "val") if isinstance(path := getattr(data, name, None), Path)]
    return not data.stored_classes or not all(path.exists() for path in paths) or not any(map(_has_files, paths))


def _has_files(path: Path) -> bool:
    return path.is_file() or any(path.iterdir())


def _open(job: Job, config: Config, needs_data: bool, calibrates: bool) -> Opened:
    path = Path(config.checkpoint) if config.checkpoint else None
    checkpoint = checkpoints.read_checkpoint(path) if path else {}
    run, quantization = checkpoint.get(stored.CHECKPOINT_KEY, {}), checkpoints.split(checkpoint)[2]
    qconfig = _qconfig(job, config, bool(checkpoint), bool(quantization))
    if quantization:
        plan = stored_state.stored_plan(quantization)
        if (plan.runtime, plan.target) != (qconfig.runtime, target_for(qconfig.runtime, qconfig.target)):
            qconfig = qconfig.model_copy(update={"runtime": plan.runtime, "target": plan.target})
            config = config.model_copy(update={"qconfig": qconfig})
    if not run:
        model_section, data_section = completed(config.model, config.data)
        config = config.model_copy(update={"model": model_section, "data": data_section})

    lightning = trainer.on_the_cpu()
    data = data_module.build_data(config, checkpoint, path)
    is_here = _set_up(data, lightning, job.data_missing, optional=bool(run and quantization and not needs_data))
    facts = {**data_module.facts_of(data if is_here else None), **run.get("facts", {})}
    built = experiment.build_experiment(job, config, facts, calibrates and not checkpoint)
    _attach(built.module, data if is_here else None, lightning, is_users=built.model is built.module)
    if is_here and not isinstance(data, SplitData | None) and type(data).__qualname__ in checkpoint:
        data.load_state_dict(checkpoint[type(data).__qualname__])
    if quantization:
        checkpoints.restore(built.module, checkpoint)
        network, parts = next(iter(simulations_in(built.module))), simulation_of(built.module).plan.roots
    else:
        network, parts = choose_network(built.module, built.modules)
        if checkpoint:
            checkpoints.run_load_hook(built.model, checkpoint)
            checkpoints.load_weights(built.model, checkpoints.split(checkpoint)[0])

    training = checkpoint.get("callbacks", {}).get(QuantizationAwareTraining.__name__, {})
    entries = {"checkpoint": path.name if path else None, "calibration": training.get("calibration")}
    entries["epoch"] = checkpoint.get("epoch") if run else None
    entries.update(getattr(data, "report_entries", {}) if is_here or isinstance(data, SplitData) else {})
    data = data if is_here else None
    blank = Example(*run["example"]) if data is None and run.get("example") else None
    example = network_examples(built.module, network, blank or data_module.example_for(built, data), None)[0]
    example = example.for_fp32_copy_of(built.module)
    built.module.float()
    original = checkpoint.get("callbacks", {}).get(Int8Export.__name__, {}).get("original", [])
    opened = Opened(job, config, built, data, network, example, parts, qconfig, entries, original)
    if not quantization:
        opened.prepare(built.module, qconfig)
        if calibrates:
            print("Note: these weights were not trained quantized, so they are only calibrated.", file=sys.stderr)
            steps = opened.training_steps()
            calibrate(built.module, steps)
            entries["calibration"] = {"batches": len(steps), "note": None}
    switch_to_int8(built.module)
    return opened


def _attach(module: LightningModule, data: LightningDataModule | None, lightning: Trainer, is_users: bool) -> None:
    internals.attach(lightning, module, data)
    lightning.state.fn, lightning.training = TrainerFn.FITTING, True
    if is_users:
        module.prepare_data()
        module.setup(TrainerFn.FITTING)
        module.configure_model()
    if not module.automatic_optimization:
        lightning.strategy.setup_optimizers(lightning)  # Its training_step asks for them.


def _qconfig(job: Job, config: Config, has_checkpoint: bool, is_quantized: bool) -> QConfigs:
    if is_quantized:
        remedy = "To quantize it otherwise, train on from it with qat train init_from=FILE."
        job.refuse(("qconfig",), f"the checkpoint holds the quantization that it was trained with. {remedy}")
        if job.command != "analyze":
            job.refuse(("schedule",), "the checkpoint is calibrated already. Leave it out.")
        return config.qconfig
    qconfig = config.qconfig
    if has_checkpoint and not qconfig.quantizes:
        # A float run's own qconfig says nothing about how to quantize it.
        chose_float = job.given.get("qconfig") == "qconfig=float"
        job.refuse(("qconfig",) if chose_float else ("qconfig.scheme",), _NOTHING)
        qconfig = qconfig.model_copy(update={"scheme": "auto"})
    if job.given_under("qconfig") or not job.from_stored:
        effects.require_rules_take_effect(qconfig)
    return qconfig
