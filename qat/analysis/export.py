"""`qat.export`."""

import os
from contextlib import closing
from pathlib import Path
from typing import Any

from torch import nn

from qat.analysis.export_with_reports import Reporting, export_explained
from qat.config.limits import Limits
from qat.engine.copies import cpu_replica
from qat.engine.prepare import prepared_around, unwrapped
from qat.exporting.check.task import Evaluate, task_of
from qat.exporting.destination import Destination
from qat.exporting.formats import format_of
from qat.exporting.pipeline import Export, FailedCheck, Interface, write_and_check
from qat.exporting.report import Report
from qat.support.errors import ConfigError, nearest
from qat.support.examples import as_examples
from qat.support.progress import stage


def export(
    model: nn.Module,
    path: str | os.PathLike[str],
    example_inputs: Any = None,
    *,
    example_kwargs: Any = None,
    method: str = "forward",
    dynamic_shapes: Any = None,
    generate: bool = False,
    evaluate: Evaluate | None = None,
    reports: bool = False,
    **limits: Any,
) -> Report:
    """Writes the int8 form of a prepared model, checks it in its runtimes, and returns the report.

    Args:
        model: A prepared model that has been calibrated or trained, or one of its submodules. It is not changed.
        path: The file to write. Its suffix, `.onnx`, `.pt2`, `.tflite` or `.pte`, picks the format.
        example_inputs: An example call of the model: a tensor, a tuple of arguments or a dict of keywords.
        example_kwargs: More keyword arguments for that call.
        method: The model's method to export, such as `encode`.
        dynamic_shapes: The axes to leave free, as `torch.export` takes them. By default, all that can be.
        generate: For a Hugging Face decoder or encoder-decoder: write one step of generation with its KV cache.
        reports: Whether to write the report beside the file, as JSON and as an HTML page.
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
    checked_limits, interface, path = Limits.named(limits), Interface(method, dynamic_shapes, generate), Path(path)
    format_of(path).chosen(checked_limits.runtimes)
    interface.require_possible(path)
    if evaluate is None:
        checked_limits.require_no_metric("there is none. Pass evaluate=, or bound the outputs with max_error=")
    if not callable(getattr(unwrapped(model), method, None)):
        public = (name for name in dir(type(unwrapped(model))) if name == "forward" or not hasattr(nn.Module, name))
        raise ConfigError(f"The model has no method {method!r}. {nearest(method, public)}")
    whole, part = prepared_around(unwrapped(model))
    task = None if evaluate is None else task_of(lambda replica: evaluate(replica.get_submodule(part)))
    job = Export(cpu_replica(whole), part, example, checked_limits, task, interface=interface)
    if reports:
        report, _ = export_explained(job, path, Reporting({}, []))
    else:
        with closing(Destination(path)) as destination, stage("Exporting"):
            report, _ = write_and_check(job, path.name, destination)
            if not report.failures:
                destination.publish()
    if report.failures:
        raise FailedCheck(report)
    return report
