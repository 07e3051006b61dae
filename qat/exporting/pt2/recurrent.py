"""A recurrent marker as a scan, so that the sequence's length stays free."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._higher_order_ops.scan import scan

from qat.engine.simulation.recurrent import TensorCell
from qat.exporting.capture.operands import FrozenRecurrence
from qat.exporting.capture.taps import sweep_key
from qat.exporting.pt2.taps import tap
from qat.numerics.activations import round_to_own_grid


class _Sweep(TensorCell):
    """One direction of one layer. Sequences are (time, batch, features), and states (batch, features)."""

    def __init__(self, lowering: Any, frozen: FrozenRecurrence, index: int) -> None:
        sweep = frozen.sweep(index, lowering.quantizes)
        super().__init__(frozen.call.kind, sweep.projects, sweep.quantizers, sweep.split_gates)
        self.lowering, self.quantizers, self.backward = lowering, sweep.quantizers, sweep.backward
        self.weights = [lowering.weight(layer) for layer in sweep.layers]
        self.weights = self.weights or [lowering.kept(id(matrix)) for matrix in sweep.tensors.matrices]
        self.biases = [*(lowering.kept(id(bias)) for bias in sweep.tensors.biases), None]
        self.dynamic = sweep.scheme == "dynamic"
        self.input = sweep.layers[0].site.inputs if sweep.scheme == "static" else ()

    def linear(self, which: int, x: Tensor) -> Tensor:
        return F.linear(round_to_own_grid(x) if self.dynamic else x, self.weights[which], self.biases[which])

    def recur(self, hidden: Tensor) -> Tensor:
        return self.linear(1, hidden)

    def project(self, hidden: Tensor) -> Tensor:
        return self.linear(2, hidden)

    def quantize(self, point: str, x: Tensor) -> Tensor:
        return self.lowering.on_grid(x, self.quantizers[point])

    def start(self, x: Tensor, state: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        x = self.lowering.on_grid(x, self.input[0].quantizer) if self.input else x
        return self.linear(0, x), [self.at("hidden_state", state[0]), *state[1:]]

    def run(self, x: Tensor, state: Sequence[Tensor], lengths: Tensor | None) -> tuple[Sequence[Tensor], Tensor]:
        """(the last state, the hidden state of every step)."""
        steps = torch.arange(x.shape[0])[:, None].expand(x.shape[:2])
        ends = torch.full_like(steps, x.shape[0]) if lengths is None else lengths.expand(x.shape[:2])
        running, order = (steps < ends)[..., None], torch.where(steps < ends, ends - 1 - steps, steps)[..., None]

        def ordered(sequence: Tensor) -> Tensor:
            return sequence.gather(0, order.expand_as(sequence)) if self.backward else sequence

        def body(old: list[Tensor], step: list[Tensor]) -> tuple[list[Tensor], Tensor]:
            # A sequence that has ended must not widen a range that is taken at run time.
            new = self.step(step[0], [old[0] * step[1], *old[1:]])
            return [torch.where(step[1], new[i], old[i]) for i in range(len(old))], new[0] * step[1]

        inputs, first = self.start(ordered(x), state)
        last, outputs = scan(body, [each.clone() for each in first], [inputs, running])
        return last, ordered(outputs)


def run_recurrence(lowering: Any, execution: int, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    frozen: FrozenRecurrence = lowering.frozen.recurrences[execution]
    call = frozen.call
    x, state, lengths = inputs[0], inputs[1 : 1 + len(call.state)], (*inputs, None)[1 + len(call.state)]
    if call.is_cell:
        cell = _Sweep(lowering, frozen, 0)
        return cell.step(*cell.start(x, state))

    def sweep(index: int, x: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        last, output = _Sweep(lowering, frozen, index).run(x, [each[index] for each in state], lengths)
        if frozen.sweep(index, lowering.quantizes).scheme in ("static", "dynamic"):
            tap(output, sweep_key(execution, index))
        return output, last

    x, states = call.run_sweeps(x, sweep, lambda both: torch.cat(both, dim=2))
    return [x, *map(torch.stack, states)]
