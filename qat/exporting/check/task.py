"""Scores the float model and the simulation on the user's task, for the file to be compared with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from qat.engine.simulation.simulation import simulation_of

#: Scores a model on the task. It is called for float, for simulated, and for int8 in each runtime.
Evaluate = Callable[[Any], Mapping[str, float]]
#: Metrics by name, for `float`, `simulated` and so on.
Scores = dict[str, dict[str, float]]


@dataclass
class Task:
    """An evaluation, with the scores that the file is held against."""

    #: The replica that is exported, or a copy of it on the training device.
    model: nn.Module
    evaluate: Evaluate
    scores: Scores
    #: For the report: how many samples there are, and the scores on all of them if `evaluate` takes only some.
    validation: dict[str, Any] | None = None


def score(evaluate: Evaluate, model: nn.Module) -> dict[str, float]:
    return {name: float(value) for name, value in evaluate(model).items()}


def float_and_simulated(evaluate: Evaluate, model: nn.Module) -> Scores:
    with simulation_of(model).switched(fake_quant=False):
        scores = {"float": score(evaluate, model)}
    return {**scores, "simulated": score(evaluate, model)}
