"""Finds which site an op is, from what its module has run before it.

Each call of a module is a small state machine. Every op, and every call of a child, has a site or call id. The state is
the latest such id, or `~call` before the first. An edge leads from a state to the next id, and a loop in the model's
code is a cycle. A lookup needs only dicts, so `torch.compile` can trace it.
"""

from collections.abc import Iterable

#: (state, whether the module is training, label, the site or call id that comes next)
Edge = tuple[int, bool, str, int]


def module_label(name: str) -> str:
    return f"@{name}"


class Flow:
    """The edges of the state machines of all module calls."""

    def __init__(self, edges: Iterable[Edge] = (), unrolled: Iterable[int] = ()) -> None:
        self.edges: dict[tuple[int, bool, str], int] = {}
        self.successors: dict[int, list[tuple[str, int]]] = {}
        #: Ops that a loop over layers runs once per layer, each time as a different site.
        self.unrolled = set(unrolled)
        for edge in edges:
            self.add(*edge)

    def add(self, state: int, training: bool, label: str, next_id: int) -> None:
        self.edges[state, training, label] = next_id
        self.successors.setdefault(state, []).append((label, next_id))

    def follow(self, state: int, training: bool, label: str) -> int | None:
        """The site or call id that comes next under this label, or None if there is none.

        If tracing saw no such edge, as after a skipped layer, it is the nearest id further ahead with that label.
        """
        next_id = self.edges.get((state, training, label))
        if next_id is not None:
            return next_id
        ahead, visited = [state], {state}
        while ahead:
            for candidate_label, candidate in self.successors.get(ahead.pop(0), ()):
                if candidate_label == label:
                    # A skipped layer's own ops are skipped with it, so look past them first.
                    if candidate not in self.unrolled:
                        return candidate
                    next_id = candidate if next_id is None else next_id
                if candidate not in visited:
                    visited.add(candidate)
                    ahead.append(candidate)
        return next_id

    def leading_to(self, sites: Iterable[int]) -> frozenset[int]:
        """The states from which a call can get to one of these sites, in its own ops or in those of a child."""
        before: dict[int, list[int]] = {}
        for (state, _, _), next_id in self.edges.items():
            before.setdefault(next_id, []).append(state)
        found: set[int] = set()
        waiting = list(sites)
        while waiting:
            for state in before.pop(waiting.pop(), ()):
                found.add(state)
                waiting.append(max(state, ~state))  # The start of a call stands for that call in its parent.
        return frozenset(found)
