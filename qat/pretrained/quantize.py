"""`qat.quantize`."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qat.analysis.export_with_reports import Reporting, export_explained, require_room
from qat.config.limits import Limits
from qat.config.mapping import QConfigMapping
from qat.config.runtimes import RUNTIMES
from qat.engine.copies import cpu_replica, plain_copy
from qat.engine.prepare import prepare, unwrapped
from qat.engine.simulation.simulation import simulation_of, simulations_in
from qat.exporting.formats import format_of
from qat.exporting.interface import detections
from qat.exporting.pipeline import Export, FailedCheck, Interface, rehearse
from qat.exporting.report import Report
from qat.pretrained.held_out import HeldOut
from qat.pretrained.mixed_precision import Search, base_mapping
from qat.pretrained.models import by_name
from qat.pretrained.preprocessing import with_own_answers
from qat.pretrained.samples import Calls, Reading, Samples, read_samples
from qat.support.distributed import Ranks
from qat.support.errors import ConfigError
from qat.support.examples import Example
from qat.support.preserve import keeping_random_state
from qat.support.progress import stage, tracked
from qat.tuning.calibration.calibrate import calibrate
from qat.tuning.distillation import Teacher
from qat.tuning.label_free import distill

#: A search picks what does well on the held-out samples, so it needs more of them.
_HELD_OUT_FOR_A_BUDGET = 4.0


def quantize(
    model: nn.Module | str | os.PathLike[str],
    samples: Any,
    path: str | os.PathLike[str],
    *,
    steps: int = 0,
    budget: float | None = None,
    mapping: Any = None,
    runtime: str | None = None,
    target: str | None = None,
    generate: bool | None = None,
    learning_rate: float | None = None,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    calibration_samples: int | None = None,
    preprocess: Callable[[Any], Any] | None = None,
    text_column: str | int | None = None,
    max_length: int | None = None,
    encoding: str | None = None,
    **limits: Any,
) -> Report:
    """Takes a trained model to a checked file with its reports: prepares, calibrates, distils and exports it.

    It needs no labels. Some samples are held out, and the report says how closely the file follows the float model on
    those. In a process group, call it on every rank: the ranks share the work, and rank 0 writes the file.

    Args:
        model: A float model, which is not changed. Or a name: `timm/resnet18`, `torchvision/resnet18`, or a Hugging
            Face model or folder.
        samples: A folder of images or sounds, a text file, a table or an `.npz` file. Or a list of images, paths or
            texts, a tensor or a dict of tensors with a row for each sample, or batches as `qat.calibrate` takes them.
        path: The file to write. Its suffix picks the format.
        steps: How many steps to distil for after calibration. The weights that are best on the held-out samples are
            shipped, and those may be the calibrated ones.
        budget: The most accuracy to lose, such as 0.01 for one point. Each layer then gets 4 bits, 8 bits or float, for
            the smallest file within it. It is estimated on the held-out samples, from the float model's probabilities.
        mapping: A `QConfigMapping` or one qconfig, as in `qat.prepare`.
        runtime: The runtime to plan for. The default is the first of the file's format.
        target: The CPUs to export for, as in `qat.prepare`.
        generate: Whether to export with a KV cache. By default, an `.onnx` file of a model that generates has one.
        learning_rate: Adam's, for `steps`. By default each weight's follows its size.
        device: Where to calibrate and distil. The default is where the model is.
        batch_size: Samples per batch, on each rank.
        calibration_samples: How many of the samples to calibrate on. Distillation uses all.
        preprocess: A function from one PIL image, text or 16 kHz waveform to the model's inputs, without a batch axis.
            By default the model's own preprocessing is used.
        text_column: The name of a table's column with the texts, `text` by default, or its position from 0.
        max_length: Texts are cut to this many tokens, 128 by default.
        encoding: A text file's, UTF-8 by default.
        **limits: As in `qat.export`. Those on a metric apply to the agreement with float, and only if given.

    Example:
        >>> report = qat.quantize("timm/resnet18.a1_in1k", "photos/", "out/model.onnx")
        >>> print(report)
    """
    reading = Reading(batch_size, calibration_samples, preprocess, text_column, max_length, encoding)
    job = Quantization(Path(path), steps, mapping, runtime, target, generate, learning_rate, limits, budget)
    with keeping_random_state(), torch.inference_mode(False):
        own = plain_copy(unwrapped(model)) if isinstance(model, nn.Module) else by_name(os.fspath(model))
        return job.run(own if device is None else own.to(device), samples, reading)


class Quantization:
    """The settings of one call of `quantize`. They are checked before the model is loaded."""

    def __init__(
        self,
        path: Path,
        steps: int,
        mapping: Any,
        runtime: str | None,
        target: str | None,
        generate: bool | None,
        learning_rate: float | None,
        limits: dict[str, Any],
        budget: float | None,
    ) -> None:
        if not (isinstance(steps, int) and steps >= 0):
            raise ConfigError(f"steps={steps!r} is not allowed. Use a whole number from 0 up.")
        if learning_rate is not None and not (steps and learning_rate > 0):
            raise ConfigError(f"learning_rate={learning_rate} is for steps=N, and must be positive. Change either.")
        if budget is not None and not (isinstance(budget, int | float) and 0 <= budget < 1):
            raise ConfigError(f"budget={budget!r} is not allowed. Use a share below 1, such as 0.01 for one point.")
        self.budget, mapping = budget, mapping if budget is None else base_mapping(mapping)
        self.path, self.steps, self.learning_rate, self.generate = path, steps, learning_rate, generate
        self.format, self.ranks = format_of(path), Ranks.all()
        planned = runtime or next(name for name in self.format.runtimes if RUNTIMES[name].kernels)
        self.mapping, self.plan_for = mapping, {"runtime": planned, "target": target}
        # Agreement with float is no accuracy: a good file changes the top class of many close calls.
        self.limits = Limits.named(
            {"max_drop": None, "metric_tolerance": None, "max_error": Limits.max_error, **limits}
        )
        self.format.chosen(self.limits.runtimes, planned)
        self.ranks.on_first(lambda: require_room(path, own_folder=False))

    def _interface(self, model: Any) -> Interface:
        generates = hasattr(model, "can_generate") and model.can_generate()
        if generates:
            model.config.use_cache = False  # Only the export for generation has a use for one.
        interface = Interface(
            generate=generates and self.format.suffix == ".onnx" if self.generate is None else self.generate
        )
        interface.require_possible(self.path)
        return interface

    def run(self, model: nn.Module, source: Any, reading: Reading) -> Report:
        """`model` is ours to change."""
        if simulations_in(model):
            raise ConfigError(
                "quantize takes a float model, and this one is prepared. Use qat.export, or qat.unprepare."
            )
        interface, ranks = self._interface(model.eval()), self.ranks
        reading = reading if self.budget is None else replace(reading, held_out=_HELD_OUT_FOR_A_BUDGET)
        samples = read_samples(source, model, reading, self.format.fixes_sizes, self.steps * ranks.count)
        with stage("Reading the samples"):
            calls = range(ranks.rank, len(samples.calibration), ranks.count)
            calibration = [with_own_answers(model, samples.calibration[index]) for index in tracked("  batches", calls)]
            samples.held_out = [with_own_answers(model, call) for call in samples.held_out]
            samples.one = with_own_answers(model, samples.one)
        with stage("Planning"):
            prepare(model, self.mapping, samples.one, **self.plan_for)  # type: ignore[arg-type]
        teacher, entries = Teacher(model), dict(samples.entries)
        job = Export(model, "", samples.one.for_fp32_copy_of(model), self.limits, interface=interface)
        if self.steps:
            self._require_trainable(job, teacher)
        held_out = HeldOut(teacher, samples.held_out)
        if self.budget is None:
            calibrate(model, calibration)
        else:
            model, entries["budget"] = self._search(teacher.model, samples, calibration, held_out).run(self.budget)
            job = job._replace(replica=model)
            teacher.take_student(model)
        del calibration
        if self.steps:
            entries["distillation"] = self._distill(model, teacher, samples)
        simulation_of(model).samples.calls = samples.held_out[:1]
        job = job._replace(task=held_out.task)

        def export() -> Report:
            reporting = Reporting(entries, _notes(entries))
            return export_explained(job._replace(replica=cpu_replica(model)), self.path, reporting)[0]

        report = Report(ranks.share(dict(ranks.on_first(export) or {})))
        if report.failures:
            raise FailedCheck(report)
        return report

    def _search(self, plain: nn.Module, samples: Samples, calibration: list[Example], held_out: HeldOut) -> Search:
        def calibrated(mapping: QConfigMapping) -> nn.Module:
            trial = prepare(plain_copy(plain), mapping, samples.one, **self.plan_for)  # type: ignore[arg-type]
            return calibrate(trial, calibration).eval()

        return Search(self.mapping, self.format.suffix == ".onnx", calibrated, held_out.loss, calibration)

    def _require_trainable(self, job: Export, teacher: Teacher) -> None:
        if detections.are_detections(teacher.predict(job.example)):
            raise ConfigError(
                "Final boxes give no gradient to distil by. Leave steps out, or train with recipe=detection."
            )
        with stage("Trying the export"):
            self.ranks.on_first(lambda: rehearse(job._replace(replica=cpu_replica(job.replica)), self.path))

    def _distill(self, model: nn.Module, teacher: Teacher, samples: Samples) -> dict[str, Any]:
        indices = range(len(samples.training))
        calls = Calls(indices, 1, lambda some: with_own_answers(teacher.model, samples.training[some[0]]))
        return distill(model, teacher, calls, samples.held_out, self.steps, self.learning_rate)


def _notes(entries: dict[str, Any]) -> list[str]:
    counts = entries["samples"]
    notes = [f"It was calibrated on {counts['calibrated_on']} samples, and is scored on {counts['held_out']} others."]
    if found := entries.get("budget"):
        shares = ", ".join(f"{share:.0%} {kind}" for kind, share in found["share_of_weights"].items())
        lost = f"{found['lost']:.2g}, of a budget of {found['allowed']:g}"
        notes.append(f"Its weights are {shares}. It is expected to lose {lost}.")
    if (run := entries.get("distillation")) and run["kept_step"]:
        losses = f"from {run['loss_after_calibration']:.3g} to {run['loss']:.3g}"
        notes.append(f"Distillation took the loss on those {losses}, at step {run['kept_step']} of {run['steps']}.")
    elif run:
        notes.append("Distillation did no better than calibration, so the file has the calibrated weights.")
    return notes
