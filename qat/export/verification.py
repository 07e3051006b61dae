"""Checks a written file in each runtime, and makes the report."""

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qat.engine.examples import Example
from qat.errors import ExportError
from qat.export import speed
from qat.export.agreement import Agreement
from qat.export.candidate import Candidate
from qat.export.formats import NO_KERNELS, open_in
from qat.export.report import FORMAT_VERSION, VARIANTS, Limits, Report
from qat.export.serving import Serving

#: Scores a model on the task. It is called for float, for simulated, and for int8 in each runtime.
Evaluate = Callable[[Any], Mapping[str, float]]
#: A relative error that well-trained int8 models stay under.
FAR_FROM_FLOAT = 0.3


class Verification:
    def __init__(
        self, candidate: Candidate, replica: nn.Module, limits: Limits, evaluate: Evaluate | None, folder: Path
    ) -> None:
        self.candidate, self.simulation, self.replica = candidate, candidate.simulation, replica
        self.limits, self.evaluate, self.serving = limits, evaluate, Serving(candidate, folder)
        self.baseline = folder / "baseline" / f"float{candidate.format.suffix}"
        self.baseline.parent.mkdir()
        candidate.writer.write_float(self.baseline)
        self.metrics = {
            "float": self._score(self.simulation.switched(fake_quant=False)),
            "simulated": self._score(self.simulation.switched()),
        }

    def _score(self, context: AbstractContextManager[None]) -> dict[str, float]:
        with context:
            return {name: float(value) for name, value in self.evaluate(self.replica).items()} if self.evaluate else {}

    def _check_in(self, runtime: str, example: Example) -> dict[str, Any]:
        candidate, agreement = self.candidate, Agreement(self.limits.tolerance)
        candidate.switch_to(runtime)
        # Timed first, since a runtime may specialise on the first shapes that it sees.
        files = {"float": open_in(runtime, self.baseline), "int8": candidate.runtime}
        tensors = candidate.runtime.inputs(example)
        for file in files.values():
            example(file)
        latency = speed.median_ms({name: functools.partial(file.run, tensors) for name, file in files.items()})
        ops = files.pop("int8").kernels(tensors)
        files.clear()
        candidate.compare_around(agreement, example)
        scores = self._score(self.serving.installed(agreement))
        scores, samples = scores if self.serving.samples else {}, max(self.serving.samples.values(), default=0)
        failures = self.limits.failures(agreement.summary(), {**self.metrics, "int8": scores}, samples)
        figures = {"metrics": scores, "agreement": agreement.summary(), "latency_ms": latency, "ops": ops}
        return {"passed": not failures, "failures": failures, "version": candidate.runtime.version, **figures}

    def _notes(self, runtime: str, checked: dict[str, Any]) -> list[str]:
        latency, notes = checked["latency_ms"], []
        if runtime == "torch":
            notes.append(NO_KERNELS)
        elif latency["int8"] > latency["float"]:
            notes.append(speed.why_slower(self.simulation.plan, checked["ops"], latency))
        if (0, 0) not in self.candidate.captured.free:
            notes.append("The first input's first dimension is fixed: the model's code depends on that size.")
        if self.evaluate and not self.serving.samples:
            notes.append("The evaluation never ran the model that it was given, so there is no task metric.")
        if self.serving.used_other_files:
            notes.append(
                "The evaluation calls the model in other ways than the example, so it ran exports of those calls."
            )
        if (error := checked["agreement"]["quantization_error"]) > FAR_FROM_FLOAT:
            notes.append(
                f"The int8 outputs are {error:.0%} away from those of the same weights in float. "
                "Compare the metrics, and train for longer or leave layers in float if int8 is worse."
            )
        return notes

    def report(self, example: Example) -> Report:
        """The first runtime gives the verdict. Another that fails is only marked so."""
        first, *others = self.candidate.format.chosen(self.limits.runtimes)
        main = self._check_in(first, example)
        notes, runtimes = self._notes(first, main), {first: main}
        for name in others if main["passed"] else ():
            try:
                runtimes[name] = self._check_in(name, example)
            except ExportError as error:
                runtimes[name] = {"passed": False, "failures": [str(error).rstrip(".")]}
            if failures := runtimes[name]["failures"]:
                notes.append(f"Do not run this file in {name}: {'; '.join(failures)}.")
        times = {name: each["latency_ms"]["int8"] for name, each in runtimes.items() if each["passed"]}
        metrics = {**self.metrics, "int8": main["metrics"]}
        float_size = sum(file.stat().st_size for file in self.baseline.parent.iterdir())
        return Report(
            format_version=FORMAT_VERSION,
            passed=main["passed"],
            failures=main["failures"],
            notes=notes,
            metrics=metrics if main["metrics"] else {variant: {} for variant in VARIANTS},
            agreement=main["agreement"],
            size_bytes={"float": float_size, "int8": self.candidate.path.stat().st_size},
            latency_ms=main["latency_ms"],
            ops=main["ops"],
            inputs=self.candidate.captured.shapes,
            skipped_updates=self.simulation.skipped_updates(),
            target=self.simulation.plan.target,
            runtime=f"{first} {main['version']}, {torch.get_num_threads()} threads",
            runtimes=runtimes,
            fastest_runtime=min(times, key=times.__getitem__, default=None),
        )
