"""Scores the float model and the simulation on the user's task, for the file to be compared with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from qat.engine.simulation.simulation import simulation_of
from qat.support.errors import ConfigError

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
    #: By metric: whether higher is better, where something other than its name says so.
    directions: dict[str, bool] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    #: The simulation runs beside the runtime for this many samples of the evaluation, over all ranks.
    compared_samples: int = 256


def score(evaluate: Evaluate, model: nn.Module) -> dict[str, float]:
    scores = evaluate(model)
    if not isinstance(scores, Mapping):
        raise ConfigError(
            f"evaluate returned {type(scores).__name__}. Return metrics by name, as in {{'accuracy': 0.9}}."
        )
    return {name: float(value) for name, value in scores.items()}


def in_float(evaluate: Evaluate, model: nn.Module) -> dict[str, float]:
    with simulation_of(model).switched(fake_quant=False):
        return score(evaluate, model)


def of_original(evaluate: Evaluate, replica: nn.Module) -> Scores:
    """The scores of the weights from before training, if those are at hand and are all of the model's."""
    simulation = simulation_of(replica)
    inside = set(simulation.root.parameters())
    if not simulation.original.is_baseline_for(simulation.root) or not inside.issuperset(replica.parameters()):
        return {}
    with simulation.original.swapped_into(simulation.root):
        return {"original": in_float(evaluate, replica)}


def with_original(scores: Scores, replica: nn.Module) -> Scores:
    """Trained weights that training under quantization has not changed are their own original."""
    original, root = simulation_of(replica).original, simulation_of(replica).root
    if "original" not in scores and not original.has_moved(root) and original.has_trained_weights(root):
        return {"original": scores["float"], **scores}
    return scores


def float_and_simulated(evaluate: Evaluate, model: nn.Module) -> Scores:
    return {"float": in_float(evaluate, model), "simulated": score(evaluate, model)}


def task_of(evaluate: Evaluate) -> Callable[[nn.Module], Task]:
    """`Export.task` for a plain function."""

    def set_up(replica: nn.Module) -> Task:
        return Task(replica, evaluate, {**of_original(evaluate, replica), **float_and_simulated(evaluate, replica)})

    return set_up
