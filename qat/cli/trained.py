"""The commands that train nothing: `qat convert`, `qat evaluate` and `qat plan`. They run on the CPU."""

import functools
import itertools
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.model_helpers import is_overridden

from qat.callbacks import evaluation
from qat.callbacks.network import choose_network, network_examples
from qat.cli import display, experiment, stored
from qat.cli.schema import Config
from qat.engine import checkpoints
from qat.engine.describe import describe
from qat.engine.examples import Example
from qat.engine.prepare import prepare
from qat.engine.simulation import simulation_of, simulations_in
from qat.errors import DataError, ExportError
from qat.export.pipeline import FailedCheck, export_replica, onnx_path
from qat.export.replica import switch_to_int8
from qat.export.report import Limits, Report
from qat.export.runtime import load


@dataclass
class _Trained:
    built: experiment.Experiment
    data: LightningDataModule | None
    network: str
    example: Example

    def evaluator(self) -> Any:
        source = self.data or self.built.module
        if not (is_overridden("val_dataloader", source) and is_overridden("validation_step", self.built.module)):
            return None
        return functools.partial(evaluation.validate, loaders=source.val_dataloader(), datamodule=self.data)


def _open(config: Config, needs_data: bool) -> _Trained:
    checkpoint = checkpoints.read_checkpoint(config.checkpoint or "")
    run = checkpoint.get(stored.CHECKPOINT_KEY, {})
    try:
        data = experiment.build_data(config)
        facts = experiment.set_up(data)
    except (DataError, FileNotFoundError) as error:
        if needs_data or not run:
            raise
        print(f"Note: the data is not here, so the check has no task metric. {error}", file=sys.stderr)
        data, facts = None, {}
    built = experiment.build_experiment(config, {**facts, **run.get("facts", {})}, with_weights=False)
    if built.model is built.module:
        built.module.setup("validate")
        built.module.configure_model()
    checkpoints.restore(built.module, checkpoint)
    switch_to_int8(built.module.float())
    network = next(iter(simulations_in(built.module)))
    blank = Example(*run["example"]) if data is None and run.get("example") else None
    example = network_examples(built.module, network, blank or experiment.example_for(built, data), None)[0]
    return _Trained(built, data, network, example)


def _export(config: Config, trained: _Trained, path: Path) -> Report:
    limits = Limits(**experiment.export_limits(config, trained.built))
    try:
        return export_replica(trained.built.module, trained.network, path, trained.example, limits, trained.evaluator())
    except FailedCheck as error:
        display.show_report(error.report)
        raise


def convert(config: Config) -> None:
    path = onnx_path(config.output).resolve()
    trained = _open(config, needs_data=False)
    report = _export(config, trained, path)
    report.update(getattr(trained.data, "report_entries", {}), checkpoint=Path(config.checkpoint or "").name)
    report.save(path.with_name("report.json" if path.stem == "model" else f"{path.stem}.report.json"))
    display.show_report(report, path)


def evaluate(config: Config) -> None:
    """Scores `file` if that is given, and otherwise an export that it does not keep."""
    trained = _open(config, needs_data=True)
    module, score = trained.built.module, trained.evaluator()
    if score is None:
        raise DataError("There is no validation data to evaluate on. Add data=NAME.")
    if config.file is None:
        with TemporaryDirectory() as folder:
            return display.show_report(_export(config, trained, Path(folder, "model.onnx")))
    exported, calls = load(config.file), itertools.count()

    def serve(*args: Any, **kwargs: Any) -> Any:
        next(calls)
        return exported(*args, **kwargs)

    with simulation_of(module).switched(fake_quant=False):
        metrics = {"float": score(module)}
    metrics["simulated"] = score(module)
    with mock.patch.object(module.get_submodule(trained.network), "forward", serve):
        metrics["int8"] = score(module)
    if next(calls) == 0:
        raise ExportError(
            "Validation never calls the exported module as a whole, so it cannot score the file. Leave file= out."
        )
    display.show_metrics(metrics)


def plan(config: Config) -> None:
    if config.checkpoint is not None:
        return print(describe(_open(config, needs_data=False).built.module))
    data = experiment.build_data(config)
    built = experiment.build_experiment(config, experiment.set_up(data), with_weights=False)
    name, parts = choose_network(built.module, built.modules)
    examples = network_examples(built.module, name, experiment.example_for(built, data), None)
    mapping = experiment.mapping_from(config.qconfig)
    print(
        describe(
            prepare(built.module.get_submodule(name), mapping, examples, target=config.qconfig.target, modules=parts)
        )
    )
