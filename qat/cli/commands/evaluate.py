"""`qat evaluate`: scores a checkpoint in float, simulated and int8."""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from qat.cli import display
from qat.cli.build import experiment
from qat.cli.commands.opening import Opened, open_checkpoint
from qat.cli.config.job import Job
from qat.cli.config.schema import Config
from qat.config.limits import Limits
from qat.engine.simulation.simulation import simulation_of
from qat.exporting.agreement import Agreement
from qat.exporting.check.real_samples import fewer
from qat.exporting.check.task import score
from qat.exporting.formats import format_of, open_in
from qat.exporting.interface.loaded_model import weights_digest
from qat.exporting.open_file import OpenFile
from qat.exporting.pipeline import Export, Interface, serving_of
from qat.exporting.report import Report
from qat.exporting.steps import Steps
from qat.support.errors import DataError, ExportError


def evaluate(job: Job, config: Config) -> Report | None:
    """Scores `file` if that is given, and otherwise an export that it does not keep."""
    with open_checkpoint(job, config, needs_data=True) as opened:
        if opened.validation() is None:
            raise DataError("There is no validation data to evaluate on. Add data=NAME.")
        if config.file is None:
            return display.show_verdict(opened.scratch_report())
        with torch.no_grad():
            display.show_metrics(_scores_of_file(opened, Path(config.file)))
        return None


def _scores_of_file(opened: Opened, path: Path) -> dict[str, dict[str, float]]:
    config, module, validation = opened.config, opened.built.module, opened.validation()
    assert validation is not None
    if not path.is_file():
        raise ExportError(f"There is no file at {path}.")
    generates = open_in(format_of(path).reference, path).generation is not None
    export = Export(module, opened.network, opened.example, Limits(), interface=Interface(generate=generates))
    files = [OpenFile(part.network, simulation_of(module), path.with_name(part.name)) for part in export.parts(path)]
    file = files[-1]
    another = f"{path} is not an export of {config.checkpoint}"
    if file.runtime.weights not in (None, weights_digest(file.network)):
        raise ExportError(f"{another}: it was made from other weights. Give the checkpoint that its report names.")
    file.switch_to(file.format.chosen((config.export.runtimes or [])[:1], file.simulation.plan.runtime)[0])

    task = validation.task(experiment.max_samples(opened.job, config), opened.original)(module)
    agreement = Agreement(config.export.tolerance)
    with TemporaryDirectory() as folder:
        serving = serving_of(export, files, Path(folder))
        with serving.installed(module, agreement, task.compared_samples):
            scores = score(task.evaluate, module)
        serving.compare_whole(agreement)
    if serving.failure is not None:
        raise ExportError(f"{another}. {serving.failure}")
    if serving.used_other_files or not serving.samples:
        raise ExportError(
            f"Validation does not call the model as {path} was exported, so it cannot score the file. Leave file= out."
        )
    if not (summary := agreement.summary())["passed"]:
        raise ExportError(f"{another}: its outputs are {summary['relative_error']:.0%} away from that model's.")
    if file.runtime.steps and not file.format.fixes_sizes and serving.first_call is not None:
        file.compare_steps(steps := Steps(config.export.step_tolerance), fewer(file, serving.first_call, 4))
        if failing := list(steps.failing):
            raise ExportError(f"{another}: its values differ from that model's at {failing[0]}. Export it again.")
    return {**task.scores, "int8": scores}
