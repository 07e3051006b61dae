"""The accuracy limits that an exported file must meet to pass its check."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from typing import Any

from qat.support.errors import ConfigError, nearest, require_one_of


@dataclass(frozen=True)
class Limits:
    """The keyword arguments of `qat.export` and `Int8Export` that decide whether a file passes."""

    #: The outputs' relative error against the simulation. None derives it from the quantization noise.
    tolerance: float | None = None
    #: The task metric that the two limits below apply to. For a metric above 1, they are relative to its value.
    monitor: str | None = None
    higher_is_better: bool = True
    #: How much worse int8 may be than the simulation.
    metric_tolerance: float = 0.01
    #: How much worse int8 may be than float. None sets no limit.
    max_drop: float | None = None
    #: The runtimes to check the file in. The first decides whether it passes. None means all installed ones.
    runtimes: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.runtimes, str):
            object.__setattr__(self, "runtimes", [self.runtimes])
        for name in ("tolerance", "metric_tolerance", "max_drop"):
            if not (getattr(self, name) or 0) >= 0:
                raise ConfigError(f"{name}={getattr(self, name)!r} is not allowed. Use a number from 0 up.")

    @classmethod
    def named(cls, limits: dict[str, Any]) -> "Limits":
        """Builds the limits from keyword arguments, and refuses an unknown name."""
        for name in limits:
            require_one_of("limit", name, (field.name for field in fields(cls)))
        return cls(**limits)

    def require_monitor(self, metrics: Collection[str]) -> None:
        if self.monitor is not None and self.monitor not in metrics:
            raise ConfigError(f"monitor={self.monitor!r} is not a metric. {nearest(self.monitor, metrics)}")

    def failures(self, agreement: dict[str, Any], metrics: dict[str, dict[str, float]], samples: int) -> list[str]:
        """A sentence for each limit that the file misses. `metrics` is by variant: float, simulated and int8."""
        found = []
        if not agreement["passed"]:
            found.append(
                f"its outputs differ from the simulation's by {agreement['relative_error']:.3g} (relative), "
                f"and the tolerance is {agreement['tolerance']:.3g}"
            )
        if self.monitor is None or not metrics["int8"]:
            return found
        self.require_monitor(metrics["int8"])
        for reference, limit in (("simulated", "metric_tolerance"), ("float", "max_drop")):
            found += self._drop(metrics, "int8", reference, limit, samples)
        return found

    def failures_on_all_samples(self, validation: dict[str, Any]) -> list[str]:
        """Checks `max_drop` on the simulation, for when the file itself ran on only some of the samples."""
        if self.monitor not in validation["metrics"]["simulated"]:
            return []
        drops = self._drop(validation["metrics"], "simulated", "float", "max_drop", validation["samples"])
        return [f"on all the validation samples, {drop}" for drop in drops]

    def _drop(
        self, metrics: dict[str, dict[str, float]], variant: str, against: str, limit_name: str, samples: int
    ) -> list[str]:
        """The failure, if the variant's score is worse than the other's by more than the limit."""
        if (limit := getattr(self, limit_name)) is None or self.monitor is None:
            return []
        value, reference = metrics[variant][self.monitor], metrics[against][self.monitor]
        # On a small data set a single prediction moves the metric a lot, so any limit but 0 allows two to change.
        widened = max(limit, 2 / max(samples, 1)) if limit else 0
        allowed = widened * max(1, abs(reference))
        loss = reference - value if self.higher_is_better else value - reference
        if loss <= allowed + 1e-9 or (math.isnan(reference) and not math.isnan(value)):
            return []
        return [
            f"{self.monitor} is {value:.4g} in {variant} and {reference:.4g} {against}, past {limit_name}={limit:g}"
        ]
