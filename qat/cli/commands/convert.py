"""`qat convert`, `qat evaluate` and `qat plan`. They run on the CPU."""

from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from qat.analysis.export_with_reports import Reporting, export_explained, require_room
from qat.cli import display
from qat.cli.build import experiment
from qat.cli.commands.opening import Opened, open_checkpoint
from qat.cli.config.job import Job
from qat.cli.config.schema import Config
from qat.engine.describe import describe
from qat.engine.simulation.simulation import simulation_of
from qat.exporting.check.agreement import Agreement
from qat.exporting.check.evaluate_on_file import Serving
from qat.exporting.check.open_file import OpenFile
from qat.exporting.check.task import score
from qat.exporting.check.verification import COMPARED_SAMPLES
from qat.exporting.destination import Destination
from qat.exporting.formats import format_of, load
from qat.exporting.interface.loaded_model import weights_digest
from qat.exporting.pipeline import FailedCheck, write_and_check
from qat.exporting.report import Report
from qat.support.errors import DataError, ExportError


def _show(report: Report, path: Path | None = None) -> None:
    display.show_report(report, None if report.failures else path)
    if report.failures:
        raise FailedCheck(report)


def _require_replaceable(path: Path) -> None:
    """For a path that the user did not name."""
    try:
        if path.exists():
            load(path, format_of(path).reference)
    except ExportError:
        raise ExportError(f"{path} is no export of ours, and would be overwritten. Add output=FILE.") from None


def convert(job: Job, config: Config) -> None:
    path = Path(config.output or f"model.{config.export.format}").resolve()
    format_of(path).chosen(config.export.runtimes)
    if config.output is None:
        _require_replaceable(path)
    require_room(path, own_folder=False)
    with open_checkpoint(job, config, needs_data=False) as opened:
        note = (opened.entries["calibration"] or {}).get("note")
        report, _ = export_explained(opened.export(), path, Reporting(opened.entries, [note] if note else []))
    _show(report, path)


def scratch_report(opened: Opened) -> Report:
    """The report of an export that is not kept."""
    with TemporaryDirectory() as folder:
        path = Path(folder, f"model.{opened.config.export.format}")
        with closing(Destination(path)) as destination:
            return write_and_check(opened.export(), path.name, destination)[0]


def evaluate(job: Job, config: Config) -> None:
    """Scores `file` if that is given, and otherwise an export that it does not keep."""
    with open_checkpoint(job, config, needs_data=True) as opened:
        if opened.validation() is None:
            raise DataError("There is no validation data to evaluate on. Add data=NAME.")
        if config.file is None:
            _show(scratch_report(opened))
        else:
            with torch.no_grad():
                display.show_metrics(_scores_of_file(opened, Path(config.file)))


def _scores_of_file(opened: Opened, path: Path) -> dict[str, dict[str, float]]:
    config, module, validation = opened.config, opened.built.module, opened.validation()
    assert validation is not None
    if not path.is_file():
        raise ExportError(f"There is no file at {path}.")
    file = OpenFile(module.get_submodule(opened.network), simulation_of(module), path)
    another = f"{path} is not an export of {config.checkpoint}"
    if file.runtime.weights not in (None, weights_digest(file.network)):
        raise ExportError(f"{another}: it was made from other weights. Give the checkpoint that its report names.")
    file.switch_to(file.format.chosen((config.export.runtimes or [])[:1])[0])

    task, agreement = (
        validation.task(experiment.max_samples(opened.job, config))(module),
        Agreement(config.export.tolerance),
    )
    with TemporaryDirectory() as folder:
        serving = Serving(file, opened.network, module, Path(folder))
        with serving.installed(module, agreement, COMPARED_SAMPLES):
            scores = score(task.evaluate, module)
    if serving.failure is not None:
        raise ExportError(f"{another}. {serving.failure}")
    if serving.used_other_files or not serving.samples:
        raise ExportError(
            f"Validation does not call the model as {path} was exported, so it cannot score the file. Leave file= out."
        )
    if not (summary := agreement.summary())["passed"]:
        raise ExportError(f"{another}: its outputs are {summary['relative_error']:.0%} away from that model's.")
    return {**task.scores, "int8": scores}


def plan(job: Job, config: Config) -> None:
    with open_checkpoint(job, config, needs_data=False, calibrates=False) as opened:
        print(describe(opened.built.module))
