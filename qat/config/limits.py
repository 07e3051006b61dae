"""The accuracy limits that an exported file must meet to pass its check."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from qat.config import directions
from qat.support.errors import ConfigError, nearest, require_one_of

#: These need a task metric.
ON_A_METRIC = ("monitor", "higher_is_better", "metric_tolerance", "max_drop")
#: On a small data set one prediction moves a score a lot. So a default limit lets two change, up to this share of it.
_MOST_FOR_TWO_SAMPLES = 0.25
_AS_SHOWN = {"original": "before quantization", "float": "in float", "simulated": "simulated", "int8": "in int8"}


@dataclass(frozen=True)
class Limits:
    """The keyword arguments of `qat.export` and `Int8Export` that decide whether a file passes."""

    #: The share of one step's values that may differ from the simulation's by more than rounding explains.
    step_tolerance: float = 1e-4
    #: The outputs' relative error against the simulation. None derives it from the quantization noise.
    tolerance: float | None = None
    #: The task metric that the next two limits apply to. None picks from those that the evaluation gives.
    monitor: str | None = None
    higher_is_better: bool | None = None
    #: How much worse int8 may be than the simulation, as a share of that score.
    metric_tolerance: float | None = 0.01
    #: How much worse int8 may be than the original model, and than its own weights in float. None sets no limit.
    max_drop: float | None = 0.05
    #: How far the outputs may be from the float model's. By default it applies only where no metric does.
    max_error: float | None = 0.5
    #: The runtimes to check the file in. The first decides whether it passes. None means all installed ones.
    runtimes: Sequence[str] | None = None
    #: The names of the limits that the user gave. Those apply exactly, or are refused.
    given: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        if isinstance(self.runtimes, str):
            object.__setattr__(self, "runtimes", [self.runtimes])
        for name in ("step_tolerance", "tolerance", "metric_tolerance", "max_drop", "max_error"):
            value = getattr(self, name)
            if not (isinstance(value, int | float) and value >= 0) and (value is not None or name == "step_tolerance"):
                raise ConfigError(f"{name}={value!r} is not allowed. Use a number from 0 up.")
        if self.higher_is_better not in (None, True, False):
            raise ConfigError(f"higher_is_better={self.higher_is_better!r} is not allowed. Use True or False.")

    @classmethod
    def named(cls, limits: dict[str, Any]) -> "Limits":
        """Builds the limits from keyword arguments, and refuses an unknown name."""
        for name in limits:
            require_one_of("limit", name, (field.name for field in fields(cls) if field.name != "given"))
        return cls(**limits, given=frozenset(name for name, value in limits.items() if value is not None))

    def require_no_metric(self, cause: str) -> None:
        """Call this where there is no task metric. `cause` says why, and what to do about it."""
        if needing := [name for name in ON_A_METRIC if name in self.given]:
            raise ConfigError(f"{needing[0]}={getattr(self, needing[0])!r} needs a task metric, and {cause}.")

    def judged(self, names: Collection[str], known: Mapping[str, bool]) -> dict[str, bool | None]:
        """The metrics that the limits apply to, each with whether higher is better. `known` has some directions."""
        if self.monitor is not None and self.monitor not in names:
            raise ConfigError(f"monitor={self.monitor!r} is not a metric. {nearest(self.monitor, names)}")
        chosen = list(names) if self.monitor is None else [self.monitor]
        if self.higher_is_better is not None:
            if len(chosen) > 1:
                raise ConfigError(f"higher_is_better= needs monitor=, since there are several metrics: {chosen}.")
            return dict.fromkeys(chosen, self.higher_is_better)
        found = {name: known.get(name, directions.higher_is_better(name)) for name in chosen}
        clear: dict[str, bool | None] = {name: higher for name, higher in found.items() if higher is not None}
        # A loss near 0 can double while no prediction changes, so it counts only where there is nothing else.
        return {name: clear[name] for name in clear if not directions.is_loss(name)} or clear or found

    def on_metrics(
        self, metrics: Mapping[str, Mapping[str, float]], judged: Mapping[str, bool | None], samples: int, trained: bool
    ) -> list[str]:
        """A sentence for each missed limit. `metrics` is by variant. Without `int8`, this judges `simulated`.

        Weights that were `trained` quantized are no baseline in float: they may do better or worse there by chance.
        Still, a score far below theirs shows damage, as on a new head that has no earlier score.
        """
        variant = "int8" if "int8" in metrics else "simulated"
        found: list[str] = []
        for name, higher in judged.items():
            scores = {each: values[name] for each, values in metrics.items() if name in values}
            baselines = ("original", "float") if higher or not trained or "max_drop" in self.given else ("original",)
            for limit, references in (("max_drop", baselines), ("metric_tolerance", ("simulated",))):
                compared = (
                    each for each in references if {each, variant} <= scores.keys() and getattr(self, limit) is not None
                )
                drops = (self._drop(name, higher, scores, variant, against, limit, samples) for against in compared)
                found += [text for _, text in sorted(filter(None, drops))[-1:]]  # The larger one.
        return found

    def _drop(
        self,
        name: str,
        higher: bool | None,
        scores: dict[str, float],
        variant: str,
        against: str,
        limit: str,
        samples: int,
    ) -> tuple[float, str] | None:
        """The relative drop and its sentence, if the variant's score is too much worse than the other's."""
        value, reference = scores[variant], scores[against]
        if math.isnan(reference) and (self.monitor is None or not math.isnan(value)):
            return None  # Such as the score of a class that the data lacks.
        loss = abs(value - reference) if higher is None else reference - value if higher else value - reference
        allowed = getattr(self, limit) * abs(reference)
        if limit not in self.given and higher and 0 <= reference <= 100:
            whole = 1 if reference <= 1 else 100
            allowed = max(allowed, min(2 * whole / max(samples, 1), _MOST_FOR_TWO_SAMPLES * reference))
        if limit not in self.given and against == "simulated" and math.isfinite(scores["float"]):
            # A tie that rounds the other way changes later rounding, and so the score, as much as rounding itself does.
            allowed += abs(reference - scores["float"])
        if loss <= allowed + 1e-9 * abs(reference) or value == reference:
            return None
        text = f"{name} is {value:.4g} {_AS_SHOWN[variant]} and {reference:.4g} {_AS_SHOWN[against]}"
        share = loss / abs(reference) if reference and math.isfinite(loss) else math.inf
        if higher is None:
            return share, f"{text}: is a higher value better? (say so with monitor={name!r} and higher_is_better=)"
        return share, f"{text}, past {limit}={getattr(self, limit):g} ({accepting(limit, share)})"


def accepting(limit: str, needed: float) -> str:
    """Says which value of a limit would let the file pass."""
    return f"{limit}={f'{needed * 1.06:.2g}' if math.isfinite(needed) else None} would accept that"
