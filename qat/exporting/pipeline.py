"""The whole export: writes the file beside its destination, checks it, and only then moves it there."""

import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from torch import nn

from qat.config.limits import Limits
from qat.engine.copies import cpu_replica
from qat.engine.prepare import unwrapped
from qat.engine.simulation.simulation import Simulation, simulation_of
from qat.exporting.check.evaluate_on_file import Serving
from qat.exporting.check.task import Evaluate, Task, float_and_simulated, of_original
from qat.exporting.check.verification import Verification
from qat.exporting.destination import Destination, writing
from qat.exporting.formats import format_of
from qat.exporting.open_file import OpenFile
from qat.exporting.report import Report
from qat.exporting.write import Candidate, write_candidate
from qat.support.distributed import ALONE, Ranks
from qat.support.errors import ExportError
from qat.support.examples import Example, as_examples
from qat.support.preserve import keeping_random_state


class FailedCheck(ExportError):
    """The exported file failed its check, and was not kept. `report` says why."""

    def __init__(self, report: Report, remedy: str = "") -> None:
        super().__init__(f"The int8 model failed its check: {'; '.join(report.failures)}. {remedy}".rstrip())
        self.report, self.remedy = report, remedy

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.report, self.remedy)


class Export(NamedTuple):
    """One export job: the model, its example, and the limits that the file must meet."""

    #: A `cpu_replica` of the whole model, which is what the task metric evaluates.
    replica: nn.Module
    #: The name of its submodule that goes into the file.
    network: str
    example: Example
    limits: Limits
    #: Sets up the task metric for the replica, once the file is written.
    task: Callable[[nn.Module], Task] | None = None
    ranks: Ranks = ALONE


def export(
    model: nn.Module,
    path: str | os.PathLike[str],
    example_inputs: Any = None,
    *,
    example_kwargs: Any = None,
    evaluate: Evaluate | None = None,
    **limits: Any,
) -> Report:
    """Writes the int8 form of a prepared model, checks it in its runtimes, and returns the report.

    Args:
        model: A prepared model that has been calibrated or trained. It is not changed.
        path: The file to write. Its suffix, `.onnx`, `.pt2`, `.tflite` or `.pte`, picks the format.
        example_inputs: An example call of the model: a tensor, a tuple of arguments or a dict of keywords.
        example_kwargs: More keyword arguments for that call.
        evaluate: A function that takes a model and returns its task metrics by name. It is called for the original
            and the final weights in float, for the simulation, and for the file in each runtime.
        **limits: What the check requires. `step_tolerance` and `tolerance` hold the file to the simulation.
            `monitor` and `higher_is_better` pick a metric, whose relative loss `metric_tolerance` bounds against the
            simulation and `max_drop` against the model before quantization. With no metric, `max_error` bounds the
            outputs' distance from float. `runtimes` names the runtimes to check in.

    Returns:
        The `Report` of the check.

    Raises:
        QatError: If the model cannot be exported, or the check fails. A file that was at `path` stays as it was.

    Example:
        >>> report = qat.export(model, "model.onnx", example_inputs=(x,))
        >>> report.passed
        True
    """
    example = as_examples(example_inputs, example_kwargs)[0].for_fp32_copy_of(model)
    checked_limits = Limits.named(limits)
    format_of(path).chosen(checked_limits.runtimes)
    if evaluate is None:
        checked_limits.require_no_metric("there is none. Pass evaluate=, or bound the outputs with max_error=")

    def task(replica: nn.Module) -> Task:
        assert evaluate is not None
        return Task(replica, evaluate, {**of_original(evaluate, replica), **float_and_simulated(evaluate, replica)})

    job = Export(cpu_replica(unwrapped(model)), "", example, checked_limits, task if evaluate else None)
    with closing(Destination(Path(path))) as destination:
        report, _ = write_and_check(job, Path(path).name, destination)
        if report.failures:
            raise FailedCheck(report)
        destination.publish()
    return report


def _stand_in_for_unseen(simulation: Simulation) -> dict[int, str]:
    """Gives each range that never saw data a finite value, and returns those by index."""
    if simulation.has_new_layers():
        simulation.require_same_layers()
    if not simulation.index.active:
        raise ExportError("The mapping quantizes nothing in this model. qat.describe(model) shows why.")
    unseen = simulation.ranges.assume_unit_range()
    return {index: quantizer.name for index, quantizer in enumerate(simulation.plan.quantizers) if unseen[index]}


def rehearse(replica: nn.Module, network: str, example: Example, path: Path, limits: Limits) -> None:
    """A trial export before training: does the model export, can the folder be written, does the runtime load it?"""
    directory = path.parent
    module, simulation = replica.get_submodule(network), simulation_of(replica)
    _stand_in_for_unseen(simulation)
    with writing(directory), torch.no_grad(), keeping_random_state(replica):
        directory.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=directory, prefix=".") as folder:
            trial = Path(folder, path.name)
            file = write_candidate(module, simulation, example.placed_like(module), trial, only_batch=True).file
            file.switch_to(file.format.chosen(limits.runtimes, simulation.plan.runtime)[0])


def write_and_check(job: Export, name: str, destination: Destination | None) -> tuple[Report, Example]:
    """Writes the file to the destination's scratch path and checks it. All of the job's ranks call this.

    Args:
        job: What to export.
        name: The name that the file will have.
        destination: Where it goes. Only rank 0 has one.

    Returns:
        The report, whether or not the check passed, and the most realistic call of the network that was seen.
    """
    module, simulation = job.replica.get_submodule(job.network), simulation_of(job.replica)
    example = job.example.placed_like(module)
    unseen = _stand_in_for_unseen(simulation)
    with TemporaryDirectory() as folder, torch.no_grad(), keeping_random_state(job.replica):
        baseline = Path(folder, "baseline", f"float{format_of(name).suffix}")

        def write() -> Candidate:
            assert destination is not None
            with writing(destination.path):
                candidate = write_candidate(module, simulation, example, destination.scratch)
                _require_seen(candidate, unseen)
                baseline.parent.mkdir()
                candidate.writer.write_float(baseline)
            return candidate

        candidate = job.ranks.on_first(write)
        file = _on_every_rank(candidate, job, Path(folder, name))
        serving = Serving(file, job.network, job.replica, Path(folder))
        task = job.task(job.replica) if job.task else None
        report = Verification(serving, candidate, baseline, example, job.limits, task, job.ranks).report(name)
    return report, serving.first_call or example


def _require_seen(candidate: Candidate, unseen: dict[int, str]) -> None:
    if missing := [unseen[index] for index in sorted(candidate.captured.quantizers()) if index in unseen]:
        raise ExportError(
            f"{len(missing)} quantizers never saw data: {', '.join(missing[:5])}. Train, or call "
            "qat.calibrate, on data that reaches them, with the observers on."
        )


def _on_every_rank(candidate: Candidate | None, job: Export, copy: Path) -> OpenFile:
    """Opens the file on every rank. Rank 0 sends its bytes, so the ranks need no shared file system."""
    sends = candidate is not None and job.ranks.count > 1
    content = job.ranks.share(candidate.file.path.read_bytes() if candidate and sends else None)

    def open_file() -> OpenFile:
        if candidate is not None:
            return candidate.file
        with writing(copy):
            copy.write_bytes(content)
        return OpenFile(job.replica.get_submodule(job.network), simulation_of(job.replica), copy)

    return job.ranks.on_each(open_file)
