"""Lowers a recurrent marker: to the runtime's fused op where that computes what was trained, else to a loop."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch

from qat.exporting.capture.operands import FrozenLayer, FrozenRecurrence
from qat.exporting.capture.taps import sweep_key
from qat.exporting.onnx import taps
from qat.exporting.onnx.builder import CONTRIB, Builder
from qat.numerics.cells import GATES, Cell

#: ONNX's op for each kind, its order of the gates in torch's letters, and its attributes.
_FUSED: dict[str, tuple[str, str, dict[str, Any]]] = {
    "lstm": ("LSTM", "iofg", {}),
    "gru": ("GRU", "zrn", {"linear_before_reset": 1}),
    "rnn_tanh": ("RNN", "h", {}),
    "rnn_relu": ("RNN", "h", {"activations": ["Relu"]}),
}
_FLOAT = ir.DataType.FLOAT


class _Term:
    """A value of the graph with the arithmetic that a cell's equations use."""

    def __init__(self, build: Builder, value: ir.Value) -> None:
        self.build, self.value = build, value

    def then(self, op_type: str, *others: "_Term") -> "_Term":
        return _Term(self.build, self.build(op_type, self.value, *(other.value for other in others)))

    def __add__(self, other: "_Term") -> "_Term":
        return self.then("Add", other)

    def __sub__(self, other: "_Term") -> "_Term":
        return self.then("Sub", other)

    def __mul__(self, other: "_Term") -> "_Term":
        return self.then("Mul", other)


