"""When the observers, fake quantization and BN statistics are on.

The phase depends on the epoch and the optimizer step alone, so a schedule has no state to save.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from qat.config.names import covers, require_module
from qat.support.errors import ConfigError

#: When BN and the observers freeze by default, as fractions of the quantized part of the run.
FREEZE_BN_SHARE = 0.7
FREEZE_OBSERVERS_SHARE = 0.85


@dataclass(frozen=True)
class Phase:
    """A module's three switches: whether ranges move, whether values are rounded, and whether BN is frozen."""

    observe: bool = True
    fake_quant: bool = True
    freeze_bn: bool = False

    def updated(
        self, observe: bool | None = None, fake_quant: bool | None = None, freeze_bn: bool | None = None
    ) -> "Phase":
        switches = {"observe": observe, "fake_quant": fake_quant, "freeze_bn": freeze_bn}
        return replace(self, **{name: bool(on) for name, on in switches.items() if on is not None})


FLOAT = Phase(observe=False, fake_quant=False)


@dataclass(frozen=True)
class Event:
    """A change of phase during training, for the `events` of `QuantizationAwareTraining`.

    Give either `epoch` or `step`, and at least one switch. A switch that is None stays as it is.

    Args:
        epoch: The zero-based epoch from whose start this applies. Fractions work.
        step: The zero-based optimizer step from which this applies.
        observe: Whether the observers update the ranges.
        fake_quant: Whether weights and activations are rounded.
        freeze_bn: Whether BN statistics are frozen, which folds BN into its layer.
        scope: The name of the module that this applies to, with its children. By default, the whole model.

    Example:
        >>> import qat
        >>> events = [
        ...     qat.Event(step=200, fake_quant=True, scope="backbone"),
        ...     qat.Event(epoch=2, fake_quant=True),
        ...     qat.Event(epoch=4, observe=False, freeze_bn=True),
        ... ]
    """

    epoch: float | None = None
    step: int | None = None
    observe: bool | None = None
    fake_quant: bool | None = None
    freeze_bn: bool | None = None
    scope: str = ""

    def __post_init__(self) -> None:
        if (self.epoch is None) == (self.step is None):
            raise ConfigError("A schedule event needs either epoch= or step=, and not both.")
        if (self.epoch or self.step or 0) < 0:
            raise ConfigError(f"A schedule event cannot be at {self.when}. Epochs and steps count from 0.")
        if self.observe is None and self.fake_quant is None and self.freeze_bn is None:
            raise ConfigError(f"The event at {self.when} does nothing. Set observe, fake_quant or freeze_bn.")

    @property
    def when(self) -> str:
        return f"step {self.step}" if self.epoch is None else f"epoch {self.epoch:g}"


@dataclass(frozen=True)
class Position:
    """A point in a run. `epoch` includes the share of the current epoch that is done."""

    epoch: float
    step: float

    def reached(self, event: Event) -> bool:
        return self.step >= (event.step or 0) and self.epoch >= (event.epoch or 0)


@dataclass(frozen=True)
class RunLength:
    """How long a run is, in epochs and optimizer steps. A field is infinite if it is unbounded or unknown."""

    epochs: float
    steps: float
    steps_per_epoch: float

    def position(self, event: Event) -> Position:
        """Where the event falls. With epochs of unknown length, all steps count as part of the first."""
        if event.epoch is None:
            return Position((event.step or 0) / self.steps_per_epoch, event.step or 0)
        return Position(event.epoch, event.epoch * self.steps_per_epoch if event.epoch else 0)

    def includes(self, event: Event) -> bool:
        at = self.position(event)
        return at.epoch < self.epochs and (at.step < self.steps or math.isinf(at.step))

    def share_after(self, start: Event, share: float, **switches: bool) -> list[Event]:
        """An event `share` of the way from `start` to the end, or none if the end is not known."""
        at = self.position(start)
        if self.steps < self.epochs * self.steps_per_epoch and math.isfinite(at.step):
            step = math.ceil(at.step + share * (self.steps - at.step))
            return [Event(step=step, **switches)]  # type: ignore[arg-type]
        if math.isinf(self.epochs):
            return []
        epoch = at.epoch + share * (self.epochs - at.epoch)
        # A short run keeps the fraction, since rounding down would move the event too far.
        has_enough_epochs = self.epochs - at.epoch >= 4
        return [Event(epoch=math.floor(epoch) if has_enough_epochs else epoch, **switches)]  # type: ignore[arg-type]


