"""Checks a written file in each runtime, and makes the report."""

import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from qat.config.limits import Limits
from qat.config.runtimes import RUNTIMES
from qat.exporting.agreement import Agreement
from qat.exporting.check import latency
from qat.exporting.check.evaluate_on_file import Serving
from qat.exporting.check.task import Task, score
from qat.exporting.formats import NO_KERNELS, open_in
from qat.exporting.report import FORMAT_VERSION, VARIANTS, Report
from qat.exporting.write import Candidate
from qat.support.distributed import Ranks
from qat.support.errors import ExportError, RankError
from qat.support.examples import Example

#: A relative error that well-trained int8 models stay under.
FAR_FROM_FLOAT = 0.3
#: The simulation runs beside the runtime for this many samples of the evaluation, over all ranks.
COMPARED_SAMPLES = 256


@dataclass
class Verification:
    """All ranks score the file, each on its share of the data. Rank 0 alone times it and writes the report."""

    serving: Serving
    #: Only rank 0 has these two. The baseline is the same graph in float.
    candidate: Candidate | None
    baseline: Path
    example: Example
    limits: Limits
    task: Task | None
    ranks: Ranks

    def _measure(self, agreement: Agreement) -> dict[str, Any]:
        """Timing comes first, since a runtime may specialise on the first shapes that it sees."""
        assert self.candidate is not None
        file = self.candidate.file
        files = {"float": open_in(file.runtime_name, self.baseline), "int8": file.runtime}
        tensors = file.runtime.inputs(self.example)
        for each in files.values():
            self.example(each)
        times = latency.median_ms({name: functools.partial(each.run, tensors) for name, each in files.items()})
        files.clear()
        ops = file.runtime.kernels(tensors)
        self.candidate.compare_around(agreement, self.example)
        return {"version": file.runtime.version, "latency_ms": times, "ops": ops}

    def _score(self, agreement: Agreement) -> tuple[dict[str, float], int]:
        """The task metrics with the file in the network's place, and the number of samples that it ran on."""
        if self.task is None:
            return {}, 0
        serving = self.serving
        with serving.installed(self.task.model, agreement, max(COMPARED_SAMPLES // self.ranks.count, 1)):
            scores = score(self.task.evaluate, self.task.model)
        outcomes = self.ranks.gather((max(serving.samples.values(), default=0), serving.failure))
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        samples = sum(count for count, _ in outcomes)
        return scores if samples else {}, samples

    def _check_in(self, runtime: str) -> dict[str, Any]:
        agreement = Agreement(self.limits.tolerance)
        self.ranks.on_each(lambda: self.serving.shipped.switch_to(runtime))
        figures = self.ranks.share(self.ranks.on_first(lambda: self._measure(agreement)))
        scores, samples = self._score(agreement)
        summary = Agreement.merged(self.ranks.gather(agreement)).summary()
        failures = self.limits.failures(summary, {**(self.task.scores if self.task else {}), "int8": scores}, samples)
        if self.task and self.task.validation and "metrics" in self.task.validation:
            failures += self.limits.failures_on_all_samples(self.task.validation)
        return {"passed": not failures, "failures": failures, "metrics": scores, "agreement": summary, **figures}

    def _notes(self, candidate: Candidate, runtime: str, checked: dict[str, Any]) -> list[str]:
        times, notes = checked["latency_ms"], []
        if RUNTIMES[runtime].kernels is None:
            notes.append(NO_KERNELS if runtime == "torch" else f"{runtime} has no int8 kernels.")
        elif times["int8"] > times["float"]:
            notes.append(latency.why_slower(candidate.file.simulation.plan, checked["ops"], times))
        if (0, 0) not in candidate.captured.free:
            notes.append("The first input's first dimension is fixed: the model's code depends on that size.")
        if self.task and not self.serving.samples:
            notes.append("The evaluation never ran the model that it was given, so there is no task metric.")
        if self.task and (validation := self.task.validation) and "metrics" in validation:
            notes.append(
                f"The metrics are on {validation['checked_samples']:,} of the {validation['samples']:,} validation "
                "samples, to bound the CPU's work (max_samples). The report has float and simulated on all of them."
            )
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

    def report(self, name: str) -> Report:
        """Checks the file, whose name is `name`. The first runtime gives the verdict; a later failure is only noted."""
        first, *others = self.ranks.share(self.serving.shipped.format.chosen(self.limits.runtimes))
        runtimes = {first: self._check_in(first)}
        for runtime in others if runtimes[first]["passed"] else ():
            try:
                runtimes[runtime] = self._check_in(runtime)
            except (ExportError, RankError) as error:
                runtimes[runtime] = {"passed": False, "failures": [str(error).rstrip(".")]}
        return Report(self.ranks.share(self.ranks.on_first(lambda: self._entries(name, runtimes))))

    def _entries(self, name: str, runtimes: dict[str, dict[str, Any]]) -> dict[str, Any]:
        assert self.candidate is not None
        file = self.candidate.file
        (first, main), *others = runtimes.items()
        notes = self._notes(self.candidate, first, main)
        for runtime, checked in others:
            if checked["failures"]:
                notes.append(f"Do not run this file in {runtime}: {'; '.join(checked['failures'])}.")
        times = {runtime: each["latency_ms"]["int8"] for runtime, each in runtimes.items() if each["passed"]}
        metrics: Any = {variant: {} for variant in VARIANTS}
        if self.task and main["metrics"]:
            metrics = {**self.task.scores, "int8": main["metrics"]}
        float_size = sum(each.stat().st_size for each in self.baseline.parent.iterdir())
        with file.path.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256").hexdigest()
        return {
            "format_version": FORMAT_VERSION,
            "file": name,
            "sha256": digest,
            "passed": main["passed"],
            "failures": main["failures"],
            "notes": notes,
            "metrics": metrics,
            "validation": self.task and self.task.validation,
            "agreement": main["agreement"],
            "size_bytes": {"float": float_size, "int8": file.path.stat().st_size},
            "latency_ms": main["latency_ms"],
            "ops": main["ops"],
            "inputs": self.candidate.captured.shapes,
            "skipped_updates": file.simulation.skipped_updates(),
            "target": file.simulation.plan.target,
            "runtime": f"{first} {main['version']}, {torch.get_num_threads()} threads",
            "runtimes": runtimes,
            "fastest_runtime": min(times, key=times.__getitem__, default=None),
        }
