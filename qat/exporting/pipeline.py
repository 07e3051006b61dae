"""The whole export: writes the file beside its destination, checks it, and only then moves it there."""

import functools
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from torch import nn

from qat.config.limits import Limits
from qat.engine.describe import schemes_in_words
from qat.engine.simulation.simulation import Simulation, simulation_of
from qat.exporting.capture.declared_axes import declared_axes
from qat.exporting.capture.dynamic_shapes import fresh
from qat.exporting.check.evaluate_on_file import Serving
from qat.exporting.check.task import Task
from qat.exporting.check.verification import Verification
from qat.exporting.destination import Destination, writing
from qat.exporting.formats import format_of, open_in
from qat.exporting.interface import detections
from qat.exporting.interface.boundary import as_in_file
from qat.exporting.interface.signature import parameters_of
from qat.exporting.interface.view import part_of
from qat.exporting.open_file import OpenFile
from qat.exporting.report import Report
from qat.exporting.write import Candidate, Part, write_candidate
from qat.support.distributed import ALONE, Ranks
from qat.support.errors import ConfigError, ExportError
from qat.support.examples import Example
from qat.support.preserve import keeping_random_state
from qat.support.progress import stage


class FailedCheck(ExportError):
    """The exported file failed its check, and was not kept. `report` says why."""

    def __init__(self, report: Report, remedy: str = "") -> None:
        super().__init__(f"The int8 model failed its check: {'; '.join(report.failures)}. {remedy}".rstrip())
        self.report, self.remedy = report, remedy

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.report, self.remedy)


class Interface(NamedTuple):
    """What the file takes and returns, where that is not simply the network's `forward`."""

    method: str = "forward"
    #: As `torch.export` takes it.
    dynamic_shapes: Any = None
    generate: bool = False

    def require_possible(self, path: Path) -> None:
        if self.generate and (self.method != "forward" or self.dynamic_shapes is not None):
            raise ConfigError("generate=True sets the file's inputs itself. Leave out method= and dynamic_shapes=.")
        if self.generate and format_of(path).suffix != ".onnx":
            raise ConfigError(f"generate=True writes ONNX files, and not {path.suffix}. Export to .onnx.")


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
    interface: Interface = Interface()

    def called(self) -> nn.Module:
        """What the example is a call of."""
        return part_of(self.replica.get_submodule(self.network), self.interface.method)

    def analysed(self, example: Example) -> tuple[nn.Module, Example]:
        """A module and a call that run all the exported layers once. A prompt alone would not run a decoder."""
        if not self.interface.generate:
            return self.called(), example
        with torch.no_grad():
            first = self.parts(Path("model.onnx"))[0]
        return first.network, first.example

    def parts(self, path: Path) -> list[Part]:
        """What goes into each file. That of `path` itself is the last."""
        self.interface.require_possible(path)
        network, declared = self.called(), self.interface.dynamic_shapes
        example = self.example.placed_like(network)
        if self.interface.generate:
            from qat.exporting.generation.parts import generation_parts

            return generation_parts(network, example, path)
        if len(images := detections.images_apart(example)) > 1 and detections.are_detections(fresh(example)(network)):
            example = images[0]  # A file cannot take a list of any length, so it takes one image.
        axes = (
            None if declared is None else declared_axes(declared, parameters_of(network.forward), as_in_file(example))
        )
        return [Part(path.name, network, example, axes, example)]


def _stand_in_for_unseen(simulation: Simulation) -> dict[int, str]:
    """Gives each range that never saw data a finite value, and returns those by index."""
    if simulation.has_new_layers():
        simulation.require_same_layers()
    if not simulation.index.active:
        raise ExportError("The mapping quantizes nothing in this model. qat.describe(model) shows why.")
    unseen = simulation.ranges.assume_unit_range()
    return {index: quantizer.name for index, quantizer in enumerate(simulation.plan.quantizers) if unseen[index]}


def rehearse(job: Export, path: Path) -> None:
    """A trial export before training: does the model export, can the folder be written, does the runtime load it?"""
    directory, simulation = path.parent, simulation_of(job.replica)
    _stand_in_for_unseen(simulation)
    with writing(directory), torch.no_grad(), keeping_random_state(job.replica):
        directory.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=directory, prefix=".") as folder:
            for part in job.parts(path):
                _require_replaceable(path, part.name)
                trial = Path(folder, part.name)
                file = write_candidate(part.network, simulation, part.example, trial, part.axes, only_batch=True).file
                file.switch_to(file.format.chosen(job.limits.runtimes, simulation.plan.runtime)[0])


def _require_replaceable(path: Path, name: str) -> None:
    """The user has named `path`, but not the files beside it."""
    if name != path.name and (other := path.with_name(name)).exists():
        with suppress(ExportError):
            if "present.0.encoder.key" in open_in(format_of(other).reference, other).signature.outputs:
                return
        raise ExportError(f"{other} is no encoder of an earlier export, and would be overwritten. Move it away.")