class Schedule:
    """Events laid out over a run. The run starts in float, and later events override earlier ones."""

    def __init__(self, events: Sequence[Event], length: RunLength, calibration_steps: int) -> None:
        self.length = length
        self.calibration_steps = calibration_steps
        self.events = sorted(events, key=lambda event: length.position(event).epoch)
        if math.isinf(length.steps_per_epoch):
            self.events.sort(key=lambda event: (event.epoch or 0, event.step or 0))

    def phase(self, module: str, at: Position) -> Phase:
        """The phase of the named module at this point of the run."""
        phase = FLOAT
        started = False
        for event in self.events:
            if covers(event.scope, module) and at.reached(event):
                # Observers come on with the first quantization, unless the event says otherwise.
                starts = bool(event.fake_quant) and not started
                started |= starts
                observe = True if starts and event.observe is None else event.observe
                phase = phase.updated(observe, event.fake_quant, event.freeze_bn)
        calibrating = not started and self._starts_soon(module, at)
        return replace(phase, observe=True) if calibrating else phase

    def _starts_soon(self, module: str, at: Position) -> bool:
        """Whether quantization starts within `calibration_steps`, so that the observers must already run."""
        ahead = self.calibration_steps + 1e-6  # The margin keeps float error from dropping a step.
        soon = Position(at.epoch + ahead / self.length.steps_per_epoch, at.step + ahead)
        return any(e.fake_quant and covers(e.scope, module) and soon.reached(e) for e in self.events)

    def settling(self, at: Position) -> bool:
        """Whether fake quantization started or BN froze within the last `calibration_steps`.

        Both shift activations faster than a moving average can follow.
        """
        behind = self.calibration_steps - 0.5
        earlier = Position(at.epoch - behind / self.length.steps_per_epoch, at.step - behind)
        return any((e.fake_quant or e.freeze_bn) and at.reached(e) and not earlier.reached(e) for e in self.events)

    def check(self, modules: Collection[str], quantized: Collection[str]) -> None:
        """Refuses a schedule that cannot give the `quantized` modules a trained int8 form."""
        for event in self.events:
            require_module("The schedule's scope", event.scope, modules)
        scopes = {event.scope for event in self.events}
        # Modules that the same events cover have the same phases, so checking one of each set is enough.
        alike = {frozenset(s for s in scopes if covers(s, module)): module for module in quantized}
        for module in alike.values():
            self._check_module(module, f"{module!r}" if len(alike) > 1 else "the model")

    def _check_module(self, module: str, label: str) -> None:
        events = [event for event in self.events if covers(event.scope, module)]
        start = next((event for event in events if event.fake_quant), None)
        if start is None or not self.length.includes(start):
            cause = f"it starts at {start.when}, after the run's end" if start else "no event sets fake_quant"
            raise ConfigError(f"The schedule never quantizes {label}: {cause}. Lower quantize_at, or train for longer.")
        at = self.length.position(start)
        before = [e for e in events if e.observe is not None and self.length.position(e).step < at.step]
        stopped_unseen = before and not any(event.observe for event in before)
        no_window = at.step == 0 or self.calibration_steps == 0
        if stopped_unseen or (no_window and not before and not self.phase(module, at).observe):
            raise ConfigError(
                f"The schedule stops observing {label} before anything was seen: quantization starts at "
                f"{start.when}. Set freeze_observers_at later than quantize_at."
            )


def standard_events(
    length: RunLength,
    quantize_at: float | None,
    freeze_bn_at: float | None,
    freeze_observers_at: float | None,
    fill_in: bool = True,
) -> list[Event]:
    """The usual three events: quantize, freeze BN and freeze the observers.

    With `fill_in`, quantization starts at `quantize_at`, and a freeze that is left out follows from the run's length.
    """
    start = Event(epoch=quantize_at or 0, fake_quant=True)
    events = [start] if fill_in else []
    if freeze_bn_at is not None:
        events.append(Event(epoch=freeze_bn_at, freeze_bn=True))
    elif fill_in:
        events += length.share_after(start, FREEZE_BN_SHARE, freeze_bn=True)
    if freeze_observers_at is not None:
        events.append(Event(epoch=freeze_observers_at, observe=False))
    elif fill_in:
        events += length.share_after(start, FREEZE_OBSERVERS_SHARE, observe=False)
    return events
