"""Which site an op is, given what its module has run before it.

Each call of a module is a small state machine. A step is an op or a call of a child; a loop is a cycle.
The state is the last step taken, or `~call` before the first.
"""

from collections.abc import Iterable

#: (state, whether the module is training, label, the step taken)
Edge = tuple[int, bool, str, int]


def module_label(name: str) -> str:
    return f"@{name}"


class Flow:
    def __init__(self, edges: Iterable[Edge] = (), unrolled: Iterable[int] = ()) -> None:
        self.edges: dict[tuple[int, bool, str], int] = {}
        self.successors: dict[int, list[tuple[str, int]]] = {}
        #: Ops that a loop over layers runs once per layer, each time as a step of its own.
        self.unrolled = set(unrolled)
        for edge in edges:
            self.add(*edge)

    def add(self, state: int, training: bool, label: str, step: int) -> None:
        self.edges[state, training, label] = step
        self.successors.setdefault(state, []).append((label, step))

    def follow(self, state: int, training: bool, label: str) -> int | None:
        """The traced next step, or else the nearest one ahead, as after a skipped layer."""
        step = self.edges.get((state, training, label))
        if step is not None:
            return step
        ahead, visited = [state], {state}
        while ahead:
            for candidate_label, candidate in self.successors.get(ahead.pop(0), ()):
                if candidate_label == label:
                    # A skipped layer's own ops are skipped with it, so look past them first.
                    if candidate not in self.unrolled:
                        return candidate
                    step = candidate if step is None else step
                if candidate not in visited:
                    visited.add(candidate)
                    ahead.append(candidate)
        return step
