"""Tries a file at other sizes than the example's, to find out for which of them it holds."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from qat.engine.intercept.places import Place
from qat.exporting.agreement import BASE_TOLERANCE, Agreement
from qat.exporting.capture import dynamic_shapes
from qat.exporting.capture.capture import Captured
from qat.exporting.capture.dynamic_shapes import Dimension
from qat.exporting.capture.guards import Guard
from qat.exporting.interface import conditions
from qat.exporting.interface.boundary import like_a_file
from qat.exporting.open_file import OpenFile
from qat.exporting.steps import Steps
from qat.support.errors import UnknownSiteError
from qat.support.examples import Example

#: A guard that is false only beyond these sizes is enforced without being tried.
_LARGEST_BATCH, _LARGEST_SIZE = 33, 1100
_MOST_GUARD_PROBES = 16
#: A guard is tried this far past its bound, since both sides often agree at the bound itself.
_PAST_BOUND = 7
_SIZES = sorted({*range(1, 41), *(2**power + more for power in range(6, 31) for more in (-1, 0, 1))})


@dataclass
class Findings:
    #: The dimensions that must be fixed, each with the reason.
    wrong: dict[Dimension, str] = field(default_factory=dict)
    #: The guards that the file must enforce besides the model's own branches.
    guards: list[Guard] = field(default_factory=list)
    #: By step: the share of its values that is off at the example's own size.
    steps: dict[str, float] = field(default_factory=dict)


class Probing:
    """The probes of one written file."""

    def __init__(self, file: OpenFile, captured: Captured) -> None:
        self.file, self.captured = file, captured
        self.example = dynamic_shapes.enlivened(captured.example)
        self.groups = dynamic_shapes.groups_of(self.example, captured.free)
        self.sizes = {name: dynamic_shapes.sizes(self.example)[at] for at, name in captured.free.items()}
        self.verdicts: dict[tuple[tuple[Dimension, ...], int], str | None] = {}
        #: A step that is wrong at the example's own size says nothing about sizes. The check will name it.
        self.wrong_anyway: set[str] = set()

    def _holds(self, guard: Guard, group: list[Dimension], size: int) -> bool:
        return conditions.holds(guard.condition, {**self.sizes, **{self.captured.free[at]: size for at in group}})

    def _compare(self, probe: Example) -> str | None:
        tapped_outputs = self.file.compare_steps(steps := Steps(), probe)
        if failing := [name for name in steps.failing if name not in self.wrong_anyway]:
            return f"it differs from the simulation at {failing[0]}"
        # Taps may change what a runtime fuses.
        outputs, alike = self.file.runtime.outputs(self.file.runtime.inputs(probe)), Agreement(BASE_TOLERANCE)
        alike.add(outputs, tapped_outputs, tapped_outputs)
        if not alike.summary()["passed"] and not self.wrong_anyway:
            self.file.compare(alike := Agreement(None), dynamic_shapes.fresh(probe))
            return None if alike.summary()["passed"] else "its outputs differ from the simulation's"
        return None

    def _resized(self, group: list[Dimension], size: int) -> Example:
        """The example at that size. A size that follows from others, as a mask's from past and new tokens, follows."""
        probe, free = dynamic_shapes.resized(self.example, group, size), self.captured.free
        sizes = {**self.sizes, **{free[at]: size for at in group}}
        for operation, name, *formula in (guard.condition for guard in self.captured.enforced):
            if operation == "eq" and isinstance(name, str) and name not in (free[at] for at in group):
                following = [at for at in free if free[at] == name]
                probe = dynamic_shapes.resized(probe, following, max(int(conditions.evaluate(formula[0], sizes)), 1))
        return probe

    def _fault_at(self, group: list[Dimension], size: int) -> str | None:
        """What is wrong at this size. None if nothing is, or if the model itself does not take the size."""
        if (key := (tuple(group), size)) not in self.verdicts:
            probe = self._resized(group, size)
            try:
                self.verdicts[key] = self._compare(probe) if self.file.takes(probe) else None
            except UnknownSiteError:
                self.verdicts[key] = "the model takes a path that no example took"
            except Exception:  # The model's own errors are of any kind.
                self.verdicts[key] = "it fails" if dynamic_shapes.runs(like_a_file(self.file.network), probe) else None
        return self.verdicts[key]

    def _where_false(self, guard: Guard, group: list[Dimension], size: int) -> int | None:
        """The size near the example's at which to try a guard. None if the guard is true at all sizes."""
        written = (abs(int(n)) + more for n in conditions.numbers_in(guard.condition) for more in (-1, 0, 1))
        nearest_first = sorted({*_SIZES, *range(size - 16, size + 17), *written}, key=lambda n: abs(n - size))
        found = next((n for n in nearest_first if n > 0 and not self._holds(guard, group, n)), None)
        further = found and found + (_PAST_BOUND if found > size else -_PAST_BOUND)
        return further if further and further > 1 and not self._holds(guard, group, further) else found

    def _groups_and_their_parts(self) -> Iterator[tuple[tuple[int, bool], list[Dimension]]]:
        """Sizes that are equal in the example need not be, such as the lengths of queries and of keys."""
        for key, group in self.groups.items():
            yield key, group
            names = dict.fromkeys(self.captured.free[at] for at in group)
            for name in names if len(names) > 1 else ():
                yield key, [at for at in group if self.captured.free[at] == name]

    def _is_needed(self, guard: Guard) -> bool:
        """Whether the file is wrong where a doubtful guard is false, or that cannot be tried."""
        named = conditions.names_in(guard.condition)
        for (size, leading), group in self._groups_and_their_parts():
            if named.isdisjoint(self.captured.free[at] for at in group):
                continue
            if (other := self._where_false(guard, group, size)) is not None:
                too_many = len(self.verdicts) >= _MOST_GUARD_PROBES and (tuple(group), other) not in self.verdicts
                if too_many or other > (_LARGEST_BATCH if leading else _LARGEST_SIZE) or self._fault_at(group, other):
                    return True
        return False

    def _usual_sizes(self) -> Iterator[tuple[list[Dimension], list[Dimension], int]]:
        """(the dimensions to blame, those to change, the size)."""
        for (size, leading), group in self.groups.items():
            # Odd, even and smaller sizes take different branches of padding and pooling code.
            for other in (3 if size != 3 else 4,) if leading else (size + 1, size + size // 2, (size + 1) // 2):
                yield group, group, other
            # Sizes that must agree may sit on different axes, as a length does in an input and its square mask.
            if leading and (size, False) in self.groups:
                yield self.groups[size, False], group + self.groups[size, False], size + 1

    def findings(self) -> Findings:
        found = Findings()
        if not self.groups:
            return found
        self.file.compare_steps(steps := Steps(), self.example)
        found.steps, self.wrong_anyway = steps.shares, set(steps.failing)
        found.guards = [guard for guard in self.captured.doubtful if self._is_needed(guard)]
        # torch takes every free size to be more than 1, so it records no guard for that.
        ones = ((group, group, 1) for group in self.groups.values())
        for blamed, group, size in itertools.chain(ones, self._usual_sizes()):
            if blamed[0] in found.wrong or not all(self._holds(guard, group, size) for guard in found.guards):
                continue
            if (fault := self._fault_at(group, size)) and size == 1:
                names = dict.fromkeys(self.captured.free[at] for at in group)
                found.guards += [Guard(["gt", name, 1], Place(), is_branch=False) for name in names]
            elif fault:
                found.wrong |= dict.fromkeys(blamed, f"with this size free and at {size}, {fault}")
        return found
