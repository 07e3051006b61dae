"""The equations of the recurrent cells, written once for planning, training and export."""

from collections.abc import Collection, Sequence
from typing import Any

#: Each kind's gates, in the order of torch's weights.
GATES = {"lstm": "ifgo", "gru": "rzn", "rnn_tanh": "h", "rnn_relu": "h"}


class Cell:
    """The equations of one time step of an LSTM, a GRU or a plain RNN.

    Subclasses supply the operations, on tensors or on the values of an exported graph. A value needs only `+`, `-` and
    `*`. A point is an intermediate value that can be quantized. It is named `part` or `part.gate`, where the part is
    one of `qconfig.PARTS`.
    """

    def __init__(self, kind: str, projects: bool, points: Collection[str], split_gates: bool) -> None:
        self.kind, self.projects, self.points, self.split_gates = kind, projects, points, split_gates

    def recur(self, hidden: Any) -> Any:
        """W_hh h + b_hh."""
        raise NotImplementedError

    def project(self, hidden: Any) -> Any:
        """W_hr h."""
        raise NotImplementedError

    def split(self, gates: Any, widths: Sequence[int]) -> Sequence[Any]:
        """Cuts the features into pieces, each that many gates wide."""
        raise NotImplementedError

    def apply(self, function: str, x: Any) -> Any:
        raise NotImplementedError

    def quantize(self, point: str, x: Any) -> Any:
        raise NotImplementedError

    def at(self, point: str, x: Any) -> Any:
        """`x`, quantized if this point has a quantizer."""
        return self.quantize(point, x) if point in self.points else x

    def _gates(self, names: str, sums: Any) -> Sequence[Any]:
        sums = sums if self.split_gates else self.at("linear_output", sums)
        gates = self.split(sums, [1] * len(names)) if len(names) > 1 else [sums]
        if not self.split_gates:
            return gates
        return [self.at(f"linear_output.{name}", gate) for name, gate in zip(names, gates, strict=True)]

    def _squash(self, function: str, name: str, x: Any) -> Any:
        return self.at(f"{function}.{name}", self.apply(function, x))

    def step(self, x: Any, state: Sequence[Any]) -> tuple[Any, ...]:
        """One time step: the next state, (h,) or (h, c), from the previous one and `x = W_ih input + b_ih`."""
        recurred = self.recur(state[0])
        if self.kind == "lstm":
            i, f, g, o = self._gates("ifgo", x + recurred)
            kept = self._squash("sigmoid", "f", f) * state[1]
            new = self._squash("tanh", "g", g)
            cell = self.at("cell_state", kept + self._squash("sigmoid", "i", i) * new)
            hidden = self._squash("sigmoid", "o", o) * self._squash("tanh", "c", cell)
            if self.projects:
                hidden = self.project(self.at("hidden_state.unprojected", hidden))
            return self.at("hidden_state", hidden), cell
        if self.kind == "gru":
            (x_rz, x_n), (h_rz, h_n) = self.split(x, [2, 1]), self.split(recurred, [2, 1])
            r, z = self._gates("rz", x_rz + h_rz)
            (n,) = self._gates("n", x_n + self._squash("sigmoid", "r", r) * h_n)
            new = self._squash("tanh", "n", n)
            return (self.at("hidden_state", new + self._squash("sigmoid", "z", z) * (state[0] - new)),)
        (total,) = self._gates("h", x + recurred)
        hidden = self._squash("tanh", "h", total) if self.kind == "rnn_tanh" else self.apply("relu", total)
        return (self.at("hidden_state", hidden),)


class _Listing(Cell):
    """A cell that computes nothing, and records the points that it passes."""

    found: dict[str, None]

    def at(self, point: str, x: Any) -> Any:
        self.found[point] = None
        return x

    def recur(self, hidden: Any) -> Any:
        return hidden

    project = recur

    def split(self, gates: Any, widths: Sequence[int]) -> Sequence[Any]:
        return [gates] * len(widths)

    def apply(self, function: str, x: Any) -> Any:
        return x


def points_of(kind: str, projects: bool, split_gates: bool) -> list[str]:
    """The names of all the points that one time step passes, in order."""
    listing = _Listing(kind, projects, (), split_gates)
    listing.found = {}
    listing.step(0, (0, 0))
    return list(listing.found)
