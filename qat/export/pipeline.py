"""Export from end to end: write the file beside its place, check it, and only then move it there."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from qat.engine.examples import Example, as_examples
from qat.engine.prepare import unwrapped
from qat.engine.replica import cpu_replica
from qat.engine.simulation import Simulation, simulation_of
from qat.engine.untouched import keeping_random_state
from qat.errors import ExportError
from qat.export.candidate import Candidate
from qat.export.formats import format_of
from qat.export.report import Limits, Report
from qat.export.verification import Evaluate, Verification
from qat.files import replacing


class FailedCheck(ExportError):
    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message)
        self.report = report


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

    The suffix picks the format. `model` is not changed. `evaluate(model)` may return task metrics by name, and
    `limits` are those of `Limits`. If a check fails this raises, and a file that was at `path` stays as it was.
    """
    example = as_examples(example_inputs, example_kwargs)[0]
    checked_limits = Limits.named(limits)
    format_of(path).chosen(checked_limits.runtimes)
    return export_replica(cpu_replica(unwrapped(model)), "", Path(path), example, checked_limits, evaluate)


def _stand_in_for_unseen(simulation: Simulation) -> dict[int, str]:
    """Gives each range that never saw data a finite value, and returns those by index."""
    if not simulation.index.active:
        raise ExportError("The mapping quantizes nothing in this model. qat.describe(model) shows why.")
    unseen = simulation.ranges.assume_unit_range()
    return {index: quantizer.name for index, quantizer in enumerate(simulation.plan.quantizers) if unseen[index]}


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ExportError(f"{path} could not be written ({error}). Make room, or choose another place.") from error


def rehearse(replica: nn.Module, network: str, example: Example, path: Path) -> None:
    """Finds out, before any training, whether the model can be exported at all, and beside that path."""
    directory = path.parent
    module, simulation = replica.get_submodule(network), simulation_of(replica)
    _stand_in_for_unseen(simulation)
    with _writing(directory), torch.no_grad(), keeping_random_state(replica):
        directory.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=directory, prefix=".") as folder:
            Candidate(module, simulation, example.placed_like(module), Path(folder, path.name), only_batch=True)


def export_replica(
    replica: nn.Module, network: str, path: Path, example: Example, limits: Limits, evaluate: Evaluate | None
) -> Report:
    """Exports the submodule `network` of a `cpu_replica`, and evaluates the whole replica."""
    module, simulation = replica.get_submodule(network), simulation_of(replica)
    example = example.placed_like(module)
    unseen = _stand_in_for_unseen(simulation)
    with (
        _writing(path),
        torch.no_grad(),
        keeping_random_state(replica),
        TemporaryDirectory() as folder,
        replacing(path, keep_suffix=True) as scratch,
    ):
        candidate = Candidate(module, simulation, example, scratch)
        if missing := [unseen[index] for index in sorted(candidate.captured.quantizers()) if index in unseen]:
            raise ExportError(
                f"{len(missing)} quantizers never saw data: {', '.join(missing[:5])}. Train, or call "
                "qat.calibrate, on data that reaches them, with the observers on."
            )
        report = Verification(candidate, replica, limits, evaluate, Path(folder)).report(example)
        if report.failures:
            raise FailedCheck(f"The int8 model failed its check: {'; '.join(report.failures)}.", report)
    return report
