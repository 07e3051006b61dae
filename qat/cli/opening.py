"""A checkpoint as a quantized model on the CPU, for the commands that train nothing."""

import functools
import sys
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn

from qat.analysis.units import recording
from qat.callbacks import evaluation, loaders
from qat.callbacks.network import choose_network, network_examples
from qat.cli import experiment, stored
from qat.cli.schema import Config, QConfigs
from qat.engine import checkpoints
from qat.engine.examples import Example
from qat.engine.prepare import prepare
from qat.engine.replica import switch_to_int8
from qat.engine.simulation import simulation_of, simulations_in
from qat.errors import DataError
from qat.tuning.calibration import calibrate


@dataclass
class Opened:
    built: experiment.Experiment
    data: LightningDataModule | None
    network: str
    example: Example
    #: The parts of the network that are quantized, and how.
    parts: tuple[str, ...]
    qconfig: QConfigs

    def evaluator(self) -> Any:
        source = self.data or self.built.module
        if not (is_overridden("val_dataloader", source) and is_overridden("validation_step", self.built.module)):
            return None
        return functools.partial(evaluation.validate, loaders=source.val_dataloader(), datamodule=self.data)

    def prepare(self, module: nn.Module, qconfig: QConfigs) -> nn.Module:
        mapping, network = experiment.mapping_from(qconfig), module.get_submodule(self.network)
        return prepare(network, mapping, self.example, target=qconfig.target, modules=self.parts)

    def training_inputs(self, count: int) -> list[Example]:
        """What the module's validation code passes to the network, given batches of the training data."""
        module, source = self.built.module, self.data or self.built.module
        if self.evaluator() is None or not is_overridden("train_dataloader", source):
            raise DataError("Calibration needs training data and a validation_step. Add data=NAME.")
        loader, simulation = source.train_dataloader(), simulation_of(module)
        batches = list(loaders.sample_of(loader, count, 0, 1)) or [
            batch for _, batch in zip(range(count), loader, strict=False)
        ]
        with recording(simulation, sys.maxsize) as calls, simulation.switched(fake_quant=False):
            evaluation.validate(module, (batch for batch in batches), self.data)
        if not calls:
            raise DataError("validation_step never calls the quantized module as a whole. Name it with qconfig.only.")
        return calls


def open_checkpoint(config: Config, needs_data: bool, calibrates: bool = True) -> Opened:
    """A float checkpoint, or the model as the config builds it, is prepared and calibrated."""
    checkpoint = checkpoints.read_checkpoint(config.checkpoint) if config.checkpoint else {}
    run, (weights, _, quantization) = checkpoint.get(stored.CHECKPOINT_KEY, {}), checkpoints.split(checkpoint)
    try:
        data = experiment.build_data(config)
        facts = experiment.set_up(data)
    except (DataError, FileNotFoundError) as error:
        if needs_data or not run or not quantization:
            raise
        print(f"Note: the data is not here, so the check has no task metric. {error}", file=sys.stderr)
        data, facts = None, {}
    built = experiment.build_experiment(config, {**facts, **run.get("facts", {})}, calibrates and not checkpoint)
    if built.model is built.module:
        built.module.setup("validate")
        built.module.configure_model()
    if quantization:
        checkpoints.restore(built.module, checkpoint)
        network, parts = next(iter(simulations_in(built.module))), simulation_of(built.module).plan.roots
    else:
        network, parts = choose_network(built.module, built.modules)
        if checkpoint:
            checkpoints.load_weights(built.model, weights)
    blank = Example(*run["example"]) if data is None and run.get("example") else None
    example = network_examples(built.module.float(), network, blank or experiment.example_for(built, data), None)[0]
    # A float run's own qconfig says nothing about how to quantize it.
    qconfig = (
        config.qconfig.model_copy(update={"scheme": "auto"})
        if checkpoint and not config.qconfig.quantizes
        else config.qconfig
    )
    opened = Opened(built, data, network, example, parts, qconfig)
    if not quantization:
        prepared = opened.prepare(built.module, qconfig)
        if calibrates:
            print("Note: these weights were not trained quantized, so they are only calibrated.", file=sys.stderr)
            calibrate(prepared, opened.training_inputs(max(config.schedule.calibration_steps, 1)))
    switch_to_int8(built.module)
    return opened
