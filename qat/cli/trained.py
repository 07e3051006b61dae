"""`qat convert`, `qat evaluate` and `qat plan`. They run on the CPU."""

import itertools
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

from qat.analysis.comparison import Comparison
from qat.analysis.explained import export_explained
from qat.analysis.page import write_page
from qat.cli import display, experiment
from qat.cli.opening import Opened, open_checkpoint
from qat.cli.schema import Config
from qat.engine.describe import describe
from qat.engine.simulation import simulation_of
from qat.errors import DataError, ExportError
from qat.export.formats import format_of, load
from qat.export.report import Limits, Report


def _export(config: Config, opened: Opened, path: Path) -> tuple[Report, Comparison]:
    limits, module = Limits(**experiment.export_limits(config, opened.built)), opened.built.module
    report, comparison, failure = export_explained(
        module, opened.network, path, opened.example, limits, opened.evaluator()
    )
    if failure:
        display.show_report(report)
        raise failure
    return report, comparison


def convert(config: Config) -> None:
    path = Path(config.output or f"model.{config.export.format}").resolve()
    format_of(path).chosen(config.export.runtimes)
    opened = open_checkpoint(config, needs_data=False)
    report, comparison = _export(config, opened, path)
    report.update(getattr(opened.data, "report_entries", {}), checkpoint=Path(config.checkpoint or "").name)
    stem = "report" if path.name == "model.onnx" else f"{path.stem}.report"
    report.save(path.with_name(f"{stem}.json"))
    write_page(path.with_name(f"{stem}.html"), report, comparison)
    display.show_report(report, path)


def evaluate(config: Config) -> None:
    """Scores `file` if that is given, and otherwise an export that it does not keep."""
    opened = open_checkpoint(config, needs_data=True)
    module, score = opened.built.module, opened.evaluator()
    if score is None:
        raise DataError("There is no validation data to evaluate on. Add data=NAME.")
    if config.file is None:
        with TemporaryDirectory() as folder:
            return display.show_report(_export(config, opened, Path(folder, f"model.{config.export.format}"))[0])
    exported, calls = load(config.file, *(config.export.runtimes or ())[:1]), itertools.count()

    def serve(*args: Any, **kwargs: Any) -> Any:
        next(calls)
        return exported(*args, **kwargs)

    with simulation_of(module).switched(fake_quant=False):
        metrics = {"float": score(module)}
    metrics["simulated"] = score(module)
    with mock.patch.object(module.get_submodule(opened.network), "forward", serve):
        metrics["int8"] = score(module)
    if next(calls) == 0:
        raise ExportError(
            "Validation never calls the exported module as a whole, so it cannot score the file. Leave file= out."
        )
    display.show_metrics(metrics)


def plan(config: Config) -> None:
    print(describe(open_checkpoint(config, needs_data=False, calibrates=False).built.module))
