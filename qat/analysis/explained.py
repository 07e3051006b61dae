"""An export together with the layer-by-layer figures that its page shows."""

from pathlib import Path
from typing import Any

from torch import nn

from qat.analysis.comparison import Comparison, compare_replica
from qat.analysis.units import recording
from qat.engine.examples import Example
from qat.engine.simulation import simulation_of
from qat.export.pipeline import FailedCheck, export_replica
from qat.export.report import Limits, Report
from qat.export.verification import Evaluate


def export_explained(
    replica: nn.Module, network: str, path: Path, example: Example, limits: Limits, evaluate: Evaluate | None
) -> tuple[Report, Comparison, FailedCheck | None]:
    """`export_replica`, and a comparison on the first validation batch. A failed check is returned, not raised."""
    simulation, failure = simulation_of(replica), None
    seen: list[Example] = []

    def watched(model: nn.Module) -> Any:
        assert evaluate is not None
        with recording(simulation, samples=0 if seen else 1) as calls:
            metrics = evaluate(model)
        seen.extend(calls)
        return metrics

    try:
        report = export_replica(replica, network, path, example, limits, watched if evaluate else None)
    except FailedCheck as error:
        report, failure = error.report, error
    examples = seen or [example.placed_like(simulation.root)]
    return report, compare_replica(simulation, examples, in_depth=False), failure
