"""Export from end to end: write the file beside its place, check it, and only then move it there."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnxruntime
import torch
from torch import nn

from qat.engine.examples import Example, as_examples
from qat.engine.prepare import unwrapped
from qat.engine.simulation import Simulation, simulation_of
from qat.engine.untouched import keeping_random_state
from qat.errors import ConfigError, ExportError
from qat.export import kernels
from qat.export.agreement import Agreement
from qat.export.candidate import Candidate
from qat.export.replica import cpu_replica
from qat.export.report import FORMAT_VERSION, VARIANTS, Limits, Report
from qat.export.runtime import ExportedModel
from qat.export.serving import Serving
from qat.files import replacing

#: Scores a model on the task. It is called for float, simulated and int8 in turn.
Evaluate = Callable[[Any], Mapping[str, float]]


#: A relative error that well-trained int8 models stay under.
FAR_FROM_FLOAT = 0.3


class FailedCheck(ExportError):
    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message)
        self.report = report


def onnx_path(path: str | os.PathLike[str]) -> Path:
    if Path(path).suffix.lower() != ".onnx":
        raise ConfigError(f"{path} does not end in .onnx. The suffix picks the format, and that is the one there is.")
    return Path(path)


def export(
    model: nn.Module,
    path: str | os.PathLike[str],
    example_inputs: Any = None,
    *,
    example_kwargs: Any = None,
    evaluate: Evaluate | None = None,
    **limits: Any,
) -> Report:
    """Writes the int8 form of a prepared model, checks it in ONNX Runtime, and returns the report.

    `model` is not changed. `evaluate(model)` may return task metrics by name, and `limits` are those of
    `Limits`. If a check fails this raises, and a file that was at `path` stays as it was.
    """
    example = as_examples(example_inputs, example_kwargs)[0]
    path, checked_limits = onnx_path(path), Limits.named(limits)
    return export_replica(cpu_replica(unwrapped(model)), "", path, example, checked_limits, evaluate)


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


def rehearse(replica: nn.Module, network: str, example: Example, directory: Path) -> None:
    """Finds out, before any training, whether the model can be exported at all, and into that directory."""
    module, simulation = replica.get_submodule(network), simulation_of(replica)
    _stand_in_for_unseen(simulation)
    with _writing(directory), torch.no_grad(), keeping_random_state(replica):
        directory.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=directory, prefix=".") as folder:
            Candidate(module, simulation, example.placed_like(module), Path(folder, "model.onnx"), only_batch=True)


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
        replacing(path) as scratch,
    ):
        candidate = Candidate(module, simulation, example, scratch)
        if missing := [unseen[index] for index in sorted(candidate.quantizers()) if index in unseen]:
            raise ExportError(
                f"{len(missing)} quantizers never saw data: {', '.join(missing[:5])}. Train, or call "
                "qat.calibrate, on data that reaches them, with the observers on."
            )
        report = _check(candidate, replica, example, limits, evaluate, Path(folder))
        if report.failures:
            raise FailedCheck(f"The int8 model failed its check: {'; '.join(report.failures)}.", report)
    return report


def _check(
    candidate: Candidate, replica: nn.Module, example: Example, limits: Limits, evaluate: Evaluate | None, folder: Path
) -> Report:
    simulation, agreement = candidate.simulation, Agreement(limits.tolerance)
    candidate.compare_around(agreement, example)
    serving = Serving(candidate, agreement, folder)
    metrics: dict[str, dict[str, float]] = {variant: {} for variant in VARIANTS}
    contexts = (simulation.switched(fake_quant=False), simulation.switched(), serving.installed())
    for variant, context in zip(VARIANTS, contexts, strict=True) if evaluate else ():
        with context:
            metrics[variant] = {name: float(value) for name, value in evaluate(replica).items()}  # type: ignore[misc]

    baseline = folder / "baseline"
    baseline.mkdir()
    runtimes = {"float": ExportedModel(candidate.write_float(baseline)), "int8": candidate.runtime}
    latency = kernels.median_ms(
        {name: functools.partial(run.run, run.arrays(example)) for name, run in runtimes.items()}
    )
    ops = kernels.count_kernels(candidate.path)
    notes = [kernels.why_slower(simulation.plan, ops, latency)] if latency["int8"] > latency["float"] else []
    if (0, 0) not in candidate.captured.free:
        notes.append("The first input's first dimension is fixed: the model's code depends on that size.")
    if evaluate and not serving.samples:
        metrics = {variant: {} for variant in VARIANTS}
        notes.append("The evaluation never ran the model that it was given, so there is no task metric.")
    if serving.used_other_files:
        notes.append("The evaluation calls the model in other ways than the example, so it ran exports of those calls.")
    summary = agreement.summary()
    if summary["quantization_error"] > FAR_FROM_FLOAT:
        notes.append(
            f"The int8 outputs are {summary['quantization_error']:.0%} away from those of the same weights in float. "
            "Compare the metrics, and train for longer or leave layers in float if int8 is worse."
        )
    failures = limits.failures(summary, metrics, max(serving.samples.values(), default=0))
    return Report(
        format_version=FORMAT_VERSION,
        passed=not failures,
        failures=failures,
        notes=notes,
        metrics=metrics,
        agreement=summary,
        size_bytes={"float": sum(f.stat().st_size for f in baseline.iterdir()), "int8": candidate.path.stat().st_size},
        latency_ms=latency,
        ops=ops,
        inputs={entry.name: entry.shape for entry in candidate.runtime.session.get_inputs()},
        skipped_updates=simulation.skipped_updates(),
        target=simulation.plan.target,
        runtime=f"onnxruntime {onnxruntime.__version__}, {torch.get_num_threads()} threads",
    )
