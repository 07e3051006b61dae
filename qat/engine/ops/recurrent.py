"""A common view of the arguments of every recurrent op: layers, cells, and padded or packed sequences."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from qat.engine.ops.op import Arguments

#: A tensor, or a value of a file's graph.


class SweepTensors(NamedTuple):
    """The parameters of one sweep, which is one direction of one recurrent layer."""

    #: Input to hidden, hidden to hidden, and the projection if there is one.
    matrices: tuple[Tensor, ...]
    biases: tuple[Tensor | None, Tensor | None]


class RecurrentCall:
    """One call of `torch.lstm`, `torch.gru_cell` or their like, whose arguments are all positional."""

    def __init__(self, function: Callable[..., Any], arguments: Arguments) -> None:
        self.function, self.args = function, arguments.args
        assert arguments.op.recurrent is not None
        self.kind = arguments.op.recurrent.cell
        self.is_cell = arguments.op.recurrent.single_step
        self.input, *rest = self.args
        #: For packed input, how many sequences each time step has.
        self.batch_sizes = None if self.is_cell or isinstance(rest[2], bool) else rest.pop(0)
        self.state: tuple[Tensor, ...] = tuple(rest[0]) if self.kind == "lstm" else (rest[0],)
        if self.is_cell:
            self.directions, self.dropout, self.batch_first = 1, 0.0, False
            self.sweeps = [SweepTensors(tuple(rest[1:3]), tuple([*rest[3:], None, None][:2]))]  # type: ignore[arg-type]
            return
        parameters, has_biases, layers, dropout, training, bidirectional = rest[1:7]
        self.directions = 2 if bidirectional else 1
        self.dropout = dropout if training else 0.0
        self.batch_first = self.batch_sizes is None and rest[7]
        each = len(parameters) // (layers * self.directions)
        self.sweeps = [_sweep(parameters[i : i + each], has_biases) for i in range(0, len(parameters), each)]

    def run_sweeps[Value](
        self,
        x: Value,
        sweep: Callable[[int, Value], tuple[Value, Sequence[Value]]],
        join: Callable[[list[Value]], Value],
        before_layer: Callable[[int, Value], Value] = lambda first_sweep, x: x,
    ) -> tuple[Value, list[tuple[Value, ...]]]:
        """Runs the layers in turn, each in its directions. Training and every file format go through this.

        Args:
            x: The input sequence.
            sweep: Takes a sweep's index and its input, and returns its output sequence and its last state.
            join: Concatenates the features of the two directions.
            before_layer: Takes the index of a layer's first sweep and its input, and returns what its sweeps read.

        Returns:
            The last layer's output, and for each part of the state its last value in every sweep.
        """
        last_states: list[Sequence[Value]] = []
        for first in range(0, len(self.sweeps), self.directions):
            x = before_layer(first, x)
            outputs, states = zip(*(sweep(index, x) for index in range(first, first + self.directions)), strict=True)
            last_states += states
            x = join(list(outputs)) if len(outputs) > 1 else outputs[0]
        return x, list(zip(*last_states, strict=True))

    def run_with(self, matrices: Sequence[Sequence[Tensor]]) -> Any:
        """Runs torch's own kernel, with these weight matrices in place of the model's."""
        pairs = zip(self.sweeps, matrices, strict=True)
        flat = [t for sweep, new in pairs for t in (*new[:2], *sweep.biases, *new[2:]) if t is not None]
        if self.is_cell:
            return self.function(*self.args[:2], *matrices[0], *self.sweeps[0].biases)
        position = 2 if self.batch_sizes is None else 3
        return self.function(*self.args[:position], flat, *self.args[position + 1 :])


def _sweep(parameters: Sequence[Tensor], has_biases: bool) -> SweepTensors:
    if not has_biases:
        return SweepTensors(tuple(parameters), (None, None))
    return SweepTensors((*parameters[:2], *parameters[4:]), (parameters[2], parameters[3]))
