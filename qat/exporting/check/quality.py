"""Judges the simulation where no task metric does: by how far its outputs are from the float model's."""

from typing import Any, NamedTuple

from qat.config.limits import Limits, accepting
from qat.exporting.check import real_samples
from qat.exporting.open_file import OpenFile
from qat.support.errors import ConfigError
from qat.support.examples import Example

#: A relative error that well-trained int8 models stay under.
_WORTH_A_NOTE = 0.3
_UNJUDGED = "Nothing has judged the model's accuracy, since {}. Give the export a task metric."


class Quality(NamedTuple):
    #: For the report. None if there was nothing to measure on.
    distance: dict[str, Any] | None
    failures: list[str]
    notes: list[str]


def _sources(file: OpenFile, example: Example, validated: Example | None) -> dict[str, list[Example]]:
    """The calls to judge on, by where they are from."""
    sources = {"validation samples": [validated]} if validated else {"real samples": real_samples.kept(file)}
    saw_only_constants = bool(file.simulation.samples.calls) and not any(sources.values())
    # The example shows a calibration on the wrong data, on which the model itself looks fine.
    if not validated and (saw_only_constants or not real_samples.is_made_up(example)):
        sources["the example"] = [example]
    return {name: calls for name, calls in sources.items() if calls}


def judge(file: OpenFile, example: Example, validated: Example | None, limits: Limits, has_metric: bool) -> Quality:
    """`validated` is a call that the evaluation made, if it made any."""
    original, root = file.simulation.original, file.simulation.root
    should_match = original.was_distilled or not original.has_moved(root)
    is_given = "max_error" in limits.given
    against_original = (should_match or is_given) and original.is_baseline_for(root)
    sources = _sources(file, example, validated) or ({"the example": [example]} if is_given else {})
    found = [
        {**distance, "on": name, "against": "original" if against_original else "float"}
        for name, calls in sources.items()
        if (distance := real_samples.distance_from_float(file, calls, against_original))
    ]
    if not found and is_given and not file.runtime.image_by_image:
        raise ConfigError("max_error= cannot apply: the outputs have other shapes in float. Give a task metric.")
    if not found:
        reason = "its outputs cannot be compared" if sources else "there are no real samples"
        return Quality(None, [], [] if has_metric and not is_given else [_UNJUDGED.format(reason)])
    worst = max(found, key=lambda distance: distance["error"])
    whose = "the original model's" if against_original else "that of the same weights in float"
    text = f"{worst['output']!r} is {worst['error']:.0%} away from {whose}, on {worst['on']}"
    applies = is_given or (should_match and not has_metric and limits.max_drop is not None)
    if applies and limits.max_error is not None and worst["error"] > limits.max_error:
        remedy = (
            f"calibrate these weights on real data, or leave layers in float; {accepting('max_error', worst['error'])}"
        )
        return Quality(worst, [f"{text} ({remedy})"], [])
    notes = []
    if worst["error"] > _WORTH_A_NOTE and (should_match or not has_metric):
        notes.append(
            f"In int8, {text}. Compare the metrics, and train for longer or leave layers in float if it is worse."
        )
    elif not (has_metric or should_match or is_given):
        notes.append(_UNJUDGED.format("training has changed its weights"))
    return Quality(worst, [], notes)
