"""Checks a written file in each runtime, and makes the report."""

import functools
import hashlib
import itertools
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from qat.config.limits import Limits
from qat.config.runtimes import RUNTIMES
from qat.exporting.agreement import Agreement
from qat.exporting.capture import dynamic_shapes
from qat.exporting.check import latency, quality, real_samples
from qat.exporting.check.evaluate_on_file import Serving
from qat.exporting.check.task import Task, score, with_original
from qat.exporting.formats import NO_KERNELS, open_in
from qat.exporting.interface.boundary import as_in_file
from qat.exporting.interface.loaded_model import UNDELEGATED
from qat.exporting.report import FORMAT_VERSION, VARIANTS, Report
from qat.exporting.steps import Steps
from qat.exporting.write import Candidate
from qat.support.distributed import Ranks
from qat.support.errors import ExportError, RankError
from qat.support.examples import Example, batch_size
from qat.support.progress import stage
from qat.support.pytree import map_tensors

#: Taps keep every activation, so few samples go through them.
_TAPPED_SAMPLES = 4
#: With fewer output values than this, a comparison end to end is mostly chance.
_ENOUGH_VALUES = 256
_JITTERED_COPIES = 8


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

    def _measure(self) -> dict[str, Any]:
        """Timing comes first, since a runtime may specialise on the first shapes that it sees."""
        assert self.candidate is not None
        file = self.candidate.file
        files = {"float": open_in(file.runtime_name, self.baseline), "int8": file.runtime}
        tensors = file.runtime.inputs(self.example)
        for each in files.values():
            each.outputs(tensors)
        times = latency.median_ms({name: functools.partial(each.run, tensors) for name, each in files.items()})
        files.clear()
        return {"version": file.runtime.version, "latency_ms": times, "ops": file.runtime.kernels(tensors)}

    @functools.cached_property
    def _real_call(self) -> Example | None:
        """A real call that the file takes, with few samples."""
        file, count = self.serving.shipped, min(batch_size(as_in_file(self.example)), _TAPPED_SAMPLES)
        calls = filter(None, (self.serving.first_call, *real_samples.kept(file)))
        return next((real_samples.fewer(file, call, count) for call in calls if file.takes(call)), None)

    @functools.cached_property
    def _expected(self) -> list[tuple[Example, Any, Any]]:
        """The calls to compare end to end in every runtime, each with its simulated and its float result."""
        file = self.serving.shipped
        calls = filter(None, (as_in_file(self.example), None if self.serving.samples else self._real_call))
        return [(call, file.simulated(call), file.unquantized(call)) for call in calls]

    def _compare(self, agreement: Agreement) -> Steps:
        """Compares the file with the simulation, step by step and end to end."""
        file, steps = self.serving.shipped, Steps(self.limits.step_tolerance)
        example = as_in_file(self.example)
        lively = dynamic_shapes.enlivened(real_samples.fewer(file, example, _TAPPED_SAMPLES))
        # One call is enough: the probes have tried the example, and a runtime may compile anew for each shape.
        file.compare_steps(steps, self._real_call or lively)
        file.tapped = None
        if file.runtime_name == file.format.reference and self.candidate is not None:
            for name, share in self.candidate.steps_on_example.items():
                steps.add(name, share)
        for build, (call, *expected) in itertools.product(file.runtime.builds(), self._expected):
            agreement.add(as_in_file(dynamic_shapes.fresh(call)(build)), *expected)
        generator = torch.Generator().manual_seed(0)

        def jitter(x: torch.Tensor) -> torch.Tensor:
            return x * (1 - 0.1 * torch.rand(x.shape, generator=generator)) if x.is_floating_point() else x

        for _ in range(_JITTERED_COPIES):
            if agreement.values < _ENOUGH_VALUES and not agreement.summary()["passed"] and not steps.failing:
                file.compare(agreement, map_tensors(jitter, dynamic_shapes.fresh(example)))
        return steps

    def _score(self, agreement: Agreement) -> tuple[dict[str, float], int]:
        """The task metrics with the file in the network's place, and the number of samples that it ran on."""
        if self.task is None:
            return {}, 0
        serving = self.serving
        with serving.installed(self.task.model, agreement, max(self.task.compared_samples // self.ranks.count, 1)):
            scores = score(self.task.evaluate, self.task.model)
        outcomes = self.ranks.gather((max(serving.samples.values(), default=0), serving.failure))
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        samples = sum(count for count, _ in outcomes)
        return scores if samples else {}, samples

    @functools.cached_property
    def _scores(self) -> dict[str, dict[str, float]]:
        return with_original(self.task.scores, self.serving.replica) if self.task else {}

    def _judged(self, scores: dict[str, float]) -> dict[str, bool | None]:
        if self.task is None or not scores:
            self.limits.require_no_metric("the evaluation gave none. Make it run the model and return or log one")
            return {}
        return self.limits.judged(scores, self.task.directions)

    def _metric_failures(self, scores: dict[str, float], samples: int) -> list[str]:
        judged, validation = self._judged(scores), (self.task and self.task.validation) or {}
        simulation = self.serving.shipped.simulation
        trained = simulation.original.has_moved(simulation.root)
        failures = self.limits.on_metrics({**self._scores, "int8": scores}, judged, samples, trained)
        if "metrics" in validation and not failures:
            on_all = self.limits.on_metrics(validation["metrics"], judged, validation["samples"], trained)
            failures += [f"on all the validation samples, {failure}" for failure in on_all]
        return failures

    def _check_in(self, runtime: str) -> dict[str, Any]:
        agreement = Agreement(self.limits.tolerance)
        self.ranks.on_each(lambda: self.serving.shipped.switch_to(runtime))
        figures = self.ranks.share(self.ranks.on_first(self._measure))
        scores, samples = self._score(agreement)
        steps = self.ranks.share(self.ranks.on_first(lambda: self._compare(agreement)))
        figures |= self.ranks.share(self.ranks.on_first(lambda: self.serving.compare_whole(agreement)))
        agreement = Agreement.merged(self.ranks.gather(agreement))
        faults = [*steps.failures(), *agreement.failures()]
        if not self.serving.shipped.runtime.steps:
            faults.insert(
                0, "no quantized op leads to its outputs (see qat.describe, and check what the model returns)"
            )
        failures = faults + self._metric_failures(scores, samples)
        compared = {"steps": steps.summary(), "agreement": agreement.summary()}
        return {"passed": not failures, "failures": failures, "metrics": scores, **compared, **figures}

    def _notes(self, candidate: Candidate, runtime: str, checked: dict[str, Any]) -> list[str]:
        times, notes = checked["latency_ms"], []
        if RUNTIMES[runtime].kernels is None:
            notes.append(NO_KERNELS if runtime == "torch" else f"{runtime} has no int8 kernels.")
        elif times["int8"] > times["float"]:
            notes.append(latency.why_slower(candidate.file.simulation.plan, checked["ops"], times))
        if left := checked["ops"].get(UNDELEGATED):
            listed = ", ".join(f"{count} {op}" for op, count in left.items())
            notes.append(f"XNNPACK does not take these ops, so they run on {runtime}'s slower kernels: {listed}.")
        has_batch = not (candidate.file.format.fixes_sizes or candidate.file.runtime.image_by_image)
        if has_batch and (0, 0) not in candidate.captured.free:
            reasons = next(iter(candidate.fixed_axes().values()))
            notes += [f"The first input's first dimension is fixed: {reason}." for reason in list(reasons.values())[:1]]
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
        return notes + (self.task.notes if self.task else [])

    def report(self, name: str) -> Report:
        """Checks the file, whose name is `name`. The first runtime gives the verdict; a later failure is only noted."""
        file = self.serving.shipped
        first, *others = self.ranks.share(file.format.chosen(self.limits.runtimes, file.simulation.plan.runtime))
        with stage(f"  checking {name} in {first}", outermost=False):
            runtimes = {first: self._check_in(first)}
        for runtime in others if runtimes[first]["passed"] else ():
            try:
                with stage(f"  checking {name} in {runtime}", outermost=False):
                    runtimes[runtime] = self._check_in(runtime)
            except (ExportError, RankError) as error:
                runtimes[runtime] = {"passed": False, "failures": [str(error).rstrip(".")]}
        return Report(self.ranks.share(self.ranks.on_first(lambda: self._entries(name, runtimes))))

    def _entries(self, name: str, runtimes: dict[str, dict[str, Any]]) -> dict[str, Any]:
        assert self.candidate is not None
        file = self.candidate.file
        (first, main), *others = runtimes.items()
        judged = self._judged(main["metrics"])
        model = quality.judge(file, self.example, self.serving.first_call, self.limits, has_metric=bool(judged))
        failures = [*main["failures"], *model.failures]
        notes = [*self._notes(self.candidate, first, main), *model.notes]
        for runtime, checked in others:
            if checked["failures"]:
                notes.append(f"Do not run this file in {runtime}: {'; '.join(checked['failures'])}.")
            if not checked.get("agreement", {"passed": True})["passed"]:
                self.candidate.captured.wrong_in.append(runtime)
        if self.candidate.captured.wrong_in:
            self.candidate.writer.write(file.path)  # Only its metadata changes, which `qat.load` reads.
        times = {runtime: each["latency_ms"]["int8"] for runtime, each in runtimes.items() if each["passed"]}
        metrics: Any = {variant: {} for variant in VARIANTS}
        if self.task and main["metrics"]:
            metrics.update(self._scores, int8=main["metrics"])
        float_size = sum(each.stat().st_size for each in self.baseline.parent.iterdir())
        written = [each for each in file.path.parent.iterdir() if each.name.startswith(file.path.name)]
        with file.path.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256").hexdigest()
        return {
            "format_version": FORMAT_VERSION,
            "file": name,
            "files": sorted(each.name for each in written),
            "sha256": digest,
            "passed": not failures,
            "failures": failures,
            "notes": notes,
            "metrics": metrics,
            "validation": self.task and self.task.validation,
            "judged": judged,
            "distance_from_float": model.distance,
            "generation": main.get("generation"),
            "steps": main["steps"],
            "agreement": main["agreement"],
            "size_bytes": {"float": float_size, "int8": sum(each.stat().st_size for each in written)},
            "latency_ms": main["latency_ms"],
            "ops": main["ops"],
            "inputs": self.candidate.captured.shapes,
            "fixed_axes": self.candidate.fixed_axes(),
            "conditions": self.candidate.conditions(),
            "float_share": file.simulation.plan.float_share and asdict(file.simulation.plan.float_share),
            "skipped_updates": file.simulation.skipped_updates(),
            "target": file.simulation.plan.target,
            "planned_for": file.simulation.plan.runtime,
            "runtime": f"{first} {main['version']}, {torch.get_num_threads()} threads",
            "runtimes": runtimes,
            "fastest_runtime": min(times, key=times.__getitem__, default=None),
        }