def write_and_check(job: Export, name: str, destination: Destination | None) -> tuple[Report, Example]:
    """Writes the file to the destination's scratch path and checks it. All of the job's ranks call this.

    Args:
        job: What to export.
        name: The name that the file will have.
        destination: Where it goes. Only rank 0 has one.

    Returns:
        The report, whether or not the check passed, and the most realistic call of the network that was seen.
    """
    simulation = simulation_of(job.replica)
    unseen, example = _stand_in_for_unseen(simulation), job.example.placed_like(job.replica)
    with TemporaryDirectory() as temporary, torch.no_grad(), keeping_random_state(job.replica):
        folder, parts = Path(temporary), job.parts(Path(name))
        baselines = [folder / f"baseline {part.name}" / f"float{format_of(name).suffix}" for part in parts]

        def write(part: Part, baseline: Path) -> Candidate:
            assert destination is not None
            _require_replaceable(destination.path, part.name)
            with writing(destination.path), stage(f"  writing {part.name}", outermost=False):
                scratch = destination.scratch.with_name(part.name)
                candidate = write_candidate(part.network, simulation, part.example, scratch, part.axes)
                _require_seen(candidate, unseen)
                baseline.parent.mkdir()
                candidate.writer.write_float(baseline)
            return candidate

        candidates = [
            job.ranks.on_first(functools.partial(write, *each)) for each in zip(parts, baselines, strict=True)
        ]
        files = [_on_every_rank(*each, job, folder) for each in zip(candidates, parts, strict=True)]
        serving = serving_of(job, files, folder)
        task = job.task(job.replica) if job.task else None
        checked = (candidates[-1], baselines[-1], parts[-1].timed)
        report = Verification(serving, *checked, job.limits, task, job.ranks).report(name)
        for file, candidate, baseline, part in zip(files[:-1], candidates, baselines, parts, strict=False):
            # The decoder's check has judged the model. This one only holds the encoder's file to the simulation.
            limits = Limits(
                job.limits.step_tolerance, job.limits.tolerance, max_error=None, runtimes=job.limits.runtimes
            )
            file.switch_to(file.format.reference)
            alone = Serving(file, job.network, job.replica, folder)
            report.add_encoder(
                Verification(alone, candidate, baseline, part.timed, limits, None, job.ranks).report(part.name)
            )
        report["model"] = _name_of(job.replica.get_submodule(job.network))
        report["qconfig"] = schemes_in_words(simulation.plan)
        if job.interface.generate:
            notes = job.ranks.share(job.ranks.on_first(lambda: _write_configs(files[-1], destination, report)))
            report.notes.extend(notes)
    return report, serving.first_call or example


def serving_of(job: Export, files: list[OpenFile], folder: Path) -> Serving:
    if not job.interface.generate:
        return Serving(files[0], job.network, job.replica, folder, job.interface.method)
    from qat.exporting.check.generation import ServingGeneration

    return ServingGeneration(files, job.network, job.replica, folder, job.example.placed_like(job.replica))


def _name_of(network: nn.Module) -> str:
    """The name that timm or Hugging Face loaded it by, with its class. Of a folder, only the last part."""
    known = getattr(network, "pretrained_cfg", {}).get("architecture") or getattr(network, "name_or_path", "")
    return f"{Path(known).name} ({type(network).__name__})" if known else type(network).__name__


def _write_configs(decoder: OpenFile, destination: Destination | None, report: Report) -> list[str]:
    """Optimum and other clients read them beside the files. Returns notes."""
    from qat.exporting.generation.configs import write_beside

    assert destination is not None and decoder.runtime.generation is not None
    with writing(destination.path):
        kept = write_beside(decoder.runtime.generation, destination.scratch.parent, destination.path)
    report["files"] = sorted(each.name for each in destination.scratch.parent.iterdir())
    return [f"The folder has a {name} of its own, which was kept. qat.load does not read it." for name in kept]


def _require_seen(candidate: Candidate, unseen: dict[int, str]) -> None:
    if missing := [unseen[index] for index in sorted(candidate.captured.quantizers()) if index in unseen]:
        raise ExportError(
            f"{len(missing)} quantizers never saw data: {', '.join(missing[:5])}. Train, with an "
            "optimizer's step, or call qat.calibrate, on data that reaches them, with the observers on."
        )


def _on_every_rank(candidate: Candidate | None, part: Part, job: Export, folder: Path) -> OpenFile:
    """Opens the file on every rank. Rank 0 sends its bytes, so the ranks need no shared file system."""
    written = candidate.file.path.parent.iterdir() if candidate and job.ranks.count > 1 else ()
    contents = job.ranks.share({each.name: each.read_bytes() for each in written if each.name.startswith(part.name)})

    def open_file() -> OpenFile:
        if candidate is not None:
            return candidate.file
        for name, content in contents.items():
            with writing(folder / name):
                (folder / name).write_bytes(content)
        return OpenFile(part.network, simulation_of(job.replica), folder / part.name)

    return job.ranks.on_each(open_file)
