"""What a run looked like at each epoch's end, for its report."""

from typing import Any

from qat.engine.simulation.simulation import Simulation

#: A longer history is thinned out, as it travels in every checkpoint.
MOST_POINTS = 200


def phase_name(simulation: Simulation) -> str:
    phases = [simulation.phases[name] for name in simulation.quantized_modules]
    if not any(phase.fake_quant for phase in phases):
        return "float"
    if not any(phase.observe for phase in phases):
        return "ranges frozen"
    folds = any(site.op == "batch_norm" for site in simulation.plan.sites)
    return "BN frozen" if folds and any(phase.freeze_bn for phase in phases) else "quantized"


class History:
    """The metrics and range widths at the end of each epoch, and when each phase began.

    It holds only plain data and tensors, so that a checkpoint with it still loads with `weights_only`.
    """

    def __init__(self, points: Any = (), phases: Any = ()) -> None:
        self.points: list[dict[str, Any]] = list(points)
        #: (the epoch at which it began, its name)
        self.phases: list[tuple[float, str]] = list(phases)

    def enter(self, epoch: float, phase: str) -> None:
        if not self.phases or self.phases[-1][1] != phase:
            self.phases.append((epoch, phase))

    def add(self, epoch: float, metrics: dict[str, float], simulation: Simulation) -> None:
        low, high, seen = simulation.ranges.bounds(slice(simulation.ranges.activations))
        earlier = [point for point in self.points if point["epoch"] < epoch]
        point = {"epoch": epoch, "metrics": metrics, "widths": (high - low).where(seen, float("nan")).cpu()}
        self.points = [*(earlier[::2] if len(earlier) >= MOST_POINTS else earlier), point]

    def ranges(self, names: list[str], most: int) -> dict[str, list[float]]:
        """The widths over time of the ranges that changed most."""
        columns = zip(*(point["widths"].tolist() for point in self.points), strict=True)
        series = {name: list(widths) for name, widths in zip(names, columns, strict=False)}

        def change(name: str) -> float:
            known = [width for width in series[name] if width > 0]
            return max(known) / min(known) if known else 0.0

        return {name: series[name] for name in sorted(filter(change, series), key=change, reverse=True)[:most]}
