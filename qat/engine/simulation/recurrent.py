"""Simulates a recurrent layer one time step at a time, so that the values inside it can be quantized.

Sequences are laid out as torch packs them: (rows, features), by time step, with the longest sequence first. So there is
no padding that could leak into a range or a state.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.engine.ops.recurrent import RecurrentCall, SweepTensors
from qat.engine.planning.plan import Site, Sweep
from qat.engine.simulation.handler import Quantize
from qat.numerics.cells import Cell
from qat.numerics.fast.stepwise import StepwiseLinear

#: Takes a matrix's site id and its input, and quantizes the input unless it is on its grid already.
Feed = Callable[[int, Tensor], Tensor]


class TensorCell(Cell):
    """A cell whose values are tensors of shape (batch, features)."""

    def split(self, gates: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        return gates.split([width * gates.shape[1] // sum(widths) for width in widths], dim=1)

    def apply(self, function: str, x: Tensor) -> Tensor:
        return getattr(torch, function)(x)


class _TrainingCell(TensorCell):
    def __init__(
        self, kind: str, sweep: Sweep, tensors: SweepTensors, rows: Sequence[int], quantize: Quantize, feed: Feed
    ) -> None:
        self.quantizers = dict(sweep.points)
        super().__init__(kind, len(sweep.matrices) > 2, self.quantizers, sweep.split_gates)
        self.sites, self.to_grid, self.feed = sweep.matrices, quantize, feed
        self.recurrent = StepwiseLinear(tensors.matrices[1], tensors.biases[1], rows)
        self.projection = [StepwiseLinear(matrix, None, rows) for matrix in tensors.matrices[2:]]

    def recur(self, hidden: Tensor) -> Tensor:
        return self.recurrent(self.feed(self.sites[1], hidden))

    def project(self, hidden: Tensor) -> Tensor:
        return self.projection[0](self.feed(self.sites[2], hidden))

    def quantize(self, point: str, x: Tensor) -> Tensor:
        return self.to_grid(self.quantizers[point], x)


def _reversal(rows: Sequence[int], device: torch.device) -> Tensor:
    """The permutation that reverses each sequence within its own length. It is its own inverse."""
    starts = torch.tensor([0, *itertools.accumulate(rows)])
    active = torch.arange(rows[0]) < torch.tensor(rows)[:, None]
    time_step, sequence = active.nonzero(as_tuple=True)
    order = starts[active.sum(0)[sequence] - 1 - time_step] + sequence
    return order.to(device, non_blocking=True)  # A plain copy would wait for all that the GPU has queued.


def _sweep(cell: Cell, inputs: Sequence[Tensor], state: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Runs the cell over time. Returns (the hidden states of all time steps, the last state of each sequence)."""
    state = (cell.at("hidden_state", state[0]), *state[1:])
    outputs, ended = [], []
    for x in inputs:
        if x.shape[0] < state[0].shape[0]:
            ended.append([each[x.shape[0] :] for each in state])
            state = [each[: x.shape[0]] for each in state]
        state = cell.step(x, state)
        outputs.append(state[0])
    return torch.cat(outputs), [torch.cat(pieces) for pieces in zip(state, *reversed(ended), strict=True)]


def simulate(site: Site, call: RecurrentCall, matrices: list[list[Tensor]], quantize: Quantize, feed: Feed) -> Any:
    """What the recurrent op returns, computed with these weight matrices, which are listed by sweep."""
    x = call.input.transpose(0, 1) if call.batch_first else call.input
    leading = x.shape[:-1]
    # `rows` is the batch size of each time step.
    if call.batch_sizes is not None:
        rows = call.batch_sizes.tolist()
    else:
        rows = [leading[0]] if call.is_cell else [leading[1]] * leading[0]
    reversal = _reversal(rows, x.device) if call.directions == 2 else None

    def before_layer(first_sweep: int, x: Tensor) -> Tensor:
        if first_sweep and call.dropout:
            x = F.dropout(x, call.dropout)
        return feed(site.sweeps[first_sweep].matrices[0], x)

    def sweep(index: int, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        order = reversal if index % call.directions else None
        tensors = SweepTensors(tuple(matrices[index]), call.sweeps[index].biases)
        cell = _TrainingCell(call.kind, site.sweeps[index], tensors, rows, quantize, feed)
        # The input does not depend on the state, so one product covers all the time steps.
        input_layer = StepwiseLinear(tensors.matrices[0], tensors.biases[0], [len(x)])
        inputs = input_layer(x if order is None else x.index_select(0, order))
        first_state = [each if call.is_cell else each[index] for each in call.state]
        output, last_state = _sweep(cell, inputs.split(rows), first_state)
        return output if order is None else output.index_select(0, order), last_state

    x, states = call.run_sweeps(x.reshape(-1, x.shape[-1]), sweep, lambda both: torch.cat(both, dim=1), before_layer)
    if call.is_cell:
        return tuple(part for (part,) in states) if call.kind == "lstm" else states[0][0]
    x = x.view(*leading, x.shape[-1])
    return x.transpose(0, 1) if call.batch_first else x, *map(torch.stack, states)