class _Sweep(Cell):
    """One direction of one layer. Sequences are (time, batch, features), and states (batch, features)."""

    def __init__(self, lowering: Any, frozen: FrozenRecurrence, index: int, lengths: Any) -> None:
        sweep = frozen.sweep(index, lowering.quantizes)
        super().__init__(frozen.call.kind, sweep.projects, sweep.quantizers, sweep.split_gates)
        self.lowering, self.lengths, self.quantizers = lowering, lengths, sweep.quantizers
        self.tensors, self.layers, self.scheme, self.backward = (
            sweep.tensors,
            sweep.layers,
            sweep.scheme,
            sweep.backward,
        )
        #: In a loop over padded input: 1 for the sequences that have this step, and 0 for the others.
        self.running: _Term | None = None
        self.units = len(self.tensors.matrices[0]) // len(GATES[self.kind])

    def _matrix(self, build: Builder, which: int) -> ir.Value:
        if self.layers:
            return self.lowering.weight(build, self.layers[which])
        return build.constant(self.tensors.matrices[which])

    def linear(self, which: int, x: _Term) -> _Term:
        build = x.build
        if self.scheme in ("static", "dynamic"):
            product = self.lowering.integer_product(build, self.layers[which], x.value)
        else:
            product = build("MatMul", x.value, build("Transpose", self._matrix(build, which), perm=[1, 0]))
        bias = (*self.tensors.biases, None)[which]
        return _Term(build, product if bias is None else build("Add", product, build.constant(bias, name="bias")))

    def recur(self, hidden: _Term) -> _Term:
        return self.linear(1, hidden)

    def project(self, hidden: _Term) -> _Term:
        # A sequence that has ended must not widen a range that is taken at run time.
        return self.linear(2, hidden if self.running is None else hidden * self.running)

    def split(self, gates: _Term, widths: Sequence[int]) -> Sequence[_Term]:
        build = gates.build
        sizes = build.indices([width * self.units for width in widths])
        return [_Term(build, piece) for piece in build.node_outputs("Split", [gates.value, sizes], len(widths), axis=1)]

    def apply(self, function: str, x: _Term) -> _Term:
        return x.then(function.capitalize())

    def quantize(self, point: str, x: _Term) -> _Term:
        return _Term(x.build, x.build.activation(x.value, self.quantizers[point]))

    def once(self, build: Builder, x: ir.Value, state: Sequence[ir.Value]) -> list[ir.Value]:
        terms = [_Term(build, each) for each in state]
        stepped = self.step(self.linear(0, _Term(build, x)), [self.at("hidden_state", terms[0]), *terms[1:]])
        return [term.value for term in stepped]

    def run(self, build: Builder, x: ir.Value, state: Sequence[ir.Value]) -> Sequence[ir.Value]:
        """The last state, and then the hidden state of every step."""
        if self.projects or self.scheme == "static" or (self.scheme == "dynamic" and self.kind != "lstm"):
            return self._looped(build, x, state)
        if self.scheme != "dynamic":
            return self._fused(build, x, state)
        # The int8 kernel splits a batch among its threads, and each takes its own input range.
        # That matches training only for one sample, so larger batches use the loop.
        single = build("Equal", build("Shape", x, start=1, end=2), build.indices([1]))
        fused, looped = (build.subgraph(lambda inner, f=f: f(inner, x, state)) for f in (self._fused, self._looped))
        return build.node_outputs("If", [single], len(state) + 1, then_branch=fused, else_branch=looped)

    def _looped(self, build: Builder, x: ir.Value, state: Sequence[ir.Value]) -> Sequence[ir.Value]:
        def reverse(sequence: ir.Value) -> ir.Value:
            if not self.backward or self.lengths is None:
                return sequence
            return build("ReverseSequence", sequence, self.lengths, batch_axis=1, time_axis=0)

        def body(inner: Builder, *values: ir.Value) -> list[ir.Value]:
            old, (step, *mask) = (
                [_Term(inner, value) for value in part] for part in (values[: len(state)], values[len(state) :])
            )
            if not mask:
                new = self.step(step, old)
                return [term.value for term in (*new, new[0])]
            self.running = _Term(inner, inner("Cast", mask[0].value, to=_FLOAT))
            new = self.step(step, [old[0] * self.running, *old[1:]])
            held = [mask[0].then("Where", *pair) for pair in zip(new, old, strict=True)]
            return [term.value for term in (*held, new[0] * self.running)]

        scanned, types = [self.linear(0, _Term(build, reverse(x))).value], [_FLOAT] * (len(state) + 1)
        if self.lengths is not None:
            steps = build(
                "Range", build.indices(0), build("Gather", build("Shape", x), build.indices(0)), build.indices(1)
            )
            lengths = build("Unsqueeze", self.lengths, build.indices([1]))
            scanned.append(build("Less", build("Unsqueeze", steps, build.indices([1, 2])), lengths))
            types.append(ir.DataType.BOOL)
        first = self.at("hidden_state", _Term(build, state[0])).value
        direction = int(self.backward and self.lengths is None)
        *last, outputs = build.node_outputs(
            "Scan",
            [first, *state[1:], *scanned],
            len(state) + 1,
            body=build.subgraph(body, *types),
            num_scan_inputs=len(scanned),
            scan_input_directions=[direction] * len(scanned),
            scan_output_directions=[direction],
        )
        return [*last, reverse(outputs)]

    def _fused(self, build: Builder, x: ir.Value, state: Sequence[ir.Value]) -> Sequence[ir.Value]:
        op_type, gates, attributes = _FUSED[self.kind]
        order = torch.arange(len(gates) * self.units).view(len(gates), -1)[[GATES[self.kind].index(g) for g in gates]]
        order, domain = order.view(1, -1), ""
        quantization: list[Any] = []
        if self.scheme == "dynamic":
            op_type, domain = "DynamicQuantizeLSTM", CONTRIB
            for_input, for_hidden = (self._int8_matrix(build, layer, order) for layer in self.layers)
            # The None is for peephole weights.
            matrices, quantization = [for_input[0], for_hidden[0]], [None, *for_input[1:], *for_hidden[1:]]
        else:
            matrices = [build("Gather", self._matrix(build, which), build.indices(order)) for which in (0, 1)]
        biases = [bias[order] for bias in self.tensors.biases if bias is not None]
        first = [build("Unsqueeze", each, build.indices([0])) for each in state]
        lengths = self.lengths and build("Cast", self.lengths, to=ir.DataType.INT32)
        outputs, *last = build.node_outputs(
            op_type,
            [
                x,
                *matrices,
                build.constant(torch.cat(biases, dim=1)) if biases else None,
                lengths,
                *first,
                *quantization,
            ],
            len(state) + 1,
            domain,
            hidden_size=self.units,
            direction="reverse" if self.backward else "forward",
            **attributes,
        )
        last = [build("Squeeze", each, build.indices([0])) for each in last]
        return [*last, build("Squeeze", outputs, build.indices([1]))]

    def _int8_matrix(self, build: Builder, layer: FrozenLayer, order: torch.Tensor) -> list[ir.Value]:
        """(integers, scales, zero points), as the fused kernel takes them."""
        stored = self.lowering.stored(layer)
        reordered = build("Gather", stored.integers(build), build.indices(order))
        zeros = torch.full(order.shape, stored.zero, dtype=stored.dtype)
        return [
            build("Transpose", reordered, perm=[0, 2, 1]),
            build.constant(stored.scale[order]),
            build.constant(zeros),
        ]


def lower_recurrence(lowering: Any, build: Builder, frozen: FrozenRecurrence) -> Sequence[ir.Value]:
    call, inputs = frozen.call, [value for value in build.anchor.inputs if value is not None]
    x, state, lengths = inputs[0], inputs[1 : 1 + len(call.state)], (*inputs, None)[1 + len(call.state)]
    if call.is_cell:
        return _Sweep(lowering, frozen, 0, None).once(build, x, state)

    def sweep(index: int, x: ir.Value) -> tuple[ir.Value, list[ir.Value]]:
        first = [build("Gather", each, build.indices(index)) for each in state]
        *last, output = _Sweep(lowering, frozen, index, lengths).run(build, x, first)
        if frozen.sweep(index, lowering.quantizes).scheme in ("static", "dynamic"):
            taps.tap(output, sweep_key(build.anchor.attributes["execution"].as_int(), index))
        return output, [build("Unsqueeze", each, build.indices([0])) for each in last]

    x, states = call.run_sweeps(x, sweep, lambda both: build("Concat", *both, axis=2))
    return [x, *(build("Concat", *each, axis=0) for each in states)]
